"""The engine's CPU time for one fork, by context length, on real vLLM with a tiny random model.

Run from the repository root: python -m benchmarks.fork_cost

Target: a fork at 100,000 tokens costs at most twice as much as one at 1,000.
"""

import asyncio
import json
import random
import statistics
import tempfile
from pathlib import Path

import psutil

from suffice_engine.runtime.forks import collect_tokens
from suffice_engine.vllm.frontend.offline_engine import OfflineEngine, RenderedRequest
from tests.support.checkpoint import write_checkpoint

CONTEXT_LENGTHS = (1000, 10_000, 100_000)
FORK_COUNT = 20
ROUND_COUNT = 5
FLAGS = [
    *("--load-format", "dummy", "--max-model-len", "102400"),
    *("--kv-cache-memory-bytes", "100000000"),
]


def read_engine_cpu_seconds() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


async def measure_fork_milliseconds(engine: OfflineEngine, prompt: list[int]) -> float:
    """Each fork appends 4 tokens to the finished parent, and decodes one."""
    parameters = {"max_tokens": 2, "ignore_eos": True}
    backend, tokens = engine.create_backend(RenderedRequest(prompt, None), parameters), []
    await collect_tokens(backend.create_reasoning_stream(()), tokens)
    start_seconds = read_engine_cpu_seconds()
    for _ in range(FORK_COUNT):
        await collect_tokens(backend.create_probe_stream(tokens[:1], [9] * 4, 1, (), False), [])
    assert backend.recomputed_token_count <= FORK_COUNT
    return (read_engine_cpu_seconds() - start_seconds) / FORK_COUNT * 1000


async def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        config_path = write_checkpoint(Path(directory), "r1") / "config.json"
        shape = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
        config_path.write_text(json.dumps(json.loads(config_path.read_text()) | shape))
        engine = OfflineEngine(directory, FLAGS, None)
        try:
            tokens = random.Random(0).choices(range(9, 200), k=max(CONTEXT_LENGTHS))
            rounds = [
                [await measure_fork_milliseconds(engine, tokens[:n]) for n in CONTEXT_LENGTHS]
                for _ in range(ROUND_COUNT)
            ]
        finally:
            engine.close()
    costs = list(map(statistics.median, zip(*rounds, strict=True)))
    for length, cost in zip(CONTEXT_LENGTHS, costs, strict=True):
        print(f"{length:,} tokens: {cost:.1f} ms, {cost / costs[0]:.2f} times the first")


if __name__ == "__main__":
    asyncio.run(main())
