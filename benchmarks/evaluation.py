"""Prints the tables of the held-out evaluation and plots its frontier, from its recording.

Run from the repository root: python -m benchmarks.evaluation [RECORDING [PLOT]]

Targets for `auto` on GSM8K: 0.50 of the tokens (0.65 at worst), twice DEER's saving, accuracy
within 1 point, and at most 4% regressed. On MATH: 0.60 (0.80 at worst), twice DEER's saving,
2 points and 8%. No comparison policy may be both cheaper and more accurate.
"""

import sys
from pathlib import Path

from suffice_analysis.evaluation.arms import (
    create_baseline_arm,
    create_comparison_arms,
    create_policy_arm,
)
from suffice_analysis.evaluation.calibration import compute_upper_bound
from suffice_analysis.evaluation.corpus import Corpus
from suffice_analysis.evaluation.summary import summarize_arm
from suffice_analysis.evaluation.table import format_summaries
from suffice_analysis.report.plots import plot_frontier
from suffice_engine.calibration.profile import find_profile
from suffice_engine.policies.auto import Auto
from suffice_engine.policies.budget import Budget
from suffice_engine.policies.circuit import Circuit
from suffice_engine.policies.deer import Deer
from suffice_engine.policies.inline import Inline
from suffice_engine.storage import write_text_atomically

FIXED_BUDGETS = {"gsm8k": (256, 300), "math500": (1024, 40)}
"""By source: the reasoning budget, and the number of problems recorded with it."""


def print_summaries(title, arms, traces):
    summaries = [summarize_arm(arm, traces) for arm in arms]
    print(format_summaries(title, summaries), end="\n\n")
    return summaries


def main(recording_path="recordings/smollm3-3b-evaluation.jsonl", plot_path="docs/frontier.svg"):
    corpus = Corpus.load([Path(recording_path)])
    header, profile = corpus.header, find_profile(corpus.header.identity)
    auto_arm, deer_arm, *circuit_arms = (
        create_policy_arm(policy, header, profile)
        for policy in (Auto(), Deer(), Circuit(), Inline())
    )
    for source, subset in corpus.group_by_source().items():
        summary, _ = print_summaries(source, [auto_arm, deer_arm], subset.traces)
        if not summary.missing_counts:
            bound = compute_upper_bound(summary.regressed_count, summary.graded_count, 0.95)
            print(f"The regression rate of auto is at most {bound:.1%}.\n")
        for is_capped, title in ((False, "ended by the model"), (True, "capped")):
            traces = [trace for trace in subset.traces if trace.baseline.is_capped == is_capped]
            print_summaries(f"{source}, {title}", [auto_arm, deer_arm], traces)
        if source in FIXED_BUDGETS:
            budget, trace_count = FIXED_BUDGETS[source]
            arms = [auto_arm, create_policy_arm(Budget(tokens=budget), header)]
            traces = subset.select_first(trace_count).traces
            print_summaries(f"{source}, with a fixed budget", arms, traces)
    arms = [create_baseline_arm(), auto_arm, *circuit_arms, *create_comparison_arms(header)]
    summaries = print_summaries("with comparison policies", arms, corpus.select_compared().traces)
    write_text_atomically(Path(plot_path), plot_frontier(summaries))


if __name__ == "__main__":
    main(*sys.argv[1:])
