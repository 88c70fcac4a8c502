"""Baselines: vLLM's decode kernels with a zero sink, called as in vLLM's CUDA graphs."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from suffice_kernels.decode_validation import DecodeTestCase

DecodeFunction = Callable[[Tensor], Tensor]
"""Maps the KV cache of a layer to its attention output."""

_TRITON_SEGMENT_COUNT = 16
_FLASH_SPLIT_COUNTS = (0, 32)  # 0 selects the split count automatically.


def create_vllm_kernels(case: DecodeTestCase) -> dict[str, list[DecodeFunction]]:
    """Return each kernel in every configuration that vLLM uses. Empty if vLLM is not installed."""
    if find_spec("vllm") is None:
        return {}
    from vllm.vllm_flash_attn import is_fa_version_supported

    query = case.query
    output = torch.empty_like(query)
    common_arguments: dict[str, Any] = {
        "q": query, "out": output, "softmax_scale": case.scale, "causal": True,
        "cu_seqlens_q": torch.arange(len(query) + 1, dtype=torch.int32, device="cuda"),
        "max_seqlen_q": 1, "seqused_k": case.lengths, "max_seqlen_k": int(case.lengths.max()),
        "block_table": case.page_table, "window_size": (-1, -1), "softcap": 0,
        "q_descale": None, "k_descale": None, "v_descale": None,
    }  # fmt: skip
    sinks, kernels = query.new_zeros(query.shape[1]), {}
    if is_fa_version_supported(3):
        kernels["FlashAttention-3"] = [
            _create_flash_kernel(case, common_arguments, sinks, split_count)
            for split_count in _FLASH_SPLIT_COUNTS
        ]
    kernels["Triton"] = [_create_triton_kernel(case, sinks)]

    def run_kernel(kernel: Callable[..., object], kv_cache: Tensor) -> Tensor:
        key, value = kv_cache.transpose(1, 2).chunk(2, -1)
        kernel(k=key, v=value, **common_arguments)
        return output

    return {
        name: [partial(run_kernel, kernel) for kernel in configurations]
        for name, configurations in kernels.items()
    }


def _create_flash_kernel(
    case: DecodeTestCase, common_arguments: dict[str, Any], sinks: Tensor, split_count: int
) -> Callable[..., object]:
    """Return FlashAttention-3 with precomputed scheduler metadata, which vLLM's layers share."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    sequence_count, head_count, head_size = case.query.shape
    _, kv_head_count, page_size, _ = case.kv_cache.shape
    scheduler_metadata = get_scheduler_metadata(
        *(sequence_count, 1, common_arguments["max_seqlen_k"]),
        *(head_count, kv_head_count, head_size, case.lengths, sinks.dtype),
        cu_seqlens_q=common_arguments["cu_seqlens_q"],
        page_size=page_size,
        causal=True,
        num_splits=split_count,
    )
    return partial(
        flash_attn_varlen_func,
        s_aux=sinks,
        scheduler_metadata=scheduler_metadata,
        num_splits=split_count,
        fa_version=3,
    )


def _create_triton_kernel(case: DecodeTestCase, sinks: Tensor) -> Callable[..., object]:
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    sequence_count, head_count, head_size = case.query.shape
    allocate_buffer = partial(
        torch.empty, sequence_count, head_count, _TRITON_SEGMENT_COUNT, device="cuda"
    )
    return partial(
        unified_attention,
        sinks=sinks,
        seq_threshold_3D=128 // case.kv_cache.shape[1],
        num_par_softmax_segments=_TRITON_SEGMENT_COUNT,
        softmax_segm_output=allocate_buffer(1 << (head_size - 1).bit_length()),
        softmax_segm_max=allocate_buffer(),
        softmax_segm_expsum=allocate_buffer(),
    )
