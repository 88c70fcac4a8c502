import json
import re
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from suffice_analysis.recording.store import SamplingSettings
from suffice_analysis.serving_benchmark import suite
from suffice_analysis.serving_benchmark.load import compute_saturated_rate
from suffice_analysis.serving_benchmark.results import Run, Timing, load_runs, save_runs
from suffice_analysis.serving_benchmark.suite import BASELINE_LABEL, BenchmarkConfig, format_runs
from suffice_engine.errors import SufficeError
from suffice_engine.policies.auto import Auto
from tests.support.docs import REPOSITORY_ROOT

VERSION_1_PATH = REPOSITORY_ROOT / "tests/support/version1/bench.json"


def format_last_row(runs):
    header, *_, last_row = (re.split(r"\s{2,}", line) for line in format_runs(runs).splitlines())
    return dict(zip(header, last_row, strict=True))


def test_saturated_rate_excludes_a_straggler():
    # Two clients each receive one chunk per second: four responses of 10 chunks, then one of 60.
    chunk_times = sorted([*range(1, 21), *range(1, 81)])
    assert compute_saturated_rate(0, chunk_times, [10, 10, 20, 20, 80], 2) == pytest.approx(2 / 20)


def test_saturated_rate_of_one_client_is_the_overall_rate():
    assert compute_saturated_rate(5, range(6, 36), [15, 35], 1) == pytest.approx(2 / 30)


@pytest.mark.parametrize("request_count", [1, 2])
def test_run_is_compared_with_the_baseline_at_the_same_concurrency(request_count):
    def build_run(label, client_count, seconds, *token_counts):
        timings = [Timing("", token_count=count) for count in token_counts[:request_count]]
        return Run(label, client_count, seconds, timings, saturated_rate=1 / seconds)

    runs = [
        build_run(BASELINE_LABEL, 1, 90, 10, 10),
        build_run(BASELINE_LABEL, 2, 30, 100, 300),
        build_run("auto", 2, 20, 50, 150),
    ]
    cells = format_last_row(runs)
    assert (cells["tokens / baseline"], cells["speedup"]) == ("0.50 [0.50, 0.50]", "1.50")


@pytest.mark.parametrize(
    ("interleave_size", "expected_events"),
    [
        (None, "start 1, baseline abc, stop, start 1, suffice abc, stop"),
        (2, "start 2, baseline ab, suffice ab, baseline c, suffice c, stop"),
    ],
)
def test_arms_alternate_only_with_an_interleave_size(monkeypatch, interleave_size, expected_events):
    events = []

    @contextmanager
    def launch_fake_servers(model, *flag_lists):
        events.append(f"start {len(flag_lists)}")
        urls = ["baseline" if "--plain" in flags else "suffice" for flags in flag_lists]
        yield [SimpleNamespace(url=url) for url in urls]
        events.append("stop")

    async def run_fake_load(url, label, policy, problems, settings, client_count, on_response):
        events.append(f"{url} {''.join(problems)}")
        seconds = sum({"a": 1, "b": 2, "c": 9}[problem] for problem in problems)
        timings = list(map(Timing, problems))
        return Run(label, client_count, seconds, timings, len(problems) / seconds)

    monkeypatch.setattr(suite, "launch_servers", launch_fake_servers)
    monkeypatch.setattr(suite, "run_load", run_fake_load)
    config = BenchmarkConfig("model", [], [Auto()], SamplingSettings(), [1], interleave_size)
    *_, runs = suite.iterate_runs(config, "abc")
    assert ", ".join(events) == expected_events
    expected_run = (12, list(map(Timing, "abc")), pytest.approx(3 / 12))
    assert [(run.seconds, run.timings, run.saturated_rate) for run in runs] == [expected_run] * 2


def test_interleave_size_below_the_client_count_is_rejected():
    config = BenchmarkConfig("model", [], [Auto()], SamplingSettings(), [1, 8], interleave_size=2)
    with pytest.raises(SufficeError, match=r"--turn \(2\) must be at least .* value \(8\)"):
        next(suite.iterate_runs(config, "abc"))


def test_version_1_bench_file_loads_and_saves_unchanged(tmp_path):
    runs = load_runs(VERSION_1_PATH)
    assert runs[1].timings[0] == Timing("gsm8k/1", 2.0, 1.5, 0.75, 200, 32, True, False)
    assert format_last_row(runs)["saturated speedup"] == "2.00"
    path = tmp_path / "bench.json"
    save_runs(runs, path)
    assert json.loads(path.read_text()) == json.loads(VERSION_1_PATH.read_text())


def test_invalid_bench_file_is_rejected(tmp_path):
    (tmp_path / "bench.json").write_text('{"runs": [null]}')
    with pytest.raises(SufficeError, match=r"not a valid bench file: runs\.0"):
        load_runs(tmp_path / "bench.json")
