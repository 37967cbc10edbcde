"""Column types, and the conversions between typed columns and the arrays that a batch stores.

A column's type is a pandas or NumPy dtype. A batch stores each column in a form that arithmetic can
use directly, and the dtype restores the rest:

    dtype                       stored as
    float32, float16            float64, with exactly the same values
    datetime with a time zone   datetime64[us], in UTC
    period                      datetime64[us], the start of each period
    timedelta                   float64, in days
    bool with missing values    objects, with None
    any other                   itself
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

Column: TypeAlias = np.ndarray | pd.Categorical
DType: TypeAlias = Any  # numpy.dtype, or a pandas ExtensionDtype

FLOAT = np.dtype(np.float64)
TEXT = np.dtype(object)
DATETIME = np.dtype("M8[us]")
DURATION = np.dtype("m8[us]")
MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this magnitude


@dataclass(frozen=True)
class Schema:
    """The dtype of each column of the fitted rows, to which all other rows are cast.

    A fit from a file in format 1 or 2 has no entry for a column whose dtype was not recorded. With
    `accepts_stored_values`, numbers are accepted as durations in days, and naive times as UTC.
    """

    dtypes: Mapping[str, DType] = field(default_factory=dict)
    accepts_stored_values: bool = False

    def is_datetime(self, name: str) -> bool:
        """Return whether column `name` is stored as datetime64."""
        return is_datetime(self.dtypes.get(name))

    def decode(self, name: str, values: Column) -> Any:
        """Return stored `values` of column `name` as an array of the column's dtype."""
        return decode_column(values, self.dtypes.get(name))

    def decode_time(self, name: str, value: Any) -> Any:
        """Return one stored time of column `name` in its zone or as its period, for display.

        Any other `value` is returned unchanged.
        """
        if not isinstance(value, np.datetime64 | pd.Timestamp):
            return value
        return pd.Series(self.decode(name, np.array([pd.Timestamp(value).asm8], DATETIME)))[0]


def is_datetime(dtype: DType | None) -> bool:
    """Return whether `dtype` is a naive datetime, a zoned datetime or a period."""
    return dtype is not None and (dtype.kind == "M" or isinstance(dtype, pd.PeriodDtype))


def is_narrow_float(dtype: DType | None) -> bool:
    """Return whether `dtype` is float32 or float16."""
    return dtype is not None and dtype.type in (np.float32, np.float16)


def describe_time_kind(dtype: DType | None) -> str | None:
    """Return the kind of time that `dtype` holds, or None. Different kinds cannot be combined."""
    if isinstance(dtype, pd.DatetimeTZDtype):
        return "times with a zone"
    if is_datetime(dtype):
        return "times without a zone"
    return "durations" if dtype is not None and dtype.kind == "m" else None


def encode_column(values: Any) -> tuple[Column, DType]:
    """Return the stored form of a typed array, and the array's dtype."""
    dtype = values.dtype
    if isinstance(dtype, pd.DatetimeTZDtype):
        return values.tz_convert(None).to_numpy(DATETIME), pd.DatetimeTZDtype("us", dtype.tz)
    if isinstance(dtype, pd.PeriodDtype):
        return values.to_timestamp().to_numpy(DATETIME), dtype
    if dtype.kind == "M":
        return np.asarray(values, DATETIME), DATETIME
    if dtype.kind == "m":
        return values / np.timedelta64(1, "D"), DURATION
    if dtype == TEXT and isinstance(
        next((x for x in values if x is not None), None), bool | np.bool_
    ):
        return values, np.dtype(bool)
    return (values.astype(FLOAT) if is_narrow_float(dtype) else values), dtype


def decode_column(values: Column, dtype: DType | None) -> Any:
    """Return stored `values` as an array of `dtype`. Durations remain numbers of days."""
    if isinstance(dtype, pd.DatetimeTZDtype) and values.dtype.kind == "M":
        return pd.DatetimeIndex(values, tz="UTC").tz_convert(dtype.tz).array
    if isinstance(dtype, pd.PeriodDtype) and values.dtype.kind == "M":
        return pd.DatetimeIndex(values).to_period(dtype.freq).array
    if is_narrow_float(dtype) and values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return values.astype(dtype)
    return values


def widen_as_printed(values: np.ndarray) -> np.ndarray:
    """Return float32 or float16 `values` as the float64 that they print as: 0.2, not 0.200000003.

    Integers keep their exact value.
    """
    distinct, inverse = np.unique(values, return_inverse=True)
    printed = distinct.astype(str).astype(FLOAT)
    return np.where(distinct == np.floor(distinct), distinct, printed)[inverse]


def is_subsequence(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Return whether every item of `first` occurs in `second`, in the same order."""
    remaining = iter(second)
    return all(item in remaining for item in first)


def merge_dtypes(first: Mapping[str, DType], second: Mapping[str, DType]) -> dict[str, DType]:
    """Return, for each column, the dtype that holds the values of two batches of one table."""
    shared = (name for name in first if name in second)
    return {**first, **second, **{n: _promote_dtypes(n, first[n], second[n]) for n in shared}}


def _promote_dtypes(name: str, first: DType, second: DType) -> DType:
    """Return the dtype that holds values of both dtypes. Zoned times take the first zone."""
    if describe_time_kind(first) != describe_time_kind(second):
        raise ValueError(
            f"column {name!r} has the type {first} in some rows and {second} in others; "
            "convert it to one type"
        )
    if isinstance(first, pd.CategoricalDtype) and isinstance(second, pd.CategoricalDtype):
        return _merge_categories(first, second)
    if first == second or isinstance(first, pd.DatetimeTZDtype):
        return first
    if is_datetime(first):
        return DATETIME
    return FLOAT if first.kind in "iuf" and second.kind in "iuf" else TEXT


def _merge_categories(first: pd.CategoricalDtype, second: pd.CategoricalDtype) -> DType:
    """Return the dtype with the categories of both.

    Categories that contain the others in order are kept. Otherwise the result is unordered, and
    the common prefix is followed by the remaining categories, sorted.
    """
    shorter, longer = sorted([first.categories, second.categories], key=len)
    if shorter.equals(longer) or is_subsequence(shorter.tolist(), longer.tolist()):
        return pd.CategoricalDtype(longer, first.ordered and second.ordered)
    prefix_length = sum(takewhile(bool, map(operator.eq, shorter, longer)))
    rest = shorter[prefix_length:].union(longer[prefix_length:])
    return pd.CategoricalDtype(shorter[:prefix_length].append(rest))
