"""The exact posterior, with each hyperparameter fixed, tuned or integrated out."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from plumbfit.inference.oracle import relevance
from plumbfit.inference.oracle.climbing import Peak
from plumbfit.inference.oracle.completion import complete_correlations
from plumbfit.inference.oracle.conditional import Conditional
from plumbfit.inference.oracle.importance import importance
from plumbfit.inference.oracle.length_slices import slice_by_length
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.oracle.optimise import Optimum, maximise, peaks, rough_peak
from plumbfit.inference.oracle.points import Points, prior_theta
from plumbfit.inference.oracle.posterior import Posterior, Tuning
from plumbfit.inference.oracle.quadrature import MAX_QUADRATURE, RidgeError, quadrature
from plumbfit.inference.oracle.route import Route
from plumbfit.models.blocks import LOCAL_SD, local_scales
from plumbfit.progress import stage

CELLS_PER_AXIS = 20  # about, in a first grid
QUADRATURE_SECONDS = 1.2  # if that grid would take longer, a check uses importance sampling
MOST_ROUNDS = 10  # of integrating some hyperparameters and tuning the others in turn
SETTLED = 1e-4  # the relative change in θ at which those rounds end
NEGLIGIBLE = 1e-7  # of the heaviest point
PRIOR_DRAWS = 10_000
WIDEST_PRIOR = 30  # in η; a grid cannot cover a wider one
LEAST_WITHIN = 1e-11  # the share of the residual squares that noise within groups needs to be seen


@dataclass(frozen=True, eq=False)
class Oracle:
    """The exact posterior of θ: what fits are made of, and what draws are held to."""

    route: Route
    points: Points
    peak: Peak  # over the hyperparameters with priors
    theta: np.ndarray  # θ there
    tuning: Tuning | None

    @classmethod
    def of(cls, route: Route, draws: int | None = None) -> Oracle:
        """To judge so many `draws`, importance sampling may stand in for quadrature."""
        spec = route.spec
        base, tuning = spec.start, None
        if spec.tuned:
            if not spec.has_marginals:
                raise ValueError(
                    "with a horseshoe there is no exact evidence to maximise; give "
                    f"{spec.hypers[spec.tuned[0]].name} a prior or a value"
                )
            optimum = tune(route, draws)
            base, tuning = optimum.theta, Tuning.of(route, optimum)
        objective = Objective(route, spec.free, base)
        found = peaks(objective) if spec.has_marginals else [_ridge_peak(objective)]
        if not np.isfinite(found[0].value):
            raise ValueError("the evidence overflows float64; rescale the data or the priors")
        theta = objective.theta(found[0].eta[None])
        check_resolution(route, theta[0])
        if not spec.has_marginals:
            points = replace(Points.equal(theta), effective=0)
        elif spec.free:
            points = _integrate(objective, found, draws)
        else:
            points = Points.equal(theta, found[0].value)
        return cls(route, points, found[0], theta[0], tuning)

    @property
    def at_peak(self) -> Conditional:
        """The weights' posterior at the peak."""
        return self.route.at(self.theta[None])


def _ridge_peak(objective: Objective) -> Peak:
    """The peak with a horseshoe's local scales at one. Free, they would fit the noise."""
    spec = objective.route.spec
    leading = np.flatnonzero(~np.isin(objective.which, local_scales(spec.blocks)))
    peak = rough_peak(replace(objective, which=[objective.which[k] for k in leading]))
    eta, curvature = objective.centre.copy(), np.eye(len(objective.which)) / LOCAL_SD**2
    eta[leading] = peak.eta
    curvature[np.ix_(leading, leading)] = peak.curvature
    return replace(peak, eta=eta, curvature=curvature)


def exact(route: Route, seed: int) -> Posterior:
    """The posterior by quadrature, with no sampling."""
    spec = route.spec
    if len(spec.free) > MAX_QUADRATURE:
        names = ", ".join(spec.hypers[i].name for i in spec.free[:8])
        raise ValueError(
            f"'exact' integrates up to {MAX_QUADRATURE} hyperparameters, and {len(spec.free)} have "
            f"priors ({names}); use method='nuts', or hyper='evidence'"
        )
    oracle = Oracle.of(route)
    return Posterior(route, "exact", oracle.points, seed, oracle.tuning)


def before_rows(route: Route) -> Posterior:
    """The prior. Hyperparameters too many or too diffuse for a grid are drawn instead."""
    spec = route.spec
    if not spec.free:
        return exact(route, 0)
    theta = prior_theta(spec, spec.start, PRIOR_DRAWS, np.random.default_rng(0))
    width = np.ptp(spec.eta(theta, spec.free), axis=0).max()
    if len(spec.free) > MAX_QUADRATURE or width > WIDEST_PRIOR:
        return Posterior(route, "exact", Points.equal(theta, 0.0))
    return exact(route, 0)


@stage("integrating")
def _integrate(objective: Objective, found: list[Peak], draws: int | None) -> Points:
    on_grid = replace(objective, route=slice_by_length(objective.route))
    if draws is None:
        return quadrature(on_grid, found)
    d = len(objective.which)
    affordable = on_grid.route.evaluations_in(QUADRATURE_SECONDS)
    if d <= MAX_QUADRATURE and CELLS_PER_AXIS**d < affordable:
        with suppress(RidgeError):
            return quadrature(on_grid, found)
    return importance(objective, found, effective=draws)


def tune(route: Route, draws: int | None) -> Optimum:
    """Maximise the evidence, with any hyperparameters that have priors integrated out."""
    return complete_correlations(route, _maximize_marginal_likelihood(route, draws))


def _maximize_marginal_likelihood(route: Route, draws: int | None) -> Optimum:
    spec = route.spec
    if not spec.free:
        return relevance.tuned(route)
    joint = Objective.of(route, sorted(spec.tuned + spec.free))
    theta = joint.theta(peaks(joint)[0].eta[None])[0]
    for _ in range(MOST_ROUNDS):
        inner = Objective(route, spec.free, theta)
        points = _integrate(inner, peaks(inner), draws)
        marginal = _Integrated(route, spec.tuned, theta, points=points)
        optimum = maximise(marginal, start=spec.eta(theta, spec.tuned))
        if np.allclose(theta, optimum.theta, rtol=SETTLED, atol=0):
            return optimum
        theta = optimum.theta
    return replace(optimum, converged=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Integrated(Objective):
    """The evidence as a sum over points of the other hyperparameters, reweighted."""

    points: Points

    @cached_property
    def closed(self) -> np.ndarray:
        """None: the slope at one point of the others is not that of the sum."""
        return np.zeros(len(self.which), bool)

    @cached_property
    def _rule(self) -> tuple[np.ndarray, np.ndarray]:
        """The points that matter, and the log of what multiplies the evidence at each."""
        kept = self.points.weight > NEGLIGIBLE * self.points.weight.max()
        theta = self.points.theta[kept]
        return theta, np.log(self.points.weight[kept]) - self.route.evaluate(theta)

    def with_misfit(self, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values. A sum has no one misfit."""
        theta, log_weight = self._rule
        moved = np.tile(theta, (len(eta), 1, 1))
        moved[..., self.which] = self.theta(eta)[:, None, self.which]
        terms = self.route.evaluate(np.concatenate(moved)).reshape(len(eta), -1) + log_weight
        values = np.logaddexp.reduce(np.nan_to_num(terms, nan=-np.inf), axis=1)
        return values, np.full(len(eta), np.nan)


def check_resolution(route: Route, theta: np.ndarray) -> None:
    """The noise within groups is a difference of sums, so it cannot be too small a part of them."""
    spec, stats = route.spec, route.stats
    if route.eliminated is None or spec.sigma.prior.family == "fixed":
        return
    squares = stats.n * theta[spec.noise.sigma] ** 2
    spare = stats.n - len(spec.names) - stats.ZZ.shape[0]
    if spare > 0 and squares < LEAST_WITHIN * np.sum(stats.root[-1] ** 2):
        raise ValueError(
            "the noise within groups is zero, or too small beside the differences between them "
            "to measure; fix sigma, or take each group's mean from the target"
        )
