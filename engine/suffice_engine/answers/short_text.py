"""Short answers: a choice, yes or no, a literal, or a few words."""

import re

from suffice_engine.answers.base import AnswerFormat, FormatName
from suffice_engine.answers.boxed_math import (
    canonicalize_answer,
    find_last_box_span,
    strip_special_token,
)

_BOOLEAN_WORDS = ("yes", "no", "true", "false")
_BOOLEAN = rf"(?i:{'|'.join(_BOOLEAN_WORDS)})"
_LABELED_ANSWER = re.compile(r"(?i)\banswer\**(?: is\b:?|:)[\s*]*(?P<value>[^\n]*)")
_LEADING_BOOLEAN = re.compile(rf"[\s*]*(?P<value>{_BOOLEAN})(?=[*.,:!\n]| [-\u2013\u2014]|$)")
_CHOICE = re.compile(rf"\(?(?P<value>[A-Z](?=[).:*]|\s*$)|{_BOOLEAN}(?=[*.,:!]|\s*$))")
_MAX_UNLABELED_WORDS = 8


class ShortText(AnswerFormat):
    name = FormatName.SHORT_TEXT
    formatting_characters = " \t\r\n*`"
    punctuation = '"{}()[],:.'

    def extract_answer(self, text: str) -> str | None:
        text = strip_special_token(text)
        span = _find_final_answer(text, is_complete=True)
        value = text[span.start : span.stop].strip("*`. ") if span else ""
        if value[:1] in ("'", '"', "[", "{", "("):  # The case and spaces of a literal matter.
            return re.sub(r"(?<=[,:])\s+", "", value.replace("'", '"'))
        return canonicalize_answer(value).casefold() or None

    def find_answer_spans(self, text: str, is_complete: bool) -> list[range]:
        spans = [_find_final_answer(text, is_complete), _find_leading_boolean(text)]
        return [span for span in spans if span]

    def _normalize_token(self, token_text: str) -> str:
        content = super()._normalize_token(token_text).replace("'", '"')
        return content.casefold() if content.casefold() in _BOOLEAN_WORDS else content


def _find_final_answer(text: str, is_complete: bool) -> range | None:
    """Return the range of the last box or label, a leading yes or no, or all of a short `text`."""
    if span := find_last_box_span(text):
        return _narrow_to_choice(text, span)
    if matches := list(_LABELED_ANSWER.finditer(text)):
        return _narrow_to_choice(text, range(*matches[-1].span("value")))
    if span := _find_leading_boolean(text):
        return span
    stripped_text = text.lstrip(" \n*")
    span = range(len(text) - len(stripped_text), len(text))
    is_short = len(stripped_text.split()) <= _MAX_UNLABELED_WORDS
    return _narrow_to_choice(text, span) if is_complete and is_short else None


def _find_leading_boolean(text: str) -> range | None:
    match = _LEADING_BOOLEAN.match(text)
    return range(*match.span("value")) if match else None


def _narrow_to_choice(text: str, span: range) -> range:
    """Exclude the description after an option's letter or a yes or no, as in `(C) yellow`."""
    match = _CHOICE.match(text, span.start, span.stop)
    return range(*match.span("value")) if match else span
