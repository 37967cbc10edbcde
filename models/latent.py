"""Noise that is Gaussian only given a latent value for each row.

Under Student-t noise that value is a precision, and under censoring it is the unseen target. Every
method here takes θ as (T, hyperparameters) and residuals, the target less the curve, as (T, n).
"""

from __future__ import annotations

from dataclasses import replace
from math import inf
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from plumbfit.design.noise_design import NoiseDesign
from plumbfit.design.stats import Rows
from plumbfit.models.declaring import Declarations
from plumbfit.models.noise import Noise

FIRST_DOF = 6.0  # where a search begins
LEAST_CURVATURE = 1e-10  # of a censored row, relative to one that is seen


class Gaussian(NamedTuple):
    """Independent Gaussian rows that stand in for the real ones. Both are (T, n)."""

    precision: np.ndarray
    moved: np.ndarray | float = 0.0  # what is added to the target


class Latent(Noise):
    """`sd` is the scale of its density."""

    def log_density(self, theta: np.ndarray, rows: Rows, residuals: np.ndarray) -> np.ndarray:
        """(T, n): each row's log likelihood."""
        raise NotImplementedError

    def slopes(self, theta: np.ndarray, rows: Rows, residuals: np.ndarray) -> np.ndarray:
        """(T, hyperparameters): the gradient in θ of the rows' log likelihood."""
        raise NotImplementedError

    def near(self, theta: np.ndarray, rows: Rows, residuals: np.ndarray) -> Gaussian:
        """Gaussian rows with the same slope at this curve. Fitting them is a step to a mode."""
        raise NotImplementedError

    def draw_latent(
        self, theta: np.ndarray, rows: Rows, residuals: np.ndarray, rng: np.random.Generator
    ) -> Gaussian:
        """Draw the latent values from their exact conditional, and give the rows given those."""
        raise NotImplementedError

    def probability(self, theta: np.ndarray, rows: Rows, residuals: np.ndarray) -> np.ndarray:
        """(T, n): the distribution function. A censored row is placed at random in its tail."""
        raise NotImplementedError

    def quantile(self, theta: np.ndarray, p: np.ndarray) -> np.ndarray:
        """(T,): one quantile for each θ, at the scale one."""
        raise NotImplementedError

    def _chained(self, theta: np.ndarray, rows: Rows, by_log_sd: np.ndarray) -> np.ndarray:
        """The gradient in θ, from each row's slope in its own log sd."""
        slopes = np.zeros(theta.shape)
        slopes[:, self.sigma] = by_log_sd.sum(axis=1) / theta[:, self.sigma]
        if self.log_sd and rows.noise:
            slopes[:, self.log_sd.places] = by_log_sd @ rows.noise.U @ self.log_sd.basis
        return slopes


class Student(Latent):
    """ε = sd · t(ν), which is N(0, sd² / λ) with λ ~ Gamma(ν/2, ν/2)."""

    kind = "student"

    @classmethod
    def build(cls, typical: float, declare: Declarations, design: NoiseDesign | None) -> Self:
        """By default ν − 2 ~ Gamma(2, 0.1), so that a new observation has a finite sd."""
        assert design is not None
        if design.formula.dof is not None:
            if declare.has("nu"):
                raise ValueError("nu is given both in the noise and in priors")
            declare.give("nu", design.formula.dof)
        sigma = declare.sd("sigma", typical)
        return cls(sigma, (declare.number("nu", "ShiftedGamma(2, 0.1, 2)", FIRST_DOF, (0, inf)),))

    def _nu(self, theta: np.ndarray) -> np.ndarray:
        return theta[..., self.others[0], None]

    def variance(self, theta: np.ndarray, rows: Rows) -> np.ndarray:
        """It is infinite unless ν > 2."""
        nu = self._nu(theta)
        with np.errstate(divide="ignore"):
            return self.sd(theta, rows) ** 2 * nu / np.maximum(nu - 2, 0)

    def draw(self, theta: np.ndarray, rows: Rows, rng: np.random.Generator) -> np.ndarray:
        """Fresh noise."""
        sd = self.sd(theta, rows)
        return sd * rng.standard_t(self._nu(theta), sd.shape)

    def log_density(self, theta: np.ndarray, rows: Rows, residuals: np.ndarray) -> np.ndarray:
        """Student's."""
        nu, sd = self._nu(theta), self.sd(theta, rows)
        constant = -special.betaln(nu / 2, 0.5) - np.log(nu) / 2
        return constant - np.log(sd) - (nu + 1) / 2 * np.log1p((residuals / sd) ** 2 / nu)

    def slopes(self, theta: np.ndarray, rows: Rows, residuals: np.ndarray) -> np.ndarray:
        """In the sds and in ν."""
        nu = self._nu(theta)
        ratio = (residuals / self.sd(theta, rows)) ** 2 / nu
        by_log_sd = (nu + 1) * ratio / (1 + ratio) - 1
        slopes = self._chained(theta, rows, by_log_sd)
        nu = nu[:, 0]
        constant = len(rows) * (special.digamma((nu + 1) / 2) - special.digamma(nu / 2))
        by_nu = constant - np.log1p(ratio).sum(axis=1) + by_log_sd.sum(axis=1) / nu
        slopes[:, self.others[0]] = by_nu / 2
        return slopes

    def near(self, theta: np.ndarray, rows: Rows, residuals: np.ndarray) -> Gaussian:
        """λ at its conditional mean, as in the EM algorithm."""
        nu = self._nu(theta)
        return Gaussian((nu + 1) / (nu * self.sd(theta, rows) ** 2 + residuals**2))

    def draw_latent(
        self, theta: np.ndarray, rows: Rows, residuals: np.ndarray, rng: np.random.Generator
    ) -> Gaussian:
        """λ ~ Gamma((ν + 1) / 2, (ν + z²) / 2)."""
        shape = (self._nu(theta) + 1) / 2
        mean = self.near(theta, rows, residuals).precision
        return Gaussian(mean / shape * rng.standard_gamma(shape, mean.shape))

    def probability(self, theta: np.ndarray, rows: Rows, residuals: np.ndarray) -> np.ndarray:
        """Student's."""
        return special.stdtr(self._nu(theta), residuals / self.sd(theta, rows))

    def quantile(self, theta: np.ndarray, p: np.ndarray) -> np.ndarray:
        """Student's."""
        return special.stdtrit(self._nu(theta)[:, 0], p)


class Censored(Latent):
    """Gaussian noise, but a target at or past a limit is known only to lie there.

    For such a row, z is the curve's distance past the limit in sds, and the likelihood is Φ(z).
    """

    kind = "censored"

    def _standard(
        self, theta: np.ndarray, rows: Rows, residuals: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The sds, which rows are censored, their sides, and their z."""
        assert rows.noise is not None
        sd = self.sd(theta, rows)
        hidden = np.flatnonzero(rows.noise.side)
        side = rows.noise.side[hidden]
        return sd, hidden, side, -side * residuals[:, hidden] / sd[:, hidden]

    def log_density(self, theta: np.ndarray, rows: Rows, residuals: np.ndarray) -> np.ndarray:
        """The normal density, or the chance of lying past the limit."""
        sd, hidden, _, z = self._standard(theta, rows, residuals)
        density = -((residuals / sd) ** 2 + np.log(2 * np.pi)) / 2 - np.log(sd)
        density[:, hidden] = special.log_ndtr(z)
        return density

    def slopes(self, theta: np.ndarray, rows: Rows, residuals: np.ndarray) -> np.ndarray:
        """In the sds."""
        sd, hidden, _, z = self._standard(theta, rows, residuals)
        by_log_sd = (residuals / sd) ** 2 - 1
        by_log_sd[:, hidden] = -z * _mills(z)
        return self._chained(theta, rows, by_log_sd)

    def near(self, theta: np.ndarray, rows: Rows, residuals: np.ndarray) -> Gaussian:
        """With the same curvature too, as in Newton's method."""
        sd, hidden, side, z = self._standard(theta, rows, residuals)
        slope = _mills(z)
        curvature = np.clip(slope * (slope + z), LEAST_CURVATURE, 1)
        precision = sd**-2
        precision[:, hidden] *= curvature
        moved = np.zeros(sd.shape)
        moved[:, hidden] = side * sd[:, hidden] * (z + slope / curvature)
        return Gaussian(precision, moved)

    def draw_latent(
        self, theta: np.ndarray, rows: Rows, residuals: np.ndarray, rng: np.random.Generator
    ) -> Gaussian:
        """The true targets, from the normal's tail past each limit."""
        sd, hidden, side, z = self._standard(theta, rows, residuals)
        inward = special.ndtri_exp(special.log_ndtr(z) - rng.standard_exponential(z.shape))
        moved = np.zeros(sd.shape)
        moved[:, hidden] = side * sd[:, hidden] * (z - inward)
        return Gaussian(sd**-2, moved)

    def probability(self, theta: np.ndarray, rows: Rows, residuals: np.ndarray) -> np.ndarray:
        """The normal's."""
        sd, hidden, side, z = self._standard(theta, rows, residuals)
        below = special.ndtr(residuals / sd)
        ranks = z[0].argsort().argsort()  # so that the rows' order does not matter
        tail = special.ndtr(z) * np.random.default_rng(len(rows)).random(len(hidden))[ranks]
        below[:, hidden] = np.where(side < 0, tail, 1 - tail)
        return below

    def quantile(self, theta: np.ndarray, p: np.ndarray) -> np.ndarray:
        """The normal's. A new observation is the true value, whatever the limits."""
        return special.ndtri(p)


def _mills(z: np.ndarray) -> np.ndarray:
    """φ(z) / Φ(z)."""
    return np.sqrt(2 / np.pi) / special.erfcx(-z / np.sqrt(2))


def as_recorded(rows: Rows, t: np.ndarray) -> np.ndarray:
    """True targets (..., n) as they would be recorded: within any limits of censoring."""
    if rows.noise is None:
        return t
    return np.fmin(np.fmax(t, rows.noise.lower), rows.noise.upper)


def with_target(rows: Rows, t: np.ndarray) -> Rows:
    """The rows with these recorded targets, each censored if it is at a limit."""
    if rows.noise is None:
        return replace(rows, t=t)
    side = (t >= rows.noise.upper).astype(np.int8) - (t <= rows.noise.lower)
    return replace(rows, t=t, noise=replace(rows.noise, side=side))
