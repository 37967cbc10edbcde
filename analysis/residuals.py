"""The residuals that the model check tests: at one θ, from a fit without its gross outliers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from plumbfit.analysis.mixture import Mixture
from plumbfit.design.stats import Rows, Stats
from plumbfit.inference.oracle.chains import drawn_effects
from plumbfit.inference.oracle.climbing import NEWTON_UP_TO, climb
from plumbfit.inference.oracle.latent import LatentRoute
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.oracle.optimise import peaks
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.query import Query
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.oracle.routes import route_for
from plumbfit.models.correlated import Serial

Chunks = Callable[[], Iterable[Rows]]

LEAST_SLACK = 1e-8  # of 1 − leverage; a row with less is fitted whatever its value
LEAST_DOF = 4.0  # fewer degrees of freedom say too little of the noise to test anything
DOF_ROUNDING = 1e-9  # a sum of leverages may miss a whole number by this much
MOST_ROUNDS = 4  # of setting rows aside, each of which may cost a refit
MOST_ASIDE = 1 / 8  # of the rows; any more are part of the distribution, and not outliers
HARMLESS = 0.05  # outliers with a smaller share of the squares do not move the fit
TOGETHER = 0.75  # of the worst residual; a row that it only drags along has less
LEAST_TAIL = 1e-15  # of a probability, so that its normal score is finite
MEDIAN_DEVIATION = ndtri(0.75)  # the median of |z| for a standard normal z


@dataclass(frozen=True, eq=False)
class Residuals:
    """Every row's residual, whitened: in units of its noise sd, and less what its
    predecessors' predict. Each array is (rows,)."""

    raw: np.ndarray  # the target less the curve
    variance: np.ndarray  # of `raw` under the model: 1 − leverage, or more for a row set aside
    fitted: np.ndarray  # the population's curve, in the target's units
    aside: np.ndarray  # a mask of the rows that were not fitted
    # For two arrays of row indices: the posterior variance of the sum of their whitened curves.
    compute_pair_variances: Callable[[np.ndarray, np.ndarray], np.ndarray]

    @property
    def usable(self) -> np.ndarray:
        """A mask of the fitted rows whose residuals say something of the noise."""
        return ~self.aside & (self.variance > LEAST_SLACK)

    @property
    def dof(self) -> float:
        """The residual degrees of freedom, Σ (1 − leverage)."""
        return float(self.variance[self.usable].sum())

    @property
    def scale(self) -> float:
        """The residuals' sd, which is about one if σ is right."""
        return float(np.sqrt(np.sum(self.raw[self.usable] ** 2) / self.dof))

    @property
    def studentised(self) -> np.ndarray:
        """Each residual over its own sd, or zero for a row that is fitted whatever its value."""
        sds = self.scale * np.sqrt(np.maximum(self.variance, LEAST_SLACK))
        return np.where(self.variance > LEAST_SLACK, self.raw / sds, 0)

    @property
    def testable(self) -> bool:
        """Whether the fit leaves enough of the noise for any test."""
        return self.dof >= LEAST_DOF - DOF_ROUNDING and self.scale > 0

    def compute_correlations(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the model's correlation between the residuals of each pair of usable rows.

        The residuals have covariance I − H, where H is the whitened curve's posterior covariance.
        """
        variances = self.variance[first], self.variance[second]
        leverage_sum = 2 - variances[0] - variances[1]
        covariance = (leverage_sum - self.compute_pair_variances(first, second)) / 2
        return covariance / np.sqrt(variances[0] * variances[1])

    def limit(self, size: float) -> float:
        """Bonferroni's bound, which the worst studentised residual passes with chance `size`."""
        return float(-stdtrit(self.dof, size / 2 / len(self.raw)))


def at(route: Route, theta: np.ndarray, chunks: Chunks, aside: np.ndarray) -> Residuals:
    """Every row's residual at θ, from a route that has not seen the rows set `aside`."""
    spec = route.spec
    posterior = Posterior.given(route, theta)
    weights = spec.working(posterior.mean)

    def whiten_chunk(rows: Rows) -> tuple[Query, np.ndarray, Any]:
        """Return the curve's query and the target, decorrelated, and their noise sds."""
        query = Query.of(spec, rows)
        if isinstance(spec.noise, Serial):
            whitener = spec.noise.whitener(theta, rows)
            return query.combined(whitener), whitener @ rows.t, 1.0
        return query, rows.t, spec.noise.sd(theta, rows)

    def compute_pair_variances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        scaled = ((query, 1 / sds) for query, _, sds in map(whiten_chunk, chunks()))
        return Mixture.of(posterior, _sum_pairs(scaled, first, second)).variances[0]

    parts = []
    for rows in chunks():
        query, t, sds = whiten_chunk(rows)
        curve = Mixture.of(posterior, query)
        raw = (t - curve.mean) / sds
        leverage = curve.variances[0] / sds**2
        fitted = rows.X @ weights + rows.known
        parts.append([raw, leverage, fitted])
    raw, leverage, fitted = np.hstack(parts)
    variance = np.where(aside, 1 + leverage, 1 - leverage)
    return Residuals(raw, variance, fitted, aside, compute_pair_variances)


def _sum_pairs(chunks: Iterable[tuple[Query, Any]], first: np.ndarray, second: np.ndarray) -> Query:
    """Return the query of row `first` plus row `second`, from each chunk's query and row scales."""
    from scipy.sparse import csr_array

    indices, positions = np.unique(np.stack([first, second]), return_inverse=True)
    queries, scales = [], []
    start = 0
    for query, scale in chunks:
        local = indices[(indices >= start) & (indices < start + len(query))] - start
        queries.append(query[local])
        scales.append(np.broadcast_to(scale, len(query))[local])
        start += len(query)
    positions = positions.ravel()
    pair_indices = np.tile(np.arange(len(first)), 2)
    sums = csr_array((np.concatenate(scales)[positions], (pair_indices, positions)))
    return reduce(Query.followed_by, queries).combined(sums)


def _normal_scores(posterior: Posterior, route: LatentRoute) -> Residuals:
    """Each row's place in the noise's own distribution, about the mean curve, as a normal score."""
    spec, rows, theta = posterior.spec, route.held, posterior.centre[None]
    effects = [own.mean(axis=0)[None] for own in drawn_effects(route, posterior.chains)]
    residuals = route.residuals(posterior.mean[None], effects)
    [below] = route.noise.probability(theta, rows, residuals)
    gaussian = route.noise.near(theta, rows, residuals)
    conditional, query = route.given(theta, gaussian), Query.of(spec, rows)
    _, variances = conditional.moments(route.split(query))
    [leverage] = variances * gaussian.precision
    fitted = rows.X @ spec.working(posterior.mean) + rows.known
    scores = ndtri(below.clip(LEAST_TAIL, 1 - LEAST_TAIL))

    def compute_pair_variances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        sums = _sum_pairs([(query, np.sqrt(gaussian.precision).ravel())], first, second)
        return conditional.moments(route.split(sums))[1][0]

    aside = np.zeros(len(rows), bool)
    return Residuals(scores, 1 - leverage, fitted, aside, compute_pair_variances)


def robust(posterior: Posterior, chunks: Chunks, size: float) -> Residuals:
    """Residuals with outliers set aside, since one wild row drags the fit and hides the next.

    The worst rows are taken out in turn, as in Rosner's test. The result is that of the last round
    whose rows prove to be outliers from the other rows' fit, in a test of this `size`.
    """
    if isinstance(posterior.route, LatentRoute):
        return _normal_scores(posterior, posterior.route)
    n = posterior.stats.n
    latest = at(posterior.route, posterior.centre, chunks, aside=np.zeros(n, bool))
    confirmed = latest
    if not latest.testable:
        return confirmed
    for _ in range(MOST_ROUNDS):
        suspects = _suspects(latest, size)
        aside = latest.aside | suspects
        if not suspects.any() or aside.sum() > max(1, MOST_ASIDE * n):
            break
        all_squares = latest.dof * latest.scale**2
        if np.sum(latest.raw[suspects] ** 2) < HARMLESS * all_squares:
            latest = replace(latest, aside=aside)
        else:
            route = _route_without(posterior, chunks, aside)
            latest = at(route, _best_theta(route), chunks, aside)
        if not latest.testable:
            break
        if (abs(latest.studentised[suspects]) > latest.limit(size)).any():
            confirmed = latest
    return confirmed


def _suspects(residuals: Residuals, size: float) -> np.ndarray:
    """A mask of the worst rows, if they stand out from the median row or from all the others."""
    distances = np.where(residuals.usable, abs(residuals.studentised), 0)
    n = len(distances)
    dof = residuals.dof
    worst = distances.max()

    robust_sd = np.median(distances[residuals.usable]) / MEDIAN_DEVIATION
    far_from_median = worst > -ndtri(size / 2 / n) * robust_sd
    # Against the other rows' sd alone, a studentised residual r has t² = r² (dof − 1) / (dof − r²).
    far_from_others = worst**2 * (dof - 1) > residuals.limit(size) ** 2 * (dof - worst**2)

    if far_from_others and worst**2 > dof / 2:  # it has most of the squares to itself
        return np.arange(n) == distances.argmax()
    if far_from_median or far_from_others:
        return distances >= TOGETHER * worst
    return np.zeros(n, bool)


def _route_without(posterior: Posterior, chunks: Chunks, aside: np.ndarray) -> Route:
    """The same model's route on the rows that are not set aside."""

    def others() -> Iterator[Rows]:
        start = 0
        for rows in chunks():
            kept = ~aside[start : start + len(rows)]
            if kept.any():
                yield rows[kept]
            start += len(rows)

    stats = Stats.of(others)
    assert stats is not None
    return route_for(posterior.spec, stats, lambda: Rows.join(others()))


def _best_theta(route: Route) -> np.ndarray:
    """θ at the peak over every hyperparameter that is not fixed."""
    objective = Objective.of(route, sorted(route.spec.free + route.spec.tuned))
    many = len(objective.which) > NEWTON_UP_TO
    peak = climb(objective, objective.centre) if many else peaks(objective)[0]
    return objective.theta(peak.eta[None])[0]
