"""A real GPU, through NVIDIA's driver API."""

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from truetoken.errors import DeviceError, DeviceMemoryError
from truetoken.kernels._native import launch_all
from truetoken.kernels.cuda import nvrtc
from truetoken.kernels.cuda.gpu import Allocation, Launch, memory_error
from truetoken.kernels.cuda.source import Kernel
from truetoken.machine import usable_cores

_LEAST_DRIVER = 13000  # CUDA 13.0, the major version of the NVRTC that the extra installs
_LAUNCH_ABI = 4000  # the version of CUDA whose cuLaunchKernel `launch_all` is written for
_MOST_UPLOADING = 1 << 20  # bytes


def _call(function: Any, *arguments: object) -> Any:
    """What a driver function returns besides its status: nothing, a value or a list of values."""
    status, *values = function(*arguments)
    _check(function.__name__, status)
    return values[0] if len(values) == 1 else values


def _check(name: str, status: Any) -> None:
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise DeviceMemoryError("the GPU is out of memory")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"{name} fails with {status.name}")


@contextlib.contextmanager
def _current(context: Any) -> Iterator[None]:
    """Uses the context for a while, and leaves the thread with the one that it had."""
    _call(driver.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _release(context: Any, calls: Iterable[Callable[[], object]]) -> None:
    """Gives things back. After a kernel's fault or a fork that fails, and nothing is lost."""
    with contextlib.suppress(DeviceError), _current(context):
        for call in calls:
            call()


def _close(device: Any, context: Any, owned: list[Callable[[], object]]) -> None:
    _release(context, reversed(owned))
    driver.cuDevicePrimaryCtxRelease(device)


def _find_device(number: int) -> Any:
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:  # the bindings found no library to load
        raise DeviceError("no NVIDIA driver is installed here") from None
    count = 0
    if status != driver.CUresult.CUDA_ERROR_NO_DEVICE:
        _check("cuInit", status)
        count = _call(driver.cuDeviceGetCount)
    if number >= count:
        raise DeviceError(f"the NVIDIA driver finds {count} GPU(s) here")
    if (version := _call(driver.cuDriverGetVersion)) < _LEAST_DRIVER:
        raise DeviceError(
            f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}, "
            "and the kernels need one for CUDA 13 (release 580 or later)"
        )
    return _call(driver.cuDeviceGet, number)


class DriverGpu:
    """One stream and one memory pool in the GPU's primary context, which other libraries share."""

    def __init__(self, number: int) -> None:
        """Raises DeviceError if there is no such GPU, or if it cannot run the kernels."""
        device = _find_device(number)

        def attribute(name: str) -> int:
            kind = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_call(driver.cuDeviceGetAttribute, kind, device))

        name = _call(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.architecture = 10 * major + minor
        if self.architecture not in nvrtc.supported_architectures():
            raise DeviceError(
                f"{name} has compute capability {major}.{minor}, for which NVRTC cannot compile; "
                "the kernels need 7.5 or later"
            )
        if not attribute("MEMORY_POOLS_SUPPORTED"):
            raise DeviceError(f"the driver offers no memory pools on {name}")
        self.description = f"{name} (cuda:{number}, sm_{self.architecture})"
        self.num_multiprocessors = attribute("MULTIPROCESSOR_COUNT")

        self._launcher = int(_call(driver.cuGetProcAddress, b"cuLaunchKernel", _LAUNCH_ABI, 0)[0])
        self._context = _call(driver.cuDevicePrimaryCtxRetain, device)
        self._owned: list[Callable[[], object]] = []
        weakref.finalize(self, _close, device, self._context, self._owned).atexit = False
        self._functions: dict[Kernel, int] = {}
        self._uploading: list[NDArray[Any]] = []  # the driver may still be reading these
        self._loading, self._synchronizing = threading.Lock(), threading.Lock()
        with _current(self._context):
            self._pool = self._open_pool(number)
            # Graphs are captured on a stream of their own, which other threads' work never joins.
            self._stream, self._capturing = self._open_stream(), self._open_stream()

    def _open_pool(self, number: int) -> Any:
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = number
        pool = _call(driver.cuMemPoolCreate, properties)
        self._owned.append(partial(driver.cuMemPoolDestroy, pool))
        # What is freed stays in the pool, for whichever kind of page needs it next.
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        _call(driver.cuMemPoolSetAttribute, pool, threshold, driver.cuuint64_t(2**64 - 1))
        return pool

    def _open_stream(self) -> Any:
        stream = _call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self._owned.append(partial(driver.cuStreamDestroy, stream))
        self._owned.append(partial(driver.cuStreamSynchronize, stream))
        return stream

    def _releasing(self, function: Any, *arguments: object) -> Callable[[], None]:
        """A call that frees something. It refers to this object, which must outlive that thing."""
        return lambda: _release(self._context, [partial(function, *arguments)])

    def _synchronize(self) -> None:
        with self._synchronizing:
            count = len(self._uploading)
            _call(driver.cuStreamSynchronize, self._stream)
            del self._uploading[:count]

    def free_memory(self) -> int:
        """Gives up the reserve too."""
        with _current(self._context):
            self._synchronize()
            _call(driver.cuMemPoolTrimTo, self._pool, 0)
            return int(_call(driver.cuMemGetInfo)[0])

    def reserve(self, num_bytes: int) -> None:
        self.free_memory()  # so that an earlier reserve is not held beside this one
        self.allocate(num_bytes)  # and freed at once, into the pool

    def allocate(self, num_bytes: int, *, zeroed: bool = False) -> Allocation:
        with _current(self._context):
            try:
                pointer = _call(driver.cuMemAllocFromPoolAsync, num_bytes, self._pool, self._stream)
            except DeviceMemoryError:
                raise memory_error(_call(driver.cuMemGetInfo)[0], num_bytes) from None
            free_it = self._releasing(driver.cuMemFreeAsync, pointer, self._stream)
            memory = Allocation(int(pointer), num_bytes, free_it)
            if zeroed:
                _call(driver.cuMemsetD8Async, pointer, 0, num_bytes, self._stream)
        return memory

    def host_floats(self, count: int) -> NDArray[np.float32]:
        with _current(self._context):
            address = int(_call(driver.cuMemAllocHost, 4 * count))
        floats = (ctypes.c_float * count).from_address(address)
        weakref.finalize(floats, self._releasing(driver.cuMemFreeHost, address)).atexit = False
        return np.ctypeslib.as_array(floats)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        with _current(self._context):
            _call(driver.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, self._stream)
            self._uploading.append(array)
            if sum(one.nbytes for one in self._uploading) > _MOST_UPLOADING:
                self._synchronize()

    def download(self, array: NDArray[Any], address: int) -> None:
        with _current(self._context):
            _call(driver.cuMemcpyDtoHAsync, array.ctypes.data, address, array.nbytes, self._stream)
            self._synchronize()

    def copy(self, target: int, source: int, num_bytes: int) -> None:
        with _current(self._context):
            _call(driver.cuMemcpyDtoDAsync, target, source, num_bytes, self._stream)

    def load(self, kernels: Iterable[Kernel]) -> None:
        with self._loading:
            if not (missing := list(set(kernels).difference(self._functions))):
                return
            with ThreadPoolExecutor(usable_cores()) as threads:
                build = partial(nvrtc.cubin_of, architecture=self.architecture)
                cubins = list(threads.map(build, missing))
            with _current(self._context):
                for kernel, cubin in zip(missing, cubins, strict=True):
                    module = _call(driver.cuModuleLoadData, cubin)
                    self._owned.insert(0, partial(driver.cuModuleUnload, module))
                    entry = kernel.entry.encode()
                    self._functions[kernel] = int(_call(driver.cuModuleGetFunction, module, entry))

    def launch(self, launches: Sequence[Launch]) -> None:
        self.load(launch.kernel for launch in launches)
        with _current(self._context):
            self._enqueue(launches, self._stream)

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        self.load(launch.kernel for launch in launches)
        with _current(self._context):
            # In any other mode, a call such as the garbage collector's may spoil the capture.
            mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            _call(driver.cuStreamBeginCapture, self._capturing, mode)
            try:
                self._enqueue(launches, self._capturing)
            finally:
                captured = _call(driver.cuStreamEndCapture, self._capturing)
            try:
                graph = _call(driver.cuGraphInstantiate, captured, 0)
            finally:
                driver.cuGraphDestroy(captured)

            def replay() -> None:
                with _current(self._context):
                    _call(driver.cuGraphLaunch, graph, self._stream)

            destroy = self._releasing(driver.cuGraphExecDestroy, graph)
            weakref.finalize(replay, destroy).atexit = False
            _call(driver.cuGraphUpload, graph, self._stream)  # so that a replay needs no memory
        return replay

    def _enqueue(self, launches: Sequence[Launch], stream: Any) -> None:
        rows = [
            (self._functions[kernel], *grid, kernel.threads, ctypes.addressof(args))
            for kernel, grid, args in launches
        ]
        table = np.array(rows, np.uint64).reshape(-1, 6)
        _check("cuLaunchKernel", driver.CUresult(launch_all(self._launcher, table, int(stream))))
