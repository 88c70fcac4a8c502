"""Writes a request's reasoning controls into the fields that vLLM reads on its route."""

from suffice_engine.core.template_switch import build_switch_arguments
from suffice_engine.errors import SufficeError
from suffice_engine.vllm.frontend.chat_template import ChatTemplate
from suffice_engine.vllm.frontend.served_model import ServedModel
from suffice_server.apis import Api
from suffice_server.reasoning_controls import (
    EFFORT_LEVELS,
    TEMPLATE_EFFORT_FIELD,
    TEMPLATE_KWARGS,
    ReasoningControls,
    Setting,
)
from suffice_server.request_body import Body, get_field, set_field

_EFFORT_FIELDS = {Api.RESPONSES: "reasoning.effort", Api.MESSAGES: "output_config.effort"}
_MESSAGES_EFFORT_LEVELS = EFFORT_LEVELS[EFFORT_LEVELS.index("low") :]


def translate_controls(
    controls: ReasoningControls, body: Body, api: Api, model: ServedModel
) -> None:
    """Modify `body`. Raise SufficeError for a control that `api` cannot apply."""
    is_invocation_prompt = api is Api.INVOCATIONS and "messages" not in body
    is_templated = not (api in (Api.COMPLETIONS, Api.TOKENS) or is_invocation_prompt)
    if controls.separated and controls.separated.value != is_templated:
        behavior = "always" if is_templated else "never"
        field = controls.separated.field
        raise SufficeError(f"{field}: {api} {behavior} returns reasoning separately", field)
    hidden = controls.hidden if controls.hidden and controls.hidden.value else None
    if not is_templated:
        fields = [
            setting.field for setting in (controls.enabled, controls.effort, hidden) if setting
        ]
        fields += (f"{TEMPLATE_KWARGS}.{name:.60}" for name in controls.template_variables)
        if fields:
            raise SufficeError(f"{fields[0]} cannot apply to a raw prompt on {api}", fields[0])
        return
    for name in ("reasoning", "thinking"):  # vLLM accepts these only as objects.
        if not isinstance(body.get(name), dict):
            body.pop(name, None)
    if model.template.accepts_kwargs:
        _translate_switch(controls, body, model.template)
    if controls.effort:
        _translate_effort(controls.effort, body, api, model)
    if hidden:
        body["include_reasoning"] = False


def _translate_switch(controls: ReasoningControls, body: Body, template: ChatTemplate) -> None:
    """Set the template's switch. An effort level turns it on, unless another field sets it."""
    enabled, effort = controls.enabled, controls.effort
    if enabled is None and not (effort and effort.value in EFFORT_LEVELS):
        return
    is_enabled = enabled is None or bool(enabled.value)
    opposite_arguments = build_switch_arguments(template.source, not is_enabled)
    for name, value in build_switch_arguments(template.source, is_enabled).items():
        field = f"{TEMPLATE_KWARGS}.{name}"
        client_value = get_field(body, field)
        if enabled and client_value == opposite_arguments[name]:
            raise SufficeError(f"{field} contradicts {enabled.field}", field)
        if client_value is None or not is_enabled:
            set_field(body, field, value)


def _translate_effort(effort: Setting, body: Body, api: Api, model: ServedModel) -> None:
    target_field = _EFFORT_FIELDS.get(api, "reasoning_effort")
    has_effort_switch = "reasoning_effort" in build_switch_arguments(model.template.source, False)
    if effort.value == "none" and (model.is_harmony or api is Api.MESSAGES or has_effort_switch):
        # vLLM or the template may reject this level. `ReasoningControls.enabled` applies it.
        if get_field(body, target_field) is not None:
            set_field(body, target_field, None)
    elif effort.value in (_MESSAGES_EFFORT_LEVELS if api is Api.MESSAGES else EFFORT_LEVELS):
        set_field(body, target_field, effort.value)
    elif effort.field != TEMPLATE_EFFORT_FIELD:
        raise SufficeError(f"{effort.field}: {api} has no level {effort.value!r}", effort.field)


def describe_ignored_controls(controls: ReasoningControls, template: ChatTemplate) -> str | None:
    """Return a note that names the accepted fields that `template` does not read, or None."""
    variables = {f"{TEMPLATE_KWARGS}.{name:.60}": name for name in controls.template_variables}
    if controls.effort and controls.effort.value != "none":
        variables[controls.effort.field] = "reasoning_effort"
    fields = [field for field, name in variables.items() if template.ignores_variable(name)]
    return f"this model's chat template ignores {', '.join(fields)}" if fields else None
