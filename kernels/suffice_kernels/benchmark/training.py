"""Validates the fused forward and backward passes and times them against SDPA and eager code."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from triton.testing import do_bench

from suffice_kernels import fused, reference
from suffice_kernels.benchmark.decoding import HEAD_LAYOUTS
from suffice_kernels.decode_validation import check_tolerance

_HEAD_SIZE = 128
_SCALE = _HEAD_SIZE**-0.5
_SDPA_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
_run_fused = partial(fused.attention, scale=_SCALE)
_run_sdpa = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)


def benchmark_training() -> list[list[str]]:
    """Validate fused attention on each SDPA backend, time it, and return the table rows."""
    for backend_name, backend in _SDPA_BACKENDS.items():
        with sdpa_kernel(backend):
            _check_fused_attention(backend_name)
    speedup_columns = (f"speedup over {name}" for name in (*_SDPA_BACKENDS, "eager"))
    rows = [["heads", "tokens", "time (ms)", *speedup_columns]]
    for (head_count, kv_head_count), token_count in product(HEAD_LAYOUTS, (1024, 4096)):
        inputs = _create_inputs(head_count, kv_head_count, token_count)
        fused_time, baseline_times = _measure_milliseconds(_run_fused, inputs), []
        for backend in _SDPA_BACKENDS.values():
            with sdpa_kernel(backend):
                baseline_times.append(_measure_milliseconds(_run_sdpa, inputs))
        baseline_times.append(_measure_milliseconds(_run_eager, inputs))
        speedups = (f"{baseline_time / fused_time:.2f}" for baseline_time in baseline_times)
        head_layout = f"{head_count}/{kv_head_count}"
        rows.append([head_layout, str(token_count), f"{fused_time:.2f}", *speedups])
    return rows


def _check_fused_attention(backend_name: str) -> None:
    inputs = _create_inputs(8, 2, 777, batch_size=2)
    # Centers the scores on -8, where the 1 in the denominator is above rounding error.
    inputs[0].data[..., 0], inputs[1].data[..., 0] = 8, -1 / _SCALE
    expected_tensors = _run_forward_backward(partial(reference.attention, scale=_SCALE), inputs)
    actual_tensors = _run_forward_backward(_run_fused, inputs)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        relative_error = ((actual - expected).norm() / expected.norm()).item()
        check_tolerance(f"fused attention ({backend_name})", relative_error)


def _create_inputs(
    head_count: int, kv_head_count: int, token_count: int, batch_size: int = 1
) -> list[Tensor]:
    """Return a random query, key and value with the strides of a model's projection outputs."""
    return [
        torch.randn(batch_size, token_count, count, _HEAD_SIZE, dtype=torch.bfloat16, device="cuda")
        .transpose(1, 2)
        .requires_grad_()
        for count in (head_count, kv_head_count, kv_head_count)
    ]


def _run_eager(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    mask = reference.build_causal_mask(query.shape[2], key.shape[2], query.device)
    weights = reference.softmax1(reference.compute_masked_scores(query, key, _SCALE, mask))
    return weights.to(value.dtype) @ reference.repeat_kv_heads(value, query.shape[1])


def _run_forward_backward(
    attention_function: Callable[..., Tensor], inputs: list[Tensor]
) -> tuple[Tensor, ...]:
    """Return the output and the gradients with respect to `inputs`."""
    output = attention_function(*inputs)
    return output, *torch.autograd.grad(output, inputs, inputs[0].detach())


def _measure_milliseconds(attention_function: Callable[..., Tensor], inputs: list[Tensor]) -> float:
    run_step = partial(_run_forward_backward, attention_function, inputs)
    return do_bench(run_step, return_mode="median")
