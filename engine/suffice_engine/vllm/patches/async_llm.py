"""Makes AsyncLLM treat the engine requests of one choice as a single request."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from http import HTTPStatus

from vllm import RequestOutput
from vllm.exceptions import GracefulHTTPError
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import RequestState
from vllm.v1.metrics.stats import IterationStats

from suffice_engine.vllm.frontend.generation import VllmBackend
from suffice_engine.vllm.patches.base import check_attribute, replace_attribute
from suffice_engine.vllm.roles import Role

GenerateFunction = Callable[..., AsyncGenerator[RequestOutput]]

_DRAIN_POLL_SECONDS = 0.05


def replace_generate(llm: AsyncLLM, generate: GenerateFunction) -> GenerateFunction:
    """Install `generate` on `llm`, and return the original method."""
    original_generate = llm.generate
    replace_attribute(llm, "generate", generate, ("prompt", "sampling_params", "request_id"))
    return original_generate


def install_patches(backend: VllmBackend) -> None:
    _patch_request_metrics(backend)
    _patch_admission(backend)
    _patch_data_parallel_routing(backend)
    _patch_shutdown(backend)


def _patch_request_metrics(backend: VllmBackend) -> None:
    """Exclude probes and audits from vLLM's request metrics, and count an answer's tokens."""
    processor = backend.llm.output_processor
    output_parameters = ("req_state", "engine_core_output", "engine_core_timestamp")
    check_attribute(processor, "_update_stats_from_output", output_parameters)
    check_attribute(processor, "_update_stats_from_finished", ("req_state", "finish_reason"))
    record_output = processor._update_stats_from_output
    record_finished = processor._update_stats_from_finished

    def update_stats_from_output(
        state: RequestState,
        output: EngineCoreOutput,
        timestamp: float,
        iteration_stats: IterationStats | None,
    ) -> None:
        stream = backend.streams.get(state.external_req_id)
        if stream is None or stream.role is Role.REASONING:
            record_output(state, output, timestamp, iteration_stats)
        elif stream.role is Role.ANSWER and iteration_stats:
            iteration_stats.num_generation_tokens += len(output.new_token_ids)
            if state.stats.last_token_ts:
                latency = timestamp - state.stats.last_token_ts
                iteration_stats.inter_token_latencies_iter.append(latency)
            state.stats.last_token_ts = timestamp

    def update_stats_from_finished(
        state: RequestState,
        finish_reason: FinishReason | None,
        iteration_stats: IterationStats | None,
    ) -> None:
        if state.external_req_id in backend.streams:
            processor.lora_states.request_finished(state.request_id, state.lora_name)
        else:
            record_finished(state, finish_reason, iteration_stats)

    processor._update_stats_from_output = update_stats_from_output
    processor._update_stats_from_finished = update_stats_from_finished


def _patch_admission(backend: VllmBackend) -> None:
    """A full queue may reject a new request, but never a child of one that was admitted."""
    check_attribute(backend.llm, "check_admission", ("n", "request_id"))
    check_queue = backend.llm.check_admission

    def check_admission(n: int = 1, request_id: str | None = None) -> None:
        streams = backend.streams
        # vLLM may have appended a random suffix to the id.
        stream = request_id and streams.get(request_id, streams.get(request_id.rpartition("-")[0]))
        if not stream or stream.role is Role.REASONING:
            if backend.is_draining:
                message = "The server is shutting down."
                raise GracefulHTTPError(message, HTTPStatus.SERVICE_UNAVAILABLE)
            check_queue(n, request_id)

    backend.llm.check_admission = check_admission


def _patch_data_parallel_routing(backend: VllmBackend) -> None:
    """Record the rank that vLLM's load balancer picks, because it holds the choice's KV cache."""
    client = backend.llm.engine_core
    if not hasattr(client, "reqs_in_flight"):  # Only the load-balancing client has it.
        return
    check_attribute(client, "get_core_engine_for_request", ("request",))
    select_engine = client.get_core_engine_for_request

    def get_core_engine_for_request(request: EngineCoreRequest) -> bytes:
        engine = select_engine(request)
        if stream := backend.streams.get(request.external_req_id):
            stream.set_data_parallel_rank(client.core_engines.index(engine))
        return engine

    client.get_core_engine_for_request = get_core_engine_for_request


def _patch_shutdown(backend: VllmBackend) -> None:
    """A draining engine core rejects child requests, so it is signalled after all choices end."""
    check_attribute(backend.llm, "shutdown", ("timeout",))
    shut_down_engine = backend.llm.shutdown

    def shutdown(timeout: float | None = None) -> None:
        # On a signal vLLM calls this from another thread, while responses continue.
        if timeout and asyncio._get_running_loop() is None:
            backend.is_draining = True
            deadline = time.monotonic() + timeout
            while backend.running_choice_count and time.monotonic() < deadline:
                time.sleep(_DRAIN_POLL_SECONDS)
            timeout = max(deadline - time.monotonic(), 0)
        shut_down_engine(timeout=timeout)

    backend.llm.shutdown = shutdown
