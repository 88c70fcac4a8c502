"""Limits the tokens that a workload's audits cost while it is in shadow mode."""

from dataclasses import dataclass

AUDIT_TOKEN_SHARE = 0.14
"""Audit tokens per served token."""
_MAX_BURST_AUDIT_COUNT = 8


@dataclass
class AuditBudget:
    """A token bucket. An audit reserves the mean cost so far, and is then charged its true cost."""

    available_token_count: float = 0
    _response_count: int = 0
    _served_token_count: int = 0
    _audit_count: int = 0
    _spent_token_count: int = 0

    @property
    def _mean_cost(self) -> float:
        """The prior is one audit that cost as much as a mean response."""
        prior_cost = self._served_token_count / max(1, self._response_count)
        return (prior_cost + self._spent_token_count) / (1 + self._audit_count)

    def add_served_tokens(self, token_count: int) -> None:
        self._response_count += 1
        self._served_token_count += token_count
        self.available_token_count = min(
            _MAX_BURST_AUDIT_COUNT * self._mean_cost,
            self.available_token_count + AUDIT_TOKEN_SHARE * token_count,
        )

    def reserve_tokens(self) -> float | None:
        """Return the reserved tokens, or None if too few are available for an audit."""
        if not 0 < self._mean_cost <= self.available_token_count:
            return None
        self.available_token_count -= self._mean_cost
        return self._mean_cost

    def charge_tokens(self, token_count: int, reserved_token_count: float) -> None:
        self.available_token_count += reserved_token_count - token_count
        self._audit_count += 1
        self._spent_token_count += token_count
