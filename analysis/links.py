"""Answers in the response's own units, where the target is an invertible function of it."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import factorial
from typing import Any

import numpy as np
from numpy.polynomial.hermite_e import hermegauss, hermevander
from scipy.special import ndtr

from plumbfit.analysis.inversion import MonotoneInverse
from plumbfit.analysis.mixture import Mixture
from plumbfit.analysis.problem import Problem
from plumbfit.design.derivatives import differentiate_expression
from plumbfit.design.expressions import LEARNT, Expr, numeric
from plumbfit.warning_scope import emit_warning

LOG_OF_BASE = {"log": 1, "log1p": 1, "log2": np.log(2), "log10": np.log(10)}
NODE_COUNT = 16  # of Gauss-Hermite quadrature
MAX_POLE_PROBABILITY = 1e-3  # of a target beyond a pole of the inverse, for moments to be reported
POLE_MARGIN = 0.5  # in sds; within this distance of a pole, a target is clipped for its moments
POLE_REACHED = (
    "on the response's scale some means and sds are NaN, because the target's distribution reaches "
    "values at which the response is infinite; read the intervals"
)


@dataclass(frozen=True)
class ElementaryLink:
    """The target is outer_scale · function(inner_scale · y + inner_shift) + outer_shift.

    The response's moments under a Gaussian target have closed forms.
    """

    function: str = "identity"  # or "log" or "sqrt"
    outer_scale: float = 1.0
    outer_shift: float = 0.0
    inner_scale: float = 1.0  # 1 for the identity, whose inner_shift is 0
    inner_shift: float = 0.0
    finite_range = (-np.inf, np.inf)  # the targets at which the response is finite

    @property
    def is_affine(self) -> bool:
        """Whether the response is a linear function of the target, plus a constant."""
        return self.function == "identity"

    @property
    def gives_ratios(self) -> bool:
        """Whether a difference of targets determines a ratio of responses."""
        return self.function == "log" and not self.inner_shift

    def invert_target(self, t: np.ndarray) -> np.ndarray:
        """Return the response at the targets `t`."""
        u = (t - self.outer_shift) / self.outer_scale
        if not self.is_affine:
            u = np.exp(u) if self.function == "log" else np.maximum(u, 0) ** 2
        return (u - self.inner_shift) / self.inner_scale

    def differentiate_inverse(self, t: np.ndarray) -> np.ndarray:
        """Return the derivative of `invert_target` at `t`."""
        u = (t - self.outer_shift) / self.outer_scale
        slope = np.ones_like(u)
        if not self.is_affine:
            slope = np.exp(u) if self.function == "log" else 2 * np.maximum(u, 0)
        return slope / (self.outer_scale * self.inner_scale)

    def compute_moments(self, m: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the response's mean and variance, where the target is N(m, v)."""
        m, v = (m - self.outer_shift) / self.outer_scale, v / self.outer_scale**2
        if self.function == "sqrt":
            m, v = m**2 + v, 4 * m**2 * v + 2 * v**2
        elif self.function == "log":
            m = np.exp(m + v / 2)
            v = m**2 * np.expm1(v)
        return (m - self.inner_shift) / self.inner_scale, v / self.inner_scale**2

    def decompose_variance(
        self, m: np.ndarray, between: np.ndarray, within: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the target m + u + e, return the response's mean, variance and Var(E[y | u]).

        The terms u and e are independent normals with the variances `between` and `within`.
        """
        # Averaging over e shifts a log by half its variance, and adds a constant to a square.
        shift = within / (2 * self.outer_scale) if self.function == "log" else 0.0
        return *self.compute_moments(m, between + within), self.compute_moments(m + shift, between)[
            1
        ]


@dataclass(frozen=True, eq=False)
class NumericLink:
    """Any other monotone target. Its methods are those of `ElementaryLink`, by quadrature."""

    target: Expr
    inverse: MonotoneInverse
    is_affine = False
    gives_ratios = False

    @property
    def finite_range(self) -> tuple[float, float]:
        """The targets between which the response is finite, as (0, ∞) for 1 / y."""
        low, high = np.isinf(self.inverse.limits)
        values = self.inverse.values
        return values[0] if low else -np.inf, values[-1] if high else np.inf

    def invert_target(self, t: np.ndarray) -> np.ndarray:
        """Return the response at the targets `t`, or its limit where `t` is unattainable."""
        return self.inverse.solve_inverse(np.asarray(t, float))

    def differentiate_inverse(self, t: np.ndarray) -> np.ndarray:
        """Return the derivative of `invert_target` at `t`."""
        [name] = self.target.columns
        slope = differentiate_expression(
            self.target, {name: self.invert_target(t).ravel()}, name, {}
        ).reshape(t.shape)
        is_unattainable = (t <= self.inverse.values[0]) | (t >= self.inverse.values[-1])
        with np.errstate(divide="ignore"):
            return np.where(
                is_unattainable, np.where(np.isinf(self.invert_target(t)), np.nan, 0), 1 / slope
            )

    def compute_moments(self, m: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the response's mean and variance, where the target is N(m, v)."""
        if not v.any():
            return self.invert_target(m), v
        center = self.invert_target(_clip_to_range(self, m, np.sqrt(v)))
        first = second = np.zeros(center.shape)
        for probability, t in self._generate_nodes(m, v):
            deviation = self.invert_target(t) - center
            first, second = first + probability * deviation, second + probability * deviation**2
        return center + first, np.maximum(second - first**2, 0)

    def decompose_variance(
        self, m: np.ndarray, between: np.ndarray, within: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the target m + u + e, return the response's mean, variance and Var(E[y | u]).

        With the response's normalized Hermite coefficients cₖ, the variance is Σ cₖ² over k ≥ 1. By
        Mehler's formula the last result is Σ ρᵏ cₖ², where ρ = between / (between + within).
        """
        nodes, probabilities = _get_quadrature()
        norms = np.sqrt([float(factorial(k)) for k in range(NODE_COUNT)])
        projection = (hermevander(nodes, NODE_COUNT - 1) / norms).T * probabilities
        variance = between + within
        responses = [
            self.inverse.interpolate_inverse(t) for _, t in self._generate_nodes(m, variance)
        ]
        mean, *coefficients = np.tensordot(projection, responses, 1)
        explained = np.zeros(mean.shape)
        for coefficient in reversed(coefficients):  # Horner's rule in ρ
            explained = (explained + coefficient**2) * (between / variance)
        return mean, np.sum(np.square(coefficients), axis=0), explained

    def _generate_nodes(self, m: np.ndarray, v: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
        """Yield each quadrature node's probability and its targets under N(m, v)."""
        sd = np.sqrt(v)
        for node, probability in zip(*_get_quadrature(), strict=True):
            yield probability, _clip_to_range(self, m + node * sd, sd)


Link = ElementaryLink | NumericLink


def _get_quadrature() -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and probabilities that integrate against a standard normal."""
    nodes, weights = hermegauss(NODE_COUNT)
    return nodes, weights / weights.sum()


def _clip_to_range(link: Link, t: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Keep the targets `t` at least POLE_MARGIN times `sd` inside the link's finite range."""
    low, high = link.finite_range
    margin = np.minimum(POLE_MARGIN * sd, (high - low) / 4)
    return np.clip(t, low + margin, high - margin)


def compute_pole_probability(link: Link, m: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Return the probability that a target N(m, v) lies where the response is infinite."""
    low, high = link.finite_range
    sd = np.sqrt(np.maximum(v, np.finfo(float).tiny))
    with np.errstate(over="ignore"):
        return ndtr((low - m) / sd) + ndtr((m - high) / sd)


def resolve_link(problem: Problem, scale: str) -> Link | None:
    """Return the transformation that must be inverted to answer on `scale`, if there is one."""
    if scale not in ("model", "response"):
        raise ValueError(f"scale must be 'model' or 'response', not {scale!r}")
    target = problem.design.target
    if scale == "model" or target.column:
        return None
    if len(target.columns) > 1:
        raise ValueError(
            f"scale='response' inverts a function of one column, and {target.text} reads "
            f"{len(target.columns)}; use scale='model', or move the other columns to an offset()"
        )
    return match_elementary_link(target) or _build_numeric_link(problem)


def match_elementary_link(target: Expr) -> ElementaryLink | None:
    """Return the target as an `ElementaryLink`, or None if it does not have that form."""
    if target.column:
        return ElementaryLink()
    step = _split_outer_step(target)
    link = step and match_elementary_link(step[0])
    if not step or not link:
        return None
    _, function, scale, shift = step
    if function != "identity":
        if not link.is_affine:
            return None
        inner_shift = link.outer_shift + (target.function == "log1p")
        link = ElementaryLink(function, inner_scale=link.outer_scale, inner_shift=inner_shift)
    outer_scale, outer_shift = scale * link.outer_scale, scale * link.outer_shift + shift
    return replace(link, outer_scale=outer_scale, outer_shift=outer_shift)


def _split_outer_step(target: Expr) -> tuple[Expr, str, float, float] | None:
    """Write the target as scale · function(argument) + shift, and return those four parts."""
    name = target.function
    match target.tree:
        case ast.Call() if name in LOG_OF_BASE:
            return target.argument, "log", 1 / LOG_OF_BASE[name], 0.0
        case ast.Call() if name in ("sqrt", "I"):
            return target.argument, "sqrt" if name == "sqrt" else "identity", 1.0, 0.0
        case ast.Call() if name in LEARNT:
            origin, unit = target.learnt[target.text]
            return target.argument, "identity", 1 / unit, -origin / unit
        case ast.UnaryOp(ast.USub(), operand):
            return Expr(operand, target.learnt), "identity", -1.0, 0.0
        case ast.BinOp(left, op, right):
            first, second = Expr(left, target.learnt), Expr(right, target.learnt)
            if first.columns and second.columns:
                return None
            argument, constant = (first, second({})) if first.columns else (second, first({}))
            match op:
                case ast.Add():
                    return argument, "identity", 1.0, constant
                case ast.Sub():
                    sign = 1.0 if first.columns else -1.0
                    return argument, "identity", sign, -sign * constant
                case ast.Mult() if constant:
                    return argument, "identity", constant, 0.0
                case ast.Div() if first.columns:
                    return argument, "identity", 1 / constant, 0.0
    return None


def _build_numeric_link(problem: Problem) -> NumericLink:
    """Invert the target on the monotone branch that holds the fitted responses."""
    target = problem.design.target
    [name] = target.columns
    if problem.source is not None:
        responses = np.concatenate([rows.response for rows in problem.chunks()])
        center, sd = responses.mean(), responses.std()
    elif typical := problem.design.typical.get(name):
        center, sd = typical.mean, typical.variance**0.5
        responses = np.array([center])
    else:
        raise ValueError(
            f"scale='response' needs values of {name} to invert {target.text}, and this fit has no "
            "rows; fit the model again"
        )
    scale = sd or abs(center) or 1.0
    slopes = differentiate_expression(target, {name: responses}, name, {})
    if np.count_nonzero(slopes) > len(slopes) / 2:
        inverse = MonotoneInverse.from_function(
            lambda y: numeric(target({name: y}), name), center, scale
        )
        if np.allclose(
            inverse.solve_inverse(target({name: responses})), responses, atol=1e-6 * scale
        ):
            return NumericLink(target, inverse)
    raise ValueError(
        f"scale='response' cannot invert {target.text}, which is not strictly monotone over the "
        f"fitted values of {name}; use scale='model'"
    )


def name_on_scale(target: Expr, link: Link | None) -> str:
    """What is answered about: the response if a link is undone, and else the target."""
    return target.columns[0] if link else target.text


def undone(t: np.ndarray, link: Link | None) -> np.ndarray:
    """The response at these values of the target."""
    return link.invert_target(t) if link else t


def invert_interval(ends: Iterable[np.ndarray], link: Link | None) -> list[np.ndarray]:
    """Return the lower and upper response of a target's interval. A decreasing link swaps them."""
    first, second = (undone(end, link) for end in ends)
    return [np.minimum(first, second), np.maximum(first, second)] if link else [first, second]


def described(
    mixture: Mixture, tails: tuple[float, float], link: Link | None = None
) -> list[np.ndarray]:
    """The mean, the sd and the two ends of the interval, with the link undone."""
    return [*moments(mixture, link), *invert_interval(map(mixture.quantile, tails), link)]


def moments(mixture: Mixture, link: Link | None) -> list[np.ndarray]:
    """The mean and the sd, with the link undone. They are NaN if a pole is within reach."""
    if not link:
        return [mixture.mean, mixture.sd]
    weight, means, variances = mixture.weight, mixture.means, mixture.variances
    is_undefined = np.zeros(means.shape[1], bool)
    if np.isfinite(link.finite_range).any():
        is_undefined = (
            weight @ compute_pole_probability(link, means, variances) > MAX_POLE_PROBABILITY
        )
        means = _clip_to_range(link, means, mixture.sd)
    if is_undefined.any():
        emit_warning(POLE_REACHED, stacklevel=2)
    response = Mixture(weight, *link.compute_moments(means, variances))
    return [np.where(is_undefined, np.nan, moment) for moment in (response.mean, response.sd)]


def log_jacobian(target: Expr, batches: Iterable[Any]) -> np.ndarray:
    """log |d target / d response| at each row. It is NaN if the target both rises and falls."""
    slope = np.concatenate([_differentiate_target(target, batch) for batch in batches])
    if (slope > 0).any() and (slope < 0).any():
        return np.full(len(slope), np.nan)
    with np.errstate(divide="ignore"):
        return np.log(abs(slope))


def _differentiate_target(target: Expr, batch: Any) -> np.ndarray:
    if target.column:  # a matrix model's batch has no named columns
        return np.ones(len(batch))
    return differentiate_expression(target, batch.columns, target.columns[0], batch.dtypes)


def tails(prob: float) -> tuple[float, float]:
    """The probabilities below the two ends of a central interval."""
    if not isinstance(prob, float | np.floating) or not 0 < prob < 1:
        raise ValueError(f"prob must be between 0 and 1, not {prob!r}")
    return (1 - prob) / 2, (1 + prob) / 2
