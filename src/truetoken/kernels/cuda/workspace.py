"""A program's working memory and small constants on the GPU."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from truetoken.kernels.cuda.gpu import Allocation, Gpu, uploaded
from truetoken.kernels.operations import Columns

_T = TypeVar("_T")
_ROW_MULTIPLE = 64  # kGroup in csrc/common/numbers.h


class GpuRows(NamedTuple):
    """A `View` of csrc/cuda/arguments.h."""

    address: int
    stride: int  # in floats

    def at(self, row: int, column: int) -> "GpuRows":
        return GpuRows(self.address + 4 * (row * self.stride + column), self.stride)


NO_ROWS = GpuRows(0, 0)


class Workspace:
    """Memory by name, which starts as zeros and only grows. What it held is lost when it grows."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.version = 0  # changes whenever an address does
        self._memory: dict[Hashable, Allocation] = {}
        self._constants: dict[Hashable, Allocation] = {}

    def reserve(self, name: Hashable, num_bytes: int) -> int:
        if name not in self._memory or self._memory[name].size < num_bytes:
            self._memory[name] = self.gpu.allocate(num_bytes, zeroed=True)
            self.version += 1
        return self._memory[name].address

    def rows(self, name: Hashable, num_rows: int, width: int) -> GpuRows:
        """Room for rows. If a name always has one width, zeros follow each row."""
        stride = width + -width % _ROW_MULTIPLE
        return GpuRows(self.reserve(name, 4 * num_rows * stride), stride)

    def view(self, columns: Columns, num_rows: int) -> GpuRows:
        return self.rows(columns.buffer, num_rows, columns.buffer.width).at(0, columns.start)

    def constant(self, name: Hashable, values: Callable[[], NDArray[Any]]) -> int:
        """The address of an array that is uploaded once, or 0 if it is empty."""
        if name not in self._constants:
            if not (array := values()).size:
                return 0
            self._constants[name] = uploaded(self.gpu, array)
        return self._constants[name].address

    def settled(self, plan: Callable[[], _T]) -> _T:
        """Calls `plan` until it makes nothing grow, so that the addresses in its result hold."""
        while True:
            version, result = self.version, plan()
            if version == self.version:
                return result
