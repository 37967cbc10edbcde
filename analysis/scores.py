"""Leave-one-out and leave-one-group-out predictive densities, with the weights integrated out.

Given θ, leaving rows out has a closed form in the hat matrix H. In units of the noise, their
residuals r become (I − H)⁻¹ r, with covariance (I − H)⁻¹. Only θ is reweighted, by
1 / p(rows | the rest, θ). What is left out, a row or a group of rows, is called a fold.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, ndtr

from plumbfit.analysis.mixture import Mixture, Sample
from plumbfit.design.stats import Rows
from plumbfit.inference.oracle import triangles
from plumbfit.inference.oracle.conditional import Conditional
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.oracle.points import Points
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.query import Query, Split
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.oracle.routes import route_on
from plumbfit.models.correlated import Serial
from plumbfit.models.latent import Latent

BUDGET = 3e8  # rows × points × weights, beyond which the nodes stand for the points
SECONDS = 3.0  # the same for factorising at each point; and the budget for refits
MOST_GROUP_POINTS = 2e5  # groups × points, however small the groups
BATCH_CELLS = 2**16  # rows × weights, in the groups that are scored together at one point
MOST_SERIAL_POINTS = 500  # under correlated noise, each of which has a query of its own
CELLS = 2**22  # rows × points at once
NEGLIGIBLE = 1e-10  # a point with a smaller share of the heaviest one's mass is skipped
LEAST_REWEIGHTING = 0.05  # with a smaller effective share of θ's points, a score is unreliable
LEAST_SLACK = 1e-12  # of 1 − leverage; below it rounding is all that is left
LEAST_USABLE = 0.99  # of θ's mass, at which a fold must have that slack
SECONDS_PER_CELL = 5e-8  # of summing rows again
REFIT_DRAWS = 4000  # that the points of an integral without a fold are worth
MOST_EVALUATIONS = 1e4  # that such an integral takes, however many hyperparameters it has


@dataclass(frozen=True, eq=False)
class LeftOut:
    """For each fold, what the other rows predict."""

    log_density: np.ndarray
    pit: np.ndarray  # the predictive distribution function at a row's own value
    fitted_density: np.ndarray  # the log density with the fold left in
    reweighting: np.ndarray  # the share of θ's points that stays effective

    @classmethod
    def join(cls, parts: Sequence[LeftOut]) -> LeftOut:
        """The parts' folds, one part after another."""
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))


def _points(posterior: Posterior) -> Points:
    """All the points of θ that matter, if that is affordable, and otherwise the nodes."""
    points = posterior.points
    route = posterior.route
    if not route.gaussian:
        return points
    if isinstance(route.spec.noise, Serial) and len(points.weight) > MOST_SERIAL_POINTS:
        return posterior.nodes
    work = route.stats.n * (len(route.spec.names) + 8) * (route.dense_size + 1) / 8
    if len(points.weight) > min(BUDGET / work, route.evaluations_in(SECONDS)):
        return posterior.nodes
    keep = points.weight > NEGLIGIBLE * points.weight.max()
    return Points(points.theta[keep], points.weight[keep] / points.weight[keep].sum())


def by_row(posterior: Posterior, rows: Rows, strict: bool = True) -> LeftOut:
    """Each row's scores, given every other row.

    A row that is fitted whatever its value is an error if `strict`, and otherwise gives NaN.
    """
    points = _points(posterior)
    if isinstance(posterior.spec.noise, Serial):
        return _by_row(points, *_given_neighbours(posterior, points, rows), strict)
    step = max(CELLS // len(points.weight), 1)
    parts = []
    for chunk in (rows[start : start + step] for start in range(0, len(rows), step)):
        if posterior.route.gaussian:
            curve = Mixture.over(posterior, Query.of(posterior.spec, chunk), points)
            noise = posterior.spec.noise.variance(points.theta, chunk)
            parts.append(_by_row(points, chunk.t - curve.means, curve.variances, noise, strict))
        else:
            parts.append(_by_draws(posterior, chunk))
    return LeftOut.join(parts)


def _given_neighbours(
    posterior: Posterior, points: Points, rows: Rows
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Correlated rows as independent ones: each less what the others' noise predicts of its own.

    Return (points, rows) their residuals, their curves' variances and their noises' variances. With
    P the noise's precision matrix, row i becomes (P t)[i] / P[i, i], with the variance 1 / P[i, i].
    """
    noise, route = posterior.spec.noise, posterior.route
    assert isinstance(noise, Serial) and len(rows) == route.stats.n
    curve = Query.of(posterior.spec, rows)
    curve = replace(curve, offset=curve.offset - rows.t)
    each = []
    for theta in points.theta:
        whitener = noise.whitener(theta, rows)
        precision = (whitener.T @ whitener).tocsr()
        variance = 1 / precision.diagonal()
        query = curve.combined((precision * variance[:, None]).tocsr())
        [means], [variances] = route.at(theta[None]).moments(route.split(query))
        each.append([-means, variances, variance])
    residuals, variances, noises = np.swapaxes(each, 0, 1)
    return residuals, variances, noises


def _by_draws(posterior: Posterior, rows: Rows, codes: np.ndarray | None = None) -> LeftOut:
    """Where the weights cannot be integrated out, the draws themselves are reweighted."""
    noise, points = posterior.spec.noise, posterior.points
    assert isinstance(noise, Latent)
    residuals = rows.t - Sample.drawn(posterior, Query.of(posterior.spec, rows)).means
    densities = noise.log_density(points.theta, rows, residuals)
    if codes is not None:
        densities = np.array([np.bincount(codes, one) for one in densities])
        return _mixed(points, densities, densities)[0]
    scores, reweighted = _mixed(points, densities, densities)
    # The distribution function is dear, so it is taken at the reweighted mean.
    mean = np.sum(reweighted * residuals, axis=0)[None]
    return replace(scores, pit=noise.probability(posterior.centre[None], rows, mean)[0])


def _by_row(
    points: Points, residuals: np.ndarray, curve: np.ndarray, noise: np.ndarray, strict: bool
) -> LeftOut:
    """The scores, from the residuals and the curve's and the noise's variances, (points, rows)."""
    slack = 1 - curve / noise
    usable = slack > LEAST_SLACK
    fitted_exactly = points.weight @ usable < LEAST_USABLE
    if strict and fitted_exactly.any():
        raise ValueError(
            "a row is fitted exactly whatever its value, so the other rows say nothing of it; "
            "leave-one-out needs firmer priors here"
        )
    slack = np.where(usable & ~fitted_exactly, slack, 1)
    z = residuals / np.sqrt(noise * slack)
    left_out = np.where(usable | fitted_exactly, _log_normal(z**2, noise / slack), np.nan)
    predictive = noise + curve
    fitted = _log_normal(residuals**2 / predictive, predictive)
    scores, reweighted = _mixed(points, left_out, fitted)
    scores = replace(scores, pit=np.sum(reweighted * ndtr(z), axis=0))
    return LeftOut(*(np.where(fitted_exactly, np.nan, x) for x in vars(scores).values()))


def by_group(posterior: Posterior, rows: Rows, codes: np.ndarray) -> LeftOut:
    """The joint density of each group's rows, given every other group's."""
    route = posterior.route
    spec = posterior.spec
    if not route.gaussian:
        if spec.varying:
            raise ValueError(
                f"under {spec.noise.kind} noise a group's own effects cannot be integrated out, so "
                "a model with group terms is scored only row by row; leave out group="
            )
        return _by_draws(posterior, rows, codes)
    batches = list(_batches(route, rows, codes))
    cells = [batch.cells for batch in batches]
    points = _points(posterior)
    count = codes.max() + 1
    if len(points.weight) > min(BUDGET / sum(cells), MOST_GROUP_POINTS / count):
        points = posterior.nodes

    left_out, fitted = np.empty((2, len(points.weight), count))
    for run, conditional in posterior.mixture(points, max(cells)):
        for batch in batches:
            left_out[run, batch.groups], fitted[run, batch.groups] = _densities(conditional, batch)
    if (points.weight @ np.isfinite(left_out)).min() < LEAST_USABLE:
        raise ValueError(
            "a group alone determines a flat weight, so the others say nothing of its rows"
        )
    return _mixed(points, left_out, fitted)[0]


class _Batch(NamedTuple):
    """Some groups of one size, whose rows stand one group after another."""

    groups: np.ndarray
    rows: Rows
    curve: Split
    cells: int  # about, in the roots of their covariances at one θ


def _batches(route: Route, rows: Rows, codes: np.ndarray) -> Iterator[_Batch]:
    sizes = np.bincount(codes)
    in_order = np.argsort(codes, kind="stable")
    starts = np.cumsum(sizes) - sizes
    for size in np.unique(sizes):
        weights = route.dense_size + len(route.spec.names) + min(size, route.kept_effects)
        cells = size * max(weights, 1)
        alike = np.flatnonzero(sizes == size)
        most = max(BATCH_CELLS // cells, 1)
        for groups in np.split(alike, range(most, len(alike), most)):
            own = rows[in_order[starts[groups, None] + np.arange(size)].ravel()]
            yield _Batch(groups, own, route.split(Query.of(route.spec, own)), len(groups) * cells)


def _densities(conditional: Conditional, batch: _Batch) -> tuple[np.ndarray, np.ndarray]:
    """Each group's log density (T, groups) when it is left out, and when it is left in.

    A group's part of H is B Bᵀ, where B is the root of its curve's covariance in the noise's units.
    """
    noise, theta, rows = conditional.parts.spec.noise, conditional.theta, batch.rows
    T, G = len(theta), len(batch.groups)
    size = len(rows) // G
    mean, root = conditional.joint(batch.curve, size)
    r = noise.whiten(theta, rows, (rows.t - mean)[..., None]).reshape(T * G, size, 1)
    B = noise.whiten(theta, rows, root).reshape(T * G, size, root.shape[2])
    constant = np.log(2 * np.pi * noise.own_variance(theta, rows)).reshape(T * G, size).sum(axis=1)

    # Either side of B will do, since rᵀ (I ± B Bᵀ)⁻¹ r = rᵀ r ∓ rᵀ B (I ± BᵀB)⁻¹ Bᵀ r.
    is_tall = size > B.shape[2]
    H, v = (B.mT @ B, B.mT @ r) if is_tall else (B @ B.mT, r)
    identity = np.eye(H.shape[1])

    def deviance(sign: int) -> np.ndarray:
        L = triangles.cholesky(identity + sign * H)
        squares = np.sum(triangles.substitute(L[:, ::-1, ::-1], v[:, ::-1]) ** 2, axis=(1, 2))
        if is_tall:
            squares = np.sum(r**2, axis=(1, 2)) - sign * squares
        return constant + squares + 2 * sign * np.log(L.diagonal(0, 1, 2)).sum(axis=1)

    has_slack = np.isfinite(triangles.cholesky((1 - LEAST_SLACK) * identity - H)).all(axis=(1, 2))
    left_out = np.where(has_slack, deviance(-1), np.nan)
    return -left_out.reshape(T, G) / 2, -deviance(1).reshape(T, G) / 2


def _log_normal(squares: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The log density of a normal with this variance, from the squared z score."""
    return -(squares + np.log(2 * np.pi * variance)) / 2


def _mixed(points: Points, left_out: np.ndarray, fitted: np.ndarray) -> tuple[LeftOut, np.ndarray]:
    """Scores from each θ's log densities (points, folds), and θ's masses without each fold."""
    log_weight = np.log(points.weight)[:, None]
    ratios = np.where(np.isfinite(left_out), log_weight - left_out, -np.inf)
    total = logsumexp(ratios, axis=0)
    reweighted = np.exp(ratios - total)
    share = 1 / np.sum(reweighted**2 / points.weight[:, None], axis=0)
    no_pit = np.full(len(total), np.nan)
    fitted_density = logsumexp(log_weight + fitted, axis=0)
    return LeftOut(-total, no_pit, fitted_density, share), reweighted


def refitted(posterior: Posterior, scores: LeftOut, rows: Rows, codes: np.ndarray) -> LeftOut:
    """Where leaving a fold out moves θ too far to reweight, integrate again without it."""
    spec = posterior.spec.holding(posterior.points.theta[0])
    evaluations = min(10 ** (len(spec.free) + 1), MOST_EVALUATIONS)  # about, for each integral
    summing = SECONDS_PER_CELL * rows.X.size
    most = int(posterior.route.evaluations_in(SECONDS / evaluations, summing / evaluations))
    density = scores.log_density.copy()
    share = scores.reweighting.copy()
    unreliable = np.argsort(share)[: np.sum(share < LEAST_REWEIGHTING)]
    for fold in unreliable[:most]:
        if (codes != fold).any():
            rest = Oracle.of(route_on(spec, rows[codes != fold]), REFIT_DRAWS).points
            density[fold] = posterior.points.log_evidence - rest.log_evidence
            share[fold] = 1
    return replace(scores, log_density=density, reweighting=share)
