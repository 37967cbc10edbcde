"""Draws of the hyperparameters and the weights, by a sampler or exactly."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from plumbfit.inference.oracle.conditional import Conditional
from plumbfit.inference.oracle.route import Route
from plumbfit.progress import stage


@dataclass(frozen=True, eq=False)
class Chains:
    """Draws, each array shaped (chain, draw, ...)."""

    theta: np.ndarray
    coordinates: np.ndarray
    form: str = "exact"
    stats: dict[str, np.ndarray] = field(default_factory=dict)  # the sampler's, by ArviZ's names
    others: np.ndarray | None = None  # the working effects of the route's kept factors
    largest: np.ndarray | None = None  # those of its eliminated one, if a sampler drew them too

    @property
    def effects(self) -> list[np.ndarray]:
        """Those of `others` and `largest` that it holds."""
        return [x for x in (self.others, self.largest) if x is not None]


def drawn_effects(route: Route, chains: Chains, step: int = 1) -> list[np.ndarray]:
    """Each factor's working effects (draws, levels, q), from chains that hold them all."""
    effects = {}
    if chains.others is not None:
        others = flat(chains.others[:, ::step])
        effects = {f: others[:, where] for f, where in route.places.items()}
    if route.eliminated is not None and chains.largest is not None:
        effects[route.eliminated] = flat(chains.largest[:, ::step])
    return [effects[f].reshape(-1, *shape) for f, shape in enumerate(route.stats.shape)]


def flat(draws: np.ndarray) -> np.ndarray:
    """(chain, draw, ...) as (draws, ...)."""
    return draws.reshape(draws.shape[0] * draws.shape[1], *draws.shape[2:])


@stage("drawing the weights")
def draw_weights(route: Route, theta: np.ndarray, rng: np.random.Generator) -> Chains:
    """Weights from their conditional at each θ, (chain, draw, hyperparameter)."""
    points = flat(theta)
    coordinates = np.empty((*theta.shape[:2], len(route.spec.names)))
    others = np.empty((*theta.shape[:2], route.kept_effects))
    white = rng.standard_normal((len(points), route.dimension))

    def draw(where: slice, conditional: Conditional) -> None:
        flat(coordinates)[where] = conditional.colour(white[where])
        if route.kept:
            flat(others)[where] = conditional.draw_rest(white[where])[:, : route.kept_effects]

    route.each_draw(draw, points)
    return Chains(theta, coordinates, others=others)
