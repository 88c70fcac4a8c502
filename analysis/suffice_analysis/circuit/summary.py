"""Tabulates the results of the experiments next to the published results, which are for Qwen3."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median

from suffice_analysis.circuit.findings import (
    STEERING_COEFFICIENTS,
    AblationCondition,
    Findings,
    InterventionCondition,
    SpliceCondition,
    TraceResult,
)
from suffice_analysis.evaluation.table import format_interval
from suffice_engine.calibration.savings import compute_wilson_interval

type SummaryRow = tuple[str, str, str, str]

COLUMNS: SummaryRow = ("measure", "traces", "measured", "published")

SPLICE_LABELS = {
    SpliceCondition.TRACE_ANSWER: "the trace's answer",
    SpliceCondition.PERTURBED_ANSWER: "a perturbed answer",
    SpliceCondition.EARLY_TRACE_ANSWER: "the trace's answer before sufficiency",
    SpliceCondition.OTHER_TRACE_ANSWER: "another problem's answer",
    SpliceCondition.NON_ANSWER: "a non-answer",
}
_PUBLISHED_SPLICE_RATES = {
    SpliceCondition.TRACE_ANSWER: "0.94",
    SpliceCondition.PERTURBED_ANSWER: "0.08",
    SpliceCondition.EARLY_TRACE_ANSWER: "0.16",
    SpliceCondition.OTHER_TRACE_ANSWER: "0.19",
    SpliceCondition.NON_ANSWER: "0.00",
}
_PUBLISHED_ABLATION_RATES = {
    AblationCondition.TOP_LAYERS: "never",
    AblationCondition.RANDOM_LAYERS: "-",
}


def build_summary_rows(findings: Findings) -> list[SummaryRow]:
    """Return the rows of the summary table, whose header is COLUMNS."""
    results = list(findings.traces.values())
    return [
        *_summarize_attributions(findings),
        *_summarize_margins(results),
        *_summarize_splices(results),
        *_summarize_ablations(results),
        *_summarize_interventions(results),
    ]


def _summarize_attributions(findings: Findings) -> Iterator[SummaryRow]:
    results, layers = findings.traces.values(), findings.select_circuit_layers()
    mean_attributions = findings.compute_mean_mlp_attributions()
    mean_logit = fmean(result.end_logit for result in results)
    fraction = sum(mean_attributions[layer] for layer in layers) / mean_logit
    max_error = max(
        abs(
            result.embedding_attribution
            + sum(result.attention_attributions)
            + sum(result.mlp_attributions)
            - result.end_logit
        )
        for result in results
    )
    trace_count, layer_list = str(len(results)), ", ".join(map(str, layers))
    yield f"fraction of the logit from MLPs {layer_list}", trace_count, f"{fraction:.2f}", "most"
    yield "maximum error of the attribution sum", trace_count, f"{max_error:.2f}", "-"


def _summarize_margins(results: Sequence[TraceResult]) -> Iterator[SummaryRow]:
    inner_margin = median(
        margin for result in results for _, margin in result.sentence_margins[:-1]
    )
    end_margin = median(result.sentence_margins[-1][1] for result in results)
    trace_count = str(len(results))
    yield "median stop margin during reasoning", trace_count, f"{inner_margin:.1f}", "far below 0"
    yield "median stop margin at the end of reasoning", trace_count, f"{end_margin:.1f}", "above 0"


def _summarize_splices(results: Sequence[TraceResult]) -> Iterator[SummaryRow]:
    for condition, published_rate in _PUBLISHED_SPLICE_RATES.items():
        margins = [
            result.splice_margins[condition]
            for result in results
            if condition in result.splice_margins
        ]
        yield _build_rate_row(f"after {SPLICE_LABELS[condition]}", margins, published_rate)


def _summarize_ablations(results: Sequence[TraceResult]) -> Iterator[SummaryRow]:
    ablations = [result.ablation_results for result in results]
    for condition, published_rate in _PUBLISHED_ABLATION_RATES.items():
        margins = [ablation[condition][0] for ablation in ablations]
        perplexity_ratio = fmean(
            ablation[condition][1] / ablation[AblationCondition.CONTROL][1]
            for ablation in ablations
        )
        yield _build_rate_row(f"with four {condition} MLPs ablated", margins, published_rate)
        label = f"perplexity ratio with four {condition} MLPs ablated"
        yield label, str(len(results)), f"{perplexity_ratio:.2f}", "about 1"


def _summarize_interventions(results: Sequence[TraceResult]) -> Iterator[SummaryRow]:
    control, patched = InterventionCondition.CONTROL, InterventionCondition.PATCHED
    all_margins = [result.intervention_margins for result in results]
    yield _build_rate_row("when patched", [margins[patched] for margins in all_margins], "0.99")
    for condition in STEERING_COEFFICIENTS:
        # The first trace has no steering vector.
        if steered := [margins for margins in all_margins if condition in margins]:
            steering_gain = sum(margins[condition] - margins[control] for margins in steered)
            patching_gain = sum(margins[patched] - margins[control] for margins in steered)
            steered_margins = [margins[condition] for margins in steered]
            yield _build_rate_row(f"when {condition}", steered_margins, "0")
            label = f"margin gain when {condition}, relative to patching"
            yield label, str(len(steered)), f"{steering_gain / patching_gain:.2f}", "0.20"


def _build_rate_row(label: str, margins: Sequence[float], published_rate: str) -> SummaryRow:
    """Return a row with the fraction of `margins` that are above 0, and its interval."""
    rate = "-"
    if margins:
        positive_count = sum(margin > 0 for margin in margins)
        rate = format_interval(compute_wilson_interval(positive_count, len(margins)))
    return f"firing rate {label}", str(len(margins)), rate, published_rate
