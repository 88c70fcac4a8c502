"""The `draft` policy, and the draft schedule that `auto` shares with it."""

from collections.abc import Mapping, Sequence

from suffice_engine.answers.base import FormatName
from suffice_engine.answers.boxed_math import is_mathematical
from suffice_engine.calibration.draft_settings import (
    DraftConfirmation,
    DraftCount,
    DraftGap,
    DraftKeywords,
    DraftLength,
    DraftSettings,
    DraftStart,
    DraftThreshold,
)
from suffice_engine.core.drafts import Draft, DraftRejection, DraftResult, DraftSkip
from suffice_engine.core.limits import is_budget_exhausted
from suffice_engine.core.probes import Observation, Probe
from suffice_engine.core.scanner import Point
from suffice_engine.core.stop import Stop
from suffice_engine.policies.base import REPORTING_FIELDS, Plan, Policy, PolicyContext
from suffice_engine.policies.doubt import Doubt

_JSON_SETTINGS = DraftSettings(
    start=0,
    gap=20,
    max_drafts=5,
    threshold=0.97,
    max_tokens=256,
    keywords="",
    confirm=True,
    typical_reasoning_tokens=300,
    typical_answer_tokens=30,
)
_TEXT_SETTINGS = _JSON_SETTINGS.model_copy(update={"keywords": "wait but however"})
DEFAULT_DRAFT_SETTINGS: Mapping[FormatName, DraftSettings] = {
    FormatName.JSON: _JSON_SETTINGS,
    FormatName.TOOL_CALL: _JSON_SETTINGS.model_copy(
        update={"confirm": False, "typical_reasoning_tokens": 60, "typical_answer_tokens": 45}
    ),
    FormatName.SHORT_TEXT: _TEXT_SETTINGS.model_copy(
        update={"start": 60, "gap": 80, "max_drafts": 3, "confirm": False, "keywords": "wait hmm"}
    ),
    FormatName.MATH: _TEXT_SETTINGS.model_copy(
        update={
            "start": 256,
            "max_drafts": 1,
            "threshold": 0.0,
            "max_tokens": 400,
            "confirm": False,
            "typical_reasoning_tokens": 800,
            "typical_answer_tokens": 200,
        }
    ),
}
_FORMAT_PROBE = Probe(Doubt().cue, until="value")


class DraftSchedule(Policy):
    """Generates drafts at doubling intervals. `inner_policy` probes and stops independently."""

    answer_format: FormatName | None
    """If None, the request gets mathematical drafts once a probe shows a mathematical answer."""
    settings: DraftSettings
    inner_policy: Policy | None = None

    def probe(self, point: Point, seen: Sequence[Observation]) -> Probe | None:
        if self.inner_policy:
            return self.inner_policy.probe(point, seen)
        is_due = self.answer_format is None and not seen and self._is_draft_due(point, ())
        return _FORMAT_PROBE if is_due else None

    def stop(self, point: Point, seen: Sequence[Observation]) -> Stop | None:
        return self.inner_policy.stop(point, seen) if self.inner_policy else None

    def draft(
        self, point: Point, seen: Sequence[Observation], drafts: Sequence[DraftResult]
    ) -> Draft | DraftSkip | None:
        settings = self.settings
        if not self._is_draft_due(point, drafts):
            return None
        if self.answer_format is None and not (seen and _is_math_answer(seen[-1])):
            return DraftSkip.UNKNOWN_FORMAT
        previous = drafts[-1] if drafts else None
        is_structured = self.answer_format in (FormatName.JSON, FormatName.TOOL_CALL)
        if previous and previous.rejection is DraftRejection.TOO_LONG and is_structured:
            return DraftSkip.LONG_ANSWER  # More reasoning does not shorten a structured answer.
        # Reasoning that has outlasted the typical length is expected to last as long again.
        remaining_tokens = max(point.position, settings.typical_reasoning_tokens - point.position)
        if remaining_tokens < settings.typical_answer_tokens:
            return DraftSkip.SHORT_REASONING
        is_pending = previous and previous.rejection is DraftRejection.UNCONFIRMED
        return Draft(
            self.answer_format or FormatName.MATH,
            settings.max_tokens,
            settings.threshold,
            settings.keywords,
            requires_confirmation=settings.confirm,
            unconfirmed_text=previous.text if previous and is_pending else None,
        )

    def _is_draft_due(self, point: Point, drafts: Sequence[DraftResult]) -> bool:
        position, gap = self.settings.start, self.settings.gap
        while drafts and position <= drafts[-1].position:
            position, gap = position + gap, 2 * gap
        return len(drafts) < self.settings.max_drafts and is_budget_exhausted(point, position)


class DraftPolicy(Policy):
    """Generates the real answer in a fork, and delivers it if it is confident and concise."""

    name = "draft"

    # None selects the default of the request's answer format.
    start: DraftStart | None = None
    gap: DraftGap | None = None
    max_drafts: DraftCount | None = None
    threshold: DraftThreshold | None = None
    max_tokens: DraftLength | None = None
    keywords: DraftKeywords | None = None
    confirm: DraftConfirmation | None = None

    def build_plan(self, context: PolicyContext) -> Plan:
        defaults = DEFAULT_DRAFT_SETTINGS[context.answer_format or FormatName.MATH]
        overrides = self.model_dump(exclude=REPORTING_FIELDS, exclude_none=True)
        settings = defaults.model_copy(update=overrides)
        return Plan(DraftSchedule(answer_format=context.answer_format, settings=settings))


def _is_math_answer(observation: Observation) -> bool:
    return observation.whole and is_mathematical(observation.answer or "")
