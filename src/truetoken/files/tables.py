"""CSV and TSV: finds the header, the delimiter and the quoting, and gives each row's cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import islice, pairwise

from truetoken.files.formulas import unguarded
from truetoken.files.lines import MAX_LINE_CHARS, FileError, Source
from truetoken.files.records import Record, matching_keys, missing_column, unused_name

DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_HEADER_LINES = 50  # titles and export details above a header take no more than this
_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')
_OUR_COLUMNS = (
    {"logprob", "token_count", "perplexity"},
    {"label", "probability", "error"},
    {"position", "surprisal", "context_tokens"},
)
_AS_TEXT = "--quoting none reads quotes as text"


class Quoting(StrEnum):
    double = "double"
    none = "none"


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    is_spaced: bool  # a space follows each delimiter, and is no part of the cell
    cells: list[str]
    quoting: Quoting = Quoting.double


class Table:
    """Without `quoting`, commas and the like mean CSV's quotes, and a TSV's own lines decide."""

    def __init__(
        self,
        source: Source,
        column: str,
        quoting: Quoting | None,
        is_tsv: bool,
        undoes_guard: bool,
        column_flag: str,
    ) -> None:
        csv.field_size_limit(MAX_LINE_CHARS)
        self._source, self._is_told = source, quoting is not None
        self._header = header = _find_header(source, column, column_flag)
        self.notes: dict[str, int] = {}  # on the whole file, each with its first line
        above = (pair for pair in islice(source.lines(), header.line) if pair[0] < header.line)
        if title := next((n for n, line in above if line.strip(f"{DELIMITERS} \r\n")), None):
            self.notes["what stands above the header was left out"] = title
        is_tsv = header.delimiter == "\t" or (is_tsv and header.delimiter == _NO_DELIMITER)
        if quoting is None and is_tsv:
            quoting = self._quoting_of_tsv()
        # Taken verbatim, an apostrophe is a guard only in a table that we wrote.
        is_ours = any(columns <= set(header.cells) for columns in _OUR_COLUMNS)
        self._undoes_guard = undoes_guard and (is_ours or not source.is_verbatim)
        self._notes_guard = not is_ours
        cells = self._texts(header.cells, header.line)
        self._header = replace(header, cells=cells, quoting=quoting or Quoting.double)

    @property
    def delimiter(self) -> str | None:
        """None if there is only one column."""
        return None if self._header.delimiter == _NO_DELIMITER else self._header.delimiter

    def __iter__(self) -> Iterator[Record]:
        header = self._header
        names: list[str] = []
        for position, cell in enumerate(header.cells, 1):
            names.append(unused_name(cell.strip() or f"column_{position}", names))
        for number, lines, cells in self._rows():
            if not any(cell.strip() for cell in cells):
                # pandas writes a missing value as "" where it is the row's only cell.
                if len(names) == 1 and '"' in lines[0]:
                    yield Record(number, {names[0]: ""})
                elif len(cells) > 1:
                    self.notes.setdefault("rows with no values were left out", number)
                continue
            if len(lines) > 1 and not self._is_told and self._look_like_rows(lines):
                note = f"a quoted cell takes in lines that look like rows; {_AS_TEXT}"
                self.notes.setdefault(note, number)
            error = None
            if any(cell.strip() for cell in cells[len(names) :]):
                error = (
                    f"{len(cells)} cells, but the header on line {header.line} has {len(names)}; "
                    f"put a text that holds {header.delimiter!r} in double quotes"
                )
            texts = self._texts(cells, number)
            # A column with no name, such as a data frame's index, is kept where it has values.
            columns = zip(names, header.cells, texts + [""] * len(names), strict=False)
            kept = {name: cell for name, title, cell in columns if cell or title.strip()}
            yield Record(number, kept, error)

    def _texts(self, cells: list[str], line: int) -> list[str]:
        texts = list(map(unguarded, cells)) if self._undoes_guard else cells
        if texts != cells and self._notes_guard:
            note = (
                "an apostrophe before =, +, - or @ was read as a spreadsheet's guard, and removed"
            )
            self.notes.setdefault(f"{note}; --verbatim takes text as it is", line)
        return texts

    def _look_like_rows(self, lines: list[str]) -> bool:
        delimiter, width = self._header.delimiter, len(self._header.cells)
        if delimiter == "\t":  # rare inside a text
            return all("\t" in line for line in lines)
        return width > 1 and all(line.count(delimiter) >= width - 1 for line in lines)

    def _body(self) -> Iterator[tuple[int, str]]:
        return (pair for pair in self._source.lines() if pair[0] > self._header.line)

    def _rows(self) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each row's first line's number, its lines and its cells."""
        taken: list[tuple[int, str]] = []

        def lines() -> Iterator[str]:
            for pair in self._body():
                taken.append(pair)
                yield pair[1]

        rows = csv.reader(
            lines(),
            delimiter=self._header.delimiter,
            skipinitialspace=self._header.is_spaced,
            quoting=csv.QUOTE_NONE if self._header.quoting is Quoting.none else csv.QUOTE_MINIMAL,
            strict=True,
        )
        try:
            for cells in rows:
                yield taken[0][0], [line for _, line in taken], cells
                taken.clear()
        except csv.Error:
            raise self._source.error(
                taken[0][0],
                "a cell opens with a double quote, but none closes it at the cell's end; put the "
                f'whole cell in quotes, and write "" for each quote inside it, or {_AS_TEXT}',
            ) from None

    def _quoting_of_tsv(self) -> Quoting:
        """Spreadsheets and pandas quote cells as in CSV. Most other programs never do."""
        width = len(self._header.cells)
        first_quoted = first_stray = None
        for number, line in self._body():
            if '"' not in line:
                continue
            cells = [cell.strip() for cell in line.split("\t")]
            if len(cells) < width or any(cells[width:]):
                return Quoting.double  # only quotes explain a row that is broken up like this
            for cell in cells:
                if not _QUOTED_CELL.fullmatch(cell):
                    first_stray = first_stray or (number if '"' in cell else None)
                elif '""' in cell:
                    return Quoting.double
                else:
                    first_quoted = first_quoted or number
        if first_stray is None:
            if first_quoted:
                self.notes[f"the quotes round a cell were removed; {_AS_TEXT}"] = first_quoted
            return Quoting.double
        if width == 1 and (opened := self._first_cell_of_several_lines()):
            raise self._source.error(
                opened,
                "a quote opens here and closes on a later line, which may be one row or several; "
                "say which with --quoting double or --quoting none",
            )
        note = "quotes were read as text; --quoting double reads them as in CSV"
        self.notes[note] = first_stray
        return Quoting.none

    def _first_cell_of_several_lines(self) -> int | None:
        """None also if the file makes no sense with quoting."""
        try:
            return min((n for n, lines, _ in self._rows() if len(lines) > 1), default=None)
        except FileError:
            return None


def _find_header(source: Source, column: str, flag: str) -> _Header:
    """The first line with a cell of that name. Its delimiter is the file's."""
    head = list(islice(source.lines(), _HEADER_LINES))
    alone = None
    for index, (number, line) in enumerate(head):
        for delimiter in DELIMITERS:
            cells = split_line(line, delimiter)
            matches = matching_keys(cells, column)
            if matches and index and _is_data(cells, split_line(head[index - 1][1], delimiter)):
                continue
            if len(matches) > 1:
                raise source.error(number, f"{len(matches)} columns are named {column!r}")
            if matches and len(cells) > 1:
                is_spaced = line.count(f"{delimiter} ") >= len(cells) - 1
                return _Header(number, delimiter, is_spaced, cells)
            if matches:  # a title, unless no better header follows
                alone = alone or _Header(number, _NO_DELIMITER, False, cells)
    if alone:
        return alone
    if not any(line.strip() for _, line in head):
        raise FileError(f"{source.name} is empty")
    number, cells = _likeliest_header(head)
    raise source.error(number, missing_column(column, cells, flag))


def _likeliest_header(head: list[tuple[int, str]]) -> tuple[int, list[str]]:
    """The first line that is as wide as most are, which a title above it seldom is."""

    def of_usual_width(delimiter: str) -> list[tuple[int, list[str]]]:
        rows = [(number, split_line(line, delimiter)) for number, line in head if line.strip()]
        counts = Counter(len(cells) for _, cells in rows)
        usual = max(counts, key=lambda width: (counts[width], width))
        return [(number, cells) for number, cells in rows if len(cells) == usual]

    rows = max(map(of_usual_width, DELIMITERS), key=lambda rows: (len(rows[0][1]) > 1, len(rows)))
    if len(rows[0][1]) == 1:  # only a blank line sets a title apart from one column
        gaps = (b for a, b in pairwise(rows[:4]) if b[0] > a[0] + 1)
        return next(gaps, rows[0])
    # A spreadsheet pads a title with empty cells, and may divide it at its own commas.
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    least = max(max(filled) - 1, 2)  # a data frame's index has no name
    return next((row for row, count in zip(rows, filled, strict=True) if count >= least), rows[0])


def _is_data(cells: list[str], above: list[str]) -> bool:
    """A row with a number in it, right under a full row as wide, is data that holds the word."""
    is_under_full_row = len(cells) == len(above) and all(cell.strip() for cell in above)
    return is_under_full_row and any(re.fullmatch(r"\s*-?\d[\d.,]*\s*", cell) for cell in cells)


def split_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
