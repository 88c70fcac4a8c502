"""Validates the early-exit settings in a request body."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

from pydantic import TypeAdapter, ValidationError

from suffice_engine.calibration.digest import compute_key
from suffice_engine.calibration.profile import load_matching_profiles
from suffice_engine.core.result import Reason
from suffice_engine.errors import SufficeError
from suffice_engine.policies.auto import Auto
from suffice_engine.policies.base import Policy, PolicyContext, create_plan
from suffice_engine.policies.off import Off
from suffice_engine.policies.registry import load_policy_classes, parse_policy
from suffice_engine.vllm.frontend.api_request import ApiRequestContext
from suffice_engine.vllm.frontend.served_model import ServedModel
from suffice_engine.vllm.identity import compute_fingerprint
from suffice_server.apis import EARLY_EXIT_APIS, Api
from suffice_server.configuration import ServerConfig
from suffice_server.control_translation import describe_ignored_controls, translate_controls
from suffice_server.reasoning_controls import (
    TEMPLATE_KWARGS,
    ReasoningControls,
    parse_reasoning_controls,
)
from suffice_server.request_body import Body

_DEFAULT_POLICY_APIS = (Api.CHAT, Api.RESPONSES, Api.MESSAGES)
_BEAM_SEARCH_APIS = (Api.CHAT, Api.COMPLETIONS, Api.INVOCATIONS)
_AUTO_EFFORTS: Mapping[bool | str, str] = {
    **{effort: effort for effort in ("minimal", "low", "medium")},
    **dict.fromkeys(("high", "xhigh", "max"), "high"),
}
_WORKLOAD_FIELDS = (
    *("system", "instructions", "tools", "cache_salt"),
    *("response_format", "structured_outputs", "text", "output_config"),
)
_BOOLEAN = TypeAdapter(bool)


class LoraAdapter(Protocol):
    lora_path: str


class RequestParser:
    def __init__(
        self, config: ServerConfig, model: ServedModel, adapters: Mapping[str, LoraAdapter]
    ) -> None:
        """`adapters` is vLLM's live mapping from model name to LoRA request."""
        identity = model.identity
        self.default_policy = config.default_policy
        self.allowed_policy_names = config.allowed_policy_names
        self.allows_shadow = Off.name in self.allowed_policy_names or self.default_policy.shadow
        self.profiles = load_matching_profiles(identity, config.profiles)
        self.policy_context = PolicyContext(
            identity.model,
            self.profiles.get(None),
            circuit_unsupported_reason=model.circuit_unsupported_reason,
            flags=identity.flags,
            identity=identity,
        )
        self._calibrates_online = config.calibrates_online
        self._has_operator_limit = config.max_reasoning_tokens is not None
        self._adapters = adapters
        self._model = model

    def parse_request(self, body: Body, api: Api) -> ApiRequestContext | None:
        """Translate the reasoning controls in `body`, and return the request's settings.

        Return None if neither the request nor its response is to be modified.
        """
        spec = body.get("stop_policy")
        if spec is not None and api not in EARLY_EXIT_APIS:
            message = f"stop_policy is supported only on {', '.join(EARLY_EXIT_APIS)}"
            raise SufficeError(message, "stop_policy")
        controls = parse_reasoning_controls(body, api)
        translate_controls(controls, body, api, self._model)
        disabling_field = (
            controls.enabled.field if controls.enabled and not controls.enabled.value else None
        )
        if disabling_field and self._model.is_harmony:  # Its prompt cannot hold a closed block.
            controls.budgets[disabling_field] = 0
        is_beam_search = self._check_beam_search(body, controls) and api in _BEAM_SEARCH_APIS
        uses_default = self._model.has_delimiters and api in _DEFAULT_POLICY_APIS
        if not uses_default and spec is None and controls == ReasoningControls():
            return None

        has_tools = bool(body.get("tools")) and body.get("tool_choice") != "none"
        try:
            if spec is None:
                policy = self.default_policy if uses_default else Off()
            else:
                policy = self._parse_allowed_policy(spec)
            context = replace(self._get_policy_context(body.get("model")), has_tools=has_tools)
            policy = self._apply_effort(policy, controls, context)
            plan = create_plan(policy, context)
        except SufficeError as error:
            field = f"stop_policy.{error.field}" if error.field else "stop_policy"
            raise SufficeError(f"stop_policy: {error}", field) from None
        budget = self._resolve_budget(controls, policy)
        return ApiRequestContext(
            policy,
            plan,
            context,
            budget,
            Reason.BEAM_SEARCH if is_beam_search else None,
            workload_digest=_compute_workload_digest(body) if isinstance(policy, Auto) else "",
            disables_reasoning=disabling_field is not None,
            hides_reasoning=bool(controls.hidden and controls.hidden.value),
            note=describe_ignored_controls(controls, self._model.template),
        )

    def _apply_effort(
        self, policy: Policy, controls: ReasoningControls, context: PolicyContext
    ) -> Policy:
        """Move an effort level that the chat template ignores from `controls` into `auto`."""
        effort = controls.effort and _AUTO_EFFORTS.get(controls.effort.value)
        has_levels = context.profile or (self._calibrates_online and effort in ("medium", "high"))
        if not (effort and has_levels and isinstance(policy, Auto)):
            return policy
        if not self._model.template.ignores_variable("reasoning_effort"):
            return policy
        controls.effort = None
        return policy.model_copy(update={"effort": effort})

    def _resolve_budget(self, controls: ReasoningControls, policy: Policy) -> int | None:
        """Return the smallest budget. Raise SufficeError if nothing can enforce it."""
        model, is_transparent = self._model, isinstance(policy, Off) or policy.shadow
        if model.has_native_budget or (model.has_delimiters and not is_transparent):
            return min(controls.budgets.values(), default=None)
        for field in controls.budgets:
            parent, _, name = field.partition(".")
            if parent != TEMPLATE_KWARGS or model.template.ignores_variable(name):
                cause = (
                    "under policy 'off' or in shadow mode"
                    if model.has_delimiters
                    else "without reasoning delimiters"
                )
                raise SufficeError(f"{field} cannot be enforced on this model {cause}", field)
        return None

    def _check_beam_search(self, body: Body, controls: ReasoningControls) -> bool:
        """Return whether `body` asks for beam search, on which no limit can be enforced."""
        try:  # vLLM also accepts values such as 1 and "true".
            is_beam_search = _BOOLEAN.validate_python(body.get("use_beam_search") or False)
        except ValidationError:
            raise SufficeError("use_beam_search must be a boolean", "use_beam_search") from None
        limits = ["--max-reasoning-tokens"] if self._has_operator_limit else [*controls.budgets]
        if is_beam_search and limits:
            message = f"use_beam_search cannot be combined with {limits[0]}"
            raise SufficeError(message, "use_beam_search")
        return is_beam_search

    def _parse_allowed_policy(self, spec: object) -> Policy:
        name = spec.get("name") if isinstance(spec, dict) else spec
        if isinstance(name, str) and name not in self.allowed_policy_names:
            problem = "disallowed" if name in load_policy_classes() else "unknown"
            allowed_names = ", ".join(self.allowed_policy_names)
            raise SufficeError(f"{problem} policy {name!r:.60}; allowed: {allowed_names}", "name")
        policy = parse_policy(spec, self.default_policy)
        if policy.shadow and not self.allows_shadow:
            message = "shadow=true disables the policy, and --allowed-policies excludes 'off'"
            raise SufficeError(message, "shadow")
        return policy

    def _get_policy_context(self, model_name: object) -> PolicyContext:
        adapter = self._adapters.get(model_name) if isinstance(model_name, str) else None
        if adapter is None:
            return self.policy_context
        fingerprint = compute_fingerprint(adapter.lora_path)
        identity = self._model.identity.model_copy(update={"adapter": fingerprint})
        flags = (*self.policy_context.flags, f"--adapter={adapter.lora_path}")
        return replace(
            self.policy_context,
            profile=self.profiles.get(fingerprint),
            flags=flags,
            identity=identity,
        )


def _compute_workload_digest(body: Body) -> str:
    """Hash the system prompt, the grammar, the tools and the cache salt, on any route."""
    messages = body.get("messages") or body.get("input")
    system_messages = [
        message.get("content")
        for message in (messages if isinstance(messages, list) else ())
        if isinstance(message, dict) and message.get("role") in ("system", "developer")
    ]
    return compute_key(system_messages, *map(body.get, _WORKLOAD_FIELDS))
