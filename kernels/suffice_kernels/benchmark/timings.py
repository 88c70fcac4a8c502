"""Aggregates decode kernel timings into table rows: per shape, per batch size, and overall."""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import NamedTuple


class Timing(NamedTuple):
    shape: str
    batch_size: int
    microseconds: float
    bandwidth_utilization: float
    """KV cache read throughput divided by the device's copy bandwidth."""
    speedups: Mapping[str, float]
    """The time of each baseline kernel divided by the time of the decode kernel."""


def build_timing_rows(timings: Sequence[Timing]) -> list[list[str]]:
    """Return a header row, then a row for each shape, for each batch size, and for all shapes."""
    groups = [(timing.shape, [timing]) for timing in timings]
    for batch_size in sorted({timing.batch_size for timing in timings}):
        batch_timings = [timing for timing in timings if timing.batch_size == batch_size]
        groups.append((f"batch {batch_size}", batch_timings))
    groups.append((f"all {len(timings)} shapes", list(timings)))
    speedup_columns = (f"speedup over {name}" for name in timings[0].speedups)
    header = ["heads, batch", "time (µs)", "bandwidth utilization", *speedup_columns]
    return [header, *([label, *_format_cells(group)] for label, group in groups)]


def _format_cells(timings: Sequence[Timing]) -> list[str]:
    """Return the ranges of time and utilization, and the geometric mean of each speedup."""
    return [
        _format_range([timing.microseconds for timing in timings], ".1f"),
        _format_range([timing.bandwidth_utilization for timing in timings], ".0%"),
        *(
            f"{geometric_mean(timing.speedups[name] for timing in timings):.2f}"
            for name in timings[0].speedups
        ),
    ]


def _format_range(values: Sequence[float], format_spec: str) -> str:
    low, high = format(min(values), format_spec), format(max(values), format_spec)
    return high if low == high else f"{low} to {high}"
