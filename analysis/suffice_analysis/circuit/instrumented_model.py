"""A transformers model with hooks for logit attribution, ablation and activation patching."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import cross_entropy
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache, PreTrainedModel

from suffice_engine.circuit.attribution import (
    SUPPORTED_MODEL_TYPES,
    LogitAttributionHooks,
    find_decoder,
    get_mlp,
)
from suffice_engine.circuit.token_forcing import compute_stop_margin
from suffice_engine.errors import SufficeError

_LOGIT_CHUNK_SIZE = 256
"""The maximum number of positions whose logits are in memory at once."""


class Attributions(NamedTuple):
    """Contributions to the logit of the end delimiter. The lists are indexed by layer."""

    embedding: float
    attention: list[float]
    mlp: list[float]


class InstrumentedModel:
    def __init__(self, model: PreTrainedModel, end_token_id: int, max_token_count: int) -> None:
        """`max_token_count` is the maximum number of tokens in one forward pass."""
        if (model_type := model.config.model_type) not in SUPPORTED_MODEL_TYPES:
            raise SufficeError(
                f"logit attribution does not support the model type {model_type!r}; "
                f"supported types: {', '.join(SUPPORTED_MODEL_TYPES)}"
            )
        self._device = model.device
        self._end_token_id = end_token_id
        self._decoder = find_decoder(model)
        self._lm_head = model.get_output_embeddings()
        self._mlps = [get_mlp(layer) for layer in self._decoder.layers]
        attentions = [layer.get_submodule("self_attn") for layer in self._decoder.layers]
        self._attribution_hooks = LogitAttributionHooks(
            self._decoder,
            [model.get_input_embeddings(), *attentions, *self._mlps],
            self._lm_head.weight[end_token_id],
            model.config.rms_norm_eps,
            max_token_count,
        )

    def compute_hidden_states(
        self, tokens: Sequence[int], cache: DynamicCache | None = None
    ) -> Tensor:
        """Return the final hidden states of `tokens`, which are appended to `cache` if given."""
        input_ids = torch.tensor([tokens], device=self._device)
        return self._decoder(input_ids, past_key_values=cache, use_cache=cache is not None)[0][0]

    def compute_fork_margin(
        self, cache: DynamicCache, prefix_length: int, tokens: Sequence[int]
    ) -> float:
        """Return the stop margin after the first `prefix_length` tokens of `cache` and `tokens`."""
        forked_cache = DynamicCache()
        for index, layer in enumerate(cache.layers):
            forked_cache.update(
                layer.keys[:, :, :prefix_length], layer.values[:, :, :prefix_length], index
            )
        return self.compute_margins(self.compute_hidden_states(tokens, forked_cache)[-1:])[0]

    def read_attributions(self, position: int) -> Attributions:
        """Return the attributions at `position` of the most recent forward pass."""
        index = torch.tensor(position, device=self._device)
        embedding, *layer_values = self._attribution_hooks.read_attributions(index).tolist()
        layer_count = len(self._mlps)
        return Attributions(embedding, layer_values[:layer_count], layer_values[layer_count:])

    def compute_end_logit(self, hidden_state: Tensor) -> float:
        return self._lm_head(hidden_state[None])[0, self._end_token_id].item()

    def compute_margins(self, hidden_states: Tensor) -> list[float]:
        """Return the stop margin for each row of `hidden_states`."""
        margins = [
            compute_stop_margin(self._lm_head(chunk), self._end_token_id)
            for chunk in torch.split(hidden_states, _LOGIT_CHUNK_SIZE)
        ]
        return torch.cat(margins).tolist()

    def compute_perplexity(self, hidden_states: Tensor, targets: Sequence[int]) -> float:
        """Return the perplexity of `targets`, where `hidden_states[i]` predicts `targets[i]`."""
        state_chunks = torch.split(hidden_states, _LOGIT_CHUNK_SIZE)
        target_chunks = torch.split(torch.tensor(targets, device=self._device), _LOGIT_CHUNK_SIZE)
        losses = [
            cross_entropy(self._lm_head(state_chunk).float(), target_chunk, reduction="none")
            for state_chunk, target_chunk in zip(state_chunks, target_chunks, strict=True)
        ]
        return torch.cat(losses).mean().exp().item()

    @contextmanager
    def ablate_mlps(self, layers: Sequence[int], positions: Sequence[int]) -> Iterator[None]:
        """Set the MLP output of `layers` to zero at `positions` while the context is active."""
        index = torch.tensor(positions, device=self._device)

        def zero_output(module: Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return output.index_fill(1, index, 0)

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(self._mlps[layer].register_forward_hook(zero_output))
            yield

    def transform_residual(
        self, layer: int, transform: Callable[[Tensor], Tensor]
    ) -> RemovableHandle:
        """Return a context in which `transform` is applied to the residual input of `layer`."""
        return self._decoder.layers[layer].register_forward_pre_hook(
            lambda module, inputs: (transform(inputs[0]).to(inputs[0].dtype), *inputs[1:])
        )

    @contextmanager
    def capture_residuals(self, positions: Sequence[int]) -> Iterator[list[Tensor]]:
        """Yield a list that receives the residual input of each layer at `positions`."""
        residuals: list[Tensor] = []

        def capture_residual(residual: Tensor) -> Tensor:
            residuals.append(residual[0, list(positions)].float())
            return residual

        with ExitStack() as hooks:
            for layer in range(len(self._mlps)):
                hooks.enter_context(self.transform_residual(layer, capture_residual))
            yield residuals
