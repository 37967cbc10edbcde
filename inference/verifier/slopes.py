"""Tests of the hyperparameters that need only the slope of their exact log density.

They serve where importance sampling is too weak to give the marginals. For draws η of the
posterior, with slopes g = ∇ log p(η | t), integration by parts gives E g = 0 and
E (η − any constant) g = −1 for each hyperparameter: Stein's identity.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from plumbfit.inference.oracle.chains import Chains, flat
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.oracle.modes import LatentOracle
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.verifier import latent
from plumbfit.inference.verifier.montecarlo import Batches, rank_time, thinning
from plumbfit.inference.verifier.verdict import HYPERS, LOCAL, SIZES, Check, judged, too_few
from plumbfit.models.blocks import local_scales
from plumbfit.models.spec import Spec

SECONDS = 3.0  # the budget
OVERHEAD = 5e-4  # seconds, for each slope


def check_slopes(oracle: Oracle, theta: np.ndarray) -> tuple[list[Check], list[str]]:
    """The checks of θ (chain, draw, hyperparameter), and what they could have missed."""
    route = oracle.route
    spec = route.spec
    objective = Objective(route, spec.free, oracle.theta)
    each = 2 * np.sum(~objective.closed) + 2 + len(spec.noise.others)  # evaluations for one slope
    affordable = route.evaluations_in(SECONDS, OVERHEAD / each) / each
    step = thinning(theta.shape, affordable, sticky=not spec.has_marginals)
    eta = flat(spec.eta(theta[:, ::step], spec.free))
    with np.errstate(all="ignore"):
        slopes = np.array([objective.slope(x) for x in eta])
    return _judged(spec, theta, step, slopes)


def check_joint_slopes(oracle: LatentOracle, chains: Chains) -> tuple[list[Check], list[str]]:
    """The same from the joint density of θ and the weights, for which the identity holds too."""
    step = thinning(chains.theta.shape, oracle.route.evaluations_in(SECONDS))
    with np.errstate(all="ignore"):
        slopes = latent.slopes(oracle, chains, step)
    return _judged(oracle.route.spec, chains.theta, step, slopes)


def _judged(
    spec: Spec, theta: np.ndarray, step: int, slopes: np.ndarray
) -> tuple[list[Check], list[str]]:
    """The checks, from the slopes (draws, free) at every `step`-th draw."""
    every = spec.eta(theta, spec.free)
    slopes = slopes.reshape(every[:, ::step].shape)
    names = np.array([spec.hypers[i].name for i in spec.free])
    # Among a horseshoe's many local scales, an error in one other would be lost.
    is_local = np.isin(spec.free, local_scales(spec.blocks))
    sets = {HYPERS: ~is_local, LOCAL: is_local} if is_local.any() else {HYPERS: ~is_local}
    checks, power = [], []
    for quantity, own in sets.items():
        if own.any():
            found = _judged_set(
                quantity, names[own], every[..., own], step, slopes[..., own], 1 / len(sets)
            )
            checks += found[0]
            power += found[1]
    return checks, power


def _judged_set(
    quantity: str, names: np.ndarray, every: np.ndarray, step: int, slopes: np.ndarray, share: float
) -> tuple[list[Check], list[str]]:
    """The same for one set of hyperparameters, which gets this share of the tests' sizes."""
    eta = every[:, ::step]
    with np.errstate(all="ignore"):
        spreads = _in_sds(1 + (eta - every.mean(axis=(0, 1))) * slopes)
        slopes = _in_sds(slopes)

    shifts = slopes.mean(axis=(0, 1))
    j = abs(shifts).argmax()
    misplaced = (
        f"{names[j]} is too {'low' if shifts[j] > 0 else 'high'}: the exact density's slope at its "
        f"draws averages {shifts[j]:.2g} of its own sd, not 0"
    )
    batches = Batches.of(eta.shape, rank_time(every).max() / step)
    if batches is None:
        chance = 2 * special.ndtr(-abs(shifts[j])) if np.isfinite(shifts[j]) else 1.0
        return [too_few("location", quantity, chance, misplaced)], []

    widths = spreads.mean(axis=(0, 1))
    k = abs(widths).argmax()
    misscaled = f"the sd of {names[k]} is too {'small' if widths[k] > 0 else 'large'}"
    location = batches.test(batches.split(slopes).mean(axis=1))
    scale = batches.test(batches.split(spreads).mean(axis=1))
    size = share * SIZES["hyper location"]
    checks = [
        judged("location", quantity, location.p, size, misplaced),
        judged("scale", quantity, scale.p, share * SIZES["hyper other"], misscaled),
    ]
    one = "a hyperparameter" if quantity == HYPERS else "a local scale"
    return checks, [f"{location.detectable(size):.2g} sd in {one}"]


def _in_sds(x: np.ndarray) -> np.ndarray:
    """Each series in (chain, draw, k) in units of its own sd, but not centred."""
    return x / (x.std(axis=(0, 1)) + 1e-100)
