"""Makes vLLM's parsers separate reasoning from content by the phase of the response.

Most of them assume that every response starts inside reasoning unless a template argument turned
it off. That is wrong for an answer prefill, a grammar that applies from the first token, a model
that skips reasoning, and a template that ignores the argument.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.parser.abstract_parser import DelegatingParser
from vllm.reasoning import ReasoningParser
from vllm.tokenizers import TokenizerLike

from suffice_engine.core.delimiter_text import (
    is_partial_delimiter,
    split_trailing_delimiter,
    strip_answer_prefix,
    strip_answer_suffix,
)
from suffice_engine.core.prompt_state import PromptState, detect_prompt_state
from suffice_engine.core.reasoning_format import TokenizerAdapter
from suffice_engine.core.scanner import Phase
from suffice_engine.core.template_switch import BOOLEAN_SWITCHES
from suffice_engine.vllm.frontend.api_request import get_api_request
from suffice_engine.vllm.frontend.chat_template import ENABLING_PARSER_KWARGS
from suffice_engine.vllm.frontend.delta_alignment import AlignedParser

type ParsedRequest = ChatCompletionRequest | ResponsesRequest


class PhaseAwareParser(AlignedParser):
    """A response has reasoning only if its prompt opens a block or its output starts with one."""

    needs_start_delimiter: ClassVar[bool]
    """Whether the reasoning parser must be given a start delimiter that was in the prompt."""

    def __init__(self, tokenizer: TokenizerLike, *args: Any, **kwargs: Any) -> None:
        super().__init__(tokenizer, *args, **kwargs)
        self._constructor_kwargs = kwargs
        self._delimiters = self.tokenizer_adapter.delimiters
        self._prompt_state = PromptState(Phase.WAITING)
        self._open_prompt: list[int] = []
        """The start delimiter if the prompt ends inside reasoning, and otherwise empty. It replaces
        the prompt, in which some parsers would find the end delimiter of an earlier turn.
        """
        self._has_reasoning: bool | None = None
        self._buffered_text = ""
        self._buffered_tokens: list[int] = []
        self._reasoning_tail: str | None = None
        """The last characters of the reasoning, until a multi-token end delimiter is complete."""
        self._answer_suffix = ""
        self._partial_suffix = ""
        request = get_api_request()
        self._has_zero_budget = request is not None and request.reasoning_budget == 0

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        self._prompt_state = detect_prompt_state(prompt_token_ids, self.tokenizer_adapter)
        is_open = self._prompt_state.phase is Phase.REASONING
        self._open_prompt = self._encode_start_delimiter() if is_open else []
        super().set_prompt_token_ids(self._open_prompt)

    def is_reasoning_end(self, input_ids: list[int]) -> bool:
        """vLLM calls this with a prompt. If it returns True, a grammar applies at once."""
        phase = detect_prompt_state(input_ids, self.tokenizer_adapter).phase
        if phase is Phase.WAITING:
            return super().is_reasoning_end(input_ids)
        return phase is Phase.ANSWERING

    def extract_reasoning(
        self, model_output: str, request: ParsedRequest
    ) -> tuple[str | None, str | None]:
        start_delimiter = self._delimiters.start
        starts_with_delimiter = model_output.lstrip().startswith(start_delimiter)
        self._has_reasoning = starts_with_delimiter or bool(self._open_prompt)
        if not self._has_reasoning:
            answer, _ = self._start_answer(model_output, [])
            return None, strip_answer_suffix(answer, self._answer_suffix)
        self._enable_reasoning_parser()
        if not self._open_prompt:
            model_output = model_output.lstrip()
        elif self.needs_start_delimiter and not starts_with_delimiter:
            model_output = start_delimiter + model_output
        reasoning, content = super().extract_reasoning(model_output, request)
        if content == model_output:  # Olmo 3's parser returns unfinished reasoning as content.
            reasoning, content = model_output.removeprefix(start_delimiter), None
        return self._drop_blank_reasoning(reasoning), content

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: ParsedRequest,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> DeltaMessage | None:
        if self._has_reasoning is None:
            if not self._buffered_tokens:
                self.set_prompt_token_ids(prompt_token_ids or ())
            self._buffered_text += delta_text
            self._buffered_tokens += delta_token_ids
            if not (self._is_phase_known() or finished):
                return None
            delta_text, delta_token_ids = self._start_stream(request)
            self._buffered_text, self._buffered_tokens = "", []
        if self._answer_suffix:
            delta_text = self._hold_back_suffix(delta_text, finished)
        if self._reasoning_tail is None:
            delta = super().parse_delta(
                delta_text, delta_token_ids, request, self._open_prompt, finished=finished
            )
        else:
            delta = self._parse_text_delta(delta_text, delta_token_ids, request, finished)
        if self._has_zero_budget and delta:
            delta.reasoning = self._drop_blank_reasoning(delta.reasoning)
        return delta

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        if not self._has_reasoning:
            return 0
        return super().count_reasoning_tokens([*self._open_prompt, *token_ids])

    def _is_phase_known(self) -> bool:
        delimiters = self._delimiters
        texts = (delimiters.start, delimiters.end, delimiters.answer_prefix)
        is_partial = any(is_partial_delimiter(self._buffered_text, text) for text in texts)
        return bool(self._open_prompt) or not is_partial

    def _start_stream(self, request: ParsedRequest) -> tuple[str, list[int]]:
        """Set up the reasoning parser, and return the buffered text and tokens left to parse."""
        delimiters, text, tokens = self._delimiters, self._buffered_text, self._buffered_tokens
        starts_with_delimiter = text.lstrip().startswith(delimiters.start)
        self._has_reasoning = starts_with_delimiter or bool(self._open_prompt)
        if not self._has_reasoning:
            self._reasoning_parser: ReasoningParser | None = None
            return self._start_answer(text, tokens)
        self._enable_reasoning_parser()
        self._answer_suffix = delimiters.answer_suffix
        if len(self.tokenizer_adapter.encode(delimiters.end)) > 1:
            self._reasoning_tail = ""
        if starts_with_delimiter:
            text, tokens = self._drop_delimiter(delimiters.start, text, tokens)
        if starts_with_delimiter or self.needs_start_delimiter:
            # Some parsers remove the start delimiter only if it is a delta by itself.
            start_tokens = self._encode_start_delimiter()
            super().parse_delta(
                delimiters.start, start_tokens, request, self._open_prompt, finished=False
            )
        return text, tokens

    def _start_answer(self, text: str, tokens: list[int]) -> tuple[str, list[int]]:
        """Remove the delimiters at the start of an output that has no reasoning."""
        delimiters, prompt_state = self._delimiters, self._prompt_state
        if prompt_state.phase is Phase.WAITING and text.lstrip().startswith(delimiters.end):
            text, tokens = self._drop_delimiter(delimiters.end, text, tokens)
        elif prompt_state.phase is Phase.ANSWERING and not prompt_state.has_ended_reasoning:
            return text, tokens  # The model uses no wrapper, so any tags belong to the answer.
        self._answer_suffix = delimiters.answer_suffix
        return strip_answer_prefix(text, delimiters.answer_prefix), tokens

    def _drop_delimiter(
        self, delimiter: str, text: str, tokens: list[int]
    ) -> tuple[str, list[int]]:
        """Return the text and the tokens after the first `delimiter`."""
        prefixes = accumulate(self.tokenizer_adapter.token_texts[token] for token in tokens)
        end = 1 + sum(delimiter not in prefix for prefix in prefixes)
        return text.partition(delimiter)[2], tokens[end:]

    def _hold_back_suffix(self, text: str, is_finished: bool) -> str:
        text = self._partial_suffix + text
        if is_finished:
            return strip_answer_suffix(text, self._answer_suffix)
        text, self._partial_suffix = split_trailing_delimiter(text, self._answer_suffix)
        return text

    def _parse_text_delta(
        self, text: str, tokens: list[int], request: ParsedRequest, is_finished: bool
    ) -> DeltaMessage | None:
        """Make a multi-token end delimiter the end of a delta, in its canonical tokenization.

        Olmo 3's parser recognizes no other, and drops the text that follows it in a delta.
        """
        parse = partial(super().parse_delta, request=request, prompt_token_ids=self._open_prompt)
        end_delimiter, recent_text = self._delimiters.end, f"{self._reasoning_tail}{text}"
        _, found_delimiter, answer = recent_text.partition(end_delimiter)
        if not found_delimiter:
            self._reasoning_tail = recent_text[-len(end_delimiter) :]
            return parse(text, [], finished=is_finished)
        self._reasoning_tail = None
        end_tokens = list(self.tokenizer_adapter.encode(end_delimiter))
        reasoning_delta = parse(text.removesuffix(answer), end_tokens, finished=False)
        delta = parse(answer, tokens, finished=is_finished)
        if reasoning_delta and reasoning_delta.reasoning:
            delta = delta or DeltaMessage()
            delta.reasoning = reasoning_delta.reasoning
        return delta

    def _enable_reasoning_parser(self) -> None:
        """Rebuild the reasoning parser if a template argument, or its default, turned it off."""
        template_kwargs = self._constructor_kwargs.get("chat_template_kwargs") or {}
        is_switched_off = any(template_kwargs.get(name) is False for name in BOOLEAN_SWITCHES)
        if is_switched_off or super().is_reasoning_end(self._encode_start_delimiter()):
            enabled_kwargs = template_kwargs | ENABLING_PARSER_KWARGS
            self._constructor_kwargs["chat_template_kwargs"] = enabled_kwargs
            self._reasoning_parser = self.reasoning_parser_cls(
                self.model_tokenizer, **self._constructor_kwargs
            )

    def _drop_blank_reasoning(self, reasoning: str | None) -> str | None:
        """Under a budget of 0, the reasoning is only the newlines around the delimiters."""
        return None if self._has_zero_budget and not (reasoning or "").strip() else reasoning

    def _encode_start_delimiter(self) -> list[int]:
        return list(self.tokenizer_adapter.encode(self._delimiters.start))


def create_phase_aware_parser(
    parser_class: type[DelegatingParser], tokenizer: TokenizerLike, adapter: TokenizerAdapter
) -> type[DelegatingParser]:
    """Return a phase-aware subclass, or only an aligned one if it has model-specific parsing."""
    if adapter.delimiters.is_harmony:  # Its parser reads tokens only.
        return parser_class
    if any(
        getattr(parser_class, name, None) is not getattr(DelegatingParser, name)
        for name in ("parse", "parse_delta", "extract_reasoning")
    ):
        bases = (AlignedParser, parser_class)
        return type(AlignedParser.__name__, bases, {"tokenizer_adapter": adapter})
    sample_request = ChatCompletionRequest(messages=[{"role": "user", "content": "a"}])
    sample_reasoning, _ = parser_class(tokenizer).extract_reasoning("a", sample_request)
    attributes = {"tokenizer_adapter": adapter, "needs_start_delimiter": not sample_reasoning}
    return type(PhaseAwareParser.__name__, (PhaseAwareParser, parser_class), attributes)
