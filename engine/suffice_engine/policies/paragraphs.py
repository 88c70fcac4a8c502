"""The probe schedule that `confidence`, `agreement`, `circuit` and `doubt` share."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from suffice_engine.answers.boxed_math import BOX_OPEN
from suffice_engine.calibration.setting_types import MinProbeInterval, ProbeIntervalRatio
from suffice_engine.core.probes import Observation, Probe, ProbePrompt
from suffice_engine.core.reasoning_format import END_PLACEHOLDER
from suffice_engine.core.scanner import Boundary, Point
from suffice_engine.policies.base import Policy

ProbePromptSetting = Annotated[
    ProbePrompt,
    Field(
        description=f"The probe prompt. It must end in {BOX_OPEN}. "
        f"{END_PLACEHOLDER} is replaced by the model's end delimiter."
    ),
]


class ParagraphProbes(Policy):
    """Probes at paragraph boundaries, at intervals that grow with the position."""

    cue: ProbePromptSetting = Probe.cue
    gap: MinProbeInterval = 32
    growth: ProbeIntervalRatio = 0.1

    def is_probe_due(self, point: Point, previous_position: int) -> bool:
        """Return True if `point` may be probed after a probe at `previous_position`."""
        if point.boundary is not Boundary.PARAGRAPH:
            return False
        return point.position - previous_position >= max(self.gap, self.growth * point.position)

    def probe(self, point: Point, seen: Sequence[Observation]) -> Probe | None:
        return (
            Probe(self.cue) if self.is_probe_due(point, seen[-1].position if seen else 0) else None
        )
