"""A file of packed matrices: their panels, their descriptions, a JSON index, and its length.

Only the build that wrote a file reads it, and only once its digest has been checked.
"""

import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import orjson
import xxhash

from truetoken.checkpoints.files import content_digest, reading
from truetoken.errors import LoadError
from truetoken.kernels import _native
from truetoken.kernels.program import Floats, Matrix

WEIGHT_FILE_VERSION = 1
_LENGTH_BYTES = 8


class MappedWeights:
    """A `MatrixStore` whose matrices lie in the page cache, which processes share."""

    def __init__(self, path: Path, digest: str, kernels: _native.Kernels) -> None:
        """Raises LoadError if the file is damaged."""
        self.path, damaged = path, LoadError(f"{path} is damaged")
        with reading(path), path.open("rb") as file:
            if not (size := os.fstat(file.fileno()).st_size):
                raise damaged
            mapping = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ)
        # Where the file system has large pages, they save as many TLB misses as copied weights do.
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        if content_digest(path, lambda _: xxhash.xxh3_128_hexdigest(mapping)) != digest:
            raise damaged
        length = int.from_bytes(mapping[-_LENGTH_BYTES:], "little")
        self._index = orjson.loads(mapping[-_LENGTH_BYTES - length : -_LENGTH_BYTES])
        self._bytes, self._kernels = np.frombuffer(mapping, np.uint8), kernels
        self.num_bytes = size

    def matrix(self, key: str, bias: Floats, pack: Callable[[], Matrix]) -> Matrix:
        if key not in self._index:
            return pack()
        data, description = (self._bytes[start:end] for start, end in self._index[key])
        return _native.Matrix(self._kernels, description.tobytes(), data, bias)


class WeightWriter:
    """A `MatrixStore` that writes each matrix and forgets it, so a model need not fit in memory."""

    def __init__(
        self, file: BinaryIO, kernels: _native.Kernels, on_written: Callable[[int], object]
    ) -> None:
        self._file, self._kernels, self._on_written = file, kernels, on_written
        self._digest = xxhash.xxh3_128()
        self._matrices: dict[str, tuple[tuple[int, int], bytes]] = {}
        self._zeros = mmap.mmap(-1, 1)

    def matrix(self, key: str, bias: Floats, pack: Callable[[], Matrix]) -> Matrix:
        """Returns a matrix of the right shape, which takes no memory and must never be run."""
        packed = cast(_native.Matrix, pack())
        description = packed.save(data := np.zeros(packed.saved_bytes, np.uint8))
        self._matrices[key] = self._write(data.data), description
        self._on_written(data.size)
        if len(self._zeros) < data.size:
            self._zeros = mmap.mmap(-1, data.size)
        hollow = np.frombuffer(self._zeros, np.uint8, data.size)
        return _native.Matrix(self._kernels, description, hollow, bias)

    def finish(self) -> str:
        """Completes the file on the disk, and returns its digest."""
        index = {key: (at, self._write(text)) for key, (at, text) in self._matrices.items()}
        start, end = self._write(orjson.dumps(index))
        self._write((end - start).to_bytes(_LENGTH_BYTES, "little"))
        self._file.flush()
        os.fsync(self._file.fileno())
        # Writing left small pages in the page cache, and a mapping would go on using those.
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return self._digest.hexdigest()

    def _write(self, data: bytes | memoryview) -> tuple[int, int]:
        start = self._file.tell()
        self._digest.update(data)
        return start, start + self._file.write(data)
