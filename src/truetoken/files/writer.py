"""Turns a row and its results into one record of JSONL, CSV or TSV."""

import csv
import io
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from truetoken.files.formats import Format
from truetoken.files.formulas import guarded
from truetoken.files.records import unused_name


class RowWriter:
    """`results` names the new columns. JSONL has an `optional` one only where it has a value, and
    a table only if it is marked True.
    """

    def __init__(
        self,
        format: Format,
        columns: Sequence[str],
        results: Sequence[str],
        optional: Mapping[str, bool],
        *,
        with_bom: bool = False,
        has_reversible_guard: bool = True,
    ) -> None:
        self._has_reversible_guard = has_reversible_guard
        self._format, self._columns, self._optional = format, columns, optional
        self.is_table = format is not Format.jsonl
        # An earlier run's results are columns like any other.
        self._names: dict[str, str] = {}
        for name in results:
            self._names[name] = unused_name(name, [*columns, *self._names.values()])
        self._all = [*columns, *(self._names[x] for x in results if optional.get(x, True))]
        header = "\ufeff" * with_bom + self._table_row(self._all) + "\n"
        self.header = _encode(header) if self.is_table else b""

    def record(self, cells: Mapping[str, Any], results: Sequence[Any]) -> bytes:
        row = dict(cells)
        for (name, column), value in zip(self._names.items(), results, strict=True):
            if value is not None or name not in self._optional:
                is_infinite = isinstance(value, float) and not math.isfinite(value)
                row[column] = None if is_infinite else value
        if self.is_table:
            return _encode(self._table_row(map(row.get, self._all)) + "\n")
        return _encode(json.dumps(row, ensure_ascii=False) + "\n")

    def opening(self, cells: Mapping[str, Any]) -> bytes:
        """What the record of these cells starts with, whatever its results."""
        if self.is_table:
            return _encode(self._table_row([*map(cells.get, self._columns), None]))
        return _encode(json.dumps(cells, ensure_ascii=False).removesuffix("}"))

    def _table_row(self, values: Iterable[Any]) -> str:
        line = io.StringIO()
        # With its own line end, the writer quotes a cell that holds either kind of break.
        delimiter = "\t" if self._format is Format.tsv else ","
        csv.writer(line, delimiter=delimiter).writerow(map(self._cell, values))
        return line.getvalue().removesuffix("\r\n")

    def _cell(self, value: Any) -> str:
        if isinstance(value, str):
            return guarded(value, is_reversible=self._has_reversible_guard)
        return "" if value is None else json.dumps(value, ensure_ascii=False)


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
