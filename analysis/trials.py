"""Quick fits, by which the bases of smooths are chosen for the user."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plumbfit.costs import warn_if_long
from plumbfit.design.design import Design
from plumbfit.design.formula import squeezed
from plumbfit.design.stats import Rows, Stats
from plumbfit.design.survey import Survey, check_held
from plumbfit.inference.oracle.climbing import Peak
from plumbfit.inference.oracle.latent import LatentRoute
from plumbfit.inference.oracle.modes import find_smooth_modes
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.oracle.optimise import find_trial_modes
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.oracle.routes import route_for
from plumbfit.models.latent import Latent
from plumbfit.models.process import Process
from plumbfit.models.recipe import BY_EVIDENCE, Recipe
from plumbfit.models.resolve import resolve

PRODUCTS = 2e10  # that BLAS makes in a second, roughly
DECOMPOSING = 10  # rows for each column, whose summing costs as much as decomposing the sums

Choices = dict[str, dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Trial:
    """A fit at the peak of θ, with some choice of the bases."""

    choices: Choices
    design: Design
    stats: Stats
    stand_in: Rows | None
    objective: Objective
    modes: list[Peak]  # the highest first
    log_evidence: float

    @classmethod
    def of(
        cls,
        survey: Survey,
        choices: Choices,
        design: Design,
        stats: Stats,
        recipe: Recipe = BY_EVIDENCE,
    ) -> Trial:
        """Fit the design that the choices gave, under a recipe's priors."""
        route, stand_in, approximate = _gaussian_route(survey, design, stats, recipe)
        objective = Objective.of(route, sorted(route.spec.tuned + route.spec.free))
        modes = find_trial_modes(objective)
        log_evidence = approximate or modes[0].value
        return cls(choices, design, stats, stand_in, objective, modes, log_evidence)

    @property
    def route(self) -> Route:
        """Its route, which is Gaussian."""
        return self.objective.route

    @property
    def theta(self) -> np.ndarray:
        """θ at the peak."""
        return self.objective.theta(self.modes[0].eta[None])[0]


def summed(survey: Survey, choices: Choices) -> tuple[Design, Stats]:
    """The design with these choices, and its sums."""
    design = survey.design(choices)
    if design.noise and not design.noise.by_strata:
        check_held(survey.found.target.n, len(design.names), design.noise.formula)
    rows, columns = survey.found.target.n, len(design.names)
    task = f"building a model of {rows:,} rows and {columns:,} columns"
    seconds = (rows + DECOMPOSING * min(rows, columns)) * columns * min(rows, columns) / PRODUCTS
    warn_if_long(task, seconds, "fewer columns would be quicker")
    stats = design.stats(survey.source)
    assert stats is not None
    return design, stats


def _gaussian_route(
    survey: Survey, design: Design, stats: Stats, recipe: Recipe
) -> tuple[Route, Rows | None, float | None]:
    """The route under a recipe's priors and the model's own noise.

    For a noise that is not Gaussian it is that of the Gaussian rows which resemble the real ones at
    the posterior's mode. Those rows come with it, and Laplace's approximation of the log evidence.
    """

    def rows() -> Rows:
        return Rows.join(
            chunk for batch in survey.source.batches() for chunk in design.chunks(batch)
        )

    spec = resolve(design, stats, recipe)
    if not isinstance(spec.noise, Latent):
        return route_for(spec, stats, rows), None, None
    route = LatentRoute.of(resolve(design, stats, Recipe()), stats, rows())
    mode = find_smooth_modes(route)[0]
    [precision], moved = mode.gaussian
    weight = precision * mode.theta[spec.noise.sigma] ** 2
    stand_in = replace(route.held, t=np.ravel(route.held.t + moved), weight=weight, noise=None)
    sums = Stats.of([stand_in].copy)
    assert sums is not None
    processes = (block for block in spec.blocks if isinstance(block, Process))
    kept = {squeezed(spec.hypers[i].name) for block in processes for i in block.hypers}
    priors = tuple((name, prior) for name, prior in recipe.priors if squeezed(name) in kept)
    spec = resolve(design.without_noise(), sums, replace(recipe, priors=priors))
    return route_for(spec, sums), stand_in, mode.log_mass
