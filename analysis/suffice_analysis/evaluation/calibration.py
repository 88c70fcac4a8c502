"""Certifies the candidates of `auto` on a recording, with the exact binomial bound."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy.special import betaincinv
from tqdm import tqdm

from suffice_analysis.evaluation.arms import create_candidate_arm, get_calibration_format
from suffice_analysis.evaluation.corpus import Corpus
from suffice_analysis.evaluation.summary import summarize_arm
from suffice_engine.answers.base import FormatName
from suffice_engine.calibration.certification import (
    CandidateResult,
    list_certified_results,
    select_cheapest_result,
)
from suffice_engine.calibration.profile import Candidate, ModelIdentity, Profile
from suffice_engine.errors import SufficeError
from suffice_engine.policies.candidates import CANDIDATES


@dataclass(frozen=True)
class Calibration:
    results: list[CandidateResult]
    profile: Profile | None
    """None if no risk was certified."""
    rejections: list[str]
    """One message per risk that was not certified, and per format with untested candidates."""

    def __str__(self) -> str:
        levels = self.profile.levels if self.profile else ()
        level_lines = (f"risk {level.risk}: {level}" for level in levels)
        return "\n".join([*map(str, self.results), *self.rejections, *level_lines])


def compute_upper_bound(event_count: int, trial_count: int, confidence: float) -> float:
    """Return the one-sided Clopper-Pearson upper bound on the event rate."""
    if event_count == trial_count:
        return 1.0
    return float(betaincinv(event_count + 1, trial_count - event_count, confidence))


def compute_min_sample_size(risk: float, confidence: float) -> int:
    """Return the number of comparable answers that certifies `risk` if none of them changes."""
    return math.ceil(math.log(1 - confidence) / math.log(1 - risk))


def calibrate_corpus(corpus: Corpus, risks: Sequence[float], confidence: float) -> Calibration:
    """Certify each answer format on its own traces."""
    results_by_format = {}
    for answer_format, candidates in CANDIDATES.items():
        traces = [
            trace for trace in corpus.traces if get_calibration_format(trace) is answer_format
        ]
        if traces:
            subset = Corpus(corpus.header, traces)
            results_by_format[answer_format] = _evaluate_candidates(subset, candidates, confidence)
    if not any(results_by_format.values()):
        raise SufficeError("the traces are incomplete; resume `suffice record`")
    return certify_results(corpus.header.identity, results_by_format, risks, confidence)


def certify_results(
    identity: ModelIdentity,
    results_by_format: Mapping[FormatName, Sequence[CandidateResult]],
    risks: Sequence[float],
    confidence: float,
) -> Calibration:
    all_results: list[CandidateResult] = []
    levels, rejections = [], []
    for answer_format, results in results_by_format.items():
        all_results += results
        if skipped_count := len(CANDIDATES[answer_format]) - len(results):
            rejections.append(
                f"{answer_format}: {skipped_count} candidates are not completely recorded, and "
                "were not tested; resume `suffice record`"
            )
        for risk in sorted(set(risks)) if results else ():
            best_result = select_cheapest_result(list_certified_results(results, risk))
            if best_result and best_result.token_ratio < 1:
                levels.append(best_result.build_level(risk))
                continue
            reason = (
                "no safe setting saves tokens"
                if best_result
                else _explain_rejection(results[0], risk, confidence)
            )
            rejections.append(f"{answer_format}, risk {risk}: not certified: {reason}")
    if not levels:
        return Calibration(all_results, None, rejections)
    profile = Profile(identity=identity, confidence=confidence, levels=tuple(levels))
    return Calibration(all_results, profile, rejections)


def _evaluate_candidates(
    corpus: Corpus, candidates: Sequence[Candidate], confidence: float
) -> list[CandidateResult]:
    """Return the results of the candidates that can be replayed on every trace."""
    results = []
    for candidate in tqdm(candidates, "Calibrating", leave=False):
        summary = summarize_arm(create_candidate_arm(candidate, corpus.header), corpus.traces)
        if not summary.missing_counts:
            results.append(
                CandidateResult(
                    candidate,
                    summary.changed_count,
                    summary.compared_count,
                    summary.incomparable_count,
                    round(summary.compute_token_ratio(), 3),
                    compute_upper_bound(summary.changed_count, summary.compared_count, confidence),
                )
            )
    return results


def _explain_rejection(strictest_result: CandidateResult, risk: float, confidence: float) -> str:
    changed_count, compared_count = strictest_result.changed_count, strictest_result.compared_count
    if compared_count < (min_count := compute_min_sample_size(risk, confidence)):
        return f"the sample is too small: {compared_count} comparable answers, {min_count} needed"
    if changed_count < risk * compared_count:
        return f"the sample is too small to bound the risk after {changed_count} changed answers"
    return f"the strictest setting changes {changed_count} of {compared_count} answers"
