"""Tests the aggregation of kernel timings."""

from suffice_kernels.benchmark.timings import Timing, build_timing_rows


def test_batch_rows_hold_ranges_and_geometric_means():
    timings = [
        Timing("long", 8, 40.0, 0.9, {"Triton": 8.0}),
        Timing("single", 1, 7.5, 0.1, {"Triton": 0.25}),
        Timing("short", 8, 10.0, 0.5, {"Triton": 0.5}),
    ]
    assert build_timing_rows(timings) == [
        ["heads, batch", "time (µs)", "bandwidth utilization", "speedup over Triton"],
        ["long", "40.0", "90%", "8.00"],
        ["single", "7.5", "10%", "0.25"],
        ["short", "10.0", "50%", "0.50"],
        ["batch 1", "7.5", "10%", "0.25"],
        ["batch 8", "10.0 to 40.0", "50% to 90%", "2.00"],
        ["all 3 shapes", "7.5 to 40.0", "10% to 90%", "1.00"],
    ]


def test_speedup_columns_are_omitted_without_baselines():
    assert build_timing_rows([Timing("single", 1, 7.5, 0.1, {})])[1] == ["single", "7.5", "10%"]
