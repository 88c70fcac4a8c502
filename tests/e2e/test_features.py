"""The less common API features across a stop, on SmolLM3-3B, through the official clients."""

import re

import anthropic
import openai
import pytest

from tests.support.fake_model import TURN
from tests.support.http_client import read_metric
from tests.support.real_server import launch_real_server
from tests.support.smollm3 import PRODUCT_MESSAGES, SHORT_BUDGET

pytestmark = [pytest.mark.real, pytest.mark.slow]

API_KEY, MAX_MODEL_LENGTH = "secret", 640


@pytest.fixture(scope="module")
def server():
    flags = [
        "--api-key",
        API_KEY,
        "--max-model-len",
        str(MAX_MODEL_LENGTH),
        "--enable-prompt-tokens-details",
    ]
    with launch_real_server("HuggingFaceTB/SmolLM3-3B", *flags) as server:
        yield server


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY, timeout=900, max_retries=0)


def request_stopped_completion(client, messages=PRODUCT_MESSAGES, **fields):
    completion = client.chat.completions.create(
        model="m", messages=messages, temperature=0, extra_body=SHORT_BUDGET | fields
    )
    assert completion.early_stop["stopped"]
    return completion


def get_content(completion):
    return completion.choices[0].message.content


def test_suffice_routes_require_the_api_key(client):
    unauthorized_client = client.with_options(api_key="wrong")
    with pytest.raises(openai.AuthenticationError):
        request_stopped_completion(unauthorized_client)
    with pytest.raises(openai.AuthenticationError):
        unauthorized_client.get("/savings", cast_to=object)
    assert "data" in client.get("/savings", cast_to=object)


def test_history_and_min_tokens_apply_across_a_stop(client):
    follow_up = {"role": "user", "content": "Add 7 to that. Give only the number."}
    messages = [*PRODUCT_MESSAGES, {"role": "assistant", "content": "460"}, follow_up]
    unconstrained = request_stopped_completion(client, messages)
    assert "467" in get_content(unconstrained)
    min_tokens = unconstrained.usage.completion_tokens + 10
    assert (
        request_stopped_completion(
            client, messages, min_tokens=min_tokens, max_tokens=2 * min_tokens
        ).usage.completion_tokens
        >= min_tokens
    )


def test_regex_applies_after_a_stop_with_penalties(client):
    pattern = "total=[0-9]{3}"
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.2, "repetition_penalty": 1.05}
    assert re.fullmatch(
        pattern,
        get_content(
            request_stopped_completion(client, structured_outputs={"regex": pattern}, **penalties)
        ),
    )


def test_probes_use_the_cache_salt_of_their_request(server, client):
    probing_policy = {"name": "dynasor", "interval": 32, "repeats": 16}
    first, same_salt, other_salt = (
        request_stopped_completion(
            client, stop_policy=probing_policy, thinking_token_budget=48, cache_salt=salt
        )
        for salt in "aab"
    )
    cached_counts = [
        completion.usage.prompt_tokens_details.cached_tokens
        for completion in (first, same_salt, other_salt)
    ]
    assert cached_counts[0] == cached_counts[2] == 0 < cached_counts[1]
    assert first.early_stop["probes"] > 0 == read_metric(server, "suffice_probe_cache_misses_total")


def test_answer_fits_in_max_model_len(client):
    padded = [{"role": "user", "content": "one " * 290 + "\nIgnore that. What is 20*23?"}]
    completion = request_stopped_completion(client, padded, stop_policy="auto")
    assert completion.early_stop["reason"] == "max_tokens"
    assert get_content(completion).strip() and completion.usage.total_tokens <= MAX_MODEL_LENGTH


def test_responses_stream_stops_early(client):
    *events, last_event = client.responses.create(
        model="m", input=PRODUCT_MESSAGES, temperature=0, stream=True, extra_body=SHORT_BUDGET
    )
    assert "460" in "".join(
        event.delta for event in events if event.type == "response.output_text.delta"
    )
    assert last_event.response.early_stop["stopped"]


def test_messages_stream_stops_early(server):
    anthropic_client = anthropic.Anthropic(
        base_url=server.url, auth_token=API_KEY, timeout=900, max_retries=0
    )
    *events, last_event = anthropic_client.messages.create(
        model="m",
        messages=PRODUCT_MESSAGES,
        max_tokens=300,
        stream=True,
        extra_body=SHORT_BUDGET | {"temperature": 0},
    )
    deltas = (event.delta for event in events if event.type == "content_block_delta")
    assert "460" in "".join(delta.text for delta in deltas if delta.type == "text_delta")
    assert last_event.early_stop["stopped"]


def test_completions_stream_stops_early(client):
    prompt = f"<|im_start|>user\nWhat is 20*23?<|im_end|>\n{TURN}<think>\n"
    stream = client.completions.create(
        model="m",
        prompt=prompt,
        temperature=0,
        max_tokens=300,
        stream=True,
        extra_body=SHORT_BUDGET,
    )
    chunks = list(stream)
    assert "460" in "".join(chunk.choices[0].text for chunk in chunks).partition("</think>")[2]
    assert chunks[-1].early_stop["stopped"]
