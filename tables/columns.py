"""Convert a column of any type to one of the dtypes that `tables.schema` describes."""

from collections.abc import Collection
from datetime import date, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.tables.schema import MAX_EXACT_INTEGER, DType, is_narrow_float

_SIMPLE_VALUE = str | bytes | Real | Decimal | np.bool_ | date | time
_ISO_DATE = r"\d{4}-\d\d-\d\d($|[T ])"
_UTC_OFFSET = r"[T ]\d.*[-+Z]"  # a sign or Z after the time of day


class NoColumnError(ValueError):
    """A table lacks the column `name`."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def from_array(name: str, values: Any) -> pd.Series:
    """A private copy of a list or of an array of shape (n,) or (n, 1)."""
    if isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(values, copy=True)
    is_list = isinstance(values, list | tuple)
    array = np.array(values, dtype=object if is_list else None, subok=True)
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"Column {name!r} has shape {array.shape}; give a list or 1-D array, one value a row."
        )
    flat = array.ravel() if np.ma.isMaskedArray(array) else np.asarray(array).ravel()
    text_or_objects = flat.dtype.kind in "OSUT"
    return pd.Series(flat, dtype=object if text_or_objects else None, copy=False)


def from_arrow(values: Any) -> pd.Series:
    """An Arrow array as a Series, with every digit of its integers."""
    series = values.to_pandas(integer_object_nulls=True, date_as_object=False)
    return pd.Series(series, copy=False)


def convert(name: str, series: pd.Series, label: bool) -> Any:
    """Return a copy as floats, integers, booleans, times, periods, durations, text or categories.

    With `label`, the column only identifies levels, so distinct values remain distinct.
    """
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return _convert_categories(series.array.copy())
    if isinstance(dtype, pd.PeriodDtype):
        return series.array.copy()
    if isinstance(dtype, pd.ArrowDtype):
        return convert(name, from_arrow(series.array.__arrow_array__()), label)
    if isinstance(dtype, pd.StringDtype):
        return series.to_numpy(object, na_value=None, copy=True)
    if dtype == np.float64:
        return series.to_numpy(copy=True)
    if dtype.kind == "b":
        return _logical(series)
    if dtype.kind in "iu":
        return _convert_integers(series, label)
    if is_narrow_float(dtype):
        return series.to_numpy(dtype.type, na_value=np.nan, copy=True)
    if dtype.kind == "f":
        return series.astype(np.float64).to_numpy(copy=True)
    if dtype.kind == "M":
        return dates(series)
    if dtype.kind == "m":
        return series.to_numpy(copy=True)
    return _objects(name, series.astype(object), label)


def dates(series: pd.Series) -> Any:
    """Dates to the microsecond. They keep their zone, if they have one."""
    series = series.dt.as_unit("us")
    return series.array.copy() if series.dt.tz else series.to_numpy(copy=True)


def parse_times(values: Any, dtype: DType, subject: str) -> Any:
    """Parse ISO 8601 text as times, in UTC if it has offsets; `subject` names it in an error.

    If `dtype` is a period, text such as 2024Q1 is parsed as periods of that frequency.
    """
    text = pd.Series(np.asarray(values)).astype(str)
    present = text.dropna()
    try:
        if isinstance(dtype, pd.PeriodDtype) and not present.str.match(_ISO_DATE).all():
            return pd.PeriodIndex(text, dtype=dtype).array
        has_offset = present.str.contains(_UTC_OFFSET)
        return dates(pd.to_datetime(text, format="ISO8601", utc=bool(has_offset.all())))
    except ValueError as error:
        raise ValueError(f"{subject} must hold dates: {str(error).splitlines()[0]}") from None


def localize_times(times: Any, dtype: DType, subject: str) -> Any:
    """Return naive `times` as wall-clock times in the zone of `dtype`, if it has one."""
    if not isinstance(dtype, pd.DatetimeTZDtype) or isinstance(times.dtype, pd.DatetimeTZDtype):
        return times
    naive = pd.DatetimeIndex(times)
    local = naive.tz_localize(dtype.tz, ambiguous="NaT", nonexistent="NaT")
    if (is_undefined := local.isna() & naive.notna()).any():
        raise ValueError(
            f"{subject}: the time {naive[is_undefined.argmax()]} is skipped or repeated in "
            f"{dtype.tz}; add its UTC offset, as in '2024-10-27 02:30+01:00'"
        )
    return local.array


def _convert_categories(values: pd.Categorical) -> pd.Categorical:
    """Return `values` with categories of `date` objects as datetimes, and intervals as text."""
    categories = values.categories
    if categories.inferred_type == "date":
        return values.rename_categories(pd.to_datetime(categories))
    return values.rename_categories(str) if isinstance(categories, pd.IntervalIndex) else values


def _logical(series: pd.Series) -> np.ndarray:
    """Booleans, held as objects if some are missing."""
    if series.hasnans:
        return series.to_numpy(object, na_value=None, copy=True)
    return series.to_numpy(bool, copy=True)


def _convert_integers(series: pd.Series, label: bool) -> np.ndarray:
    """Return integers as float64, or as int64 if they are labels or float64 would round them.

    Labels that neither dtype can hold exactly are returned as text.
    """
    floats = series.to_numpy(np.float64, na_value=np.nan, copy=True)
    is_large = _has_large_values(floats)
    if not (label or is_large):
        return floats
    if not series.hasnans and (not is_large or max(-int(series.min()), series.max()) < 2**63):
        return series.to_numpy(np.int64, copy=True)
    return _text(series.astype(object)) if label and is_large else floats


def _has_large_values(floats: np.ndarray) -> bool:
    """Return whether any of `floats` may be a rounded integer."""
    return bool((abs(floats) >= MAX_EXACT_INTEGER).any())


def _convert_decimals(series: pd.Series, label: bool) -> np.ndarray:
    """Return Decimals as integers if all are integral, and otherwise as float64.

    Labels with more digits than float64 holds are returned as text.
    """
    floats = series.to_numpy(object, na_value=np.nan, copy=True).astype(np.float64)
    if not label and not _has_large_values(floats):
        return floats
    codes, distinct = pd.factorize(series.to_numpy())
    if all(value.is_finite() and value == int(value) for value in map(Decimal, distinct)):
        integers = np.array([*map(int, distinct), None], object)[codes]
        return _convert_integers(pd.Series(integers, dtype=object), label)
    if label and any(Decimal(repr(float(value))) != value for value in distinct):
        return np.array([*map(str, distinct), None], object)[codes]
    return floats


def _text(series: pd.Series) -> np.ndarray:
    cells = series.to_numpy(object, na_value=None, copy=True)
    cells[:] = [None if cell is None else _spell(cell) for cell in cells]
    return cells


def _spell(cell: object) -> str:
    return cell.decode() if isinstance(cell, bytes) else str(cell)


def _objects(name: str, series: pd.Series, label: bool) -> Any:
    """Python objects, converted as the types of their values say."""
    present = series.dropna()
    types = set(map(type, present.to_numpy()))

    def only(allowed: Any) -> bool:
        return all(issubclass(kind, allowed) for kind in types)

    if types and only(bool | np.bool_):
        return _logical(series)
    if types and only(timedelta | np.timedelta64):
        return pd.to_timedelta(series).to_numpy()
    if types and only(int | np.integer):
        return _convert_integers(series, label)
    if types and only(int | Decimal):
        return _convert_decimals(series, label)
    if types in ({np.float32}, {np.float16}):
        return series.to_numpy(object, na_value=np.nan).astype(types.pop())
    if types == {pd.Period} and len({period.freq for period in present}) == 1:
        return pd.PeriodIndex(series).array
    if only(Real | Decimal | np.bool_):
        return series.to_numpy(object, na_value=np.nan, copy=True).astype(np.float64)
    if only(date | np.datetime64):
        zones = [getattr(cell, "tzinfo", None) for cell in present]
        if None in zones and any(zones):
            raise ValueError(f"Column {name!r} mixes times with a zone and without; give one kind.")
        return dates(pd.to_datetime(series, utc=len(set(map(str, zones))) > 1))
    if types != {str}:
        _refuse_odd_values(name, present, label)
    return _text(series)


def _refuse_odd_values(name: str, present: pd.Series, label: bool) -> None:
    """Refuse lists and the like, and other objects unless they serve as labels."""
    for cell in present:
        nested = isinstance(cell, Collection) and not isinstance(cell, str | bytes)
        if nested or not (label or isinstance(cell, _SIMPLE_VALUE)):
            raise ValueError(
                f"Column {name!r} holds {type(cell).__name__} values such as {cell!r:.40}; "
                "give one real number, date or label a row."
            )
