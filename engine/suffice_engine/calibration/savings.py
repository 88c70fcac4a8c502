"""Estimates token savings and the answer change rate from audits."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import NormalDist

MIN_AUDIT_COUNT = 30
MIN_PROVISIONAL_AUDIT_COUNT = 5
"""The audits from which the overall savings use a row's mean."""
_NORMAL_QUANTILE = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class BoundedEstimate:
    value: float
    low: float
    high: float | None
    """None if the saving of some stops is not estimated from audits."""


class Basis(StrEnum):
    """The source of the saving that is attributed to a stop."""

    AUDITS = "audits"
    FEW_AUDITS = "few_audits"
    TOKEN_RATIO = "token_ratio"
    NONE = "none"


def compute_wilson_interval(success_count: float, trial_count: float) -> Estimate:
    """Return the proportion of successes with its Wilson score interval."""
    z_squared = _NORMAL_QUANTILE**2
    center = (success_count + z_squared / 2) / (trial_count + z_squared)
    variance = success_count * (trial_count - success_count) / trial_count + z_squared / 4
    margin = _NORMAL_QUANTILE * math.sqrt(variance) / (trial_count + z_squared)
    return Estimate(
        success_count / trial_count, max(0.0, center - margin), min(1.0, center + margin)
    )


@dataclass(frozen=True)
class AuditTotals:
    """Sums over the responses of one policy configuration. The field names are stored."""

    request_count: float = 0
    ineligible_counts: Mapping[str, float] = field(default_factory=dict)
    """Choices that no policy could have stopped, by reason."""
    reasoning_tokens: float = 0
    answer_tokens: float = 0
    recomputed_tokens: float = 0
    shadow_draft_tokens: float = 0
    """Drafts accepted in shadow mode: a real cost, which the projected savings exclude."""
    stop_count: float = 0
    """Applied stops or, in shadow mode, stop decisions."""
    predicted_stop_count: float = 0
    """Stops under a level with a calibrated token ratio."""
    predicted_savings: float = 0
    """Baseline tokens minus delivered tokens over those stops, according to that ratio."""
    repeated_pair_count: float = 0
    """Pairs of stops that belong to the same seeded or greedy request."""
    rollback_count: float = 0
    rollback_saved_tokens: float = 0
    """Baseline tokens minus delivered tokens over `max_tokens` rollbacks, which is exact."""
    overhead_tokens: float = 0
    """Probe, discarded, audit and calibration tokens."""
    audit_count: float = 0
    """Audits of distinct requests. The remaining fields are sums over these."""
    baseline_tokens: float = 0
    stopped_tokens: float = 0
    squared_savings: float = 0
    changed_count: float = 0
    incomparable_count: float = 0

    def estimate_net_savings(self) -> Estimate | None:
        """Return the tokens saved minus all overhead, or None if there are too few audits."""
        exact_savings = self.rollback_saved_tokens - self.overhead_tokens
        if self.rollback_count and not self.stop_count:
            return Estimate(exact_savings, exact_savings, exact_savings)
        if self.audit_count < MIN_AUDIT_COUNT:
            return None
        stop_savings, margin = self.estimate_stop_savings()
        net_savings = stop_savings + exact_savings
        return Estimate(net_savings, net_savings - margin, net_savings + margin)

    def estimate_stop_savings(self) -> tuple[float, float]:
        """Return the tokens that the stops saved before overhead, and the 95% margin of error."""
        audit_count = self.audit_count
        mean = (self.baseline_tokens - self.stopped_tokens) / audit_count
        variance = max(0.0, self.squared_savings - audit_count * mean**2) / (audit_count - 1)
        # This is a prediction interval: the error of the mean, plus the variance of the stops.
        # A request stopped m times saves the same amount each time, so it has weight m squared.
        squared_weights = self.stop_count + 2 * self.repeated_pair_count
        standard_error = math.sqrt(variance * (self.stop_count**2 / audit_count + squared_weights))
        return self.stop_count * mean, _approximate_t_quantile(audit_count - 1) * standard_error

    def estimate_change_rate(self) -> Estimate | None:
        """Return the fraction of changed answers, or None if too few audits were comparable."""
        compared_count = self.audit_count - self.incomparable_count
        if compared_count < MIN_AUDIT_COUNT:
            return None
        return compute_wilson_interval(self.changed_count, compared_count)


@dataclass(frozen=True)
class OverallSavings:
    delivered_tokens: int
    overhead_tokens: int
    recomputed_tokens: int
    net_tokens: BoundedEstimate
    percent: BoundedEstimate
    """`net_tokens` as a percentage of the baseline's tokens."""
    stop_counts: Mapping[Basis, int]


def estimate_overall_savings(
    live_rows: Sequence[AuditTotals], shadow_rows: Sequence[AuditTotals]
) -> OverallSavings:
    """Return what the applied stops and rollbacks saved, net of every row's overhead."""
    rows = [*live_rows, *shadow_rows]
    measured_savings = sum(row.rollback_saved_tokens for row in rows)
    predicted_savings = squared_margin = 0.0
    stop_counts: Counter[Basis] = Counter()
    for row in live_rows:
        if row.audit_count >= MIN_PROVISIONAL_AUDIT_COUNT:
            stop_savings, margin = row.estimate_stop_savings()
            measured_savings += stop_savings
            squared_margin += margin**2  # The rows' audits are independent samples.
            basis = Basis.AUDITS if row.audit_count >= MIN_AUDIT_COUNT else Basis.FEW_AUDITS
            stop_counts[basis] += int(row.stop_count)
        else:
            predicted_savings += row.predicted_savings
            stop_counts[Basis.TOKEN_RATIO] += int(row.predicted_stop_count)
            stop_counts[Basis.NONE] += int(row.stop_count - row.predicted_stop_count)

    answer_tokens = sum(row.answer_tokens for row in rows)
    delivered_tokens = answer_tokens + sum(row.reasoning_tokens for row in rows)
    overhead_tokens = sum(row.overhead_tokens + row.shadow_draft_tokens for row in rows)
    recomputed_tokens = sum(row.recomputed_tokens for row in rows)
    margin = math.sqrt(squared_margin)
    # The baseline contains all delivered reasoning, so stops can add at most the answers' tokens.
    value, low, high = (
        max(savings, -answer_tokens)
        for savings in (
            measured_savings + predicted_savings,
            measured_savings + min(0, predicted_savings) - margin,
            measured_savings + margin,
        )
    )
    has_upper_bound = not (stop_counts[Basis.TOKEN_RATIO] or stop_counts[Basis.NONE])

    def convert_savings(convert: Callable[[float], float]) -> BoundedEstimate:
        upper_bound = convert(high) if has_upper_bound else None
        return BoundedEstimate(convert(value), convert(low), upper_bound)

    def compute_net_tokens(savings: float) -> float:
        return savings - overhead_tokens - recomputed_tokens

    def compute_percent(savings: float) -> float:
        return 100 * compute_net_tokens(savings) / max(1, delivered_tokens + savings)

    return OverallSavings(
        int(delivered_tokens),
        int(overhead_tokens),
        int(recomputed_tokens),
        convert_savings(compute_net_tokens),
        convert_savings(compute_percent),
        {basis: stop_counts[basis] for basis in Basis if stop_counts[basis]},
    )


def _approximate_t_quantile(degrees_of_freedom: float) -> float:
    """Return Student's 97.5% quantile, within 0.01 for 4 or more degrees of freedom."""
    z = _NORMAL_QUANTILE
    cornish_fisher_terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return sum(term / degrees_of_freedom**order for order, term in enumerate(cornish_fisher_terms))
