"""Finds the chat template variables that turn reasoning on and off."""

import re

BOOLEAN_SWITCHES = ("enable_thinking", "thinking")
"""Always set together, because vLLM's parsers and renderers also read them."""

_STRING_SWITCHES = (
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_mode", "thinking", "chat"),
    ("reasoning_effort", "high", "no_think"),
    ("reasoning_effort", "high", "none"),
)
"""Each variable with its enabling and disabling value."""


def build_switch_arguments(template_source: str | None, is_enabled: bool) -> dict[str, bool | str]:
    """Return the template arguments that set reasoning to `is_enabled`.

    A string variable is included only if `template_source` contains both of its values, because
    templates reject unknown values. If the template reads `enable_thinking`, `reasoning_effort`
    is a level, and is left unset.
    """
    source = template_source or ""
    arguments: dict[str, bool | str] = dict.fromkeys(BOOLEAN_SWITCHES, is_enabled)
    for name, enabling_value, disabling_value in _STRING_SWITCHES:
        is_level = name == "reasoning_effort" and "enable_thinking" in source
        values = (enabling_value, disabling_value)
        has_values = all(re.search(f"['\"]{value}['\"]", source) for value in values)
        if name in source and has_values and not is_level:
            return arguments | {name: enabling_value if is_enabled else disabling_value}
    return arguments
