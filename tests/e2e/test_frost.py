"""Fine-tunes a pretrained model with Softmax₁ and serves the checkpoint on real vLLM."""

import pytest

from suffice_analysis.frost.variants import load_variant
from tests.support.frost import compute_logprob_error, run_frost_command, write_examples
from tests.support.real_server import launch_real_server

pytestmark = pytest.mark.real

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_served_logprobs_match_softmax1_on_transformers(tmp_path):
    checkpoint_directory = tmp_path / "checkpoint"
    training_flags = ("--steps", 2, "--batch", 1, "--learning-rate", 0.01)
    examples_path = write_examples(tmp_path)
    run_frost_command(
        "train", BASE_MODEL, examples_path, "-o", checkpoint_directory, *training_flags
    )
    body = {"prompt": "Rivers flow to the sea because", "max_tokens": 30, "min_tokens": 30}
    body |= {"seed": 0, "logprobs": 0, "return_token_ids": True}
    server_flags = ("--max-model-len", "256", "--kv-cache-memory-bytes", "50000000")
    with launch_real_server(checkpoint_directory, *server_flags) as server:
        choice = server.http.post("/v1/completions", json=body).json()["choices"][0]

    error = compute_logprob_error(load_variant(str(checkpoint_directory)), choice)
    assert error < 0.1
    softmax_variant = load_variant(str(checkpoint_directory))
    softmax_variant.model.set_attn_implementation("sdpa")
    assert compute_logprob_error(softmax_variant, choice) > 3 * error
    assert compute_logprob_error(load_variant(BASE_MODEL, "softmax1"), choice) > 3 * error
