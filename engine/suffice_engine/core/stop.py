"""A stop decision, and the text that enforces it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from suffice_engine.core.drafts import Draft, DraftResult, DraftSkip
from suffice_engine.core.probes import Observation, Probe
from suffice_engine.core.scanner import Boundary, Point

_MID_SENTENCE_STOP_MESSAGE = "...\n\nI will stop here and give the answer.\n"
"""An end delimiter in the middle of a sentence makes models generate invalid text."""


@dataclass(frozen=True)
class Stop:
    reason: str
    lead_in: str | None = None
    """Text forced before the end delimiter. None selects it from the boundary."""
    lead_out: str = ""
    """Text forced after the end delimiter."""
    final: bool = False
    """Whether `lead_out` is the complete answer, so that generation ends after it."""


class StopCriterion(Protocol):
    """The part of a policy that the state machine calls. Its methods are pure."""

    def probe(self, point: Point, seen: Sequence[Observation]) -> Probe | None: ...

    def stop(self, point: Point, seen: Sequence[Observation]) -> Stop | None: ...

    def draft(
        self, point: Point, seen: Sequence[Observation], drafts: Sequence[DraftResult]
    ) -> Draft | DraftSkip | None: ...


def build_forced_text(point: Point, stop: Stop, end_text: str) -> str:
    """Return the text that ends reasoning at `point`, with `end_text` as its delimiter."""
    if stop.lead_in is not None:
        prefix = stop.lead_in
    elif point.boundary < Boundary.SENTENCE:
        prefix = _MID_SENTENCE_STOP_MESSAGE
    else:
        prefix = "" if point.before.endswith("\n") else "\n"
    return prefix + end_text + stop.lead_out
