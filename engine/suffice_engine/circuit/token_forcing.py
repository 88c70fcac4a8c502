"""Generates statements in a batch of requests by forcing tokens.

The forced token is a function of a request's recent tokens, so it is unaffected by preemption and
batch reordering. No value is copied from the device to the host.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from suffice_engine.answers.boxed_math import MAX_ANSWER_TOKENS, STATEMENT_SUFFIX
from suffice_engine.circuit.statement import RESUME_TEXT, Statement
from suffice_engine.core.reasoning_format import TokenizerAdapter

MAX_DELIMITER_OFFSET = 3
"""A start delimiter counts only within this many tokens of the end of the prompt."""

_UNFORCED = -1
"""The sentinel token id for rows whose next token is not forced."""
_BRACE_DEPTH_CHANGES = {"{": 1, "}": -1}
_TEXT_CACHE_SIZE = 64


class TokenHistory(NamedTuple):
    """The state of the requests in a batch, with one row per request."""

    recent_tokens: Tensor
    """[rows, window size]: the last tokens of the prompt and output, left-padded with zeros."""
    output_lengths: Tensor
    """[rows]: the number of generated tokens."""
    delimiter_flags: Tensor
    """[rows, 2]: the logical OR of `detect_delimiters` over all steps, including this one."""


def compute_stop_margin(logits: Tensor, end_token_id: int) -> Tensor:
    """Return the logit of `end_token_id` minus the largest logit of any other token."""
    top_logits, top_tokens = logits.topk(2, dim=-1)
    is_end_largest = top_tokens[..., 0] == end_token_id
    largest_other_logit = torch.where(is_end_largest, top_logits[..., 1], top_logits[..., 0])
    return logits[..., end_token_id].float() - largest_other_logit.float()


def _compute_brace_depths(text: str) -> list[int]:
    """Return the nesting depth at the start of `text`, which is 0, and after each brace."""
    changes = (_BRACE_DEPTH_CHANGES[char] for char in text if char in _BRACE_DEPTH_CHANGES)
    return list(accumulate(changes, initial=0))


class TokenForcer:
    """Masks logits so that a request generates its statement."""

    def __init__(
        self,
        tokenizer_adapter: TokenizerAdapter,
        tokenizer_size: int,
        vocabulary_size: int,
        device: torch.device,
    ) -> None:
        """`vocabulary_size` is the number of logits, which may differ from `tokenizer_size`."""
        encode = tokenizer_adapter.encode
        # Clamped because a client's prompt may contain an added token that has no logit.
        self._encode: Callable[[str], Tensor] = lru_cache(_TEXT_CACHE_SIZE)(
            lambda text: torch.tensor(encode(text), device=device).clamp(max=vocabulary_size - 1)
        )
        self._encode_first_tokens: Callable[[str], Tensor] = lru_cache(_TEXT_CACHE_SIZE)(
            lambda keywords: torch.cat([self._encode(keyword)[:1] for keyword in keywords.split()])
        )
        (self._start_token_id,) = encode(tokenizer_adapter.delimiters.start)
        (self._end_token_id,) = encode(tokenizer_adapter.delimiters.end)
        self._resume_token_id = encode(RESUME_TEXT)[0]
        token_texts = [
            tokenizer_adapter.token_texts[token] if token < tokenizer_size else ""
            for token in range(vocabulary_size)
        ]

        def build_lookup_table(compute_entry: Callable[[str], int]) -> Tensor:
            return torch.tensor([compute_entry(text) for text in token_texts], device=device)

        self._net_depth_change = build_lookup_table(lambda text: _compute_brace_depths(text)[-1])
        self._min_depth_change = build_lookup_table(lambda text: min(_compute_brace_depths(text)))
        self._starts_with_closing_brace = build_lookup_table(lambda text: text.startswith("}"))
        self._first_character_token = build_lookup_table(
            lambda text: encode(text[0])[-1] if "}" in text else _UNFORCED
        )
        self._ends_line = build_lookup_table(lambda text: text.endswith("\n"))
        self._ends_paragraph = build_lookup_table(lambda text: text.endswith("\n\n"))
        self._is_newline = build_lookup_table(lambda text: text == "\n")

    def compute_window_size(self, statement: Statement) -> int:
        """Return the number of recent tokens that `force_tokens` requires for `statement`."""
        return self._compute_max_length(statement) + (statement.period or 0) + 2

    def detect_delimiters(self, recent_tokens: Tensor, output_lengths: Tensor) -> Tensor:
        """Return [rows, 2] flags: whether `recent_tokens` start reasoning, and whether they end it.

        A request is reasoning if the first flag was true at some step and the second never was.
        """
        offsets = torch.arange(-recent_tokens.shape[1], 0, device=recent_tokens.device)
        output_indices = output_lengths[:, None] + offsets  # Negative within the prompt.
        is_start = (recent_tokens == self._start_token_id) & (
            output_indices.abs() <= MAX_DELIMITER_OFFSET
        )
        is_end = (recent_tokens == self._end_token_id) & (output_indices >= -MAX_DELIMITER_OFFSET)
        return torch.stack([is_start.any(1), is_end.any(1)], 1)

    def force_tokens(self, statement: Statement, logits: Tensor, history: TokenHistory) -> Tensor:
        """Return `logits`, with all other tokens masked in each row that has a forced token."""
        if statement.period is None:
            decision_tokens = torch.full_like(history.output_lengths, self._end_token_id)
            forced_tokens = self._select_completion_tokens(
                logits, history.recent_tokens, history.output_lengths, decision_tokens
            )
        else:
            forced_tokens = self._select_inline_tokens(statement, logits, history)
        columns = forced_tokens.clamp(min=0)[:, None]
        # A token that a grammar or a token ban has masked is never forced.
        is_forced = (forced_tokens[:, None] != _UNFORCED) & (logits.gather(1, columns) > -torch.inf)
        masked_logits = torch.full_like(logits, -torch.inf).scatter_(1, columns, 0.0)
        return torch.where(is_forced, masked_logits, logits)

    def _compute_max_length(self, statement: Statement) -> int:
        """Return the maximum number of tokens that `statement` generates before its decision."""
        prompt_length = len(self._encode(statement.cue)) if statement.period else 0
        return prompt_length + MAX_ANSWER_TOKENS + len(self._encode(STATEMENT_SUFFIX))

    def _select_inline_tokens(
        self, statement: Statement, logits: Tensor, history: TokenHistory
    ) -> Tensor:
        """Return the next token of each row's inline statement, or _UNFORCED."""
        prompt = self._encode(statement.cue)
        is_active, statement_lengths = self._locate_inline_statements(statement, logits, history)
        should_stop = compute_stop_margin(logits, self._end_token_id) >= statement.threshold
        decision_tokens = torch.where(should_stop, self._end_token_id, self._resume_token_id)
        completion_tokens = self._select_completion_tokens(
            logits, history.recent_tokens, statement_lengths - len(prompt), decision_tokens
        )
        prompt_tokens = prompt[statement_lengths.clamp(max=len(prompt) - 1)]
        tokens = torch.where(statement_lengths < len(prompt), prompt_tokens, completion_tokens)
        is_reasoning = history.delimiter_flags[:, 0] & ~history.delimiter_flags[:, 1]
        return tokens.masked_fill(~(is_active & is_reasoning), _UNFORCED)

    def _locate_inline_statements(
        self, statement: Statement, logits: Tensor, history: TokenHistory
    ) -> tuple[Tensor, Tensor]:
        """Return whether each row is in a statement or starts one now, and its length so far.

        A statement replaces a reflection keyword at a paragraph boundary that is at least
        `statement.period` tokens after both the start of the output and the previous statement.
        In later steps it is recognized by the first token of its prompt.
        """
        assert statement.period
        tokens, prompt = history.recent_tokens, self._encode(statement.cue)
        # One candidate for each possible statement length; length 0 starts at the next token.
        lengths = torch.arange(self._compute_max_length(statement), -1, -1, device=tokens.device)
        start_columns = tokens.shape[1] - lengths

        previous, second_previous = tokens[:, start_columns - 1], tokens[:, start_columns - 2]
        is_paragraph_start = self._ends_paragraph[previous] | (
            self._is_newline[previous] & self._ends_line[second_previous]
        )

        is_prompt_start = (tokens.unfold(1, len(prompt), 1) == prompt).all(2)
        prompt_counts = pad(is_prompt_start.long(), (1, len(prompt) - 1)).cumsum(1)
        has_period_elapsed = (
            prompt_counts[:, start_columns]
            == prompt_counts[:, start_columns - statement.period + 1]
        ) & (history.output_lengths[:, None] - lengths >= statement.period)

        is_keyword_next = torch.ones_like(history.output_lengths[:, None], dtype=torch.bool)
        if statement.doubts.strip():
            keyword_tokens = self._encode_first_tokens(statement.doubts)
            is_keyword_next = (logits.argmax(1, keepdim=True) == keyword_tokens).any(
                1, keepdim=True
            )
        has_start_token = torch.cat([tokens == prompt[0], is_keyword_next], 1)[:, start_columns]

        is_statement_start = is_paragraph_start & has_period_elapsed & has_start_token
        return is_statement_start.any(1), (is_statement_start * lengths).amax(1)

    def _select_completion_tokens(
        self,
        logits: Tensor,
        recent_tokens: Tensor,
        completion_lengths: Tensor,
        decision_tokens: Tensor,
    ) -> Tensor:
        """Return the next token of each row, `completion_lengths` tokens after the prompt.

        A completion is the greedy answer, then STATEMENT_SUFFIX, then the row's decision token.
        The result is _UNFORCED after that, and once the answer reaches MAX_ANSWER_TOKENS.
        """
        suffix = self._encode(STATEMENT_SUFFIX)
        distances = torch.arange(recent_tokens.shape[1], 0, -1, device=recent_tokens.device)
        is_in_completion = distances <= completion_lengths[:, None]
        depths = 1 + (self._net_depth_change[recent_tokens] * is_in_completion).cumsum(1)
        # The number of tokens since the box closed, including the closing token; 0 if it is open.
        suffix_lengths = ((depths <= 0) * distances).amax(1)

        # A greedy token that would close the box is replaced, so that the suffix always has the
        # same tokens: by the suffix if its first character closes the box, else by that character.
        greedy_tokens, depth = logits.argmax(1), depths[:, -1]
        replacement_tokens = torch.where(
            self._starts_with_closing_brace[greedy_tokens] & (depth == 1),
            suffix[0],
            self._first_character_token[greedy_tokens],
        )
        closes_box = depth + self._min_depth_change[greedy_tokens] <= 0
        answer_tokens = torch.where(closes_box, replacement_tokens, greedy_tokens).masked_fill(
            completion_lengths >= MAX_ANSWER_TOKENS, _UNFORCED
        )
        suffix_tokens = torch.where(
            suffix_lengths < len(suffix),
            suffix[suffix_lengths.clamp(max=len(suffix) - 1)],
            decision_tokens,
        ).masked_fill(suffix_lengths > len(suffix), _UNFORCED)
        return torch.where(suffix_lengths > 0, suffix_tokens, answer_tokens)
