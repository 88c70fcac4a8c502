"""Identifies the requests that Suffice cannot probe, or cannot modify at all."""

from collections.abc import Mapping
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from suffice_engine.core.result import Reason
from suffice_engine.core.scanner import Phase
from suffice_engine.vllm.frontend.generation import VllmBackend


def get_bypass_reason(
    backend: VllmBackend,
    prompt: Mapping[str, Any],
    params: SamplingParams,
    options: Mapping[str, Any],
    phase: Phase,
) -> Reason | None:
    """Return why the request must be passed through to vLLM, or None."""
    config, delimiters = backend.llm.vllm_config, backend.tokenizer_adapter.delimiters
    if prompt["type"] not in ("token", "multimodal"):
        return Reason.PROMPT_EMBEDS
    if phase is Phase.ANSWERING:
        return Reason.NOT_REASONING
    if params.max_tokens is None or params.max_tokens <= 1:
        return Reason.ONE_TOKEN
    if params.extra_args and params.extra_args.get("kv_transfer_params"):
        return Reason.KV_TRANSFER
    if params.structured_outputs and (
        delimiters.is_harmony
        or config.structured_outputs_config.enable_in_reasoning
        or options.get("reasoning_ended")
    ):
        return Reason.GRAMMAR_COVERS_REASONING
    end_token = backend.tokenizer_adapter.encode(delimiters.end)[-1]
    if any(delimiters.end in stop for stop in params.stop) or end_token in params.stop_token_ids:
        return Reason.STOPS_AT_DELIMITER
    if (
        params.output_kind is RequestOutputKind.CUMULATIVE
        or params.trace_decode_token_ids
        or config.aux_output_config.enable_return_routed_experts
        or config.model_config.return_sampling_mask
    ):
        return Reason.PER_TOKEN_OUTPUTS
    return None


def get_no_probe_reason(
    backend: VllmBackend, prompt: Mapping[str, Any], has_tools: bool
) -> Reason | None:
    """Return why the request gets limits and safeguards but no probes, or None."""
    if prompt["type"] == "multimodal":
        return Reason.MULTIMODAL
    if has_tools and backend.tokenizer_adapter.delimiters.is_harmony:
        return Reason.TOOLS  # A probe selects the final channel, which excludes a tool call.
    return None
