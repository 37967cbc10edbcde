"""What the fast routes share: e falls into small independent units, each with rows of its own.

Rotating the rows splits the regression into

    z[g] = R[g] e[g] + C[g] c + noise    for each unit g,        y = W c + noise.

A unit is one level of the largest grouping factor or, without groups, one singular direction of the
largest block. Its q weights have the prior e[g] = Λ N(0, I). With A = R Λ / σ, integrating them out
leaves its rows the covariance σ² K, where K = I + A Aᵀ. So the regression on c that remains has the
rows K^(−1/2) [C z] / σ and [W y] / σ.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from plumbfit.inference.oracle import triangles
from plumbfit.inference.oracle.conditional import Conditional, Factored
from plumbfit.inference.oracle.query import Split
from plumbfit.inference.oracle.route import CELLS, Route
from plumbfit.models.noise import Independent


@dataclass(frozen=True, eq=False)
class Units:
    """The rotated rows of G units."""

    R: np.ndarray  # (q, q, G)
    Cz: Any  # (q · G, P + 1): C beside z, with a unit's rows G apart; dense or sparse
    count: np.ndarray  # (G,) how many units each stands for

    def seconds(self) -> float:
        """Roughly how long it takes to factor the regression from these rows."""
        q, _, G = self.R.shape
        width = self.Cz.shape[1]
        return 1e-9 * (500 + (q * G + 2 * width) * (width**2 / 40 + 3 * width * q + 6 * q * q))


@dataclass(frozen=True, eq=False, kw_only=True)
class UnitRoute(Route):
    """A route that works from the sums, by units."""

    units: Units

    @property
    def query_cells(self) -> int:
        """Each unit's loadings on c."""
        return (
            super().query_cells + self.units.Cz.shape[0] * (self.dense_size + 2) + len(self.outer)
        )


def run_length(rows: int, width: int, cells: int) -> int:
    """How many θ keep a regression of this shape in the cache, with `cells` more for each."""
    return CELLS // ((rows + 2 * width) * width + cells)


class UnitConditional(Conditional):
    """The posterior of e, given c."""

    parts: UnitRoute

    @property
    @abstractmethod
    def Lambda(self) -> np.ndarray:
        """(T, q, q): the root of one unit's prior covariance."""

    @property
    def noise_log_det(self) -> np.ndarray:
        """From the sums."""
        if not self.parts.stats.n:  # as for a prior, whatever its noise
            return np.zeros(len(self.theta))
        noise = self.parts.spec.noise
        assert isinstance(noise, Independent)
        return noise.log_det_from_sums(self.theta, self.parts.stats)

    def relative(self, R: np.ndarray) -> np.ndarray:
        """A = R Λ / σ, as (q, q, T, G)."""
        q, _, G = R.shape
        ratio = (self.Lambda / self.sigma[:, None, None]).transpose(2, 0, 1)
        if q == 1:
            return R[:, None] * ratio
        return (ratio.reshape(-1, q) @ R).reshape(q, q, -1, G)

    def inverse(self, R: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """K⁻¹ (T, q, q, G), and log |K| (T, G)."""
        roots = np.tile(np.eye(len(R))[..., None, None], (len(self.theta), R.shape[2]))
        log_K = triangles.decorrelate(self.relative(R), roots)
        return np.einsum("kitg,kjtg->tijg", roots, roots), log_K

    def from_rows(self, units: Units, Wy: np.ndarray) -> Factored:
        """Factor the regression, from each unit's rows and the rest."""
        columns, log_K = self.decorrelated(units, Wy)
        return Factored(self.triangle_of(columns), log_K)

    def decorrelated(self, units: Units, Wy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The regression's columns (T, P + 1, rows) once e is integrated out, and log |K|."""
        q, _, G = units.R.shape
        T, width = len(self.theta), units.Cz.shape[1]
        columns = np.empty((T, width, q * G + len(Wy)))
        columns[..., q * G :] = Wy.T
        top = columns[..., : q * G].reshape(T, width, q, G).transpose(2, 1, 0, 3)  # a view
        top[:] = units.Cz.reshape(q, G, width).swapaxes(1, 2)[:, :, None]
        return columns, triangles.decorrelate(self.relative(units.R), top) @ units.count

    def standardised(self, columns: np.ndarray) -> np.ndarray:
        """Decorrelated columns, rescaled in place for a noise and a prior of N(0, I)."""
        columns /= self.sigma[:, None, None]
        return self.times_root(columns, transposed=True)

    def triangle_of(self, columns: np.ndarray) -> np.ndarray:
        """The triangle, from decorrelated columns (T, P + 1, rows), which it overwrites."""
        return triangles.with_prior(self.standardised(columns))

    @cached_property
    def own(self) -> np.ndarray:
        """(q, q, T, G): ownᵀ own is the covariance of e[g], given c."""
        R = self.parts.units.R
        own = np.repeat(self.Lambda.T[..., None], R.shape[2], axis=3)
        triangles.decorrelate(self.relative(R).swapaxes(0, 1), own)
        return own

    def mean_of_e(self, c: np.ndarray, affine: Any = 1.0) -> np.ndarray:
        """(T, G, q, k): given each of the k columns of c. `affine` weighs z in each."""
        units = self.parts.units
        q, _, G = units.R.shape
        T, P, k = c.shape
        signed = np.concatenate([-c, np.broadcast_to(affine, (T, 1, k))], axis=1)
        residuals = (units.Cz @ signed.swapaxes(0, 1).reshape(P + 1, T * k)).reshape(q, G, T, k)
        pull = np.einsum("ijtg,ljg->iltg", self.own, units.R) / self.sigma[:, None] ** 2
        gain = np.einsum("jitg,jltg->iltg", self.own, pull)
        return np.einsum("iltg,lgtk->tgik", gain, residuals)

    def mean_of_e_by_draw(self, c: np.ndarray) -> np.ndarray:
        """(n, G, q): given draws of c (n, P)."""
        mean = self.mean_of_e(self.as_columns(c))
        return mean[..., 0] if len(self.theta) > 1 else np.moveaxis(mean[0], -1, 0)

    def draw_e(self, c: np.ndarray, white: np.ndarray) -> np.ndarray:
        """(n, G, q): from draws of c, and standard normals of that shape."""
        return self.mean_of_e_by_draw(c) + np.einsum("ij...g,...gi->...gj", self.own, white)

    @cached_property
    def loadings(self) -> np.ndarray:
        """(G · q, T · columns): the columns of `rest`, carried over to e."""
        last = self.parts.dense_size
        e = self.mean_of_e(self.rest, affine=np.arange(last + 1) == last)
        T, G, q, columns = e.shape
        return e.reshape(T, G * q, columns).swapaxes(0, 1).reshape(G * q, T * columns)

    def through_c(self, split: Split) -> np.ndarray:
        """Directly, and by way of e."""
        total = super().through_c(split)
        if split.on_e is not None:
            total += split.on_e @ self.loadings
        return total

    @property
    def log_root(self) -> np.ndarray:
        """That of c, and that of each unit given c."""
        q, _, _, G = self.own.shape
        if q == 1:
            own = np.log(abs(self.own[0, 0]))
        else:
            own = np.linalg.slogdet(self.own.transpose(2, 3, 0, 1))[1]
        return super().log_root + own.sum(axis=1) - G * np.linalg.slogdet(self.Lambda)[1]
