import json

import pytest

from suffice_analysis.datasets.problems import load_problems
from suffice_engine.errors import SufficeError
from tests.support.analysis_problems import WEATHER_TOOL, write_json_lines

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Hi"}
REPLY = {"role": "assistant", "content": "Hello"}
IMAGE_MESSAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}


def build_batch_row(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def build_sharegpt_row(*turns, **columns):
    return {"conversations": [{"from": name, "value": text} for name, text in turns], **columns}


def load_log(tmp_path, rows, row_slice=""):
    return load_problems(f"{write_json_lines(tmp_path / 'log.jsonl', rows)}{row_slice}")


@pytest.mark.parametrize(
    "row",
    [
        build_batch_row("a", messages=[SYSTEM, USER, REPLY, USER]),
        {"id": "a", "messages": [SYSTEM, USER, REPLY | {"weight": 0}, USER, REPLY]},
        {"id": "a", "input": {"messages": [SYSTEM, USER, REPLY, USER]}, "preferred_output": []},
        build_sharegpt_row(*[("human", "Hi"), ("gpt", "Hello")] * 2, id="a", system="Be brief."),
    ],
    ids=["batch", "fine-tuning", "preference", "sharegpt"],
)
def test_log_formats_yield_the_request_and_no_reference(tmp_path, row):
    (problem,) = load_log(tmp_path, [row])
    assert (problem.key, problem.answer) == ("log/a", None)
    assert problem.build_request() == {"messages": [SYSTEM, USER, REPLY, USER]}


def test_sharegpt_tool_turns_become_tool_calls(tmp_path):
    call = json.dumps({"name": "get_weather", "arguments": {"city": "Oslo"}})
    turns = ("human", "Hi"), ("function_call", call), ("observation", "Rain"), ("gpt", "Rain.")
    row = build_sharegpt_row(*turns, tools=json.dumps([WEATHER_TOOL["function"]]))
    (problem,) = load_log(tmp_path, [row])
    _, call_message, tool_message = problem.messages
    (tool_call,) = call_message["tool_calls"]
    assert tool_call["function"] == {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    assert tool_message == {"role": "tool", "content": "Rain", "tool_call_id": tool_call["id"]}
    assert problem.request_fields == {"tools": [WEATHER_TOOL]}


def test_sampling_parameters_are_ignored_with_one_notice(tmp_path, capsys):
    rows = [
        build_batch_row("a", messages=[USER], model="m", temperature=0, tools=[WEATHER_TOOL]),
        {"messages": [USER], "temperature": 1, "max_tokens": 9, "reasoning": {"effort": "low"}},
    ]
    fields = [problem.request_fields for problem in load_log(tmp_path, rows)]
    assert fields == [{"tools": [WEATHER_TOOL]}, {}]
    (notice,) = capsys.readouterr().err.splitlines()
    assert notice.endswith("ignoring request parameters max_tokens, model, reasoning, temperature")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (build_batch_row("b", "/v1/embeddings", input="Hi"), "the endpoint /v1/embeddings"),
        (build_batch_row("b", messages=[IMAGE_MESSAGE]), "a content part has type 'image_url'"),
        (build_batch_row("b", messages=[USER, REPLY]), "the request ends with an assistant"),
        ({"messages": [USER], "guided_regex": "a"}, "the column 'guided_regex'"),
        ({"messages": [USER], "tool_choice": "required"}, "tool_choice must be"),
        (build_sharegpt_row(("human", "<image>"), image="a.png"), "the column 'image'"),
        (build_sharegpt_row(("gpt", "Hello")), "the conversation has no user message"),
    ],
)
def test_unsupported_request_is_skipped_and_named(tmp_path, capsys, row, reason):
    rows = [row, {"messages": [USER]}, row, {"messages": [USER]}]
    assert [problem.id for problem in load_log(tmp_path, rows, "@:3")] == ["2"]
    assert f"skipping lines 1, 3: {reason}" in capsys.readouterr().err
    with pytest.raises(SufficeError, match=f"no problems.*line 1: {reason}"):
        load_log(tmp_path, [row])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (build_sharegpt_row(("narrator", "Hi")), "'from' must be one of .* not 'narrator'"),
        ({"conversations": "Hi"}, "conversations must be a list"),
        (build_batch_row("b", model="m"), "the row has no text under"),
        (build_batch_row("a", messages=[USER]), "the id 'a' is used twice"),
    ],
)
def test_malformed_log_row_is_an_error(tmp_path, row, message):
    with pytest.raises(SufficeError, match=f"line 2: {message}"):
        load_log(tmp_path, [build_batch_row("a", messages=[USER]), row])
