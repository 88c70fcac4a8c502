"""The settings of `auto` that calibration tests, and the policies that they describe."""

from collections.abc import Mapping

from suffice_engine.answers.base import FormatName
from suffice_engine.calibration.profile import Candidate, ThresholdCandidate
from suffice_engine.policies.base import REPORTING_FIELDS, Policy
from suffice_engine.policies.confidence import Confidence
from suffice_engine.policies.doubt import Doubt
from suffice_engine.policies.draft import DEFAULT_DRAFT_SETTINGS, DraftSchedule
from suffice_engine.policies.math_only import MathOnlyPolicy


def create_probe_settings(policy: Confidence) -> ThresholdCandidate:
    """Return every setting of `policy` and of the MathOnlyPolicy around it, defaults included."""
    wrapper = MathOnlyPolicy(inner_policy=policy)
    settings = policy.model_dump(exclude=REPORTING_FIELDS)
    settings |= wrapper.model_dump(exclude={"inner_policy", *REPORTING_FIELDS})
    return ThresholdCandidate.model_validate({"rule": policy.name, **settings})


def build_probe_policy(settings: ThresholdCandidate) -> Policy:
    """Return the policy that `settings` describes. This is the inverse of the function above."""
    policy_class = Doubt if settings.rule == Doubt.name else Confidence
    return MathOnlyPolicy(
        inner_policy=policy_class(**settings.model_dump(include=set(policy_class.model_fields))),
        max_probe_tokens=settings.max_probe_tokens,
        max_non_math_probes=settings.max_non_math_probes,
    )


def build_candidate_policy(candidate: Candidate, answer_format: FormatName | None) -> Policy:
    """Return the policy of `candidate` for a request that asks for `answer_format`."""
    probe_policy = build_probe_policy(candidate.probes) if candidate.probes else None
    if candidate.draft is None:
        return probe_policy or Policy()
    return DraftSchedule(
        answer_format=answer_format, settings=candidate.draft, inner_policy=probe_policy
    )


def _create_draft_candidate(answer_format: FormatName, **overrides: object) -> Candidate:
    probes = THRESHOLD_CANDIDATES[0] if answer_format is FormatName.MATH else None
    draft = DEFAULT_DRAFT_SETTINGS[answer_format].model_copy(update=overrides)
    return Candidate(answer_format=answer_format, probes=probes, draft=draft)


THRESHOLD_CANDIDATES = tuple(
    create_probe_settings(Doubt(threshold=threshold)) for threshold in (0.98, 0.95, 0.9, 0.8)
)
CANDIDATES: Mapping[FormatName, tuple[Candidate, ...]] = {
    FormatName.MATH: (
        Candidate(probes=THRESHOLD_CANDIDATES[0]),
        _create_draft_candidate(FormatName.MATH, max_tokens=200),
        _create_draft_candidate(FormatName.MATH),
        *(Candidate(probes=settings) for settings in THRESHOLD_CANDIDATES[1:]),
    ),
    FormatName.JSON: (
        *(_create_draft_candidate(FormatName.JSON, threshold=value) for value in (0.999, 0.99)),
        *(
            _create_draft_candidate(FormatName.JSON, threshold=value, confirm=False)
            for value in (0.99, 0.97, 0.9)
        ),
    ),
    **{
        answer_format: tuple(
            _create_draft_candidate(answer_format, threshold=threshold)
            for threshold in (0.999, 0.99, 0.97, 0.9)
        )
        for answer_format in (FormatName.TOOL_CALL, FormatName.SHORT_TEXT)
    },
}
"""By format, in the order of testing. Testing ends at the first candidate that fails."""
