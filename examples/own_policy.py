"""A custom stop policy. Register it in your package's pyproject.toml, under an unused name:

[project.entry-points."suffice.policies"]
reflection = "own_policy:Reflection"
"""

from collections.abc import Sequence

from pydantic import Field

from suffice_engine import Boundary, Observation, Point, Policy, Probe, Stop


class Reflection(Policy):
    """Probes before a sentence that starts a reflection, and stops on a confident answer."""

    name = "reflection"

    threshold: float = Field(default=0.99, ge=0, le=1, description="Minimum answer probability.")

    def probe(self, point: Point, seen: Sequence[Observation]) -> Probe | None:
        is_at_keyword = point.after.strip() in ("Wait", "But", "Hmm")
        return Probe() if is_at_keyword and point.boundary >= Boundary.SENTENCE else None

    def stop(self, point: Point, seen: Sequence[Observation]) -> Stop | None:
        if seen and seen[-1].position == point.position and seen[-1].confidence >= self.threshold:
            return Stop("above_threshold")
        return None
