"""The posterior of a query: for each quantity a mixture of Gaussians, one for each θ."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from scipy.special import betaln, logsumexp, ndtr, ndtri, stdtr, stdtrit

from plumbfit.inference.oracle.chains import flat
from plumbfit.inference.oracle.conditional import entries_of
from plumbfit.inference.oracle.points import Points
from plumbfit.inference.oracle.posterior import Posterior, compute_satterthwaite_dof
from plumbfit.inference.oracle.query import Query, Split

CELLS = 2**19  # a long query is answered in pieces of about this size, which stay in the cache
SHORTEST_PIECE = 64
LAST_STEP = 1e-4  # in normal scores; Newton's next step would be about its square
STREAM = 8  # keeps a sample's random numbers apart from others that come from the same seed

Question = Query | Callable[[np.ndarray], Query]  # a query, or the query at each θ


@dataclass(frozen=True, eq=False)
class Mixture:
    """For each of n quantities, Gaussians (T, n) with shared weights (T,)."""

    weight: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    dof: Any = np.inf  # of a Student-t in place of a single Gaussian: one for all, or (n,)
    nudged: np.ndarray | None = None  # (k, n) the variances at the posterior's `nudged` points

    @classmethod
    def of(cls, posterior: Posterior, query: Question, points: Points | None = None) -> Mixture:
        """The quantities' posterior. After reml, each has Satterthwaite's degrees of freedom."""
        if not posterior.route.gaussian:
            assert isinstance(query, Query)
            return Sample.drawn(posterior, query)
        mixture = cls.over(posterior, query, points or posterior.nodes)
        stands_in = points is None and (posterior.sampled or len(posterior.nodes.weight) > 1)
        if stands_in and not posterior.spec.varying:
            # So that predictions agree with the weights that are reported.
            typical = query if isinstance(query, Query) else query(posterior.nodes.theta[0])
            mixture = replace(mixture, means=mixture.means + typical.A @ posterior.drift)
        if posterior.method != "reml" or np.isfinite(posterior.dof) or not posterior.nudged:
            return mixture
        nudged = cls.over(posterior, query, posterior.nudged).variances
        return cls._estimated(mixture.means, mixture.variances, nudged)

    @classmethod
    def over(cls, posterior: Posterior, query: Question, points: Points) -> Mixture:
        """The Gaussians at some points of θ."""
        route = posterior.route
        if not isinstance(query, Query):
            each = [
                route.at(theta[None]).moments(route.split(query(theta))) for theta in points.theta
            ]
            means, variances = np.concatenate(each, axis=1)
            return cls(points.weight, means, variances, posterior.dof)
        means, variances = np.empty((2, len(points.weight), len(query)))
        pieces: list[tuple[slice, Split]] = []
        for run, conditional in posterior.mixture(points):
            if not pieces:
                width = len(conditional.theta) * (route.dense_size + 1) + query.A.shape[1]
                step = max(SHORTEST_PIECE, CELLS // width)
                cuts = [slice(i, i + step) for i in range(0, len(query), step)]
                pieces = [(cut, route.split(query[cut] if cuts[1:] else query)) for cut in cuts]
            for cut, piece in pieces:
                means[run, cut], variances[run, cut] = conditional.moments(piece)
        return cls(points.weight, means, variances, posterior.dof)

    @classmethod
    def _estimated(cls, means: np.ndarray, variances: np.ndarray, nudged: np.ndarray) -> Mixture:
        """A variance v that is itself estimated has 2 v² / Var(v) degrees of freedom."""
        dof = compute_satterthwaite_dof(variances, nudged)
        return cls(np.ones(1), means, variances, dof, nudged)

    def widened(self, posterior: Posterior, more: Callable[[np.ndarray], np.ndarray]) -> Mixture:
        """The same with further variance, which `more` gives as (T, n) from θ."""
        variances = self.variances + more(posterior.nodes.theta)
        if self.nudged is None or not posterior.nudged:
            return Mixture(self.weight, self.means, variances, self.dof)
        return self._estimated(self.means, variances, self.nudged + more(posterior.nudged.theta))

    def __getitem__(self, which: Any) -> Mixture:
        dof = self.dof[which] if np.ndim(self.dof) else self.dof
        nudged = None if self.nudged is None else self.nudged[:, which]
        return type(self)(self.weight, self.means[:, which], self.variances[:, which], dof, nudged)

    @cached_property
    def mean(self) -> np.ndarray:
        """(n,)."""
        return self.weight @ self.means

    @cached_property
    def sd(self) -> np.ndarray:
        """(n,). For a Student-t it is the scale, or standard error."""
        return np.sqrt(self.weight @ (self.variances + (self.means - self.mean) ** 2))

    def cdf(self, x: Any) -> np.ndarray:
        """The probability that each quantity is below x."""
        z = (x - self.means) / np.sqrt(np.maximum(self.variances, 1e-300))
        return self.weight @ (stdtr(self.dof, z) if np.isfinite(self.dof).all() else ndtr(z))

    @property
    def prob_above_zero(self) -> np.ndarray:
        """The probability that each quantity is positive. It is 0 for a point mass at 0."""
        return np.where(self.sd > 0, 1 - self.cdf(0), self.mean > 0)

    def log_density(self, x: np.ndarray) -> np.ndarray:
        """That of each quantity at x."""
        squares, dof = (x - self.means) ** 2 / self.variances, self.dof
        if np.isfinite(dof).all():
            each = -betaln(dof / 2, 0.5) - (np.log(dof) + (dof + 1) * np.log1p(squares / dof)) / 2
        else:
            each = -(np.log(2 * np.pi) + squares) / 2
        return logsumexp(each - np.log(self.variances) / 2, axis=0, b=self.weight[:, None])

    def quantile(self, p: float) -> np.ndarray:
        """By Newton's method on the normal score, kept within the components' own quantiles."""
        z = stdtrit(self.dof, p) if np.isfinite(self.dof).all() else ndtri(p)
        x = self.mean + z * self.sd
        if len(self.weight) == 1:
            return x
        sds = np.sqrt(np.maximum(self.variances, 1e-300))
        ends = self.means + z * sds
        low, high = ends.min(axis=0), ends.max(axis=0)
        unsettled = np.flatnonzero(self.sd > 0)
        for _ in range(100):
            rows = unsettled if len(unsettled) < len(x) else slice(None)
            u = (x[rows] - self.means[:, rows]) / sds[:, rows]
            score = ndtri(self.weight @ ndtr(u))
            with np.errstate(all="ignore"):
                slope = self.weight @ (np.exp((score**2 - u**2) / 2) / sds[:, rows])
                newton = x[rows] - (score - z) / slope
            low[rows] = np.where(score < z, x[rows], low[rows])
            high[rows] = np.where(score < z, high[rows], x[rows])
            inside = (newton >= low[rows]) & (newton <= high[rows])
            x[rows] = np.where(inside, newton, (low[rows] + high[rows]) / 2)
            unsettled = unsettled[~inside | (abs(score - z) > LAST_STEP)]
            if not unsettled.size:
                break
        return x


class Sample(Mixture):
    """Draws of each quantity, as components of no variance. They serve where no Gaussians would."""

    @classmethod
    def of_draws(cls, values: np.ndarray) -> Sample:
        """From draws (T, n)."""
        return cls(np.full(len(values), 1 / len(values)), values, np.zeros((1, values.shape[1])))

    @classmethod
    def drawn(cls, posterior: Posterior, query: Query) -> Sample:
        """A query at each of the posterior's draws."""
        rng = np.random.default_rng([posterior.seed, STREAM])
        return cls.of_draws(posterior.draws_of(query, rng))

    @classmethod
    def from_marginals(cls, posterior: Posterior, query: Query) -> Sample:
        """Draw each quantity's marginal, such that equal marginals get equal draws.

        Given θ, the effects of new levels and the coefficients that no row informs are independent
        normals. Their sum takes the same normal scores in all quantities, so draws are not joint.
        """
        route, theta = posterior.route, flat(posterior.chains.theta)
        A, Z = query.A.copy(), []
        variance = route.spec.sds(theta)[:, route.unseen] ** 2 @ A[:, route.unseen].T ** 2
        A[:, route.unseen] = 0
        for f, columns in enumerate(query.Z):
            _, (z, rows, _) = entries_of(query, route, f)
            loadings = route.spec.varying[f].root(theta).mT @ z.T
            np.add.at(variance.T, rows, np.sum(loadings**2, axis=1).T)
            Z.append(columns[:, : prod(route.stats.shape[f])])
        rng = np.random.default_rng([posterior.seed, STREAM])
        scores = ndtri((rng.permutation(len(theta)) + 0.5) / len(theta))
        values = posterior.draws_of(Query(query.offset, A, tuple(Z)), rng)
        return cls.of_draws(values + np.sqrt(variance) * scores[:, None])

    def cdf(self, x: Any) -> np.ndarray:
        """The share of the draws below x."""
        return self.weight @ (self.means < x)

    def quantile(self, p: float) -> np.ndarray:
        """That of the draws."""
        return np.quantile(self.means, p, axis=0)
