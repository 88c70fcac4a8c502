"""The `extra_args` by which the engine core identifies the requests of one choice."""

from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm import SamplingParams

RESERVED_KEY_PREFIX = "suffice_"
"""Keys with this prefix are removed from a client's `vllm_xargs`."""
ROLE_KEY = "suffice_role"
CHOICE_KEY = "suffice_choice"
"""A random id that all engine requests of one choice share."""
SHARED_LENGTH_KEY = "suffice_shared_length"
"""How many leading prompt tokens equal those of the choice's last REASONING or ANSWER request."""


class Role(StrEnum):
    REASONING = "reasoning"
    PROBE = "probe"
    DRAFT = "draft"
    ANSWER = "answer"
    AUDIT = "audit"


def get_role(sampling_params: "SamplingParams | None") -> str | None:
    extra_args = sampling_params.extra_args if sampling_params else None
    return extra_args.get(ROLE_KEY) if extra_args else None
