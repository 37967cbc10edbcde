"""The design's columns at some settings of a few predictors, averaged over the other predictors.

A run of columns is a product of atoms. Those that read only the set predictors come out of the
average, so each run costs one pass over the rows, and not one for each setting.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from plumbfit.design.bases import Basis, Linear
from plumbfit.design.derivatives import differentiate_expression
from plumbfit.design.design import CHUNK_CELLS, Design, Factor
from plumbfit.design.expressions import numeric
from plumbfit.design.formula import Atom
from plumbfit.design.levels import Category
from plumbfit.design.screening import atom_inputs, refuse_rows
from plumbfit.design.terms import Piece, multiply_by_row, work
from plumbfit.design.waves import Waves
from plumbfit.tables.source import Batch

STEP = 1e-6  # of a difference: in the predictor's sds, or in its own size if that is less
LEAST_SIZE = 1e-3  # in sds; a value nearer zero takes the step of this one
TINY = 1e-100  # keeps a step positive where both an input and its derivative are zero
MICROSECONDS_A_DAY = 8.64e10

# For some predictors: n rows of them, and their weights (averages, n), dense or sparse.
Background = Callable[[list[str]], tuple[Batch, Any]]


class Along(NamedTuple):
    """The predictor that a slope is taken along."""

    name: str
    sd: float


def select_rows(rows: Batch, weights: Any, names: list[str]) -> tuple[Batch, Any]:
    """Return the columns `names` of `rows`, and `weights`. Bind those two for a `Background`."""
    return rows.select(names), weights


def averaged(
    design: Design, cells: Batch, background: Background, along: Along | None = None
) -> np.ndarray:
    """(cells, M + 1): the working columns and then the offset, or their slopes `along` a column."""
    table = np.zeros((len(cells), len(design.names) + 1))
    for piece in design.terms.pieces:
        table[:, piece.where] = _Product.from_piece(piece, cells).mean(background, along)[:, 0]
    for offset in design.formula.offsets:
        atom = Atom(offset.text, "value", (offset,))
        table[:, -1:] += _Product([atom], [Linear(0.0)], cells).mean(background, along)[:, 0]
    return table


def compute_multipliers(piece: Piece, smooth: Atom, batch: Batch) -> np.ndarray:
    """Return (rows, k): the products of the columns that multiply `smooth` in `piece`.

    An atom whose columns `batch` lacks is left out.
    """
    products = np.ones((len(batch), 1))
    for (atom, _), basis in zip(piece.coded, piece.bases, strict=True):
        if atom != smooth and set(atom.columns) <= set(batch.columns):
            columns = basis.work(atom_inputs(atom, batch, isinstance(basis, Category)))
            products = multiply_by_row(products, columns)
    return products


def average_group_columns(
    factor: Factor, cells: Batch, background: Background, along: Along | None
) -> np.ndarray:
    """Return (cells, averages, effects): the background's averages of a factor's columns."""
    products = [_Product.from_piece(p, cells) for terms in factor.sides for p in terms.pieces]
    means = [product.mean(background, along) for product in products]
    return np.concatenate([np.broadcast_to(x, (len(cells), *x.shape[1:])) for x in means], axis=2)


@dataclass(frozen=True, eq=False)
class _Product:
    """A product of atoms. Each one's values are an array (cells, rows, columns).

    An axis has length one if the atom does not vary along it.
    """

    atoms: Sequence[Atom]
    bases: Sequence[Basis]
    cells: Batch

    @classmethod
    def from_piece(cls, piece: Piece, cells: Batch) -> _Product:
        """Return the product of the atoms of `piece`."""
        return cls([coded.atom for coded in piece.coded], piece.bases, cells)

    def mean(self, background: Background, along: Along | None) -> np.ndarray:
        """(cells or 1, averages, columns): its means over the background, or its slope's."""
        sloped = [k for k in range(len(self.atoms)) if along and self._moves(k, along)]
        unset = [name for atom in self.atoms for name in self._unset(atom)]
        rows, weights = background(list(dict.fromkeys(unset)))
        total = np.zeros((1, weights.shape[0], prod(basis.size for basis in self.bases)))
        if along and not sloped:
            return total
        step = max(CHUNK_CELLS // self._cells_a_row, 1)
        for start in range(0, len(rows), step):
            chunk = rows.take(slice(start, start + step))
            parts = [self._values(k, chunk) for k in range(len(self.atoms))]
            # By the product rule, each atom that moves gives one term of the slope.
            products = [
                [*parts[:k], self._values(k, chunk, along), *parts[k + 1 :]] for k in sloped
            ]
            for factors in products or [parts]:
                total = total + _mean_product(factors, weights[:, start : start + step])
        return total

    def _moves(self, k: int, along: Along) -> bool:
        return along.name in self.atoms[k].columns and not isinstance(self.bases[k], Category)

    def _unset(self, atom: Atom) -> list[str]:
        return [name for name in atom.columns if name not in self.cells.columns]

    @property
    def _cells_a_row(self) -> int:
        """The numbers held for each row of the background."""
        by_row = [k for k, atom in enumerate(self.atoms) if self._unset(atom)]
        mixed = any(set(self.atoms[k].columns) & set(self.cells.columns) for k in by_row)
        return prod(self.bases[k].size for k in by_row) * (len(self.cells) if mixed else 1)

    def _values(self, k: int, rows: Batch, along: Along | None = None) -> np.ndarray:
        """One atom's working columns, or their slopes."""
        atom, basis = self.atoms[k], self.bases[k]
        unset = self._unset(atom)
        given = [name for name in atom.columns if name not in unset]
        shape = len(self.cells) if given else 1, len(rows) if unset else 1
        cell, row = np.indices(shape).reshape(2, -1)
        columns = {name: self.cells.columns[name][cell] for name in given}
        columns |= {name: rows.columns[name][row] for name in unset}
        index = rows.index[row] if unset else self.cells.index[cell]
        batch = Batch(columns, index, {**rows.dtypes, **self.cells.dtypes})
        inputs = atom_inputs(atom, batch, isinstance(basis, Category))
        if along is None:
            values = work(atom, basis, {atom.label: inputs}).astype(float, copy=False)
        else:
            values = _differentiate_atom(atom, basis, batch, inputs, along)
        return values.reshape(*shape, -1)


def _mean_product(parts: Sequence[np.ndarray], weights: Any) -> np.ndarray:
    """(cells or 1, averages, columns): each product's weighted sums over the rows.

    The first part varies fastest.
    """
    by_row: Any = np.ones((1, 1) + (1,) * len(parts))
    steady: Any = 1.0
    for k, part in enumerate(parts):
        own_axis = [part.shape[2] if j == k else 1 for j in reversed(range(len(parts)))]
        part = part.reshape(*part.shape[:2], *own_axis)
        if part.shape[1] > 1:
            by_row = by_row * part
        else:
            steady = steady * part
    rows_first = by_row.swapaxes(0, 1)
    if len(rows_first) == 1:
        weights = weights.sum(axis=1)[:, None]
    sums = weights @ rows_first.reshape(len(rows_first), -1)
    product = sums.reshape(-1, *rows_first.shape[1:]).swapaxes(0, 1) * steady
    return product.reshape(*product.shape[:2], -1)


def _differentiate_atom(
    atom: Atom, basis: Basis, batch: Batch, inputs: np.ndarray, along: Along
) -> np.ndarray:
    """Return (rows, columns): the derivative of an atom's working columns, by the chain rule.

    Jumps occur only in the inputs' arithmetic, which is differentiated exactly. A basis is smooth,
    so its partial derivatives are central differences.
    """
    derivatives = [
        differentiate_expression(e, batch.columns, along.name, batch.dtypes) for e in atom.inputs
    ]
    tangents = np.column_stack(derivatives)
    fault = f"{atom.label} has no finite derivative by {along.name}"
    refuse_rows(~np.isfinite(tangents).all(axis=1), batch.index, fault)
    if isinstance(basis, Linear):
        return tangents / basis.unit
    if isinstance(basis, Waves):
        return basis.differentiate(inputs, tangents)

    x = batch.columns[along.name]
    step = STEP * along.sd
    if x.dtype.kind != "M":
        at_zero = batch.columns | {along.name: np.zeros(len(x))}
        values = [numeric(e(at_zero, batch.dtypes), e.text) for e in atom.inputs]
        has_pole = ~np.isfinite(values).all(axis=0)  # as log(x) has
        minimum = np.where(has_pole, 0, LEAST_SIZE * along.sd)
        step = STEP * np.clip(abs(numeric(x, along.name)), minimum, along.sd)
    derivative = np.zeros((len(batch), basis.size))
    for j in np.flatnonzero(tangents.any(axis=0)):
        shift = np.zeros(inputs.shape)
        shift[:, j] = np.maximum(step * abs(tangents[:, j]), np.spacing(abs(inputs[:, j]) + TINY))
        below, above = inputs - shift, inputs + shift
        change = work(atom, basis, {atom.label: above}) - work(atom, basis, {atom.label: below})
        derivative += change * (tangents[:, j] / (above - below)[:, j])[:, None]
    return derivative
