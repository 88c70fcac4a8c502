"""Tests the tables and JSON of `replay`, and the report's summary and filter."""

import json

import pytest

from suffice_analysis.evaluation.arms import create_policy_arm
from suffice_analysis.evaluation.corpus import Corpus
from suffice_analysis.evaluation.summary import summarize_arm
from suffice_analysis.evaluation.table import format_summary_row
from suffice_engine.policies.confidence import Confidence
from tests.support.analysis_problems import JSON_FORMAT, write_json_lines
from tests.support.fake_model import Script, build_reasoning

POLICY = ("--policy", "confidence")
DRAFT_POLICY = ("--policy", '{"name": "draft", "gap": 200}')
OTHER_SOURCE = 'other "<b>'


@pytest.fixture(scope="module")
def edited_path(recording_path, tmp_path_factory):
    """Problems 1 to 3 in `sums`, and 4 and 5 in OTHER_SOURCE.

    After a stop, the answer of 2 is changed, that of 4 regressed, and that of 3 is missing.
    """
    header, *entries = map(json.loads, recording_path.read_text().splitlines())
    edits = {
        2: {"text": "Zebra2 \\boxed{-1}", "right": True},
        4: {"text": "Zebra4 \\boxed{-1}", "right": False},
    }
    edited_entries = [header]
    for entry in entries:
        number = int(entry["problem"].removeprefix("sums/") or 0)
        if number > 5 or (number == 3 and entry["kind"] == "ending"):
            continue
        if number > 3:
            entry["problem"] = f"{OTHER_SOURCE}/{number}"
        if entry["kind"] == "ending":
            entry |= edits.get(number, {"text": f"\\boxed{{{99 + number}}}", "right": True})
        edited_entries.append(entry)
    return write_json_lines(tmp_path_factory.mktemp("edited") / "edited.jsonl", edited_entries)


def test_partial_figures_are_marked_and_require_opting_in(run_command, edited_path, capsys):
    run_command("replay", edited_path, *POLICY)
    complete_table, partial_table, pooled_table = capsys.readouterr().out.split("\n\n")
    assert "partial" not in complete_table
    assert partial_table.splitlines()[2].startswith("confidence (partial)  2 of 3    2  ")
    assert "1 traces are missing the answer after the stop" in partial_table
    assert "not a random sample" in partial_table
    assert pooled_table.splitlines()[2].startswith("confidence (partial)  4 of 5    4  ")
    corpus = Corpus.load([edited_path])
    summary = summarize_arm(create_policy_arm(Confidence(), corpus.header), corpus.traces)
    assert set(format_summary_row(summary)[2:]) == {"-"}


def test_json_has_summaries_and_problem_rows(run_command, edited_path, capsys):
    run_command("replay", edited_path, *POLICY, "--json")
    output = json.loads(capsys.readouterr().out)
    (complete,), (partial,) = (comparison["arms"] for comparison in output["comparisons"])
    assert (complete["partial"], complete["regressed"]) == (False, 1)
    assert (partial["partial"], partial["missing_problems"]) == (True, ["sums/3"])
    rows = [*complete["rows"], *partial["rows"]]
    assert [(row["correct"], row["changed"]) for row in rows] == [
        (False, True), (True, False), (True, False), (True, True),
    ]  # fmt: skip
    (pooled,) = output["pooled"]
    assert (pooled["replayed"], pooled["missing"], pooled["changed"]) == (4, 1, 2)
    assert pooled["token_ratio"]["value"] == pytest.approx(
        sum(row["tokens"] for row in rows) / sum(row["baseline_tokens"] for row in rows)
    )


def test_report_opens_with_a_summary_and_filters_traces(run_command, edited_path, tmp_path, page):
    run_command("report", edited_path, *POLICY, "-o", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    rows = page.locator("table").first.locator("tr").all_inner_texts()[1:]
    assert [row.split("\t")[:3] for row in rows] == [
        ["all sources", "confidence (partial)", "4 of 5"],
        [OTHER_SOURCE, "confidence", "2"],
        ["sums", "confidence (partial)", "2 of 3"],
    ]

    def get_visible_ids():
        titles = page.locator(".trace:visible > summary").all_inner_texts()
        return [int(title.partition("/")[2][0]) for title in titles]

    assert get_visible_ids()[:2] == [4, 2] and len(get_visible_ids()) == 5
    page.select_option("[name=policy]", "confidence")
    assert sorted(get_visible_ids()) == [1, 2, 4, 5]
    page.select_option("[name=outcome]", "changed")
    assert get_visible_ids() == [4, 2]
    page.fill("[name=query]", "zEBRA2")
    assert get_visible_ids() == [2]
    page.fill("[name=query]", "")
    page.select_option("[name=outcome]", "regressed")
    assert get_visible_ids() == [4]
    page.select_option("[name=source]", "sums")
    assert page.locator("output").inner_text() == "0 of 5 match"
    page.select_option("[name=source]", OTHER_SOURCE)
    assert get_visible_ids() == [4]
    assert page.evaluate("""() => {
        const script = document.createElement("script");
        script.textContent = "window.hasRun = true";
        document.body.append(script);
        return window.hasRun === undefined;
    }"""), "the Content-Security-Policy allows a script other than the filter"


@pytest.fixture(scope="module")
def draft_path(run_command, checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("drafts")
    script = Script(
        think=build_reasoning("maybe 7", *["surely 42"] * 20),
        constrained='{"answer": "<i>{claim}</i>"}',
    )
    source = write_json_lines(
        directory / "p.jsonl", [{"problem": str(script), "response_format": JSON_FORMAT}]
    )
    path = directory / "r.jsonl"
    run_command("record", checkpoint("phi4"), source, "-o", path, "--compare", 0, *DRAFT_POLICY)
    return path


def test_json_and_report_show_each_draft(run_command, draft_path, tmp_path, capsys, page):
    run_command("replay", draft_path, *DRAFT_POLICY, "--json")
    (row,) = json.loads(capsys.readouterr().out)["comparisons"][0]["arms"][0]["rows"]
    rejections = [draft["rejection"] for draft in row["drafts"]]
    assert rejections == ["low_confidence", "unconfirmed", None]
    assert row["drafts"][-1]["position"] == row["stop_position"]

    run_command("report", draft_path, *DRAFT_POLICY, "-o", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    first, second, last = page.locator(".draft", has_text="draft gap=200").all_text_contents()
    assert "rejected (low_confidence)" in first and "rejected (unconfirmed)" in second
    assert "accepted" in last and '{"answer": "<i>42</i>"}' in last
    assert page.locator(".trace i").count() == 0
