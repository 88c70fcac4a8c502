"""The state machine and its driver, on a fake backend with random delays."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from suffice_engine import Policy, Probe
from suffice_engine.core.events import (
    EmitTokens,
    Finish,
    FinishChoice,
    ProbeCompleted,
    RestartGeneration,
    RunProbe,
    TokensGenerated,
)
from suffice_engine.core.probes import Observation
from suffice_engine.core.reasoning_format import HARMONY_DELIMITERS, ReasoningDelimiters
from suffice_engine.core.result import Outcome
from tests.support.fake_backend import create_fake_choice, create_word_tokenizer, run_fake_choice
from tests.support.fake_model import EOS, FILLER, Script, build_reasoning

ANSWER = Script().answer + EOS
CLAIMS = st.lists(st.sampled_from(["maybe 1", "maybe 2", "surely 1", "surely 2"]), max_size=8)
POLICIES = st.sampled_from(
    [
        *("doubt", "confidence", "agreement", "dynasor"),
        {"name": "budget", "tokens": 90},
        {"name": "draft", "start": 40, "max_drafts": 4, "threshold": 0.9, "confirm": True},
    ]
)
REASONING_SUFFIXES = st.sampled_from(
    ["", EOS, "<tool_call>{}</tool_call> So.\n", "<tool_call>" + FILLER * 30, "again " * 600]
)


def test_step_returns_a_probe_then_a_restart_then_the_finish():
    choice = create_fake_choice(Script(), "confidence")
    machine, encode = choice.machine, choice.backend.tokenizer_adapter.encode
    tokens = encode("<think>\n" + build_reasoning("surely 42"))

    emit, probe = machine.step(TokensGenerated(tokens))
    assert (emit, probe) == (EmitTokens(54), RunProbe(54, Probe()))
    assert machine.step(TokensGenerated(encode("More"))) == []

    observation = Observation(54, answer="42", confidence=0.999)
    assert machine.step(ProbeCompleted(observation)) == [RestartGeneration(54, "</think>")]
    assert machine.step(TokensGenerated(encode("</think>"))) == [EmitTokens(55)]

    finish = Finish("stop", ends_with_stop_token=True)
    assert machine.step(TokensGenerated(encode(ANSWER), finish)) == [FinishChoice(finish)]
    result = machine.build_result()
    assert (result.outcome, result.reason) == (Outcome.STOPPED, "confident")
    assert result.discarded_token_count == len(tokens) + 1 - 54


@given(
    claims=CLAIMS,
    policy=POLICIES,
    suffix=REASONING_SUFFIXES,
    split_delimiters=st.booleans(),
    max_tokens=st.sampled_from([150, 400, 700, 4000]),
    budget=st.sampled_from([None, 0, 120]),
    seeds=st.tuples(st.integers(), st.integers()),
)
def test_output_has_an_answer_and_does_not_depend_on_timing(
    claims, policy, suffix, split_delimiters, max_tokens, budget, seeds
):
    reasoning = build_reasoning(*claims).replace("\n\n", "\n\nWait. ") + suffix
    script = Script(think=reasoning, early="\nSo \\boxed{{claim}}.")
    first, second = (
        run_fake_choice(
            script,
            policy,
            seed=seed,
            tokenizer_adapter=create_word_tokenizer(split_delimiters=split_delimiters),
            max_tokens=max_tokens,
            reasoning_budget=budget,
        )
        for seed in seeds
    )
    assert (first.text, first.result.reason) == (second.text, second.result.reason)
    positions = [[entry.position for entry in run.result.observations] for run in (first, second)]
    assert positions[0] == positions[1]
    reasoning, answer = first.text.split("</think>")
    assert "\\boxed{" in answer and EOS not in reasoning


@given(st.text("ab 19.,\n?。", max_size=400), st.integers())
def test_output_is_unchanged_when_the_policy_does_not_stop(reasoning, seed):
    script = Script(think=reasoning)
    baseline = run_fake_choice(script, "off")
    assert run_fake_choice(script, "confidence", seed=seed).text == baseline.text


def test_stop_truncates_at_the_probed_paragraph():
    choice = run_fake_choice(Script(), "confidence")
    reasoning = build_reasoning("maybe 7", "surely 42").removesuffix("Done.\n")
    assert choice.text == f"<think>\n{reasoning}</think>{ANSWER}"
    observations = choice.result.observations
    assert [(entry.answer, round(entry.confidence, 3)) for entry in observations] == [
        ("7", 0.5),
        ("42", 0.999),
    ]


def test_stop_message_is_delivered_whole():
    choice = run_fake_choice(Script(), {"name": "doubt", "sign_off": "Enough. I answer now."})
    assert choice.text.endswith(f"then.\n\nEnough. I answer now.\n</think>{ANSWER}")


def test_reasoning_continues_after_a_failed_probe():
    choice = run_fake_choice(Script(probes_fail=True), "confidence")
    assert choice.text == run_fake_choice(Script(), "off").text
    assert {observation.failed for observation in choice.result.observations} == {True}


class ProbeEverywhere(Policy):
    prompt: str

    def probe(self, point, seen):
        return Probe(self.prompt)


def test_probe_count_is_bounded():
    script = Script(think="".join(f"A{index}.\n" for index in range(400)))
    choice = run_fake_choice(script, ProbeEverywhere(prompt="\\boxed{"))
    assert 40 < len(choice.result.observations) <= 4 + len(choice.machine.tokens) // 16


@pytest.mark.parametrize("max_probe_ratio", [0.25, 1.0])
def test_probe_tokens_are_bounded(max_probe_ratio):
    script = Script(think=build_reasoning(*["maybe 1"] * 20))
    policy = ProbeEverywhere(prompt="#" * 249 + "\\boxed{")
    choice = run_fake_choice(script, policy, max_probe_ratio=max_probe_ratio)
    limit = 256 + max_probe_ratio * choice.result.reasoning_token_count
    assert 0 < choice.result.probe_token_count <= limit


def test_policy_does_not_stop_before_min_tokens():
    choice = run_fake_choice(Script(), "confidence", min_tokens=300)
    assert 300 <= choice.result.decision_position < 360
    assert len(choice.result.observations) == 1


@pytest.mark.parametrize("delay_steps", range(0, 240, 12))
@pytest.mark.parametrize("is_audited", [False, True])
async def test_cancellation_closes_every_stream(delay_steps, is_audited):
    choice = create_fake_choice(Script(), "confidence", seed=delay_steps, is_audited=is_audited)
    task = asyncio.create_task(choice.run())
    for _ in range(delay_steps):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    await asyncio.sleep(0.001)
    assert not choice.backend.open_streams
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize(("stopped_answer", "is_same"), [("41", False), ("42.0", True)])
def test_audit_compares_the_stopped_answer_with_the_full_response(stopped_answer, is_same):
    script = Script(early=f"\nIt is \\boxed{{{stopped_answer}}}.")
    choice = run_fake_choice(script, "confidence", is_audited=True)
    assert choice.text == run_fake_choice(script, "off").text
    assert (choice.result.outcome, choice.audit.is_same_answer) == (Outcome.AUDIT, is_same)
    stopped = run_fake_choice(script, "confidence")
    assert choice.audit.stopped_token_count == len(stopped.machine.tokens)


@pytest.mark.parametrize(
    "delimiters", [ReasoningDelimiters("[THINK]", "[/THINK]"), HARMONY_DELIMITERS]
)
@pytest.mark.parametrize("split_delimiters", [False, True])
def test_stop_uses_the_model_delimiters(delimiters, split_delimiters):
    adapter = create_word_tokenizer(delimiters, split_delimiters)
    choice = run_fake_choice(Script(), "confidence", tokenizer_adapter=adapter)
    assert choice.text.endswith(f"surely 42 then.\n\n{delimiters.forced_end}{ANSWER}")
    answer_tokens = choice.machine.tokens[choice.machine.scanner.answer_start :]
    assert adapter.decode(answer_tokens).lstrip().startswith("The")


def test_delimiters_in_an_answer_are_ordinary_text():
    script = Script(think="Done.\n", answer="Write\n<think>\n" + FILLER * 9)
    assert not run_fake_choice(script, {"name": "budget", "tokens": 20}).result.is_stopped
