"""The column that `weights=` or `se=` gives: read from the table, or computed from its columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from plumbfit.design.expressions import TOKEN, Expr, numeric
from plumbfit.design.screening import refuse_rows
from plumbfit.tables.columns import NoColumnError
from plumbfit.tables.source import Batch, Source, map_batches, open_source


def open_weighted_source(
    data: Any,
    weight_column: str | None,
    names: Sequence[str],
    optional: Sequence[str] = (),
    **options: Any,
) -> Source:
    """Call `open_source`, where `weight_column` may be an expression such as "sqrt(vi)".

    A column of exactly that name takes precedence. Otherwise each batch gains one, computed from
    the expression, so later code, saved rows and validation folds all see an ordinary column.
    """
    requested = [*names, *optional]
    expression = _parse_expression(weight_column) if weight_column in requested else None
    if weight_column is None or expression is None:
        return open_source(data, names, optional=optional, **options)

    required = [name for name in names if name != weight_column]
    source = open_source(data, required, optional=[*optional, weight_column], **options)
    if weight_column in source.names:
        return source

    inputs = expression.columns
    if weight_column in names:
        required += inputs
    try:
        source = open_source(data, required, optional=[*optional, *inputs], **options)
    except NoColumnError as error:
        message = f"The data has no column {weight_column!r}, and as an expression it needs"
        raise NoColumnError(f"{message} {error.name!r}. {error}", error.name) from None
    kept = [name for name in source.names if name in requested or name not in inputs]
    if not set(inputs) <= set(source.names):  # Rows to predict need no weight.
        return source.select(kept)
    add_column = partial(_add_column, weight_column, expression)
    return map_batches(source, add_column, [*kept, weight_column])


def _parse_expression(text: str | None) -> Expr | None:
    """Return `text` as arithmetic on columns, or None if it can only be a column's name."""
    try:
        expression = Expr.parse(TOKEN.findall(text or ""))
        is_arithmetic = expression.columns and expression.column != text
    except ValueError:
        return None
    return expression if is_arithmetic and not expression.to_learn else None


def _add_column(column_name: str, expression: Expr, batch: Batch) -> Batch:
    """Return the batch with the computed column, which is missing exactly where an input is."""
    is_missing = np.zeros(len(batch), bool)
    for name in expression.columns:
        is_missing |= batch.absent.get(name, False)
    values = numeric(expression(batch.columns, batch.dtypes), column_name)
    values = np.where(is_missing, np.nan, values)
    refuse_rows(np.isnan(values) & ~is_missing, batch.index, f"{column_name} is undefined (NaN)")
    return replace(batch, columns=batch.columns | {column_name: values})
