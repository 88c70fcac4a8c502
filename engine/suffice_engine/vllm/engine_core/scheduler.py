"""vLLM's scheduler, extended to admit forks first and to start them on their parents' blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from suffice_engine.vllm.engine_core.forks import ForkTracker
from suffice_engine.vllm.engine_core.pinned_prefix import PrefixPinner
from suffice_engine.vllm.engine_core.slot_reserve import SlotReserve
from suffice_engine.vllm.patches.base import check_attribute
from suffice_engine.vllm.patches.block_hasher import patch_block_hasher
from suffice_engine.vllm.roles import get_role

_PREEMPTION_GUARD_SECONDS = 1e9
"""Subtracted from an arrival time, so that the request sorts before all others of its priority."""


class ForkScheduler(Scheduler):
    """While requests with a stop policy are present, the reserved slots admit only forks."""

    max_num_active_reqs: int
    running: list[Request]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_attribute(Scheduler, "_get_local_prefix_cache_hit", ("self", "request"))
        check_attribute(Scheduler, "_free_request", ("self", "request"))
        check_attribute(self, "current_step")
        self._slot_count = self.max_num_active_reqs
        self._slot_reserve = SlotReserve(self._slot_count)
        # A KV connector moves blocks outside the scheduler's steps.
        can_pin = self.cache_config.enable_prefix_caching and self.connector is None
        self._forks = ForkTracker(PrefixPinner(self) if can_pin else None)
        self._has_attempted_admission = False
        patch_block_hasher(self._forks.find_parent_hashes)

    def add_request(self, request: Request) -> None:
        self._forks.add_request(request)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._forks.start_step(is_idle=not self.requests)
        self._has_attempted_admission = False
        for parent in self._forks.get_drafting_parents():
            # vLLM increments `current_step` first, so the parent skips this step with its blocks.
            paused_until = self.current_step + 2
            parent.next_decode_eligible_step = max(parent.next_decode_eligible_step, paused_until)
        with self._prioritize_pending_forks(), self._defer_preemption():
            output = super().schedule(*args, **kwargs)
        self._forks.finish_step()
        if self._has_attempted_admission and not self.running:
            self._forks.resolve_deadlock()
        return output

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        self._forks.release_all()
        return super().reset_prefix_cache(*args, **kwargs)

    def _get_local_prefix_cache_hit(
        self, request: Request, *args: Any
    ) -> tuple[KVCacheBlocks, int, int, bool]:
        """If the hit ends inside a block, vLLM copies that block before the fork writes to it."""
        self._has_attempted_admission = True
        fork = self._forks.pending_forks.get(request)
        if fork and fork.prefix and fork.is_shared:
            blocks = self.kv_cache_manager.create_kv_cache_blocks(fork.prefix.block_groups)
            return blocks, fork.prefix.token_count, 0, False
        return super()._get_local_prefix_cache_hit(request, *args)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._forks.finish_request(request)
        return super()._free_request(request, *args, **kwargs)

    @contextmanager
    def _prioritize_pending_forks(self) -> Iterator[None]:
        """Move forks to the head of the waiting queue, and hide blocked ones for this step."""
        forks = list(self._forks.pending_forks.values())
        if forks and self.connector is not None:  # Those loading KV are in another queue.
            waiting_requests = set(self.waiting)
            forks = [fork for fork in forks if fork.request in waiting_requests]
        if forks:
            self.waiting.remove_requests([fork.request for fork in forks])
        # A fork with pinned blocks needs few new ones, so it goes before the other forks.
        ready_forks = sorted(
            (fork for fork in forks if not fork.is_blocked), key=lambda fork: fork.prefix is None
        )
        for index, fork in reversed(list(enumerate(ready_forks))):
            fork.request.arrival_time = float(index)  # The order within a priority queue.
            self.waiting.prepend_request(fork.request)
        self._set_admission_limit(len(ready_forks))
        yield
        for fork in forks:
            if fork.is_blocked:
                self.waiting.add_request(fork.request)

    def _set_admission_limit(self, fork_count: int) -> None:
        limit, running_fork_count = self._slot_count, self._forks.count_concurrent_forks()
        self._slot_reserve.record_step(running_fork_count + fork_count)
        if self.waiting:
            requests = (self.waiting.peek_request(), *self.running)
            if any(get_role(request.sampling_params) for request in requests):
                limit -= max(0, self._slot_reserve.size - running_fork_count)
        self.max_num_active_reqs = min(self._slot_count, max(limit, len(self.running) + fork_count))

    @contextmanager
    def _defer_preemption(self) -> Iterator[None]:
        """Make vLLM preempt forks last, and parents that were forked recently just before them.

        It would otherwise preempt a new answer first, as the most recently admitted request. It
        takes the end of `running`, or the latest arrival under priority scheduling.
        """
        forks, parents = self._forks.unfinished_forks, self._forks.get_recently_forked_parents()
        if not (forks or parents):
            yield
            return
        original_order = self.running
        guarded_parents = [
            request for request in original_order if request in parents and request not in forks
        ]
        arrival_times = {request: request.arrival_time for request in guarded_parents}
        for request in guarded_parents:
            request.arrival_time -= _PREEMPTION_GUARD_SECONDS
        self.running = sorted(
            original_order, key=lambda request: (request not in forks, request not in parents)
        )
        yield
        for request, arrival_time in arrival_times.items():
            request.arrival_time = arrival_time
            if request.status == RequestStatus.PREEMPTED:  # Its queue key has changed.
                self.waiting.remove_request(request)
                self.waiting.prepend_request(request)
        still_running = [
            request for request in original_order if request.status == RequestStatus.RUNNING
        ]
        self.running = still_running + self.running[len(still_running) :]


class AsyncForkScheduler(ForkScheduler, AsyncScheduler):
    pass


class ProbeAwareScheduler:
    """Creates the synchronous or asynchronous scheduler, which vLLM selects after parsing flags."""

    def __new__(cls, *, vllm_config: VllmConfig, **kwargs: Any) -> Any:
        is_async = vllm_config.scheduler_config.async_scheduling
        scheduler_class = AsyncForkScheduler if is_async else ForkScheduler
        return scheduler_class(vllm_config=vllm_config, **kwargs)
