"""What it means for a term to be zero, as linear functions of the working weights.

Where the term stands in interactions, it is taken at the mean over the other categories' levels,
and at zero for the other numbers. That is SAS's type III, and it does not depend on the coding.
A nested factor is averaged and compared only over the levels that exist within its ancestors.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np
import pandas as pd
from scipy.linalg import null_space

from plumbfit.design.bases import Basis
from plumbfit.design.formula import squeezed
from plumbfit.design.levels import Category
from plumbfit.design.nesting import Nesting, encode_levels, list_category_columns
from plumbfit.design.terms import Piece, Terms, kron


def pieces_named(terms: Terms, label: str) -> list[Piece]:
    """The pieces of a term, in any order of its atoms; or of all the terms in one ridge or ard."""
    wanted = squeezed(label)
    chosen = []
    for piece in terms.pieces:
        term = piece.term
        spelt = squeezed(term.label)
        whole = term.penalty and squeezed(term.penalty.label) == wanted
        if whole or sorted(spelt.split(":")) == sorted(wanted.split(":")):
            chosen.append(piece)
    return chosen


def hypothesis(terms: Terms, tested: Sequence[Piece], nesting: Nesting) -> np.ndarray:
    """(the tested columns, M): functions of the working weights that are zero if those are."""
    rows = []
    for own in tested:
        contrasts = _build_nested_contrasts(own, nesting)
        shares = [_share(own, other, nesting.levels, contrasts) for other in terms.pieces]
        rows.append(np.hstack(shares))
    return np.vstack(rows)


def _build_nested_contrasts(own: Piece, nesting: Nesting) -> np.ndarray:
    """Return (contrasts, combinations): what `own` compares among the nesting's combinations.

    They are the contrasts between its cells' means that are orthogonal to the margin of each of its
    innermost categories. A piece with none of those columns has one row, the balanced average.
    """
    bases = {n: basis for n, basis in list_category_columns(own).items() if n in nesting.levels}
    ancestors = {ancestor for name in bases for ancestor in nesting.ancestors.get(name, ())}
    names = [name for name in nesting.levels if name in bases or name in ancestors]
    cells = _build_indicators(nesting.levels[names])
    means = cells * nesting.probabilities / (cells @ nesting.probabilities)[:, None]
    compared = [name for name, basis in bases.items() if basis.reduced and name not in ancestors]
    if not compared:
        return means
    levels = nesting.levels[names].iloc[cells.argmax(axis=1)]
    margins = [_build_indicators(levels.drop(columns=name)) for name in compared]
    return null_space(np.vstack(margins)).T @ means


def _build_indicators(levels: pd.DataFrame) -> np.ndarray:
    """Return (distinct rows, rows): the indicator of each distinct row of `levels`."""
    _, codes = np.unique(levels.to_numpy(int), axis=0, return_inverse=True)
    return (np.arange(codes.max() + 1)[:, None] == codes.ravel()).astype(float)


def _share(own: Piece, other: Piece, levels: pd.DataFrame, contrasts: np.ndarray) -> np.ndarray:
    """What one piece's weights add to the tested piece's effect.

    The columns of `levels` enter jointly through `contrasts`, and the other atoms one by one.
    """
    tested, held = (
        {
            coded.atom: basis
            for coded, basis in zip(piece.coded, piece.bases, strict=True)
            if not (isinstance(basis, Category) and coded.atom.inputs[0].column in levels)
        }
        for piece in (own, other)
    )
    if any(atom not in held and not _indicates(basis) for atom, basis in tested.items()):
        row_count = len(contrasts) * prod(basis.size for basis in tested.values())
        return np.zeros((row_count, other.where.stop - other.where.start))
    atoms = list(tested | held)
    nested = {name: basis for name, basis in list_category_columns(other).items() if name in levels}
    factors = [_factor(tested.get(atom), held.get(atom)) for atom in atoms]
    matrix = kron([*factors, contrasts @ encode_levels(nested, levels)])
    order = sorted(other.coded, key=lambda c: atoms.index(c.atom) if c.atom in held else len(atoms))
    return matrix[:, other.places(order)] if order else matrix


def _indicates(basis: Basis) -> bool:
    """Whether it has a column for every level, and so spans the constant."""
    return isinstance(basis, Category) and not basis.reduced


def _factor(tested: Basis | None, held: Basis | None) -> np.ndarray:
    """One atom's part in that share, from its basis in each piece that has it."""
    if held is None:
        assert tested is not None
        return np.ones((tested.size, 1))
    if not isinstance(held, Category):
        return np.eye(held.size) if tested else -np.linalg.solve(held.change.T, held.offset)[None]
    if tested is None:
        return held.coding.mean(axis=0, keepdims=True)
    assert isinstance(tested, Category)
    if not tested.reduced:
        return held.coding
    with_constant = np.column_stack([np.ones(len(tested.labels)), tested.coding])
    return np.linalg.solve(with_constant, held.coding)[1:]
