"""Writes small randomly initialized models for the circuit tests."""

from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.support.checkpoint import write_checkpoint, write_weights

MOE_SETTINGS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}

_TOKEN_BIASES = {
    ".\n\n": 0.9,
    "}": 1.1,
    "{": -4,
    "</think>": -2,
    "<|im_end|>": -4,
    "<tool_call>": -4,
}


def write_biased_model(directory, model_type):
    """Write a model that often ends a paragraph or a box but never its reasoning.

    Return its tokenizer.
    """
    write_weights(write_checkpoint(directory, "r1"), model_type, **MOE_SETTINGS)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    weights = load_file(directory / "model.safetensors")
    # Dimension 0 of the residual stream is nearly constant, so column 0 of the head is a bias.
    weights["model.embed_tokens.weight"] *= 12
    weights["model.embed_tokens.weight"][:, 0] = 16
    weights["model.norm.weight"][0] = 1
    if model_type == "qwen3_moe":  # Its random rows would outweigh the biases.
        weights["lm_head.weight"][tokenizer.encode(".\n\n}")] = 0
    for text, bias in _TOKEN_BIASES.items():
        weights["lm_head.weight"][tokenizer.encode(text), 0] = bias
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return tokenizer
