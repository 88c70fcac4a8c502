"""Keeps a parent's KV blocks available until the forks of its choice have been admitted.

A fork is a request that continues a prefix of its parent, the most recent reasoning or answer
request of the same choice. Blocks are pinned in two situations:

- from the arrival of a fork until its admission;
- for a short retention period after a parent finishes, because vLLM processes an abort ahead of
  requests that were sent before it, and because the frontend reads the parent's output late.
"""

from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.request import Request, RequestStatus

from suffice_engine.vllm.engine_core.pinned_prefix import Prefix, PrefixPinner
from suffice_engine.vllm.roles import CHOICE_KEY, SHARED_LENGTH_KEY, Role, get_role

RETENTION_SECONDS = 0.2
RETENTION_STEPS = 8
"""The retention period ends when both limits have passed, so it covers fast and slow steps."""

_PARENT_ROLES = (Role.REASONING, Role.ANSWER)


@dataclass(eq=False)
class _Choice:
    parent: Request
    retained_prefix: Prefix | None = None
    """The pinned blocks of `parent`, after it has finished."""
    probe_ids: set[str] = field(default_factory=set)
    """Unfinished probes and drafts. The retention period starts when the last one finishes."""
    probe_position: int | None = None
    """The shared length of the latest probe, until the retention period ends."""
    expiry_step: int = 0
    expiry_time: float = 0


@dataclass(eq=False)
class Fork:
    """A fork that has not been admitted yet."""

    request: Request
    choice: _Choice | None
    parent: Request | None
    """None once there is nothing more to take from the parent."""
    prefix: Prefix | None = None
    """Pinned."""
    is_shared: bool = False
    """True if `prefix` has the parent's blocks, False if it is a prefix cache hit."""

    @property
    def is_blocked(self) -> bool:
        """True while the fork waits for a preempted parent to recompute the shared tokens."""
        return self.parent is not None


def get_choice_id(request: Request) -> str | None:
    return _get_extra_args(request).get(CHOICE_KEY)


def get_shared_length(request: Request) -> int:
    return _get_extra_args(request).get(SHARED_LENGTH_KEY, 0)


def _is_fork(request: Request) -> bool:
    role = get_role(request.sampling_params)
    return role is not None and (role != Role.REASONING or get_shared_length(request) > 0)


def _get_extra_args(request: Request) -> dict[str, Any]:
    return (request.sampling_params and request.sampling_params.extra_args) or {}


class ForkTracker:
    """With `pinner=None`, forks are tracked for admission but no block is pinned."""

    def __init__(self, pinner: PrefixPinner | None) -> None:
        self.pending_forks: dict[Request, Fork] = {}
        self.unfinished_forks: set[Request] = set()
        self._pinner = pinner
        self._choices: dict[str, _Choice] = {}
        self._recent_choices: dict[str, _Choice] = {}
        """Choices that have an unfinished probe or are within the retention period."""
        self._step_count = 0
        self._is_suspended = False

    def find_parent_hashes(self, request: Request) -> list[BlockHash]:
        """Return the block hashes that a new request shares with its parent. It changes nothing."""
        choice = self._choices.get(get_choice_id(request) or "")
        if not (choice and self._pinner):
            return []
        return self._pinner.find_shared_hashes(request, choice.parent, get_shared_length(request))

    def count_concurrent_forks(self) -> int:
        """Return the running forks that take a slot beside their parent's."""
        return sum(
            request.status == RequestStatus.RUNNING
            and get_role(request.sampling_params) not in _PARENT_ROLES
            for request in self.unfinished_forks
        )

    def add_request(self, request: Request) -> None:
        self._set_suspended(False)
        role, choice_id = get_role(request.sampling_params), get_choice_id(request)
        choice = self._choices.get(choice_id) if choice_id else None
        if _is_fork(request):
            self.unfinished_forks.add(request)
            fork = self.pending_forks[request] = Fork(request, choice, choice and choice.parent)
            self._pin_fork_prefix(fork)
        if not (choice_id and self._pinner):
            return
        if role in _PARENT_ROLES:
            if choice:
                self._release_retained_prefix(choice)
                self._pinner.window_margins.release(choice.parent)
                choice.parent = request
            else:
                self._choices[choice_id] = _Choice(request)
        elif choice:
            if role in (Role.PROBE, Role.DRAFT):
                choice.probe_ids.add(request.request_id)
                choice.probe_position = get_shared_length(request)
            self._renew_retention(choice_id)

    def finish_request(self, request: Request) -> None:
        """Record that `request` has finished. Call this before vLLM frees its blocks."""
        self.unfinished_forks.discard(request)
        self._remove_pending_fork(request)
        choice_id = get_choice_id(request)
        if not (choice_id and self._pinner and (choice := self._choices.get(choice_id))):
            return
        if request is choice.parent:
            choice.retained_prefix = self._pinner.get_computed_prefix(request)
            self._pinner.pin(choice.retained_prefix)
            self._pinner.window_margins.release(request)
            self._renew_retention(choice_id)
        elif request.request_id in choice.probe_ids:
            choice.probe_ids.remove(request.request_id)
            self._renew_retention(choice_id)

    def start_step(self, is_idle: bool) -> None:
        """Expire retained blocks and unblock forks. `is_idle` means that no request exists."""
        self._step_count += 1
        if self._pinner and self._pinner.window_margins.is_enabled:
            for choice in self._choices.values():
                if not choice.parent.is_finished():
                    self._pinner.window_margins.update(choice.parent, choice.probe_position)
        for fork in self.pending_forks.values():
            self._pin_fork_prefix(fork)
        now = monotonic()
        for choice_id, choice in list(self._recent_choices.items()):
            if (
                choice.probe_ids
                or self._step_count < choice.expiry_step
                or now < choice.expiry_time
            ):
                continue
            del self._recent_choices[choice_id]
            choice.probe_position = None
            self._release_retained_prefix(choice)
            if choice.parent.is_finished():
                del self._choices[choice_id]
        self._set_suspended(is_idle)

    def finish_step(self) -> None:
        """Unpin the prefixes of admitted forks, which now hold references themselves."""
        for request in list(self.pending_forks):
            if request.status == RequestStatus.RUNNING:
                self._remove_pending_fork(request)

    def get_drafting_parents(self) -> list[Request]:
        """Return the parents of the drafts that are running."""
        choice_ids = (
            get_choice_id(request) or ""
            for request in self.unfinished_forks
            if request.status == RequestStatus.RUNNING
            and get_role(request.sampling_params) == Role.DRAFT
        )
        return [choice.parent for choice in map(self._choices.get, choice_ids) if choice]

    def get_recently_forked_parents(self) -> set[Request]:
        return {choice.parent for choice in self._recent_choices.values()}

    def resolve_deadlock(self) -> None:
        """Unpin one prefix, when no request runs and the next one does not fit in the cache."""
        retaining = [choice for choice in self._recent_choices.values() if choice.retained_prefix]
        if any(not choice.probe_ids for choice in retaining):
            return  # Its retention period will end.
        if retaining:
            self._release_retained_prefix(retaining[0])
        elif pinning := [fork for fork in self.pending_forks.values() if fork.prefix]:
            self._release_fork_prefix(pinning[-1])

    def release_all(self) -> None:
        if self._pinner:
            self._pinner.window_margins.release_all()
        for fork in self.pending_forks.values():
            self._release_fork_prefix(fork)
        for choice in self._recent_choices.values():
            self._release_retained_prefix(choice)

    def _pin_fork_prefix(self, fork: Fork) -> None:
        """Pin the blocks that `fork` starts from, or leave it blocked until its parent has them."""
        request, choice, parent = fork.request, fork.choice, fork.parent
        if not (self._pinner and choice and parent):
            return
        shared_length = get_shared_length(request)
        if parent.is_finished():
            parent_prefix = choice.retained_prefix if parent is choice.parent else None
        elif parent.num_computed_tokens >= min(shared_length, parent.num_tokens - 1):
            parent_prefix = self._pinner.get_computed_prefix(parent)
        elif get_role(request.sampling_params) in _PARENT_ROLES:
            parent_prefix = None  # It replaces the preempted parent, so it does the recomputation.
        else:
            return
        fork.parent = None
        if parent_prefix and parent_prefix.token_count:
            shared = self._pinner.find_shared_prefix(request, parent, parent_prefix, shared_length)
            fork.is_shared = shared is not None
            fork.prefix = shared or self._pinner.find_cached_prefix(request)
            self._pinner.pin(fork.prefix)

    def _remove_pending_fork(self, request: Request) -> None:
        if fork := self.pending_forks.pop(request, None):
            self._release_fork_prefix(fork)

    def _release_fork_prefix(self, fork: Fork) -> None:
        if self._pinner and fork.prefix:
            self._pinner.unpin(fork.prefix)
        fork.prefix, fork.is_shared = None, False

    def _release_retained_prefix(self, choice: _Choice) -> None:
        if self._pinner and choice.retained_prefix and not self._is_suspended:
            self._pinner.unpin(choice.retained_prefix)
        choice.retained_prefix = None

    def _renew_retention(self, choice_id: str) -> None:
        choice = self._recent_choices[choice_id] = self._choices[choice_id]
        choice.expiry_step = self._step_count + RETENTION_STEPS
        choice.expiry_time = monotonic() + RETENTION_SECONDS

    def _set_suspended(self, is_suspended: bool) -> None:
        """Unpin retained blocks while the engine is idle, and pin them again before it resumes.

        An idle engine runs no step, so nothing would expire them and vLLM would report them as
        used. It allocates no block either, so their contents stay valid.
        """
        if not self._pinner or is_suspended == self._is_suspended:
            return
        self._is_suspended = is_suspended
        for choice in self._recent_choices.values():
            if choice.retained_prefix:
                (self._pinner.unpin if is_suspended else self._pinner.pin)(choice.retained_prefix)
