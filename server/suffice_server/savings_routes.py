"""GET /v1/savings. Like every route under /v1, it requires vLLM's API key."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict

from fastapi import APIRouter, Request

from suffice_client import types
from suffice_engine.calibration.savings import (
    MIN_AUDIT_COUNT,
    AuditTotals,
    Basis,
    Estimate,
    estimate_overall_savings,
)
from suffice_server.metrics import PolicyLabels
from suffice_server.usage import UsageTracker

router = APIRouter()

_BASIS_DESCRIPTIONS = {
    Basis.AUDITS: "estimated from audits",
    Basis.FEW_AUDITS: f"estimated from fewer than {MIN_AUDIT_COUNT} audits",
    Basis.TOKEN_RATIO: "predicted from a calibrated token ratio, not measured",
    Basis.NONE: "unknown for lack of audits, and counted as saving nothing",
}


@router.get("/v1/savings")
def get_savings(request: Request) -> types.Savings:
    """Return the net token savings and the answer change rate of this model on this host."""
    state = request.app.state.suffice
    tracker: UsageTracker = state.usage_tracker
    totals_by_labels = tracker.flush()  # FastAPI runs a synchronous handler in a worker thread.
    return types.Savings(
        audit_rate=state.engine.config.audit_rate,
        is_persistent=tracker.store.is_persistent,
        totals=_build_totals(totals_by_labels),
        data=[_build_row(labels, totals) for labels, totals in totals_by_labels.items()],
    )


def _build_totals(totals_by_labels: Mapping[PolicyLabels, AuditTotals]) -> types.SavingsTotals:
    rows = totals_by_labels.values()
    savings = estimate_overall_savings(
        [totals for labels, totals in totals_by_labels.items() if labels.mode == "live"],
        [totals for labels, totals in totals_by_labels.items() if labels.mode == "shadow"],
    )
    request_count = int(sum(totals.request_count for totals in rows))
    ineligible_counts: dict[str, int] = defaultdict(int)
    for totals in rows:
        for reason, count in totals.ineligible_counts.items():
            ineligible_counts[reason] += int(count)
    stop_descriptions = "; ".join(
        f"{count} {_BASIS_DESCRIPTIONS[basis]}" for basis, count in savings.stop_counts.items()
    )
    return types.SavingsTotals(
        requests=request_count,
        delivered_tokens=savings.delivered_tokens,
        overhead_tokens=savings.overhead_tokens,
        recomputed_tokens=savings.recomputed_tokens,
        net_tokens_saved=types.BoundedEstimate(**asdict(savings.net_tokens)),
        percent_saved=types.BoundedEstimate(**asdict(savings.percent)),
        stops_by_basis={basis.value: count for basis, count in savings.stop_counts.items()},
        note=f"stops: {stop_descriptions}" if stop_descriptions else "exact: no stop was applied",
        ineligible={
            reason: types.TrafficShare(requests=count, percent=100 * count / request_count)
            for reason, count in sorted(ineligible_counts.items())
        },
    )


def _build_row(labels: PolicyLabels, totals: AuditTotals) -> types.PolicySavings:
    net_savings, change_rate = totals.estimate_net_savings(), totals.estimate_change_rate()
    note = None
    if net_savings is None or change_rate is None:
        audit_kind = "audits" if net_savings is None else "comparable audits"
        note = f"too few {audit_kind} to estimate from: {MIN_AUDIT_COUNT} are needed"
    return types.PolicySavings(
        **labels._asdict(),
        stops=int(totals.stop_count),
        rollbacks=int(totals.rollback_count),
        overhead_tokens=int(totals.overhead_tokens),
        audits=int(totals.audit_count),
        changed=int(totals.changed_count),
        incomparable=int(totals.incomparable_count),
        net_tokens_saved=_convert_estimate(net_savings),
        answer_change_rate=_convert_estimate(change_rate),
        note=note,
    )


def _convert_estimate(estimate: Estimate | None) -> types.Estimate | None:
    return types.Estimate(**asdict(estimate)) if estimate else None
