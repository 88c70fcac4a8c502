"""Validates a command's output path before any work starts."""

from collections.abc import Iterable
from pathlib import Path

from suffice_engine.errors import SufficeError


def prepare_output_path(output_path: Path, input_paths: Iterable[Path | str]) -> None:
    """Create the parent of `output_path`. Reject a directory, and any of `input_paths`."""
    if output_path.is_dir():
        raise SufficeError(f"the output {output_path} is a directory; specify a file")
    if any(output_path.resolve() == Path(path).resolve() for path in input_paths):
        raise SufficeError(f"the output {output_path} is one of the inputs; specify another file")
    output_path.parent.mkdir(parents=True, exist_ok=True)
