"""One vLLM request of a choice."""

import asyncio
import time
import uuid
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from vllm import RequestOutput, SamplingParams
from vllm.v1.engine.output_processor import RequestOutputCollector

from suffice_engine.circuit.statement import extract_attributions, has_attribution_flag
from suffice_engine.core.events import Finish
from suffice_engine.runtime.backend import Chunk
from suffice_engine.vllm.frontend.stop_strings import StopStringMatcher
from suffice_engine.vllm.patches.output_collector import redirect_outputs
from suffice_engine.vllm.roles import Role

if TYPE_CHECKING:
    from suffice_engine.vllm.frontend.generation import ChoiceGenerator


class EngineStream:
    def __init__(
        self,
        generator: "ChoiceGenerator",
        role: Role,
        prompt: Mapping[str, Any],
        params: SamplingParams,
        shared_length: int,
        stop_string_matcher: StopStringMatcher | None,
    ) -> None:
        """The first `shared_length` tokens of `prompt` are expected to be in the KV cache."""
        self.role = role
        self.first_output: RequestOutput | None = None
        self.last_output: RequestOutput | None = None
        self.start_time = time.monotonic()
        self._generator = generator
        self._llm = generator.backend.llm
        self.engine_index: int = self._llm.engine_core.engine_ranks_managed[0]
        self._request_id = f"{generator.request_id}-{role}-{uuid.uuid4().hex[:12]}"
        self._prompt = prompt
        self._params = params
        self._shared_length = shared_length
        self._stop_string_matcher = stop_string_matcher
        self._converts_logprobs = role is Role.PROBE or has_attribution_flag(params)
        self._collector: RequestOutputCollector | None = None
        self._truncated_token_count = 0

    @property
    def recomputed_token_count(self) -> int:
        if self.first_output is None:
            return 0
        return max(0, self._shared_length - (self.first_output.num_cached_tokens or 0))

    @property
    def is_cache_miss(self) -> bool:
        return self.recomputed_token_count > self._llm.vllm_config.cache_config.block_size

    def set_data_parallel_rank(self, rank: int) -> None:
        """Record the engine that received this request, so that child requests go there too."""
        self.engine_index = self._llm.engine_core.engine_ranks_managed[rank]
        self._generator.options = {**self._generator.options, "data_parallel_rank": rank}

    async def submit(self) -> None:
        options = dict(self._generator.options)
        if self.role is not Role.REASONING:
            options["reasoning_ended"] = True  # Otherwise a grammar is silently not applied.
        self._generator.backend.streams[self._request_id] = self
        self._collector = await self._llm.add_request(
            self._request_id, self._prompt, self._params, **options
        )

    async def consume(self, handle_chunk: Callable[[Chunk], bool]) -> None:
        """Call `handle_chunk` directly from vLLM's output handler, which saves a task switch."""
        assert self._collector
        completion: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def handle_output(output: RequestOutput | Exception) -> None:
            if completion.done():  # Buffer it for the next call.
                RequestOutputCollector.put(self._collector, output)
                return
            try:
                if isinstance(output, Exception):
                    raise output
                chunk = self._convert_output(output)
                if handle_chunk(chunk) or chunk.finish:
                    completion.set_result(None)
            except Exception as error:  # It would otherwise end the output handler of all requests.
                completion.set_exception(error)

        if buffered_output := self._collector.get_nowait():
            handle_output(buffered_output)
        with redirect_outputs(self._collector, handle_output):
            await completion

    async def close(self) -> int:
        if self._generator.backend.streams.get(self._request_id) is None:
            return 0
        unconsumed_count = self._truncated_token_count
        try:
            is_finished = self.last_output is not None and self.last_output.finished
            if not is_finished and not self._llm.errored:
                await self._llm.abort(self._request_id)
                if self._collector and (output := self._collector.get_nowait()):
                    completion = output.outputs[0]
                    # The step in progress at an abort generates a token that is never returned.
                    was_aborted = completion.finish_reason == "abort"
                    unconsumed_count += len(completion.token_ids) + was_aborted
        finally:
            del self._generator.backend.streams[self._request_id]
            self._generator.record_closed_stream(self)
        return unconsumed_count

    def _convert_output(self, output: RequestOutput) -> Chunk:
        self.last_output = output
        if self.first_output is None:
            self.first_output = output
        completion = output.outputs[0]
        chunk = Chunk(completion.token_ids, None, completion.logprobs)
        if reason := completion.finish_reason:
            has_stop_token = reason == "stop" and bool(completion.token_ids)
            chunk.finish = Finish(reason, completion.stop_reason, has_stop_token)
        if self._converts_logprobs:
            self._separate_attributions(chunk)
        elif self.role is Role.DRAFT:
            self._separate_top_logprobs(chunk)
        if self._stop_string_matcher:
            self._truncated_token_count += self._stop_string_matcher.truncate_chunk(chunk)
        return chunk

    def _separate_top_logprobs(self, chunk: Chunk) -> None:
        """Leave in `chunk.logprobs` only the entries that the client requested."""
        chunk.top_logprobs = _extract_logprob_values(chunk)
        count = self._generator.params.logprobs
        if count is None:
            chunk.logprobs = None
        elif count >= 0:
            chunk.logprobs = [
                {key: entry for key, entry in step.items() if key == token or entry.rank <= count}
                for token, step in zip(chunk.tokens, chunk.logprobs or (), strict=True)
            ]

    def _separate_attributions(self, chunk: Chunk) -> None:
        """Attributions arrive among the log-probabilities, under negative token ids."""
        steps = _extract_logprob_values(chunk)
        if has_attribution_flag(self._params):
            chunk.attributions = list(map(extract_attributions, steps))
            steps = [
                {token: logprob for token, logprob in step.items() if token >= 0} for step in steps
            ]
        chunk.logprobs = steps if self.role is Role.PROBE else None


def _extract_logprob_values(chunk: Chunk) -> list[dict[int, float]]:
    return [
        {token: entry.logprob for token, entry in step.items()} for step in chunk.logprobs or ()
    ]
