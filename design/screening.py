"""Which rows count, and their values once they are known to be usable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from plumbfit.design.expressions import Expr, numeric
from plumbfit.design.formula import Atom
from plumbfit.tables.source import Batch

SHOWN_ROWS = 5  # in an error, which is enough to find the fault


def refuse_rows(bad: np.ndarray, index: Sequence[Any], fault: str, advice: str = "") -> None:
    """If any row is `bad`, raise an error that names the first few."""
    if not bad.any():
        return
    places = np.flatnonzero(bad)
    shown = [str(index[i]) for i in places[:SHOWN_ROWS].tolist()]
    if len(places) > SHOWN_ROWS:
        shown.append("...")
    noun = "row" if len(places) == 1 else "rows"
    raise ValueError(f"{fault} in {noun} {', '.join(shown)}{advice}")


def finite_values(values: Any, name: str, index: Sequence[Any]) -> np.ndarray:
    """Values as float64, or an error that names the rows where they are not finite."""
    values = numeric(values, name)
    if not np.isfinite(values).all():
        refuse_rows(~np.isfinite(values), index, f"{name} is not finite")
    return values


def row_weights(values: Any, name: str, is_se: bool, index: Sequence[Any]) -> np.ndarray:
    """Each row's precision weight. Missing values stay missing."""
    values = numeric(values, name)
    refuse_rows(np.isinf(values), index, f"{name} is not finite")
    if is_se:
        refuse_rows(values <= 0, index, f"{name} must be positive, and is not")
        return values**-2.0
    refuse_rows(values < 0, index, f"{name} must be positive or zero, and is negative")
    return values


def complete(
    batch: Batch, missing: str, weights: str | None = None, spare: str | None = None
) -> tuple[Batch, np.ndarray]:
    """The rows that count, and which they are.

    They have no missing value, but in the column `spare`, and no zero in the column `weights`.
    """
    counted = np.ones(len(batch), bool) if batch.blank is None else ~batch.blank
    if weights:
        counted = counted & (numeric(batch.columns[weights], f"column {weights!r}") != 0)
    keep = counted.copy()
    for name, absent in batch.absent.items():
        if missing == "raise":
            advice = "; fill it in, or pass missing='drop' to leave such rows out"
            refuse_rows(absent & counted, batch.index, f"column {name!r} is missing (NaN)", advice)
        if name != spare:
            keep &= ~absent
    if keep.all():
        return batch, keep
    return batch.take(keep), keep


def uncounted(batch: Batch, keep: np.ndarray, weights: str | None) -> np.ndarray:
    """How many rows that `complete` left out have a missing value, and how many weight zero."""
    zeros = np.count_nonzero(numeric(batch.columns[weights], weights) == 0) if weights else 0
    return np.array([np.count_nonzero(~keep) - zeros, zeros])


def numbers(expression: Expr, batch: Batch) -> np.ndarray:
    """An expression's values, which must be finite."""
    if expression.column in batch.finite:
        return batch.columns[expression.column]
    return finite_values(expression(batch.columns, batch.dtypes), expression.text, batch.index)


def atom_inputs(atom: Atom, batch: Batch, categorical: bool) -> Any:
    """A category's labels, or (n, d) finite numbers."""
    if categorical:
        return atom.inputs[0].evaluate_labels(batch.columns, batch.dtypes)
    values = [numbers(expression, batch) for expression in atom.inputs]
    return values[0][:, None] if len(values) == 1 else np.column_stack(values)
