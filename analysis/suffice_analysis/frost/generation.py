"""Generates responses with transformers, which supports every attention type."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

import torch
from tqdm import tqdm

from suffice_analysis.datasets.grading import is_correct
from suffice_analysis.datasets.problems import Problem
from suffice_analysis.datasets.prompts import render_prompt
from suffice_analysis.frost.variants import ModelVariant
from suffice_analysis.recording.store import SamplingSettings

_BATCH_SIZE = 32


@dataclass(frozen=True)
class Response:
    prompt_ids: list[int]
    output_ids: list[int]
    finished: bool
    """True if `output_ids` ends with EOS."""
    correct: bool | None
    """None if the problem has no reference answer."""


def generate_responses(
    variant: ModelVariant, problems: Sequence[Problem], settings: SamplingSettings
) -> list[Response]:
    """Return one graded response for each of `problems`."""
    tokenizer, today = variant.tokenizer, date.today().isoformat()
    eos_id = tokenizer.pad_token_id = tokenizer.eos_token_id
    sampling_options = settings.model_dump(include={"temperature", "top_k", "top_p"})
    torch.manual_seed(settings.seed)
    responses = []
    batch_starts = range(0, len(problems), _BATCH_SIZE)
    for start in tqdm(batch_starts, "Generating", unit="batch", leave=False):
        batch = problems[start : start + _BATCH_SIZE]
        prompts = [render_prompt(tokenizer, problem.messages, today) for problem in batch]
        inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        outputs = variant.model.generate(
            **inputs.to(variant.model.device),
            **(sampling_options if settings.temperature else {}),
            do_sample=settings.temperature > 0,
            max_new_tokens=settings.max_reasoning_tokens + settings.max_answer_tokens,
            eos_token_id=eos_id,
            pad_token_id=eos_id,
        )[:, inputs["input_ids"].shape[1] :].tolist()
        for problem, prompt_ids, padded_ids in zip(batch, prompts, outputs, strict=True):
            finished = eos_id in padded_ids
            output_ids = padded_ids[: padded_ids.index(eos_id) + 1] if finished else padded_ids
            text = tokenizer.decode(output_ids, skip_special_tokens=True)
            correct = is_correct(problem.answer, text)
            responses.append(Response(prompt_ids, output_ids, finished, correct))
    return responses
