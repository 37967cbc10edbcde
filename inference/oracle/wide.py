"""The wide route: the spectral one, where far fewer rows than weights are left in the regression.

Write that regression as y = Aᵀ u + N(0, I), with u ~ N(0, I). Its rows have the covariance
K = I + AᵀA = UᵀU, which is the smaller matrix to factor. The posterior of u has the mean A K⁻¹ y
and the root I − A U⁻¹ (Uᵀ + I)⁻¹ Aᵀ, whose inverse is I + A (U + I)⁻¹ Aᵀ.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from plumbfit.inference.oracle import triangles
from plumbfit.inference.oracle.conditional import Conditional
from plumbfit.inference.oracle.route import CELLS
from plumbfit.inference.oracle.spectral import Spectral, SpectralConditional

WIDE = 1.5  # weights for each row, from which the rows' covariance is the quicker
LEAST_WEIGHTS = 32  # with fewer, either is quick
STIFF = 1e7  # a column's prior sd over the noise's, beyond which rounding shows in the root


@dataclass(frozen=True, eq=False, kw_only=True)
class Wide(Spectral):
    """The same arrays, factored by rows."""

    @classmethod
    def if_quicker(cls, route: Spectral) -> Spectral:
        """This route in place of a spectral one that is wide enough, and has no flat weights."""
        rows = _rows(route)
        if route.flat_in_c or not route.stats.n or route.size < max(WIDE * rows, LEAST_WEIGHTS):
            return route
        return cls(**route.fields(), units=route.units, rotation=route.rotation, Wy=route.Wy)

    def at(self, theta: np.ndarray) -> Conditional:
        """The posterior at each θ."""
        return _WideConditional(self, theta)

    def seconds(self) -> float:
        """That of the rows' covariance and its factor."""
        rows = _rows(self)
        return 1e-9 * (500 + self.size * (rows**2 / 15 + 12 * rows) + rows**3 / 4)

    def run_length(self, cells: int) -> int:
        """As many as keep the regression in the cache."""
        return CELLS // (2 * (self.size + 1) * _rows(self) + cells)


def _rows(route: Spectral) -> int:
    """How many the regression has."""
    return len(route.units.Cz) + len(route.Wy)


class _WideConditional(SpectralConditional):
    """A query's covariance still needs the triangle of the weights."""

    parts: Wide

    @cached_property
    def _regression(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A (T, P, rows), y (T, rows, 1), and log |K| from eliminating e."""
        columns, log_K = self.decorrelated(self.parts.units, self.parts.Wy)
        columns = self.standardised(columns)
        return columns[:, :-1], columns[:, -1, :, None], log_K

    @cached_property
    def _U(self) -> np.ndarray:
        """The triangle of A's rows, from their regression beside a target that none explains."""
        A = self._regression[0]
        columns = np.pad(A.mT, ((0, 0), (0, 1), (0, 1)))
        columns[:, -1, -1] = 1
        whole = triangles.with_prior(columns)
        signs = np.sign(whole.diagonal(0, 1, 2)[:, :-1, None]) * abs(whole[:, -1:, -1:])
        return whole[:, :-1, :-1] * signs  # NaN, where rounding has defeated it

    @cached_property
    def _inverse(self) -> np.ndarray:
        return triangles.invert(self._U.copy())

    @cached_property
    def _mean(self) -> np.ndarray:
        """(T, P, 1): of u."""
        A, y, _ = self._regression
        return A @ (self._inverse @ (self._inverse.mT @ y))

    @property
    def _is_stiff(self) -> bool:
        return bool((abs(self._U) > STIFF).any())

    def _solved(self, x: np.ndarray, transposed: bool) -> np.ndarray:
        """(U + I)⁻¹ x, or (Uᵀ + I)⁻¹ x."""
        inverse = triangles.invert(self._U + np.eye(self._U.shape[1]))
        return (inverse.mT if transposed else inverse) @ x

    @property
    def log_det(self) -> np.ndarray:
        return self._regression[2] + 2 * np.log(self._U.diagonal(0, 1, 2)).sum(axis=1)

    @property
    def misfit(self) -> np.ndarray:
        return np.sum((self._inverse.mT @ self._regression[1]) ** 2, axis=(1, 2))

    @property
    def mean(self) -> np.ndarray:
        return self.coordinates(self.times_root(self._mean.copy()))[:, 0]

    @property
    def expected_squares(self) -> np.ndarray:
        explained = np.sum((self._regression[0] @ self._inverse) ** 2, axis=2)
        return self._mean[..., 0] ** 2 + 1 - explained

    def draw_rest(self, white: np.ndarray) -> np.ndarray:
        if self._is_stiff:
            return super().draw_rest(white)
        A, xi = self._regression[0], self.as_columns(white[:, : self.parts.size])
        u = self._mean + xi - A @ (self._inverse @ self._solved(A.mT @ xi, transposed=True))
        return self.as_rows(self.times_root(u))

    def whiten_inner(self, u: np.ndarray) -> np.ndarray:
        if self._is_stiff:
            return super().whiten_inner(u)
        A, centred = self._regression[0], u - self._mean
        return centred + A @ self._solved(A.mT @ centred, transposed=False)
