"""Builds a TokenizerAdapter from a Hugging Face or vLLM tokenizer."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

from suffice_engine.core.reasoning_format import ReasoningDelimiters, TokenizerAdapter


class Tokenizer(Protocol):
    @property
    def all_special_ids(self) -> list[int]: ...

    def get_vocab(self) -> dict[str, int]: ...

    def get_added_vocab(self) -> dict[str, int]: ...

    def encode(self, text: str, /, *, add_special_tokens: bool) -> list[int]: ...

    def decode(self, tokens: list[int], /, *, skip_special_tokens: bool) -> str: ...


class _TokenTextCache(dict[int, str]):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Tokens are decoded after a prefix token, because SentencePiece drops a leading space.
        self._prefix_token = tokenizer.encode("a", add_special_tokens=False)[-1]
        self._prefix_length = len(tokenizer.decode([self._prefix_token], skip_special_tokens=False))

    def __missing__(self, token: int) -> str:
        text = self._tokenizer.decode([self._prefix_token, token], skip_special_tokens=False)
        self[token] = token_text = text[self._prefix_length :]
        return token_text


def create_tokenizer_adapter(
    delimiters: ReasoningDelimiters, tokenizer: Tokenizer, needs_instruction: bool = False
) -> TokenizerAdapter:
    vocabulary = tokenizer.get_vocab()
    start_token, end_token = vocabulary.get(delimiters.start), vocabulary.get(delimiters.end)

    def encode_text(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False) if text else []

    @lru_cache(256)
    def encode(text: str) -> tuple[int, ...]:
        if text == delimiters.start and start_token is not None:
            return (start_token,)
        prefix, delimiter, suffix = text.partition(delimiters.end)
        if not delimiter or end_token is None:
            return tuple(encode_text(text))
        # Some tokenizers never parse a control token from text, so it is inserted by id.
        return (*encode_text(prefix), end_token, *encode_text(suffix))

    def decode(tokens: Sequence[int]) -> str:
        return tokenizer.decode(list(tokens), skip_special_tokens=False)

    token_texts = _TokenTextCache(tokenizer)
    # DeepSeek's role tokens are added tokens that are not marked as special.
    added_tokens = (token for text, token in tokenizer.get_added_vocab().items() if text[0] in "<[")
    delimiter_text = delimiters.start + delimiters.end + delimiters.call_start + delimiters.call_end
    if not delimiters.is_harmony:  # Harmony's answer prefix starts a turn.
        delimiter_text += delimiters.answer_prefix + delimiters.answer_suffix
    turn_boundary_tokens = frozenset(
        token
        for token in (*tokenizer.all_special_ids, *added_tokens)
        if token_texts[token] not in delimiter_text
    )
    return TokenizerAdapter(
        delimiters, token_texts, encode, decode, turn_boundary_tokens, needs_instruction
    )


def detect_single_token_adapter(tokenizer: Tokenizer) -> TokenizerAdapter | None:
    """Detect the delimiters without a reasoning parser. Return None unless each is one token."""
    vocabulary = tokenizer.get_vocab()
    for delimiters in (ReasoningDelimiters("[THINK]", "[/THINK]"), ReasoningDelimiters()):
        if delimiters.start in vocabulary and delimiters.end in vocabulary:
            return create_tokenizer_adapter(delimiters, tokenizer)
    return None
