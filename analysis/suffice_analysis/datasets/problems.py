"""Parses rows into problems: a chat request and an optional reference answer."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from suffice_analysis.datasets.reference_parsing import parse_reference
from suffice_analysis.datasets.references import Reference
from suffice_analysis.datasets.request_logs import (
    UnsupportedRequestError,
    convert_logged_request,
    is_logged_request,
    is_sampling_parameter,
)
from suffice_analysis.datasets.rows import (
    HUB_DATASETS,
    PROMPT_COLUMNS,
    decode_cell,
    load_rows,
    normalize_row,
)
from suffice_engine.answers.boxed_math import format_boxed, is_mathematical
from suffice_engine.errors import SufficeError

INSTRUCTION = f"\n\nPut your final answer in {format_boxed('')}."
"""Appended to a text prompt so that its answer can be graded. `messages` are sent unchanged."""

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_REQUEST_COLUMNS = ("tools", "tool_choice", "response_format")
_KNOWN_COLUMNS = {
    *PROMPT_COLUMNS, *_SYSTEM_COLUMNS, *_REQUEST_COLUMNS, "answer", "solution", "unique_id", "id",
}  # fmt: skip
_CONTEXT_COLUMNS = (
    *PROMPT_COLUMNS[1:], "context", "contexts", "passage", "passages", "paragraph", "article",
    "document", "documents", "background", "table", "input", "instruction", "instructions",
    "history", "developer", "image", "images", "image_url", "audio", "video",
)  # fmt: skip
"""Columns with content for the model. They are accepted only if the prompt already contains it."""
_OPTION_COLUMNS = ("choices", "options")
"""Like _CONTEXT_COLUMNS for a text prompt. Beside `messages` they describe the reference."""
_UNSUPPORTED_PARAMETERS = {
    "bad_words", "allowed_token_ids", "functions", "function_call", "structured_outputs", "schema",
    "json_schema", "grammar", "guided_json", "guided_regex", "guided_choice", "guided_grammar",
    "chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message",
    "truncate_prompt_tokens", "prefill", "extra_body", "vllm_xargs", "custom_params", "nvext",
}  # fmt: skip
"""Request parameters that can change the prompt or constrain the answer."""


@dataclass(frozen=True)
class Problem:
    source: str
    id: str
    messages: list[dict[str, Any]]
    answer: str | Reference | None
    """The reference answer."""
    request_fields: Mapping[str, Any] = field(default_factory=dict)
    """Chat request fields other than `messages`: `tools`, `tool_choice`, `response_format`."""

    @property
    def key(self) -> str:
        return f"{self.source}/{self.id}"

    @property
    def has_tools(self) -> bool:
        return "tools" in self.request_fields and self.request_fields.get("tool_choice") != "none"

    @property
    def has_grammar(self) -> bool:
        return bool(self.request_fields.get("response_format", {}).get("type", "text") != "text")

    def build_request(self) -> dict[str, Any]:
        """Return the problem's fields of a chat completion request."""
        return {"messages": self.messages, **self.request_fields}

    def check_text_only(self) -> None:
        """Raise ValueError unless the request consists of messages with string content."""
        features = list(self.request_fields)
        if any(message.get("tool_calls") for message in self.messages):
            features.append("tool_calls")
        if any(isinstance(message.get("content"), list) for message in self.messages):
            features.append("content parts")
        if features:
            raise ValueError(f"this command does not support {', '.join(features)}")


class _SkippedRow(NamedTuple):
    location: str
    reason: str


def load_problems(spec: str, is_text_only: bool = False) -> list[Problem]:
    """Return the problems of `spec`. `is_text_only` applies `Problem.check_text_only` to them."""
    source, rows, row_slice = load_rows(spec)
    parsed_rows: list[Problem | _SkippedRow] = []
    problem_ids: set[str] = set()
    columns: set[str] = set()
    ignored_parameters: set[str] = set()
    for row_number, (location, row) in enumerate(rows, 1):
        is_logged = False
        try:
            fields = normalize_row(row)
            if is_logged := is_logged_request(fields):
                fields, parameters = convert_logged_request(fields)
                ignored_parameters |= parameters
            problem = parse_problem(source, row_number, fields)
            if is_text_only:
                problem.check_text_only()
            if problem.id in problem_ids:
                raise ValueError(f"the id {problem.id!r} is used twice")
        except ValueError as error:
            if not (is_logged and isinstance(error, UnsupportedRequestError)):
                raise SufficeError(f"{location}: {error}") from None
            parsed_rows.append(_SkippedRow(location, str(error)))
        else:
            parsed_rows.append(problem)
            problem_ids.add(problem.id)
            columns.update(fields)
    problems = [row for row in parsed_rows[row_slice] if isinstance(row, Problem)]
    skipped_rows = [row for row in parsed_rows[row_slice] if isinstance(row, _SkippedRow)]
    if not problems:
        cause = f"; {skipped_rows[0].location}: {skipped_rows[0].reason}" if skipped_rows else ""
        raise SufficeError(f"{spec} contains no problems that can be recorded{cause}")
    if spec.partition("@")[0] not in HUB_DATASETS:
        for notice in (
            *_describe_skipped_rows(skipped_rows),
            *_describe_ignored_names("request parameters", ignored_parameters),
            *_describe_ignored_names("columns", columns - _KNOWN_COLUMNS),
            *_describe_text_references(problems),
        ):
            print(f"{spec}: {notice}", file=sys.stderr)
    return problems


def parse_problem(source: str, row_number: int, fields: Mapping[str, Any]) -> Problem:
    """Return the problem in `fields`, a normalized row. Raise ValueError if it is invalid."""
    prompt_column = next((column for column in PROMPT_COLUMNS if column in fields), None)
    if prompt_column is None:
        raise ValueError(
            f"the row has no text under {', '.join(PROMPT_COLUMNS)}, conversations or body"
        )
    prompt = fields[prompt_column]
    is_chat = prompt_column == "messages" or isinstance(prompt, list)
    if is_chat:
        messages = _validate_messages(decode_cell(prompt_column, prompt))
    elif isinstance(prompt, str):
        messages = [{"role": "user", "content": prompt.strip() + INSTRUCTION}]
    else:
        raise ValueError(f"{prompt_column} must be text")
    for column in _SYSTEM_COLUMNS:
        if column in fields:
            messages = _add_system_message(messages, column, fields[column])
    _check_unused_columns(fields, messages, prompt_column, is_chat)
    problem_id = str(fields.get("unique_id", fields.get("id", row_number))).strip()
    request_fields = _parse_request_fields(fields)
    reference = parse_reference(fields, "\n".join(_iterate_strings(messages)), request_fields)
    return Problem(source, problem_id, messages, reference, request_fields)


def _describe_skipped_rows(skipped_rows: Sequence[_SkippedRow]) -> Iterator[str]:
    lines_by_reason = defaultdict(list)
    for location, reason in skipped_rows:
        lines_by_reason[reason].append(location.rpartition(" ")[2])
    for reason, lines in lines_by_reason.items():
        yield f"skipping line{'s' if len(lines) > 1 else ''} {', '.join(lines)}: {reason}"


def _describe_ignored_names(kind: str, names: set[str]) -> Iterator[str]:
    if names:
        yield f"ignoring {kind} {', '.join(sorted(names))}"


def _describe_text_references(problems: Sequence[Problem]) -> Iterator[str]:
    references = [problem.answer for problem in problems if type(problem.answer) is str]
    references = [reference for reference in references if "\\" not in reference]  # Not LaTeX.
    if text_references := [reference for reference in references if not is_mathematical(reference)]:
        yield (
            f"{len(text_references)} references, such as {text_references[0]!r}, are not "
            "numeric. They are matched as text, so a paraphrase is graded incorrect."
        )


def _validate_messages(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not messages:
        raise ValueError("messages must be a non-empty list")
    for message in messages:
        if isinstance(message, dict) and message.get("function_call"):
            raise UnsupportedRequestError("a message has a function_call; use tool_calls")
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise ValueError(f"each message needs a role, one of {', '.join(_ROLES)}")
        content = message.get("content")
        if isinstance(content, list):
            for part in content:
                _check_text_part(part)
        elif not isinstance(content, str) and not message.get("tool_calls"):
            raise ValueError("each message's content must be a string or a list of text parts")
    if messages[-1]["role"] == "assistant":
        raise ValueError("the last message has role 'assistant'; put a reference under answer")
    return messages


def _check_text_part(part: object) -> None:
    if isinstance(part, dict) and part.get("type", "text") != "text":
        raise UnsupportedRequestError(f"a content part has type {part['type']!r}, not 'text'")
    if not isinstance(part, dict) or "type" not in part or not isinstance(part.get("text"), str):
        raise ValueError("each content part must have type 'text' and a string as its text")


def _add_system_message(
    messages: list[dict[str, Any]], column: str, content: object
) -> list[dict[str, Any]]:
    if not isinstance(content, str):
        raise ValueError(f"{column} must be text")
    system_message = {"role": "system", "content": content}
    if messages[0] == system_message:
        return messages
    if messages[0]["role"] in ("system", "developer"):
        raise ValueError(f"the column {column!r} conflicts with the row's other system message")
    return [system_message, *messages]


def _check_unused_columns(
    fields: Mapping[str, Any], messages: list[dict[str, Any]], prompt_column: str, is_chat: bool
) -> None:
    """Reject a column that is meant to change the request and would be dropped."""
    for column, value in fields.items():
        if column in _UNSUPPORTED_PARAMETERS or is_sampling_parameter(column, value):
            raise UnsupportedRequestError(
                f"the column {column!r} is a request parameter that cannot be set per problem; "
                "remove or rename it"
            )
        is_context = column in _CONTEXT_COLUMNS or (column in _OPTION_COLUMNS and not is_chat)
        if is_context and column != prompt_column:
            prompt_text = "\n".join(_iterate_strings(messages))
            if not all(text.strip() in prompt_text for text in _iterate_strings(value)):
                raise ValueError(
                    f"the column {column!r} would not be sent to the model; "
                    f"move its content into {prompt_column!r}, or rename it if it is metadata"
                )


def _iterate_strings(value: object) -> Iterable[str]:
    """Yield each scalar in the JSON `value` as text."""
    if isinstance(value, dict | list):
        for element in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(element)
    else:
        yield str(value)


def _parse_request_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    request_fields: dict[str, Any] = {}
    if (tools := decode_cell("tools", fields.get("tools"))) not in (None, []):
        if not isinstance(tools, list) or not all(
            isinstance(tool, dict) and isinstance(tool.get("function"), dict) for tool in tools
        ):
            raise ValueError("tools must be a list of objects that each have a 'function' object")
        request_fields["tools"] = tools
    if "tool_choice" in fields:
        if fields["tool_choice"] not in ("auto", "none"):
            raise UnsupportedRequestError(
                f"tool_choice must be 'auto' or 'none', not {fields['tool_choice']!r}"
            )
        if tools:
            request_fields["tool_choice"] = fields["tool_choice"]
    response_format = decode_cell("response_format", fields.get("response_format"))
    if response_format is not None:
        if not isinstance(response_format, dict) or "type" not in response_format:
            raise ValueError("response_format must be an object with a 'type'")
        request_fields["response_format"] = response_format
    return request_fields
