"""A tensor in the encoding in which its checkpoint stores it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# NumPy has no bfloat16, so its bits are held as integers.
SCALAR_ENCODINGS: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}


@dataclass(frozen=True)
class Weight:
    """`data` may have any strides, and is usually a view of a mapped file."""

    encoding: str
    data: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def T(self) -> "Weight":
        """With the last two axes swapped."""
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
        return self.data.astype(np.float32)


def as_weight(values: Weight | Floats) -> Weight:
    return values if isinstance(values, Weight) else Weight("F32", np.asarray(values, np.float32))
