"""Overload, parallelism, adapters and shutdown on real vLLM, with a tiny random model."""

import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from suffice.main import main
from suffice_analysis.models import load_model
from suffice_analysis.serving_benchmark.suite import BASELINE_LABEL
from tests.support.checkpoint import write_checkpoint, write_weights
from tests.support.http_client import CHAT_PATH, build_request, read_metric, send_chat
from tests.support.real_server import launch_real_server
from tests.support.tiny_model import KV_CACHE_FLAGS, TINY_MODEL_FLAGS, build_budget_fields

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def budget_fields(checkpoint):
    return build_budget_fields(checkpoint("r1"))


def check_concurrent_requests(server, request_count, budget_fields):
    """Send concurrent streaming requests, check their replies and the metrics, and return them."""

    def send_question(index):
        return send_chat(server, f"Question {index}", True, **budget_fields)

    with ThreadPoolExecutor(request_count) as pool:
        replies = list(pool.map(send_question, range(request_count)))
    for reply in replies:
        assert (reply.report["reason"], reply.usage["completion_tokens"]) == ("budget", 600)
        assert reply.report["probes"] >= 4
    assert read_metric(server, "suffice_probe_failures_total") == 0
    assert read_metric(server, "suffice_probe_cache_misses_total") == 0
    assert read_metric(server, "suffice_requests_total") == request_count
    assert read_metric(server, "vllm:request_success_total") == request_count
    return replies


def test_overload_starves_no_probe_and_sigterm_drains(checkpoint, budget_fields, monkeypatch):
    monkeypatch.setenv("CXX", "/no/compiler")  # Compiling for a probe would stall every stream.
    flags = [*TINY_MODEL_FLAGS, "--max-num-seqs", "4", "--shutdown-timeout", "120"]
    with launch_real_server(checkpoint("r1"), *flags) as server:
        replies = check_concurrent_requests(server, 40, budget_fields)
        # While a probe is starved, reasoning continues to max_tokens and is then discarded.
        assert sum(reply.report["discarded_tokens"] for reply in replies) < 40 * 250

        long_request_fields = budget_fields | {
            "stop_policy": {"name": "budget", "tokens": 3000},
            "thinking_token_budget": None,
            "max_tokens": 5000,
        }
        body = build_request("Hi", stream=True, **long_request_fields)
        with server.http.stream("POST", CHAT_PATH, json=body) as response:
            lines = response.iter_lines()
            next(lines)
            server.process.terminate()
            time.sleep(0.3)
            assert server.http.post(CHAT_PATH, json=build_request("Hi")).status_code == 503
            last_chunk = [line for line in lines if line][-2]
        assert '"finish_reason":"length"' in last_chunk and '"stopped":true' in last_chunk


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [["-tp", "2"], ["-dp", "2", "--api-server-count", "1"], ["--api-server-count", "2"]],
    ids=["tensor", "data", "api-servers"],
)
def test_forks_hit_the_cache_under_parallelism(checkpoint, budget_fields, flags):
    with launch_real_server(checkpoint("r1"), *TINY_MODEL_FLAGS, *flags) as server:
        check_concurrent_requests(server, 8, budget_fields)
        if "-dp" in flags:
            assert all(
                read_metric(server, "vllm:request_success_total", engine=rank) for rank in "01"
            )


@pytest.mark.slow
def test_lora_adapter_applies_to_probes_and_answer(tmp_path, budget_fields):
    import torch
    from peft import LoraConfig, get_peft_model

    base_directory = write_weights(write_checkpoint(tmp_path / "base", "r1"), "qwen3")
    adapter_directory = tmp_path / "adapter"
    lora_config = LoraConfig(target_modules=["down_proj"], lora_alpha=32, init_lora_weights=False)
    lora_model = get_peft_model(load_model(str(base_directory)), lora_config)
    lora_model.save_pretrained(adapter_directory)
    flags = ["--max-model-len", "1024", "--enable-lora", "--lora-modules", f"a={adapter_directory}"]
    with launch_real_server(base_directory, *flags, *KV_CACHE_FLAGS) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-")
        reply = client.chat.completions.create(
            model="a",
            messages=[{"role": "user", "content": "Hi"}],
            logprobs=True,
            extra_body=budget_fields | {"return_token_ids": True},
        ).model_dump()
        # The cache is keyed by adapter, so a probe on the base model would miss it.
        assert reply["early_stop"]["probes"] >= 4
        assert read_metric(server, "suffice_probe_cache_misses_total") == 0
    assert reply["early_stop"]["stopped"]
    choice = reply["choices"][0]
    tokens = torch.tensor(reply["prompt_token_ids"] + choice["token_ids"])
    last_entries = choice["logprobs"]["content"][-100:]
    served_logprobs = torch.tensor([entry["logprob"] for entry in last_entries])

    @torch.inference_mode()
    def compute_mean_error():
        logits = lora_model(tokens[None].to(lora_model.device)).logits[0, -101:-1]
        logprobs = logits.float().log_softmax(-1).cpu()
        return (logprobs[range(100), tokens[-100:]] - served_logprobs).abs().mean()

    with lora_model.disable_adapter():
        base_model_error = compute_mean_error()
    assert compute_mean_error() < base_model_error / 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "interleave_flags", [[], ["--turn", "3"]], ids=["sequential", "interleaved"]
)
def test_bench_times_the_baseline_and_each_policy(checkpoint, tmp_path, capsys, interleave_flags):
    problems_path, output_path = tmp_path / "problems.json", tmp_path / "bench.json"
    problems = [{"problem": f"{number} + 1?", "answer": number + 1} for number in range(5)]
    problems_path.write_text(json.dumps(problems))
    arguments = ["bench", str(checkpoint("r1")), str(problems_path), "-o", str(output_path)]
    arguments += ["--max-thinking", "100", "--max-answer", "100", "--clients", "1", "3"]
    arguments += ["--policy", '{"name": "budget", "tokens": 10}']
    main([*arguments, *interleave_flags, *TINY_MODEL_FLAGS])
    runs = json.loads(output_path.read_text())["runs"]
    assert all(len(run["timings"]) == 5 for run in runs)
    runs.sort(key=lambda run: run["label"] != BASELINE_LABEL)
    stop_counts = [
        (run["label"], sum(timing["stopped"] for timing in run["timings"])) for run in runs
    ]
    assert stop_counts[:2] == [(BASELINE_LABEL, 0)] * 2
    assert all(label == "budget tokens=10" and count > 0 for label, count in stop_counts[2:])
    assert len(capsys.readouterr().out.splitlines()) == 1 + len(runs) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subcommand", "signal_number"), [("record", signal.SIGTERM), ("bench", signal.SIGHUP)]
)
def test_signal_terminates_all_engine_processes(checkpoint, tmp_path, subcommand, signal_number):
    problems_path = tmp_path / "problems.json"
    problems_path.write_text(json.dumps([{"problem": f"{number} + 1?"} for number in range(500)]))
    command = [sys.executable, "-m", "suffice", subcommand, checkpoint("r1"), problems_path]
    command += ["-o", tmp_path / "output", "--max-thinking", "20", "--max-answer", "20"]
    process = psutil.Popen(
        [*command, *TINY_MODEL_FLAGS],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
    )
    # Waits until the progress bar counts a finished problem.
    assert any(re.search(r"\| [1-9]\d*/", line) for line in process.stderr)
    children = process.children(recursive=True)
    process.send_signal(signal_number)
    exit_status = process.wait(60)
    _, running_children = psutil.wait_procs(children, timeout=10)
    for child in running_children:
        child.kill()
    assert (exit_status, running_children) == (128 + signal_number, []) and children
