"""A typed client for a Suffice server. It needs neither torch nor vLLM."""

from suffice_client.client import AsyncSuffice, Suffice
from suffice_client.types import Calibration, Delta, EarlyStop, Policies, Reply, Savings

__all__ = [
    "AsyncSuffice",
    "Calibration",
    "Delta",
    "EarlyStop",
    "Policies",
    "Reply",
    "Savings",
    "Suffice",
]
