"""Runs the choices of one request through the state machine, and reports their results."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from vllm import RequestOutput
from vllm.sampling_params import RequestOutputKind

from suffice_engine.core.probes import find_forced_answers
from suffice_engine.core.result import ChoiceResult, Outcome, Reason
from suffice_engine.core.state_machine import ChoiceStateMachine
from suffice_engine.runtime.calibration_audit import CalibrationAudit
from suffice_engine.vllm.frontend.generation import ChoiceGenerator
from suffice_engine.vllm.frontend.outputs import ChoiceOutput, OutputMerger
from suffice_engine.vllm.frontend.request_context import RequestContext, UsageObserver
from suffice_engine.vllm.frontend.request_metrics import record_finished_request

_running_tasks: set[asyncio.Task[None]] = set()
"""Keeps a task alive while its audit outlasts the response."""


@dataclass
class ChoiceRunner:
    request: RequestContext
    observer: UsageObserver
    no_probe_reason: Reason | None
    first_result_index: int
    calibrate: Callable[[int, CalibrationAudit | None, bool], Awaitable[None]] | None = None
    """`OnlineCalibrator.finish_response`, bound to the request."""

    def generate(
        self, machines: Sequence[ChoiceStateMachine], generators: Sequence[ChoiceGenerator]
    ) -> AsyncGenerator[RequestOutput]:
        is_streamed = generators[0].params.output_kind is RequestOutputKind.DELTA
        merger = OutputMerger(generators[0].request_id, is_streamed)
        choices = [
            ChoiceOutput(index, machine, generators[index], merger.notify)
            for index, machine in enumerate(machines)
        ]

        def start_task(choice: ChoiceOutput) -> asyncio.Task[None]:
            # An eager start enters the task's `try` block before it can be cancelled.
            coroutine = self._run_choice(choice, merger, len(choices))
            task = asyncio.eager_task_factory(asyncio.get_running_loop(), coroutine)
            _running_tasks.add(task)
            task.add_done_callback(_running_tasks.discard)
            return task

        return merger.iterate_outputs(choices, start_task)

    async def _run_choice(
        self, choice: ChoiceOutput, merger: OutputMerger, choice_count: int
    ) -> None:
        backend, driver = choice.generator.backend, choice.driver
        backend.running_choice_count += 1
        try:
            choice.set_finish(await driver.run())
            record_finished_request(choice, choice_count)
        except Exception as error:
            merger.set_error(error)
        finally:
            backend.running_choice_count -= 1
            result = self._build_result(choice)
            self.request.finish_choice(self.first_result_index + choice.index, result)
            self.observer.record_choice(self.request, result)
            if driver.audit:
                audit_result = await driver.audit.wait_for_result()
                self.observer.record_audit(self.request, result, audit_result)
        if self.calibrate and choice.index == 0 and result.reasoning_token_count:
            await self._calibrate(choice, result)

    async def _calibrate(self, choice: ChoiceOutput, result: ChoiceResult) -> None:
        assert self.calibrate is not None
        generator, machine = choice.generator, choice.driver.machine
        audit, adapter = None, generator.backend.tokenizer_adapter
        has_answer = result.answer_token_count and choice.finish and choice.finish.reason == "stop"
        if has_answer and not result.is_stopped:
            audit = CalibrationAudit(
                machine, generator, adapter, lambda: generator.fork_recomputed_token_count
            )
        await asyncio.sleep(0)  # The response is sent first.
        await self.calibrate(len(machine.tokens), audit, machine.config.is_audited)
        if audit and audit.generated_token_count:
            self.observer.record_calibration_audit(self.request, audit.generated_token_count)

    def _build_result(self, choice: ChoiceOutput) -> ChoiceResult:
        generator, machine = choice.generator, choice.driver.machine
        result = replace(
            choice.driver.build_result(),
            recomputed_token_count=generator.recomputed_token_count,
            sample_key=compute_sample_key(generator),
            draft_skip_reason=machine.draft_skip_reason or self.request.plan.draft_skip_reason,
        )
        if generator.inline:  # The engine forced these answers inside the reasoning.
            observations = find_forced_answers(
                machine.tokens[: machine.scanner.answer_start],
                generator.inline.cue,
                generator.backend.tokenizer_adapter,
            )
            result = replace(result, observations=observations)
            if result.outcome is Outcome.NATURAL and observations and observations[-1].closed:
                return replace(
                    result, outcome=Outcome.STOPPED, reason=Reason.CIRCUIT, is_stopped=True
                )
        if self.no_probe_reason and result.reason in (Reason.NATURAL, Reason.NOT_REASONING):
            return replace(result, reason=self.no_probe_reason)
        return result


def compute_sample_key(generator: ChoiceGenerator) -> int | None:
    """Return a hash of a seeded or greedy request, or None if it is sampled at random."""
    params = generator.params
    if params.temperature and params.seed is None:
        return None
    seed = params.seed if params.temperature else 0
    return hash((seed, *generator.prompt["prompt_token_ids"]))
