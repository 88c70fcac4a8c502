"""Replaces the token rank function of vLLM's V1 sampler with one that needs no compilation."""

from importlib import import_module
from importlib.util import find_spec

import torch

from suffice_engine.vllm.patches.base import replace_attribute

_V1_SAMPLER_MODULE = "vllm.v1.sample.sampler"


def patch_token_ranks() -> None:
    """Replace `batched_count_greater_than`, which torch.compile builds at the first probe.

    On a CPU that compilation stalls every request, and crashes the engine without a C++ compiler.
    """
    if find_spec(_V1_SAMPLER_MODULE):  # vLLM 0.36 has no V1 sampler.
        sampler = import_module(_V1_SAMPLER_MODULE)
        replace_attribute(sampler, "batched_count_greater_than", _compute_ranks, ["x", "values"])


def _compute_ranks(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return, for each row of `x`, the number of elements that are at least its `values` entry."""
    return (x >= values).sum(-1, dtype=torch.int32).long()
