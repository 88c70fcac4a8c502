"""The early-exit settings of one client request, and the results of its choices."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from suffice_engine.core.result import AuditResult, ChoiceResult, Reason
from suffice_engine.policies.base import Plan, Policy, PolicyContext
from suffice_engine.vllm.roles import Role


@dataclass
class RequestContext:
    policy: Policy
    plan: Plan
    policy_context: PolicyContext = field(default_factory=PolicyContext)
    reasoning_budget: int | None = None
    """The client's limit on reasoning tokens."""
    bypass_reason: Reason | None = None
    """Set if the request's engine requests are not its choices, as in beam search."""
    workload_digest: str = ""
    """Equal for the requests of one application."""
    results: list[ChoiceResult | None] = field(default_factory=list)
    """In order of choice index. A running choice has None."""
    running_choice_count: int = 0

    def start_choices(self, count: int) -> int:
        """Register `count` running choices, and return the index of the first."""
        self.results += [None] * count
        self.running_choice_count += count
        return len(self.results) - count

    def finish_choice(self, index: int, result: ChoiceResult) -> None:
        self.results[index] = result
        self.running_choice_count -= 1


current_request: ContextVar[RequestContext | None] = ContextVar("suffice_request", default=None)
"""Set by the middleware and read in `generate`, because vLLM's handlers drop unknown fields."""


class UsageObserver(Protocol):
    """Receives what each request cost."""

    def record_choice(self, request: RequestContext, result: ChoiceResult) -> None: ...

    def record_audit(
        self, request: RequestContext, result: ChoiceResult, audit: AuditResult
    ) -> None:
        """Called after `record_choice`, possibly after the response was sent."""

    def record_calibration_audit(self, request: RequestContext, token_count: int) -> None:
        """Called with the tokens that online calibration generated after the response ended."""

    def record_child_request(self, role: Role, seconds: float, is_cache_miss: bool) -> None: ...
