"""JSON answers. The output of another grammar, such as a choice or a regex, is one value."""

import json
import re

from suffice_engine.answers.base import AnswerFormat, FormatName
from suffice_engine.answers.boxed_math import strip_special_token

_CODE_FENCE_PREFIX = re.compile(r"\s*(?:`{1,3}[a-z]*\s*)?")
_LEXEME = re.compile(r'"(?:[^"\\]|\\.)*+(?:"|\\?$)|[^\s"{}\[\],:]+|[{}\[\],:]', re.DOTALL)
_DECODER = json.JSONDecoder(strict=False)


class Json(AnswerFormat):
    name = FormatName.JSON

    def extract_answer(self, text: str) -> str | None:
        body = text[_skip_code_fence(text) :]
        if body.startswith(("{", "[")):
            return canonicalize_json(body)
        return strip_special_token(body) or None

    def find_answer_spans(self, text: str, is_complete: bool) -> list[range]:
        return find_json_value_spans(text, _skip_code_fence(text), len(text))


def canonicalize_json(text: str) -> str | None:
    """Return one notation for the JSON value that starts `text`, or None if it is invalid."""
    try:
        return json.dumps(_normalize_value(_DECODER.raw_decode(text.lstrip())[0]), sort_keys=True)
    except (ValueError, RecursionError):
        return None


def find_json_value_spans(text: str, start: int, end: int) -> list[range]:
    """Return the ranges of the values in `text[start:end]`, which may be an incomplete document.

    Keys and whitespace are excluded. Text that is not an object or an array is a single range.
    """
    if not text[start:end].lstrip().startswith(("{", "[")):
        return [range(start, end + 1)]
    open_brackets: list[str] = []
    spans, expects_key = [], False
    for match in _LEXEME.finditer(text, start, end):
        lexeme, is_in_array = match[0], open_brackets[-1:] == ["["]
        if lexeme in ("{", "["):
            open_brackets.append(lexeme)
            expects_key = lexeme == "{"
        elif lexeme in (",", "}", "]"):
            if is_in_array:  # It determines the length of the array.
                spans.append(range(*match.span()))
            expects_key = lexeme == "," and not is_in_array
            if lexeme != ",":
                open_brackets.pop()
                if not open_brackets:
                    break
        elif lexeme == ":":
            expects_key = False
        elif not expects_key:
            # The token after a number determines that the number has no more digits.
            spans.append(range(match.start(), match.end() + lexeme[-1].isdigit()))
    return spans


def _normalize_value(value: object) -> object:
    match value:
        case dict():
            return {key: _normalize_value(element) for key, element in value.items()}
        case list():
            return list(map(_normalize_value, value))
        case float() if value.is_integer():
            return int(value)
    return value


def _skip_code_fence(text: str) -> int:
    match = _CODE_FENCE_PREFIX.match(text)
    assert match
    return match.end()
