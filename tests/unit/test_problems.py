import csv
import gzip
import io
import json
import lzma
import math
from unittest import mock

import pytest

from suffice_analysis.datasets.grading import is_correct
from suffice_analysis.datasets.problems import INSTRUCTION, load_problems
from suffice_analysis.datasets.rows import HUB_DATASETS
from suffice_engine.errors import SufficeError
from tests.support.analysis_problems import JSON_FORMAT, WEATHER_TOOL

USER_MESSAGES = [{"role": "user", "content": "Hi"}]


def load_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_problems(str(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"problem": "Is 2, é?", "answer": 4}\n'),
        ("a.jsonl", '\ufeff{"Question": "Is 2, é?", "answer": "2+2\\n#### 4"}\r\n\r\n'),
        ("a.json", '[{"prompt": "Is 2, é?", "solution": "So $\\\\boxed{4}$."}]'),
        ("a.csv", 'problem,answer\n"Is 2, é?",4\n'),
        ("a.CSV", "\ufeffMy problems\r\n\r\n Question ;Answer;\r\nIs 2, é?;4;\r\n;;\r\n"),
        ("a.jsonl.xz", lzma.compress('{"problem": "Is 2, é?", "answer": 4}'.encode())),
        ("a.csv.gz", gzip.compress('problem,answer\n"Is 2, é?",4\n'.encode(), mtime=0)),
        ("a.jsonl", '{"problem": "Is 2, é?", "question": "Is 2, é?", "system": NaN, "answer": 4}'),
        ("a.tsv", "answer\tproblem\n4\tIs 2, é?"),
    ],
)
def test_file_formats_and_dialects_yield_the_same_problem(tmp_path, name, content):
    (problem,) = load_file(tmp_path, name, content)
    assert problem.messages == [{"role": "user", "content": "Is 2, é?" + INSTRUCTION}]
    assert (problem.key, problem.answer) == ("a/1", "4")


def test_messages_are_unchanged_and_need_no_reference(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    (problem,) = load_file(tmp_path, "a.jsonl", json.dumps({"id": 0, "messages": messages}))
    assert (problem.id, problem.messages, problem.answer) == ("0", messages, None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"problem": "x"}\n\n{"problem": }\n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"problem": "x"}\n{"text": "y"}\n', "line 2: the row has no text under"),
        (
            "a.jsonl",
            '{"problem": "x", "id": 1}\n{"problem": "y", "id": 1}',
            "line 2: the id '1' is used twice",
        ),
        (
            "a.jsonl",
            '{"messages": [{"role": "me", "content": "x"}]}',
            "line 1: each message needs a role",
        ),
        ("a.json", '[\n{"problem":\n"x"},\n{"problem": 5}]', "line 4: problem must be text"),
        (
            "a.csv",
            'problem,answer\n"two\nlines",1\nIs 2, then,4\n',
            "line 4: the row has more cells",
        ),
        ("a.csv", 'problem,answer\n"never closed,1\nnext,2\n', "line 2: "),
        ("a.csv", "x,y\n1,2\n", "no header row"),
        ("a.csv", "problem\né".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", "", "contains no problems"),
        ("a.jsonl.xz", "not compressed", "cannot read"),
        ("a.jsonl", "null", "line 1: expected an object"),
        ("a.jsonl", "[" * 400_000, "line 1: not valid JSON"),
        ("a.jsonl", '{"problem": "x", "answer": 1, "answer": 2}', "'answer' occurs twice"),
        ("a.csv", "problem,answer,Answer\nx,1,2\n", "line 2: the column 'answer' occurs twice"),
        ("a.csv", "problem;answer\nx;1,200\n", "line 2: answer '1,200' is ambiguous"),
        ("a.csv", "problem;answer\nx;1.200\n", "line 2: answer '1.200' is ambiguous"),
        ("a.csv", "problem,answer\nx,(7)\n", r"line 2: answer '\(7\)' is ambiguous"),
        ("a.csv", "problem,answer\nx,7-\n", "line 2: answer '7-' is ambiguous"),
        ("a.csv", "problem,answer\nx,NaN\n", "line 2: answer 'NaN' is not a value"),
        ("a.csv", "problem,answer\nx,#DIV/0!\n", "line 2: answer '#DIV/0!' is not a value"),
        ("a.csv", "problem,tools\nx,get_weather\n", "line 2: tools is not valid JSON"),
        ("a.xlsx", "", "neither a file ending in"),
    ],
    ids=lambda value: str(value)[:32],
)
def test_invalid_row_is_reported_with_file_and_line(tmp_path, name, content, message):
    with pytest.raises(SufficeError, match=message):
        load_file(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "row", "key", "answer"),
    [
        ("gsm8k", {"question": "Q", "answer": "So 1,200.\n#### 1,200"}, "gsm8k/2", "1,200"),
        (
            "math500",
            {"problem": "Q", "solution": "S", "answer": "\\pi", "unique_id": "a/1.json"},
            "math500/a/1.json",
            "\\pi",
        ),
        (
            "aime24",
            {"id": 60, "problem": "Q", "solution": "S", "answer": "025"},
            "aime24/60",
            "025",
        ),
        ("minerva", {"problem": "Q", "solution": "So \\boxed{1.6} cm"}, "minerva/2", "1.6"),
    ],
)
def test_hub_dataset_row_yields_key_and_reference(tmp_path, name, row, key, answer):
    import datasets

    first_row = {key: value + (1 if key == "id" else "x") for key, value in row.items()}
    (tmp_path / "test.jsonl").write_text(f"{json.dumps(first_row)}\n{json.dumps(row)}\n")
    rows = datasets.Dataset.from_json(str(tmp_path / "test.jsonl"), cache_dir=tmp_path)
    with mock.patch("datasets.load_dataset", return_value=rows) as load_dataset:
        (problem,) = load_problems(f"{name}@1:")
    assert load_dataset.call_args.args[0] == HUB_DATASETS[name][0]
    assert (problem.key, problem.answer) == (key, answer)


@pytest.mark.parametrize(
    ("reference", "text", "expected"),
    [
        ("025", "\\boxed{25}", True),
        ("1,200", "\\boxed{1200}", True),
        ("4.5e33", "\\boxed{4.5 \\times 10^{33}}", True),
        ("4.5e-19", "\\boxed{9.1 \\times 10^{-31}}", False),
        ("1e-20", "\\boxed{2e-20}", False),
        ("0.0000001", "\\boxed{0.0000003}", False),
        ("0.0000001", "It is 0.0000003 metres.", False),
        ("-2.2e-5", "\\boxed{-0.000022}", True),
        ("2.2e-5", "It is $2.2 \\cdot 10^{-5}$ metres.", True),
        ("8.7e8", "\\boxed{870000000}", True),
        ("2e27", "\\boxed{2 \\times 10^{27} \\, \\text{erg}}", True),
        ("5e-4", "\\boxed{1/2 \\times 10^{-3}}", True),
        ("5e5", "\\boxed{\\frac12 \\times 10^6}", True),
        ("5e5", "\\boxed{\\frac 12 \\times 10^6}", True),
        ("5e5", "\\boxed{\\frac{1}2 \\times 10^6}", True),
        ("2e6", "\\boxed{\\sqrt4 \\times 10^6}", True),
        ("400", "\\boxed{2^2 \\times 10^2}", True),
        ("\\frac13", "\\boxed{0.333333}", True),
        ("1.2E+03", "\\boxed{1200}", True),
        ("\\frac{\\sqrt2}{2}", "\\boxed{\\frac{1}{\\sqrt{2}}}", True),
        ("18", "Not \\boxed{18} but \\boxed{19}", False),
        ("18", "She makes **$18** a day.", True),
        ("18", "", False),
        (None, "\\boxed{1}", None),
        ("2,5", "\\boxed{2.5}", True),
        ("2,5", "\\boxed{25}", False),
        ("2,5", "\\boxed{2}", False),
        ("-2,1", "\\boxed{1, -2}", True),
        ("0,125", "\\boxed{\\frac18}", True),
        ("0,125", "\\boxed{125}", False),
        ("1.234,5", "\\boxed{1234.5}", True),
        ("1,200", "\\boxed{1.2}", False),
        ("no", "**No**, it has 2 wings, although it is true that it runs.<|im_end|>", True),
        ("no", "\\boxed{\\text{No}}", True),
        ("no", "Yes, there is no doubt.", False),
        ("yes", "There is no turn.\n\nAnswer: Yes<|im_end|>", True),
        ("True", "Yes.", True),
        ("C", "A first look suggests (B).\n**Answer:** (C) Paris", True),
        ("A", "A first look suggests (A).\nAnswer: B", False),
        ("Paris", "The capital is Paris.", True),
        ("Paris", "It is not Paris. The answer is Lyon.", False),
        ("east", "\\boxed{\\text{northeast}}", False),
        ("\\text{Evelyn}", "\\boxed{Evelyn}", True),
        ("p - q", "\\boxed{-q + p}", True),
        ("'BYE, NO'", "It upper-cases 2 words.\nAnswer: `'BYE, NO'`", True),
    ],
)
def test_response_is_graded_against_the_reference(reference, text, expected):
    assert is_correct(reference, text) is expected


def load_row(tmp_path, row, suffix):
    """Write `row` as JSONL or CSV, with structured values as JSON text in CSV, and load it."""
    if suffix == "jsonl":
        return load_file(tmp_path, "a.jsonl", json.dumps(row))[0]
    cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
    buffer = io.StringIO()
    csv.writer(buffer).writerows([row, cells])
    return load_file(tmp_path, "a.csv", buffer.getvalue())[0]


def test_decimal_comma_in_semicolon_csv_grades_the_decimal_correct(tmp_path):
    (problem,) = load_file(tmp_path, "a.csv", "problem;answer\nHalf of 5?;2,5\n")
    assert is_correct(problem.answer, "\\boxed{2.5}")


@pytest.mark.parametrize(
    ("cell", "answer"),
    [
        ("\uff12\uff0e\uff15", "2.5"),
        ("\u22127", "-7"),
        ("1'234", "1234"),
        ("1,234.5", "1234.5"),
        ("2.50E+00", "2.5"),
        ("12.0", "12"),
    ],
)
def test_spreadsheet_number_notation_is_graded_by_value(tmp_path, cell, answer):
    problem = load_row(tmp_path, {"problem": "How many?", "answer": cell}, "csv")
    assert is_correct(problem.answer, f"\\boxed{{{answer}}}")
    assert is_correct(problem.answer, f"The total is {answer}.")


def test_nan_answer_is_a_missing_reference(tmp_path):
    content = '{"problem": "x", "answer": NaN}\n{"problem": "y", "answer": NaN, "solution": "%s"}'
    problems = load_file(tmp_path, "a.jsonl", content % "\\\\boxed{3}")
    assert [problem.answer for problem in problems] == [None, "3"]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_system_tools_and_response_format_columns_are_in_the_request(tmp_path, suffix):
    fields = {"tools": [WEATHER_TOOL], "tool_choice": "auto", "response_format": JSON_FORMAT}
    row = {"messages": USER_MESSAGES, "system": "Be brief.", **fields}
    problem = load_row(tmp_path, row, suffix)
    expected_messages = [{"role": "system", "content": "Be brief."}, *USER_MESSAGES]
    assert problem.build_request() == {"messages": expected_messages, **fields}
    assert problem.has_tools and problem.has_grammar


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"context": "Ann has 3."}, "'context' would not be sent"),
        ({"question": "Another text?"}, "'question' would not be sent"),
        ({"choices": ["red", "blue"]}, "'choices' would not be sent"),
        ({"messages": USER_MESSAGES}, "'problem' would not be sent"),
        ({"temperature": 0}, "'temperature' is a request parameter"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "'chat_template_kwargs' is a"),
        ({"reasoning": {"effort": "low"}}, "'reasoning' is a request parameter"),
        ({"system": "A", "system_prompt": "B"}, "'system_prompt' conflicts"),
        ({"tools": WEATHER_TOOL}, "tools must be a list"),
        ({"tools": [WEATHER_TOOL], "tool_choice": "required"}, "tool_choice must be"),
        ({"response_format": ["json"]}, "response_format must be an object"),
        ({"answer": [{"name": "get_weather"}]}, "a list under answer must contain"),
        ({"answer": ["a", 2]}, "a list under answer must contain"),
        ({"answer": math.inf}, "answer '(inf|Infinity)' is not a value"),
    ],
)
def test_column_that_cannot_be_applied_is_rejected_by_name(tmp_path, fields, message, suffix):
    with pytest.raises(SufficeError, match=rf"line \d: .*{message}"):
        load_row(tmp_path, {"problem": "How many?", **fields}, suffix)


def test_metadata_columns_and_text_references_are_accepted_with_a_notice(tmp_path, capsys):
    metadata = {"level": 5, "subject": "Logic", "canary": "GUID", "choices": ["yes", "no"]}
    problem = load_row(tmp_path, {"messages": USER_MESSAGES, "answer": "no", **metadata}, "jsonl")
    assert (problem.build_request(), problem.answer) == ({"messages": USER_MESSAGES}, "no")
    notices = capsys.readouterr().err
    assert "ignoring columns canary, choices, level, subject" in notices
    assert "such as 'no', are not numeric" in notices
