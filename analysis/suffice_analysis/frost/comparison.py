"""Grades or inspects several models on the same problems, with one model in memory at a time."""

import gc
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from suffice_analysis.datasets.problems import Problem
from suffice_analysis.evaluation.table import format_interval, format_table
from suffice_analysis.frost.generation import generate_responses
from suffice_analysis.frost.inspection import OutlierMetrics, compute_outlier_metrics
from suffice_analysis.frost.variants import ModelVariant, load_variant
from suffice_analysis.models import prepare_for_inference
from suffice_analysis.recording.store import SamplingSettings
from suffice_engine.calibration.savings import compute_wilson_interval
from suffice_engine.core.reasoning_format import (
    HARMONY_DELIMITERS,
    ReasoningDelimiters,
    TokenizerAdapter,
)
from suffice_engine.core.tokenizer_adapter import (
    create_tokenizer_adapter,
    detect_single_token_adapter,
)
from suffice_engine.errors import SufficeError

_GRADE_COLUMNS = ("model", "attention", "correct", "accuracy", "mean tokens", "unfinished")
_INSPECT_COLUMNS = ("model", "attention", "traces", "infinity norm", "kurtosis", "sentence entropy")


def grade_models(
    model_names: Sequence[str], problems: Sequence[Problem], settings: SamplingSettings
) -> str:
    """Return a table of each model's accuracy and response length."""
    rows: list[Sequence[str]] = [_GRADE_COLUMNS]
    for name in model_names:
        variant = _load_for_inference(name)
        responses = generate_responses(variant, problems, settings)
        grades = [response.correct for response in responses if response.correct is not None]
        cells = (
            f"{sum(grades)}/{len(grades)}",
            format_interval(compute_wilson_interval(sum(grades), len(grades))) if grades else "-",
            f"{fmean(len(response.output_ids) for response in responses):.0f}",
            str(sum(not response.finished for response in responses)),
        )
        rows.append((name, variant.attention, *cells))
        del variant
    return format_table(rows)


def inspect_models(
    model_names: Sequence[str],
    problems: Sequence[Problem],
    settings: SamplingSettings,
    plot_path: Path,
) -> str:
    """Return a table of each model's outlier metrics, and plot its attention to `plot_path`."""
    if plot_path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SufficeError(f"--output {plot_path} must end in .png, .svg or .pdf")
    rows: list[Sequence[str]] = [_INSPECT_COLUMNS]
    first_trace_metrics = {}
    for name in model_names:
        variant = _load_for_inference(name)
        tokenizer_adapter = _create_adapter(variant)
        traces = [
            metrics
            for response in generate_responses(variant, problems, settings)
            if (metrics := compute_outlier_metrics(variant, tokenizer_adapter, response))
        ]
        if not traces:
            raise SufficeError(f"{name} generated no reasoning for any of the problems")
        cells = (
            f"{max(metrics.infinity_norm for metrics in traces):.2f}",
            f"{fmean(metrics.kurtosis for metrics in traces):.2f}",
            f"{fmean(metrics.sentence_entropy for metrics in traces):.2f}",
        )
        rows.append((name, variant.attention, str(len(traces)), *cells))
        first_trace_metrics[name] = traces[0]
        del variant
    _plot_sentence_attention(first_trace_metrics, plot_path)
    return format_table(rows)


def _load_for_inference(name: str) -> ModelVariant:
    gc.collect()  # Frees the previous model, whose modules form reference cycles.
    variant = load_variant(name)
    prepare_for_inference(variant.model)
    return variant


def _create_adapter(variant: ModelVariant) -> TokenizerAdapter:
    if tokenizer_adapter := detect_single_token_adapter(variant.tokenizer):
        return tokenizer_adapter
    uses_harmony = variant.model.config.model_type == "gpt_oss"
    delimiters = HARMONY_DELIMITERS if uses_harmony else ReasoningDelimiters()
    return create_tokenizer_adapter(delimiters, variant.tokenizer)


def _plot_sentence_attention(metrics_by_model: Mapping[str, OutlierMetrics], path: Path) -> None:
    """Save one row of bar charts per model, for its first, middle and last layer."""
    figure = Figure(figsize=(10, 2.4 * len(metrics_by_model)), layout="constrained")
    grid = figure.subplots(len(metrics_by_model), 3, squeeze=False)
    for row, (name, metrics) in zip(grid, metrics_by_model.items(), strict=True):
        last_layer = len(metrics.sentence_attention) - 1
        for axes, layer in zip(row, (0, last_layer // 2, last_layer), strict=True):
            weights = metrics.sentence_attention[layer]
            axes.bar(range(1, len(weights) + 1), weights)
            axes.set_title(f"{Path(name).name}, layer {layer}", fontsize=10, parse_math=False)
            axes.set_xlabel("sentence")
        row[0].set_ylabel("attention from end delimiter")
    figure.savefig(path)
