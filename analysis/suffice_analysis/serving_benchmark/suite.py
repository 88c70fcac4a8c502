"""Measures every arm at every concurrency, sequentially."""

import asyncio
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from suffice_analysis.datasets.problems import Problem, load_problems
from suffice_analysis.evaluation.arms import format_policy_label
from suffice_analysis.evaluation.summary import estimate_ratio
from suffice_analysis.evaluation.table import format_interval, format_table
from suffice_analysis.output_path import prepare_output_path
from suffice_analysis.recording.store import SamplingSettings
from suffice_analysis.serving_benchmark.load import run_load
from suffice_analysis.serving_benchmark.results import Run, save_runs
from suffice_analysis.serving_benchmark.servers import launch_servers
from suffice_client.client import StopPolicy
from suffice_engine.errors import SufficeError
from suffice_engine.policies.base import Policy
from suffice_engine.policies.registry import serialize_policy

BASELINE_LABEL = "plain vLLM"
"""Bench files identify the baseline by this label."""
_COLUMNS = (
    "arm", "clients", "correct", "stopped", "tokens", "tokens / baseline", "recomputed",
    "requests/s", "speedup", "saturated speedup", "correct/s", "first answer p50", "p50", "p99",
    "max ITL",
)  # fmt: skip


@dataclass(frozen=True)
class BenchmarkConfig:
    model: str
    server_flags: Sequence[str]
    policies: Sequence[Policy]
    settings: SamplingSettings
    client_counts: Sequence[int]
    interleave_size: int | None = None
    """If set, both servers run together and the arms alternate after this many problems."""
    profile_path: Path | None = None


class _ServerPlan(NamedTuple):
    flags: Sequence[str]
    policies_by_label: dict[str, StopPolicy]


def run_benchmark(
    config: BenchmarkConfig, sources: Sequence[str], output_path: Path | None
) -> list[Run]:
    """Measure the problems of `sources`, and save the runs to `output_path` as they progress."""
    problems = [problem for source in sources for problem in load_problems(source)]
    if output_path:
        prepare_output_path(output_path, [*sources, *filter(None, [config.profile_path])])
    runs: list[Run] = []
    for runs in iterate_runs(config, problems):
        if output_path:
            save_runs(runs, output_path)
    return runs


def iterate_runs(config: BenchmarkConfig, problems: Sequence[Problem]) -> Iterator[list[Run]]:
    """Yield all runs so far after each batch of problems."""
    interleave_size, client_counts = config.interleave_size, config.client_counts
    if interleave_size and interleave_size < max(client_counts):
        raise SufficeError(
            f"--turn ({interleave_size}) must be at least the largest --clients value "
            f"({max(client_counts)})"
        )
    policies_by_label: dict[str, StopPolicy] = {
        format_policy_label(policy): serialize_policy(policy) for policy in config.policies
    }
    flags = list(config.server_flags)
    if config.profile_path:
        flags += ["--profile", str(config.profile_path)]
    plans = [
        _ServerPlan(_build_baseline_flags(flags), {BASELINE_LABEL: None}),
        _ServerPlan(flags, policies_by_label),
    ]
    batches = list(batched(problems, interleave_size or len(problems)))
    runs: dict[tuple[str, int], Run] = {}
    request_count = len(problems) * len(client_counts) * (len(policies_by_label) + 1)
    with tqdm(
        total=request_count, desc="Benchmarking", unit="request", smoothing=0
    ) as progress_bar:
        for active_plans in [plans] if interleave_size else [[plan] for plan in plans]:
            with launch_servers(config.model, *(plan.flags for plan in active_plans)) as servers:
                arms = [
                    (server.url, label, policy)
                    for server, plan in zip(servers, active_plans, strict=True)
                    for label, policy in plan.policies_by_label.items()
                ]
                for client_count, batch, arm in product(client_counts, batches, arms):
                    load = run_load(*arm, batch, config.settings, client_count, progress_bar.update)
                    run = asyncio.run(load)
                    key = (run.label, client_count)
                    runs[key] = runs[key].concatenate(run) if key in runs else run
                    yield list(runs.values())


def format_runs(runs: Sequence[Run]) -> str:
    baselines = {run.concurrency: run for run in runs if run.label == BASELINE_LABEL}
    sorted_runs = sorted(runs, key=lambda run: run.concurrency)
    rows = (_format_run_row(run, baselines[run.concurrency]) for run in sorted_runs)
    return format_table([_COLUMNS, *rows])


def _format_run_row(run: Run, baseline: Run) -> list[str]:
    timings = run.timings
    correct_count = sum(bool(timing.is_correct) for timing in timings)
    answer_times = [
        timing.time_to_first_answer for timing in timings if timing.time_to_first_answer is not None
    ]
    latency_quantiles = np.quantile([timing.seconds for timing in timings], [0.5, 0.99])
    token_pairs = [
        (timing.token_count, baseline_timing.token_count)
        for timing, baseline_timing in zip(timings, baseline.timings, strict=True)
    ]
    return [
        run.label,
        str(run.concurrency),
        f"{correct_count}/{sum(timing.is_correct is not None for timing in timings)}",
        str(sum(timing.is_stopped for timing in timings)),
        str(sum(timing.token_count for timing in timings)),
        format_interval(estimate_ratio(token_pairs)),
        str(sum(timing.recomputed_token_count for timing in timings)),
        f"{len(timings) / run.seconds:.3g}",
        f"{baseline.seconds / run.seconds:.2f}",
        f"{run.saturated_rate / baseline.saturated_rate:.2f}",
        f"{correct_count / run.seconds:.3g}",
        f"{np.median(answer_times):.1f} s" if answer_times else "-",
        *(f"{seconds:.1f} s" for seconds in latency_quantiles),
        f"{max(timing.max_inter_token_latency for timing in timings):.1f} s",
    ]


def _build_baseline_flags(flags: list[str]) -> list[str]:
    """Return `flags` with `--plain`, and without the options that `--plain` rejects."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    for name in (
        "--stop-policy",
        "--allowed-policies",
        "--max-reasoning-tokens",
        "--max-probe-ratio",
        "--profile",
        "--audit-rate",
        "--watch",
    ):
        parser.add_argument(name)
    return [*parser.parse_known_args(flags)[1], "--plain"]
