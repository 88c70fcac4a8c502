"""Loads the installed policy classes, and parses `stop_policy` values."""

import json
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from pydantic import ValidationError

from suffice_engine.errors import SufficeError
from suffice_engine.policies.base import Policy

ENTRY_POINT_GROUP = "suffice.policies"
"""The entry point group."""


@cache
def load_policy_classes() -> dict[str, type[Policy]]:
    """Return every installed policy class by name, including the built-in ones."""
    policy_classes: dict[str, type[Policy]] = {}
    for entry_point in sorted(
        entry_points(group=ENTRY_POINT_GROUP), key=lambda entry_point: entry_point.name
    ):
        name, policy_class = entry_point.name, entry_point.load()
        if not (isinstance(policy_class, type) and issubclass(policy_class, Policy)):
            raise SufficeError(
                f"{ENTRY_POINT_GROUP} entry point {entry_point.value} is not a Policy subclass"
            )
        if getattr(policy_class, "name", None) != name:
            raise SufficeError(
                f"{entry_point.value} must set name = {name!r}, like its entry point"
            )
        registered_class = policy_classes.setdefault(name, policy_class)
        if registered_class is not policy_class:
            raise SufficeError(
                f"two installed policies are named {name!r}: {entry_point.value} and "
                f"{registered_class.__module__}:{registered_class.__name__}"
            )
    return policy_classes


def parse_policy(spec: object, default: Policy | None = None) -> Policy:
    """Parse a policy name or a settings object. An object without a name overrides `default`."""
    settings = {"name": spec} if isinstance(spec, str) else spec
    if not isinstance(settings, dict):
        raise SufficeError("must be a policy name, or an object with a name and settings")
    if "name" not in settings and default:
        settings = serialize_policy(default) | settings
    name, policy_classes = settings.get("name"), load_policy_classes()
    if not isinstance(name, str) or name not in policy_classes:
        allowed_names = ", ".join(policy_classes)
        raise SufficeError(f"unknown policy {name!r:.60}; allowed: {allowed_names}", "name")
    fields = {field: value for field, value in settings.items() if field != "name"}
    try:
        return policy_classes[name].model_validate(fields)
    except ValidationError as error:
        raise _convert_validation_error(policy_classes[name], error) from None


def parse_policy_spec(text: str) -> dict[str, Any]:
    """Parse a command-line value, which is a policy name or a JSON object."""
    try:
        return json.loads(text) if text.lstrip().startswith("{") else {"name": text}
    except json.JSONDecodeError as error:
        raise SufficeError(f"policy {text!r} is not valid JSON: {error}") from None


def serialize_policy(policy: Policy) -> dict[str, Any]:
    """Return the `stop_policy` object of `policy`, without its default settings."""
    return {"name": policy.name, **policy.model_dump(mode="json", exclude_defaults=True)}


def _convert_validation_error(policy_class: type[Policy], error: ValidationError) -> SufficeError:
    first_error = error.errors()[0]
    if not first_error["loc"]:
        return SufficeError(first_error["msg"])
    field = str(first_error["loc"][0])[:60]
    if first_error["type"] == "extra_forbidden":
        allowed_fields = ", ".join(["name", *policy_class.model_fields])
        message = f"{policy_class.name} has no setting {field!r}; allowed: {allowed_fields}"
        return SufficeError(message, field)
    return SufficeError(f"{field}: {first_error['msg']}", field)
