"""The coverage of the savings interval, on traffic resampled from a recording."""

import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from scipy import stats

from suffice_analysis.evaluation.arms import create_candidate_arm
from suffice_analysis.evaluation.corpus import Corpus
from suffice_engine.calibration.profile import Candidate
from suffice_engine.calibration.savings import (
    AuditTotals,
    compute_wilson_interval,
    estimate_overall_savings,
)
from suffice_engine.policies.candidates import THRESHOLD_CANDIDATES

RECORDING = Path(__file__).parents[2] / "recordings/smollm3-3b-tuning.jsonl"
TRIAL_COUNT = 200


@pytest.fixture(scope="module")
def replay_results():
    corpus = Corpus.load([RECORDING])
    arm = create_candidate_arm(Candidate(probes=THRESHOLD_CANDIDATES[-1]), corpus.header)
    return list(map(arm.replay, corpus.traces))


def simulate_traffic(replay_results, rng, repeat_count, total_count=3000):
    """Return the totals and true net savings of requests, 3 of them seeded and repeated."""
    totals, saved_tokens = Counter(), 0
    for index, result in enumerate(rng.choices(replay_results, k=total_count)):
        request_count = repeat_count if index < 3 else 1
        baseline_tokens = result.trace.baseline.token_count
        stopped_tokens = result.response.token_count
        overhead_tokens = result.total_token_count - stopped_tokens
        if result.stop_position is not None and rng.random() < 0.02:
            totals.update(
                audit_count=1,
                baseline_tokens=baseline_tokens,
                stopped_tokens=stopped_tokens,
                squared_savings=(baseline_tokens - stopped_tokens) ** 2,
            )
            overhead_tokens += stopped_tokens - result.stop_position - result.discarded_token_count
        elif result.stop_position is not None:
            totals["stop_count"] += request_count
            totals["repeated_pair_count"] += request_count * (request_count - 1) // 2
            totals["answer_tokens"] += request_count * (stopped_tokens - result.stop_position)
            saved_tokens += request_count * (baseline_tokens - stopped_tokens)
        totals["overhead_tokens"] += request_count * overhead_tokens
    return AuditTotals(**totals), saved_tokens - totals["overhead_tokens"]


def compute_coverage(trials):
    estimates = [(totals.estimate_net_savings(), savings) for totals, savings in trials]
    covered_count = sum(estimate.low <= savings <= estimate.high for estimate, savings in estimates)
    return covered_count / len(trials)


def test_interval_covers_true_savings_of_distinct_requests(replay_results):
    rng = random.Random(0)
    trials = [simulate_traffic(replay_results, rng, 1) for _ in range(TRIAL_COUNT)]
    assert compute_coverage(trials) >= 0.88


def test_interval_covers_true_savings_only_if_repeats_are_counted(replay_results):
    rng = random.Random(0)
    trials = [simulate_traffic(replay_results, rng, 2000) for _ in range(TRIAL_COUNT)]
    assert compute_coverage(trials) >= 0.88
    trials = [(replace(totals, repeated_pair_count=0), savings) for totals, savings in trials]
    assert compute_coverage(trials) < 0.7


def test_overall_interval_covers_true_savings_with_few_audits(replay_results):
    rng, coverage = random.Random(0), []
    for _ in range(TRIAL_COUNT):
        totals, savings = simulate_traffic(replay_results, rng, 1, total_count=500)
        overall = estimate_overall_savings([totals], [])
        if "few_audits" in overall.stop_counts:
            coverage.append(overall.net_tokens.low <= savings <= overall.net_tokens.high)
    assert len(coverage) > TRIAL_COUNT / 2
    assert sum(coverage) / len(coverage) >= 0.8


def build_totals(savings, **fields):
    return AuditTotals(
        audit_count=len(savings),
        baseline_tokens=sum(savings),
        squared_savings=sum(saving**2 for saving in savings),
        **fields,
    )


@pytest.mark.parametrize("audit_count", [5, 30])
def test_margin_of_one_stop_is_the_student_prediction_interval(audit_count):
    savings = range(audit_count)
    scale = stats.tstd(savings) * (1 + 1 / audit_count) ** 0.5
    _, margin = build_totals(savings, stop_count=1).estimate_stop_savings()
    assert margin / scale == pytest.approx(stats.t.ppf(0.975, audit_count - 1), abs=0.01)


def test_overall_savings_count_the_cost_of_shadow_mode_but_not_its_projection():
    live_row = build_totals([100] * 30, stop_count=10, reasoning_tokens=2000, overhead_tokens=50)
    shadow_row = build_totals(
        [900] * 30,
        stop_count=30,
        answer_tokens=1000,
        overhead_tokens=100,
        shadow_draft_tokens=30,
        recomputed_tokens=20,
    )
    overall = estimate_overall_savings([live_row], [shadow_row])
    assert (overall.net_tokens.value, overall.percent.value) == (800, 20)
    assert overall.stop_counts == {"audits": 10}


def test_overall_margin_adds_the_rows_variances():
    row = build_totals(range(100, 130), stop_count=100)
    net_tokens = estimate_overall_savings([row] * 4, []).net_tokens
    assert net_tokens.high - net_tokens.value == pytest.approx(2 * row.estimate_stop_savings()[1])


def test_lower_bound_keeps_the_baseline_at_least_as_long_as_the_delivered_reasoning():
    row = build_totals([0, 0, 0, 0, 9000], stop_count=9, reasoning_tokens=900, answer_tokens=90)
    assert estimate_overall_savings([row], []).percent.low == -10


@pytest.mark.parametrize(("success_count", "trial_count"), [(0, 30), (3, 30), (500, 500)])
def test_wilson_interval_matches_scipy(success_count, trial_count):
    expected = stats.binomtest(success_count, trial_count).proportion_ci(method="wilson")
    estimate = compute_wilson_interval(success_count, trial_count)
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), abs=1e-12)
