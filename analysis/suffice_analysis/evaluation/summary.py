"""An arm's accuracy and token cost on a set of traces, paired with the baseline's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from suffice_analysis.evaluation.arms import Arm
from suffice_analysis.evaluation.replay import (
    MissingArm,
    MissingDraft,
    MissingProbe,
    MissingResponse,
    ReplayResult,
)
from suffice_analysis.recording.trace import Response, Trace, format_forced_answer
from suffice_engine.answers.boxed_math import BOXED_MATH
from suffice_engine.calibration.savings import Estimate, compute_wilson_interval

_RESAMPLE_COUNT = 2000
_MISSING_DESCRIPTIONS = {
    MissingProbe: "a probe",
    MissingResponse: "the answer after the stop",
    MissingDraft: "a draft",
    MissingArm: "a separately sampled run",
}


class AnchoringCounts(NamedTuple):
    """Counts of the runs that continued reasoning after an incorrect forced answer."""

    run_count: int
    anchored_count: int
    """The runs whose final answer is one of those forced answers."""
    baseline_count: int
    """The runs whose baseline, which has no forced answers, also gives one of them."""


@dataclass(frozen=True)
class Summary:
    arm: Arm
    results: Sequence[ReplayResult]
    missing_counts: Counter[str]
    """The number of traces that cannot be replayed, by a description of the missing item."""

    @property
    def graded_count(self) -> int:
        return sum(result.response.is_correct is not None for result in self.results)

    @property
    def correct_count(self) -> int:
        return sum(bool(result.response.is_correct) for result in self.results)

    @property
    def baseline_correct_count(self) -> int:
        return sum(bool(result.trace.baseline.is_correct) for result in self._get_graded_results())

    @property
    def regressed_count(self) -> int:
        return sum(result.is_regressed for result in self._get_graded_results())

    @property
    def improved_count(self) -> int:
        return self.correct_count - self.baseline_correct_count + self.regressed_count

    @property
    def changed_count(self) -> int:
        return sum(result.is_same_answer is False for result in self.results)

    @property
    def incomparable_count(self) -> int:
        return sum(result.is_same_answer is None for result in self.results)

    @property
    def compared_count(self) -> int:
        return len(self.results) - self.incomparable_count

    @property
    def stopped_count(self) -> int:
        return sum(result.is_stopped for result in self.results)

    def count_anchoring(self) -> AnchoringCounts:
        runs = [
            (result, answers)
            for result in self.results
            if (answers := _get_unaccepted_wrong_answers(result))
        ]
        return AnchoringCounts(
            len(runs),
            sum(_gives_any_answer(result.response, answers) for result, answers in runs),
            sum(_gives_any_answer(result.trace.baseline, answers) for result, answers in runs),
        )

    def estimate_accuracy(self) -> Estimate | None:
        """Return the accuracy or, if there are no references, the agreement with the baseline."""
        if self.graded_count:
            return compute_wilson_interval(self.correct_count, self.graded_count)
        if compared_count := self.compared_count:
            return compute_wilson_interval(compared_count - self.changed_count, compared_count)
        return None

    def compute_token_ratio(self) -> float:
        baseline_token_count = sum(result.trace.baseline.token_count for result in self.results)
        return sum(result.total_token_count for result in self.results) / baseline_token_count

    def estimate_token_ratio(self) -> Estimate:
        return estimate_token_ratio(self.results)

    def _get_graded_results(self) -> list[ReplayResult]:
        return [result for result in self.results if result.response.is_correct is not None]


def summarize_arm(arm: Arm, traces: Sequence[Trace]) -> Summary:
    results, missing_counts = [], Counter[str]()
    for trace in traces:
        if isinstance(result := arm.replay(trace), ReplayResult):
            results.append(result)
        else:
            missing_counts[_MISSING_DESCRIPTIONS[type(result)]] += 1
    return Summary(arm, results, missing_counts)


def estimate_token_ratio(results: Sequence[ReplayResult]) -> Estimate:
    """Return the total tokens of `results` divided by those of their baselines."""
    return estimate_ratio(
        [(result.total_token_count, result.trace.baseline.token_count) for result in results]
    )


def estimate_ratio(
    pairs: Sequence[tuple[float, float]], resample_count: int = _RESAMPLE_COUNT
) -> Estimate:
    """Return the ratio of the columns' sums, with a 95% paired percentile bootstrap interval."""
    from scipy.stats import bootstrap  # Importing it takes longer than replaying a recording.

    numerators, denominators = np.array(pairs).T
    ratio = float(numerators.sum() / denominators.sum())
    if len(pairs) == 1:  # `bootstrap` requires two observations.
        return Estimate(ratio, ratio, ratio)
    low, high = bootstrap(
        (numerators, denominators),
        _divide_sums,
        paired=True,
        n_resamples=resample_count,
        method="percentile",
        rng=0,
    ).confidence_interval
    return Estimate(ratio, float(low), float(high))


def _divide_sums(
    numerators: NDArray[np.number], denominators: NDArray[np.number], axis: int
) -> NDArray[np.floating]:
    return numerators.sum(axis) / denominators.sum(axis)


def _get_unaccepted_wrong_answers(result: ReplayResult) -> set[str]:
    """Return the incorrect forced answers after which an inline run continued reasoning."""
    return {
        format_forced_answer(record.observation)
        for record in result.inline_records
        if record.observation.canonical_answer
        and not record.observation.closed
        and not result.trace.is_sufficient(record)
    }


def _gives_any_answer(response: Response, forced_answers: set[str]) -> bool:
    return any(BOXED_MATH.compare_responses(response.text, answer) for answer in forced_answers)
