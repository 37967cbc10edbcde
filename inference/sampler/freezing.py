"""Freeze the weights' posterior at the peak of θ, where that saves time and stays close to it."""

from __future__ import annotations

import numpy as np
from scipy.linalg import block_diag

from plumbfit.inference.oracle.conditional import Conditional
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.oracle.grouped import Grouped
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.oracle.spectral import Spectral
from plumbfit.models.frozen import TINY, Frozen
from plumbfit.models.linear import LOOPED_ROOT

DEAR_SECONDS = 1e-4  # for one θ of a model with groups; with less, NUTS does well on θ alone
TAILS = 0.005, 0.995  # the quantiles of each hyperparameter at which the frozen map is tried
TRIALS = 16  # draws at each
MOST_ERROR = 1.0  # nats of Kullback-Leibler divergence there; NUTS's own steps err by as much
MOST_SETS = 12
SAME_RATIO = 8  # decimals


def frozen_for(oracle: Oracle) -> Frozen | None:
    """The frozen map, unless factorising in each gradient is cheap, or the map would be poor."""
    if not _is_dear(oracle.route):
        return None
    route, peak, probes = oracle.route, oracle.at_peak, _extremes(oracle)
    sds = _sds(route.at(probes))
    movement = abs(np.log((sds + TINY) / (_sds(peak) + TINY))).sum(axis=0)
    _, sets = np.unique(movement.round(SAME_RATIO), return_inverse=True)
    if sets.max() >= MOST_SETS:
        return None
    frozen = _frozen(peak, sets)
    xi = np.random.default_rng(0).standard_normal((TRIALS, route.size))
    errors = route.each_run(lambda _, given: _divergences(frozen, given, xi), probes)
    return frozen if np.concatenate(errors).max() < MOST_ERROR else None


def _is_dear(route: Route) -> bool:
    if not (route.spec.free and route.is_integrable and route.size):
        return False
    if type(route) is Spectral:
        return route.size > LOOPED_ROOT
    return type(route) is Grouped and route.seconds() > DEAR_SECONDS


def _extremes(oracle: Oracle) -> np.ndarray:
    """The oracle's points that lie in each tail of each free hyperparameter."""
    theta, weight = oracle.points.theta, oracle.points.weight
    found = []
    for i in oracle.route.spec.free:
        order = theta[:, i].argsort()
        found += list(order[np.searchsorted(weight[order].cumsum(), TAILS)])
    return theta[found]


def _sds(given: Conditional) -> np.ndarray:
    """(T, P): the length of each column of Γ."""
    route = given.parts
    kept = [
        np.tile(np.linalg.norm(given.roots[f], axis=1), route.stats.shape[f][0]) for f in route.kept
    ]
    return np.hstack([*kept, given.sds(route.inner)])


def _frozen(peak: Conditional, sets: np.ndarray) -> Frozen:
    """The set whose sds move most is drawn first. Those that never move are drawn given all."""
    order = np.argsort(sets, kind="stable")
    [triangle] = peak.factored.triangle
    sorted_rows = np.linalg.qr(triangle[:-1, [*order, -1]], mode="r")
    rows = sorted_rows[np.argsort(order)]
    U, b = rows[:, np.argsort(order)], rows[:, -1]

    axes = np.zeros_like(U)
    for one in range(sets.max() + 1):
        block = np.ix_(sets == one, sets == one)
        axes[block] = np.linalg.svd(U[block])[2].T
    turned = U @ axes
    own = np.where(sets[:, None] == sets, turned, 0)
    return Frozen(
        sds=_sds(peak)[0],
        sigma=peak.sigma[0],
        axes=axes,
        information=np.maximum(np.sum(own**2, axis=0) - 1, 0),
        pull=b @ own,
        coupling=own.T @ (turned - own),
        turns=np.zeros(sets.max()),
    )


def _divergences(frozen: Frozen, given: Conditional, trials: np.ndarray) -> np.ndarray:
    """At each θ, the mean log density of draws under the map, less that under the posterior."""
    found = -given.log_pivots.sum(axis=1)
    for t, sds in enumerate(_sds(given)):
        for xi in trials:
            u, precision = frozen.colour(sds, given.sigma[t], xi)
            white = given.factored.triangle[t, :-1] @ np.append(u, -1)
            found[t] += (white @ white - xi @ xi + np.log(precision).sum()) / (2 * len(trials))
    return found


def padded(frozen: Frozen, columns: int) -> Frozen:
    """The map with spare weights at the end, which keep their prior."""
    return frozen._replace(
        sds=np.append(frozen.sds, np.ones(columns)),
        axes=block_diag(frozen.axes, np.eye(columns)),
        information=np.pad(frozen.information, (0, columns)),
        pull=np.pad(frozen.pull, (0, columns)),
        coupling=np.pad(frozen.coupling, (0, columns)),
    )
