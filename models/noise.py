"""The noise: how far each row's target falls from the curve.

A `Noise` is Gaussian given θ and independent between rows, ε[i] ~ N(0, sd[i]²). `correlated.py` and
`latent.py` build the other kinds on it, and `noises.py` lists them all.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from plumbfit.design.noise_design import NoiseDesign
from plumbfit.design.series import Patterns
from plumbfit.design.stats import Rows, Stats
from plumbfit.models.declaring import Declarations
from plumbfit.models.hypers import Hyper
from plumbfit.models.log_sd import LogSd
from plumbfit.models.priors import Prior
from plumbfit.models.varying import Varying


@dataclass(frozen=True, eq=False)
class Noise:
    """The noise's hyperparameters, and all that follows from its sd at each row.

    A subclass adds no field, which is how it is saved without any code of its own. Every method
    takes θ as (..., hyperparameters).
    """

    kind: ClassVar[str]  # its name in noise= and in saved files

    sigma: int  # the place in θ of σ
    others: tuple[int, ...] = ()  # the places of any further hyperparameters
    labels: tuple[str, ...] = ()  # any text that it must remember
    log_sd: LogSd | None = None  # from a term sd(...)

    @classmethod
    def build(cls, typical: float, declare: Declarations, design: NoiseDesign | None) -> Self:
        """The noise, with its hyperparameters declared. `typical` is of the order of σ."""
        return cls(declare.sd("sigma", typical))

    @property
    def scales(self) -> tuple[int, ...]:
        """The hyperparameters that, if all are doubled, double every row's sd."""
        return (self.sigma,)

    @property
    def hypers(self) -> tuple[int, ...]:
        """The places of all its hyperparameters."""
        return (self.sigma, *self.others, *(self.log_sd.places if self.log_sd else ()))

    @property
    def covariances(self) -> tuple[Varying, ...]:
        """Any of its sds and correlations that are arranged as a factor's effects are."""
        return ()

    @property
    def transformed(self) -> tuple[int, ...]:
        """The hyperparameters that `as_written` changes."""
        return (self.sigma, *self.log_sd.places) if self.log_sd and self.log_sd.is_centred else ()

    def as_written(self, theta: np.ndarray) -> np.ndarray:
        """θ (points, hyperparameters), with its own as they are reported."""
        if not self.log_sd or not self.log_sd.is_centred:
            return theta
        return self.log_sd.mapped(theta, self.sigma, self.log_sd.written)

    def from_written(self, written: np.ndarray) -> np.ndarray:
        """The inverse of `as_written`."""
        if not self.log_sd or not self.log_sd.is_centred:
            return written
        return self.log_sd.mapped(written, self.sigma, np.linalg.inv(self.log_sd.written))

    def remarks(self) -> list[str]:
        """What `print(model)` must say for its priors to be read rightly."""
        if self.log_sd and self.log_sd.is_centred:
            return ["has the prior of sigma at the mean of the data"]
        return []

    def sd(self, theta: Any, rows: Rows) -> Any:
        """(..., n): each row's sd. A subclass's is called with NumPy's θ and with JAX's."""
        assert rows.noise is not None
        return self.unweighted_sd(theta, rows.noise.U, rows.noise.time) / np.sqrt(rows.weight)

    def unweighted_sd(self, theta: np.ndarray, U: np.ndarray, at: np.ndarray) -> np.ndarray:
        """(..., n), or (..., 1) if all are alike: the sds of rows of precision weight one."""
        sigma = theta[..., self.sigma, None]
        return sigma * np.exp(self.log_sd(theta, U)) if self.log_sd else sigma

    def innovations(self, theta: np.ndarray, patterns: Patterns) -> tuple[np.ndarray, np.ndarray]:
        """What is new in a row's noise, given its predecessors', all in units of their sds.

        That is b · (the row's, then the predecessors'). Return b (..., p, K), which begins with
        one, and the variance (..., p).
        """
        ones = np.ones((*theta.shape[:-1], len(patterns.rows)))
        return ones[..., None], ones

    def variance(self, theta: np.ndarray, rows: Rows) -> np.ndarray:
        """(..., n): the variance of a new observation at each row, about the curve."""
        return self.sd(theta, rows) ** 2

    def draw(self, theta: np.ndarray, rows: Rows, rng: np.random.Generator) -> np.ndarray:
        """(..., n): fresh noise for each row, at each θ."""
        sd = self.sd(theta, rows)
        return sd * rng.standard_normal(sd.shape)

    def whiten(self, theta: np.ndarray, rows: Rows, values: np.ndarray) -> np.ndarray:
        """Values (..., n, k) at the rows, in units in which the noise is N(0, I)."""
        return values / self.sd(theta, rows)[..., None]

    def squares(self, theta: np.ndarray, rows: Rows, residuals: np.ndarray) -> np.ndarray:
        """(...): the sum of squares of residuals (..., n), once whitened."""
        return np.sum(self.whiten(theta, rows, residuals[..., None]) ** 2, axis=(-2, -1))

    def own_variance(self, theta: np.ndarray, rows: Rows) -> np.ndarray:
        """(..., n): that of each row's noise, given its predecessors'."""
        return self.variance(theta, rows)

    def log_det(self, theta: np.ndarray, rows: Rows) -> np.ndarray:
        """(...): the log determinant of the noise's covariance matrix."""
        return np.log(self.own_variance(theta, rows)).sum(axis=-1)


class Independent(Noise):
    """The variance σ² / weight. Since θ scales all rows alike, their sums can stand for them."""

    kind = "independent"

    def sd(self, theta: Any, rows: Rows) -> Any:
        """σ over the root of the row's precision weight."""
        return theta[..., self.sigma, None] / np.sqrt(rows.weight)

    def squares(self, theta: np.ndarray, rows: Rows, residuals: np.ndarray) -> np.ndarray:
        """As for any noise, in fewer passes over the rows."""
        return residuals**2 @ rows.weight / theta[..., self.sigma] ** 2

    def log_det_from_sums(self, theta: np.ndarray, stats: Stats) -> np.ndarray:
        """`log_det`, without the rows."""
        return stats.n * np.log(theta[..., self.sigma] ** 2) - stats.log_weight


class Known(Independent):
    """Standard errors that come with the data. They are the rows' weights, and σ is held at one."""

    kind = "known"

    @classmethod
    def build(cls, typical: float, declare: Declarations, design: NoiseDesign | None) -> Self:
        """There is nothing to estimate."""
        if declare.has("beta", "sigma"):
            raise ValueError("with se= the noise is known: there is no beta or sigma to set")
        return cls(declare.add(Hyper("sigma", "sd", Prior("fixed", (1.0,)))))


class Unequal(Noise):
    """An sd that follows the terms of sd(...), and nothing more."""

    kind = "sd"
