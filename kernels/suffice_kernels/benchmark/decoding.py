"""Validates every variant of the decode kernel and times it against vLLM's kernels."""

import random
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.testing import do_bench, do_bench_cudagraph

from suffice_kernels.benchmark.timings import Timing, build_timing_rows
from suffice_kernels.benchmark.vllm_kernels import DecodeFunction, create_vllm_kernels
from suffice_kernels.decode import HEAD_SIZES, PTX_TYPES, decode
from suffice_kernels.decode_validation import DecodeTestCase, check_tolerance

HEAD_LAYOUTS = ((32, 8), (16, 4), (40, 10))
"""Pairs of query head count and KV head count."""
_PAGE_SIZE = 64
_MIN_WORKING_SET_BYTES = 2**28
"""The KV cache is replicated up to this size, so that no call reads its copy from the L2 cache."""


class DecodeShape(NamedTuple):
    head_count: int
    kv_head_count: int
    head_size: int
    lengths: Sequence[int]

    @property
    def kv_bytes(self) -> int:
        return sum(self.lengths) * self.kv_head_count * self.head_size * 2 * torch.bfloat16.itemsize

    def __str__(self) -> str:
        low, high = min(self.lengths), max(self.lengths)
        length_range = high if low == high else f"{low} to {high}"
        head_layout = f"{self.head_count}/{self.kv_head_count} x {self.head_size}"
        return f"{head_layout}, {len(self.lengths)} x {length_range}"


def build_uniform_shapes() -> list[DecodeShape]:
    """Return batches whose sequences all have the same length."""
    grid = product(HEAD_LAYOUTS, (1, 8, 64, 256), (1024, 4096, 16384))
    return [DecodeShape(*layout, 128, [length] * batch_size) for layout, batch_size, length in grid]


def build_ragged_shapes(seed: int = 1) -> list[DecodeShape]:
    """Return batches with random lengths, for HEAD_LAYOUTS and three other model families."""
    rng = random.Random(seed)
    layouts = [(*layout, 128) for layout in HEAD_LAYOUTS]
    layouts += [(28, 4, 128), (32, 32, 96), (64, 8, 64)]
    return [
        DecodeShape(*layout, [rng.randint(1, max_length) for _ in range(batch_size)])
        for layout in layouts
        for batch_size, max_length in ((3, 9000), (37, 9000), (150, 2000))
    ]


def check_decode_variants() -> None:
    """Raise ArithmeticError unless every head size, dtype and option matches the reference."""
    sinks = torch.linspace(-9, 1, 16, device="cuda")
    variants: list[dict[str, Any]] = [
        {},
        {"window": 100},
        {"sinks": sinks},
        {"sinks": sinks, "shifted": True},
    ]
    batches = ([0, 1, 5000], [*range(400, 0, -1)], [40000, *[30] * 200])
    for head_size, dtype, lengths, kv_head_count in product(HEAD_SIZES, PTX_TYPES, batches, (1, 2)):
        case = DecodeTestCase.from_lengths(lengths, 16, kv_head_count, head_size, dtype, "cuda")
        for options in variants:
            error = case.compute_error(decode(*case.inputs, **options), **options)
            check_tolerance(f"decode (head size {head_size}, {dtype}, {list(options)})", error)


def measure_copy_bandwidth() -> float:
    """Return the bytes read plus written per millisecond by a device-to-device copy."""
    source = torch.randint(256, (2**30,), dtype=torch.uint8, device="cuda")
    return 2 * len(source) / do_bench(partial(torch.empty_like(source).copy_, source))


def benchmark_decode(shapes: Sequence[DecodeShape], copy_bandwidth: float) -> list[list[str]]:
    """Time the kernels on `shapes` and return the table rows."""
    return build_timing_rows([_measure_shape(shape, copy_bandwidth) for shape in shapes])


def _measure_shape(shape: DecodeShape, copy_bandwidth: float) -> Timing:
    case = DecodeTestCase.from_lengths(
        shape.lengths, *shape[:3], torch.bfloat16, "cuda", _PAGE_SIZE
    )
    copy_count = _MIN_WORKING_SET_BYTES // shape.kv_bytes
    kv_caches = [case.kv_cache, *(case.kv_cache.clone() for _ in range(copy_count))]

    def run_decode(kv_cache: Tensor) -> Tensor:
        return decode(case.query, kv_cache, case.page_table, case.lengths, case.scale)

    def measure_milliseconds(name: str, kernel: DecodeFunction) -> float:
        error = case.compute_error(kernel(case.kv_cache), max_rows=2)
        check_tolerance(f"{name} ({shape})", error)
        step_milliseconds = do_bench_cudagraph(
            lambda: list(map(kernel, kv_caches)), rep=10, return_mode="median"
        )
        return step_milliseconds / len(kv_caches)

    baselines = create_vllm_kernels(case)
    milliseconds = measure_milliseconds("decode", run_decode)
    speedups = {
        name: min(measure_milliseconds(name, kernel) for kernel in kernels) / milliseconds
        for name, kernels in baselines.items()
    }
    utilization = shape.kv_bytes / milliseconds / copy_bandwidth
    return Timing(str(shape), len(shape.lengths), 1000 * milliseconds, utilization, speedups)
