"""Generates one full-length response, within a recording's length limits."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from suffice_analysis.recording.store import SamplingSettings
from suffice_engine.core.reasoning_format import TokenizerAdapter
from suffice_engine.core.scanner import Phase, Scanner
from suffice_engine.core.state_machine import ChoiceConfig, ChoiceStateMachine
from suffice_engine.policies.base import Policy
from suffice_engine.runtime.backend import Backend
from suffice_engine.runtime.driver import ChoiceDriver
from suffice_engine.runtime.forks import check_finish


class GeneratedResponse(NamedTuple):
    tokens: list[int]
    answer_start: int
    """`len(tokens)` if the response has no answer."""


class _AnswerLimitReached(Exception):
    """Makes the driver abort its request. The limit depends on where the reasoning ends, so it
    cannot be a parameter of that request.
    """


async def generate_response(
    backend: Backend,
    tokenizer_adapter: TokenizerAdapter,
    settings: SamplingSettings,
    initial_phase: Phase,
    prefix: Sequence[int],
    on_progress: Callable[[Sequence[int], int], None],
) -> GeneratedResponse:
    """Continue the output `prefix` to its end, with no policy and none of the server's safeguards.

    `on_progress(tokens, end)` is called when `tokens[:end]` can no longer change.
    """
    scanner = Scanner(tokenizer_adapter.delimiters, tokenizer_adapter.token_texts, initial_phase)
    config = ChoiceConfig(Policy(), reasoning_budget=settings.max_reasoning_tokens)
    machine = ChoiceStateMachine(
        config, scanner, lambda text: len(tokenizer_adapter.encode(text)), prefix
    )

    def handle_emit(end: int) -> None:
        answer_start = scanner.answer_start
        if answer_start is not None and end - answer_start >= settings.max_answer_tokens:
            raise _AnswerLimitReached
        on_progress(machine.tokens, end)

    with suppress(_AnswerLimitReached):
        check_finish(await ChoiceDriver(machine, backend, tokenizer_adapter, handle_emit).run())
    answer_start = len(machine.tokens) if scanner.answer_start is None else scanner.answer_start
    tokens = machine.tokens[: answer_start + settings.max_answer_tokens]
    return GeneratedResponse(tokens, answer_start)
