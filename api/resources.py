"""The memory and CPUs that this process may use, under any container or batch scheduler.

The control groups are read here because psutil reports only the host, while joblib and Dask miss
the limits of nested groups, such as those that Slurm and systemd create.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cache
from math import ceil
from pathlib import Path, PurePosixPath

CGROUP_MOUNT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def get_memory_limit() -> int:
    """Return the smaller of the physical memory and any control group's limit, in bytes."""
    import psutil

    limits = [
        limit
        for directory in _list_cgroup_directories("memory")
        for limit in _read_limits(directory, "memory.max", "memory.limit_in_bytes")
    ]
    return min([psutil.virtual_memory().total, *limits])


def get_cpu_count() -> int:
    """Return the number of CPUs that the affinity mask and any control group's quota allow."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cpu_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min([cpu_count, *_read_cpu_quotas()])


@cache  # the solvers ask for the CPU count in every batch
def _read_cpu_quotas() -> tuple[int, ...]:
    """Return each enclosing control group's quota, in CPUs and rounded up."""
    pairs = (
        _read_limits(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for directory in _list_cgroup_directories("cpu")
    )
    return tuple(ceil(pair[0] / pair[1]) for pair in pairs if len(pair) == 2)


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's control group and its ancestors, in v1 and v2.

    A container may mount its own group as the root, and then only the last of them exists.
    """
    for line in _read_text(CGROUP_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 names no controllers
            mount = CGROUP_MOUNT / controller if controllers else CGROUP_MOUNT
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _read_limits(directory: Path, *file_names: str) -> list[int]:
    """Return the integers in those files that exist, without "max" and -1, which mean no limit."""
    fields = [field for name in file_names for field in _read_text(directory / name).split()]
    return [int(field) for field in fields if field.isdigit()]


def _read_text(path: Path) -> str:
    """Return the file's text, or "" if this system does not expose it."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
