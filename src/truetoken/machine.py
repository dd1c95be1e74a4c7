"""The cores and the memory that this process may use, within its container's limits."""

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Physical cores: a core's second hardware thread adds no arithmetic, and waits cost more."""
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
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            # The page cache is charged to the group too, but gives way on demand.
            stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            available = min(available, int(limit) - int(stats.get("anon", stats.get("rss", 0))))
    return max(0, available)


def cpu_name() -> str:
    """With its family and model, since virtual machines often give only the brand."""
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
