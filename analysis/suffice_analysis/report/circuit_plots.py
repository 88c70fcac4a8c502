"""Plots the results of the circuit experiments."""

from collections import defaultdict
from collections.abc import Iterable

from suffice_analysis.circuit.findings import Findings
from suffice_analysis.circuit.summary import SPLICE_LABELS
from suffice_analysis.report.plots import COLORS, create_figure, render_svg

_MARGIN_LABEL = "stop margin"
_BAR_WIDTH = 0.4


def render_figures(findings: Findings) -> dict[str, str]:
    """Return one SVG figure for each experiment, keyed by title."""
    results = findings.traces.values()
    return {
        "Attribution of the end delimiter's logit": _plot_attributions(findings),
        "Stop margin during reasoning": _plot_sentence_margins(findings),
        "Stop margin after an inserted sentence": _plot_margins_by_condition(
            (SPLICE_LABELS[condition], margin)
            for result in results
            for condition, margin in result.splice_margins.items()
        ),
        "Stop margin at the end of reasoning, by ablated MLPs": _plot_margins_by_condition(
            (condition.value, margin)
            for result in results
            for condition, (margin, _) in result.ablation_results.items()
        ),
        "Stop margin under activation patching and steering": _plot_margins_by_condition(
            (condition.value, margin)
            for result in results
            for condition, margin in result.intervention_margins.items()
        ),
    }


def _plot_attributions(findings: Findings) -> str:
    figure, axes = create_figure(2.6, "layer", "mean logit attribution")
    series = (
        ("attention", findings.compute_mean_attention_attributions(), -1, COLORS["policy"]),
        ("MLP", findings.compute_mean_mlp_attributions(), 1, COLORS["auto"]),
    )
    for label, attributions, offset_sign, color in series:
        centers = [layer + offset_sign * _BAR_WIDTH / 2 for layer in range(len(attributions))]
        axes.bar(centers, attributions, _BAR_WIDTH, color=color, label=label)
    axes.legend(frameon=False)
    return render_svg(figure)


def _plot_sentence_margins(findings: Findings) -> str:
    figure, axes = create_figure(2.6, "fraction of the reasoning", _MARGIN_LABEL)
    for result in findings.traces.values():
        fractions, margins = zip(*result.sentence_margins, strict=True)
        axes.plot(fractions, margins, color=COLORS["auto"], alpha=0.4, lw=1)
    axes.axhline(0, color=COLORS["baseline"], lw=1)
    return render_svg(figure)


def _plot_margins_by_condition(labeled_margins: Iterable[tuple[str, float]]) -> str:
    """Return a strip plot of (condition label, stop margin) pairs, with one row per condition."""
    margins_by_label = defaultdict(list)
    for label, margin in labeled_margins:
        margins_by_label[label].append(margin)
    figure, axes = create_figure(0.9 + 0.35 * len(margins_by_label), _MARGIN_LABEL, "")
    for label, margins in margins_by_label.items():
        axes.plot(margins, [label] * len(margins), "o", color=COLORS["auto"], alpha=0.4)
    axes.axvline(0, color=COLORS["baseline"], lw=1)
    axes.invert_yaxis()
    return render_svg(figure)
