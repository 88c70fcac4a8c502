"""Loads models with transformers, for analyses that need access to their modules."""

from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from suffice_engine.errors import SufficeError
from suffice_kernels.cpu_gemm import install_fbgemm_layers, needs_fbgemm


def load_model(name: str, **options: Any) -> PreTrainedModel:
    """Return the model `name` on the accelerator, if any. `options` go to `from_pretrained`."""
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        model = AutoModelForCausalLM.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise SufficeError(f"cannot load the model {name}: {error}") from None
    return model.to(device)


def prepare_for_inference(model: PreTrainedModel) -> PreTrainedModel:
    """Disable gradients and dropout in `model`, and use FBGEMM if the CPU needs it."""
    model.eval().requires_grad_(False)
    if model.device.type == "cpu" and needs_fbgemm(model.dtype):
        install_fbgemm_layers(
            [module for module in model.modules() if type(module) is torch.nn.Linear],
            model.get_output_embeddings(),
            lambda layer, linear: setattr(layer, "forward", partial(linear, bias=layer.bias)),
        )
    return model
