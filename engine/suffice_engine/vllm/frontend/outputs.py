"""Merges the engine requests of a choice into the outputs of one vLLM request."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence

from vllm import CompletionOutput, RequestOutput, SamplingParams
from vllm.logprobs import Logprob
from vllm.sampling_params import RequestOutputKind

from suffice_engine.core.events import Finish
from suffice_engine.core.state_machine import ChoiceStateMachine
from suffice_engine.runtime.driver import ChoiceDriver
from suffice_engine.vllm.frontend.generation import ChoiceGenerator
from suffice_engine.vllm.frontend.stop_strings import create_detokenizer

_MAX_DELTA_TOKENS = 8
"""Held-back tokens are streamed in small deltas, which is what vLLM's parsers are tested on."""
_UNSTREAMED_BATCH_TOKENS = 256


class ChoiceOutput:
    """Detokenizes the tokens that a driver has emitted."""

    def __init__(
        self,
        index: int,
        machine: ChoiceStateMachine,
        generator: ChoiceGenerator,
        notify: Callable[[], None],
    ) -> None:
        """`notify` is called when there is output to read."""
        self.index = index
        self.generator = generator
        self.driver = ChoiceDriver(
            machine, generator, generator.backend.tokenizer_adapter, self._set_emitted_count
        )
        self.finish: Finish | None = None
        self.has_output = False
        self._notify = notify
        self._tokens = machine.tokens
        self._emitted_count = self._read_count = 0
        params: SamplingParams = generator.params
        self._is_streamed = params.output_kind is RequestOutputKind.DELTA
        self._min_batch = 1 if self._is_streamed else _UNSTREAMED_BATCH_TOKENS
        self._max_batch = _MAX_DELTA_TOKENS if self._is_streamed else machine.config.max_tokens
        self._logprobs: list[dict[int, Logprob]] | None = None if params.logprobs is None else []
        self._cumulative_logprob: float | None = None
        tokenizer = generator.backend.llm.renderer.tokenizer if params.detokenize else None
        self._detokenizer = create_detokenizer(
            tokenizer, params, generator.prompt["prompt_token_ids"]
        )

    def set_finish(self, finish: Finish) -> None:
        self.finish, self._emitted_count, self.has_output = finish, len(self._tokens), True
        self._notify()

    def read_output(self) -> CompletionOutput | None:
        """Return the next delta. An unstreamed choice returns None until its only output."""
        start = self._read_count
        self._read_count = end = min(self._emitted_count, start + self._max_batch)
        self.has_output = end < self._emitted_count
        finish = None if self.has_output else self.finish
        tokens, detokenizer = self._tokens[start:end], self._detokenizer
        if finish and isinstance(finish.stop_reason, str):
            detokenizer.min_tokens = end - 1  # The stop string ends in the last token.
        detokenizer.update(tokens, finish is not None and finish.ends_with_stop_token)
        logprobs = None if self._logprobs is None else self._read_logprobs(start, end)
        if not self._is_streamed:
            if not finish:
                return None
            tokens, logprobs = self._tokens, self._logprobs
        text = detokenizer.get_next_output_text(finish is not None, self._is_streamed)
        output = CompletionOutput(self.index, text, tokens, self._cumulative_logprob, logprobs)
        if finish:
            output.finish_reason, output.stop_reason = finish.reason, finish.stop_reason
            if last_output := self.generator.streams[-1].last_output:
                output.spec_decode_metrics = last_output.outputs[0].spec_decode_metrics
        return output

    def _set_emitted_count(self, count: int) -> None:
        self._emitted_count = count
        if not self.has_output and count - self._read_count >= self._min_batch:
            self.has_output = True
            self._notify()

    def _read_logprobs(self, start: int, end: int) -> list[dict[int, Logprob]]:
        """A forced token has log-probability 0."""
        token_texts = self.generator.backend.tokenizer_adapter.token_texts
        steps, logprobs = self.driver.logprobs, []
        for index, token in enumerate(self._tokens[start:end], start):
            step = steps[index] if index < len(steps) else None
            logprobs.append(dict(step or {token: Logprob(0.0, 1, token_texts[token])}))
            self._cumulative_logprob = (self._cumulative_logprob or 0) + logprobs[-1][token].logprob
        if not self._is_streamed and self._logprobs is not None:
            self._logprobs += logprobs
        return logprobs


class OutputMerger:
    """Lets choices run ahead of the reader, so that a slow client never delays a stop."""

    def __init__(self, request_id: str, is_streamed: bool) -> None:
        self._request_id = request_id
        self._is_streamed = is_streamed
        self._create_future = asyncio.get_running_loop().create_future
        self._wakeup: asyncio.Future[None] = self._create_future()
        self._error: BaseException | None = None

    def notify(self) -> None:
        if not self._wakeup.done():
            self._wakeup.set_result(None)

    def set_error(self, error: BaseException) -> None:
        self._error = self._error or error
        self.notify()

    async def iterate_outputs(
        self,
        choices: Sequence[ChoiceOutput],
        start_task: Callable[[ChoiceOutput], asyncio.Task[None]],
    ) -> AsyncGenerator[RequestOutput]:
        """Start one task per choice, and cancel the unfinished ones when the reader leaves."""
        tasks = list(map(start_task, choices))
        final_outputs: list[CompletionOutput] = []
        is_finished = False
        try:
            while not is_finished:
                await self._wakeup
                self._wakeup = self._create_future()
                for choice in choices:
                    while choice.has_output:
                        output = choice.read_output()
                        if output and output.finish_reason:
                            final_outputs.append(output)
                            is_finished = len(final_outputs) == len(choices)
                        if self._is_streamed:
                            yield self._wrap_outputs(choice, [output], is_finished)
                        elif is_finished:
                            final_outputs.sort(key=lambda output: output.index)
                            yield self._wrap_outputs(choice, final_outputs, is_finished)
                if self._error:
                    raise self._error
        finally:
            for choice, task in zip(choices, tasks, strict=True):
                if choice.finish is None:
                    task.cancel()

    def _wrap_outputs(
        self, choice: ChoiceOutput, outputs: list[CompletionOutput], is_finished: bool
    ) -> RequestOutput:
        # The first engine output has the client's prompt and its cache hits. It is copied through
        # __dict__ because this runs once per token, and copy.copy is several times slower.
        request_output = object.__new__(RequestOutput)
        request_output.__dict__ = choice.generator.streams[0].first_output.__dict__.copy()
        request_output.request_id, request_output.finished = self._request_id, is_finished
        request_output.outputs = outputs
        return request_output
