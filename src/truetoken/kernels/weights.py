"""A tensor in the encoding in which its checkpoint stores it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from truetoken.config import Arithmetic
from truetoken.kernels import _native

Floats = NDArray[np.float32]

# NumPy has no bfloat16, so its bits are held as integers.
SCALAR_ENCODINGS: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}
# The weights and the bytes in a block. These are GGUF's types and layouts, except for FP8, whose
# block is a float32 scale and then 32 E4M3 numbers.
BLOCK_ENCODINGS: dict[str, tuple[int, int]] = _native.block_types()


@dataclass(frozen=True)
class Weight:
    """A tensor's stored data. Scalars may have any strides; in blocks, the last axis is bytes."""

    encoding: str
    data: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        if self.encoding not in BLOCK_ENCODINGS:
            return self.data.shape
        size, num_bytes = BLOCK_ENCODINGS[self.encoding]
        return (*self.data.shape[:-1], self.data.shape[-1] // num_bytes * size)

    @property
    def T(self) -> "Weight":
        """The transpose of the last two axes.

        Blocks lie along a row, so they are expanded first.
        """
        if self.encoding in BLOCK_ENCODINGS:
            return as_weight(self.to_float32()).T
        return Weight(self.encoding, self.data.swapaxes(-1, -2))

    def __getitem__(self, index: Any) -> "Weight":
        """Indexes the axes before the last one, as NumPy does."""
        return Weight(self.encoding, self.data[index])

    def split(self, count: int) -> "list[Weight]":
        """Equal parts along the first axis."""
        return [Weight(self.encoding, part) for part in np.split(self.data, count)]

    def to_float32(self) -> Floats:
        if self.encoding == "BF16":
            return (self.data.astype(np.uint32) << 16).view(np.float32)
        if self.encoding not in BLOCK_ENCODINGS:
            return self.data.astype(np.float32)
        rows = Weight(self.encoding, self.data.reshape(-1, self.data.shape[-1]))
        return read_matrix(_pack_alone(rows)).reshape(self.shape)


class LazyWeight:
    """A weight that is not read until its values are needed, which a prepared matrix's never are.

    Among one checkpoint's weights, those of equal `origin` are equal.
    """

    def __init__(self, origin: str, read: Callable[[], Weight]) -> None:
        self.origin, self._read = origin, read
        self._weight: Weight | None = None

    def read(self) -> Weight:
        self._weight = self._weight or self._read()
        return self._weight

    def __getitem__(self, index: int | slice | NDArray[np.intp]) -> "LazyWeight":
        """Indexes the first axis."""
        text = xxhash.xxh3_64_hexdigest(index.tobytes()) if isinstance(index, np.ndarray) else index
        return LazyWeight(f"{self.origin}[{text}]", lambda: self.read()[index])

    def to_float32(self) -> Floats:
        return self.read().to_float32()


AnyWeight = Weight | LazyWeight | Floats


def as_weight(values: AnyWeight) -> Weight:
    if isinstance(values, LazyWeight):
        return values.read()
    return values if isinstance(values, Weight) else Weight("F32", np.asarray(values, np.float32))


def flat_floats(values: AnyWeight | None) -> Floats:
    """A norm's weight or a bias as the kernels take it, which is empty for none."""
    return np.empty(0, np.float32) if values is None else as_weight(values).to_float32().ravel()


def pack_matrix(
    kernels: _native.Kernels,
    parts: Sequence[Weight | Floats],
    arithmetic: Arithmetic,
    *,
    bias: Weight | Floats | None = None,
    gated: bool = False,
) -> _native.Matrix:
    """Copies [outputs, inputs] parts, of any encodings, into the kernels' own layout."""
    weights = map(as_weight, parts)
    views = [(weight.encoding, np.require(weight.data, requirements="A")) for weight in weights]
    for encoding, _ in views:
        _provide_grid(encoding)
    return _native.Matrix(kernels, views, flat_floats(bias), gated, _native.Arithmetic[arithmetic])


def _provide_grid(encoding: str) -> None:
    """Gives an IQ1 to IQ3 type its grid from the `gguf` package, which is slow to import."""
    if _native.lacks_grid(encoding):
        import gguf

        kind = getattr(gguf.quants, encoding)
        kind.init_grid()
        _, ranks = np.unique(kind.grid.ravel(), return_inverse=True)
        _native.set_grid(encoding, ranks.astype(np.uint8))


def _pack_alone(weight: Weight) -> _native.Matrix:
    return pack_matrix(_native.Kernels(_native.supported_sets()[0], 1, False), [weight], "float32")


@cache
def packed_bytes_per_weight(encoding: str) -> float:
    """The memory that one of BLOCK_ENCODINGS takes, which does not depend on the values."""
    size, num_bytes = BLOCK_ENCODINGS[encoding]
    # Whole panels on every instruction set, and one superblock.
    matrix = _pack_alone(Weight(encoding, np.zeros((64, 256 // size * num_bytes), np.uint8)))
    return matrix.num_bytes / (matrix.outputs * matrix.inputs)


def read_matrix(matrix: _native.Matrix) -> Floats:
    """The values that the kernels multiply with."""
    values = np.empty((matrix.outputs, matrix.inputs), np.float32)
    matrix.read_rows(values)
    return values
