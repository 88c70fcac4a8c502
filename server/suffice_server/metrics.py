"""Suffice's series on vLLM's /metrics. No label holds text from a request."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import cache
from typing import NamedTuple

from prometheus_client import Counter, Gauge, Histogram

from suffice_engine.calibration.savings import MIN_AUDIT_COUNT, AuditTotals


class PolicyLabels(NamedTuple):
    """Identifies one row of /v1/savings."""

    policy: str
    settings: str
    mode: str


_MODEL_LABEL = "model_name"
_LABEL_NAMES = (_MODEL_LABEL, *PolicyLabels._fields)


class Metrics:
    def __init__(self) -> None:
        self.totals_by_model: dict[str, Mapping[PolicyLabels, AuditTotals]] = {}
        """The stored totals as of the last flush, by `model_name`."""
        self.requests = Counter(
            "suffice_requests", "Choices, by how reasoning ended.", [*_LABEL_NAMES, "outcome"]
        )
        self.ineligible_requests = Counter(
            "suffice_ineligible_requests",
            "Choices that no policy could have stopped, by reason.",
            [_MODEL_LABEL, "reason"],
        )
        self.tokens = Counter("suffice_tokens", "Tokens, by purpose.", [*_LABEL_NAMES, "kind"])
        self.stop_position = Histogram(
            "suffice_stop_position_tokens",
            "Position of the policy's stop decision.",
            _LABEL_NAMES,
            buckets=[2**exponent for exponent in range(5, 16)],
        )
        self.drafts = Counter(
            "suffice_drafts",
            "Drafts, by format and by the reason for rejection.",
            [_MODEL_LABEL, "format", "result"],
        )
        self.draft_skips = Counter(
            "suffice_draft_skips",
            "Choices in which a draft was skipped, by reason.",
            [_MODEL_LABEL, "reason"],
        )
        self.probe_seconds = Histogram("suffice_probe_seconds", "Probe latency.", [_MODEL_LABEL])
        self.probe_failures = Counter(
            "suffice_probe_failures", "Failed or rejected probes.", [_MODEL_LABEL]
        )
        self.probe_cache_misses = Counter(
            "suffice_probe_cache_misses",
            "Probes that recomputed more than one KV cache block.",
            [_MODEL_LABEL],
        )
        self.answer_requests = Counter(
            "suffice_answer_requests",
            "Engine requests for an answer after a stop, in a draft or in an audit.",
            [_MODEL_LABEL],
        )
        self.answer_cache_misses = Counter(
            "suffice_answer_cache_misses",
            "Answer requests that recomputed more than one KV cache block.",
            [_MODEL_LABEL],
        )
        self.stop_margin = Histogram(
            "suffice_stop_margin",
            "The end delimiter's logit minus the highest other logit, after a statement.",
            [_MODEL_LABEL],
            buckets=range(-20, 21, 2),
        )
        self.circuit_logit = Histogram(
            "suffice_circuit_logit",
            "A watched MLP's attribution to the end delimiter's logit, after a statement.",
            [_MODEL_LABEL, "layer"],
            buckets=range(-4, 21, 2),
        )
        self.audits = Counter(
            "suffice_audits",
            "Audits of distinct requests, by the effect of the stop on the answer.",
            [*_LABEL_NAMES, "answer"],
        )
        self.audit_tokens = Counter(
            "suffice_audit_response_tokens",
            "Tokens of the baseline and stopped responses in audits.",
            [*_LABEL_NAMES, "ending"],
        )
        self.audit_squared_savings = Counter(
            "suffice_audit_squared_savings", "Sum of squared savings over audits.", _LABEL_NAMES
        )
        self.repeated_stop_pairs = Counter(
            "suffice_repeated_stop_pairs",
            "Pairs of stops of the same seeded or greedy request.",
            _LABEL_NAMES,
        )
        self.rollbacks = Counter(
            "suffice_rollbacks", "Rollbacks to fit an answer in max_tokens.", _LABEL_NAMES
        )
        self.rollback_saved_tokens = Counter(
            "suffice_rollback_saved_tokens",
            "Baseline tokens minus delivered tokens over rollbacks.",
            _LABEL_NAMES,
        )
        self.net_savings, self.change_rate = (
            Gauge(name, description, [*_LABEL_NAMES, "bound"], multiprocess_mode="mostrecent")
            for name, description in (
                ("suffice_net_tokens_saved", "Estimated tokens saved, net of all overhead."),
                ("suffice_answer_change_ratio", "Estimated fraction of stops that change answers."),
            )
        )

    def create_model_series(self, model_name: str) -> None:
        """Export the series that have no other label at zero, so that their ratios are defined."""
        for metric in (
            self.probe_seconds,
            self.probe_failures,
            self.probe_cache_misses,
            self.answer_requests,
            self.answer_cache_misses,
            self.stop_margin,
        ):
            metric.labels(model_name)

    def refresh_estimates(self) -> None:
        """Set the gauges. They start at MIN_AUDIT_COUNT, after which an estimate never lapses."""
        for model_name, totals_by_labels in list(self.totals_by_model.items()):
            for labels, totals in totals_by_labels.items():
                if totals.audit_count < MIN_AUDIT_COUNT:
                    continue
                for gauge, estimate in (
                    (self.net_savings, totals.estimate_net_savings()),
                    (self.change_rate, totals.estimate_change_rate()),
                ):
                    for bound, value in asdict(estimate).items() if estimate else ():
                        gauge.labels(model_name, *labels, bound).set(value)


@cache
def get_metrics() -> Metrics:
    """Create the metrics on first use, after vLLM has configured Prometheus's multiprocess mode."""
    return Metrics()
