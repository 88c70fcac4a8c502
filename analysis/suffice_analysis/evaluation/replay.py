"""Runs a policy over a recorded trace, with the server's state machine and no model."""

import copy
from dataclasses import dataclass
from functools import cached_property

from suffice_analysis.recording.trace import ProbeRecord, Response, Trace
from suffice_engine.circuit.statement import Statement
from suffice_engine.core.drafts import DraftResult
from suffice_engine.core.events import (
    AcceptDraft,
    DraftCompleted,
    Finish,
    ProbeCompleted,
    RestartGeneration,
    RunDraft,
    RunProbe,
    TokensGenerated,
)
from suffice_engine.core.probes import Observation, Probe
from suffice_engine.core.replay import count_discarded_tokens
from suffice_engine.core.result import count_probe_tokens
from suffice_engine.core.state_machine import ChoiceConfig, ChoiceStateMachine
from suffice_engine.policies.base import Plan


@dataclass(frozen=True)
class MissingProbe:
    position: int
    probe: Probe


@dataclass(frozen=True)
class MissingResponse:
    """The response after a stop at `position`."""

    position: int
    forced_text: str
    is_final: bool


@dataclass(frozen=True)
class MissingDraft:
    position: int
    forced_text: str
    max_tokens: int
    requires_probabilities: bool


@dataclass(frozen=True)
class MissingArm:
    """A response that is sampled separately from the baseline."""

    name: str
    inline: Statement | None = None


Missing = MissingProbe | MissingResponse | MissingDraft | MissingArm


@dataclass(frozen=True)
class ReplayResult:
    trace: Trace
    response: Response
    stop_position: int | None = None
    observations: tuple[Observation, ...] = ()
    discarded_token_count: int = 0
    inline_records: tuple[ProbeRecord, ...] = ()
    """An inline arm's forced answers. Their tokens are included in the response's."""
    drafts: tuple[DraftResult, ...] = ()

    @property
    def is_stopped(self) -> bool:
        return self.stop_position is not None or any(
            record.observation.closed for record in self.inline_records
        )

    @property
    def total_token_count(self) -> int:
        probe_token_count = count_probe_tokens(self.observations, self.drafts)
        return self.response.token_count + probe_token_count + self.discarded_token_count

    @cached_property
    def is_same_answer(self) -> bool | None:
        """None if the baseline has no answer to compare."""
        return self.trace.matches_baseline(self.response.text)

    @property
    def is_regressed(self) -> bool:
        return bool(self.trace.baseline.is_correct and not self.response.is_correct)

    @property
    def is_degraded(self) -> bool:
        """Whether the answer regressed or, if the problem has no reference, changed."""
        if self.response.is_correct is None:
            return self.is_same_answer is False
        return self.is_regressed


def replay_trace(trace: Trace, plan: Plan, max_reasoning_tokens: int) -> ReplayResult | Missing:
    """Return the result of `plan` on `trace`, or the first required item that is not recorded."""
    config = ChoiceConfig(
        plan.policy,
        plan.is_shadow,
        reasoning_budget=max_reasoning_tokens,
        allows_forced_answer=not trace.has_grammar,
        has_tools=trace.has_tools,
    )
    machine = ChoiceStateMachine(config, copy.copy(trace.scanner))
    action = machine.step(TokensGenerated(trace.tokens, Finish("stop")))[-1]
    last_draft_key = 0, ""
    while isinstance(action, RunProbe | RunDraft):
        if isinstance(action, RunProbe):
            record = trace.probe_records.get((action.position, action.probe))
            if record is None:
                return MissingProbe(action.position, action.probe)
            action = machine.step(ProbeCompleted(record.observation))[-1]
        elif draft_result := _verify_recorded_draft(trace, action):
            last_draft_key = action.position, action.forced_text
            action = machine.step(DraftCompleted(draft_result))[-1]
        else:
            draft = action.draft
            return MissingDraft(
                action.position, action.forced_text, draft.max_tokens, draft.threshold > 0
            )
    observations, drafts = tuple(machine.observations), tuple(machine.drafts)
    if isinstance(action, AcceptDraft):
        response = trace.draft_records[last_draft_key].response
        discarded_count = count_discarded_tokens(observations, action)
        return ReplayResult(
            trace, response, action.position, observations, discarded_count, drafts=drafts
        )
    # A restart at the budget is already part of the recorded baseline.
    if isinstance(action, RestartGeneration) and action.position == machine.decision_position:
        return replay_stop(trace, action, observations, drafts)
    return ReplayResult(trace, trace.baseline, observations=observations, drafts=drafts)


def replay_stop(
    trace: Trace,
    action: RestartGeneration,
    observations: tuple[Observation, ...] = (),
    drafts: tuple[DraftResult, ...] = (),
) -> ReplayResult | MissingResponse:
    """Return the result of ending the reasoning of `trace` with `action`."""
    response = trace.stopped_responses.get((action.position, action.forced_text))
    if response is None:
        return MissingResponse(action.position, action.forced_text, action.is_final)
    discarded_count = count_discarded_tokens(observations, action)
    return ReplayResult(
        trace, response, action.position, observations, discarded_count, drafts=drafts
    )


def _verify_recorded_draft(trace: Trace, action: RunDraft) -> DraftResult | None:
    record = trace.draft_records.get((action.position, action.forced_text))
    return record.verify(action, trace.token_texts) if record else None
