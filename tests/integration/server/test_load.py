"""Many concurrent requests, with faults."""

import asyncio
import gc
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest

from suffice_engine.runtime.driver import ChoiceDriver
from suffice_engine.vllm.frontend.request_context import current_request
from suffice_server.apis import Api
from tests.support.fake_model import TURN, Script, build_reasoning
from tests.support.fake_server import build_fake_app, run_fake_server
from tests.support.http_client import CHAT_PATH, build_request, parse_events, send_chat


def test_concurrent_requests_do_not_mix_their_outputs(server):
    server.core.per_step = (0, 3)

    def request_answers(index):
        script = Script(think=build_reasoning(*[f"surely {index}"] * 3), answer=f"It is {index}.")
        reply = send_chat(server, script, index % 2 == 0, stop_policy={"trace": True})
        return reply.content, reply.report["trace"][0]["answer"]

    with ThreadPoolExecutor(40) as pool:
        answers = list(pool.map(request_answers, range(80)))
    assert answers == [(f"It is {index}.", str(index)) for index in range(80)]


@pytest.mark.parametrize("request_count", [1000, pytest.param(10_000, marks=pytest.mark.slow)])
async def test_requests_with_faults_leak_nothing(checkpoint, request_count):
    from vllm import SamplingParams
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind

    app, llm = await build_fake_app(checkpoint())
    engine, core, rng = app.state.suffice.engine, llm.engine_core, random.Random(0)
    core.requests, core.per_step, engine.config.audit_rate = None, (0, 24), 0.2
    reasoning = build_reasoning("surely 1")
    scripts = [Script(think=reasoning, probes_fail=fails) for fails in (False, True)]
    prompts = [llm.renderer.tokenizer.encode(f"{script}\n{TURN}") for script in scripts]
    initial_tasks, requests = asyncio.all_tasks(), []

    async def read_response():
        parser = app.state.suffice.request_parser
        requests.append(parser.parse_request({"stop_policy": "confidence"}, Api.CHAT))
        current_request.set(requests[-1])
        params = SamplingParams(
            n=rng.choice([1, 1, 1, 2]), max_tokens=999, output_kind=RequestOutputKind.DELTA
        )
        outputs = llm.generate(tokens_input(rng.choice(prompts)), params, "shared-id")
        async with aclosing(outputs):
            async for _ in outputs:
                if rng.random() < 0.03:
                    break

    for _ in range(request_count // 250):
        tasks = [asyncio.create_task(read_response()) for _ in range(250)]
        for task in rng.sample(tasks, 30):
            await asyncio.sleep(0)
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert not [result for result in results if isinstance(result, Exception)]
    del tasks, task, results
    await asyncio.sleep(0.1)
    gc.collect()

    reasons = {result.reason for request in requests for result in request.results}
    assert reasons >= {"confident", "natural", "audit", "aborted"}
    assert not (core.running or engine.backend.streams or llm.output_processor.request_states)
    assert (asyncio.all_tasks(), engine.backend.running_choice_count) == (initial_tasks, 0)
    drivers = [instance for instance in gc.get_objects() if type(instance) is ChoiceDriver]
    tokenizer_adapter = engine.backend.tokenizer_adapter
    assert not [driver for driver in drivers if driver._tokenizer_adapter is tokenizer_adapter]
    llm.shutdown()


def test_full_queue_does_not_reject_child_requests(checkpoint):
    with run_fake_server(checkpoint(), ["--max-num-queued-reqs", "1"]) as server:
        assert send_chat(server, Script(), stop_policy="confidence").report["stopped"]


def test_engine_crash_ends_streams_with_an_error_and_fails_the_health_check(checkpoint):
    with run_fake_server(checkpoint()) as server, ThreadPoolExecutor() as pool:
        server.core.delay = 0.002
        body = build_request(Script(think=build_reasoning("maybe 1"), loop=True), stream=True)
        future = pool.submit(server.http.post, CHAT_PATH, json=body)
        server.wait_until(lambda: len(server.core.requests) > 1)
        server.loop.call_soon_threadsafe(server.core.simulate_crash)
        assert "error" in parse_events(future.result())[-1]
        assert server.http.get("/health").status_code == 503
        server.wait_until(lambda: not server.app.state.suffice.engine.backend.streams)
