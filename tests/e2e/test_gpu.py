"""Tests the GPU model runner, CUDA graphs and the Softmax₁ kernels on small random models."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from suffice_analysis.frost.variants import load_variant
from tests.support.checkpoint import write_checkpoint, write_weights
from tests.support.frost import compute_logprob_error, run_frost_command, write_examples
from tests.support.http_client import request_choices, send_chat
from tests.support.real_server import launch_real_server
from tests.support.tiny_model import KV_CACHE_FLAGS, TINY_MODEL_FLAGS, build_budget_fields

pytestmark = [
    pytest.mark.real,
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU"),
]


@pytest.mark.parametrize(
    ("model_type", "model_config", "backend"),
    [
        ("qwen3", {"head_dim": 128}, "CUSTOM"),
        ("mistral", {"sliding_window": 100}, "CUSTOM"),
        ("phi3", {"hidden_size": 384, "head_dim": 96}, "CUSTOM"),
        ("qwen3", {}, None),
    ],
)
def test_served_checkpoint_matches_softmax1_on_transformers(
    tmp_path, monkeypatch, model_type, model_config, backend
):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")
    base_directory = write_checkpoint(tmp_path / "base", "r1")
    write_weights(
        base_directory, model_type, num_attention_heads=4, num_hidden_layers=2, **model_config
    )
    checkpoint_directory, examples_path = tmp_path / "checkpoint", write_examples(tmp_path)
    training_flags = ("--steps", 2, "--batch", 1, "--learning-rate", 1e-3)
    run_frost_command(
        "train", base_directory, examples_path, "-o", checkpoint_directory, *training_flags
    )

    def request_completion(index):
        body = {"prompt": [*range(9, 11 + index)], "max_tokens": 30 + 40 * index, "seed": index}
        body |= {"ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        return server.http.post("/v1/completions", json=body).json()["choices"][0]

    flags = [*KV_CACHE_FLAGS, "--max-model-len", "1024"]
    if backend:
        flags += ["--attention-backend", backend]
    with launch_real_server(checkpoint_directory, *flags) as server, ThreadPoolExecutor(7) as pool:
        choices = list(pool.map(request_completion, range(7)))
        uses_decode_kernel = "Using Suffice's Softmax1 decode kernel" in server.log.read_text()
    assert uses_decode_kernel == bool(backend)

    variant = load_variant(str(checkpoint_directory), dtype="float32")
    errors = [compute_logprob_error(variant, choice) for choice in choices]
    assert max(errors) < 2 * min(errors) < 0.1
    variant.model.set_attn_implementation("sdpa")
    assert compute_logprob_error(variant, choices[0]) > 3 * errors[0]


def test_streaming_logprobs_and_structured_output_work_with_early_exit(checkpoint):
    fields = build_budget_fields(checkpoint("r1"))
    schema = {"type": "object", "properties": {"sold": {"enum": [1, 2]}}, "required": ["sold"]}
    schema["additionalProperties"] = False
    grammar_flags = (
        "--structured-outputs-config",
        '{"disable_any_whitespace":true,"backend":"xgrammar"}',
    )
    with launch_real_server(checkpoint("r1"), *TINY_MODEL_FLAGS, *grammar_flags) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-")
        unstreamed, streamed = (
            send_chat(server, "Hi", stream, seed=1, **fields) for stream in (False, True)
        )
        choices = request_choices(
            server, "Hi", True, n=2, logprobs=True, presence_penalty=1, **fields
        )
        structured = client.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": "Hi"}],
            response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
            seed=1,
            extra_body=fields,
        )
    assert unstreamed.report["stopped"] and unstreamed.report["probes"] >= 4
    assert unstreamed.reasoning == streamed.reasoning
    assert [len(choice.logprobs) for choice in choices] == [600, 600]
    assert [choice.report["stopped"] for choice in choices] == [True, True]
    assert structured.early_stop["stopped"]
    assert json.loads(structured.choices[0].message.content)["sold"] in (1, 2)
