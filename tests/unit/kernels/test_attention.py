"""Tests the reference and fused Softmax₁ attention."""

import math

import pytest
import torch

from suffice_kernels import fused, reference


@pytest.mark.parametrize(
    ("scores", "shifted", "expected_sum"),
    [([5, 4, 3], False, 0.99554), ([-5, -6, -7], False, 0.01003), ([-5, -6, -7], True, 0.60051)],
)
def test_reference_matches_the_softmax1_formula(scores, shifted, expected_sum):
    weights = reference.softmax1(torch.tensor([[scores]]).double(), shifted=shifted).flatten()
    terms = [math.exp(score - (max(scores) if shifted else 0)) for score in scores]
    assert weights.tolist() == pytest.approx([term / (1 + sum(terms)) for term in terms], rel=1e-12)
    assert weights.sum().item() == pytest.approx(expected_sum, abs=1e-5)


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize(("query_count", "window"), [(40, 0), (1, 0), (7, 0), (40, 9)])
def test_fused_output_and_gradients_match_the_reference(query_count, window, has_sinks):
    torch.manual_seed(0)
    query = torch.randn(2, 6, query_count, 16)
    key, value = torch.randn(2, 2, 40, 16), torch.randn(2, 2, 40, 16)
    query[..., 0], key[..., 0] = 4, -4  # Near a score of -4, the denominator's 1 is significant.
    sinks = torch.linspace(-3, 1, 6) if has_sinks else None
    inputs = [
        tensor.requires_grad_() for tensor in (query, key, value, sinks) if tensor is not None
    ]
    mask = None
    if window:
        mask = reference.build_causal_mask(query_count, 40, query.device, window)[None, None]
    actual = fused.attention(query, key, value, 0.25, mask, sinks)
    expected = reference.attention(query, key, value, 0.25, window, sinks).float()
    grad_output = torch.randn_like(actual)
    torch.testing.assert_close(
        [actual, *torch.autograd.grad(actual, inputs, grad_output)],
        [expected, *torch.autograd.grad(expected, inputs, grad_output)],
        rtol=1e-4,
        atol=1e-5,
    )


def test_gradient_shapes_match_inputs_with_default_backend_selection():
    inputs = [
        torch.empty(1, head_count, 32, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
        for head_count in (4, 2, 2)
    ]
    output = fused._FlashSoftmax1.apply(*inputs, torch.empty(4, device="meta"), 0.125)
    grads = torch.autograd.grad(output, inputs, torch.empty_like(output))
    assert [grad.shape for grad in grads] == [tensor.shape for tensor in inputs]


@pytest.mark.parametrize("use_cudnn", [False, True])
def test_gpu_operator_calls_match_their_schemas(monkeypatch, use_cudnn):
    monkeypatch.setattr(fused, "_is_cudnn_selected", lambda *_: use_cudnn)
    shapes = [(2, 8, 50, 64), (2, 2, 50, 64), (2, 2, 50, 64), (8,)]
    inputs = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    grads = torch.autograd.grad(fused._FlashSoftmax1.apply(*inputs, 0.1).sum(), inputs)
    assert [grad.shape for grad in grads] == shapes
