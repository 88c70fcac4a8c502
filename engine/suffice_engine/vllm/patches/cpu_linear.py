"""Replaces the `cpu_linear` function of vLLM's linear layers with FBGEMM."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from torch.nn import Module
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.linear import LinearBase

from suffice_engine.vllm.patches.base import check_attribute, replace_attribute
from suffice_kernels.cpu_gemm import install_fbgemm_layers


@contextmanager
def disable_onednn() -> Iterator[None]:
    """Keep oneDNN, which would emulate bfloat16 instructions, from packing the loaded weights."""
    cpu_ops = getattr(utils, "cpu_ops", utils.ops)  # vLLM 0.32 has only `ops`.
    check_attribute(cpu_ops, "_supports_onednn")
    with patch.object(cpu_ops, "_supports_onednn", False):
        yield


def patch_linear_layers(model: Module) -> None:
    """Switch the unquantized linear layers of `model` to FBGEMM.

    Layers that vLLM has packed for another kernel have an empty weight, and are skipped.
    """
    # This function assigns `cpu_linear` to every unquantized layer.
    check_attribute(utils, "dispatch_cpu_unquantized_gemm", ["layer"])
    lm_head = getattr(model, "lm_head", None)
    lm_head = getattr(lm_head, "base_layer", lm_head)  # Unwraps a LoRA layer.
    layers = [
        module
        for module in model.modules()
        if (isinstance(module, LinearBase) or module is lm_head)
        and hasattr(module, "cpu_linear")
        and module.get_parameter("weight").numel()
    ]
    install_fbgemm_layers(
        layers, lm_head, lambda layer, linear: replace_attribute(layer, "cpu_linear", linear)
    )
