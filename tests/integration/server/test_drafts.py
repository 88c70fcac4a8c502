"""Drafts through vLLM's HTTP server."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from suffice_engine.answers.base import FormatName
from suffice_engine.calibration.profile import ModelIdentity, Profile, RiskLevel
from suffice_engine.policies.candidates import THRESHOLD_CANDIDATES
from suffice_engine.policies.draft import DEFAULT_DRAFT_SETTINGS
from suffice_engine.vllm.identity import compute_fingerprint
from suffice_engine.vllm.roles import Role
from suffice_server.configuration import ServerConfig
from tests.support.analysis_problems import JSON_FORMAT
from tests.support.fake_model import Script, build_reasoning
from tests.support.fake_server import run_fake_server
from tests.support.http_client import (
    CONVERSATION_PATHS,
    read_metric,
    request_choices,
    send_chat,
    send_conversation,
)
from tests.support.server_helpers import TOOLS, get_engine_requests, streamed_and_not

POLICY = {"name": "draft", "start": 40, "gap": 50, "max_drafts": 6, "threshold": 0.9}
SCRIPT = Script(
    think=build_reasoning("maybe 7", *["likely 41"] * 3, *["surely 42"] * 12),
    answer="\nSo \\boxed{{claim}} it is.",
    constrained='{"answer": {claim}}',
)
PROMPT = f"{SCRIPT} Use \\boxed{{}}."


@pytest.fixture(scope="module")
def shared_server(checkpoint, tmp_path_factory):
    """Return a server that has three JSON levels, and a template without `reasoning_effort`."""
    counts = {"changed_count": 0, "compared_count": 99, "incomparable_count": 0}
    settings = DEFAULT_DRAFT_SETTINGS[FormatName.JSON].model_copy(
        update={"start": 100, "gap": 100, "confirm": False, "max_drafts": 8}
    )
    levels = [
        RiskLevel(
            answer_format=FormatName.JSON,
            draft=settings.model_copy(update={"threshold": threshold}),
            risk=risk,
            token_ratio=threshold,
            **counts,
        )
        for risk, threshold in ((0.05, 0.9), (0.1, 0.8), (0.2, 0.4))
    ]
    levels.append(RiskLevel(probes=THRESHOLD_CANDIDATES[0], risk=0.05, token_ratio=0.6, **counts))
    path = tmp_path_factory.mktemp("drafts") / "profile.json"
    directory = str(shutil.copytree(checkpoint(), path.with_name("model")))
    config_path = Path(directory, "tokenizer_config.json")
    config_path.write_text(config_path.read_text().replace("reasoning_effort", "verbosity"))
    identity = ModelIdentity(model=directory, revision=compute_fingerprint(directory))
    Profile(identity=identity, confidence=0.95, levels=tuple(levels)).save(path)
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    config = ServerConfig(profiles=[path], audit_rate=0)
    with run_fake_server(directory, flags, config) as fake_server:
        yield fake_server


@pytest.mark.parametrize("per_step", [(1, 1), (0, 7)])
def test_streamed_reply_equals_unstreamed_reply_with_logprobs_and_usage(server, per_step):
    server.core.per_step = per_step
    fields = {"stop_policy": POLICY | {"trace": True}, "logprobs": True}
    reply, streamed_reply = (send_chat(server, PROMPT, stream, **fields) for stream in (0, 1))
    assert reply == streamed_reply
    assert reply.content == "\nSo \\boxed{42} it is."
    assert len(reply.logprobs) == reply.usage["completion_tokens"]
    assert reply.content in "".join(entry["token"] for entry in reply.logprobs)
    assert all(not entry["top_logprobs"] for entry in reply.logprobs)
    *rejected, accepted = reply.report["draft_trace"]
    assert {draft["rejection"] for draft in rejected} == {"low_confidence"}
    assert (accepted["accepted"], accepted["text"]) == (True, reply.content)
    assert (reply.report["reason"], reply.report["drafts"]) == ("draft", len(rejected) + 1)
    assert reply.report["probe_tokens"] == sum(draft["tokens"] for draft in rejected)
    assert not get_engine_requests(server, Role.ANSWER)


@streamed_and_not
def test_each_choice_has_its_own_drafts(server, stream):
    single_reply = send_chat(server, PROMPT, stop_policy=POLICY)
    replies = request_choices(server, PROMPT, stream, stop_policy=POLICY, n=3)
    assert [reply.content for reply in replies] == [single_reply.content] * 3
    assert replies[0].usage["completion_tokens"] == 3 * single_reply.usage["completion_tokens"]


@pytest.mark.parametrize("path", CONVERSATION_PATHS)
@streamed_and_not
def test_every_api_delivers_the_accepted_draft(server, path, stream):
    reply = send_conversation(server, path, PROMPT, stream, stop_policy=POLICY)
    assert (reply.content.strip(), reply.report["reason"]) == ("So \\boxed{42} it is.", "draft")


@streamed_and_not
def test_draft_uses_the_sampling_parameters_and_stop_strings_of_the_request(server, stream):
    fields = {"temperature": 0.3, "top_p": 0.7, "stop": [" it is"]}
    reply = send_chat(server, PROMPT, stream, stop_policy=POLICY, **fields)
    assert (reply.content, reply.finish) == ("\nSo \\boxed{42}", "stop")
    assert reply.report["reason"] == "draft"
    params = get_engine_requests(server, Role.DRAFT)[-1].sampling_params
    assert (params.temperature, params.top_p) == (0.3, 0.7)


@streamed_and_not
def test_drafted_tool_call_is_delivered_as_a_call(server, stream):
    call = '\n<tool_call>\n{"name": "add", "arguments": {"a": {claim}}}\n</tool_call>'
    reply = send_chat(server, replace(SCRIPT, answer=call), stream, stop_policy=POLICY, tools=TOOLS)
    assert (reply.arguments, reply.finish) == ('{"a": 42}', "tool_calls")
    assert reply.report["reason"] == "draft"


def test_draft_that_reaches_max_tokens_is_not_accepted(server):
    script = replace(SCRIPT, early="\\boxed{{claim}} " + "and so on " * 50)
    policy = POLICY | {"threshold": 0, "trace": True}
    reply = send_chat(server, f"{script} \\boxed", stop_policy=policy, max_tokens=200)
    assert {draft["rejection"] for draft in reply.report["draft_trace"]} == {"too_long"}


@pytest.mark.parametrize(
    ("fields", "expected_value"),
    [
        ({}, 42),
        ({"reasoning_effort": "high", "stop_policy": {"name": "auto", "risk": 0.2}}, 42),
        ({"reasoning_effort": "medium"}, 42),
        ({"reasoning_effort": "low"}, 41),
        ({"stop_policy": {"name": "auto", "risk": 0.1}}, 41),
        ({"reasoning_effort": "minimal"}, 7),
        ({"reasoning_effort": "minimal", "stop_policy": {"name": "auto", "risk": 0.1}}, 41),
    ],
)
def test_auto_selects_the_json_level_by_effort_and_risk(server, fields, expected_value):
    reply = send_chat(server, SCRIPT, response_format=JSON_FORMAT, **fields)
    assert reply.content == f'{{"answer": {expected_value}}}'
    assert (reply.report["reason"], reply.report.get("note")) == ("draft", None)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"tools": TOOLS}, "uncalibrated_format"),
        ({"stop_policy": POLICY, "ignore_eos": True, "max_tokens": 900}, "unsupported_request"),
    ],
)
def test_report_and_metrics_give_the_reason_for_not_drafting(server, fields, reason):
    previous_count = read_metric(server, "suffice_draft_skips_total", reason=reason)
    reply = send_chat(server, f"{Script(loop='ignore_eos' in fields)} \\boxed", **fields)
    assert (reply.report["drafts"], reply.report["draft_skip_reason"]) == (0, reason)
    assert read_metric(server, "suffice_draft_skips_total", reason=reason) == previous_count + 1


def test_metrics_count_drafts_by_result(server):
    def read_counts():
        return [
            read_metric(server, "suffice_drafts_total", format="json", result=result)
            for result in ("accepted", "low_confidence")
        ]

    accepted_count, rejected_count = read_counts()
    draft_count = send_chat(server, SCRIPT, response_format=JSON_FORMAT).report["drafts"]
    assert draft_count > 1
    assert read_counts() == [accepted_count + 1, rejected_count + draft_count - 1]
