"""A fork on its parent's KV blocks gives the log-probabilities of a fresh request, on real vLLM."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from tests.support.checkpoint import write_checkpoint, write_weights
from tests.support.http_client import CHAT_PATH, build_request, read_metric, send_chat
from tests.support.real_server import launch_real_server
from tests.support.tiny_model import build_budget_fields

pytestmark = pytest.mark.real

# FlashAttention has no float32 kernel, so a GPU needs a tolerance for float16 rounding.
DTYPE, TOLERANCE = (torch.float16, 0.03) if torch.cuda.is_available() else (torch.float32, 0.001)
CACHE_TOKEN_COUNT = 1536
"""Holds at most five responses, so concurrent requests are preempted."""
KV_VALUES_PER_TOKEN = 2 * 2 * 2 * 64
"""Keys and values of two layers with two heads."""


def request_early_exit(server, model_directory, max_tokens, index):
    """Return a reply whose answer is a fork at a position that varies with `index`."""
    fields = build_budget_fields(model_directory)
    fields |= {"thinking_token_budget": 100 + 3 * index, "max_tokens": max_tokens, "seed": index}
    if index % 2:  # Every draft is too long, so the reasoning pauses and resumes.
        fields["stop_policy"] = {"name": "draft", "gap": 8, "threshold": 0, "max_tokens": 12}
    prompt = f"Question {index}. Reply in JSON."
    body = build_request(prompt, logprobs=True, return_token_ids=True, **fields)
    reply = server.http.post(CHAT_PATH, json=body).raise_for_status().json()
    report = reply["early_stop"]
    assert report["stopped"] and (report["drafts"] if index % 2 else report["probes"] >= 3)
    return reply


def assert_draft_obeys_the_grammar(server, model_directory):
    fields = build_budget_fields(model_directory)
    fields["stop_policy"] = {"name": "draft", "start": 40, "threshold": 0, "confirm": False}
    fields["structured_outputs"] = {"choice": ["yes", "no"]}
    reply = send_chat(server, "Question", stream=True, **fields | {"max_tokens": 200})
    assert reply.report["reason"] == "draft" and reply.content in ("yes", "no")


def assert_answer_matches_fresh_request(server, reply):
    (choice,) = reply["choices"]
    # Prompt log-probabilities make vLLM compute every position, without the prefix cache.
    tokens = reply["prompt_token_ids"] + choice["token_ids"]
    body = {"prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0, "stop_policy": "off"}
    response = server.http.post("/v1/completions", json=body).raise_for_status()
    fresh_entries = response.json()["choices"][0]["prompt_logprobs"][-len(choice["token_ids"]) :]
    entries = zip(choice["token_ids"], choice["logprobs"]["content"], fresh_entries, strict=True)
    errors = [
        abs(served["logprob"] - fresh[str(token)]["logprob"])
        for token, served, fresh in entries
        if served["logprob"] != 0  # Forced tokens are reported with probability 1.
    ]
    assert len(errors) > 250 and max(errors) < TOLERANCE


def count_excess_recomputation(reply):
    """Return the recomputed tokens beyond one for each probe, each draft and the answer."""
    report = reply["early_stop"]
    return max(0, report["recomputed_tokens"] - report["probes"] - report["drafts"] - 1)


@pytest.mark.parametrize(
    "sliding_window", [None, pytest.param(100, marks=pytest.mark.slow)], ids="window={}".format
)
def test_fork_logprobs_equal_fresh_request_with_and_without_preemption(tmp_path, sliding_window):
    model_directory = write_checkpoint(tmp_path, "r1")
    write_weights(model_directory, "mistral", num_hidden_layers=2, sliding_window=sliding_window)
    cache_bytes = CACHE_TOKEN_COUNT * KV_VALUES_PER_TOKEN * DTYPE.itemsize
    flags = ["--max-model-len", "512", "--kv-cache-memory-bytes", str(cache_bytes)]
    flags += ["--dtype", str(DTYPE).removeprefix("torch.")]
    # At 300, the larger budgets end in a rollback after the parent has finished. Its sliding window
    # would be far past the fork position by then.
    max_tokens = 450 if sliding_window else 300
    with launch_real_server(model_directory, *flags) as server, ThreadPoolExecutor(16) as pool:
        send_request = partial(request_early_exit, server, model_directory, max_tokens)
        replies = list(map(send_request, range(2)))
        assert read_metric(server, "vllm:num_preemptions_total") == 0
        assert_draft_obeys_the_grammar(server, model_directory)
        replies += pool.map(send_request, range(2, 18))
        assert read_metric(server, "vllm:num_preemptions_total") > 0
        for reply in replies:
            assert_answer_matches_fresh_request(server, reply)
    excess_counts = list(map(count_excess_recomputation, replies))
    # The exceptions are forks that replace a preempted parent or start far behind its window.
    assert excess_counts[:2] == [0, 0] and excess_counts.count(0) >= 14
