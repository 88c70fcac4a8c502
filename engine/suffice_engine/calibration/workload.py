"""The state of online calibration for one workload, and every decision about it.

An arm is a policy that audits evaluate: a candidate, or the initial policy from a profile or a
fallback. The state holds counts only, never text.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import takewhile

from pydantic import BaseModel, ConfigDict

from suffice_engine.answers.base import FormatName
from suffice_engine.calibration.certification import (
    CandidateResult,
    compute_anytime_bound,
    compute_log_evidence,
    list_certified_results,
    select_cheapest_result,
)
from suffice_engine.calibration.digest import compute_key
from suffice_engine.calibration.profile import Candidate, ModelIdentity

DEFAULT_RISK = 0.05
CONFIDENCE = 0.95
MAX_TOKEN_RATIO = 0.95
"""A candidate must save more than the audits that monitor it cost."""

_MIN_AUDIT_COUNT = 30
"""Token ratios of fewer audits are ignored."""
_MAX_CHANGES_AT_RISK = 30
"""A candidate is abandoned if `_MAX_CHANGES_AT_RISK / risk` samples do not certify it."""
_DRIFT_FACTOR = 3
_DRIFT_THRESHOLD = 4.0
_RETRY_TOKEN_FACTOR = 150
"""A dormant workload is retried after serving this multiple of the tokens that its audits cost."""
_RETRY_REQUEST_COUNT = 2000
"""The retry also requires this many requests per epoch so far."""


class WorkloadState(StrEnum):
    SHADOW = "shadow"
    STOPPING = "stopping"
    DORMANT = "dormant"


@dataclass(frozen=True)
class ArmOutcome:
    """The result of one arm in one audit."""

    total_token_count: int
    is_same_answer: bool | None
    """None if the arm did not stop and the full-length response has no comparable answer."""


@dataclass(frozen=True)
class CalibrationConfig:
    candidates: Sequence[Candidate]
    """In the order of testing."""
    risk: float = DEFAULT_RISK
    initial_arm: str | None = None
    """The key of the policy that applies until a candidate is certified, if there is one."""

    @cached_property
    def candidates_by_arm(self) -> dict[str, Candidate]:
        return {compute_key(entry.model_dump_json()): entry for entry in self.candidates}


class ArmTotals(BaseModel):
    model_config = ConfigDict(extra="forbid")

    audit_count: int = 0
    compared_count: int = 0
    changed_count: int = 0
    baseline_token_count: int = 0
    total_token_count: int = 0
    upper_bound: float = 1.0
    """The lowest bound so far. Each is valid, because they hold simultaneously."""
    reference_rate: float | None = None
    """The change rate from which drift is measured, once the arm may be applied."""
    drift_score: float = 0.0
    """The CUSUM statistic for a rate of _DRIFT_FACTOR times `reference_rate`."""

    @property
    def token_ratio(self) -> float:
        return self.total_token_count / self.baseline_token_count if self.audit_count else 1.0

    def add_outcome(self, outcome: ArmOutcome, baseline_token_count: int, alpha: float) -> None:
        self.audit_count += 1
        self.baseline_token_count += baseline_token_count
        self.total_token_count += outcome.total_token_count
        if outcome.is_same_answer is None:
            return
        self.compared_count += 1
        self.changed_count += not outcome.is_same_answer
        counts, threshold = (self.changed_count, self.compared_count), -math.log(alpha)
        if self.upper_bound == 1 or compute_log_evidence(*counts, self.upper_bound) > threshold:
            self.upper_bound = min(self.upper_bound, compute_anytime_bound(*counts, alpha))
        if rate := self.reference_rate:
            drifted_rate = min(_DRIFT_FACTOR * rate, (1 + rate) / 2)
            is_same = outcome.is_same_answer
            ratio = (1 - drifted_rate) / (1 - rate) if is_same else drifted_rate / rate
            self.drift_score = max(0.0, self.drift_score + math.log(ratio))

    def is_refuted(self, risk: float) -> bool:
        """Return True if further audits are unlikely to certify the arm."""
        changes_at_risk = risk * self.compared_count
        max_changed_count = 0.8 * changes_at_risk + 1.3 * math.sqrt(changes_at_risk) + 1
        return self.upper_bound > risk and (
            self.changed_count > max_changed_count or changes_at_risk > _MAX_CHANGES_AT_RISK
        )

    def may_save_tokens(self, max_token_ratio: float) -> bool:
        return self.audit_count < _MIN_AUDIT_COUNT or self.token_ratio <= max_token_ratio

    def build_result(self, candidate: Candidate) -> CandidateResult:
        return CandidateResult(
            candidate,
            self.changed_count,
            self.compared_count,
            self.audit_count - self.compared_count,
            round(self.token_ratio, 3),
            self.upper_bound,
        )


class Traffic(BaseModel):
    model_config = ConfigDict(extra="forbid")

    request_count: int = 0
    served_token_count: int = 0
    audit_count: int = 0
    audit_token_count: int = 0

    def add_traffic(self, other: "Traffic") -> None:
        for field, value in other:
            setattr(self, field, getattr(self, field) + value)


class Workload(BaseModel):
    model_config = ConfigDict(extra="forbid")

    identity: ModelIdentity
    answer_format: FormatName | None
    is_pool: bool
    """Whether it holds the requests that are too few for a workload of their own."""
    epoch: int = 1
    """Drift and retries start a new epoch, which discards the earlier audits."""
    totals_by_arm: dict[str, ArmTotals] = {}
    drifted_initial_arm: str | None = None
    traffic: Traffic = Traffic()
    epoch_traffic: Traffic = Traffic()

    @property
    def alpha(self) -> float:
        """The error probability of this epoch. Those of all epochs sum to 1 - CONFIDENCE."""
        return (1 - CONFIDENCE) / (self.epoch * (self.epoch + 1))

    def get_totals(self, arm: str) -> ArmTotals:
        return self.totals_by_arm.get(arm) or ArmTotals()

    def get_state(self, config: CalibrationConfig) -> WorkloadState:
        if self.select_arm(config):
            return WorkloadState.STOPPING
        may_gain = any(
            self.get_totals(arm).may_save_tokens(MAX_TOKEN_RATIO)
            for arm in self._list_viable_arms(config)
        )
        return WorkloadState.SHADOW if may_gain else WorkloadState.DORMANT

    def select_arm(self, config: CalibrationConfig, is_strictest: bool = False) -> str | None:
        """Return the cheapest or the strictest certified arm, or else the initial arm, or None."""
        results = [
            self.get_totals(arm).build_result(candidate)
            for arm, candidate in config.candidates_by_arm.items()
        ]
        saving_results = [
            result
            for result in list_certified_results(results, config.risk)
            if result.token_ratio <= MAX_TOKEN_RATIO
        ]
        if best := select_cheapest_result(saving_results[:1] if is_strictest else saving_results):
            return list(config.candidates_by_arm)[results.index(best)]
        return config.initial_arm if self.can_apply_initial_arm(config) else None

    def can_apply_initial_arm(self, config: CalibrationConfig) -> bool:
        arm = config.initial_arm
        return bool(
            arm and arm != self.drifted_initial_arm and self.get_totals(arm).may_save_tokens(1)
        )

    def list_audited_arms(self, config: CalibrationConfig) -> list[str]:
        arm = self.select_arm(config)
        initial_arms = [arm] if arm and arm == config.initial_arm else []
        return [*initial_arms, *self._list_viable_arms(config)]

    def compute_progress(self, config: CalibrationConfig) -> float:
        """Return the evidence for the first candidate, as a fraction of what certifies it."""
        totals = self.get_totals(next(iter(config.candidates_by_arm)))
        evidence = compute_log_evidence(totals.changed_count, totals.compared_count, config.risk)
        progress = max(0.0, min(1.0, evidence / -math.log(self.alpha)))
        return 1.0 if totals.upper_bound <= config.risk else progress

    def add_audit(
        self,
        config: CalibrationConfig,
        baseline_token_count: int,
        outcomes: Mapping[str, ArmOutcome],
    ) -> None:
        applied_arm = self.select_arm(config)
        for arm, outcome in outcomes.items():
            totals = self.totals_by_arm.setdefault(arm, ArmTotals())
            if totals.reference_rate is None and arm == config.initial_arm:
                totals.reference_rate = 0.7 * config.risk
            totals.add_outcome(outcome, baseline_token_count, self.alpha)
            if totals.reference_rate is None and totals.upper_bound <= config.risk:
                observed_rate = (totals.changed_count + 1) / (totals.compared_count + 1)
                totals.reference_rate = min(observed_rate, config.risk / 2)
        if applied_arm and self.get_totals(applied_arm).drift_score >= _DRIFT_THRESHOLD:
            # The initial arm was certified on other traffic, so it is not a safe fallback either.
            self.drifted_initial_arm = config.initial_arm
            self._start_epoch()

    def add_traffic(self, config: CalibrationConfig, traffic: Traffic) -> None:
        self.traffic.add_traffic(traffic)
        self.epoch_traffic.add_traffic(traffic)
        totals = self.epoch_traffic
        if (
            totals.served_token_count >= _RETRY_TOKEN_FACTOR * totals.audit_token_count
            and totals.request_count >= _RETRY_REQUEST_COUNT * self.epoch
            and self.get_state(config) is WorkloadState.DORMANT
        ):
            self._start_epoch()

    def _list_viable_arms(self, config: CalibrationConfig) -> list[str]:
        """Return the candidates before the first refuted one."""
        return list(
            takewhile(
                lambda arm: not self.get_totals(arm).is_refuted(config.risk),
                config.candidates_by_arm,
            )
        )

    def _start_epoch(self) -> None:
        self.epoch, self.totals_by_arm, self.epoch_traffic = self.epoch + 1, {}, Traffic()
