"""The interface between the driver and an inference engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from suffice_engine.core.events import TokensGenerated


@dataclass(slots=True)
class Chunk(TokensGenerated):
    logprobs: Sequence[Mapping[int, Any]] | None = None
    """One entry per token. A probe's values are floats; others are the engine's own type."""
    attributions: Sequence[Mapping[str, float]] | None = None
    """Per token: each watched MLP's attribution to the end delimiter's logit, by layer."""
    top_logprobs: Sequence[Mapping[int, float]] | None = None
    """Per token of a draft: the sampled token and the most likely ones."""


class Stream(Protocol):
    """One engine request. It keeps generating between calls to `consume`."""

    async def submit(self) -> None:
        """Send the request to the engine."""

    async def consume(self, handle_chunk: Callable[[Chunk], bool]) -> None:
        """Call `handle_chunk` on each chunk until it returns True or the request finishes."""

    async def close(self) -> int:
        """Abort the request if it is running. Return the number of unconsumed tokens."""


class Backend(Protocol):
    """Creates the engine requests of one choice. Each `prefix` is output already generated."""

    def create_reasoning_stream(self, prefix: Sequence[int]) -> Stream:
        """Create the request as the client sent it."""

    def create_answer_stream(
        self,
        prefix: Sequence[int],
        forced_tokens: Sequence[int],
        min_tokens: int = 0,
        is_audit: bool = False,
    ) -> Stream:
        """Create the same request after `forced_tokens`, with the delimiters banned."""

    def create_draft_stream(
        self, prefix: Sequence[int], forced_tokens: Sequence[int], max_tokens: int
    ) -> Stream:
        """Create an answer request of at most `max_tokens` that returns `top_logprobs`."""

    def create_probe_stream(
        self,
        prefix: Sequence[int],
        prompt_tokens: Sequence[int],
        max_tokens: int,
        stop_tokens: Sequence[int],
        forces_statement: bool,
    ) -> Stream:
        """Create a greedy request with log-probabilities and none of the client's parameters.

        With `forces_statement`, the engine ends the sentence when the box closes, then forces the
        end delimiter.
        """
