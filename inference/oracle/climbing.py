"""Climb from a point of the hyperparameters to the nearest peak.

A route evaluates many points for little more than the price of one. SciPy's optimisers ask for one
at a time, so a few hyperparameters take Newton's method, whose differences and line search are two
batches a step. It also gives the curvature that quadrature needs. For many, SciPy's L-BFGS serves.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plumbfit.inference.oracle.objective import STEP, Objective

NEWTON_UP_TO = 10  # hyperparameters
# It serves more where no slope has a closed form, if a Hessian takes under so many seconds.
CHEAP_NEWTON_UP_TO, HESSIAN_SECONDS = 24, 0.1
MOST_STEPS = 200
BOX, MOST_BOXES = 1.0, 30  # in η either way, for a quasi-Newton search that has stalled
LONGEST_STEP = 3.0  # in η along any axis, where the curvature is too slight to trust
LEAST_CURVATURE = 1e-9
LENGTHS = np.array([1, 2, 8, 0.4, 0.1, 1e-2, 1e-3, 1e-5])  # of a step that are tried, best first
SHORT_STEP = 0.01  # a last step this short is taken untried
# The search stops when a step promises to gain fewer nats than this, beyond rounding.
ENOUGH, ENOUGH_IF_DEAR = 1e-8, 1e-5
CONVERGED = 1e-4  # nats; with more still to gain, a search that stopped has failed
DEAR_SECONDS = 2e-3  # if one θ takes longer, points are no longer nearly free
REFRESH_EVERY, FIRST_REFRESH = 5, 2  # the steps at which dear mixed derivatives are computed
WEAKEST_CURVATURE = 0.1  # about that of a weak prior on a log sd


@dataclass(frozen=True, eq=False)
class Peak:
    """A local maximum of an objective."""

    eta: np.ndarray
    value: float
    curvature: np.ndarray  # (d, d): minus the Hessian
    converged: bool

    @property
    def root(self) -> np.ndarray:
        """A root of the Laplace covariance, no wider than a weak prior's."""
        values, vectors = np.linalg.eigh(self.curvature)
        return np.linalg.cholesky(vectors / np.maximum(abs(values), WEAKEST_CURVATURE) @ vectors.T)

    @property
    def log_mass(self) -> float:
        """Laplace's approximation of the log integral around the mode, up to a constant."""
        return self.value + float(np.log(np.diag(self.root)).sum())


def climb(objective: Objective, eta: np.ndarray) -> Peak:
    """The peak nearest η."""
    d = len(eta)
    is_cheap = d <= CHEAP_NEWTON_UP_TO and objective.route.evaluations_in(HESSIAN_SECONDS) > d * d
    if d <= NEWTON_UP_TO or (is_cheap and not objective.closed.any()):
        return _newton(objective, eta)
    return _quasi_newton(objective, eta)


def hessian_directions(d: int) -> np.ndarray:
    """The axes, and the sums of each pair of them. Second differences along these fix a Hessian."""
    axes = np.eye(d)
    i, j = np.triu_indices(d, 1)
    return np.vstack([axes, axes[i] + axes[j]])


def hessian_from(bends: np.ndarray, d: int) -> np.ndarray:
    """The Hessian, from the second derivatives along `hessian_directions`."""
    i, j = np.triu_indices(d, 1)
    hessian = np.diag(bends[:d])
    hessian[i, j] = hessian[j, i] = (bends[d:] - bends[i] - bends[j]) / 2
    return hessian


def _newton(objective: Objective, eta: np.ndarray) -> Peak:
    d = len(eta)
    directions = STEP * hessian_directions(d)
    low, high = objective.bounds
    dear = objective.route.evaluations_in(DEAR_SECONDS) < 1
    enough = ENOUGH_IF_DEAR if dear else ENOUGH

    value = objective(eta[None])[0]
    curvature = np.eye(d)
    gain = np.inf
    for turn in range(MOST_STEPS):
        whole = not dear or turn % REFRESH_EVERY == FIRST_REFRESH
        offsets = directions if whole else directions[:d]
        up, down = objective(eta + np.vstack([offsets, -offsets])).reshape(2, -1)
        if not np.isfinite(value + up + down).all():
            break
        slope = (up - down)[:d] / (2 * STEP)
        bends = (2 * value - up - down) / STEP**2
        if whole:
            curvature = hessian_from(bends, d)
        else:
            np.fill_diagonal(curvature, bends)

        blocked = ((eta <= low) & (slope < 0)) | ((eta >= high) & (slope > 0))
        step = _newton_step(slope, curvature, ~blocked)
        gain = float(step @ slope)
        if gain < enough + 1e-14 * abs(value):
            if abs(step).max() < SHORT_STEP:
                eta = np.clip(eta + step, low, high)
            break

        trials = np.clip(eta + LENGTHS[:, None] * step, low, high)
        tried = objective(trials[:2] if dear else trials)
        if dear and tried.max() <= value:
            tried = objective(trials)
        if tried.max() <= value:
            break
        eta, value = trials[tried.argmax()], tried.max()
    return Peak(eta, float(value), curvature, gain < CONVERGED)


def _newton_step(slope: np.ndarray, curvature: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Newton's step in the free coordinates. It goes uphill even where the surface is a saddle."""
    sizes, axes = np.linalg.eigh(np.where(np.outer(free, free), curvature, 0))
    along = np.where(free, slope, 0) @ axes
    least = np.maximum(abs(along) / LONGEST_STEP, LEAST_CURVATURE)
    return axes @ (along / np.maximum(abs(sizes), least))


def _quasi_newton(objective: Objective, eta: np.ndarray) -> Peak:
    """L-BFGS. The curvature that it reports is only the diagonal.

    A long step can land where rounding defeats the algebra, which ends SciPy's search. So it is
    taken up again within a box about the best point so far, for as long as that gains anything.
    """
    peak = _within(objective, eta, objective.bounds)
    for _ in range(MOST_BOXES):
        box = np.clip(peak.eta + np.array([[-BOX], [BOX]]), *objective.bounds)
        before, peak = peak, _within(objective, peak.eta, box)
        if not peak.value > before.value + ENOUGH:
            break
    return peak


def _within(objective: Objective, eta: np.ndarray, bounds: np.ndarray) -> Peak:
    from scipy.optimize import minimize

    def loss(eta: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(invalid="ignore"):
            value, slope = objective.with_slope(eta)
        return -value, -slope

    options = {"ftol": 1e-14, "gtol": 1e-6, "maxiter": 2000, "maxcor": 30}
    best = minimize(loss, eta, jac=True, method="L-BFGS-B", bounds=bounds.T, options=options)
    value, slope = objective.with_slope(best.x)
    steps = STEP * np.eye(len(eta))
    bends = (2 * value - objective(best.x + steps) - objective(best.x - steps)) / STEP**2
    gain = np.max(slope**2 / np.maximum(abs(bends), 1))
    return Peak(best.x, float(value), np.diag(bends), bool(gain < CONVERGED))
