"""Whether a whole term is zero."""

from __future__ import annotations

from math import ceil

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc

from plumbfit.analysis.estimable import detect_nesting, why_open, with_gaps
from plumbfit.analysis.grids import Averages
from plumbfit.analysis.means import query
from plumbfit.analysis.mixture import Mixture, Sample
from plumbfit.analysis.result import Result
from plumbfit.design.design import Design
from plumbfit.design.hypotheses import hypothesis, pieces_named
from plumbfit.design.nesting import Nesting, list_category_columns
from plumbfit.design.terms import Piece
from plumbfit.inference.oracle.chains import flat
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.query import Query
from plumbfit.models.flat import ESTIMABLE, loadings_on_gaps
from plumbfit.models.names import listed

LEAST_SHARE = 1e-12  # of the greatest variance; a direction with less is held at zero
SLACK = 0.05  # effective parameters, which do not earn a spline one more degree of freedom


def test(result: Result, label: str) -> pd.Series:
    """An F test after reml, Wald's after ml, and else the posterior's tail beyond zero."""
    design, posterior = result.design, result.posterior
    if not isinstance(design, Design):
        raise ValueError("a model made from a matrix has no terms; use contrast")
    pieces = pieces_named(design.terms, label) if isinstance(label, str) else []
    if not pieces:
        known = listed([term.label for term in design.terms.terms], most=30)
        raise ValueError(f"no term is named {label!r}; there are {known}")
    is_spline = any(basis.penalised for piece in pieces for basis in piece.bases)
    # A smooth by level is tested in its own coefficients, which need one row each.
    is_smooth_by_level = is_spline and any(map(list_category_columns, pieces))
    nesting = Nesting.from_crossed() if is_smooth_by_level else detect_nesting(result)
    X = hypothesis(design.terms, pieces, nesting)
    if not len(X):
        raise ValueError(f"the rows do not determine {label}: {why_open(result)}")
    most = len(X)
    if is_spline:
        X, most = _at_rows(result, pieces, X)
    X = _determined(result, X, label)

    # Take the directions in which the term is least certain, each with the variance one.
    asked = query(result, Averages(np.pad(X, ((0, 0), (0, 1)))))
    weight, means, covs = _joint(posterior, asked)
    mean = weight @ means
    apart = means - mean
    cov = apart.T * weight @ apart + np.tensordot(weight, covs, 1)
    white = _whitening(cov, most)
    k = len(white)
    distance = float(np.sum((white @ mean) ** 2))

    answer = {"statistic": distance, "df": float(k), "p": 1.0}
    if k and posterior.method == "reml":
        each = np.atleast_1d(Mixture.of(posterior, asked.combined(white)).dof)
        # A spline's smoothness counts as known, as in mgcv, so its least shrunk direction serves.
        dof = float(each[-1]) if is_spline else _pooled_dof(each)
        answer |= {"statistic": distance / k, "p": fdtrc(k, dof, distance / k), "df_error": dof}
    elif k and posterior.route.gaussian:
        answer["p"] = weight @ _beyond(distance, apart @ white.T, white @ covs @ white.T)
    elif k:
        answer["p"] = weight @ (np.sum((apart @ white.T) ** 2, axis=1) >= distance)
    return pd.Series(answer, name=label)


def _at_rows(result: Result, pieces: list[Piece], X: np.ndarray) -> tuple[np.ndarray, int]:
    """For a spline: its values at the fitted rows, and how many directions of them to test.

    Most of its weights are held near zero by their prior. So, as in Wood (2013), it gets only as
    many degrees of freedom as it has effective parameters.
    """
    posterior, spec = result.posterior, result.posterior.spec
    own = np.concatenate([np.arange(piece.where.start, piece.where.stop) for piece in pieces])
    change = result.design.change[:, own]
    written = result.problem.stats.root[:, :-1] @ change
    values = np.linalg.qr(written, mode="r") @ np.linalg.solve(change[own], X)

    if posterior.route.gaussian:
        coordinates = Query(np.zeros(len(own)), np.eye(len(spec.names))[own])
        variances = Mixture.of(posterior, coordinates).variances
        prior = spec.sds(posterior.nodes.theta, own) ** 2
        left = np.divide(variances, prior, out=np.ones(prior.shape), where=prior > 0)
        left = posterior.nodes.weight @ left
    else:
        chains = posterior.chains
        left = np.var(flat(chains.coordinates)[:, own] / spec.sds(flat(chains.theta), own), axis=0)
    return values, max(ceil(np.sum(1 - left) - SLACK), 1)


def _determined(result: Result, X: np.ndarray, label: str) -> np.ndarray:
    """The combinations of these quantities that involve no empty cell, or other gap."""
    spec = with_gaps(result)
    if spec.undetermined is None:
        return X
    loadings, sizes = loadings_on_gaps(spec, result.problem.stats, X)
    size = sizes.max(axis=0)
    directions, singular, _ = np.linalg.svd(loadings / np.where(size > 0, size, 1))
    involved = np.count_nonzero(singular > ESTIMABLE)
    if involved == len(X):
        raise ValueError(f"the rows do not determine {label}: {why_open(result)}")
    return directions[:, involved:].T @ X if involved else X


def _joint(posterior: Posterior, asked: Query) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weights (T,), means (T, k) and covariances (T, k, k) of a mixture of Gaussians."""
    mixture = Mixture.of(posterior, asked)
    if isinstance(mixture, Sample):
        return mixture.weight, mixture.means, np.zeros((len(mixture.weight), 1, 1))
    split = posterior.route.split(asked)
    roots = [given.joint(split)[1] for _, given in posterior.mixture(posterior.nodes)]
    return mixture.weight, mixture.means, np.concatenate([root @ root.mT for root in roots])


def _whitening(cov: np.ndarray, most: int) -> np.ndarray:
    """(at most so many, k): the leading principal components, each in units of its sd."""
    variances, directions = np.linalg.eigh(cov)
    sds = np.ones(len(cov))
    if most >= len(cov) and variances[0] <= LEAST_SHARE * variances[-1]:
        # The quantities may just have very different units.
        sds = np.sqrt(np.where(np.diag(cov) > 0, np.diag(cov), 1))
        variances, directions = np.linalg.eigh(cov / sds / sds[:, None])
    kept = np.flatnonzero(variances > LEAST_SHARE * variances[-1])[-most:]
    return (directions[:, kept] / np.sqrt(variances[kept])).T / sds


def _pooled_dof(each: np.ndarray) -> float:
    """The F's denominator degrees of freedom, from each direction's (Fai and Cornelius 1996)."""
    if np.ptp(each) <= 1e-8 * each.max():
        return float(each.mean())
    if each.min() <= 2:
        return 2.0
    excess = np.mean(2 / (each - 2))
    return float(2 + 2 / excess)


def _beyond(distance: float, means: np.ndarray, covs: np.ndarray) -> np.ndarray:
    """(T,): the chance that each Gaussian's squared length passes the distance.

    That length is taken as a χ² with the same three cumulants (Pearson 1959), which it is exactly
    if the Gaussian is round and centred.
    """
    variances, directions = np.linalg.eigh(covs)
    variances = np.maximum(variances, LEAST_SHARE)
    squares = (means[:, None] @ directions)[:, 0] ** 2
    first, second, third = (
        np.sum(variances**j + j * variances ** (j - 1) * squares, axis=1) for j in (1, 2, 3)
    )
    dof = second**3 / third**2
    return chdtrc(dof, np.maximum(dof + (distance - first) * second / third, 0))
