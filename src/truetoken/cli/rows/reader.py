"""Records to rows: finds each one's text, and removes what saving a file adds to a text."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from truetoken.cli.rows.lines import FileError, Source
from truetoken.cli.rows.records import (
    Format,
    first_title_line,
    json_records,
    matching_keys,
    missing_column,
    table_records,
    text_records,
)

logger = logging.getLogger(__name__)

_RECORDS = {
    Format.text: text_records,
    Format.jsonl: json_records,
    Format.csv: table_records,
    Format.tsv: table_records,
}
_PLAIN_SPACES = str.maketrans("\u00a0\u202f", "  ")
_AS_IT_IS = "; --verbatim scores text as it is"


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, Any]  # with the texts as they are scored
    context: str
    text: str
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Survey:
    num_rows: int
    columns: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class RowReader:
    source: Source
    format: Format
    column: str
    context_column: str | None
    verbatim: bool

    def __iter__(self) -> Iterator[Row]:
        for line, cells in _RECORDS[self.format](self.source, self.column):
            notes: list[str] = []
            context = ""
            # Spaces between a context and its text are part of what is scored.
            if self.context_column is not None:
                context = self._take(line, cells, self.context_column, notes, keeps="end")
            text = self._take(line, cells, self.column, notes, keeps="start" if context else "")
            if not text:
                notes.append("the text is empty, so it has no score")
            yield Row(line, cells, context, text, tuple(dict.fromkeys(notes)))

    def survey(self) -> Survey:
        """Reads the whole file, so that a fault shows before any work is done. Logs the notes."""
        num_rows, columns = 0, dict[str, None]()
        counts, first_lines = Counter[str](), dict[str, int]()
        for row in self:
            num_rows += 1
            columns.update(dict.fromkeys(row.cells))
            for note in row.notes:
                counts[note] += 1
                first_lines.setdefault(note, row.line)
        if not num_rows:
            raise FileError(f"{self.source.name} has no rows to score")
        is_table = self.format in (Format.csv, Format.tsv)
        if is_table and (title := first_title_line(self.source, self.column)):
            first_lines["what stands above the header was left out"] = title
        for note, line in first_lines.items():
            more = f" and {counts[note] - 1:,} more" if counts[note] > 1 else ""
            logger.warning("%s, line %d%s: %s", self.source.name, line, more, note)
        return Survey(num_rows, tuple(columns))

    def _take(
        self, line: int, cells: dict[str, Any], column: str, notes: list[str], keeps: str
    ) -> str:
        if not (keys := matching_keys(cells, column)):
            problem = missing_column(column, cells)
            if column != self.column:
                problem = problem.replace("text's with --", "context's with --context-")
            raise self.source.error(line, problem)
        if len(keys) > 1:
            raise self.source.error(line, f"{len(keys)} columns are named {column!r}")
        text = cells[keys[0]]
        if text is None:
            return ""
        if not isinstance(text, str):
            raise self.source.error(line, f"{keys[0]!r} must be a text, not {text!r:.60}")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise self.source.error(line, f"{keys[0]!r} holds half of a surrogate pair") from None
        if not self.verbatim:
            text = cells[keys[0]] = _tidy(text, keeps, notes)
        return text


def _tidy(text: str, keeps: str, notes: list[str]) -> str:
    """These differences cannot be seen, and yet each changes the tokens."""
    composed = unicodedata.normalize("NFC", text)
    spaced = composed.translate(_PLAIN_SPACES)
    trimmed = spaced if keeps == "start" else spaced.lstrip()
    trimmed = trimmed if keeps == "end" else trimmed.rstrip()
    for before, after, note in (
        (text, composed, "separate accents were joined to their letters (NFC)"),
        (composed, spaced, "no-break spaces were read as spaces"),
        (spaced, trimmed, "spaces around the text were removed"),
    ):
        if before != after:
            notes.append(note + _AS_IT_IS)
    return trimmed
