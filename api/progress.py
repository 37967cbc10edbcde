"""One line on standard error, which says what a call is doing once it has run for two seconds.

    with stage("sampling", total=4000) as sampling:
        ...
        sampling.done += 200

Stages nest, and the line names all that are open. A thread keeps its clock going, even through a
step that cannot be counted. A terminal or notebook has the line redrawn, and a file or pipe gets a
whole line every LOG_INTERVAL_SECONDS. Setting TQDM_DISABLE=1 in the environment hides it.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from operator import length_hint
from threading import Event, Lock, Thread
from typing import TypeVar

from tqdm import tqdm

from plumbfit.costs import warn_if_long
from plumbfit.warning_scope import filter_guard

QUIET_SECONDS = 2.0
REFRESH_SECONDS = 0.5
LOG_INTERVAL_SECONDS = 30.0

Item = TypeVar("Item")


@dataclass(eq=False)
class Stage:
    """Some work, of which so much is done."""

    name: str
    total: float | None = None
    done: float = 0
    start: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        if not self.done:
            return self.name
        if not self.total:
            return f"{self.name} {self.done:,.0f}"
        left = (time.monotonic() - self.start) * max(self.total / self.done - 1, 0)
        return f"{self.name} {self.done / self.total:.0%} ({tqdm.format_interval(left)} left)"


_open: list[Stage] = []
_line = Lock()  # held by the outermost stage


@contextmanager
def stage(name: str, total: float | None = None) -> Iterator[Stage]:
    """Name the work in a block, or in a function that this decorates."""
    with filter_guard, detail(name, total) as own, _shown(own):
        yield own


@contextmanager
def detail(name: str, total: float | None = None) -> Iterator[Stage]:
    """A stage that shows only within another. A generator needs it, as it may never be finished."""
    own = Stage(name, total)
    _open.append(own)
    try:
        yield own
    finally:
        _open.remove(own)


def counted(name: str, items: Iterable[Item]) -> Iterator[Item]:
    """The items, as one stage. The first may compile, so the second shows the time of all."""
    total = length_hint(items)
    with detail(name, total) as own:
        for item in items:
            start = time.monotonic()
            yield item
            own.done += 1
            if own.done == 2:
                left = (total - 2) * (time.monotonic() - start)
                warn_if_long(f"the other {name}", left, "fewer would be quicker")


@contextmanager
def _shown(own: Stage) -> Iterator[None]:
    """Keep the line during a stage, unless an outer one does."""
    if not _line.acquire(blocking=False):
        yield
        return
    ended = Event()
    clock = Thread(target=_show, args=(own.start, ended), daemon=True)
    try:
        clock.start()
        yield
    finally:
        ended.set()
        _line.release()
        clock.join()


def _show(start: float, ended: Event) -> None:
    """Report the open stages until `ended` is set.

    No tqdm instance is made, since that starts a monitor thread and fixes multiprocessing's start
    method for the whole process.
    """
    if ended.wait(QUIET_SECONDS):
        return
    stream = sys.stderr
    if stream is None or os.environ.get("TQDM_DISABLE", "").lower() not in ("", "0", "false"):
        return
    with suppress(OSError, ValueError):  # a closed stream must not interrupt the work
        if stream.isatty() or type(stream).__module__.startswith("ipykernel."):
            redraw = tqdm.status_printer(stream)
            while not ended.is_set():
                redraw(_format_line(start))
                ended.wait(REFRESH_SECONDS)
            redraw("")
            print(end="\r", file=stream, flush=True)
        else:
            while not ended.is_set():
                print(f"plumbfit: {_format_line(start)}\n", end="", file=stream, flush=True)
                ended.wait(LOG_INTERVAL_SECONDS)


def _format_line(start: float) -> str:
    """Return the time since `start`, and the stages opened since then."""
    elapsed = tqdm.format_interval(time.monotonic() - start)
    # An older stage is another thread's, or that of a generator which was left unfinished.
    stages = [str(one) for one in list(_open) if one.start >= start]
    return f"[{elapsed}] " + ", ".join(stages)
