"""The interface of an answer format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import StrEnum
from typing import ClassVar


class FormatName(StrEnum):
    MATH = "math"
    JSON = "json"
    TOOL_CALL = "tool_call"
    SHORT_TEXT = "short_text"


class AnswerFormat(ABC):
    """Extracts, scores and compares the final answers of responses.

    The server calls these methods in its event loop, so they must not evaluate model output.
    """

    name: ClassVar[FormatName]
    formatting_characters: ClassVar[str] = " \t\r\n"
    """Characters at the ends of a token that do not change the answer."""
    punctuation: ClassVar[str] = '"{}[],:'
    """Characters that a longer token may add with the same meaning, as in `"` and `"}`."""

    @abstractmethod
    def extract_answer(self, text: str) -> str | None:
        """Return the final answer of `text`, or None if it has none in this format."""

    @abstractmethod
    def find_answer_spans(self, text: str, is_complete: bool) -> list[range]:
        """Return the character ranges that determine the answer of a draft.

        Unless `is_complete`, `text` is a prefix. A range may extend past the end of `text` to
        include the token that follows it.
        """

    def are_equal(self, first_answer: str, second_answer: str) -> bool:
        """Return True if the two answers differ only in notation."""
        return first_answer == second_answer

    def infer_answer(self, text: str) -> str | None:
        """Return the final answer of `text`, which may state it outside this format."""
        return self.extract_answer(text)

    def is_valid_draft(self, text: str, is_complete: bool) -> bool:
        """Return False if `text`, a prefix unless `is_complete`, cannot be accepted."""
        return not is_complete or self.infer_answer(text) is not None

    def compare_responses(self, baseline_text: str, candidate_text: str) -> bool | None:
        """Return whether both responses give the same answer, or None if the baseline has none.

        Calibration, audits and replay all use this comparison.
        """
        baseline_answer = self.extract_answer(baseline_text)
        if baseline_answer is None:
            return None
        candidate_answer = self.infer_answer(candidate_text)
        return candidate_answer is not None and self.are_equal(baseline_answer, candidate_answer)

    def compute_token_probability(
        self, preceding_text: str, token_text: str, alternatives: Sequence[tuple[str, float]]
    ) -> float:
        """Return the probability of `token_text` and of the tokens that mean the same.

        `alternatives` has the text and probability of the most likely tokens, this one included.
        A token that is only formatting postpones the decision, so it is left out of the total.
        """
        content = self._normalize_token(token_text)
        equivalent_probability, total_probability = 0.0, 1.0
        for alternative_text, probability in alternatives:
            alternative = self._normalize_token(alternative_text)
            shorter, longer = sorted((content, alternative), key=len)
            if content and not alternative:
                total_probability -= probability
            elif longer.startswith(shorter) and not longer[len(shorter) :].strip(self.punctuation):
                equivalent_probability += probability
        return equivalent_probability / max(total_probability, equivalent_probability, 1e-30)

    def _normalize_token(self, token_text: str) -> str:
        return token_text.strip(self.formatting_characters)
