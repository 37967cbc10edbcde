"""JAX's runtime: the device that NUTS runs on, and whether its threads exist in this process."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax

PF_FORKNOEXEC = 0x40  # Linux's flag for a process that was forked and has not called exec
THREAD_START_TIMEOUT_SECONDS = 2.0


def get_device() -> Any:
    """Return the first CPU device, unless the user's JAX_PLATFORMS leaves out the CPU.

    NUTS takes many small, sequential float64 steps, and any array on a GPU would make JAX
    preallocate most of that GPU's memory.
    """
    platforms = jax.config.jax_platforms
    has_cpu = not platforms or "cpu" in platforms.split(",")
    return jax.local_devices(backend="cpu" if has_cpu else None)[0]


@contextmanager
def use_cpu_float64() -> Iterator[None]:
    """Make JAX compute in float64 on `get_device()`, in this thread and for this block only."""
    with jax.enable_x64(True), jax.default_device(get_device()):
        yield


def raise_if_forked() -> None:
    """Raise a RuntimeError if JAX was initialized before a fork, where it would deadlock.

    The child inherits JAX's thread pools without their threads. On Linux that is detected whatever
    initialized JAX; elsewhere, only after an earlier NUTS run.
    """
    if _get_first_pid() != os.getpid() or (_is_forked_on_linux() and not _has_xla_threads()):
        raise RuntimeError(
            "NUTS cannot run in a process forked after its parent used JAX; start workers with "
            "multiprocessing.get_context('spawn')"
        )


@cache
def _get_first_pid() -> int:
    """Return the id of the process that first called this function."""
    return os.getpid()


def _is_forked_on_linux() -> bool:
    """Return whether this process is a fork, which may have happened before plumbfit's import."""
    with suppress(OSError):
        if sys.platform == "linux":
            fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
            return bool(int(fields_after_name[6]) & PF_FORKNOEXEC)
    return False


def _has_xla_threads() -> bool:
    """Initialize JAX if necessary, and return whether any of XLA's threads runs in this process."""
    get_device()
    deadline = time.monotonic() + THREAD_START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:  # a new thread sets its own name once it is scheduled
        for name_file in Path("/proc/self/task").glob("*/comm"):
            with suppress(OSError):  # the thread has exited
                if b"XLA" in name_file.read_bytes():
                    return True
        time.sleep(0.01)
    return False
