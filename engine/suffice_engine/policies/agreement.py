"""The `agreement` policy."""

from collections.abc import Sequence

from pydantic import Field

from suffice_engine.core.probes import Observation
from suffice_engine.core.result import Reason
from suffice_engine.core.scanner import Point
from suffice_engine.core.stop import Stop
from suffice_engine.policies.base import get_matching_results
from suffice_engine.policies.paragraphs import ParagraphProbes


class Agreement(ParagraphProbes):
    """Stops when consecutive probes agree, at any confidence. Loses accuracy on hard problems."""

    name = "agreement"

    repeats: int = Field(default=3, ge=2, le=16, description="Consecutive equal answers required.")

    def stop(self, point: Point, seen: Sequence[Observation]) -> Stop | None:
        return Stop(Reason.AGREEMENT) if get_matching_results(point, seen, self.repeats) else None
