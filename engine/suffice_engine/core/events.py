"""The events that the state machine consumes and the actions that it returns."""

from collections.abc import Sequence
from dataclasses import dataclass

from suffice_engine.core.drafts import Draft, DraftResult
from suffice_engine.core.probes import Observation, Probe


@dataclass(frozen=True, slots=True)
class Finish:
    """How an engine request ended."""

    reason: str
    """vLLM's `finish_reason`."""
    stop_reason: str | int | None = None
    """The stop string or stop token that matched."""
    ends_with_stop_token: bool = False
    """Whether the last token is EOS or another stop token, and so is not part of the text."""

    @property
    def is_failure(self) -> bool:
        return self.reason in ("abort", "error")


@dataclass(slots=True)
class TokensGenerated:
    tokens: Sequence[int]
    finish: Finish | None = None


@dataclass(slots=True)
class ProbeCompleted:
    observation: Observation


@dataclass(slots=True)
class DraftCompleted:
    result: DraftResult


Event = TokensGenerated | ProbeCompleted | DraftCompleted


@dataclass(slots=True)
class EmitTokens:
    """Deliver the tokens before `end`. They are never rolled back."""

    end: int


@dataclass(slots=True)
class RunProbe:
    """Run `probe` after the first `position` tokens, then send ProbeCompleted."""

    position: int
    probe: Probe


@dataclass(slots=True)
class RunDraft:
    """Generate `draft` after `forced_text` at `position`, then send DraftCompleted."""

    position: int
    forced_text: str
    draft: Draft


@dataclass(slots=True)
class AcceptDraft:
    """The tokens from `position` on were discarded. Send the last draft as TokensGenerated."""

    position: int


@dataclass(slots=True)
class StartAudit:
    """Generate in a fork the answer that `forced_text` at `position` leads to."""

    position: int
    forced_text: str
    is_final: bool
    uses_draft: bool = False
    """Whether the last draft is that answer, so that no fork is needed."""


@dataclass(slots=True)
class RestartGeneration:
    """The tokens from `position` on were discarded. Send `forced_text` as TokensGenerated and,
    unless `is_final`, replace the engine request with one that continues after it.
    """

    position: int
    forced_text: str
    is_final: bool = False
    min_tokens: int = 0


@dataclass(slots=True)
class FinishChoice:
    """Deliver all remaining tokens and end the response."""

    finish: Finish


Action = (
    EmitTokens | RunProbe | RunDraft | AcceptDraft | StartAudit | RestartGeneration | FinishChoice
)
