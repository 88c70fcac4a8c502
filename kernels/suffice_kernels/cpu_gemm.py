"""FBGEMM linear layers for x86 CPUs without AVX-512 BF16, where PyTorch's 16-bit GEMM is slow."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.nn import Module

LinearFunction = Callable[..., Tensor]


def needs_fbgemm(dtype: torch.dtype) -> bool:
    """Return True if `dtype` has 16 bits and the CPU supports AVX2 but not AVX-512 BF16."""
    features = torch.cpu.get_capabilities()
    return dtype.itemsize == 2 and bool(features.get("avx2")) and not features["avx512_bf16"]


def create_fbgemm_linear(weight: Tensor) -> LinearFunction:
    """Return a linear function that stores `weight` in float16 and computes in float32.

    bfloat16 magnitudes of at least 2**-17 are stored exactly, and smaller ones to within 2**-25.
    """
    packed_weight = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)

    def apply_linear(inputs: Tensor, _weight: object = None, bias: Tensor | None = None) -> Tensor:
        output = torch.ops.quantized.linear_dynamic_fp16(inputs.float().contiguous(), packed_weight)
        return (output if bias is None else output + bias).to(inputs.dtype)

    return apply_linear


def install_fbgemm_layers(
    layers: Sequence[Module],
    lm_head: Module | None,
    set_linear: Callable[[Module, LinearFunction], None],
) -> None:
    """Call `set_linear` with an FBGEMM function for each of `layers`, and free the layer's weight.

    The weight of `lm_head` is kept, because it may be tied to the input embedding.
    """

    def convert_layer(layer: Module) -> None:
        weight = layer.get_parameter("weight")
        set_linear(layer, create_fbgemm_linear(weight.data))
        if layer is not lm_head:
            weight.data = weight.new_empty(0)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(convert_layer, layers))
