"""The typed result of one choice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from suffice_engine.core.drafts import DraftResult, DraftSkip
from suffice_engine.core.probes import Observation


class Outcome(StrEnum):
    """The `outcome` label of the request metrics."""

    STOPPED = "stopped"
    LIMITED = "limited"
    NATURAL = "natural"
    SHADOW = "shadow"
    AUDIT = "audit"
    NOT_REASONING = "not_thinking"
    PASSED_THROUGH = "passed_through"
    ABORTED = "aborted"


class Reason(StrEnum):
    """The built-in values of `early_stop.reason`. A policy may define others."""

    # A policy ended the reasoning.
    CONFIDENT = "confident"
    AGREEMENT = "agreement"
    CIRCUIT = "circuit"
    DRAFT = "draft"
    # A limit or a safeguard ended it.
    BUDGET = "budget"
    MAX_TOKENS = "max_tokens"
    LOOP = "loop"
    EARLY_EOS = "early_eos"
    # Nothing ended it.
    NATURAL = "natural"
    SHADOW = "shadow"
    AUDIT = "audit"
    NOT_REASONING = "not_thinking"
    ABORTED = "aborted"
    UNFINISHED = "unfinished"
    # The request was not probed.
    OFF = "off"
    MULTIMODAL = "multimodal"
    TOOLS = "tools"
    # The request was passed through.
    NO_DELIMITERS = "no_thinking_markers"
    BEAM_SEARCH = "beam_search"
    ONE_TOKEN = "one_token"
    PROMPT_EMBEDS = "prompt_embeds"
    KV_TRANSFER = "kv_transfer"
    GRAMMAR_COVERS_REASONING = "grammar_covers_thinking"
    STOPS_AT_DELIMITER = "stops_at_marker"
    PER_TOKEN_OUTPUTS = "per_token_outputs"


@dataclass(frozen=True, slots=True)
class ChoiceResult:
    outcome: Outcome
    reason: Reason | str
    is_stopped: bool = False
    """Whether Suffice ended the reasoning."""
    reasoning_token_count: int = 0
    answer_token_count: int = 0
    observations: Sequence[Observation] = ()
    drafts: Sequence[DraftResult] = ()
    draft_skip_reason: DraftSkip | None = None
    """Why the last draft that was due was not generated."""
    discarded_token_count: int = 0
    audit_token_count: int = 0
    """Tokens that the audit had generated when the response ended."""
    recomputed_token_count: int = 0
    decision_position: int | None = None
    """Where the policy decided to stop, whether or not the stop was applied."""
    baseline_token_count: int | None = None
    """The length of the response without Suffice, where a rollback shows it exactly."""
    attributions: Mapping[int, Mapping[str, float]] = field(default_factory=dict)
    """The watched layers' logit attributions, by the start position of each line of reasoning."""
    sample_key: int | None = None
    """Equal for repeats of one seeded or greedy request; None for a randomly sampled one."""

    @property
    def probe_token_count(self) -> int:
        return count_probe_tokens(self.observations, self.drafts)


def count_probe_tokens(observations: Sequence[Observation], drafts: Sequence[DraftResult]) -> int:
    """Return the tokens of all probes and rejected drafts."""
    rejected_token_count = sum(draft.token_count for draft in drafts if draft.rejection)
    return rejected_token_count + sum(observation.token_count for observation in observations)


@dataclass(frozen=True, slots=True)
class AuditResult:
    """A full-length response beside the one that the policy's stop would have given."""

    generated_token_count: int
    """The cost of the audit."""
    is_complete: bool = False
    """False if either response was aborted. The remaining fields are then unset."""
    baseline_token_count: int = 0
    stopped_token_count: int = 0
    is_same_answer: bool | None = None
