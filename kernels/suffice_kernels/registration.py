"""Registers Softmax₁ attention implementations with transformers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.functional import dropout

from suffice_kernels import fused
from suffice_kernels.reference import (
    build_causal_mask,
    compute_masked_scores,
    repeat_kv_heads,
    softmax1,
)

Normalizer = Callable[[Tensor, Tensor | None], Tensor]
"""Maps attention scores and optional per-head sink logits to attention weights."""


def register() -> None:
    """Register `softmax1` and `softmax1_shifted` as values of `attn_implementation`."""
    _register_implementation("softmax1", _compute_fused_attention)
    register_eager_attention("softmax1_shifted", partial(softmax1, shifted=True))


def register_eager_attention(name: str, normalize: Normalizer) -> None:
    """Register an implementation that materializes the scores and also returns the weights."""
    _register_implementation(name, partial(_compute_eager_attention, normalize))


def _register_implementation(
    name: str, forward: Callable[..., tuple[Tensor, Tensor | None]]
) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(name, forward)
    AttentionMaskInterface.register(name, sdpa_mask)  # Required for padding to be masked.


def _compute_fused_attention(
    module: Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if options.get("dropout") or options.get("softcap"):
        return _compute_eager_attention(softmax1, module, query, key, value, mask, **options)
    key, value = _trim_static_cache(query, key, value, mask)
    scale = _get_scale(query, options)
    output = fused.attention(query, key, value, scale, mask, options.get("s_aux"))
    return output.transpose(1, 2).contiguous(), None


def _compute_eager_attention(
    normalize: Normalizer,
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    if options.get("softcap"):
        raise NotImplementedError("attention logit soft-capping (softcap) is not supported")
    key, value = _trim_static_cache(query, key, value, mask)
    if mask is None:
        mask = build_causal_mask(query.shape[2], key.shape[2], query.device)
    scores = compute_masked_scores(query, key, _get_scale(query, options), mask)
    weights = normalize(scores, options.get("s_aux")).to(value.dtype)
    value = repeat_kv_heads(value, query.shape[1])
    output = dropout(weights, options.get("dropout") or 0.0) @ value
    return output.transpose(1, 2).contiguous(), weights


def _trim_static_cache(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Drop the unused slots of a static KV cache. A prefill without `mask` starts at position 0."""
    query_count = query.shape[2]
    if mask is None and query_count > 1:
        return key[:, :, :query_count], value[:, :, :query_count]
    return key, value


def _get_scale(query: Tensor, options: dict[str, Any]) -> float:
    return options.get("scaling") or query.shape[-1] ** -0.5
