"""Expands a policy whose settings are lists into every combination of their values."""

import math
from collections.abc import Sequence
from itertools import product

from suffice_engine.errors import SufficeError
from suffice_engine.policies.base import Policy
from suffice_engine.policies.registry import parse_policy, parse_policy_spec

MAX_SWEEP_SIZE = 1000


def parse_sweeps(texts: Sequence[str]) -> list[Policy]:
    return [policy for text in texts for policy in _expand_sweep(text)]


def _expand_sweep(text: str) -> list[Policy]:
    spec = parse_policy_spec(text)
    axes = [value if isinstance(value, list) else [value] for value in spec.values()]
    if not 0 < (size := math.prod(map(len, axes))) <= MAX_SWEEP_SIZE:
        raise SufficeError(
            f"the sweep {text} has {size} combinations; expected 1 to {MAX_SWEEP_SIZE}"
        )
    return [parse_policy(dict(zip(spec, values, strict=True))) for values in product(*axes)]
