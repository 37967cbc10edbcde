"""Memory limits and CPU quotas, read from mock control group files."""

import os

import psutil
import pytest

from plumbfit import costs, resources
from plumbfit.inference.oracle import threads

GB = 10**9
NO_V1_LIMIT = "9223372036854771712"
HOST_CPU_COUNT = 64
LAYOUTS = {
    "v2 container": ("0::/", {"memory.max": GB, "cpu.max": "250000 100000"}),
    "v2 limits on an ancestor": (
        "0::/job/step",
        {
            "job/memory.max": GB,
            "job/cpu.max": "300000 100000",
            "job/step/memory.max": "max",
            "job/step/cpu.max": "max 100000",
            "other/memory.max": 1,
        },
    ),
    "v1 container with the host's paths": (
        "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc",
        {
            "memory/memory.limit_in_bytes": GB,
            "cpu/cpu.cfs_quota_us": 150000,
            "cpu/cpu.cfs_period_us": 50000,
        },
    ),
    "v1 nested": (
        "4:memory:/job\n3:cpuset:/other\n2:cpu:/job\n0::/",
        {
            "memory/memory.limit_in_bytes": NO_V1_LIMIT,
            "memory/job/memory.limit_in_bytes": GB,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/job/cpu.cfs_quota_us": 300000,
            "cpu/job/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.fixture
def mount_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(HOST_CPU_COUNT), raising=False)
    uncached = resources._read_cpu_quotas.__wrapped__  # noqa: SLF001
    monkeypatch.setattr(resources, "_read_cpu_quotas", uncached)

    def write_files(membership, files):
        for name, content in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cgroup_limits_are_respected(mount_cgroups, layout):
    mount_cgroups(*LAYOUTS[layout])
    assert (resources.get_memory_limit(), resources.get_cpu_count()) == (GB, 3)
    with pytest.raises(MemoryError, match=r"at least 1\.6 GB, and this process may use 1\.0 GB"):
        costs.refuse_if_large("the task", 2e8, "ask for less")


def test_host_limits_apply_without_cgroups(mount_cgroups):
    assert resources.get_memory_limit() == psutil.virtual_memory().total
    assert resources.get_cpu_count() == HOST_CPU_COUNT


def test_affinity_below_the_quota_applies(mount_cgroups, monkeypatch):
    mount_cgroups(*LAYOUTS["v2 container"])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5})
    assert resources.get_cpu_count() == threads.allowed() == 1
