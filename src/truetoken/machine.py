"""The cores and the memory that this process may use, within its own and its container's limits."""

import ctypes
import math
import os
import platform
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# Of a limited address space, this is left for the stacks and heaps of threads that start later.
_SPARE_ADDRESS_BYTES = 512 << 20
_M_ARENA_MAX = -8  # as in glibc's malloc.h


def usable_cores() -> int:
    """The physical cores that this process may use, within its affinity and its CPU quota.

    A core's second hardware thread adds no arithmetic, and makes waits cost more.
    """
    if hasattr(os, "sched_getaffinity"):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cpus = os.sched_getaffinity(0)
        cores = len({_read(Path(topology.format(cpu))) or cpu for cpu in cpus})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for group in _groups("cpu"):
        quota = _read(group / "cpu.max").split() or [
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        ]
        if all(part.isdigit() for part in quota):
            cores = min(cores, math.floor(int(quota[0]) / int(quota[1])))
    return max(1, cores)


def available_memory() -> int:
    available = int(psutil.virtual_memory().available)
    for group in _groups("memory"):
        # Past memory.high a process is throttled, which is as bad as being out of memory.
        texts = [_read(group / f"memory.{name}") for name in ("max", "high", "limit_in_bytes")]
        if limits := [int(text) for text in texts if text.isdigit()]:
            # Cached files are charged to the group too, but give way on demand. Shared memory does
            # not. Version 1 counts the groups below this one only in its totals.
            stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            kept = ("anon", "shmem") if "anon" in stats else ("total_rss", "total_shmem")
            available = min(available, min(limits) - sum(int(stats.get(key, 0)) for key in kept))
    room = address_room()
    return max(0, available if room is None else min(available, room))


def address_room() -> int | None:
    """The bytes that may still be mapped, used or not, under `ulimit -v` and `ulimit -d`."""
    used, rooms = psutil.Process().memory_info(), []
    for kind, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room = max(0, limit - getattr(used, field, 0))
            rooms.append(room - min(room // 2, _SPARE_ADDRESS_BYTES))
    return min(rooms, default=None)


def save_address_space() -> None:
    """Makes threads share one heap under `ulimit -v`, since glibc reserves 64 MiB for each."""
    is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    if is_limited and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def available_text(num_bytes: int, *, on_gpu: bool = False) -> str:
    """Says how much memory is available, and names `ulimit` if that sets a limit."""
    if on_gpu:
        return f"{size_text(num_bytes)} are available on the GPU"
    limited = "" if address_room() is None else " under this process's ulimit -v or -d"
    return f"{size_text(num_bytes)} are available{limited}"


def size_text(num_bytes: int) -> str:
    """Writes a size with at least three digits, so that sizes which differ look different."""
    for unit, shift in (("MiB", 20), ("KiB", 10)):
        if num_bytes >= 1 << shift:
            count = num_bytes / (1 << shift)
            return f"{count:,.0f} {unit}" if count >= 100 else f"{count:.3g} {unit}"
    return f"{num_bytes} bytes"


def cpu_name() -> str:
    """The CPU's name, family and model. Virtual machines often give only the brand as a name."""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", _read(Path("/proc/cpuinfo")), re.MULTILINE))
    name = fields.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in fields:
        return f"{name} (family {fields['cpu family']}, model {fields.get('model')})"
    return str(name)


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in either version's layout."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            group = Path(path.lstrip("/"))
            yield from (root / part for part in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
