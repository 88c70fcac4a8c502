"""The `off` policy."""

from suffice_engine.policies.base import Policy


class Off(Policy):
    """Unmodified vLLM output: no probes, early exit or safeguards."""

    name = "off"
