"""A probe forces an answer in a fork of the reasoning. An observation is its parsed output."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from suffice_engine.answers.boxed_math import (
    BOX_COMMAND,
    BOX_OPEN,
    MAX_ANSWER_TOKENS,
    STATEMENT_SUFFIX,
    canonicalize_answer,
    find_closing_brace,
    has_words,
)
from suffice_engine.core.reasoning_format import (
    END_PLACEHOLDER,
    ReasoningDelimiters,
    TokenizerAdapter,
)

_MIN_MARGIN = -100.0  # JSON cannot represent negative infinity.
_STOP_TEXTS = {"box": ("}.", "}.\n", "}.\n\n", "}$."), "value": ("}\n\n", "}.\n\n")}
"""By `Probe.until`: texts that never occur inside an answer, so the engine can stop on them."""


def _validate_probe_prompt(prompt: str) -> str:
    if not prompt.endswith(BOX_OPEN):
        raise ValueError(f"the probe prompt must end in {BOX_OPEN}")
    return prompt


ProbePrompt = Annotated[str, Field(max_length=256), AfterValidator(_validate_probe_prompt)]


@dataclass(frozen=True)
class Probe:
    cue: str = f"{END_PLACEHOLDER}\n\nThe final answer is {BOX_OPEN}"
    """The probe prompt, appended to the fork. The answer is the content of its last box."""
    max_tokens: int = MAX_ANSWER_TOKENS
    until: Literal["box", "value", "close", "verdict", "length"] = "box"
    """Decoding ends at the closing brace (`box`), the end delimiter (`close`) or `max_tokens`
    (`length`). `value` ends at the first word, or one token after the box to check for EOS.
    `verdict` forces the end of the sentence and reads the stop margin there."""

    def render_prompt(self, delimiters: ReasoningDelimiters) -> str:
        return self.cue.replace(END_PLACEHOLDER, delimiters.forced_end)


@dataclass(frozen=True)
class Observation:
    position: int
    text: str = ""
    """The text that the model generated after the probe prompt."""
    answer: str | None = None
    """The content of the box, or None if the box was not closed or the probe failed."""
    confidence: float = 0.0
    """The probability of `answer`: the product over its tokens and the closing brace."""
    probabilities: tuple[float, ...] = ()
    closed: bool = False
    """Whether the probe generated the end delimiter."""
    whole: bool = False
    """For a `value` probe: whether EOS directly followed the box, or its answer suffix."""
    cue_tokens: int = 0
    decoded_tokens: int = 0
    failed: bool = False
    margin: float | None = None
    """For a `verdict` probe: the end delimiter's logit minus the highest other logit."""
    circuit: Mapping[str, float] = field(default_factory=dict)
    """For a `verdict` probe: each watched MLP's attribution to that logit, by layer."""

    @property
    def token_count(self) -> int:
        return self.cue_tokens + self.decoded_tokens

    @cached_property
    def canonical_answer(self) -> str | None:
        return canonicalize_answer(self.answer or "") or None


class ProbeOutputParser:
    """Builds the Observation of one probe from its tokens."""

    def __init__(self, probe: Probe, tokenizer_adapter: TokenizerAdapter) -> None:
        self._probe = probe
        self._tokenizer_adapter = tokenizer_adapter
        self._end_delimiter = tokenizer_adapter.delimiters.end
        self._box_prefix = probe.cue[max(probe.cue.rfind(BOX_COMMAND), 0) :]
        self.prompt_tokens = tokenizer_adapter.encode(
            probe.render_prompt(tokenizer_adapter.delimiters)
        )
        is_verdict = probe.until == "verdict"
        stop_texts = (self._end_delimiter,) if is_verdict else _STOP_TEXTS.get(probe.until, ())
        encodings = map(tokenizer_adapter.encode, stop_texts)
        self.stop_tokens = [tokens[0] for tokens in encodings if len(tokens) == 1]
        self.is_complete = False
        self._tokens: list[int] = []
        self._text = ""
        self._answer: str | None = None
        self._is_past_box = False
        self._text_after_box = ""
        self._answer_suffix = tokenizer_adapter.delimiters.answer_suffix.strip()
        self._confidence = 0.0
        self._probabilities: list[float] = []
        self._margin: float | None = None
        self._attributions: Mapping[str, float] = {}

    def add_token(
        self, token: int, logprobs: Mapping[int, float], attributions: Mapping[str, float]
    ) -> None:
        until, token_text = self._probe.until, self._tokenizer_adapter.token_texts[token]
        if until == "value" and self._answer is not None:
            self._text_after_box += token_text
            self._is_past_box = not self._answer_suffix.startswith(
                self._text_after_box.strip() or " "
            )
        self._tokens.append(token)
        self._text += token_text
        if not self._text.isascii():  # A character may span several tokens.
            self._text = self._tokenizer_adapter.decode(self._tokens)
        box = self._box_prefix + self._text
        if self._answer is None and (end := find_closing_brace(box)) is not None:
            # `}`, `}.` and `}$` close the same answer, so their probabilities are summed.
            closing_text = token_text.removesuffix(box[end + 1 :])
            closing_probability = self._sum_prefix_probability(logprobs, closing_text)
            self._answer = box[box.index("{") + 1 : end].strip()
            self._confidence = min(1.0, math.prod(self._probabilities) * closing_probability)
        if until == "verdict" and logprobs[token] < max(logprobs.values()):
            # The most likely token would have closed the box, and only its prefix was forced.
            self._probabilities.append(self._sum_prefix_probability(logprobs, token_text))
        else:
            self._probabilities.append(math.exp(logprobs[token]))
        if until == "verdict":
            self._update_margin(token, logprobs, attributions)
        self.is_complete = self._check_complete()

    def build_observation(self, position: int, decoded_tokens: int, has_eos: bool) -> Observation:
        return Observation(
            position=position,
            text=self._text,
            answer=self._answer,
            confidence=self._confidence,
            probabilities=tuple(self._probabilities),
            closed=self._end_delimiter in self._text,
            whole=has_eos and self._is_past_box and decoded_tokens == len(self._tokens),
            cue_tokens=len(self.prompt_tokens),
            decoded_tokens=decoded_tokens,
            margin=self._margin,
            circuit=self._attributions,
        )

    def _check_complete(self) -> bool:
        match self._probe.until:
            case "value":
                return self._is_past_box or (not self._text_after_box and has_words(self._text))
            case "box":
                return self._answer is not None
            case "length":
                return False
        return self._end_delimiter in self._text

    def _sum_prefix_probability(self, logprobs: Mapping[int, float], prefix: str) -> float:
        token_texts = self._tokenizer_adapter.token_texts
        return sum(
            math.exp(logprob)
            for token, logprob in logprobs.items()
            if token_texts[token].startswith(prefix)
        )

    def _update_margin(
        self, token: int, logprobs: Mapping[int, float], attributions: Mapping[str, float]
    ) -> None:
        if self._answer is None or not self._text.endswith(STATEMENT_SUFFIX + self._end_delimiter):
            return
        alternatives = [
            logprob
            for other_token, logprob in logprobs.items()
            if other_token != token and math.isfinite(logprob)
        ]
        if alternatives:
            self._margin = max(logprobs[token] - max(alternatives), _MIN_MARGIN)
            self._attributions = attributions


def find_forced_answers(
    tokens: list[int], prompt: str, tokenizer_adapter: TokenizerAdapter
) -> list[Observation]:
    """Return the answers that follow `prompt` in `tokens`, and whether each ended the reasoning."""
    prompt_tokens, observations = list(tokenizer_adapter.encode(prompt)), []
    max_length = MAX_ANSWER_TOKENS + len(tokenizer_adapter.encode(STATEMENT_SUFFIX)) + 1
    for index, token in enumerate(tokens):
        start = index + len(prompt_tokens)
        if token == prompt_tokens[0] and tokens[index:start] == prompt_tokens:
            box = "{" + tokenizer_adapter.decode(tokens[start : start + max_length])
            if (end := find_closing_brace(box)) is not None:
                closed = box[end:].startswith(STATEMENT_SUFFIX + tokenizer_adapter.delimiters.end)
                observations.append(Observation(index, answer=box[1:end].strip(), closed=closed))
    return observations
