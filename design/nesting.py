"""Fixed factors that are nested in others, as varieties are in crops.

Only some combinations of their levels exist. As in R's emmeans, an average gives equal weight to
the outer levels, and then to the inner levels that exist within each. The combinations are read
from the sufficient statistics, so that a fit without its rows gives the same answers.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import permutations
from math import prod

import numpy as np
import pandas as pd
from scipy.linalg import lstsq

from plumbfit.design.levels import Category
from plumbfit.design.stats import Stats
from plumbfit.design.terms import Piece, Terms

EMPTY_CELL_FRACTION = 1e-10  # of the total precision weight; a smaller cell total is rounding error


@dataclass(frozen=True, eq=False)
class Nesting:
    """The combinations of levels that exist among the nested factors and their ancestors."""

    ancestors: dict[str, list[str]]  # for each nested column, the columns that it is nested in
    levels: pd.DataFrame  # (combinations, columns): each column's level index
    probabilities: np.ndarray  # (combinations,): the weights of the balanced average

    @classmethod
    def from_crossed(cls) -> Nesting:
        """Return the nesting of factors that are all crossed."""
        return _combine_masks({}, {})

    def find_relatives(self, names: Collection[str]) -> list[str]:
        """Return the columns that nesting connects to any of `names`, including those."""
        relatives = set(names)
        for _ in self.ancestors:
            for child, ancestors in self.ancestors.items():
                if relatives & {child, *ancestors}:
                    relatives |= {child, *ancestors}
        return [name for name in self.levels if name in relatives]

    def find_ambiguous_ancestors(self, names: Collection[str]) -> list[str]:
        """Return the ancestors of `names` that their levels do not determine.

        Plot 1, say, is ambiguous without its block if every block has a plot 1.
        """
        known = [name for name in self.levels if name in names]
        ancestors = dict.fromkeys(a for name in known for a in self.ancestors.get(name, ()))
        combination_count = len(self.levels[known].drop_duplicates())
        return [
            name
            for name in ancestors
            if name not in known
            and len(self.levels[[*known, name]].drop_duplicates()) > combination_count
        ]

    def compute_marginal(self, names: list[str]) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the existing combinations of the columns `names`, and their probabilities."""
        if not names:
            return pd.DataFrame(index=[0]), np.ones(1)
        totals = pd.Series(self.probabilities).groupby([self.levels[name] for name in names]).sum()
        return totals.index.to_frame(index=False), totals.to_numpy()


def find_nesting(terms: Terms, stats: Stats, has_gaps: bool) -> Nesting:
    """Detect nested categories. `has_gaps` says whether any coefficient is undetermined.

    A category is nested in another if each of its levels occurs with only one of the other's; or
    if it appears only in terms with the other, as in a/b, and some combination has no rows.
    """
    pieces = [list_category_columns(piece) for piece in terms.pieces]
    sizes = {name: len(basis.labels) for piece in pieces for name, basis in piece.items()}

    def appears_only_with(child: str, parent: str) -> bool:
        return all(parent in piece for piece in pieces if child in piece)

    pairs = list(permutations(sizes, 2)) if stats.n else []
    by_terms = [(c, p) for c, p in pairs if appears_only_with(c, p) and not appears_only_with(p, c)]
    counter = _CellCounter(terms, stats, sizes)
    # For each nested column: some ancestors, and a mask (their levels..., its levels) of its cells.
    masks: dict[str, dict[tuple[str, ...], np.ndarray]] = {name: {} for name in sizes}
    for child, parent in pairs if has_gaps else by_terms:
        mask = counter.find_occupied([parent, child]) if sizes[child] > sizes[parent] else None
        if mask is not None and (mask.sum(axis=0) == 1).all():
            masks[child][parent,] = mask
    for child in sizes if has_gaps else ():
        parents = [p for c, p in by_terms if c == child and (child,) not in masks[p]]
        mask = counter.find_occupied([*parents, child]) if parents else None
        if mask is not None and not mask.all():
            masks[child][tuple(parents)] = mask
    return _combine_masks({child: own for child, own in masks.items() if own}, sizes)


def _combine_masks(
    masks: Mapping[str, Mapping[tuple[str, ...], np.ndarray]], sizes: Mapping[str, int]
) -> Nesting:
    """Enumerate the combinations that `masks` allow, from the outermost column inward."""
    ancestors = {c: list(dict.fromkeys(p for key in own for p in key)) for c, own in masks.items()}
    levels, probabilities = pd.DataFrame(index=[0]), np.ones(1)
    for name in TopologicalSorter(ancestors).static_order():
        allowed = np.ones((len(levels), sizes[name]), bool)
        for parents, mask in masks.get(name, {}).items():
            allowed &= mask[tuple(levels[parent].to_numpy() for parent in parents)]
        allowed[~allowed.any(axis=1), 0] = True  # an empty outer cell must stay inestimable
        indices, level = np.nonzero(allowed)
        probabilities = (probabilities / allowed.sum(axis=1))[indices]
        levels = levels.iloc[indices].reset_index(drop=True)
        levels[name] = level
    return Nesting(ancestors, levels, probabilities)


def list_category_columns(piece: Piece) -> dict[str, Category]:
    """Return the basis of each data column that `piece` takes as a category."""
    return {
        coded.atom.inputs[0].column: basis
        for coded, basis in zip(piece.coded, piece.bases, strict=True)
        if isinstance(basis, Category) and coded.atom.inputs[0].column
    }


def encode_levels(bases: Mapping[str, Category], levels: pd.DataFrame) -> np.ndarray:
    """Return (rows, columns): the product of the codings `bases` at the level indices `levels`."""
    product = np.ones((len(levels), 1))
    for name, basis in bases.items():
        coding = basis.coding[levels[name].to_numpy()]
        product = (coding[:, :, None] * product[:, None]).reshape(len(levels), -1)
    return product


@dataclass(frozen=True, eq=False)
class _CellCounter:
    """Finds the combinations of levels that have rows, from the R factor of the design matrix."""

    terms: Terms
    stats: Stats
    sizes: Mapping[str, int]  # the level count of each column
    cache: dict[tuple[str, ...], np.ndarray | None] = field(default_factory=dict)

    def find_occupied(self, names: Sequence[str]) -> np.ndarray | None:
        """Return a mask with an axis for each of `names`, or None if the sums do not give it."""
        joint = self._project_indicators(tuple(names))
        if joint is not None:
            totals = np.sum(joint**2, axis=0)
        else:
            outer, inner = map(self._project_indicators, (tuple(names[:-1]), (names[-1],)))
            if outer is None or inner is None:
                return None
            totals = outer.T @ inner
        shape = [self.sizes[name] for name in names]
        return totals.reshape(shape) > EMPTY_CELL_FRACTION * self.stats.weight

    def _project_indicators(self, names: tuple[str, ...]) -> np.ndarray | None:
        """Return R V, where X V are the indicators of the cells of `names`; None if no V exists."""
        if names not in self.cache:
            self.cache[names] = self._solve_indicators(names)
        return self.cache[names]

    def _solve_indicators(self, names: tuple[str, ...]) -> np.ndarray | None:
        root, constant = self.stats.root[:, :-1], self.terms.constant
        pieces = [
            (piece, bases)
            for piece in self.terms.pieces
            if len(bases := list_category_columns(piece)) == len(piece.coded) > 0
            and set(bases) <= set(names)
        ]
        shape = [self.sizes[name] for name in names]
        projected = np.column_stack([root @ constant, *(root[:, p.where] for p, _ in pieces)])
        if projected.shape[1] < prod(shape):
            return None
        cells = pd.DataFrame(np.indices(shape).reshape(len(shape), -1).T, columns=list(names))
        ones = np.full(len(cells), float(constant.any()))
        coding = np.column_stack([ones, *(encode_levels(bases, cells) for _, bases in pieces)])
        solution, _, rank, _ = lstsq(coding.T, projected.T, cond=1e-10, lapack_driver="gelsy")
        return solution.T if rank == len(cells) else None
