"""Cast a batch to the schema of the fitted rows, so that each column keeps its type."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.design.comparisons import expand_categories
from plumbfit.design.expressions import numeric
from plumbfit.design.levels import Levels, to_labels
from plumbfit.tables.columns import localize_times, parse_times
from plumbfit.tables.schema import (
    DATETIME,
    FLOAT,
    TEXT,
    Column,
    DType,
    Schema,
    describe_time_kind,
    encode_column,
    is_datetime,
    is_narrow_float,
    is_subsequence,
    widen_as_printed,
)
from plumbfit.tables.source import Batch


@dataclass(frozen=True)
class BatchCaster:
    """A schema, with the uses that a model makes of its columns."""

    schema: Schema
    numbers: Collection[str]  # columns that are not read as labels
    discrete: Collection[str]  # columns that identify levels or are compared
    ranked: Collection[str]  # columns that are compared by <, <=, > or >=

    def __call__(self, batch: Batch) -> Batch:
        """Return the batch with the schema's dtypes. A column of another kind is an error."""
        cast = {
            name: self._cast_column(batch, name)
            for name in batch.columns
            if not _is_same_dtype(batch.get_dtype(name), self.schema.dtypes.get(name))
        }
        if not cast:
            return batch
        columns = batch.columns | {name: values for name, (values, _) in cast.items()}
        dtypes = {**batch.dtypes, **{name: dtype for name, (_, dtype) in cast.items()}}
        return replace(batch, columns=columns, dtypes=dtypes)

    def _cast_column(self, batch: Batch, name: str) -> tuple[Column, DType]:
        """Return the stored values and the dtype of column `name`, after the cast."""
        values: Any = batch.columns[name]
        dtype, fitted = batch.get_dtype(name), self.schema.dtypes.get(name)
        if pd.isna(values[:1]).all() and pd.isna(values).all():  # no value shows a type
            return _make_missing_column(len(batch), fitted)
        if is_datetime(fitted) and values.dtype.kind == "O":
            times = parse_times(values, fitted, f"column {name!r}")
            if self.schema.accepts_stored_values:  # text is never a stored value
                times = localize_times(times, fitted, f"column {name!r}")
            values, dtype = encode_column(times)

        if isinstance(fitted, pd.CategoricalDtype):
            if describe_time_kind(dtype):
                own = fitted.categories.dtype
                self._validate_time_kind(name, dtype, own if is_datetime(own) else fitted)
            values = _cast_to_categories(batch.decode(name), fitted)
            if fitted.ordered and not values.ordered and name in self.ranked:
                raise ValueError(
                    f"column {name!r} holds {values.categories[-1]!r}, which has no rank among "
                    f"its ordered categories {fitted.categories.tolist()}"
                )
            return values, values.dtype

        self._validate_time_kind(name, dtype, fitted)
        if describe_time_kind(fitted):
            return values, fitted
        if is_narrow_float(dtype) and fitted is not None and name in self.discrete:
            values = widen_as_printed(batch.decode(name))
        if fitted is None:
            values = _drop_category_semantics(values)
        elif fitted == TEXT:
            values = np.asarray(values, object)
        elif values.dtype.kind == "O":
            is_number = fitted.kind != "b" and name in self.numbers
            values = numeric(values, name) if is_number else np.asarray(values, object)
        is_narrow = is_narrow_float(fitted) and values.dtype.kind == "f"
        return values, fitted if is_narrow else values.dtype

    def _validate_time_kind(self, name: str, dtype: DType, fitted: DType | None) -> None:
        """Raise ValueError if `dtype` and `fitted` are different kinds of time, or just one is."""
        if is_datetime(dtype) != is_datetime(fitted):
            expected = (
                "hold dates, as it did" if is_datetime(fitted) else "not hold dates, nor did it"
            )
            raise ValueError(f"column {name!r} must {expected} when the model was made")
        kind, fitted_kind = (describe_time_kind(x) or "plain values" for x in (dtype, fitted))
        if kind != fitted_kind and not self.schema.accepts_stored_values:
            raise ValueError(
                f"column {name!r} holds {kind}, but held {fitted_kind} when the model was made; "
                "convert it to those"
            )


def _is_same_dtype(dtype: DType, fitted: DType | None) -> bool:
    """Return whether the dtypes are equal, including the order of any categories."""
    if isinstance(dtype, pd.CategoricalDtype) and isinstance(fitted, pd.CategoricalDtype):
        return dtype.ordered == fitted.ordered and dtype.categories.equals(fitted.categories)
    return type(dtype) is type(fitted) and dtype == fitted


def _drop_category_semantics(values: Column) -> Column:
    """Return categories as formats 1 and 2 read them: unordered, and with float32 as float64."""
    if not isinstance(values, pd.Categorical):
        return values
    if is_narrow_float(values.categories.dtype):
        values = values.rename_categories(values.categories.astype(FLOAT))
    return values.as_unordered()


def _make_missing_column(row_count: int, dtype: DType | None) -> tuple[Column, DType]:
    """Return the stored form of `row_count` missing values of `dtype`, and their dtype."""
    if isinstance(dtype, pd.CategoricalDtype):
        return pd.Categorical.from_codes(np.full(row_count, -1), dtype=dtype), dtype
    values = np.full(row_count, None, DATETIME if is_datetime(dtype) else FLOAT)
    return values, dtype if describe_time_kind(dtype) or is_narrow_float(dtype) else FLOAT


def _find_categories(values: Any, categories: pd.Index) -> np.ndarray:
    """Return the index among `categories` of each value's label, or −1."""
    if categories.inferred_type == pd.api.types.infer_dtype(values):
        indices = categories.get_indexer(values)  # which hashes the categories only once
        if (indices >= 0).all():
            return indices
    return Levels(to_labels(categories)).find(to_labels(values))


def _cast_to_categories(values: Any, fitted: pd.CategoricalDtype) -> pd.Categorical:
    """Return `values` as the fitted categories, matched by label and followed by any new ones.

    The result is unordered if it has new categories whose rank `values` does not declare.
    """
    categories = fitted.categories
    is_alike = isinstance(values, pd.Categorical) and values.ordered == fitted.ordered
    if is_alike and is_subsequence(categories.tolist(), values.categories.tolist()):
        return values
    if is_narrow_float(categories.dtype):
        with suppress(ValueError):  # text that is not a number is a new category
            values = numeric(values, "a category").astype(categories.dtype)
    codes, distinct = pd.factorize(values, sort=True)
    distinct = expand_categories(distinct)
    indices = _find_categories(distinct, categories)
    is_new = indices < 0
    if is_new.any():
        indices[is_new] = len(categories) + np.arange(is_new.sum())
        new = distinct[is_new]
        if new.dtype == categories.dtype:
            fitted = pd.CategoricalDtype(categories.append(pd.Index(new, new.dtype)))
        else:
            fitted = pd.CategoricalDtype(pd.Index(to_labels(categories) + to_labels(new), object))
    return pd.Categorical.from_codes(np.append(indices, -1)[codes], dtype=fitted)
