"""Reads the rows of a named public dataset or of a file."""

import csv
import gzip
import io
import json
import lzma
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from suffice_engine.errors import SufficeError

HUB_DATASETS = {
    "gsm8k": ("openai/gsm8k", "main", "test"),
    "gsm8k-train": ("openai/gsm8k", "main", "train"),
    "math500": ("HuggingFaceH4/MATH-500", None, "test"),
    "aime24": ("HuggingFaceH4/aime_2024", None, "train"),
    "minerva": ("math-ai/minervamath", None, "test"),
    "openr1": ("open-r1/OpenR1-Math-220k", "default", "train"),
}
"""The repository, subset and split of each dataset name."""

PROMPT_COLUMNS = ("messages", "problem", "question", "prompt")
"""In order of precedence."""

_DECOMPRESSORS: dict[str, Callable[..., IO[str]]] = {".xz": lzma.open, ".gz": gzip.open}
_HEADER_SEARCH_LENGTH = 16384
_SLICE_SUFFIX = re.compile(r"(.+)@(\d*):(\d*)")
_JSON_ELEMENT_START = re.compile(r"[^\s,]")
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3}|(?:\.\d{3})+)")
_ACCOUNTING_NEGATIVE = re.compile(r"\(\d+(?:\.\d+)?\)|\d[\d.,]*-")
_TEXT_OR_JSON_COLUMNS = ("prompt", "answer", "reasoning", "thinking")
"""In a table, these are decoded if they contain an object, or a list of strings or objects."""
_JSON_STRUCTURE_START = re.compile(r'\s*(?:\{\s*"|\[\s*[{"])')

Rows = Iterator[tuple[str, object]]
"""Pairs of a row's location, for error messages, and the row."""


def load_rows(spec: str) -> tuple[str, Rows, slice]:
    """Return the source name, rows and row slice of `spec`: `NAME` or `FILE`, then `[@FROM:TO]`."""
    name, row_slice = spec, slice(None)
    if match := _SLICE_SUFFIX.fullmatch(spec):
        name = match[1]
        row_slice = slice(*(int(bound) if bound else None for bound in match.groups()[1:]))
    if name in HUB_DATASETS:
        return name, _read_hub_dataset(name), row_slice
    path = Path(name)
    uncompressed_path = path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path
    return uncompressed_path.stem, _read_file(path, uncompressed_path.suffix.lower()), row_slice


def normalize_row(row: object) -> dict[str, Any]:
    """Return the values of `row` by lowercase column name, omitting null, NaN and blank ones."""
    if isinstance(row, str | list):
        row = {"problem" if isinstance(row, str) else "messages": row}
    if not isinstance(row, Mapping):
        raise ValueError("expected an object, a string or a list of messages")
    return _merge_columns((key.strip().lower(), value) for key, value in row.items())


def decode_cell(column: str, value: object) -> Any:
    """Return `value`, decoded if it is JSON text, as in a CSV cell."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{column} is not valid JSON: {error}") from None


def _merge_columns(cells: Iterator[tuple[str, object]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for column, value in cells:
        if not _is_missing(value) and values.setdefault(column, value) != value:
            raise ValueError(f"the column {column!r} occurs twice, with different values")
    return values


def _is_missing(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _read_hub_dataset(name: str) -> Rows:
    from datasets import load_dataset

    repository, subset, split = HUB_DATASETS[name]
    try:
        rows = load_dataset(repository, subset, split=split)
    except OSError as error:
        raise SufficeError(f"cannot fetch {repository}; specify a file instead: {error}") from None
    return ((f"{repository}, row {number}", row) for number, row in enumerate(rows, 1))


def _read_file(path: Path, format_suffix: str) -> Rows:
    parsers = {
        ".jsonl": _parse_json_lines,
        ".json": _parse_json_array,
        ".csv": _parse_table,
        ".tsv": _parse_table,
    }
    if format_suffix not in parsers:
        suffixes, names = ", ".join(parsers), ", ".join(HUB_DATASETS)
        raise SufficeError(f"{path} is neither a file ending in {suffixes} nor one of {names}")
    open_file = _DECOMPRESSORS.get(path.suffix.lower(), open)
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            return parsers[format_suffix](path, file.read())
    except UnicodeError as error:
        raise SufficeError(f"{path} is not UTF-8; save it in that encoding ({error})") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise SufficeError(f"cannot read {path}: {error}") from None


def _decode_json(path: Path, text: str, first_line_number: int) -> object:
    try:
        return json.loads(text, object_pairs_hook=_reject_duplicate_keys)
    except json.JSONDecodeError as error:
        line_number = first_line_number + error.lineno - 1
        raise SufficeError(f"{path}, line {line_number}: not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise SufficeError(f"{path}, line {first_line_number}: not valid JSON: {error}") from None


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ValueError(f"the key {key!r} occurs twice, with different values")
        values[key] = value
    return values


def _parse_json_lines(path: Path, text: str) -> Rows:
    for line_number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"{path}, line {line_number}", _decode_json(path, line, line_number)


def _parse_json_array(path: Path, text: str) -> Rows:
    rows = _decode_json(path, text, 1)
    if not isinstance(rows, list):
        raise SufficeError(f"{path}: expected a list of problems")
    decoder, line_number = json.JSONDecoder(), 1
    previous_start, previous_end = 0, text.index("[") + 1
    for row in rows:
        match = _JSON_ELEMENT_START.search(text, previous_end)
        assert match
        line_number += text.count("\n", previous_start, match.start())
        previous_start, previous_end = match.start(), decoder.raw_decode(text, match.start())[1]
        yield f"{path}, line {line_number}", row


def _parse_table(path: Path, text: str) -> Rows:
    delimiter, header = _find_header(path, text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number, is_past_header = 1, False
    try:
        for cells in reader:
            if _normalize_header(cells) == header:
                is_past_header = True
            elif is_past_header and any(map(str.strip, cells)):
                yield f"{path}, line {line_number}", _parse_cells(header, cells, delimiter)
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise SufficeError(f"{path}, line {line_number}: not valid CSV: {error}") from None
    except ValueError as error:
        raise SufficeError(f"{path}, line {line_number}: {error}") from None


def _find_header(path: Path, text: str) -> tuple[str, list[str]]:
    """Return the delimiter, and the first row that names a prompt column under it."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text[:_HEADER_SEARCH_LENGTH]), delimiter=delimiter)
        for header in map(_normalize_header, reader):
            if set(header) & set(PROMPT_COLUMNS):
                return delimiter, header
    raise SufficeError(f"{path}: no header row names any of {', '.join(PROMPT_COLUMNS)}")


def _normalize_header(cells: list[str]) -> list[str]:
    return [cell.strip().strip('"').strip().lower() for cell in cells]


def _parse_cells(header: list[str], cells: list[str], delimiter: str) -> dict[str, Any]:
    if any(map(str.strip, cells[len(header) :])):
        raise ValueError("the row has more cells than the header; quote the text")
    row = _merge_columns(cell for cell in zip(header, cells, strict=False) if cell[0])
    answer = row.get("answer", "").strip()
    if _ACCOUNTING_NEGATIVE.fullmatch(answer):
        raise ValueError(
            f"answer {answer!r} is ambiguous; write a negative number with a leading -"
        )
    # Spreadsheets use semicolons in locales that swap the roles of the comma and the period.
    if delimiter == ";" and _AMBIGUOUS_NUMBER.fullmatch(answer):
        raise ValueError(
            f"answer {answer!r} is ambiguous in a semicolon-separated file: "
            "remove a thousands separator, or append a zero to a decimal"
        )
    for column in _TEXT_OR_JSON_COLUMNS:
        if _JSON_STRUCTURE_START.match(row.get(column, "")):
            with suppress(ValueError, RecursionError):
                row[column] = json.loads(row[column])
    return row
