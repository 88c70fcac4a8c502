"""End to end on real vLLM with Granite 3.3. The requests are sent together, to share a batch."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.granite import MODEL
from tests.support.http_client import send_chat
from tests.support.real_server import launch_real_server

pytestmark = [pytest.mark.real, pytest.mark.slow]

QUESTION = "What is 20*23?"
JSON_QUESTION = f'{QUESTION} Reply in JSON, with the key "product".'
SCHEMA = {
    "type": "object",
    "properties": {"product": {"type": "integer"}},
    "required": ["product"],
    "additionalProperties": False,
}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "product", "schema": SCHEMA}}
NATURAL = {"think": True, "stop_policy": "off"}
STOPPED = {"think": True, "stop_policy": {"name": "budget", "tokens": 24}}
HISTORY = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hello. How can I help?"},
]
REQUESTS = {
    "natural": NATURAL,
    "natural-streamed": NATURAL | {"stream": True},
    "stopped": STOPPED,
    "stopped-streamed": STOPPED | {"stream": True},
    "second-turn": STOPPED
    | {"stream": True, "messages": [*HISTORY, {"role": "user", "content": QUESTION}]},
    "default": {"stream": True},
    "json-natural": NATURAL | {"response_format": JSON_FORMAT, "stream": True},
    "json-stopped": STOPPED | {"response_format": JSON_FORMAT},
    "json-default": {"response_format": JSON_FORMAT},
}


@pytest.fixture(scope="module")
def replies():
    with (
        launch_real_server(MODEL, "--max-model-len", "4096") as server,
        ThreadPoolExecutor(len(REQUESTS)) as pool,
    ):

        def send_request(fields):
            question = JSON_QUESTION if "response_format" in fields else QUESTION
            return send_chat(server, question, temperature=0, max_tokens=1200, **fields)

        return dict(zip(REQUESTS, pool.map(send_request, REQUESTS.values()), strict=True))


@pytest.mark.parametrize("name", REQUESTS)
def test_reply_is_correct_and_has_no_delimiters(replies, name):
    reply = replies[name]
    assert reply.finish == "stop"
    assert bool(reply.reasoning.strip()) == ("think" in REQUESTS[name])
    for tag in ("<think", "</think", "<response", "</response"):
        assert tag not in reply.reasoning + reply.content
    if "response_format" in REQUESTS[name]:
        assert json.loads(reply.content) == {"product": 460}
    else:
        assert "460" in reply.content


def test_budget_shortens_the_reasoning(replies):
    for name in ("stopped", "stopped-streamed", "second-turn", "json-stopped"):
        assert replies[name].report["stopped"], name
    assert len(replies["stopped"].reasoning) < len(replies["natural"].reasoning)
