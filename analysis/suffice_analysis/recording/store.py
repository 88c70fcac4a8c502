"""The recording format: a header line, then one JSON line per generated item.

Lines are only appended during recording, so an interruption loses at most the last line.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from suffice_analysis.recording.trace import (
    BASELINE_ARM,
    DraftRecord,
    ProbeRecord,
    Response,
    Trace,
    format_forced_answer,
)
from suffice_engine.answers.base import FormatName
from suffice_engine.answers.registry import get_answer_format, infer_request_format
from suffice_engine.calibration.profile import ModelIdentity
from suffice_engine.core.probes import Observation, Probe
from suffice_engine.core.reasoning_format import ReasoningDelimiters
from suffice_engine.errors import SufficeError, format_validation_error
from suffice_engine.storage import read_validated_file, replace_atomically

_MODEL_CONFIG = ConfigDict(
    extra="forbid", frozen=True, validate_by_name=True, serialize_by_alias=True
)

_UNDEFINED_TOKENS_MESSAGE = "tokens must be ids that an earlier line of kind 'pieces' defines"

_Entry = dict[str, Any]
"""One line of a recording, decoded."""


class SamplingSettings(BaseModel):
    """The sampling parameters and length limits that all arms of a recording share."""

    model_config = _MODEL_CONFIG

    temperature: float = Field(default=0.6, ge=0, le=2)
    top_k: int = Field(default=20, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    seed: int = 0
    max_reasoning_tokens: Annotated[int, Field(ge=1, alias="max_thinking")] = 4096
    max_answer_tokens: Annotated[int, Field(ge=1, alias="max_answer")] = 1024

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Validate command-line `options`, which are keyed by alias."""
        try:
            return cls(**options)
        except ValidationError as error:
            raise SufficeError(format_validation_error(error)) from None

    def get_sampling_parameters(self) -> dict[str, Any]:
        return self.model_dump(include={"temperature", "top_k", "top_p"})


class Header(BaseModel):
    model_config = _MODEL_CONFIG

    format: Literal["suffice-recording"] = "suffice-recording"
    version: Literal[1, 2] = 2
    """Version 2 adds lines of kind `draft`, and the `format` of a prompt."""
    identity: ModelIdentity
    delimiters: Annotated[ReasoningDelimiters, Field(alias="markers")]
    settings: SamplingSettings
    date: Annotated[str, AfterValidator(lambda text: date.fromisoformat(text).isoformat())]
    """Passed to chat templates that print the date, so that prompts are reproducible."""


_TOKEN_TEXTS_ADAPTER = TypeAdapter(dict[int, str])
_RESPONSE_ADAPTER = TypeAdapter(Response)
_OBSERVATION_ADAPTER = TypeAdapter(Observation)
_DRAFT_ADAPTER = TypeAdapter(DraftRecord)
_PROBE_ADAPTER = TypeAdapter(Probe)


class Recording:
    def __init__(self, path: Path, header: Header) -> None:
        self.path = path
        self.header = header
        self.token_texts: dict[int, str] = {}
        self.traces: dict[str, Trace] = {}

    @property
    def finished_traces(self) -> list[Trace]:
        return [trace for trace in self.traces.values() if trace.is_finished]

    @classmethod
    def load(cls, path: Path) -> Self:
        with read_validated_file(path, "recording") as text:
            header_line, *lines = text.split("\n")
            recording = cls(path, Header.model_validate_json(header_line))
        for line_number, line in enumerate(lines, 2):
            location = f"{path}, line {line_number}"
            try:
                entry = from_json(line)
            except ValueError as error:
                is_interrupted_write = line_number == len(lines) + 1  # It has no newline.
                if is_interrupted_write or not line.strip():
                    continue
                raise SufficeError(f"{location}: not valid JSON: {error}") from None
            try:
                recording._apply_entry(entry)
            except ValidationError as error:
                raise SufficeError(f"{location}: {format_validation_error(error)}") from None
            except ValueError as error:
                raise SufficeError(f"{location}: {error}") from None
        return recording

    def save(self) -> None:
        """Replace the file with a compacted one, in which each problem's lines are adjacent."""
        token_lists = (
            chain.from_iterable(trace.tokens_by_arm.values()) for trace in self.traces.values()
        )
        draft_token_lists = (
            record.tokens
            for trace in self.traces.values()
            for record in trace.draft_records.values()
        )
        used_tokens = sorted(set(chain(*token_lists, *draft_token_lists)))
        with replace_atomically(self.path) as path, path.open("w", encoding="utf-8") as file:
            file.write(self.header.model_dump_json() + "\n")
            file.write(_encode_entry(_build_token_texts_entry(used_tokens, self.token_texts)))
            for trace in self.traces.values():
                file.writelines(map(_encode_entry, _iterate_entries(trace)))

    def add_prompt(self, trace: Trace) -> None:
        """Add a problem with the prompt properties of `trace`."""
        self._append_entry(_build_prompt_entry(trace))

    def add_tokens(
        self,
        trace: Trace,
        arm: str,
        tokens: Sequence[int],
        token_texts: Mapping[int, str],
        response: Response | None = None,
    ) -> None:
        """Append `tokens` to the output of `arm`. `response` marks the arm as finished."""
        self._add_token_texts(tokens, token_texts)
        self._append_entry(_build_tokens_entry(trace, arm, tokens, response))

    def add_probe_record(self, trace: Trace, probe: Probe | None, record: ProbeRecord) -> None:
        """If `probe` is None, `record` is the control."""
        self._append_entry(_build_probe_entry(trace, probe, record))

    def add_inline_records(self, trace: Trace, arm: str, records: Sequence[ProbeRecord]) -> None:
        self._append_entry(_build_inline_entry(trace, arm, records))

    def add_stopped_response(
        self, trace: Trace, position: int, forced_text: str, response: Response
    ) -> None:
        self._append_entry(_build_stop_entry(trace, position, forced_text, response))

    def add_draft_record(
        self,
        trace: Trace,
        key: tuple[int, str],
        record: DraftRecord,
        token_texts: Mapping[int, str],
    ) -> None:
        """`key` is the position and the forced text. An earlier record of it is replaced."""
        self._add_token_texts(record.tokens, token_texts)
        self._append_entry(_build_draft_entry(trace, *key, record))

    def _add_token_texts(self, tokens: Sequence[int], token_texts: Mapping[int, str]) -> None:
        if new_tokens := [token for token in tokens if token not in self.token_texts]:
            self._append_entry(_build_token_texts_entry(new_tokens, token_texts))

    def _append_entry(self, entry: _Entry) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(_encode_entry(entry))
        self._apply_entry(entry)

    def _apply_entry(self, entry: Any) -> None:
        """Apply `entry`, which may be any JSON value. Raise ValueError if it is invalid."""
        match entry:
            case {"kind": "pieces", "pieces": token_texts}:
                self.token_texts.update(_TOKEN_TEXTS_ADAPTER.validate_python(token_texts))
            case {"kind": "prompt", "problem": str(key), "digest": str(digest), "opened": bool()}:
                if key in self.traces:
                    raise ValueError(f"the problem {key!r} has a second line of kind 'prompt'")
                self.traces[key] = Trace(
                    key,
                    self.header.delimiters,
                    self.token_texts,
                    digest,
                    starts_in_reasoning=entry["opened"],
                    has_tools=bool(entry.get("tools")),
                    has_grammar=bool(entry.get("grammar")),
                    answer_format=_parse_answer_format(entry),
                )
            case {
                "kind": "reading" | "ending" | "tokens" | "statements" | "draft",
                "problem": str(key),
            }:
                if key not in self.traces:
                    raise ValueError(f"the problem {key!r} has no earlier line of kind 'prompt'")
                _apply_trace_entry(self.traces[key], entry)
            case {"kind": kind}:
                raise ValueError(f"the kind {kind!r} is unknown, or has a missing or invalid field")
            case _:
                raise ValueError(f"expected an object with a 'kind', not {json.dumps(entry):.40}")


def _apply_trace_entry(trace: Trace, entry: Mapping[str, Any]) -> None:
    match entry:
        case {"kind": "reading", "probe": None}:
            trace.control_record = _parse_probe_record(entry)
        case {"kind": "reading", "probe": probe_fields}:
            record, probe = _parse_probe_record(entry), _PROBE_ADAPTER.validate_python(probe_fields)
            trace.probe_records[record.observation.position, probe] = record
        case {"kind": "ending", "position": int(position), "close": str(text)}:
            trace.stopped_responses[position, text] = _RESPONSE_ADAPTER.validate_python(entry)
        case {"kind": "tokens", "arm": str(arm), "tokens": list(tokens), "response": response}:
            if {*map(type, tokens)} - {int} or not trace.token_texts.keys() >= set(tokens):
                raise ValueError(_UNDEFINED_TOKENS_MESSAGE)
            trace.tokens_by_arm.setdefault(arm, []).extend(tokens)
            if response is not None:
                trace.responses_by_arm[arm] = _RESPONSE_ADAPTER.validate_python(response)
        case {"kind": "draft", "position": int(position), "close": str(text)}:
            draft_record = _DRAFT_ADAPTER.validate_python(entry)
            if not trace.token_texts.keys() >= set(draft_record.tokens):
                raise ValueError(_UNDEFINED_TOKENS_MESSAGE)
            trace.draft_records[position, text] = draft_record
        case {"kind": "statements", "arm": str(arm), "stated": list(records)}:
            trace.inline_records[arm] = tuple(map(_parse_probe_record, records))
        case _:
            raise ValueError(f"the line of kind {entry['kind']!r} has a missing or invalid field")


def _parse_answer_format(entry: Mapping[str, Any]) -> FormatName | None:
    if name := entry.get("format"):
        return FormatName(name)
    return infer_request_format("", bool(entry.get("grammar")), bool(entry.get("tools")))


def _parse_probe_record(fields: object) -> ProbeRecord:
    match fields:
        case {"right": bool() | None as is_correct}:
            return ProbeRecord(_OBSERVATION_ADAPTER.validate_python(fields), is_correct)
    raise ValueError("right must be true, false or null")


def _iterate_entries(trace: Trace) -> Iterator[_Entry]:
    yield _build_prompt_entry(trace)
    for arm, tokens in trace.tokens_by_arm.items():
        response = trace.responses_by_arm.get(arm)
        keeps_tokens = arm == BASELINE_ARM or response is None
        yield _build_tokens_entry(trace, arm, tokens if keeps_tokens else [], response)
    for (_, probe), record in trace.probe_records.items():
        yield _build_probe_entry(trace, probe, record)
    if trace.control_record:
        yield _build_probe_entry(trace, None, trace.control_record)
    for arm, records in trace.inline_records.items():
        yield _build_inline_entry(trace, arm, records)
    for (position, forced_text), response in trace.stopped_responses.items():
        yield _build_stop_entry(trace, position, forced_text, response)
    for key, draft_record in trace.draft_records.items():
        yield _build_draft_entry(trace, *key, draft_record)


def _build_token_texts_entry(tokens: Sequence[int], token_texts: Mapping[int, str]) -> _Entry:
    texts = {token: token_texts[token] for token in tokens}
    return {"kind": "pieces", "problem": "", "pieces": texts}


def _build_prompt_entry(trace: Trace) -> _Entry:
    return {
        "kind": "prompt",
        "problem": trace.key,
        "digest": trace.prompt_digest,
        "opened": trace.starts_in_reasoning,
        "tools": trace.has_tools,
        "grammar": trace.has_grammar,
        **({"format": trace.answer_format} if trace.answer_format else {}),
    }


def _build_tokens_entry(
    trace: Trace, arm: str, tokens: Sequence[int], response: Response | None
) -> _Entry:
    baseline = response if arm == BASELINE_ARM else trace.responses_by_arm.get(BASELINE_ARM)
    fields = {
        "tokens": list(tokens),
        "response": response and _dump_response(trace, response, baseline),
    }
    return {"kind": "tokens", "problem": trace.key, "arm": arm, **fields}


def _build_probe_entry(trace: Trace, probe: Probe | None, record: ProbeRecord) -> _Entry:
    fields = _dump_probe_record(trace, record)
    return {"kind": "reading", "problem": trace.key, "probe": probe and asdict(probe), **fields}


def _build_inline_entry(trace: Trace, arm: str, records: Sequence[ProbeRecord]) -> _Entry:
    dumped_records = [_dump_probe_record(trace, record) for record in records]
    return {"kind": "statements", "problem": trace.key, "arm": arm, "stated": dumped_records}


def _build_stop_entry(trace: Trace, position: int, text: str, response: Response) -> _Entry:
    fields = _dump_response(trace, response, trace.responses_by_arm.get(BASELINE_ARM))
    return {"kind": "ending", "problem": trace.key, "position": position, "close": text, **fields}


def _build_draft_entry(trace: Trace, position: int, text: str, record: DraftRecord) -> _Entry:
    fields = _DRAFT_ADAPTER.dump_python(record, by_alias=True)
    return {"kind": "draft", "problem": trace.key, "position": position, "close": text, **fields}


# Version 1 requires `same`. It is written for other readers; Trace derives it from the texts.


def _dump_response(trace: Trace, response: Response, baseline: Response | None) -> _Entry:
    is_same = baseline and get_answer_format(trace.answer_format).compare_responses(
        baseline.text, response.text
    )
    return {**_RESPONSE_ADAPTER.dump_python(response, by_alias=True), "same": is_same}


def _dump_probe_record(trace: Trace, record: ProbeRecord) -> _Entry:
    is_same = trace.matches_baseline(format_forced_answer(record.observation))
    return {**asdict(record.observation), "right": record.is_correct, "same": is_same}


def _encode_entry(entry: _Entry) -> str:
    return json.dumps(entry, separators=(",", ":")) + "\n"
