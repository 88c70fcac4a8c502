"""Delivers the end delimiter's text and its last token to a parser in the same delta.

If a request has stop strings, the detokenizer holds text back but not tokens. vLLM's parsers then
end reasoning at the token, and return the remaining reasoning and the delimiter as content.
"""

from typing import Any, ClassVar

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.parser.abstract_parser import DelegatingParser

from suffice_engine.core.reasoning_format import TokenizerAdapter


class AlignedParser(DelegatingParser):
    tokenizer_adapter: ClassVar[TokenizerAdapter]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_aligned = False
        self._held_text = ""
        self._held_tokens: list[int] = []
        self._text_tail = self._token_text_tail = ""
        """The last characters that were parsed, as text and as tokens."""

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> DeltaMessage | None:
        text, tokens = delta_text, delta_token_ids
        if request.stop and not self._is_aligned:
            adapter = self.tokenizer_adapter
            end_delimiter = adapter.delimiters.end
            text, tokens = self._held_text + text, self._held_tokens + tokens
            recent_text = self._text_tail + text
            token_texts = (adapter.token_texts[token] for token in tokens)
            token_text = self._token_text_tail + "".join(token_texts)
            self._is_aligned = finished or end_delimiter in recent_text
            if end_delimiter in token_text and not self._is_aligned:
                self._held_text, self._held_tokens = text, tokens
                return None
            self._text_tail = recent_text[-len(end_delimiter) :]
            self._token_text_tail = token_text[-len(end_delimiter) :]
        return super().parse_delta(text, tokens, request, prompt_token_ids, finished=finished)
