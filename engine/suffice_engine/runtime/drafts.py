"""Generates a draft in a fork, and aborts it as soon as it is rejected."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from suffice_engine.answers.registry import get_answer_format
from suffice_engine.core.drafts import Draft, DraftResult, DraftVerifier
from suffice_engine.core.events import Finish
from suffice_engine.core.reasoning_format import TokenizerAdapter
from suffice_engine.core.replay import DraftSample
from suffice_engine.runtime.backend import Backend, Chunk
from suffice_engine.runtime.forks import check_finish, run_stream


@dataclass
class DraftOutput:
    forced_tokens: Sequence[int]
    tokens: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    """For each token up to the rejection: `AnswerFormat.compute_token_probability`."""
    logprobs: list[Mapping[int, Any]] = field(default_factory=list)
    """Empty unless the client requested them."""
    finish: Finish | None = None

    def build_sample(self) -> DraftSample:
        """Return the tokens up to the rejection."""
        tokens = tuple(self.tokens[: len(self.probabilities)])
        has_eos = bool(self.finish and self.finish.ends_with_stop_token)
        return DraftSample(
            len(self.forced_tokens),
            tokens,
            tuple(self.probabilities),
            has_eos and len(tokens) == len(self.tokens),
        )


async def run_draft(
    backend: Backend,
    tokenizer_adapter: TokenizerAdapter,
    prefix: Sequence[int],
    forced_text: str,
    draft: Draft,
) -> tuple[DraftResult, DraftOutput]:
    token_texts = tokenizer_adapter.token_texts
    answer_format = get_answer_format(draft.answer_format)
    verifier = DraftVerifier(draft, token_texts, tokenizer_adapter.decode)
    output = DraftOutput(tokenizer_adapter.encode(forced_text))

    def handle_chunk(chunk: Chunk) -> bool:
        check_finish(chunk.finish)
        output.tokens += chunk.tokens
        output.logprobs += chunk.logprobs or ()
        output.finish = chunk.finish
        has_stop_token = chunk.finish is not None and chunk.finish.ends_with_stop_token
        assert chunk.top_logprobs is not None
        for index, token in enumerate(chunk.tokens):
            alternatives = [
                (token_texts[alternative], math.exp(logprob))
                for alternative, logprob in chunk.top_logprobs[index].items()
            ]
            probability = answer_format.compute_token_probability(
                verifier.text, token_texts[token], alternatives
            )
            output.probabilities.append(probability)
            verifier.add_token(
                token, probability, has_stop_token and index == len(chunk.tokens) - 1
            )
            if verifier.rejection:
                return True
        if chunk.finish:
            verifier.finish(is_complete=chunk.finish.reason == "stop")
        return False

    stream = backend.create_draft_stream(prefix, output.forced_tokens, draft.max_tokens)
    unconsumed_count = await run_stream(stream, handle_chunk)
    token_count = len(output.forced_tokens) + len(output.tokens) + unconsumed_count
    return verifier.build_result(len(prefix), token_count), output
