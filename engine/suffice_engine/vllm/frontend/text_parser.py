"""Reasoning parsers for delimiters that are ordinary text, and so have many tokenizations.

They report no delimiter strings. vLLM would enforce `thinking_token_budget` by matching one
tokenization, and would force an end delimiter into the answer after any other.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, ClassVar

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.reasoning import ReasoningParser, ReasoningParserManager
from vllm.tokenizers import TokenizerLike

from suffice_engine.core.delimiter_text import (
    is_partial_delimiter,
    split_trailing_delimiter,
    strip_answer_prefix,
    strip_answer_suffix,
)
from suffice_engine.core.prompt_state import detect_initial_phase
from suffice_engine.core.reasoning_format import ReasoningDelimiters
from suffice_engine.core.scanner import Phase, Scanner
from suffice_engine.core.tokenizer_adapter import create_tokenizer_adapter
from suffice_engine.vllm.frontend.model_families import GRANITE_PARSER, TEXT_PARSER_DELIMITERS

_FORCED_END_WINDOW_TOKENS = 16
"""At least the length of an end delimiter and an answer prefix."""

_get_tokenizer_adapter = lru_cache(create_tokenizer_adapter)  # vLLM builds a parser per request.


class TextDelimiterParser(ReasoningParser):
    """vLLM passes no text to it after the answer starts, so PhaseAwareParser removes the answer
    suffix from a stream.
    """

    delimiters: ClassVar[ReasoningDelimiters]
    needs_instruction: ClassVar[bool]
    engine_based_streaming = True  # vLLM then calls `finish_streaming`.

    def __init__(self, tokenizer: TokenizerLike, *args: Any, **kwargs: Any) -> None:
        super().__init__(tokenizer, *args, **kwargs)
        self._adapter = _get_tokenizer_adapter(self.delimiters, tokenizer, self.needs_instruction)
        self._phase = Phase.WAITING
        self._has_ended_reasoning = False
        self._buffered_text = ""
        self._is_at_start = True
        self._scanner = self._create_scanner()

    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        """vLLM calls this with a prompt."""
        return detect_initial_phase(input_ids, self._adapter) is Phase.ANSWERING

    def is_reasoning_end_streaming(
        self, input_ids: Sequence[int], delta_ids: Iterable[int]
    ) -> bool:
        """Return True if a grammar must apply from the next token."""
        delta_length = len(list(delta_ids))
        window = input_ids[-delta_length - _FORCED_END_WINDOW_TOKENS :]
        previous_window = window[: len(window) - delta_length]
        return self._has_answer_started(window) and not self._has_answer_started(previous_window)

    def extract_content_ids(self, input_ids: list[int]) -> list[int]:
        return []  # A token can hold both a delimiter and content.

    def extract_reasoning(
        self, model_output: str, request: object
    ) -> tuple[str | None, str | None]:
        delimiters, self._scanner = self.delimiters, self._create_scanner()
        if model_output.lstrip().startswith(delimiters.start):
            model_output = model_output.partition(delimiters.start)[2]
        elif delimiters.end not in model_output:
            return None, model_output
        reasoning, _, answer = model_output.partition(delimiters.end)
        answer = strip_answer_suffix(answer, delimiters.answer_suffix)
        return reasoning or None, strip_answer_prefix(answer, delimiters.answer_prefix) or None

    def adjust_initial_state_from_prompt(self, prompt_token_ids: Sequence[int]) -> None:
        self._phase = detect_initial_phase(prompt_token_ids, self._adapter)

    def extract_reasoning_streaming(
        self, previous_text: str, current_text: str, delta_text: str, *args: Any, **kwargs: Any
    ) -> DeltaMessage | None:
        delimiters, text, reasoning = self.delimiters, self._buffered_text + delta_text, ""
        self._buffered_text = ""
        if self._is_at_start:
            if is_partial_delimiter(text, delimiters.start):
                self._buffered_text = text
                return None
            self._is_at_start = False
            if text.lstrip().startswith(delimiters.start):
                self._phase, text = Phase.REASONING, text.partition(delimiters.start)[2]
        if self._phase is Phase.REASONING:
            reasoning, end_delimiter, text = text.partition(delimiters.end)
            if not end_delimiter:
                reasoning, self._buffered_text = split_trailing_delimiter(reasoning, delimiters.end)
                return _build_delta(reasoning, "")
            self._phase, self._has_ended_reasoning = Phase.WAITING, True
        if self._has_ended_reasoning and is_partial_delimiter(text, delimiters.answer_prefix):
            self._buffered_text = text
            return _build_delta(reasoning, "")
        self._phase = Phase.ANSWERING
        return _build_delta(reasoning, self._strip_prefix(text))

    def has_engine_confirmed_reasoning_end(self) -> bool:
        return self._phase is Phase.ANSWERING

    def finish_streaming(self) -> DeltaMessage | None:
        text, self._buffered_text = self._buffered_text, ""
        if self._phase is Phase.REASONING:
            return _build_delta(text, "")
        return _build_delta("", self._strip_prefix(text))

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        """In a stream, each call extends the `token_ids` of the previous one."""
        self._scanner.scan(token_ids[self._scanner.position :])
        return self._scanner.reasoning_token_count

    def _create_scanner(self) -> Scanner:
        token_texts = self._adapter.token_texts
        return Scanner(self.delimiters, token_texts, Phase.WAITING, finds_points=False)

    def _has_answer_started(self, tokens: Sequence[int]) -> bool:
        # The prefix's final `>` is excluded. A token such as `>{` would otherwise put text that
        # the grammar has not seen at the start of the answer.
        tag = self.delimiters.answer_prefix.strip()[:-1]
        text = "".join(self._adapter.token_texts[token] for token in tokens)
        _, end_delimiter, tail = text.rpartition(self.delimiters.end)
        return bool(end_delimiter) and not is_partial_delimiter(tail, tag)

    def _strip_prefix(self, text: str) -> str:
        prefix = self.delimiters.answer_prefix if self._has_ended_reasoning else ""
        return strip_answer_prefix(text, prefix)


def _build_delta(reasoning: str, content: str) -> DeltaMessage | None:
    fields = {"reasoning": reasoning, "content": content}
    fields = {name: text for name, text in fields.items() if text}
    return DeltaMessage(**fields) if fields else None


def _register_parsers() -> None:
    for name, delimiters in TEXT_PARSER_DELIMITERS.items():
        attributes = {"delimiters": delimiters, "needs_instruction": name == GRANITE_PARSER}
        parser_class = type(TextDelimiterParser.__name__, (TextDelimiterParser,), attributes)
        ReasoningParserManager.register_module(name, module=parser_class)


_register_parsers()
