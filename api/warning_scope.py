"""Warnings that an internal caller can suppress without changing the process's filters.

`warnings.catch_warnings` replaces a list that all threads share, so overlapping blocks on two
threads can leave one's filters installed. A context variable affects only the current thread.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Lock, get_ident
from typing import Any

_suppressed: ContextVar[tuple[type[Warning], ...]] = ContextVar("suppressed", default=())

# Held around a dependency's `catch_warnings` block where plumbfit's own threads could overlap.
filters_lock = Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from another thread
    os.register_at_fork(
        before=filters_lock.acquire,
        after_in_parent=filters_lock.release,
        after_in_child=filters_lock.release,
    )


class NewLevelWarning(UserWarning):
    """New rows have a level that was not in the fitted data."""


class NoiseColumnWarning(UserWarning):
    """New rows lack a column or a level that the noise model needs."""


class ScoreWarning(UserWarning):
    """Leave-one-out scores do not suit the compared models."""


def emit_warning(message: str, category: type[Warning] = UserWarning, stacklevel: int = 1) -> None:
    """Call `warnings.warn`, unless an enclosing `suppress_warnings` covers `category`."""
    if not issubclass(category, _suppressed.get()):
        warnings.warn(message, category, stacklevel=stacklevel + 1)


@contextmanager
def suppress_warnings(*categories: type[Warning]) -> Iterator[None]:
    """Discard this thread's `emit_warning` calls of these categories and their subclasses."""
    token = _suppressed.set((*_suppressed.get(), *categories))
    try:
        yield
    finally:
        _suppressed.reset(token)


class _FilterGuard:
    """Removes the filters that dependencies leak while plumbfit runs on several threads.

    pandas, xarray, Matplotlib and ArviZ all use `catch_warnings`. Interleaved blocks leave one of
    their temporary lists installed, whereas a deliberate change modifies the list in place. So if
    the list has been replaced when the last overlapping call ends, its additions are discarded.
    """

    def __init__(self) -> None:
        self._call_count = 0
        self._thread_ids: set[int] = set()
        self._original_list: Any = None
        self._original_filters: list[Any] = []

    def __enter__(self) -> None:
        with filters_lock:
            if not self._call_count:
                self._thread_ids.clear()
                self._original_list = warnings.filters
                self._original_filters = list(warnings.filters)
            self._call_count += 1
            self._thread_ids.add(get_ident())

    def __exit__(self, *_: object) -> None:
        with filters_lock:
            self._call_count -= 1
            has_overlap_ended = not self._call_count and len(self._thread_ids) > 1
            if has_overlap_ended and warnings.filters is not self._original_list:
                kept = [entry for entry in self._original_filters if entry in warnings.filters]
                warnings.resetwarnings()
                warnings.filters.extend(kept)  # type: ignore[attr-defined]


filter_guard = _FilterGuard()
