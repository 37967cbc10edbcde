"""The sums of nested factors, in narrow columns.

A level of such a factor lies in one level of the next, and so on to the top, so its rows touch the
effects of that line of ancestors only. Its narrow columns are the effects of itself and of each
ancestor, and then Q: orthonormal columns for which [X t] = Q S.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from plumbfit.inference.oracle.groups import (
    FAINT,
    Patterns,
    Rotated,
    change_basis,
    in_c,
    orthonormal,
)
from plumbfit.inference.oracle.partition import Partition

SUMMED_ROOM = 8  # sums of products may take so many times the room of the rows


class Cells(NamedTuple):
    """The units' products of a tier's own columns with its narrow ones, for each pair of rows.

    Units with one R have one K, so a cell sums those that have one R and lie in one level.
    """

    products: np.ndarray  # (cells, pairs, r · width): C[i]ᵀ C[j] + C[j]ᵀ C[i] for each i ≤ j
    pattern: np.ndarray  # (cells,)
    level: np.ndarray  # (cells,) in rising order

    @classmethod
    def of(cls, C: np.ndarray, r: int, patterns: Patterns, levels: np.ndarray) -> Cells:
        """From the units' rows (q, G, width), and the level in which each lies."""
        count = len(patterns.counts)
        codes, cell = np.unique(levels * count + patterns.which, return_inverse=True)
        products = []
        for i, j in zip(*np.triu_indices(len(C)), strict=True):
            both = C[i, :, :r, None] * C[j, :, None] + C[j, :, :r, None] * C[i, :, None]
            products.append(summed_by(cell, len(codes), both.reshape(len(cell), -1)))
        return cls(np.stack(products, axis=1), codes % count, codes // count)


@dataclass(frozen=True, eq=False)
class Tier:
    """A kept factor, which has r effects a level."""

    factor: int
    parents: np.ndarray  # its level, for each level of the factor below
    sums: np.ndarray  # (r, width, levels): its own columns' products with its narrow ones
    cells: Cells

    @cached_property
    def mixing(self) -> Any:
        """Sparse: from a share for each pattern and pair to the cells' total, shaped as `sums`."""
        from scipy.sparse import csr_array

        products, pattern, level = self.cells
        _, pairs, entries = products.shape
        rows = level[:, None, None] + self.sums.shape[2] * np.arange(entries)
        columns = pairs * pattern[:, None, None] + np.arange(pairs)[:, None]
        places = tuple(x.ravel() for x in np.broadcast_arrays(rows, columns))
        return csr_array((products.ravel(), places), (self.sums.size, columns.max() + 1))


@dataclass(frozen=True, eq=False)
class Tree:
    """The factors from the lowest kept one up, and the rows of the units below them."""

    tiers: tuple[Tier, ...]
    patterns: Patterns
    C: np.ndarray  # (q, G, width)
    S: np.ndarray  # (k, coordinates in c + 1)

    @classmethod
    def of(cls, parts: Partition, rotated: Rotated, parents: list[np.ndarray]) -> Tree:
        """From the sums, and each kept factor's `parents`."""
        S, inverse = orthonormal(parts.stats.root, FAINT)
        shapes = [parts.stats.shape[f] for f in parts.kept]
        narrowing = np.vstack(_narrowing(shapes))
        q, _, G = rotated.R.shape
        C = np.hstack([rotated.CZ @ narrowing, change_basis(rotated.CX, S, inverse)]).reshape(
            q, G, -1
        )
        patterns = Patterns.of(rotated.R)

        tiers = []
        below = 0  # narrow columns
        ancestors = np.arange(G)
        for f, own, (levels, r) in zip(parts.kept, parents, shapes, strict=True):
            where, ancestors = parts.places[f], own[ancestors]
            ZZ = (rotated.ZZ[where] @ narrowing)[:, below:]
            sums = np.hstack([ZZ, change_basis(rotated.ZX[where], S, inverse)]).reshape(
                levels, r, -1
            )
            cells = Cells.of(C[..., below:], r, patterns, ancestors)
            tiers.append(Tier(f, own, sums.transpose(1, 2, 0).copy(), cells))
            below += r
        return cls(tuple(tiers), patterns, C, in_c(parts, S))

    @property
    def Q(self) -> np.ndarray:
        """(q, G, k): the units' rows of Q."""
        return self.C[..., -len(self.S) :]

    @property
    def is_summed(self) -> bool:
        """Whether the patterns are so few that `of_Q` serves better than those rows."""
        q, G, k = self.Q.shape
        return len(self.patterns.counts) * (q + 1) / 2 * k <= SUMMED_ROOM * G

    @cached_property
    def of_Q(self) -> np.ndarray:
        """(patterns, pairs, k, k): the units' products of Q with itself, as in a cell."""
        Q = self.Q
        which, count = self.patterns.which, len(self.patterns.counts)
        products = []
        for i, j in zip(*np.triu_indices(len(Q)), strict=True):
            half = np.stack([summed_by(which, count, x[:, None] * Q[j]) for x in Q[i].T], axis=1)
            products.append(half + half.mT)
        return np.stack(products, axis=1)


def parents_in(parts: Partition) -> list[np.ndarray] | None:
    """For each kept factor, its level at each level of the factor before. None unless they nest."""
    lines: dict[int, np.ndarray] = {}  # for each factor so far, the ancestors of its levels
    found = []
    for child, parent in pairwise(parts.factors):
        own, above = _links(parts, child, parent)
        parents = np.zeros(parts.stats.shape[child][0], np.intp)
        parents[own] = above
        lines = {f: parents[line] for f, line in lines.items()} | {child: parents}
        for f, line in lines.items():
            own, above = _links(parts, f, parent)
            if (line[own] != above).any():
                return None
        found.append(parents)
    return found or None


def summed_by(groups: np.ndarray, count: int, x: np.ndarray, axis: int = 0) -> np.ndarray:
    """x with the entries along one axis summed within each of so many groups."""
    from scipy.sparse import csc_array

    n = len(groups)
    membership = csc_array((np.ones(n), groups, np.arange(n + 1)), (count, n))
    x = np.moveaxis(x, axis, 0)
    sums = membership @ x.reshape(n, np.prod(x.shape[1:]))
    return np.moveaxis(sums.reshape(count, *x.shape[1:]), 0, axis)


def _links(parts: Partition, f: int, g: int) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of levels of two factors that share rows."""
    stats = parts.stats
    rows, columns = stats.ZZ[stats.group_slice(f), stats.group_slice(g)].nonzero()
    return rows // stats.shape[f][1], columns // stats.shape[g][1]


def _narrowing(shapes: list[tuple[int, int]]) -> list[np.ndarray]:
    """For each factor, (levels · r, narrow effects): the narrow column of each of its effects."""
    sizes = [r for _, r in shapes]
    own = np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1])
    return [np.tile(rows, (levels, 1)) for rows, (levels, _) in zip(own, shapes, strict=True)]
