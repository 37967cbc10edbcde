"""The basis of a Gaussian process: sines and cosines, whose weights have its spectrum as prior.

A stationary kernel is k(τ) = ∫ S(ω) cos(ω·τ) dω. The midpoint rule turns that into a sum over
frequencies, which is the covariance of waves with independent weights. Even steps would give the
Hilbert-space basis of Solin and Särkkä (2020), with one margin around the data for all the waves.
But only slow waves need a wide one. So the steps here are 2π / (span + 2 margin), where

    margin(ω) = 1 / √(1 / widest² + (ω / radians)²),

and a long length scale costs only its logarithm in columns. A wave would repeat the data beyond its
margin, so there it fades into *far* waves, whose weights no fitted row informs.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from scipy.linalg import blas

from plumbfit.design.bases import Basis, Extent
from plumbfit.design.knots import distinct_values, sketch_of

KERNELS = ("matern52", "matern32", "rbf")
# A wave's margin, as the angle through which it turns there. These keep predictions beyond the data
# within 0.05 sd of a dense process. The rbf's analytic curves reach farthest.
RADIANS = {"curve": 14.0, "rbf curve": 20.0, "surface": 11.0}
FAR_HALF_WAVES = 4  # that a surface's far waves resolve, since more would double its columns
TAYLOR_TERMS = 19  # which reach float64's rounding within a radian
NEWTON_STEPS = 30  # from below, on a concave function, which is ample


@dataclass(frozen=True, eq=False)
class Waves(Basis):
    """A cosine and a sine for each of k frequencies. The `near` ones come first."""

    low: np.ndarray
    high: np.ndarray
    kernel: str
    frequencies: np.ndarray  # (k, d)
    masses: np.ndarray  # (k,) the width or area that each frequency stands for
    margins: np.ndarray  # (k,)
    near: int
    spacing: float  # between the distinct inputs, were they even
    at_limit: bool = False  # whether the fitted rows call for more waves than it may have
    penalised = True
    redundant = True

    @staticmethod
    def sketch(x: np.ndarray, extent: Extent, **_: Any) -> np.ndarray:
        """Each input's distinct values, as shares of its range."""
        return sketch_of((x - extent.low) / extent.span)

    @classmethod
    def learn(
        cls,
        extent: Extent,
        highest: float,
        widest: float,
        kernel: Any = KERNELS[0],
        at_limit: bool = False,
    ) -> Waves:
        """The waves up to the `highest` frequency, with margins up to the `widest`."""
        if kernel not in KERNELS:
            raise ValueError(f"kernel must be one of {', '.join(KERNELS)}, not {kernel!r}")
        spans, d = extent.span, len(extent.span)
        radians = RADIANS["surface" if d == 2 else "rbf curve" if kernel == "rbf" else "curve"]
        far_spans = spans if d == 1 else np.minimum(spans, FAR_HALF_WAVES * np.pi / highest)
        near, near_masses = _rule(spans, highest, radians, radians / widest)
        far, far_masses = _rule(far_spans, highest, radians, radians / widest)
        frequencies = np.vstack([near, far])
        masses = np.append(near_masses, far_masses)
        margins = 1 / np.hypot(1 / widest, np.linalg.norm(frequencies, axis=1) / radians)

        counts = np.array([len(values) for values in distinct_values(extent.sketch)])
        points = min(counts.prod(), extent.n)
        spacing = float(max((spans / counts).max(), (spans.prod() / points) ** (1 / d)))
        ends = extent.low, extent.high
        return cls(*ends, kernel, frequencies, masses, margins, len(near), spacing, at_limit)

    @property
    def size(self) -> int:
        """Two columns for each frequency."""
        return 2 * len(self.frequencies)

    @property
    def span(self) -> float:
        """The longest range of an input."""
        return float((self.high - self.low).max())

    def beyond(self, x: np.ndarray) -> np.ndarray:
        """How far each of the inputs (n, d) lies outside the fitted ranges."""
        return np.linalg.norm(x - np.clip(x, self.low, self.high), axis=1)

    def reaches(self, x: np.ndarray) -> np.ndarray:
        """Which inputs are so near the fitted ranges that no wave has begun to fade."""
        return self.beyond(x) <= self.margins.min() / 2

    def work(self, x: np.ndarray) -> np.ndarray:
        """The waves at x. Each fades between a half and one and a half of its margin."""
        columns = np.zeros((len(x), self.size))
        columns[:, : 2 * self.near] = _waves(self.frequencies[: self.near], x - self.low)
        outside = np.flatnonzero(~self.reaches(x))
        if outside.size:
            way = np.clip(self.beyond(x[outside])[:, None] / self.margins - 0.5, 0, 1)
            near, far = np.split(np.pi / 2 * way**2 * (3 - 2 * way), [self.near], axis=1)
            # The squares of the two shares sum to one, which keeps the prior's variance.
            shares = np.sin(np.hstack([np.pi / 2 - near, far])).repeat(2, axis=1)
            columns[outside] = shares * _waves(self.frequencies, x[outside] - self.low)
        return columns

    def differentiate(self, x: np.ndarray, tangents: np.ndarray) -> np.ndarray:
        """Return the columns' derivatives at x (n, d) along `tangents` (n, d).

        The fading is held fixed, because it is no part of the process and would add variance.
        """
        return (self.work(x).view(complex) * 1j * (tangents @ self.frequencies.T)).view(float)


def _waves(frequencies: np.ndarray, x: np.ndarray) -> np.ndarray:
    """(n, 2 k): each frequency's cosine, and then its sine."""
    each = (_turns(omega, u) for omega, u in zip(frequencies.T, x.T, strict=True))
    return reduce(np.multiply, each).view(float)


def _turns(omega: np.ndarray, x: np.ndarray) -> np.ndarray:
    """exp(i ω x), (n, k): its value on a coarse grid, times Taylor's series for the rest.

    That is as exact as NumPy's sines and cosines, and several times quicker.
    """
    unit = 1 / abs(omega).max()
    nodes, nearest = np.unique(2 * np.round(x / unit / 2), return_inverse=True)
    powers = np.vander(x / unit - nodes[nearest], TAYLOR_TERMS, increasing=True)
    ratios = 1j * omega * unit / np.arange(1, TAYLOR_TERMS)[:, None]
    series = np.vstack([np.ones(len(omega)), np.cumprod(ratios, axis=0)])
    # SciPy's product, since NumPy's threads would stall those of the QR that sums these rows.
    rest = blas.dgemm(1, series.view(float).T, powers.T).T.view(complex)
    return np.exp(1j * np.outer(nodes, omega * unit))[nearest] * rest


def _rule(
    spans: np.ndarray, highest: float, radians: float, slowest: float
) -> tuple[np.ndarray, np.ndarray]:
    """Frequencies (k, d) over half of a line or of a disc, and the mass of each."""
    first, masses = _line(spans[0], highest, radians, slowest)
    if len(spans) == 1:
        return first[:, None], masses
    rows = []
    for one, mass in zip(first, masses, strict=True):
        chord = np.sqrt(highest**2 - one**2)
        second, widths = _line(spans[1], chord, radians, np.hypot(slowest, one))
        for sign in (1, -1):
            rows.append(np.column_stack([np.full(len(second), one), sign * second, mass * widths]))
    table = np.vstack(rows)
    return table[:, :2], table[:, 2]


def _line(span: float, highest: float, radians: float, slowest: float) -> tuple[Any, Any]:
    """The frequencies at which the number of steps from zero is ½, 1½, ..., and their steps."""

    def steps(omega: Any) -> Any:
        return (span * omega + 2 * radians * np.arcsinh(omega / slowest)) / (2 * np.pi)

    def step(omega: Any) -> Any:
        return 2 * np.pi / (span + 2 * radians / np.hypot(omega, slowest))

    wanted = np.arange(0.5, steps(highest))
    omega = np.zeros(len(wanted))
    for _ in range(NEWTON_STEPS):
        omega += (wanted - steps(omega)) * step(omega)
    return omega, step(omega)
