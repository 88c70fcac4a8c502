"""Selects the report's traces, and splits them at their probes, drafts and stops."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from suffice_analysis.evaluation.comparison import Evaluation
from suffice_analysis.evaluation.replay import ReplayResult
from suffice_analysis.evaluation.sufficiency import DEFAULT_PROBE
from suffice_analysis.recording.trace import ProbeRecord, Response, Trace
from suffice_engine.core.drafts import DraftResult

MAX_DISPLAYED_TRACES = 300


@dataclass(frozen=True)
class Segment:
    """Reasoning text, and the probe, drafts and stops at its end."""

    text: str
    probe_record: ProbeRecord | None
    draft_labels: Mapping[DraftResult, list[str]]
    """The labels of the arms that generate a draft here, by its result."""
    stop_labels: Mapping[tuple[Response, bool], list[str]]
    """The labels of the arms that stop here, by their response and whether it is degraded."""


@dataclass(frozen=True)
class TraceView:
    trace: Trace
    results_by_label: Mapping[str, ReplayResult]

    @property
    def stops_by_label(self) -> dict[str, ReplayResult]:
        results = self.results_by_label.items()
        return {label: result for label, result in results if result.stop_position is not None}

    @property
    def degraded_labels(self) -> list[str]:
        return [label for label, result in self.stops_by_label.items() if result.is_degraded]

    @property
    def labels_by_outcome(self) -> dict[str, list[str]]:
        stops = self.stops_by_label.items()
        return {
            "stopped": list(self.stops_by_label),
            "regressed": [label for label, result in stops if result.is_regressed],
            "changed": [label for label, result in stops if result.is_same_answer is False],
        }

    def split_reasoning(self) -> list[Segment]:
        """Split the reasoning at each position that was probed, drafted or stopped."""
        trace = self.trace
        records = {
            position: record
            for (position, probe), record in trace.probe_records.items()
            if probe == DEFAULT_PROBE or probe.until == "value"
        }
        draft_labels: dict[int, dict[DraftResult, list[str]]] = defaultdict(dict)
        for label, result in self.results_by_label.items():
            for draft in result.drafts:
                draft_labels[draft.position].setdefault(draft, []).append(label)
        stop_labels: dict[int, dict[tuple[Response, bool], list[str]]] = defaultdict(dict)
        for label, result in self.stops_by_label.items():
            assert result.stop_position is not None
            key = result.response, result.is_degraded
            stop_labels[result.stop_position].setdefault(key, []).append(label)
        positions = sorted({*records, *draft_labels, *stop_labels, trace.reasoning_end})
        return [
            Segment(
                "".join(trace.token_texts[token] for token in trace.tokens[start:end]),
                records.get(end),
                draft_labels.get(end, {}),
                stop_labels.get(end, {}),
            )
            for start, end in pairwise([0, *positions])
        ]


def build_trace_views(evaluation: Evaluation) -> list[TraceView]:
    """Return degraded traces first, then changed ones. Those of a primary arm take precedence."""
    results_by_key: dict[str, dict[str, ReplayResult]] = defaultdict(dict)
    for comparison in evaluation.comparisons:
        for summary in comparison.summaries:
            for result in summary.results:
                results_by_key[result.trace.key][summary.arm.label] = result
    primary_labels = {arm.label for arm in evaluation.primary_arms}

    def compute_priority(view: TraceView) -> list[int]:
        label_lists = view.degraded_labels, view.labels_by_outcome["changed"]
        primary_counts = [len(primary_labels.intersection(labels)) for labels in label_lists]
        return [*primary_counts, *map(len, label_lists)]

    # Sources are interleaved, so that MAX_DISPLAYED_TRACES does not exclude the last ones.
    subsets = evaluation.corpus.group_by_source().values()
    views = [
        TraceView(trace, results_by_key[trace.key])
        for traces in zip_longest(*(subset.traces for subset in subsets))
        for trace in filter(None, traces)
    ]
    return sorted(views, key=compute_priority, reverse=True)[:MAX_DISPLAYED_TRACES]
