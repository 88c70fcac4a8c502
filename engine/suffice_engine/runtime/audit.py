"""Generates, beside a full-length response, the answer that a stop would have given."""

import asyncio
import logging
from collections.abc import Sequence

from suffice_engine.answers.registry import get_answer_format
from suffice_engine.core.events import StartAudit
from suffice_engine.core.limits import estimate_discarded_tokens
from suffice_engine.core.reasoning_format import TokenizerAdapter
from suffice_engine.core.result import AuditResult
from suffice_engine.core.state_machine import ChoiceStateMachine
from suffice_engine.runtime.backend import Backend
from suffice_engine.runtime.forks import collect_tokens

logger = logging.getLogger(__name__)


class Audit:
    """Runs in its own task, so the response never waits for it."""

    def __init__(
        self,
        action: StartAudit,
        machine: ChoiceStateMachine,
        backend: Backend,
        tokenizer_adapter: TokenizerAdapter,
        draft_tokens: Sequence[int] = (),
    ) -> None:
        self.tokens = [*tokenizer_adapter.encode(action.forced_text), *draft_tokens]
        """The forced tokens and the answer so far."""
        self._action = action
        self._machine = machine
        self._tokenizer_adapter = tokenizer_adapter
        prefix = machine.tokens[: action.position]
        self._task = asyncio.create_task(self._generate_answer(backend, prefix))

    @property
    def generated_token_count(self) -> int:
        is_forced = self._action.is_final and not self._action.uses_draft
        return 0 if is_forced else len(self.tokens)

    def cancel(self) -> None:
        self._task.cancel()

    async def wait_for_result(self) -> AuditResult:
        """Call this after the response has ended. A failed response cancels the audit."""
        machine, position = self._machine, self._action.position
        is_response_complete = machine.finish is not None and not machine.finish.is_failure
        if not is_response_complete:
            self.cancel()
        (is_answer_complete,) = await asyncio.gather(self._task, return_exceptions=True)
        if not is_response_complete or is_answer_complete is not True:
            return AuditResult(self.generated_token_count)
        stopped_token_count = position + len(self.tokens)
        if machine.config.is_shadow:  # Applied stops count their discarded tokens themselves.
            stopped_token_count += estimate_discarded_tokens(position, machine.observations)
        decode, answer_start = self._tokenizer_adapter.decode, machine.scanner.answer_start
        baseline_text = "" if answer_start is None else decode(machine.tokens[answer_start:])
        forced_end = self._tokenizer_adapter.delimiters.forced_end
        stopped_text = decode(self.tokens).partition(forced_end)[2]
        answer_format = get_answer_format(machine.config.answer_format)
        return AuditResult(
            self.generated_token_count,
            is_complete=True,
            baseline_token_count=len(machine.tokens),
            stopped_token_count=stopped_token_count,
            is_same_answer=answer_format.compare_responses(baseline_text, stopped_text),
        )

    async def _generate_answer(self, backend: Backend, prefix: Sequence[int]) -> bool:
        """Return whether the answer is complete."""
        if self._action.is_final:
            return True
        try:
            stream = backend.create_answer_stream(prefix, self.tokens.copy(), is_audit=True)
            await collect_tokens(stream, self.tokens)
        except Exception as error:
            logger.warning("An audit failed with %s.", type(error).__name__)
            return False
        return True
