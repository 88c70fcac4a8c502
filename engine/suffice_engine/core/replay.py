"""Evaluates a policy on a finished response, from forks that were generated earlier."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from suffice_engine.core.drafts import DraftResult, DraftVerifier
from suffice_engine.core.events import AcceptDraft, RestartGeneration, RunDraft
from suffice_engine.core.limits import estimate_discarded_tokens
from suffice_engine.core.probes import Observation


@dataclass(frozen=True)
class DraftSample:
    """A generated draft, which can be verified again under other conditions."""

    forced_token_count: Annotated[int, Field(alias="forced_tokens", ge=0)]
    tokens: tuple[int, ...]
    probabilities: tuple[float, ...] | None
    """One per token. None if the draft was converted from the answer after a stop."""
    has_eos: bool
    """False if the draft was aborted, or cut off at a token limit."""

    def __post_init__(self) -> None:
        if self.probabilities is not None and len(self.probabilities) != len(self.tokens):
            raise ValueError("probabilities must have one element per token")

    def covers(self, max_tokens: int, requires_probabilities: bool) -> bool:
        has_probabilities = self.probabilities is not None or not requires_probabilities
        return has_probabilities and (self.has_eos or len(self.tokens) >= max_tokens)

    def verify(
        self,
        action: RunDraft,
        token_texts: Mapping[int, str],
        decode: Callable[[Sequence[int]], str] | None = None,
    ) -> DraftResult | None:
        """Return None if the decision needs probabilities or later tokens that are missing."""
        draft = action.draft
        if draft.threshold and self.probabilities is None:
            return None
        verifier = DraftVerifier(draft, token_texts, decode)
        tokens = self.tokens[: draft.max_tokens]
        probabilities = self.probabilities or [1.0] * len(tokens)
        has_eos = self.has_eos and len(tokens) == len(self.tokens)
        for count, token in enumerate(tokens, 1):
            is_stop_token = has_eos and count == len(tokens)
            verifier.add_token(token, probabilities[count - 1], is_stop_token)
            if verifier.rejection:
                # Aborting a running request wastes the step in progress.
                token_count = self.forced_token_count + count + (not is_stop_token)
                return verifier.build_result(action.position, token_count)
        if not has_eos and len(tokens) < draft.max_tokens:
            return None
        verifier.finish(is_complete=has_eos)
        return verifier.build_result(action.position, self.forced_token_count + len(tokens))


def count_discarded_tokens(
    observations: Sequence[Observation], action: AcceptDraft | RestartGeneration
) -> int:
    """Return the tokens that a server would discard for the stop `action`."""
    # Reasoning generates one more token in the step in which a draft is admitted.
    return isinstance(action, AcceptDraft) + estimate_discarded_tokens(
        action.position, observations
    )
