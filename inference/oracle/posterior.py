"""What every method returns: weighted points of θ, and sampled weights if there are any."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from plumbfit.design.stats import Stats
from plumbfit.inference.oracle.chains import Chains, draw_weights, drawn_effects, flat
from plumbfit.inference.oracle.conditional import Conditional
from plumbfit.inference.oracle.information import error_axes
from plumbfit.inference.oracle.length_slices import slice_by_length
from plumbfit.inference.oracle.nodes import compress
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.oracle.optimise import Optimum
from plumbfit.inference.oracle.points import Points
from plumbfit.inference.oracle.query import Query
from plumbfit.inference.oracle.route import Route
from plumbfit.models.spec import Spec

NUDGE = 1e-4  # standard errors of θ, for the slope of a function of it
MIN_DOF = 1.0  # fewer, as for a variance that is nearly zero, would give an interval no ends
HELD_CELLS = 2**23  # the nodes' conditionals are kept between chunks of rows, if no larger


@dataclass(frozen=True)
class Tuning:
    """How a maximisation ended."""

    effective_parameters: float
    converged: bool
    boundary: tuple[str, ...]  # hyperparameters whose best value is an end of their range

    @classmethod
    def of(cls, route: Route, optimum: Optimum) -> Tuning:
        """The report on an optimum."""
        return cls(route.effective_parameters(optimum.theta), optimum.converged, optimum.boundary)


@dataclass(frozen=True, eq=False)
class Settled:
    """What a posterior worked out while it had its rows, if its route now has only a table."""

    nodes: Points
    nudged: Points | None
    drift: np.ndarray


def maximised(method: str) -> str:
    """The scalar of a conditional that a method maximises."""
    return "log_likelihood" if method == "ml" else "log_evidence"


def compute_satterthwaite_dof(variances: np.ndarray, nudged: np.ndarray) -> np.ndarray:
    """Return 2 v² / Var(v), from variances v (1, n) and their values (k, n) at `nudged` points."""
    gradient = (nudged - variances) / np.where(variances > 0, variances, 1) / NUDGE
    return np.maximum(2 / np.maximum(np.sum(gradient**2, axis=0), 1e-12), MIN_DOF)


@dataclass(frozen=True, eq=False)
class Posterior:
    """A mixture of the route's Gaussians over the points. After ml or reml there is one point."""

    route: Route
    method: str
    points: Points
    seed: int = 0
    tuning: Tuning | None = None
    sampled: Chains | None = None  # by NUTS
    dof: float = np.inf  # of Student-t intervals, where all have the same
    shape: tuple[int, int] = (4, 1000)  # chains and draws
    stored: Chains | None = None  # independent draws that were made before it was saved
    settled: Settled | None = None

    @classmethod
    def given(cls, route: Route, theta: np.ndarray) -> Posterior:
        """The posterior of the weights at one θ."""
        return cls(route, "exact", Points.equal(theta[None]))

    @property
    def spec(self) -> Spec:
        """The priors that it was computed under."""
        return self.route.spec

    @property
    def stats(self) -> Stats:
        """The sums over its rows."""
        return self.route.stats

    @property
    def by_likelihood(self) -> bool:
        """Whether it is an estimate by ml or reml."""
        return self.method in ("ml", "reml")

    def raise_if_not_finite(self) -> None:
        """Raise RuntimeError if a point of θ, the evidence or a sampler's draw is NaN or inf."""
        points, sampled = self.points, self.sampled
        quantities = {"hyperparameters": [points.theta], "posterior probabilities": [points.weight]}
        if self.route.is_integrable:
            quantities["log evidence"] = [np.array(points.log_evidence)]
        if sampled:
            quantities["draws"] = [sampled.theta, sampled.coordinates, *sampled.effects]
        for name, arrays in quantities.items():
            if not all(np.isfinite(array).all() for array in arrays):
                raise RuntimeError(
                    f"method={self.method!r} gave NaN or infinity in the {name}, so there is no "
                    "fit. Rescale the data or narrow the priors if either is extreme; otherwise "
                    "this is a fault in plumbfit"
                )

    def moved(self, points: Points) -> Posterior:
        """The same regression at other points of θ."""
        return replace(self, points=points, sampled=None, stored=None)

    def redrawn(self, seed: int, shape: tuple[int, int]) -> Posterior:
        """The same points, with other, independent draws."""
        return replace(self, seed=seed, shape=shape, sampled=None, stored=None)

    def grown(self, route: Route, old: np.ndarray) -> Posterior:
        """The same posterior over more weights. No row informs those that are not `old`."""
        sampled = self.sampled
        if sampled:
            sds = route.spec.sds(flat(sampled.theta)).reshape(*self.shape, -1)
            coordinates = sds * np.random.default_rng([self.seed, 6]).standard_normal(sds.shape)
            coordinates -= coordinates.mean(axis=(0, 1))  # their mean is known exactly
            coordinates[..., old] = sampled.coordinates
            sampled = replace(sampled, coordinates=coordinates)
        settled = self.settled
        if settled:
            settled = replace(settled, drift=np.zeros(len(old)))
            settled.drift[old] = self.drift
        return replace(self, route=route, sampled=sampled, stored=None, settled=settled)

    # Points of θ.

    @cached_property
    def nodes(self) -> Points:
        """A few of the points, reweighted to keep the moments of θ, for work on many rows."""
        return self.settled.nodes if self.settled else compress(self.route, self.points)

    @cached_property
    def centre(self) -> np.ndarray:
        """The point of θ that is nearest their mean."""
        theta, weight = self.points.theta, self.points.weight
        eta = self.spec.eta(theta, self.spec.free)
        squares = (eta - weight @ eta) ** 2
        return theta[np.sum(squares / (weight @ squares + 1e-300), axis=1).argmin()]

    @cached_property
    def nudged(self) -> Points | None:
        """The centre, with the tuned hyperparameters moved by NUDGE along each of their errors."""
        if self.settled:
            return self.settled.nudged
        boundary = self.tuning.boundary if self.tuning else ()
        which = [i for i in self.spec.tuned if self.spec.hypers[i].name not in boundary]
        if not which:
            return None
        objective = Objective(self.route, which, self.centre, maximised(self.method))
        axes = error_axes(objective, self.centre)
        if not len(axes):
            return None
        theta = objective.theta(self.spec.eta(self.centre, which) + NUDGE * axes)
        return replace(Points.equal(theta), reused=True)

    def mixture(self, points: Points, more: int = 0) -> Iterator[tuple[slice, Conditional]]:
        """Runs of the points and their conditionals, leaving room for `more` cells at each θ."""
        route = self.route
        if points.reused and len(points.weight) * (route.held_cells + more) <= HELD_CELLS:
            if points not in self._held:
                self._held[points] = route.at(points.theta)
            yield slice(None), self._held[points]
        else:
            yield from route.runs(points.theta, route.query_cells + more)

    @cached_property
    def _held(self) -> dict[Points, Conditional]:
        return {}

    # Moments.

    @cached_property
    def mean(self) -> np.ndarray:
        """Of the coordinates."""
        if self.sampled:
            return flat(self.sampled.coordinates).mean(axis=0)
        if self.settled:
            return self._mean_over(self.nodes) + self.settled.drift
        return self._mean_over(self.nodes if len(self.points.weight) == 1 else self.points)

    @cached_property
    def drift(self) -> np.ndarray:
        """What the nodes' mean lacks."""
        return self.mean - self._mean_over(self.nodes)

    def _mean_over(self, points: Points) -> np.ndarray:
        is_grid = points.cdfs is not None
        runs = (
            slice_by_length(self.route).runs(points.theta, self.route.query_cells)
            if is_grid
            else self.mixture(points)
        )
        return np.sum([points.weight[where] @ given.mean for where, given in runs], axis=0)

    @cached_property
    def cov(self) -> np.ndarray:
        """Of the weights as written."""
        written = self.spec.written
        if self.sampled:
            root = written.linear(flat(self.sampled.coordinates) - self.mean)
            return root.T @ root / (len(root) - 1)
        P = self.route.dense_size
        cov = np.zeros((len(self.mean), len(self.mean)))
        own = []
        points = self.nodes if self.settled else self.points
        for where, given in self.mixture(points, len(self.mean) * P):
            weight = points.weight[where]
            # The steps that c takes, and lastly that from the mean of all θ to the mean at each.
            steps = given.coordinates(given.rest, affine=np.arange(P + 1) == P)
            steps[:, -1] -= self.mean
            root = written.linear(flat(steps * np.sqrt(weight)[:, None, None]))
            cov += root.T @ root
            own.append(weight @ given.own_variances)
        return cov + self.route.own_covariance(np.sum(own, axis=0))

    # Draws.

    def draw_theta(self, n: int, rng: np.random.Generator, even: bool = False) -> np.ndarray:
        """Independent draws of θ; if `even`, each margin is an even sweep of its quantiles."""
        points = self.points
        picks = rng.choice(len(points.weight), n, p=points.weight)
        theta = points.theta[picks]
        if points.cdfs is None:
            return theta
        for i, (eta, cdf) in zip(self.spec.free, points.cdfs, strict=True):
            # Spread each draw over its cell of the grid. The cells rise with the stated value.
            hyper = self.spec.hypers[i]
            _, cell = np.unique(hyper.stated(points.theta[:, i]), return_inverse=True)
            mass = np.bincount(cell, points.weight)
            u = np.cumsum(mass)[cell[picks]] - mass[cell[picks]] * rng.random(n)
            if even:
                u = (u.argsort().argsort() + 0.5) / n
            theta[:, i] = hyper.value(np.interp(u, cdf, eta))
        return theta

    @cached_property
    def chains(self) -> Chains:
        """NUTS's draws, or independent ones."""
        made = self.sampled or self.stored
        if made:
            return made
        rng = np.random.default_rng([self.seed, 1])
        theta = self.draw_theta(prod(self.shape), rng)
        if np.isfinite(self.dof):  # a Student-t is a normal whose scale varies
            stretch = np.sqrt(self.dof / rng.chisquare(self.dof, len(theta)))
            theta[:, self.spec.noise.sigma] *= stretch
        return draw_weights(self.route, theta.reshape(*self.shape, -1), rng)

    def draw_effects(self) -> Iterator[tuple[slice, list[np.ndarray]]]:
        """For each run of the draws, every factor's working effects, (draws, levels, q)."""
        route, chains = self.route, self.chains
        if not route.gaussian:
            yield slice(None), drawn_effects(route, chains)
            return
        assert chains.others is not None
        rng = np.random.default_rng([self.seed, 2])
        c = np.hstack([flat(chains.others), flat(chains.coordinates)[:, route.inner]])
        cells = route.eliminated_effects * max(q for _, q in self.stats.shape)
        for where, conditional in route.over_draws(flat(chains.theta), cells):
            white = rng.standard_normal((len(c[where]), route.eliminated_effects))
            effects = conditional.effects(c[where], white)
            yield where, [effects[f] for f in sorted(effects)]

    def draws_of(self, query: Query, rng: np.random.Generator) -> np.ndarray:
        """(draws, n): a query at each draw. A new level gets a fresh effect in each."""
        chains = self.chains
        values = query.offset + flat(chains.coordinates) @ query.A.T
        if not query.Z:
            return values
        for where, effects in self.draw_effects():
            theta = flat(chains.theta)[where]
            for varying, Z, fitted in zip(self.spec.varying, query.Z, effects, strict=True):
                n, levels, q = fitted.shape
                standard = rng.standard_normal((n, Z.shape[1] // q - levels, q))
                every = np.concatenate([fitted, standard @ varying.root(theta).mT], axis=1)
                values[where] += (Z @ every.reshape(n, -1).T).T
        return values
