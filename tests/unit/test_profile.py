"""The profile format, its migration from earlier versions, and atomic saves."""

import json
from pathlib import Path

import pytest
from pydantic import Field

from suffice_engine import Boundary, Point, Probe
from suffice_engine.calibration.profile import Profile, load_profile
from suffice_engine.errors import SufficeError
from suffice_engine.policies import auto, candidates
from suffice_engine.policies.base import REPORTING_FIELDS, PolicyContext
from suffice_engine.policies.confidence import Confidence
from suffice_engine.policies.doubt import Doubt
from suffice_engine.policies.math_only import MathOnlyPolicy

VERSION1_PATH = Path(__file__).parents[1] / "support" / "version1" / "profile.json"
VERSION1_SETTINGS = {
    0.05: {
        "threshold": 0.98,
        "repeats": 2,
        "cue": "</think>\n\\boxed{",
        "gap": 16,
        "growth": 0.1,
        "doubts": "Wait But Alternatively Therefore Is That Just Yes Yep Yeah",
        "patience": 256,
        "sign_off": "Time to answer.",
    },
    0.1: {
        "threshold": 0.9,
        "repeats": 2,
        "cue": "</think>\n\nThe final answer is \\boxed{",
        "gap": 32,
        "growth": 0.1,
    },
}
"""The certified policy of each risk level in the version 1 file."""
MODIFIED_SETTINGS = {
    "threshold": 0.5,
    "repeats": 5,
    "cue": "So \\boxed{",
    "gap": 99,
    "growth": 0.9,
    "doubts": "Hmm",
    "patience": 7,
    "sign_off": "Enough.",
    "max_probe_tokens": 9,
    "max_non_math_probes": 8,
}


def resolve_policy(path, risk):
    return auto.Auto(risk=risk).build_plan(PolicyContext("m", load_profile(path))).policy


@pytest.fixture
def saved_path(tmp_path):
    load_profile(VERSION1_PATH).save(tmp_path / "profile.json")
    return tmp_path / "profile.json"


def test_version1_file_loads_and_keeps_every_stored_value(saved_path):
    original, saved = (json.loads(path.read_text()) for path in (VERSION1_PATH, saved_path))
    assert (original.pop("version"), saved.pop("version")) == (1, 3)
    for original_level, saved_level in zip(original["levels"], saved["levels"], strict=True):
        assert original_level.pop("rung").items() < saved_level.pop("rung").items()
        assert (saved_level.pop("answer_format"), saved_level.pop("draft")) == ("math", None)
    assert original == saved


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("risk", VERSION1_SETTINGS)
def test_changed_class_defaults_do_not_change_the_certified_policy(
    version, risk, saved_path, monkeypatch
):
    for policy_class in (Confidence, Doubt, MathOnlyPolicy):
        fields = [field for field in MODIFIED_SETTINGS if field in policy_class.model_fields]
        namespace = {field: Field(MODIFIED_SETTINGS[field]) for field in fields}
        annotations = {field: type(MODIFIED_SETTINGS[field]) for field in fields}
        subclass = type(
            policy_class.__name__,
            (policy_class,),
            {**namespace, "__annotations__": annotations, "__module__": __name__},
        )
        monkeypatch.setattr(candidates, policy_class.__name__, subclass)
    assert candidates.Doubt().sign_off == MODIFIED_SETTINGS["sign_off"]

    policy = resolve_policy(VERSION1_PATH if version == 1 else saved_path, risk)
    assert policy.inner_policy.model_dump(exclude=REPORTING_FIELDS) == VERSION1_SETTINGS[risk]
    assert (policy.max_probe_tokens, policy.max_non_math_probes) == (20, 3)


def test_version2_file_loads_as_levels_for_mathematical_answers(saved_path):
    document = json.loads(saved_path.read_text()) | {"version": 2}
    for level in document["levels"]:
        del level["answer_format"], level["draft"]
    assert Profile.model_validate(document) == load_profile(VERSION1_PATH)


def test_stored_settings_are_served(saved_path):
    document = json.loads(saved_path.read_text())
    document["levels"][0]["rung"] |= MODIFIED_SETTINGS
    saved_path.write_text(json.dumps(document))
    policy = resolve_policy(saved_path, 0.05)
    settings = policy.inner_policy.model_dump() | policy.model_dump()
    assert MODIFIED_SETTINGS.items() <= settings.items()
    probe = policy.probe(Point(100, Boundary.PARAGRAPH, ".\n\n", "Hmm"), [])
    assert probe == Probe("So \\boxed{", max_tokens=9, until="value")


def test_version1_level_without_rule_uses_confidence():
    document = json.loads(VERSION1_PATH.read_text())
    document["levels"][1]["rung"] = {"threshold": 0.9}
    assert Profile.model_validate(document) == load_profile(VERSION1_PATH)


@pytest.mark.parametrize("policy", [Doubt(gap=40, sign_off=""), Confidence(growth=0.5)])
def test_candidate_round_trips_its_policy(policy):
    settings = candidates.create_probe_settings(policy)
    assert candidates.build_probe_policy(settings).inner_policy == policy


@pytest.mark.parametrize("field", MODIFIED_SETTINGS)
def test_file_without_a_setting_is_rejected(field, saved_path):
    document = json.loads(saved_path.read_text())
    del document["levels"][0]["rung"][field]
    saved_path.write_text(json.dumps(document))
    with pytest.raises(SufficeError, match=field):
        load_profile(saved_path)


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ('"version": 3', '"version": 4', "version"),
        ('"gap": 16', '"gap": 1', "gap"),
        ('"math"', '"json"', "'rung' applies only to the format 'math'"),
        ("Time to answer.", "<|im_end|>", "sign_off"),
        ('"patience": null', '"patience": 1', "does not accept the setting 'patience'"),
    ],
)
def test_invalid_value_is_rejected_at_load(old_text, new_text, expected_message, saved_path):
    saved_path.write_text(saved_path.read_text().replace(old_text, new_text))
    with pytest.raises(SufficeError, match=expected_message):
        load_profile(saved_path)


def test_interrupted_save_keeps_the_previous_file(saved_path, monkeypatch):
    profile, write_text = load_profile(saved_path), Path.write_text

    def write_partially(path, text, **options):
        write_text(path, text[:20], **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_text", write_partially)
    with pytest.raises(KeyboardInterrupt):
        profile.model_copy(update={"layers": (1,)}).save(saved_path)
    assert load_profile(saved_path) == profile
    assert list(saved_path.parent.iterdir()) == [saved_path]
