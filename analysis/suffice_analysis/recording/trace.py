"""Everything that a recording holds about one problem."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated

from pydantic import Field

from suffice_engine.answers.base import FormatName
from suffice_engine.answers.boxed_math import format_boxed
from suffice_engine.answers.registry import get_answer_format
from suffice_engine.core.probes import Observation, Probe
from suffice_engine.core.reasoning_format import ReasoningDelimiters
from suffice_engine.core.replay import DraftSample
from suffice_engine.core.scanner import Phase, Point, Scanner

BASELINE_ARM, RESEEDED_ARM, NO_REASONING_ARM = "plain", "reseeded", "no_thinking"


@dataclass(frozen=True)
class Response:
    text: str
    """The answer: the text after the reasoning."""
    token_count: Annotated[int, Field(alias="tokens", ge=0)]
    """All output tokens: reasoning, forced end of reasoning and answer."""
    is_correct: Annotated[bool | None, Field(alias="right")]
    """None if the problem has no reference."""
    is_capped: Annotated[bool, Field(alias="capped")] = False
    """Whether the reasoning reached `max_reasoning_tokens`."""


@dataclass(frozen=True)
class ProbeRecord:
    observation: Observation
    is_correct: bool | None
    """None if the problem has no reference."""


@dataclass(frozen=True)
class DraftRecord(DraftSample):
    """A draft that was generated without aborting it, so that any threshold can be replayed."""

    response: Response


@dataclass
class Trace:
    """Everything recorded for one problem."""

    key: str
    delimiters: ReasoningDelimiters
    token_texts: Mapping[int, str]
    prompt_digest: str = ""
    starts_in_reasoning: bool = False
    """Whether the prompt opened the reasoning block."""
    has_tools: bool = False
    has_grammar: bool = False
    answer_format: FormatName | None = None
    tokens_by_arm: dict[str, list[int]] = field(default_factory=dict)
    """The output so far. Of the finished arms, only the baseline keeps its tokens."""
    responses_by_arm: dict[str, Response] = field(default_factory=dict)
    probe_records: dict[tuple[int, Probe], ProbeRecord] = field(default_factory=dict)
    """By position and probe."""
    stopped_responses: dict[tuple[int, str], Response] = field(default_factory=dict)
    """By the position of the stop and its forced text."""
    draft_records: dict[tuple[int, str], DraftRecord] = field(default_factory=dict)
    """By position and forced text."""
    control_record: ProbeRecord | None = None
    """A probe after another problem's reasoning."""
    inline_records: dict[str, tuple[ProbeRecord, ...]] = field(default_factory=dict)
    """By inline arm: the forced answers inside its reasoning."""

    @property
    def source(self) -> str:
        return self.key.partition("/")[0]

    @property
    def tokens(self) -> list[int]:
        return self.tokens_by_arm[BASELINE_ARM]

    @property
    def is_finished(self) -> bool:
        return BASELINE_ARM in self.responses_by_arm

    @property
    def baseline(self) -> Response:
        return self.responses_by_arm[BASELINE_ARM]

    @cached_property
    def scanner(self) -> Scanner:
        """A scanner that has scanned all of `tokens`."""
        phase = Phase.REASONING if self.starts_in_reasoning else Phase.WAITING
        scanner = Scanner(self.delimiters, self.token_texts, phase)
        scanner.scan(self.tokens)
        return scanner

    @property
    def points(self) -> list[Point]:
        return self.scanner.points

    @property
    def reasoning_end(self) -> int:
        return self.scanner.answer_start or self.scanner.position

    def matches_baseline(self, text: str) -> bool | None:
        """Return whether `text` gives the baseline's answer, or None if the baseline has none."""
        compare = get_answer_format(self.answer_format).compare_responses
        return compare(self.baseline.text, text) if self.is_finished else None

    def grade_responses(self, is_correct: Callable[[str], bool | None]) -> None:
        """Grade the responses that were recorded without a reference."""

        def grade(response: Response) -> Response:
            is_graded = response.is_correct is not None
            return (
                response if is_graded else replace(response, is_correct=is_correct(response.text))
            )

        self.responses_by_arm = {arm: grade(value) for arm, value in self.responses_by_arm.items()}
        self.stopped_responses = {
            key: grade(value) for key, value in self.stopped_responses.items()
        }
        self.draft_records = {
            key: replace(record, response=grade(record.response))
            for key, record in self.draft_records.items()
        }

    def is_sufficient(self, record: ProbeRecord) -> bool:
        """Return whether the forced answer is correct or, without a reference, the baseline's."""
        if record.is_correct is not None:
            return record.is_correct
        return bool(self.matches_baseline(format_forced_answer(record.observation)))


def format_forced_answer(observation: Observation) -> str:
    """Return the answer of `observation` as the text of a response."""
    return format_boxed(observation.answer or "")
