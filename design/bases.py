"""Basis functions. Each is learnt once, from a survey of its inputs, and then frozen.

A basis computes with well-conditioned *working* columns. The columns as written, to which the
reported weights belong, are `work(x) @ change + offset`. Only a `centred` basis, one whose
model can absorb a constant, has an offset.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations_with_replacement
from math import comb
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from plumbfit.design.formula import MAX_COLUMNS

MOST_DEGREE = 100  # of a polynomial, which bounds the work that a slip of the pen can ask for
LEAST_PIVOT = 1e-12  # of poly's triangle, against its first; a smaller one is rounding
MOST_DISTINCT = 10_000  # of an input's values that are looked at for a grid
LEAST_GAP = 1e-9  # between distinct values, as a share of their range; a smaller one is rounding
GRID_TOLERANCE = 1e-4  # in steps, which forgives a grid that was written with few decimals
RANGE_TOLERANCE = 1e-5  # fraction of the fitted range that rounding or a finite difference may add


@dataclass(frozen=True)
class Extent:
    """What is known of a basis's inputs: each one's range and mean, and the basis's sketch."""

    n: int
    low: np.ndarray  # (d,), as are high and mean
    high: np.ndarray
    mean: np.ndarray
    sketch: np.ndarray | None = None

    @classmethod
    def of(cls, x: np.ndarray) -> Extent:
        """The extent of inputs (n, d)."""
        return cls(len(x), x.min(axis=0), x.max(axis=0), x.sum(axis=0) / len(x))

    def __add__(self, other: Extent) -> Extent:
        """The extent of both sets of rows, without a sketch."""
        n = self.n + other.n
        mean = self.mean + (other.mean - self.mean) * other.n / n
        return Extent(n, np.minimum(self.low, other.low), np.maximum(self.high, other.high), mean)

    @property
    def span(self) -> np.ndarray:
        """Each input's range, which must not be empty."""
        if np.any(self.high <= self.low):
            raise ValueError("its input takes one value only")
        return self.high - self.low


class Descent(NamedTuple):
    """Where a column comes from, after its basis has grown."""

    parent: int  # the old column whose prior it takes; an old column is its own parent
    copy: int  # 0 for an old column; each new column has another number


@dataclass(frozen=True, eq=False)
class Basis:
    """Some columns made from an atom's inputs. A subclass adds a class method `learn`."""

    centred: bool = field(default=False, kw_only=True)
    penalised: ClassVar[bool] = False  # whether it keeps its prior under ml and reml
    redundant: ClassVar[bool] = False  # whether its columns are always nearly collinear

    @staticmethod
    def sketch(x: np.ndarray, extent: Extent, **options: Any) -> np.ndarray | None:
        """Rows that summarise a batch, for a basis that needs more than ranges; they stack."""
        return None

    @property
    def size(self) -> int:
        """The number of columns."""
        raise NotImplementedError

    def work(self, x: Any) -> np.ndarray:
        """Working columns (n, size) of inputs (n, d)."""
        raise NotImplementedError

    @property
    def change(self) -> np.ndarray:
        """(size, size): the matrix that takes working columns to those as written."""
        return np.eye(self.size)

    @property
    def offset(self) -> np.ndarray:
        """(size,): what centring took from each column as written."""
        return np.zeros(self.size)

    @property
    def natural(self) -> np.ndarray:
        """Working weights from the weights that the default prior treats as exchangeable."""
        return np.eye(self.size)

    @property
    def smooth(self) -> np.ndarray:
        """Which of those exchangeable weights are under the term's learned scale."""
        return np.ones(self.size, bool)

    def inherited(self, old: Any, like: int = 0) -> list[Descent]:
        """Each column's descent from the basis `old`. New levels take after the level `like`."""
        return [Descent(j, 0) for j in range(self.size)]

    def names(self, label: str) -> list[str]:
        """Each column's name, given the atom's."""
        return [f"{label}[{j + 1}]" for j in range(self.size)]

    def titles(self, label: str) -> list[str]:
        """Each column's name as it is printed."""
        return self.names(label)

    def __call__(self, *inputs: Any) -> np.ndarray:
        """The columns as written."""
        return self.work(np.column_stack(inputs).astype(float)) @ self.change + self.offset


def count(value: Any, name: str, least: int = 1, most: int = MAX_COLUMNS) -> int:
    """An option as a whole number within bounds, or an error that names it."""
    whole = isinstance(value, int | float | np.integer) and value % 1 == 0
    if not whole or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
    return int(value)


def finite(value: Any, name: str, positive: bool = False) -> np.ndarray:
    """An option as an array of finite numbers, or an error that names it."""
    array = np.array(value, float)
    usable = array.size and np.isfinite(array).all()
    if not usable or (positive and (array <= 0).any()):
        wanted = "positive" if positive else "finite"
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
    return array


@dataclass(frozen=True, eq=False)
class Linear(Basis):
    """(x − origin) / unit: a plain column, `center(x)` or `scale(x)`."""

    mean: float
    origin: float = 0.0
    unit: float = 1.0
    size = 1

    @staticmethod
    def sketch(x: np.ndarray, extent: Extent, **options: Any) -> np.ndarray:
        """The sum of squares about the mean."""
        return np.sum((x - extent.mean) ** 2, axis=0, keepdims=True)

    @classmethod
    def learn(cls, extent: Extent, kind: str) -> Linear:
        """Learn the constants that `kind` needs: it is "value", "center" or "scale"."""
        mean = float(extent.mean[0])
        if kind == "scale" and extent.sketch is not None and extent.span:  # span refuses a constant
            sd = float(np.sqrt(extent.sketch.sum() / (extent.n - 1)))
            return cls(mean, origin=mean, unit=sd)
        if kind == "center":
            return cls(mean, origin=mean)
        return cls(mean)

    def work(self, x: np.ndarray) -> np.ndarray:
        """The column, about its mean if it is centred."""
        x = x - (self.mean if self.centred else self.origin)
        return x if self.unit == 1 else x / self.unit

    @property
    def offset(self) -> np.ndarray:
        """The mean of the column as written, if it is centred."""
        if not self.centred:
            return np.zeros(1)
        return np.array([(self.mean - self.origin) / self.unit])

    @property
    def smooth(self) -> np.ndarray:
        """A plain column is under no learned scale."""
        return np.zeros(1, bool)

    def names(self, label: str) -> list[str]:
        """The atom's own name."""
        return [label]


@dataclass(frozen=True, eq=False)
class Powers(Basis):
    """All monomials of the inputs, from total degree 1 up to `degree`."""

    low: np.ndarray
    high: np.ndarray
    degree: int

    @classmethod
    def learn(cls, extent: Extent, degree: Any = None) -> Powers:
        """Keep the inputs' ranges, by which the working columns are scaled."""
        degree = count(degree, "degree", most=MOST_DEGREE)
        count(comb(len(extent.low) + degree, degree) - 1, "the number of monomials")
        return cls(extent.low, extent.high, degree)

    @cached_property
    def exponents(self) -> np.ndarray:
        """(size, d): each monomial's power of each input, the lowest degrees first."""
        d = len(self.low)
        degrees = range(1, self.degree + 1)
        picks = (p for k in degrees for p in combinations_with_replacement(range(d), k))
        return np.array([np.bincount(pick, minlength=d) for pick in picks])

    @property
    def size(self) -> int:
        """The number of monomials."""
        return len(self.exponents)

    @property
    def _middle(self) -> np.ndarray:
        """Each input's working origin: the middle of its range, or zero if it is not centred."""
        if not self.centred:
            return np.zeros(len(self.low))
        return (self.low + self.high) / 2

    @property
    def _reach(self) -> np.ndarray:
        """Each input's greatest distance from its working origin."""
        reach = np.maximum(abs(self.high - self._middle), abs(self.low - self._middle))
        return np.where(reach > 0, reach, 1.0)

    @property
    def _unit(self) -> np.ndarray:
        """The power of two nearest to the reach."""
        return 2 ** np.round(np.log2(self._reach))  # dividing by it rounds nothing

    def work(self, x: np.ndarray) -> np.ndarray:
        """The monomials of z = (x − middle) / unit."""
        scaled = (x - self._middle) / self._unit
        columns = np.ones((self.size, len(x)))
        for z, exponents in zip(scaled.T, self.exponents.T, strict=True):
            columns *= np.vander(z, self.degree + 1, increasing=True).T[exponents]
        return columns.T

    @property
    def change(self) -> np.ndarray:
        """The binomial theorem: xᵇ = Σ C(b, a) middleᵇ⁻ᵃ unitᵃ zᵃ."""
        orders = range(self.degree + 1)
        binomial = np.array([[comb(b, a) for b in orders] for a in orders], float)
        change = np.ones((self.size, self.size))
        for b, middle, unit in zip(self.exponents.T, self._middle, self._unit, strict=True):
            a = b[:, None]
            change *= binomial[a, b] * middle ** np.maximum(b - a, 0) * unit**a
        return change

    @property
    def offset(self) -> np.ndarray:
        """The monomials at the working origin."""
        return np.prod(self._middle**self.exponents, axis=1)

    @property
    def natural(self) -> np.ndarray:
        """The default prior is on monomials of inputs that reach exactly ±1."""
        return np.diag(np.prod((self._unit / self._reach) ** self.exponents, axis=1))


@dataclass(frozen=True, eq=False)
class Poly(Basis):
    """Polynomials that are orthonormal over the training rows, as R's `poly`."""

    low: np.ndarray
    high: np.ndarray
    coefficients: np.ndarray  # of each polynomial, in the Chebyshev basis

    @staticmethod
    def sketch(x: np.ndarray, extent: Extent, degree: Any = None, **_: Any) -> np.ndarray:
        """The QR triangle of the Chebyshev polynomials at these rows."""
        z = 2 * (x - extent.low) / extent.span - 1
        degree = count(degree, "degree", most=MOST_DEGREE)
        return np.linalg.qr(chebvander(z[:, 0], degree), mode="r")

    @classmethod
    def learn(cls, extent: Extent, degree: int) -> Poly:
        """Orthonormalise the Chebyshev polynomials, by inverting their triangle over all rows."""
        R = np.linalg.qr(np.asarray(extent.sketch), mode="r")
        if len(R) <= degree or abs(np.diag(R)).min() < LEAST_PIVOT * abs(R[0, 0]):
            raise ValueError(f"degree {degree} needs more than {degree} distinct, spread values")
        coefficients = np.linalg.inv(R) * np.sign(np.diag(R))
        return cls(extent.low, extent.high, coefficients[:, 1:])  # the first is the constant

    @property
    def size(self) -> int:
        """The degree."""
        return self.coefficients.shape[1]

    def work(self, x: np.ndarray) -> np.ndarray:
        """The polynomials at x."""
        z = 2 * (x - self.low) / (self.high - self.low) - 1
        return chebvander(z[:, 0], self.size) @ self.coefficients


@dataclass(frozen=True, eq=False)
class Gaussian(Basis):
    """exp(−½ (x − c)ᵀ S⁻¹ (x − c)) for each centre c."""

    centers: np.ndarray  # (k, d)
    root: np.ndarray  # (d, d), the lower Cholesky root of S

    @classmethod
    def learn(
        cls, extent: Extent, k: Any = None, centers: Any = None, width: Any = None, cov: Any = None
    ) -> Gaussian:
        """Take the centres and widths as given, or spread k centres over the inputs' range."""
        d = len(extent.low)
        if centers is None:
            centers = extent.low + extent.span * _spread(count(k, "k"), d)
        centers = finite(centers, "centers")
        if d == 1 and centers.ndim == 1:
            centers = centers[:, None]
        centers = np.atleast_2d(centers)
        if centers.shape[1:] != (d,) or k not in (None, len(centers)):
            raise ValueError(f"centers must be {k or 'a list of'} points in {d} dimension(s)")
        if cov is not None:
            cov = np.atleast_2d(finite(cov, "cov"))
            if width is not None or cov.shape != (d, d) or not np.allclose(cov, cov.T, atol=0):
                raise ValueError(f"give either width, or cov as a symmetric {d} × {d} matrix")
            return cls(centers, np.linalg.cholesky(cov))
        if width is None:  # the distance between neighbouring centres
            reach = np.ptp(centers, axis=0)
            reach = reach if reach.all() else extent.span
            per_side = len(centers) ** (1 / d)
            width = reach / max(per_side - 1, 1)
        width = finite(width, "width", positive=True)
        return cls(centers, np.diag(np.broadcast_to(width, d)))

    @property
    def size(self) -> int:
        """The number of centres."""
        return len(self.centers)

    def _distances(self, x: np.ndarray) -> np.ndarray:
        """(d, k, n) displacements from the centres, in widths."""
        whiten = np.linalg.inv(self.root)
        origin = self.centers[0]  # taken off first, so that inputs far from zero keep their digits
        points = whiten @ (x - origin).T
        centers = whiten @ (self.centers - origin).T
        return points[:, None] - centers[..., None]

    def work(self, x: np.ndarray) -> np.ndarray:
        """Each bump's height at x."""
        z = self._distances(x)
        return np.exp(-0.5 * np.einsum("dkn,dkn->kn", z, z)).T


@dataclass(frozen=True, eq=False)
class Sigmoid(Gaussian):
    """1 / (1 + exp(−(x − c) / s)) for each centre c."""

    def work(self, x: np.ndarray) -> np.ndarray:
        """Each step's height at x, computed without overflow."""
        return np.exp(-np.logaddexp(0, -self._distances(x)[0].T))


def _spread(k: int, d: int) -> np.ndarray:
    """k points over the unit cube: a grid if k allows, otherwise Halton's sequence."""
    side = round(k ** (1 / d))
    if k == 1:
        return np.full((1, d), 0.5)
    if side**d == k:
        return np.indices((side,) * d).reshape(d, -1).T / (side - 1)
    from scipy.stats.qmc import Halton

    return Halton(d, scramble=False).random(k + 1)[1:]


def _step(extent: Extent) -> float:
    """The spacing of the grid that an input lies on, or else its mean gap.

    A cycle is that much longer than the range: after December comes January.
    """
    span = float(extent.span[0])
    values = np.unique(np.asarray(extent.sketch))[: MOST_DISTINCT + 1]
    gaps = np.diff(values)
    gaps = gaps[gaps > LEAST_GAP * span]
    if gaps.size:
        steps = gaps / gaps.min()
        if np.allclose(steps, steps.round(), rtol=0, atol=GRID_TOLERANCE):
            return float(gaps.sum() / steps.round().sum())
    if len(values) > MOST_DISTINCT:  # not all were kept, so every row counts as distinct
        return span / (extent.n - 1)
    return span / len(gaps)


@dataclass(frozen=True, eq=False)
class Fourier(Basis):
    """sin(2πjx / period) and cos(2πjx / period), in turn, for j = 1..k."""

    k: int
    period: float
    # If the period was guessed: the input's (low, high), outside which the basis is undefined.
    fitted_range: tuple[float, float] | None = None

    @staticmethod
    def sketch(x: np.ndarray, extent: Extent, period: Any = None, **_: Any) -> np.ndarray:
        """The least of the distinct values, if they are to give the period."""
        if period is not None:
            return np.empty(0)
        return np.unique(x)[: MOST_DISTINCT + 1]

    @classmethod
    def learn(cls, extent: Extent, k: Any = None, period: Any = None) -> Fourier:
        """Take the period as given, or as the input's range plus one step."""
        fitted_range = None
        if period is None:
            period = extent.span[0] + _step(extent)
            fitted_range = float(extent.low[0]), float(extent.high[0])
        return cls(count(k, "k"), finite(period, "period", positive=True).item(), fitted_range)

    @property
    def size(self) -> int:
        """A sine and a cosine for each harmonic."""
        return 2 * self.k

    def work(self, x: np.ndarray) -> np.ndarray:
        """The waves at x, which is first brought into one period."""
        self._validate_range(x)
        angle = 2 * np.pi * (x % self.period / self.period) * np.arange(1, self.k + 1)
        return np.stack([np.sin(angle), np.cos(angle)], axis=2).reshape(len(x), self.size)

    def _validate_range(self, x: np.ndarray) -> None:
        """Raise if a guessed period would be used to extrapolate to a value of `x`."""
        if self.fitted_range is None:
            return
        low, high = self.fitted_range
        tolerance = RANGE_TOLERANCE * (high - low)
        outside = x[(x < low - tolerance) | (x > high + tolerance)]
        if outside.size:
            raise ValueError(
                f"the value {outside[0]:.6g} is outside the range {low:.6g} to {high:.6g}, from "
                f"which the period {self.period:.6g} was guessed; fit the term with period= set to "
                "the length of one cycle (in days, for dates)"
            )

    def titles(self, label: str) -> list[str]:
        """The wave and its harmonic."""
        return [f"{label}[{wave} {j + 1}]" for j in range(self.k) for wave in ("sin", "cos")]
