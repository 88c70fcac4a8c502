"""Simulates online calibration on traffic that is resampled from a recording.

    python -m benchmarks.online_calibration RECORDING SOURCE [--runs N] [--risk RISK]

Each resampled trace stands for a new prompt. The decisions are made by the server's own classes.
"""

import argparse
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path

from suffice_analysis.evaluation.arms import create_candidate_arm, get_calibration_format
from suffice_analysis.evaluation.corpus import Corpus
from suffice_analysis.evaluation.replay import ReplayResult
from suffice_engine.calibration.audit_budget import AuditBudget
from suffice_engine.calibration.workload import (
    DEFAULT_RISK,
    ArmOutcome,
    CalibrationConfig,
    Workload,
    WorkloadState,
)
from suffice_engine.policies.candidates import CANDIDATES

AUDIT_RATE = 0.02
MAX_LEARNING_REQUESTS = 5000
MAX_DRIFT_REQUESTS = 100_000


@dataclass(frozen=True)
class Population:
    config: CalibrationConfig
    results: Sequence[dict[str, ReplayResult]]
    """For each trace, by arm."""
    weights: Sequence[float]

    def compute_change_rate(self, arm: str) -> float:
        changes = (_is_changed(results[arm]) for results in self.results)
        return statistics.fmean(changes, self.weights)

    def with_change_rate(self, arm: str, rate: float) -> "Population":
        """Reweight the traces whose answer `arm` changes, so that they are `rate` of all."""
        current_rate = self.compute_change_rate(arm)
        factor = rate / (1 - rate) * (1 - current_rate) / current_rate
        weights = [
            weight * (factor if _is_changed(results[arm]) else 1)
            for weight, results in zip(self.weights, self.results, strict=True)
        ]
        return Population(self.config, self.results, weights)


@dataclass
class Server:
    workload: Workload
    rng: random.Random
    served_token_count: int = 0
    audit_token_count: int = 0

    def serve_requests(self, population: Population) -> Iterator[str | None]:
        """Yield the applied arm after each request, until the workload is dormant."""
        config, workload, budget = population.config, self.workload, AuditBudget()
        cumulative_weights = list(accumulate(population.weights))
        state, arm = workload.get_state(config), workload.select_arm(config)
        while state is not WorkloadState.DORMANT:
            if arm and self.rng.random() >= AUDIT_RATE:
                yield arm
                continue
            (results,) = self.rng.choices(population.results, cum_weights=cumulative_weights)
            token_count = next(iter(results.values())).trace.baseline.token_count
            reserved_count = 0 if arm else budget.reserve_tokens()
            budget.add_served_tokens(token_count)
            self.served_token_count += token_count
            if reserved_count is not None:
                results = {key: results[key] for key in workload.list_audited_arms(config)}
                outcomes = {
                    key: ArmOutcome(result.total_token_count, not _is_changed(result))
                    for key, result in results.items()
                }
                workload.add_audit(config, token_count, outcomes)
                cost = _count_audit_tokens(list(results.values()))
                self.audit_token_count += cost
                budget.charge_tokens(cost, reserved_count)
                if not (arm := workload.select_arm(config)):
                    state = workload.get_state(config)
            yield arm


def _is_changed(result: ReplayResult) -> bool:
    return result.is_stopped and not result.is_same_answer


def _count_audit_tokens(results: Sequence[ReplayResult]) -> int:
    """Count each fork once, however many arms share it."""
    token_counts: dict[object, int] = {}
    for result in reversed(results):
        for observation in result.observations:
            token_counts["probe", observation.position] = observation.token_count
        for draft in result.drafts:
            token_counts.setdefault(("draft", draft.position), draft.token_count)
        if result.stop_position is not None and all(draft.rejection for draft in result.drafts):
            answer_token_count = result.response.token_count - result.stop_position
            token_counts["answer", result.stop_position] = answer_token_count
    return sum(token_counts.values())


def load_population(corpus: Corpus, risk: float) -> Population:
    """Use the candidates that are recorded on every trace."""
    candidates, results_by_candidate = [], []
    for candidate in CANDIDATES[get_calibration_format(corpus.traces[0])]:
        results = list(map(create_candidate_arm(candidate, corpus.header).replay, corpus.traces))
        complete_results = [result for result in results if isinstance(result, ReplayResult)]
        if len(complete_results) == len(results):
            candidates.append(candidate)
            results_by_candidate.append(complete_results)
    config = CalibrationConfig(candidates, risk)
    rows = [
        dict(zip(config.candidates_by_arm, row, strict=True))
        for row in zip(*results_by_candidate, strict=True)
    ]
    return Population(config, rows, [1.0] * len(rows))


def format_quantiles(counts: Sequence[int | None]) -> str:
    """None is a run in which the event did not occur."""
    ordered = sorted(count for count in counts if count is not None)
    median, high = (
        f"{ordered[index]:,}" if index < len(ordered) else "never"
        for index in (len(counts) // 2, len(counts) * 9 // 10)
    )
    return f"in {len(ordered)} of {len(counts)} runs; median {median}, 90th percentile {high}"


def run_simulation(corpus: Corpus, risk: float, run_count: int) -> None:
    population = load_population(corpus, risk)
    for arm, candidate in population.config.candidates_by_arm.items():
        print(f"{candidate}: changes {population.compute_change_rate(arm):.1%}")

    def create_server(seed: int) -> Server:
        workload = Workload(identity=corpus.header.identity, answer_format=None, is_pool=False)
        return Server(workload, random.Random(seed))

    start_counts, drift_counts, overheads = [], [], []
    for server in map(create_server, range(run_count)):
        arms = enumerate(islice(server.serve_requests(population), MAX_LEARNING_REQUESTS), 1)
        start_count, applied_arm = next(((n, arm) for n, arm in arms if arm), (None, None))
        start_counts.append(start_count)
        overheads.append(server.audit_token_count / server.served_token_count)
        if applied_arm and (rate := population.compute_change_rate(applied_arm)):
            requests = server.serve_requests(population.with_change_rate(applied_arm, 3 * rate))
            arms = enumerate(islice(requests, MAX_DRIFT_REQUESTS), 1)
            drift_counts.append(next((n for n, arm in arms if not arm), None))
    early_count = sum(count is not None and count <= 1000 for count in start_counts)
    print(f"Requests until stopping: {format_quantiles(start_counts)}; {early_count} within 1,000")
    print(
        f"Audit tokens until then: {statistics.fmean(overheads):.1%}, at most {max(overheads):.1%}"
    )
    if drift_counts:
        print(f"Requests until a tripled change rate is detected: {format_quantiles(drift_counts)}")

    rates = {
        arm: population.compute_change_rate(arm) for arm in population.config.candidates_by_arm
    }
    if first_changing_arm := next((arm for arm, rate in rates.items() if rate), None):
        unsafe = population.with_change_rate(first_changing_arm, 1.001 * risk)
        unsafe_arms = {arm for arm in rates if unsafe.compute_change_rate(arm) > risk}
        violation_count = sum(
            not unsafe_arms.isdisjoint(islice(server.serve_requests(unsafe), MAX_LEARNING_REQUESTS))
            for server in map(create_server, range(run_count, 2 * run_count))
        )
        print(
            f"With a change rate just above the risk: applied in {violation_count} of {run_count}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("source", help="the name of one source in the recording")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--risk", type=float, default=DEFAULT_RISK)
    args = parser.parse_args()
    corpora = Corpus.load([args.recording]).group_by_source()
    if args.source not in corpora:
        parser.error(f"unknown source {args.source!r}; the recording has {', '.join(corpora)}")
    run_simulation(corpora[args.source], args.risk, args.runs)


if __name__ == "__main__":
    main()
