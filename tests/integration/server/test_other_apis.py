"""Responses, Anthropic messages and completions, through the official clients."""

import anthropic
import openai
import pytest

from tests.support.fake_model import TURN, Script
from tests.support.http_client import build_request

ANSWER = Script().answer
MESSAGES = [{"role": "user", "content": str(Script())}]


@pytest.fixture
def openai_client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client:
        yield client


@pytest.fixture
def anthropic_client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="-") as client:
        yield client


def test_responses_api_stops_early(openai_client):
    response = openai_client.responses.create(model="m", input=str(Script()))
    assert (response.output_text, response.early_stop["stopped"]) == (ANSWER, True)
    assert (
        response.usage.output_tokens_details.reasoning_tokens
        == response.early_stop["reasoning_tokens"]
    )


def test_responses_stream_ends_with_early_stop(openai_client):
    *events, last_event = openai_client.responses.create(
        model="m", input=str(Script()), stream=True
    )
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta")
        == ANSWER
    )
    assert (last_event.type, last_event.response.early_stop["stopped"]) == (
        "response.completed",
        True,
    )


def test_messages_api_stops_early(anthropic_client):
    message = anthropic_client.messages.create(model="m", messages=MESSAGES, max_tokens=2000)
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert (message.content[1].text, message.early_stop["stopped"]) == (ANSWER, True)


def test_messages_stream_ends_with_early_stop(anthropic_client):
    events = list(
        anthropic_client.messages.create(model="m", messages=MESSAGES, max_tokens=2000, stream=True)
    )
    deltas = (event.delta for event in events if event.type == "content_block_delta")
    assert "".join(delta.text for delta in deltas if delta.type == "text_delta") == ANSWER
    assert (events[-1].type, events[-1].early_stop["stopped"]) == ("message_stop", True)


def test_messages_api_rejects_an_invalid_policy_in_the_anthropic_error_format(anthropic_client):
    with pytest.raises(anthropic.BadRequestError, match="unknown policy") as error_info:
        anthropic_client.messages.create(
            model="m", messages=MESSAGES, max_tokens=9, extra_body={"stop_policy": "x"}
        )
    assert error_info.value.body["type"] == "error"


def test_completions_stop_only_with_stop_policy(openai_client):
    fields = {"model": "m", "prompt": f"{Script()}\n{TURN}", "max_tokens": 2000}
    baseline = openai_client.completions.create(**fields)
    stopped = openai_client.completions.create(**fields, extra_body={"stop_policy": "confidence"})
    assert not hasattr(baseline, "early_stop")
    assert stopped.early_stop["stopped"]
    assert stopped.choices[0].text.endswith("</think>" + ANSWER)
    assert stopped.usage.completion_tokens < baseline.usage.completion_tokens / 3


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_of_a_completion_has_early_stop(openai_client, stream):
    prompts = [f"{script}\n{TURN}" for script in (Script(think="Done.\n"), Script())]
    policy = {"stop_policy": "confidence"}
    result = openai_client.completions.create(
        model="m", prompt=prompts, max_tokens=2000, stream=stream, extra_body=policy
    )
    finished_choices = [
        choice
        for part in (result if stream else [result])
        for choice in part.choices
        if choice.finish_reason
    ]
    assert {choice.index: choice.early_stop["reason"] for choice in finished_choices} == {
        0: "natural",
        1: "confident",
    }


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions/batch", {"stop_policy": "auto"}),
        ("/v1/completions", {"stop_policy": "auto", "reasoning_effort": "low"}),
        ("/v1/messages", {"reasoning": {"summary": "concise"}}),
        ("/v1/chat/completions", {"reasoning": {"effort": "low"}, "reasoning_effort": "high"}),
    ],
)
def test_inapplicable_setting_is_rejected(server, path, fields):
    response = server.http.post(path, json=build_request("Hi", **fields))
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith(("stop_policy", "reasoning"))
