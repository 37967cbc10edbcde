"""Share the cores between tasks, with BLAS on one thread in each.

The matrices here are too small for BLAS to split. Its threads only wait on each other, and when two
tasks call it at once they can be ten times slower than none.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from threading import Lock
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from plumbfit.resources import get_cpu_count

Task = TypeVar("Task")
Result = TypeVar("Result")

_sharing = Lock()  # BLAS's setting belongs to the process, so only its holder changes it


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def allowed() -> int:
    """Return the usable CPU count, or a lower BLAS limit such as OPENBLAS_NUM_THREADS."""
    return min([get_cpu_count(), *(library["num_threads"] for library in _blas().info())])


def shared(work: Callable[[Task], Result], tasks: Sequence[Task], threads: int) -> list[Result]:
    """The result of each task, in order. While the cores are shared already, they run in turn."""
    if min(threads, len(tasks)) < 2 or not _sharing.acquire(blocking=False):
        return [work(task) for task in tasks]
    pool = ThreadPoolExecutor(threads)
    try:
        with _blas().limit(limits=1):
            # The caller's context holds NumPy's error settings.
            started = [pool.submit(copy_context().run, work, task) for task in tasks]
            return [task.result() for task in started]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        _sharing.release()
