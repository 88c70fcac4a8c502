"""A versioned SQLite database in the state directory, shared by the API servers of a host."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from suffice_engine.errors import SufficeError

_LOCK_TIMEOUT_SECONDS = 10


class StateError(SufficeError):
    """The database is on a full or read-only disk, is damaged, or has another version."""


@dataclass(frozen=True)
class StateDatabase:
    """Its methods block, so a server calls them in a worker thread."""

    path: Path
    version: int
    schema: Sequence[str]
    """The statements that initialize a new database."""

    @contextmanager
    def open_transaction(self, is_read_only: bool = False) -> Iterator[sqlite3.Connection]:
        """Commit if the block completes. Unless `is_read_only`, exclude other writers meanwhile."""
        try:
            if not is_read_only:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            uri = f"{self.path.absolute().as_uri()}?mode={'ro' if is_read_only else 'rwc'}"
            connection = sqlite3.connect(
                uri, timeout=_LOCK_TIMEOUT_SECONDS, uri=True, autocommit=True
            )
            with closing(connection):
                connection.execute("BEGIN" if is_read_only else "BEGIN IMMEDIATE")
                self._check_version(connection)
                yield connection
                connection.execute("COMMIT")
        except (sqlite3.Error, OSError) as error:
            raise StateError(f"cannot use {self.path}: {error}") from None

    def _check_version(self, connection: sqlite3.Connection) -> None:
        ((version,),) = connection.execute("PRAGMA user_version")
        if version == 0:
            for statement in (*self.schema, f"PRAGMA user_version = {self.version}"):
                connection.execute(statement)
        elif version != self.version:
            raise StateError(
                f"cannot use {self.path}: it has version {version}, "
                f"and this release reads version {self.version}"
            )
