"""The step by which an autoregression counts time, and its detection from the fitted times."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from plumbfit.design.expressions import numeric

GRID_TOLERANCE = 0.02  # in steps, which forgives months that were written as years to three places
EXACT_TOLERANCE = 1e-6  # for a step shorter than any gap, which chance would fit more easily
MAX_PARTS = 12  # steps in the least gap, if the gaps are not whole numbers
MAX_STEPS = 2**40  # along a grid; beyond it, float64 could not tell whole steps from others
SUMMER_TIME = 1.001 / 24  # days by which one local time of day may move
LAST_DAY = 31  # of any month
DEFAULT_TOLERANCE = 0.1  # in steps; an update may carry a rounded grid's small error further

MONTH_TOLERANCE = 0.15  # in months, around one day of the month: a weekend and two holidays
MIN_MONTHLY_GAP = 20  # days
WEEK_TOLERANCE = 0.3  # in weeks: a holiday moves a weekly date by up to two days
MIN_WHOLE_WEEK_FRACTION = 2 / 3  # of the gaps of a weekly series
MIN_TIME_COUNT = 8  # fewer distinct times could lie near a grid by chance
MIN_BUSINESS_DAY_SPAN = 11  # days; two weeks of business days
EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday
MAX_DECIMALS = 6
MAX_ROUNDING = 1 / 8  # the unit of the last decimal, in steps of an estimated grid
MAX_ROUNDING_OF_FRACTION = 0.41  # the same if the step is 1/k, such as quarters to one decimal

DAYS_PER_YEAR = 365.2425
NOMINAL_DAYS = (DAYS_PER_YEAR / 12, DAYS_PER_YEAR / 24)  # a mean month and half month, in days
NOMINAL_YEARS = (1 / 12, 7 / DAYS_PER_YEAR)  # a mean month and a week, in years
NOMINAL_TOLERANCE = 0.35  # in those steps: the range of one series' distances from the grid
YEAR_RANGE = (1700, 2200)  # of numbers that may be decimal years
DAY_TOLERANCE = 0.2  # in days; a year to three decimals is within 0.183 of its date
MIN_DAY_COUNT = 20  # fewer decimal years could lie near whole days by chance


class _SortedTimes(NamedTuple):
    """Times sorted by series and then by time."""

    time: np.ndarray
    first: np.ndarray  # the index at which each one's series begins

    @property
    def elapsed(self) -> np.ndarray:
        """The time since the series began."""
        return self.time - self.time[self.first]

    @property
    def gaps(self) -> np.ndarray:
        """The differences between successive times of one series."""
        return np.diff(self.elapsed)[self.first[1:] == self.first[:-1]]

    def compute_max_range(self, values: np.ndarray) -> float:
        """Return the greatest range of `values`, one for each time, within a series."""
        starts = np.unique(self.first)
        return (np.maximum.reduceat(values, starts) - np.minimum.reduceat(values, starts)).max()


@dataclass(frozen=True)
class Clock:
    """Times as numbers of steps."""

    step: float = 1.0
    grid: bool = False  # whether every gap is a whole number of steps
    usual_gap: float = 1.0  # the median gap, in steps
    time_of_day: float | None = None  # if dates or decimal years count in whole days,
    day_of_month: int | None = None  # or in calendar months
    weekdays: tuple[int, ...] | None = None  # if only these days of the week count; Monday is 0
    time_zone: str | None = None  # if the times are read on that zone's wall clock, not in UTC
    tolerance: float = (
        DEFAULT_TOLERANCE  # in steps: the largest distance that counts as on the grid
    )

    @classmethod
    def learn(cls, values: Any, rows: np.ndarray, first: np.ndarray) -> Clock:
        """From the fitted times, the `rows` that sort them, and where each one's series begins."""
        times = _SortedTimes(cls()(values)[rows], first)
        if values.dtype.kind == "M":
            return _detect_calendar(times) or _detect_grid(times)
        if (times.gaps % 1 == 0).all():
            return _detect_nominal_grid(times, NOMINAL_DAYS) or _detect_grid(times)
        clock = _detect_grid(times)
        if clock.grid and clock.usual_gap < 2:
            return clock
        return _detect_nominal_grid(times, NOMINAL_YEARS) or _detect_decimal_years(times) or clock

    def prefer_local(self, local: Any, zone: str, rows: np.ndarray, first: np.ndarray) -> Clock:
        """Return the clock of the wall-clock times `local`, if they are more regular than UTC."""
        if (_SortedTimes(Clock()(local)[rows], first).gaps <= 0).any():  # an hour was repeated
            return self
        clock = Clock.learn(local, rows, first)
        is_coarser = clock.grid and (not self.grid or clock.usual_gap < self.usual_gap - 0.5)
        if is_coarser or clock.time_of_day is not None:
            return replace(clock, time_zone=zone)
        return self

    def __call__(self, values: Any) -> np.ndarray:
        """The times, in steps."""
        time = numeric(values, "the noise's time")
        if self.time_of_day is not None:
            if values.dtype.kind != "M":
                time = _convert_years_to_days(time)
            time = np.round(time - self.time_of_day)
        if self.day_of_month is not None:
            time = _count_months(time, self.day_of_month)
        if self.weekdays is not None:
            time = _count_business_days(time, self.weekdays)
        return time / self.step

    def __str__(self) -> str:
        step = f"{self.step:.6g}"
        if self.day_of_month:
            step += " month(s)"
        elif self.time_of_day is not None:
            step += " business day(s)" if self.weekdays else " day(s)"
        if self.grid:
            return f"has its times on a grid with the step {step}"
        return f"has uneven times, and rho is the correlation over their median gap, {step}"


def _build_grid_clock(steps: _SortedTimes, unit: float = 1.0, tolerance: float = 0.0) -> Clock:
    """Return the coarsest grid of times that are whole `unit`s apart, to within `tolerance`."""
    gaps = _SortedTimes(np.round(steps.elapsed), steps.first).gaps
    divisor = float(np.gcd.reduce(gaps.astype(np.int64)))
    usual_gap = float(np.median(gaps)) / divisor
    tolerance = max(tolerance / divisor, DEFAULT_TOLERANCE)
    return Clock(unit * divisor, True, usual_gap, tolerance=tolerance)


# Dates.


def _count_months(days: np.ndarray, day_of_month: int) -> np.ndarray:
    """Convert days since 1970 to months, which are whole on `day_of_month`."""
    dates = pd.to_datetime(days, unit="D")
    past = dates.day - np.minimum(day_of_month, dates.days_in_month)
    return np.asarray(12 * dates.year + dates.month + past / dates.days_in_month)


def _count_business_days(days: np.ndarray, weekdays: tuple[int, ...]) -> np.ndarray:
    """Convert days since 1970 to a count of `weekdays`. Any other day gets a fraction."""
    weeks, day = np.divmod(days + EPOCH_WEEKDAY - weekdays[0], 7)
    counted = np.append(weekdays, weekdays[0] + 7) - weekdays[0]
    return weeks * len(weekdays) + np.interp(day, counted, np.arange(len(counted)))


def _detect_calendar(times: _SortedTimes) -> Clock | None:
    """Return the clock in months, weeks, business days or days, if all times are whole days."""
    time_of_day = float(times.time.min() % 1)
    days = times._replace(time=np.round(times.time - time_of_day))
    if abs(times.time - time_of_day - days.time).max() > SUMMER_TIME or days.gaps.min() <= 0:
        return None
    clock = _detect_months(days) or _detect_weeks(days) or _detect_business_days(days)
    clock = clock or _detect_nominal_grid(days, NOMINAL_DAYS[1:]) or _build_grid_clock(days)
    return replace(clock, time_of_day=time_of_day)


def _detect_months(days: _SortedTimes) -> Clock | None:
    """Accept dates on one day of the month in each series, or near one day in all series."""
    gaps = days.gaps.astype(np.int64)
    if gaps.min() < MIN_MONTHLY_GAP:
        return None
    dates = pd.to_datetime(days.time, unit="D")
    day = np.asarray(dates.day)
    latest_day = pd.Series(day).groupby(days.first).transform("max").to_numpy()
    is_exact = (day == np.minimum(latest_day, dates.days_in_month)).all()
    day_of_month: int | None
    if dates.is_month_end.all():
        day_of_month, tolerance = LAST_DAY, 0.0
    elif is_exact:
        day_of_month = int(day.max())
        tolerance = MONTH_TOLERANCE if np.ptp(latest_day) else 0.0
    else:
        day_of_month, tolerance = _find_day_of_month(np.unique(days.time)), 2 * MONTH_TOLERANCE
        if day_of_month is None or np.gcd.reduce(gaps) == gaps.min():  # such as every four weeks
            return None
    months = days._replace(time=_count_months(days.time, day_of_month))
    return replace(_build_grid_clock(months, tolerance=tolerance), day_of_month=day_of_month)


def _find_day_of_month(days: np.ndarray) -> int | None:
    """Return a day of the month that is near all of these distinct dates."""
    distances = {}
    for day in range(1, LAST_DAY + 1) if len(days) >= MIN_TIME_COUNT else (1, LAST_DAY):
        months = _count_months(days, day)
        distances[day] = abs(months - np.round(months)).max()
    nearest = min(distances, key=distances.__getitem__)
    return nearest if len(days) > 2 and distances[nearest] <= MONTH_TOLERANCE else None


def _detect_weeks(days: _SortedTimes) -> Clock | None:
    """Accept weekly dates of which holidays have moved a few."""
    is_whole = days.gaps % 7 == 0
    if len(is_whole) < MIN_TIME_COUNT or not MIN_WHOLE_WEEK_FRACTION <= is_whole.mean() < 1:
        return None
    weeks = days._replace(time=days.elapsed / 7)
    if abs(weeks.time - np.round(weeks.time)).max() > WEEK_TOLERANCE or weeks.gaps.min() < 0.6:
        return None
    return _build_grid_clock(weeks, 7.0, WEEK_TOLERANCE)


def _detect_business_days(days: _SortedTimes) -> Clock | None:
    """Accept mostly successive dates that never fall on one or two days of the week."""
    distinct = np.unique(days.time)
    weekdays = tuple(np.unique((distinct + EPOCH_WEEKDAY) % 7).astype(int).tolist())
    is_long = len(distinct) >= MIN_TIME_COUNT and days.elapsed.max() >= MIN_BUSINESS_DAY_SPAN
    if len(weekdays) not in (5, 6) or not is_long or np.median(days.gaps) > 1:
        return None
    # A hole on such a day must be too unlikely by chance, at the rate of holes on the others.
    counted = _count_business_days(distinct, weekdays)
    skipped_count = np.ptp(distinct) - np.ptp(counted)
    hole_rate = 1 - len(distinct) / (np.ptp(counted) + 2)
    if hole_rate**skipped_count > 1e-3:
        return None
    business_days = days._replace(time=_count_business_days(days.time, weekdays))
    return replace(_build_grid_clock(business_days), weekdays=weekdays)


def _detect_nominal_grid(times: _SortedTimes, units: tuple[float, ...]) -> Clock | None:
    """Accept calendar periods of slightly unequal length, whose mean is one of `units`."""
    gaps = times.gaps
    if (gaps % gaps.min() == 0).all():  # such as every 30 days
        return None
    for unit in units:
        steps = times._replace(time=times.elapsed / unit)
        whole_steps = np.round(steps.time)
        is_near = times.compute_max_range(steps.time - whole_steps) <= NOMINAL_TOLERANCE
        if is_near and steps.gaps.min() > 0.5 and len(np.unique(whole_steps)) >= MIN_TIME_COUNT:
            clock = _build_grid_clock(steps, unit, NOMINAL_TOLERANCE)
            if clock.usual_gap < 2:
                return clock
    return None


def _convert_years_to_days(years: np.ndarray) -> np.ndarray:
    """Convert decimal years to days since 1970, by the length of each calendar year."""
    whole, fraction = np.divmod(years - 1970, 1)
    start, stop = ((whole + k).astype("M8[Y]").astype("M8[D]").astype(float) for k in (0, 1))
    return start + fraction * (stop - start)


def _detect_decimal_years(times: _SortedTimes) -> Clock | None:
    """Accept mostly successive days or business days, written as decimal years."""
    distinct = np.unique(times.time)
    if len(distinct) < MIN_DAY_COUNT or distinct[0] < YEAR_RANGE[0] or distinct[-1] > YEAR_RANGE[1]:
        return None
    days = _convert_years_to_days(times.time)
    for time_of_day in (0.0, 0.5):
        whole_days = times._replace(time=np.round(days - time_of_day))
        is_near = abs(days - time_of_day - whole_days.time).max() <= DAY_TOLERANCE
        if is_near and whole_days.gaps.min() > 0:
            clock = _detect_business_days(whole_days) or _build_grid_clock(whole_days)
            return replace(clock, time_of_day=time_of_day) if clock.usual_gap < 2 else None
    return None


# Numbers.


def _detect_grid(times: _SortedTimes) -> Clock:
    """Return the coarsest grid that holds every series, or else a clock of the median gap."""
    elapsed, gaps = times.elapsed, times.gaps
    if (gaps % 1 == 0).all() and elapsed.max() < MAX_STEPS:
        return _build_grid_clock(times)
    median_gap = float(np.median(gaps))
    least = gaps[gaps < gaps.min() * (1 + 3 * GRID_TOLERANCE)].mean()
    for parts in range(1, MAX_PARTS + 1):
        step = float(gaps.sum() / np.round(gaps / least * parts).sum())
        steps = elapsed / step
        tolerance = GRID_TOLERANCE if parts == 1 else EXACT_TOLERANCE
        if steps.max() < MAX_STEPS and abs(steps - np.round(steps)).max() <= tolerance:
            return Clock(step, True, median_gap / step)
        if parts == 1 and (clock := _detect_rounded_grid(times)):
            return clock
    return Clock(median_gap)


def _detect_rounded_grid(times: _SortedTimes) -> Clock | None:
    """Accept times that equal a grid rounded to their decimals, as months are in 2020.08."""
    distinct, elapsed, gaps = np.unique(times.time), times.elapsed, times.gaps
    for unit in 10.0 ** -np.arange(1, MAX_DECIMALS + 1):
        if abs(distinct / unit - np.round(distinct / unit)).max() < GRID_TOLERANCE:
            break
    else:
        return None
    shortest = gaps[gaps < gaps.min() + 1.5 * unit]
    if len(distinct) < MIN_TIME_COUNT or np.ptp(shortest) < unit / 2:
        return None
    estimate = shortest.mean()
    # Rounding leaves errors that span at most one unit. An estimated step adds its own error.
    candidates = [(1 / max(round(1 / estimate), 1), MAX_ROUNDING_OF_FRACTION, 1.05)]
    counts = np.cumsum(np.round(np.diff(elapsed, prepend=0) / estimate) * (elapsed > 0))
    counts -= counts[times.first]
    candidates.append((float(np.polyfit(counts, elapsed, 1)[0]), MAX_ROUNDING, 1.3))
    for step, max_rounding, max_range in candidates:
        errors = elapsed - step * np.round(elapsed / step)
        is_representable = abs(step / unit - round(step / unit)) < GRID_TOLERANCE
        if (
            unit <= max_rounding * step
            and times.compute_max_range(errors) <= max_range * unit
            and not is_representable
        ):
            steps = times._replace(time=elapsed / step)
            if steps.gaps.min() > 0.5:
                return _build_grid_clock(steps, step, max_range * unit / step)
    return None
