"""Reference answers that define their own comparison with a response."""

import ast
import json
import re
import unicodedata
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from suffice_engine.answers.boxed_math import extract_last_boxed, format_boxed, strip_special_token

MIN_SPAN_F1 = 0.5

_ANSWER_LABEL = re.compile(r"(?i)\banswer\**:\**")
_CODE_BLOCK = re.compile(r"```(?:\w*\n)?(.*?)```", re.DOTALL)
_TEXT_COMMAND = re.compile(r"\\(?:boxed|text|textbf|mathrm)\b")
_YES_OR_NO = re.compile(r"(?i)\b(?:yes|no)\b")
_TOOL_CALL_START = re.compile(r"<tool_call>\s*")
_ARTICLES = {"a", "an", "the"}
_PREPOSITIONS = {
    "about", "around", "at", "by", "during", "for", "from", "in", "into", "near", "of", "on", "to",
    "with", "within",
}  # fmt: skip
_MISSING = object()


class Reference(ABC):
    @abstractmethod
    def matches_response(self, text: str) -> bool:
        """Return True if the response `text`, which may end with EOS, is correct."""


class LabeledReference(str, Reference):
    """An option letter or a phrase that must follow the last `Answer:` of the response."""

    def matches_response(self, text: str) -> bool:
        first_line = _extract_labeled_text(text).partition("\n")[0]
        actual = _split_words(_TEXT_COMMAND.sub("", first_line))
        expected = _split_words(self)
        if actual[:1] == ["option"] and expected[:1] != ["option"]:
            actual = actual[1:]
        return bool(expected) and actual[: len(expected)] == expected


class YesNoReference(str, Reference):
    """`yes` or `no`, which must be the first of the two words in the response."""

    def matches_response(self, text: str) -> bool:
        word = _YES_OR_NO.search(text)
        return word is not None and word[0].casefold() == self.casefold()


@dataclass(frozen=True)
class LiteralReference(Reference):
    """A Python value whose literal must follow the last `Answer:` of the response."""

    value: object

    def matches_response(self, text: str) -> bool:
        answer = _extract_labeled_text(text)
        if code_block := _CODE_BLOCK.match(answer):
            answer = code_block[1]
        for candidate in (answer, answer.partition("\n")[0], extract_last_boxed(answer) or ""):
            with suppress(ValueError):
                return parse_literal(candidate.lstrip("*`$ \n").rstrip("*`$. \n")) == self.value
        return False


@dataclass(frozen=True)
class SpanReference(Reference):
    """Phrases, one of which must have a token F1 of at least MIN_SPAN_F1 with the response."""

    spans: tuple[str, ...]

    def matches_response(self, text: str) -> bool:
        actual = _count_span_tokens(strip_special_token(text))
        return any(
            2 * (actual & expected).total() >= MIN_SPAN_F1 * (actual + expected).total()
            for expected in map(_count_span_tokens, self.spans)
        )


@dataclass(frozen=True)
class JsonReference(Reference):
    """A JSON value. Fields that only the response has are not graded."""

    value: object
    schema: Mapping[str, Any]

    def matches_response(self, text: str) -> bool:
        text = strip_special_token(text)
        for candidate in (text, *_CODE_BLOCK.findall(text)[-1:]):
            with suppress(ValueError, RecursionError):
                return self._matches_value(self.value, json.loads(candidate), [self.schema])
        return False

    def _matches_value(self, expected: object, actual: object, schemas: list[Any]) -> bool:
        schemas = [branch for schema in schemas for branch in self._expand_schema(schema)]
        if isinstance(expected, dict):
            properties = [schema.get("properties", {}) for schema in schemas]
            return isinstance(actual, dict) and all(
                self._matches_value(
                    value, actual.get(key, _MISSING), [fields.get(key) for fields in properties]
                )
                for key, value in expected.items()
            )
        if isinstance(expected, list):
            item_schemas = [schema.get("items") for schema in schemas]
            return (
                isinstance(actual, list)
                and len(actual) == len(expected)
                and all(
                    self._matches_value(expected_item, actual_item, item_schemas)
                    for expected_item, actual_item in zip(expected, actual, strict=True)
                )
            )
        is_enum = any("enum" in schema or "const" in schema for schema in schemas)
        if isinstance(expected, str) and isinstance(actual, str) and not is_enum:
            return _normalize_free_string(expected) == _normalize_free_string(actual)
        return _are_scalars_equal(expected, actual)

    def _expand_schema(self, schema: object) -> Iterator[Mapping[str, Any]]:
        """Yield `schema`, its branches, and the definition that its `$ref` names."""
        if not isinstance(schema, Mapping):
            return
        yield schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            for branch in schema.get(keyword, ()):
                yield from self._expand_schema(branch)
        if "$ref" in schema:
            definition = self.schema
            for key in schema["$ref"].split("/")[1:]:
                definition = definition.get(key, {})
            yield from self._expand_schema(definition)


@dataclass(frozen=True)
class ToolCallReference(Reference):
    """Tool calls in any order, or none.

    Each call has a `name` and `arguments`, which maps each argument to a list of accepted values.
    The accepted value `""` makes the argument optional.
    """

    calls: tuple[Mapping[str, Any], ...]

    def matches_response(self, text: str) -> bool:
        try:
            actual_calls = [
                json.JSONDecoder().raw_decode(text, start.end())[0]
                for start in _TOOL_CALL_START.finditer(text)
            ]
        except (ValueError, RecursionError):
            return False
        if len(actual_calls) != len(self.calls):
            return False
        # A call can match several expected calls, so every partial assignment is kept.
        assignments: set[frozenset[int]] = {frozenset()}
        for actual in actual_calls:
            indices = {
                index for index, call in enumerate(self.calls) if _matches_call(call, actual)
            }
            assignments = {used | {index} for used in assignments for index in indices - used}
        return bool(assignments)


def parse_literal(text: str) -> object:
    """Return the value of the Python literal `text`. Raise ValueError if it is not one."""
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError(f"{text!r} is not a Python literal") from None


def _extract_labeled_text(text: str) -> str:
    """Return what follows the last `Answer:`. A probe's forced answer is a box with no label."""
    text = strip_special_token(text)
    *preceding_parts, labeled_text = _ANSWER_LABEL.split(text)
    if preceding_parts:
        return labeled_text.strip()
    return text if text == format_boxed(extract_last_boxed(text) or "") else ""


def _matches_call(expected: Mapping[str, Any], actual: object) -> bool:
    return (
        isinstance(actual, dict)
        and actual.get("name") == expected["name"]
        and _matches_argument(expected.get("arguments", {}), actual.get("arguments", {}))
    )


def _matches_argument(expected: object, actual: object) -> bool:
    """In an `expected` object at any depth, a list holds the accepted values of its key."""
    if isinstance(expected, dict):
        if not isinstance(actual, dict) or actual.keys() - expected.keys():
            return False
        return all(
            any(
                _matches_argument(accepted_value, actual.get(key, ""))
                for accepted_value in (values if isinstance(values, list) else [values])
            )
            for key, values in expected.items()
        )
    if isinstance(expected, list):
        return (
            isinstance(actual, list)
            and len(actual) == len(expected)
            and all(map(_matches_argument, expected, actual))
        )
    return _are_scalars_equal(expected, actual)


def _are_scalars_equal(expected: object, actual: object) -> bool:
    """Compare as JSON does: 1 equals 1.0, but not true."""
    return expected == actual and isinstance(expected, bool) == isinstance(actual, bool)


def _replace_punctuation(text: str, replacement: str) -> str:
    return "".join(
        replacement if character in "`$" or unicodedata.category(character)[0] == "P" else character
        for character in text
    )


def _split_words(text: str) -> list[str]:
    return _replace_punctuation(text.casefold(), " ").split()


def _normalize_free_string(text: str) -> list[str]:
    words = _split_words(text)
    while len(words) > 1 and words[0] in _ARTICLES | _PREPOSITIONS:
        del words[0]
    return words


def _count_span_tokens(text: str) -> Counter[str]:
    words = _replace_punctuation(text.casefold(), "").split()
    return Counter([word for word in words if word not in _ARTICLES] or words)
