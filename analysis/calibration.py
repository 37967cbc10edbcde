"""Draws from the prior, and simulation-based calibration (Talts et al., 2018)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import chdtrc

from plumbfit.analysis.problem import Problem
from plumbfit.design.stats import Rows
from plumbfit.inference.oracle.modes import oracle_for
from plumbfit.inference.oracle.points import prior_theta
from plumbfit.inference.oracle.routes import route_on
from plumbfit.models.latent import as_recorded, with_target
from plumbfit.models.spec import Spec
from plumbfit.progress import counted

KEPT = 99  # draws of each replication, so that a rank takes one of 100 values
THINNING = 4  # NUTS's steps between those draws, since ranks need them nearly independent
CHART_DRAWS = 200  # that the oracle's points are worth; here they only shape the sampler's chart
SIZE = 0.002  # the chance of a false alarm
DEGREE = 4  # of the polynomials in the ranks that are tested
STREAM = 4  # keeps these random numbers apart from others that come from the same seed


def draw_prior(
    spec: Spec, base: np.ndarray, n: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """θ and coordinates from the prior. A hyperparameter without one has its value in `base`."""
    theta = prior_theta(spec, base, n, rng)
    return theta, spec.sds(theta) * rng.standard_normal((n, len(spec.names)))


def simulate(
    spec: Spec, theta: np.ndarray, coordinates: np.ndarray, rows: Rows, rng: np.random.Generator
) -> np.ndarray:
    """(draws, rows): targets, less the design's shift, with fresh group effects and noise."""
    t = spec.working(coordinates) @ rows.X.T + rows.known
    for varying, group in zip(spec.varying, rows.groups, strict=True):
        standard = rng.standard_normal((len(theta), group.levels, group.Z.shape[1]))
        effects = standard @ varying.root(theta).mT
        t += (group.matrix @ effects.reshape(len(theta), -1).T).T
    return as_recorded(rows, t + spec.noise.draw(theta, rows, rng))


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The rank of each true value among `draws` posterior draws, for every replication."""

    ranks: dict[str, np.ndarray]
    draws: int

    @property
    def p_values(self) -> dict[str, float]:
        """Neyman's smooth test of uniformity, which sees a tilt, a hump, a U or heavy ends."""
        grid = np.linspace(-1, 1, self.draws + 1)
        orthonormal, _ = np.linalg.qr(np.vander(grid, DEGREE + 1, increasing=True))
        polynomials = orthonormal[:, 1:] * np.sqrt(len(grid))  # mean 0, variance 1 if uniform
        p_values = {}
        for name, ranks in self.ranks.items():
            statistic = np.sum(polynomials[ranks].sum(axis=0) ** 2) / len(ranks)
            p_values[name] = float(chdtrc(DEGREE, statistic))
        return p_values

    @property
    def status(self) -> str:
        """Either "pass" or "fail", over all the quantities together."""
        bonferroni = min(self.p_values.values()) * len(self.ranks)
        return "fail" if bonferroni < SIZE else "pass"

    def __repr__(self) -> str:
        name, p = min(self.p_values.items(), key=lambda item: item[1])
        return (
            f"Calibration: {self.status}. Over {len(self.ranks[name]):,} replications, the least "
            f"uniform of {len(self.ranks)} quantities is {name} (p = {p:.2g})."
        )


def calibrate(problem: Problem, truth: Spec, replications: int, seed: int) -> Calibration:
    """Simulate from `truth` on a problem's design, and sample under its own priors."""

    from plumbfit.inference.sampler import nuts

    spec = problem.spec
    rows = problem.rows()
    if not (spec.proper and truth.proper) or spec.tuned or truth.tuned:
        raise ValueError("calibration needs proper priors: none 'flat', and none by 'evidence'")
    if _outline(spec) != _outline(truth):
        raise ValueError("the model to simulate from must have the same columns and group terms")
    rng = np.random.default_rng([seed, STREAM])
    theta, coordinates = draw_prior(truth, truth.start, replications, rng)
    free = [spec.hypers[i].name for i in spec.free]

    def named(model: Spec, theta: np.ndarray, coordinates: np.ndarray) -> dict[str, Any]:
        values = model.report(theta)
        hypers = {name: values[name] for name in free if name in values}
        return dict(zip(spec.names, model.written(coordinates).T, strict=True)) | hypers

    true = named(truth, theta, coordinates)
    ranks = {name: np.empty(replications, int) for name in true}
    for r in counted("replications", range(replications)):
        [t] = simulate(truth, theta[[r]], coordinates[[r]], rows, rng)
        simulated = partial(with_target, rows, t)
        oracle = oracle_for(route_on(spec, simulated()), CHART_DRAWS)
        shape = 1, KEPT * THINNING
        chains = nuts.sample(oracle, problem.design, simulated, shape, int(rng.integers(2**63)))
        drawn = named(spec, chains.theta[0, ::THINNING], chains.coordinates[0, ::THINNING])
        for name, values in true.items():
            ranks[name][r] = np.sum(drawn[name] < values[r])
    return Calibration(ranks, KEPT)


def _outline(spec: Spec) -> list[Any]:
    """What two models must share for one to be fitted to the other's simulations."""
    return [spec.names, spec.noise.kind, *(varying.names for varying in spec.varying)]
