"""A tensor that is not read until it is needed, so that no weight is ever held twice."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from truetoken.checkpoints.files import reading
from truetoken.errors import UnsupportedModelError
from truetoken.kernels.weights import SCALAR_ENCODINGS, Weight


@dataclass(frozen=True)
class Tensor(ABC):
    name: str  # as the file has it
    shape: tuple[int, ...]

    @abstractmethod
    def view(self) -> Weight: ...

    def transposed(self) -> "Tensor":
        """With the last two axes swapped. Blocks of quantised values stay whole if they can."""
        return _Transposed(self.name, (*self.shape[:-2], *self.shape[:-3:-1]), self)


@dataclass(frozen=True)
class ComputedTensor(Tensor):
    compute: Callable[[], Weight]

    def view(self) -> Weight:
        return self.compute()


@dataclass(frozen=True)
class _Transposed(Tensor):
    original: Tensor

    def view(self) -> Weight:
        weight = self.original.view()
        if weight.encoding not in SCALAR_ENCODINGS:
            weight = Weight("F32", weight.to_float32())
        return weight.T

    def transposed(self) -> Tensor:
        return self.original


@dataclass(frozen=True)
class StoredTensor(Tensor):
    """A run of bytes in a file."""

    encoding: str
    path: Path
    offset: int
    num_bytes: int

    def view(self) -> Weight:
        if self.encoding not in SCALAR_ENCODINGS:
            raise UnsupportedModelError(
                f"tensor {self.name} is stored as {self.encoding!r}, "
                "which the native backend does not read"
            )
        values = self.bytes().view(SCALAR_ENCODINGS[self.encoding])
        return Weight(self.encoding, values.reshape(self.shape))

    def bytes(self) -> NDArray[np.uint8]:
        """A read-only mapping that ends with its last reference."""
        if self.num_bytes == 0:
            return np.empty(0, np.uint8)
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        with reading(self.path), self.path.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(),
                lead + self.num_bytes,
                flags=mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0),
                prot=mmap.PROT_READ,
                offset=self.offset - lead,
            )
        return np.frombuffer(pages, np.uint8, offset=lead)
