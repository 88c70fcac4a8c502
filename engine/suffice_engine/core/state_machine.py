"""The state of one choice, and every decision about it. Serving and replay both drive it.

Candidates are decided in order of position, and no token is emitted before the decisions that
precede it. The output therefore depends on tokens and probe results, never on timing.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from suffice_engine.answers.base import FormatName
from suffice_engine.core.drafts import Draft, DraftResult, DraftSkip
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
from suffice_engine.core.limits import (
    DEFAULT_MAX_PROBE_RATIO,
    TOOL_CALL_GRACE_TOKENS,
    compute_reserve_position,
    is_budget_exhausted,
    is_draft_allowed,
    is_probe_allowed,
)
from suffice_engine.core.loop_detector import MIN_LOOP_TOKENS, LoopDetector
from suffice_engine.core.probes import Observation
from suffice_engine.core.result import ChoiceResult, Outcome, Reason, count_probe_tokens
from suffice_engine.core.scanner import Boundary, Phase, Point, Scanner, ToolCallSpan
from suffice_engine.core.stop import Stop, StopCriterion, build_forced_text

MAX_RESTARTS = 6
"""Bounds the engine requests of a model that repeatedly reopens reasoning or generates EOS."""


@dataclass(frozen=True, slots=True)
class ChoiceConfig:
    criterion: StopCriterion
    is_shadow: bool = False
    """Whether the criterion's decision is only reported."""
    is_audited: bool = False
    """Whether reasoning continues past the criterion's decision while a fork answers from it."""
    reasoning_budget: int | None = None
    max_tokens: int = sys.maxsize
    min_tokens: int = 0
    ensures_answer: bool = False
    """Enables the safeguards against loops, early EOS and exceeding `max_tokens`."""
    allows_probes: bool = True
    allows_drafts: bool = True
    answer_format: FormatName | None = None
    max_probe_ratio: float = DEFAULT_MAX_PROBE_RATIO
    allows_forced_answer: bool = True
    """False if the model must generate everything after the end delimiter, as under a grammar."""
    has_tools: bool = False
    tool_call_ends_reasoning: bool = False
    """Whether the reasoning parser delivers a tool call that starts inside reasoning."""


class ChoiceStateMachine:
    def __init__(
        self,
        config: ChoiceConfig,
        scanner: Scanner,
        count_tokens: Callable[[str], int] = len,
        prefix: Sequence[int] = (),
    ) -> None:
        """`scanner` may already have scanned the tokens to come. `prefix` is emitted output."""
        self.config = config
        self.scanner = scanner
        self.tokens = list(prefix)
        self.observations: list[Observation] = []
        self.drafts: list[DraftResult] = []
        self.draft_skip_reason: DraftSkip | None = None
        self.decision_position: int | None = None
        """Where the criterion decided to stop."""
        self.stop: Stop | None = None
        """The stop that was applied."""
        self.discarded_token_count = 0
        self.finish: Finish | None = None
        """Set when the choice is complete."""
        self._count_tokens = count_tokens
        self._emitted_count = len(prefix)
        self._candidate_index = 0
        self._is_waiting_for_fork = False
        self._is_auditing = False
        self._is_policy_stop = False
        self._generation_finish: Finish | None = None
        self._restart_count = 0
        self._forced_text_end = 0
        self._criterion_start = config.min_tokens
        """The criterion is called from this position on, until it decides or a limit applies."""
        budget = sys.maxsize if config.reasoning_budget is None else config.reasoning_budget
        self._first_limit_position = (
            min(budget, MIN_LOOP_TOKENS) if config.ensures_answer else budget
        )
        self._loop_detector = LoopDetector()
        self._reserve_position = compute_reserve_position(config.max_tokens)
        self._rollback_point: Point | None = None
        """The point after which tokens are held back until the response is known to fit."""
        self._open_tool_call: ToolCallSpan | None = None
        self._has_completed_tool_call = False
        if prefix:
            scanner.scan(prefix)
            self._candidate_index = len(scanner.candidates)

    def step(self, event: Event) -> list[Action]:
        """Apply `event`, and return the actions to perform in order."""
        scanner = self.scanner
        actions: list[Action] = []
        if isinstance(event, TokensGenerated):
            self.tokens += event.tokens
            self._generation_finish = event.finish
            if scanner.position < len(self.tokens):
                scanner.scan(event.tokens)
            if self._is_waiting_for_fork:
                return actions
        elif self._complete_fork(event, actions):
            return actions

        while self._candidate_index < len(scanner.candidates):
            candidate = scanner.candidates[self._candidate_index]
            if isinstance(candidate, Point):
                is_blocked = self._evaluate_point(candidate, actions)
            else:
                is_blocked = self._evaluate_tool_call(candidate, actions)
            if is_blocked:
                return actions
            self._candidate_index += 1

        finish = self._generation_finish
        if finish is None:
            self._emit(len(self.tokens), actions)
        elif not (self.config.ensures_answer and self._recover_answer(finish, actions)):
            self.finish = finish
            actions.append(FinishChoice(finish))
        return actions

    def build_result(self) -> ChoiceResult:
        outcome, stop = self._get_outcome(), self.stop
        reasoning_token_count = self.scanner.reasoning_token_count
        was_rolled_back = stop is not None and stop.reason is Reason.MAX_TOKENS
        return ChoiceResult(
            outcome,
            stop.reason if stop else Reason(outcome.value),
            is_stopped=stop is not None,
            reasoning_token_count=reasoning_token_count,
            answer_token_count=len(self.tokens) - reasoning_token_count,
            observations=self.observations,
            drafts=self.drafts,
            draft_skip_reason=self.draft_skip_reason,
            discarded_token_count=self.discarded_token_count,
            decision_position=self.decision_position,
            baseline_token_count=self.config.max_tokens if was_rolled_back else None,
        )

    # A method that takes `actions` returns True if this step may evaluate no later candidate.

    def _complete_fork(self, event: ProbeCompleted | DraftCompleted, actions: list[Action]) -> bool:
        self._is_waiting_for_fork = False
        point = self.scanner.candidates[self._candidate_index]
        assert isinstance(point, Point)
        if isinstance(event, ProbeCompleted):
            self.observations.append(event.observation)
            is_blocked = self._evaluate_criterion(point, actions)
        else:
            self.drafts.append(event.result)
            is_blocked = self._evaluate_draft(point, event.result, actions)
        self._candidate_index += not is_blocked
        return is_blocked

    def _evaluate_point(self, point: Point, actions: list[Action]) -> bool:
        config, position = self.config, point.position
        if position >= self._first_limit_position:
            if position < self._forced_text_end:
                return False
            if reason := self._check_limits(point):
                is_last_restart = self._restart_count >= MAX_RESTARTS
                return self._restart(point, Stop(reason, final=is_last_restart), actions)
        if position >= self._criterion_start and config.allows_probes:
            probe = config.criterion.probe(point, self.observations)
            ratio = config.max_probe_ratio
            if probe and is_probe_allowed(probe, position, self.observations, ratio):
                self._is_waiting_for_fork = True
                self._emit(position, actions)
                actions.append(RunProbe(position, probe))
                return True
        return self._evaluate_criterion(point, actions)

    def _check_limits(self, point: Point) -> str | None:
        if self.stop:  # The model started another reasoning block after the forced end.
            return self.stop.reason if point.boundary else None
        budget = self.config.reasoning_budget
        if budget is not None and is_budget_exhausted(point, budget):
            return Reason.BUDGET
        loop_position = self._find_loop(point.position)
        if loop_position is not None and is_budget_exhausted(point, loop_position):
            return Reason.LOOP
        return None

    def _find_loop(self, end: int) -> int | None:
        return self._loop_detector.advance(self.tokens, end) if self.config.ensures_answer else None

    def _evaluate_criterion(self, point: Point, actions: list[Action]) -> bool:
        config = self.config
        if point.position >= self._criterion_start and (
            stop := config.criterion.stop(point, self.observations)
        ):
            self.decision_position, self._criterion_start = point.position, sys.maxsize
            if not config.allows_forced_answer:
                stop = replace(stop, lead_out="", final=False)
            if config.is_audited:
                if forced_text := self._build_forced_text(point, stop):
                    self._is_auditing = True
                    actions.append(StartAudit(point.position, forced_text, stop.final))
            elif not config.is_shadow and self._restart(point, stop, actions):
                self._is_policy_stop = True
                return True
        if point.position >= self._criterion_start:
            draft = config.criterion.draft(point, self.observations, self.drafts)
            if draft and self._start_draft(point, draft, actions):
                return True
        self._mark_rollback_point(point)
        return False

    def _start_draft(self, point: Point, draft: Draft | DraftSkip, actions: list[Action]) -> bool:
        config, position = self.config, point.position
        if isinstance(draft, DraftSkip):
            self.draft_skip_reason = draft
            return False
        if not config.allows_drafts:
            self.draft_skip_reason = DraftSkip.UNSUPPORTED_REQUEST
            return False
        forced_text = self._build_forced_text(point, Stop(Reason.DRAFT))
        spent_tokens = count_probe_tokens(self.observations, self.drafts)
        if forced_text is None or not is_draft_allowed(
            draft.max_tokens, position, spent_tokens, config.max_probe_ratio
        ):
            self.draft_skip_reason = DraftSkip.TOKEN_LIMIT
            return False
        self._is_waiting_for_fork, self.draft_skip_reason = True, None
        self._emit(position, actions)
        actions.append(RunDraft(position, forced_text, draft))
        return True

    def _evaluate_draft(self, point: Point, result: DraftResult, actions: list[Action]) -> bool:
        if result.rejection is None:
            self.decision_position, self._criterion_start = point.position, sys.maxsize
            if not (self.config.is_audited or self.config.is_shadow):
                self.stop, self._is_policy_stop = Stop(Reason.DRAFT), True
                self._truncate(point.position, Phase.REASONING, actions)
                self._forced_text_end = point.position + result.token_count
                actions.append(AcceptDraft(point.position))
                return True
            self._is_auditing = True
            actions.append(StartAudit(point.position, "", is_final=True, uses_draft=True))
        self._mark_rollback_point(point)
        return False

    def _mark_rollback_point(self, point: Point) -> None:
        if (
            point.position >= self._reserve_position
            and self.config.ensures_answer
            and self._rollback_point is None
            and is_budget_exhausted(point, self._reserve_position)
            and self._build_forced_text(point, Stop(Reason.MAX_TOKENS))
        ):
            self._rollback_point = point

    def _evaluate_tool_call(self, tool_call: ToolCallSpan, actions: list[Action]) -> bool:
        """Hold `tool_call` back until it ends. Discard it if it loops or exceeds the budget."""
        budget = self.config.reasoning_budget
        end = self.scanner.position if tool_call.end is None else tool_call.end
        deadlines = [] if budget is None else [(budget + TOOL_CALL_GRACE_TOKENS, Reason.BUDGET)]
        if (loop_position := self._find_loop(end)) is not None:
            deadlines.append((loop_position, Reason.LOOP))
        if deadlines and min(deadlines)[0] <= end:
            return self._restart(tool_call.start, Stop(min(deadlines)[1]), actions)
        if tool_call.end is not None:
            self._has_completed_tool_call = True
        elif self._generation_finish:
            self._open_tool_call = tool_call
        elif deadlines or self.config.ensures_answer:
            self._emit(tool_call.start.position, actions)
            return True
        return False

    def _recover_answer(self, finish: Finish, actions: list[Action]) -> bool:
        """Restart generation if it ended without a complete answer. Return whether it did."""
        scanner, last_index = self.scanner, len(self.tokens) - 1
        call_start = self._open_tool_call.start if self._open_tool_call else None
        if finish.reason == "length":
            return self._roll_back(self._rollback_point or call_start, actions)
        is_reasoning = scanner.phase in (Phase.REASONING, Phase.CALLING)
        if finish.reason == "repetition" and is_reasoning:  # vLLM's `repetition_detection`.
            point = call_start or Point(len(self.tokens), Boundary.NONE, "", "")
            stop = Stop(Reason.LOOP)
            return self._restart(point, stop, actions) or self._roll_back(
                self._rollback_point, actions
            )
        has_tool_call = call_start is not None or self._has_completed_tool_call
        is_call_delivered = has_tool_call and self.config.tool_call_ends_reasoning
        if not finish.ends_with_stop_token or is_call_delivered:
            return False
        stop = Stop(Reason.EARLY_EOS)
        if is_reasoning:
            last_text = scanner.token_texts[self.tokens[last_index - 1]] if last_index else ""
            point = call_start or Point(last_index, Boundary.SENTENCE, last_text, "")
            is_restarted = self._restart(point, stop, actions, min_tokens=1)
            return is_restarted or self._roll_back(self._rollback_point, actions)
        is_answer_empty = scanner.answer_start in (None, last_index)
        if is_answer_empty and scanner.reasoning_spans and self._restart_count < MAX_RESTARTS:
            self.stop = self.stop or stop
            self._truncate(last_index, Phase.WAITING, actions)
            actions.append(RestartGeneration(last_index, "", min_tokens=1))
            return True
        return False

    def _roll_back(self, point: Point | None, actions: list[Action]) -> bool:
        """Answer from `point`, at most once per choice. Return whether generation restarts."""
        if point is None or (self.stop and self.stop.reason is Reason.MAX_TOKENS):
            return False
        self._rollback_point, self._is_policy_stop = None, False
        return self._restart(point, Stop(Reason.MAX_TOKENS), actions)

    def _build_forced_text(self, point: Point, stop: Stop) -> str | None:
        """Return None if the text would leave no token of `max_tokens` for the answer."""
        delimiters = self.scanner.delimiters
        # Harmony's answer prefix selects the final channel, which would exclude a tool call.
        may_call_tool = self.config.has_tools and not self._restart_count and not stop.lead_out
        omits_prefix = may_call_tool and delimiters.is_harmony
        text = build_forced_text(
            point, stop, delimiters.end if omits_prefix else delimiters.forced_end
        )
        return text if point.position + self._count_tokens(text) < self.config.max_tokens else None

    def _restart(
        self, point: Point, stop: Stop, actions: list[Action], min_tokens: int = 0
    ) -> bool:
        """End reasoning at `point`. Return False if that is not possible."""
        forced_text = self._build_forced_text(point, stop)
        is_rollback = stop.reason is Reason.MAX_TOKENS
        is_allowed = self._restart_count < MAX_RESTARTS or is_rollback or stop.final
        if forced_text is None or not is_allowed:
            return False
        if self.stop is None or is_rollback:
            self.stop = stop
        self._truncate(point.position, Phase.REASONING, actions)
        self._forced_text_end = point.position + self._count_tokens(forced_text)
        actions.append(RestartGeneration(point.position, forced_text, stop.final, min_tokens))
        return True

    def _truncate(self, position: int, phase: Phase, actions: list[Action]) -> None:
        self.discarded_token_count += len(self.tokens) - position
        del self.tokens[position:]
        self.scanner.truncate(position, phase)
        self._candidate_index = 0
        self._restart_count += 1
        self._first_limit_position, self._criterion_start = 0, sys.maxsize
        self._generation_finish = self._open_tool_call = None
        self._loop_detector = LoopDetector(position)
        self._emit(position, actions)

    def _emit(self, end: int, actions: list[Action]) -> None:
        if self._rollback_point:
            end = min(end, self._rollback_point.position)
        if end > self._emitted_count:
            self._emitted_count = end
            actions.append(EmitTokens(end))

    def _get_outcome(self) -> Outcome:
        if self.finish is None or self.finish.is_failure:
            return Outcome.ABORTED
        if self.decision_position is not None and self.config.is_shadow:
            return Outcome.SHADOW
        if self._is_auditing:
            return Outcome.AUDIT
        if self.stop:
            return Outcome.STOPPED if self._is_policy_stop else Outcome.LIMITED
        return Outcome.NATURAL if self.scanner.reasoning_token_count else Outcome.NOT_REASONING
