"""Compares a decode kernel with the reference: at server start, in tests and in the benchmark."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from suffice_kernels import reference

TOLERANCE = 0.02


def check_tolerance(kernel_name: str, relative_error: float) -> None:
    """Raise ArithmeticError if `relative_error` exceeds TOLERANCE or is NaN."""
    if not relative_error <= TOLERANCE:
        raise ArithmeticError(
            f"{kernel_name} has a relative error of {relative_error:.3g} on this device, "
            f"expected at most {TOLERANCE}"
        )


@dataclass(frozen=True)
class DecodeTestCase:
    query: Tensor
    kv_cache: Tensor
    page_table: Tensor
    lengths: Tensor
    scale: float

    @classmethod
    def from_lengths(
        cls,
        lengths: Sequence[int],
        head_count: int,
        kv_head_count: int,
        head_size: int,
        dtype: torch.dtype,
        device: torch.device | str,
        page_size: int = 16,
    ) -> Self:
        """Return seeded random inputs with the context lengths `lengths`.

        Scores are centered on -8. Near 0, the 1 in the denominator would be below rounding error.
        """
        rng = torch.Generator(device).manual_seed(0)
        sample_normal = partial(torch.randn, dtype=dtype, device=device, generator=rng)
        page_count = len(lengths) * math.ceil(max(lengths) / page_size)
        query = sample_normal(len(lengths), head_count, head_size)
        kv_cache = sample_normal(page_count, page_size, kv_head_count, 2 * head_size)
        query[..., 0], kv_cache[..., 0] = 8, -(head_size**0.5)
        page_indices = torch.randperm(page_count, device=device, generator=rng).int()
        return cls(
            query=query,
            kv_cache=kv_cache.transpose(1, 2),
            page_table=page_indices.view(len(lengths), -1),
            lengths=torch.tensor(lengths, dtype=torch.int32, device=device),
            scale=head_size**-0.5,
        )

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor, float]:
        """The required arguments of `decode`."""
        return self.query, self.kv_cache, self.page_table, self.lengths, self.scale

    def compute_error(self, output: Tensor, max_rows: int = 8, **options: Any) -> float:
        """Return the maximum relative error in the first `max_rows` rows of `output`.

        `options` are passed to `reference.attention`. NaN is reported as infinity.
        """
        errors = []
        for row, length in enumerate(self.lengths[:max_rows].tolist()):
            expected = torch.zeros_like(output[row])
            if length:
                pages = self.kv_cache[self.page_table[row]]
                key, value = pages.transpose(0, 1).flatten(1, 2)[:, :length].chunk(2, -1)
                query = self.query[row, :, None]
                expected = reference.attention(query, key, value, self.scale, **options)[:, 0]
            difference = (output[row] - expected).double()
            errors.append(difference.norm() / (expected.double().norm() + 1e-30))
        return torch.stack(errors).nan_to_num(torch.inf).max().item()
