"""What one pass over the rows finds: each atom's range or labels, and each factor's levels."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from plumbfit.design.bases import Extent
from plumbfit.design.expressions import Expr, is_text
from plumbfit.design.formula import Atom, Formula
from plumbfit.design.levels import Seen
from plumbfit.design.screening import atom_inputs, complete, uncounted
from plumbfit.design.typical import Typical, merged, typical_values
from plumbfit.tables.schema import MAX_EXACT_INTEGER, DType, merge_dtypes
from plumbfit.tables.source import Batch

TARGET = Atom("~", "target", ())  # the target and the offsets are surveyed as its inputs


@dataclass(frozen=True)
class Findings:
    """A summary of some rows, which adds to that of others. Without rows, it is empty."""

    uncounted: np.ndarray  # how many rows have a missing value, and how many weight zero
    extents: dict[Atom, Extent] = field(default_factory=dict)  # of atoms that hold numbers
    categories: dict[Atom, Seen] = field(default_factory=dict)  # of atoms that hold labels
    groups: dict[tuple[str, ...], Seen] = field(default_factory=dict)  # by a factor's columns
    dtypes: dict[str, DType] = field(default_factory=dict)  # by column
    typical: dict[str, Typical] = field(default_factory=dict)  # of the numeric predictors

    @classmethod
    def of(cls, formula: Formula, missing: str, weights: str | None, given: Batch) -> Findings:
        """Look at the rows of one batch that count."""
        batch, keep = complete(given, missing, weights)
        left_out = uncounted(given, keep, weights)
        if not len(batch):
            return cls(left_out)
        _validate_exact_labels(formula, batch)
        extents = {}
        categories = {}
        target = replace(TARGET, inputs=(formula.target, *formula.offsets))
        for atom in [target, *formula.atoms]:
            if atom.kind == "C" or (atom.kind == "value" and _has_levels(atom.inputs[0], batch)):
                categories[atom] = Seen.of([atom_inputs(atom, batch, categorical=True)])
            else:
                extents[atom] = _extent(atom, batch)
        groups = {g.by: Seen.of([batch.decode(name) for name in g.by]) for g in formula.groups}
        dtypes = {name: batch.get_dtype(name) for name in batch.columns}
        typical = typical_values(formula, batch)
        return cls(left_out, extents, categories, groups, dtypes, typical)

    def __getitem__(self, atom: Atom) -> Extent:
        """The extent of an atom that holds numbers."""
        return self.extents[atom]

    def __add__(self, other: Findings) -> Findings:
        """The findings in both sets of rows, whose columns must be of the same kinds."""
        dtypes = merge_dtypes(self.dtypes, other.dtypes)
        extents = _added(self.extents, other.extents)
        categories = _added(self.categories, other.categories)
        for atom in categories:
            if atom in extents:
                raise ValueError(f"{atom.label} holds numbers in some rows and text in others")
        return Findings(
            uncounted=self.uncounted + other.uncounted,
            extents=extents,
            categories=categories,
            groups=_added(self.groups, other.groups),
            dtypes=dtypes,
            typical=merged(self.typical, other.typical),
        )

    @property
    def target(self) -> Extent:
        """The extent of the target, and then of each offset."""
        return self.extents[TARGET]


def _validate_exact_labels(formula: Formula, batch: Batch) -> None:
    """Raise ValueError if a column of labels may have been rounded to serve in arithmetic too."""
    categories = {atom.inputs[0].column: atom for atom in formula.atoms if atom.kind == "C"}
    arithmetic = {
        n for atom in formula.atoms if atom not in categories.values() for n in atom.columns
    }
    for name in arithmetic.intersection([*formula.grouping_columns, *categories]):
        values = batch.columns[name]
        if values.dtype == float and abs(values).max() > MAX_EXACT_INTEGER:
            raise ValueError(
                f"column {name!r} identifies levels, but other terms read it as float64, which "
                "merges neighbouring values above 2^53; use a copy of the column in those terms"
            )


def _extent(atom: Atom, batch: Batch) -> Extent:
    """An atom's extent. Inputs that are zero only through underflow are refused."""
    extent = Extent.of(atom_inputs(atom, batch, categorical=False))
    for expression, low, high in zip(atom.inputs, extent.low, extent.high, strict=True):
        if low == high == 0 and expression.underflows(batch.columns, batch.dtypes):
            raise ValueError(f"{expression.text} is too small for float64; rescale it")
    return extent


def _has_levels(expression: Expr, batch: Batch) -> bool:
    """Whether it is a column of text, or is true or false."""
    if expression.column:
        values = expression(batch.columns)
        return is_text(values) or values.dtype == bool
    return np.asarray(expression(batch.take(slice(1)).columns, batch.dtypes)).dtype == bool


def _added(first: dict[Any, Any], second: dict[Any, Any]) -> dict[Any, Any]:
    """The entries of both, added where they share a key."""
    sums = {key: first[key] + second[key] for key in first if key in second}
    return first | second | sums
