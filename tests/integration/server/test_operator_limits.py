"""The limits that an operator sets and a client cannot lift."""

import pytest

from suffice_server.configuration import ServerConfig
from tests.support.fake_model import Script, build_reasoning
from tests.support.fake_server import run_fake_server
from tests.support.http_client import (
    BATCH_PATH,
    COMPLETIONS_PATH,
    CONVERSATION_PATHS,
    INVOCATIONS_PATH,
    TOKENS_PATH,
    assert_rejected,
    build_api_request,
    send_chat,
    send_conversation,
)
from tests.support.server_helpers import ANSWER, streamed_and_not

LIMIT = 60
MAX_REASONING_TOKENS = LIMIT + 32
SCRIPT = Script(think=build_reasoning(*["maybe 1"] * 12))
PREFILLS = [None, "<think>\nLet us go over"]
POLICIES = ["off", {"shadow": True}, "auto"]


@pytest.fixture(scope="module")
def limited_server(checkpoint):
    config = ServerConfig(max_reasoning_tokens=LIMIT, audit_rate=0)
    with run_fake_server(checkpoint(), ["--enable-scale-out"], config) as server:
        yield server


@pytest.fixture(scope="module")
def restricted_server(checkpoint):
    config = ServerConfig(
        stop_policy="confidence",
        allowed_policies=["confidence", "budget"],
        max_probe_ratio=0,
        audit_rate=0,
    )
    with run_fake_server(checkpoint(), [], config) as server:
        yield server


def assert_within_limit(server, text):
    reasoning, _, answer = text.removeprefix("<think>").partition("</think>")
    assert answer.startswith(ANSWER)
    assert LIMIT - 8 < len(server.core.encode(reasoning)) <= MAX_REASONING_TOKENS


@streamed_and_not
@pytest.mark.parametrize("path", CONVERSATION_PATHS)
@pytest.mark.parametrize("policy", POLICIES)
def test_limit_holds_under_every_policy_and_client_budget(limited_server, path, policy, stream):
    for prefill in PREFILLS:
        for budget in (None, -1, 5000):
            fields = {"stop_policy": policy, "thinking_token_budget": budget}
            reply = send_conversation(limited_server, path, SCRIPT, stream, prefill, **fields)
            assert_within_limit(limited_server, f"{reply.reasoning}</think>{reply.content}")
            assert reply.report["reason"] == "budget"


@pytest.mark.parametrize("prefill", PREFILLS)
@pytest.mark.parametrize("budget", [None, -1, 5000])
def test_limit_holds_on_routes_without_a_default_policy(limited_server, prefill, budget):
    server, fields = limited_server, {"thinking_token_budget": budget}
    for path in (BATCH_PATH, INVOCATIONS_PATH):
        reply = send_conversation(server, path, SCRIPT, prefill=prefill, **fields)
        assert_within_limit(server, f"{reply.reasoning}</think>{reply.content}")
    body = build_api_request(COMPLETIONS_PATH, SCRIPT, prefill, **fields)
    requests = [(COMPLETIONS_PATH, body | {"stop_policy": policy}) for policy in (None, *POLICIES)]
    for path, request_body in [*requests, (INVOCATIONS_PATH, body)]:
        choice = server.http.post(path, json=request_body).json()["choices"][0]
        assert_within_limit(server, choice["text"])
    tokens_body = {
        "token_ids": server.core.encode(body["prompt"]),
        "sampling_params": {"max_tokens": 4000, **fields},
    }
    choice = server.http.post(TOKENS_PATH, json=tokens_body).json()["choices"][0]
    assert_within_limit(server, server.core.tokenizer.decode(choice["token_ids"]))


def test_smaller_client_budget_applies(limited_server):
    reply = send_chat(limited_server, SCRIPT, thinking_token_budget=5)
    assert reply.report["reasoning_tokens"] <= 5 + 32


def test_limit_is_forwarded_to_vllm_for_a_passed_through_request(limited_server):
    reply = send_chat(limited_server, SCRIPT, stop=["</think>"], thinking_token_budget=5000)
    assert reply.report["reason"] == "stops_at_marker"
    assert limited_server.core.requests[-1].sampling_params.thinking_token_budget == LIMIT


@pytest.mark.parametrize("value", [True, 1, "yes"])
@pytest.mark.parametrize(
    "path", [*CONVERSATION_PATHS, COMPLETIONS_PATH, BATCH_PATH, INVOCATIONS_PATH, TOKENS_PATH]
)
def test_beam_search_is_rejected_under_the_limit(limited_server, path, value):
    body = build_api_request(path, SCRIPT, use_beam_search=value)
    message = assert_rejected(limited_server, path, body, "use_beam_search")
    assert "--max-reasoning-tokens" in message


def test_max_probe_ratio_bounds_probe_tokens(server, restricted_server):
    script = Script(think=build_reasoning(*["maybe 1"] * 120))
    default_report, bounded_report = (
        send_chat(target, script, stop_policy={"growth": 0.0}).report
        for target in (server, restricted_server)
    )
    assert 0 < bounded_report["probe_tokens"] <= 256 < default_report["probe_tokens"]


@pytest.mark.parametrize("path", [*CONVERSATION_PATHS, COMPLETIONS_PATH])
@pytest.mark.parametrize(
    ("policy", "field", "message_fragment"),
    [
        ("off", "stop_policy.name", "allowed: budget, confidence"),
        ({"name": "deer"}, "stop_policy.name", "disallowed policy 'deer'"),
        ({"shadow": True}, "stop_policy.shadow", "--allowed-policies"),
    ],
)
def test_disallowed_policy_is_rejected(restricted_server, path, policy, field, message_fragment):
    body = build_api_request(path, SCRIPT, stop_policy=policy)
    assert message_fragment in assert_rejected(restricted_server, path, body, field)


def test_only_allowed_policies_are_listed(restricted_server):
    entries = restricted_server.http.get("/v1/stop_policies").json()["data"]
    assert [entry["name"] for entry in entries] == ["budget", "confidence"]
    assert not any("shadow" in entry["schema"]["properties"] for entry in entries)
    policy = {"name": "budget", "tokens": 40}
    assert send_chat(restricted_server, SCRIPT, stop_policy=policy).report["stopped"]


def test_playground_offers_only_allowed_policies(restricted_server, page):
    page.goto(f"{restricted_server.url}/playground")
    page.wait_for_selector("#go:enabled")
    assert page.locator(".policy option").all_inner_texts() == ["budget", "confidence"] * 2
