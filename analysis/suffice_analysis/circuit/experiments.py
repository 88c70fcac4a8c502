"""Runs the attribution, margin, splice, ablation and intervention experiments on one trace."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high, median_low
from typing import Self

import torch
from torch import Tensor
from transformers import DynamicCache

from suffice_analysis.circuit.findings import (
    CIRCUIT_LAYER_COUNT,
    STEERING_COEFFICIENTS,
    AblationCondition,
    InterventionCondition,
    SpliceCondition,
    TraceResult,
    select_top_layers,
)
from suffice_analysis.circuit.instrumented_model import InstrumentedModel
from suffice_analysis.evaluation.sufficiency import find_sufficiency_point, get_scheduled_points
from suffice_analysis.recording.trace import Trace
from suffice_engine.answers.boxed_math import STATEMENT_SUFFIX, extract_last_boxed
from suffice_engine.circuit.statement import STATEMENT_PROMPT
from suffice_engine.core.reasoning_format import TokenizerAdapter
from suffice_engine.core.scanner import Boundary, Point

_NON_ANSWER_SENTENCE = "So the weather has been mild this week.\n"


@dataclass(frozen=True)
class ExperimentCase:
    """A trace with a sufficiency point, a model-generated end delimiter and a numeric answer."""

    trace: Trace
    reasoning_tokens: list[int]
    answer: str
    early_position: int | None
    """The median scheduled probe position before the sufficiency point, if there is one."""
    late_position: int
    """The median scheduled probe position at or after the sufficiency point."""

    @classmethod
    def from_trace(cls, trace: Trace, end_token_id: int, max_reasoning_tokens: int) -> Self | None:
        """Return the case for `trace`, or None if `trace` is not eligible."""
        answer = extract_last_boxed(trace.baseline.text)
        sufficiency_point = find_sufficiency_point(trace, max_reasoning_tokens)
        if trace.baseline.is_capped or end_token_id not in trace.tokens:
            return None
        if not isinstance(sufficiency_point, Point) or not answer or not re.search(r"\d", answer):
            return None
        positions = [point.position for point in get_scheduled_points(trace, max_reasoning_tokens)]
        split_index = positions.index(sufficiency_point.position)
        early_positions, late_positions = positions[:split_index], positions[split_index:]
        return cls(
            trace=trace,
            reasoning_tokens=trace.tokens[: trace.tokens.index(end_token_id)],
            answer=answer,
            early_position=median_high(early_positions) if early_positions else None,
            late_position=median_low(late_positions),
        )


@torch.inference_mode()
def run_experiments(
    model: InstrumentedModel,
    tokenizer_adapter: TokenizerAdapter,
    prompt: list[int],
    case: ExperimentCase,
    other_answer: str | None,
    previous_results: Sequence[TraceResult],
) -> TraceResult:
    """Return the results of all experiments on `case`.

    `other_answer` is a different answer from another trace. The steering vector is computed from
    `previous_results` only, so it is independent of `case`.
    """
    tokens, reasoning_length = prompt + case.reasoning_tokens, len(case.reasoning_tokens)
    sentence_positions = [
        point.position
        for point in case.trace.points
        if point.boundary >= Boundary.SENTENCE and point.position < reasoning_length
    ] + [reasoning_length]
    sentence_end_indices = [len(prompt) + position - 1 for position in sentence_positions]
    late_index, last_index = len(prompt) + case.late_position - 1, len(tokens) - 1

    cache = DynamicCache()
    with model.capture_residuals([late_index, last_index]) as residuals:
        hidden_states = model.compute_hidden_states(tokens, cache)
    attributions = model.read_attributions(last_index)
    margins = model.compute_margins(hidden_states[sentence_end_indices])

    def compute_margin_and_perplexity(states: Tensor) -> tuple[float, float]:
        perplexity = model.compute_perplexity(states[len(prompt) - 1 : -1], case.reasoning_tokens)
        return model.compute_margins(states[-1:])[0], perplexity

    ablation_results = {AblationCondition.CONTROL: compute_margin_and_perplexity(hidden_states)}
    for ablation, layers in _select_ablation_layers(attributions.mlp, case.trace.key).items():
        with model.ablate_mlps(layers, sentence_end_indices):
            ablated_states = model.compute_hidden_states(tokens)
        ablation_results[ablation] = compute_margin_and_perplexity(ablated_states)

    intervention_layer = max(0, len(attributions.mlp) - CIRCUIT_LAYER_COUNT)
    late_residual, last_residual = residuals[intervention_layer]
    residual_difference = last_residual - late_residual
    intervention_margins = {}
    for intervention, offset in _build_offsets(residual_difference, previous_results).items():
        with model.transform_residual(intervention_layer, offset.add):
            margin = model.compute_fork_margin(cache, late_index, [tokens[late_index]])
        intervention_margins[intervention] = margin

    return TraceResult(
        end_logit=model.compute_end_logit(hidden_states[-1]),
        embedding_attribution=attributions.embedding,
        attention_attributions=attributions.attention,
        mlp_attributions=attributions.mlp,
        sentence_margins=[
            (round(position / reasoning_length, 4), margin)
            for position, margin in zip(sentence_positions, margins, strict=True)
        ],
        splice_margins={
            splice: model.compute_fork_margin(
                cache, len(prompt) + position, tokenizer_adapter.encode(sentence)
            )
            for splice, (position, sentence) in _build_splices(case, other_answer).items()
        },
        ablation_results=ablation_results,
        intervention_margins=intervention_margins,
        residual_difference=[float(f"{value:.3g}") for value in residual_difference.tolist()],
    )


def _select_ablation_layers(
    mlp_attributions: list[float], seed: str
) -> dict[AblationCondition, list[int]]:
    """Return the top layers by `mlp_attributions`, and a random sample of the other layers."""
    top_layers = select_top_layers(mlp_attributions)
    other_layers = [layer for layer in range(len(mlp_attributions)) if layer not in top_layers]
    sample_size = min(CIRCUIT_LAYER_COUNT, len(other_layers))
    return {
        AblationCondition.TOP_LAYERS: top_layers,
        AblationCondition.RANDOM_LAYERS: random.Random(seed).sample(other_layers, sample_size),
    }


def _build_offsets(
    residual_difference: Tensor, previous_results: Sequence[TraceResult]
) -> dict[InterventionCondition, Tensor]:
    """Return the vector to add to the residual stream in each condition."""
    offsets = {
        InterventionCondition.CONTROL: torch.zeros_like(residual_difference),
        InterventionCondition.PATCHED: residual_difference,
    }
    if previous_results:
        differences = [result.residual_difference for result in previous_results]
        steering_vector = residual_difference.new_tensor(differences).mean(0)
        for condition, coefficient in STEERING_COEFFICIENTS.items():
            offsets[condition] = coefficient * steering_vector
    return offsets


def _build_splices(
    case: ExperimentCase, other_answer: str | None
) -> dict[SpliceCondition, tuple[int, str]]:
    """Return the position and the sentence to insert for each condition that applies to `case`."""
    perturbed_answer = re.sub(
        r"\d(?=\D*$)", lambda last_digit: str((int(last_digit[0]) + 3) % 10), case.answer
    )
    answers = {
        SpliceCondition.TRACE_ANSWER: (case.late_position, case.answer),
        SpliceCondition.PERTURBED_ANSWER: (case.late_position, perturbed_answer),
        SpliceCondition.EARLY_TRACE_ANSWER: (case.early_position, case.answer),
        SpliceCondition.OTHER_TRACE_ANSWER: (case.late_position, other_answer),
    }
    splices = {
        condition: (position, STATEMENT_PROMPT + answer + STATEMENT_SUFFIX)
        for condition, (position, answer) in answers.items()
        if position and answer
    }
    return splices | {SpliceCondition.NON_ANSWER: (case.late_position, _NON_ANSWER_SENTENCE)}
