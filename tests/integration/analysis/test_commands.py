"""Tests `record`, `replay`, `calibrate` and `report` over FakeEngineCore."""

import json
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from scipy.stats import binom

from suffice_analysis.datasets.problems import load_problems
from suffice_analysis.evaluation.arms import create_candidate_arm, create_policy_arm
from suffice_analysis.evaluation.calibration import calibrate_corpus, compute_upper_bound
from suffice_analysis.evaluation.corpus import Corpus
from suffice_analysis.recording.store import Recording
from suffice_analysis.recording.trace import BASELINE_ARM
from suffice_engine.calibration.profile import Candidate, load_profile
from suffice_engine.circuit.statement import INLINE_PROMPT, Statement
from suffice_engine.policies.candidates import THRESHOLD_CANDIDATES
from suffice_engine.policies.registry import parse_policy
from suffice_engine.vllm.frontend import offline_engine
from suffice_engine.vllm.frontend.generation import ChoiceGenerator
from suffice_server.configuration import ServerConfig
from tests.support.analysis_problems import HTML_INJECTION, write_json_lines
from tests.support.fake_core import FakeEngineCore
from tests.support.fake_model import FILLER, Script
from tests.support.fake_server import run_fake_server
from tests.support.http_client import send_chat


def load_trace_contents(path):
    return {
        key: (
            trace.tokens,
            trace.responses_by_arm,
            trace.probe_records,
            trace.stopped_responses,
            trace.control_record,
        )
        for key, trace in Recording.load(path).traces.items()
    }


def test_replay_matches_server_stops_and_token_counts(recording_path, problems_path, checkpoint):
    recording = Recording.load(recording_path)
    budget_spec = {"name": "budget", "tokens": 256}
    with run_fake_server(checkpoint("phi4")) as server:
        for spec in ("doubt", "confidence", "agreement", "dynasor", "deer", budget_spec):
            arm = create_policy_arm(parse_policy(spec), recording.header)
            for problem in load_problems(f"{problems_path}@:3"):
                result = arm.replay(recording.traces[problem.key])
                reply = send_chat(server, "", messages=problem.messages, stop_policy=spec)
                assert reply.usage["completion_tokens"] == result.response.token_count
                assert reply.report["stopped"] == (result.stop_position is not None)
                assert reply.report["probes"] == len(result.observations)
                overhead = reply.report["probe_tokens"] + reply.report["discarded_tokens"]
                expected_overhead = result.total_token_count - result.response.token_count
                assert overhead == pytest.approx(expected_overhead, abs=5)


def test_recording_contains_no_problem_text(recording_path, problems_path):
    problem_text = json.loads(problems_path.read_text().splitlines()[0])["problem"]
    assert problem_text[:60] not in recording_path.read_text()


@pytest.mark.parametrize("written_fraction", [0.1, 0.5, 0.99])
def test_interrupted_recording_resumes_to_the_same_contents(
    run_command, checkpoint, problems_path, tmp_path, monkeypatch, written_fraction
):
    path = tmp_path / "recording.jsonl"
    arguments = ("record", checkpoint("phi4"), f"{problems_path}@:3", "-o", path)
    with monkeypatch.context() as patch:  # Skips the final compaction, as an interruption does.
        save = Recording.save
        patch.setattr(Recording, "save", lambda self: self.traces or save(self))
        run_command(*arguments)
    expected_contents, file_bytes = load_trace_contents(path), path.read_bytes()
    path.write_bytes(file_bytes[: int(len(file_bytes) * written_fraction)])
    assert load_trace_contents(path) != expected_contents
    run_command(*arguments)
    assert load_trace_contents(path) == expected_contents


def test_length_limits_apply_to_reasoning_and_answer(run_command, checkpoint, tmp_path):
    rows = [{"problem": str(Script(answer=f"\n{FILLER * 3}"))}]
    problems_path, path = write_json_lines(tmp_path / "p.jsonl", rows), tmp_path / "r.jsonl"
    limits = ("--max-thinking", 100, "--max-answer", 20)
    run_command("record", checkpoint("phi4"), problems_path, "-o", path, "--compare", 0, *limits)
    (trace,) = Recording.load(path).finished_traces
    assert trace.baseline.is_capped
    assert 100 < trace.reasoning_end < 150
    assert trace.baseline.token_count == len(trace.tokens) == trace.reasoning_end + 20


def test_corpus_excludes_traces_after_an_unfinished_one(recording_copy, capsys):
    assert len(Corpus.load([recording_copy]).traces) == 40 and not capsys.readouterr().err
    entries = [json.loads(line) for line in recording_copy.read_text().splitlines()]
    for entry in entries:
        if entry.get("problem") == "sums/4" and entry["kind"] == "tokens":
            entry["response"] = None
    write_json_lines(recording_copy, entries)
    keys = [trace.key for trace in Corpus.load([recording_copy]).traces]
    assert keys == ["sums/1", "sums/2", "sums/3"]
    assert "3 of 39" in capsys.readouterr().err


def test_aborted_response_is_reported_and_left_unfinished(
    run_command, checkpoint, problems_path, tmp_path
):
    from vllm.v1.engine import FinishReason

    path = tmp_path / "recording.jsonl"
    with (
        mock.patch(
            "tests.support.fake_core.FinishReason", SimpleNamespace(STOP=FinishReason.ABORT)
        ),
        pytest.raises(SystemExit, match=r"recording sums/1 failed.*'abort'\n.*to resume"),
    ):
        run_command("record", checkpoint("phi4"), f"{problems_path}@:1", "-o", path)
    recording = Recording.load(path)
    assert not recording.finished_traces
    assert len(recording.traces["sums/1"].tokens) > 300


@pytest.mark.parametrize(
    ("method_name", "message"),
    [
        ("__init__", "the engine failed to start: out of memory"),
        ("step_request", r"recording sums/\d failed with \w+"),
    ],
)
def test_engine_failure_is_reported_without_a_traceback(
    run_command, checkpoint, problems_path, tmp_path, method_name, message
):
    with (
        mock.patch.object(FakeEngineCore, method_name, side_effect=RuntimeError("out of memory")),
        pytest.raises(SystemExit, match=message),
    ):
        run_command("record", checkpoint("phi4"), f"{problems_path}@:3", "-o", tmp_path / "r.jsonl")


def test_failed_probe_is_reported_and_not_stored(run_command, checkpoint, tmp_path):
    rows = [{"problem": str(Script(probes_fail=True))}]
    problems_path, path = write_json_lines(tmp_path / "p.jsonl", rows), tmp_path / "r.jsonl"
    with pytest.raises(SystemExit, match=r"recording p/1 failed.*'error'"):
        run_command("record", checkpoint("phi4"), problems_path, "-o", path, "--no-survey")
    assert not Recording.load(path).traces["p/1"].probe_records


def test_replay_reports_missing_items_and_record_adds_them(
    run_command, checkpoint, problems_path, recording_copy, capsys
):
    sweep = ("--policy", '{"name": "confidence", "cue": "So \\\\boxed{", "repeats": [1, 4]}')
    old_contents = load_trace_contents(recording_copy)
    run_command("replay", recording_copy, *sweep)
    assert capsys.readouterr().out.count("40 traces are missing a probe") == 2
    run_command("replay", recording_copy, "--policy", '{"name": "budget", "tokens": 30}')
    assert "are missing the answer after the stop" in capsys.readouterr().out
    model = checkpoint("phi4")
    run_command("record", model, problems_path, "-o", recording_copy, "--compare", 0, *sweep)
    run_command("replay", recording_copy, *sweep)
    assert "are missing" not in capsys.readouterr().out
    new_contents = load_trace_contents(recording_copy)
    assert all(new_contents[key][:2] == old_contents[key][:2] for key in old_contents)


def test_inline_is_sampled_with_the_baseline_seed_and_reports_anchoring(
    run_command, checkpoint, tmp_path, capsys, monkeypatch
):
    # The fake model generates the forced answers itself, so it needs no logits processor.
    monkeypatch.setattr(offline_engine, "get_circuit_unsupported_reason", lambda config: None)

    def build_row(forced_answer, ending, final_answer):
        reasoning = f"{FILLER}\n\n{INLINE_PROMPT}{forced_answer}}}.\nWait, {FILLER}\n\n{ending}"
        return {"problem": str(Script(reasoning, f"\n\\boxed{{{final_answer}}}")), "answer": 5}

    rows = [
        build_row(9, INLINE_PROMPT + "5}.\n", 5),
        build_row(9, "Done.\n", 9),
        build_row(5, "Done.\n", 5),
        build_row(1, "\n", 1),
    ]
    problems_path, path = write_json_lines(tmp_path / "p.jsonl", rows), tmp_path / "r.jsonl"
    policy = ("--policy", '{"name": "inline", "period": 64}')
    with mock.patch.object(
        ChoiceGenerator,
        "create_reasoning_stream",
        autospec=True,
        side_effect=ChoiceGenerator.create_reasoning_stream,
    ) as create_stream:
        run_command(
            "record", checkpoint("phi4"), problems_path, "-o", path, "--compare", 0, *policy
        )
    generators = [call.args[0] for call in create_stream.call_args_list]
    baseline_seeds, inline_seeds = (
        {generator.params.seed for generator in generators if generator.inline == inline}
        for inline in (None, Statement(period=64))
    )
    assert baseline_seeds == inline_seeds and len(baseline_seeds) == len(rows)

    run_command("replay", path, "--first", 3, *policy)
    *_, table_row, note = capsys.readouterr().out.splitlines()
    assert table_row.split()[2:4] == ["3", "1"]
    assert "2 runs continued reasoning after an incorrect forced answer; 1 ended on" in note
    run_command("replay", path, "--policy", "inline")
    assert "4 traces are missing a separately sampled run" in capsys.readouterr().out


def test_recalibration_keeps_circuit_layers(run_command, checkpoint, recording_path, tmp_path):
    path = tmp_path / "profile.json"
    arguments = ("calibrate", checkpoint("phi4"), "--recording", recording_path, "-o", path)
    run_command(*arguments)
    load_profile(path).model_copy(update={"layers": (3, 5)}).save(path)
    run_command(*arguments, "--risk", 0.2)
    profile = load_profile(path)
    assert (profile.layers, [level.risk for level in profile.levels]) == ((3, 5), [0.2])


def test_profile_from_unlabeled_prompts_enables_stops(
    run_command, checkpoint, problems_path, tmp_path, capsys
):
    prompts_path, profile_path = tmp_path / "prompts.json", tmp_path / "profile.json"
    problems = load_problems(str(problems_path))
    prompts_path.write_text(json.dumps([problem.messages for problem in problems]))
    run_command("calibrate", checkpoint("phi4"), prompts_path, "-o", profile_path)
    assert (
        "risk 0.05: not certified: the sample is too small: 40 comparable answers, 59 needed"
        in capsys.readouterr().out
    )
    config = ServerConfig(profiles=[profile_path], audit_rate=0)
    with run_fake_server(checkpoint("phi4"), [], config) as server:
        assert send_chat(server, "Hi", stop_policy={"risk": 0.1}).report["stopped"]


def change_stopped_answers(corpus, candidate, count):
    """Give `count` traces a different answer after the stop that `candidate` makes."""
    arm = create_candidate_arm(Candidate(probes=candidate), corpus.header)
    for trace in corpus.traces[1:][:count]:
        key = arm.replay(trace).stop_position, "Time to answer.\n</think>"
        trace.stopped_responses[key] = replace(trace.stopped_responses[key], text="\\boxed{-1}")


def test_calibration_ends_at_the_first_failed_candidate(run_command, checkpoint, tmp_path):
    reasoning = "".join(
        f"Wait, {FILLER}It is {qualifier} 42 then.\n\n" for qualifier in ["likely", *["surely"] * 4]
    )
    problems_path = write_json_lines(tmp_path / "p.jsonl", [str(Script(reasoning))] * 40)
    path = tmp_path / "r.jsonl"
    run_command(
        "record", checkpoint("phi4"), problems_path, "-o", path, "--compare", 0, "--no-survey"
    )

    def select_candidate(failing_candidate=None):
        corpus = Corpus.load([path])
        if failing_candidate:
            change_stopped_answers(corpus, failing_candidate, 3)
        profile = calibrate_corpus(corpus, [0.1], 0.95).profile
        return profile and profile.levels[0].probes

    assert select_candidate() == THRESHOLD_CANDIDATES[-1]
    assert select_candidate(THRESHOLD_CANDIDATES[-1]) in THRESHOLD_CANDIDATES[:-1]
    assert select_candidate(THRESHOLD_CANDIDATES[0]) is None


def test_incomparable_answers_are_counted_and_excluded_from_the_bound(recording_path):
    corpus = Corpus.load([recording_path])
    for trace in corpus.traces[1:21]:
        trace.responses_by_arm[BASELINE_ARM] = replace(trace.baseline, text="Dear Ann, thank you.")
    calibration = calibrate_corpus(corpus, [0.1], 0.95)
    assert calibration.profile is None
    assert "0 of 20 answers changed (at most 13.9%), 20 could not be compared" in str(calibration)


@pytest.mark.parametrize(("event_count", "trial_count"), [(0, 59), (2, 130), (9, 10)])
def test_upper_bound_inverts_the_binomial_distribution(event_count, trial_count):
    upper_bound = compute_upper_bound(event_count, trial_count, 0.95)
    assert binom.cdf(event_count, trial_count, upper_bound) == pytest.approx(0.05)


def test_conflicting_arguments_leave_the_recording_unchanged(
    run_command, checkpoint, problems_path, recording_copy
):
    path, model, old_bytes = recording_copy, checkpoint("phi4"), recording_copy.read_bytes()
    for arguments, message in (
        (("record", model, problems_path, "-o", path, "--seed", 5), "--seed 0, not 5"),
        (("record", model, problems_path, "-o", path, "--max-answer", 5), "--max-answer 1024, not"),
        (("record", checkpoint("r1"), problems_path, "-o", path), "a different model"),
        (("record", model, problems_path, "-o", problems_path), "not a valid recording"),
        (("record", model, problems_path, problems_path, "-o", path), "occurs in two sources"),
        (("calibrate", "m", f"{problems_path}@:5", "-o", path.with_name("p.json")), "0.1 needs 29"),
        (("report", path, "-o", path), "one of the inputs"),
        (("replay", path, path), "count twice"),
    ):
        with pytest.raises(SystemExit, match=message):
            run_command(*arguments)
    assert path.read_bytes() == old_bytes


def test_report_is_self_contained_and_escapes_model_text(
    run_command, recording_path, tmp_path, page
):
    run_command("report", recording_path, "-o", tmp_path / "report.html")
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    page.locator(".trace > summary").first.click()
    assert HTML_INJECTION in page.locator(".trace").first.inner_text()
    assert page.locator("script:not(body > :last-child), img[onerror]").count() == 0
    assert page.title().startswith("Suffice report")
    assert [url for url in requested_urls if not url.startswith("data:")] == [page.url]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
    labels = set(page.locator("td:first-child").all_inner_texts())
    assert {"oracle", "no reasoning", "baseline, reseeded", "deer", "budget tokens=256"} <= labels
