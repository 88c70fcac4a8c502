"""The `doubt` policy."""

from collections.abc import Sequence

from pydantic import Field

from suffice_engine.answers.boxed_math import BOX_OPEN
from suffice_engine.calibration.setting_types import (
    ConfidenceThreshold,
    KeywordList,
    MaxProbeInterval,
    MinProbeInterval,
    RepeatCount,
    StopMessage,
)
from suffice_engine.core.probes import Observation, Probe
from suffice_engine.core.reasoning_format import END_PLACEHOLDER
from suffice_engine.core.result import Reason
from suffice_engine.core.scanner import Point
from suffice_engine.core.stop import Stop
from suffice_engine.policies.confidence import Confidence
from suffice_engine.policies.paragraphs import ProbePromptSetting


class Doubt(Confidence):
    """Probes before a reflection keyword, and stops on a confident answer followed by EOS."""

    name = "doubt"

    cue: ProbePromptSetting = f"{END_PLACEHOLDER}\n{BOX_OPEN}"
    gap: MinProbeInterval = 16
    threshold: ConfidenceThreshold = 0.95
    repeats: RepeatCount = Field(
        default=2, description="Consecutive confident probes required without a reflection keyword."
    )
    doubts: KeywordList = "Wait But Alternatively Therefore Is That Just Yes Yep Yeah"
    patience: MaxProbeInterval = 256
    sign_off: StopMessage = "Time to answer."

    def probe(self, point: Point, seen: Sequence[Observation]) -> Probe | None:
        previous = seen[-1] if seen else Observation(0)
        if not self.is_probe_due(point, previous.position):
            return None
        is_overdue = point.position - previous.position >= self.patience
        should_probe = is_overdue or self._is_at_keyword(point) or self._is_confident(previous)
        return Probe(self.cue, until="value") if should_probe else None

    def stop(self, point: Point, seen: Sequence[Observation]) -> Stop | None:
        if self._is_answer_stable(point, seen, 1) and (
            self._is_at_keyword(point) or self._is_answer_stable(point, seen, self.repeats)
        ):
            return Stop(Reason.CONFIDENT, lead_in=self.sign_off and self.sign_off + "\n")
        return None

    def _is_confident(self, observation: Observation) -> bool:
        # Without EOS after the box, the answer has another part, code or an explanation.
        return observation.whole and super()._is_confident(observation)

    def _is_at_keyword(self, point: Point) -> bool:
        return point.after.strip() in self.doubts.split()
