"""Records, which every format gives, and those of plain text."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from truetoken.files.lines import Source


class Record(NamedTuple):
    line: int  # the record's first line
    cells: dict[str, Any]
    error: str | None = None  # why this record cannot be used, though the others can


class NotText(str):
    """Stands in the output for a value that JSON cannot hold, such as bytes or a date."""


def text_records(source: Source, column: str) -> Iterator[Record]:
    for number, line in source.lines():
        if line.strip():
            yield Record(number, {column: line.rstrip("\r\n")})


def matching_keys(keys: Iterable[str], name: str) -> list[str]:
    """The keys that equal `name`, or else those that differ only in case or outer spaces."""
    close = [key for key in keys if key.strip().casefold() == name.strip().casefold()]
    return [key for key in close if key.strip() == name] or close


def missing_column(column: str, names: Iterable[str], flag: str) -> str:
    found = ", ".join(repr(name.strip()[:40]) for name in islice(names, 12)) or "nothing"
    return f"no column is named {column!r}, only {found}; name it with {flag}"


def unused_name(name: str, taken: Iterable[str]) -> str:
    used, candidate, number = set(taken), name, 1
    while candidate in used:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
