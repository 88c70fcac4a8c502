"""Records the result of each choice in the metrics and in the savings store."""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, get_origin

from suffice_engine.calibration.digest import compute_digest
from suffice_engine.calibration.profile import ModelIdentity
from suffice_engine.calibration.savings import AuditTotals
from suffice_engine.core.drafts import DraftSkip
from suffice_engine.core.result import AuditResult, ChoiceResult, Outcome, Reason
from suffice_engine.policies.base import REPORTING_FIELDS, Policy
from suffice_engine.policies.off import Off
from suffice_engine.vllm.frontend.request_context import RequestContext
from suffice_engine.vllm.roles import Role
from suffice_server.configuration import ServerConfig
from suffice_server.metrics import PolicyLabels, get_metrics
from suffice_server.savings_store import SavingsStore, Sums

FLUSH_INTERVAL_SECONDS = 2
MAX_SETTINGS_PER_POLICY = 16
OVERFLOW_SETTINGS = "other"
"""The `settings` label of all configurations of a policy beyond MAX_SETTINGS_PER_POLICY."""

_ANSWER_LABELS = {True: "same", False: "changed", None: "incomparable"}
"""By `AuditResult.is_same_answer`."""
_MAX_NUMBER_LENGTH = 24
_INELIGIBLE_PREFIX = "ineligible:"
_SUM_NAME_BY_TOKEN_KIND = {
    "thinking": "reasoning_tokens",
    "answer": "answer_tokens",
    "recomputed": "recomputed_tokens",
    "shadow_draft": "shadow_draft_tokens",
    **dict.fromkeys(("probe", "discarded", "audit", "calibration"), "overhead_tokens"),
}


class UsageTracker:
    """The server's UsageObserver. Its `record` methods do no I/O."""

    def __init__(self, config: ServerConfig, identity: ModelIdentity, model_name: str) -> None:
        """Call this in the event loop. `model_name` is the label of vLLM's own metrics."""
        self.store = SavingsStore(config.state_directory, identity)
        self._metrics, self._model_name = get_metrics(), model_name
        self._metrics.create_model_series(model_name)
        default_policy = config.default_policy
        self._default_configuration = (default_policy.name, format_settings(default_policy))
        self._settings_by_policy: dict[str, set[str]] = {}
        # The event loop appends to these queues, and `flush` drains them in a worker thread.
        self._pending_sums: deque[tuple[PolicyLabels, Mapping[str, float]]] = deque()
        self._pending_samples: deque[tuple[object, Callable[[int], None]]] = deque()
        self._flush_lock = threading.Lock()
        self._flush_task = asyncio.create_task(self._flush_periodically())

    def record_choice(self, request: RequestContext, result: ChoiceResult) -> None:
        metrics, labels = self._metrics, self._get_labels(request)
        series_labels = (self._model_name, *labels)
        metrics.requests.labels(*series_labels, result.outcome).inc()
        self._add_sums(labels, request_count=1)
        self._count_tokens(
            labels,
            thinking=result.reasoning_token_count,
            answer=result.answer_token_count,
            probe=result.probe_token_count,
            discarded=result.discarded_token_count,
            audit=0,  # Creates the series. `record_audit` increments it.
            recomputed=result.recomputed_token_count,
        )
        self._record_forks(result)
        if reason := _get_ineligible_reason(request, result):
            metrics.ineligible_requests.labels(self._model_name, reason).inc()
            self._add_sums(labels, **{_INELIGIBLE_PREFIX + reason: 1})
        if result.outcome is Outcome.ABORTED:
            return
        if result.decision_position is not None:
            metrics.stop_position.labels(*series_labels).observe(result.decision_position)
        if result.outcome in (Outcome.STOPPED, Outcome.SHADOW):
            self._record_stop(request, result, labels)
        if result.baseline_token_count is not None:
            saved_token_count = result.baseline_token_count - _count_delivered_tokens(result)
            metrics.rollbacks.labels(*series_labels).inc()
            metrics.rollback_saved_tokens.labels(*series_labels).inc(saved_token_count)
            self._add_sums(labels, rollback_count=1, rollback_saved_tokens=saved_token_count)

    def record_audit(
        self, request: RequestContext, result: ChoiceResult, audit: AuditResult
    ) -> None:
        """Count the cost of every audit, but only the first audit of a request as a sample."""
        labels = self._get_labels(request)
        # Outside shadow mode an accepted draft would be the answer, so it is not overhead.
        has_accepted_draft = any(draft.rejection is None for draft in result.drafts)
        kind = "shadow_draft" if request.plan.is_shadow and has_accepted_draft else "audit"
        self._count_tokens(labels, **{kind: audit.generated_token_count})
        if audit.is_complete:
            record_sample = partial(self._record_audit_sample, labels, result, audit)
            self._submit_sample("audit", labels, result, record_sample)

    def record_calibration_audit(self, request: RequestContext, token_count: int) -> None:
        self._count_tokens(self._get_labels(request), calibration=token_count)

    def record_child_request(self, role: Role, seconds: float, is_cache_miss: bool) -> None:
        metrics, model_name = self._metrics, self._model_name
        if role is Role.PROBE:
            metrics.probe_seconds.labels(model_name).observe(seconds)
            metrics.probe_cache_misses.labels(model_name).inc(is_cache_miss)
        else:
            metrics.answer_requests.labels(model_name).inc()
            metrics.answer_cache_misses.labels(model_name).inc(is_cache_miss)

    def flush(self) -> dict[PolicyLabels, AuditTotals]:
        """Save what was recorded, and return the totals of all processes. This call blocks."""
        with self._flush_lock:
            samples = _drain_queue(self._pending_samples)
            repeat_counts = self.store.count_repeats([key for key, _ in samples])
            for (_, record_sample), repeat_count in zip(samples, repeat_counts, strict=True):
                record_sample(repeat_count)
            increments: dict[tuple[PolicyLabels, str], float] = defaultdict(float)
            for labels, sums in _drain_queue(self._pending_sums):
                for name, value in sums.items():
                    increments[labels, name] += value
            totals_by_labels = _build_totals(self.store.add_sums(increments))
            for labels in totals_by_labels:
                if labels.settings not in ("", OVERFLOW_SETTINGS):
                    self._settings_by_policy.setdefault(labels.policy, set()).add(labels.settings)
            self._metrics.totals_by_model[self._model_name] = totals_by_labels
            return totals_by_labels

    async def _flush_periodically(self) -> None:
        try:
            while True:
                await asyncio.to_thread(self.flush)
                await asyncio.sleep(FLUSH_INTERVAL_SECONDS)
        finally:  # The event loop cancels its tasks at shutdown, after the last response.
            self.flush()

    def _record_forks(self, result: ChoiceResult) -> None:
        metrics, model_name = self._metrics, self._model_name
        for observation in result.observations:
            metrics.probe_failures.labels(model_name).inc(observation.failed)
            if observation.margin is not None:
                metrics.stop_margin.labels(model_name).observe(observation.margin)
            for layer, attribution in observation.circuit.items():
                metrics.circuit_logit.labels(model_name, layer).observe(attribution)
        for draft in result.drafts:
            draft_result = draft.rejection or "accepted"
            metrics.drafts.labels(model_name, draft.answer_format, draft_result).inc()
        if result.draft_skip_reason:
            metrics.draft_skips.labels(model_name, result.draft_skip_reason).inc()

    def _record_stop(
        self, request: RequestContext, result: ChoiceResult, labels: PolicyLabels
    ) -> None:
        self._add_sums(labels, stop_count=1)
        if request.policy.is_auditable:
            self._submit_sample("stop", labels, result, partial(self._count_stop_pairs, labels))
        if token_ratio := request.plan.token_ratio:
            token_count = _count_delivered_tokens(result)
            overhead = result.probe_token_count + result.discarded_token_count
            saved_token_count = (token_count + overhead) / token_ratio - token_count
            self._add_sums(labels, predicted_stop_count=1, predicted_savings=saved_token_count)

    def _count_stop_pairs(self, labels: PolicyLabels, repeat_count: int) -> None:
        self._metrics.repeated_stop_pairs.labels(self._model_name, *labels).inc(repeat_count)
        self._add_sums(labels, repeated_pair_count=repeat_count)

    def _record_audit_sample(
        self, labels: PolicyLabels, result: ChoiceResult, audit: AuditResult, repeat_count: int
    ) -> None:
        if repeat_count:
            return
        metrics, series_labels = self._metrics, (self._model_name, *labels)
        # All three series are created together, so that ratios between them are defined.
        for is_same_answer, label in _ANSWER_LABELS.items():
            metrics.audits.labels(*series_labels, label).inc(is_same_answer is audit.is_same_answer)
        # After a rollback, the delivered response is shorter than the baseline.
        baseline_token_count = result.baseline_token_count or audit.baseline_token_count
        squared_savings = (baseline_token_count - audit.stopped_token_count) ** 2
        metrics.audit_tokens.labels(*series_labels, "full").inc(baseline_token_count)
        metrics.audit_tokens.labels(*series_labels, "early").inc(audit.stopped_token_count)
        metrics.audit_squared_savings.labels(*series_labels).inc(squared_savings)
        self._add_sums(
            labels,
            audit_count=1,
            changed_count=audit.is_same_answer is False,
            incomparable_count=audit.is_same_answer is None,
            baseline_tokens=baseline_token_count,
            stopped_tokens=audit.stopped_token_count,
            squared_savings=squared_savings,
        )

    def _submit_sample(
        self,
        event: Literal["stop", "audit"],
        labels: PolicyLabels,
        result: ChoiceResult,
        record_sample: Callable[[int], None],
    ) -> None:
        """Call `record_sample` with how often the same request has had `event` before."""
        if result.sample_key is None:
            record_sample(0)
        else:  # The count is in the store, so the call waits for the next flush.
            self._pending_samples.append(((event, *labels, result.sample_key), record_sample))

    def _count_tokens(self, labels: PolicyLabels, **counts_by_kind: int) -> None:
        sums: dict[str, float] = defaultdict(float)
        for kind, token_count in counts_by_kind.items():
            self._metrics.tokens.labels(self._model_name, *labels, kind).inc(token_count)
            sums[_SUM_NAME_BY_TOKEN_KIND[kind]] += token_count
        self._add_sums(labels, **sums)

    def _add_sums(self, labels: PolicyLabels, **sums: float) -> None:
        """Each keyword is a field of AuditTotals, or _INELIGIBLE_PREFIX and a reason."""
        self._pending_sums.append((labels, sums))

    def _get_labels(self, request: RequestContext) -> PolicyLabels:
        name, settings = request.policy.name, format_settings(request.policy)
        # Clients can use up the stored labels, which must not displace the operator's settings.
        if settings and (name, settings) != self._default_configuration:
            known_settings = self._settings_by_policy.setdefault(name, set())
            if len(known_settings) < MAX_SETTINGS_PER_POLICY:
                known_settings.add(settings)
            elif settings not in known_settings:
                settings = OVERFLOW_SETTINGS
        return PolicyLabels(name, settings, "shadow" if request.plan.is_shadow else "live")


def format_settings(policy: Policy) -> str:
    """Return the non-default settings as `name=value` pairs, with free text replaced by a hash."""
    pairs = []
    for name, value in policy.model_dump(exclude=REPORTING_FIELDS, exclude_defaults=True).items():
        field = type(policy).model_fields.get(name)
        is_enumerated = field is not None and get_origin(field.annotation) is Literal
        is_number = isinstance(value, int | float) and len(str(value)) <= _MAX_NUMBER_LENGTH
        text = value if is_enumerated or is_number else f"#{compute_digest(value).hex()[:8]}"
        pairs.append(f"{name}={text}")
    return ",".join(pairs)


def _get_ineligible_reason(request: RequestContext, result: ChoiceResult) -> str | None:
    """Return why no policy could have stopped the choice, or None if one could."""
    if result.outcome in (Outcome.PASSED_THROUGH, Outcome.NOT_REASONING):
        return result.reason
    if isinstance(request.policy, Off):
        return Reason.OFF
    if result.reason in (Reason.MULTIMODAL, Reason.TOOLS):
        return result.reason
    if request.policy.shadow:
        return Reason.SHADOW
    if request.plan.is_shadow or type(request.plan.policy) is Policy:
        return "uncalibrated"
    if result.draft_skip_reason is DraftSkip.UNSUPPORTED_REQUEST and not result.observations:
        return DraftSkip.UNSUPPORTED_REQUEST
    return None


def _count_delivered_tokens(result: ChoiceResult) -> int:
    return result.reasoning_token_count + result.answer_token_count


def _drain_queue[T](queue: deque[T]) -> list[T]:
    """Remove and return the current items. Another thread may append meanwhile."""
    return [queue.popleft() for _ in range(len(queue))]


def _build_totals(sums: Sums) -> dict[PolicyLabels, AuditTotals]:
    fields: dict[PolicyLabels, dict[str, float]] = defaultdict(dict)
    ineligible_counts: dict[PolicyLabels, dict[str, float]] = defaultdict(dict)
    for (labels, name), value in sums.items():
        target = ineligible_counts if name.startswith(_INELIGIBLE_PREFIX) else fields
        target[labels][name.removeprefix(_INELIGIBLE_PREFIX)] = value
    return {
        labels: AuditTotals(**fields[labels], ineligible_counts=ineligible_counts[labels])
        for labels in sorted(fields)
    }
