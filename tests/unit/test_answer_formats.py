"""The inference of a request's answer format, and what each format scores and compares."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from suffice_engine.answers.base import FormatName
from suffice_engine.answers.registry import get_answer_format, infer_request_format

MATH, JSON, TOOL_CALL, SHORT_TEXT = map(get_answer_format, FormatName)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda values: st.lists(values) | st.dictionaries(st.text(), values),
    max_leaves=8,
)


def format_call(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("prompt", "has_grammar", "has_tools", "expected_format"),
    [
        ("Put the answer in \\boxed{}.", True, True, "json"),
        ("Put the answer in \\boxed{}.", False, True, "tool_call"),
        ("Put the answer in \\boxed{}.", False, False, "math"),
        ("Classify this. Respond only in JSON.", False, False, "json"),
        ("Is a whale a fish? Answer yes or no.", False, False, "short_text"),
        ('End your reply with "Answer: X".', False, False, "short_text"),
        ("Explain how a JSON parser works.", False, False, None),
        ("Write a poem. Is it true or false that rain is wet?", False, False, None),
    ],
)
def test_request_format_is_inferred(prompt, has_grammar, has_tools, expected_format):
    assert infer_request_format(prompt, has_grammar, has_tools) == expected_format


@pytest.mark.parametrize(
    ("answer_format", "text", "expected_parts"),
    [
        (MATH, "First \\boxed{1}, then \\boxed{\\frac{1}{2}}.", ["\\frac{1}{2}}"]),
        (MATH, "She has 3 bags, so the answer is 12.", ["12."]),
        (JSON, '{"intent": "card", "count": 12}', ['"card"', "12}"]),
        (JSON, '```json\n{"a": {"b": [true, "x,\\"y"]}}\n```', ["true", ",", '"x,\\"y"', "]"]),
        (JSON, "positive", ["positive"]),
        (TOOL_CALL, format_call(city="Oslo"), ["<", '"f"', '"Oslo"', ""]),
        (TOOL_CALL, "\nI cannot do that.", ["I"]),
        (SHORT_TEXT, "It is warm.\n\n**Answer:** (C) yellow", ["C"]),
        (SHORT_TEXT, "No, it is not.\nAnswer: no", ["no", "No"]),
        (SHORT_TEXT, "Answer: [1, 'a']", ["[1, 'a']"]),
    ],
)
def test_answer_spans_exclude_keys_and_explanations(answer_format, text, expected_parts):
    spans = answer_format.find_answer_spans(text, is_complete=True)
    assert [text[span.start : span.stop] for span in spans] == expected_parts


@pytest.mark.parametrize(
    ("answer_format", "baseline", "candidate", "is_same"),
    [
        (JSON, '{"a": 1, "b": "x"}<|im_end|>', '{\n  "b": "x",\n  "a": 1.0\n}', True),
        (JSON, '{"a": 1}', '```json\n{"a": 1}\n```', True),
        (JSON, '{"a": "x"}', '{"a": "X"}', False),
        (JSON, '{"a": [1, 2]}', '{"a": [2, 1]}', False),
        (JSON, '{"a": 1}', '{"a": true}', False),
        (JSON, '{"a": 1}', '{"a": 1', False),
        (JSON, '{"a": 1', '{"a": 1}', None),
        (TOOL_CALL, format_call(a=1) + format_call(a=2), format_call(a=2) + format_call(a=1), True),
        (TOOL_CALL, format_call(a=1), format_call(a=1) * 2, False),
        (TOOL_CALL, format_call(a=1), "I cannot do that.", False),
        (TOOL_CALL, "No tool applies.", "I cannot do that.", True),
        (TOOL_CALL, "It is \\boxed{4}.", "It is \\boxed{5}.", False),
        (SHORT_TEXT, "Because of X.\nAnswer: **Yes**.", "Yes, because of X.", True),
        (SHORT_TEXT, "Answer: (B) blue", "The answer is B.", True),
        (SHORT_TEXT, "Answer: ['a', 1]", 'Answer: ["a",1]', True),
        (SHORT_TEXT, "Answer: 'Ab'", "Answer: 'ab'", False),
        (SHORT_TEXT, "Answer: yes", "Answer: no", False),
        (SHORT_TEXT, "word " * 30, "Answer: no", None),
    ],
)
def test_responses_are_compared_by_meaning(answer_format, baseline, candidate, is_same):
    assert answer_format.compare_responses(baseline, candidate) is is_same


@pytest.mark.parametrize(
    ("answer_format", "preceding_text", "token_text", "alternatives", "expected_probability"),
    [
        (JSON, '{"a":', " 4", {" 4": 0.5, "4": 0.3, " 5": 0.2}, 0.8),
        (JSON, '{"a":', " 4", {" 4": 0.5, " 42": 0.5}, 0.5),
        (JSON, '{"a":', " 4", {" 4": 0.3, "\n": 0.6, " 5": 0.1}, 0.75),
        (JSON, '{"a": "x', '"', {'"': 0.4, '"}': 0.5, "y": 0.1}, 0.9),
        (JSON, '{"a": 4', "\n", {"\n": 0.5, "}": 0.4, "2": 0.1}, 0.9),
        (JSON, '{"a": 4', "}", {"}": 0.6, ".": 0.4}, 0.6),
        (JSON, '{"a": 4', "\n", {"\n": 0.6, ".": 0.4}, 0.6),
        (JSON, '{"a": ["x', '"', {'"': 0.1, '",': 0.6, '"]': 0.3}, 1.0),
        (JSON, '{"a": ["x', '",', {'"': 0.1, '",': 0.6, '"]': 0.3}, 0.7),
        (SHORT_TEXT, "Answer:", " Yes", {" Yes": 0.5, " yes": 0.4, " No": 0.1}, 0.9),
        (TOOL_CALL, "\n", "I", {"I": 0.5, "The": 0.3, "<tool_call>": 0.2}, 0.8),
        (TOOL_CALL, "\n", "<tool_call>", {"I": 0.5, "The": 0.3, "<tool_call>": 0.2}, 0.2),
    ],
)
def test_token_probability_includes_only_equivalent_tokens(
    answer_format, preceding_text, token_text, alternatives, expected_probability
):
    probability = answer_format.compute_token_probability(
        preceding_text, token_text, list(alternatives.items())
    )
    assert probability == pytest.approx(expected_probability)


@given(st.dictionaries(st.text(), JSON_VALUES), st.data())
def test_json_spans_of_a_prefix_are_within_those_of_the_document(value, data):
    text = json.dumps(value)
    end = data.draw(st.integers(1, len(text)))
    prefix_spans = JSON.find_answer_spans(text[:end], is_complete=False)
    indices = {index for span in JSON.find_answer_spans(text, is_complete=True) for index in span}
    assert {index for span in prefix_spans for index in span if index < end} <= indices
    assert JSON.compare_responses(text, json.dumps(value, indent=2, ensure_ascii=False))


@given(st.sampled_from(FormatName), st.text('{}[]",:\\ \n1a`', max_size=30), st.booleans())
def test_malformed_text_does_not_raise(name, text, has_call):
    answer_format, text = get_answer_format(name), "<tool_call>" * has_call + text
    assert all(span.start >= 0 for span in answer_format.find_answer_spans(text, True))
    assert answer_format.compare_responses(text, text) is not False
