"""The `confidence` policy."""

from collections.abc import Sequence

from pydantic import Field

from suffice_engine.calibration.setting_types import ConfidenceThreshold, RepeatCount
from suffice_engine.core.probes import Observation
from suffice_engine.core.result import Reason
from suffice_engine.core.scanner import Point
from suffice_engine.core.stop import Stop
from suffice_engine.policies.base import get_matching_results
from suffice_engine.policies.paragraphs import ParagraphProbes


class Confidence(ParagraphProbes):
    """Stops when the probability of the forced answer reaches a threshold."""

    name = "confidence"

    threshold: ConfidenceThreshold = 0.98
    repeats: RepeatCount = Field(
        default=1, description="Consecutive probes that must agree and reach the threshold."
    )

    def stop(self, point: Point, seen: Sequence[Observation]) -> Stop | None:
        return Stop(Reason.CONFIDENT) if self._is_answer_stable(point, seen, self.repeats) else None

    def _is_answer_stable(
        self, point: Point, observations: Sequence[Observation], count: int
    ) -> bool:
        results = get_matching_results(point, observations, count)
        return bool(results) and all(map(self._is_confident, results))

    def _is_confident(self, observation: Observation) -> bool:
        return observation.confidence >= self.threshold
