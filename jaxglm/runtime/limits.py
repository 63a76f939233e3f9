"""The memory and the cores that this process may use, within any container's limits."""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _list_cgroups(controller: str) -> Iterator[Path]:
    """The directories of this process's cgroup and its ancestors, in cgroups v1 and v2."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / part for part in (group, *group.parents))


def _read_limits(path: Path) -> list[float]:
    """The numbers in a cgroup file. "max", -1 and a missing file mean no limit."""
    with suppress(OSError):
        return [int(word) if word.isdigit() else math.inf for word in path.read_text().split()]
    return [math.inf]


@functools.cache
def get_memory_limit() -> float:
    """The installed memory or the cgroup's limit, in bytes; infinite where neither is known."""
    limits = [
        _read_limits(group / name)[0]
        for group in _list_cgroups("memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits, default=math.inf)


@functools.cache
def _get_cpu_quota() -> float:
    quotas = []
    for group in _list_cgroups("cpu"):
        version_1 = _read_limits(group / "cpu.cfs_quota_us")
        version_1 += _read_limits(group / "cpu.cfs_period_us")
        for quota, *period in (_read_limits(group / "cpu.max"), version_1):
            if quota < math.inf:
                quotas.append(math.ceil(quota / period[0]))
    return min(quotas, default=math.inf)


def count_cores() -> int:
    """The cores in this process's affinity mask, or its CPU quota if that is smaller."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(min(count or 1, _get_cpu_quota()))
