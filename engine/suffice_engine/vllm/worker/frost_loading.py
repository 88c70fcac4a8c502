"""Loads a model in a vLLM worker with Softmax₁ attention and a merged FROST checkpoint."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.model_loader import (
    DefaultModelLoader,
    get_model_loader,
    register_model_loader,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from suffice_engine.errors import SufficeError
from suffice_engine.frost.checkpoint import Checkpoint, LoraMerger
from suffice_engine.vllm.attention_flags import get_attention, get_checkpoint_directory
from suffice_engine.vllm.identity import compute_fingerprint
from suffice_engine.vllm.patches.attention_sinks import patch_attention_sinks

_BACKEND_CLASS_PATH = "suffice_engine.vllm.worker.softmax1_backend.Softmax1Backend"
_LOAD_FORMAT = "suffice_frost"


class FrostWorkerMixin:
    """Extends `load_model` of a vLLM worker with the settings from `resolve_checkpoint`."""

    vllm_config: VllmConfig

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            if get_attention(self.vllm_config) == "softmax1":
                stack.enter_context(_enable_softmax1(self.vllm_config))
            if checkpoint_directory := get_checkpoint_directory(self.vllm_config):
                stack.enter_context(_merge_checkpoint(self.vllm_config, checkpoint_directory))
            super().load_model(*args, **kwargs)  # type: ignore[misc]


@contextmanager
def _enable_softmax1(vllm_config: VllmConfig) -> Iterator[None]:
    """Apply Softmax₁ to the model loaded in the context, and check that every layer has sinks."""
    register_backend(AttentionBackendEnum.CUSTOM, _BACKEND_CLASS_PATH)
    with patch_attention_sinks():
        yield
    layers = vllm_config.compilation_config.static_forward_context.values()
    implementations = (getattr(layer, "impl", None) for layer in layers)
    sink_layer_count = sum(getattr(impl, "sinks", None) is not None for impl in implementations)
    layer_count = vllm_config.model_config.get_num_layers(vllm_config.parallel_config)
    if sink_layer_count < layer_count:
        raise SufficeError(
            f"only {sink_layer_count} of the model's {layer_count} layers support Softmax₁"
        )


@contextmanager
def _merge_checkpoint(vllm_config: VllmConfig, checkpoint_directory: str) -> Iterator[None]:
    """Select, within the context, a model loader that merges the checkpoint's LoRA factors."""
    load_config, model_config = vllm_config.load_config, vllm_config.model_config
    base_load_config = copy.copy(load_config)
    if type(get_model_loader(load_config)) is not DefaultModelLoader:
        raise SufficeError(
            f"--load-format {load_config.load_format} is not supported with a FROST checkpoint: "
            "the base model must be loaded from its Hugging Face safetensors files"
        )
    checkpoint = Checkpoint.from_directory(checkpoint_directory)
    merger = LoraMerger(checkpoint_directory, checkpoint.scale)

    class FrostModelLoader(DefaultModelLoader):
        def __init__(self, load_config: LoadConfig) -> None:
            super().__init__(base_load_config)  # DefaultModelLoader rejects _LOAD_FORMAT.

        def get_all_weights(
            self, model_config: ModelConfig, model: torch.nn.Module
        ) -> Iterator[tuple[str, torch.Tensor]]:
            for name, weight in super().get_all_weights(model_config, model):
                yield name, merger.merge_weight(name, weight)

    register_model_loader(_LOAD_FORMAT)(FrostModelLoader)
    load_config.load_format = _LOAD_FORMAT
    try:
        yield
    finally:
        load_config.load_format = base_load_config.load_format
    merger.check_all_merged()
    checkpoint.check_base_fingerprint(
        compute_fingerprint(model_config.model, model_config.revision, load_config.download_dir)
    )
