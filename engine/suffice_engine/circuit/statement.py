"""Settings and wire format of statements.

A statement is a forced sentence that contains the model's answer. The stop margin after it decides
whether reasoning ends.
"""

from collections.abc import Mapping
from typing import Annotated, Protocol

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from suffice_engine.answers.boxed_math import BOX_OPEN
from suffice_engine.core.probes import ProbePrompt
from suffice_engine.core.reasoning_format import END_PLACEHOLDER

STATEMENT_KEY = "suffice_statement"
"""The `extra_args` key that passes a Statement to the worker process."""
ATTRIBUTION_KEY = "suffice_watched"
"""The `extra_args` key that requests the watched layers' attributions at every step."""

STATEMENT_PROMPT = f"So the final answer is {BOX_OPEN}"
RESUME_TEXT = "Wait"
"""Forced after an inline statement whose stop margin is below the threshold."""

INLINE_PROMPT = f"The answer is {BOX_OPEN}"
"""A paragraph that the model starts with the prompt's first token also becomes a statement.
This prompt avoids "So", which starts many paragraphs in the middle of a calculation."""
INLINE_KEYWORDS = "Wait But Alternatively Hmm Another"
INLINE_THRESHOLD = 2.0
INLINE_PERIOD = 128

PROBE_LOGPROB_COUNT = 5
"""The number of top log-probabilities in each step of a probe. The attributions follow them."""


def _reject_end_delimiter(prompt: str) -> str:
    if END_PLACEHOLDER in prompt:
        raise ValueError(
            f"cue must not contain {END_PLACEHOLDER}: a statement is generated during reasoning"
        )
    return prompt


StatementPrompt = Annotated[
    ProbePrompt,
    AfterValidator(_reject_end_delimiter),
    Field(description=f"The text that precedes the answer in a statement. Must end in {BOX_OPEN}."),
]
Threshold = Annotated[
    float,
    Field(
        ge=-30,
        le=30,
        description="Minimum stop margin: the end delimiter's logit minus the largest other logit.",
    ),
]
Period = Annotated[
    int, Field(ge=64, le=2048, description="Minimum number of tokens between statements.")
]
ReflectionKeywords = Annotated[
    str,
    Field(
        max_length=256,
        description="Reflection keywords, separated by spaces. A statement replaces the start of a "
        "paragraph that would begin with one of them, or of any paragraph if there are none.",
    ),
]


class Statement(BaseModel):
    """The statement settings of one request.

    Its JSON is a lookup key in recordings, so the field names and their order must not change.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    cue: StatementPrompt = INLINE_PROMPT
    doubts: ReflectionKeywords = INLINE_KEYWORDS
    threshold: Threshold = INLINE_THRESHOLD
    period: Period | None = INLINE_PERIOD
    """None for a forked probe, whose prompt ends in `cue` and which always ends reasoning."""

    def extra_args(self) -> dict[str, object]:
        """Return the value for `SamplingParams.extra_args` that enables this statement."""
        return {STATEMENT_KEY: self.model_dump()}


PROBE_STATEMENT = Statement(period=None)


class HasExtraArgs(Protocol):
    """The part of vLLM's SamplingParams that this module reads."""

    @property
    def extra_args(self) -> Mapping[str, object] | None: ...


def get_statement(sampling_params: HasExtraArgs) -> Statement | None:
    settings = (sampling_params.extra_args or {}).get(STATEMENT_KEY)
    return None if settings is None else Statement.model_validate(settings)


def has_attribution_flag(sampling_params: HasExtraArgs) -> bool:
    return ATTRIBUTION_KEY in (sampling_params.extra_args or {})


def encode_layer_id(layer: int) -> int:
    """Return the negative token id that carries the attribution of `layer` in a step's logprobs.

    The function is its own inverse.
    """
    return -1 - layer


def extract_attributions(logprobs: Mapping[int, float]) -> dict[str, float]:
    """Return the attributions in one step's `logprobs`, keyed by layer index."""
    return {
        str(encode_layer_id(token_id)): attribution
        for token_id, attribution in logprobs.items()
        if token_id < 0
    }
