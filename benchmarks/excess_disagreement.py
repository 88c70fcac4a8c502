"""Compares two losses for calibration without labels, against the true loss of accuracy.

    python -m benchmarks.excess_disagreement PUBLIC_TRACES [RECORDING]

`changed` is whether the answer after a stop differs from that of its own trace. `excess` is whether
it differs from an independent full-length answer, minus whether the trace's own answer does. Both
calibrate DEER's threshold on MATH-500 with the same audit tokens. RECORDING adds the three rates
of the policies that it compares, on its traces with a second seed.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.public_traces import Trace, load_traces, replay_trace, run_state_machine
from suffice_analysis.evaluation.arms import create_comparison_arms
from suffice_analysis.evaluation.corpus import Corpus
from suffice_analysis.evaluation.summary import summarize_arm
from suffice_analysis.recording.trace import RESEEDED_ARM
from suffice_engine.answers.boxed_math import BOXED_MATH, canonicalize_answer
from suffice_engine.policies.base import Plan
from suffice_engine.policies.fallback import MODEL_FAMILIES
from suffice_engine.policies.math_only import MathOnlyPolicy

THRESHOLDS = (0.9999, 0.999, 0.998, 0.995, 0.99, 0.98, 0.95, 0.9, 0.8)
RISKS = (0.02, 0.03, 0.05, 0.08, 0.12)
AUDIT_COST = 0.5
"""Of the forks, in baseline responses. `excess` costs one more response."""
AUDIT_BUDGET = 150
RUN_COUNT = 1000


def identify_answer(trace: Trace, stop_position: int | None = None) -> object:
    """Return a value that is equal for equal answers. The file has no text of a final answer."""
    probe = next((probe for probe in trace.probes if probe.position == stop_position), None)
    if probe is None or probe.same:
        probe = next((probe for probe in trace.probes if probe.same), None)
        if trace.correct or probe is None:
            return trace.correct or id(trace)
    return probe.correct or canonicalize_answer(probe.answer or "")


def measure_pairs(traces: Sequence[Trace], plan: Plan) -> NDArray[np.float64]:
    """Return changed, excess, accuracy loss, tokens and baseline tokens for each pair of seeds."""
    samples_by_problem = defaultdict(list)
    for trace in traces:
        position = run_state_machine(trace, plan)[0].decision_position
        answers = identify_answer(trace), identify_answer(trace, position)
        samples_by_problem[trace.problem_id].append((*answers, replay_trace(trace, plan, 0)))
    return np.array(
        [
            (
                stopped != full,
                (stopped != other) - (full != other),
                -totals.correct_count_change,
                totals.token_count,
                totals.baseline_token_count,
            )
            for samples in samples_by_problem.values()
            for (full, stopped, totals), (other, _, _) in permutations(samples, 2)
        ],
        dtype=np.float64,
    )


def compute_upper_bounds(losses: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return one-sided 95% normal bounds over the last axis, with one pseudo-loss added."""
    sample_count = losses.shape[-1] + 1
    mean, mean_square = ((np.sum(losses**power, -1) + 1) / sample_count for power in (1, 2))
    return np.asarray(mean + 1.645 * np.sqrt((mean_square - mean**2) / sample_count))


def compare_on_public_traces(traces: Sequence[Trace]) -> None:
    for model in sorted({trace.model for trace in traces}):
        subset = [t for t in traces if (t.model, t.dataset, t.finished) == (model, "math500", True)]
        family = next(family for family in MODEL_FAMILIES if family.includes_model(model))
        policies = (family.fallback_policy.model_copy(update={"threshold": t}) for t in THRESHOLDS)
        table = np.array(
            [measure_pairs(subset, Plan(MathOnlyPolicy(inner_policy=p))) for p in policies]
        )
        changed, excess, loss, tokens, baseline_tokens = table.mean(axis=1).T
        print(f"{model}, {len(subset)} traces")
        for row in zip(THRESHOLDS, changed, excess, loss, tokens / baseline_tokens, strict=True):
            print("  {}: changed {:.1%}, excess {:.1%}, loss {:.1%}, tokens {:.2f}".format(*row))
        for column, (name, cost) in enumerate(
            (("changed", AUDIT_COST), ("excess", AUDIT_COST + 1))
        ):
            size = RUN_COUNT, round(AUDIT_BUDGET / cost)
            indices = np.random.default_rng(0).integers(table.shape[1], size=size)
            bounds = compute_upper_bounds(table[:, indices, column])
            for risk in RISKS:
                certified_counts = np.cumprod(bounds <= risk, axis=0).sum(axis=0)
                mean_loss = np.array([0, *loss])[certified_counts].mean()
                mean_ratio = np.array([1, *tokens / baseline_tokens])[certified_counts].mean()
                print(f"  {name} at risk {risk}: loss {mean_loss:.2%}, tokens {mean_ratio:.3f}")


def compare_on_recording(corpus: Corpus) -> None:
    traces = [trace for trace in corpus.traces if RESEEDED_ARM in trace.responses_by_arm]
    for arm in create_comparison_arms(corpus.header):
        rows = []
        for result in summarize_arm(arm, traces).results if arm.kind != "baseline" else ():
            baseline, other = result.trace.baseline, result.trace.responses_by_arm[RESEEDED_ARM]
            is_stopped_same, is_full_same = (
                bool(BOXED_MATH.compare_responses(other.text, response.text))
                for response in (result.response, baseline)
            )
            loss = bool(baseline.is_correct) - bool(result.response.is_correct)
            rows.append((result.is_same_answer is False, is_full_same - is_stopped_same, loss))
        if rows:
            means = map(statistics.fmean, zip(*rows, strict=True))
            text = "changed {:.1%}, excess {:.1%}, loss {:.1%}".format(*means)
            print(f"{arm.label}, {len(rows)} traces: {text}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("public_traces", type=Path)
    parser.add_argument("recording", type=Path, nargs="?")
    args = parser.parse_args()
    compare_on_public_traces(load_traces(args.public_traces))
    if args.recording:
        compare_on_recording(Corpus.load([args.recording]))


if __name__ == "__main__":
    main()
