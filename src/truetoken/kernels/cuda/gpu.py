"""The little that the executor asks of a GPU. The driver and the emulator both provide it."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from truetoken.errors import DeviceMemoryError
from truetoken.kernels.cuda.source import Kernel
from truetoken.kernels.cuda.structs import Struct, struct_type
from truetoken.machine import size_text


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    args: Struct


def launch_of(kernel: Kernel, *grid: int, **fields: object) -> Launch:
    """A launch whose arguments are `fields`, and zeros for the others."""
    x, y, z = (*grid, 1, 1)[:3]
    return Launch(kernel, (x, y, z), struct_type(kernel.args)(**fields))


class Allocation:
    """Memory on the GPU, which is freed with this object."""

    def __init__(self, address: int, size: int, free: Callable[[], object]) -> None:
        self.address, self.size = address, size
        weakref.finalize(self, free).atexit = False


class Gpu(Protocol):
    """Work is done in the order of the calls, which may come from any thread.

    Whatever needs memory raises DeviceMemoryError if there is none, and then changes nothing.
    """

    description: str
    num_multiprocessors: int

    def free_memory(self) -> int: ...

    def reserve(self, num_bytes: int) -> None:
        """Holds this much for later allocations, so that no other process can take it."""

    def allocate(self, num_bytes: int, *, zeroed: bool = False) -> Allocation: ...

    def host_floats(self, count: int) -> NDArray[np.float32]:
        """An array that the GPU can fill at full speed."""

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """Copies a contiguous array, which the caller must not change afterwards."""

    def download(self, array: NDArray[Any], address: int) -> None:
        """Fills a contiguous array, once all earlier work is done."""

    def copy(self, target: int, source: int, num_bytes: int) -> None: ...

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Compiles kernels now, which would otherwise hold up their first launch."""

    def launch(self, launches: Sequence[Launch]) -> None: ...

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A faster way to do these launches, any number of times."""


def memory_error(free: int, needed: int) -> DeviceMemoryError:
    return DeviceMemoryError(
        f"the GPU has {size_text(free)} free, and {size_text(needed)} more are needed"
    )


def uploaded(gpu: Gpu, array: NDArray[Any]) -> Allocation:
    memory = gpu.allocate(array.nbytes)
    gpu.upload(memory.address, np.ascontiguousarray(array))
    return memory
