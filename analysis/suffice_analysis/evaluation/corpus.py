"""The finished traces of one or more recordings of the same model."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from suffice_analysis.recording.store import Header, Recording
from suffice_analysis.recording.trace import BASELINE_ARM, RESEEDED_ARM, Trace
from suffice_engine.errors import SufficeError


@dataclass(frozen=True)
class Corpus:
    header: Header
    traces: Sequence[Trace]

    @classmethod
    def load(cls, paths: Sequence[Path]) -> Self:
        return cls.merge_recordings([Recording.load(path) for path in paths])

    @classmethod
    def merge_recordings(cls, recordings: Sequence[Recording]) -> Self:
        header, first_path = recordings[0].header, recordings[0].path
        traces: dict[str, Trace] = {}
        for recording in recordings:
            differences = header.identity.list_differences(recording.header.identity)
            if recording.header.settings != header.settings:
                differences.append("the sampling settings or length limits differ")
            if differences:
                raise SufficeError(
                    f"{recording.path} is incompatible with {first_path}: {'; '.join(differences)}"
                )
            for trace in _select_unbiased_traces(recording):
                if traces.setdefault(trace.key, trace) is not trace:
                    raise SufficeError(f"{trace.key} is in two recordings, and would count twice")
        if not traces:
            raise SufficeError(f"{first_path} has no usable trace yet; resume `suffice record`")
        return cls(header, list(traces.values()))

    def group_by_source(self) -> dict[str, Self]:
        return {
            source: replace(self, traces=[trace for trace in self.traces if trace.source == source])
            for source in sorted({trace.source for trace in self.traces})
        }

    def select_first(self, count: int | None) -> Self:
        """Return the first `count` traces of each source, or all if `count` is None."""
        subsets = self.group_by_source().values()
        traces = [trace for subset in subsets for trace in subset.traces[:count]]
        return replace(self, traces=traces)

    def select_compared(self) -> Self:
        """Return the traces for which the comparison arms were recorded.

        On other traces, a comparison arm is complete only if it needed no additional item, which
        would be a biased sample.
        """
        traces = [trace for trace in self.traces if RESEEDED_ARM in trace.responses_by_arm]
        return replace(self, traces=traces)


def _select_unbiased_traces(recording: Recording) -> list[Trace]:
    """Return each source's traces before its first interrupted one. Later ones are biased short."""
    traces, interrupted_sources = [], set()
    for trace in recording.traces.values():
        if trace.is_finished and trace.source not in interrupted_sources:
            traces.append(trace)
        elif BASELINE_ARM in trace.tokens_by_arm:
            interrupted_sources.add(trace.source)
    if interrupted_sources:
        print(
            f"{recording.path} was interrupted, and short traces finish first. Using the "
            f"{len(traces)} of {len(recording.finished_traces)} finished traces that precede an "
            "unfinished one; resume `suffice record` for the rest.",
            file=sys.stderr,
        )
    return traces
