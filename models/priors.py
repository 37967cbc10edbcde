"""The families of priors, as plain records, so that exact fits never import JAX."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import expm1, inf, lgamma, log, pi, sqrt
from typing import Any

import numpy as np

# Far along the real line, a bounded value rounds to its bound. Its distance from the bound is then
# taken as this fraction of the bound, so that the log density stays finite.
MIN_RELATIVE_DISTANCE = 2.0**-53
NARROW_INTERVAL = 1e-5  # if the normal log density varies less over it, use the midpoint rule


def _half_student(x: Any, df: float, scale: float) -> Any:
    constant = log(2) + lgamma((df + 1) / 2) - lgamma(df / 2) - log(df * pi) / 2 - log(scale)
    return constant - (df + 1) * np.log(np.hypot(1, x / scale / sqrt(df)))


def _normal(x: Any, loc: float, scale: float) -> Any:
    return -(((x - loc) / scale) ** 2) / 2 - log(2 * pi) / 2 - log(scale)


def _truncated_normal(x: Any, loc: float, scale: float, low: float, high: float) -> Any:
    """Return the log density, normalized in the lower tail, where log Φ keeps its precision."""
    from scipy.special import log_ndtr

    a, b = (low - loc) / scale, (high - loc) / scale
    if (high - low) / scale * (1 + abs(a)) < NARROW_INTERVAL:
        return _normal(x, loc, scale) - _normal((low + high) / 2, loc, scale) - log(high - low)
    log_lower, log_upper = log_ndtr([-b, -a] if a + b > 0 else [a, b])
    return _normal(x, loc, scale) - log_upper - log(-expm1(log_lower - log_upper))


def _gamma(x: Any, a: float, rate: float) -> Any:
    return a * log(rate) - lgamma(a) + (a - 1) * np.log(x) - rate * x


def _shifted_gamma(x: Any, a: float, rate: float, low: float) -> Any:
    return _gamma(np.maximum(x - low, MIN_RELATIVE_DISTANCE * abs(low)), a, rate)


def _log_complement(x: Any) -> Any:
    """Return log(1 − x), which is finite where x has rounded to one."""
    return np.log1p(-np.minimum(x, 1 - MIN_RELATIVE_DISTANCE))


def _beta(x: Any, a: float, b: float) -> Any:
    constant = lgamma(a + b) - lgamma(a) - lgamma(b)
    return constant + (a - 1) * np.log(x) + (b - 1) * _log_complement(x)


def _lkj(r: Any, b: float) -> Any:
    """Under LKJ, each partial correlation is Beta(b, b) stretched over (−1, 1)."""
    return lgamma(2 * b) - 2 * lgamma(b) - (2 * b - 1) * log(2) + (b - 1) * _log_complement(r**2)


# For each family: its parameters, by NumPyro's names, and its log density.
FAMILIES: dict[str, tuple[tuple[str, ...], Callable[..., Any]]] = {
    "Gamma": (("concentration", "rate"), _gamma),
    "InverseGamma": (
        ("concentration", "rate"),
        lambda x, a, b: _gamma(1 / x, a, b) - 2 * np.log(x),
    ),
    "Exponential": (("rate",), lambda x, rate: log(rate) - rate * x),
    "Chi2": (("df",), lambda x, df: _gamma(x, df / 2, 0.5)),
    "Weibull": (
        ("scale", "concentration"),
        lambda x, s, k: log(k / s) + (k - 1) * np.log(x / s) - (x / s) ** k,
    ),
    "LogNormal": (("loc", "scale"), lambda x, m, s: _normal(np.log(x), m, s) - np.log(x)),
    "HalfNormal": (("scale",), lambda x, scale: log(2) + _normal(x, 0, scale)),
    "HalfCauchy": (("scale",), lambda x, scale: _half_student(x, 1, scale)),
    "HalfStudentT": (("df", "scale"), _half_student),
    "TruncatedNormal": (("loc", "scale", "low", "high"), _truncated_normal),
    "LeftTruncatedNormal": (("loc", "scale", "low", "high"), _truncated_normal),
    "Uniform": (("low", "high"), lambda x, low, high: 0 * x - log(high - low)),
    "LogUniform": (("low", "high"), lambda x, low, high: -np.log(x) - log(log(high) - log(low))),
    "ShiftedGamma": (("concentration", "rate", "low"), _shifted_gamma),
    "Beta": (("concentration1", "concentration0"), _beta),
    "Normal": (("loc", "scale"), _normal),
    "LKJ": (("concentration",), _lkj),
    "flat": ((), lambda x: 0 * x),
}

MIXTURES = ("StudentT", "Cauchy", "Laplace")  # priors of weights, beside the normal


@dataclass(frozen=True)
class Prior:
    """How a scalar hyperparameter is set: one of FAMILIES, "fixed" at a value, or "evidence"."""

    family: str
    parameters: tuple[float, ...] = ()

    @property
    def sampled(self) -> bool:
        """Whether the hyperparameter has a distribution, and not one value."""
        return self.family in FAMILIES

    @property
    def bounds(self) -> tuple[float, ...]:
        """The least and greatest value, where the family sets them."""
        if self.sampled and "high" in FAMILIES[self.family][0]:
            return self.parameters[-2:]
        if self.family == "ShiftedGamma":
            return self.parameters[-1], inf
        return {"Beta": (0.0, 1.0), "Normal": (-inf, inf)}.get(self.family, ())

    @property
    def has_mean(self) -> bool:
        """Whether the distribution's mean is finite."""
        if self.family in ("HalfStudentT", "InverseGamma"):
            return self.parameters[0] > 1
        return self.family not in ("HalfCauchy", "flat")

    def log_density(self, x: np.ndarray) -> np.ndarray:
        """The log density at x."""
        return FAMILIES[self.family][1](x, *self.parameters)

    def __str__(self) -> str:
        if self.family == "fixed":
            return f"= {figure(self.parameters[0])}"
        if self.family == "evidence":
            return "at the maximum of the evidence"
        if self.family == "flat":
            return "~ flat"
        arguments = [figure(parameter) for parameter in self.parameters]
        if self.family.endswith("TruncatedNormal"):
            loc, scale, low, high = arguments
            upper = "" if high == "inf" else f", high={high}"
            return f"~ TruncatedNormal({loc}, {scale}, low={low}{upper})"
        return f"~ {self.family}({', '.join(arguments)})"


@dataclass(frozen=True, eq=False)
class Normal:
    """A user's Gaussian prior on some weights, or a scale mixture of such."""

    loc: Any
    scale: Any  # sds or, if `joint`, the Cholesky factor of a covariance matrix
    joint: bool = False
    family: str = "Normal"  # or one of MIXTURES
    df: float = inf  # of a StudentT


def figure(x: float) -> str:
    """A number as it was typed, if it is short, and otherwise to four digits."""
    typed = f"{x + 0.0:.8g}"
    return typed if abs(float(typed) - x) <= 1e-14 * abs(x) else f"{x:.4g}"
