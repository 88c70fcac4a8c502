"""Every reasoning control is applied, or gets a 400 that names it."""

import pytest

from tests.support.fake_model import Script
from tests.support.http_client import (
    BATCH_PATH,
    CHAT_PATH,
    COMPLETIONS_PATH,
    CONVERSATION_PATHS,
    INVOCATIONS_PATH,
    MESSAGES_PATH,
    TOKENS_PATH,
    assert_rejected,
    build_api_request,
    send_chat,
    send_conversation,
)
from tests.support.server_helpers import (
    ANSWER,
    cache_fake_servers,
    get_last_prompt,
    streamed_and_not,
)

TEMPLATED_PATHS = [*CONVERSATION_PATHS, BATCH_PATH, INVOCATIONS_PATH]
BUDGET_FIELDS = [
    "thinking_token_budget",
    "thinking_budget",
    "thinking_budget_tokens",
    "reasoning_budget",
    "reasoning_budget_tokens",
    "max_thinking_tokens",
    "thinking.budget_tokens",
    "reasoning.max_tokens",
    "custom_params.thinking_budget",
    "nvext.max_thinking_tokens",
    "chat_template_kwargs.thinking_budget",
    "chat_template_kwargs.reasoning_budget",
]
DISABLING_CONTROLS = [
    ("enable_thinking", False),
    ("think", False),
    ("thinking", False),
    ("reasoning", False),
    ("thinking.type", "disabled"),
    ("reasoning.enabled", False),
    ("reasoning_effort", "none"),
    ("reasoning.effort", "none"),
    ("output_config.effort", "none"),
    ("chat_template_kwargs.enable_thinking", False),
    ("chat_template_kwargs.thinking", False),
    ("chat_template_kwargs.reasoning_effort", "none"),
]
HIDING_CONTROLS = [
    ("include_reasoning", False),
    ("reasoning.exclude", True),
    ("reasoning_format", "hidden"),
    ("thinking.display", "omitted"),
]
EFFORT_FIELDS = ["reasoning_effort", "reasoning.effort", "output_config.effort", "think"]
UNSUPPORTED_CONTROLS = [
    ("reasoning.summary", "concise"),
    ("reasoning.context", "all_turns"),
    ("reasoning.budget", 9),
    ("reasoning.effort", "extreme"),
    ("thinking.type", "sometimes"),
    ("thinking.clear_thinking", True),
    ("thinking.display", "updates"),
    ("think", 1),
    ("enable_thinking", "false"),
    ("reasoning_format", "none"),
    ("reasoning_budget_message", "Time is up."),
    ("separate_reasoning", False),
    ("stream_reasoning", False),
    ("min_thinking_tokens", 9),
    ("nvext.min_thinking_tokens", 9),
    *((field, value) for field in BUDGET_FIELDS for value in ("many", -2, True)),
]

every_templated_route = pytest.mark.parametrize("path", TEMPLATED_PATHS)


@pytest.fixture(scope="module")
def get_server(checkpoint):
    with cache_fake_servers(checkpoint) as get_cached_server:
        yield get_cached_server


def build_fields(field, value):
    """Return the request fields in which the dotted path `field` has `value`."""
    parent, _, name = field.rpartition(".")
    if parent == "thinking" and name != "type":  # /v1/messages requires the type.
        return {parent: {"type": "adaptive", name: value}}
    return {parent: {name: value}} if parent else {name: value}


def get_stream_modes(path):
    return [False] if path == BATCH_PATH else [False, True]


def build_raw_request(server, path, **fields):
    body = build_api_request(COMPLETIONS_PATH, Script(), **fields)
    if path == TOKENS_PATH:
        tokens = server.core.encode(body.pop("prompt"))
        body |= {"token_ids": tokens, "sampling_params": {"max_tokens": body.pop("max_tokens")}}
    return body


@every_templated_route
@pytest.mark.parametrize("family", ["qwen3", "r1", "qwen3.5", "phi4", "magistral"])
def test_disabling_control_gives_no_reasoning(get_server, family, path):
    server = get_server(family)
    for field, value in DISABLING_CONTROLS:
        for stream in get_stream_modes(path):
            reply = send_conversation(server, path, Script(), stream, **build_fields(field, value))
            assert (reply.reasoning, reply.content) == ("", ANSWER), field
            assert get_last_prompt(server).rstrip().endswith(server.core.delimiters.end), field
            assert path not in CONVERSATION_PATHS or reply.report["reason"] == "not_thinking"


@streamed_and_not
@pytest.mark.parametrize("path", CONVERSATION_PATHS)
def test_disabling_control_gives_no_reasoning_on_harmony(get_server, path, stream):
    server = get_server("gpt-oss")
    for fields in ({"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}):
        reply = send_conversation(server, path, Script(), stream, **fields)
        assert (reply.reasoning.strip(), reply.content) == ("", ANSWER)
    body = build_api_request(path, Script(), think=False, stop_policy="off")
    assert_rejected(server, path, body, "think")


@pytest.mark.parametrize("policy", ["off", {"shadow": True}])
def test_disabling_control_applies_without_a_policy(get_server, policy):
    reply = send_chat(get_server("r1"), Script(), stop_policy=policy, reasoning_effort="none")
    assert (reply.reasoning, reply.content) == ("", ANSWER)


def test_disabling_control_does_not_modify_an_answer_prefill(get_server):
    server = get_server("phi4")
    send_conversation(server, CHAT_PATH, Script(skips_reasoning=True), prefill="So", think=False)
    assert get_last_prompt(server).endswith("assistant\nSo")


@streamed_and_not
def test_template_switch_in_the_system_message_gives_content(server, stream):
    messages = [{"role": "system", "content": "/no_think"}, {"role": "user", "content": "Hi"}]
    reply = send_chat(server, "", stream, messages=messages)
    assert (reply.content, reply.reasoning, reply.report["reason"]) == (ANSWER, "", "not_thinking")


@every_templated_route
def test_enabling_control_overrides_the_server_default(get_server, path):
    server = get_server("qwen3", "--default-chat-template-kwargs", '{"enable_thinking": false}')
    assert not send_conversation(server, path, Script()).reasoning
    for field in ("enable_thinking", "think", "thinking", "chat_template_kwargs.thinking"):
        assert send_conversation(server, path, Script(), **build_fields(field, True)).reasoning
    assert send_conversation(server, path, Script(), thinking={"type": "adaptive"}).reasoning


@streamed_and_not
@pytest.mark.parametrize("path", CONVERSATION_PATHS)
@pytest.mark.parametrize("budget", [0, 1, 60])
def test_budget_alias_is_enforced(server, path, stream, budget):
    server.core.per_step = (4, 4)
    for field in BUDGET_FIELDS:
        fields = build_fields(field, budget) | {"stop_policy": "deer"}
        reply = send_conversation(server, path, Script(), stream, **fields)
        assert (reply.content, reply.report["reason"]) == (ANSWER, "budget"), field
        assert reply.report["reasoning_tokens"] <= budget + 32


@streamed_and_not
@pytest.mark.parametrize("family", ["qwen3", "r1"])
def test_zero_budget_gives_empty_reasoning(get_server, family, stream):
    reply = send_chat(get_server(family), Script(), stream, reasoning_budget=0)
    assert (reply.reasoning, reply.content) == ("", ANSWER)


@pytest.mark.parametrize(
    "path", [CHAT_PATH, COMPLETIONS_PATH, BATCH_PATH, INVOCATIONS_PATH, TOKENS_PATH]
)
def test_budget_alias_is_forwarded_to_vllm_without_a_policy(get_server, path):
    server = get_server("qwen3")
    for field in BUDGET_FIELDS:
        fields = build_fields(field, 50) | ({"stop_policy": "off"} if path == CHAT_PATH else {})
        if path in TEMPLATED_PATHS:
            body = build_api_request(path, Script(), **fields)
        else:
            fields.get("thinking", {}).pop("type", None)
            body = build_raw_request(server, path, **fields)
        response = server.http.post(path, json=body)
        assert response.status_code == 200, response.text
        assert server.core.requests[-1].sampling_params.thinking_token_budget == 50, field


@every_templated_route
def test_hiding_control_omits_reasoning(server, path):
    for field, value in HIDING_CONTROLS:
        for stream in get_stream_modes(path):
            reply = send_conversation(server, path, Script(), stream, **build_fields(field, value))
            assert (reply.reasoning, reply.content) == ("", ANSWER), field
            assert path not in CONVERSATION_PATHS or reply.report["stopped"]


@every_templated_route
@pytest.mark.parametrize("field", EFFORT_FIELDS)
def test_effort_reaches_the_template(server, path, field):
    reply = send_conversation(server, path, Script(), **build_fields(field, "low"))
    assert "Effort: low" in get_last_prompt(server)
    assert "note" not in (reply.report or {})


@pytest.mark.parametrize("path", CONVERSATION_PATHS)
@pytest.mark.parametrize("field", [*EFFORT_FIELDS, "chat_template_kwargs.thinking_mode"])
def test_note_names_a_field_that_the_template_ignores(get_server, path, field):
    reply = send_conversation(get_server("qwen3.5"), path, Script(), **build_fields(field, "low"))
    assert reply.report["note"] == f"this model's chat template ignores {field}"


@every_templated_route
def test_values_that_describe_the_default_behavior_are_accepted(server, path):
    fields = {
        "separate_reasoning": True,
        "stream_reasoning": True,
        "include_reasoning": True,
        "reasoning_format": "deepseek",
        "reasoning_budget": -1,
        "think": None,
        "reasoning": {"summary": "auto", "exclude": False},
        "thinking": {"type": "adaptive", "display": "summarized"},
    }
    expected = send_conversation(server, path, Script())
    assert send_conversation(server, path, Script(), **fields) == expected


@every_templated_route
def test_unsupported_control_is_rejected(server, path):
    for field, value in UNSUPPORTED_CONTROLS:
        body = build_api_request(path, "Hi", stream=True, **build_fields(field, value))
        assert field in assert_rejected(server, path, body, field)
    assert not server.core.requests


@pytest.mark.parametrize("path", [COMPLETIONS_PATH, INVOCATIONS_PATH, TOKENS_PATH])
def test_template_control_is_rejected_on_a_raw_prompt(server, path):
    controls = [*DISABLING_CONTROLS, *HIDING_CONTROLS[:-1], ("separate_reasoning", True)]
    for field, value in [*controls, ("reasoning_effort", "low")]:
        body = build_raw_request(server, path, **build_fields(field, value))
        assert field in assert_rejected(server, path, body, field)


@pytest.mark.parametrize(
    ("path", "fields", "field"),
    [
        (CHAT_PATH, {"enable_thinking": True, "think": False}, "think"),
        (
            CHAT_PATH,
            {"reasoning": {"exclude": True}, "include_reasoning": True},
            "include_reasoning",
        ),
        (MESSAGES_PATH, {"reasoning_effort": "minimal"}, "reasoning_effort"),
        (CHAT_PATH, {"thinking_budget": 9, "use_beam_search": "true"}, "use_beam_search"),
    ],
)
def test_incompatible_controls_are_rejected(server, path, fields, field):
    assert_rejected(server, path, build_api_request(path, "Hi", **fields), field)
