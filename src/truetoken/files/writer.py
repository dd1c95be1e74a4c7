"""Turns a row and its results into one record of JSONL, CSV or TSV."""

import csv
import io
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from truetoken.files.formulas import guarded, unguarded
from truetoken.files.records import unused_name


class TableStyle(NamedTuple):
    """How a table is written."""

    delimiter: str
    decimal_mark: str = "."
    has_bom: bool = False
    has_reversible_guard: bool = True  # see formulas.py


class RowWriter:
    """Writes a table, or with no `style` JSONL. `results` names the new columns.

    JSONL has an `optional` result only where it has a value, and a table only if it is marked True.
    """

    def __init__(
        self,
        style: TableStyle | None,
        columns: Sequence[str],
        results: Sequence[str],
        optional: Mapping[str, bool],
    ) -> None:
        self._style, self._columns, self._optional = style, columns, optional
        # An earlier run's results are columns like any other.
        self._names: dict[str, str] = {}
        for name in results:
            self._names[name] = unused_name(name, [*columns, *self._names.values()])
        self._all = [*columns, *(self._names[x] for x in results if optional.get(x, True))]
        self.header = b""
        if style:
            self.header = _encode("\ufeff" * style.has_bom + _table_row(style, self._all) + "\n")

    def record(self, cells: Mapping[str, Any], results: Mapping[str, Any]) -> bytes:
        row = dict(cells)
        for name, column in self._names.items():
            if (value := results.get(name)) is not None or name not in self._optional:
                is_infinite = isinstance(value, float) and not math.isfinite(value)
                row[column] = None if is_infinite else value
        if self._style:
            return _encode(_table_row(self._style, map(row.get, self._all)) + "\n")
        return _encode(json.dumps(row, ensure_ascii=False) + "\n")

    def opening(self, cells: Mapping[str, Any]) -> bytes:
        """What the record of these cells starts with, whatever its results."""
        if self._style:
            return _encode(_table_row(self._style, [*map(cells.get, self._columns), None]))
        return _encode(json.dumps(cells, ensure_ascii=False).removesuffix("}") + ", " * bool(cells))

    def text_in(self, record: bytes, result: str) -> str | None:
        """Reads a result that is a text back from a record."""
        line, column = record.decode(errors="replace"), self._names[result]
        try:
            if self._style is None:
                return json.loads(line)[column]  # type: ignore[no-any-return]
            cells = next(csv.reader(io.StringIO(line, newline=""), delimiter=self._style.delimiter))
            return unguarded(cells[self._all.index(column)]) or None
        except (ValueError, LookupError, csv.Error):  # somebody has edited a finished row
            return None


def _table_row(style: TableStyle, values: Iterable[Any]) -> str:
    line = io.StringIO()
    # With its own line end, the writer quotes a cell that holds either kind of break.
    csv.writer(line, delimiter=style.delimiter).writerow(_cell(style, value) for value in values)
    return line.getvalue().removesuffix("\r\n")


def _cell(style: TableStyle, value: Any) -> str:
    if isinstance(value, str):
        return guarded(value, is_reversible=style.has_reversible_guard)
    text = "" if value is None else json.dumps(value, ensure_ascii=False)
    return text.replace(".", style.decimal_mark) if isinstance(value, float) else text


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
