"""The sums behind /v1/savings, shared by the API server processes of a host across restarts."""

import logging
import sqlite3
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from suffice_engine.calibration.database import StateDatabase, StateError
from suffice_engine.calibration.digest import compute_digest
from suffice_engine.calibration.profile import ModelIdentity
from suffice_server.metrics import PolicyLabels

logger = logging.getLogger("vllm.suffice")  # A child of vLLM's logger shares its handlers.

FILE_NAME = "savings.sqlite"
MAX_TRACKED_KEYS = 100_000

type Sums = Mapping[tuple[PolicyLabels, str], float]
"""By row and by the name of the sum. The names are part of the file format."""

_VERSION = 1
_OCCURRENCES_TABLE = "CREATE TABLE occurrences (key INTEGER UNIQUE, count INTEGER)"
_SUMS_TABLE = (
    "CREATE TABLE sums (model TEXT, policy TEXT, settings TEXT, mode TEXT, name TEXT, value REAL, "
    "PRIMARY KEY (model, policy, settings, mode, name))"
)


class SavingsStore:
    """Its methods block and are not thread-safe. They use memory while the file is unusable."""

    def __init__(self, state_directory: Path, identity: ModelIdentity) -> None:
        self.is_persistent = True
        """False from a failed transaction until the sums are next saved."""
        self._database = StateDatabase(
            state_directory / FILE_NAME, _VERSION, (_SUMS_TABLE, _OCCURRENCES_TABLE)
        )
        self._model_key = compute_digest(identity.model_dump_json(exclude_defaults=True)).hex()
        self._saved_sums: Sums = {}
        self._unsaved_sums: dict[tuple[PolicyLabels, str], float] = defaultdict(float)
        self._fallback = sqlite3.connect(":memory:", autocommit=True, check_same_thread=False)
        self._fallback.execute(_OCCURRENCES_TABLE)

    def count_repeats(self, keys: Sequence[object]) -> list[int]:
        """Record `keys`, and return how often each has occurred before with this model."""
        if not keys:
            return []
        digests = [compute_digest((self._model_key, key)) for key in keys]
        try:
            with self._database.open_transaction() as connection:
                return _count_repeats(connection, digests)
        except StateError as error:
            self._report_failure(error)
            return _count_repeats(self._fallback, digests)

    def add_sums(self, increments: Sums) -> Sums:
        """Add `increments`, and return this model's sums over all processes."""
        for key, value in increments.items():
            self._unsaved_sums[key] += value
        rows = [
            (self._model_key, *labels, name, value)
            for (labels, name), value in self._unsaved_sums.items()
        ]
        try:
            with self._database.open_transaction() as connection:
                connection.executemany(
                    "INSERT INTO sums VALUES (?, ?, ?, ?, ?, ?) "
                    "ON CONFLICT DO UPDATE SET value = value + excluded.value",
                    rows,
                )
                sums = self._read_sums(connection)
        except StateError as error:
            self._report_failure(error)
            with suppress(StateError), self._database.open_transaction(True) as connection:
                self._saved_sums = self._read_sums(connection)
            return {
                key: self._saved_sums.get(key, 0) + self._unsaved_sums.get(key, 0)
                for key in {*self._saved_sums, *self._unsaved_sums}
            }
        if rows and not self.is_persistent:
            logger.info("Suffice: savings are saved in %s again.", self._database.path)
            self.is_persistent = True
        self._saved_sums = sums
        self._unsaved_sums.clear()
        return sums

    def _read_sums(self, connection: sqlite3.Connection) -> Sums:
        rows = connection.execute(
            "SELECT policy, settings, mode, name, value FROM sums WHERE model = ?",
            (self._model_key,),
        )
        return {(PolicyLabels(*labels), name): value for *labels, name, value in rows}

    def _report_failure(self, error: StateError) -> None:
        if self.is_persistent:
            logger.warning(
                "Suffice: %s. New savings stay in this process's memory until that file in "
                "--state-dir can be written. Serving continues.",
                error,
            )
        self.is_persistent = False


def _count_repeats(connection: sqlite3.Connection, digests: Sequence[bytes]) -> list[int]:
    """Also evict the oldest keys beyond MAX_TRACKED_KEYS."""
    repeat_counts = []
    for digest in digests:
        ((count,),) = connection.execute(
            "INSERT INTO occurrences VALUES (?, 1) "
            "ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count",
            (int.from_bytes(digest, signed=True),),
        )
        repeat_counts.append(count - 1)
    connection.execute(
        "DELETE FROM occurrences WHERE rowid <= (SELECT max(rowid) FROM occurrences) - ?",
        (MAX_TRACKED_KEYS,),
    )
    return repeat_counts
