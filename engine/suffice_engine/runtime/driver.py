"""Performs the state machine's actions on a backend."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from suffice_engine.core.drafts import DraftRejection, DraftResult
from suffice_engine.core.events import (
    AcceptDraft,
    Action,
    DraftCompleted,
    EmitTokens,
    Event,
    Finish,
    FinishChoice,
    ProbeCompleted,
    RestartGeneration,
    RunDraft,
    RunProbe,
    StartAudit,
    TokensGenerated,
)
from suffice_engine.core.probes import Observation
from suffice_engine.core.reasoning_format import TokenizerAdapter
from suffice_engine.core.result import ChoiceResult
from suffice_engine.core.state_machine import ChoiceStateMachine
from suffice_engine.runtime.audit import Audit
from suffice_engine.runtime.backend import Backend, Chunk, Stream
from suffice_engine.runtime.drafts import DraftOutput, run_draft
from suffice_engine.runtime.forks import run_probe

logger = logging.getLogger(__name__)


class ChoiceDriver:
    def __init__(
        self,
        machine: ChoiceStateMachine,
        backend: Backend,
        tokenizer_adapter: TokenizerAdapter,
        on_emit: Callable[[int], None],
    ) -> None:
        """`on_emit(end)` is called when `machine.tokens[:end]` may be delivered."""
        self.machine = machine
        self.logprobs: list[Mapping[int, Any] | None] = []
        """Parallel to `machine.tokens` if the client requested them. Forced tokens have None."""
        self.audit: Audit | None = None
        self._backend = backend
        self._tokenizer_adapter = tokenizer_adapter
        self._on_emit = on_emit
        self._streams: list[Stream] = []
        """The open reasoning or answer requests. There are two only during a restart."""
        self._pending_action: Action | None = None
        self._last_draft = DraftOutput(())
        self.accepted_draft_token_count = 0
        self._unconsumed_token_count = 0
        self._attributions: dict[int, Mapping[str, float]] = {}

    async def run(self) -> Finish:
        """Generate the choice. On return, all of `machine.tokens` may be delivered."""
        try:
            await self._open_stream(self._backend.create_reasoning_stream(self.machine.tokens))
            while True:
                action, self._pending_action = self._pending_action, None
                match action:
                    case None:
                        await self._streams[-1].consume(self._handle_chunk)
                    case RunProbe():
                        self._dispatch(ProbeCompleted(await self._run_probe(action)))
                    case RunDraft():
                        self._dispatch(DraftCompleted(await self._run_draft(action)))
                    case AcceptDraft():
                        self._accept_draft(action)
                    case RestartGeneration():
                        await self._restart_generation(action)
                    case FinishChoice():
                        return action.finish
        finally:
            if self.audit and self.machine.finish is None:
                self.audit.cancel()
            while self._streams:
                self._unconsumed_token_count += await self._streams.pop().close()

    def build_result(self) -> ChoiceResult:
        result, spans = self.machine.build_result(), self.machine.scanner.reasoning_spans
        return replace(
            result,
            discarded_token_count=result.discarded_token_count + self._unconsumed_token_count,
            audit_token_count=self.audit.generated_token_count if self.audit else 0,
            attributions={
                position: attributions
                for position, attributions in self._attributions.items()
                if any(span.start < position <= span.stop for span in spans)
            },
        )

    def _handle_chunk(self, chunk: Chunk) -> bool:
        if chunk.logprobs:
            self.logprobs += [None] * (len(self.machine.tokens) - len(self.logprobs))
            self.logprobs += chunk.logprobs
        if chunk.attributions:
            self._store_line_attributions(chunk)
        return self._dispatch(chunk)

    def _dispatch(self, event: Event) -> bool:
        """Step the machine and perform its synchronous actions. Return whether one is pending."""
        for action in self.machine.step(event):
            if isinstance(action, EmitTokens):
                self._on_emit(action.end)
            elif isinstance(action, StartAudit):
                draft = self._last_draft
                tokens = [*draft.forced_tokens, *draft.tokens] if action.uses_draft else []
                self.audit = Audit(
                    action, self.machine, self._backend, self._tokenizer_adapter, tokens
                )
            else:
                self._pending_action = action
        return self._pending_action is not None

    def _store_line_attributions(self, chunk: Chunk) -> None:
        tokens, token_texts = self.machine.tokens, self._tokenizer_adapter.token_texts
        previous_tokens = [tokens[-1] if tokens else None, *chunk.tokens]
        for index, attributions in enumerate(chunk.attributions or ()):
            token = previous_tokens[index]
            if attributions and token is not None and token_texts[token].endswith("\n"):
                self._attributions[len(tokens) + index] = attributions

    async def _run_probe(self, action: RunProbe) -> Observation:
        prefix = self.machine.tokens[: action.position]
        try:
            return await run_probe(self._backend, self._tokenizer_adapter, prefix, action.probe)
        except Exception as error:
            # The message may quote the prompt, so only the type is logged.
            logger.warning("A probe failed with %s; reasoning continues.", type(error).__name__)
            return Observation(action.position, failed=True)

    async def _run_draft(self, action: RunDraft) -> DraftResult:
        prefix = self.machine.tokens[: action.position]
        try:
            result, self._last_draft = await run_draft(
                self._backend, self._tokenizer_adapter, prefix, action.forced_text, action.draft
            )
        except Exception as error:
            logger.warning("A draft failed with %s; reasoning continues.", type(error).__name__)
            return DraftResult(action.position, action.draft.answer_format, DraftRejection.FAILED)
        return result

    def _accept_draft(self, action: AcceptDraft) -> None:
        self._truncate(action.position)
        draft = self._last_draft
        self.accepted_draft_token_count = len(draft.tokens)
        self._dispatch(TokensGenerated(draft.forced_tokens))
        self._handle_chunk(Chunk(draft.tokens, draft.finish, draft.logprobs))

    def _truncate(self, end: int) -> None:
        del self.logprobs[end:]
        self._attributions = {
            position: attributions
            for position, attributions in self._attributions.items()
            if position <= end
        }

    async def _restart_generation(self, action: RestartGeneration) -> None:
        self._truncate(action.position)
        forced_tokens = self._tokenizer_adapter.encode(action.forced_text)
        if not action.is_final:
            # The parent is aborted afterwards, so that its KV blocks are not evicted in between.
            await self._open_stream(
                self._backend.create_answer_stream(
                    self.machine.tokens, forced_tokens, action.min_tokens
                )
            )
        self._unconsumed_token_count += await self._streams.pop(0).close()
        self._dispatch(TokensGenerated(forced_tokens, Finish("stop") if action.is_final else None))

    async def _open_stream(self, stream: Stream) -> None:
        self._streams.append(stream)
        await stream.submit()
