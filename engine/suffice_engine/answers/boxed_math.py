"""Mathematical answers in a LaTeX box."""

import re
from fractions import Fraction

from suffice_engine.answers.base import AnswerFormat, FormatName

BOX_COMMAND = "\\boxed"
BOX_OPEN = BOX_COMMAND + "{"
STATEMENT_SUFFIX = "}.\n"
"""Closes the box and the sentence of a forced answer."""
MAX_ANSWER_TOKENS = 20

_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_IGNORED_MARKUP = re.compile(r"\\left|\\right|\\[,;! ]|\\?[$%]|\^\{?\\circ\}?|\s")
_GROUPED_NUMBER = re.compile(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?")
_FRACTION = re.compile(r"(-?)\\frac\{(\d+)\}\{(\d+)\}")
_NUMBER = re.compile(r"-?\d{1,64}(?:\.\d{1,64}|/[1-9]\d{0,63})?")
_NUMBER_IN_TEXT = re.compile(r"(?<![\w.])-?\d+(?:[,./]\d+)*")
_STATED_NUMBER = re.compile(rf"(?i)answer[^\n\d]{{0,50}}?({_NUMBER_IN_TEXT.pattern})")
_VARIABLE_PREFIX = re.compile(r"[a-zA-Z]{1,3}\s{0,4}=(?!.*=)", re.DOTALL)
_UNIT_OR_BASE_SUFFIX = re.compile(
    r"(?<=[\d}])(?:\s|\\[,; ]){0,8}\\(?:text|mathrm)\{(?![^{}]{0,8}(?:illion|thousand|hundred))"
    r"[a-zA-Z /.]{1,32}\}(?:\^\{?-?\d\}?)?$|(?<=\d)_\{?\d{1,2}\}?$"
)
_TRAILING_SPECIAL_TOKEN = re.compile(r"(?:<[^<>\s]{1,64}>){1,2}$")
_LATEX_COMMAND = re.compile(r"\\(?:begin|end)\{\w*|\\[a-zA-Z]+")
_WORD = re.compile(r"[a-zA-Z]{3}|[^\x00-\x7fπ°√∞]")


class BoxedMath(AnswerFormat):
    name = FormatName.MATH
    formatting_characters = " \t\r\n*$"
    punctuation = "{}()[],:."

    def extract_answer(self, text: str) -> str | None:
        """Return the last box of `text`, or all of `text` if it is only a number."""
        return extract_last_boxed(text) or _match_bare_number(text)

    def infer_answer(self, text: str) -> str | None:
        return extract_last_boxed(text) or extract_final_number(text)

    def find_answer_spans(self, text: str, is_complete: bool) -> list[range]:
        """The range includes the character after the value, which shows that it has ended."""
        span = find_last_box_span(text)
        if span is None and is_complete and (number := extract_final_number(text)):
            span = range(text.rindex(number), text.rindex(number) + len(number))
        return [range(span.start, span.stop + 1)] if span else []

    def is_valid_draft(self, text: str, is_complete: bool) -> bool:
        if "```" in text:
            return False
        return not is_complete or is_mathematical(self.infer_answer(text) or "")

    def are_equal(self, first_answer: str, second_answer: str) -> bool:
        """One of the answers may omit a variable (`x =`), a unit or a base that the other has."""
        if canonicalize_answer(first_answer) == canonicalize_answer(second_answer):
            return True
        first_value, *first_labels = _split_labels(first_answer)
        second_value, *second_labels = _split_labels(second_answer)
        return first_value == second_value and all(
            first == second or not (first and second)
            for first, second in zip(first_labels, second_labels, strict=True)
        )


BOXED_MATH = BoxedMath()


def format_boxed(answer: str) -> str:
    return f"{BOX_OPEN}{answer}}}"


def find_closing_brace(text: str) -> int | None:
    """Return the index of the brace that matches the first opening brace in `text`."""
    depth = 0
    for match in re.finditer(r"\\.|[{}]", text):
        if match[0] == "{":
            depth += 1
        elif match[0] == "}" and depth:
            depth -= 1
            if not depth:
                return match.start()
    return None


def find_last_box_span(text: str) -> range | None:
    """Return the range of the content of the last box, or None if that box is not closed."""
    start = text.rfind(BOX_OPEN)
    end = None if start < 0 else find_closing_brace(text[start:])
    return None if end is None else range(start + len(BOX_OPEN), start + end)


def extract_last_boxed(text: str) -> str | None:
    span = find_last_box_span(text)
    return None if span is None else text[span.start : span.stop].strip()


def extract_final_number(text: str) -> str | None:
    """Return the last number after the word "answer", or else the last bold number on the last
    line, or else the last number. Return None if `text` contains a code block.
    """
    if "```" in text:
        return None
    last_line = strip_special_token(text).rpartition("\n")[2]
    bold_text = " ".join(last_line.split("**")[1::2])
    numbers = (
        _STATED_NUMBER.findall(text)
        or _NUMBER_IN_TEXT.findall(bold_text)
        or _NUMBER_IN_TEXT.findall(text)
    )
    return numbers[-1] if numbers else None


def canonicalize_answer(answer: str) -> str:
    """Return one notation for equal answers: `1,000` and `1000.0`, `\\dfrac{1}{2}` and `0.5`.

    Nothing is evaluated, so `x+1` and `1+x` remain different.
    """
    text = _IGNORED_MARKUP.sub("", _TEXT_COMMAND.sub(r"\1", answer)).rstrip(".")
    text = text.replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac").replace("{,}", ",")
    if _GROUPED_NUMBER.fullmatch(text):
        text = text.replace(",", "")
    if fraction := _FRACTION.fullmatch(text):
        text = f"{fraction[1]}{fraction[2]}/{fraction[3]}"
    return str(Fraction(text)) if _NUMBER.fullmatch(text) else text


def has_words(answer: str) -> bool:
    """Return True if `answer`, which may be incomplete, has words other than LaTeX commands."""
    return bool(_WORD.search(_LATEX_COMMAND.sub("", answer)))


def is_mathematical(answer: str) -> bool:
    """Return True if `answer` is a value or a formula, not words, a letter or code."""
    has_value = any(map(str.isdigit, answer)) or "\\pi" in answer
    return has_value and not has_words(answer)


def strip_special_token(text: str) -> str:
    """Remove a trailing EOS, the answer suffix before it, and the surrounding whitespace."""
    return _TRAILING_SPECIAL_TOKEN.sub("", text).strip()


def _match_bare_number(text: str) -> str | None:
    match = _NUMBER_IN_TEXT.fullmatch(strip_special_token(text).strip("*$."))
    return match[0] if match else None


def _split_labels(answer: str) -> tuple[str, str, str]:
    """Return the canonical value of `answer`, its variable prefix, and its unit or base."""
    prefix, suffix = _VARIABLE_PREFIX.match(answer), _UNIT_OR_BASE_SUFFIX.search(answer)
    start, end = prefix.end() if prefix else 0, suffix.start() if suffix else len(answer)
    return (
        canonicalize_answer(answer[start:end]),
        canonicalize_answer(answer[:start]),
        canonicalize_answer(answer[end:]).replace("{", "").replace("}", ""),
    )
