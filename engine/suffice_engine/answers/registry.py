"""The answer formats, and the inference of a request's format."""

import re
from collections.abc import Mapping

from suffice_engine.answers.base import AnswerFormat, FormatName
from suffice_engine.answers.boxed_math import BOX_COMMAND, BOXED_MATH
from suffice_engine.answers.json_schema import Json
from suffice_engine.answers.short_text import ShortText
from suffice_engine.answers.tool_call import ToolCall

_FORMATS: Mapping[FormatName | None, AnswerFormat] = {
    answer_format.name: answer_format
    for answer_format in (BOXED_MATH, Json(), ShortText(), ToolCall())
}
_REPLY_VERB = r"\b(?:answer|reply|respond|return|output)\b[^\n.?]{0,60}"
_JSON_INSTRUCTION = re.compile(rf"(?i){_REPLY_VERB}\bjson\b")
_SHORT_TEXT_INSTRUCTION = re.compile(
    rf"(?i){_REPLY_VERB}(?:[\"'`]answer:|\byes(?: or |/)no\b|\btrue(?: or |/)false\b"
    r"|\b(?:one|a single) word\b|\b(?:the|option's) letter\b)"
)


def get_answer_format(name: FormatName | None) -> AnswerFormat:
    """A request of unknown format is compared by its mathematical answer, if it has one."""
    return _FORMATS.get(name, BOXED_MATH)


def infer_request_format(prompt: str, has_grammar: bool, has_tools: bool) -> FormatName | None:
    """Return the format that the request asks for, or None if it does not specify one."""
    if has_grammar:
        return FormatName.JSON
    if has_tools:
        return FormatName.TOOL_CALL
    if BOX_COMMAND in prompt:
        return FormatName.MATH
    if _JSON_INSTRUCTION.search(prompt):
        return FormatName.JSON
    return FormatName.SHORT_TEXT if _SHORT_TEXT_INSTRUCTION.search(prompt) else None
