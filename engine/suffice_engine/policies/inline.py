"""The `inline` policy: statements that the logits processor generates within the reasoning."""

from suffice_engine.circuit.statement import (
    INLINE_KEYWORDS,
    INLINE_PERIOD,
    INLINE_PROMPT,
    INLINE_THRESHOLD,
    Period,
    ReflectionKeywords,
    Statement,
    StatementPrompt,
    Threshold,
)
from suffice_engine.errors import SufficeError
from suffice_engine.policies.base import Plan, Policy, PolicyContext


class Inline(Policy):
    """Replaces a reflection keyword with an answer statement, and stops on its stop margin."""

    name = "inline"
    is_auditable = False

    cue: StatementPrompt = INLINE_PROMPT
    doubts: ReflectionKeywords = INLINE_KEYWORDS
    threshold: Threshold = INLINE_THRESHOLD
    period: Period = INLINE_PERIOD

    def build_plan(self, context: PolicyContext) -> Plan:
        context.require_circuit(self.name)
        if self.shadow:
            raise SufficeError(
                "shadow=true is not supported by policy 'inline', which modifies the output",
                "shadow",
            )
        if context.has_tools:
            return Plan(self, note="policy 'inline' is disabled for requests with tools")
        return Plan(
            self, inline_statement=Statement(**self.model_dump(include={*Statement.model_fields}))
        )
