"""The separation of reasoning from content, with prefills and in replies without reasoning."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fake_model import FILLER, Script, build_reasoning
from tests.support.http_client import (
    BATCH_PATH,
    CHAT_PATH,
    COMPLETIONS_PATH,
    CONVERSATION_PATHS,
    MESSAGES_PATH,
    RESPONSES_PATH,
    build_api_request,
    parse_events,
    request_choices,
    send_chat,
    send_conversation,
)
from tests.support.server_helpers import (
    ANSWER,
    TOOLS,
    cache_fake_servers,
    get_last_prompt,
    streamed_and_not,
)

SETUPS = {
    "optional_think": ("qwen3",),
    "deepseek_r1": ("r1",),
    "qwen3": ("qwen3.5",),
    "mistral": ("magistral",),
    "deepseek_r1-unopened": ("phi4", "--reasoning-parser", "deepseek_r1"),
}
REASONING_PREFILL = "Let us go over"
SCHEMA = {"type": "object"}
HIDDEN_WITH_SCHEMA = {
    CHAT_PATH: {"response_format": {"type": "json_object"}},
    RESPONSES_PATH: {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
    MESSAGES_PATH: {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
}

every_api = pytest.mark.parametrize("path", CONVERSATION_PATHS)


@pytest.fixture(scope="module")
def get_server(checkpoint):
    with cache_fake_servers(checkpoint) as get_cached_server:
        yield get_cached_server


@pytest.fixture(params=SETUPS.values(), ids=SETUPS)
def family_server(request, get_server):
    server = get_server(*request.param)
    server.core.per_step = (1, 3)
    return server


def build_open_prefill(server):
    return f"{server.core.delimiters.start}\n{REASONING_PREFILL}"


@streamed_and_not
@every_api
def test_reasoning_prefill_is_continued_within_the_budget(family_server, path, stream):
    prefill = build_open_prefill(family_server)
    reply = send_conversation(family_server, path, Script(), stream, prefill, thinking_budget=40)
    assert reply.reasoning.startswith(FILLER.removeprefix(REASONING_PREFILL))
    assert (reply.content, reply.report["reason"]) == (ANSWER, "budget")
    assert 30 < reply.report["reasoning_tokens"] <= 40 + 32


@streamed_and_not
def test_truncated_reasoning_prefill_is_counted_as_reasoning(family_server, stream):
    fields = {"max_tokens": 9, "stop_policy": "off", "stream": stream}
    if stream:
        fields["stream_options"] = {"include_usage": True}
    prefill = build_open_prefill(family_server)
    body = build_api_request(CHAT_PATH, Script(), prefill, **fields)
    response = family_server.http.post(CHAT_PATH, json=body)
    usage = (parse_events(response)[-1] if stream else response.json())["usage"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] == 9


@streamed_and_not
@every_api
@pytest.mark.parametrize("has_closed_block", [False, True])
def test_answer_prefill_is_continued_as_content(family_server, path, stream, has_closed_block):
    delimiters, script = (
        family_server.core.delimiters,
        Script(answer=" Paris.", skips_reasoning=True),
    )
    block = f"{delimiters.start}\nEasy.\n{delimiters.end}\n" if has_closed_block else ""
    reply = send_conversation(family_server, path, script, stream, block + "The capital is")
    assert get_last_prompt(family_server).endswith("The capital is")
    assert (reply.reasoning, reply.content) == ("", " Paris.")
    assert reply.report["reason"] == "not_thinking"


@streamed_and_not
@every_api
@pytest.mark.parametrize("answer", ["Paris.", "\n<b>Paris</b>", "<", "Write </think> last."])
@pytest.mark.parametrize("setup", ["optional_think", "deepseek_r1-unopened"])
def test_reply_without_reasoning_is_content(get_server, setup, path, stream, answer):
    script = Script(answer=answer, skips_reasoning=True)
    reply = send_conversation(get_server(*SETUPS[setup]), path, script, stream)
    assert (reply.reasoning, reply.content) == ("", answer)


@pytest.mark.parametrize("reasoning", ["A.\n", Script().think], ids=["short", "long"])
@pytest.mark.parametrize("path", [CHAT_PATH, MESSAGES_PATH])
def test_stop_strings_do_not_move_the_end_delimiter_into_content(family_server, path, reasoning):
    fields = {"stop" if path == CHAT_PATH else "stop_sequences": ["a string that never occurs"]}
    streamed, unstreamed = (
        send_conversation(family_server, path, Script(reasoning), stream, **fields)
        for stream in (True, False)
    )
    assert streamed == unstreamed
    assert streamed.content == ANSWER


@streamed_and_not
def test_tool_call_without_reasoning_is_parsed(server, stream):
    tool_call = '<tool_call>\n{"name": "add", "arguments": {"a": 42}}\n</tool_call>'
    reply = send_chat(server, Script(answer=tool_call, skips_reasoning=True), stream, tools=TOOLS)
    assert (reply.reasoning, reply.arguments, reply.finish) == ("", '{"a": 42}', "tool_calls")


@streamed_and_not
@every_api
@pytest.mark.parametrize("policy", ["confidence", "off"])
def test_hidden_reasoning_with_a_schema_returns_the_json(family_server, path, stream, policy):
    fields = HIDDEN_WITH_SCHEMA[path] | {"include_reasoning": False, "stop_policy": policy}
    reply = send_conversation(family_server, path, Script(), stream, **fields)
    assert (reply.reasoning, reply.content) == ("", Script().constrained)


def test_batch_route_separates_reasoning_by_phase(family_server):
    fields = HIDDEN_WITH_SCHEMA[CHAT_PATH] | {"include_reasoning": False}
    hidden_reply = send_conversation(family_server, BATCH_PATH, Script(), **fields)
    assert (hidden_reply.reasoning, hidden_reply.content) == ("", Script().constrained)
    reply = send_conversation(family_server, BATCH_PATH, Script(skips_reasoning=True), prefill="So")
    assert (reply.reasoning, reply.content) == ("", ANSWER)


@streamed_and_not
def test_every_choice_of_a_prefill_is_parsed(family_server, stream):
    body = build_api_request(CHAT_PATH, Script(), build_open_prefill(family_server), n=2)
    first_reply, second_reply = request_choices(family_server, "", stream, **body)
    assert first_reply == second_reply
    assert first_reply.reasoning and first_reply.content == ANSWER


@streamed_and_not
def test_budget_holds_on_a_completion_prefill(server, stream):
    prefill = build_open_prefill(server)
    fields = {"stop_policy": "confidence", "thinking_budget": 40, "stream": stream}
    body = build_api_request(COMPLETIONS_PATH, Script(), prefill, **fields)
    response = server.http.post(COMPLETIONS_PATH, json=body)
    parts = parse_events(response) if stream else [response.json()]
    assert "".join(part["choices"][0]["text"] for part in parts).endswith("</think>" + ANSWER)
    assert parts[-1]["early_stop"]["reason"] == "budget"


@settings(max_examples=60)
@given(
    setup=st.sampled_from(list(SETUPS)),
    path=st.sampled_from(CONVERSATION_PATHS),
    prefill_kind=st.sampled_from([None, None, "reasoning", "answer"]),
    skips_reasoning=st.booleans(),
    claims=st.lists(st.sampled_from(["maybe 1", "surely 2", "maybe 北京😀"]), max_size=5),
    answer=st.text("ab \n.é😀", max_size=30),
    policy=st.sampled_from(["confidence", "agreement", {"name": "budget", "tokens": 70}]),
    max_tokens_per_step=st.integers(1, 5),
)
def test_streamed_equals_unstreamed_and_no_stop_equals_off(
    get_server,
    setup,
    path,
    prefill_kind,
    skips_reasoning,
    claims,
    answer,
    policy,
    max_tokens_per_step,
):
    server = get_server(*SETUPS[setup])
    server.core.per_step = (0, max_tokens_per_step)
    prefill = {None: None, "reasoning": build_open_prefill(server), "answer": "So"}[prefill_kind]
    script = Script(build_reasoning(*claims), f"A{answer}z", skips_reasoning=skips_reasoning)

    def send_request(stream, policy):
        if path == CHAT_PATH:  # `send_chat` also returns the usage and the finish reason.
            body = build_api_request(path, script, prefill, stop_policy=policy)
            return send_chat(server, "", stream, **body)
        return send_conversation(server, path, script, stream, prefill, stop_policy=policy)

    streamed, unstreamed = send_request(True, policy), send_request(False, policy)
    assert streamed == unstreamed
    assert unstreamed.content == script.answer
    if not unstreamed.report["stopped"]:
        assert unstreamed == send_request(False, "off")
