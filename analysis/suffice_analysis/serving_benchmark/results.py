"""The measurements of a serving benchmark, and the file that stores them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from suffice_engine.storage import read_validated_file, write_text_atomically


@dataclass
class Timing:
    """The measurements of one request. Times are in seconds."""

    problem_key: Annotated[str, Field(alias="problem")]
    seconds: float = 0
    time_to_first_answer: Annotated[float | None, Field(alias="first_answer")] = None
    max_inter_token_latency: Annotated[float, Field(alias="longest_pause")] = 0
    token_count: Annotated[int, Field(alias="tokens")] = 0
    """Completion, probe and discarded tokens."""
    recomputed_token_count: Annotated[int, Field(alias="recomputed")] = 0
    is_stopped: Annotated[bool, Field(alias="stopped")] = False
    is_correct: Annotated[bool | None, Field(alias="right")] = None


@dataclass(frozen=True)
class Run:
    """The measurements of one arm at one concurrency."""

    label: str
    concurrency: int
    seconds: float
    timings: list[Timing]
    saturated_rate: Annotated[float, Field(alias="full_rate")]
    """Requests per second while every client was busy, which excludes the final stragglers."""

    def concatenate(self, next_run: "Run") -> "Run":
        timings = self.timings + next_run.timings
        saturated_seconds = sum(len(run.timings) / run.saturated_rate for run in (self, next_run))
        seconds = self.seconds + next_run.seconds
        return Run(self.label, self.concurrency, seconds, timings, len(timings) / saturated_seconds)


class _BenchFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal["suffice-bench"] = "suffice-bench"
    version: Literal[1] = 1
    runs: list[Run]


def save_runs(runs: Sequence[Run], path: Path) -> None:
    write_text_atomically(path, _BenchFile(runs=list(runs)).model_dump_json(by_alias=True) + "\n")


def load_runs(path: Path) -> list[Run]:
    with read_validated_file(path, "bench file") as text:
        return _BenchFile.model_validate_json(text).runs
