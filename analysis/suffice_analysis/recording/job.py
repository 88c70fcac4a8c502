"""Starts the engine, and creates or extends a recording."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from suffice_analysis.datasets.problems import Problem, load_problems
from suffice_analysis.evaluation.arms import (
    create_calibration_arms,
    create_comparison_arms,
    create_policy_arm,
    create_policy_context,
)
from suffice_analysis.recording.recorder import RecordingJob, record_jobs
from suffice_analysis.recording.store import Header, Recording, SamplingSettings
from suffice_engine.calibration.profile import Profile, find_profile
from suffice_engine.errors import SufficeError
from suffice_engine.policies.base import Policy
from suffice_engine.vllm.launch import prepare_vllm


@dataclass(frozen=True)
class RecordingConfig:
    model: str
    sources: Sequence[str]
    path: Path
    sampling_options: Mapping[str, Any] = field(default_factory=dict)
    """The specified settings only. The others come from the recording, or are the defaults."""
    policies: Sequence[Policy] = ()
    profile_path: Path | None = None
    comparison_count: int | None = None
    """The number of problems per source that also get the comparison arms. None means all."""
    probes_exhaustively: bool = True
    concurrency: int = 64
    adapter_path: str | None = None
    engine_flags: Sequence[str] = ()


def run_recording(config: RecordingConfig) -> Recording:
    problem_lists = [load_problems(source) for source in config.sources]
    keys: set[str] = set()
    for problem in chain(*problem_lists):
        if problem.key in keys:
            raise SufficeError(
                f"{problem.key} occurs in two sources; rename one file, or use disjoint slices"
            )
        keys.add(problem.key)
    config.path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(config.path.with_name(config.path.name + ".lock"), timeout=0):
            return asyncio.run(_record_problems(config, problem_lists))
    except Timeout:
        raise SufficeError(f"another process is recording into {config.path}") from None


async def _record_problems(
    config: RecordingConfig, problem_lists: list[list[Problem]]
) -> Recording:
    recording = Recording.load(config.path) if config.path.exists() else None
    settings = _resolve_settings(config, recording)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # Keeps the progress bar readable.
    prepare_vllm()
    from suffice_engine.vllm.frontend.offline_engine import OfflineEngine

    with closing(OfflineEngine(config.model, config.engine_flags, config.adapter_path)) as engine:
        if recording is None:
            header = Header(
                identity=engine.identity,
                delimiters=engine.tokenizer_adapter.delimiters,
                settings=settings,
                date=date.today().isoformat(),
            )
            recording = Recording(config.path, header)
        identity = recording.header.identity
        if differences := identity.list_differences(engine.identity):
            raise SufficeError(
                f"{config.path} was recorded with a different model: {'; '.join(differences)}"
            )
        engine.set_harmony_date(recording.header.date)
        profile = find_profile(identity, config.profile_path)
        context = create_policy_context(identity, profile)
        context = replace(context, circuit_unsupported_reason=engine.circuit_unsupported_reason)
        for policy in config.policies:
            policy.build_plan(context)  # Raises SufficeError if this engine cannot run the policy.
        recording.header = recording.header.model_copy(update={"version": 2})
        recording.save()  # Also removes an incomplete last line before new ones are appended.
        jobs = _create_jobs(config, problem_lists, recording.header, profile)
        await record_jobs(engine, recording, jobs, config.concurrency)
        recording.save()
        return recording


def _resolve_settings(config: RecordingConfig, recording: Recording | None) -> SamplingSettings:
    if recording is None:
        return SamplingSettings.from_options(config.sampling_options)
    recorded_options = recording.header.settings.model_dump()
    for name, value in config.sampling_options.items():
        if value != recorded_options[name]:
            flag = "--" + name.replace("_", "-")
            raise SufficeError(
                f"{config.path} was recorded with {flag} {recorded_options[name]}, not {value}"
            )
    return recording.header.settings


def _create_jobs(
    config: RecordingConfig,
    problem_lists: list[list[Problem]],
    header: Header,
    profile: Profile | None,
) -> list[RecordingJob]:
    """Interleave the sources, so that an interrupted recording has problems from all of them."""
    policy_arms = [create_policy_arm(policy, header, profile) for policy in config.policies]
    required_arms = [*create_calibration_arms(header), *policy_arms]
    all_arms = [*required_arms, *create_comparison_arms(header)]

    def create_job(index: int, problem: Problem) -> RecordingJob:
        is_compared = config.comparison_count is None or index < config.comparison_count
        arms = all_arms if is_compared else required_arms
        return RecordingJob(problem, arms, config.probes_exhaustively, has_control=is_compared)

    return [
        create_job(index, problem)
        for index, problems in enumerate(zip_longest(*problem_lists))
        for problem in problems
        if problem
    ]
