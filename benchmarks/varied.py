"""Replays `auto` on non-mathematical prompts. Targets: no regression, at most 1.03 of the tokens.

Run from the repository root: python -m benchmarks.varied PROMPTS RECORDING

A prompt may have `expect`, patterns that its answer must match, or `tests` for the answer's Python.
That code is model output and runs without a sandbox, so use only a recording that you trust.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from suffice_analysis.evaluation.arms import create_policy_arm
from suffice_analysis.evaluation.corpus import Corpus
from suffice_analysis.evaluation.replay import ReplayResult
from suffice_analysis.evaluation.summary import estimate_token_ratio, summarize_arm
from suffice_analysis.evaluation.table import format_interval, format_missing_notes, format_table
from suffice_engine.answers.boxed_math import BOX_COMMAND
from suffice_engine.calibration.profile import find_profile
from suffice_engine.policies.auto import Auto

COLUMNS = (
    "prompts", "count", "probes", "stopped", "tokens / baseline", "graded", "correct",
    "baseline correct", "regressed", "boxes added",
)  # fmt: skip


class GradedResult(NamedTuple):
    result: ReplayResult
    is_correct: bool | None
    is_baseline_correct: bool | None


def passes_tests(code, tests):
    with TemporaryDirectory() as directory:
        command = ["timeout", "10", sys.executable, "-I", "-c", f"{code}\n{tests}"]
        return not subprocess.run(command, cwd=directory, input="", capture_output=True).returncode


def grade_response(prompt, text):
    """Return whether `text` is correct, or None if `prompt` has neither `tests` nor `expect`."""
    if "tests" in prompt:
        blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
        return any(passes_tests(block, prompt["tests"]) for block in blocks)
    if "expect" in prompt:
        return all(re.search(pattern, text) for pattern in prompt["expect"])
    return None


def format_row(category, graded_results):
    results = [graded.result for graded in graded_results]
    grades = [
        (is_correct, is_baseline_correct)
        for _, is_correct, is_baseline_correct in graded_results
        if is_baseline_correct is not None
    ]
    cells = (
        category,
        len(results),
        sum(len(result.observations) for result in results),
        sum(result.is_stopped for result in results),
        format_interval(estimate_token_ratio(results), digits=3),
        len(grades),
        sum(is_correct for is_correct, _ in grades),
        sum(is_baseline_correct for _, is_baseline_correct in grades),
        grades.count((False, True)),
        sum(
            BOX_COMMAND in result.response.text and BOX_COMMAND not in result.trace.baseline.text
            for result in results
        ),
    )
    return list(map(str, cells))


def main(prompts_path, recording_path):
    lines = Path(prompts_path).read_text(encoding="utf-8").splitlines()
    prompts = {prompt["id"]: prompt for prompt in map(json.loads, lines)}
    corpus = Corpus.load([Path(recording_path)])
    auto_arm = create_policy_arm(Auto(), corpus.header, find_profile(corpus.header.identity))
    summary = summarize_arm(auto_arm, corpus.traces)
    if len(summary.results) < len(prompts):
        notes = format_missing_notes([summary])
        sys.exit("\n".join([f"{recording_path} does not cover every prompt", *notes]))
    results_by_category, all_results = defaultdict(list), []
    for result in summary.results:
        prompt = prompts[result.trace.key.partition("/")[2]]
        graded = GradedResult(
            result,
            grade_response(prompt, result.response.text),
            grade_response(prompt, result.trace.baseline.text),
        )
        results_by_category[prompt["id"].partition("-")[0]].append(graded)
    for graded_results in results_by_category.values():
        all_results += graded_results
    rows = [format_row(category, results) for category, results in results_by_category.items()]
    print(format_table([COLUMNS, *rows, format_row("all", all_results)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
