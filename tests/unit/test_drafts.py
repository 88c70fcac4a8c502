"""Drafts in the state machine and its driver, on a fake backend with random delays."""

from dataclasses import replace

import pytest

from suffice_engine.answers.base import FormatName
from suffice_engine.core.result import Outcome
from suffice_engine.policies.base import PolicyContext
from tests.support.fake_backend import run_fake_choice
from tests.support.fake_model import EOS, FILLER, Script, build_reasoning

MATH_POLICY = {"name": "draft", "start": 50, "gap": 55, "max_drafts": 4, "threshold": 0.9}
MATH_SCRIPT = Script(
    think=build_reasoning("maybe 7", *["surely 42"] * 12), answer="\nSo \\boxed{{claim}} it is."
)
JSON_SCRIPT = replace(MATH_SCRIPT, answer='{"label": "{claim}", "is_urgent": false}')


def run_draft_choice(script, policy=MATH_POLICY, answer_format=FormatName.MATH, **options):
    context = PolicyContext(answer_format=answer_format)
    return run_fake_choice(script, policy, context=context, answer_format=answer_format, **options)


def list_rejections(choice):
    return [draft.rejection for draft in choice.result.drafts]


@pytest.mark.parametrize("seed", range(3))
def test_accepted_draft_is_the_answer_and_a_rejected_one_is_not_delivered(seed):
    choice = run_draft_choice(MATH_SCRIPT, seed=seed)
    rejected, accepted = choice.result.drafts
    assert (rejected.rejection, rejected.confidence) == ("low_confidence", pytest.approx(0.5))
    assert choice.text.endswith(f"surely 42 then.\n\n</think>\nSo \\boxed{{42}} it is.{EOS}")
    assert choice.text.count("boxed") == 1
    assert (choice.result.outcome, choice.result.reason) == (Outcome.STOPPED, "draft")
    assert choice.result.probe_token_count == rejected.token_count
    assert len(choice.machine.tokens) <= accepted.position + accepted.token_count


@pytest.mark.parametrize(
    ("early_answer", "expected_rejection", "expected_text_end"),
    [
        ("It is 3. Wait, no. " + FILLER, "reflection", "Wait,"),
        ("Here: ```python " + FILLER, "no_answer", "```"),
        ("I do not know.", "no_answer", "know."),
        (FILLER * 30 + "\\boxed{42}", "too_long", ""),
    ],
)
def test_bad_draft_is_aborted_and_leaves_the_output_unchanged(
    early_answer, expected_rejection, expected_text_end
):
    script = replace(MATH_SCRIPT, early=early_answer)
    choice = run_draft_choice(script, MATH_POLICY | {"max_drafts": 1})
    assert list_rejections(choice) == [expected_rejection]
    assert choice.result.drafts[0].text.endswith(expected_text_end)
    assert choice.text == run_fake_choice(script, "off").text


def test_keyword_inside_a_word_does_not_reject():
    script = replace(MATH_SCRIPT, early="The waiter buttered \\boxed{42}.")
    assert list_rejections(run_draft_choice(script)) == [None]


def test_json_draft_is_aborted_at_its_first_uncertain_value_and_needs_confirmation():
    choice = run_draft_choice(JSON_SCRIPT, {"name": "draft", "start": 50}, FormatName.JSON)
    assert list_rejections(choice)[-3:] == ["low_confidence", "unconfirmed", None]
    assert choice.result.drafts[0].text == '{"label": "7'
    assert choice.text.endswith('</think>{"label": "42", "is_urgent": false}' + EOS)


def test_confident_answer_that_changes_is_not_confirmed():
    script = replace(JSON_SCRIPT, think=build_reasoning("surely 1", *["surely 2"] * 8))
    choice = run_draft_choice(script, MATH_POLICY | {"confirm": True}, FormatName.JSON)
    assert list_rejections(choice) == ["unconfirmed", "unconfirmed", None]
    assert '"label": "2"' in choice.text


def test_structured_answer_that_is_too_long_is_drafted_once():
    choice = run_draft_choice(JSON_SCRIPT, MATH_POLICY | {"max_tokens": 4}, FormatName.JSON)
    assert list_rejections(choice) == ["too_long"]
    assert choice.result.draft_skip_reason == "long_answer"


def test_tool_request_is_not_drafted_while_little_reasoning_is_expected():
    script = Script(think="I will call it. " * 7, answer="<tool_call>{}</tool_call>")
    choice = run_draft_choice(script, {"name": "draft", "start": 20}, FormatName.TOOL_CALL)
    assert (choice.result.drafts, choice.result.draft_skip_reason) == ([], "short_reasoning")


@pytest.mark.parametrize(("value", "expected_skip"), [("42", None), ("Paris", "unknown_format")])
def test_request_without_a_format_is_drafted_if_a_probe_finds_a_number(value, expected_skip):
    script = Script(think=build_reasoning(*[f"surely {value}"] * 4), answer="It is {claim}.")
    choice = run_draft_choice(script, answer_format=None)
    assert choice.result.draft_skip_reason == expected_skip
    assert choice.result.is_stopped == (expected_skip is None)
    assert len(choice.result.observations) == 1


@pytest.mark.parametrize(
    ("script", "options", "expected_rejections", "expected_skip"),
    [
        (replace(MATH_SCRIPT, probes_fail=True), {}, ["failed"] * 4, None),
        (MATH_SCRIPT, {"allows_drafts": False}, [], "unsupported_request"),
    ],
)
def test_reasoning_continues_without_drafts(script, options, expected_rejections, expected_skip):
    choice = run_draft_choice(script, **options)
    assert list_rejections(choice) == expected_rejections
    assert choice.result.draft_skip_reason == expected_skip
    assert choice.text == run_fake_choice(script, "off").text


def test_tokens_of_rejected_drafts_are_bounded():
    script = replace(MATH_SCRIPT, early=FILLER * 99)
    policy = MATH_POLICY | {"max_tokens": 700, "max_drafts": 16}
    choice = run_draft_choice(script, policy, max_probe_ratio=0)
    assert list_rejections(choice) == ["too_long"]
    assert choice.result.draft_skip_reason == "token_limit"


@pytest.mark.parametrize("is_shadow", [False, True])
@pytest.mark.parametrize(("last_claim", "is_same"), [("surely 42", True), ("surely 9", False)])
def test_audit_compares_the_accepted_draft_with_the_full_answer(is_shadow, last_claim, is_same):
    script = replace(JSON_SCRIPT, think=build_reasoning(*["surely 42"] * 6, last_claim))
    policy = MATH_POLICY | {"shadow": is_shadow}
    choice = run_draft_choice(script, policy, FormatName.JSON, is_audited=not is_shadow)
    assert choice.text == run_fake_choice(script, "off").text
    assert choice.result.outcome == (Outcome.SHADOW if is_shadow else Outcome.AUDIT)
    assert choice.audit.is_same_answer is is_same
    assert choice.audit.stopped_token_count < choice.audit.baseline_token_count - 200
