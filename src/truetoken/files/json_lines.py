"""JSON objects or strings, one after another. They may span lines, or sit in an array."""

import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from truetoken.files.lines import Source
from truetoken.files.records import Record

_RECORD_LINES = 2000  # an unfinished JSON value is parsed again at each line
_SAMPLE_LINES = 50
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\[\]]+|(?://|#).*)*")
_LAST_COMMA = re.compile(r",\s*[}\]]")
_STARTS_RECORD = re.compile(r'\s*\{\s*"|"')
# Python writes a data frame's missing value as NaN, which is no JSON.
_DECODER = json.JSONDecoder(
    strict=False, parse_constant=lambda name: None if name == "NaN" else float(name)
)


class _Invalid(Exception):
    """The record cannot be parsed."""


def json_records(source: Source, column: str) -> Iterator[Record]:
    """Yields the file's records.

    With one record to a line, a broken one spoils only itself. Otherwise it is a FileError.
    """
    sample = list(islice((line for _, line in source.lines() if line.strip()), _SAMPLE_LINES))
    is_by_line = 2 * sum(bool(_STARTS_RECORD.match(line)) for line in sample) >= len(sample)
    lines = source.lines()
    again: deque[tuple[int, str]] = deque()  # lines that a broken record had taken in
    taken: list[tuple[int, str]] = []  # the unfinished record's lines
    text = ""
    while (pair := again.popleft() if again else next(lines, None)) or text:
        try:
            if pair is None:
                raise _Invalid("invalid JSON: the file ends inside this record")
            taken.append(pair)
            text, at, records = text + pair[1], 0, []
            while (at := _skip_between(text, at)) < len(text):
                if (found := _decode(text, at, taken[0][0])) is None:
                    break
                value, text, at = found
                records.append(_record(taken[0][0], value, column))
                taken = [pair]
            yield from records  # only now, so that a broken line is one bad row
            if not (text := text[at:]):
                taken = []
            elif len(taken) > _RECORD_LINES or len(text) > source.max_line_chars:
                raise _Invalid("this record is too long; write each row as an object of its own")
        except _Invalid as error:
            if not is_by_line:
                raise source.error(taken[0][0], str(error)) from None
            yield Record(taken[0][0], {}, str(error))
            again.extendleft(reversed(taken[1:]))
            text, taken = "", []


def _decode(text: str, at: int, line: int) -> tuple[Any, str, int] | None:
    """The value, the text without stray commas, and the value's end. None if it is unfinished."""
    while True:
        try:
            value, end = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            if mended := _without_last_comma(text, error.pos):
                text = mended
                continue
            if error.pos >= len(text.rstrip()):
                return None
            problem = error.msg.removesuffix(" at").lower()
            place = f"line {line + text.count(chr(10), at, error.pos)}, column {error.colno}"
            raise _Invalid(f"invalid JSON: {problem} at {place}") from None
        except (ValueError, RecursionError):
            raise _Invalid("a number is too long, or the nesting too deep") from None
        return value, text, end


def _record(line: int, value: Any, column: str) -> Record:
    if isinstance(value, dict):
        return Record(line, value)
    if isinstance(value, str):
        return Record(line, {column: value})
    raise _Invalid(f'expected an object such as {{"{column}": "…"}}')


def _without_last_comma(text: str, fault: int) -> str | None:
    """Blanks a comma before a closing bracket. Python versions blame the one or the other."""
    comma = text.rfind(",", 0, fault + 1)
    match = _LAST_COMMA.match(text, max(comma, 0))
    return f"{text[:comma]} {text[comma + 1 :]}" if match and match.end() > fault else None


def _skip_between(text: str, at: int) -> int:
    match = _BETWEEN_RECORDS.match(text, at)
    return match.end() if match else at
