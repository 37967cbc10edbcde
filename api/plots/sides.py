"""The two sides that a sampler's plots compare: its draws, and the exact posterior.

A *quantity* is a free hyperparameter or a weight.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from plumbfit.analysis.mixture import Mixture
from plumbfit.analysis.result import Result
from plumbfit.inference.oracle.chains import Chains, draw_weights, flat
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.query import Query
from plumbfit.inference.verifier.foreign import read
from plumbfit.models.spec import Spec
from plumbfit.plots.canvas import Names, chosen, plain

ORACLE_DRAWS = 10_000  # that the exact side's points are worth, beside a NUTS run
HYPER_DRAWS = 200_000  # so many, and so evenly spread, that their own error does not show
HYPER_CELLS = 10**7  # the most numbers that those draws may hold
JOINT_SECONDS = 1.0  # of algebra, for exact draws of the weights
JOINT_DRAWS = (2000, 40_000)  # the fewest and the most, however long they take
SECONDS_A_WEIGHT = 1e-7  # to draw it, once θ's factorisation is known

# Where a distribution function is worked out: closely in the middle, and far into the tails.
PROBABILITIES = 1 / (1 + np.exp(-np.linspace(-9, 9, 1201)))
STANDARD_SCORES = np.sinh(np.linspace(-6, 6, 2001)) / 8

# A report draws several plots of one fit, and they share its oracle.
_ORACLES: WeakKeyDictionary[Result, Oracle] = WeakKeyDictionary()


def free_names(spec: Spec) -> list[str]:
    """The names of the hyperparameters that have a posterior."""
    return [spec.hypers[i].name for i in spec.free]


def quantities(spec: Spec, theta: np.ndarray, coordinates: np.ndarray) -> dict[str, np.ndarray]:
    """The free hyperparameters and then the weights, by name, from flat draws."""
    weights = dict(zip(spec.names, spec.written(coordinates).T, strict=True))
    return _hypers(spec, theta) | weights


def _hypers(spec: Spec, theta: np.ndarray) -> dict[str, np.ndarray]:
    values = spec.report(theta)
    return {name: values[name] for name in free_names(spec)}


def pick(spec: Spec, only: Names, most: int) -> list[str]:
    """The quantities asked for; or else hyperparameters, and weights from all along the formula."""
    hypers = free_names(spec)
    if only is not None:
        return chosen(only, hypers + spec.names, "weight or free hyperparameter")
    # Hyperparameters get just over half of the places, and any that the weights cannot fill.
    hypers = hypers[: max(most // 2 + 1, most - len(spec.names))]
    weights = min(most - len(hypers), len(spec.names))
    places = np.linspace(0, len(spec.names) - 1, weights)
    return hypers + [spec.names[round(j)] for j in places]


@dataclass(frozen=True, eq=False)
class Sides:
    """The exact posterior, and any draws of the same quantities. Scales are given in log₁₀."""

    exact: Posterior
    chains: Chains | None

    @classmethod
    def of(cls, result: Result, draws: Any, names: Mapping[str, Any] | None) -> Sides:
        """With another sampler's `draws`, or else the fit's own if it has any."""
        route = result.posterior.route
        if not route.gaussian:
            raise ValueError("under this noise there are no exact marginals; use kind='trace'")
        if not route.spec.has_marginals:
            raise ValueError("with a horseshoe there are no exact marginals; use kind='trace'")
        points = result.posterior.points
        chains = result.posterior.sampled
        if draws is not None:
            route = result.problem.route
            oracle, chains, _ = read(route, result.design.factors, draws, names)
            points = oracle.points
        elif chains:
            if result not in _ORACLES:
                _ORACLES[result] = Oracle.of(route, ORACLE_DRAWS)
            points = _ORACLES[result].points
        return cls(Posterior(route, "exact", points, 0), chains)

    @property
    def spec(self) -> Spec:
        """The priors that both sides are under."""
        return self.exact.spec

    def label(self, name: str) -> str:
        """A quantity's name on an axis."""
        text = plain(name, most=30)
        return f"log₁₀ {text}" if name in self._logged else text

    @cached_property
    def sampled(self) -> dict[str, np.ndarray]:
        """The sampler's draws of every quantity."""
        assert self.chains
        theta = flat(self.chains.theta)
        coordinates = flat(self.chains.coordinates)
        return self._scaled(quantities(self.spec, theta, coordinates))

    @cached_property
    def hypers(self) -> dict[str, np.ndarray]:
        """Exact draws of the hyperparameters alone, which are cheap."""
        n = min(HYPER_DRAWS, HYPER_CELLS // len(self.spec.hypers))
        theta = self.exact.draw_theta(n, np.random.default_rng(0), even=True)
        return self._scaled(_hypers(self.spec, theta))

    @cached_property
    def joint(self) -> dict[str, np.ndarray]:
        """Exact joint draws of every quantity."""
        route = self.exact.route
        rng = np.random.default_rng(0)
        affordable = route.evaluations_in(JOINT_SECONDS, SECONDS_A_WEIGHT * len(self.spec.names))
        theta = self.exact.draw_theta(int(np.clip(affordable, *JOINT_DRAWS)), rng)
        [coordinates] = draw_weights(route, theta[None], rng).coordinates
        return self._scaled(quantities(self.spec, theta, coordinates))

    def margin(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Some values of a quantity, and its exact distribution function there."""
        if name not in self.spec.names:
            return np.quantile(self.hypers[name], PROBABILITIES), PROBABILITIES
        selector = np.eye(1, len(self.spec.names), self.spec.names.index(name))
        written = self.spec.written
        query = Query(selector @ written.origin, written.pull(selector))
        mixture = Mixture.of(self.exact, query)
        x = mixture.mean + mixture.sd * STANDARD_SCORES
        return x, mixture.cdf(x)

    @cached_property
    def _logged(self) -> set[str]:
        return {hyper.name for hyper in self.spec.hypers if hyper.is_scale} - set(self.spec.names)

    def _scaled(self, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: np.log10(x) if name in self._logged else x for name, x in values.items()}
