"""Budgets, the max_tokens rollback, loops and early EOS, on a fake backend."""

import random

import pytest

from suffice_engine.core.events import Finish, RestartGeneration, TokensGenerated
from suffice_engine.core.limits import compute_reserve_position
from suffice_engine.core.loop_detector import LoopDetector
from suffice_engine.core.reasoning_format import HARMONY_DELIMITERS
from suffice_engine.core.state_machine import MAX_RESTARTS
from tests.support.fake_backend import create_fake_choice, create_word_tokenizer, run_fake_choice
from tests.support.fake_model import EOS, FILLER, Script, build_reasoning

ANSWER = Script().answer + EOS
UNSURE_SCRIPT = Script(think=build_reasoning(*["maybe 1"] * 12))
TOOL_CALL = '<tool_call>{"text": "' + FILLER * 6 + '"}</tool_call>'


@pytest.mark.parametrize("split_delimiters", [False, True])
@pytest.mark.parametrize("excess", range(-2, 12))
def test_nothing_is_forced_after_a_natural_end_of_reasoning(excess, split_delimiters):
    script = Script(think=FILLER + "Done.\n", answer="\n" + "Here it is. " * 30)
    natural_length = run_fake_choice(script, "off").result.reasoning_token_count
    choice = run_fake_choice(
        script,
        {"name": "budget", "tokens": natural_length + excess},
        tokenizer_adapter=create_word_tokenizer(split_delimiters=split_delimiters),
    )
    assert choice.text.count("</think>") == 1
    assert choice.text.endswith(f"</think>{script.answer}{EOS}")


def test_budget_applies_to_the_sum_of_all_blocks():
    script = Script(think="</think>\n<think>\n".join([FILLER * 3 + "Done.\n"] * 3))
    result = run_fake_choice(script, {"name": "budget", "tokens": 100}).result
    assert 90 <= result.reasoning_token_count <= 130


@pytest.mark.parametrize(
    ("reasoning", "valid_suffixes"),
    [
        ("one 1,234,567 ", ("one", "567")),
        ("我们需要计算。", "。"),
        ("😀🙂", ("😀", "🙂")),
        ("no end in sight ", ("no", "end", "in", "sight")),
    ],
)
@pytest.mark.parametrize("budget", range(20, 27))
def test_budget_ends_reasoning_at_a_nearby_boundary(reasoning, valid_suffixes, budget):
    choice = run_fake_choice(Script(think=reasoning, loop=True), "off", reasoning_budget=budget)
    kept_text = choice.text.partition("...")[0].partition("\n</think>")[0].rstrip()
    assert kept_text.endswith(valid_suffixes)
    assert budget <= choice.result.reasoning_token_count <= budget + 100


def test_budget_does_not_truncate_a_tool_call_inside_reasoning():
    script = Script(think=f"I call. {TOOL_CALL} {FILLER * 3}")
    choice = run_fake_choice(script, "confidence", reasoning_budget=40)
    assert TOOL_CALL in choice.text
    assert choice.result.reason == "budget"


@pytest.mark.parametrize(
    ("config", "reason"),
    [({"reasoning_budget": 50}, "budget"), ({}, "loop"), ({"max_tokens": 300}, "max_tokens")],
)
def test_unclosed_tool_call_is_discarded(config, reason):
    script = Script(think="I call. <tool_call>" + FILLER * 100)
    choice = run_fake_choice(script, "confidence", **config)
    assert choice.text == f"<think>\nI call. \n</think>{ANSWER}"
    assert choice.result.reason == reason


@pytest.mark.parametrize("spare_tokens", [0, 1, 100, 300])
def test_response_that_fits_in_max_tokens_is_unchanged(spare_tokens):
    baseline = run_fake_choice(UNSURE_SCRIPT, "off")
    max_tokens = len(baseline.machine.tokens) + spare_tokens
    choice = run_fake_choice(UNSURE_SCRIPT, "confidence", max_tokens=max_tokens)
    assert compute_reserve_position(max_tokens) < baseline.result.reasoning_token_count
    assert (choice.text, choice.result.reason) == (baseline.text, "natural")
    assert choice.result.discarded_token_count == 0


@pytest.mark.parametrize("missing_tokens", [1, 5, 100])
def test_response_that_exceeds_max_tokens_is_answered_from_the_reserve_point(missing_tokens):
    max_tokens = len(run_fake_choice(UNSURE_SCRIPT, "off").machine.tokens) - missing_tokens
    choice = run_fake_choice(UNSURE_SCRIPT, "confidence", max_tokens=max_tokens)
    result, reserve_position = choice.result, compute_reserve_position(max_tokens)
    assert choice.text.endswith(f"</think>{ANSWER}")
    assert (result.reason, result.baseline_token_count) == ("max_tokens", max_tokens)
    assert reserve_position <= max_tokens - result.discarded_token_count <= reserve_position + 32


def test_policy_stop_past_the_reserve_point_is_kept_only_if_its_answer_fits():
    def get_reason(answer):
        script = Script(build_reasoning(*["maybe 1"] * 8, *["surely 2"] * 8), answer)
        return run_fake_choice(script, "confidence", max_tokens=600).result.reason

    assert (get_reason("\nShort."), get_reason(FILLER * 10)) == ("confident", "max_tokens")


@pytest.mark.parametrize("max_tokens", [40, 64, 100, 300, 1000, 5000])
@pytest.mark.parametrize("cycle", ["the same again ", "x", "\n", "1,"])
def test_loop_ends_in_an_answer(max_tokens, cycle):
    choice = run_fake_choice(Script(think=cycle, loop=True), "confidence", max_tokens=max_tokens)
    assert choice.text.endswith(ANSWER)
    assert choice.result.reason == ("loop" if max_tokens >= 1000 else "max_tokens")
    assert choice.result.reasoning_token_count <= 500


@pytest.mark.parametrize("period", [1, 2, 7, 33, 100, 160, 200, 700])
def test_loop_detector_finds_a_cycle_soon_after_its_start(period):
    rng = random.Random(period)
    prefix, cycle = rng.choices(range(50), k=333), rng.choices(range(50, 150_000), k=period)
    tokens = prefix + cycle * (2000 // period + 1)
    delay = LoopDetector().advance(tokens, len(tokens)) - len(prefix)
    assert 384 <= delay < max(384, 2 * period + 64) + 32


@pytest.mark.parametrize(
    "reasoning",
    [
        "".join(f"{index}. The value of this item is zero.\n" for index in range(300)),
        "".join(f"| {index} |" + " 0 |" * 40 + "\n" for index in range(30)),
        build_reasoning(*["maybe 1"] * 8) * 2,
    ],
    ids=["list", "table", "block-written-twice"],
)
def test_finite_repetition_is_not_a_loop(reasoning):
    choice = run_fake_choice(Script(think=reasoning), "confidence", max_tokens=20_000)
    assert choice.result.reason == "natural"


@pytest.mark.parametrize("prefers_eos", [False, True])
def test_eos_inside_reasoning_is_followed_by_an_answer(prefers_eos):
    script = Script(think=f"It is 42.{EOS}", prefers_eos=prefers_eos)
    choice = run_fake_choice(script, "confidence")
    assert choice.text == f"<think>\nIt is 42.\n</think>{ANSWER}"
    assert (choice.result.reason, choice.result.discarded_token_count) == ("early_eos", 1)


@pytest.mark.parametrize("budget", [None, 10])
def test_eos_directly_after_the_end_delimiter_is_replaced(budget):
    choice = run_fake_choice(Script(prefers_eos=True), "deer", reasoning_budget=budget)
    assert choice.text.endswith(f"</think>{ANSWER}")
    assert choice.result.reason == ("budget" if budget else "early_eos")


def test_retries_after_an_empty_answer_are_bounded():
    choice = run_fake_choice(Script(think="Done.\n", answer="\n"), "confidence")
    assert choice.text == "<think>\nDone.\n</think>" + "\n" * (MAX_RESTARTS + 1) + EOS


@pytest.mark.parametrize("call", [TOOL_CALL, TOOL_CALL.removesuffix("</tool_call>")])
def test_eos_after_a_tool_call_is_kept_only_if_the_parser_delivers_the_call(call):
    script = Script(think=f"I call. {call}{EOS}")
    delivered = run_fake_choice(script, "deer", tool_call_ends_reasoning=True)
    assert delivered.text == f"<think>\nI call. {call}{EOS}"
    assert run_fake_choice(script, "deer").text.endswith(f"</think>{ANSWER}")


def test_harmony_keeps_the_channel_open_for_a_tool_call_but_not_for_more_reasoning():
    adapter = create_word_tokenizer(HARMONY_DELIMITERS)
    machine = create_fake_choice(
        Script(), "off", tokenizer_adapter=adapter, reasoning_budget=0, has_tools=True
    ).machine
    block = adapter.encode(HARMONY_DELIMITERS.start + "More.")

    first_restart = machine.step(TokensGenerated(block))[-1]
    assert first_restart == RestartGeneration(1, "\n<|end|>")
    machine.step(TokensGenerated(adapter.encode(first_restart.forced_text)))
    second_block = adapter.encode("<|start|>assistant") + block
    second_restart = machine.step(TokensGenerated(second_block, Finish("length")))[-1]
    assert second_restart.forced_text == "\n" + HARMONY_DELIMITERS.forced_end


def test_model_that_keeps_reopening_reasoning_is_bounded():
    script = Script(early="<think>\n" + FILLER * 100)
    choice = run_fake_choice(script, "off", reasoning_budget=10)
    assert choice.text.count("</think>") == MAX_RESTARTS + 1
    assert len(choice.machine.tokens) < 100


def test_eos_in_the_last_token_of_max_tokens_is_answered_from_the_reserve_point():
    script = Script(think=UNSURE_SCRIPT.think + EOS)
    max_tokens = len(run_fake_choice(script, "off").machine.tokens)
    choice = run_fake_choice(script, "confidence", max_tokens=max_tokens)
    assert choice.text.endswith(f"</think>{ANSWER}")


def test_repetition_finish_inside_reasoning_restarts_generation():
    choice = create_fake_choice(Script(), "deer")
    tokens = choice.backend.tokenizer_adapter.encode("<think>\nagain again again")
    restart = choice.machine.step(TokensGenerated(tokens, Finish("repetition")))[-1]
    assert (restart.position, choice.machine.stop.reason) == (len(tokens), "loop")
