"""What the rows say about tuned hyperparameters: whether they determine them, and how closely."""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations

import numpy as np

from plumbfit.inference.oracle.climbing import NEWTON_UP_TO, hessian_directions, hessian_from
from plumbfit.inference.oracle.completion import find_unshared_correlations
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.oracle.route import Route
from plumbfit.models.spec import Spec
from plumbfit.models.varying import from_root

Function = Callable[[np.ndarray], np.ndarray]  # of points (n, d)

STEP = 1e-2  # of second differences in η
LEAST_CURVATURE = 1e-6  # of the log likelihood in η; less is rounding, or a boundary
LEAST_INFORMATION = 1e-7  # on a variance's relative change; one observation of it gives 0.5
ROUNDING_PER_ROW = 1e-11  # in that information
NEAR, FAR = 1e-3, 0.2  # relative changes in the variances, for a direction and for its information
DOUBTFUL = 1e-4  # of the most information in any direction
WIDER = (1.0, 1e4, 1e8)  # times their usual size: beside a far input, only a large sd shows
INVOLVED = 1e-3  # a hyperparameter's share in a direction


def error_axes(objective: Objective, theta: np.ndarray) -> np.ndarray:
    """(k, d) steps in η along which the estimate's errors are independent, each one sd long.

    They come from the curvature at the optimum θ. A direction with none is left out.
    """
    eta = objective.route.spec.eta(theta, objective.which)
    if len(eta) <= NEWTON_UP_TO:
        curvature = -_hessian(lambda steps: objective(eta + steps), len(eta), STEP)
    else:
        changes = [
            objective.slope(eta - step) - objective.slope(eta + step)
            for step in STEP * np.eye(len(eta))
        ]
        curvature = (changes + np.transpose(changes)) / (4 * STEP)
    values, vectors = np.linalg.eigh(np.nan_to_num(curvature, posinf=0, neginf=0))
    kept = values > LEAST_CURVATURE
    return (vectors[:, kept] / np.sqrt(values[kept])).T


def _hessian(function: Function, d: int, step: float) -> np.ndarray:
    return hessian_from(_bends(function, hessian_directions(d), step), d)


def _bends(function: Function, directions: np.ndarray, step: float) -> np.ndarray:
    """Second differences at zero, along each direction."""
    steps = step * directions
    values = function(np.vstack([np.zeros(steps.shape[1]), steps, -steps]))
    return (values[1:].reshape(2, -1).sum(axis=0) - 2 * values[0]) / step**2


def undetermined(route: Route) -> list[int]:
    """The tuned sds of blocks that the rows say nothing about. Any other gap is an error.

    The rows' covariance V is linear in the variances and covariances, and their Fisher information
    is the curvature of −½ log |V|, with flat weights integrated out. Its rank is the same
    everywhere, so it is found at a point where all are of a size. The correlation of two visits
    that no subject shares is not checked, since `completion` determines it.
    """
    spec = route.spec
    unshared = find_unshared_correlations(route)
    tuned = [i for i in spec.tuned if spec.hypers[i].kind != "number" and i not in unshared]
    of_blocks = {i for block in spec.blocks for i in block.hypers}
    scales = [i for i in tuned if i in of_blocks]
    others = [i for i in tuned if i not in of_blocks]
    idle = scales
    for wider in WIDER:
        if idle:
            information = _bends(_volume(route, idle, wider), np.eye(len(idle)), FAR)
            least = _least(route, wider)
            idle = [i for i, known in zip(idle, information, strict=True) if known < least]
    if not others:  # where one block's sd only stands in for another's, the curve is the same
        return idle

    rivals = [i for i in scales if i not in idle] if len(scales) <= NEWTON_UP_TO else []
    which = others + rivals
    volume = _volume(route, which)
    sizes, directions = np.linalg.eigh(_hessian(volume, len(which), NEAR))
    doubtful = directions.T[sizes < DOUBTFUL * max(sizes[-1], 1)]
    if doubtful.size:
        null = doubtful[_bends(volume, doubtful, FAR) < _least(route)]
        involved = [which[k] for k in np.flatnonzero((abs(null) > INVOLVED).any(axis=0))]
        if set(involved) & set(others):
            raise ValueError(_refusal([spec.hypers[i].name for i in involved], len(null)))
    return idle


def _least(route: Route, wider: float = 1.0) -> float:
    """The information that counts as some. Its rounding grows with the rows, and with the sds."""
    return LEAST_INFORMATION + ROUNDING_PER_ROW * route.stats.n * wider


def _refusal(names: list[str], gaps: int) -> str:
    if gaps >= len(names):
        fault = f"say nothing of {', '.join(names)}, since other terms already fit what it would"
    else:
        fault = f"cannot tell {', '.join(names)} apart: other values of them fit exactly as well"
    return f"the rows {fault}. Take a term out, or give it a prior and use method='nuts' or 'exact'"


def _volume(route: Route, which: list[int], wider: float = 1.0) -> Function:
    """−½ log |V|, as a function of relative changes in some variances and covariances."""
    spec = route.spec
    base = spec.start
    base[which] *= wider
    if spec.noise.sigma in spec.shown:
        # Beside a noise that is fixed very wide, no variance of the usual size would show.
        widening = max(2 * base[spec.noise.sigma] / spec.sigma.typical, 1)
        base[[i for i in spec.tuned if spec.hypers[i].is_scale]] *= widening
    return lambda changes: -route.evaluate(_changed(spec, base, which, changes), "log_volume") / 2


def _changed(spec: Spec, base: np.ndarray, which: list[int], changes: np.ndarray) -> np.ndarray:
    """θ with each variance times 1 + its change, and each covariance moved by its change."""
    moves = np.zeros((len(changes), len(base)))
    moves[:, which] = changes
    theta = base * np.sqrt(1 + moves)
    for varying in spec.covariances:
        for part in varying.correlated:
            if not set(part.hypers) <= set(spec.tuned):
                theta[:, part.hypers] = base[list(part.hypers)] + moves[:, part.hypers]
                continue
            sds = varying.sds_of(part)
            cov = np.eye(len(sds)) * (1 + moves[:, sds, None])
            for (a, b), i in zip(combinations(range(len(sds)), 2), part.hypers, strict=True):
                cov[:, a, b] = cov[:, b, a] = moves[:, i]
            factors, correlations = from_root(np.linalg.cholesky(cov))
            theta[:, sds] = base[sds] * factors
            theta[:, part.hypers] = correlations
    return theta
