"""Builds the `early_stop` object of a choice. suffice_client.types defines its schema."""

from collections.abc import Mapping

from suffice_client.types import DraftTrace, EarlyStop, LineAttribution, ProbeResult
from suffice_engine.core.drafts import DraftResult
from suffice_engine.core.probes import Observation
from suffice_engine.core.result import ChoiceResult, Outcome, Reason
from suffice_engine.vllm.frontend.api_request import ApiRequestContext


def build_early_stop(request: ApiRequestContext, index: int) -> EarlyStop:
    result = request.results[index] if request.results else None
    result = result or ChoiceResult(Outcome.ABORTED, request.bypass_reason or Reason.UNFINISHED)
    is_controlled = result.outcome is not Outcome.PASSED_THROUGH and not request.bypass_reason
    notes = [request.plan.note if is_controlled else None, request.note]
    trace = draft_trace = None
    if request.policy.trace and is_controlled:
        has_confidence = not request.plan.inline_statement
        trace = [_build_probe_result(entry, has_confidence) for entry in result.observations]
        draft_trace = list(map(_build_draft_trace, result.drafts)) or None
    line_attributions = [
        LineAttribution(position=position, circuit=_index_by_layer(attributions))
        for position, attributions in result.attributions.items()
    ]
    return EarlyStop(
        policy=request.policy.name,
        stopped=result.is_stopped,
        reason=result.reason,
        reasoning_tokens=result.reasoning_token_count,
        probes=len(result.observations),
        probe_tokens=result.probe_token_count,
        discarded_tokens=result.discarded_token_count + result.audit_token_count,
        recomputed_tokens=result.recomputed_token_count,
        would_stop_at=None if result.outcome is Outcome.STOPPED else result.decision_position,
        note="; ".join(filter(None, notes)) or None,
        trace=trace,
        drafts=len(result.drafts),
        draft_skip_reason=result.draft_skip_reason,
        draft_trace=draft_trace,
        readings=line_attributions or None,
    )


def _build_probe_result(observation: Observation, has_confidence: bool) -> ProbeResult:
    return ProbeResult(
        position=observation.position,
        answer=observation.answer,
        confidence=observation.confidence if has_confidence else None,
        whole=observation.whole,
        margin=observation.margin,
        circuit=_index_by_layer(observation.circuit) or None,
        failed=observation.failed,
    )


def _build_draft_trace(draft: DraftResult) -> DraftTrace:
    return DraftTrace(
        position=draft.position,
        format=draft.answer_format,
        accepted=draft.rejection is None,
        rejection=draft.rejection,
        tokens=draft.token_count,
        confidence=draft.confidence,
        text=draft.text,
    )


def _index_by_layer(attributions: Mapping[str, float]) -> dict[int, float]:
    return {int(layer): logit for layer, logit in attributions.items()}
