"""A model's reasoning delimiters, and the view of its tokenizer that the core needs."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

END_PLACEHOLDER = "</think>"
"""In a probe prompt, this is replaced by the served model's forced end of reasoning."""

_HARMONY_ROLE_HEADER = "<|start|>assistant"


@dataclass(frozen=True)
class ReasoningDelimiters:
    start: str = "<think>"
    end: str = "</think>"
    answer_prefix: Annotated[str, Field(alias="handover")] = ""
    """Text that must follow `end` before the answer starts."""
    call_start: str = "<tool_call>"
    call_end: str = "</tool_call>"
    answer_suffix: Annotated[str, Field(exclude_if=operator.not_)] = ""
    """Text that the model generates after the answer, and that is not part of it."""

    @property
    def forced_end(self) -> str:
        return self.end + self.answer_prefix

    @property
    def is_harmony(self) -> bool:
        """Return True if `answer_prefix` selects a channel, which excludes a tool call."""
        return self.answer_prefix.startswith(_HARMONY_ROLE_HEADER)

    @property
    def role_header(self) -> str:
        """Return the text that precedes every message after the first, reasoning included."""
        return _HARMONY_ROLE_HEADER if self.is_harmony else ""


HARMONY_DELIMITERS = ReasoningDelimiters(
    start="<|channel|>analysis<|message|>",
    end="<|end|>",
    answer_prefix=_HARMONY_ROLE_HEADER + "<|channel|>final<|message|>",
)
"""gpt-oss reasons in the analysis channel and answers in the final channel."""


@dataclass(frozen=True)
class TokenizerAdapter:
    delimiters: ReasoningDelimiters
    token_texts: Mapping[int, str]
    """The text of each token decoded alone, special tokens included."""
    encode: Callable[[str], Sequence[int]]
    decode: Callable[[Sequence[int]], str]
    """Keeps special tokens. Unlike joined `token_texts`, it restores multi-token characters."""
    turn_boundary_tokens: frozenset[int] = frozenset()
    """Control tokens other than the delimiters. Chat templates separate turns with them."""
    needs_instruction: bool = False
    """Whether the model reasons only if its prompt contains the start delimiter."""
    template_source: str | None = None
    """The tokenizer's Jinja chat template, if vLLM renders prompts with one."""
