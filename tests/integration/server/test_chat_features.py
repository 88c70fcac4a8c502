"""Chat completion features across a stop."""

import json

import pytest

from suffice_engine.circuit.statement import ATTRIBUTION_KEY, has_attribution_flag
from suffice_engine.vllm.roles import ROLE_KEY
from tests.support.fake_model import FILLER, Script
from tests.support.http_client import (
    send_chat,
)
from tests.support.server_helpers import ANSWER, TOOLS, get_engine_requests, streamed_and_not


def test_forced_tokens_have_logprobs(server):
    reply = send_chat(server, Script(), logprobs=True, top_logprobs=1)
    assert len(reply.logprobs) == reply.usage["completion_tokens"]
    assert {"</think>": 0.0}.items() <= {
        entry["token"]: entry["logprob"] for entry in reply.logprobs
    }.items()
    streamed = send_chat(server, Script(), True, logprobs=True, top_logprobs=1).logprobs
    assert streamed[-10:] == reply.logprobs[-10:]


@streamed_and_not
@pytest.mark.parametrize("per_step", [(1, 1), (4, 4)])
@pytest.mark.parametrize("policy", ["confidence", "deer"])
def test_stop_strings_apply_only_to_the_answer(server, stream, per_step, policy):
    server.core.per_step = per_step
    script = Script(think="Is it 9.8?\n" + Script().think, answer="\nAbout 9.8 here. " + FILLER)
    reply = send_chat(server, script, stream, stop=["9.8", "\n"], stop_policy=policy)
    assert "9.8?" in reply.reasoning
    assert (reply.content, reply.finish) == ("\nAbout ", "stop")


def test_stop_string_matches_the_end_delimiter(server):
    reply = send_chat(server, Script(), stop=["</think>"])
    assert (reply.content, reply.report["reason"]) == ("", "stops_at_marker")


@streamed_and_not
@pytest.mark.parametrize("policy", ["confidence", "dynasor"])
def test_grammar_applies_after_a_stop(server, stream, policy):
    script = Script(answer='```json\n{"answer": 42}\n```')
    reply = send_chat(
        server, script, stream, response_format={"type": "json_object"}, stop_policy=policy
    )
    assert reply.report["stopped"]
    assert reply.content == '{"answer": 42}'


@streamed_and_not
def test_tool_call_is_parsed_after_a_stop(server, stream):
    script = Script(answer='\n<tool_call>\n{"name": "add", "arguments": {"a": 42}}\n</tool_call>')
    reply = send_chat(server, script, stream, tools=TOOLS)
    assert (json.loads(reply.arguments), reply.finish) == ({"a": 42}, "tool_calls")
    assert reply.report["stopped"]


def test_auto_does_not_probe_when_tools_are_offered(server):
    report = send_chat(server, Script(), tools=TOOLS, stop_policy="auto").report
    assert (report["probes"], report["stopped"]) == (0, False)
    assert "calibrating" in report["note"]


@streamed_and_not
@pytest.mark.parametrize("early", ["More.\n</think>It is 42.", "<think>More.\nIt is 42."])
def test_no_delimiter_is_generated_after_a_forced_end(server, stream, early):
    assert send_chat(server, Script(early=early), stream).content == "More.\nIt is 42."


@streamed_and_not
def test_delimiters_in_the_prompt_do_not_change_the_phase(server, stream):
    messages = [
        {"role": "user", "content": "what is <think> for?"},
        {"role": "assistant", "content": "<think>hm</think> A marker."},
        {"role": "user", "content": f"{Script()} </think>"},
    ]
    reply = send_chat(server, "", stream, messages=messages)
    assert (reply.content, reply.report["stopped"]) == (ANSWER, True)


def test_answer_inherits_sampling_parameters_and_probes_do_not(server):
    fields = {"cache_salt": "tenant", "max_tokens": 2000, "min_tokens": 100, "temperature": 0.9}
    send_chat(server, Script(), **fields, repetition_penalty=1.3, logit_bias={"5": 9})
    (answer,), probe = (
        get_engine_requests(server, "answer"),
        get_engine_requests(server, "probe")[0].sampling_params,
    )
    assert {request.cache_salt for request in server.core.requests} == {"tenant"}
    params = answer.sampling_params
    assert (params.max_tokens, params.min_tokens) == (2000 - 107, 0)
    assert (params.repetition_penalty, params.logit_bias) == (1.3, {5: 9})
    assert (probe.temperature, probe.repetition_penalty, probe.logit_bias) == (0, 1, None)


@streamed_and_not
def test_loop_gets_an_answer_except_under_off(server, stream):
    script = Script(think="and again ", loop=True)
    reply = send_chat(server, script, stream, max_tokens=200)
    assert (reply.content, reply.report["reason"]) == (ANSWER, "max_tokens")
    assert send_chat(server, script, stream, max_tokens=200, stop_policy="off").finish == "length"


@pytest.mark.parametrize("policy", ["off", "confidence"])
def test_reserved_vllm_xargs_keys_are_removed(server, policy):
    send_chat(server, Script(), stop_policy=policy, vllm_xargs={ROLE_KEY: "probe", "client_key": 1})
    assert server.core.requests[0].sampling_params.extra_args.get(ROLE_KEY) != "probe"
    assert server.core.requests[0].sampling_params.extra_args["client_key"] == 1


@pytest.mark.parametrize(
    ("fields", "has_attribution"),
    [
        ({"stop_policy": {"trace": True}}, True),
        ({"stop_policy": {"trace": True}, "logprobs": True}, False),
        ({"vllm_xargs": {ATTRIBUTION_KEY: 1}, "logprobs": True}, False),
    ],
)
def test_attribution_is_disabled_when_the_client_requests_logprobs(
    server, monkeypatch, fields, has_attribution
):
    monkeypatch.setattr(
        server.app.state.suffice.engine.backend, "watched_layer_count", 4
    )  # Not every build supports attribution.
    reply = send_chat(server, Script(), **fields)
    assert has_attribution_flag(server.core.requests[0].sampling_params) is has_attribution
    assert len(reply.logprobs) == (0 if has_attribution else reply.usage["completion_tokens"])
