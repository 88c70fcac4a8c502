import pytest

from suffice_engine.core.prompt_state import detect_prompt_state
from suffice_engine.core.scanner import Phase, Scanner
from tests.support.fake_backend import create_word_tokenizer
from tests.support.fake_model import EOS, TURN

HISTORY = f"<|im_start|>user\nIs </think> after <think>?{EOS}\n{TURN}"


@pytest.mark.parametrize(
    ("prompt", "phase", "reasoning_token_count"),
    [
        (HISTORY, Phase.WAITING, 0),
        (HISTORY + "<think>\n", Phase.REASONING, 0),
        (HISTORY + "<think>\n\n</think>\n\n", Phase.ANSWERING, 0),
        (HISTORY + "<think>\nLet us go over it", Phase.REASONING, 6),
        (HISTORY + "<think>\n\n</think>\n\n<think>\nLet us", Phase.REASONING, 3),
        (HISTORY + "<think>\nHm.\n</think>\nThe capital is", Phase.ANSWERING, 0),
        (HISTORY + "<think>\nHm.\n</think>\nThe tag <think> is", Phase.ANSWERING, 0),
        (HISTORY + "The capital is", Phase.WAITING, 0),
        (HISTORY + "The tag <think> is", Phase.WAITING, 0),
        ("Q: 2 + 2?\nA: <think>\nLet us", Phase.REASONING, 3),
        ("Q: 1?\nA: <think>Hm.</think> 1\nQ: 2?\nA:", Phase.WAITING, 0),
    ],
)
def test_only_the_last_turn_determines_the_phase(prompt, phase, reasoning_token_count):
    adapter = create_word_tokenizer()
    state = detect_prompt_state(adapter.encode(prompt), adapter)
    assert (state.phase, state.reasoning_token_count) == (phase, reasoning_token_count)


def test_first_boundary_after_a_prefill_is_the_end_of_its_sentence():
    adapter = create_word_tokenizer()
    state = detect_prompt_state(adapter.encode(HISTORY + "<think>\nLet us"), adapter)
    scanner = Scanner(
        adapter.delimiters, adapter.token_texts, state.phase, prefill_text=state.prefill_text
    )
    scanner.scan(adapter.encode(" go over it. Next"))
    assert [point.position for point in scanner.points] == [4]
