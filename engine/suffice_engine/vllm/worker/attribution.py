"""Installs the logit attribution hooks in a vLLM worker."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Module
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.worker_base import CompilationTimes

from suffice_engine.circuit.attribution import LogitAttributionHooks, find_decoder, get_mlp
from suffice_engine.core.tokenizer_adapter import detect_single_token_adapter
from suffice_engine.errors import SufficeError
from suffice_engine.vllm.circuit_flags import get_watched_layers
from suffice_engine.vllm.patches.base import check_attribute
from suffice_engine.vllm.patches.model_runner import ModelRunner, patch_sample_method

_DISABLE_HINT = "start the server with --watch none"


class AttributionWorkerMixin:
    """Adds logit attribution for the `--watch` layers to a vLLM worker class."""

    vllm_config: VllmConfig
    model_runner: ModelRunner
    _attribution_hooks: LogitAttributionHooks | None = None

    def load_model(self, *args: object, **kwargs: object) -> None:
        super().load_model(*args, **kwargs)  # type: ignore[misc]
        # A compiled graph ignores hooks that are registered after compilation.
        if layers := get_watched_layers(self.vllm_config):
            model = self.model_runner.get_model()
            self._attribution_hooks = _register_hooks(model, self.vllm_config, layers)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        compilation_times = super().compile_or_warm_up_model()  # type: ignore[misc]
        if hooks := self._attribution_hooks:
            _verify_hooks(self.model_runner, hooks)
            patch_sample_method(self.model_runner, hooks, get_watched_layers(self.vllm_config))
        return compilation_times


def _register_hooks(
    model: Module, vllm_config: VllmConfig, layers: Sequence[int]
) -> LogitAttributionHooks:
    model_config, decoder = vllm_config.model_config, find_decoder(model)
    tokenizer_adapter = detect_single_token_adapter(cached_tokenizer_from_config(model_config))
    assert tokenizer_adapter, "add_circuit_flags requires single-token reasoning delimiters"
    (end_token_id,) = tokenizer_adapter.encode(tokenizer_adapter.delimiters.end)
    max_token_count = max(
        vllm_config.scheduler_config.max_num_batched_tokens,
        vllm_config.compilation_config.max_cudagraph_capture_size or 0,
    )
    return LogitAttributionHooks(
        decoder,
        [get_mlp(decoder.layers[layer]) for layer in layers],
        _gather_unembedding_row(model.lm_head, end_token_id, model_config.dtype),
        model_config.hf_text_config.rms_norm_eps,
        max_token_count,
    )


def _gather_unembedding_row(lm_head: ParallelLMHead, token_id: int, dtype: torch.dtype) -> Tensor:
    """Return the row of `lm_head` for `token_id`, from the tensor-parallel rank that has it."""
    lm_head = getattr(lm_head, "base_layer", lm_head)  # LoRA wraps the head.
    weight, shard = getattr(lm_head, "weight", None), lm_head.shard_indices
    if weight is None or weight.dtype != dtype:
        raise SufficeError(f"logit attribution requires an unquantized LM head; {_DISABLE_HINT}")
    row = weight.new_zeros(weight.shape[1], dtype=torch.float32)
    if shard.org_vocab_start_index <= token_id < shard.org_vocab_end_index:
        row += weight.data[token_id - shard.org_vocab_start_index]
    return get_tp_group().all_reduce(row)


@torch.inference_mode()
def _verify_hooks(runner: ModelRunner, hooks: LogitAttributionHooks) -> None:
    """Raise SufficeError if compilation dropped the hooks, or if they see a partial MLP output."""
    check_attribute(runner, "_dummy_run", ["num_tokens"])
    hooks.clear_buffers()
    runner._dummy_run(1)
    if not hooks.are_buffers_written():
        raise SufficeError(f"the compiled model skips the attribution hooks; {_DISABLE_HINT}")
    local_values = hooks.read_attributions(torch.zeros(1, dtype=torch.long, device=runner.device))
    gathered_values = get_tp_group().all_gather(local_values, dim=0)
    if not torch.allclose(gathered_values, local_values, rtol=0.02, atol=1e-3, equal_nan=True):
        raise SufficeError(
            f"the logit attributions differ between tensor-parallel ranks; {_DISABLE_HINT}"
        )
