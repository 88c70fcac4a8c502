"""Reference Softmax₁ attention with materialized scores. Other paths are tested against it."""

import torch
from torch import Tensor


def softmax1(scores: Tensor, sinks: Tensor | None = None, shifted: bool = False) -> Tensor:
    """Return exp(z) / (1 + sum exp(z) + exp(sink)) for `scores` z, [..., heads, queries, keys].

    If `shifted` is True, the 1 is added after subtracting the row maximum, as in FROST's gpt-oss
    code. The added term then equals the largest term, so no constant sink is equivalent to it.
    """
    logits = append_sinks(scores, sinks)
    extra_logit = logits.amax(-1, keepdim=True) if shifted else torch.zeros_like(logits[..., :1])
    return torch.cat([logits, extra_logit], -1).softmax(-1)[..., : scores.shape[-1]]


def append_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Return `scores` with the per-head sink logits `sinks` appended as a last column."""
    if sinks is None:
        return scores
    column = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1)


def build_causal_mask(
    query_count: int, key_count: int, device: torch.device, window: int = 0
) -> Tensor:
    """Return a [query_count, key_count] mask that is True where a query attends to a key.

    The queries are the last `query_count` positions. A `window` of 0 disables the sliding window.
    """
    query_positions = torch.arange(key_count - query_count, key_count, device=device)[:, None]
    distances = query_positions - torch.arange(key_count, device=device)
    return (distances >= 0) & (distances < (window or key_count))


def repeat_kv_heads(states: Tensor, head_count: int) -> Tensor:
    """Expand `states` from [..., KV heads, tokens, head size] to `head_count` heads."""
    return states.repeat_interleave(head_count // states.shape[-3], dim=-3)


def compute_masked_scores(query: Tensor, key: Tensor, scale: float, mask: Tensor) -> Tensor:
    """Return the scores in at least float32, with the dtype's minimum where `mask` is False."""
    scores = query @ repeat_kv_heads(key, query.shape[-3]).mT * scale
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
    shifted: bool = False,
) -> Tensor:
    """Return causal Softmax₁ attention over [..., heads, tokens, head size], in float64."""
    mask = build_causal_mask(query.shape[-2], key.shape[-2], query.device, window)
    scores = compute_masked_scores(query.double(), key.double(), scale, mask)
    return softmax1(scores, sinks, shifted) @ repeat_kv_heads(value.double(), query.shape[-3])
