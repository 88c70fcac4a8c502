"""Keep-alive comments, and the final event of a Responses stream."""

import asyncio
import time
from itertools import pairwise

import pytest

from suffice_server.configuration import ServerConfig
from suffice_server.keep_alive import KeepAliveSender
from tests.support.fake_model import Script, build_reasoning
from tests.support.fake_server import run_fake_server
from tests.support.http_client import (
    COMPLETIONS_PATH,
    CONVERSATION_PATHS,
    RESPONSES_PATH,
    build_api_request,
    parse_events,
)
from tests.support.server_helpers import parse_server_flags

START_MESSAGE = {
    "type": "http.response.start",
    "headers": [(b"content-type", b"text/event-stream")],
}


@pytest.fixture(scope="module")
def slow_server(checkpoint):
    config = ServerConfig(stop_policy="confidence", audit_rate=0)
    with run_fake_server(checkpoint(), ["--sse-keep-alive-interval", "1"], config) as server:
        yield server


@pytest.mark.parametrize("path", [*CONVERSATION_PATHS, COMPLETIONS_PATH])
def test_silent_stream_gets_bytes_in_every_interval(slow_server, path):
    if path == COMPLETIONS_PATH:  # The tokens past the reserve position are held back.
        fields = {"stop_policy": "confidence", "max_tokens": 400}
        slow_server.core.per_step = (3, 3)
    else:
        fields = {"include_reasoning": False}
        slow_server.core.per_step = (6, 6)
    slow_server.core.delay = 0.02
    script = Script(think=build_reasoning(*["maybe 1"] * 9))
    body = build_api_request(path, script, stream=True, **fields)
    with slow_server.http.stream("POST", path, json=body) as response:
        times, chunks = zip(
            *((time.monotonic(), chunk) for chunk in response.iter_text()), strict=True
        )
    text = "".join(chunks)
    assert "\n\n: keep-alive\n\n" in text
    assert '"early_stop"' in text.rpartition(": keep-alive")[2]
    assert max(end - start for start, end in pairwise(times)) < 1


def test_keep_alive_is_on_by_default_and_replaces_that_of_vllm(checkpoint):
    args, environment = parse_server_flags(checkpoint())
    assert args.sse_keep_alive_interval == 0
    assert (
        ServerConfig.model_validate_json(environment["SUFFICE_SETTINGS"]).keep_alive_interval == 10
    )


@pytest.mark.parametrize(("interval", "task_count"), [(0.03, 1), (0, 0)])
async def test_keep_alive_uses_one_task_and_ends_with_the_stream(interval, task_count):
    messages, initial_tasks = [], asyncio.all_tasks()

    async def record_message(message):
        messages.append(message)

    with KeepAliveSender(record_message, interval) as send:
        await send(START_MESSAGE)
        for _ in range(100):
            await send({"type": "http.response.body", "body": b"x", "more_body": True})
        assert len(asyncio.all_tasks() - initial_tasks) == task_count
        await send({"type": "http.response.body", "body": b""})
        await asyncio.sleep(0.05)
    assert len(messages) == 102


@pytest.mark.parametrize("policy", ["confidence", "off"])
def test_truncated_responses_stream_ends_with_incomplete(server, policy):
    script = Script(think="Done.\n", answer=" ".join(map(str, range(99))))
    fields = {"stream": True, "max_output_tokens": 40, "stop_policy": policy}
    response = server.http.post(
        RESPONSES_PATH, json=build_api_request(RESPONSES_PATH, script, **fields)
    )
    event = parse_events(response)[-1]
    assert (event["type"], event["response"]["status"]) == ("response.incomplete", "incomplete")
    assert event["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert event["response"]["early_stop"]["policy"] == policy
    assert "event: response.incomplete\n" in response.text
    assert "response.completed" not in response.text
