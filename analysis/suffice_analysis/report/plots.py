"""Renders the report's plots as SVG."""

import io
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from suffice_analysis.evaluation.summary import Summary

COLORS = {"auto": "#0b62c4", "policy": "#c2571a", "budget": "#2b8a3e", "baseline": "#555555"}
"""By arm kind."""
_MARKER_STYLES = "osD^v<>PX*"


def plot_frontier(summaries: Sequence[Summary]) -> str:
    """Plot accuracy against total tokens, with 95% intervals on both axes."""
    is_graded = any(summary.graded_count for summary in summaries)
    y_label = "accuracy" if is_graded else "agreement with the baseline"
    figure, axes = create_figure(4.2, "total tokens / baseline", y_label)
    plotted_kinds: list[str] = []
    for summary in summaries:
        if summary.missing_counts or not (accuracy := summary.estimate_accuracy()):
            continue
        ratio, kind = summary.estimate_token_ratio(), summary.arm.kind
        color = COLORS[kind]
        marker_style = _MARKER_STYLES[plotted_kinds.count(kind) % len(_MARKER_STYLES)]
        plotted_kinds.append(kind)
        axes.plot([ratio.low, ratio.high], [accuracy.value] * 2, color=color, alpha=0.3, lw=1)
        axes.plot([ratio.value] * 2, [accuracy.low, accuracy.high], color=color, alpha=0.3, lw=1)
        label = summary.arm.label[:40].replace("$", r"\$")
        axes.plot(ratio.value, accuracy.value, marker_style, color=color, label=label, zorder=3)
    axes.set_xlim(left=0)
    if plotted_kinds:
        figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    return render_svg(figure)


def plot_sufficiency_histogram(fractions: Sequence[float]) -> str:
    figure, axes = create_figure(2.4, "sufficiency point, as a fraction of the reasoning", "traces")
    axes.hist(fractions, bins=10, range=(0, 1), color=COLORS["auto"], rwidth=0.92)
    axes.locator_params(axis="y", integer=True)
    return render_svg(figure)


def create_figure(height: float, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(9, height), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def render_svg(figure: Figure) -> str:
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "suffice"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
