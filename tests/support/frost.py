"""Helpers for tests of FROST training and serving."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from suffice.main import main
from suffice_analysis.frost.variants import ModelVariant
from suffice_analysis.models import prepare_for_inference


def run_frost_command(*arguments: object) -> None:
    """Run `suffice frost` with `arguments` in this process."""
    main(["frost", *map(str, arguments)])


def write_examples(directory: Path) -> Path:
    """Write four addition problems in GSM8K's format to examples.jsonl, and return its path."""
    rows = [
        {"question": f"{n} and {n}?", "answer": f"Add. It is <<{n}+{n}>>{2 * n}.\n#### {2 * n}"}
        for n in range(4)
    ]
    path = directory / "examples.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@torch.inference_mode()
def compute_logprob_error(variant: ModelVariant, choice: dict[str, Any]) -> float:
    """Return the mean absolute difference between `variant`'s logprobs and those in `choice`.

    `choice` is from a /v1/completions request with `logprobs` and `return_token_ids`.
    """
    prompt_ids: Sequence[int] = choice["prompt_token_ids"]
    output_ids: Sequence[int] = choice["token_ids"]
    model = prepare_for_inference(variant.model)
    logits = model(torch.tensor([[*prompt_ids, *output_ids]], device=model.device)).logits[0]
    logprobs = logits[len(prompt_ids) - 1 : -1].float().log_softmax(-1).cpu()
    expected = logprobs[range(len(output_ids)), output_ids]
    return (expected - torch.tensor(choice["logprobs"]["token_logprobs"])).abs().mean().item()
