"""Tests statements and attributions on a real server, against transformers, with small models."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from suffice_analysis.circuit.instrumented_model import InstrumentedModel
from suffice_analysis.models import load_model
from suffice_engine.answers.boxed_math import STATEMENT_SUFFIX
from suffice_engine.circuit.statement import INLINE_PROMPT, RESUME_TEXT, STATEMENT_PROMPT
from tests.support.circuit_models import write_biased_model
from tests.support.docs import REPOSITORY_ROOT
from tests.support.http_client import read_metric
from tests.support.real_server import launch_real_server

pytestmark = pytest.mark.real

WATCHED_LAYERS = (2, 4, 5)
MAX_MODEL_LENGTH = 1024
SERVER_FLAGS = [
    *("--max-model-len", str(MAX_MODEL_LENGTH)),
    *("--kv-cache-memory-bytes", "12000000"),  # Holds only a few requests, to force preemption.
    *("--watch", ",".join(map(str, WATCHED_LAYERS))),
]
BFLOAT16_ROUNDING_ERROR = torch.finfo(torch.bfloat16).eps / 2

INLINE_POLICY = {
    "name": "inline",
    "cue": STATEMENT_PROMPT,
    "doubts": "",
    "period": 64,
    "trace": True,
}
POLICIES = [
    {"name": "circuit", "threshold": 30, "trace": True},
    INLINE_POLICY | {"threshold": 30},
    INLINE_POLICY | {"threshold": -30},
    "off",
]
REQUEST_COUNT = 4 * len(POLICIES)


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("qwen3", []),
        pytest.param("qwen3", ["--no-enforce-eager"], marks=pytest.mark.slow, id="compiled"),
        pytest.param(
            "qwen3_moe",
            ["-tp", "2", "--kv-cache-memory-bytes", "6000000"],
            marks=pytest.mark.slow,
            id="experts-on-two-ranks",
        ),
        pytest.param(
            "llama", ["--model-impl", "transformers"], marks=pytest.mark.slow, id="backend"
        ),
    ],
)
def test_mixed_batch_matches_transformers(tmp_path, model_type, flags):
    tokenizer = write_biased_model(tmp_path, model_type)
    with (
        launch_real_server(tmp_path, *SERVER_FLAGS, *flags) as server,
        ThreadPoolExecutor(REQUEST_COUNT) as pool,
    ):
        replies = list(pool.map(partial(send_completion, server), range(REQUEST_COUNT)))
        assert read_metric(server, "vllm:num_preemptions_total") > 0
        assert read_metric(server, "suffice_circuit_logit_count", layer="4") > 0
    circuit_replies, continued_replies, stopped_replies, baseline_replies = (
        replies[index :: len(POLICIES)] for index in range(len(POLICIES))
    )

    for reply in circuit_replies + baseline_replies:
        assert STATEMENT_PROMPT not in reply["text"]
    for reply in continued_replies:
        assert reply["text"].count(STATEMENT_SUFFIX + tokenizer.tokenize(RESUME_TEXT)[0]) >= 3
    for reply in stopped_replies:
        assert (reply["stopped"], reply["reason"], reply["probes"]) == (True, "circuit", 1)
        assert reply["text"].count(STATEMENT_PROMPT) == 1
    assert not any("readings" in reply for reply in baseline_replies)

    (end_token_id,) = tokenizer.encode("</think>")
    model = InstrumentedModel(load_model(str(tmp_path)), end_token_id, MAX_MODEL_LENGTH)
    assert_probes_match(model, tokenizer, circuit_replies)
    assert_line_attributions_match(model, circuit_replies + continued_replies)


@pytest.mark.slow
def test_offline_example_generates_a_statement(tmp_path):
    write_biased_model(tmp_path, "qwen3")
    command = [sys.executable, REPOSITORY_ROOT / "examples/offline.py", tmp_path, '{"doubts": ""}']
    process = subprocess.run(command, capture_output=True, text=True)
    assert INLINE_PROMPT in process.stdout, process.stderr[-2000:]


def send_completion(server, index):
    """Return the choice of request `index`, merged with its `early_stop` report."""
    body = {
        "prompt": f"Question {index}\n<think>\n",
        "max_tokens": 800,
        "seed": index,
        "return_token_ids": True,
        "stop_policy": POLICIES[index % len(POLICIES)],
    }
    response = server.http.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0] | response.json()["early_stop"]


@torch.inference_mode()
def assert_probes_match(model, tokenizer, replies):
    """Compare the margin and the attributions of each probe that has an empty answer."""
    statement_tokens = tokenizer.encode(STATEMENT_PROMPT) + tokenizer.encode(STATEMENT_SUFFIX)
    pairs = []
    for reply in replies:
        for probe in reply["trace"]:
            if "margin" not in probe or probe["answer"]:
                continue
            reasoning_tokens = reply["token_ids"][: probe["position"]]
            tokens = reply["prompt_token_ids"] + reasoning_tokens + statement_tokens
            (expected_margin,) = model.compute_margins(model.compute_hidden_states(tokens)[-1:])
            assert probe["margin"] == pytest.approx(expected_margin, abs=0.5)
            pairs.append(pair_attributions(probe, model.read_attributions(len(tokens) - 1)))
    assert_attributions_close(pairs)


@torch.inference_mode()
def assert_line_attributions_match(model, replies):
    pairs = []
    for reply in replies:
        prompt = reply["prompt_token_ids"]
        model.compute_hidden_states(prompt + reply["token_ids"])
        for entry in reply["readings"]:
            expected = model.read_attributions(len(prompt) + entry["position"] - 1)
            pairs.append(pair_attributions(entry, expected))
    assert_attributions_close(pairs)


def pair_attributions(report_entry, expected):
    """Return the (actual, expected) attribution of each watched layer."""
    return [(report_entry["circuit"][str(layer)], expected.mlp[layer]) for layer in WATCHED_LAYERS]


def assert_attributions_close(pairs):
    assert len(pairs) >= 10
    actual, expected = torch.tensor(pairs).unbind(-1)
    # Relative to the standard deviation, so that values from the wrong row or layer fail.
    tolerance = 0.25 * expected.std(0) + BFLOAT16_ROUNDING_ERROR * expected.abs().mean(0)
    assert ((actual - expected).abs().median(0).values < tolerance).all()
