"""Enables the circuit's logits processor and attribution hooks where vLLM supports them."""

from argparse import Namespace
from collections.abc import Sequence
from importlib.util import find_spec

from vllm import AsyncEngineArgs
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config

from suffice_engine.circuit.attribution import SUPPORTED_MODEL_TYPES
from suffice_engine.circuit.statement import PROBE_LOGPROB_COUNT
from suffice_engine.core.tokenizer_adapter import detect_single_token_adapter
from suffice_engine.errors import SufficeError
from suffice_engine.vllm.launch import CPU_WORKER, GPU_WORKER, supports_custom_worker

PROCESSOR_PATH = "suffice_engine.vllm.processors:CircuitProcessor"
_WATCHED_LAYERS_KEY = "suffice_watched_layers"
"""A key of `additional_config`, which vLLM includes in its compile cache key."""
_DEFAULT_LAYER_COUNT = 4
_NO_PARSER_REASON = "the model has no reasoning parser"


def add_circuit_flags(
    args: Namespace, requested_layers: Sequence[int] | None, profile_layers: Sequence[int] = ()
) -> None:
    """Add the logits processor and the attribution settings to the vLLM arguments `args`.

    `requested_layers` is the value of `--watch`; SufficeError is raised if they cannot be watched.
    If it is None, an engine in eager mode watches `profile_layers`, or else the last layers,
    provided that the configuration supports it.
    """
    unsupported_reason: str | None = _NO_PARSER_REASON
    if args.reasoning_parser:
        # The processor is an input to the ModelConfig that vLLM builds later, so that one cannot
        # be used to decide whether to add it.
        model_config = AsyncEngineArgs.from_cli_args(args).create_model_config()
        is_speculative = bool(args.speculative_config or args.spec_method or args.spec_model)
        unsupported_reason = _get_processor_unsupported_reason(model_config, is_speculative)
    if not unsupported_reason:
        if PROCESSOR_PATH not in (args.logits_processors or ()):
            args.logits_processors = [*(args.logits_processors or ()), PROCESSOR_PATH]
        if requested_layers or (requested_layers is None and args.enforce_eager):
            layers = requested_layers or profile_layers
            unsupported_reason = _try_enable_attribution(args, model_config, layers)
    if unsupported_reason and requested_layers:
        raise SufficeError(f"--watch is not supported: {unsupported_reason}")


def get_watched_layers(vllm_config: VllmConfig) -> list[int]:
    return vllm_config.additional_config.get(_WATCHED_LAYERS_KEY, [])


def get_circuit_unsupported_reason(vllm_config: VllmConfig) -> str | None:
    """Return why a running engine cannot serve `circuit` and `inline`, or None if it can."""
    model_config = vllm_config.model_config
    if PROCESSOR_PATH in (model_config.logits_processors or ()):
        return None
    is_speculative = vllm_config.speculative_config is not None
    return _get_processor_unsupported_reason(model_config, is_speculative) or _NO_PARSER_REASON


def _try_enable_attribution(
    args: Namespace, model_config: ModelConfig, layers: Sequence[int]
) -> str | None:
    """Set `args` to watch `layers`, or the last ones if empty. On failure, return the reason."""
    all_layers = range(model_config.get_total_num_hidden_layers())
    layers = sorted(set(layers or all_layers[-_DEFAULT_LAYER_COUNT:]))
    if unsupported_reason := _get_attribution_unsupported_reason(args, model_config, layers):
        return unsupported_reason
    args.additional_config = {**args.additional_config, _WATCHED_LAYERS_KEY: layers}
    args.worker_cls = CPU_WORKER if current_platform.is_cpu() else GPU_WORKER
    return None


def _get_processor_unsupported_reason(
    model_config: ModelConfig, is_speculative: bool
) -> str | None:
    if is_speculative:
        return "the logits processor is incompatible with speculative decoding"
    if model_config.runner_type != "generate" or model_config.is_diffusion:
        return "the model is not an autoregressive generative model"
    if (
        model_config.logprobs_mode != "raw_logprobs"
        or 0 <= model_config.max_logprobs < PROBE_LOGPROB_COUNT
    ):
        return (
            "the stop margin requires raw log-probabilities (--logprobs-mode raw_logprobs) "
            f"and --max-logprobs of at least {PROBE_LOGPROB_COUNT}"
        )
    if current_platform.is_cpu() and find_spec("vllm.v1.worker.cpu.standalone_model_runner"):
        return "the CPU model runner of this vLLM release does not support logits processors"
    if model_config.skip_tokenizer_init or not detect_single_token_adapter(
        cached_tokenizer_from_config(model_config)
    ):
        return "the model's reasoning delimiters are not single tokens"
    return None


def _get_attribution_unsupported_reason(
    args: Namespace, model_config: ModelConfig, layers: Sequence[int]
) -> str | None:
    if (model_type := model_config.hf_config.model_type) not in SUPPORTED_MODEL_TYPES:
        return f"the model type {model_type!r} is not one of {', '.join(SUPPORTED_MODEL_TYPES)}"
    layer_count = model_config.get_total_num_hidden_layers()
    if min(layers) < 0 or max(layers) >= layer_count:
        return f"layer indices must be between 0 and {layer_count - 1}, got {layers}"
    logprob_count = PROBE_LOGPROB_COUNT + len(layers)
    if 0 <= model_config.max_logprobs < logprob_count:
        return f"{len(layers)} layers require --max-logprobs of at least {logprob_count}"
    if args.worker_cls not in (CPU_WORKER, GPU_WORKER, "auto") or not supports_custom_worker():
        return "logit attribution requires Suffice's --worker-cls, on a CPU or a CUDA-like device"
    incompatible_features = {
        "pipeline parallelism": args.pipeline_parallel_size > 1,
        "prefill context parallelism": args.prefill_context_parallel_size > 1,
        "microbatching": args.enable_dbo or args.ubatch_size > 1,
        "batch-sharded sampling": getattr(args, "enable_batch_sharded_sampling", False),
    }
    for feature, is_enabled in incompatible_features.items():
        if is_enabled:
            return f"with {feature}, no worker runs a complete step for the whole batch"
    return None
