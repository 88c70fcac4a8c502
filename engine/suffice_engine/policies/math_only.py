"""The wrapper through which `auto` restricts another policy to mathematical answers."""

from collections.abc import Sequence
from dataclasses import replace

from suffice_engine.answers.boxed_math import MAX_ANSWER_TOKENS, is_mathematical
from suffice_engine.core.probes import Observation, Probe
from suffice_engine.core.scanner import Point
from suffice_engine.core.stop import Stop
from suffice_engine.policies.base import Policy


class MathOnlyPolicy(Policy):
    """Stops only on a value or formula: high confidence in a word does not show it is final."""

    inner_policy: Policy
    max_probe_tokens: int = MAX_ANSWER_TOKENS
    max_non_math_probes: int = 3

    def probe(self, point: Point, seen: Sequence[Observation]) -> Probe | None:
        probe, limit = self.inner_policy.probe(point, seen), self.max_non_math_probes
        if probe is None or (len(seen) >= limit and all(map(_is_non_math_answer, seen[-limit:]))):
            return None
        return replace(probe, max_tokens=self.max_probe_tokens)

    def stop(self, point: Point, seen: Sequence[Observation]) -> Stop | None:
        stop = self.inner_policy.stop(point, seen)
        return stop if stop and not _is_non_math_answer(seen[-1]) else None


def _is_non_math_answer(observation: Observation) -> bool:
    return not observation.failed and not is_mathematical(observation.answer or "")
