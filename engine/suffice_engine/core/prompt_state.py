"""Determines from a prompt whether generation starts inside reasoning."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from suffice_engine.core.reasoning_format import TokenizerAdapter
from suffice_engine.core.scanner import Phase

_ROLE_HEADER = re.compile(r"\s*\w*\s*")


class PromptState(NamedTuple):
    phase: Phase
    reasoning_token_count: int = 0
    """The length of `prefill_text` in tokens."""
    prefill_text: str = ""
    """Reasoning that the client prefilled in an open block."""
    has_ended_reasoning: bool = False
    """Whether the last turn closes a reasoning block, or starts the answer's wrapper."""


def detect_prompt_state(prompt: Sequence[int], tokenizer_adapter: TokenizerAdapter) -> PromptState:
    """Inspect only the last turn, so that delimiters in history or user text have no effect."""
    delimiters, boundaries = tokenizer_adapter.delimiters, tokenizer_adapter.turn_boundary_tokens
    # Index 0 is skipped: a raw prompt may start with a BOS token.
    indices = range(len(prompt) - 1, 0, -1)
    turn_start = next((index + 1 for index in indices if prompt[index] in boundaries), 0)
    token_texts = [tokenizer_adapter.token_texts[token] for token in prompt[turn_start:]]
    turn_text = "".join(token_texts)
    header, start_delimiter, block_text = turn_text.rpartition(delimiters.start)

    if start_delimiter and delimiters.end not in block_text:
        if not block_text.strip():
            return PromptState(Phase.REASONING)
        if not turn_start or _ROLE_HEADER.fullmatch(header.rpartition(delimiters.end)[2]):
            suffix_lengths = accumulate(map(len, reversed(token_texts)))
            token_count = sum(length <= len(block_text) for length in suffix_lengths)
            return PromptState(Phase.REASONING, token_count, block_text)
    answer_delimiters = filter(None, (delimiters.end, delimiters.answer_prefix))
    has_ended_reasoning = turn_start > 0 and any(text in turn_text for text in answer_delimiters)
    ending = tokenizer_adapter.decode(prompt[-len(delimiters.forced_end) - 8 :]).rstrip()
    if has_ended_reasoning or ending.endswith(delimiters.forced_end):
        return PromptState(Phase.ANSWERING, has_ended_reasoning=True)
    if prompt and tokenizer_adapter.needs_instruction:
        prompt_text = "".join(map(tokenizer_adapter.token_texts.__getitem__, prompt))
        if delimiters.start not in prompt_text:
            return PromptState(Phase.ANSWERING)
    return PromptState(Phase.WAITING)


def detect_initial_phase(prompt: Sequence[int], tokenizer_adapter: TokenizerAdapter) -> Phase:
    return detect_prompt_state(prompt, tokenizer_adapter).phase
