"""Early exit for reasoning models. These names are the API for policy authors."""

from suffice_engine.core.probes import Observation, Probe
from suffice_engine.core.scanner import Boundary, Point
from suffice_engine.core.stop import Stop
from suffice_engine.policies.base import Policy

__all__ = ["Boundary", "Observation", "Point", "Policy", "Probe", "Stop"]
