"""Selects the certified candidate of `auto`, for offline and online calibration.

The loss is an answer after a stop that differs from the baseline's. Candidates are tested in a
fixed sequence that ends at the first failure, which bounds the family-wise error rate without a
correction for the number of tests (Learn-then-Test).
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from suffice_engine.calibration.profile import Candidate, RiskLevel

_ALTERNATIVE_WEIGHTS = {0.0: 0.3, 0.2: 0.3, 0.45: 0.25, 0.7: 0.15}
"""The prior over true change rates, as fractions of the rate under test."""
_BISECTION_STEP_COUNT = 20


@dataclass(frozen=True)
class CandidateResult:
    candidate: Candidate
    changed_count: int
    compared_count: int
    incomparable_count: int
    token_ratio: float
    upper_bound: float
    """On the rate of changed answers."""

    def __str__(self) -> str:
        return (
            f"{self.candidate}: {self.changed_count} of {self.compared_count} answers changed "
            f"(at most {self.upper_bound:.1%}), {self.incomparable_count} could not be compared, "
            f"{self.token_ratio:.2f} of the baseline's tokens"
        )

    def build_level(self, risk: float) -> RiskLevel:
        return RiskLevel(
            **dict(self.candidate),
            risk=risk,
            changed_count=self.changed_count,
            compared_count=self.compared_count,
            incomparable_count=self.incomparable_count,
            token_ratio=self.token_ratio,
        )


def list_certified_results(
    results: Sequence[CandidateResult], risk: float
) -> list[CandidateResult]:
    return list(takewhile(lambda result: result.upper_bound <= risk, results))


def select_cheapest_result(results: Iterable[CandidateResult]) -> CandidateResult | None:
    return min(results, key=lambda result: result.token_ratio, default=None)


def compute_log_evidence(changed_count: int, compared_count: int, rate: float) -> float:
    """Return the logarithm of a mixture likelihood ratio against a change rate of `rate` or more.

    The ratio is a supermartingale under that hypothesis, so by Ville's inequality it ever reaches
    1 / alpha with probability at most alpha.
    """
    log_terms = [
        math.log(weight)
        + (changed_count * math.log(fraction) if changed_count else 0)
        + (compared_count - changed_count) * math.log((1 - fraction * rate) / (1 - rate))
        for fraction, weight in _ALTERNATIVE_WEIGHTS.items()
        if fraction or not changed_count
    ]
    largest_term = max(log_terms)
    return largest_term + math.log(sum(math.exp(term - largest_term) for term in log_terms))


def compute_anytime_bound(changed_count: int, compared_count: int, alpha: float) -> float:
    """Return an upper bound on the change rate that holds at all sample sizes simultaneously."""
    low, high = 0.0, 1.0
    for _ in range(_BISECTION_STEP_COUNT):
        rate = (low + high) / 2
        is_rejected = compute_log_evidence(changed_count, compared_count, rate) >= -math.log(alpha)
        low, high = (low, rate) if is_rejected else (rate, high)
    return high
