"""Detects exact repetition in a token sequence."""

from array import array
from collections.abc import Sequence

_CHECK_INTERVAL = 32
MIN_LOOP_TOKENS = 384
_THIRD_CYCLE_TOKENS = 64
"""Two copies of a long block are not a loop until this much of a third copy follows."""
_MAX_PERIOD = 2048
_MIN_MATCH_TOKENS = (MIN_LOOP_TOKENS + _THIRD_CYCLE_TOKENS) // 2
_TOKEN_BYTES = array("I").itemsize


class LoopDetector:
    def __init__(self, start: int = 0) -> None:
        """Tokens before `start` are ignored."""
        self.loop_position: int | None = None
        """The first checked position at which the tokens end in a loop."""
        self._buffer = bytearray()
        self._position = start

    def advance(self, tokens: Sequence[int], end: int) -> int | None:
        """Check `tokens[:end]` at fixed positions, and return `loop_position`."""
        while self.loop_position is None and self._position + _CHECK_INTERVAL <= end:
            start, self._position = self._position, self._position + _CHECK_INTERVAL
            self._buffer += array("I", tokens[start : self._position])
            if len(self._buffer) >= MIN_LOOP_TOKENS * _TOKEN_BYTES and self._ends_in_loop():
                self.loop_position = self._position
        return self.loop_position

    def _ends_in_loop(self) -> bool:
        buffer = self._buffer
        suffix = buffer[-_MIN_MATCH_TOKENS * _TOKEN_BYTES :]
        search_start = -len(suffix) - _MAX_PERIOD * _TOKEN_BYTES
        match_index = buffer.rfind(suffix, search_start, -_TOKEN_BYTES)
        if match_index < 0:
            return False
        period = len(buffer) - len(suffix) - match_index
        loop_length = max(
            MIN_LOOP_TOKENS * _TOKEN_BYTES, 2 * period + _THIRD_CYCLE_TOKENS * _TOKEN_BYTES
        )
        if loop_length > len(buffer):
            return False
        return buffer[period - loop_length :] == buffer[-loop_length:-period]
