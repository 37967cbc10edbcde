"""The grouped route: eliminate the largest factor, and solve for the few other weights by QR.

The evidence needs only sums over the levels, so it is computed from as few units as will give the
same sums: `pooled` ones, or `summed` products where those are fewer still.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander

from plumbfit.inference.oracle import triangles
from plumbfit.inference.oracle.conditional import Conditional, Factored
from plumbfit.inference.oracle.groups import GroupConditional, GroupRoute, in_c, rotate_rows
from plumbfit.inference.oracle.partition import Partition
from plumbfit.inference.oracle.units import Units, run_length

SUMMING_GAIN = 4  # the levels' products are summed if that leaves this many times fewer
FEWEST_SUMS = 8  # fewer distinct R than this save no more time
DIGITS = 36  # −log of float64's rounding, which the interpolant's error must fall to
WIDEST_RANGE = 6  # half the range of log R² over which its own rounding does not show


@dataclass(frozen=True, eq=False)
class Summed:
    """Gram matrices of the rows, in the orthonormal columns Q for which [Cz; Wy] = Q S."""

    R: np.ndarray  # (q, q, K)
    count: np.ndarray  # (K,)
    grams: np.ndarray  # (q, q, K, P + 1, P + 1): Σ Q[g, i]ᵀ Q[g, j] over each R's share of units
    within: np.ndarray  # (P + 1, P + 1): that of Wy's rows
    S: np.ndarray
    residual: float  # Wy's last row, which stays apart so that no rounding in Q can explain it


@dataclass(frozen=True, eq=False, kw_only=True)
class Grouped(GroupRoute):
    """Each level's rows, and a root of what lies within the levels."""

    Wy: np.ndarray  # (rows, P + 1)

    @classmethod
    def of(cls, parts: Partition) -> Grouped:
        """The route for a partition that eliminates a factor."""
        R, between, within = rotate_rows(parts)
        kept = parts.kept_effects
        Cz, Wy = (np.hstack([x[:, :kept], in_c(parts, x[:, kept:])]) for x in (between, within))
        if parts.unseen.size:  # their rows are idle
            Wy = np.linalg.qr(Wy, mode="r")
        units = Units(R, Cz, np.ones(R.shape[2]))
        return cls(**parts.fields(), units=units, Wy=Wy)

    def at(self, theta: np.ndarray) -> Conditional:
        """The posterior at each θ."""
        return _GroupedConditional(self, theta)

    def seconds(self) -> float:
        """That of the summed products, or of the pooled rows."""
        if not self.summed:
            return self.pooled.seconds()
        width = self.size + 1
        return 1e-9 * (800 + self.summed.grams.size / 4 + 8 * width**2 + width**3 / 12)

    def run_length(self, cells: int) -> int:
        """As many as keep the regression's rows in the cache."""
        rows = self.summed.S if self.summed else self.pooled.Cz
        return run_length(len(rows), self.size + 1, cells)

    @cached_property
    def pooled(self) -> Units:
        """Fewer units with the same likelihood of c: many of one R are reduced by QR."""
        q, _, G = self.units.R.shape
        width = self.size + 1
        R, which, counts = self.patterns
        rows = self.units.Cz.reshape(q, G, width).swapaxes(0, 1).reshape(G, q * width)
        common = counts > q * width
        alone = np.flatnonzero(~common[which])
        parts, patterns, shares = [rows[alone]], [which[alone]], [np.ones(len(alone))]
        for k in np.flatnonzero(common):
            parts.append(np.linalg.qr(rows[which == k], mode="r"))
            patterns.append(np.full(q * width, k))
            shares.append(np.full(q * width, counts[k] / (q * width)))
        Cz = np.concatenate(parts).reshape(-1, q, width).swapaxes(0, 1).reshape(-1, width)
        return Units(R[..., np.concatenate(patterns)], Cz, np.concatenate(shares))

    @cached_property
    def summed(self) -> Summed | None:
        """Where many units can be written in terms of few R, their products summed by R."""
        q, _, G = self.units.R.shape
        width = self.size + 1
        if q * G < width:
            return None
        interpolated = self.interpolated()
        R = interpolated[0] if interpolated else self.patterns.R
        if SUMMING_GAIN * q * max(R.shape[2], FEWEST_SUMS) > len(self.pooled.count):
            return None
        if interpolated:
            shares = interpolated[1]
        else:
            shares = (self.patterns.which == np.arange(R.shape[2])[:, None]).astype(float)

        Q, S = np.linalg.qr(np.vstack([self.units.Cz, self.Wy[:-1]]))
        between, within = np.split(Q, [q * G])
        # On these axes, what varies only between levels is not lost beside what varies within.
        axes = np.linalg.eigh(within.T @ within)[1]
        between = (between @ axes).reshape(q, G, width)
        within = within @ axes
        grams = []
        for share in shares:
            rows = between[:, share != 0]
            grams.append(rows[:, None].mT * share[share != 0] @ rows)
        return Summed(
            R=R,
            count=shares.sum(axis=1),
            grams=np.stack(grams, axis=2),
            within=within.T @ within,
            S=axes.T @ S,
            residual=self.Wy[-1, -1],
        )

    def interpolated(self) -> tuple[np.ndarray, np.ndarray] | None:
        """For one effect a level: fewer R than are distinct, and the units' shares of them (K, G).

        A unit enters through 1 + a R², whose inverse and log are analytic within π of the real
        line of log R², whatever a. So Chebyshev's interpolant of known degree is exact to rounding.
        """
        distinct = len(self.patterns.counts)
        if len(self.units.R) > 1 or distinct < 3:
            return None
        squares = self.units.R[0, 0] ** 2
        x = np.log(squares[squares > 0])
        middle = (x.max() + x.min()) / 2
        half = np.ptp(x) / 2 + 1e-9
        degree = int((DIGITS + 2 * half) / np.arcsinh(np.pi / half)) + 1
        if degree + 1 >= distinct or half > WIDEST_RANGE:
            return None
        nodes = chebpts1(degree + 1)
        at_nodes = chebvander(nodes, degree).T
        at_units = chebvander((x - middle) / half, degree).T
        shares = np.zeros((len(nodes), len(squares)))
        shares[:, squares > 0] = np.linalg.solve(at_nodes, at_units)
        return np.exp((middle + half * nodes) / 2)[None, None], shares


class _GroupedConditional(GroupConditional):
    parts: Grouped

    def factorise(self) -> Factored:
        summed = self.parts.summed
        if not summed:
            return self.from_rows(self.parts.pooled, self.parts.Wy)
        # P + 2 rows with the Gram matrix that all the decorrelated rows would have.
        inverse, log_K = self.inverse(summed.R)
        grams = summed.within + np.tensordot(inverse, summed.grams, 3)
        columns = np.zeros((len(grams), len(summed.S), len(summed.S) + 1))
        columns[..., :-1] = summed.S.T @ triangles.cholesky(grams)
        columns[:, -1, -1] = summed.residual
        return Factored(self.triangle_of(columns), log_K @ summed.count)
