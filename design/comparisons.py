"""Compare two operands of a formula's expression, by the rules of their dtypes in pandas."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from plumbfit.tables.columns import localize_times, parse_times
from plumbfit.tables.schema import DType, describe_time_kind, encode_column, is_datetime


def rank_categories(left: Any, right: Any, expression: str) -> tuple[Any, Any]:
    """Return both operands as ranks if one is an ordered category, and otherwise unchanged.

    A number that is not among the categories is left to be compared by value.
    """
    ordered = [x for x in (left, right) if isinstance(x, pd.Categorical) and x.ordered]
    if not ordered:
        return left, right
    categories = ordered[0].categories
    ranks = []
    for operand in (left, right):
        values = np.atleast_1d(np.asarray(operand))
        rank = operand.codes if operand is ordered[0] else categories.get_indexer(values)
        if (rank < 0).any():
            if categories.inferred_type != "string" or values.dtype.kind not in "OU":
                return left, right
            raise ValueError(
                f"{expression}: {str(values[rank.argmin()])!r} is not among the ordered "
                f"categories {categories.tolist()}"
            )
        ranks.append(rank)
    return ranks[0], ranks[1]


def expand_categories(operand: Any) -> Any:
    """Return a Categorical as an array of its categories' dtype, and anything else unchanged."""
    if not isinstance(operand, pd.Categorical):
        return operand
    if describe_time_kind(operand.categories.dtype):
        return operand.categories[operand.codes].array
    return np.asarray(operand)


def align_times(left: Any, right: Any, expression: str) -> tuple[Any, Any]:
    """Return both operands as datetime64 in UTC if one holds times, and otherwise unchanged.

    Text is read in the calendar of the other operand: in its time zone, or as its periods.
    """
    dtypes = [x.dtype for x in (left, right) if is_datetime(getattr(x, "dtype", None))]
    if not dtypes:
        return left, right
    (left, left_dtype), (right, right_dtype) = (
        encode_column(_convert_to_times(operand, dtypes[0], expression))
        for operand in (left, right)
    )
    zones = [getattr(dtype, "tz", None) for dtype in (left_dtype, right_dtype)]
    # A naive column counts as UTC beside a column in UTC, as in fits saved in formats 1 and 2.
    is_utc = len(dtypes) == 2 and "UTC" in map(str, zones)
    if zones.count(None) == 1 and not is_utc:
        raise ValueError(
            f"{expression} compares times with a zone and without; give both the same kind"
        )
    return left, right


def _convert_to_times(operand: Any, dtype: DType, expression: str) -> Any:
    """Return an operand that is compared with times of `dtype` as times."""
    if is_datetime(getattr(operand, "dtype", None)):
        return operand
    text = np.atleast_1d(operand)
    if text.dtype.kind not in "OU":
        raise ValueError(
            f"{expression} compares dates with numbers; write a date in quotes, as '2024-01-31'"
        )
    times = parse_times(text, dtype, f"one side of {expression}")
    if isinstance(dtype, pd.PeriodDtype):
        return pd.PeriodIndex(times, dtype=dtype).array
    return localize_times(times, dtype, expression)
