"""Penalised cubic splines: a straight line, plus wiggles whose curvature is white noise.

The columns are arranged so that independent weights on the wiggles give the penalty ∫ h^γ f″²,
where h is the knots' spacing. The stiffness γ calms the curve where the inputs are sparse.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from plumbfit.design.bases import Basis, Descent, Extent, Fourier, count, finite
from plumbfit.design.knots import (
    check_resolved,
    distinct_values,
    quantile_knots,
    sketch_of,
    spacing,
)

# Beyond each end of the data, curvature is constant between these distances, counted in ranges.
# No training row informs it, so there the mean is linear and the sd grows as the prior implies.
BEYOND = np.array([0, 1 / 81, 1 / 27, 1 / 9, 1 / 3, 1, 3, 9])
LEAST_K = 4  # B-splines along an input: a cubic has four coefficients
MOST_K = 2000  # learning a curve decomposes a dense k × k matrix
MOST_SURFACE_K = 60  # a surface has k² − 1 columns
MOST_STEPS = 2000  # that updates may add past the ends, each of which is a column
LEAST_PAST = 1e-12  # in ranges; a row less far past an end is there by rounding
STEP_SLACK = 1e-9  # in steps, so that rounding alone does not add one


def _splines(knots: np.ndarray, coefficients: np.ndarray, degree: int = 3) -> Any:
    """The splines with these B-spline coefficients, as a function."""
    from scipy.interpolate import BSpline

    return BSpline(np.pad(knots, degree, mode="edge"), coefficients, degree)


def _quadrature(knots: np.ndarray, masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points, and a column of the roots of their weights, which give each gap its mass.

    Four Gauss-Legendre nodes between each pair of knots integrate a product of cubics exactly.
    """
    nodes, weights = np.polynomial.legendre.leggauss(4)
    u = knots[:-1, None] + np.diff(knots)[:, None] * (nodes + 1) / 2
    return u.ravel(), np.sqrt(masses[:, None] * weights / 2).reshape(-1, 1)


def _shapes(knots: np.ndarray, stiffness: float) -> tuple[np.ndarray, np.ndarray]:
    """B-spline coefficients of orthonormal functions, and each one's prior sd.

    They are the constant, the line, and the eigenfunctions of the penalty, smoothest first. Their
    inner product gives every gap between knots the same weight, as the distinct inputs do.
    """
    k = len(knots) + 2
    gaps = np.diff(knots)
    # Orthonormal curvatures, integrated twice, are functions whose penalty is the identity.
    hats = _splines(knots, np.eye(k - 2), degree=1)
    u, in_penalty = _quadrature(knots, gaps * spacing(knots) ** stiffness)
    white = np.linalg.inv(np.linalg.qr(in_penalty * hats(u), mode="r"))
    wiggles = hats.antiderivative(2).c[:k] @ white

    # The mean of f² is |R c|² for coefficients c. A line's are its values at the Greville points.
    _, in_mean = _quadrature(knots, np.full(len(gaps), 1 / len(gaps)))
    R = np.linalg.qr(in_mean * _splines(knots, np.eye(k))(u), mode="r")
    greville = np.convolve(np.pad(knots, 2, mode="edge"), np.ones(3) / 3, "valid")
    slope = greville - R.sum(axis=1) @ R @ greville
    line = np.column_stack([np.ones(k), slope / np.linalg.norm(R @ slope)])

    # Take the line out, then rotate to orthogonal wiggles.
    wiggles -= line @ ((R @ line).T @ (R @ wiggles))
    _, sd, rotation = np.linalg.svd(R @ wiggles, full_matrices=False)
    wiggles = wiggles @ rotation.T / sd
    wiggles *= np.where(wiggles[0] < 0, -1, 1)  # the SVD's signs are arbitrary
    return np.hstack([line, wiggles]), np.concatenate([[np.inf, np.inf], sd])


def _bsplines(knots: np.ndarray, u: np.ndarray, spare: int = 0) -> np.ndarray:
    """(n, k + spare): the B-splines at u, continued as straight lines, then zeros."""
    from scipy.interpolate import BSpline

    k = len(knots) + 2
    inside = np.clip(u, 0, 1)
    sparse = BSpline.design_matrix(inside, np.pad(knots, 3, mode="edge"), 3, extrapolate=True)
    columns = np.zeros((k + spare, len(u))).T
    # Four cubic B-splines are nonzero at each row. Flat places are quicker than (row, column).
    places = sparse.indices * np.intp(len(u)) + np.arange(len(u)).repeat(4)
    columns.T.ravel()[places] = sparse.data
    outside = np.flatnonzero(u != inside)
    if outside.size:
        slope = _splines(knots, np.eye(k))(inside[outside], nu=1)
        columns[outside, :k] += slope * (u - inside)[outside, None]
    return columns


@dataclass(frozen=True, eq=False)
class Spline(Basis):
    """A smooth of one input. It works in B-splines, whose sums are well conditioned."""

    low: np.ndarray
    high: np.ndarray
    knots: np.ndarray
    shapes: np.ndarray  # (k, k − 1): B-spline coefficients of the line and the scaled wiggles
    beyond: np.ndarray  # BEYOND, or only its zero if the spline does not bend past the data
    gain: Any  # the curvature's intensity under unit weights: at each end, or one for both
    before: int = 0  # steps of the knots' mean spacing that updates have added at each end
    after: int = 0
    penalised = True

    @staticmethod
    def sketch(x: np.ndarray, extent: Extent, period: Any = None, **_: Any) -> np.ndarray:
        """Each input's distinct values, as shares of its range or of the period."""
        if period is not None:
            return sketch_of(x / finite(period, "period", positive=True).item() % 1)
        sketch = sketch_of((x - extent.low) / extent.span)
        check_resolved(x, extent.span, sketch)
        return sketch

    @classmethod
    def learn(
        cls,
        extent: Extent,
        k: Any = None,
        beyond: bool = True,
        stiffness: float = 0,
        period: Any = None,
    ) -> Basis:
        """Place knots for k B-splines. With `beyond`, add columns that bend it past the data.

        Two inputs give a `Surface`, and a period a `Cyclic` smooth.
        """
        values = distinct_values(extent.sketch)
        if period is not None:
            if len(values) == 2:
                raise ValueError("a period suits a smooth of one input only")
            return Cyclic(count(k, "k", LEAST_K, MOST_K) // 2, float(period))
        if len(values) == 2:
            return Surface.learn(extent, values, k, stiffness)
        knots = quantile_knots(values[0], count(k, "k", LEAST_K, MOST_K))
        shapes, sd = _shapes(knots, stiffness)
        wiggle_sd = sd[2:]
        unit = 1 / float(np.linalg.norm(wiggle_sd))  # unit weights then give a mean square of 1
        shapes = shapes[:, 1:] * np.concatenate([[1], unit * wiggle_sd])
        distances = BEYOND if beyond else BEYOND[:1]
        gain = unit * spacing(knots)[[0, -1]] ** (-stiffness / 2)
        return cls(extent.low, extent.high, knots, shapes, distances, gain)

    @property
    def size(self) -> int:
        """The line, the wiggles, and the bends past both ends."""
        bends = 2 * (len(self.beyond) - 1) + self.before + self.after
        return self.shapes.shape[1] + bends

    def work(self, x: np.ndarray) -> np.ndarray:
        """Every B-spline but the first, then the bends below the range, then those above it."""
        u = ((x - self.low) / (self.high - self.low))[:, 0]
        start = self.shapes.shape[1]
        columns = _bsplines(self.knots, u, spare=self.size - start)[:, 1:]
        sides = (self.before, self.after), (-u, u - 1), np.broadcast_to(self.gain, 2)
        for steps, past, gain in zip(*sides, strict=True):
            even = np.arange(steps + 1) / (len(self.knots) - 1)
            ends = np.append(even[:-1], even[-1] + self.beyond)
            rows = np.flatnonzero(past > LEAST_PAST)
            # Half the difference of two such squares has curvature 1 between their ends, else 0.
            squares = np.maximum(past[rows, None] - ends, 0) ** 2
            bend = -np.diff(squares) / np.sqrt(np.diff(ends))
            stop = start + len(ends) - 1
            columns[rows, start:stop] = gain * bend / 2
            start = stop
        return columns

    def covering(self, low: float, high: float) -> Spline:
        """The same spline, with as many even steps past its ends as reach these values.

        The columns that it adds or moves are zero on every earlier row, so their sums still hold.
        """
        past = np.concatenate([self.low - low, high - self.high]) / (self.high - self.low)
        needed = np.ceil(past * (len(self.knots) - 1) - STEP_SLACK)
        steps = np.maximum(needed, [self.before, self.after])
        if steps.sum() > MOST_STEPS:
            raise ValueError(
                "the new rows lie too far beyond the spline's range; fit all rows afresh"
            )
        return replace(self, before=int(steps[0]), after=int(steps[1]))

    def inherited(self, old: Spline, like: int = 0) -> list[Descent]:
        """New bends follow the old ones on their side, and take the last old column's prior."""
        bends_above = len(old.beyond) - 1 + old.after
        middle = old.size - bends_above
        last = old.size - 1
        kept = [Descent(j, 0) for j in range(old.size)]
        new_below = [Descent(last, -1 - i) for i in range(self.before - old.before)]
        new_above = [Descent(last, 1 + i) for i in range(self.after - old.after)]
        return kept[:middle] + new_below + kept[middle:] + new_above

    @cached_property
    def change(self) -> np.ndarray:
        """From B-splines to the line and the wiggles. The bends stay as they are."""
        inner = self.shapes.shape[1]
        change = np.eye(self.size)
        change[:inner, :inner] = self.shapes[1:] - self.shapes[0]
        return change

    @property
    def offset(self) -> np.ndarray:
        """The first B-spline's coefficients: all sum to one, so it is the one left out."""
        offset = np.zeros(self.size)
        if self.centred:
            offset[: self.shapes.shape[1]] = self.shapes[0]
        return offset

    @property
    def natural(self) -> np.ndarray:
        """The default prior is on the weights as written."""
        return self.change

    @property
    def smooth(self) -> np.ndarray:
        """Every column but the line."""
        return np.arange(self.size) > 0


def _squeezed(u: np.ndarray, middle: float, width: float) -> np.ndarray:
    """A map of [0, 1] to itself that is a line near the middle, and a logarithm far from it."""
    first, last = np.arcsinh((np.array([0, 1]) - middle) / width)
    return (np.arcsinh((u - middle) / width) - first) / (last - first)


@dataclass(frozen=True, eq=False)
class Surface(Basis):
    """A smooth of two inputs: products of each one's shapes, under the penalty of a thin plate."""

    low: np.ndarray
    high: np.ndarray
    knots: np.ndarray  # (2, k − 2)
    shapes: np.ndarray  # (2, k, k)
    roughness: np.ndarray  # (k² − 1,) the root of each product's penalty; zero for the two lines
    squeeze: np.ndarray | None = None  # (2, 2): each input's middle and width, for `_squeezed`
    penalised = True

    @classmethod
    def learn(cls, extent: Extent, values: list[np.ndarray], k: Any, stiffness: float) -> Surface:
        """Place knots for k B-splines along each input, by its distinct values.

        A product's penalty is ∫ f_aa² + 2 f_ab² + f_bb². Stiffness draws far inputs in before that.
        """
        k = count(k, "k", LEAST_K, MOST_SURFACE_K)
        squeeze = None
        if stiffness:
            low, middle, high = np.transpose([np.quantile(u, [0.25, 0.5, 0.75]) for u in values])
            squeeze = np.column_stack([middle, (high - low) * 2 ** (2.0 - stiffness)])
            values = [_squeezed(u, *own) for u, own in zip(values, squeeze, strict=True)]
        knots = np.array([quantile_knots(own, k) for own in values])
        shapes, curvatures, slopes = [], [], []
        for own, distinct in zip(knots, values, strict=True):
            unit = np.ptp(np.quantile(distinct, [0.25, 0.75]))  # so the plate is alike both ways
            shape, sd = _shapes(own, stiffness=0)
            u, root_weight = _quadrature(own, np.diff(own))
            derivatives = unit * _splines(own, shape[:, 1:])(u, nu=1)
            shapes.append(shape)
            curvatures.append(unit**4 / sd**2)
            slopes.append([0, *np.sum((root_weight * derivatives) ** 2, axis=0)])
        penalty = np.add.outer(*curvatures) + 2 * np.outer(*slopes)
        roughness = np.sqrt(penalty.ravel()[1:])
        return cls(extent.low, extent.high, knots, np.array(shapes), roughness, squeeze)

    @property
    def size(self) -> int:
        """k² products, less the constant."""
        return len(self.roughness)

    @property
    def smooth(self) -> np.ndarray:
        """Every column but the two lines."""
        return self.roughness > 0

    def work(self, x: np.ndarray) -> np.ndarray:
        """Each shape of the first input times each of the second, but for the constant."""
        u = ((x - self.low) / (self.high - self.low)).T
        if self.squeeze is not None:
            u = np.array([_squeezed(one, *own) for one, own in zip(u, self.squeeze, strict=True)])
        a, b = (_bsplines(self.knots[i], u[i]) @ self.shapes[i] for i in range(2))
        products = a[:, :, None] * b[:, None]
        return products.reshape(len(x), self.size + 1)[:, 1:]

    @property
    def change(self) -> np.ndarray:
        """Scale each wiggle down by its roughness, against the smoothest one's."""
        least = self.roughness[self.smooth].min()
        return np.diag(least / np.maximum(self.roughness, least))

    @property
    def natural(self) -> np.ndarray:
        """The default prior is on the weights as written."""
        return self.change


@dataclass(frozen=True, eq=False)
class Cyclic(Fourier):
    """A periodic smooth. Sines and cosines are the eigenfunctions of the penalty on a circle."""

    penalised = True

    @property
    def change(self) -> np.ndarray:
        """The j-th harmonic's curvature is j² times its size."""
        return np.diag(np.arange(1, self.k + 1).repeat(2) ** -2.0)

    @property
    def natural(self) -> np.ndarray:
        """The default prior is on the weights as written."""
        return self.change
