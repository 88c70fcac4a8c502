"""Tests the FBGEMM replacement of vLLM's CPU linear layers."""

import pytest
import torch


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="FBGEMM requires AVX2")
def test_fbgemm_layer_matches_float64_and_frees_its_weight():
    from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm

    from suffice_engine.vllm.patches.cpu_linear import disable_onednn
    from suffice_kernels.cpu_gemm import install_fbgemm_layers

    torch.manual_seed(0)
    layer = torch.nn.Linear(1024, 1024, dtype=torch.bfloat16).requires_grad_(False)
    inputs = torch.randn(5, 1024, dtype=torch.bfloat16)
    expected = inputs.double() @ layer.weight.double().T + layer.bias
    with disable_onednn():
        dispatch_cpu_unquantized_gemm(layer, remove_weight=True)
    install_fbgemm_layers(
        [layer], None, lambda module, linear: setattr(module, "cpu_linear", linear)
    )
    actual = layer.cpu_linear(inputs, layer.weight, layer.bias)
    assert (actual - expected).norm() < torch.finfo(torch.bfloat16).eps * expected.norm()
    assert layer.weight.numel() == 0
