"""Tests recording and benchmarking of chat requests with tools, grammars and content parts."""

import asyncio
import json
import shutil
from unittest import mock

import pytest

from suffice_analysis.datasets.problems import load_problems
from suffice_analysis.datasets.prompts import compute_prompt_digest
from suffice_analysis.evaluation.arms import create_calibration_arms, create_policy_arm
from suffice_analysis.recording.store import Recording, SamplingSettings
from suffice_analysis.serving_benchmark.load import run_load
from suffice_engine.answers.base import FormatName
from suffice_engine.policies.registry import parse_policy
from suffice_engine.vllm.frontend.generation import ChoiceGenerator
from tests.support.analysis_problems import JSON_FORMAT, WEATHER_TOOL, write_json_lines
from tests.support.fake_model import Script
from tests.support.fake_server import run_fake_server
from tests.support.http_client import send_chat

TEMPLATE_PREFIX = (
    "{{ strftime_now('%Y') }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}{% for call in message.tool_calls or [] %}"
    "{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}{% endfor %}"
)
USER_MESSAGE = {"role": "user", "content": str(Script())}
TOOL_CALL = {
    "id": "call_1",
    "type": "function",
    "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'},
}
TEXT_PARTS = [{"type": "text", "text": "Part one."}, {"type": "text", "text": str(Script())}]
ROWS = {
    "tools": {"messages": [USER_MESSAGE], "tools": [WEATHER_TOOL]},
    "disabled-tools": {"messages": [USER_MESSAGE], "tools": [WEATHER_TOOL], "tool_choice": "none"},
    "grammar": {"messages": [USER_MESSAGE], "response_format": JSON_FORMAT},
    "content-parts": {"messages": [{"role": "user", "content": TEXT_PARTS}]},
    "developer": {"messages": [{"role": "developer", "content": "Be brief."}, USER_MESSAGE]},
    "system-column": {"problem": str(Script()), "system": "Be brief."},
    "tool-turn": {
        "messages": [
            USER_MESSAGE,
            {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
            {"role": "tool", "tool_call_id": "call_1", "content": "Rain."},
        ],
        "tools": [WEATHER_TOOL],
    },
}


@pytest.fixture(scope="module")
def model_directory(checkpoint, tmp_path_factory):
    """Return a checkpoint whose chat template renders the date, tools and tool calls."""
    directory = shutil.copytree(checkpoint(), tmp_path_factory.mktemp("chat") / "model")
    config = json.loads((directory / "tokenizer_config.json").read_text())
    config["chat_template"] = TEMPLATE_PREFIX + config["chat_template"]
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return directory


@pytest.fixture(scope="module")
def requests_path(model_directory):
    rows = [{"id": name, **row} for name, row in ROWS.items()]
    return write_json_lines(model_directory.with_name("requests.jsonl"), rows)


@pytest.fixture(scope="module")
def problems(requests_path):
    return {problem.id: problem for problem in load_problems(str(requests_path))}


@pytest.fixture(scope="module")
def recording(run_command, model_directory, requests_path):
    path = requests_path.with_name("recording.jsonl")
    run_command("record", model_directory, requests_path, "-o", path, "--no-survey")
    return Recording.load(path)


@pytest.fixture(scope="module")
def tool_server(model_directory):
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with run_fake_server(model_directory, flags) as server:
        yield server


@pytest.mark.parametrize("name", ROWS)
def test_recorded_prompt_and_baseline_equal_the_servers(recording, problems, tool_server, name):
    trace = recording.traces[problems[name].key]
    reply = send_chat(tool_server, "", stop_policy="off", **problems[name].build_request())
    prompt_tokens = list(tool_server.core.requests[-1].prompt_token_ids)
    assert trace.prompt_digest == compute_prompt_digest(prompt_tokens)
    assert trace.baseline.token_count == reply.usage["completion_tokens"]
    assert trace.baseline.text.removesuffix("<|im_end|>").strip() == reply.content.strip()


@pytest.mark.parametrize("policy_name", ["confidence", "dynasor"])
def test_replayed_stop_under_a_grammar_equals_the_servers(
    recording, problems, tool_server, policy_name
):
    problem = problems["grammar"]
    arm = create_policy_arm(parse_policy(policy_name), recording.header)
    result = arm.replay(recording.traces[problem.key])
    reply = send_chat(tool_server, "", stop_policy=policy_name, **problem.build_request())
    assert result.is_stopped and reply.report["stopped"]
    assert result.response.text == Script.constrained + "<|im_end|>"
    assert result.response.token_count == reply.usage["completion_tokens"]


def test_auto_does_not_probe_recorded_tool_or_grammar_requests(recording, problems):
    arm = create_calibration_arms(recording.header, [FormatName.MATH])[-1]
    unprobed_names = {
        name
        for name, problem in problems.items()
        if not arm.replay(recording.traces[problem.key]).observations
    }
    assert unprobed_names == {"tools", "grammar", "tool-turn"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "requests/grammar was recorded in .* from a different request"),
        ({"response_format": {"type": "yaml"}}, "requests/grammar is not a valid chat request"),
    ],
)
def test_changed_or_invalid_request_is_rejected(
    run_command, model_directory, recording, tmp_path, fields, message
):
    rows = [{"id": "grammar", "messages": [USER_MESSAGE], **fields}]
    source = write_json_lines(tmp_path / "requests.jsonl", rows)
    with pytest.raises(SystemExit, match=message):
        run_command("record", model_directory, source, "-o", shutil.copy(recording.path, tmp_path))


def test_bench_sends_tools_and_response_format(problems, recording, tool_server):
    selected_problems = [problems["tools"], problems["grammar"]]
    with mock.patch.object(
        ChoiceGenerator,
        "create_reasoning_stream",
        autospec=True,
        side_effect=ChoiceGenerator.create_reasoning_stream,
    ) as create_stream:
        settings = SamplingSettings()
        asyncio.run(run_load(tool_server.url, "", "auto", selected_problems, settings, 1, list))
    tool_choice, grammar_choice = (call.args[0] for call in create_stream.call_args_list[-2:])
    digest = compute_prompt_digest(list(tool_choice.prompt["prompt_token_ids"]))
    assert digest == recording.traces["requests/tools"].prompt_digest
    assert grammar_choice.params.structured_outputs.json == JSON_FORMAT["json_schema"]["schema"]


@pytest.mark.parametrize(("city", "is_correct"), [("Oslo", True), ("Bergen", False)])
def test_bench_grades_streamed_tool_calls(tool_server, tmp_path, city, is_correct):
    call = json.dumps({"name": "get_weather", "arguments": {"city": city}})
    message = {"role": "user", "content": str(Script(answer=f"<tool_call>\n{call}\n</tool_call>"))}
    reference = [{"name": "get_weather", "arguments": {"city": ["Oslo"]}}]
    row = {"messages": [message], "tools": [WEATHER_TOOL], "answer": reference}
    problems = load_problems(str(write_json_lines(tmp_path / "calls.jsonl", [row])))
    run = asyncio.run(run_load(tool_server.url, "", "off", problems, SamplingSettings(), 1, list))
    assert [timing.is_correct for timing in run.timings] == [is_correct]


@pytest.mark.parametrize(
    ("name", "feature"),
    [("tools", "tools"), ("grammar", "response_format"), ("content-parts", "content parts")],
)
def test_circuit_and_frost_reject_unsupported_requests(
    run_command, recording, tmp_path, name, feature
):
    row = ROWS[name]
    source = write_json_lines(tmp_path / "p.jsonl", [row])
    final_message = {"role": "assistant", "content": "Done."}
    example = row | {"messages": [*row["messages"], final_message]}
    examples_path = write_json_lines(tmp_path / "e.jsonl", [example])
    for arguments in (
        ("circuit", recording.path, source, "-o", tmp_path / "circuit.json"),
        ("frost", "grade", source, "model"),
        ("frost", "train", "model", examples_path, "-o", tmp_path / "checkpoint"),
    ):
        with pytest.raises(SystemExit, match=f"line 1: this command does not support {feature}"):
            run_command(*arguments)
