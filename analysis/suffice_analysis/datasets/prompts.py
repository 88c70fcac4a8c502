"""Renders prompts that do not depend on the current date."""

import hashlib
from datetime import date
from typing import TYPE_CHECKING, Any

from suffice_engine.core.template_switch import build_switch_arguments

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def build_template_arguments(
    prompt_date: str, enable_reasoning: bool, template_source: str | None = None
) -> dict[str, Any]:
    """Return the chat template arguments that set the reasoning switch, and the date to
    `prompt_date`, in ISO format. Without `template_source`, only boolean switches are set.
    """
    return {
        **build_switch_arguments(template_source, enable_reasoning),
        "strftime_now": date.fromisoformat(prompt_date).strftime,
    }


def render_prompt(
    tokenizer: "PreTrainedTokenizerBase", messages: list[dict[str, Any]], prompt_date: str
) -> list[int]:
    """Return the prompt tokens of text `messages`, with reasoning enabled."""
    return tokenizer.apply_chat_template(
        messages,
        add_generation_prompt=True,
        return_dict=False,
        **build_template_arguments(prompt_date, True, tokenizer.get_chat_template()),
    )


def compute_prompt_digest(prompt: list[int]) -> str:
    return hashlib.sha256(repr(prompt).encode()).hexdigest()[:12]
