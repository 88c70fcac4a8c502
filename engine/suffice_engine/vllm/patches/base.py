"""Checks that a vLLM attribute has the expected form before it is replaced."""

import inspect
from collections.abc import Sequence

from suffice_engine.errors import SufficeError


def check_attribute(owner: object, name: str, parameters: Sequence[str] = ()) -> None:
    """Raise SufficeError unless `owner.name` exists and its parameters start with `parameters`."""
    if not hasattr(owner, name):
        problem = "does not exist"
    elif not parameters:
        return
    else:
        actual = list(inspect.signature(getattr(owner, name)).parameters)
        if actual[: len(parameters)] == list(parameters):
            return
        problem = f"has parameters {actual}, expected {list(parameters)}"
    owner_name = getattr(owner, "__name__", type(owner).__name__)
    raise SufficeError(f"unsupported vLLM build: {owner_name}.{name} {problem}")


def replace_attribute(
    owner: object, name: str, replacement: object, parameters: Sequence[str] = ()
) -> None:
    """Set `owner.name` to `replacement` after `check_attribute` passes."""
    check_attribute(owner, name, parameters)
    setattr(owner, name, replacement)
