"""Formats summaries as table rows, for the terminal and the report."""

from collections.abc import Sequence

from suffice_analysis.evaluation.summary import Summary
from suffice_engine.calibration.savings import Estimate

COLUMNS = (
    "policy",
    "problems",
    "stopped",
    "tokens / baseline",
    "correct",
    "baseline correct",
    "regressed",
    "improved",
    "changed",
)
_PARTIAL_NOTE = (
    "A partial row covers only the traces that can be replayed. They are not a random sample, "
    "so its figures can be biased in either direction."
)


def format_interval(estimate: Estimate, digits: int = 2) -> str:
    return f"{estimate.value:.{digits}f} [{estimate.low:.{digits}f}, {estimate.high:.{digits}f}]"


def format_summary_row(summary: Summary, allows_partial: bool = False) -> list[str]:
    """Return one cell per column.

    If a trace is missing, the figures of the rest are biased. They require `allows_partial`.
    """
    label, replayed_count = summary.arm.label, len(summary.results)
    problem_count = str(replayed_count + summary.missing_counts.total())
    if not replayed_count or (summary.missing_counts and not allows_partial):
        return [label, problem_count, *["-"] * (len(COLUMNS) - 2)]
    if summary.missing_counts:
        label, problem_count = f"{label} (partial)", f"{replayed_count} of {problem_count}"
    grade_counts = (
        summary.correct_count,
        summary.baseline_correct_count,
        summary.regressed_count,
        summary.improved_count,
    )
    incomparable_count = summary.incomparable_count
    changed_suffix = f" ({incomparable_count} incomparable)" if incomparable_count else ""
    return [
        label,
        problem_count,
        str(summary.stopped_count),
        format_interval(summary.estimate_token_ratio()),
        *(str(count) if summary.graded_count else "-" for count in grade_counts),
        f"{summary.changed_count}{changed_suffix}",
    ]


def format_missing_notes(summaries: Sequence[Summary], allows_partial: bool = False) -> list[str]:
    notes = [
        f"{summary.arm.label}: {count} traces are missing {description}; run `suffice record`."
        for summary in summaries
        for description, count in summary.missing_counts.items()
    ]
    if allows_partial and any(summary.missing_counts and summary.results for summary in summaries):
        notes.append(_PARTIAL_NOTE)
    return notes


def format_anchoring_notes(summaries: Sequence[Summary]) -> list[str]:
    template = (
        "{}: {} runs continued reasoning after an incorrect forced answer; "
        "{} ended on that answer, as did {} of their baselines."
    )
    return [
        template.format(summary.arm.label, *summary.count_anchoring())
        for summary in summaries
        if not summary.missing_counts and any(result.inline_records for result in summary.results)
    ]


def format_summaries(title: str, summaries: Sequence[Summary], allows_partial: bool = False) -> str:
    rows = [format_summary_row(summary, allows_partial) for summary in summaries]
    notes = [*format_missing_notes(summaries, allows_partial), *format_anchoring_notes(summaries)]
    return "\n".join([title, format_table([COLUMNS, *rows]), *notes])


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows)
