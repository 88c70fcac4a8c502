"""The built-in policies, on the fake backend."""

import pytest

from suffice_engine import Boundary, Observation, Point
from suffice_engine.calibration.profile import ModelIdentity, Profile, RiskLevel
from suffice_engine.core.result import Outcome, Reason
from suffice_engine.errors import SufficeError
from suffice_engine.policies.auto import Auto
from suffice_engine.policies.base import PolicyContext
from suffice_engine.policies.candidates import THRESHOLD_CANDIDATES
from suffice_engine.policies.deer import Deer
from tests.support.fake_backend import run_fake_choice
from tests.support.fake_model import FILLER, Script, build_reasoning

LEVELS = tuple(
    RiskLevel(
        risk=risk,
        probes=candidate,
        changed_count=0,
        compared_count=100,
        incomparable_count=0,
        token_ratio=0.5,
    )
    for risk, candidate in ((0.05, THRESHOLD_CANDIDATES[1]), (0.1, THRESHOLD_CANDIDATES[-1]))
)
CALIBRATED_CONTEXT = PolicyContext(
    "m", Profile(identity=ModelIdentity(model="m"), confidence=0.95, levels=LEVELS)
)
QWEN3 = "Qwen/Qwen3-8B"
R1_DISTILL = "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B"
DOUBT_AT_EVERY_PARAGRAPH = {"name": "doubt", "patience": 0}
WAIT_REASONING = "It is maybe 7 then. Wait, it is surely 42 then. Wait, is it? " + FILLER


def run_auto(reasoning, **script_fields):
    script = Script(think=reasoning, **script_fields)
    return run_fake_choice(script, "auto", context=CALIBRATED_CONTEXT)


def build_reflections(*claims):
    """Return one paragraph per claim, each followed by a reflection keyword."""
    return build_reasoning(*claims).replace("\n\n", "\n\nWait. ")


def get_probe_values(choice, field):
    return [getattr(observation, field) for observation in choice.result.observations]


def test_confidence_stops_at_the_probed_paragraph():
    choice = run_fake_choice(Script(), "confidence")
    reasoning = build_reasoning("maybe 7", "surely 42").removesuffix("Done.\n")
    assert choice.text == f"<think>\n{reasoning}</think>\nThe answer is \\boxed{{42}}.<|im_end|>"
    assert get_probe_values(choice, "answer") == ["7", "42"]
    assert get_probe_values(choice, "confidence") == pytest.approx([0.5, 0.999])
    assert choice.result.reason is Reason.CONFIDENT


@pytest.mark.parametrize(
    ("policy", "claims", "expected_probe_count"),
    [
        ("agreement", ["maybe 1", "maybe 2", "maybe 3"], None),
        ("dynasor", [f"maybe {number}" for number in range(9)], None),
        ("agreement", ["maybe 1", "maybe 1,000", "maybe 1000.0", "maybe 1000"], 4),
        ("agreement", ["maybe \\frac{1}{2}", "maybe 0.5", "maybe \\dfrac{2}{4}"], 3),
        ("confidence", ["maybe 1"] * 4, None),
        (DOUBT_AT_EVERY_PARAGRAPH, ["surely 1", "surely 2", "maybe 2", "surely 2"], None),
        (DOUBT_AT_EVERY_PARAGRAPH, ["surely 1", "surely 2", "surely 2"], 3),
    ],
)
def test_policy_stops_after_expected_probe_count(policy, claims, expected_probe_count):
    result = run_fake_choice(Script(think=build_reasoning(*claims)), policy).result
    assert (len(result.observations) if result.is_stopped else None) == expected_probe_count


def test_auto_stops_at_first_reflection_keyword_after_confident_answer():
    choice = run_auto(build_reflections("maybe 7", "surely 42", "surely 9"))
    assert "It is surely 42 then.\n\nTime to answer.\n</think>" in choice.text
    assert get_probe_values(choice, "answer") == ["7", "42"]


def test_auto_without_keywords_probes_after_max_interval_and_requires_two_results():
    choice = run_auto(build_reasoning(*["surely 42"] * 9))
    first_position, second_position = get_probe_values(choice, "position")
    assert choice.result.is_stopped
    assert 256 <= first_position < second_position < first_position + 64


def test_auto_does_not_probe_keyword_inside_paragraph():
    assert not run_auto(f"{FILLER * 2}It is surely 42 then. Wait, more.\n").result.observations


@pytest.mark.parametrize("tail", ["\n\nNow for part two", " and \\boxed{7}", " metres"])
def test_auto_does_not_stop_when_probe_answer_is_not_followed_by_eos(tail):
    choice = run_auto(build_reflections(*["surely 42"] * 4), probe_tail=tail)
    assert not choice.result.is_stopped
    assert get_probe_values(choice, "answer") == ["42"] * 4
    assert get_probe_values(choice, "whole") == [False] * 4


def test_value_probe_ends_at_first_word():
    choice = run_auto(build_reflections("surely 3 ways to write this letter"))
    assert get_probe_values(choice, "text") == ["3 ways"]


@pytest.mark.parametrize("answer", ["\\sqrt{2}", "\\begin{pmatrix} 1 \\end{pmatrix}", "2\\pi"])
def test_auto_stops_on_latex_answer(answer):
    assert run_auto(build_reflections(f"surely {answer}")).result.is_stopped


@pytest.mark.parametrize("answer", ["Paris", "B", "\\text{yes}", "def f(x): return 1", "北京 1"])
def test_auto_does_not_stop_on_non_math_answer_and_probes_three_times(answer):
    result = run_auto(build_reflections(*[f"surely {answer}"] * 8)).result
    assert (result.is_stopped, len(result.observations)) == (False, 3)


@pytest.mark.parametrize(("risk", "should_stop"), [(0.05, False), (0.1, True)])
def test_higher_risk_lowers_the_threshold(risk, should_stop):
    policy = Auto(risk=risk).build_plan(CALIBRATED_CONTEXT).policy
    observations = [Observation(90, answer="7", confidence=0.85, whole=True)]
    stop = policy.stop(Point(90, Boundary.PARAGRAPH, ".\n\n", "Wait"), observations)
    assert bool(stop) is should_stop


def test_risk_without_profile_is_rejected():
    with pytest.raises(SufficeError, match="risk requires a profile"):
        Auto(risk=0.1).build_plan(PolicyContext(QWEN3))


def test_auto_on_unknown_model_only_reports_its_decision():
    choice = run_fake_choice(Script(), "auto", context=PolicyContext("acme/reasoner"))
    assert choice.text == run_fake_choice(Script(), "off").text
    assert choice.result.outcome is Outcome.SHADOW
    assert "suffice calibrate acme/reasoner" in choice.plan.note


def test_auto_on_unknown_model_applies_safeguards_as_its_note_states():
    script = Script(think="the same again ", loop=True)
    choice = run_fake_choice(script, "auto", context=PolicyContext("acme/reasoner"))
    assert choice.result.reason is Reason.LOOP
    assert "safeguards still apply" in choice.plan.note


@pytest.mark.parametrize(
    ("model", "flags", "expected_variant"),
    [
        (QWEN3, (), "qwen3"),
        ("Qwen/Qwen3-0.6B", (), "qwen3"),
        ("Qwen/Qwen3-30B-A3B-FP8", ("--quantization=fp8",), "qwen3"),
        ("/models/qwen3-8b", (), "qwen3"),
        ("/cache/hub/models--Qwen--Qwen3-8B/snapshots/0a1b2c", (), "qwen3"),
        (R1_DISTILL, (), "min"),
        ("/DeepSeek-R1-Distill-Qwen-32B", (), "min"),
    ],
)
def test_evaluated_family_gets_its_fallback(model, flags, expected_variant):
    plan = Auto().build_plan(PolicyContext(model, flags=flags))
    assert not plan.is_shadow
    assert plan.policy.inner_policy.variant == expected_variant


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("Qwen/QwQ-32B", ()),
        ("Qwen/Qwen3.5-9B", ()),
        ("Qwen/Qwen3-4B-Thinking-2507", ()),
        ("Qwen/Qwen3-Next-80B-A3B-Thinking", ()),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", ()),
        ("deepseek-ai/DeepSeek-R1-Distill-Llama-8B", ()),
        ("acme/Qwen3-8B", ()),
        ("/models/Qwen3-8B-medical", ()),
        ("/models/Qwen3-8B/checkpoint-500", ()),
        ("/cache/hub/models--acme--Qwen3-8B/snapshots/0a1b2c", ()),
        (QWEN3, ("--adapter=/adapters/legal",)),
        (R1_DISTILL, ("--attention=softmax1",)),
    ],
)
def test_unevaluated_model_is_not_stopped(model, flags):
    script = Script(think=WAIT_REASONING, probe_tail="\n</think>")
    choice = run_fake_choice(script, "auto", context=PolicyContext(model, flags=flags))
    assert choice.plan.is_shadow
    assert choice.text == run_fake_choice(script, "off").text


@pytest.mark.parametrize("model", [QWEN3, R1_DISTILL])
def test_fallback_continues_at_a_probability_that_deer_accepts(model):
    context = PolicyContext(model)
    point = Point(90, Boundary.SENTENCE, ".", " Wait")
    observations = [Observation(90, answer="7", probabilities=(1.0, 0.97, 1.0), closed=True)]
    assert Deer().build_plan(context).policy.stop(point, observations)
    assert Auto().build_plan(context).policy.stop(point, observations) is None


@pytest.mark.parametrize("policy", ["deer", "auto"])
def test_deer_replaces_the_reflection_keyword_with_the_end_delimiter(policy):
    choice = run_fake_choice(
        Script(think=WAIT_REASONING), policy, context=PolicyContext(R1_DISTILL)
    )
    expected_prefix = "<think>\nIt is maybe 7 then. Wait, it is surely 42 then.\n</think>\n\n"
    assert choice.text.startswith(expected_prefix)
    assert len(choice.result.observations) == 2


@pytest.mark.parametrize("policy", ["deer", "auto"])
@pytest.mark.parametrize(("tail", "should_stop"), [("\n</think>", True), (" or is it", False)])
def test_deer_on_qwen3_requires_end_delimiter_in_probe(policy, tail, should_stop):
    script = Script(think=WAIT_REASONING, probe_tail=tail)
    choice = run_fake_choice(script, policy, context=PolicyContext(QWEN3))
    assert choice.result.is_stopped is should_stop


@pytest.mark.parametrize(("variant", "should_stop"), [("mean", True), ("min", False)])
def test_only_min_variant_rejects_one_unlikely_token_in_long_answer(variant, should_stop):
    observations = [Observation(90, probabilities=(1.0, 0.7, *[1.0] * 9))]
    stop = Deer(variant=variant).stop(Point(90, Boundary.SENTENCE, ".", " Wait"), observations)
    assert bool(stop) is should_stop


def test_deer_probes_at_most_ten_times():
    reasoning = "".join(f"{FILLER}Wait, step {index}. " for index in range(20))
    assert len(run_fake_choice(Script(think=reasoning), "deer").result.observations) == 10


def test_dynasor_returns_the_forced_answer():
    choice = run_fake_choice(Script(), "dynasor")
    assert choice.text.endswith("</think>\n\n**Final Answer**\n\n\\[ \\boxed{42} \\]")
    assert get_probe_values(choice, "position") == [64, 128, 192, 256]


def test_dynasor_does_not_stop_when_probe_has_reflection_keyword():
    assert not run_fake_choice(Script(probe_tail=". Hmm"), "dynasor").result.is_stopped
