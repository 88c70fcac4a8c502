"""GET /v1/calibration. Like every route under /v1, it requires vLLM's API key."""

import asyncio

from fastapi import APIRouter, Request

from suffice_client.types import Calibration, WorkloadStatus
from suffice_engine.calibration.database import StateError
from suffice_engine.calibration.workload import DEFAULT_RISK, CalibrationConfig, Workload
from suffice_engine.online.calibrator import OnlineCalibrator
from suffice_engine.online.tracker import describe_level

router = APIRouter()


@router.get("/v1/calibration")
async def get_calibration(request: Request) -> Calibration:
    """Return the state, level, bound and progress of each workload of the served model."""
    state = request.app.state.suffice
    calibrator: OnlineCalibrator | None = state.engine.calibrator
    if calibrator is None:
        return Calibration(enabled=False, risk=DEFAULT_RISK, note=None, data=[])
    try:
        workloads = await asyncio.to_thread(calibrator.store.load_workloads)
    except StateError as error:
        return Calibration(enabled=True, risk=calibrator.risk, note=str(error), data=[])
    identity = state.request_parser.policy_context.identity
    statuses = [
        _build_status(key, workload, calibrator.get_config(key, workload))
        for key, workload in workloads.items()
        if workload.identity.model_copy(update={"adapter": None}) == identity
    ]
    return Calibration(
        enabled=True, risk=calibrator.risk, note=calibrator.store_error, data=statuses
    )


def _build_status(key: str, workload: Workload, config: CalibrationConfig) -> WorkloadStatus:
    arm, traffic = workload.select_arm(config), workload.traffic
    totals = workload.get_totals(arm or next(iter(config.candidates_by_arm)))
    return WorkloadStatus(
        id=key,
        model=workload.identity.model,
        format=workload.answer_format,
        is_pool=workload.is_pool,
        state=workload.get_state(config).value,
        level=describe_level(arm, config),
        bound=totals.upper_bound if totals.compared_count else None,
        token_ratio=totals.token_ratio if totals.audit_count else None,
        progress=workload.compute_progress(config),
        requests=traffic.request_count,
        audits=traffic.audit_count,
        served_tokens=traffic.served_token_count,
        audit_tokens=traffic.audit_token_count,
        epoch=workload.epoch,
    )
