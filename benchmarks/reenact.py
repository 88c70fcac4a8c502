"""Times the baseline, `off` and `auto` on recorded responses, without the model's weights.

Run from the repository root:
python -m benchmarks.reenact RECORDING MODEL PROBLEMS CLIENTS:REQUESTS... [-- server flags]

The model has its real shape and random weights, and runs every forward pass. Its logits are then
replaced so that it emits the recorded reasoning, each probe's answer and confidence, and the answer
after an early exit. The timings are measured and the text comes from the recording.
"""

import argparse
import asyncio
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from transformers import AutoTokenizer

from benchmarks.playback_table import TABLE_PATH_VARIABLE, Continuation, PlaybackTable
from benchmarks.resource_usage import USAGE_COLUMNS, ResourceMonitor
from suffice_analysis.datasets.problems import Problem, load_problems
from suffice_analysis.datasets.prompts import render_prompt
from suffice_analysis.evaluation.table import format_table
from suffice_analysis.recording.store import Recording, SamplingSettings
from suffice_analysis.recording.trace import Trace
from suffice_analysis.serving_benchmark.load import run_load
from suffice_analysis.serving_benchmark.results import Run
from suffice_analysis.serving_benchmark.servers import Server, launch_servers
from suffice_analysis.serving_benchmark.suite import BASELINE_LABEL, format_runs
from suffice_engine.calibration.profile import ModelIdentity, find_profile

_WARM_UP_REQUEST_COUNT = 4


class Load(NamedTuple):
    client_count: int
    request_count: int


class Arm(NamedTuple):
    server: Server
    label: str
    policy: str | None


def parse_load(text: str) -> Load:
    return Load(*map(int, text.split(":")))


def iterate_continuations(
    trace: Trace, prompt: list[int], encode: Callable[[str], list[int]]
) -> Iterator[Continuation]:
    """Yield the full response, each probe's output and each answer after an early exit."""
    yield Continuation(prompt, trace.tokens)
    for (position, probe), record in trace.probe_records.items():
        if probe.until == "value":
            probe_prompt = encode(probe.render_prompt(trace.delimiters))
            context = prompt + trace.tokens[:position] + probe_prompt
            result = record.observation
            yield Continuation(context, encode(result.text), result.confidence)
    for (position, forced_text), answer in trace.stopped_responses.items():
        context = prompt + trace.tokens[:position] + encode(forced_text)
        yield Continuation(context, encode(answer.text))


def repeat_problems(problems: Sequence[Problem], total_count: int) -> Iterator[Problem]:
    """Cycle through `problems`, numbering each pass so that repeats miss the prefix cache."""
    for index in range(total_count):
        pass_index, problem_index = divmod(index, len(problems))
        (message,) = problems[problem_index].messages
        content = f"{pass_index}. {message['content']}"
        yield replace(problems[problem_index], messages=[message | {"content": content}])


def build_table(recording: Recording, model: str, problems: Sequence[Problem]) -> PlaybackTable:
    tokenizer, today = AutoTokenizer.from_pretrained(model), date.today().isoformat()
    continuations = (
        continuation
        for problem in problems
        for continuation in iterate_continuations(
            recording.traces[problem.key],
            render_prompt(tokenizer, problem.messages, today),
            tokenizer.encode,
        )
    )
    return PlaybackTable.from_continuations(continuations, tokenizer.eos_token_id)


def measure_arm(arm: Arm, problems: Sequence[Problem], client_count: int) -> tuple[Run, list[str]]:
    """Return the run's timings and its row of the resource usage table."""
    monitor = ResourceMonitor(arm.server.url, arm.server.process.pid)
    usage_row, finished_counts = [arm.label], count(1)

    def stop_monitor_after_last_response() -> None:
        if next(finished_counts) == len(problems):
            usage_row.extend(monitor.stop())

    load = run_load(
        arm.server.url,
        arm.label,
        arm.policy,
        problems,
        SamplingSettings(),
        client_count,
        stop_monitor_after_last_response,
    )
    return asyncio.run(load), usage_row


def compare_arms(arms: Sequence[Arm], problems: Sequence[Problem], loads: Sequence[Load]) -> None:
    for arm in arms:  # Kernels compile on first use.
        if arm.policy != "off":
            measure_arm(arm, problems[:_WARM_UP_REQUEST_COUNT], _WARM_UP_REQUEST_COUNT)
    for load in loads:
        results = [
            measure_arm(arm, problems[: load.request_count], load.client_count) for arm in arms
        ]
        runs, usage_rows = zip(*results, strict=True)
        usage_table = format_table([("arm", *USAGE_COLUMNS), *usage_rows])
        print(format_runs(runs), usage_table, sep="\n", end="\n\n", flush=True)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("model", help="needs a config and the recording's tokenizer")
    parser.add_argument("problems", help="the recorded problems, such as gsm8k@0:300")
    parser.add_argument("loads", nargs="+", type=parse_load, metavar="CLIENTS:REQUESTS")
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    args = parser.parse_args(arguments[:separator_index])

    recording = Recording.load(args.recording)
    request_count = max(load.request_count for load in args.loads)
    problems = list(repeat_problems(load_problems(args.problems), request_count))
    if missing_keys := sorted({problem.key for problem in problems} - recording.traces.keys()):
        parser.error(f"{args.recording} has no trace for problem {missing_keys[0]}")
    profile = find_profile(recording.header.identity)
    if profile is None:
        parser.error(f"no profile is shipped for the model of {args.recording}")

    with TemporaryDirectory() as directory:
        table_path, profile_path = Path(directory, "table.pt"), Path(directory, "profile.json")
        build_table(recording, args.model, problems).save(table_path)
        os.environ[TABLE_PATH_VARIABLE] = str(table_path)
        profile.model_copy(update={"identity": ModelIdentity(model=args.model)}).save(profile_path)
        worker = "GpuPlaybackWorker" if torch.cuda.is_available() else "CpuPlaybackWorker"
        flags = ["--load-format", "dummy", "--worker-cls", f"benchmarks.playback_worker.{worker}"]
        flags += arguments[separator_index + 1 :]
        suffice_flags = [*flags, "--profile", str(profile_path), "--audit-rate", "0"]
        with launch_servers(args.model, [*flags, "--plain"], suffice_flags) as (baseline, suffice):
            arms = [
                Arm(baseline, BASELINE_LABEL, None),
                Arm(suffice, "off", "off"),
                Arm(suffice, "auto", "auto"),
            ]
            try:
                compare_arms(arms, problems, args.loads)
            except BaseException:
                for server in (baseline, suffice):
                    print(server.log.read_text(errors="replace")[-8000:], file=sys.stderr)
                raise


if __name__ == "__main__":
    main(sys.argv[1:])
