"""Writes scored rows, each whole and at once, so that an interrupted run keeps what it finished."""

import csv
import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

from truetoken.cli.rows.records import Format, unused_name
from truetoken.service.scoring import perplexity

_RESULTS = ("logprob", "token_count", "perplexity")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"\s*[+-]?[.,]?\d[\d.,]*(?:[eE][+-]?\d+)?%?\s*")


class RowWriter:
    def __init__(
        self, file: BinaryIO, format: Format, columns: Sequence[str], *, with_bom: bool
    ) -> None:
        self._file, self._format = file, format
        # An earlier run's results are columns like any other.
        self._results = [unused_name(name, columns) for name in _RESULTS]
        self._columns = [*columns, *self._results]
        if format is not Format.jsonl:
            self._put("\ufeff" * with_bom + self._table_row(self._columns))

    def write(self, cells: Mapping[str, Any], logprob: float, num_tokens: int) -> None:
        values = [logprob, num_tokens, perplexity(logprob, num_tokens)] if num_tokens else []
        finite = [value if math.isfinite(value) else None for value in values]
        row = {**cells, **dict(zip(self._results, finite or [None, 0, None], strict=True))}
        if self._format is Format.jsonl:
            self._put(json.dumps(row, ensure_ascii=False) + "\n")
        else:
            self._put(self._table_row([row.get(name) for name in self._columns]))

    def _table_row(self, values: Sequence[Any]) -> str:
        line = io.StringIO()
        # With its own line end, the writer quotes a cell that holds either kind of break.
        delimiter = "\t" if self._format is Format.tsv else ","
        csv.writer(line, delimiter=delimiter).writerow(map(_cell, values))
        return line.getvalue().removesuffix("\r\n") + "\n"

    def _put(self, text: str) -> None:
        self._file.write(text.encode(errors="backslashreplace"))
        self._file.flush()


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running a text as a formula."""
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
