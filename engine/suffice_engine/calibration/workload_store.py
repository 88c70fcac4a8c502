"""Stores the workloads of online calibration in the state directory."""

import secrets
import sqlite3
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from suffice_engine.calibration.database import StateDatabase, StateError
from suffice_engine.calibration.digest import compute_key
from suffice_engine.calibration.workload import (
    ArmOutcome,
    CalibrationConfig,
    Traffic,
    Workload,
)
from suffice_engine.errors import format_validation_error

STORE_FILE_NAME = "calibration.sqlite"
MAX_WORKLOADS = 256
MAX_PROMPTS = 100_000
_IDLE_SECONDS = 7 * 24 * 3600
"""A workload that has been idle this long may be replaced by a new one."""
_SCHEMA = (
    "CREATE TABLE workloads (key TEXT PRIMARY KEY, updated_at REAL, document TEXT)",
    "CREATE TABLE prompts (digest TEXT UNIQUE)",
    "CREATE TABLE secret (value TEXT)",
)


@dataclass(frozen=True)
class AuditSample:
    prompt_digest: str
    epoch: int
    baseline_token_count: int
    outcomes: Mapping[str, ArmOutcome]


@dataclass
class WorkloadUpdate:
    """What one process has observed since its last write."""

    new_workload: Workload
    """Stored if the workload does not exist yet."""
    config: CalibrationConfig
    traffic: Traffic = field(default_factory=Traffic)
    samples: list[AuditSample] = field(default_factory=list)


class WorkloadStore:
    """Every method blocks, and raises StateError if the database cannot be used."""

    def __init__(self, state_directory: Path) -> None:
        self._database = StateDatabase(state_directory / STORE_FILE_NAME, 1, _SCHEMA)

    def get_secret(self) -> str:
        """Return a random value that is constant for this state directory."""
        with self._database.open_transaction() as connection:
            connection.execute(
                "INSERT INTO secret SELECT ? WHERE NOT EXISTS (SELECT 1 FROM secret)",
                (secrets.token_hex(16),),
            )
            return str(connection.execute("SELECT value FROM secret").fetchone()[0])

    def load_workloads(self) -> dict[str, Workload]:
        with self._database.open_transaction(is_read_only=True) as connection:
            rows = connection.execute("SELECT key, document FROM workloads ORDER BY rowid")
            return {key: self._parse_workload(document) for key, document in rows}

    def apply_updates(self, updates: Mapping[str, WorkloadUpdate]) -> dict[str, Workload]:
        """Return the updated workloads. A new one is omitted if there are MAX_WORKLOADS already."""
        workloads = {}
        with self._database.open_transaction() as connection:
            for key, update in updates.items():
                query = "SELECT document FROM workloads WHERE key = ?"
                row = connection.execute(query, (key,)).fetchone()
                if not (row or update.new_workload.is_pool or _allocate_row(connection)):
                    continue
                document = row[0] if row else update.new_workload.model_dump_json()
                workloads[key] = workload = self._parse_workload(document)
                for sample in update.samples:
                    digest = compute_key(key, sample.epoch, sample.prompt_digest)
                    if sample.epoch == workload.epoch and _add_prompt(connection, digest):
                        workload.add_audit(
                            update.config, sample.baseline_token_count, sample.outcomes
                        )
                workload.add_traffic(update.config, update.traffic)
                connection.execute(
                    "INSERT INTO workloads VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE "
                    "SET updated_at = excluded.updated_at, document = excluded.document",
                    (key, time.time(), workload.model_dump_json()),
                )
        return workloads

    def _parse_workload(self, document: str) -> Workload:
        try:
            return Workload.model_validate_json(document)
        except ValidationError as error:
            cause = format_validation_error(error)
            raise StateError(f"{self._database.path} has an invalid workload: {cause}") from None


def _allocate_row(connection: sqlite3.Connection) -> bool:
    ((row_count,),) = connection.execute("SELECT count(*) FROM workloads")
    query = "DELETE FROM workloads WHERE updated_at < ?"
    return bool(
        row_count < MAX_WORKLOADS
        or connection.execute(query, (time.time() - _IDLE_SECONDS,)).rowcount
    )


def _add_prompt(connection: sqlite3.Connection, digest: str) -> bool:
    """Return False for a repeat, which is not an independent sample."""
    cursor = connection.execute("INSERT OR IGNORE INTO prompts VALUES (?)", (digest,))
    if not cursor.rowcount:
        return False
    last_expired_row = (cursor.lastrowid or 0) - MAX_PROMPTS
    connection.execute("DELETE FROM prompts WHERE rowid <= ?", (last_expired_row,))
    return True
