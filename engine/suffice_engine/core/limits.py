"""Token limits on reasoning and on probes."""

from collections.abc import Sequence

from suffice_engine.core.probes import Observation, Probe
from suffice_engine.core.scanner import Boundary, Point

BOUNDARY_GRACE_TOKENS = 32
"""Tokens past a limit during which only a sentence boundary ends reasoning."""
TOOL_CALL_GRACE_TOKENS = 256
"""Tokens past a budget in which a tool call that started inside reasoning may complete."""
DEFAULT_MAX_PROBE_RATIO = 1.0
MAX_DRAFT_TOKENS = 1024

_INITIAL_PROBE_COUNT = 4
_TOKENS_PER_PROBE = 16
_INITIAL_PROBE_TOKENS = 256


def is_budget_exhausted(point: Point, budget: int) -> bool:
    """Return True if `point.position >= budget` at a sentence boundary, or at any boundary after
    BOUNDARY_GRACE_TOKENS more tokens.
    """
    excess = point.position - budget
    if excess < 0:
        return False
    is_in_grace = excess < BOUNDARY_GRACE_TOKENS
    return point.boundary >= (Boundary.SENTENCE if is_in_grace else Boundary.CHARACTER)


def compute_reserve_position(max_tokens: int) -> int:
    """Return the position after which an answer may no longer fit in `max_tokens`."""
    answer_tokens = min(max_tokens // 2, max(320, max_tokens // 4), 2048)
    return max(0, max_tokens - answer_tokens - BOUNDARY_GRACE_TOKENS)


def is_probe_allowed(
    probe: Probe, position: int, observations: Sequence[Observation], max_probe_ratio: float
) -> bool:
    """Return True if `probe` keeps both the number of probes and their tokens within bounds.

    The prompt's length in bytes bounds its token count, so replay needs no tokenizer.
    """
    if len(observations) >= _INITIAL_PROBE_COUNT + position // _TOKENS_PER_PROBE:
        return False
    spent_tokens = sum(observation.token_count for observation in observations)
    max_cost = len(probe.cue.encode()) + probe.max_tokens
    return spent_tokens + max_cost <= _INITIAL_PROBE_TOKENS + max_probe_ratio * position


def is_draft_allowed(
    draft_max_tokens: int, position: int, spent_tokens: int, max_probe_ratio: float
) -> bool:
    """Return True if a rejected draft keeps the tokens of probes and drafts within bounds."""
    return spent_tokens + draft_max_tokens <= MAX_DRAFT_TOKENS + max_probe_ratio * position


def estimate_discarded_tokens(position: int, observations: Sequence[Observation]) -> int:
    """Return the tokens that a stop at `position` would discard, for replay and shadow mode.

    Reasoning continues for one token per token that the last probe decodes. The token after the
    boundary is discarded too, and one step each passes while the probe and the abort are sent.
    """
    was_probed = observations and observations[-1].position == position
    return 2 + (observations[-1].decoded_tokens + 1 if was_probed else 0)
