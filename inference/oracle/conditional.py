"""The Gaussian posterior of the weights given θ, and the evidence, in NumPy.

Write the prior of c by its covariance root, c = Γ u with u ~ N(0, I), so that a zero variance is
legal. Once a route has eliminated e and whitened the noise, it is left with one regression of some
target y on some columns C, which a QR factorisation solves:

    [ C Γ   y ]          [ U  b ]
    [  I    0 ]   =  Q   [ 0  ρ ]

Then c = Γ U⁻¹ (b + N(0, I)), and

    −2 log evidence = N log 2π + log |noise| + log |K| + log |UᵀU| + ρ²,

where log |K| comes from eliminating e. A route supplies that triangle and all that concerns e. The
rest follows here. Every array has one entry for each of T values of θ along its first axis.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from plumbfit.inference.oracle import triangles
from plumbfit.inference.oracle.partition import Partition
from plumbfit.inference.oracle.query import Query, Split


class Factored(NamedTuple):
    """What a route computes at each θ."""

    # (T, P + 1, P + 1): [[U, b], [0, ρ]]. If a route keeps the effects' rows sparse, it is only
    # the corner for the coordinates, and log_K has the rest of the determinant.
    triangle: np.ndarray
    log_K: np.ndarray | float
    sparse: Any = None  # those sparse rows, in the route's own form


class Independent(NamedTuple):
    """A query's dependence on k variables that are independent of each other and of c."""

    sds: np.ndarray  # (T, k), or (T, 1) if all are alike
    columns: np.ndarray  # (n, k)


class Entries(NamedTuple):
    """k entries of a query's columns for a factor."""

    z: np.ndarray  # (k, q)
    rows: np.ndarray  # (k,)
    levels: np.ndarray  # (k,)


class ByLevel(NamedTuple):
    """A query's dependence on what is independent between a factor's levels, in k entries."""

    loadings: np.ndarray  # (T, k, q)
    rows: np.ndarray  # (k,) the quantity that each entry belongs to
    levels: np.ndarray  # (k,)


class Conditional(ABC):
    """The posterior at some points of θ.

    Methods that take n draws need one θ for each, or a single θ for all.
    """

    def __init__(self, parts: Partition, theta: np.ndarray) -> None:
        self.parts = parts
        self.theta = theta
        self.sigma = theta[:, parts.spec.noise.sigma]
        self.roots = [varying.root(theta) for varying in parts.spec.varying]
        self._sd_table = parts.spec.sd_table(theta)
        self._factored: Factored | None = None

    def sds(self, coordinates: np.ndarray) -> np.ndarray:
        """(T, coordinates): prior sds."""
        return self._sd_table[:, self.parts.spec.scale[coordinates]]

    def times_root(self, x: np.ndarray, transposed: bool = False) -> np.ndarray:
        """Multiply x (T, P or more, k) in place by Γ, or by Γᵀ."""
        for f, where in self.parts.places.items():
            root = self.roots[f].mT if transposed else self.roots[f]
            q = root.shape[1]
            if q == 1:
                x[:, where] *= root
            else:
                by_level = x[:, where].reshape(len(x), -1, q, x.shape[2])
                x[:, where] = (root[:, None] @ by_level).reshape(x[:, where].shape)
        x[:, self.parts.ending] *= self.sds(self.parts.inner)[..., None]
        return x

    # The evidence.

    @abstractmethod
    def factorise(self) -> Factored:
        """Eliminate e, and factor the regression that is left."""

    @property
    @abstractmethod
    def noise_log_det(self) -> np.ndarray:
        """log |noise|, the log determinant of its covariance."""

    @property
    def factored(self) -> Factored:
        """The result of `factorise`. Python 3.11's cached_property would admit one thread only."""
        if self._factored is None:
            self._factored = self.factorise()
        return self._factored

    @property
    def corner(self) -> slice:
        """Where the coordinates stand in the triangle."""
        stop = self.factored.triangle.shape[1] - 1
        return slice(stop - len(self.parts.inner), stop)

    @property
    def log_pivots(self) -> np.ndarray:
        """The log of the triangle's diagonal, without ρ."""
        return np.log(np.abs(self.factored.triangle.diagonal(0, 1, 2)[:, :-1]))

    @property
    def log_det(self) -> np.ndarray:
        """What the weights add to the log determinant of the rows' covariance."""
        return self.factored.log_K + 2 * self.log_pivots.sum(axis=1)

    @property
    def log_volume(self) -> np.ndarray:
        """The log determinant of the rows' covariance."""
        return self.noise_log_det + self.log_det

    @property
    def misfit(self) -> np.ndarray:
        """ρ², the squared distance of the target from its prior mean, in that covariance."""
        return self.factored.triangle[:, -1, -1] ** 2

    @property
    def log_evidence(self) -> np.ndarray:
        """log p(t | θ). With flat weights it is the restricted likelihood."""
        constant = self.parts.stats.n * np.log(2 * np.pi)
        return self.parts.spec.log_flat - (constant + self.log_volume + self.misfit) / 2

    @property
    def log_likelihood(self) -> np.ndarray:
        """The same with the flat weights at their best values, not integrated out."""
        return self.log_evidence - self.parts.spec.log_flat + self.flat_log_det / 2

    @property
    def flat_log_det(self) -> np.ndarray:
        """The flat weights' part of `log_det`."""
        return 2 * self.log_pivots[:, ::-1][:, : self.parts.flat_in_c].sum(axis=1)

    # Means and covariances.

    @cached_property
    def standard(self) -> np.ndarray:
        """U⁻¹ beside U⁻¹b: the posterior root and mean of the u that the triangle covers."""
        triangle = self.factored.triangle.copy()
        triangle[:, -1, -1] = -1  # so that the whole inverse holds U⁻¹b in its last column
        return triangles.invert(triangle)[:, :-1]

    @property
    def expected_squares(self) -> np.ndarray:
        """(T, coordinates in c): their E u²."""
        return np.sum(self.standard[:, self.corner] ** 2, axis=2)

    @cached_property
    def rest(self) -> np.ndarray:
        """(T, P, dense_size + 1): a root of c's posterior covariance, beside its mean."""
        return self.times_root(self.standard.copy())

    def coordinates(self, c: np.ndarray, affine: Any = 1.0) -> np.ndarray:
        """(T, k, M): the coordinates' means, given each column of c (T, P, k).

        They are affine in c. Where `affine` is zero for a column, only the linear part is taken.
        """
        a = np.zeros((len(c), c.shape[2], len(self.parts.spec.names)))
        a[..., self.parts.inner] = c[:, self.parts.ending].mT
        return a

    @property
    def mean(self) -> np.ndarray:
        """(T, M): of the coordinates."""
        return self.coordinates(self.rest[..., -1:])[:, 0]

    @property
    def own_variances(self) -> np.ndarray:
        """(T, k): of what moves the coordinates once c is given, for `Route.own_covariance`."""
        return self.sds(self.parts.unseen) ** 2

    @property
    def log_root(self) -> np.ndarray:
        """The log determinant of the map from standard normals to weights in priors' units."""
        return np.log(abs(self.standard.diagonal(0, 1, 2))).sum(axis=1)

    # Queries.

    def moments(self, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """A query's means and variances, each (T, n)."""
        shared = self._shared(split)
        variances = np.einsum("tnp,tnp->tn", shared[..., :-1], shared[..., :-1])
        for sds, columns in self.independent(split):
            if sds.shape[1] == 1:
                variances += sds**2 * np.sum(columns**2, axis=1)
            else:
                variances += sds**2 @ (columns**2).T
        for loadings, rows, _ in self.by_level(split.query):
            for t, squares in enumerate(np.sum(loadings**2, axis=2)):
                variances[t] += np.bincount(rows, squares, len(split.query))
        return shared[..., -1], variances

    def joint(self, split: Split, block: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """A short query's means (T, n), and a root (T, n, k) of its joint covariance.

        With `block`, the root holds only within each run of so many quantities, and is narrower.
        """
        shared = self._shared(split)
        T, n = shared.shape[:2]
        roots = [shared[..., :-1]]
        roots += [sds[:, None] * columns for sds, columns in self.independent(split)]
        for loadings, rows, levels in self.by_level(split.query):
            column = _ranks_within(rows // (block or n), levels)
            width, q = column.max(initial=-1) + 1, loadings.shape[2]
            root = np.zeros((T, n, width, q))
            root[:, rows, column] = loadings
            roots.append(root.reshape(T, n, width * q))
        return shared[..., -1], np.concatenate(roots, axis=2)

    def through_c(self, split: Split) -> np.ndarray:
        """(n, T · columns): a query's loadings on the columns of `rest`."""
        parts, query = self.parts, split.query
        c = self._rest_by_row
        total = query.A[:, parts.inner] @ c[parts.ending]
        if query.Z:
            for f, where in parts.places.items():
                total += query.Z[f][:, : prod(parts.stats.shape[f])] @ c[where]
        return total

    @cached_property
    def _rest_by_row(self) -> np.ndarray:
        T, P, columns = self.rest.shape
        return self.rest.swapaxes(0, 1).reshape(P, T * columns)

    def independent(self, split: Split) -> Iterator[Independent]:
        """A query's dependence on the coordinates, once c is given."""
        unseen = self.parts.unseen
        if unseen.size:
            yield Independent(self.sds(unseen), split.query.A[:, unseen])

    def within_levels(self, z: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """(T, k, q): for the eliminated factor, the loadings of z (k, q) once c is given."""
        raise NotImplementedError

    def _shared(self, split: Split) -> np.ndarray:
        """(T, n, dense_size + 1): loadings on the posterior root of c, beside the mean."""
        total = self.through_c(split).reshape(len(split.query), len(self.theta), -1).swapaxes(0, 1)
        total[..., -1] += split.query.offset
        return total

    def by_level(self, query: Query) -> Iterator[ByLevel]:
        """A query's dependence on new levels, and on the eliminated ones once c is given."""
        for f in range(len(query.Z)):
            fitted, new = entries_of(query, self.parts, f)
            if len(new.z):
                yield ByLevel(new.z @ self.roots[f], new.rows, new.levels)
            if f == self.parts.eliminated:
                z, rows, levels = fitted
                yield ByLevel(self.within_levels(z, levels), rows, levels)

    # Draws. Standard normals come in the order c, outer coordinates, unseen ones.

    def draw_rest(self, white: np.ndarray) -> np.ndarray:
        """c (n, P), from standard normals (n, P or more)."""
        white = self.as_columns(white[:, : self.parts.size])
        if white.shape[2] > 1:
            return self.as_rows(self.rest[..., :-1] @ white + self.rest[..., -1:])
        U, b = np.split(self.factored.triangle[:, :-1], [-1], axis=2)
        return self.as_rows(self.times_root(triangles.substitute(U, b + white)))

    def colour(self, white: np.ndarray) -> np.ndarray:
        """Coordinates (n, M), from standard normals (n, dimension). `whiten` is the inverse."""
        parts = self.parts
        c = self.draw_rest(white)
        for_outer, for_unseen = np.split(white[:, parts.size :], [len(parts.outer)], axis=1)
        a = np.empty((len(white), len(parts.spec.names)))
        a[:, parts.inner] = c[:, parts.ending]
        a[:, parts.outer] = self.colour_outer(c, for_outer)
        a[:, parts.unseen] = self.sds(parts.unseen) * for_unseen
        return a

    def colour_outer(self, c: np.ndarray, white: np.ndarray) -> np.ndarray:
        """The outer coordinates given c, from standard normals. By default there are none."""
        return white

    def axes(self) -> tuple[np.ndarray, np.ndarray]:
        """At one θ: the coordinates' mean, and (M, M) the step for each whitened coordinate."""
        M = len(self.parts.spec.names)
        # A unit vector for each coordinate, and then zero, which colours to the mean.
        points = self.colour(np.eye(M + 1, self.parts.dimension, self.parts.kept_effects))
        return points[-1], points[:-1] - points[-1]

    def effects(self, c: np.ndarray, white: np.ndarray) -> dict[int, np.ndarray]:
        """Each factor's working effects (n, levels, q), from c and a standard normal for each e."""
        shapes = self.parts.stats.shape
        return {f: c[:, where].reshape(-1, *shapes[f]) for f, where in self.parts.places.items()}

    def whiten(self, a: np.ndarray) -> np.ndarray:
        """(n, M), which is N(0, I) if a follows the posterior, the group effects integrated out.

        A coordinate whose prior sd is zero has nothing to test, and gives NaN.
        """
        parts = self.parts
        c, sds = a[:, parts.inner], self.sds(parts.inner)
        u = self.as_columns(c / np.where(sds > 0, sds, 1))
        inner = self.as_rows(self.whiten_inner(u))
        outer = self.whiten_outer(c, a[:, parts.outer])
        unseen = a[:, parts.unseen] / positive(self.sds(parts.unseen))
        return np.hstack([np.where(sds > 0, inner, np.nan), outer, unseen])

    def whiten_inner(self, u: np.ndarray) -> np.ndarray:
        """The coordinates in c, from columns of them in units of their prior sds."""
        rows = self.factored.triangle[:, self.corner]
        return rows[..., self.corner] @ u - rows[..., -1:]

    def whiten_outer(self, c: np.ndarray, outer: np.ndarray) -> np.ndarray:
        """The inverse of `colour_outer`."""
        return outer

    def whiten_kept(self, a: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """The kept factors' effects (n, kept effects) as N(0, I), given the coordinates.

        Effects whose prior covariance is singular have nothing to test, and give NaN.
        """
        u, singular = self.in_prior_units(a, effects)
        rows = self.factored.triangle[:, : self.parts.kept_effects]
        white = self.as_rows(rows[..., :-1] @ self.as_columns(u) - rows[..., -1:])
        if singular.any():  # each is whitened given those that follow it
            white[:, : np.flatnonzero(singular)[-1] + 1] = np.nan
        return white

    def in_prior_units(self, a: np.ndarray, effects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """u = Γ⁻¹ c as (n, P), and a mask of the effects whose prior covariance is singular."""
        parts = self.parts
        sds = self.sds(parts.inner)
        u = np.hstack([effects, a[:, parts.inner] / np.where(sds > 0, sds, 1)])
        singular = np.zeros(parts.size, bool)
        for f, where in parts.places.items():
            q = self.roots[f].shape[1]
            standard = effects[:, where].reshape(len(a), -1, q) @ np.linalg.pinv(self.roots[f]).mT
            u[:, where] = standard.reshape(len(a), -1)
            singular[where] = np.linalg.matrix_rank(self.roots[f]).min() < q
        return u, singular

    def whiten_eliminated(self, c: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """The same for the eliminated factor's effects, given c."""
        raise NotImplementedError

    def as_columns(self, x: np.ndarray) -> np.ndarray:
        """Draws (n, k) as matrices for each θ: (n, k, 1), or (1, k, n) if one θ serves all."""
        return x[..., None] if len(self.theta) > 1 else x.T[None]

    def as_rows(self, x: np.ndarray) -> np.ndarray:
        """The inverse of `as_columns`."""
        return x[..., 0] if len(self.theta) > 1 else x[0].T


def entries_of(query: Query, parts: Partition, f: int) -> tuple[Entries, Entries]:
    """A query's entries at a factor's fitted levels, and at its new ones."""
    count, q = parts.stats.shape[f]
    entries = query.Z[f].tobsr((1, q))
    rows = np.repeat(np.arange(len(query)), np.diff(entries.indptr))
    z, levels = entries.data[:, 0], entries.indices
    new = levels >= count
    return Entries(z[~new], rows[~new], levels[~new]), Entries(z[new], rows[new], levels[new])


def positive(sds: np.ndarray) -> np.ndarray:
    """The sds, with NaN in place of zero."""
    return np.where(sds > 0, sds, np.nan)


def _ranks_within(blocks: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Each entry's place among the distinct levels of its own block."""
    count = int(levels.max(initial=0)) + 1
    distinct, which = np.unique(blocks.astype(np.int64) * count + levels, return_inverse=True)
    owners = distinct // count
    return (np.arange(len(distinct)) - np.searchsorted(owners, owners))[which]
