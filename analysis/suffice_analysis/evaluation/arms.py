"""An arm is one experimental condition: a policy, a separately sampled run or the oracle."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal

from suffice_analysis.evaluation.replay import Missing, MissingArm, ReplayResult, replay_trace
from suffice_analysis.evaluation.sufficiency import replay_oracle
from suffice_analysis.recording.store import Header
from suffice_analysis.recording.trace import BASELINE_ARM, NO_REASONING_ARM, RESEEDED_ARM, Trace
from suffice_engine.answers.base import FormatName
from suffice_engine.calibration.profile import Candidate, ModelIdentity, Profile
from suffice_engine.circuit.statement import Statement
from suffice_engine.policies.agreement import Agreement
from suffice_engine.policies.auto import Auto
from suffice_engine.policies.base import Plan, Policy, PolicyContext, create_plan
from suffice_engine.policies.budget import Budget
from suffice_engine.policies.candidates import CANDIDATES, build_candidate_policy
from suffice_engine.policies.confidence import Confidence
from suffice_engine.policies.deer import Deer
from suffice_engine.policies.dynasor import Dynasor
from suffice_engine.policies.registry import serialize_policy

ArmKind = Literal["auto", "policy", "budget", "baseline"]
_KINDS_BY_POLICY: dict[type[Policy], ArmKind] = {Auto: "auto", Budget: "budget"}

COMPARISON_POLICIES = (
    Confidence(),
    Agreement(),
    Deer(),
    Dynasor(),
    Budget(tokens=256),
    Budget(tokens=1024),
)


@dataclass(frozen=True)
class Arm:
    label: str
    kind: ArmKind
    replay: Callable[[Trace], ReplayResult | Missing]


def format_policy_label(policy: Policy) -> str:
    """Return the name and non-default settings of `policy`. A budget always shows its size."""
    spec = serialize_policy(policy)
    if isinstance(policy, Budget):
        spec |= {"tokens": policy.tokens}
    return " ".join(policy.name if key == "name" else f"{key}={spec[key]}" for key in spec)


def create_policy_context(identity: ModelIdentity, profile: Profile | None) -> PolicyContext:
    """Return the context that the server gives a policy for the model `identity`."""
    adapter_flags = ("--adapter=DIRECTORY",) if identity.adapter else ()
    return PolicyContext(identity.model, profile, flags=(*identity.flags, *adapter_flags))


def create_policy_arm(policy: Policy, header: Header, profile: Profile | None = None) -> Arm:
    @cache
    def get_plan(has_tools: bool, has_grammar: bool, answer_format: FormatName | None) -> Plan:
        context = create_policy_context(header.identity, profile)
        return create_plan(
            policy,
            replace(
                context, has_tools=has_tools, has_grammar=has_grammar, answer_format=answer_format
            ),
        )

    def replay_policy(trace: Trace) -> ReplayResult | Missing:
        plan = get_plan(trace.has_tools, trace.has_grammar, trace.answer_format)
        return replay_trace(trace, plan, header.settings.max_reasoning_tokens)

    label, kind = format_policy_label(policy), _KINDS_BY_POLICY.get(type(policy), "policy")
    if inline := get_plan(False, False, None).inline_statement:
        # The name includes every setting, so a changed default never matches an older run.
        return _create_sampled_arm(label, kind, f"inline {inline.model_dump_json()}", inline)
    return Arm(label, kind, replay_policy)


def create_candidate_arm(candidate: Candidate, header: Header) -> Arm:
    """Return `auto` with a profile that selects `candidate`. Other formats keep their baseline."""

    @cache
    def get_plan(answer_format: FormatName | None) -> Plan:
        return Plan(build_candidate_policy(candidate, answer_format))

    def replay_candidate(trace: Trace) -> ReplayResult | Missing:
        if get_calibration_format(trace) is not candidate.answer_format:
            return ReplayResult(trace, trace.baseline)
        plan = get_plan(trace.answer_format)
        return replay_trace(trace, plan, header.settings.max_reasoning_tokens)

    return Arm(str(candidate), "auto", replay_candidate)


def get_calibration_format(trace: Trace) -> FormatName:
    """A request that specifies no format uses the levels for mathematical answers."""
    return trace.answer_format or FormatName.MATH


def create_baseline_arm() -> Arm:
    return _create_sampled_arm("baseline", "baseline", BASELINE_ARM)


def create_calibration_arms(
    header: Header, answer_formats: Collection[FormatName] = tuple(FormatName)
) -> list[Arm]:
    """Return the baseline and the candidates of `auto` for `answer_formats`."""
    candidate_arms = [
        create_candidate_arm(candidate, header)
        for answer_format, candidates in CANDIDATES.items()
        if answer_format in answer_formats
        for candidate in candidates
    ]
    return [create_baseline_arm(), *candidate_arms]


def create_comparison_arms(header: Header) -> list[Arm]:
    """Return the comparison policies, the oracle, and the two resampled runs."""
    max_tokens = header.settings.max_reasoning_tokens
    return [
        *(create_policy_arm(policy, header) for policy in COMPARISON_POLICIES),
        Arm("oracle", "baseline", partial(replay_oracle, max_reasoning_tokens=max_tokens)),
        _create_sampled_arm("baseline, reseeded", "baseline", RESEEDED_ARM),
        _create_sampled_arm("no reasoning", "baseline", NO_REASONING_ARM),
    ]


def _create_sampled_arm(
    label: str, kind: ArmKind, name: str, inline: Statement | None = None
) -> Arm:
    """Return an arm whose response is stored under `name`, not derived from the baseline."""

    def get_result(trace: Trace) -> ReplayResult | MissingArm:
        if name not in trace.responses_by_arm:
            return MissingArm(name, inline)
        records = trace.inline_records.get(name, ())
        return ReplayResult(trace, trace.responses_by_arm[name], inline_records=records)

    return Arm(label, kind, get_result)
