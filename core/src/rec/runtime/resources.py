"""How many cores this process may keep busy, and how much memory it may take."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMINFO = Path("/proc/meminfo")


def usable_cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The number of cores that this process may use, given its CPU affinity and its cgroup quotas."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder, is_v1 in _control_groups("cpu", cgroups, membership):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        with suppress(OSError, ValueError):  # No such file, or a quota of "max".
            quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
            if quota > 0:
                limits.append(max(1, quota // period))
    return min(limits)


def usable_memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The bytes of memory that this process may use, given the machine's memory and its cgroup limits."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder, is_v1 in _control_groups("memory", cgroups, membership):
        with suppress(OSError, ValueError):  # No such file, or a limit of "max".
            limits.append(int((folder / ("memory.limit_in_bytes" if is_v1 else "memory.max")).read_text()))
    return min(limits)


def free_memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP, machine: Path = _MEMINFO) -> int:
    """In bytes, how much more the machine and our control groups can give. Idle file caches count as free."""
    amounts = [_figure("MemAvailable:", machine) * 1024]
    for folder, is_v1 in _control_groups("memory", cgroups, membership):
        names = ("limit_in_bytes", "usage_in_bytes") if is_v1 else ("max", "current")
        with suppress(OSError, ValueError):  # No such file, or a limit of "max".
            limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
            cached = _figure("total_inactive_file" if is_v1 else "inactive_file", folder / "memory.stat")
            amounts.append(limit - used + cached)
    return min(amounts)


def _figure(name: str, file: Path) -> int:
    """The number after `name` in one of the kernel's tables, or 0 if it has none."""
    with suppress(OSError, ValueError):
        words = file.read_text().split()
        return int(words[words.index(name) + 1])
    return 0


def _control_groups(controller: str, cgroups: Path, membership: Path) -> Iterator[tuple[Path, bool]]:
    """The folders of our group and those above it, each with whether it is of cgroup v1."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield cgroups / controllers / folder, bool(controllers)


def release_freed_memory() -> None:
    """Allocators keep what steps have freed, and work on tensors of other sizes cannot use that."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
