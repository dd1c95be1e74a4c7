"""The formats that are read, and which of them a file has."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import PurePath

from truetoken.files.json_lines import json_records
from truetoken.files.lines import Source
from truetoken.files.parquet import parquet_records
from truetoken.files.records import Record, matching_keys, text_records
from truetoken.files.tables import DELIMITERS, Quoting, Table, split_line


class Format(StrEnum):
    text = "text"
    jsonl = "jsonl"
    csv = "csv"
    tsv = "tsv"
    parquet = "parquet"


_SUFFIXES = {
    ".jsonl": Format.jsonl,
    ".ndjson": Format.jsonl,
    ".json": Format.jsonl,
    ".csv": Format.csv,
    ".tsv": Format.tsv,
    ".tab": Format.tsv,
    ".parquet": Format.parquet,
}


def format_of_name(name: str) -> Format | None:
    return _SUFFIXES.get(PurePath(name).suffix.lower())


def guess_format(source: Source, column: str) -> Format:
    """By the file's name, or else by its first line."""
    if source.is_parquet:
        return Format.parquet
    if named := format_of_name(source.name):
        return named
    first = next((line for _, line in source.lines() if line.strip()), "")
    if re.match(r'\s*\[?\s*\{\s*"', first):
        return Format.jsonl
    # Excel saves "Unicode Text" as a table in a .txt file. There a comma is more likely prose.
    for delimiter in "\t" if source.name.lower().endswith(".txt") else DELIMITERS:
        if len(cells := split_line(first, delimiter)) > 1 and matching_keys(cells, column):
            return Format.tsv if delimiter == "\t" else Format.csv
    return Format.text


@dataclass(frozen=True)
class Records:
    """A file's records, which can be read more than once."""

    source: Source
    format: Format
    column: str  # a table's header has it, and a bare text goes under it
    quoting: Quoting | None = None
    undoes_guard: bool = True  # see formulas.py
    column_flag: str = "--column"

    def __iter__(self) -> Iterator[Record]:
        match self.format:
            case Format.text:
                return text_records(self.source, self.column)
            case Format.jsonl:
                return json_records(self.source, self.column)
            case Format.parquet:
                return parquet_records(self.source)
        return iter(self._table)

    @property
    def is_table(self) -> bool:
        return self.format in (Format.csv, Format.tsv)

    @property
    def delimiter(self) -> str | None:
        """A table's, if it has more than one column."""
        return self._table.delimiter if self.is_table else None

    @property
    def notes(self) -> dict[str, int]:
        """What was assumed in reading the file, each with its first line."""
        return self._table.notes if self.is_table else {}

    @cached_property
    def _table(self) -> Table:
        is_tsv = self.format is Format.tsv
        return Table(
            self.source, self.column, self.quoting, is_tsv, self.undoes_guard, self.column_flag
        )
