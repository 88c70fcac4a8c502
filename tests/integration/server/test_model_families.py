"""Every model family is detected without flags, stopped, and parsed over several turns."""

import json
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import pytest
from vllm.reasoning import ReasoningParserManager

from suffice_server.configuration import ServerConfig
from tests.support.checkpoint import write_checkpoint
from tests.support.fake_model import Script, build_reasoning
from tests.support.fake_server import run_fake_server
from tests.support.http_client import (
    CHAT_PATH,
    MESSAGES_PATH,
    RESPONSES_PATH,
    assert_rejected,
    build_request,
    send_chat,
    send_conversation,
)
from tests.support.model_families import FAMILIES
from tests.support.server_helpers import TOOLS, get_last_prompt, parse_server_flags

SCRIPT = Script(build_reasoning(*["surely 42"] * 4), "It is <b>42</b>.")
SHORT_SCRIPT = Script("Easy.", SCRIPT.answer)
HISTORY = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
DEFAULT_OFF_FAMILIES = {
    "qwen3.5-default-off",
    "default-off-without-block",
    "deepseek-v3.1",
    "deepseek-v3.2",
    "gemma-4",
    "granite-3.3",
    "hy3",
}
QUICK_FAMILIES = {"deepseek-v3.1", "hunyuan-a13b", "hy3", "minimax-m3", "olmo-3"}


def select_families(*names):
    return pytest.mark.parametrize("name", names, indirect=True)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name in QUICK_FAMILIES else pytest.mark.slow)
        for name in FAMILIES
    ],
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def get_server(checkpoint):
    with ExitStack() as stack:

        @cache
        def start_server(name):
            config = ServerConfig(stop_policy="confidence", audit_rate=0)
            server = stack.enter_context(run_fake_server(checkpoint(name), [], config))
            server.core.delimiters = FAMILIES[name].delimiters
            return server

        yield start_server


@pytest.fixture
def server(get_server, name):
    server = get_server(name)
    server.core.per_step = (1, 4)
    return server


def send_both_ways(server, script, history=(), **fields):
    """Return the reply to `script`, after asserting that streaming does not change it."""
    messages = [*history, {"role": "user", "content": str(script)}]
    unstreamed, streamed = (
        send_chat(server, "", stream, messages=messages, **fields) for stream in (False, True)
    )
    assert (streamed.reasoning.strip(), streamed.content) == (
        unstreamed.reasoning.strip(),
        unstreamed.content,
    )
    return unstreamed


def test_parser_is_detected(server, name):
    expected = FAMILIES[name].parser
    if expected == "qwen4" and expected not in ReasoningParserManager.list_registered():
        expected = "qwen3"
    assert server.llm.vllm_config.structured_outputs_config.reasoning_parser == expected


@pytest.mark.parametrize("history", [[], HISTORY], ids=["first-turn", "second-turn"])
def test_forced_end_is_well_formed(server, history):
    reply = send_both_ways(server, SCRIPT, history, think=True)
    assert (reply.content, reply.report["stopped"]) == (SCRIPT.answer, True)
    assert SCRIPT.think.startswith(reply.reasoning.strip())
    assert get_last_prompt(server).endswith(f"42 then.\n\n{server.core.delimiters.forced_end}")


@pytest.mark.parametrize(
    "fields", [{}, {"stop_policy": "off"}, {"stop": ["a string that never occurs"]}], ids=str
)
def test_natural_end_is_parsed_in_the_second_turn(server, fields):
    for tokens_per_step in (1, 7):
        server.core.per_step = (tokens_per_step, tokens_per_step)
        reply = send_both_ways(server, SHORT_SCRIPT, HISTORY, think=True, **fields)
        assert (reply.reasoning.strip(), reply.content) == ("Easy.", SCRIPT.answer)


@pytest.mark.parametrize("path", [RESPONSES_PATH, MESSAGES_PATH])
def test_effort_level_enables_reasoning_on_other_routes(server, path):
    reply = send_conversation(server, path, SHORT_SCRIPT, True, reasoning_effort="low")
    assert (reply.reasoning.strip(), reply.content) == ("Easy.", SCRIPT.answer)


def test_truncated_reasoning_is_not_content(server):
    messages = [{"role": "user", "content": str(SCRIPT)}]
    for stream in (False, True):
        fields = {"messages": messages, "think": True, "max_tokens": 20, "stop_policy": "off"}
        reply = send_chat(server, "", stream, **fields)
        assert reply.reasoning.strip().startswith("Let us go over") and not reply.content


def test_zero_budget_gives_only_the_answer(server):
    reply = send_both_ways(server, SCRIPT, think=True, thinking_budget=0)
    assert (reply.reasoning.strip(), reply.content) == ("", SCRIPT.answer)


@pytest.mark.parametrize("fields", [{"think": False}, {"reasoning_effort": "none"}], ids=str)
def test_disabled_reasoning_gives_content(server, name, fields):
    # These two templates close no block. Their models skip it unless they are told to reason.
    skips_reasoning = name in ("granite-3.3", "default-off-without-block")
    script = replace(SHORT_SCRIPT, skips_reasoning=skips_reasoning)
    reply = send_both_ways(server, script, **fields)
    assert (reply.reasoning, reply.content) == ("", SCRIPT.answer)


def test_grammar_is_deferred_only_if_the_model_reasons(server, name):
    is_off = name in DEFAULT_OFF_FAMILIES
    script = replace(SHORT_SCRIPT, skips_reasoning=is_off)
    reply = send_both_ways(server, script, response_format={"type": "json_object"})
    assert (bool(reply.reasoning), reply.content) == (not is_off, script.constrained)
    assert bool(server.core.requests[-1].reasoning_ended) == is_off


@select_families("hy3")
def test_default_off_template_gives_content(server):
    reply = send_both_ways(server, SCRIPT)
    assert (reply.reasoning, reply.content) == ("", SCRIPT.answer)
    assert reply.report["reason"] == "not_thinking"


@select_families("minimax-m3")
def test_leading_end_delimiter_is_not_content(server):
    reply = send_both_ways(server, Script(answer="</mm:think>Paris.", skips_reasoning=True))
    assert (reply.reasoning, reply.content) == ("", "Paris.")


@select_families("minimax-m3")
def test_thinking_mode_is_set_and_must_agree_with_other_controls(server):
    send_chat(server, SHORT_SCRIPT, think=True)
    assert get_last_prompt(server).startswith("Always reason.")
    body = build_request("Hi", think=True, chat_template_kwargs={"thinking_mode": "disabled"})
    assert_rejected(server, CHAT_PATH, body, "chat_template_kwargs.thinking_mode")


def test_prefix_match_unit_is_set_only_on_mamba_hybrids_without_a_draft_model(checkpoint):
    args, _ = parse_server_flags(checkpoint("nemotron-nano-v2"))
    assert args.prefix_match_unit == 16
    flags = ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2}']
    for arguments in ([checkpoint("nemotron-3"), *flags], [checkpoint("gemma-4")]):
        assert parse_server_flags(*arguments)[0].prefix_match_unit is None


@pytest.mark.parametrize(
    ("model_type", "template"),
    [
        ("deepseek_v3", "{{ messages[0].content }}"),
        ("olmo3", None),
        ("llama", "{{ raise_exception('a system message is required') }}"),
        ("deepseek_v4", "{{ messages[0].content }}"),  # Its delimiters are not in the vocabulary.
    ],
)
def test_model_without_evidence_of_reasoning_gets_no_parser(tmp_path, model_type, template):
    write_checkpoint(tmp_path, "olmo-3" if model_type == "deepseek_v4" else "plain")
    for file_name, fields in (
        ("config.json", {"model_type": model_type}),
        ("tokenizer_config.json", {"chat_template": template}),
    ):
        path = tmp_path / file_name
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    args, _ = parse_server_flags(tmp_path)
    assert not args.reasoning_parser and args.scheduler_cls is None


@pytest.mark.slow
@pytest.mark.parametrize("family", ["hunyuan-a13b", "olmo-3"])
def test_tool_call_follows_a_multi_token_end_delimiter(checkpoint, family):
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 42}}\n</tool_call>'
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with run_fake_server(checkpoint(family), flags) as server:
        server.core.delimiters, server.core.per_step = FAMILIES[family].delimiters, (1, 3)
        for stream in (False, True):
            for script in (SCRIPT, SHORT_SCRIPT):
                fields = {"tools": TOOLS, "stop_policy": "confidence"}
                reply = send_chat(server, replace(script, answer=call), stream, **fields)
                assert (reply.content, reply.arguments) == ("", '{"a": 42}')
                assert reply.report["stopped"] == (script is SCRIPT)
