"""Draws after reml whose marginal distributions are those of the reported intervals.

`Posterior.chains` is Gaussian at the estimate of θ, but each quantity's interval is Student-t with
its own Satterthwaite degrees of freedom ν. A t variable is a normal one whose variance is
multiplied by T(ν) = ν / χ²(ν). Each draw takes one uniform quantile of χ² for all quantities.

Multiplying a whole quantity by √T(ν) would give a well-determined difference of two quantities
their low ν. So a quantity's deviation is first split into independent parts: one for each error
stratum of the flat coefficients, and a remainder. Each part is multiplied by its own √T, and the
sum is then rescaled so that its variance, given the quantile, is exactly the quantity's times T(ν).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander
from scipy.special import chdtri

from plumbfit.analysis.mixture import Mixture
from plumbfit.inference.oracle.chains import flat
from plumbfit.inference.oracle.points import Points
from plumbfit.inference.oracle.posterior import Posterior, compute_satterthwaite_dof
from plumbfit.inference.oracle.query import Query

RANDOM_STREAM = 11  # separates the χ² quantiles from other random numbers of the same seed
CHEBYSHEV_DEGREE = 12  # of log T as a polynomial in 1 / √ν, for ν of at least one
MIN_RELATIVE_VARIANCE = 1e-13  # a smaller eigenvalue of the coefficients' covariance is rounding
CHUNK_ELEMENTS = 2**20


def has_satterthwaite_dof(posterior: Posterior) -> bool:
    """Return whether each quantity has its own degrees of freedom, which `chains` lacks."""
    return posterior.method == "reml" and np.isinf(posterior.dof) and bool(posterior.nudged)


def rescale_draws(
    posterior: Posterior, query: Query, draws: np.ndarray, marginals: Mixture | None = None
) -> np.ndarray:
    """Return (draw_count, n) draws with the Student-t marginals of a reml fit's intervals.

    `draws` holds `query` at each of `posterior.chains`, plus any independent Gaussian noise. With
    such noise, `marginals` is the distribution of that sum. Other fits' draws are returned as is.
    """
    if not has_satterthwaite_dof(posterior) or not len(query):
        return draws
    if marginals is None:
        marginals = Mixture.of(posterior, query)
    inflation = _VarianceInflation.from_seed(posterior.seed, len(draws))
    strata = _find_error_strata(posterior)
    stratum_marginals = Mixture.of(posterior, strata)
    standardized = flat(posterior.chains.coordinates) @ strata.A.T - stratum_marginals.mean
    stratum_inflation = inflation.compute_factors(stratum_marginals.dof)
    inflated = standardized * np.sqrt(stratum_inflation)

    rescaled = np.empty(draws.shape)
    chunk_size = max(CHUNK_ELEMENTS // max(len(draws), posterior.route.dense_size), len(strata), 1)
    for start in range(0, len(query), chunk_size):
        chunk = slice(start, start + chunk_size)
        marginal = marginals[chunk]
        loadings = _compute_cross_covariance(posterior, strata, query[chunk])
        squares = loadings**2
        remainder = draws[:, chunk] - marginal.mean - standardized @ loadings
        remainder_variance = marginal.variances - stratum_marginals.variances @ squares
        remainder_nudged = marginal.nudged - stratum_marginals.nudged @ squares
        remainder_dof = compute_satterthwaite_dof(remainder_variance, remainder_nudged)
        remainder_inflation = inflation.compute_factors(remainder_dof)

        deviation = inflated @ loadings + remainder * np.sqrt(remainder_inflation)
        variance = stratum_inflation @ squares + remainder_inflation * remainder_variance.clip(0)
        expected_variance = marginal.variances * inflation.compute_factors(marginal.dof)
        ratio = expected_variance / np.where(variance > 0, variance, 1)
        rescaled[:, chunk] = marginal.mean + deviation * np.sqrt(ratio)
    return rescaled


@dataclass(frozen=True, eq=False)
class _VarianceInflation:
    """T(ν) = ν / χ²(ν) at each draw's quantile, interpolated because χ² quantiles are slow."""

    coefficients: np.ndarray  # (draw_count, CHEBYSHEV_DEGREE + 1): of log T in 2 / √ν − 1

    @classmethod
    @lru_cache(maxsize=2)
    def from_seed(cls, seed: int, draw_count: int) -> _VarianceInflation:
        """Draw one quantile for each draw, and evaluate T there at the Chebyshev nodes."""
        quantiles = np.random.default_rng([seed, RANDOM_STREAM]).random(draw_count)
        nodes = chebpts1(CHEBYSHEV_DEGREE + 1)
        dof = (2 / (nodes[:, None] + 1)) ** 2
        log_inflation = np.log(dof / chdtri(dof, quantiles))
        return cls(np.linalg.solve(chebvander(nodes, CHEBYSHEV_DEGREE), log_inflation).T)

    def compute_factors(self, dof: np.ndarray) -> np.ndarray:
        """Return T as (draw_count, n), for n degrees of freedom."""
        return np.exp(self.coefficients @ chebvander(2 / np.sqrt(dof) - 1, CHEBYSHEV_DEGREE).T)


def _find_error_strata(posterior: Posterior) -> Query:
    """Return combinations of the flat coefficients that are independent, with unit variance.

    They are the eigenvectors of Σ D², where D is the change in the whitened covariance along one
    error axis of θ. In a balanced design each lies in one stratum of the analysis of variance.
    """
    assert posterior.nudged is not None
    A = np.eye(len(posterior.spec.names))[posterior.spec.flat]
    coefficients = Query(np.zeros(len(A)), A)
    if not len(A):
        return coefficients
    [covariance] = _iterate_covariances(posterior, posterior.nodes, coefficients)
    variances, axes = np.linalg.eigh(covariance)
    is_resolved = variances > MIN_RELATIVE_VARIANCE * variances[-1]
    whitening = axes[:, is_resolved] / np.sqrt(variances[is_resolved])
    changes = (
        whitening.T @ (nudged - covariance) @ whitening
        for nudged in _iterate_covariances(posterior, posterior.nudged, coefficients)
    )
    rotation = np.linalg.eigh(sum(change @ change for change in changes))[1]
    return coefficients.combined((whitening @ rotation).T)


def _iterate_covariances(
    posterior: Posterior, points: Points, query: Query
) -> Iterator[np.ndarray]:
    """Yield the covariance matrix of `query` at each of `points`."""
    split = posterior.route.split(query)
    for _, conditional in posterior.mixture(points):
        root = conditional.joint(split)[1]
        yield from root @ root.mT


def _compute_cross_covariance(posterior: Posterior, strata: Query, query: Query) -> np.ndarray:
    """Return the (stratum_count, n) covariances of `strata` with `query` at the estimate of θ."""
    from scipy.sparse import csr_array

    no_effects = tuple(csr_array((len(strata), Z.shape[1])) for Z in query.Z)
    both = replace(strata, Z=no_effects).followed_by(query)
    [(_, conditional)] = posterior.mixture(posterior.nodes)
    # The strata involve no group effect, so a root for blocks of one holds for their covariances.
    [root] = conditional.joint(posterior.route.split(both), block=1)[1]
    return root[: len(strata)] @ root[len(strata) :].T
