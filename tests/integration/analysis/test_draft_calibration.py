"""Records, replays and calibrates drafts, and serves the resulting profile."""

import json
import shutil
from dataclasses import replace

import pytest

from suffice_analysis.datasets.problems import load_problems
from suffice_analysis.evaluation.arms import create_policy_arm
from suffice_analysis.evaluation.calibration import calibrate_corpus
from suffice_analysis.evaluation.corpus import Corpus
from suffice_analysis.evaluation.replay import MissingDraft
from suffice_analysis.recording.store import Recording
from suffice_engine.calibration.profile import load_profile
from suffice_engine.errors import SufficeError
from suffice_engine.policies.registry import parse_policy
from suffice_server.configuration import ServerConfig
from tests.support.analysis_problems import JSON_FORMAT, write_json_lines
from tests.support.fake_model import Script, build_reasoning
from tests.support.fake_server import run_fake_server
from tests.support.http_client import send_chat

PROBLEM_COUNT = 6
RISK = 0.4
"""The lowest risk that PROBLEM_COUNT problems can certify."""


def build_row(index):
    reasoning = build_reasoning(*[f"surely {index}"] * 5)
    script = Script(think=reasoning, constrained='{"answer": {claim}}')
    messages = [{"role": "user", "content": str(script)}]
    return {"id": str(index), "messages": messages, "response_format": JSON_FORMAT}


@pytest.fixture(scope="module")
def directory(run_command, checkpoint, tmp_path_factory):
    """Return a directory with requests, their recording and the calibrated profile."""
    directory = tmp_path_factory.mktemp("drafts")
    source = write_json_lines(directory / "requests.jsonl", map(build_row, range(1, 7)))
    run_command(
        *("calibrate", checkpoint(), source, "--risk", RISK, "-o", directory / "profile.json"),
        *("--recording", directory / "recording.jsonl"),
    )
    return directory


@pytest.fixture
def corpus(directory):
    return Corpus.load([directory / "recording.jsonl"])


def test_server_with_the_calibrated_profile_matches_replay(directory, checkpoint, corpus):
    profile = load_profile(directory / "profile.json")
    (level,) = profile.levels
    assert (level.answer_format, level.compared_count) == ("json", PROBLEM_COUNT)
    assert level.token_ratio < 0.8
    problem = load_problems(str(directory / "requests.jsonl"))[0]
    result = create_policy_arm(parse_policy("auto"), corpus.header, profile).replay(
        corpus.traces[0]
    )
    config = ServerConfig(profiles=[directory / "profile.json"], audit_rate=0)
    with run_fake_server(checkpoint(), config=config) as server:
        policy = {"name": "auto", "trace": True}
        reply = send_chat(server, "", stop_policy=policy, **problem.build_request())
    assert result.response.text == reply.content + "<|im_end|>" == '{"answer": 1}<|im_end|>'
    assert result.response.token_count == reply.usage["completion_tokens"]
    assert [(draft.position, draft.rejection) for draft in result.drafts] == [
        (draft["position"], draft.get("rejection")) for draft in reply.report["draft_trace"]
    ]
    replayed_count = sum(draft.token_count for draft in result.drafts if draft.rejection)
    assert replayed_count == pytest.approx(reply.report["probe_tokens"], abs=2 * len(result.drafts))


def test_changed_answer_is_not_certified(corpus):
    trace = corpus.traces[0]
    trace.responses_by_arm["plain"] = replace(trace.baseline, text='{"answer": 99}')
    calibration = calibrate_corpus(corpus, [RISK], 0.95)
    assert calibration.profile is None
    assert calibration.rejections[0].startswith(f"json, risk {RISK}: not certified")


def test_replay_reports_a_draft_that_is_not_recorded(corpus):
    arm = create_policy_arm(parse_policy({"name": "draft", "start": 200}), corpus.header)
    assert isinstance(arm.replay(corpus.traces[0]), MissingDraft)


def test_saved_recording_keeps_its_drafts(directory, tmp_path):
    recording = Recording.load(shutil.copy(directory / "recording.jsonl", tmp_path / "copy.jsonl"))
    recording.save()
    for key, trace in Recording.load(recording.path).traces.items():
        assert trace.draft_records == recording.traces[key].draft_records != {}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"probabilities": [0.5]}, "one element per token"),
        ({"tokens": [10**9], "probabilities": None}, "tokens must be ids"),
    ],
)
def test_invalid_draft_line_is_rejected(directory, tmp_path, fields, message):
    lines = list(map(json.loads, (directory / "recording.jsonl").read_text().splitlines()))
    next(line for line in lines if line.get("kind") == "draft").update(fields)
    with pytest.raises(SufficeError, match=message):
        Recording.load(write_json_lines(tmp_path / "recording.jsonl", lines))
