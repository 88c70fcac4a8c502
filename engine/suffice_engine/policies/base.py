"""The base class of stop policies, and the plan that a policy makes for a request."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from pydantic import BaseModel, ConfigDict, Field

from suffice_engine.answers.base import FormatName
from suffice_engine.calibration.profile import ModelIdentity, Profile
from suffice_engine.circuit.statement import Statement
from suffice_engine.core.drafts import Draft, DraftResult, DraftSkip
from suffice_engine.core.probes import Observation, Probe
from suffice_engine.core.scanner import Point
from suffice_engine.core.stop import Stop
from suffice_engine.errors import SufficeError

REPORTING_FIELDS = {"shadow", "trace"}
"""The settings of every policy, which do not affect its decisions."""


@dataclass(frozen=True)
class PolicyContext:
    """The properties of the model and the request that are known before generation."""

    model: str = ""
    profile: Profile | None = None
    has_tools: bool = False
    has_grammar: bool = False
    circuit_unsupported_reason: str | None = None
    """The reason why the engine does not support statements, or None if it does."""
    flags: tuple[str, ...] = ()
    """The flags with which `suffice calibrate` runs the model as it is served."""
    answer_format: FormatName | None = None
    """The format that the request asks for, if it specifies one."""
    identity: ModelIdentity | None = None

    def require_circuit(self, policy_name: str) -> None:
        if self.circuit_unsupported_reason:
            raise SufficeError(
                f"{policy_name} cannot run here: {self.circuit_unsupported_reason}", "name"
            )


@dataclass(frozen=True)
class Plan:
    """The resolved policy for one request."""

    policy: "Policy"
    is_shadow: bool = False
    """Whether the stop decision is only reported."""
    note: str | None = None
    """The value of `early_stop.note`."""
    inline_statement: Statement | None = None
    """The statement that the engine inserts into the reasoning."""
    draft_skip_reason: DraftSkip | None = None
    token_ratio: float | None = None
    """What calibration measured for this policy."""


class Policy(BaseModel):
    """A stop criterion and its settings. It is stateless and does no I/O, so replay can run it.

    At each candidate stop position, the state machine calls `probe`, runs the returned probe, and
    then calls `stop` and `draft`. `seen` holds the response's probe results so far, oldest first.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    name: ClassVar[str]
    is_auditable: ClassVar[bool] = True
    """Whether the server may continue reasoning past a sample of stops to measure savings."""

    shadow: bool = Field(default=False, description="Report the stop decision without applying it.")
    trace: bool = Field(default=False, description="List every probe in `early_stop.trace`.")

    def build_plan(self, context: PolicyContext) -> Plan:
        """Return the plan for a request. Override this to depend on the model or the request."""
        return Plan(self)

    def probe(self, point: Point, seen: Sequence[Observation]) -> Probe | None:
        """Return the probe to run at `point`, if any."""
        return None

    def stop(self, point: Point, seen: Sequence[Observation]) -> Stop | None:
        """Return a Stop to end reasoning at `point`, or None to continue."""
        return None

    def draft(
        self, point: Point, seen: Sequence[Observation], drafts: Sequence[DraftResult]
    ) -> Draft | DraftSkip | None:
        """Return the draft to generate at `point`, or the reason for skipping one that is due."""
        return None


def create_plan(policy: Policy, context: PolicyContext) -> Plan:
    """Return the plan of `policy`, with its `shadow` setting applied."""
    plan = policy.build_plan(context)
    return replace(plan, is_shadow=True) if policy.shadow else plan


def get_matching_results(
    point: Point, observations: Sequence[Observation], count: int
) -> Sequence[Observation]:
    """Return the last `count` observations if they end at `point` and agree, or else none."""
    if len(observations) < count or observations[-1].position != point.position:
        return ()
    results = observations[-count:]
    answer = results[-1].canonical_answer
    is_match = answer and all(result.canonical_answer == answer for result in results)
    return results if is_match else ()
