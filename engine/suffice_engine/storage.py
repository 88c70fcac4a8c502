"""Reads and writes files in Suffice's own formats."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from suffice_engine.errors import SufficeError, format_validation_error


@contextmanager
def read_validated_file(path: Path, format_name: str) -> Iterator[str]:
    """Yield the text of `path`. Read and validation errors become a SufficeError that names it."""
    try:
        yield path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SufficeError(f"cannot read the {format_name} {path}: {error}") from None
    except ValidationError as error:
        detail = format_validation_error(error)
        raise SufficeError(f"{path} is not a valid {format_name}: {detail}") from None


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. On success it is synced and renamed to `path`."""
    path = path.resolve()  # Replaces the target of a symbolic link, not the link.
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
