"""Granite 3.3's tokenizer and chat template, on the fake core. Its delimiters are ordinary text."""

import pytest
from vllm.reasoning import ReasoningParserManager

from suffice_server.configuration import ServerConfig
from tests.support.fake_model import Script, build_reasoning
from tests.support.fake_server import run_fake_server
from tests.support.granite import MODEL
from tests.support.http_client import (
    CHAT_PATH,
    CONVERSATION_PATHS,
    assert_rejected,
    build_request,
    parse_events,
    send_chat,
    send_conversation,
)
from tests.support.model_families import GRANITE
from tests.support.server_helpers import TOOLS, get_last_prompt, streamed_and_not

pytestmark = pytest.mark.real

SCRIPT = Script(build_reasoning(*["surely 42"] * 4), "**42**.")


@pytest.fixture(scope="module")
def server():
    config = ServerConfig(stop_policy="confidence", audit_rate=0)
    # No model code runs, and vLLM takes many seconds to inspect each new architecture.
    flags = ["--hf-overrides", '{"architectures": ["Qwen3ForCausalLM"]}']
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "granite"]
    with run_fake_server(MODEL, ["--max-model-len", "8192", *flags], config) as server:
        server.core.delimiters, server.core.per_step = GRANITE, (1, 2)
        yield server


@streamed_and_not
@pytest.mark.parametrize("path", CONVERSATION_PATHS)
def test_stop_forces_the_answer_prefix_and_content_has_no_wrapper(server, path, stream):
    reply = send_conversation(server, path, SCRIPT, stream, think=True)
    assert (reply.content, reply.report["stopped"]) == (SCRIPT.answer, True)
    assert get_last_prompt(server).endswith("surely 42 then.\n\n</think><response>")


@streamed_and_not
@pytest.mark.parametrize("answer", ["**42**.", "a < b", "<b>", "a </response> b", "x\n</resp"])
def test_delimiters_that_share_tokens_with_the_text_are_removed(server, stream, answer):
    reply = send_chat(server, Script("1 < 2.", answer), stream, think=True)
    assert (reply.reasoning, reply.content) == ("\n1 < 2.", answer)


@streamed_and_not
def test_usage_counts_reasoning_tokens(server, stream):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    response = server.http.post(CHAT_PATH, json=build_request(SCRIPT, think=True, **options))
    part = parse_events(response)[-1] if stream else response.json()
    token_count = part["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert token_count == part["early_stop"]["reasoning_tokens"] > 0


@streamed_and_not
def test_tags_are_content_if_reasoning_is_off(server, stream):
    script = Script(answer="<response>Paris</response>", skips_reasoning=True)
    reply = send_chat(server, script, stream)
    assert (reply.content, reply.report["reason"]) == (script.answer, "not_thinking")


@streamed_and_not
def test_tool_call_is_parsed_and_note_reports_that_tools_keep_reasoning_off(server, stream):
    call = '<|tool_call|>[{"name": "add", "arguments": {"a": 42}}]'
    server.core.per_step = (1, 1)  # vLLM's tool parser needs the name in a delta of its own.
    reply = send_chat(
        server, Script(answer=call, skips_reasoning=True), stream, tools=TOOLS, think=True
    )
    assert (reply.arguments, reply.finish) == ('{"a": 42}', "tool_calls")
    assert "keeps reasoning off" in reply.report["note"]


def test_budget_is_rejected_where_vllm_would_enforce_it(server):
    body = build_request("Hi", think=True, thinking_budget=9, stop_policy="off")
    assert_rejected(server, CHAT_PATH, body, "thinking_budget")


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ('a.</think><response>{"a": 1}', "a.</think><response"),
        ("a </think>\n<response>b", "a </think>\n<response"),
        ("a</think>So it is", "a</think>So"),
    ],
)
def test_grammar_starts_once_and_before_a_token_can_span_the_prefix(server, output, expected):
    tokenizer = server.core.tokenizer
    parser = ReasoningParserManager.get_reasoning_parser("think_response")(tokenizer)
    tokens = server.core.encode(output)
    starts = [
        tokenizer.decode(tokens[:end])
        for end in range(1, len(tokens) + 1)
        if parser.is_reasoning_end_streaming(tokens[:end], tokens[end - 1 : end])
    ]
    assert starts == [expected]
