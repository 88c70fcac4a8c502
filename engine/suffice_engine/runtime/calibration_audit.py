"""Evaluates several policies on a finished, full-length response, with forks of its reasoning."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from suffice_engine.answers.registry import get_answer_format
from suffice_engine.calibration.workload import ArmOutcome
from suffice_engine.core.drafts import DraftResult
from suffice_engine.core.events import (
    AcceptDraft,
    DraftCompleted,
    ProbeCompleted,
    RestartGeneration,
    RunDraft,
    RunProbe,
    TokensGenerated,
)
from suffice_engine.core.probes import Observation, Probe
from suffice_engine.core.reasoning_format import TokenizerAdapter
from suffice_engine.core.replay import DraftSample, count_discarded_tokens
from suffice_engine.core.result import count_probe_tokens
from suffice_engine.core.state_machine import ChoiceStateMachine
from suffice_engine.core.stop import StopCriterion
from suffice_engine.runtime.backend import Backend, Chunk
from suffice_engine.runtime.drafts import run_draft
from suffice_engine.runtime.forks import check_finish, run_probe, run_stream

MAX_ANSWER_TOKENS = 2048
"""A longer answer after a stop is aborted, and compared as it is."""


class CalibrationAudit:
    """Each fork is generated once, and shared by all policies that need it."""

    def __init__(
        self,
        response: ChoiceStateMachine,
        backend: Backend,
        tokenizer_adapter: TokenizerAdapter,
        get_recomputed_token_count: Callable[[], int],
    ) -> None:
        self.generated_token_count = 0
        self._response = response
        self._backend = backend
        self._adapter = tokenizer_adapter
        self._get_recomputed_token_count = get_recomputed_token_count
        self._observations: dict[tuple[int, Probe], Observation] = {}
        self._drafts: dict[tuple[int, str], DraftSample] = {}
        self._answers: dict[tuple[int, str], Sequence[int]] = {}

    async def run(self, criteria: Mapping[str, StopCriterion]) -> dict[str, ArmOutcome]:
        """`criteria` is in order of increasing risk."""
        initial_recomputed_count = self._get_recomputed_token_count()
        # A draft under looser conditions is aborted later, so it also decides the stricter ones.
        results = {arm: await self._evaluate(criteria[arm]) for arm in reversed(list(criteria))}
        recomputed_count = self._get_recomputed_token_count() - initial_recomputed_count
        self.generated_token_count += recomputed_count
        fork_count = len(self._observations) + len(self._drafts) + len(self._answers)
        mean_recomputed_count = recomputed_count / max(1, fork_count)
        return {
            arm: replace(
                outcome,
                total_token_count=outcome.total_token_count + round(count * mean_recomputed_count),
            )
            for arm, (outcome, count) in results.items()
        }

    async def _evaluate(self, criterion: StopCriterion) -> tuple[ArmOutcome, int]:
        """Return the outcome of `criterion`, and the number of its forks."""
        response, adapter = self._response, self._adapter
        config = replace(
            response.config,
            criterion=criterion,
            is_shadow=False,
            is_audited=False,
            ensures_answer=False,
        )
        machine = ChoiceStateMachine(
            config, copy.copy(response.scanner), lambda text: len(adapter.encode(text))
        )
        action = machine.step(TokensGenerated(response.tokens, response.finish))[-1]
        while isinstance(action, RunProbe | RunDraft):
            if isinstance(action, RunProbe):
                action = machine.step(ProbeCompleted(await self._get_observation(action)))[-1]
            else:
                action = machine.step(DraftCompleted(await self._get_draft(action)))[-1]
        token_count = count_probe_tokens(machine.observations, machine.drafts)
        fork_count = len(machine.observations) + len(machine.drafts)
        compare = get_answer_format(config.answer_format).compare_responses
        baseline_text = adapter.decode(response.tokens[response.scanner.answer_start :])
        if isinstance(action, AcceptDraft):
            text, answer_token_count = machine.drafts[-1].text, machine.drafts[-1].token_count
        elif isinstance(action, RestartGeneration):
            tokens = await self._get_answer(action)
            text = adapter.decode(tokens).partition(adapter.delimiters.forced_end)[2]
            answer_token_count, fork_count = len(tokens), fork_count + 1
        else:
            is_same = compare(baseline_text, baseline_text) or None
            return ArmOutcome(token_count + len(response.tokens), is_same), fork_count
        token_count += (
            action.position
            + answer_token_count
            + count_discarded_tokens(machine.observations, action)
        )
        # A stop whose effect cannot be checked counts as a change.
        return ArmOutcome(token_count, bool(compare(baseline_text, text))), fork_count

    async def _get_observation(self, action: RunProbe) -> Observation:
        key, prefix = (action.position, action.probe), self._response.tokens[: action.position]
        if key not in self._observations:
            observation = await run_probe(self._backend, self._adapter, prefix, action.probe)
            self._observations[key] = observation
            self.generated_token_count += observation.token_count
        return self._observations[key]

    async def _get_draft(self, action: RunDraft) -> DraftResult:
        key, adapter = (action.position, action.forced_text), self._adapter
        sample = self._drafts.get(key)
        if sample and (result := sample.verify(action, adapter.token_texts, adapter.decode)):
            return result
        prefix = self._response.tokens[: action.position]
        result, output = await run_draft(
            self._backend, adapter, prefix, action.forced_text, action.draft
        )
        self._drafts[key] = output.build_sample()
        self.generated_token_count += result.token_count
        return result

    async def _get_answer(self, action: RestartGeneration) -> Sequence[int]:
        """Return the forced tokens and the answer after them."""
        key = action.position, action.forced_text
        if key in self._answers:
            return self._answers[key]
        self._answers[key] = tokens = list(self._adapter.encode(action.forced_text))

        def handle_chunk(chunk: Chunk) -> bool:
            tokens.extend(chunk.tokens)
            check_finish(chunk.finish)
            return len(tokens) >= MAX_ANSWER_TOKENS

        if not action.is_final:
            prefix = self._response.tokens[: action.position]
            stream = self._backend.create_answer_stream(prefix, tokens.copy(), is_audit=True)
            unconsumed_count = await run_stream(stream, handle_chunk)
            self.generated_token_count += len(tokens) + unconsumed_count
        return tokens
