"""Plots of a fit, as `fit.plot(kind, **options)`. Each returns a Matplotlib figure.

The fit
    curve      data, mean, both bands and posterior curves along one predictor
               x, by, at, limits, points, curves, prob, scale, legend, data, ax
    terms      adjusted means along each predictor, or each pair that interacts: only, prob, data
    means      the same along one, as by visit and arm: x, by, at, over, prob, scale, data, ax
    slopes     their derivative: x, by, at, limits, prob, scale, data, ax
    subjects   a panel for each group, with its rows and curve: group, x, only, prob, scale, data
    forecast   the last rows, and those to come: new or horizon, x, prob, scale, data
    importance the predictors that move the curve most, in the target's units: prob, ax
    weights    the weights' intervals: only, prob, ax
    effects    a factor's group effects: group, prob
The sampler; the first four take another sampler's `draws` and `names`, as `Model.verify` does
    marginals  draws against each exact marginal: only
    pairs      draws within the exact contours: only
    hyper      the exact posterior of two hyperparameters, with any draws: only, ax
    ecdf       sampled less exact distribution function, with simultaneous bands: only
    trace      ArviZ's traces: only
The model
    evidence   the log evidence over two hyperparameters, with its maximum: only, ax
    check      residuals, LOO-PIT and the posterior predictive check: data

`only` names the terms, levels, weights or hyperparameters to show. The default kind is "curve" for
one numeric predictor, "terms" for several, "importance" for many, "effects" for groups alone, and
otherwise "weights". An `x` that is a category asks for "means".
`ranks` draws a calibration, and `orders` a sweep over polynomial order.

Figures are not registered with pyplot. A notebook shows one that ends a cell; elsewhere call its
`savefig` or `show`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any

from matplotlib.figure import Figure

from plumbfit.analysis.grids import Population
from plumbfit.analysis.result import Result
from plumbfit.design.design import Design
from plumbfit.plots import adjusted, check, curve, evidence, forests, sampler, subjects, terms
from plumbfit.plots.calibration import ranks
from plumbfit.plots.canvas import MOST_PANELS
from plumbfit.plots.polynomials import order_table, orders
from plumbfit.plots.predictors import Predictors

__all__ = ["order_table", "orders", "plot", "ranks"]

KINDS: dict[str, Callable[..., Figure]] = {
    "curve": curve.curve,
    "terms": terms.terms,
    "means": adjusted.means,
    "slopes": adjusted.slopes,
    "subjects": subjects.subjects,
    "forecast": subjects.forecast,
    "importance": forests.importance,
    "weights": forests.weights,
    "effects": forests.effects,
    "marginals": sampler.marginals,
    "pairs": sampler.pairs,
    "hyper": sampler.hyper,
    "ecdf": sampler.ecdf,
    "trace": sampler.trace,
    "evidence": evidence.evidence,
    "check": check.check,
}
CURVE_OPTIONS = {"x", "by", "at", "limits", "curves"}  # any of these asks for a curve


def plot(result: Result, kind: str | None = None, **options: Any) -> Figure:
    """Draw one of the kinds that this module's docstring lists."""
    if kind is None:
        kind = default_kind(result, options)
    if kind == "curve" and _is_category(result, options.get("x")):
        kind = "means"
    if not isinstance(kind, str) or kind not in KINDS:
        raise ValueError(f"no plot is named {kind!r}; use one of {', '.join(KINDS)}")
    draw = KINDS[kind]
    known = list(signature(draw).parameters)[1:]
    if unknown := [name for name in options if name not in known]:
        raise ValueError(f"a {kind!r} plot has no option {unknown[0]!r}; use {', '.join(known)}")
    return draw(result, **options)


def default_kind(result: Result, options: Mapping[str, Any]) -> str:
    """The kind that suits the model and these options best."""
    design = result.design
    if options.keys() & {"new", "horizon"}:
        return "forecast"
    if options.keys() & CURVE_OPTIONS:
        return "curve"
    if not isinstance(design, Design):
        return "weights"
    if not design.formula.predictors:
        return "effects" if design.factors else "weights"
    if len(Population(result.problem).names) > MOST_PANELS and result.problem.stats.n > 1:
        return "importance"
    try:
        predictors = Predictors.of(result, options.get("data"))
    except ValueError:  # a fit without rows may not know its predictors' ranges
        if "data" in options:
            raise
        return "weights" if design.names else "effects"
    if len(predictors.numeric) == 1 and len(predictors.categories) <= 1:
        return "curve"
    return "terms" if any(term.atoms for term in design.terms.terms) else "effects"


def _is_category(result: Result, x: Any) -> bool:
    if not isinstance(result.design, Design) or not isinstance(x, str):
        return False
    return x.removeprefix("C(").removesuffix(")") in Population(result.problem).categories
