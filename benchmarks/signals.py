"""Measures how well the stop margin and the MLP attributions predict a correct forced answer.

Run from the repository root: python -m benchmarks.signals [RECORDING]

Features are combined by logistic regression, cross-validated by trace. The samples are the
scheduled positions that have both a default probe and a circuit probe, which `suffice record`
runs at every scheduled position for the policy {"name": "circuit", "threshold": 30}.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import logit
from scipy.stats import bootstrap, mannwhitneyu
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from suffice_analysis.evaluation.corpus import Corpus
from suffice_analysis.evaluation.sufficiency import DEFAULT_PROBE, get_scheduled_points
from suffice_analysis.evaluation.table import format_table
from suffice_engine.policies.circuit import Circuit

FEATURE_SETS = (
    ("confidence",),  # The baseline for the other sets.
    ("margin",),
    ("margin", "attributions"),
    ("confidence", "margin"),
    ("confidence", "margin", "attributions"),
)
FOLD_COUNT = 10
RESAMPLE_COUNT = 500


class Sample(NamedTuple):
    trace_index: int
    is_correct: bool
    """True if the answers of both probes are correct."""
    features: dict[str, list[float]]


def collect_samples(corpus):
    """Yield a Sample for each scheduled position that has both probes."""
    for trace_index, trace in enumerate(corpus.traces):
        for point in get_scheduled_points(trace, corpus.header.settings.max_reasoning_tokens):
            default_record = trace.probe_records.get((point.position, DEFAULT_PROBE))
            circuit_record = trace.probe_records.get((point.position, Circuit().probe(point, ())))
            if default_record and circuit_record and circuit_record.observation.circuit:
                confidence = np.clip(default_record.observation.confidence, 1e-4, 1 - 1e-4)
                features = {
                    "confidence": [logit(confidence)],
                    "margin": [circuit_record.observation.margin],
                    "attributions": list(circuit_record.observation.circuit.values()),
                }
                yield Sample(
                    trace_index,
                    trace.is_sufficient(default_record) and trace.is_sufficient(circuit_record),
                    features,
                )


def predict_log_odds(samples, feature_names):
    """Return each sample's log-odds of being correct, from a model fitted without its trace."""
    return cross_val_predict(
        make_pipeline(StandardScaler(), LogisticRegression()),
        [np.concatenate([sample.features[name] for name in feature_names]) for sample in samples],
        [sample.is_correct for sample in samples],
        groups=[sample.trace_index for sample in samples],
        cv=GroupKFold(FOLD_COUNT),
        method="decision_function",
    )


def build_auroc_table(samples):
    """Return each feature set's AUROC and gain over the baseline, bootstrapped over traces."""
    trace_indices = np.array([sample.trace_index for sample in samples])
    labels = np.array([sample.is_correct for sample in samples])
    scores = np.column_stack([predict_log_odds(samples, names) for names in FEATURE_SETS])

    def compute_aurocs_and_gains(selected_traces):
        rows = np.concatenate([np.flatnonzero(trace_indices == index) for index in selected_traces])
        positives, negatives = scores[rows[labels[rows]]], scores[rows[~labels[rows]]]
        aurocs = mannwhitneyu(positives, negatives).statistic / (len(positives) * len(negatives))
        return np.concatenate([aurocs, aurocs - aurocs[0]])

    all_traces = np.unique(trace_indices)
    interval = bootstrap(
        (all_traces,),
        compute_aurocs_and_gains,
        n_resamples=RESAMPLE_COUNT,
        method="percentile",
        rng=0,
    ).confidence_interval
    aurocs, gains = np.split(np.column_stack([compute_aurocs_and_gains(all_traces), *interval]), 2)
    return [("features", "AUROC", "gain over confidence")] + [
        (
            ", ".join(feature_names),
            "{:.3f} [{:.3f}, {:.3f}]".format(*auroc),
            "{:+.3f} [{:+.3f}, {:+.3f}]".format(*gain),
        )
        for feature_names, auroc, gain in zip(FEATURE_SETS, aurocs, gains, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "recording", nargs="?", type=Path, default="recordings/smollm3-3b-tuning.jsonl"
    )
    recording_path = parser.parse_args().recording
    samples = list(collect_samples(Corpus.load([recording_path])))
    trace_count = len({sample.trace_index for sample in samples})
    if trace_count < FOLD_COUNT:
        parser.error(
            f"{recording_path} has {trace_count} traces with circuit probes and attributions; "
            f"at least {FOLD_COUNT} are required"
        )
    correct_count = sum(sample.is_correct for sample in samples)
    print(f"{len(samples)} positions in {trace_count} traces; {correct_count} are correct")
    print(format_table(build_auroc_table(samples)))


if __name__ == "__main__":
    main()
