"""Prefills and reasoning controls with SmolLM3's tokenizer and chat template, on the fake core."""

import pytest

from suffice_server.configuration import ServerConfig
from tests.support.fake_model import Script
from tests.support.fake_server import run_fake_server
from tests.support.http_client import CONVERSATION_PATHS, send_conversation
from tests.support.server_helpers import ANSWER, get_last_prompt, streamed_and_not

pytestmark = [
    pytest.mark.real,
    streamed_and_not,
    pytest.mark.parametrize("path", CONVERSATION_PATHS),
]


@pytest.fixture(scope="module")
def server():
    config = ServerConfig(stop_policy="confidence", audit_rate=0)
    with run_fake_server("HuggingFaceTB/SmolLM3-3B", ["--max-model-len", "8192"], config) as server:
        yield server


def test_reasoning_prefill_is_continued_within_the_budget(server, path, stream):
    prefill = "<think>\nLet us go over"
    reply = send_conversation(server, path, Script(), stream, prefill, thinking_budget=40)
    assert reply.reasoning.startswith(" the numbers")
    assert (reply.content, reply.report["reason"]) == (ANSWER, "budget")


@pytest.mark.parametrize("prefill", [None, "The capital is"])
@pytest.mark.parametrize("fields", [{}, {"think": False}])
def test_reply_without_reasoning_is_content(server, path, stream, prefill, fields):
    script = Script(answer=" Paris.", skips_reasoning=True)
    reply = send_conversation(server, path, script, stream, prefill, **fields)
    assert get_last_prompt(server).endswith(prefill or "\n")
    assert (reply.reasoning, reply.content) == ("", " Paris.")


def test_disabling_control_uses_the_template_switch(server, path, stream):
    reply = send_conversation(server, path, Script(), stream, enable_thinking=False)
    assert "Reasoning Mode: /no_think" in get_last_prompt(server)
    assert get_last_prompt(server).count("</think>") == 1
    assert (reply.reasoning, reply.content) == ("", ANSWER)


def test_note_reports_that_effort_is_ignored(server, path, stream):
    reply = send_conversation(server, path, Script(), stream, reasoning_effort="low")
    assert reply.report["note"] == "this model's chat template ignores reasoning_effort"
