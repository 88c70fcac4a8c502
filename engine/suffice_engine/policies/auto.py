"""The `auto` policy."""

import shlex
from dataclasses import replace
from typing import Literal

from pydantic import Field

from suffice_engine.answers.base import FormatName
from suffice_engine.calibration.profile import RiskLevel
from suffice_engine.core.drafts import DraftSkip
from suffice_engine.errors import SufficeError
from suffice_engine.policies.base import Plan, Policy, PolicyContext
from suffice_engine.policies.candidates import (
    THRESHOLD_CANDIDATES,
    build_candidate_policy,
    build_probe_policy,
)
from suffice_engine.policies.fallback import find_model_family
from suffice_engine.policies.math_only import MathOnlyPolicy


class Auto(Policy):
    """Combines drafts and probes, with settings calibrated for the model and the answer format."""

    name = "auto"

    risk: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="Maximum fraction of answers that stopping may change. "
        "Selects a level of the profile; the default is the lowest.",
    )
    effort: Literal["minimal", "low", "medium", "high"] = Field(
        default="medium",
        description="high selects the lowest risk level, low the second and minimal the highest, "
        "within `risk`. A request's reasoning_effort sets it if the chat template ignores that.",
    )

    def build_plan(self, context: PolicyContext) -> Plan:
        if self.risk is not None and context.profile is None:
            message = (
                f"risk requires a profile, and this model has none: {_describe_remedy(context)}"
            )
            raise SufficeError(message, "risk")
        level = self._select_level(context, context.answer_format or FormatName.MATH)
        has_constraint = context.has_tools or context.has_grammar
        if level and (context.answer_format or not has_constraint):
            plan = Plan(
                build_candidate_policy(level, context.answer_format), token_ratio=level.token_ratio
            )
            if level.draft:
                return plan
        elif has_constraint:
            # Probes assume that the model can finish its derivation in the answer.
            feature = "has a grammar" if context.has_grammar else "offers tools"
            note = f"no calibrated level for a request that {feature}: {_describe_remedy(context)}"
            plan = Plan(Policy(), note=note)
        elif (math_level := self._select_level(context, FormatName.MATH)) and math_level.probes:
            plan = Plan(build_probe_policy(math_level.probes))
        else:
            plan = _create_uncalibrated_plan(context)
        return replace(plan, draft_skip_reason=DraftSkip.UNCALIBRATED_FORMAT)

    def _select_level(self, context: PolicyContext, answer_format: FormatName) -> RiskLevel | None:
        levels = context.profile.list_levels(answer_format, self.risk) if context.profile else []
        if not levels:
            return None
        if self.effort == "high" or (self.effort == "medium" and self.risk is None):
            return levels[0]
        if self.effort == "low" and self.risk is None:
            cheaper_levels = (
                level for level in levels if level.token_ratio < levels[0].token_ratio
            )
            return next(cheaper_levels, levels[0])
        return levels[-1]


def _describe_remedy(context: PolicyContext) -> str:
    command = shlex.join(["suffice", "calibrate", context.model, "PROMPTS", *context.flags])
    return f"run `{command}` and serve with --profile"


def _create_uncalibrated_plan(context: PolicyContext) -> Plan:
    remedy = _describe_remedy(context)
    if family := find_model_family(context):
        note = f"no profile, so auto uses its fallback for {family.name} models: {remedy}"
        return Plan(MathOnlyPolicy(inner_policy=family.fallback_policy), note=note)
    note = (
        "no profile, so auto only reports where it would stop; "
        f"token limits and safeguards still apply: {remedy}"
    )
    return Plan(build_probe_policy(THRESHOLD_CANDIDATES[0]), is_shadow=True, note=note)
