"""Compares the tokens and answers of `auto` and `off` on a running server, in the same batch.

Run from the repository root: python -m benchmarks.live PROBLEMS [URL]
"""

import asyncio
import sys

from tqdm import tqdm

from suffice_analysis.datasets.problems import load_problems
from suffice_analysis.evaluation.summary import estimate_ratio
from suffice_analysis.evaluation.table import format_interval
from suffice_analysis.recording.store import SamplingSettings
from suffice_analysis.serving_benchmark.load import run_load


async def main(source, url="http://127.0.0.1:8000"):
    problems, settings = load_problems(source), SamplingSettings()
    with tqdm(total=2 * len(problems), unit="request") as progress_bar:
        loads = (
            run_load(url, policy, policy, problems, settings, len(problems), progress_bar.update)
            for policy in ("off", "auto")
        )
        off_run, auto_run = await asyncio.gather(*loads)
    for run in (off_run, auto_run):
        print(
            f"{run.label} on {len(problems)} problems:",
            f"{sum(timing.is_stopped for timing in run.timings)} stopped,",
            f"{sum(bool(timing.is_correct) for timing in run.timings)} correct,",
            f"{sum(timing.token_count for timing in run.timings)} tokens,",
            f"{sum(timing.recomputed_token_count for timing in run.timings)} recomputed",
        )
    timing_pairs = list(zip(auto_run.timings, off_run.timings, strict=True))
    ratio = estimate_ratio([(auto.token_count, off.token_count) for auto, off in timing_pairs])
    print("tokens, auto / off:", format_interval(ratio))
    regressed_count = sum(
        bool(off.is_correct and not auto.is_correct) for auto, off in timing_pairs
    )
    print("regressed:", regressed_count)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
