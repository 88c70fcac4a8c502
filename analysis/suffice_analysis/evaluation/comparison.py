"""Replays arms over a corpus, separately for each source."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from suffice_analysis.evaluation.arms import (
    Arm,
    create_calibration_arms,
    create_comparison_arms,
    create_policy_arm,
    get_calibration_format,
)
from suffice_analysis.evaluation.corpus import Corpus
from suffice_analysis.evaluation.summary import Summary, summarize_arm
from suffice_analysis.evaluation.sweeps import parse_sweeps
from suffice_analysis.recording.trace import Trace
from suffice_engine.calibration.profile import find_profile
from suffice_engine.policies.auto import Auto


@dataclass(frozen=True)
class Comparison:
    """The summaries of several arms on the same problems."""

    title: str
    traces: Sequence[Trace]
    summaries: list[Summary]


@dataclass(frozen=True)
class Evaluation:
    corpus: Corpus
    comparisons: list[Comparison]
    common_arms: Sequence[Arm]
    """The arms that are replayed on every trace."""
    primary_arms: Sequence[Arm]
    """The requested policies and a calibrated `auto`, or else the candidates of `auto`."""

    def select_arms(self, arms: Sequence[Arm]) -> list[Comparison]:
        """Return the comparison of `arms`, which are common arms, on all traces of each source."""
        return [
            replace(
                comparison,
                title=source,
                summaries=[summary for summary in comparison.summaries if summary.arm in arms],
            )
            for source, subset in self.corpus.group_by_source().items()
            for comparison in self.comparisons
            if comparison.traces[0].source == source
            and len(comparison.traces) == len(subset.traces)
        ]

    def pool_sources(self, arms: Sequence[Arm] | None = None) -> Comparison:
        """Return the comparison of `arms`, by default the common arms, on all traces."""
        comparisons = self.select_arms(self.common_arms if arms is None else arms)
        summaries = [
            Summary(
                by_source[0].arm,
                [result for summary in by_source for result in summary.results],
                sum((summary.missing_counts for summary in by_source), Counter[str]()),
            )
            for by_source in zip(*(comparison.summaries for comparison in comparisons), strict=True)
        ]
        return Comparison("all sources", self.corpus.traces, summaries)


@dataclass(frozen=True)
class ReplayConfig:
    recording_paths: Sequence[Path]
    policy_specs: Sequence[str] = ()
    profile_path: Path | None = None
    max_trace_count: int | None = None
    """Per source."""


def replay_recordings(config: ReplayConfig, includes_standard_arms: bool) -> Evaluation:
    """The standard arms are the calibration arms, a calibrated `auto` and the comparison arms."""
    policies = parse_sweeps(config.policy_specs)
    corpus = Corpus.load(config.recording_paths).select_first(config.max_trace_count)
    header = corpus.header
    profile = find_profile(header.identity, config.profile_path)
    if includes_standard_arms and profile and profile.levels and Auto() not in policies:
        policies.insert(0, Auto())
    policy_arms = [create_policy_arm(policy, header, profile) for policy in policies]
    formats = set(map(get_calibration_format, corpus.traces))
    standard_arms = create_calibration_arms(header, formats) if includes_standard_arms else []
    arms = [*standard_arms, *policy_arms]
    groups: list[tuple[str, Sequence[Trace], list[Arm]]] = []
    for source, subset in corpus.group_by_source().items():
        compared_traces = subset.select_compared().traces if includes_standard_arms else []
        title = source
        if len(compared_traces) < len(subset.traces):
            groups.append((source, subset.traces, arms))
            title = f"{source}, with comparison policies"
        if compared_traces:
            groups.append((title, compared_traces, [*arms, *create_comparison_arms(header)]))
    comparisons = []
    arm_count = sum(len(group_arms) for _, _, group_arms in groups)
    with tqdm(total=arm_count, desc="Replaying", unit="arm", leave=False) as progress_bar:
        for title, traces, group_arms in groups:
            comparisons.append(Comparison(title, traces, []))
            for arm in group_arms:
                comparisons[-1].summaries.append(summarize_arm(arm, traces))
                progress_bar.update()
    primary_arms = policy_arms or [arm for arm in arms if arm.kind == "auto"]
    return Evaluation(corpus, comparisons, arms, primary_arms)
