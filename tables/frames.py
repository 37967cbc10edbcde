"""Copy the wanted columns of a table in memory into a batch."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from plumbfit.tables.batch import NO_ROWS, Batch
from plumbfit.tables.columns import convert, from_array, from_arrow
from plumbfit.tables.request import Request


def is_a(value: object, library: str, *classes: str) -> bool:
    """`isinstance`, without importing the library."""
    return any(
        kind.__module__.startswith(library) and kind.__name__ in classes
        for kind in type(value).__mro__
    )


def from_pandas(frame: pd.DataFrame, keys: dict[str, Any], labels: Collection[str]) -> Batch:
    """A pandas frame's rows. `keys` gives each wanted column's key in the frame."""
    columns = {name: convert(name, frame[key], name in labels) for name, key in keys.items()}
    return Batch.of(columns, frame.index)


def from_mapping(data: Mapping[Any, Any], request: Request) -> Batch:
    """The rows of a mapping from names to arrays. A single value stands for every row."""
    if not data and not request.names:
        raise ValueError(NO_ROWS)
    keys = request.keys_in(list(data))
    given = {name: data[key] for name, key in keys.items()}
    if not given:  # With no column wanted, the first still gives the number of rows.
        given = {str(key): data[key] for key in list(data)[:1]}
    single = {name: value for name, value in given.items() if pd.api.types.is_scalar(value)}
    series = {name: from_array(name, given[name]) for name in given if name not in single}
    index = _common_index(given, series)
    for name, value in single.items():
        series[name] = from_array(name, [value] * len(index))
    columns = {name: convert(name, series[name], name in request.labels) for name in keys}
    return Batch.of(columns, index)


def from_polars(lazy: Any, request: Request) -> Batch:
    """A lazy Polars frame's rows. Only the wanted columns are collected."""
    header = lazy.collect_schema().names()
    names = list(request.locate(header, "The data"))
    frame = lazy.select(names or header[:1]).collect()
    columns = {
        name: convert(name, _polars_series(name, frame[name]), name in request.labels)
        for name in names
    }
    return Batch.of(columns, pd.RangeIndex(frame.height))


def _common_index(given: dict[str, Any], series: dict[str, pd.Series]) -> pd.Index:
    """The index of any Series among the `given` values, or else the rows counted from 0."""
    lengths = {name: len(values) for name, values in series.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"Columns differ in length: {lengths}. Give each one value a row.")
    indexes = [values.index for values in given.values() if isinstance(values, pd.Series)]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise ValueError(
            "The Series have different indexes; align them in a DataFrame, or pass arrays."
        )
    return indexes[0] if indexes else pd.RangeIndex(max(lengths.values(), default=1))


def _polars_series(name: str, values: Any) -> pd.Series:
    if is_a(values.dtype, "polars", "Enum"):
        levels = values.dtype.categories.to_list()
        return pd.Series(pd.Categorical(values.to_list(), categories=levels, ordered=True))
    if is_a(values.dtype, "polars", "Categorical"):
        return pd.Series(pd.Categorical(values.to_list()))
    if values.dtype.is_object() or is_a(values.dtype, "polars", "Int128", "UInt128"):
        # Arrow has no equivalent of these types.
        return from_array(name, values.to_list())
    # Copied, because Polars may share memory with the user's NumPy arrays.
    return from_arrow(values.to_arrow()).copy()
