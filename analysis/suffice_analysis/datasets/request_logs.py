"""Converts a row of a request log (OpenAI batch or fine-tuning, ShareGPT) to a problem's row."""

import json
from collections.abc import Mapping
from typing import Any

from suffice_analysis.datasets.rows import decode_cell, normalize_row

SAMPLING_PARAMETERS = {
    "temperature", "top_p", "top_k", "min_p", "seed", "n", "stop", "stop_token_ids", "max_tokens",
    "max_completion_tokens", "max_output_tokens", "min_tokens", "ignore_eos", "frequency_penalty",
    "presence_penalty", "repetition_penalty", "logit_bias", "use_beam_search",
    "parallel_tool_calls", "reasoning_effort", "enable_thinking", "think", "thinking_token_budget",
    "thinking_budget_tokens", "stop_policy",
}  # fmt: skip
"""Request parameters that a command sets for all problems, so a logged value is ignored."""
_OBJECT_PARAMETERS = ("reasoning", "thinking")
"""As objects these are request parameters. As text they are a dataset's worked solutions."""
_MEDIA_COLUMNS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing"), "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(("observation", "tool"), "tool"),
}


class UnsupportedRequestError(ValueError):
    """A valid request that cannot be recorded. In a log, its row is skipped and reported."""


def is_logged_request(fields: Mapping[str, Any]) -> bool:
    return "messages" in fields or "conversations" in fields or bool(_get_envelope_column(fields))


def is_sampling_parameter(column: str, value: object) -> bool:
    return column in SAMPLING_PARAMETERS or (
        column in _OBJECT_PARAMETERS and isinstance(value, dict | bool)
    )


def convert_logged_request(fields: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Return the row without its logged reply and ignored parameters, and those parameters."""
    row = dict(fields)
    if envelope_column := _get_envelope_column(row):
        row = _unwrap_request(row, envelope_column)
    if "conversations" in row and "messages" not in row:
        row = _convert_sharegpt_row(row)
    if media_columns := [column for column in _MEDIA_COLUMNS if row.get(column)]:
        raise UnsupportedRequestError(f"the column {media_columns[0]!r} is not text")
    messages = decode_cell("messages", row.get("messages"))
    if isinstance(messages, list) and all(isinstance(message, dict) for message in messages):
        if envelope_column == "body" and messages and messages[-1].get("role") == "assistant":
            raise UnsupportedRequestError("the request ends with an assistant message to continue")
        row["messages"] = _remove_logged_reply(messages)
    ignored_parameters = {
        column for column in row if column == "model" or is_sampling_parameter(column, row[column])
    }
    return {key: row[key] for key in row if key not in ignored_parameters}, ignored_parameters


def _get_envelope_column(fields: Mapping[str, Any]) -> str | None:
    """Return `body` for a batch row, and `input` for a row of preference fine-tuning."""
    if isinstance(fields.get("body"), dict) and ("url" in fields or "messages" in fields["body"]):
        return "body"
    if isinstance(fields.get("input"), dict) and "messages" in fields["input"]:
        return "input"
    return None


def _unwrap_request(row: dict[str, Any], envelope_column: str) -> dict[str, Any]:
    url = str(row.pop("url", "/chat/completions")).strip()
    if not url.rstrip("/").endswith("/chat/completions"):
        raise UnsupportedRequestError(f"the endpoint {url} is not /v1/chat/completions")
    row.pop("method", None)
    if "custom_id" in row:
        row["id"] = row.pop("custom_id")
    return normalize_row(row.pop(envelope_column)) | row


def _convert_sharegpt_row(row: dict[str, Any]) -> dict[str, Any]:
    turns = row.pop("conversations")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("conversations must be a list of objects with 'from' and 'value'")
    row["messages"] = [_convert_sharegpt_turn(turn, index) for index, turn in enumerate(turns)]
    if isinstance(tools := decode_cell("tools", row.get("tools")), list):
        row["tools"] = [
            {"type": "function", "function": tool}
            if isinstance(tool, dict) and "function" not in tool
            else tool
            for tool in tools
        ]
    return row


def _convert_sharegpt_turn(turn: dict[str, Any], index: int) -> dict[str, Any]:
    if "role" in turn:
        return turn
    speaker = str(turn.get("from")).strip().lower()
    if speaker not in _SHAREGPT_ROLES:
        raise ValueError(
            f"'from' must be one of {', '.join(_SHAREGPT_ROLES)}, not {turn.get('from')!r}"
        )
    role, content = _SHAREGPT_ROLES[speaker], turn.get("value")
    if role == "tool":
        return {"role": role, "content": content, "tool_call_id": f"call_{index - 1}"}
    if speaker != "function_call":
        return {"role": role, "content": content}
    call = decode_cell("a function_call turn", content)
    if not isinstance(call, dict) or "name" not in call:
        raise UnsupportedRequestError("a function_call turn is not one object with a 'name'")
    arguments = decode_cell("arguments", call.get("arguments", {}))
    function = {"name": call["name"], "arguments": json.dumps(arguments)}
    tool_call = {"id": f"call_{index}", "type": "function", "function": function}
    return {"role": role, "content": None, "tool_calls": [tool_call]}


def _remove_logged_reply(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Remove the final assistant messages, and the training `weight` of the others."""
    history = [{key: message[key] for key in message if key != "weight"} for message in messages]
    while history and history[-1].get("role") == "assistant":
        history.pop()
    if all(message.get("role") in ("system", "developer") for message in history) and (
        not history or len(history) < len(messages)
    ):
        raise UnsupportedRequestError("the conversation has no user message")
    return history
