"""The `early_stop` object, usage and metrics of chat completions."""

import json
import socket

import pytest

from suffice_engine.vllm.roles import get_role
from tests.support.fake_model import Script, build_reasoning
from tests.support.http_client import (
    CHAT_PATH,
    build_request,
    parse_events,
    read_metric,
    request_choices,
    send_chat,
)
from tests.support.server_helpers import ANSWER, get_engine_requests, streamed_and_not


@streamed_and_not
def test_stop_is_reported_and_usage_counts_delivered_tokens(server, stream):
    baseline = send_chat(server, Script(), stream, stop_policy="off")
    reply = send_chat(server, Script(), stream, stop_policy={"trace": True})
    assert (reply.content, reply.finish) == (ANSWER, "stop")
    assert baseline.reasoning.startswith(reply.reasoning)
    assert reply.usage["prompt_tokens"] == baseline.usage["prompt_tokens"]
    saved_token_count = baseline.report["reasoning_tokens"] - reply.report["reasoning_tokens"]
    assert (
        saved_token_count
        == baseline.usage["completion_tokens"] - reply.usage["completion_tokens"]
        > 300
    )
    report = reply.report
    assert (report["policy"], report["stopped"], report["probes"]) == ("confidence", True, 2)
    assert [probe["answer"] for probe in report["trace"]] == ["7", "42"]
    assert report["probe_tokens"] > 20 and report["discarded_tokens"] > 0
    assert (baseline.report["reason"], baseline.report["stopped"]) == ("off", False)


@pytest.mark.parametrize("policy", ["off", "confidence"])
def test_reasoning_tokens_equal_vllm_usage_details(server, policy):
    body = server.http.post(CHAT_PATH, json=build_request(Script(), stop_policy=policy)).json()
    token_count = body["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert body["early_stop"]["reasoning_tokens"] == token_count


@pytest.mark.parametrize("usage", [False, True])
def test_only_the_last_chunk_has_early_stop(server, usage):
    body = build_request(Script(), stream=True, stream_options={"include_usage": usage})
    response = server.http.post(CHAT_PATH, json=body)
    *earlier_events, last_event = parse_events(response)
    assert response.text.endswith("data: [DONE]\n\n")
    assert last_event["early_stop"]["stopped"]
    assert not any("early_stop" in event for event in earlier_events)


@streamed_and_not
def test_shadow_mode_reports_the_decision_without_changing_output(server, stream):
    reply = send_chat(server, Script(), stream, stop_policy={"shadow": True}, max_tokens=300)
    assert reply == send_chat(server, Script(), stream, stop_policy="off", max_tokens=300)
    assert (reply.report["stopped"], reply.report["reason"]) == (False, "shadow")
    assert reply.report["would_stop_at"] == 106


@streamed_and_not
def test_each_choice_has_a_separate_early_stop_and_seed(server, stream):
    replies = request_choices(server, Script(), stream, n=3, seed=7, temperature=1)
    assert [(reply.content, reply.report["stopped"]) for reply in replies] == [(ANSWER, True)] * 3
    assert sorted(
        request.sampling_params.seed for request in get_engine_requests(server, "answer")
    ) == [7, 8, 9]
    assert (
        replies[0].usage["completion_tokens"]
        == 3 * send_chat(server, Script()).usage["completion_tokens"]
    )


def test_failed_probes_are_counted_and_do_not_change_output(server):
    before = read_metric(server, "suffice_probe_failures_total")
    reply = send_chat(server, Script(probes_fail=True))
    assert reply == send_chat(server, Script(probes_fail=True), stop_policy="off")
    assert (
        read_metric(server, "suffice_probe_failures_total") - before == reply.report["probes"] > 0
    )


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"max_tokens": 1}, "one_token"),
        ({"use_beam_search": True, "max_tokens": 3}, "beam_search"),
    ],
)
def test_unsupported_request_is_passed_through_with_a_reason(server, fields, reason):
    assert send_chat(server, Script(), **fields).report["reason"] == reason
    assert not any(get_role(request.sampling_params) for request in server.core.requests)


def test_metrics_count_every_token_and_vllm_metrics_count_one_request(server):
    names = {
        "stopped": ("suffice_requests_total", {"policy": "confidence", "outcome": "stopped"}),
        "probe_tokens": ("suffice_tokens_total", {"kind": "probe"}),
        "discarded_tokens": ("suffice_tokens_total", {"kind": "discarded"}),
        "reasoning_tokens": ("suffice_tokens_total", {"kind": "thinking"}),
        "probes": ("suffice_probe_seconds_count", {}),
        "misses": ("suffice_probe_cache_misses_total", {}),
        "successes": ("vllm:request_success_total", {}),
        "first_tokens": ("vllm:time_to_first_token_seconds_count", {}),
        "prompt_tokens": ("vllm:prompt_tokens_total", {}),
        "completion_tokens": ("vllm:request_generation_tokens_sum", {}),
    }

    def read_metrics():
        return {key: read_metric(server, name, **labels) for key, (name, labels) in names.items()}

    before, reply, after = read_metrics(), send_chat(server, Script()), read_metrics()
    expected = reply.report | reply.usage | {"misses": 0, "successes": 1, "first_tokens": 1}
    assert {key: after[key] - before[key] for key in names} == {key: expected[key] for key in names}


@streamed_and_not
@pytest.mark.parametrize("n", [1, 2])
def test_disconnect_aborts_all_engine_requests(server, stream, n):
    server.core.delay = 0.001
    body = json.dumps(
        build_request(Script(think=build_reasoning("maybe 1"), loop=True), stream=stream, n=n)
    )
    headers = f"POST {CHAT_PATH} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as client:
        client.sendall(f"{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        server.wait_until(lambda: get_engine_requests(server, "probe"))
    server.wait_until_idle()
    assert len(get_engine_requests(server, "probe")) < 40
