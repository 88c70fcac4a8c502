import pytest

from suffice_analysis.datasets.prompts import build_template_arguments


@pytest.mark.parametrize(
    ("source", "name", "values"),
    [
        (
            "{{ thinking_mode in ['enabled', 'disabled'] }}",
            "thinking_mode",
            ("enabled", "disabled"),
        ),
        ('{{ thinking_mode in ["thinking", "chat"] }}', "thinking_mode", ("thinking", "chat")),
        (
            "{{ reasoning_effort in ['high', 'no_think'] }}",
            "reasoning_effort",
            ("high", "no_think"),
        ),
        ("{{ reasoning_effort in ['high', 'none'] }}", "reasoning_effort", ("high", "none")),
        ("{{ reasoning_effort in ['high', 'low'] }}", "reasoning_effort", (None, None)),
        (
            "{{ enable_thinking and reasoning_effort in ['high', 'none'] }}",
            "reasoning_effort",
            (None, None),
        ),
        (None, "thinking", (True, False)),
        (None, "enable_thinking", (True, False)),
    ],
)
def test_recorded_prompts_set_the_switch_that_the_template_defines(source, name, values):
    enabled, disabled = (
        build_template_arguments("2026-01-02", is_enabled, source) for is_enabled in (True, False)
    )
    assert (enabled.get(name), disabled.get(name)) == values
