"""One process's view of one workload."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from suffice_engine.calibration.audit_budget import AuditBudget
from suffice_engine.calibration.workload import CalibrationConfig, Workload, WorkloadState
from suffice_engine.calibration.workload_store import WorkloadUpdate
from suffice_engine.core.drafts import DraftSkip
from suffice_engine.policies.base import Plan, Policy
from suffice_engine.policies.candidates import build_candidate_policy

logger = logging.getLogger("vllm.suffice")

_NOTES = {
    WorkloadState.SHADOW: "auto is calibrating on this traffic, and does not stop yet",
    WorkloadState.DORMANT: "auto found no safe setting that saves tokens on this traffic",
}


@dataclass
class WorkloadTracker:
    """Caches the decisions about a workload, which change only when it is read from the store."""

    key: str
    workload: Workload
    config: CalibrationConfig
    initial_plan: Plan
    on_update: Callable[["WorkloadTracker"], None]
    """Called when `pending_update` is created."""
    budget: AuditBudget = field(default_factory=AuditBudget)
    pending_update: WorkloadUpdate | None = None

    def __post_init__(self) -> None:
        self._policies_by_arm = {
            arm: build_candidate_policy(candidate, self.workload.answer_format)
            for arm, candidate in self.config.candidates_by_arm.items()
        }
        if self.config.initial_arm:
            self._policies_by_arm[self.config.initial_arm] = self.initial_plan.policy
        self._select_arms()

    def set_workload(self, workload: Workload) -> None:
        previous_decision, self.workload = (self.state, self._default_arm), workload
        self._select_arms()
        if (self.state, self._default_arm) != previous_decision:
            level = describe_level(self._default_arm, self.config) or "no level"
            logger.info("Suffice: workload %s is now %s, with %s.", self.key, self.state, level)

    def get_plan(self, effort: str, profile_plan: Plan) -> Plan:
        """`profile_plan` is the plan of the request's `auto` without online calibration."""
        arm = self._strictest_arm if effort == "high" else self._default_arm
        if effort in ("low", "minimal") and self.workload.can_apply_initial_arm(self.config):
            return profile_plan  # Only a profile has levels above the server's risk.
        if arm is None:
            note = f"{_NOTES[self.state]}: see workload {self.key} at /v1/calibration"
            return Plan(Policy(), note=note, draft_skip_reason=DraftSkip.UNCALIBRATED_FORMAT)
        if arm == self.config.initial_arm:
            return profile_plan
        token_ratio = self.workload.get_totals(arm).token_ratio
        return Plan(self._policies_by_arm[arm], token_ratio=token_ratio)

    def get_audited_policies(self) -> dict[str, Policy]:
        arms = self.workload.list_audited_arms(self.config)
        return {arm: self._policies_by_arm[arm] for arm in arms}

    def get_pending_update(self) -> WorkloadUpdate:
        if self.pending_update is None:
            self.pending_update = WorkloadUpdate(self.workload, self.config)
            self.on_update(self)
        return self.pending_update

    def _select_arms(self) -> None:
        self.state = self.workload.get_state(self.config)
        self._default_arm = self.workload.select_arm(self.config)
        self._strictest_arm = self.workload.select_arm(self.config, is_strictest=True)


def describe_level(arm: str | None, config: CalibrationConfig) -> str | None:
    if arm is None:
        return None
    return str(config.candidates_by_arm.get(arm, "the profile or the fallback"))
