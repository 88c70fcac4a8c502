"""Runs the examples of docs/analysis.md over FakeEngineCore."""

import shlex
from contextlib import contextmanager
from os.path import expandvars
from pathlib import Path

from suffice_analysis.evaluation.calibration import compute_min_sample_size
from suffice_analysis.serving_benchmark import suite
from suffice_analysis.serving_benchmark.results import load_runs
from suffice_engine.calibration.profile import load_profile
from tests.support.analysis_problems import write_json_lines
from tests.support.docs import REPOSITORY_ROOT, read_code_blocks
from tests.support.fake_model import Script, build_reasoning
from tests.support.fake_server import run_fake_server

PAGE_PATH = "docs/analysis.md"


def test_examples_run_as_documented(run_command, checkpoint, tmp_path, monkeypatch, capsys):
    @contextmanager
    def launch_fake_servers(model, flags):
        with run_fake_server(model) as server:
            yield [server]

    script = Script(build_reasoning(*["surely 42"] * 3).replace("\n\nLet", "\n\nWait, let"))
    rows = [{"problem": str(script), "answer": 42}] * 29
    monkeypatch.setattr(suite, "launch_servers", launch_fake_servers)
    monkeypatch.setenv("MODEL", str(checkpoint("phi4")))
    monkeypatch.setenv("PROBLEMS", str(write_json_lines(tmp_path / "problems.jsonl", rows)))
    monkeypatch.chdir(tmp_path)
    for line in "".join(read_code_blocks(PAGE_PATH, "sh")).splitlines():
        program, *arguments = shlex.split(expandvars(line))
        assert program == "suffice"
        run_command(*arguments)
    output = capsys.readouterr().out
    assert "confidence threshold=0.99" in output and "are missing" not in output
    assert [level.risk for level in load_profile(Path("profile.json")).levels] == [0.1]
    assert Path("profile.recording.jsonl").exists()
    assert "Accuracy against tokens" in Path("report.html").read_text(encoding="utf-8")
    runs = load_runs(Path("bench.json"))
    assert [run.concurrency for run in runs] == [1, 64, 1, 64]
    assert all(timing.is_correct for run in runs for timing in run.timings)


def test_documented_sample_sizes_match_the_bound():
    page = (REPOSITORY_ROOT / PAGE_PATH).read_text(encoding="utf-8")
    for risk in (0.1, 0.05, 0.02):
        assert f"| {risk} | {compute_min_sample_size(risk, 0.95)} |" in page
