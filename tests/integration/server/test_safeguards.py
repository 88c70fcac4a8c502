"""Every reply has an answer and none is worse than vLLM's, through vLLM's real handlers."""

import asyncio
import json
import time

import pytest

from suffice_engine.vllm.frontend.request_context import current_request
from suffice_engine.vllm.roles import get_role
from suffice_server.apis import Api
from tests.support.fake_model import EOS, FILLER, TURN, Script, build_reasoning
from tests.support.fake_server import run_fake_server
from tests.support.http_client import read_metric, send_chat
from tests.support.server_helpers import ANSWER, TOOLS, get_engine_requests, streamed_and_not

UNSURE_REASONING = build_reasoning(*["maybe 1"] * 12)
TOOL_CALL = '\n<tool_call>\n{"name": "add", "arguments": {"a": 42}}\n</tool_call>'
LOOP = "I will check it again. "


def run_generate(server, prompt, consume, policy="confidence", **sampling):
    """Call `generate` in the server's event loop, and pass its outputs to `consume`."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    async def generate():
        parser = server.app.state.suffice.request_parser
        request = parser.parse_request({"stop_policy": policy}, Api.CHAT)
        current_request.set(request)
        params = SamplingParams(output_kind=RequestOutputKind.DELTA, **sampling)
        return await consume(server.llm.generate(prompt, params, "request")), request.results[0]

    return asyncio.run_coroutine_threadsafe(generate(), server.loop).result(60)


def encode_prompt(server, script):
    return {"type": "token", "prompt_token_ids": server.core.encode(f"{script}\n{TURN}")}


async def join_text(outputs):
    return "".join([output.outputs[0].text async for output in outputs])


@streamed_and_not
@pytest.mark.parametrize("policy", ["auto", "confidence"])
@pytest.mark.parametrize(
    ("answer", "fields"),
    [
        (ANSWER, {"logprobs": True}),
        (TOOL_CALL, {"tools": TOOLS}),
        ("\nDone. Question: " + FILLER * 50, {"stop": ["Question:"]}),
    ],
    ids=["text", "tool-call", "stop-string"],
)
def test_response_that_fits_in_max_tokens_is_unchanged(server, stream, policy, answer, fields):
    script = Script(UNSURE_REASONING, answer)
    baseline = send_chat(server, script, stream, stop_policy="off", max_tokens=800, **fields)
    reply = send_chat(server, script, stream, stop_policy=policy, max_tokens=800, **fields)
    assert 600 < baseline.usage["completion_tokens"] < 800
    assert (reply, reply.report["reason"]) == (baseline, "natural")


@streamed_and_not
def test_rollback_answers_and_counts_the_discarded_tokens(server, stream):
    start_count = server.core.generated_token_count
    reply = send_chat(
        server, Script(UNSURE_REASONING), stream, stop_policy="deer", max_tokens=500, logprobs=True
    )
    assert (reply.content, reply.finish, reply.report["reason"]) == (ANSWER, "stop", "max_tokens")
    forced_count = len(server.core.encode("\n</think>"))
    counted = reply.usage["completion_tokens"] + reply.report["discarded_tokens"] - forced_count
    assert counted == server.core.generated_token_count - start_count
    assert not reply.logprobs or reply.logprobs[-1]["logprob"] == pytest.approx(-0.001)


@streamed_and_not
@pytest.mark.parametrize(
    ("script", "fields"),
    [
        (Script(), {"max_tokens": 300}),
        (Script(), {"stop": ["surely"]}),
        (Script(), {"thinking_token_budget": 20}),
        (Script(think=f"It is 42.{EOS}"), {}),
        (Script(think=LOOP, loop=True), {"max_tokens": 900}),
    ],
    ids=["max-tokens", "stop-string", "budget", "eos", "loop"],
)
def test_shadow_mode_changes_no_output(server, stream, script, fields):
    replies = [
        send_chat(server, script, stream, stop_policy=policy, **fields)
        for policy in ("off", {"shadow": True})
    ]
    assert replies[0] == replies[1]
    budget = get_engine_requests(server, "reasoning")[0].sampling_params.thinking_token_budget
    assert budget == fields.get("thinking_token_budget")


@streamed_and_not
@pytest.mark.parametrize("has_tools", [False, True])
@pytest.mark.parametrize(
    ("script_fields", "reason"),
    [
        ({"think": f"It is 42.{EOS}", "prefers_eos": True}, "early_eos"),
        ({"think": "Done.\n", "prefers_eos": True}, "early_eos"),
        ({"think": LOOP, "loop": True}, "loop"),
        ({"think": "I call. <tool_call>" + LOOP * 200}, "loop"),
    ],
    ids=["eos-in-reasoning", "eos-after-reasoning", "loop", "loop-in-tool-call"],
)
def test_uncalibrated_model_answers(server, stream, has_tools, script_fields, reason):
    script = Script(answer=TOOL_CALL if has_tools else ANSWER, **script_fields)
    fields = {"tools": TOOLS} if has_tools else {}
    reply = send_chat(server, script, stream, stop_policy="auto", **fields)
    assert json.loads(reply.arguments) == {"a": 42} if has_tools else reply.content == ANSWER
    assert reply.report["reason"] == reason
    assert reply.report["reasoning_tokens"] <= 500


@pytest.mark.parametrize("family", ["r1", "magistral", "gpt-oss"])
def test_every_family_answers_after_eos_and_loops(checkpoint, family):
    scripts = Script(think=f"It is 42.{EOS}"), Script(think=LOOP, loop=True)
    flags = ["--enable-auto-tool-choice", "--tool-call-parser"]
    flags.append("openai" if family == "gpt-oss" else "hermes")
    with run_fake_server(checkpoint(family), flags) as server:
        for script in scripts:
            for stream, fields in ((False, {}), (True, {}), (False, {"tools": TOOLS})):
                reply = send_chat(server, script, stream, **fields)
                assert (reply.content, reply.report["stopped"]) == (ANSWER, True)


@streamed_and_not
def test_budget_bounds_an_unclosed_tool_call(server, stream):
    script = Script(think="I call. <tool_call>" + UNSURE_REASONING)
    reply = send_chat(server, script, stream, thinking_token_budget=50)
    assert (reply.content, reply.report["reason"]) == (ANSWER, "budget")
    assert reply.report["discarded_tokens"] < 320


def test_multimodal_prompt_gets_an_answer_and_no_probes(server):
    multimodal_fields = {"mm_kwargs": {}, "mm_hashes": {}, "mm_placeholders": {}}

    def generate(script):
        prompt = encode_prompt(server, script) | {"type": "multimodal"} | multimodal_fields
        return run_generate(server, prompt, join_text, max_tokens=600)

    text, result = generate(Script(think=LOOP, loop=True))
    assert text.endswith(f"</think>{ANSWER}") and result.is_stopped
    assert generate(Script())[1].reason == "multimodal"
    assert not get_engine_requests(server, "probe")


@streamed_and_not
def test_audit_obeys_stop_strings(server, stream):
    server.app.state.suffice.engine.config.audit_rate = 1
    script = Script(answer=f"{ANSWER} Question: \\boxed{{7}} " + FILLER * 50)
    same_count = read_metric(server, "suffice_audits_total", answer="same")
    reply = send_chat(server, script, stream, stop=["Question:"])
    assert (reply.content, reply.report["reason"]) == (ANSWER + " ", "audit")
    assert reply.report["discarded_tokens"] < 40
    server.wait_until(
        lambda: read_metric(server, "suffice_audits_total", answer="same") > same_count
    )


def test_response_does_not_wait_for_its_audit(server):
    server.app.state.suffice.engine.config.audit_rate, server.core.delay = 1, 0.001
    audit_tokens = read_metric(server, "suffice_tokens_total", kind="audit")
    send_chat(server, Script(build_reasoning("surely 42"), early=FILLER * 200))
    assert [
        get_role(state.request.sampling_params) for state in [*server.core.running.values()]
    ] == ["audit"]
    server.core.per_step = (50, 50)
    expected = audit_tokens + 200 * 20
    server.wait_until(lambda: read_metric(server, "suffice_tokens_total", kind="audit") > expected)


def test_stop_does_not_wait_for_a_stalled_reader(server):
    async def stall_then_read(outputs):
        first_text = (await anext(outputs)).outputs[0].text
        deadline = time.monotonic() + 10
        while not get_engine_requests(server, "answer") or server.core.running:
            assert time.monotonic() < deadline
            await asyncio.sleep(0.01)
        return first_text + await join_text(outputs)

    prompt = encode_prompt(server, Script(loop=True))
    text, result = run_generate(server, prompt, stall_then_read, max_tokens=30_000)
    assert text.endswith(f"surely 42 then.\n\n</think>{ANSWER}")
    assert result.discarded_token_count < 30


@streamed_and_not
def test_no_stop_before_min_tokens(server, stream):
    reply = send_chat(server, Script(), stream, min_tokens=400)
    assert reply.report["stopped"] and reply.report["reasoning_tokens"] >= 400
    assert get_engine_requests(server, "answer")[0].sampling_params.min_tokens == 0


def test_long_probe_prompt_costs_no_more_than_the_response(server):
    policy = {"name": "confidence", "cue": "😀" * 245 + "\\boxed{", "gap": 16, "growth": 0}
    script = Script(build_reasoning(*["maybe 1"] * 20))
    reply = send_chat(server, script, stop_policy=policy)
    assert 980 < reply.report["probe_tokens"] <= 256 + reply.usage["completion_tokens"]


def test_answer_is_submitted_before_its_parent_is_aborted(server, monkeypatch):
    running_roles, add_request = [], server.core.add_request_async

    async def record_running_roles(request):
        if get_role(request.sampling_params) == "answer":
            states = server.core.running.values()
            running_roles.extend(get_role(state.request.sampling_params) for state in states)
        await add_request(request)

    monkeypatch.setattr(server.core, "add_request_async", record_running_roles)
    send_chat(server, Script())
    assert running_roles == ["reasoning"]


def test_policy_exception_fails_only_its_own_request(server, monkeypatch):
    from suffice_engine.policies.deer import Deer

    monkeypatch.setattr(Deer, "stop", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_generate(server, encode_prompt(server, Script()), join_text, "deer", max_tokens=999)
    assert send_chat(server, Script()).content == ANSWER
