"""Tests the recording format, and the figures that the shipped recordings replay to."""

import json
import shutil

import pytest

from suffice_analysis.evaluation.arms import create_policy_arm, create_policy_context
from suffice_analysis.evaluation.calibration import calibrate_corpus
from suffice_analysis.evaluation.corpus import Corpus
from suffice_analysis.evaluation.summary import summarize_arm
from suffice_analysis.evaluation.table import format_summary_row
from suffice_analysis.recording.store import Recording
from suffice_analysis.recording.trace import NO_REASONING_ARM, RESEEDED_ARM
from suffice_engine.calibration.profile import ModelIdentity, find_profile
from suffice_engine.errors import SufficeError
from suffice_engine.policies.registry import parse_policy
from tests.support.docs import REPOSITORY_ROOT

VERSION_1_PATH = REPOSITORY_ROOT / "tests/support/version1/recording.jsonl"
HEADER_LINE, *ENTRY_LINES = VERSION_1_PATH.read_text().splitlines()
ENTRIES_BY_KIND = {entry["kind"]: entry for entry in map(json.loads, reversed(ENTRY_LINES))}


def load_shipped_corpus(name):
    return Corpus.load([REPOSITORY_ROOT / f"recordings/smollm3-3b-{name}.jsonl"])


def replay_policy(corpus, spec):
    profile = find_profile(corpus.header.identity)
    arm = create_policy_arm(parse_policy(spec), corpus.header, profile)
    return summarize_arm(arm, corpus.traces)


def edit_entry(kind_name, **fields):
    return json.dumps(ENTRIES_BY_KIND[kind_name] | fields)


@pytest.fixture(scope="module")
def evaluation_corpora():
    corpus = load_shipped_corpus("evaluation")
    return corpus.group_by_source() | {"compared": corpus.select_compared()}


def test_version_1_recording_loads():
    recording = Recording.load(VERSION_1_PATH)
    (trace,) = recording.finished_traces
    settings = recording.header.settings
    assert (settings.max_reasoning_tokens, settings.max_answer_tokens) == (4096, 1024)
    assert trace.baseline.is_correct and trace.baseline.token_count == len(trace.tokens)
    assert {RESEEDED_ARM, NO_REASONING_ARM} < trace.responses_by_arm.keys()
    assert trace.probe_records and trace.stopped_responses
    assert trace.control_record and any(trace.inline_records.values())


def test_saved_recording_keeps_version_1_keys_and_values(tmp_path):
    path = shutil.copy(VERSION_1_PATH, tmp_path / "recording.jsonl")
    Recording.load(path).save()
    header, *entries = map(json.loads, path.read_text().splitlines())
    assert header == json.loads(HEADER_LINE)
    assert len(entries) == len(ENTRY_LINES)
    for old_entry in map(json.loads, ENTRY_LINES):
        assert any(old_entry.items() <= entry.items() for entry in entries), old_entry


def test_answer_comparison_is_derived_from_the_stored_texts(tmp_path):
    path = tmp_path / "recording.jsonl"
    path.write_text(VERSION_1_PATH.read_text().replace('"same":true', '"same":false'))
    summary = replay_policy(Corpus.load([path]), "confidence")
    assert (summary.stopped_count, summary.compared_count, summary.changed_count) == (1, 1, 0)


@pytest.mark.parametrize(
    ("fields", "uses_fallback"),
    [({}, True), ({"adapter": "1a2b"}, False), ({"attention": "softmax1"}, False)],
)
def test_replay_uses_the_family_fallback_only_for_an_unmodified_model(fields, uses_fallback):
    context = create_policy_context(ModelIdentity(model="Qwen/Qwen3-8B", **fields), None)
    assert parse_policy("auto").build_plan(context).is_shadow is not uses_fallback


@pytest.mark.parametrize("line_ending", ["\n", ""])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        *((line, "expected an object") for line in ("null", "7", '"text"', "[]", "true", "{}")),
        ('{"kind": "other"}', "the kind 'other' is unknown"),
        (edit_entry("pieces", pieces=None), "valid dictionary"),
        (edit_entry("prompt"), "second line of kind 'prompt'"),
        (edit_entry("prompt", problem=None), "missing or invalid field"),
        (edit_entry("tokens", problem="other/1"), "no earlier line of kind 'prompt'"),
        (edit_entry("tokens", tokens=None), "missing or invalid field"),
        (edit_entry("tokens", tokens=[10**9]), "tokens must be ids"),
        (edit_entry("tokens", tokens=[[1]]), "tokens must be ids"),
        (edit_entry("tokens", response=[]), "dictionary"),
        (edit_entry("reading", confidence=None), "confidence: "),
        (edit_entry("reading", right="yes"), "right must be"),
        (edit_entry("reading", probe=3), "dictionary"),
        (edit_entry("ending", text=None), "text: "),
        (edit_entry("statements", stated=[None]), "right must be"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_entry_is_reported_with_its_line_number(tmp_path, line, message, line_ending):
    path = tmp_path / "recording.jsonl"
    path.write_text(VERSION_1_PATH.read_text() + line + line_ending)
    with pytest.raises(SufficeError, match=f"line {len(ENTRY_LINES) + 2}: .*{message}"):
        Recording.load(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("null\n", "not a valid recording"),
        (HEADER_LINE.replace('"version":1', '"version":3'), "not a valid recording: version"),
        (HEADER_LINE.replace('"date":"', '"date":"x'), "not a valid recording: date"),
        (HEADER_LINE + '\n{"kind":"end\n', "line 2: not valid JSON"),
        (HEADER_LINE + "\n" + "[" * 40_000 + "\n", "line 2: not valid JSON"),
    ],
    ids=["null", "version", "date", "truncated", "nested"],
)
def test_invalid_header_or_json_is_rejected(tmp_path, text, message):
    (tmp_path / "recording.jsonl").write_text(text)
    with pytest.raises(SufficeError, match=message):
        Recording.load(tmp_path / "recording.jsonl")


@pytest.mark.parametrize(
    ("source", "spec", "expected_cells"),
    [
        ("gsm8k", "auto", "300 233 0.67 [0.63, 0.72] 281 280 1 2 3"),
        ("gsm8k", "deer", "300 161 0.82 [0.77, 0.86] 281 280 0 1 2"),
        ("gsm8k", {"name": "budget", "tokens": 256}, "300 286 0.46 [0.43, 0.51] 277 280 8 5 19"),
        ("math500", "auto", "100 54 0.82 [0.76, 0.88] 80 79 1 2 2 (9 incomparable)"),
        ("math500", "deer", "100 48 0.78 [0.71, 0.84] 79 79 3 3 5 (9 incomparable)"),
        ("compared", "circuit", "40 32 0.65 [0.55, 0.78] 37 38 1 0 1"),
        ("compared", "inline", "40 30 0.80 [0.63, 1.01] 36 38 2 0 2"),
        ("compared", "dynasor", "40 15 1.39 [1.31, 1.46] 38 38 0 0 0"),
    ],
)
def test_evaluation_recording_replays_to_the_published_figures(
    evaluation_corpora, source, spec, expected_cells
):
    summary = replay_policy(evaluation_corpora[source], spec)
    assert " ".join(format_summary_row(summary)[1:]) == expected_cells


def test_calibration_recording_replays_to_the_published_counts():
    calibration = calibrate_corpus(load_shipped_corpus("calibration"), [0.1], 0.95)
    assert [
        (result.changed_count, result.compared_count, round(result.token_ratio, 2))
        for result in calibration.results
    ] == [(3, 116, 0.78), (4, 116, 0.77), (4, 116, 0.77), (5, 116, 0.76)]
