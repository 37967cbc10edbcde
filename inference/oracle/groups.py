"""What the routes for models with groups share: each level of the largest factor is a unit."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from plumbfit.design.stats import Stats
from plumbfit.inference.oracle.partition import Partition, flat_last, in_coordinates
from plumbfit.inference.oracle.query import Query, Split
from plumbfit.inference.oracle.units import UnitConditional, UnitRoute, Units
from plumbfit.models.spec import Spec

LEVEL_ROUNDING = 1e-12  # a smaller eigenvalue of a level's correlations is no direction at all
WITHIN_ROUNDING = 1e-13  # of a column's squares; less than this within the levels is nothing
MIN_LEADING_PIVOT = 1e-11  # a smaller pivot would magnify rounding in the ill-conditioned columns
ROOT_ROUNDING = 1e-11  # a smaller singular value of the within-level root is rounding
NULL = 1e-14  # a smaller singular value of unit-length columns is rounding
FAINT = 1e-9  # and one smaller than this would magnify the rounding in their sums within levels
WELL_CONDITIONED = 1e-3  # a larger one magnifies it to no more than WITHIN_ROUNDING


def partition(spec: Spec, stats: Stats, eligible: Collection[int] | None = None) -> Partition:
    """Eliminate the factor that has the most effects, and keep the others, largest first.

    If only some factors are `eligible` for that, the largest of those is eliminated, or none.
    """
    by_size = sorted(range(len(stats.shape)), key=lambda f: -prod(stats.shape[f]))
    largest = next((f for f in by_size if eligible is None or f in eligible), None)
    kept = [f for f in by_size if f != largest]
    seen = spec.working.pull(stats.root[:, :-1]).any(axis=0)
    return Partition(
        spec=spec,
        stats=stats,
        inner=flat_last(spec, np.flatnonzero(seen)),
        unseen=np.flatnonzero(~seen),
        kept=tuple(kept),
        eliminated=largest,
    )


@dataclass(frozen=True, eq=False)
class Rotated:
    """The sums, with each level's rows rotated. Z holds the kept factors' columns, X the rest."""

    R: np.ndarray  # (q, q, G)
    CZ: Any  # sparse (q · G, kept effects): the units' rows of Z
    CX: np.ndarray  # (q · G, M + 1): and of [X t]
    ZZ: Any  # sparse ZᵀZ, over all rows
    ZX: np.ndarray  # Zᵀ [X t]

    @classmethod
    def of(cls, parts: Partition) -> Rotated:
        """With RᵀR a level's own Gram matrix, C is R⁻ᵀ times its products with other columns."""
        from scipy import sparse

        assert parts.eliminated is not None
        stats = parts.stats
        G, q = stats.shape[parts.eliminated]
        own = stats.group_slice(parts.eliminated)
        every = np.arange(stats.ZZ.shape[0])
        kept = np.concatenate([every[:0], *(every[stats.group_slice(f)] for f in parts.kept)])

        R, unmix = roots(stats.level_grams(parts.eliminated), LEVEL_ROUNDING)
        unmix = sparse.bsr_array((unmix, np.arange(G), np.arange(G + 1))).tocsr()
        unmix = unmix[np.arange(G * q).reshape(G, q).T.ravel()]  # a unit's rows go G apart
        return cls(
            R=np.ascontiguousarray(R.transpose(1, 2, 0)),
            CZ=unmix @ stats.ZZ[own][:, kept],
            CX=unmix @ stats.ZX[own],
            ZZ=stats.ZZ[kept][:, kept],
            ZX=stats.ZX[kept],
        )

    def sparse_units(self, parts: Partition) -> Units:
        """Every unit's rows, in the columns of c."""
        from scipy import sparse

        Cz = sparse.hstack([self.CZ, sparse.csr_array(in_c(parts, self.CX))], format="csr")
        return Units(self.R, Cz, np.ones(self.R.shape[2]))


class RotatedRows(NamedTuple):
    """Rows of [kept factors' columns, X, t] with the same sufficient statistics as the data."""

    R: np.ndarray  # (q, q, G): the eliminated factor's columns in the rows of `between`
    between: np.ndarray  # (q · G, kept effects + M + 1), with one level's rows G apart
    within: np.ndarray  # (rows, kept effects + M + 1), where the eliminated factor's columns are 0


def rotate_rows(parts: Partition) -> RotatedRows:
    """Factor the sufficient statistics into q rows for each eliminated level, and the remainder."""
    rotated = Rotated.of(parts)
    kept = parts.kept_effects
    # The within-level Gram matrix is a difference of Gram matrices. Taking it in orthonormal
    # columns keeps their condition number from being squared. Its rounding error is large only in
    # the ill-conditioned directions, so t is not projected on those, and they are factored last.
    S, inverse = orthonormal(parts.stats.root, WELL_CONDITIONED)
    t_index = len(S) - 1
    full_S, full_inverse = orthonormal(parts.stats.root, FAINT)
    S = np.vstack([S, np.pad(full_S[t_index:-1, :-1], ((0, 0), (0, 1)))])
    inverse = np.hstack([inverse, full_inverse[:, t_index:-1]])
    QQ, after_t = np.eye(len(S)), slice(t_index + 1, None)
    QQ[t_index, after_t] = QQ[after_t, t_index] = full_S[t_index:-1, -1] * inverse[-1, t_index]

    ZQ, CZ = rotated.ZX @ inverse, rotated.CZ.toarray()
    C = np.hstack([CZ, rotated.CX @ inverse])
    total = np.block([[rotated.ZZ.toarray(), ZQ], [ZQ.T, QQ]])
    W = _factor_within(total - C.T @ C, np.diag(total), kept + t_index)
    within = np.hstack([W[:, :kept], W[:, kept:] @ S])
    return RotatedRows(rotated.R, np.hstack([CZ, rotated.CX]), within)


def _factor_within(gram: np.ndarray, squares: np.ndarray, t_index: int) -> np.ndarray:
    """Return a square root of `gram` whose last row is zero except in the column `t_index`.

    That gives the residual a row of its own, so no rounding error can explain it. The columns
    before t, t itself and those after it are factored in turn, so errors pass only to later ones.
    """
    root = np.zeros(gram.shape)
    for start, stop in pairwise([0, t_index, t_index + 1, len(gram)]):
        block = slice(start, stop)
        schur = gram[block, start:] - root[:start, block].T @ root[:start, start:]
        diagonal, later = np.split(schur, [stop - start], axis=1)
        rounding = 0 if stop == len(gram) == t_index + 1 else WITHIN_ROUNDING
        if stop == t_index < len(gram) - 1:
            rounding = MIN_LEADING_PIVOT
        [factor], [unmix] = roots(diagonal[None], rounding, squares[None, block])
        root[block, start:] = np.hstack([factor, unmix @ later])
    if t_index == len(gram) - 1:
        return root
    # A direction that was dropped for its tiny square may still have a product with t.
    if pivot := root[t_index, t_index]:
        remainder = gram[t_index, :t_index] - root[:t_index, t_index] @ root[:t_index, :t_index]
        root[t_index, :t_index] = remainder / pivot
    lengths = np.sqrt(np.where(squares > 0, squares, 1))
    U, singular, _ = np.linalg.svd(np.delete(root / lengths, t_index, axis=1), full_matrices=False)
    U = U * (singular > ROOT_ROUNDING)
    root, t = np.pad(U.T @ root, ((0, 1), (0, 0))), root[:, t_index]
    root[-1, t_index] = np.linalg.norm(t - U @ (t @ U))
    return root


def in_c(parts: Partition, Xt: np.ndarray) -> np.ndarray:
    """From rows of [X t] to rows of [the columns that end c, t less the prior mean]."""
    return in_coordinates(parts.spec, Xt)[:, [*parts.inner, -1]]


def roots(grams: np.ndarray, rounding: float, squares: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """For each Gram matrix, R with RᵀR equal to it, and the pseudo-inverse of Rᵀ.

    An eigenvalue below `rounding`, in units of `squares` or else of the diagonal, counts as zero.
    """
    lengths = np.sqrt(np.diagonal(grams, axis1=1, axis2=2) if squares is None else squares)
    lengths = np.where(lengths > 0, lengths, 1)[:, None]
    values, vectors = np.linalg.eigh(grams / lengths / lengths.mT)
    real = (values > rounding)[..., None]
    singular = np.sqrt(np.where(real, values[..., None], 1))
    directions = np.where(real, vectors.mT, 0)
    return singular * directions * lengths, directions / singular / lengths


def orthonormal(root: np.ndarray, null: float = NULL) -> tuple[np.ndarray, np.ndarray]:
    """S and its right inverse, where [X t] = Q S and Q's last column is t's residual on X."""
    X, t = root[:, :-1], root[:, -1]
    lengths = np.linalg.norm(X, axis=0)
    lengths = np.where(lengths > 0, lengths, 1)
    U, d, Vt = np.linalg.svd(X / lengths, full_matrices=False)
    U, Vt, d = U[:, d > null], Vt[d > null], d[d > null]
    S = np.pad(d[:, None] * Vt * lengths, (0, 1))
    inverse = np.pad((Vt / lengths).T / d, (0, 1))
    S[:-1, -1] = t @ U
    S[-1, -1] = np.linalg.norm(t - U @ (t @ U))
    if S[-1, -1] > NULL * np.linalg.norm(t):
        inverse[:, -1] = np.append(-inverse[:-1, :-1] @ S[:-1, -1], 1) / S[-1, -1]
    return S, inverse


def change_basis(A: np.ndarray, S: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """Return B = A · inverse, for `orthonormal`'s S and inverse, such that B S reproduces t.

    The last column is computed from the others, so that their rounding errors cancel in B S.
    """
    B = A @ inverse
    B[:, -1] = (A[:, -1] - B[:, :-1] @ S[:-1, -1]) * inverse[-1, -1]
    return B


class Patterns(NamedTuple):
    """The distinct R among the units."""

    R: np.ndarray  # (q, q, K)
    which: np.ndarray  # (G,) each unit's
    counts: np.ndarray  # (K,)

    @classmethod
    def of(cls, R: np.ndarray) -> Patterns:
        """From each unit's R."""
        distinct, which, counts = np.unique(R, axis=2, return_inverse=True, return_counts=True)
        return cls(distinct, which.ravel(), counts)


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupRoute(UnitRoute):
    """A route whose e is the effects of one factor."""

    eliminated: int

    @cached_property
    def patterns(self) -> Patterns:
        """Levels with the same R, as in any balanced design, share their K."""
        return Patterns.of(self.units.R)

    def split(self, query: Query) -> Split:
        """Take the query's columns for the fitted levels."""
        if not query.Z:
            return Split(query)
        return Split(query, query.Z[self.eliminated][:, : self.eliminated_effects])


class GroupConditional(UnitConditional):
    """The posterior of the eliminated factor's effects, given c."""

    parts: GroupRoute

    @property
    def Lambda(self) -> np.ndarray:
        """That of the factor."""
        return self.roots[self.parts.eliminated]

    @property
    def mean(self) -> np.ndarray:
        """The coordinates' needs no effects."""
        inner = self.parts.inner
        a = np.zeros((len(self.theta), len(self.parts.spec.names)))
        a[:, inner] = self.sds(inner) * self.standard[:, self.corner, -1]
        return a

    def within_levels(self, z: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Each level's own root times its z."""
        return np.einsum("ijtk,kj->tki", self.own[..., levels], z)

    def effects(self, c: np.ndarray, white: np.ndarray) -> dict[int, np.ndarray]:
        """Those in c, and a draw of e."""
        f = self.parts.eliminated
        e = self.draw_e(c, white.reshape(len(c), *self.parts.stats.shape[f]))
        return super().effects(c, white) | {f: e}

    def whiten_eliminated(self, c: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """The inverse of that draw, or NaN if the prior covariance is singular."""
        G, q = self.parts.stats.shape[self.parts.eliminated]
        if np.linalg.matrix_rank(self.Lambda).min() < q:
            return np.nan * effects
        errors = effects.reshape(len(c), G, q) - self.mean_of_e_by_draw(c)
        own = self.own.transpose(2, 3, 1, 0)
        white = errors / own[..., 0] if q == 1 else np.linalg.solve(own, errors[..., None])
        return white.reshape(len(c), -1)
