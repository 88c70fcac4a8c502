"""Online calibration on real vLLM, with a tiny random model whose answer a grammar determines."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from tests.support.http_client import send_chat
from tests.support.real_server import launch_real_server
from tests.support.tiny_model import TINY_MODEL_FLAGS, build_budget_fields

pytestmark = [pytest.mark.real, pytest.mark.slow]

MEAN_REASONING_TOKENS = 300
BATCH_SIZE = 32


def test_server_starts_stopping_and_keeps_its_state_across_a_restart(checkpoint, tmp_path):
    directory = checkpoint("r1")
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    end_bias = math.log(tokenizer.get_vocab_size() / MEAN_REASONING_TOKENS)
    biases = build_budget_fields(directory)["logit_bias"]
    fields = {
        "logit_bias": biases | {tokenizer.token_to_id("</think>"): end_bias},
        "structured_outputs": {"choice": ["7"]},
        "max_tokens": 4000,
    }
    flags = [*TINY_MODEL_FLAGS, "--risk", "0.4", "--state-dir", str(tmp_path)]

    def send_batch(server, batch_index):
        prompts = (f"Question {batch_index}, {index}" for index in range(BATCH_SIZE))
        with ThreadPoolExecutor(BATCH_SIZE) as pool:
            replies = list(pool.map(lambda prompt: send_chat(server, prompt, **fields), prompts))
        assert {reply.content for reply in replies} == {"7"}
        return sum(reply.report["reason"] == "draft" for reply in replies)

    with launch_real_server(directory, *flags) as server:
        assert send_batch(server, 0) == 0
        assert any(send_batch(server, batch_index) for batch_index in range(1, 8))
        send_batch(server, 8)
        workloads = server.http.get("/v1/calibration").json()["data"]
    (workload,) = (entry for entry in workloads if not entry["is_pool"])
    assert workload["state"] == "stopping" and workload["token_ratio"] < 0.75
    assert 0 < workload["audit_tokens"] < 0.15 * workload["served_tokens"]
    with launch_real_server(directory, *flags) as server:
        assert send_batch(server, 9) > BATCH_SIZE / 2
