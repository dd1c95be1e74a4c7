"""The start of a GGUF file: its metadata, and where each tensor lies.

The `gguf` package's reader makes arrays for each token, which takes seconds on a large vocabulary.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from truetoken.checkpoints.files import Stamp, check_length, reading
from truetoken.checkpoints.gguf.tensor_types import TENSOR_TYPES, GgufTensor
from truetoken.errors import LoadError, UnsupportedModelError

MAGIC = b"GGUF"
# Many times what any model has. With these, a count that lies is refused quickly.
MAX_HEADER_BYTES = 128 << 20
_USUAL_HEADER_BYTES = 16 << 20  # holds a vocabulary of 256k tokens
_MAX_ENTRIES = 1 << 16
_MAX_STRINGS = 1 << 22

# By the number of a value's type.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Header:
    path: Path
    # A list of strings is a list of bytes, and a list of numbers is a NumPy array.
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]
    is_ollamas: bool = False  # the file was written by Ollama's converter


def read_header(path: Path, usual_bytes: int = _USUAL_HEADER_BYTES) -> Header:
    with reading(path), path.open("rb") as file:

        def read_start(num_bytes: int) -> bytes:
            file.seek(0)
            return file.read(num_bytes)

        return header_from(read_start, path, Stamp.of(file), usual_bytes)


def header_from(
    read_start: Callable[[int], bytes],
    path: Path,
    stamp: Stamp,
    usual_bytes: int = _USUAL_HEADER_BYTES,
) -> Header:
    """Asks `read_start` for more and more of the file, until the header is whole."""
    num_bytes = usual_bytes
    while True:
        start = read_start(min(num_bytes, stamp.size))
        check_length(path, len(start), min(num_bytes, stamp.size))
        try:
            return parse_header(start, path, stamp)
        except EOFError:  # parse_header refuses a header past the limit, so this ends
            num_bytes = min(4 * num_bytes, MAX_HEADER_BYTES)


def parse_header(start: bytes, path: Path, stamp: Stamp) -> Header:
    """Checks that the tensors fill the file. Raises EOFError if `start` is too little of it."""
    file_bytes = stamp.size
    reader = _Reader(start, path, file_bytes)
    _check_kind(reader)
    num_tensors, num_keys = reader.count(_MAX_ENTRIES), reader.count(_MAX_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(num_keys):
        if (key := reader.name()) in metadata:
            reader.damaged(f"it has the key {key} twice")
        metadata[key] = reader.value(key)
    entries = [_read_entry(reader) for _ in range(num_tensors)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        reader.damaged(f"general.alignment is {alignment!r:.40}, which is no power of two")
    data_start = reader.position + -reader.position % alignment
    tensors: dict[str, GgufTensor] = {}
    expected, previous = 0, "the header"
    for offset, name, shape, encoding, num_bytes in sorted(entries):
        if name in tensors:
            reader.damaged(f"it has the tensor {name} twice")
        if offset != expected:
            reader.damaged(
                f"{name} starts at byte {offset:,} of the data, "
                f"but the size of {previous} puts it at {expected:,}"
            )
        place = data_start + offset
        tensors[name] = GgufTensor(name, shape, encoding, path, place, num_bytes, stamp)
        expected, previous = offset + num_bytes + -num_bytes % alignment, f"tensor {name}"
    check_length(
        path, file_bytes, max((t.offset + t.num_bytes for t in tensors.values()), default=0)
    )
    if tensors and file_bytes > data_start + expected:
        extra = file_bytes - data_start - expected
        reader.damaged(f"the size of {previous} leaves {extra:,} bytes over at the end")
    return Header(path, metadata, tensors)


class _Reader:
    def __init__(self, data: bytes, path: Path, file_bytes: int) -> None:
        self.path = path
        self.position = 0
        self._data = data
        self._file_bytes = file_bytes

    def damaged(self, reason: str) -> NoReturn:
        raise LoadError(f"{self.path} is damaged: {reason}")

    def take(self, num_bytes: int) -> bytes:
        self._reach(self.position + num_bytes)
        self.position += num_bytes
        return self._data[self.position - num_bytes : self.position]

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, most: int, code: str = "Q") -> int:
        count: int = self.scalar(code)
        if count > most:
            self.damaged(f"a count at byte {self.position:,} is {count:,}; the limit is {most:,}")
        return count

    def name(self) -> str:
        name = self.take(self.count(1024)).decode(errors="replace")
        if not name.isprintable():
            self.damaged(f"the name {name!r:.80} is not printable")
        return name

    def value(self, key: str) -> Any:
        kind = self.scalar("I")
        if kind == _FLOAT32:  # as its author wrote it: 1e-05, not 9.999999747378752e-06
            return float(str(np.float32(self.scalar("f"))))
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.take(self.count(MAX_HEADER_BYTES))
        if kind == _ARRAY and (kind := self.scalar("I")) == _STRING:
            return self._strings(self.count(_MAX_STRINGS))
        if kind not in _SCALARS:
            self.damaged(f"{key} has a value of the unknown type {kind}")
        dtype = np.dtype(f"<{_SCALARS[kind]}")
        return np.frombuffer(self.take(self.count(MAX_HEADER_BYTES) * dtype.itemsize), dtype)

    def _strings(self, count: int) -> list[bytes]:
        """Reads `count` strings.

        This loop is hot: a vocabulary and its merges have up to a million.
        """
        data, end, length_at = self._data, self.position, _LENGTH.unpack_from
        limit = len(data) - _LENGTH.size
        strings = []
        for _ in range(count):
            if end > limit:
                self._reach(end + _LENGTH.size)
            start = end + 8
            end = start + length_at(data, end)[0]
            strings.append(data[start:end])
        self._reach(end)
        self.position = end
        return strings

    def _reach(self, end: int) -> None:
        if end > len(self._data):
            if end > MAX_HEADER_BYTES:
                self.damaged(f"a length in its header leads to byte {end:,}")
            check_length(self.path, self._file_bytes, end)
            raise EOFError


def _check_kind(reader: _Reader) -> None:
    magic = reader.take(len(MAGIC))
    if magic == b"vers":
        raise LoadError(f"{reader.path} is a Git LFS pointer, not the weights: run `git lfs pull`")
    if magic[::-1] in (b"ggml", b"ggmf", b"ggjt"):
        raise LoadError(f"{reader.path} is in the GGML format that came before GGUF")
    if magic != MAGIC:
        raise LoadError(f"{reader.path} is not a GGUF file")
    version = reader.scalar("I")
    if version in (2 << 24, 3 << 24):
        raise UnsupportedModelError(f"{reader.path} is big-endian, which truetoken does not read")
    if version not in (2, 3):
        raise UnsupportedModelError(
            f"{reader.path} has GGUF version {version}, and truetoken reads versions 2 and 3"
        )


def _read_entry(reader: _Reader) -> tuple[int, str, tuple[int, ...], str, int]:
    name = reader.name()
    shape = tuple(reversed([reader.scalar("Q") for _ in range(reader.count(4, "I"))])) or (1,)
    number, offset = reader.scalar("I"), reader.scalar("Q")
    if number not in TENSOR_TYPES:
        raise UnsupportedModelError(f"{reader.path}: tensor {name} has the unknown type {number}")
    encoding, block_size, block_bytes = TENSOR_TYPES[number]
    if 0 in shape or shape[-1] % block_size:
        reader.damaged(f"tensor {name} has shape {list(shape)}, which {encoding} cannot hold")
    return offset, name, shape, encoding, math.prod(shape) // block_size * block_bytes
