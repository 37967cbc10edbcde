"""What the tests need under Student-t and censored noise, and a test that every mode is visited.

Given a draw of θ and the weights, each row's latent value has a known conditional. If the draw is
from the posterior, then after drawing those values it is still a draw of the weights given them,
which is Gaussian. So the tests of whitened weights apply as they are.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.special import softmax

from plumbfit.inference.oracle.chains import Chains, drawn_effects, flat
from plumbfit.inference.oracle.conditional import Conditional
from plumbfit.inference.oracle.latent import LatentRoute
from plumbfit.inference.oracle.modes import LatentOracle
from plumbfit.inference.oracle.objective import STEP, Objective
from plumbfit.inference.verifier.diagnostics import autocorrelation_time
from plumbfit.inference.verifier.verdict import Check
from plumbfit.models.spec import Spec

LEAST_SHARE = 0.01  # of the posterior, for a mode that the draws must visit
LEAST_SWITCHES = 100  # effective draws of which mode a chain is in
STREAM = 7  # keeps the latent values' random numbers apart from others


def _runs(route: LatentRoute, chains: Chains, step: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Runs of every `step`-th draw, and their residuals."""
    coordinates = flat(chains.coordinates[:, ::step])
    effects = drawn_effects(route, chains, step)
    length = route.run_length(0)
    for start in range(0, len(coordinates), length):
        where = slice(start, start + length)
        yield where, route.residuals(coordinates[where], [own[where] for own in effects])


def conditionals(
    route: LatentRoute, chains: Chains, step: int
) -> Iterator[tuple[slice, Conditional]]:
    """Runs of every `step`-th draw, and the weights' posterior given fresh latent values."""
    theta = flat(chains.theta[:, ::step])
    rng = np.random.default_rng([STREAM, *theta[0].view(np.uint64).tolist()])
    for where, residuals in _runs(route, chains, step):
        gaussian = route.noise.draw_latent(theta[where], route.held, residuals, rng)
        yield where, route.given(theta[where], gaussian)


def slopes(oracle: LatentOracle, chains: Chains, step: int) -> np.ndarray:
    """(draws, free): the gradient in η of the joint log density, at every `step`-th draw."""
    route = oracle.route
    spec = route.spec
    theta = flat(chains.theta[:, ::step])
    coordinates = flat(chains.coordinates[:, ::step])
    effects = drawn_effects(route, chains, step)
    runs = _runs(route, chains, step)
    of_rows = np.vstack([route.noise.slopes(theta[where], route.held, r) for where, r in runs])

    objective = Objective(route, spec.free, oracle.theta)

    def to_first_order(eta: np.ndarray) -> np.ndarray:
        moved = objective.theta(eta)
        likelihood = np.sum(of_rows * (moved - theta), axis=1)
        return objective.prior(eta) + _log_prior(spec, moved, coordinates, effects) + likelihood

    eta = spec.eta(theta, spec.free)
    steps = STEP * np.eye(len(spec.free))
    changes = [to_first_order(eta + one) - to_first_order(eta - one) for one in steps]
    return np.transpose(changes) / (2 * STEP)


def _log_prior(
    spec: Spec, theta: np.ndarray, coordinates: np.ndarray, effects: list[np.ndarray]
) -> np.ndarray:
    """log p(weights and effects | θ), but for a constant."""
    sds = spec.sds(theta)
    total = np.sum((coordinates / sds) ** 2 / 2 + np.log(sds), axis=1)
    for varying, own in zip(spec.varying, effects, strict=True):
        root = varying.root(theta)
        total += np.sum((own @ np.linalg.inv(root).mT) ** 2, axis=(1, 2)) / 2
        total += own.shape[1] * np.linalg.slogdet(root)[1]
    return -total


def check_modes(oracle: LatentOracle, chains: Chains) -> list[Check]:
    """Withhold a pass unless the chains move freely between all the modes that matter.

    Within one mode, draws would pass every other test.
    """
    if not oracle.searched:
        return [
            Check("modes", "w", "not tested", "with so many rows, no other mode was looked for")
        ]
    if len(oracle.modes) == 1:
        return []
    shares = softmax([mode.log_mass for mode in oracle.modes])
    inside = _nearest(oracle, chains)[..., None] == np.arange(len(shares))
    matters = shares >= LEAST_SHARE
    if matters.sum() == 1 and inside[..., matters].any(axis=1).all():
        return []
    switches = inside[..., 0].size / autocorrelation_time(inside[..., matters].astype(float))
    mixed = inside[..., matters].any(axis=1).all() and switches.min() >= LEAST_SWITCHES

    spec = oracle.route.spec
    means = np.array([spec.written(mode.conditional.mean[0]) for mode in oracle.modes])
    _, steps = oracle.at_peak.axes()
    sds = np.linalg.norm(spec.written.linear(steps), axis=0)
    name, values = "sigma", [mode.theta[spec.noise.sigma] for mode in oracle.modes]
    if spec.names:
        j = np.argmax(np.ptp(means, axis=0) / np.where(sds > 0, sds, np.inf))
        name, values = spec.names[j], list(means[:, j])
    each = zip(values, shares, inside.mean(axis=(0, 1)), strict=True)
    where = "; ".join(
        f"{mean:.3g} (roughly {share:.0%} of it, and {drawn:.0%} of the draws)"
        for mean, share, drawn in each
    )
    visits = "move between them" if mixed else "do not move freely between them"
    finding = f"the posterior has {len(shares)} modes, with {name} near {where}"
    status = "pass" if mixed else "inconclusive"
    return [Check("modes", "w", status, f"{finding}. The chains {visits}")]


def _nearest(oracle: LatentOracle, chains: Chains) -> np.ndarray:
    """(chain, draw): the mode whose curve is nearest each draw's."""
    curves = np.vstack([mode.residuals for mode in oracle.modes])
    pulls = curves * np.mean([mode.gaussian.precision[0] for mode in oracle.modes], axis=0)
    lengths = np.sum(pulls * curves, axis=1) / 2
    runs = _runs(oracle.route, chains, 1)
    nearest = [np.argmax(residuals @ pulls.T - lengths, axis=1) for _, residuals in runs]
    return np.concatenate(nearest).reshape(chains.theta.shape[:2])
