"""Lines to records: text, JSON lines and tables. Each record comes with its first line's number."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from pathlib import PurePath
from typing import Any

from truetoken.cli.rows.lines import MAX_LINE_CHARS, FileError, Source

Records = Iterator[tuple[int, dict[str, Any]]]

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_HEADER_LINES = 50  # titles and export details above a header take no more than this
_RECORD_LINES = 2000  # an unfinished JSON value is parsed again at each line
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\[\]]+|(?://|#).*)*")
_LAST_COMMA = re.compile(r",\s*[}\]]")
_DECODER = json.JSONDecoder(strict=False)


class Format(StrEnum):
    text = "text"
    jsonl = "jsonl"
    csv = "csv"
    tsv = "tsv"


_SUFFIXES = {
    ".jsonl": Format.jsonl,
    ".ndjson": Format.jsonl,
    ".json": Format.jsonl,
    ".csv": Format.csv,
    ".tsv": Format.tsv,
    ".tab": Format.tsv,
}


def format_of_name(name: str) -> Format | None:
    return _SUFFIXES.get(PurePath(name).suffix.lower())


def guess_format(source: Source, column: str) -> Format:
    """By the file's name, or else by its first line."""
    if named := format_of_name(source.name):
        return named
    first = next((line for _, line in source.lines() if line.strip()), "")
    if re.match(r'\s*\[?\s*\{\s*"', first):
        return Format.jsonl
    # Excel saves "Unicode Text" as a table in a .txt file. There a comma is more likely prose.
    for delimiter in "\t" if source.name.lower().endswith(".txt") else _DELIMITERS:
        if len(cells := _cells(first, delimiter)) > 1 and matching_keys(cells, column):
            return Format.tsv if delimiter == "\t" else Format.csv
    return Format.text


def matching_keys(keys: Iterable[str], name: str) -> list[str]:
    """Those spelled exactly so, or else those that differ in letter case or outer spaces."""
    close = [key for key in keys if key.strip().casefold() == name.strip().casefold()]
    return [key for key in close if key.strip() == name] or close


def unused_name(name: str, taken: Iterable[str]) -> str:
    used, candidate, number = set(taken), name, 1
    while candidate in used:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def text_records(source: Source, column: str) -> Records:
    for number, line in source.lines():
        if line.strip():
            yield number, {column: line.removesuffix("\n")}


def json_records(source: Source, column: str) -> Records:
    """Objects or strings, one after another. They may span lines, or sit in an array."""
    text, start = "", 0
    for number, line in source.lines():
        text, start, at = text + line, start if text else number, 0
        while (at := _skip_between(text, at)) < len(text):
            try:
                value, at = _DECODER.raw_decode(text, at)
            except json.JSONDecodeError as error:
                if mended := _without_last_comma(text, error.pos):
                    text = mended
                    continue
                if error.pos >= len(text.rstrip()):
                    if number - start < _RECORD_LINES and len(text) <= MAX_LINE_CHARS:
                        break  # the value goes on in the next line
                    problem = "this record is too long; write each row as an object of its own"
                    raise source.error(start, problem) from None
                problem = f"invalid JSON: {error.msg.removesuffix(' at').lower()}"
                place = f"line {start + text.count(chr(10), at, error.pos)}, column {error.colno}"
                raise source.error(start, f"{problem} at {place}") from None
            except (ValueError, RecursionError):
                raise source.error(start, "a number is too long, or the nesting too deep") from None
            if not isinstance(value, dict | str):
                raise source.error(start, f'expected an object such as {{"{column}": "…"}}')
            yield start, value if isinstance(value, dict) else {column: value}
            start = number
        text = text[at:]
    if text:
        raise source.error(start, "invalid JSON: the file ends inside this record")


def _without_last_comma(text: str, fault: int) -> str | None:
    """Blanks a comma before a closing bracket. Python versions blame the one or the other."""
    comma = text.rfind(",", 0, fault + 1)
    match = _LAST_COMMA.match(text, max(comma, 0))
    return f"{text[:comma]} {text[comma + 1 :]}" if match and match.end() > fault else None


def _skip_between(text: str, at: int) -> int:
    match = _BETWEEN_RECORDS.match(text, at)
    return match.end() if match else at


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    is_spaced: bool  # a space follows each delimiter, and is no part of the cell
    cells: list[str]


def table_records(source: Source, column: str) -> Records:
    csv.field_size_limit(MAX_LINE_CHARS)
    header = _find_header(source, column)
    names: list[str] = []
    for position, cell in enumerate(header.cells, 1):
        names.append(unused_name(cell.strip() or f"column_{position}", names))
    for number, cells in _table_rows(source, header):
        stripped = [cell.strip() for cell in cells]
        if not any(stripped):
            continue
        if any(stripped[len(names) :]):
            raise source.error(
                number,
                f"{len(cells)} cells, but the header on line {header.line} has {len(names)}; "
                f"put a text that holds {header.delimiter!r} in double quotes",
            )
        # A column with no name, such as a data frame's index, is kept where it has values.
        yield (
            number,
            {
                name: cell
                for name, title, cell in zip(
                    names, header.cells, cells + [""] * len(names), strict=False
                )
                if cell or title.strip()
            },
        )


def first_title_line(source: Source, column: str) -> int | None:
    """The first line above a table's header that holds something, if any does."""
    header = _find_header(source, column)
    above = (pair for pair in islice(source.lines(), header.line) if pair[0] < header.line)
    return next((number for number, line in above if line.strip(f"{_DELIMITERS} \n")), None)


def _table_rows(source: Source, header: _Header) -> Iterator[tuple[int, list[str]]]:
    numbers: list[int] = []  # of the lines of the row being read

    def lines() -> Iterator[str]:
        for number, line in source.lines():
            if number > header.line:
                numbers.append(number)
                yield line

    rows = csv.reader(
        lines(), delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
    )
    try:
        for cells in rows:
            yield numbers[0], cells
            numbers.clear()
    except csv.Error:
        raise source.error(
            numbers[0],
            "a cell opens with a double quote, but none closes it at the cell's end; "
            'put the whole cell in quotes, and write "" for each quote inside it',
        ) from None


def _find_header(source: Source, column: str) -> _Header:
    """The first line with a cell of that name. Its delimiter is the file's."""
    head = list(islice(source.lines(), _HEADER_LINES))
    widest: list[str] = []
    widest_line, alone = 1, None
    for index, (number, line) in enumerate(head):
        for delimiter in _DELIMITERS:
            cells = _cells(line, delimiter)
            matches = matching_keys(cells, column)
            if matches and index and _is_data(cells, _cells(head[index - 1][1], delimiter)):
                continue
            if len(matches) > 1:
                raise source.error(number, f"{len(matches)} columns are named {column!r}")
            if matches and len(cells) > 1:
                is_spaced = line.count(f"{delimiter} ") >= len(cells) - 1
                return _Header(number, delimiter, is_spaced, cells)
            if matches:  # a title, unless no better header follows
                alone = alone or _Header(number, _NO_DELIMITER, False, cells)
            if len(cells) > len(widest) and line.strip():
                widest, widest_line = cells, number
    if alone:
        return alone
    if not widest:
        raise FileError(f"{source.name} is empty")
    raise source.error(widest_line, missing_column(column, widest))


def _is_data(cells: list[str], above: list[str]) -> bool:
    """A row with a number in it, right under a full row as wide, is data that holds the word."""
    is_under_full_row = len(cells) == len(above) and all(cell.strip() for cell in above)
    return is_under_full_row and any(re.fullmatch(r"\s*-?\d[\d.,]*\s*", cell) for cell in cells)


def missing_column(column: str, names: Iterable[str]) -> str:
    found = ", ".join(repr(name.strip()[:40]) for name in islice(names, 12)) or "nothing"
    return f"no column is named {column!r}, only {found}; name the text's with --column"


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
