"""Records prompts or loads a recording, calibrates on it, and saves the profile."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from suffice_analysis.datasets.problems import load_problems
from suffice_analysis.evaluation.calibration import (
    Calibration,
    calibrate_corpus,
    compute_min_sample_size,
)
from suffice_analysis.evaluation.corpus import Corpus
from suffice_analysis.evaluation.state_merge import calibrate_from_state
from suffice_analysis.output_path import prepare_output_path
from suffice_analysis.recording.job import RecordingConfig, run_recording
from suffice_engine.calibration.profile import find_previous_profile
from suffice_engine.calibration.workload_store import STORE_FILE_NAME
from suffice_engine.errors import SufficeError


def run_calibration(
    config: RecordingConfig, risks: Sequence[float], confidence: float, output_path: Path
) -> None:
    """Write a profile to `output_path`. If `config` has no sources, no model is loaded."""
    _check_fractions(risks, confidence)
    prepare_output_path(output_path, [config.path, *config.sources])
    corpus = (
        _record_corpus(config, max(risks), confidence) if config.sources else _load_corpus(config)
    )
    _save_calibration(calibrate_corpus(corpus, risks, confidence), config.model, output_path)


def run_state_calibration(
    model: str,
    state_directories: Sequence[Path],
    risks: Sequence[float],
    confidence: float,
    output_path: Path,
) -> None:
    """Write a profile from the online calibration in `state_directories`."""
    _check_fractions(risks, confidence)
    prepare_output_path(
        output_path, [directory / STORE_FILE_NAME for directory in state_directories]
    )
    calibration = calibrate_from_state(model, state_directories, risks, confidence)
    _save_calibration(calibration, model, output_path)


def _check_fractions(risks: Sequence[float], confidence: float) -> None:
    for flag, value in [*(("--risk", risk) for risk in risks), ("--confidence", confidence)]:
        if not 0 < value < 1:
            raise SufficeError(f"{flag} must be between 0 and 1, not {value}")


def _save_calibration(calibration: Calibration, model: str, output_path: Path) -> None:
    """Keep the previous profile's layers, and its levels for the formats that were not tested."""
    print(calibration)
    if (profile := calibration.profile) is None:
        raise SufficeError("no risk could be certified, so no profile was written")
    if previous := find_previous_profile(profile.identity, output_path):
        formats = {result.candidate.answer_format for result in calibration.results}
        kept_levels = [level for level in previous.levels if level.answer_format not in formats]
        fields: dict[str, object] = {
            "layers": previous.layers,
            "levels": (*kept_levels, *profile.levels),
        }
        if kept_levels:
            fields["confidence"] = min(profile.confidence, previous.confidence)
        profile = profile.model_copy(update=fields)
    profile.save(output_path)
    arguments = shlex.join([model, *profile.identity.flags, "--profile", str(output_path)])
    print(f"Wrote {output_path}. Serve with: suffice serve {arguments}")


def _record_corpus(config: RecordingConfig, max_risk: float, confidence: float) -> Corpus:
    if not config.path.exists():  # Fail before recording if no risk could be certified.
        prompt_count = sum(len(load_problems(source)) for source in config.sources)
        if prompt_count < (min_count := compute_min_sample_size(max_risk, confidence)):
            raise SufficeError(
                f"the sample is too small: {prompt_count} prompts, "
                f"and risk {max_risk} needs {min_count}"
            )
    recording = run_recording(replace(config, comparison_count=0, probes_exhaustively=False))
    return Corpus.merge_recordings([recording])


def _load_corpus(config: RecordingConfig) -> Corpus:
    if config.engine_flags or config.adapter_path or config.sampling_options:
        raise SufficeError("sampling flags, vLLM flags and --adapter require PROMPTS")
    corpus = Corpus.load([config.path])
    recorded_model = corpus.header.identity.model
    if recorded_model not in (config.model, str(Path(config.model).resolve())):
        raise SufficeError(f"{config.path} is a recording of {recorded_model}, not {config.model}")
    return corpus
