"""A server without a profile calibrates itself, over FakeEngineCore."""

import asyncio
from itertools import count
from unittest import mock

import pytest

from suffice.main import main
from suffice_engine.calibration import audit_budget
from suffice_engine.calibration.profile import load_profile
from suffice_engine.online import calibrator
from suffice_engine.vllm.frontend import choice_runner
from suffice_server.configuration import ServerConfig
from tests.support.analysis_problems import JSON_FORMAT
from tests.support.fake_model import Script, build_reasoning
from tests.support.fake_server import run_fake_server
from tests.support.http_client import send_chat

RISK = 0.5
"""It is certified by 7 audits without a change."""
SCRIPT = Script(think=build_reasoning(*["surely 4"] * 7), constrained='{"answer": {claim}}')
CHANGING_SCRIPT = Script(
    think=build_reasoning(*["surely 4"] * 6, "surely 5"), constrained=SCRIPT.constrained
)
_prompt_numbers = count()


@pytest.fixture(scope="module", autouse=True)
def accelerate_calibration():
    with (
        mock.patch.object(audit_budget, "AUDIT_TOKEN_SHARE", 9),
        mock.patch.object(calibrator, "MIN_WORKLOAD_REQUESTS", 1),
        mock.patch.object(calibrator.OnlineCalibrator, "sync_interval_seconds", 0),
        mock.patch("tests.support.fake_core.BLOCK_SIZE", 1),  # Forks recompute nothing.
    ):
        yield


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return ServerConfig(risk=RISK, audit_rate=0, state_directory=tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="module")
def shared_server(checkpoint, config):
    with run_fake_server(checkpoint(), config=config) as fake_server:
        yield fake_server


@pytest.fixture
def system_prompt(request):
    return f"You are the application of {request.node.name}."


def send_request(server, system_prompt, script=SCRIPT, number=None, **fields):
    """Return the reply once its audit is stored."""
    prompt = f"{script} {next(_prompt_numbers) if number is None else number}"
    messages = [{"role": "system", "content": system_prompt}, {"role": "user", "content": prompt}]
    reply = send_chat(server, "", messages=messages, **{"response_format": JSON_FORMAT} | fields)
    server.wait_until(lambda: not choice_runner._running_tasks)
    synchronization = server.app.state.suffice.engine.calibrator.wait_until_synchronized()
    asyncio.run_coroutine_threadsafe(synchronization, server.loop).result(10)
    return reply


def get_latest_workload(server):
    workloads = server.http.get("/v1/calibration").json()["data"]
    return [workload for workload in workloads if not workload["is_pool"]][-1]


def send_until_stopped(server, system_prompt, **options):
    """Return the replies up to the first that was stopped."""
    replies = [send_request(server, system_prompt, **options)]
    while not replies[-1].report["stopped"]:
        assert len(replies) < 12
        replies.append(send_request(server, system_prompt, **options))
    return replies


def test_workload_starts_stopping_and_keeps_its_state(server, checkpoint, config, system_prompt):
    baseline = send_request(server, system_prompt, stop_policy="off")
    *shadow_replies, stopped_reply = send_until_stopped(server, system_prompt)
    assert len(shadow_replies) >= 7
    for reply in shadow_replies:
        assert (reply.reasoning, reply.content) == (baseline.reasoning, baseline.content)
        assert reply.report["probe_tokens"] == 0 and "calibrating" in reply.report["note"]
    assert (stopped_reply.content, stopped_reply.report["reason"]) == (baseline.content, "draft")
    workload = get_latest_workload(server)
    assert (workload["state"], workload["format"], workload["progress"]) == ("stopping", "json", 1)
    assert workload["bound"] <= RISK and "drafts" in workload["level"]
    report = stopped_reply.report
    # FakeEngineCore does not pause reasoning during a draft, so it discards more than an engine.
    served_count = stopped_reply.usage["completion_tokens"] + report["probe_tokens"]
    served_ratio = served_count / baseline.usage["completion_tokens"]
    assert workload["token_ratio"] == pytest.approx(served_ratio, abs=0.02)
    assert b"surely" not in (config.state_directory / "calibration.sqlite").read_bytes()

    assert not send_request(server, system_prompt + " Another.").report["stopped"]
    assert not send_request(server, system_prompt, cache_salt="tenant").report["stopped"]
    with run_fake_server(checkpoint(), config=config) as restarted_server:
        assert send_request(restarted_server, system_prompt).report["stopped"]

    path = config.state_directory / "profile.json"
    arguments = [checkpoint(), "--from-state", config.state_directory, "--risk", RISK, "-o", path]
    main(["calibrate", *map(str, arguments)])
    (level,) = load_profile(path).levels
    assert (level.answer_format, level.changed_count) == ("json", 0)


def test_mathematical_workload_is_certified_with_probes(server, system_prompt):
    script = Script(think=SCRIPT.think.replace("\n\n", "\n\nWait. "))
    replies = send_until_stopped(server, system_prompt, script=script, response_format=None)
    assert replies[-1].report["reason"] == "confident"


def test_drift_turns_stopping_off(server, system_prompt):
    send_until_stopped(server, system_prompt)
    server.app.state.suffice.engine.config.audit_rate = 1
    for _ in range(4):
        assert send_request(server, system_prompt, CHANGING_SCRIPT).content == '{"answer": 5}'
    server.app.state.suffice.engine.config.audit_rate = 0
    assert get_latest_workload(server)["epoch"] == 2
    assert not send_request(server, system_prompt).report["stopped"]


@pytest.mark.parametrize(
    "build_fields",
    [
        lambda index: {"number": 0, "seed": index},
        lambda index: {"stop_policy": "draft"} if index else {},
        lambda index: {"min_tokens": 300 * bool(index)},
    ],
    ids=["seeds", "policy", "min_tokens"],
)
def test_client_settings_do_not_add_evidence(server, system_prompt, build_fields):
    send_request(server, system_prompt)
    for index in range(4):
        send_request(server, system_prompt, **build_fields(index))
    assert get_latest_workload(server)["audits"] <= 1


def test_unwritable_store_degrades_to_shadow_and_recovers(server, config, system_prompt):
    send_until_stopped(server, system_prompt)
    path = config.state_directory / "calibration.sqlite"
    backup_path = path.rename(path.with_suffix(".backup"))
    path.mkdir()
    with mock.patch.object(calibrator, "logger") as logger:
        *_, reply = (send_request(server, system_prompt) for _ in range(3))
    assert (reply.content, reply.report["stopped"]) == ('{"answer": 4}', False)
    assert logger.error.call_count == 1 and str(path) in logger.error.call_args.args[1]
    assert str(path) in server.http.get("/v1/calibration").json()["note"]
    path.rmdir()
    backup_path.rename(path)
    send_request(server, system_prompt)
    assert send_request(server, system_prompt).report["stopped"]
