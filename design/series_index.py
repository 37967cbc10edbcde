"""An index of the fitted rows by series and time, in which new rows find their neighbours."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from plumbfit.design.series import GAP_DECIMALS, NoiseRows, Ordered


class Location(NamedTuple):
    """Where each of m new rows lies in a `SeriesIndex`. All fields have the shape (m,)."""

    offset: np.ndarray  # its time minus its series' last time; NaN outside the fitted series
    position: np.ndarray  # the position at which it would be inserted
    is_fitted: np.ndarray  # whether a fitted row has the same series and time

    @property
    def is_new(self) -> np.ndarray:
        """The mask of the rows of a fitted series at a time that was not fitted."""
        return ~np.isnan(self.offset) & ~self.is_fitted


@dataclass(frozen=True, eq=False)
class SeriesIndex:
    """The series and times of n fitted rows, sorted by series and then by time."""

    last_time: np.ndarray  # (series count,) NaN for a series without rows
    series: np.ndarray  # (n,)
    offset: np.ndarray  # (n,) the time minus the series' last time; whole steps on a grid
    order: int  # as in NoiseRows
    grid: bool

    @classmethod
    def from_rows(cls, rows: NoiseRows) -> SeriesIndex:
        """Index the rows in the order of `rows.sequence`."""
        sequence = rows.sequence
        series = rows.series[sequence.rows]
        last = np.searchsorted(series, series, side="right") - 1
        last_time = np.full(series[-1] + 1, np.nan)
        last_time[series] = rows.time[sequence.rows[last]]
        return cls(last_time, series, sequence.time - sequence.time[last], rows.order, rows.grid)

    @classmethod
    def from_runs(cls, runs: tuple[np.ndarray, ...], order: int, grid: bool) -> SeriesIndex:
        """Invert `encode_runs`."""
        last_time, series, first_offset, length = runs
        steps = np.arange(length.sum()) - np.repeat(np.cumsum(length) - length, length)
        offset = np.repeat(first_offset, length) + steps
        return cls(last_time, np.repeat(series, length), offset, order, grid)

    def encode_runs(self) -> tuple[np.ndarray, ...]:
        """Return `last_time`, and the series, first offset and length of each run of steps."""
        starts = np.flatnonzero(self._sequence.gaps != 1)
        length = np.diff(starts, append=len(self.series))
        return self.last_time, self.series[starts], self.offset[starts], length

    def locate_rows(self, new: NoiseRows, tolerance: float) -> Location:
        """Locate new rows. On a grid, each time is rounded to the nearest step.

        A row is not rounded onto a fitted row that is more than `tolerance` steps away if the
        order is one, since that process is also defined between the steps.
        """
        in_range = (new.series >= 0) & (new.series < len(self.last_time))
        last_time = np.where(in_range, self.last_time[new.series * in_range], np.nan)
        offset = new.time - last_time
        if not self.grid:
            return self._locate_offsets(new.series, offset)
        rounded = self._locate_offsets(new.series, np.round(offset))
        is_between = rounded.is_fitted & (abs(offset - rounded.offset) > tolerance)
        if self.order != 1 or not is_between.any():
            return rounded
        return self._locate_offsets(new.series, np.where(is_between, offset, rounded.offset))

    def _locate_offsets(self, series: np.ndarray, offset: np.ndarray) -> Location:
        resolution = 10.0**-GAP_DECIMALS
        position = np.searchsorted(self._keys, series + 1j * (np.nan_to_num(offset) - resolution))
        following = np.minimum(position, len(self.series) - 1)
        same_time = abs(self.offset[following] - offset) <= resolution
        return Location(offset, position, (self.series[following] == series) & same_time)

    def find_neighbours(self, series: np.ndarray, position: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the range [start, stop) of the fitted rows on which each new row depends.

        Given those rows, its noise is independent of all other fitted rows. They extend on each
        side to the nearest run of `order` successive steps, or else to the end of the series.
        """
        backward, forward = self._reach
        previous, following = np.maximum(position - 1, 0), np.minimum(position, len(forward) - 1)
        has_previous = (previous < position) & (self.series[previous] == series)
        has_following = (following == position) & (self.series[following] == series)
        start = position - has_previous * backward[previous]
        return start, position + has_following * forward[following]

    @cached_property
    def _keys(self) -> np.ndarray:
        """NumPy sorts complex numbers lexicographically."""
        return self.series + 1j * self.offset

    @cached_property
    def _sequence(self) -> Ordered:
        first = np.searchsorted(self.series, self.series)
        return Ordered(np.arange(len(first)), first, self.offset)

    @cached_property
    def _reach(self) -> tuple[np.ndarray, np.ndarray]:
        """`Ordered.reach` of each row, and the same with time reversed."""
        descending = -self.series[::-1]
        first = np.searchsorted(descending, descending)
        reversed_sequence = Ordered(self._sequence.rows, first, -self.offset[::-1])
        return self._sequence.reach(self.order), reversed_sequence.reach(self.order)[::-1]


@dataclass(frozen=True)
class SavedTimes:
    """What a fit that was saved without its rows knows of their series and times."""

    series_count: int
    index: SeriesIndex | None  # None if the file does not record the times
