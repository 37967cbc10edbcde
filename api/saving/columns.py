"""Convert column types, and the columns of the fitted rows, to and from a saved fit's record."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.design.design import Design
from plumbfit.design.levels import Category, Levels, factorise, to_labels
from plumbfit.saving.schema import section
from plumbfit.tables.schema import (
    DType,
    Schema,
    decode_column,
    encode_column,
    is_datetime,
    is_narrow_float,
)
from plumbfit.tables.source import Batch, Kept, Source

Record = dict[str, Any]


def store_schema(design: Design, has_rows: bool) -> Record:
    """Return the record of a design's schema.

    Without rows, unordered categories that are not levels of the model are omitted: a filtered
    frame still lists the categories, such as ids, of the rows that were removed from it.
    """
    dtypes = dict(design.schema.dtypes)
    unordered = [
        n for n, x in dtypes.items() if isinstance(x, pd.CategoricalDtype) and not x.ordered
    ]
    if unordered and not has_rows:
        levels = Levels(list(_iterate_labels(design)))
        for name in unordered:
            categories = dtypes[name].categories
            dtypes[name] = pd.CategoricalDtype(categories[levels.find(to_labels(categories)) >= 0])
    return section(
        "schema",
        dtypes={name: store_dtype(dtype) for name, dtype in dtypes.items()},
        accepts_stored_values=design.schema.accepts_stored_values,
    )


def _iterate_labels(design: Design) -> Iterator[Any]:
    """Yield every label of the design's categories, grouping factors, series and visits."""
    bases = [basis for _, basis in design.atoms]
    levels: list[Levels | None] = [factor.levels for factor in design.factors]
    if design.noise:
        bases += design.noise.sd.bases.values() if design.noise.sd else []
        levels += [design.noise.series, design.noise.visits]
    levels += [basis.levels for basis in bases if isinstance(basis, Category)]
    for label in (label for own in levels if own for label in own.labels):
        yield from label if isinstance(label, tuple | list) else [label]


def restore_schema(record: Record) -> Schema:
    """Return the schema that `store_schema` recorded."""
    dtypes = {name: _restore_dtype(entry) for name, entry in record["dtypes"].items()}
    return Schema(dtypes, record["accepts_stored_values"])


def store_dtype(dtype: DType) -> Record:
    """Return the record of a column's dtype."""
    name, time_zone, ordered = str(dtype), None, None
    categories: Any = None
    if isinstance(dtype, pd.DatetimeTZDtype):
        import pyarrow as pa  # It names the zones of zoneinfo, pytz and dateutil alike.

        name, time_zone = "datetime64[us]", pa.timestamp("us", dtype.tz).tz
    elif isinstance(dtype, pd.CategoricalDtype):
        ordered = dtype.ordered
        if is_datetime(dtype.categories.dtype) or is_narrow_float(dtype.categories.dtype):
            values, own = encode_column(dtype.categories)
            categories = (np.asarray(values), store_dtype(own))
        else:
            categories = list(dict.fromkeys(to_labels(dtype.categories)))
    return section("dtype", name=name, time_zone=time_zone, categories=categories, ordered=ordered)


def _restore_dtype(record: Record) -> DType:
    """Return the dtype that `store_dtype` recorded."""
    name, categories = record["name"], record["categories"]
    if record["time_zone"]:
        return pd.DatetimeTZDtype("us", record["time_zone"])
    if isinstance(categories, tuple):
        categories = decode_column(categories[0], _restore_dtype(categories[1]))
    if name == "category":
        return pd.CategoricalDtype(categories, record["ordered"])
    return pd.PeriodDtype(name) if name.startswith("period") else np.dtype(name)


def store_rows(design: Design, source: Source) -> Record:
    """Return each column's stored array or, for text and categories, its codes and labels."""
    batch = Batch.join([design.cast(batch) for batch in source.batches()])
    return {name: factorise([x]) if x.dtype.kind == "O" else x for name, x in batch.columns.items()}


def restore_rows(design: Design, record: Record) -> Source:
    """Return the rows that `store_rows` recorded, with the design's dtypes."""
    columns = dict(record)
    for name, column in record.items():
        if isinstance(column, tuple):
            codes, labels = column
            columns[name] = np.array([*labels, None], object)[codes]  # −1 codes a missing value
    row_count = len(next(iter(columns.values())))
    return Kept(design.accept_stored_values().cast(Batch(columns, pd.RangeIndex(row_count))))
