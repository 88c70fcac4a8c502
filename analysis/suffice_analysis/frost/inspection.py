"""Computes FROST's activation outlier metrics for one response."""

from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import Module

from suffice_analysis.frost.generation import Response
from suffice_analysis.frost.variants import ModelVariant, register_eager_variant
from suffice_engine.circuit.attribution import find_decoder
from suffice_engine.core.prompt_state import detect_initial_phase
from suffice_engine.core.reasoning_format import TokenizerAdapter
from suffice_engine.core.scanner import Boundary, Phase, Scanner

_LOGIT_CHUNK_TOKENS = 256


@dataclass(frozen=True)
class OutlierMetrics:
    infinity_norm: float
    """The largest magnitude in the output of any attention module."""
    kurtosis: float
    """The kurtosis of an attention module's output, averaged over layers."""
    sentence_entropy: float
    """The mean next-token entropy of a sentence, averaged over sentences."""
    sentence_attention: list[list[float]]
    """[layer][sentence]: attention weight from the end delimiter, averaged over heads."""


@torch.inference_mode()
def compute_outlier_metrics(
    variant: ModelVariant, tokenizer_adapter: TokenizerAdapter, response: Response
) -> OutlierMetrics | None:
    """Return the metrics for the reasoning of `response`, or None if it has no reasoning."""
    segmentation = _segment_reasoning(tokenizer_adapter, response)
    if segmentation is None:
        return None
    reasoning_ids, sentence_spans = segmentation
    prompt_length, model = len(response.prompt_ids), variant.model
    input_ids = torch.tensor([response.prompt_ids + reasoning_ids], device=model.device)
    infinity_norms: list[float] = []
    kurtoses: list[float] = []
    attention_rows: list[Tensor] = []

    def record_output(module: Module, inputs: object, outputs: tuple[Tensor, Tensor]) -> None:
        hidden_states, weights = outputs[:2]
        if hidden_states.shape[1] > 1:  # The prefill.
            values = hidden_states.float()
            centered = values - values.mean()
            infinity_norms.append(values.abs().max().item())
            kurtoses.append((centered.pow(4).mean() / centered.square().mean().square()).item())
        else:  # The end delimiter. A sliding-window layer returns weights for its last keys only.
            row = weights[0, :, 0].float().mean(0)
            row = torch.nn.functional.pad(row, (input_ids.shape[1] - len(row), 0))
            attention_rows.append(row[prompt_length:])

    decoder = find_decoder(model)
    with ExitStack() as stack:
        for layer in decoder.layers:
            stack.enter_context(layer.self_attn.register_forward_hook(record_output))
        prefill = decoder(input_ids[:, :-1], use_cache=True)
        stack.callback(model.set_attn_implementation, model.config._attn_implementation)
        model.set_attn_implementation(register_eager_variant(variant.attention))
        decoder(input_ids[:, -1:], past_key_values=prefill.past_key_values)

    hidden_states = prefill.last_hidden_state[0, prompt_length - 1 :]
    entropies = _compute_entropies(model.get_output_embeddings(), hidden_states)
    return OutlierMetrics(
        infinity_norm=max(infinity_norms),
        kurtosis=fmean(kurtoses),
        sentence_entropy=fmean(entropies[span].mean().item() for span in sentence_spans),
        sentence_attention=[
            [row[span].sum().item() for span in sentence_spans] for row in attention_rows
        ],
    )


def _segment_reasoning(
    tokenizer_adapter: TokenizerAdapter, response: Response
) -> tuple[list[int], list[slice]] | None:
    """Return the output IDs through the end delimiter and their sentence spans, or None.

    The end delimiter is appended if the reasoning was truncated. None means no reasoning.
    """
    scanner = Scanner(
        tokenizer_adapter.delimiters,
        tokenizer_adapter.token_texts,
        detect_initial_phase(response.prompt_ids, tokenizer_adapter),
    )
    token_ids = []
    for token_id in response.output_ids:
        previous_phase = scanner.phase
        scanner.scan([token_id])
        token_ids.append(token_id)
        if previous_phase is Phase.REASONING and scanner.phase is Phase.WAITING:
            break
    else:
        token_ids += tokenizer_adapter.encode(tokenizer_adapter.delimiters.end)
    if not scanner.reasoning_token_count:
        return None
    sentence_starts = (
        point.position
        for point in scanner.points
        if point.boundary >= Boundary.SENTENCE and point.position > 2
    )
    boundaries = sorted({0, *sentence_starts, len(token_ids) - 1})
    return token_ids, [slice(start, end) for start, end in pairwise(boundaries)]


def _compute_entropies(lm_head: Module, hidden_states: Tensor) -> Tensor:
    """Return the next-token entropy at each position, in chunks to bound the logits' memory."""
    chunks = torch.split(hidden_states, _LOGIT_CHUNK_TOKENS)
    return torch.cat(
        [torch.special.entr(lm_head(chunk).float().softmax(-1)).sum(-1) for chunk in chunks]
    )
