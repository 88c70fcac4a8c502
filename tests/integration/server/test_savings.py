"""Audits, the estimates made from them, and the metrics."""

import json
import os
import re
import sqlite3
import subprocess
from contextlib import closing

import pytest

from suffice_client.types import Savings
from suffice_engine.calibration.profile import ModelIdentity, Profile, RiskLevel
from suffice_engine.policies.base import Plan
from suffice_engine.policies.candidates import THRESHOLD_CANDIDATES
from suffice_engine.policies.off import Off
from suffice_engine.vllm.frontend.request_context import RequestContext
from suffice_engine.vllm.identity import compute_fingerprint
from suffice_server.configuration import ServerConfig
from suffice_server.savings_store import FILE_NAME
from suffice_server.usage import MAX_SETTINGS_PER_POLICY
from tests.support.docs import REPOSITORY_ROOT, read_code_blocks
from tests.support.fake_model import Script, build_reasoning
from tests.support.fake_server import run_fake_server
from tests.support.http_client import CHAT_PATH, build_request, read_metric, send_chat
from tests.support.prometheus import reset_metrics

TOKEN_RATIO = 0.6
REASONING = build_reasoning(*["surely 42"] * 6)
SAME_ANSWER = Script(think=REASONING)
CHANGED_ANSWER = Script(think=REASONING, early="\nThe answer is \\boxed{41}.")
PROSE_ANSWER = Script(think=REASONING, answer="\nAll is well.")


@pytest.fixture(scope="module")
def shared_server(checkpoint, tmp_path_factory):
    """Return a server with its own state directory, and a profile with one level."""
    directory, model = tmp_path_factory.mktemp("savings"), str(checkpoint())
    counts = {"changed_count": 0, "compared_count": 99, "incomparable_count": 0}
    level = RiskLevel(probes=THRESHOLD_CANDIDATES[0], risk=0.05, token_ratio=TOKEN_RATIO, **counts)
    identity = ModelIdentity(model=model, revision=compute_fingerprint(model))
    Profile(identity=identity, confidence=0.95, levels=(level,)).save(directory / "profile.json")
    config = ServerConfig(
        stop_policy="confidence",
        profiles=[directory / "profile.json"],
        state_directory=directory,
        calibrates_online=False,
    )
    with run_fake_server(model, config=config) as fake_server:
        yield fake_server


@pytest.fixture(autouse=True)
def reset_savings(server):
    tracker = server.app.state.suffice.usage_tracker
    tracker.flush()
    with closing(connect_to_store(server)) as connection:
        connection.executescript("DELETE FROM sums; DELETE FROM occurrences")
    tracker.flush()
    tracker._settings_by_policy.clear()
    reset_metrics()


def connect_to_store(server):
    path = server.app.state.suffice.config.state_directory / FILE_NAME
    return sqlite3.connect(path, autocommit=True)


def count_total_tokens(reply):
    report = reply.report
    return reply.usage["completion_tokens"] + report["probe_tokens"] + report["discarded_tokens"]


def count_baseline_tokens(server, script, **fields):
    return send_chat(server, script, stop_policy="off", **fields).usage["completion_tokens"]


def set_audit_rate(server, audit_rate):
    server.app.state.suffice.engine.config.audit_rate = audit_rate


def get_savings(server):
    server.wait_until_idle()
    return Savings.model_validate(server.http.get("/v1/savings").json())


def get_rows(server):
    return [row for row in get_savings(server).data if row.policy != "off"]


def get_only_row(server):
    (row,) = get_rows(server)
    return row


def test_estimate_equals_true_savings_net_of_overhead(server):
    baseline_tokens = count_baseline_tokens(server, SAME_ANSWER)
    replies = [send_chat(server, SAME_ANSWER) for _ in range(5)]
    assert get_only_row(server).net_tokens_saved is None
    assert "too few" in get_only_row(server).note

    set_audit_rate(server, 1)
    replies += [send_chat(server, script) for script in [SAME_ANSWER] * 27 + [CHANGED_ANSWER] * 3]
    assert (replies[-1].content, replies[-1].report["reason"]) == (SAME_ANSWER.answer, "audit")
    row = get_only_row(server)
    expected_savings = baseline_tokens * 35 - sum(map(count_total_tokens, replies))
    assert row.net_tokens_saved.value == pytest.approx(expected_savings, abs=3)
    assert row.answer_change_rate.low < row.answer_change_rate.value == 0.1
    assert read_metric(server, "suffice_answer_change_ratio", bound="value") == 0.1
    totals = get_savings(server).totals
    assert totals.stops_by_basis == {"audits": 5}
    net_savings = totals.net_tokens_saved.value
    assert net_savings + totals.recomputed_tokens == pytest.approx(expected_savings, abs=3)


def test_totals_are_exact_until_a_stop_is_applied(server):
    assert get_savings(server).totals.percent_saved.value == 0
    reply = send_chat(server, SAME_ANSWER, stop_policy={"shadow": True})
    totals, token_count = get_savings(server).totals, reply.usage["completion_tokens"]
    cost = count_total_tokens(reply) - token_count + reply.report["recomputed_tokens"]
    assert (totals.requests, totals.delivered_tokens, totals.stops_by_basis) == (1, token_count, {})
    percent = totals.percent_saved
    assert percent.low == percent.value == percent.high == -100 * cost / token_count < 0
    assert totals.note.startswith("exact")


def test_first_stop_without_a_token_ratio_counts_as_saving_nothing(server):
    send_chat(server, SAME_ANSWER)
    totals = get_savings(server).totals
    assert totals.net_tokens_saved.value == -totals.overhead_tokens - totals.recomputed_tokens
    assert (totals.stops_by_basis, totals.percent_saved.high) == ({"none": 1}, None)
    assert "saving nothing" in totals.note


def test_token_ratio_is_a_labeled_prediction_until_audits_replace_it(server):
    script = Script(think=build_reasoning("surely 42") + " Wait, " + REASONING)
    reply = send_chat(server, script, stop_policy="auto")
    totals = get_savings(server).totals
    assert (totals.stops_by_basis, totals.percent_saved.high) == ({"token_ratio": 1}, None)
    assert "not measured" in totals.note
    predicted_savings = count_total_tokens(reply) * (1 / TOKEN_RATIO - 1)
    net_savings = totals.net_tokens_saved
    assert net_savings.value + totals.recomputed_tokens == pytest.approx(predicted_savings)
    assert net_savings.low == -totals.overhead_tokens - totals.recomputed_tokens

    set_audit_rate(server, 1)
    replies = [reply, *(send_chat(server, script, stop_policy="auto") for _ in range(5))]
    totals = get_savings(server).totals
    baseline_tokens = 6 * count_baseline_tokens(server, script)
    used_tokens = sum(map(count_total_tokens, replies)) + totals.recomputed_tokens
    assert totals.stops_by_basis == {"few_audits": 1}
    expected_percent = 100 * (1 - used_tokens / baseline_tokens)
    assert totals.percent_saved.value == pytest.approx(expected_percent, abs=0.1)


def test_ineligible_requests_are_reported_by_reason(server):
    for fields in (
        {},
        {"stop_policy": "off"},
        {"stop_policy": "off"},
        {"stop_policy": {"shadow": True}},
        {"stop_policy": {"name": "draft", "start": 40}, "ignore_eos": True, "max_tokens": 900},
        {"max_tokens": 1},
        {"stop": ["</think>"]},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ):
        send_chat(server, f"{Script(loop='ignore_eos' in fields)} \\boxed{{}}", **fields)
    shares = get_savings(server).totals.ineligible
    assert {reason: (share.requests, share.percent) for reason, share in shares.items()} == {
        "off": (2, 25),
        "shadow": (1, 12.5),
        "unsupported_request": (1, 12.5),
        "one_token": (1, 12.5),
        "stops_at_marker": (1, 12.5),
        "not_thinking": (1, 12.5),
    }
    assert read_metric(server, "suffice_ineligible_requests_total", reason="off") == 2


def test_request_without_a_calibrated_level_is_ineligible(server):
    send_chat(server, SAME_ANSWER, stop_policy="auto", response_format={"type": "json_object"})
    assert list(get_savings(server).totals.ineligible) == ["uncalibrated"]


def test_calibration_tokens_are_overhead(server):
    tracker = server.app.state.suffice.usage_tracker
    tracker.record_calibration_audit(RequestContext(Off(), Plan(Off())), 70)
    savings = get_savings(server)
    assert savings.data[0].overhead_tokens == -savings.totals.net_tokens_saved.value == 70
    assert read_metric(server, "suffice_tokens_total", kind="calibration") == 70


def test_shadow_mode_projects_savings_and_counts_prose_as_incomparable(server):
    set_audit_rate(server, 1)
    for _ in range(30):
        assert not send_chat(server, PROSE_ANSWER, stop_policy={"shadow": True}).report["stopped"]
    row = get_only_row(server)
    assert (row.mode, row.stops, row.incomparable) == ("shadow", 30, 30)
    assert row.net_tokens_saved.low > 30 * 150
    assert row.answer_change_rate is None


def test_seed_determines_whether_a_request_is_audited(server):
    set_audit_rate(server, 0.5)
    first_reasons, second_reasons = (
        [send_chat(server, SAME_ANSWER, seed=seed).report["reason"] for seed in range(10)]
        for _ in range(2)
    )
    assert first_reasons == second_reasons
    assert set(first_reasons) == {"audit", "confident"}


def test_budget_policy_is_not_audited(server):
    set_audit_rate(server, 1)
    reply = send_chat(server, SAME_ANSWER, stop_policy={"name": "budget", "tokens": 20})
    assert reply.report["stopped"]


@pytest.mark.parametrize("fields", [{"seed": 1}, {"temperature": 0}])
def test_repeated_request_is_one_audit_sample_at_full_cost(server, fields):
    set_audit_rate(server, 1)
    reports = [send_chat(server, SAME_ANSWER, **fields).report for _ in range(4)]
    row = get_only_row(server)
    assert row.audits == 1
    assert row.overhead_tokens == sum(
        report["probe_tokens"] + report["discarded_tokens"] for report in reports
    )
    send_chat(server, CHANGED_ANSWER, **fields)
    assert get_only_row(server).audits == 2


def test_repeated_stops_widen_the_interval(server):
    def get_interval_width(threshold, seeds):
        policy = {"threshold": threshold}
        set_audit_rate(server, 1)
        for index in range(30):
            script = Script(think=build_reasoning(*["surely 42"] * (2 + index % 2)))
            send_chat(server, script, stop_policy=policy)
        set_audit_rate(server, 0)
        for seed in seeds:
            send_chat(server, SAME_ANSWER, stop_policy=policy, seed=seed)
        (row,) = (row for row in get_rows(server) if row.settings == f"threshold={threshold}")
        return row.net_tokens_saved.high - row.net_tokens_saved.low

    ratio = get_interval_width(0.9, [0] * 10) / get_interval_width(0.91, range(10))
    assert ratio**2 == pytest.approx((10**2 / 30 + 10**2) / (10**2 / 30 + 10))


def test_rollback_has_exact_net_cost_without_audits(server):
    script = Script(think=build_reasoning(*[f"maybe {number}" for number in range(20)]))
    baseline_tokens = count_baseline_tokens(server, script, max_tokens=500)
    reply = send_chat(server, script, max_tokens=500)
    assert reply.report["reason"] == "max_tokens"
    row = get_only_row(server)
    savings = row.net_tokens_saved
    assert (row.rollbacks, row.stops, row.audits) == (1, 0, 0)
    assert savings.low == savings.high == baseline_tokens - count_total_tokens(reply)


def test_audit_that_is_rolled_back_uses_max_tokens_as_baseline(server):
    script = Script(think=build_reasoning(*["surely 42"] * 20))
    baseline_tokens = count_baseline_tokens(server, script, max_tokens=500)
    replies = [send_chat(server, script, max_tokens=500) for _ in range(3)]
    set_audit_rate(server, 1)
    replies += [send_chat(server, script, max_tokens=500) for _ in range(30)]
    row = get_only_row(server)
    assert (row.stops, row.rollbacks) == (3, 30)
    expected_savings = baseline_tokens * 33 - sum(map(count_total_tokens, replies))
    assert row.net_tokens_saved.value == pytest.approx(expected_savings, abs=3)


def test_each_configuration_has_its_own_row(server):
    for settings in ({}, {"trace": True}, {"threshold": 0.98}, {"threshold": 0.4, "repeats": 2}):
        send_chat(server, SAME_ANSWER, stop_policy=settings)
    send_chat(server, SAME_ANSWER, stop_policy={"name": "deer", "variant": "min"})
    assert [(row.policy, row.settings, row.stops) for row in get_rows(server)] == [
        ("confidence", "", 3),
        ("confidence", "threshold=0.4,repeats=2", 1),
        ("deer", "variant=min", 0),
    ]


def test_settings_label_has_bounded_cardinality_and_no_request_text(server):
    request_count = MAX_SETTINGS_PER_POLICY + 3
    for index in range(request_count):
        send_chat(server, SAME_ANSWER, stop_policy={"cue": f"secret {index} \\boxed{{"})
    stop_counts = {row.settings: row.stops for row in get_rows(server)}
    assert stop_counts.pop("other") == 3
    assert list(stop_counts.values()) == [1] * MAX_SETTINGS_PER_POLICY
    assert "secret" not in server.http.get("/metrics", follow_redirects=True).text
    with closing(connect_to_store(server)) as connection:
        assert "secret" not in "".join(connection.iterdump())


def test_totals_and_repeat_detection_survive_a_restart(checkpoint, tmp_path):
    config = ServerConfig(stop_policy="confidence", audit_rate=1, state_directory=tmp_path)
    with run_fake_server(checkpoint(), config=config) as first_server:
        send_chat(first_server, SAME_ANSWER, seed=1)
        for index in range(MAX_SETTINGS_PER_POLICY):
            policy = {"name": "budget", "tokens": index}
            send_chat(first_server, SAME_ANSWER, stop_policy=policy)
        first_server.wait_until_idle()

    config.stop_policy = '{"name": "budget", "tokens": 50}'
    with run_fake_server(checkpoint(), config=config) as second_server:
        assert get_savings(second_server).totals.requests == 1 + MAX_SETTINGS_PER_POLICY
        for seed in (1, 1, 2):
            send_chat(second_server, SAME_ANSWER, stop_policy="confidence", seed=seed)
        for fields in ({}, {"stop_policy": {"tokens": 51}}):
            send_chat(second_server, SAME_ANSWER, **fields)
        rows = {row.settings: row for row in get_rows(second_server)}
    assert rows[""].audits == 2
    assert {"tokens=50", "other"} <= rows.keys() and "tokens=51" not in rows


def test_totals_are_saved_periodically_and_responses_do_not_wait_for_the_store(server):
    query = "SELECT sum(value) FROM sums WHERE name = 'request_count'"
    with closing(connect_to_store(server)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        for seed in range(3):
            response = server.http.post(
                CHAT_PATH, json=build_request(SAME_ANSWER, seed=seed), timeout=5
            )
            assert response.is_success
        connection.execute("COMMIT")
        server.wait_until(lambda: connection.execute(query).fetchall() == [(3,)])


def test_unusable_store_keeps_figures_in_memory(server):
    send_chat(server, SAME_ANSWER)
    assert get_savings(server).is_persistent
    with closing(connect_to_store(server)) as connection:
        connection.execute("PRAGMA user_version = 99")
        send_chat(server, SAME_ANSWER)
        savings = get_savings(server)
        connection.execute("PRAGMA user_version = 1")
    assert (savings.totals.requests, savings.is_persistent) == (2, False)
    savings = get_savings(server)
    assert (savings.totals.requests, savings.is_persistent) == (2, True)


def test_every_series_has_the_model_name_of_vllm_series(server):
    set_audit_rate(server, 1)
    for policy in ("confidence", "off", "draft"):
        send_chat(server, SAME_ANSWER, stop_policy=policy)
    lines = server.http.get("/metrics", follow_redirects=True).text.splitlines()
    samples = [line for line in lines if line.startswith(("suffice_", "vllm:request_success"))]
    assert {line.startswith("suffice_") for line in samples} == {True, False}
    assert [line for line in samples if 'model_name="m"' not in line] == []


@pytest.mark.parametrize("has_prefix_cache", [True, False])
def test_probe_and_answer_cache_misses_are_counted_separately(server, has_prefix_cache):
    server.core.has_prefix_cache = has_prefix_cache
    names = [f"suffice_{role}_cache_misses_total" for role in ("probe", "answer")]
    initial_counts = {name: read_metric(server, name) for name in names}
    assert send_chat(server, Script()).report["probes"] == 2
    server.wait_until_idle()
    miss_counts = [read_metric(server, name) - initial_counts[name] for name in names]
    assert miss_counts == ([0, 0] if has_prefix_cache else [2, 1])


@pytest.mark.parametrize("policy", ["off", "confidence"])
def test_aborted_request_is_counted(server, policy):
    server.core.delay = 0.005
    script = Script(think=build_reasoning(*[f"maybe {number}" for number in range(20)]))
    body = build_request(script, stop_policy=policy, stream=True)
    with server.http.stream("POST", CHAT_PATH, json=body) as response:
        next(line for line in response.iter_lines() if "numbers" in line)
    server.wait_until(lambda: read_metric(server, "suffice_requests_total", policy=policy))
    assert read_metric(server, "suffice_requests_total", policy=policy, outcome="aborted") == 1
    assert read_metric(server, "suffice_tokens_total", policy=policy, kind="thinking") > 0


def test_documented_savings_command_returns_documented_fields(server):
    send_chat(server, SAME_ANSWER)
    (command,) = read_code_blocks("docs/monitoring.md", "sh")
    environment = os.environ | {"SUFFICE_URL": f"{server.url}/v1"}
    savings = json.loads(subprocess.check_output(["sh", "-c", command], env=environment))
    fields = [*savings["totals"], *savings["data"][0], "is_persistent"]
    page = (REPOSITORY_ROOT / "docs/monitoring.md").read_text()
    assert [field for field in fields if f"`{field}`" not in page] == []


def test_documented_metrics_match_exported_metrics(server):
    page = (REPOSITORY_ROOT / "docs/monitoring.md").read_text()
    exposition = server.http.get("/metrics", follow_redirects=True).text
    exported_names = re.findall(r"^# TYPE (suffice_\w+)(?<!_created) ", exposition, re.MULTILINE)
    assert set(re.findall(r"`(suffice_\w+)`", page)) == set(exported_names)
