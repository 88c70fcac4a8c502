"""Applies a client's stop strings with vLLM's detokenizer."""

import sys
from collections.abc import Sequence
from types import SimpleNamespace

from vllm import SamplingParams
from vllm.tokenizers import TokenizerLike
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from suffice_engine.core.events import Finish
from suffice_engine.core.scanner import Scanner
from suffice_engine.runtime.backend import Chunk

_PROMPT_CONTEXT_TOKENS = 8
"""Prompt tokens that the detokenizer needs to decode the first token's leading space."""


def create_detokenizer(
    tokenizer: TokenizerLike | None, params: SamplingParams, prompt_tokens: Sequence[int]
) -> IncrementalDetokenizer:
    """Return a detokenizer that matches no stop string until its `min_tokens` is lowered."""
    request = SimpleNamespace(
        request_id="suffice",
        sampling_params=params,
        prompt_token_ids=prompt_tokens[-_PROMPT_CONTEXT_TOKENS:],
        prompt_embeds=None,
    )
    detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, request)
    detokenizer.min_tokens = sys.maxsize
    return detokenizer


class StopStringMatcher:
    """Ends one engine request at a stop string, before its tokens reach the state machine."""

    def __init__(
        self,
        detokenizer: IncrementalDetokenizer,
        scanner: Scanner,
        prefix: Sequence[int],
        min_tokens: int,
    ) -> None:
        """Stop strings are matched from `scanner.answer_start`, and only after `prefix`."""
        self._detokenizer = detokenizer
        self._scanner = scanner
        self._min_tokens = max(min_tokens, len(prefix))
        scanner.scan(prefix)
        detokenizer.update(list(prefix), False)

    def truncate_chunk(self, chunk: Chunk) -> int:
        """Finish `chunk` at the first stop string. Return the number of tokens removed."""
        detokenizer, tokens = self._detokenizer, list(chunk.tokens)
        self._scanner.scan(tokens)
        if self._scanner.answer_start is not None:
            detokenizer.min_tokens = max(self._scanner.answer_start, self._min_tokens)
        previous_count = detokenizer.num_output_tokens()
        has_stop_token = chunk.finish is not None and chunk.finish.ends_with_stop_token
        stop_string = detokenizer.update(tokens, has_stop_token)
        if stop_string is None:
            return 0
        kept_count = detokenizer.num_output_tokens() - previous_count
        chunk.tokens, chunk.finish = tokens[:kept_count], Finish("stop", stop_string)
        chunk.logprobs = chunk.logprobs and chunk.logprobs[:kept_count]
        chunk.attributions = chunk.attributions and chunk.attributions[:kept_count]
        return len(tokens) - kept_count
