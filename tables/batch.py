"""Consecutive rows of a table, as typed columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.tables.schema import (
    FLOAT,
    MAX_EXACT_INTEGER,
    TEXT,
    Column,
    DType,
    decode_column,
    encode_column,
    is_narrow_float,
    merge_dtypes,
    widen_as_printed,
)

NO_ROWS = "The data has no rows; give at least one."


@dataclass(frozen=True)
class Batch:
    """Consecutive rows. `index` is a frame's own, or a file's data rows counted from 0.

    `columns` holds the stored arrays that `tables.schema` describes, and `dtypes` their types.
    """

    columns: dict[str, Column]
    index: pd.Index
    dtypes: Mapping[str, DType] = field(default_factory=dict)  # by default, the stored array's
    blank: np.ndarray | None = None  # a file's empty rows, where they keep their places

    @classmethod
    def of(
        cls, converted: dict[str, Any], index: pd.Index, blank: np.ndarray | None = None
    ) -> "Batch":
        """Return a batch of typed arrays, each split into its stored form and its dtype."""
        columns = {}
        dtypes = {}
        for name, values in converted.items():
            columns[name], dtypes[name] = encode_column(values)
        return cls(columns, index, dtypes, blank)

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        """Concatenate the batches' rows. Each column gets a dtype that holds all of its values."""
        first, *others = batches
        if not others:
            return first
        each = ({name: batch.get_dtype(name) for name in first.columns} for batch in batches)
        dtypes = reduce(merge_dtypes, each)
        columns = {name: _concatenate_column(batches, name, dtypes[name]) for name in dtypes}
        blank = None
        if any(batch.blank is not None for batch in batches):
            masks = [np.zeros(len(b), bool) if b.blank is None else b.blank for b in batches]
            blank = np.concatenate(masks)
        return cls(columns, first.index.append([batch.index for batch in others]), dtypes, blank)

    def __len__(self) -> int:
        return len(self.index)

    def get_dtype(self, name: str) -> DType:
        """Return the type of column `name`."""
        return self.dtypes.get(name, self.columns[name].dtype)

    def decode(self, name: str) -> Any:
        """Return column `name` as an array of its own dtype, from which labels are made."""
        return decode_column(self.columns[name], self.get_dtype(name))

    def get_local_times(self, name: str) -> np.ndarray:
        """Return datetime column `name` as naive datetime64[us] wall-clock times in its zone."""
        if isinstance(self.get_dtype(name), pd.DatetimeTZDtype):
            return self.decode(name).tz_localize(None).to_numpy()
        return np.asarray(self.columns[name])

    @cached_property
    def finite(self) -> set[str]:
        """The columns of floats that are all finite, which need no further check."""
        return {
            name
            for name, column in self.columns.items()
            if column.dtype == float and np.isfinite(column).all()
        }

    @cached_property
    def absent(self) -> dict[str, np.ndarray]:
        """For each column with missing values, where they are."""
        unchecked = [name for name in self.columns if name not in self.finite]
        masks = {name: pd.isna(self.columns[name]) for name in unchecked}
        return {name: mask for name, mask in masks.items() if mask.any()}

    def take(self, rows: np.ndarray | slice) -> "Batch":
        """The rows at a mask, positions or a slice."""
        columns = {name: column[rows] for name, column in self.columns.items()}
        blank = None if self.blank is None else self.blank[rows]
        return Batch(columns, self.index[rows], self.dtypes, blank)

    def select(self, names: Iterable[str]) -> "Batch":
        """The same rows with only these columns."""
        return replace(self, columns={name: self.columns[name] for name in names})


def _concatenate_column(batches: Sequence[Batch], name: str, dtype: DType) -> Column:
    """Concatenate column `name` of the batches, as the stored form of `dtype`."""
    parts: list[Any] = [batch.columns[name] for batch in batches]
    if isinstance(dtype, pd.CategoricalDtype):
        codes = [part.set_categories(dtype.categories).codes for part in parts]
        return pd.Categorical.from_codes(np.concatenate(codes), dtype=dtype)
    if not is_narrow_float(dtype):
        parts = [
            widen_as_printed(batch.decode(name)) if is_narrow_float(batch.get_dtype(name)) else part
            for batch, part in zip(batches, parts, strict=True)
        ]
    if dtype == TEXT or (dtype == FLOAT and _has_inexact_ids(parts)):
        parts = [np.asarray(part, object) for part in parts]
    return np.concatenate(parts)


def _has_inexact_ids(parts: Sequence[np.ndarray]) -> bool:
    """Return whether float64 would round integer parts, while no float part was rounded already."""
    large = [part for part in parts if (abs(part) > MAX_EXACT_INTEGER).any()]
    return bool(large) and all(part.dtype.kind in "iu" for part in large)
