"""A lookup table from a token context to the recorded next token and its probability.

Lookups run on the device, so playback adds no host-device synchronization.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch

TABLE_PATH_VARIABLE = "SUFFICE_PLAYBACK_TABLE"
"""The environment variable that gives the workers the table's path."""
_WINDOW_SIZE = 96
"""A context is identified by its length and by this many trailing tokens."""
_MAX_LOGIT = 20.0
_MIN_PROBABILITY = 0.01
"""Keeps the recorded token the most likely one."""


class Continuation(NamedTuple):
    """`tokens` follow `context`: the first with `probability`, the others with probability 1."""

    context: list[int]
    tokens: list[int]
    probability: float = 1.0


def hash_contexts(
    windows: torch.Tensor, lengths: torch.Tensor, coefficients: torch.Tensor
) -> torch.Tensor:
    return (windows * coefficients).sum(1) + lengths


@dataclass(frozen=True)
class PlaybackTable:
    context_hashes: torch.Tensor
    """In ascending order. `next_tokens` and `next_logits` have the same order."""
    next_tokens: torch.Tensor
    next_logits: torch.Tensor
    eos_token: torch.Tensor
    """Follows every context that is not in the table."""
    hash_coefficients: torch.Tensor
    window_offsets: torch.Tensor

    @classmethod
    def from_continuations(cls, continuations: Iterable[Continuation], eos_token: int) -> Self:
        rng = torch.Generator().manual_seed(0)
        coefficients = torch.randint(2**38, (_WINDOW_SIZE,), generator=rng)
        columns = []
        for context, tokens, probability in continuations:
            if not tokens:
                continue
            first_window = (context[:1] * _WINDOW_SIZE + context)[-_WINDOW_SIZE:]
            windows = torch.tensor(first_window + tokens[:-1]).unfold(0, _WINDOW_SIZE, 1)
            hashes = hash_contexts(windows, len(context) + torch.arange(len(tokens)), coefficients)
            logits = torch.full((len(tokens),), _MAX_LOGIT)
            first_probability = torch.tensor(max(probability, _MIN_PROBABILITY), dtype=torch.double)
            logits[0] = first_probability.logit(math.exp(-_MAX_LOGIT))
            columns.append((hashes, torch.tensor(tokens), logits))
        hashes, next_tokens, logits = map(torch.cat, zip(*columns, strict=True))
        order = hashes.argsort(stable=True)
        return cls(
            context_hashes=hashes[order],
            next_tokens=next_tokens[order],
            next_logits=logits[order],
            eos_token=torch.tensor(eos_token),
            hash_coefficients=coefficients,
            window_offsets=torch.arange(-_WINDOW_SIZE, 0),
        )

    @classmethod
    def from_file(cls, path: Path, device: torch.device) -> Self:
        return cls(**torch.load(path, map_location=device))

    def save(self, path: Path) -> None:
        torch.save(vars(self), path)

    def overwrite_logits(
        self,
        logits: torch.Tensor,
        token_ids: torch.Tensor,
        row_indices: torch.Tensor,
        lengths: torch.Tensor,
    ) -> None:
        """Set `logits[i]` for the context `token_ids[row_indices[i], :lengths[i]]`."""
        column_indices = (lengths[:, None] + self.window_offsets).clamp(min=0)
        windows = token_ids[row_indices[:, None], column_indices]
        hashes = hash_contexts(windows, lengths, self.hash_coefficients)
        indices = torch.searchsorted(self.context_hashes[:-1], hashes)
        is_recorded = self.context_hashes[indices] == hashes
        tokens = torch.where(is_recorded, self.next_tokens[indices], self.eos_token)
        token_logits = torch.where(is_recorded, self.next_logits[indices], _MAX_LOGIT)
        # The exponentials of the other logits sum to 1, so a token's logit is its log-odds.
        logits.normal_(-math.log(logits.shape[1]) - 0.5, 1)
        logits.scatter_(1, tokens[:, None], token_logits[:, None].to(logits.dtype))
