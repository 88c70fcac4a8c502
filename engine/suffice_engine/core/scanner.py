"""Tracks the phase of a response and finds its candidate stop positions."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from suffice_engine.core.reasoning_format import ReasoningDelimiters

FIXED_INTERVAL_TOKENS = 32
"""Every multiple of this position is a candidate, whatever the text."""

_WORD_BOUNDARY_GAP = 16
_CHARACTER_BOUNDARY_GAP = 32
_MAX_BOUNDARY_GAP = 48
_CONTEXT_LENGTH = 48
_REPLACEMENT_CHARACTER = "\ufffd"  # The text of a token that holds part of a character.
_OPEN_END = sys.maxsize


class Boundary(IntEnum):
    """A kind of text boundary. A weak one is reported only after a gap with no stronger one."""

    NONE = 0
    CHARACTER = 1
    WORD = 2
    SENTENCE = 3
    PARAGRAPH = 4


class Point(NamedTuple):
    """A candidate stop position."""

    position: int
    """The number of output tokens before it."""
    boundary: Boundary
    before: str
    """The last few words before it."""
    after: str
    """The text of the token that the model generated next."""


@dataclass(slots=True)
class ToolCallSpan:
    """A tool call that starts inside reasoning. It contains no candidate stop position."""

    start: Point
    end: int | None = None


class Phase(Enum):
    WAITING = auto()  # Outside a reasoning block with no answer yet; a block may still start.
    REASONING = auto()
    CALLING = auto()  # In a ToolCallSpan.
    ANSWERING = auto()


class Scanner:
    def __init__(
        self,
        delimiters: ReasoningDelimiters,
        token_texts: Mapping[int, str],
        phase: Phase,
        finds_points: bool = True,
        prefill_text: str = "",
    ) -> None:
        """`prefill_text` is reasoning at the end of the prompt. Without `finds_points`, only the
        phase and the token counts are tracked.
        """
        self._finds_points = finds_points
        self.delimiters = delimiters
        self.token_texts = token_texts
        self.phase = phase
        self.position = 0
        self.candidates: list[Point | ToolCallSpan] = []
        """In order of position."""
        self.answer_start: int | None = 0 if phase is Phase.ANSWERING else None
        self.reasoning_spans = [range(_OPEN_END)] if phase is Phase.REASONING else []
        """The token indices inside each reasoning block."""
        self._context = prefill_text[-_CONTEXT_LENGTH:]
        self._last_boundary_position = 0

    @property
    def points(self) -> list[Point]:
        return [candidate for candidate in self.candidates if isinstance(candidate, Point)]

    @property
    def reasoning_token_count(self) -> int:
        return sum(min(span.stop, self.position) - span.start for span in self.reasoning_spans)

    def scan(self, tokens: Sequence[int]) -> None:
        """Advance over `tokens`, appending to `candidates`."""
        for token in tokens:
            if self.phase is not Phase.ANSWERING:
                self._scan_token(self.token_texts[token])
            self.position += 1

    def truncate(self, position: int, phase: Phase) -> None:
        """Discard the state from `position` on, where the response was in `phase`.

        Lists are replaced, not modified, so a shallow copy of the scanner is independent.
        """
        self.position, self.phase, self.answer_start = position, phase, None
        self.candidates, self._context, self._last_boundary_position = [], "", position
        self.reasoning_spans = [span for span in self.reasoning_spans if span.start <= position]
        if phase is Phase.REASONING:
            self.reasoning_spans[-1] = range(self.reasoning_spans[-1].start, _OPEN_END)

    def _scan_token(self, token_text: str) -> None:
        context, delimiters, position = self._context, self.delimiters, self.position
        text = context + token_text
        self._context = text[-_CONTEXT_LENGTH:]
        if self.phase is Phase.WAITING:
            self._scan_outside_block(text.lstrip())
        elif delimiters.end in text:
            self._end_tool_call()
            self.reasoning_spans[-1] = range(self.reasoning_spans[-1].start, position)
            self.phase = Phase.WAITING
            self._scan_outside_block(text.partition(delimiters.end)[2].lstrip())
        elif self.phase is Phase.CALLING:
            if delimiters.call_end in text:
                self._end_tool_call()
                self.phase, self._context = Phase.REASONING, ""
        elif delimiters.call_start in text:
            start = Point(position, Boundary.SENTENCE, context, token_text)
            self.candidates.append(ToolCallSpan(start))
            self.phase, self._context = Phase.CALLING, ""
        elif self._finds_points:
            gap = position - self._last_boundary_position
            boundary = _classify_boundary(context, token_text, gap)
            is_candidate = boundary or (position and not position % FIXED_INTERVAL_TOKENS)
            if is_candidate and not _ends_with_partial_delimiter(context, delimiters):
                self.candidates.append(Point(position, boundary, context, token_text))
                if boundary:
                    self._last_boundary_position = position

    def _end_tool_call(self) -> None:
        if self.phase is Phase.CALLING:
            tool_call = self.candidates[-1]
            assert isinstance(tool_call, ToolCallSpan)
            tool_call.end = self.position

    def _scan_outside_block(self, text: str) -> None:
        delimiters = self.delimiters
        text = text.removeprefix(delimiters.end).lstrip()  # MiniMax-M3 skips reasoning with it.
        is_prefix = delimiters.answer_prefix.lstrip().startswith(text)
        message_text = text.removeprefix(delimiters.role_header)
        if message_text.startswith(delimiters.start):
            self.phase, self._context = Phase.REASONING, ""
            self.reasoning_spans.append(range(self.position + 1, _OPEN_END))
            self._last_boundary_position = self.position
        elif delimiters.start.startswith(message_text) or is_prefix:
            self._context = text
        else:
            self.phase, self.answer_start = Phase.ANSWERING, self.position


def _classify_boundary(context: str, token_text: str, gap: int) -> Boundary:
    """Classify the position between `context` and `token_text`, `gap` tokens after a boundary."""
    last, first = context[-1:], token_text[:1]
    if first == "\n" and gap < (_WORD_BOUNDARY_GAP if context.isspace() else _MAX_BOUNDARY_GAP):
        return Boundary.NONE
    if last in ("\n", ""):
        return Boundary.PARAGRAPH if context.endswith("\n\n") else Boundary.SENTENCE
    if last in ("。", "？", "！") or (first == " " and last in (".", "?", "!")):
        return Boundary.SENTENCE
    if gap < _WORD_BOUNDARY_GAP:
        return Boundary.NONE
    if first == " ":
        return Boundary.WORD
    splits_character = last == first == _REPLACEMENT_CHARACTER
    splits_value = splits_character or (_is_numeric(last) and _is_numeric(first))
    if gap >= (_MAX_BOUNDARY_GAP if splits_value else _CHARACTER_BOUNDARY_GAP):
        return Boundary.CHARACTER
    return Boundary.NONE


def _is_numeric(character: str) -> bool:
    return character.isdigit() or character in (".", ",")


def _ends_with_partial_delimiter(context: str, delimiters: ReasoningDelimiters) -> bool:
    for delimiter in (delimiters.end, delimiters.call_start):
        index = context.rfind(delimiter[0])
        if index >= 0 and delimiter.startswith(context[index:]):
            return True
    return False
