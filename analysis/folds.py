"""Which rows each refit of a validation learns from, and which it predicts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from plumbfit.design.levels import Levels, Seen
from plumbfit.design.screening import finite_values

LEAST_HISTORY = 0.2  # of the span of time, from which the first forecast is made
ROUNDING = 1e-9  # of that span; a time so near an origin is at it


class Fold(NamedTuple):
    """Masks of the rows."""

    fitted: np.ndarray
    held_out: np.ndarray


@dataclass(frozen=True, eq=False)
class Dealt:
    """Units, which are rows or groups of rows, dealt at random into folds of equal size."""

    unit: np.ndarray  # each row's
    fold: np.ndarray  # each row's

    @classmethod
    def of(cls, unit: np.ndarray, folds: int, seed: int) -> Dealt:
        """With fewer units than `folds`, each is a fold."""
        units = int(unit.max()) + 1
        if units < 2:
            raise ValueError("validation needs two or more rows, or groups, to leave one out")
        return cls(unit, (np.random.default_rng(seed).permutation(units) % folds)[unit])

    @classmethod
    def by_level(cls, columns: list[Any], folds: int, seed: int) -> Dealt:
        """Each combination of some columns' levels is a unit."""
        return cls.of(Levels(Seen.of(columns).levels).locate(columns), folds, seed)

    def __len__(self) -> int:
        return int(self.fold.max()) + 1

    def __iter__(self) -> Iterator[Fold]:
        return (Fold(self.fold != k, self.fold == k) for k in range(len(self)))


@dataclass(frozen=True, eq=False)
class Forward:
    """Each fold learns from the rows up to its origin, and predicts those within the horizon."""

    time: np.ndarray  # each row's; dates count days
    origins: np.ndarray
    horizon: float

    @classmethod
    def of(cls, name: str, column: Any, index: pd.Index, folds: int, horizon: Any) -> Forward:
        """The forecasts lie end to end up to the last time, and overlap only if they must."""
        time = finite_values(column, f"forward={name!r}", index)
        times = np.unique(time)
        span = times[-1] - times[0]
        if not span:
            raise ValueError(f"forward={name!r} takes one value only")
        gap = float(np.median(np.diff(times)))
        if horizon is None:  # the second half is forecast, in whole steps
            horizon = max(span / (2 * folds) // gap, 1) * gap
        horizon = length_of(horizon, dates=column.dtype.kind == "M")
        earliest = times[np.searchsorted(times, times[0] + LEAST_HISTORY * span)]
        longest = times[-1] - earliest
        if not gap - ROUNDING * span <= horizon <= longest:
            days = " days" if column.dtype.kind == "M" else ""
            raise ValueError(
                f"horizon must be from {gap:g} to {longest:g}{days}, not {horizon:g}: at least the "
                f"usual gap in {name}, and short enough to leave rows to learn from"
            )
        first = max(times[-1] - folds * horizon, earliest)
        origins = np.linspace(times[-1] - horizon, first, folds)[::-1] + ROUNDING * span
        # Origins with the same rows before them would repeat a forecast.
        starts, stops = (np.searchsorted(times, ends) for ends in (origins, origins + horizon))
        useful = (np.diff(starts, append=len(times) + 1) > 0) & (stops > starts)
        return cls(time, origins[useful], horizon)

    def __len__(self) -> int:
        return len(self.origins)

    def __iter__(self) -> Iterator[Fold]:
        for origin in self.origins:
            past = self.time <= origin
            yield Fold(past, ~past & (self.time <= origin + self.horizon))


def length_of(horizon: Any, dates: bool) -> float:
    """A horizon as a number. For dates it counts days, and may be a duration such as "4W"."""
    try:
        is_duration = isinstance(horizon, np.timedelta64) or not pd.api.types.is_number(horizon)
        if dates and is_duration and not str(horizon).replace(".", "", 1).isdecimal():
            return pd.Timedelta(horizon) / pd.Timedelta(days=1)
        return float(horizon)
    except (TypeError, ValueError):
        wanted = "a number of days, or a duration such as '28D'" if dates else "a number"
        raise ValueError(f"horizon must be {wanted}, not {horizon!r}") from None
