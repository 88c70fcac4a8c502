"""Suffice's CPU time per token, with 256 streams on the fake engine. Target: at most 20 µs.

Run from the repository root: python -m benchmarks.overhead

The figure is the CPU time of `generate` under a policy, probes included, minus that of vLLM's
`generate`. The fake engine and HTTP are excluded from both.
"""

import asyncio
import tempfile
import time
import uuid
from contextlib import aclosing
from pathlib import Path

from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from suffice_engine.vllm.frontend import choice_runner
from suffice_engine.vllm.frontend.request_context import current_request
from suffice_server.apis import Api
from suffice_server.configuration import ServerConfig
from tests.support.checkpoint import write_checkpoint
from tests.support.fake_model import FILLER, TURN, Script
from tests.support.fake_server import build_fake_app

REPEAT_COUNT = 3


async def measure_microseconds_per_token(app, llm, policy, stream_count, paragraph_count):
    """Under `auto` the responses end, so that online calibration audits them and stores that."""
    paragraph = f"{FILLER * 2}It is maybe {{index}} then.\n\n"
    script = Script(think=paragraph, loop=True)
    if policy == "auto":
        script = Script("".join(paragraph.format(index=index) for index in range(paragraph_count)))
    prompt = llm.renderer.tokenizer.encode(f"{script}\n{TURN}")
    core, state = llm.engine_core, app.state.suffice

    async def count_streamed_tokens(index):
        if policy:
            body = {"stop_policy": policy, "system": workload_name}
            current_request.set(state.request_parser.parse_request(body, Api.CHAT))
        # max_tokens is large enough that no token is held back.
        params = SamplingParams(max_tokens=200_000, output_kind=RequestOutputKind.DELTA)
        token_count, request_prompt = 0, tokens_input([index, *prompt])
        async with aclosing(llm.generate(request_prompt, params, str(index))) as outputs:
            async for output in outputs:
                token_count += len(output.outputs[0].token_ids)
                if script.loop and token_count >= 52 * paragraph_count:
                    break
        return token_count

    workload_name = uuid.uuid4().hex
    core.cpu_seconds, start_time = 0, time.process_time()
    token_count = sum(await asyncio.gather(*map(count_streamed_tokens, range(stream_count))))
    await asyncio.gather(*choice_runner._running_tasks, return_exceptions=True)
    await state.engine.calibrator.wait_until_synchronized()
    return (time.process_time() - start_time - core.cpu_seconds) / token_count * 1e6


async def main():
    with tempfile.TemporaryDirectory() as directory:
        config = ServerConfig(state_directory=Path(directory, "state"))
        app, llm = await build_fake_app(write_checkpoint(Path(directory), "qwen3"), config=config)
        llm.engine_core.requests = None
        for size in ((256, 20), (8, 200), (8, 2000)):
            policies = [None, "off", "confidence", *["auto"] * (size[0] == 256)]
            costs = dict.fromkeys(policies, float("inf"))
            for policy in policies * REPEAT_COUNT:
                cost = await measure_microseconds_per_token(app, llm, policy, *size)
                costs[policy] = min(costs[policy], cost)
            baseline = costs.pop(None)
            overheads = ", ".join(f"{name} {cost - baseline:+.1f}" for name, cost in costs.items())
            print(
                f"{size[0]} streams of {52 * size[1]} tokens: vLLM {baseline:.1f} µs, {overheads}"
            )


if __name__ == "__main__":
    asyncio.run(main())
