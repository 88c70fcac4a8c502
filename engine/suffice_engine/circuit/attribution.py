"""Attributes the end delimiter's logit to the modules of a vLLM or transformers decoder."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

SUPPORTED_MODEL_TYPES = (
    "llama", "ministral", "mistral", "mixtral", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe",
    "smollm3",
)  # fmt: skip
"""Model types that add MLP outputs directly to the residual stream, before a standard RMSNorm."""

_UNWRITTEN_SENTINEL = -123456.0


def find_decoder(model: Module) -> Any:
    """Return the submodule of `model` that has `layers` and the final `norm`.

    Its class depends on the architecture and the library, so it has no static type.
    """
    return next(
        module
        for module in model.modules()
        if hasattr(module, "layers") and hasattr(module, "norm")
    )


def get_mlp(layer: Module) -> Module:
    """Return the dense or mixture-of-experts MLP of a decoder `layer`."""
    return layer.get_submodule("mlp" if hasattr(layer, "mlp") else "block_sparse_moe")


class LogitAttributionHooks:
    """Forward hooks that record each module's contribution to the end delimiter's logit.

    The final norm is linear for a fixed scale, so the contributions of all modules sum to the
    logit. The hooks write in place to preallocated buffers, so they can be compiled and replayed
    in a CUDA graph.
    """

    def __init__(
        self,
        decoder: Module,
        modules: Sequence[Module],
        unembedding_row: Tensor,
        norm_epsilon: float,
        max_token_count: int,
    ) -> None:
        """Register hooks on `modules` and on the final norm of `decoder`.

        `unembedding_row` is the LM head's row for the end delimiter. `max_token_count` is the
        maximum number of tokens in one forward pass.
        """
        norm = decoder.get_submodule("norm")
        norm_weight = norm.get_parameter("weight")
        self._logit_direction = unembedding_row.detach().float() * norm_weight.detach().float()
        self._norm_epsilon = norm_epsilon
        self._norm_scales = self._logit_direction.new_empty(max_token_count)
        self._projections = [self._logit_direction.new_empty(max_token_count) for _ in modules]
        self.clear_buffers()
        norm.register_forward_pre_hook(self._record_norm_scale)
        for module, buffer in zip(modules, self._projections, strict=True):
            module.register_forward_hook(partial(self._record_projection, buffer))

    def read_attributions(self, positions: Tensor) -> Tensor:
        """Return the attributions, [positions, modules], for the most recent forward pass."""
        projections = torch.stack([buffer[positions] for buffer in self._projections], -1)
        return projections * self._norm_scales[positions].unsqueeze(-1)

    def clear_buffers(self) -> None:
        for buffer in (self._norm_scales, *self._projections):
            buffer.fill_(_UNWRITTEN_SENTINEL)

    def are_buffers_written(self) -> bool:
        """Return True if every hook has run since `clear_buffers`."""
        buffers = (self._norm_scales, *self._projections)
        return all(buffer[0] != _UNWRITTEN_SENTINEL for buffer in buffers)

    def _record_projection(
        self,
        buffer: Tensor,
        module: Module,
        inputs: tuple[Tensor, ...],
        output: Tensor | tuple[Tensor, ...],
    ) -> None:
        rows = (output[0] if isinstance(output, tuple) else output).flatten(0, -2)
        buffer[: rows.shape[0]].copy_((rows.float() * self._logit_direction).sum(-1))

    def _record_norm_scale(self, module: Module, inputs: tuple[Tensor, ...]) -> None:
        # vLLM's native models pass the last MLP output and the residual as separate arguments.
        residual = inputs[0].float() if len(inputs) == 1 else inputs[0].float() + inputs[1]
        rows = residual.flatten(0, -2)
        scales = (rows.square().mean(-1) + self._norm_epsilon).rsqrt()
        self._norm_scales[: rows.shape[0]].copy_(scales)
