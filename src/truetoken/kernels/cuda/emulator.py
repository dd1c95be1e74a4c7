"""A stand-in for a GPU, for tests: the kernels' own source, compiled for the host.

It needs a C++ compiler, and honours CXX and CXXFLAGS. csrc/cuda/emulator.cpp runs the threads.
"""

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetoken.errors import DeviceError
from truetoken.kernels.cuda import structs
from truetoken.kernels.cuda.gpu import Allocation, Launch, memory_error
from truetoken.kernels.cuda.source import Kernel, cached_build, source_digest
from truetoken.machine import available_memory, usable_cores

_FLAGS = ("-std=c++20", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing")
# The fibers' jumps know nothing of shadow stacks.
_X86_FLAGS = ("-mfma", "-fcf-protection=none")

_libc = ctypes.CDLL(None)
_libc.malloc.restype, _libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]
_running = threading.Lock()  # there is one set of fibers in a process


class EmulatedGpu:
    """A `Gpu` whose addresses are the host's. With `reverse`, blocks and threads run last first."""

    num_multiprocessors = 1

    def __init__(self, *, reverse: bool = False) -> None:
        self.description = "an emulated GPU"
        self.capacity = available_memory()
        self._reverse, self._used = reverse, 0
        self._entries: dict[Kernel, Any] = {}
        self._emulate = _scheduler()

    def free_memory(self) -> int:
        return self.capacity - self._used

    def reserve(self, num_bytes: int) -> None:
        if num_bytes > (free := self.free_memory()):
            raise memory_error(free, num_bytes)

    def allocate(self, num_bytes: int, *, zeroed: bool = False) -> Allocation:
        """Each is a block of the heap, whose bounds AddressSanitizer knows. It starts as NaNs."""
        self.reserve(num_bytes)
        address = _libc.malloc(num_bytes)
        ctypes.memset(address, 0 if zeroed else 0xFF, num_bytes)
        self._used += num_bytes

        def free() -> None:
            _libc.free(address)
            self._used -= num_bytes

        return Allocation(address, num_bytes, free)

    def host_floats(self, count: int) -> NDArray[np.float32]:
        return np.empty(count, np.float32)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        self.copy(address, array.ctypes.data, array.nbytes)

    def download(self, array: NDArray[Any], address: int) -> None:
        self.copy(array.ctypes.data, address, array.nbytes)

    def copy(self, target: int, source: int, num_bytes: int) -> None:
        ctypes.memmove(target, source, num_bytes)

    def load(self, kernels: Iterable[Kernel]) -> None:
        missing = {k: (k.source, source_digest(k.file)) for k in set(kernels) - set(self._entries)}
        if unbuilt := [key for key in missing.values() if key not in _libraries]:
            with ThreadPoolExecutor(usable_cores()) as threads:
                _libraries.update(zip(unbuilt, threads.map(_build, unbuilt), strict=True))
        self._entries |= {kernel: _libraries[key][kernel.entry] for kernel, key in missing.items()}

    def launch(self, launches: Sequence[Launch]) -> None:
        self.load(launch.kernel for launch in launches)
        with _running:
            for kernel, grid, args in launches:
                entry, shape = self._entries[kernel], (*grid, kernel.threads)
                if fault := self._emulate(entry, ctypes.byref(args), *shape, self._reverse):
                    raise DeviceError(f"{kernel.function}: {fault.decode()}")

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        return lambda: self.launch(launches)


_libraries: dict[tuple[str, str], ctypes.CDLL] = {}


@functools.cache
def _scheduler() -> Any:
    key = ('#include "cuda/emulator.cpp"', source_digest("emulator.cpp"))
    emulate = _build(key, ctypes.RTLD_GLOBAL).tt_emulate
    emulate.restype = ctypes.c_char_p
    return emulate


def _build(key: tuple[str, str], mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """Compiles and loads a source text. The key's other half identifies what it includes."""
    command = [*shlex.split(os.environ.get("CXX", "c++")), *_FLAGS]
    command += _X86_FLAGS if platform.machine() == "x86_64" else ()
    command += shlex.split(os.environ.get("CXXFLAGS", ""))
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")

        def compile_it() -> bytes:
            files = (f"-I{structs.SOURCE_DIR}", "-x", "c++", "-", "-o", library)
            # A sanitizer's runtime that is preloaded here would slow the compiler.
            env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
            try:
                done = subprocess.run(
                    [*command, *files], input=key[0], capture_output=True, text=True, env=env
                )
            except OSError as error:
                raise DeviceError(f"emulating a GPU needs a C++ compiler: {error}") from None
            if done.returncode:
                raise DeviceError(f"{command[0]} cannot compile a kernel:\n{done.stderr}")
            return library.read_bytes()

        library.write_bytes(cached_build((platform.machine(), command, *key), compile_it))
        return ctypes.CDLL(str(library), mode)
