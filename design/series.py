"""What the noise knows of each row, and which earlier rows a row's noise depends on.

Rows whose noise depends on their predecessors in the same way share a *pattern*. On a regular grid
there are few patterns, however many rows there are.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

ARRAYS = ("U", "series", "time", "lower", "upper", "side")  # the fields with an entry for each row
EVERY_VISIT = -1  # as an order: a row depends on all the earlier ones of its subject
MOST_BEFORE = 32  # predecessors of one row
GAP_DECIMALS = 11  # of a step; gaps that differ by less share a pattern


class Patterns(NamedTuple):
    """Each of p patterns has K places: the row itself, then its predecessors, latest first."""

    U: np.ndarray  # (p, K, k) the columns of the log sd
    at: np.ndarray  # (p, K) the steps back in time, or the visit
    present: np.ndarray  # (p, K) a mask, since some patterns have fewer predecessors than others
    rows: np.ndarray  # (p,) how many rows have it


class History(NamedTuple):
    """Each row's predecessors and pattern."""

    before: np.ndarray  # (n, K) the row itself, then its predecessors; a spare place repeats it
    pattern: np.ndarray  # (n,)
    depth: np.ndarray  # (n,) how many rows of its series are earlier
    patterns: Patterns


@dataclass(frozen=True, eq=False)
class NoiseRows:
    """The noise's own columns. Whatever a row to predict does not give is NaN."""

    U: np.ndarray  # (n, k) the working columns of the log sd, the intercept first
    series: np.ndarray  # (n,) each row's series or subject; −1 if it stands alone
    time: np.ndarray  # (n,) in steps, or its visit's number
    lower: np.ndarray  # (n,) the limits of censoring, on the scale of `Rows.t`
    upper: np.ndarray
    side: np.ndarray  # (n,) −1 if the true target is at or below `lower`, 1 if above, else 0
    order: int = 0  # of an autoregression, or EVERY_VISIT; zero if the rows are independent
    grid: bool = False  # whether times count as whole steps
    by_strata: bool = False  # whether sums for each distinct row of U can stand for the rows

    def __getitem__(self, rows: Any) -> NoiseRows:
        return replace(self, **{name: getattr(self, name)[rows] for name in ARRAYS})

    @staticmethod
    def join(parts: Sequence[Any]) -> NoiseRows:
        """The parts' rows, one part after another."""
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in ARRAYS}
        return replace(parts[0], **arrays)

    @cached_property
    def sequence(self) -> Ordered:
        """The rows in order of series and time."""
        alone = (self.series < 0) | np.isnan(self.time)
        series = np.where(alone, -1 - np.arange(len(alone)), self.series)
        rows = np.lexsort((self.time, series))
        starts = np.flatnonzero(np.diff(series[rows], prepend=series[rows[0]] - 1))
        first = np.repeat(starts, np.diff(starts, append=len(rows)))
        time = np.nan_to_num(self.time[rows])
        if self.grid:
            time = np.round(time - time[first])
        return Ordered(rows, first, time)

    @cached_property
    def history(self) -> History:
        """The history of fitted rows, which is exact or else refused."""
        if self.order > 1 and self.sequence.reach(self.order).max() > MOST_BEFORE:
            raise ValueError(
                f"the times have too many holes for ar of order {self.order}: over {MOST_BEFORE} "
                f"rows go by without {self.order} in succession. Use the order 1"
            )
        return self.recent_history

    @cached_property
    def recent_history(self) -> History:
        """The history, as far as MOST_BEFORE rows back."""
        n = len(self.time)
        if not self.order:
            itself = np.arange(n)[:, None]
            return history_of(self.U, itself, np.zeros((n, 1)), itself >= 0, np.zeros(n, np.intp))
        rows, first, time = sequence = self.sequence
        depth = np.arange(n) - first
        needed = np.where(depth > 0, np.roll(sequence.reach(self.order), 1), 0)
        back = np.arange(min(needed.max(), MOST_BEFORE) + 1)
        present = back <= needed[:, None]
        before = np.arange(n)[:, None] - np.where(present, back, 0)
        at = time[before]
        if self.order != EVERY_VISIT:
            at = np.round(time[:, None] - at, GAP_DECIMALS)
        unsorted = np.argsort(rows)
        arrays = (x[unsorted] for x in (rows[before], at, present, depth))
        return history_of(self.U, *arrays)

    @property
    def ends(self) -> np.ndarray:
        """The last rows of each series, on which its future depends, in order."""
        rows, first, _ = sequence = self.sequence
        last = np.searchsorted(first, first, side="right") - 1
        return rows[last - np.arange(len(rows)) < sequence.reach(self.order)[last]]


class Ordered(NamedTuple):
    """Rows sorted by series and time."""

    rows: np.ndarray
    first: np.ndarray  # for each, the place at which its series begins
    time: np.ndarray

    @property
    def gaps(self) -> np.ndarray:
        """The time since the row before; infinite at the start of a series."""
        starts = self.first == np.arange(len(self.rows))
        return np.where(starts, np.inf, np.diff(self.time, prepend=0))

    def reach(self, order: int) -> np.ndarray:
        """For each row, how many rows up to it the future of its series depends on.

        An autoregression of order p forgets all that came before its last p successive times.
        """
        places = np.arange(len(self.rows))
        if order == EVERY_VISIT:
            return places - self.first + 1
        run_start = np.maximum.accumulate(np.where(self.gaps == 1, 0, places))
        run_is_long = places - run_start + 1 >= order
        since = np.maximum.accumulate(np.where(run_is_long, places - order + 1, 0))
        return places - np.maximum(since, self.first) + 1


def history_of(
    U: np.ndarray, before: np.ndarray, at: np.ndarray, present: np.ndarray, depth: np.ndarray
) -> History:
    """Find the patterns among rows whose predecessors are known."""
    kinds = distinct(U)[0][before]
    pattern, examples = distinct(np.hstack([np.where(present, at, -1), kinds]))
    patterns = Patterns(U[before[examples]], at[examples], present[examples], np.bincount(pattern))
    return History(before, pattern, depth, patterns)


def distinct(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which distinct row each row of a table is, and an example of each."""
    which = np.zeros(len(table), np.intp)
    for column in table.T:
        codes, values = pd.factorize(column, use_na_sentinel=False)
        which, _ = pd.factorize(which * len(values) + codes)
    examples = np.empty(which.max() + 1, np.intp)
    examples[which] = np.arange(len(table))
    return which, examples
