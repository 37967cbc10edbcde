"""Estimates by ml and reml, for a Spec whose plain weights are flat and whose θ is all tuned."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from plumbfit.design.stats import Rows
from plumbfit.inference.oracle.completion import complete_correlations
from plumbfit.inference.oracle.exact import check_resolution
from plumbfit.inference.oracle.information import undetermined
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.oracle.optimise import Optimum, maximise
from plumbfit.inference.oracle.patterned import Patterned
from plumbfit.inference.oracle.points import Points
from plumbfit.inference.oracle.posterior import Posterior, Tuning, maximised
from plumbfit.inference.oracle.route import Route

# Shares of the target's spread: a smaller σ is rounding error, and none is reported as smaller.
EXACT_FIT, LEAST_SIGMA = 1e-15, 1e-17
OWN_LEVERAGE = 1 - 1e-8  # a row with more has a coefficient to itself


def likelihood(route: Route, method: str, seed: int) -> Posterior:
    """The weights' distribution at the estimate of θ."""
    spec = route.spec
    optimum = estimate(route, method)
    value = route.evaluate(optimum.theta[None], maximised(method))[0]
    dof = np.inf
    if method == "reml" and spec.tuned == [spec.noise.sigma]:
        dof = route.stats.n - len(spec.flat)
    points = Points.equal(optimum.theta[None], float(value))
    return Posterior(route, method, points, seed, Tuning.of(route, optimum), dof=dof)


def estimate(route: Route, method: str) -> Optimum:
    """The θ of `ml` or `reml`."""
    spec, n = route.spec, route.stats.n
    if method == "reml" and n <= len(spec.flat) and spec.noise.sigma in spec.tuned:
        raise ValueError(
            f"{len(spec.flat)} weights fit {n} rows exactly, leaving reml no noise to estimate; "
            "use 'ml'"
        )
    if spec.tuned == [spec.noise.sigma]:
        return _least_squares(route, n - len(spec.flat) if method == "reml" else n)
    _check_levels(route)
    check_sd_levels(route)
    # A term that the others fit already is left out, which gives least squares' answer.
    idle = undetermined(route)
    base = spec.start
    base[idle] = 0
    which = [i for i in spec.tuned if i not in idle]
    optimum = complete_correlations(
        route, maximise(Objective(route, which, base, maximised(method)))
    )
    check_resolution(route, optimum.theta)
    return replace(optimum, boundary=(*optimum.boundary, *(spec.hypers[i].name for i in idle)))


def _least_squares(route: Route, dof: float) -> Optimum:
    """σ² is the residual sum of squares over the degrees of freedom."""
    spec = route.spec
    theta = spec.start
    theta[spec.noise.sigma] = spec.sigma.typical
    share = np.sqrt(route.at(theta[None]).misfit[0] / dof)
    theta[spec.noise.sigma] *= max(share, LEAST_SIGMA)
    return Optimum(theta, True, (spec.sigma.name,) if share < EXACT_FIT else ())


def _check_levels(route: Route) -> None:
    spec, n = route.spec, route.stats.n
    for varying, (levels, _) in zip(spec.varying, route.stats.shape, strict=True):
        if levels < 2 or (levels >= n and spec.noise.sigma in spec.tuned):
            raise ValueError(
                f"{varying.name} has {levels} level(s) in {n} rows, so the likelihood cannot tell "
                "its variance from the others; use method='nuts' or 'exact'"
            )


def check_sd_levels(route: Route) -> None:
    """Refuse to tune an sd that belongs to one row, whose likelihood grows without end."""
    spec = route.spec
    if not spec.noise.log_sd or not set(spec.noise.log_sd.places) <= set(spec.tuned):
        return
    assert isinstance(route, Patterned)
    U, counts = route.sums.patterns.U[:, 0], route.sums.patterns.rows
    orthonormal, _ = np.linalg.qr(U * np.sqrt(counts)[:, None])
    if (np.sum(orthonormal**2, axis=1) / counts).max() > OWN_LEVERAGE:
        raise ValueError(
            "a level of the noise's sd has one row, which cannot show its sd; merge that level "
            "with another, or fit with priors by method='nuts' or 'exact'"
        )


def refined(posterior: Posterior, design: Any, rows: Rows) -> Posterior:
    """Least squares after one step of iterative refinement, with residuals in extended precision.

    It wins back the last digits, which mapping from centred columns to raw powers loses.
    """
    spec = posterior.spec
    v = spec.written(posterior.mean).astype(np.longdouble)
    if design.change is not None:
        v = design.change @ v
    if design.target.column:
        t = rows.response.astype(np.longdouble)
    else:
        t = rows.t.astype(np.longdouble) + design.shift
    residuals = t - rows.known - rows.X @ v
    slope = spec.working.pull((residuals * rows.weight @ rows.X).astype(float))
    # The flat coordinates' columns are orthogonal, and of one length.
    squares = np.sum(spec.working.pull(posterior.stats.root[:, :-1]) ** 2) / len(spec.flat)
    origin = spec.written.origin + spec.written.linear(slope / squares)
    spec = replace(spec, written=replace(spec.written, origin=origin))
    return replace(posterior, route=posterior.route.under(spec))
