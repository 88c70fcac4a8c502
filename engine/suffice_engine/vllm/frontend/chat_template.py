"""Inspects which reasoning controls the served chat template reads."""

from dataclasses import dataclass

from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.hf import resolve_chat_template_kwargs
from vllm.tokenizers import TokenizerLike
from vllm.utils.mistral import is_mistral_tokenizer

from suffice_engine.core.template_switch import BOOLEAN_SWITCHES, build_switch_arguments

ENABLING_PARSER_KWARGS = {**dict.fromkeys(BOOLEAN_SWITCHES, True), "reasoning_effort": "high"}
"""The `chat_template_kwargs` under which each of vLLM's parsers extracts reasoning."""


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: TokenizerLike | None
    source: str | None
    """None if prompts are rendered by code, not by Jinja."""

    @classmethod
    def from_tokenizer(cls, tokenizer: TokenizerLike | None, flag: str | None) -> "ChatTemplate":
        """`flag` is the value of `--chat-template`."""
        source = load_chat_template(flag) or getattr(tokenizer, "chat_template", None)
        return cls(tokenizer, source.get("default") if isinstance(source, dict) else source)

    @property
    def accepts_kwargs(self) -> bool:
        """Whether vLLM accepts `chat_template_kwargs` for this tokenizer."""
        return not is_mistral_tokenizer(self.tokenizer)

    @property
    def has_switch(self) -> bool:
        """Whether a template argument can turn reasoning off."""
        return not all(map(self.ignores_variable, build_switch_arguments(self.source, False)))

    def ignores_variable(self, name: str) -> bool:
        """Return True if the template is known not to read `name`."""
        if self.source is None or self.tokenizer is None:
            return False
        return not resolve_chat_template_kwargs(self.tokenizer, self.source, {name: None})
