"""Assigns requests to workloads, audits a sample of them, and synchronizes with the store."""

import asyncio
import logging
import secrets
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from suffice_engine.answers.base import FormatName
from suffice_engine.calibration.database import StateError
from suffice_engine.calibration.digest import compute_key
from suffice_engine.calibration.workload import (
    DEFAULT_RISK,
    CalibrationConfig,
    Workload,
    WorkloadState,
)
from suffice_engine.calibration.workload_store import AuditSample, WorkloadStore
from suffice_engine.online.tracker import WorkloadTracker
from suffice_engine.policies.auto import Auto
from suffice_engine.policies.base import Plan, Policy, PolicyContext
from suffice_engine.policies.candidates import CANDIDATES
from suffice_engine.runtime.calibration_audit import CalibrationAudit

logger = logging.getLogger("vllm.suffice")  # A child of vLLM's logger shares its handlers.

MIN_WORKLOAD_REQUESTS = 20
"""Until a process has seen this many requests of a workload, they belong to a pool."""
_MAX_COUNTED_WORKLOADS = 4096
_MAX_RECENT_PROMPTS = 10_000


class OnlineCalibrator:
    """The event loop never waits for the store: updates are written in a thread, in batches."""

    sync_interval_seconds = 1.0

    def __init__(self, state_directory: Path, risk: float | None) -> None:
        """With an explicit `risk`, a profile applies only if its bound is within that risk."""
        self.risk = risk or DEFAULT_RISK
        self.store = WorkloadStore(state_directory)
        self.store_error: str | None = None
        self.secret = secrets.token_hex(16)
        """Makes the audit sample unpredictable for clients."""
        self._is_risk_explicit = risk is not None
        self._stored_workloads: dict[str, Workload] = {}
        self._trackers: dict[str, WorkloadTracker] = {}
        self._updated_trackers: list[WorkloadTracker] = []
        self._request_counts = Counter[str]()
        self._recent_prompts = OrderedDict[str, None]()
        self._sync_task: asyncio.Task[None] | None = None
        try:
            self.secret = self.store.get_secret()
            self._stored_workloads = self.store.load_workloads()
        except StateError as error:
            self._set_store_error(str(error))

    def get_tracker(self, context: PolicyContext, request_digest: str) -> WorkloadTracker:
        """`request_digest` covers the request's system prompt, grammar and tools."""
        assert context.identity is not None
        pool_key = compute_key(  # Plain values keep the key constant across releases.
            context.identity.model_dump_json(exclude_defaults=True),
            str(context.answer_format),
            context.has_tools or context.has_grammar,
        )
        key = compute_key(pool_key, request_digest)
        if key in self._trackers or key in self._stored_workloads:
            return self._get_or_create_tracker(key, context, is_pool=False)
        if len(self._request_counts) >= _MAX_COUNTED_WORKLOADS:
            self._request_counts.clear()
        self._request_counts[key] += 1
        if self._request_counts[key] % MIN_WORKLOAD_REQUESTS == 0:
            # The tracker is used only once the store has accepted the workload.
            self._create_tracker(key, context, is_pool=False).get_pending_update()
        return self._get_or_create_tracker(pool_key, context, is_pool=True)

    def get_plan(self, tracker: WorkloadTracker, policy: Auto, profile_plan: Plan) -> Plan:
        plan = tracker.get_plan(policy.effort, profile_plan)
        if self.store_error and plan is not profile_plan:  # Drift could not be recorded.
            return Plan(Policy(), note="auto cannot store its calibration: see /v1/calibration")
        if policy.shadow:
            is_stopping = tracker.state is WorkloadState.STOPPING
            return replace(plan, is_shadow=True) if is_stopping else profile_plan
        return plan

    def get_config(self, key: str, workload: Workload) -> CalibrationConfig:
        """A workload that this process has not served is described without its initial arm."""
        tracker = self._trackers.get(key)
        candidates = CANDIDATES[workload.answer_format or FormatName.MATH]
        return tracker.config if tracker else CalibrationConfig(candidates, self.risk)

    async def finish_response(
        self,
        tracker: WorkloadTracker,
        prompt: Sequence[int],
        token_count: int,
        audit: CalibrationAudit | None,
        is_sampled: bool,
    ) -> None:
        """Count a response of `token_count` tokens, and run `audit` if it is due.

        `audit` is None unless the response reasoned to full length. `is_sampled` is whether the
        response was drawn at the audit rate, which applies while the workload is stopping.
        """
        traffic, budget = tracker.get_pending_update().traffic, tracker.budget
        traffic.request_count += 1
        traffic.served_token_count += token_count
        reserved_count = 0.0 if is_sampled and tracker.state is WorkloadState.STOPPING else None
        if tracker.state is WorkloadState.SHADOW:
            # The decision precedes this response's tokens, or long ones would be oversampled.
            reserved_count = budget.reserve_tokens() if audit else None
            budget.add_served_tokens(token_count)
        if audit is None or reserved_count is None:
            return
        epoch = tracker.workload.epoch
        prompt_digest = compute_key(tracker.key, epoch, tuple(prompt))
        if self.store_error or not self._add_recent_prompt(prompt_digest):
            budget.available_token_count += reserved_count
            return
        try:
            outcomes = await audit.run(tracker.get_audited_policies())
            sample = AuditSample(prompt_digest, epoch, token_count, outcomes)
            tracker.get_pending_update().samples.append(sample)
        except Exception as error:
            # The message may quote the prompt, so only the type is logged.
            logger.warning("Suffice: a calibration audit failed with %s.", type(error).__name__)
        finally:
            traffic = tracker.get_pending_update().traffic
            traffic.audit_count += 1
            traffic.audit_token_count += audit.generated_token_count
            if reserved_count:
                budget.charge_tokens(audit.generated_token_count, reserved_count)

    async def wait_until_synchronized(self) -> None:
        if self._sync_task:
            await asyncio.shield(self._sync_task)

    def _get_or_create_tracker(
        self, key: str, context: PolicyContext, is_pool: bool
    ) -> WorkloadTracker:
        if key not in self._trackers:
            self._trackers[key] = self._create_tracker(key, context, is_pool)
        return self._trackers[key]

    def _create_tracker(self, key: str, context: PolicyContext, is_pool: bool) -> WorkloadTracker:
        assert context.identity is not None
        plan, answer_format = Auto().build_plan(context), context.answer_format or FormatName.MATH
        levels = context.profile.list_levels(answer_format) if context.profile else []
        is_within_risk = bool(levels) and levels[0].risk <= self.risk
        is_stopping = type(plan.policy) is not Policy and not plan.is_shadow
        has_initial_arm = (
            is_stopping
            and (bool(levels) or answer_format is FormatName.MATH)
            and (is_within_risk or not self._is_risk_explicit)
        )
        initial_arm = compute_key(plan.policy) if has_initial_arm else None
        config = CalibrationConfig(CANDIDATES[answer_format], self.risk, initial_arm)
        workload = self._stored_workloads.pop(key, None) or Workload(
            identity=context.identity, answer_format=context.answer_format, is_pool=is_pool
        )
        return WorkloadTracker(key, workload, config, plan, self._schedule_update)

    def _add_recent_prompt(self, digest: str) -> bool:
        """Return False for a repeat, whose audit the store would discard."""
        is_new, self._recent_prompts[digest] = digest not in self._recent_prompts, None
        if len(self._recent_prompts) > _MAX_RECENT_PROMPTS:
            self._recent_prompts.popitem(last=False)
        return is_new

    def _schedule_update(self, tracker: WorkloadTracker) -> None:
        self._updated_trackers.append(tracker)
        if self._sync_task is None:
            self._sync_task = asyncio.create_task(self._synchronize())

    async def _synchronize(self) -> None:
        try:
            while self._updated_trackers:
                await asyncio.sleep(self.sync_interval_seconds)
                await self._write_updates()
        finally:
            self._sync_task = None

    async def _write_updates(self) -> None:
        trackers = {tracker.key: tracker for tracker in self._updated_trackers}
        updates = {key: tracker.get_pending_update() for key, tracker in trackers.items()}
        for tracker in self._updated_trackers:
            tracker.pending_update = None
        self._updated_trackers = []
        try:
            workloads = await asyncio.to_thread(self.store.apply_updates, updates)
        except StateError as error:
            self._set_store_error(str(error))
            return
        self._set_store_error(None)
        for key, tracker in trackers.items():
            if key in workloads:
                self._trackers.setdefault(key, tracker).set_workload(workloads[key])
            else:  # The store is full, so the workload's requests stay in their pool.
                self._trackers.pop(key, None)

    def _set_store_error(self, message: str | None) -> None:
        if message and not self.store_error:
            logger.error(
                "Suffice: %s. Until it can be written, auto stops only where a profile applies; "
                "free the disk, or set --state-dir.",
                message,
            )
        elif self.store_error and not message:
            logger.info("Suffice: the calibration state can be written again.")
        self.store_error = message
