"""Softmax₁ attention for prefill and training, built on PyTorch's fused attention kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad, scaled_dot_product_attention, softplus

from suffice_kernels.reference import build_causal_mask

_aten = torch.ops.aten


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Return Softmax₁ attention over [batch, heads, tokens, head size] tensors.

    `mask` is True where a query attends to a key; None means causal. `sinks` holds per-head logits.
    """
    head_count, query_count, key_count = query.shape[1], query.shape[2], key.shape[2]
    # log(1 + exp(sink)): the denominator terms that do not come from keys.
    extra_logits = (
        query.new_zeros(head_count, dtype=torch.float32)
        if sinks is None
        else softplus(sinks.float())
    )
    supports_flash = query.is_cpu or (query.is_cuda and query.dtype.itemsize == 2)
    if mask is None and query_count in (1, key_count) and supports_flash:
        return _FlashSoftmax1.apply(query, key, value, extra_logits, scale)  # type: ignore[no-untyped-call]

    # Flash attention does not accept a mask. Append a key with score `extra_logits` and value 0.
    if mask is None:
        mask = build_causal_mask(query_count, key_count, query.device)[None, None]
    bias = pad(query.new_zeros(mask.shape).masked_fill(~mask, -torch.inf), (0, 1))
    if sinks is not None:
        bias = bias + pad(extra_logits[:, None, None], (key_count, 0)).to(bias.dtype)
    key, value = pad(key, (0, 0, 0, 1)), pad(value, (0, 0, 0, 1))
    return scaled_dot_product_attention(query, key, value, bias, scale=scale, enable_gqa=True)


def _is_cudnn_selected(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> bool:
    backend = torch._fused_sdp_choice(query, key, value, is_causal=is_causal, enable_gqa=True)
    return backend == SDPBackend.CUDNN_ATTENTION.value


class _FlashSoftmax1(torch.autograd.Function):
    """Runs the softmax forward kernel and rescales its output to Softmax₁.

    The softmax backward kernel recomputes the attention weights from the log-sum-exp (LSE). Given
    the Softmax₁ LSE and output, it therefore computes the Softmax₁ gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, extra_logits: Tensor, scale: float
    ) -> Tensor:
        ctx.is_causal, ctx.scale = query.shape[2] > 1, scale
        ctx.use_cudnn = _is_cudnn_selected(query, key, value, ctx.is_causal)
        if query.is_cpu:
            kernel, options = _aten._scaled_dot_product_flash_attention_for_cpu, []
        elif ctx.use_cudnn:
            kernel, options = _aten._scaled_dot_product_cudnn_attention, [None, True]
        else:
            kernel, options = _aten._scaled_dot_product_flash_attention, []
        output, softmax_lse, *ctx.kernel_state = kernel(
            query, key, value, *options, 0.0, ctx.is_causal, scale=scale
        )
        lse = torch.empty_like(softmax_lse)  # The backward kernel requires the same strides.
        softmax_lse_view, lse_view = softmax_lse.view(output.shape[:3]), lse.view(output.shape[:3])
        torch.logaddexp(softmax_lse_view, extra_logits[:, None].to(lse.dtype), out=lse_view)
        output *= (softmax_lse_view - lse_view).exp()[..., None]
        ctx.save_for_backward(query, key, value, output, lse, extra_logits)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, extra_logits = ctx.saved_tensors
        tensors = (grad_output, query, key, value, output, lse)
        lengths, rng_state = ctx.kernel_state[:4], ctx.kernel_state[4:6]
        if grad_output.is_cpu:
            grads = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *tensors, 0.0, ctx.is_causal, scale=ctx.scale
            )
        elif ctx.use_cudnn:
            grads = _aten._scaled_dot_product_cudnn_attention_backward(
                *tensors, *rng_state, None, *lengths, 0.0, ctx.is_causal, scale=ctx.scale
            )
        else:
            grads = _aten._scaled_dot_product_flash_attention_backward(
                *tensors, *lengths, 0.0, ctx.is_causal, *rng_state, scale=ctx.scale
            )
        grad_extra_logits = None
        if ctx.needs_input_grad[3]:
            extra_weights = (extra_logits[:, None] - lse.view(grad_output.shape[:3])).exp()
            grad_extra_logits = -(extra_weights * (grad_output * output).sum(-1)).sum((0, 2))
        return *grads, grad_extra_logits, None
