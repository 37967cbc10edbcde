"""The spectral route, for models without groups: rotate the largest block to its singular vectors.

Its coordinates share one sd, so they stay independent under any rotation. After one SVD of its
columns, each singular direction is a unit of one weight, and a θ costs no more factorisation than
the other coordinates need.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import lapack

from plumbfit.design.stats import GRAM_CONDITION, Stats
from plumbfit.inference.oracle.conditional import Conditional, Factored, Independent, positive
from plumbfit.inference.oracle.partition import flat_last, in_coordinates
from plumbfit.inference.oracle.query import Query, Split
from plumbfit.inference.oracle.units import UnitConditional, UnitRoute, Units, run_length
from plumbfit.models.spec import Spec

FULL_ROTATION = 600  # a wider block keeps only the directions that the rows reach
UNEVEN = 1e4  # if columns' lengths differ by more, the usual SVD loses the small singular values


@dataclass(frozen=True, eq=False, kw_only=True)
class Spectral(UnitRoute):
    """The outer coordinates are rotation · e."""

    rotation: np.ndarray  # (outer, G)
    Wy: np.ndarray  # (rows, P + 1)

    @classmethod
    def of(cls, spec: Spec, stats: Stats) -> Spectral:
        """The route for these sums."""
        rows = in_coordinates(spec, stats.root)
        seen = rows[:, :-1].any(axis=0)
        largest = _largest_block(spec, seen)
        outer = np.flatnonzero(largest)
        inner = flat_last(spec, np.flatnonzero(seen & ~largest))

        U, d, V = svd(rows[:, :-1] if largest.all() else rows[:, outer])
        units, Wy = rotate_rows(U, d, rows[:, [*inner, -1]])
        return cls(
            spec=spec,
            stats=stats,
            inner=inner,
            outer=outer,
            unseen=np.flatnonzero(~seen),
            units=units,
            rotation=V,
            Wy=Wy,
        )

    @property
    def wide(self) -> bool:
        """Whether the rotation leaves out directions, which no row reaches."""
        return self.rotation.shape[1] < len(self.outer)

    @cached_property
    def flat_in_e(self) -> bool:
        """Whether the eliminated block has a flat prior."""
        return bool(np.isin(self.outer[:1], self.spec.flat).any())

    def at(self, theta: np.ndarray) -> Conditional:
        """The posterior at each θ."""
        return SpectralConditional(self, theta)

    def seconds(self) -> float:
        """That of the units' rows."""
        return self.units.seconds()

    def run_length(self, cells: int) -> int:
        """As many as keep the units' rows in the cache."""
        return run_length(len(self.units.Cz), self.size + 1, cells)

    def split(self, query: Query) -> Split:
        """Rotate the query's outer columns."""
        outer = query.A if len(self.outer) == query.A.shape[1] else query.A[:, self.outer]
        on_e = outer @ self.rotation
        return Split(query, on_e, outer - on_e @ self.rotation.T if self.wide else None)

    def own_covariance(self, variances: np.ndarray) -> np.ndarray:
        """From the variance of each unit, of the block's prior, and of the unseen coordinates."""
        G, written = self.rotation.shape[1], self.spec.written
        own, prior, unseen = variances[:G], variances[G], variances[G + 1 :]
        directions = np.zeros((G, len(self.spec.names)))
        directions[:, self.outer] = self.rotation.T
        directions = written.linear(directions)
        if not self.wide:
            return super().own_covariance(unseen) + directions.T * own @ directions
        # The prior's variance in every direction, and the change from it in those that rows reach.
        everywhere = np.zeros(len(self.spec.names))
        everywhere[self.outer] = prior
        everywhere[self.unseen] = unseen
        cov = written.linear(written.linear(np.diag(everywhere)).T)
        return cov + directions.T * (own - prior) @ directions


def rotate_rows(U: np.ndarray, d: np.ndarray, rest: np.ndarray) -> tuple[Units, np.ndarray]:
    """Return a unit for each singular value in `d`, and the R factor of the remaining rows.

    `U` holds the block's left singular vectors, and `rest` the other columns and the response.
    """
    Cz = U.T @ rest
    Wy = np.linalg.qr(rest - U @ Cz, mode="r") if len(U) > U.shape[1] else rest[:0]
    Cz = np.vstack([Cz, np.zeros((len(d) - len(Cz), rest.shape[1]))])
    return Units(d[None, None], Cz, np.ones(len(d))), Wy


def _largest_block(spec: Spec, seen: np.ndarray) -> np.ndarray:
    """A mask of the most coordinates that are seen and share one sd."""
    candidates = seen.copy()
    if any(seen[block.columns].any() for block in spec.blocks if block.hypers):
        candidates[spec.flat] = False  # beside a learned block, maximum likelihood needs them in c
    if not candidates.any():
        return candidates
    return candidates & (spec.scale == np.bincount(spec.scale[candidates]).argmax())


def svd(X: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """X = U diag(d) Vᵀ. V is square unless X is very wide, and d then ends in zeros if need be."""
    n, m = X.shape
    if not m:
        return np.zeros((n, 0)), np.zeros(0), np.zeros((0, 0))
    if m > max(n, FULL_ROTATION):
        squares, U = np.linalg.eigh(X @ X.T)
        if squares[0] * GRAM_CONDITION > squares[-1]:
            d = np.sqrt(squares)
            return U, d, ((U / d).T @ X).T
        V, d, U = svd(X.T)
        return U, d, V
    lengths = np.sqrt(np.einsum("ij,ij->j", X, X))
    if lengths.max() <= UNEVEN * lengths.min():
        U, d, Vt = np.linalg.svd(X, full_matrices=n < m)
        return U, np.append(d, np.zeros(m - len(d))), Vt.T
    return _jacobi_svd(X)


def _jacobi_svd(X: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The SVD by Jacobi's method, which is as accurate whatever the columns' lengths."""
    Q, R = np.linalg.qr(X)
    rank, m = R.shape
    square = np.pad(R, ((0, m - rank), (0, 0)))
    d, U, V, work, _, failed = lapack.dgejsv(square, joba=2, jobr=0, jobt=0, jobp=0)
    if failed:
        raise ValueError("the design's singular values did not converge; rescale its columns")
    d = d * work[0] / work[1]  # LAPACK returns them scaled
    d[rank:] = 0
    return Q @ U[:rank, :rank], d, V


class SpectralConditional(UnitConditional):
    """The posterior, with each singular direction as a unit."""

    parts: Spectral

    @cached_property
    def Lambda(self) -> np.ndarray:
        """The block's sd."""
        if not self.parts.outer.size:
            return np.ones((len(self.theta), 1, 1))
        return self.sds(self.parts.outer[:1])[..., None]

    def factorise(self) -> Factored:
        """From the units' rows."""
        return self.from_rows(self.parts.units, self.parts.Wy)

    @property
    def flat_log_det(self) -> np.ndarray:
        """All of `log_det`, if the block is flat."""
        return self.log_det if self.parts.flat_in_e else super().flat_log_det

    def coordinates(self, c: np.ndarray, affine: Any = 1.0) -> np.ndarray:
        """Those in c, and the block's from the means of e."""
        a = super().coordinates(c)
        e = self.mean_of_e(c, affine)[:, :, 0]
        a[..., self.parts.outer] = np.tensordot(e, self.parts.rotation, (1, 1))
        return a

    @property
    def own_variances(self) -> np.ndarray:
        """Each unit's, the block's prior one, and the unseen coordinates'."""
        return np.hstack([self.own[0, 0] ** 2, self.Lambda[:, 0] ** 2, super().own_variances])

    def independent(self, split: Split) -> Iterator[Independent]:
        """Also on e, and on the directions that no row reaches."""
        yield from super().independent(split)
        yield Independent(self.own[0, 0], split.on_e)
        if split.unreached is not None:
            yield Independent(self.Lambda[:, 0], split.unreached)

    def colour_outer(self, c: np.ndarray, white: np.ndarray) -> np.ndarray:
        """Draw e, and rotate it back."""
        V = self.parts.rotation
        reached = white @ V if self.parts.wide else white
        outer = self.draw_e(c, reached[..., None])[..., 0] @ V.T
        if self.parts.wide:  # the prior stands in the directions that no row reaches
            outer += self.Lambda[:, 0] * (white - reached @ V.T)
        return outer

    def whiten_outer(self, c: np.ndarray, outer: np.ndarray) -> np.ndarray:
        """The inverse of `colour_outer`."""
        V = self.parts.rotation
        e = outer @ V
        reached = (e - self.mean_of_e_by_draw(c)[..., 0]) / positive(self.own[0, 0])
        if not self.parts.wide:
            return reached
        return reached @ V.T + (outer - e @ V.T) / positive(self.Lambda[:, 0])
