"""The `circuit` policy: a forked statement whose stop margin decides the exit."""

from collections.abc import Sequence

from pydantic import Field

from suffice_engine.answers.boxed_math import MAX_ANSWER_TOKENS
from suffice_engine.circuit.statement import STATEMENT_PROMPT, StatementPrompt, Threshold
from suffice_engine.core.probes import Observation, Probe
from suffice_engine.core.scanner import Point
from suffice_engine.core.stop import Stop
from suffice_engine.policies.base import Plan, PolicyContext, get_matching_results
from suffice_engine.policies.paragraphs import ParagraphProbes

_MAX_STATEMENT_TOKENS = MAX_ANSWER_TOKENS + 4
"""The answer, then the statement suffix and the end delimiter."""


class Circuit(ParagraphProbes):
    """Generates an answer statement in a fork, and stops if the model would then end reasoning."""

    name = "circuit"

    cue: StatementPrompt = STATEMENT_PROMPT
    threshold: Threshold = 3.0
    confidence: float = Field(
        default=0.95, ge=0, le=1, description="Minimum probability of the stated answer."
    )

    def build_plan(self, context: PolicyContext) -> Plan:
        context.require_circuit(self.name)
        return Plan(self)

    def probe(self, point: Point, seen: Sequence[Observation]) -> Probe | None:
        if super().probe(point, seen) is None:
            return None
        return Probe(self.cue, _MAX_STATEMENT_TOKENS, until="verdict")

    def stop(self, point: Point, seen: Sequence[Observation]) -> Stop | None:
        for result in get_matching_results(point, seen, 1):
            meets_threshold = result.margin is not None and result.margin >= self.threshold
            if meets_threshold and result.confidence >= self.confidence:
                return Stop("circuit")
        return None
