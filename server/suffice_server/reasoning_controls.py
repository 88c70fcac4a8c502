"""Reads the fields by which clients of other servers control reasoning.

Each field is translated into one of a few settings, or rejected with an error that names it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from suffice_engine.errors import SufficeError
from suffice_server.apis import Api
from suffice_server.request_body import Body

TEMPLATE_KWARGS = "chat_template_kwargs"
TEMPLATE_EFFORT_FIELD = f"{TEMPLATE_KWARGS}.reasoning_effort"
EFFORT_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_UNLIMITED_BUDGET = -1

_BUDGET_FIELDS = {
    "thinking_token_budget",
    "thinking_budget",
    "thinking_budget_tokens",
    "reasoning_budget",
    "reasoning_budget_tokens",
    "max_thinking_tokens",
    "thinking.budget_tokens",
    "reasoning.max_tokens",
    "custom_params.thinking_budget",
    "nvext.max_thinking_tokens",
    f"{TEMPLATE_KWARGS}.thinking_budget",
    f"{TEMPLATE_KWARGS}.reasoning_budget",
}

type _Options = Mapping[bool | str, Mapping[str, bool | str]]
"""Maps each supported value of a field to the settings that it implies."""

_SWITCH: _Options = {True: {"enabled": True}, False: {"enabled": False}}
_EFFORT: _Options = {
    **{level: {"effort": level} for level in EFFORT_LEVELS},
    "none": {"effort": "none", "enabled": False},
}
_SUMMARY: _Options = {"auto": {}, "detailed": {}, "none": {}}
_FIELD_OPTIONS: Mapping[str, _Options] = {
    "enable_thinking": _SWITCH,
    "thinking": _SWITCH,
    "reasoning.enabled": _SWITCH,
    f"{TEMPLATE_KWARGS}.enable_thinking": _SWITCH,
    f"{TEMPLATE_KWARGS}.thinking": _SWITCH,
    "think": {**_SWITCH, **_EFFORT},
    "reasoning": {**_SWITCH, **_EFFORT},
    "thinking.type": {
        "enabled": {"enabled": True},
        "adaptive": {"enabled": True},
        "disabled": {"enabled": False},
        "between_tools": {"enabled": False},
    },
    "reasoning_effort": _EFFORT,
    "reasoning.effort": _EFFORT,
    "output_config.effort": _EFFORT,
    "include_reasoning": {True: {"hidden": False}, False: {"hidden": True}},
    "reasoning.exclude": {True: {"hidden": True}, False: {}},
    "thinking.display": {"omitted": {"hidden": True}, "summarized": {"hidden": False}},
    "separate_reasoning": {True: {"separated": True}, False: {"separated": False}},
    "reasoning_format": {
        "deepseek": {"separated": True},
        "parsed": {"separated": True},
        "none": {"separated": False},
        "raw": {"separated": False},
        "hidden": {"hidden": True},
        "auto": {},
    },
    # Only the values that describe what the server does anyway.
    "stream_reasoning": {True: {}},
    "reasoning.summary": _SUMMARY,
    "reasoning.generate_summary": _SUMMARY,
    "reasoning.context": {"auto": {}},
    "reasoning.mode": {"standard": {}},
    "reasoning_budget_message": {"": {}},
    "reasoning_control": {False: {}},
}
_NATIVE_FIELDS = {Api.TOKENS: ("reasoning_ended", "reasoning_parser_kwargs")}
"""Other reasoning fields that vLLM applies on a route."""
_CONTROL_OBJECTS = ("reasoning", "thinking")
"""Every key of these objects is a reasoning control."""
_MIXED_OBJECTS = (TEMPLATE_KWARGS, "custom_params", "nvext", "options", "output_config")
_CONTROL_NAME = re.compile("think|reason|effort", re.IGNORECASE)


class Setting(NamedTuple):
    field: str
    """The path of the field that the client sent."""
    value: bool | str


@dataclass
class ReasoningControls:
    """The reasoning controls of one request. A setting is None if no field implies it."""

    enabled: Setting | None = None
    effort: Setting | None = None
    hidden: Setting | None = None
    separated: Setting | None = None
    """Whether reasoning is returned in a field of its own, not inside the text."""
    budgets: dict[str, int] = field(default_factory=dict)
    """By field path."""
    template_variables: list[str] = field(default_factory=list)
    """The other reasoning-related keys of `chat_template_kwargs`."""

    def add_setting(self, name: str, setting: Setting) -> None:
        previous_setting: Setting | None = getattr(self, name)
        if previous_setting is None:
            setattr(self, name, setting)
        elif previous_setting.value != setting.value:
            message = f"{setting.field} contradicts {previous_setting.field}"
            raise SufficeError(message, setting.field)


def parse_reasoning_controls(body: Body, api: Api) -> ReasoningControls:
    controls = ReasoningControls()
    for path, value in _iterate_control_fields(body):
        is_irrelevant = path == "stream_reasoning" and not body.get("stream")
        if value is None or is_irrelevant or path in _NATIVE_FIELDS.get(api, ()):
            continue
        if path in _BUDGET_FIELDS:
            if (budget := _parse_budget(path, value)) is not None:
                controls.budgets[path] = budget
        elif path in _FIELD_OPTIONS:
            for name, implied_value in _select_option(path, value).items():
                controls.add_setting(name, Setting(path, implied_value))
        elif path == TEMPLATE_EFFORT_FIELD and isinstance(value, str):
            # A template may define other levels.
            for name, implied_value in _EFFORT.get(value, {"effort": value}).items():
                controls.add_setting(name, Setting(path, implied_value))
        elif path.startswith(f"{TEMPLATE_KWARGS}."):
            controls.template_variables.append(path.partition(".")[2])
        else:
            raise SufficeError(f"{path:.80} is not a supported reasoning control", path[:80])
    return controls


def _iterate_control_fields(body: Body) -> Iterator[tuple[str, object]]:
    for name, value in body.items():
        if isinstance(value, dict) and name in (*_CONTROL_OBJECTS, *_MIXED_OBJECTS):
            for key, nested_value in value.items():
                if name in _CONTROL_OBJECTS or _CONTROL_NAME.search(key):
                    yield f"{name}.{key}", nested_value
        elif _CONTROL_NAME.search(name):
            yield name, value


def _parse_budget(path: str, value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or value < _UNLIMITED_BUDGET:
        raise SufficeError(f"{path} must be an integer of at least 0, or -1 for no limit", path)
    return None if value == _UNLIMITED_BUDGET else value


def _select_option(path: str, value: object) -> Mapping[str, bool | str]:
    options = _FIELD_OPTIONS[path]
    if isinstance(value, bool | str) and value in options:
        return options[value]
    supported_values = ", ".join(map(json.dumps, options))
    raise SufficeError(f"{path} supports only these values: {supported_values}", path)
