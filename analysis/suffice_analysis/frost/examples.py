"""Loads and tokenizes supervised training examples."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from suffice_analysis.datasets.problems import parse_problem
from suffice_analysis.datasets.prompts import render_prompt
from suffice_analysis.datasets.rows import PROMPT_COLUMNS, load_rows, normalize_row
from suffice_engine.answers.boxed_math import format_boxed
from suffice_engine.core.reasoning_format import ReasoningDelimiters
from suffice_engine.errors import SufficeError

IGNORE_INDEX = -100
"""The label of tokens that are excluded from the loss."""

_CALCULATOR_ANNOTATION = re.compile(r"<<[^<>]*>>")  # As in GSM8K: <<2+2=4>>.


class EncodedExample(NamedTuple):
    token_ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Example:
    """training.pt stores a hash of the `repr`, so renaming the class or a field breaks resuming."""

    messages: list[dict[str, str]]
    completion: str

    def encode(self, tokenizer: PreTrainedTokenizerBase) -> EncodedExample:
        """Return the token IDs of prompt and completion, with labels for the completion only."""
        prompt_ids = render_prompt(tokenizer, self.messages, date.today().isoformat())
        start, end = ReasoningDelimiters.start, ReasoningDelimiters.end
        completion = self.completion
        if tokenizer.decode(prompt_ids[-4:]).rstrip().endswith(start):
            completion = completion.removeprefix(start).lstrip("\n")
        if "[THINK]" in tokenizer.added_tokens_encoder:
            completion = completion.replace(start, "[THINK]").replace(end, "[/THINK]")
        target_ids = tokenizer.encode(completion, add_special_tokens=False)
        target_ids.append(tokenizer.eos_token_id)
        labels = [IGNORE_INDEX] * len(prompt_ids) + target_ids
        return EncodedExample(prompt_ids + target_ids, labels)


def load_examples(source: str) -> list[Example]:
    """Load `source`: a dataset name or a file, optionally followed by `@FROM:TO`."""
    _, rows, row_slice = load_rows(source)
    examples = []
    for location, row in list(rows)[row_slice]:
        try:
            examples.append(_parse_example(normalize_row(row)))
        except ValueError as error:
            raise SufficeError(f"{location}: {error}") from None
    if not examples:
        raise SufficeError(f"{source} contains no examples")
    return examples


def _parse_example(fields: Mapping[str, Any]) -> Example:
    messages, completion = fields.get("messages"), fields.get("completion")
    last_message = messages[-1] if isinstance(messages, list) and messages else None
    if isinstance(last_message, dict) and last_message.get("role") == "assistant":
        if last_message.get("tool_calls"):
            raise ValueError("this command does not support tool_calls")
        completion, history = last_message.get("content"), fields["messages"][:-1]
        unused_columns = (*PROMPT_COLUMNS, "answer", "solution")
        fields = {name: value for name, value in fields.items() if name not in unused_columns}
        fields = {**fields, "messages": history}
    problem = parse_problem("", 0, fields)
    problem.check_text_only()
    solution, separator, _ = str(fields.get("answer", "")).rpartition("####")
    if completion is None and separator:
        reasoning = _CALCULATOR_ANNOTATION.sub("", solution).strip()
        boxed_answer = format_boxed(str(problem.answer))
        completion = f"<think>\n{reasoning}\n</think>\nThe final answer is {boxed_answer}."
    if not isinstance(completion, str) or not completion.strip():
        raise ValueError(
            "no training target: expected `completion`, a final assistant message in `messages`, "
            "or an `answer` with a solution before ####"
        )
    return Example(problem.messages, completion)
