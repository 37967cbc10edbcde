"""A distribution of the hyperparameters, as weighted points."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

import numpy as np

from plumbfit.inference.oracle.objective import Objective
from plumbfit.models.hypers import Hyper
from plumbfit.models.spec import Spec

EDGE = 1.5  # a point this near a bound of η is held only by float64's range
RUNAWAY = 20  # and so is an sd under a flat prior, this many logs above its start
MOST_AT_EDGE = 1e-4  # of the mass


@dataclass(frozen=True, eq=False)
class Points:
    """T values of θ, and their probabilities."""

    theta: np.ndarray  # (T, hyperparameters)
    weight: np.ndarray  # (T,), summing to one
    log_evidence: float = np.nan
    # (d, 2, L): for each free hyperparameter, values of η and the exact distribution function there
    cdfs: np.ndarray | None = None
    effective: float = inf  # the number of independent draws that the points are worth
    reused: bool = False  # whether they serve query after query, so that their algebra is kept

    @classmethod
    def equal(cls, theta: np.ndarray, log_evidence: float = np.nan) -> Points:
        """Points of equal weight."""
        return cls(theta, np.full(len(theta), 1 / len(theta)), log_evidence)

    @classmethod
    def normalised(cls, objective: Objective, eta: np.ndarray, log_mass: np.ndarray) -> Points:
        """Points from masses that sum to the evidence. An improper posterior is refused."""
        mass = np.exp(log_mass - log_mass.max())
        weight = mass / mass.sum()
        _check_proper(objective, eta, weight)
        return cls(objective.theta(eta), weight, float(log_mass.max() + np.log(mass.sum())))


def _check_proper(objective: Objective, eta: np.ndarray, weight: np.ndarray) -> None:
    """Refuse mass that piles up where only float64 stops it."""
    low, high = objective.bounds
    at_edge = (eta < low + EDGE) | (eta > high - EDGE)
    for k, hyper in enumerate(objective.hypers):
        if hyper.prior.family == "flat":
            at_edge[:, k] |= (eta[:, k] - objective.centre[k]) / hyper.stretch > RUNAWAY
    shares = weight @ at_edge
    if shares.max() <= MOST_AT_EDGE:
        return
    k = shares.argmax()
    hyper = objective.hypers[k]
    if hyper.prior.bounds:
        raise ValueError(f"the data put {hyper.name} far outside the range of its prior; widen it")
    cause = f"neither the data nor its prior bound {hyper.name}"
    if k == objective.sigma and objective.route.stats.n:
        cause += " (is the target constant, or fitted exactly?)"
    raise ValueError(f"the posterior is improper: {cause}; fix it, or give a firmer prior")


def prior_theta(spec: Spec, base: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """Draws of θ from its priors. Hyperparameters without one take their values in `base`."""
    eta = np.empty((n, len(spec.free)))
    for k, i in enumerate(spec.free):
        grid, cdf = _prior_table(spec.hypers[i])
        eta[:, k] = np.interp(rng.random(n), cdf, grid)
    return spec.place(base, spec.free, eta)


def _prior_table(hyper: Hyper) -> tuple[np.ndarray, np.ndarray]:
    """Values of η, and the prior's distribution function there. A wide grid finds where it lies."""

    def masses(grid: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            density = np.nan_to_num(hyper.log_prior(grid), nan=-np.inf)
        return np.exp(density - density.max())

    reach = 200 if hyper.stretch else 25
    wide = np.linspace(-reach, reach, 40_001)
    used = wide[masses(wide) > 1e-12]
    grid = np.linspace(used[0] - 0.01, used[-1] + 0.01, 8001)
    mass = masses(grid)
    return grid, (mass.cumsum() - mass / 2) / mass.sum()
