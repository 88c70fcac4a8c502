"""Merges the online calibration of several replicas into the results of one calibration."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from suffice_analysis.evaluation.calibration import Calibration, certify_results
from suffice_engine.answers.base import FormatName
from suffice_engine.calibration.certification import CandidateResult, compute_anytime_bound
from suffice_engine.calibration.profile import ModelIdentity
from suffice_engine.calibration.workload import ArmTotals, CalibrationConfig, Workload
from suffice_engine.calibration.workload_store import WorkloadStore
from suffice_engine.errors import SufficeError
from suffice_engine.policies.candidates import CANDIDATES

_COUNT_FIELDS = (
    "audit_count",
    "compared_count",
    "changed_count",
    "baseline_token_count",
    "total_token_count",
)


def calibrate_from_state(
    model: str, directories: Sequence[Path], risks: Sequence[float], confidence: float
) -> Calibration:
    """Certify each format on the audits of all its workloads in `directories`."""
    if len({directory.resolve() for directory in directories}) < len(directories):
        raise SufficeError("--from-state repeats a directory, whose audits would count twice")
    workloads = [
        workload
        for directory in directories
        for workload in WorkloadStore(directory).load_workloads().values()
    ]
    identity = _select_identity(model, workloads)
    workloads_by_format = defaultdict(list)
    for workload in workloads:
        if workload.identity == identity and workload.totals_by_arm:
            workloads_by_format[workload.answer_format or FormatName.MATH].append(workload)
    if not workloads_by_format:
        raise SufficeError(f"the state has no audits of {model} yet")
    results_by_format = {
        answer_format: _merge_workloads(members, answer_format, max(risks), 1 - confidence)
        for answer_format, members in workloads_by_format.items()
    }
    return certify_results(identity, results_by_format, risks, confidence)


def _select_identity(model: str, workloads: Sequence[Workload]) -> ModelIdentity:
    identities = {workload.identity for workload in workloads if not workload.identity.adapter}
    names = (model, str(Path(model).resolve()))
    matches = [identity for identity in identities if identity.model in names]
    if len(matches) != 1:
        found = "; ".join(sorted(f"{entry.model} ({entry.revision})" for entry in identities))
        raise SufficeError(
            f"the state must have one set of weights of {model}, and has: {found or 'no model'}"
        )
    return matches[0]


def _merge_workloads(
    workloads: Sequence[Workload], answer_format: FormatName, risk: float, alpha: float
) -> list[CandidateResult]:
    """A candidate that one workload refutes is not certified, however many audits others have."""
    results = []
    for arm, candidate in CalibrationConfig(CANDIDATES[answer_format]).candidates_by_arm.items():
        totals = [workload.get_totals(arm) for workload in workloads]
        merged = ArmTotals(
            **{field: sum(getattr(entry, field) for entry in totals) for field in _COUNT_FIELDS}
        )
        if not any(entry.is_refuted(risk) for entry in totals):
            counts = merged.changed_count, merged.compared_count
            merged.upper_bound = compute_anytime_bound(*counts, alpha)
        results.append(merged.build_result(candidate))
    return results
