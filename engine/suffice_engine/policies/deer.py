"""The `deer` policy."""

from collections.abc import Sequence
from statistics import fmean, geometric_mean
from typing import Literal

from pydantic import Field

from suffice_engine.answers.boxed_math import BOX_COMMAND
from suffice_engine.core.probes import Observation, Probe
from suffice_engine.core.result import Reason
from suffice_engine.core.scanner import Point
from suffice_engine.core.stop import Stop
from suffice_engine.policies.base import Plan, Policy, PolicyContext

_PROBE_PROMPT = "\n**Final Answer**\n" + BOX_COMMAND


class Deer(Policy):
    """DEER (Yang et al.): probes before each `Wait`, and stops on a high token probability."""

    name = "deer"

    threshold: float = Field(default=0.95, ge=0, le=1, description="The score to exceed.")
    max_probes: int = Field(default=10, ge=1, le=64, description="Maximum probes per response.")
    variant: Literal["auto", "mean", "min", "qwen3"] = Field(
        default="auto",
        description="The score of the probe's token probabilities. qwen3 is the geometric mean, "
        "and requires the end delimiter. auto is qwen3 for Qwen3 models, and otherwise mean.",
    )

    def build_plan(self, context: PolicyContext) -> Plan:
        if self.variant == "auto" and "qwen3" in context.model.lower():
            return Plan(self.model_copy(update={"variant": "qwen3"}))
        return Plan(self)

    def probe(self, point: Point, seen: Sequence[Observation]) -> Probe | None:
        if not point.boundary or point.after.strip() != "Wait" or len(seen) >= self.max_probes:
            return None
        return Probe(_PROBE_PROMPT, until="close" if self.variant == "qwen3" else "box")

    def stop(self, point: Point, seen: Sequence[Observation]) -> Stop | None:
        was_probed = seen and seen[-1].position == point.position
        if was_probed and self._compute_score(seen[-1]) > self.threshold:
            return Stop(Reason.CONFIDENT, lead_in="\n", lead_out="\n\n")
        return None

    def _compute_score(self, observation: Observation) -> float:
        probabilities = observation.probabilities[1:]  # The first token opens the box.
        if not probabilities:
            return 0.0
        if self.variant == "qwen3":
            return geometric_mean(probabilities) if observation.closed else 0.0
        return min(probabilities) if self.variant == "min" else fmean(probabilities)
