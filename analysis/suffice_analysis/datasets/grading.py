"""Grades a response against a reference answer."""

import logging
import re
from fractions import Fraction
from functools import lru_cache

from math_verify import parse, verify

from suffice_analysis.datasets.references import Reference
from suffice_engine.answers.boxed_math import (
    canonicalize_answer,
    extract_last_boxed,
    format_boxed,
    is_mathematical,
    strip_special_token,
)

logging.getLogger("math_verify").setLevel(logging.ERROR)

_E_NOTATION = re.compile(r"^(-?[\d.]+)[eE]\+?(-?\d{1,3})$")
_SCIENTIFIC_NOTATION = re.compile(
    r"(?<![\d.,^/_}])(?<!frac|sqrt)(?<!frac |sqrt )"  # Excludes an operand of a preceding command.
    r"(\d{1,64}(?:\.\d{1,64})?)\s*(?:\\times|\\cdot|×)\s*"
    r"10\^(\d{1,3}(?!\d)|\{[-+]?\d{1,3}\})"
)
_SMALL_DECIMAL = re.compile(r"(?<![\d.])0?\.000\d{1,64}")
_LEADING_ZEROS = re.compile(r"^0+(?=\d+$)")
_DECIMAL_COMMA = re.compile(
    r"(?!-?[1-9]\d{0,2},\d{3}$)"  # `1,200` has a thousands separator.
    r"-?(?:\d+|\d{1,3}(?:[.\s]\d{3})+),\d+(?:[eE][-+]?\d+)?"
)
_ANSWER_LABEL = re.compile(r"(?i)\banswer\**(?: is\b:?|:)[\s*]*(.+)")
_BOOLEANS = {"yes": True, "true": True, "no": False, "false": False}
_BOOLEAN_WORD = re.compile(rf"(?i)\b(?:{'|'.join(_BOOLEANS)})\b")
_OPTION_LETTER = re.compile(r"(?<![\w'])[A-Z](?=[).:,*}]|\s*$)", re.MULTILINE)


def is_correct(reference: str | Reference | None, text: str) -> bool | None:
    """Return whether the response `text` gives `reference`, or None if there is no reference.

    A reference such as `2,5` can be a decimal or a list, so both interpretations are accepted.
    """
    if reference is None:
        return None
    if isinstance(reference, Reference):
        return reference.matches_response(text)
    if _DECIMAL_COMMA.fullmatch(reference):
        decimal = re.sub(r"[.\s]", "", reference).replace(",", ".")
        return _matches_reference(decimal, text) or _matches_math(
            reference.replace(",", ", "), text
        )
    return _matches_reference(reference, text)


def _matches_reference(reference: str, text: str) -> bool:
    boxed_answer = extract_last_boxed(text)
    labeled_answers = _ANSWER_LABEL.findall(strip_special_token(text))
    answer = boxed_answer or (labeled_answers[-1].strip(" *`") if labeled_answers else None)
    if answer and canonicalize_answer(answer) == canonicalize_answer(reference):
        return True
    if is_mathematical(reference):
        return _matches_math(reference, text)
    if boxed_answer:
        return _matches_math(reference, text) or _matches_text(reference, boxed_answer, True)
    has_digit = any(map(str.isdigit, reference))
    return _matches_text(reference, answer or strip_special_token(text), False) or (
        (has_digit or "\\" in reference) and _matches_math(reference, text)
    )


def _matches_text(reference: str, answer: str, is_exact: bool) -> bool:
    """Compare a text `reference` with `answer`, which may be a sentence unless `is_exact`."""
    expected = _normalize_text(reference)
    if expected in _BOOLEANS:
        word = _BOOLEAN_WORD.search(answer)
        return word is not None and _BOOLEANS[word[0].casefold()] is _BOOLEANS[expected]
    if re.fullmatch(r"[a-z]", expected) and (letter := _OPTION_LETTER.search(answer)):
        return letter[0].casefold() == expected
    actual = _normalize_text(answer)
    if is_exact or len(expected) < 2:
        return bool(expected) and actual == expected
    # ASCII boundaries, so that a reference is also found in a script without spaces.
    return bool(re.search(rf"(?<![a-z\d]){re.escape(expected)}(?![a-z\d])", actual))


def _normalize_text(text: str) -> str:
    """Remove case, LaTeX text commands, and the punctuation around `text`."""
    words = re.sub(r"\\(?:text|textbf|mathrm)\b|[{}*]", "", text).casefold().split()
    return " ".join(words).strip(" .()'\"`")


def _matches_math(reference: str, text: str) -> bool:
    answer = extract_last_boxed(text)
    parsed_answer = _parse_latex(answer) if answer else parse(_convert_to_fractions(text))
    return bool(verify(_parse_latex(reference), parsed_answer))


@lru_cache(4096)
def _parse_latex(answer: str) -> object:
    latex = _E_NOTATION.sub(r"\1 \\times 10^{\2}", _LEADING_ZEROS.sub("", answer))
    return parse(format_boxed(_convert_to_fractions(latex)))


def _convert_to_fractions(text: str) -> str:
    """Rewrite small decimals and scientific notation in `text` as exact fractions.

    math-verify rounds decimals to six digits, and multiplies by powers of ten inexactly.
    """
    text = _SCIENTIFIC_NOTATION.sub(
        lambda match: _format_fraction(f"{match[1]}e{match[2].strip('{}')}"), text
    )
    return _SMALL_DECIMAL.sub(lambda match: _format_fraction(match[0]), text)


def _format_fraction(decimal: str) -> str:
    value = Fraction(decimal)
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"
