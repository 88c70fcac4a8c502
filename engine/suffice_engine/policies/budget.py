"""The `budget` policy."""

from collections.abc import Sequence

from pydantic import Field

from suffice_engine.core.limits import is_budget_exhausted
from suffice_engine.core.probes import Observation
from suffice_engine.core.result import Reason
from suffice_engine.core.scanner import Point
from suffice_engine.core.stop import Stop
from suffice_engine.policies.base import Policy


class Budget(Policy):
    """Ends reasoning at the first boundary after a fixed number of tokens."""

    name = "budget"
    is_auditable = False

    tokens: int = Field(default=1024, ge=0, description="The reasoning token budget.")

    def stop(self, point: Point, seen: Sequence[Observation]) -> Stop | None:
        return Stop(Reason.BUDGET) if is_budget_exhausted(point, self.tokens) else None
