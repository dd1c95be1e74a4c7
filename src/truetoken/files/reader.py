"""Records to rows: finds each one's text, and removes what saving a file adds to a text."""

import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from truetoken.files.formats import Records
from truetoken.files.lines import FileError, Source
from truetoken.files.records import NotText, matching_keys, missing_column

logger = logging.getLogger(__name__)

_PLAIN_SPACES = str.maketrans("\u00a0\u202f", "  ")
_AS_IT_IS = "; --verbatim takes text as it is"
_MISSING_VALUES = {"NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "\\N"}
_MAX_KINDS_OF_NOTE = 20
# With three digits after it, the mark may divide thousands.
_DECIMAL = re.compile(r"\s*[+-]?\d+([.,])(?!\d{3}\b)\d+\s*")


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, Any]  # with the texts as they are used
    context: str = ""
    text: str = ""
    notes: tuple[str, ...] = ()
    error: str | None = None
    spans: list[Any] | None = None  # pieces of the text, or pairs of offsets into it


@dataclass(frozen=True)
class Survey:
    num_rows: int
    columns: tuple[str, ...]
    decimal_marks: set[str]  # those that the cells' numbers have


class Notes:
    """Logs each kind of remark once, with its first line and its count, on closing."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._counts, self._first_lines = Counter[str](), dict[str, int]()

    def add(self, line: int, note: str) -> None:
        if note not in self._counts and len(self._counts) >= _MAX_KINDS_OF_NOTE:
            note = "other faults or remarks"
        self._counts[note] += 1
        self._first_lines.setdefault(note, line)

    def close(self) -> None:
        for note, line in self._first_lines.items():
            more = f" and {self._counts[note] - 1:,} more" if self._counts[note] > 1 else ""
            logger.warning("%s%s: %s", self._source.place(line), more, note)


def survey(rows: Iterable[Row], records: Records) -> Survey:
    """Reads the whole file, so that a fault shows before any work is done. Logs the notes."""
    source = records.source
    num_rows, num_bad, first_bad = 0, 0, None
    columns, marks, notes = dict[str, None](), set[str](), Notes(source)
    for row in rows:
        num_rows += 1
        columns.update(dict.fromkeys(row.cells))
        for cell in row.cells.values() if records.is_table else ():
            if number := _DECIMAL.fullmatch(cell):
                marks.add(number[1])
        if row.error:
            num_bad, first_bad = num_bad + 1, first_bad or row
        for note in (row.error,) if row.error else row.notes:
            notes.add(row.line, note)
    if not num_rows:
        raise FileError(f"{source.name} has no rows")
    if first_bad and num_bad == num_rows:
        raise source.error(first_bad.line, str(first_bad.error))
    for note, line in records.notes.items():
        notes.add(line, note)
    notes.close()
    return Survey(num_rows, tuple(columns), marks)


class BadCell(Exception):
    """The row has no text to use."""


@dataclass(frozen=True)
class TextRows:
    records: Records
    context_column: str | None = None
    verbatim: bool = False
    spans_column: str | None = None
    has_separator: bool = False  # something else goes between a context and its text

    def __iter__(self) -> Iterator[Row]:
        for line, cells, error in self.records:
            try:
                row = Row(line, cells, error=error) if error else self._row(line, cells)
            except BadCell as problem:
                row = Row(line, cells, error=str(problem))
            yield row

    def _row(self, line: int, cells: dict[str, Any]) -> Row:
        notes: list[str] = []
        context = ""
        # Without a separator, spaces between a context and its text are part of what is scored.
        if self.context_column is not None:
            keeps = "" if self.has_separator else "end"
            context = self._take(cells, self.context_column, "--context-column", notes, keeps)
        spans = self._spans(cells, self.spans_column) if self.spans_column else None
        keeps = "start" if context and not self.has_separator else ""
        stored = [cells[key] for key in matching_keys(cells, self.records.column)]
        text = self._take(cells, self.records.column, "--column", notes, keeps)
        if text and spans and not self.verbatim:
            spans = _tidy_spans(spans, stored[0], text)
        if not text:
            notes.append("the text is empty, so it has no result")
        elif text in _MISSING_VALUES and self.records.is_table:
            notes.append(f"{text} may stand for a missing value, but it is taken as text")
        return Row(line, cells, context, text, tuple(dict.fromkeys(notes)), spans=spans)

    def _spans(self, cells: dict[str, Any], column: str) -> list[Any] | None:
        spans = cells[key_of(cells, column, "--spans-column")]
        if isinstance(spans, str):
            with suppress(ValueError, RecursionError):
                spans = json.loads(spans) if spans.strip() else None
        if spans is None or (isinstance(spans, list) and all(map(_is_span, spans))):
            return spans
        raise BadCell(f'{column!r} must be a JSON list such as ["The old", "man"] or [[0, 7]]')

    def _take(
        self, cells: dict[str, Any], column: str, flag: str, notes: list[str], keeps: str
    ) -> str:
        key = key_of(cells, column, flag)
        text = cells[key]
        if text is None:
            return ""
        if isinstance(text, NotText):
            raise BadCell(f"{key!r} must be a text, not a date, a decimal or non-UTF-8 bytes")
        if not isinstance(text, str):
            raise BadCell(f"{key!r} must be a text, not {text!r:.60}")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadCell(f"{key!r} holds half of a surrogate pair") from None
        if not self.verbatim:
            text = cells[key] = tidy(text, keeps, notes)
        return text


def key_of(cells: dict[str, Any], column: str, flag: str) -> str:
    if not (keys := matching_keys(cells, column)):
        raise BadCell(missing_column(column, cells, flag))
    if len(keys) > 1:
        raise BadCell(f"{len(keys)} columns are named {column!r}")
    return keys[0]


def _is_span(span: object) -> bool:
    return isinstance(span, str) or (isinstance(span, list) and list(map(type, span)) == [int, int])


def _tidy_spans(spans: list[Any], stored: str, text: str) -> list[Any]:
    """The spans of a text that has been tidied. Offsets hold only if no character has moved."""
    has_moved = not stored.translate(_PLAIN_SPACES).startswith(text)
    if has_moved and not all(isinstance(span, str) for span in spans):
        raise BadCell(f"the spans' offsets would not fit the text once it is tidied{_AS_IT_IS}")
    return [tidy(span, "", []) if isinstance(span, str) else span for span in spans]


def tidy(text: str, keeps: str, notes: list[str]) -> str:
    """Removes differences that cannot be seen, and yet change the tokens, and notes each.

    Spaces stay at the side that it `keeps`: "start", "end", "both" or none.
    """
    composed = unicodedata.normalize("NFC", text)
    spaced = composed.translate(_PLAIN_SPACES)
    trimmed = spaced if keeps in ("start", "both") else spaced.lstrip()
    trimmed = trimmed if keeps in ("end", "both") else trimmed.rstrip()
    for before, after, note in (
        (text, composed, "separate accents were joined to their letters (NFC)"),
        (composed, spaced, "no-break spaces were read as spaces"),
        (spaced, trimmed, "spaces around the text were removed"),
    ):
        if before != after:
            notes.append(note + _AS_IT_IS)
    return trimmed
