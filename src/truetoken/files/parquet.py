"""Parquet files, read a few rows at a time."""

import base64
import math
from collections.abc import Iterator
from typing import Any

from truetoken.errors import MissingExtraError
from truetoken.files.lines import FileError, Source
from truetoken.files.records import NotText, Record

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**16  # without a buffer, a whole row group is read at once


def parquet_records(source: Source) -> Iterator[Record]:
    try:
        import pyarrow.parquet  # type: ignore[import-untyped]
    except ImportError:
        raise MissingExtraError.naming("parquet", "reading Parquet needs pyarrow") from None
    number = 0
    try:
        file = pyarrow.parquet.ParquetFile(source.file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            for cells in batch.to_pylist():
                number += 1
                yield Record(number, _plain(cells))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise FileError(f"{source.name} cannot be read as Parquet: {error}") from None


def _plain(value: Any) -> Any:
    """Converts a Parquet value to one that JSON can hold."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        try:
            return value.decode()  # older writers store text as bytes
        except UnicodeDecodeError:
            return NotText(base64.b64encode(value).decode())
    if isinstance(value, float):
        return None if math.isnan(value) else value
    return value if isinstance(value, str | int | None) else NotText(value)
