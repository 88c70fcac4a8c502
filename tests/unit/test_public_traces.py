"""The replay of the default policy on published traces, with synthetic traces."""

import json
import lzma

import pytest

from benchmarks.public_traces import main

R1_DISTILL = "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B"
PROMPT_TOKEN_COUNT = 7
FORCED_TOKEN_COUNT = 3


def build_probe(position, probability=1.0, answer="7", suffix=(), correct=True):
    tokens = ["{", answer, "}\n", *suffix]
    return {
        "position": position,
        "decoded_tokens": len(tokens),
        "tokens": tokens,
        "probabilities": [probability] * len(tokens),
        "correct": correct,
    }


def build_trace(*probes, **overrides):
    return {
        "model": R1_DISTILL,
        "dataset": "math500",
        "problem_id": 0,
        "reasoning_tokens": 900,
        "answer_tokens": 100,
        "finished": True,
        "correct": True,
        "probes": probes,
        **overrides,
    }


@pytest.fixture
def run_benchmark(tmp_path, capsys):
    def run_with_traces(traces, *flags, file_name="traces.jsonl"):
        content = "".join(json.dumps(trace) + "\n" for trace in traces).encode()
        path = tmp_path / file_name
        path.write_bytes(lzma.compress(content) if path.suffix == ".xz" else content)
        main([str(path), *flags])
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in flags else output

    return run_with_traces


@pytest.mark.parametrize("file_name", ["traces.jsonl", "traces.jsonl.xz"])
def test_token_ratio_counts_probe_prompts_and_discarded_tokens(run_benchmark, file_name):
    trace = build_trace(build_probe(100, 0.97), build_probe(200, correct=False), build_probe(300))
    (row,) = run_benchmark([trace], "--json", file_name=file_name)
    probe_token_count, discarded_token_count = 2 * (PROMPT_TOKEN_COUNT + 3), 6
    token_count = 200 + FORCED_TOKEN_COUNT + 100 + probe_token_count + discarded_token_count
    assert (row["model"], row["dataset"]) == (R1_DISTILL, "math500")
    assert (row["token_ratio"], row["accuracy_change"]) == (token_count / 1000, -100)


def test_each_model_gets_its_own_default_policy(run_benchmark):
    probes = build_probe(100), build_probe(200, suffix=["</think>"], correct=False)
    models = ["Qwen/QwQ-32B", "Qwen/Qwen3-8B", R1_DISTILL]
    rows = run_benchmark([build_trace(*probes, model=model) for model in models], "--json")
    assert [(row["stops"], row["regressions"]) for row in rows] == [(0, 0), (1, 1), (1, 0)]
    assert rows[0]["token_ratio"] == 1


@pytest.mark.parametrize(
    "probes",
    [
        [*(build_probe(position, 0.5) for position in range(1, 5)), build_probe(5)],
        [build_probe(100, answer="Paris")],
    ],
    ids=["probe_limit", "non_math_answer"],
)
def test_server_restrictions_apply(run_benchmark, probes):
    (row,) = run_benchmark([build_trace(*probes)], "--json")
    assert row["stops"] == 0
    assert row["token_ratio"] > 1


def test_stop_in_unfinished_trace_is_charged_a_typical_answer(run_benchmark):
    unfinished = build_trace(build_probe(100), answer_tokens=0, finished=False, correct=False)
    (row,) = run_benchmark([build_trace(), unfinished], "--json")
    assert row["token_ratio"] == (1000 + 100 + FORCED_TOKEN_COUNT + 100 + 10 + 6) / 1900


def test_identical_seeds_do_not_narrow_the_interval(run_benchmark):
    traces = [
        build_trace(build_probe(100, correct=index > 4), problem_id=index) for index in range(20)
    ]
    (single_seed,), (three_seeds,) = (run_benchmark(traces * count, "--json") for count in (1, 3))
    low, high = three_seeds["accuracy_change_interval"]
    assert low < three_seeds["accuracy_change"] == -25 < high
    assert single_seed["accuracy_change_interval"] == [low, high]


def test_selection_ignores_the_holdout_half(run_benchmark):
    # A probability of 0.97 is a wrong answer in the holdout half only.
    traces = [
        build_trace(
            build_probe(100, 0.97, correct=index % 2 == 0), build_probe(200), problem_id=index
        )
        for index in range(6)
    ]
    assert "selected mean > 0.95, 10 probes" in run_benchmark(traces, "--select")
    shifted_traces = [build_trace(problem_id=-1), *traces]
    assert "selected mean > 0.98, 10 probes" in run_benchmark(shifted_traces, "--select")
    assert "3 problems, 3 traces" in run_benchmark(traces, "--half", "holdout")


@pytest.mark.parametrize(
    ("traces", "expected_message"),
    [([], "contains no traces"), ([build_trace(), {"model": "m"}], "traces.jsonl:2: dataset")],
)
def test_invalid_file_is_rejected(run_benchmark, capsys, traces, expected_message):
    with pytest.raises(SystemExit):
        run_benchmark(traces)
    assert expected_message in capsys.readouterr().err
