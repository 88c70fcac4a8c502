"""Patches `Attention.__init__` so that vLLM's attention sink kernels compute Softmax₁."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from vllm.model_executor.layers.attention import Attention

from suffice_engine.vllm.patches.base import check_attribute


@contextmanager
def patch_attention_sinks() -> Iterator[None]:
    """Add 1 to the softmax denominator of every Attention layer that is loaded in the context.

    A layer without sinks gets sinks of logit 0. They must be passed to the constructor, which
    selects a backend that supports them. Learned sinks are adjusted on exit, after they are loaded.
    """
    check_attribute(Attention, "__init__", ["self", "num_heads"])
    original_init = Attention.__init__
    learned_sink_layers: list[Attention] = []

    def init_with_sinks(layer: Attention, num_heads: int, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("sinks") is None:
            kwargs["sinks"] = torch.zeros(num_heads)
        else:
            learned_sink_layers.append(layer)
        original_init(layer, num_heads, *args, **kwargs)

    with patch.object(Attention, "__init__", init_with_sinks):
        yield
    for layer in learned_sink_layers:
        sinks = layer.impl.sinks.data
        sinks.copy_(torch.nn.functional.softplus(sinks.float()))  # exp(softplus(s)) = 1 + exp(s)
