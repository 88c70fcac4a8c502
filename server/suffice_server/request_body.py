"""Decodes a JSON request body, and accesses its fields by dotted path."""

import json
from typing import Any

from suffice_engine.errors import SufficeError

type Body = dict[str, Any]

MAX_NESTING_DEPTH = 256
"""Far deeper values overflow the stack when they are encoded or validated."""


def decode_body(raw_body: bytes) -> Body:
    """Return {} for a body that is not a JSON object, which vLLM then rejects."""
    try:
        body = json.loads(raw_body)
    except ValueError:
        return {}
    except RecursionError:
        raise SufficeError(f"the body is nested over {MAX_NESTING_DEPTH} levels deep") from None
    if not isinstance(body, dict):
        return {}
    if raw_body.count(b"[") + raw_body.count(b"{") > MAX_NESTING_DEPTH:
        for name, value in body.items():
            if _exceeds_max_depth(value):
                message = f"{name:.60} is nested over {MAX_NESTING_DEPTH} levels deep"
                raise SufficeError(message, name[:60])
    return body


def _exceeds_max_depth(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING_DEPTH):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return False
    return True


def get_field(body: Body, path: str) -> Any:
    """Return None if `path` is absent."""
    value: Any = body
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def set_field(body: Body, path: str, value: object) -> None:
    *parent_names, name = path.split(".")
    for parent_name in parent_names:
        if body.get(parent_name) is None:
            body[parent_name] = {}
        body = body[parent_name]
        if not isinstance(body, dict):
            raise SufficeError(f"{parent_name} must be an object", parent_name)
    body[name] = value
