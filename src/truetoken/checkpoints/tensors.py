"""A tensor that is not read until it is needed, so that no weight is ever held twice."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from truetoken.checkpoints.files import Stamp, read_into
from truetoken.errors import LoadError, UnsupportedModelError
from truetoken.kernels.weights import SCALAR_ENCODINGS, Floats, Weight


@dataclass(frozen=True)
class Tensor(ABC):
    name: str  # as the file has it
    shape: tuple[int, ...]

    @abstractmethod
    def view(self) -> Weight: ...

    def transposed(self) -> "Tensor":
        """The tensor with its last two axes swapped. Quantised blocks stay whole if they can."""
        return _Transposed(self.name, (*self.shape[:-2], *self.shape[:-3:-1]), self)

    def rows(self, start: int, stop: int) -> "Tensor":
        """A slice of the first axis."""
        shape = stop - start, *self.shape[1:]
        return ComputedTensor(self.name, shape, lambda: self.view()[start:stop])

    def item(self, index: int) -> "Tensor":
        """One of a stack, such as one expert's matrix."""
        return ComputedTensor(self.name, self.shape[1:], lambda: self.view()[index])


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
    stamp: Stamp  # of the file, when its header was read

    def view(self) -> Weight:
        if self.encoding not in SCALAR_ENCODINGS:
            raise UnsupportedModelError(
                f"tensor {self.name} is stored as {self.encoding!r}, "
                "which the native backend does not read"
            )
        values = self.bytes().view(SCALAR_ENCODINGS[self.encoding])
        return Weight(self.encoding, values.reshape(self.shape))

    def rows(self, start: int, stop: int) -> Tensor:
        if len(self.shape) == 1:  # which may cut through a block
            return with_values(self, lambda values: values).rows(start, stop)
        row_bytes = self.num_bytes // self.shape[0]
        return replace(
            self,
            shape=(stop - start, *self.shape[1:]),
            offset=self.offset + start * row_bytes,
            num_bytes=(stop - start) * row_bytes,
        )

    def item(self, index: int) -> Tensor:
        return replace(self.rows(index, index + 1), shape=self.shape[1:])

    def bytes(self) -> NDArray[np.uint8]:
        data = np.empty(self.num_bytes, np.uint8)
        read_into(data.data, self.path, self.offset, self.stamp)
        return data


def with_values(
    tensor: Tensor, change: Callable[[Floats], Floats], shape: tuple[int, ...] | None = None
) -> Tensor:
    """A small tensor, expanded and then changed. `shape` is the result's, if that differs."""
    shape = shape or tensor.shape
    if math.prod(shape) != math.prod(tensor.shape):
        _refuse_shape(tensor)
    return ComputedTensor(
        tensor.name, shape, lambda: Weight("F32", change(tensor.view().to_float32()).reshape(shape))
    )


def with_middle_axis(taps: Tensor) -> Tensor:
    """A convolution's [channels, taps] as torch has it, [channels, 1, taps]."""
    return with_values(taps, np.asarray, (taps.shape[0], 1, taps.shape[-1]))


def split_rows(tensor: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """Splits a tensor along its first axis into parts with `counts` rows."""
    if min(counts) < 1 or sum(counts) != tensor.shape[0]:
        _refuse_shape(tensor)
    if len(counts) == 1:
        return [tensor]
    starts = itertools.accumulate(counts, initial=0)
    return [tensor.rows(start, stop) for start, stop in itertools.pairwise(starts)]


def unstack(tensor: Tensor, count: int) -> list[Tensor]:
    if len(tensor.shape) < 2 or tensor.shape[0] != count:
        _refuse_shape(tensor)
    return [tensor.item(index) for index in range(count)]


def swap_row_axes(tensor: Tensor, axes: tuple[int, ...], swapped: tuple[int, int]) -> Tensor:
    """Reorders the rows as if they had the shape `axes`, which has one -1, and two swapped."""
    known = -math.prod(axes)
    if known < 1 or tensor.shape[0] % known:
        _refuse_shape(tensor)

    def compute() -> Weight:
        order = np.arange(tensor.shape[0]).reshape(axes).swapaxes(*swapped).ravel()
        weight = tensor.view()
        return weight[order] if len(tensor.shape) > 1 else Weight("F32", weight.to_float32()[order])

    return ComputedTensor(tensor.name, tensor.shape, compute)


def _refuse_shape(tensor: Tensor) -> NoReturn:
    raise LoadError(
        f"tensor {tensor.name} has shape {list(tensor.shape)}, which does not fit the model's sizes"
    )
