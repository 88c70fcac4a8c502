"""Server flags and request fields for a tiny model with random weights."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

KV_CACHE_FLAGS = ["--kv-cache-memory-bytes", "200000000"]
SHARED_GPU_FLAGS = ["--gpu-memory-utilization", "0.05"] if torch.cuda.is_available() else []
"""vLLM does not start unless this fraction of the GPU is free, even with a fixed cache size."""
TINY_MODEL_FLAGS = [
    *("--load-format", "dummy", "--max-model-len", "8192"),
    *SHARED_GPU_FLAGS,
    *KV_CACHE_FLAGS,
]
_BANNED_TOKENS = ("<|im_end|>", "<think>", "</think>", "<tool_call>")


def build_budget_fields(checkpoint_directory: Path) -> dict[str, Any]:
    """Return request fields that probe every 32 tokens and end reasoning after 150.

    EOS and the reasoning delimiters are banned, so every response has exactly 600 tokens.
    """
    tokenizer = Tokenizer.from_file(str(checkpoint_directory / "tokenizer.json"))
    return {
        "stop_policy": {"name": "dynasor", "interval": 32, "repeats": 16},
        "thinking_token_budget": 150,
        "max_tokens": 600,
        "logit_bias": dict.fromkeys(map(tokenizer.token_to_id, _BANNED_TOKENS), -100),
    }
