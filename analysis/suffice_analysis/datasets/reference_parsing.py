"""Selects and builds a row's reference from its `answer` and from what its request asks for."""

import json
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from suffice_analysis.datasets.references import (
    JsonReference,
    LabeledReference,
    LiteralReference,
    Reference,
    SpanReference,
    ToolCallReference,
    YesNoReference,
    parse_literal,
)
from suffice_engine.answers.boxed_math import extract_last_boxed

_LABEL_INSTRUCTION = re.compile(r"[\"'`\u201c\u2018]Answer:")
_LITERAL_INSTRUCTION = re.compile(r"(?i)\bPython literal\b")
_YES_NO_INSTRUCTION = re.compile(r"(?i)\b(?:start|begin)\b[^.\n]{0,40}\byes\W+or\W+no\b")
_PLACEHOLDER = re.compile(
    r"(?i)nan|-?inf|-?(?-i:Infinity)|n/?a|<na>|null|[-\u2013\u2014?]|#n/a|#[a-z/0]+[!?]"
)
_ASCII_PUNCTUATION = str.maketrans("\u2212\uff0d\uff0e\uff0c\uff0f", "--.,/")
"""Maps the minus sign and the full-width punctuation of numbers."""
_DIGIT_SEPARATOR = re.compile(r"(?<=\d)['\u2019\u00a0\u202f](?=\d{3}(?!\d))")


def parse_reference(
    fields: Mapping[str, Any], prompt_text: str, request_fields: Mapping[str, Any]
) -> str | Reference | None:
    """Return the reference in `fields`, a normalized row. Raise ValueError if it is invalid."""
    if "answer" not in fields:
        solution = fields.get("solution", "")
        if isinstance(solution, dict | list):
            raise ValueError("solution must be text, not an object or a list")
        return extract_last_boxed(str(solution))
    answer = fields["answer"]
    is_labeled = bool(_LABEL_INSTRUCTION.search(prompt_text))
    if is_labeled and _LITERAL_INSTRUCTION.search(prompt_text):
        return LiteralReference(
            parse_literal(answer.strip()) if isinstance(answer, str) else answer
        )
    if request_fields and isinstance(answer, str) and answer.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            answer = json.loads(answer)
    if isinstance(answer, dict | list):
        return _parse_structured_reference(answer, request_fields)
    reference = _normalize_text_reference(str(answer))
    if reference.casefold() in ("yes", "no") and _YES_NO_INSTRUCTION.search(prompt_text):
        return YesNoReference(reference)
    if is_labeled and re.fullmatch(r"\(?[^\W\d]+(?: [^\W\d]+)*\)?", reference):
        return LabeledReference(reference)
    return reference or None


def _parse_structured_reference(
    answer: dict[str, Any] | list[Any], request_fields: Mapping[str, Any]
) -> Reference:
    if answer == {}:
        raise ValueError("answer is an empty object; leave it empty if there is no reference")
    if "tools" in request_fields and isinstance(answer, list) and all(map(_is_call, answer)):
        return ToolCallReference(tuple(answer))
    json_schema = request_fields.get("response_format", {}).get("json_schema")
    schema = json_schema.get("schema") if isinstance(json_schema, dict) else None
    if isinstance(schema, dict):
        return JsonReference(answer, schema)
    if isinstance(answer, dict):
        return JsonReference(answer, {})
    if answer and all(isinstance(span, str) and span.strip() for span in answer):
        return SpanReference(tuple(answer))
    raise ValueError(
        "a list under answer must contain accepted phrases or, in a row with tools, calls with "
        "'name' and 'arguments'; remove or rename the column to run without references"
    )


def _is_call(call: object) -> bool:
    return (
        isinstance(call, dict)
        and isinstance(call.get("name"), str)
        and isinstance(call.get("arguments", {}), dict)
    )


def _normalize_text_reference(answer: str) -> str:
    reference = answer.rpartition("####")[2].strip()
    if _PLACEHOLDER.fullmatch(reference):
        raise ValueError(f"answer {reference!r} is not a value; leave it empty if there is none")
    reference = "".join(str(unicodedata.decimal(character, character)) for character in reference)
    return _DIGIT_SEPARATOR.sub("", reference.translate(_ASCII_PUNCTUATION))
