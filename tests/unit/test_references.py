import json

import pytest

from suffice_analysis.datasets.grading import is_correct
from suffice_analysis.datasets.problems import parse_problem
from tests.support.analysis_problems import WEATHER_TOOL

EOS = "<|im_end|>"
LABEL_PROMPT = 'Which one? Finish with "Answer: " and your choice.'
LITERAL_PROMPT = 'What is f(1)? Finish with "Answer: " and a Python literal.'
YES_NO_PROMPT = "Is it so? Begin with yes or no."
SCHEMA = {
    "properties": {
        "size": {"enum": ["small", "Small"]},
        "tags": {"items": {"anyOf": [{"$ref": "#/$defs/Tag"}, {"type": "null"}]}},
        "place": {"type": ["string", "null"]},
    },
    "$defs": {"Tag": {"enum": ["new", "NEW"]}},
}


def grade_response(answer, text, prompt="Hi", **fields):
    row = {"messages": [{"role": "user", "content": prompt}], "answer": answer, **fields}
    return is_correct(parse_problem("source", 1, row).answer, text + EOS)


def format_calls(*arguments, name="f"):
    calls = (json.dumps({"name": name, "arguments": values}) for values in arguments)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


@pytest.mark.parametrize(
    ("prompt", "answer", "text", "expected"),
    [
        (LABEL_PROMPT, "C", "Answer: A?\n\n**Answer:** (C) yellow", True),
        (LABEL_PROMPT, "C", "**Final Answer**:\n$\\boxed{\\text{C}}$", True),
        (LABEL_PROMPT, "(C)", "Answer: Option C.", True),
        (LABEL_PROMPT, "C", "Answer: (B) vitamin C", False),
        (LABEL_PROMPT, "C", "It is (C).", False),
        (LABEL_PROMPT, "C", "\\boxed{C}", True),
        (LABEL_PROMPT, "valid", "Answer: not valid", False),
        (LABEL_PROMPT, "yes", "There is no turn.\nAnswer: Yes", True),
        (LABEL_PROMPT, "1/2", "Answer: 0.5", True),
        (YES_NO_PROMPT, "no", "**No**, nobody does. Answer: yes", True),
        (YES_NO_PROMPT, "yes", "It is true that no bird does, so yes.", False),
        (YES_NO_PROMPT, "no", "Not known.", False),
        (LITERAL_PROMPT, "'a'", 'Answer: "a"', True),
        (LITERAL_PROMPT, "'a'", "Answer: 'A'", False),
        (LITERAL_PROMPT, "'a'", "Answer: a", False),
        (LITERAL_PROMPT, "2", "Answer: '2'", False),
        (LITERAL_PROMPT, "'2'", "Answer: 2", False),
        (LITERAL_PROMPT, "'#### *.'", "**Answer:** `'#### *.'`.\nDone.", True),
        (LITERAL_PROMPT, "{1: (), 2: 0}", "Answer:\n```python\n{2: 0,\n 1: ()}\n```", True),
        (LITERAL_PROMPT, "[1, 2]", "Answer: (1, 2)", False),
        (LITERAL_PROMPT, "None", "It returns None", False),
        ("Hi", ["in the old mill", "a barn"], "The Old Mill.", True),
        ("Hi", ["mill"], "Old stone mill", True),
        ("Hi", ["mill"], "Very old stone mill", False),
        ("Hi", ["mill"], "", False),
    ],
)
def test_text_is_graded_in_the_format_that_the_prompt_requests(prompt, answer, text, expected):
    assert grade_response(answer, text, prompt) is expected


@pytest.mark.parametrize(
    ("answer", "text", "expected"),
    [
        ({"size": "small"}, '{"size": "small", "note": 1}', True),
        ({"size": "small"}, '{"size": "Small"}', False),
        ({"tags": ["new"]}, '{"tags": ["new"]}', True),
        ({"tags": ["new"]}, '{"tags": ["NEW"]}', False),
        ({"tags": ["new"]}, '{"tags": ["new", "new"]}', False),
        ({"place": "St. Paul"}, '{"place": "in the st paul"}', True),
        ({"place": "IN"}, '{"place": "ON"}', False),
        ({"place": None}, '{"place": "null"}', False),
        ({"place": None}, "{}", False),
        ({"count": 1}, '```json\n{"count": 1.0}\n```', True),
        ({"count": 1}, '{"count": true}', False),
        ({"count": 1}, '{"count": "1"}', False),
        ({"count": 1, "size": "small"}, '{"count": 2, "size": "small"}', False),
        ({"count": 1}, '{"count": 1', False),
        ('{"count": 1}', '{ "count":1 }', True),
    ],
)
def test_json_is_graded_by_field_under_the_schema(answer, text, expected):
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    assert grade_response(answer, text, response_format=response_format) is expected


@pytest.mark.parametrize(
    ("accepted_arguments", "text", "expected"),
    [
        ([], "No tool applies.", True),
        ([], format_calls({}), False),
        ([], "<tool_call>{", False),
        ([{"x": [1]}], "x is 1", False),
        ([{"x": [1]}], format_calls({"x": 1}, name="g"), False),
        ([{"x": [1]}], format_calls({"x": 1}, {"x": 1}), False),
        ([{"x": [1]}], format_calls({"x": 1, "y": 2}), False),
        ([{"x": [1]}], format_calls({}), False),
        ([{"x": [1], "y": ["", 2]}], format_calls({"x": 1.0}), True),
        ([{"x": [1], "y": ["", 2]}], format_calls({"x": 1, "y": 3}), False),
        ([{"x": [1, 2]}, {"x": [1]}], format_calls({"x": 1}, {"x": 2}), True),
        ([{"x": [1, 2]}, {"x": [1]}], format_calls({"x": 2}, {"x": 2}), False),
        ([{"x": [[{"y": ["a", "b"]}]]}], format_calls({"x": [{"y": "b"}]}), True),
        ([{"x": [[1, 2]]}], format_calls({"x": [2, 1]}), False),
    ],
)
def test_tool_calls_are_graded_against_accepted_values(accepted_arguments, text, expected):
    calls = [{"name": "f", "arguments": arguments} for arguments in accepted_arguments]
    assert grade_response(calls, text, tools=[WEATHER_TOOL]) is expected


def test_invalid_literal_reference_is_rejected():
    with pytest.raises(ValueError, match="'abc' is not a Python literal"):
        grade_response("abc", "", LITERAL_PROMPT)
