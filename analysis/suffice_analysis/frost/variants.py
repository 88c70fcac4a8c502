"""Loads a model or a FROST checkpoint with transformers, with any trainable attention type."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from entmax import entmax15, sparsemax
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from suffice_analysis.models import load_model
from suffice_engine.errors import SufficeError
from suffice_engine.frost.checkpoint import Checkpoint, LoraMerger
from suffice_engine.vllm.identity import compute_fingerprint
from suffice_kernels.reference import append_sinks, softmax1
from suffice_kernels.registration import Normalizer, register, register_eager_attention

_MIN_SCORE = -1e4
"""Lower bound for masked scores. sparsemax and entmax would overflow on the dtype's minimum."""
_FUSED_IMPLEMENTATIONS = {"softmax": None, "softmax1": "softmax1"}
"""`attn_implementation` by attention type. None selects the default of transformers."""


def _add_sink_support(normalize: Callable[..., Tensor]) -> Normalizer:
    def compute_weights(scores: Tensor, sinks: Tensor | None) -> Tensor:
        logits = append_sinks(scores, sinks).clamp(min=_MIN_SCORE)
        return normalize(logits, dim=-1)[..., : scores.shape[-1]]

    return compute_weights


_NORMALIZERS: dict[str, Normalizer] = {
    "softmax": _add_sink_support(torch.softmax),
    "softmax1": softmax1,
    "softmax1_shifted": partial(softmax1, shifted=True),
    "sparsemax": _add_sink_support(sparsemax),
    "entmax": _add_sink_support(entmax15),
}


def register_eager_variant(attention: str) -> str:
    """Register an implementation of `attention` that also outputs its weights. Return its name."""
    name = f"explicit_{attention}"
    register_eager_attention(name, _NORMALIZERS[attention])
    return name


@dataclass(frozen=True)
class ModelVariant:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    attention: str


def load_variant(name: str, attention: str | None = None, **options: Any) -> ModelVariant:
    """Load the model or FROST checkpoint `name`. A checkpoint is merged into its base model.

    `attention` defaults to the checkpoint's type, or to softmax. `options` go to `from_pretrained`.
    """
    checkpoint, base_name = Checkpoint.load_if_present(name), name
    if checkpoint:
        checkpoint.check_attention(attention, name)
        base_name, attention = checkpoint.base, checkpoint.attention
    attention = attention or "softmax"
    register()
    implementation = _FUSED_IMPLEMENTATIONS.get(attention, register_eager_variant(attention))
    model = load_model(base_name, attn_implementation=implementation, **options)
    if attention != "softmax" and not model._supports_attention_backend:
        raise SufficeError(
            f"{type(model).__name__} does not support custom attention, which {attention} requires"
        )
    if checkpoint:
        checkpoint.check_base_fingerprint(compute_fingerprint(base_name))
        merger = LoraMerger(name, checkpoint.scale)
        for parameter_name, parameter in model.named_parameters():
            parameter.data = merger.merge_weight(parameter_name, parameter.data)
        merger.check_all_merged()
    return ModelVariant(model, AutoTokenizer.from_pretrained(base_name), attention)
