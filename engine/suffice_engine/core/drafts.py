"""A draft is a real answer, generated in a fork. If it is accepted, it becomes the response."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

from suffice_engine.answers.base import FormatName
from suffice_engine.answers.registry import get_answer_format, infer_request_format
from suffice_engine.core.reasoning_format import TokenizerAdapter

_INSTRUCTION_TOKENS = 512
"""The request's format is inferred from this many tokens at each end of the prompt."""
_KEYWORD_CONTEXT_LENGTH = 64


class DraftRejection(StrEnum):
    LOW_CONFIDENCE = "low_confidence"
    REFLECTION = "reflection"
    TOO_LONG = "too_long"
    NO_ANSWER = "no_answer"
    UNCONFIRMED = "unconfirmed"
    FAILED = "failed"


class DraftSkip(StrEnum):
    """Why a draft was not generated."""

    UNCALIBRATED_FORMAT = "uncalibrated_format"
    UNKNOWN_FORMAT = "unknown_format"
    SHORT_REASONING = "short_reasoning"
    LONG_ANSWER = "long_answer"
    TOKEN_LIMIT = "token_limit"
    UNSUPPORTED_REQUEST = "unsupported_request"


@dataclass(frozen=True)
class Draft:
    """The conditions under which a draft is accepted."""

    answer_format: FormatName
    max_tokens: int
    threshold: float = 0.0
    """The minimum probability of each token that determines the answer."""
    keywords: str = ""
    """Space-separated words that show that the model is still reasoning."""
    requires_confirmation: bool = False
    """Whether the answer must equal that of `unconfirmed_text`."""
    unconfirmed_text: str | None = None


@dataclass(frozen=True)
class DraftResult:
    position: int
    answer_format: FormatName
    rejection: DraftRejection | None
    """None if the draft was accepted."""
    token_count: int = 0
    """The forced end of reasoning and the generated tokens."""
    confidence: float = 0.0
    """The lowest probability among the tokens that determine the answer."""
    text: str = ""


class DraftVerifier:
    """Checks a draft token by token, so that it can be aborted as soon as it is rejected."""

    def __init__(
        self,
        draft: Draft,
        token_texts: Mapping[int, str],
        decode: Callable[[Sequence[int]], str] | None = None,
    ) -> None:
        self.rejection: DraftRejection | None = None
        self.is_finished = False
        self.text = ""
        self._draft = draft
        self._format = get_answer_format(draft.answer_format)
        self._keyword_pattern = _compile_keywords(draft.keywords)
        self._token_texts = token_texts
        self._decode = decode
        self._tokens: list[int] = []
        self._token_spans: list[tuple[range, float]] = []

    def add_token(self, token: int, probability: float, is_stop_token: bool = False) -> None:
        start = len(self.text)
        if not is_stop_token:
            self._tokens.append(token)
            self.text += self._token_texts[token]
        # A stop token has no text, and counts as the character after the end.
        self._token_spans.append((range(start, max(len(self.text), start + 1)), probability))
        if probability < self._draft.threshold and self._has_low_confidence(is_complete=False):
            self.rejection = DraftRejection.LOW_CONFIDENCE
        elif self._has_keyword(start):
            self.rejection = DraftRejection.REFLECTION
        elif not self._format.is_valid_draft(self.text, is_complete=False):
            self.rejection = DraftRejection.NO_ANSWER

    def finish(self, is_complete: bool) -> None:
        """Decide on the whole draft. `is_complete` is False if it reached its token limit."""
        self.is_finished = True
        if self.rejection:
            return
        if not is_complete:
            self.rejection = DraftRejection.TOO_LONG
        elif not self._format.is_valid_draft(self.text, is_complete=True):
            self.rejection = DraftRejection.NO_ANSWER
        elif self._has_low_confidence(is_complete=True):
            self.rejection = DraftRejection.LOW_CONFIDENCE
        elif self._draft.requires_confirmation and not self._matches_unconfirmed_draft():
            self.rejection = DraftRejection.UNCONFIRMED

    def build_result(self, position: int, token_count: int) -> DraftResult:
        confidence = self._compute_confidence(is_complete=self.is_finished)
        return DraftResult(
            position, self._format.name, self.rejection, token_count, confidence, self._get_text()
        )

    def _get_text(self) -> str:
        """Joined token texts lack the characters that span several tokens."""
        return self._decode(self._tokens) if self._decode and "\ufffd" in self.text else self.text

    def _matches_unconfirmed_draft(self) -> bool:
        previous_text = self._draft.unconfirmed_text
        previous_answer = previous_text and self._format.infer_answer(previous_text)
        answer = self._format.infer_answer(self._get_text())
        return bool(previous_answer and answer and self._format.are_equal(previous_answer, answer))

    def _has_keyword(self, token_start: int) -> bool:
        """A keyword is detected when the token after it arrives, which shows that it is a word."""
        search_start = max(0, token_start - _KEYWORD_CONTEXT_LENGTH)
        return bool(self._keyword_pattern and self._keyword_pattern.search(self.text, search_start))

    def _has_low_confidence(self, is_complete: bool) -> bool:
        return self._compute_confidence(is_complete) < self._draft.threshold

    def _compute_confidence(self, is_complete: bool) -> float:
        answer_indices = {
            index
            for span in self._format.find_answer_spans(self.text, is_complete)
            for index in span
        }
        return min(
            (
                probability
                for span, probability in self._token_spans
                if not answer_indices.isdisjoint(span)
            ),
            default=1.0,
        )


def infer_prompt_format(
    prompt: Sequence[int], tokenizer_adapter: TokenizerAdapter, has_grammar: bool, has_tools: bool
) -> FormatName | None:
    """Return the answer format that a request asks for, or None if it does not specify one."""
    if len(prompt) > 2 * _INSTRUCTION_TOKENS:
        prompt = [*prompt[:_INSTRUCTION_TOKENS], *prompt[-_INSTRUCTION_TOKENS:]]
    text = "".join(map(tokenizer_adapter.token_texts.__getitem__, prompt))
    return infer_request_format(text, has_grammar, has_tools)


@lru_cache(64)
def _compile_keywords(keywords: str) -> re.Pattern[str] | None:
    alternatives = "|".join(map(re.escape, keywords.split()))
    return re.compile(rf"\b(?:{alternatives})(?=\W)", re.IGNORECASE) if alternatives else None
