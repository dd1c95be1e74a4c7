"""Runs Python over a mock of NVIDIA's driver: `python mock_driver.py CODE ARGUMENT...`.

NVIDIA's own bindings load the mock as libcuda.so.1, so they marshal each call as they would for a
GPU, and NVRTC compiles for real. The mock holds calls to the rules in the driver's reference, does
a stream's work only when it is synchronised, and has the emulator run the kernels.

MOCK_GPU is JSON that changes SETTINGS. The exit status is 3 if a rule was broken.
"""

import ctypes
import gc
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import Counter
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64

from truetoken.kernels.cuda import structs
from truetoken.kernels.cuda.emulator import EmulatedGpu
from truetoken.kernels.cuda.gpu import Launch
from truetoken.kernels.cuda.source import Kernel

SETTINGS = {"count": 2, "version": 13000, "capability": [9, 0], "memory": 1 << 28}
SETTINGS |= json.loads(os.environ.get("MOCK_GPU", "{}"))
OUT_OF_MEMORY, NO_DEVICE, NOT_FOUND, UNKNOWN = 2, 100, 500, 999
CONTEXT = 0xC0DE
LOOK_UP = """
static void* (*find)(const char*, int);
void set_finder(void* (*finder)(const char*, int)) { find = finder; }
int cuGetProcAddress_v2(const char* name, void** to, int version, long flags, int* status) {
  if (status) *status = 0;
  return *to = find(name, version), 0;
}
"""
pointer = c_uint64

emulator, thread, lock = EmulatedGpu(), threading.local(), threading.RLock()
handles, numbers, calls, broken = {}, itertools.count(1), Counter(), []
functions, kernels, allocations, host_arrays = {}, {}, {}, {}
asked_by_bindings = {}  # the version of each function
pool = {"used": 0, "held": 0, "threshold": 0}


def api(*types, needs_context=True):
    def register(function):
        def guarded(*arguments):
            with lock:
                try:
                    assert getattr(thread, "contexts", None) or not needs_context, "no context"
                    calls[function.__name__] += 1
                    return function(*arguments) or 0
                except Exception:
                    broken.append(f"{function.__name__}: {traceback.format_exc()}")
                    return UNKNOWN

        functions[function.__name__.encode()] = ctypes.CFUNCTYPE(c_int, *types)(guarded)

    return register


def put(address, value, kind=pointer):
    kind.from_address(address).value = value


def create(to, kind, value):
    handles[number := next(numbers)] = kind, value
    put(to, number)


def get(handle, kind):
    assert handles[handle][0] == kind
    return handles[handle][1]


def destroy(handle, kind):
    get(handle, kind)
    del handles[handle]


def on_device(address, size):
    assert size and any(a <= address <= a + m.size - size for a, m in allocations.items())
    return address


class Stream:
    def __init__(self):
        self.work, self.captured = [], None

    def add(self, work):
        assert self.captured is None, "only launches may be captured"
        self.work.append(work)


@api(c_uint, needs_context=False)
def cuInit(flags):
    return 0 if SETTINGS["count"] else NO_DEVICE


@api(c_char_p, pointer, c_int, c_uint64, pointer, needs_context=False)
def cuGetProcAddress(name, to, version, flags, status):
    assert (version, flags) == (asked_by_bindings[name], 0)
    put(to, find(name, version))
    put(status, 0, c_int)


@api(pointer, needs_context=False)
def cuDriverGetVersion(to):
    put(to, SETTINGS["version"], c_int)


@api(pointer, needs_context=False)
def cuDeviceGetCount(to):
    put(to, SETTINGS["count"], c_int)


@api(pointer, c_int, needs_context=False)
def cuDeviceGet(to, number):
    put(to, number, c_int)


@api(pointer, c_int, c_int, needs_context=False)
def cuDeviceGetName(to, length, device):
    ctypes.memmove(to, (name := b"Mock GPU %d\0" % device), len(name))


@api(pointer, c_int, c_int, needs_context=False)
def cuDeviceGetAttribute(to, attribute, device):
    major, minor = SETTINGS["capability"]
    put(to, {16: 3, 75: major, 76: minor, 115: 1}[attribute], c_int)


@api(pointer, c_int, needs_context=False)
def cuDevicePrimaryCtxRetain(to, device):
    put(to, CONTEXT + device)
    handles["context"] = "context", device


@api(c_int, needs_context=False)
def cuDevicePrimaryCtxRelease(device):
    assert handles.pop("context")[1] == device


@api(pointer, needs_context=False)
def cuCtxPushCurrent(context):
    assert context == CONTEXT + get("context", "context")
    thread.contexts = [*getattr(thread, "contexts", []), context]


@api(pointer)
def cuCtxPopCurrent(to):
    put(to, thread.contexts.pop())


@api(pointer, c_uint)
def cuStreamCreate(to, flags):
    assert flags == 1, "a blocking stream may not be used beside a capture"
    create(to, "stream", Stream())


@api(pointer)
def cuStreamSynchronize(handle):
    stream = get(handle, "stream")
    assert stream.captured is None
    while stream.work:
        stream.work.pop(0)()
    pool["held"] = max(pool["used"], min(pool["held"], pool["threshold"]))


@api(pointer)
def cuStreamDestroy(handle):
    assert not get(handle, "stream").work
    destroy(handle, "stream")


@api(pointer, pointer)
def cuMemPoolCreate(to, properties):
    pinned, shared_as, on_a_device, number = (c_int * 4).from_address(properties)
    assert (pinned, shared_as, on_a_device, number) == (1, 0, 1, get("context", "context"))
    create(to, "pool", pool)


@api(pointer, c_int, pointer)
def cuMemPoolSetAttribute(handle, attribute, value):
    assert attribute == 4
    get(handle, "pool")["threshold"] = c_uint64.from_address(value).value


@api(pointer, c_size_t)
def cuMemPoolTrimTo(handle, kept):
    get(handle, "pool")["held"] = max(pool["used"], min(pool["held"], kept))


@api(pointer)
def cuMemPoolDestroy(handle):
    destroy(handle, "pool")


@api(pointer, pointer)
def cuMemGetInfo(free, total):
    put(free, SETTINGS["memory"] - pool["held"])
    put(total, SETTINGS["memory"])


@api(pointer, c_size_t, pointer, pointer)
def cuMemAllocFromPoolAsync(to, size, handle, stream):
    assert size
    assert get(stream, "stream").captured is None
    if get(handle, "pool")["used"] + size > SETTINGS["memory"]:
        return OUT_OF_MEMORY
    memory = emulator.allocate(size)
    allocations[memory.address] = memory
    pool["used"] += size
    pool["held"] = max(pool["held"], pool["used"])
    return put(to, memory.address)


@api(pointer, pointer)
def cuMemFreeAsync(address, stream):
    memory = allocations.pop(address)
    pool["used"] -= memory.size
    get(stream, "stream").add(lambda: ctypes.memset(memory.address, 0xFF, memory.size))


@api(pointer, c_size_t)
def cuMemAllocHost(to, size):
    array = ctypes.create_string_buffer(size)
    host_arrays[ctypes.addressof(array)] = array
    put(to, ctypes.addressof(array))


@api(pointer)
def cuMemFreeHost(address):
    del host_arrays[address]


@api(pointer, ctypes.c_ubyte, c_size_t, pointer)
def cuMemsetD8Async(address, value, size, stream):
    on_device(address, size)
    get(stream, "stream").add(lambda: ctypes.memset(address, value, size))


@api(pointer, pointer, c_size_t, pointer)
def cuMemcpyHtoDAsync(target, source, size, stream):
    on_device(target, size)
    get(stream, "stream").add(lambda: ctypes.memmove(target, source, size))


@api(pointer, pointer, c_size_t, pointer)
def cuMemcpyDtoHAsync(target, source, size, stream):
    on_device(source, size)
    get(stream, "stream").add(lambda: ctypes.memmove(target, source, size))


@api(pointer, pointer, c_size_t, pointer)
def cuMemcpyDtoDAsync(target, source, size, stream):
    on_device(target, size), on_device(source, size)
    get(stream, "stream").add(lambda: ctypes.memmove(target, source, size))


@api(pointer, pointer)
def cuModuleLoadData(to, image):
    header = ctypes.string_at(image, 64)
    assert header.startswith(b"\x7fELF")
    create(to, "module", ctypes.string_at(image, int.from_bytes(header[40:48], "little")))


@api(pointer)
def cuModuleUnload(handle):
    destroy(handle, "module")


@api(pointer, pointer, c_char_p)
def cuModuleGetFunction(to, module, name):
    if b"\0" + name + b"\0" not in get(module, "module"):
        return NOT_FOUND
    kernels[number := next(numbers)] = kernels[name.decode()]
    return put(to, number)


@api(pointer, *[c_uint] * 7, pointer, pointer, pointer)
def cuLaunchKernel(function, x, y, z, threads, height, depth, shared, handle, parameters, extra):
    kernel, stream = kernels[function], get(handle, "stream")
    assert (threads, height, depth, shared, extra) == (kernel.threads, 1, 1, 0, 0)
    kind = structs.struct_type(kernel.args)
    args = kind.from_buffer_copy(kind.from_address(pointer.from_address(parameters).value))
    launch = Launch(kernel, (x, y, z), args)
    if stream.captured is None:
        stream.add(lambda: emulator.launch([launch]))
    else:
        stream.captured.append(launch)


@api(pointer, c_int)
def cuStreamBeginCapture(handle, mode):
    assert (get(handle, "stream").captured, mode) == (None, 2)
    get(handle, "stream").captured = []


@api(pointer, pointer)
def cuStreamEndCapture(handle, to):
    stream = get(handle, "stream")
    create(to, "graph", tuple(stream.captured))
    stream.captured = None


@api(pointer, pointer, c_uint64)
def cuGraphInstantiateWithFlags(to, graph, flags):
    create(to, "executable graph", get(graph, "graph"))


@api(pointer, pointer)
def cuGraphLaunch(graph, stream):
    launches = get(graph, "executable graph")
    get(stream, "stream").add(lambda: emulator.launch(launches))


@api(pointer, pointer)
def cuGraphUpload(graph, stream):
    get(graph, "executable graph"), get(stream, "stream")


@api(pointer)
def cuGraphDestroy(handle):
    destroy(handle, "graph")


@api(pointer)
def cuGraphExecDestroy(handle):
    destroy(handle, "executable graph")


@ctypes.CFUNCTYPE(ctypes.c_void_p, c_char_p, c_int)
def find(name, version):
    asked_by_bindings[name] = version
    return ctypes.cast(functions.get(name), ctypes.c_void_p).value


def install():
    """Once a library with the driver's name is loaded, the bindings take it."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-"]
        library = f"{folder}/libcuda.so.1"
        subprocess.run(["cc", *flags, "-o", library], input=LOOK_UP, text=True, check=True)
        ctypes.CDLL(library).set_finder(find)
    entry = Kernel.entry.fget

    def remembered(kernel):
        kernels[entry(kernel)] = kernel
        return entry(kernel)

    Kernel.entry = property(remembered)


if __name__ == "__main__":
    install()
    status = 0
    try:
        exec(sys.argv.pop(1), {})
    except SystemExit as stop:
        status = stop.code
    gc.collect()
    left = Counter(kind for kind, _ in handles.values())
    left.update(memory=len(allocations), host_memory=len(host_arrays))
    if report := os.environ.get("MOCK_REPORT"):
        with open(report, "w") as file:  # noqa: PTH123
            json.dump({"calls": calls, "left": +left}, file)
    sys.stderr.write("".join(broken[:3]))
    sys.exit(3 if broken else status)
