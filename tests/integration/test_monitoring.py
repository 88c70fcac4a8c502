"""The dashboard and the alert rules, on real Prometheus."""

import json
import shutil
import subprocess
import time
from dataclasses import asdict
from operator import itemgetter

import pytest

from suffice_engine.calibration.savings import AuditTotals
from tests.support.fake_model import Script
from tests.support.http_client import send_chat
from tests.support.prometheus import DOCKER_DIRECTORY, run_prometheus

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus")


@pytest.mark.parametrize("arguments", ["check config prometheus.yml", "test rules alerts.test.yml"])
def test_promtool_accepts_config_and_alert_rules(arguments):
    result = subprocess.run(
        ["promtool", *arguments.split()], cwd=DOCKER_DIRECTORY / "prometheus", capture_output=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def build_replica_series(model_name, instance, totals):
    """Return promtool's input for a replica whose counters rise from zero to `totals`."""
    same_count = totals.audit_count - totals.changed_count - totals.incomparable_count
    counters = [
        ("requests", 'outcome="stopped"', totals.stop_count),
        ("requests", 'outcome="natural"', 1000),
        ("tokens", 'kind="probe"', totals.overhead_tokens - 7),
        ("tokens", 'kind="calibration"', 7),
        ("tokens", 'kind="thinking"', 1000),
        ("audits", 'answer="same"', same_count),
        ("audits", 'answer="changed"', totals.changed_count),
        ("audits", 'answer="incomparable"', totals.incomparable_count),
        ("audit_response_tokens", 'ending="full"', totals.baseline_tokens),
        ("audit_response_tokens", 'ending="early"', totals.stopped_tokens),
        ("audit_squared_savings", "", totals.squared_savings),
        ("repeated_stop_pairs", "", totals.repeated_pair_count),
        ("rollback_saved_tokens", "", totals.rollback_saved_tokens),
    ]
    labels = f'model_name="{model_name}", instance="{instance}", policy="auto", mode="live"'
    return [
        {"series": f"suffice_{name}_total{{{labels}, {label}}}", "values": f"0 {value}"}
        for name, label, value in counters
    ]


def test_rules_estimate_from_the_pooled_totals_of_a_models_replicas(tmp_path):
    replica_fields = {
        "stop_count": (900, 100),
        "repeated_pair_count": (5000, 0),
        "rollback_saved_tokens": (0, 3000),
        "overhead_tokens": (20_000, 5000),
        "audit_count": (28, 12),
        "baseline_tokens": (28_000, 9000),
        "stopped_tokens": (14_000, 8000),
        "squared_savings": (9_000_000, 200_000),
        "changed_count": (1, 4),
        "incomparable_count": (3, 0),
    }
    first, second, pooled = (
        AuditTotals(**{name: select(values) for name, values in replica_fields.items()})
        for select in (itemgetter(0), itemgetter(1), sum)
    )
    replicas = [("a", 0, first), ("a", 1, second), ("b", 2, second)]
    expression_tests = [
        {
            "expr": f'count by (model_name) (abs(suffice:{name}:estimate6h{{bound="{bound}"}} '
            f"/ {value} - 1) < 0.001)",
            "eval_time": "1m",
            "exp_samples": [{"labels": '{model_name="a"}', "value": 1}],
        }
        for name, estimate in (
            ("net_tokens_saved", pooled.estimate_net_savings()),
            ("answer_change_ratio", pooled.estimate_change_rate()),
        )
        for bound, value in asdict(estimate).items()
    ]
    test = {
        "interval": "1m",
        "input_series": [series for entry in replicas for series in build_replica_series(*entry)],
        "promql_expr_test": expression_tests,
    }
    path, rules_path = tmp_path / "test.json", DOCKER_DIRECTORY / "prometheus/alerts.yml"
    path.write_text(json.dumps({"rule_files": [str(rules_path)], "tests": [test]}))
    result = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_dashboard_query_returns_data(server, tmp_path):
    server.app.state.suffice.engine.config.audit_rate = 0.9
    send_chat(server, Script(), stop_policy="off")
    for fields in ({}, {"ignore_eos": True, "max_tokens": 200}):  # A draft, and a skipped draft.
        prompt = f"{Script(loop=bool(fields))} \\boxed{{}}"
        send_chat(server, prompt, stop_policy={"name": "draft", "start": 40}, **fields)
    with run_prometheus(server, tmp_path) as get_empty_queries:
        deadline = time.monotonic() + 60
        while get_empty_queries() and time.monotonic() < deadline:
            for _ in range(5):
                send_chat(server, Script())
            time.sleep(0.5)
        assert not get_empty_queries()
