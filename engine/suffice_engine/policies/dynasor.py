"""The `dynasor` policy."""

from collections.abc import Sequence

from pydantic import Field

from suffice_engine.answers.boxed_math import BOX_OPEN, format_boxed
from suffice_engine.core.probes import Observation, Probe
from suffice_engine.core.result import Reason
from suffice_engine.core.scanner import FIXED_INTERVAL_TOKENS, Point
from suffice_engine.core.stop import Stop
from suffice_engine.policies.base import Policy, get_matching_results

_ANSWER_HEADING = "**Final Answer**\n\n\\[ "
_PROBE = Probe(
    f"... Oh, now I see how the whole problem comes out. {_ANSWER_HEADING}{BOX_OPEN}",
    until="length",
)
_REFLECTION_KEYWORDS = ("wait", "hold", "but", "okay", "no", "hmm")


class Dynasor(Policy):
    """Dynasor (Fu et al.): probes at a fixed interval, and returns a repeated forced answer."""

    name = "dynasor"

    repeats: int = Field(
        default=3,
        ge=2,
        le=16,
        description="Consecutive equal answers required, all without a reflection keyword.",
    )
    interval: int = Field(
        default=64,
        ge=FIXED_INTERVAL_TOKENS,
        multiple_of=FIXED_INTERVAL_TOKENS,
        description="Tokens between probes.",
    )

    def probe(self, point: Point, seen: Sequence[Observation]) -> Probe | None:
        return _PROBE if point.position and point.position % self.interval == 0 else None

    def stop(self, point: Point, seen: Sequence[Observation]) -> Stop | None:
        results = get_matching_results(point, seen, self.repeats)
        if not results or any(map(_has_reflection_keyword, results)):
            return None
        answer_text = f"\n\n{_ANSWER_HEADING}{format_boxed(results[-1].answer or '')} \\]"
        return Stop(Reason.AGREEMENT, lead_out=answer_text, final=True)


def _has_reflection_keyword(observation: Observation) -> bool:
    return any(keyword in observation.text.lower() for keyword in _REFLECTION_KEYWORDS)
