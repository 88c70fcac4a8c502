"""The response schema. The server builds its responses from these models too."""

from typing import Any, Literal

from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel, Field


class ProbeResult(BaseModel):
    position: int
    answer: str | None
    confidence: float | None = None
    """None under `inline`."""
    whole: bool = False
    """Under `auto` and `doubt`: whether EOS followed this answer."""
    margin: float | None = None
    circuit: dict[int, float] | None = None
    failed: bool = False


class DraftTrace(BaseModel):
    position: int
    format: str
    accepted: bool
    rejection: str | None = None
    tokens: int
    confidence: float
    text: str


class LineAttribution(BaseModel):
    position: int
    circuit: dict[int, float]
    """Each watched MLP's attribution to the logit of the end delimiter, by layer."""


class EarlyStop(BaseModel):
    policy: str
    stopped: bool
    reason: str
    reasoning_tokens: int
    probes: int
    probe_tokens: int
    discarded_tokens: int
    recomputed_tokens: int
    drafts: int
    draft_skip_reason: str | None = None
    would_stop_at: int | None = None
    note: str | None = None
    trace: list[ProbeResult] | None = None
    draft_trace: list[DraftTrace] | None = None
    readings: list[LineAttribution] | None = None

    @property
    def overhead(self) -> int:
        """The tokens generated for this response that its `usage` excludes."""
        return self.probe_tokens + self.discarded_tokens


class Delta(BaseModel):
    """One chunk of a streamed reply. The last one has `early_stop`."""

    reasoning: str = ""
    content: str = ""
    early_stop: EarlyStop | None = None
    raw: ChatCompletionChunk

    @classmethod
    def from_chunk(cls, chunk: ChatCompletionChunk) -> "Delta":
        delta = chunk.choices[0].delta if chunk.choices else None
        return cls(**_extract_fields(chunk, delta))


class Reply(BaseModel):
    reasoning: str
    content: str
    early_stop: EarlyStop | None
    """None if the model has no reasoning delimiters."""
    raw: ChatCompletion

    @classmethod
    def from_completion(cls, completion: ChatCompletion) -> "Reply":
        return cls(**_extract_fields(completion, completion.choices[0].message))


def _extract_fields(raw: BaseModel, message: BaseModel | None) -> dict[str, Any]:
    return {
        "reasoning": getattr(message, "reasoning", None) or "",
        "content": getattr(message, "content", None) or "",
        "early_stop": getattr(raw, "early_stop", None),
        "raw": raw,
    }


class PolicyInfo(BaseModel):
    name: str
    description: str | None
    settings_schema: dict[str, Any] = Field(alias="schema")


class Policies(BaseModel):
    object: Literal["list"] = "list"
    default: dict[str, Any]
    profile: dict[str, Any] | None = None
    data: list[PolicyInfo]


class Estimate(BaseModel):
    value: float
    low: float
    high: float


class PolicySavings(BaseModel):
    policy: str
    settings: str = ""
    """The settings that differ from the policy's defaults, as `name=value` pairs."""
    mode: str
    stops: int
    rollbacks: int = 0
    """Responses that were rolled back to fit an answer in `max_tokens`."""
    overhead_tokens: int
    audits: int
    changed: int
    incomparable: int
    net_tokens_saved: Estimate | None
    answer_change_rate: Estimate | None
    note: str | None


class BoundedEstimate(BaseModel):
    value: float
    low: float
    high: float | None
    """None while the saving of some stops is not estimated from audits."""


class TrafficShare(BaseModel):
    requests: int
    percent: float


class SavingsTotals(BaseModel):
    """Sums over all rows. The overhead of shadow mode counts, and its projections do not."""

    requests: int
    delivered_tokens: int
    overhead_tokens: int
    recomputed_tokens: int
    net_tokens_saved: BoundedEstimate
    percent_saved: BoundedEstimate
    stops_by_basis: dict[str, int]
    """Applied stops, by the source of their saving: audits, few_audits, token_ratio or none."""
    note: str
    ineligible: dict[str, TrafficShare]
    """The requests that no policy could have stopped, by reason."""


class Savings(BaseModel):
    object: str = "list"
    audit_rate: float
    is_persistent: bool = False
    """False while the server cannot write its state directory."""
    totals: SavingsTotals | None = None
    """None from a server of an earlier release."""
    data: list[PolicySavings]


class WorkloadStatus(BaseModel):
    id: str
    model: str
    format: str | None
    is_pool: bool
    state: Literal["shadow", "stopping", "dormant"]
    level: str | None
    bound: float | None
    token_ratio: float | None
    progress: float
    requests: int
    audits: int
    served_tokens: int
    audit_tokens: int
    epoch: int


class Calibration(BaseModel):
    enabled: bool
    risk: float
    note: str | None
    data: list[WorkloadStatus]
