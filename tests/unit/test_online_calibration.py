"""The decisions of online calibration, its bound, and its store."""

import math
import multiprocessing
import random
import sqlite3
import time
from contextlib import closing
from itertools import count

import pytest

from suffice_engine.answers.base import FormatName
from suffice_engine.calibration import workload_store
from suffice_engine.calibration.audit_budget import AuditBudget
from suffice_engine.calibration.certification import compute_anytime_bound, compute_log_evidence
from suffice_engine.calibration.database import StateError
from suffice_engine.calibration.profile import ModelIdentity
from suffice_engine.calibration.workload import ArmOutcome, CalibrationConfig, Traffic, Workload
from suffice_engine.calibration.workload_store import AuditSample, WorkloadStore, WorkloadUpdate
from suffice_engine.policies.candidates import CANDIDATES

CONFIG = CalibrationConfig(CANDIDATES[FormatName.JSON][:3])
PROFILE_CONFIG = CalibrationConfig(CONFIG.candidates, initial_arm="profile")
ARMS = list(CONFIG.candidates_by_arm)


def create_workload(is_pool=False):
    identity = ModelIdentity(model="m")
    return Workload(identity=identity, answer_format=FormatName.JSON, is_pool=is_pool)


def add_audits(workload, audit_count, periods=(0, 0, 0), token_counts=(60, 40, 50), config=CONFIG):
    """Each arm changes every `period`th answer. The initial arm behaves like the first."""
    for number in range(1, audit_count + 1):
        outcomes = {
            arm: ArmOutcome(token_count, not period or number % period != 0)
            for arm, period, token_count in zip(ARMS, periods, token_counts, strict=True)
        }
        outcomes["profile"] = outcomes[ARMS[0]]
        audited_arms = workload.list_audited_arms(config)
        workload.add_audit(config, 100, {arm: outcomes[arm] for arm in audited_arms})


def build_update(prompt="", is_pool=False, epoch=1):
    sample = AuditSample(prompt, epoch, 100, {ARMS[0]: ArmOutcome(50, True)})
    return WorkloadUpdate(create_workload(is_pool), CONFIG, Traffic(request_count=1), [sample])


@pytest.mark.parametrize(("rate", "alpha"), [(0.05, 0.05), (0.3, 0.025)])
def test_probability_of_ever_certifying_at_the_true_rate_is_below_alpha(rate, alpha):
    """Compute the exact probability over all sequences of 400 samples."""
    probabilities, certified_probability = [1.0], 0.0
    for sample_count in range(1, 401):
        pairs = zip([*probabilities, 0], [0, *probabilities], strict=True)
        probabilities = [same * (1 - rate) + changed * rate for same, changed in pairs]
        for changed_count in count():
            if compute_log_evidence(changed_count, sample_count, rate) < -math.log(alpha):
                break
            certified_probability += probabilities[changed_count]
            probabilities[changed_count] = 0
    assert alpha / 2 < certified_probability <= alpha


def test_bound_is_above_the_observed_rate_and_shrinks():
    bounds = [compute_anytime_bound(size // 50, size, 0.025) for size in (50, 500, 5000)]
    assert 0.02 < bounds[2] < bounds[1] < 0.05 < bounds[0]
    assert compute_anytime_bound(0, 0, 0.025) == compute_anytime_bound(9, 9, 0.025) == 1


def test_cheapest_certified_candidate_is_applied_after_enough_audits():
    workload = create_workload()
    add_audits(workload, 80)
    assert workload.get_state(CONFIG) == "shadow"
    assert 0.8 < workload.compute_progress(CONFIG) < 1
    add_audits(workload, 10)
    assert (workload.get_state(CONFIG), workload.select_arm(CONFIG)) == ("stopping", ARMS[1])
    assert workload.select_arm(CONFIG, is_strictest=True) == ARMS[0]


def test_candidates_after_a_refuted_one_are_neither_audited_nor_applied():
    workload = create_workload()
    add_audits(workload, 100, periods=(0, 5, 0))
    assert workload.list_audited_arms(CONFIG) == [workload.select_arm(CONFIG)] == ARMS[:1]


@pytest.mark.parametrize("options", [{"periods": (5, 0, 0)}, {"token_counts": (101, 99, 96)}])
def test_workload_that_cannot_gain_is_dormant_until_its_audits_are_amortized(options):
    workload = create_workload()
    add_audits(workload, 30, **options)
    workload.add_traffic(CONFIG, Traffic(audit_token_count=1000))
    workload.add_traffic(CONFIG, Traffic(request_count=9999, served_token_count=149_000))
    assert workload.get_state(CONFIG) == "dormant"
    workload.add_traffic(CONFIG, Traffic(served_token_count=1000))
    assert (workload.get_state(CONFIG), workload.epoch) == ("shadow", 2)


def test_incomparable_audits_are_not_evidence():
    workload = create_workload()
    for _ in range(200):
        workload.add_audit(CONFIG, 100, dict.fromkeys(ARMS, ArmOutcome(50, None)))
    assert workload.select_arm(CONFIG) is None


@pytest.mark.parametrize("config", [CONFIG, PROFILE_CONFIG], ids=["certified", "profile"])
def test_drift_returns_the_workload_to_shadow(config):
    workload = create_workload()
    add_audits(workload, 20 if config.initial_arm else 500, periods=(100,) * 3, config=config)
    assert (workload.get_state(config), workload.epoch) == ("stopping", 1)
    add_audits(workload, 20, periods=(4,) * 3, config=config)
    assert (workload.get_state(config), workload.epoch) == ("shadow", 2)


def test_profile_that_costs_tokens_is_no_longer_applied():
    workload = create_workload()
    add_audits(workload, 30, token_counts=(102,) * 3, config=PROFILE_CONFIG)
    assert workload.get_state(PROFILE_CONFIG) == "dormant"


def test_audit_tokens_stay_within_their_share_with_concurrent_audits():
    budget, rng, reservations, served_count, spent_count = AuditBudget(), random.Random(0), [], 0, 0
    for _ in range(3000):
        if (reserved_count := budget.reserve_tokens()) is not None:
            reservations.append(reserved_count)
        budget.add_served_tokens(token_count := rng.randint(100, 2000))
        served_count += token_count
        if len(reservations) > 5:
            budget.charge_tokens(cost := rng.randint(100, 1500), reservations.pop(0))
            spent_count += cost
    assert 0.13 < spent_count / served_count < 0.15


def test_store_counts_a_prompt_once_and_ignores_earlier_epochs(tmp_path):
    for update in (*map(build_update, "aba"), build_update("c", epoch=0)):
        WorkloadStore(tmp_path).apply_updates({"key": update})
    workload = WorkloadStore(tmp_path).load_workloads()["key"]
    assert (workload.traffic.request_count, workload.get_totals(ARMS[0]).audit_count) == (4, 2)


def test_full_store_accepts_pools_and_replaces_idle_workloads(tmp_path, monkeypatch):
    monkeypatch.setattr(workload_store, "MAX_WORKLOADS", 2)
    store = WorkloadStore(tmp_path)
    updates = {key: build_update(is_pool=key == "pool") for key in ("a", "b", "c", "pool")}
    assert list(store.apply_updates(updates)) == ["a", "b", "pool"]
    later_time = time.time() + 8 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later_time)
    store.apply_updates({"b": build_update(), "c": build_update()})
    assert list(store.load_workloads()) == ["b", "c"]


def write_updates(directory, name, counter):
    for index in count():
        WorkloadStore(directory).apply_updates({"key": build_update(f"{name}{index}")})
        counter.value += 1


def test_concurrent_writers_lose_nothing_when_they_are_killed(tmp_path):
    context = multiprocessing.get_context("fork")
    counters = [context.Value("i", 0, lock=False) for _ in range(2)]
    processes = [
        context.Process(target=write_updates, args=(tmp_path, name, counter))
        for name, counter in zip("ab", counters, strict=True)
    ]
    for process in processes:
        process.start()
    while min(counter.value for counter in counters) < 3 and all(p.is_alive() for p in processes):
        time.sleep(0.01)
    for process in processes:
        process.kill()
        process.join()
    workload = WorkloadStore(tmp_path).apply_updates({"key": build_update()})["key"]
    confirmed_count = 1 + sum(counter.value for counter in counters)
    assert 7 <= confirmed_count <= workload.traffic.request_count <= confirmed_count + 2
    assert workload.get_totals(ARMS[0]).audit_count == workload.traffic.request_count


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 2", "has version 2"),
        ("UPDATE workloads SET document = '{}'", "invalid workload: identity"),
    ],
)
def test_newer_or_damaged_store_is_rejected_and_kept(tmp_path, statement, message):
    store, path = WorkloadStore(tmp_path), tmp_path / "calibration.sqlite"
    store.apply_updates({"key": build_update()})
    with closing(sqlite3.connect(path, autocommit=True)) as connection:
        connection.execute(statement)
    content = path.read_bytes()
    with pytest.raises(StateError, match=message):
        store.apply_updates({"key": build_update("other")})
    assert path.read_bytes() == content
