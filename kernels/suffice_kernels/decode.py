"""Launches the Softmax₁ decode kernel, csrc/decode.cu."""

import ctypes
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from suffice_kernels.nvrtc import CudaKernel

SOURCE_PATH = Path(__file__).parent / "csrc" / "decode.cu"
HEAD_SIZES = (64, 96, 128)
PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_WARP_COUNT = 4
_PIPELINE_STAGES = 2
_MERGE_WIDTH = 16  # Partial states that a thread loads from the workspace at once.
_TILE_TOKENS = 16
_MAX_GROUP_SIZE = 16
_MAX_WAVES = 8


class _Arguments(ctypes.Structure):
    """Mirrors `struct Arguments` in decode.cu."""

    _fields_ = [
        (name, field_type)
        for field_type, names in (
            (ctypes.c_void_p, "query kv_cache page_table lengths sinks output workspace"),
            (ctypes.c_longlong, "query_stride output_stride page_table_stride"),
            (ctypes.c_longlong, "page_stride head_stride"),
            (ctypes.c_int, "token_stride page_size sequence_count group_size"),
            (ctypes.c_int, "window shifted split_count"),
            (ctypes.c_float, "scale"),
        )
        for name in names.split()
    ]


def build_macros(head_size: int, dtype: torch.dtype) -> dict[str, int | str]:
    """Return the preprocessor definitions that specialize decode.cu."""
    return {
        "HEAD_SIZE": head_size,
        "ELEMENT": f'"{PTX_TYPES[dtype]}"',
        "WARPS": _WARP_COUNT,
        "STAGES": _PIPELINE_STAGES,
        "MERGE_WIDTH": _MERGE_WIDTH,
        "SHARED_BYTES": _compute_shared_bytes(head_size, dtype),
    }


def get_unsupported_reason(
    head_count: int, kv_head_count: int, head_size: int, dtype: torch.dtype
) -> str | None:
    """Return why the kernel does not support this head layout and `dtype`, or None if it does."""
    if head_size not in HEAD_SIZES:
        return f"head size is {head_size}, expected one of {HEAD_SIZES}"
    if dtype not in PTX_TYPES:
        return f"dtype is {dtype}, expected bfloat16 or float16"
    if head_count % kv_head_count or head_count // kv_head_count > _MAX_GROUP_SIZE:
        return (
            f"query head count ({head_count}) must be KV head count ({kv_head_count}) "
            f"times an integer of at most {_MAX_GROUP_SIZE}"
        )
    return None


def decode(
    query: Tensor,
    kv_cache: Tensor,
    pages: Tensor,
    lengths: Tensor,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
    shifted: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return Softmax₁ attention of `query` [sequences, heads, head size] over a paged KV cache.

    `kv_cache` is [pages, KV heads, page size, 2 * head size], with K before V. `pages` is the page
    table, and `lengths` holds the context lengths; a length of 0 produces zeros. `window`, `sinks`
    and `shifted` are as in `reference.attention`.

    The first call for a head size and dtype compiles the kernel, so it must precede CUDA graph
    capture. Calls on one device share a workspace and must not overlap on different streams.
    """
    sequence_count, head_count, head_size = query.shape
    _, kv_head_count, page_size, _ = kv_cache.shape
    if reason := get_unsupported_reason(head_count, kv_head_count, head_size, query.dtype):
        raise ValueError(reason)
    out = query.new_empty(query.shape) if out is None else out
    _check_layouts(query, kv_cache, pages, lengths, out)
    if not sequence_count:
        return out

    kernel, workspace = _load_kernel(head_size, query.dtype, query.device)
    split_count = _compute_split_count(sequence_count, kernel.max_active_blocks // kv_head_count)
    sinks = sinks if sinks is None else sinks.float().contiguous()
    tensors = (query, kv_cache, pages, lengths, sinks, out, workspace)
    group_size = head_count // kv_head_count
    arguments = _Arguments(
        *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
        *(tensor.stride(0) for tensor in (query, out, pages)),
        *kv_cache.stride()[:3],
        *(page_size, sequence_count, group_size, window, shifted, split_count, scale),
    )
    kernel.launch((kv_head_count, split_count + sequence_count - 1, 1), arguments)
    return out


def allocate_workspace(max_active_blocks: int, head_size: int, device: torch.device) -> Tensor:
    """Return the buffer for the partial states of KV splits, filled with the EMPTY sentinel."""
    shape = (_MAX_WAVES * max_active_blocks, _MAX_GROUP_SIZE, head_size)
    return torch.full(shape, -1, dtype=torch.int32, device=device)


def _check_layouts(
    query: Tensor, kv_cache: Tensor, pages: Tensor, lengths: Tensor, out: Tensor
) -> None:
    head_size, (_, _, page_size, row_size) = query.shape[2], kv_cache.shape
    if kv_cache.dtype != query.dtype or out.dtype != query.dtype:
        raise ValueError(f"kv_cache and out must have the dtype of query, {query.dtype}")
    if row_size != 2 * head_size:
        raise ValueError(f"last dimension of kv_cache is {row_size}, expected {2 * head_size}")
    if page_size % _TILE_TOKENS:
        raise ValueError(f"page size is {page_size}, expected a multiple of {_TILE_TOKENS}")
    if kv_cache.stride(3) != 1 or any(stride % 8 for stride in kv_cache.stride()[:3]):
        raise ValueError("rows of kv_cache must be contiguous and 16-byte aligned")
    if any(tensor.stride()[1:] != (head_size, 1) for tensor in (query, out)):
        raise ValueError("query and out must be contiguous in their last two dimensions")
    if any(tensor.dtype != torch.int32 or tensor.stride(-1) != 1 for tensor in (pages, lengths)):
        raise ValueError("pages and lengths must be int32 and contiguous in their last dimension")


def _compute_shared_bytes(head_size: int, dtype: torch.dtype) -> int:
    return _WARP_COUNT * _PIPELINE_STAGES * _TILE_TOKENS * (2 * head_size + 8) * dtype.itemsize


def _compute_split_count(sequence_count: int, splits_per_wave: int) -> int:
    """Return the batch's KV split count. The device runs `splits_per_wave` splits concurrently."""
    return max(1, min(max(splits_per_wave // 3, sequence_count), _MAX_WAVES * splits_per_wave))


@cache
def _load_kernel(
    head_size: int, dtype: torch.dtype, device: torch.device
) -> tuple["CudaKernel", Tensor]:
    """Return the compiled kernel and its workspace."""
    from suffice_kernels.nvrtc import CudaKernel

    macros, shared_bytes = build_macros(head_size, dtype), _compute_shared_bytes(head_size, dtype)
    with torch.cuda.device(device):
        kernel = CudaKernel(SOURCE_PATH, macros, 32 * _WARP_COUNT, shared_bytes)
    return kernel, allocate_workspace(kernel.max_active_blocks, head_size, device)
