"""Read text cells as dates.

pandas infers the layouts that a column's first date may have, such as %d/%m/%Y and %m/%d/%Y.
The layout that fits most of the column is taken. If two fit as well and disagree, it is an error.
A two-digit year may also come first, as in 24/01/15, and must not lie far in the future.
"""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, tzinfo
from itertools import chain, cycle
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from plumbfit.tables.spelling import Cells, matches, mostly

# What looks like a date, in any layout.
DATE = (
    r"^(\w{3,9}, )?"  # Wednesday,
    r"(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}"  # 31/01/2024
    r"|\d\d?\.?[- /]\pL{3,9}\.?[- /]\d{2,4}"  # 31 Jan 2024
    r"|\pL{3,9}\.? \d\d?(st|nd|rd|th)?,? \d{4})"  # Jan 31, 2024
    r"(,?[ T]\d\d?:.*)?$"  # 09:00
)
ZONE = r":\d\d(\.\d+)? ?(Z|[-+]\d\d(:?\d\d)?)$"

_ISO = "ISO8601"  # pandas' name for 2024-01-31 with any time and zone, or none
_ISO_START = r"\d{4}-\d\d-\d\d(?!.*[AP]M)"
_WEEKDAY_DAY_CLOCK = r"(?:([A-Z]+), )?([^:]+?)( \d\d?:[\d:]+(?:\.\d{1,6})?(?:\s*[AP]M)?)?"

_MAX_YEARS_AHEAD = 2  # A two-digit year further in the future may belong to the last century.
_MAX_SPAN_RATIO = 4  # of the year-first dates' span to the year-last dates'
_CONVENTIONAL_DAYS = (1, 15)  # of the month, on which monthly and annual series are dated

# Layouts that pandas proposes and that are not taken.
_REFUSED = (
    r"^%[Yy].%d"  # Nobody writes 2024/31/01.
    r"|^%m\.%d\."  # Dates with dots are day first.
    r"|%d\w"  # pandas would expect the "st" of "1st" after every day.
)


def read_dates(cells: Cells, layout: str, zone: tzinfo | None) -> Any:
    """The cells as dates to the microsecond, converted to `zone` if the column has one."""
    zoned = zone is not None
    dates = _parse(cells.text, layout)
    example = datetime(2024, 1, 31).strftime(layout.replace(_ISO, "%Y-%m-%d"))
    cells.refuse_strays(np.isnat(dates), f"a date written like {example}")
    if "%y" in layout and (is_future := _is_far_future(dates)).any():
        row = int(is_future.argmax())
        year = dates[row].item().year
        problem = f"is ambiguous: its year may be {year - 100} or {year}. Write it in full"
        raise cells.fault(row, problem)
    expected = "a time with a zone" if zoned else "a time without a zone"
    cells.refuse_strays(matches(cells.text, ZONE) != zoned, f"{expected}, as the others are")
    return pd.DatetimeIndex(dates, tz="UTC").tz_convert(zone).array if zoned else dates


def infer_zone(text: pa.ChunkedArray) -> tzinfo | None:
    """Return the offset that all the times in `text` share, UTC if they differ, or else None."""
    if not mostly(text, ZONE):
        return None
    zoned = text.filter(matches(text, ZONE))
    offsets = pc.unique(pc.replace_substring_regex(zoned, f".*{ZONE}", r"\2")).to_pylist()
    if len(offsets) > 1:
        return UTC
    return pd.to_datetime(f"2000-01-01T00:00{offsets[0]}", errors="coerce").tzinfo or UTC


def date_layout(first: Cells, later: Iterable[Cells]) -> str:
    """The layout that reads most cells, provided that no other reads as many differently.

    The column's `later` chunks are read only while the order of day, month and year is open.
    """
    row = int(matches(first.text, DATE).argmax())
    layouts = _layouts(first.text[row].as_py())
    if not layouts:
        return _ISO
    if len(layouts) == 1:
        return layouts[0]
    ambiguity = None
    for cells in chain([first], later):
        readings = {layout: _parse(cells.text, layout) for layout in layouts}
        readings = _fullest_readings(_drop_implausible_year_first(readings))
        layouts = list(readings)
        orders = {layout.replace("%B", "%b") for layout in layouts}  # May is the same in both.
        if len(orders) == 1:
            return layouts[0]
        ambiguity = ambiguity or _ambiguity(cells, list(readings.values()))
    if ambiguity:
        raise ambiguity
    return layouts[0]


def _layouts(cell: str) -> list[str]:
    """Every layout that a cell may have, if it is not in ISO 8601."""
    parts = re.fullmatch(_WEEKDAY_DAY_CLOCK, cell.upper())
    if parts is None or re.match(_ISO_START, cell.upper()):
        return []
    # Each part is inferred apart, because pandas infers nothing from many whole cells.
    weekday, day, clock = parts.groups("")
    before = _weekday_layout(weekday)
    after = _clock_layout(clock)
    layouts = _day_layouts(day.title())
    if "MAY" in day and "%A" not in before:  # pandas takes May for a full name; it may be short.
        layouts = [layout.replace("%B", "%b") for layout in layouts] + layouts
    return [before + layout + after for layout in layouts]


def _weekday_layout(weekday: str) -> str:
    if not weekday:
        return ""
    return "%A, " if weekday.endswith("DAY") else "%a, "


def _day_layouts(day: str) -> list[str]:
    """Return every layout that `day`, a date without a time, may have."""
    if re.search(r"\d{4}", day):
        layouts = _guess_layouts(re.sub(r"\d{4}", "2000", day))
        text = pa.chunked_array([[day]])
        return [layout for layout in layouts if not np.isnat(_parse(text, layout)[0])] or layouts
    layouts = _guess_layouts(re.sub(r"\b\d\d$", "2000", day))
    if re.fullmatch(r"\d\d\W\d+\W\d+", day):
        layouts += _guess_layouts(re.sub(r"^\d\d", "2000", day))
    return [layout.replace("%Y", "%y") for layout in layouts]


def _clock_layout(clock: str) -> str:
    """The layout of a time of day. pandas cannot infer one from "3:04 PM", but can from 1:11 AM."""
    morning = re.sub(r"\d", "1", clock).replace("PM", "AM")
    morning = re.sub(r"\s+", " ", morning)
    layout = guess_datetime_format("1999-01-31" + morning) or ""
    return layout.removeprefix("%Y-%m-%d")


def _guess_layouts(day: str) -> list[str]:
    """Return the layouts that pandas infers from `day`, with the day first and the month first.

    pandas is shown the day and month as 01 and 02, because it warns if only one order fits.
    """
    neutral_fields = cycle(["01", "02"])
    example = re.sub(r"(?<!\d)\d\d?(?!\d)", lambda _: next(neutral_fields), day)
    guesses = [guess_datetime_format(example, dayfirst=dayfirst) for dayfirst in (True, False)]
    return [guess for guess in dict.fromkeys(guesses) if guess and not re.search(_REFUSED, guess)]


def _is_far_future(dates: np.ndarray) -> np.ndarray:
    """Return a mask of the dates that lie more than `_MAX_YEARS_AHEAD` calendar years ahead."""
    return dates >= np.datetime64(datetime(datetime.now().year + _MAX_YEARS_AHEAD + 1, 1, 1))


def _drop_implausible_year_first(readings: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return `readings` without the year-first one, if the column shows that years come last.

    15/01/24 is a valid date in both orders. The year comes last if the other order gives dates
    in the far future, breaks the rows' chronological order over twice as often, or spreads them
    over a much longer span without ordering them better.
    """
    year_first = next((layout for layout in readings if re.search("%y.%m", layout)), None)
    if year_first is None:
        return readings
    others = {layout: dates for layout, dates in readings.items() if layout != year_first}
    for dates in others.values():
        is_valid = ~np.isnat(dates) & ~np.isnat(readings[year_first])
        first, last = readings[year_first][is_valid], dates[is_valid]
        first_reversals, last_reversals = _count_reversals(first), _count_reversals(last)
        if _is_far_future(first).any() or first_reversals > 2 * last_reversals:
            return others
        if 2 * first_reversals >= last_reversals and _has_inflated_span(first, last):
            return others
    return readings


def _has_inflated_span(year_first: np.ndarray, year_last: np.ndarray) -> bool:
    """Return whether the `year_first` dates span many times as long as the `year_last` ones.

    Monthly and annual series that are written year first do so too, but on a conventional day.
    """
    if np.isin(pd.DatetimeIndex(year_first).day, _CONVENTIONAL_DAYS).all():
        return False
    return bool(np.ptp(year_first) > _MAX_SPAN_RATIO * np.ptp(year_last))


def _count_reversals(dates: np.ndarray) -> int:
    """Return how many steps between consecutive dates run against the prevailing direction."""
    return int(min((dates[1:] > dates[:-1]).sum(), (dates[1:] < dates[:-1]).sum()))


def _fullest_readings(readings: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return those of `readings`, the dates under each layout, that leave fewest cells unread."""
    unread = {layout: np.isnat(dates).sum() for layout, dates in readings.items()}
    fewest = min(unread.values())
    return {layout: dates for layout, dates in readings.items() if unread[layout] == fewest}


def _ambiguity(cells: Cells, readings: list[np.ndarray]) -> ValueError | None:
    """The error for the first cell on which the readings differ, if there is one."""
    instants = np.array(readings).view(np.int64)  # As integers, two missing dates are equal.
    differ = (instants != instants[0]).any(axis=0)
    if not differ.any():
        return None
    return cells.fault(
        int(differ.argmax()),
        "is ambiguous: nothing shows the order of day, month and year. Write dates as YYYY-MM-DD",
    )


def _parse(text: pa.ChunkedArray, layout: str) -> np.ndarray:
    """The dates in UTC, and NaT where a cell does not fit the layout."""
    coded = text.combine_chunks().dictionary_encode()
    distinct = pa.chunked_array([coded.dictionary])
    dated = pc.if_else(matches(distinct, DATE), distinct, "")  # pandas would accept "now".
    dates = pd.to_datetime(dated.to_pandas(), format=layout, errors="coerce", utc=True)
    return dates.dt.tz_localize(None).to_numpy("M8[us]")[coded.indices.to_numpy()]
