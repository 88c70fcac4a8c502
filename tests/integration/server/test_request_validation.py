"""Validation of request bodies and of `stop_policy`."""

import json

import pytest

from tests.support.fake_model import Script
from tests.support.http_client import (
    CHAT_PATH,
    CONVERSATION_PATHS,
    build_api_request,
    build_request,
    send_chat,
)


@pytest.mark.parametrize(
    ("policy", "param", "message_fragment"),
    [
        ("fastest", "stop_policy.name", "agreement, auto, budget"),
        (7, "stop_policy", "a policy name"),
        ({"name": "deer", "treshold": 1}, "stop_policy.treshold", "threshold"),
        (
            {"name": "confidence", "threshold": 1.5},
            "stop_policy.threshold",
            "less than or equal to 1",
        ),
        ({"name": "confidence", "threshold": "high"}, "stop_policy.threshold", "number"),
        ({"name": "confidence", "gap": 1}, "stop_policy.gap", "16"),
        ({"name": "confidence", "cue": "x" * 300 + "\\boxed{"}, "stop_policy.cue", "256"),
        ({"name": "confidence", "cue": "So:"}, "stop_policy.cue", "boxed"),
        ({"name": "inline", "period": 8}, "stop_policy.period", "64"),
        ({"name": "circuit", "cue": "</think>\\boxed{"}, "stop_policy.cue", "during reasoning"),
        ({"name": "dynasor", "interval": 50}, "stop_policy.interval", "multiple of 32"),
        ({"name": "auto", "risk": 0.05}, "stop_policy.risk", "suffice calibrate"),
    ],
)
def test_invalid_policy_gets_a_400_that_names_the_field(server, policy, param, message_fragment):
    response = server.http.post(
        CHAT_PATH, json=build_request("Hi", stop_policy=policy, stream=True)
    )
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert message_fragment in error["message"]
    assert not server.core.requests


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b"\xff", b'{"stop_policy": {"\\ud800": 1}}', b'{"model": [1]}']
)
def test_malformed_body_gets_a_400(server, body):
    headers = {"content-type": "application/json"}
    assert server.http.post(CHAT_PATH, content=body, headers=headers).status_code == 400


def test_policies_are_listed_with_schemas(server):
    response_body = server.http.get("/v1/stop_policies").json()
    schemas = {entry["name"]: entry["schema"]["properties"] for entry in response_body["data"]}
    assert set(schemas) == {
        "off",
        "auto",
        "budget",
        "doubt",
        "draft",
        "confidence",
        "agreement",
        "deer",
        "dynasor",
        "circuit",
        "inline",
    }
    assert schemas["confidence"]["threshold"]["maximum"] == 1
    assert response_body["default"] == {"name": "confidence"}


@pytest.mark.parametrize("path", CONVERSATION_PATHS)
@pytest.mark.parametrize("depth", [300, 40_000, 2_000_000])
@pytest.mark.parametrize("field", ["metadata", "stop_policy"])
def test_deeply_nested_field_gets_a_400(server, path, depth, field):
    body = json.dumps(build_api_request(path, "Hi", reasoning={"enabled": False}, **{field: "X"}))
    body = body.replace('"X"', "[" * depth + "]" * depth)
    response = server.http.post(path, content=body, headers={"content-type": "application/json"})
    assert response.status_code == 400
    assert "nested over 256 levels deep" in response.json()["error"]["message"]


def test_wide_body_is_not_rejected_as_deep(server):
    assert send_chat(server, Script(), unused=[[index] for index in range(999)]).report["stopped"]


@pytest.mark.parametrize("path", CONVERSATION_PATHS[1:])
def test_use_beam_search_does_not_disable_the_policy_on_routes_without_it(server, path):
    response = server.http.post(path, json=build_api_request(path, Script(), use_beam_search=True))
    assert response.json()["early_stop"]["stopped"]
