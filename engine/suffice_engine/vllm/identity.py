"""Identifies the served weights, for matching against a profile."""

import hashlib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import try_to_load_from_cache

from suffice_engine.calibration.profile import ModelIdentity
from suffice_engine.vllm.attention_flags import get_attention, get_checkpoint_directory

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_SAMPLE_COUNT, _SAMPLE_BYTES = 256, 4096
_WEIGHT_FILE_NAMES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "adapter_model.safetensors",
)


def identify_model(vllm_config: "VllmConfig") -> ModelIdentity:
    config, load_config = vllm_config.model_config, vllm_config.load_config
    directory = Path(config.model)
    revision = compute_fingerprint(config.model, config.revision, load_config.download_dir)
    if checkpoint := get_checkpoint_directory(vllm_config):
        directory, revision = Path(checkpoint), f"{revision}+{compute_fingerprint(checkpoint)}"
    return ModelIdentity(
        model=str(directory.resolve()) if directory.is_dir() else config.model,
        revision=None if load_config.load_format == "dummy" else revision,
        quantization=config.quantization,
        attention=get_attention(vllm_config),
    )


@cache
def compute_fingerprint(
    source: str, revision: str | None = None, cache_dir: str | None = None
) -> str:
    """Hash evenly spaced samples of the weight files of `source`, a directory or a cached repo id.

    Hashing entire files would add minutes to startup, and training changes nearly every page.
    """
    directory = (
        Path(source) if Path(source).is_dir() else _find_snapshot(source, revision, cache_dir)
    )
    files = (
        sorted(directory.glob("*.safetensors")) or sorted(directory.glob("*.bin"))
        if directory
        else []
    )
    if not files:
        return f"{source}@{revision or 'main'}"
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample_index in range(_SAMPLE_COUNT):
                file.seek(size * sample_index // _SAMPLE_COUNT)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def _find_snapshot(repository: str, revision: str | None, cache_dir: str | None) -> Path | None:
    if "://" in repository:
        return None
    cached_paths = (
        try_to_load_from_cache(repository, name, cache_dir, revision) for name in _WEIGHT_FILE_NAMES
    )
    return next((Path(path).parent for path in cached_paths if isinstance(path, str)), None)
