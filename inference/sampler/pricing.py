"""Rough costs of NUTS's forms, worked out from sizes so that they are the same on every machine."""

from __future__ import annotations

from math import ceil

import jax
import numpy as np

from plumbfit.costs import warn_if_long
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.sampler.kernel import SEGMENT
from plumbfit.models.arguments import Data
from plumbfit.resources import get_cpu_count

LEAPFROGS = {"collapsed": 6, "whitened": 15}  # gradients in a draw
CELL_SECONDS, LEAST_SECONDS = 1e-9, 3e-6  # for each number that a gradient reads, and for any
# In θ's few dimensions a step is worth half a draw. If one θ takes less than this, two steps make
# each draw, since they cost less than drawing its weights and testing it.
CHEAP_SECONDS = 1.5e-5


def is_quicker_frozen(route: Route) -> bool:
    """Whether the whitened form, with a frozen map, would beat the collapsed one."""
    cells = 2 * (route.size + len(route.outer)) ** 2
    return _draw_seconds(route, "whitened", cells) < _draw_seconds(route, "collapsed", None)


def steps_for_a_draw(route: Route, form: str) -> int:
    """How many of NUTS's steps go to each draw that is kept."""
    return 2 if form == "collapsed" and route.evaluations_in(CHEAP_SECONDS) > 1 else 1


def foresee(route: Route, data: Data, form: str, shape: tuple[int, int]) -> None:
    """Warn of a long run."""
    cells = None
    if route.heavy or not route.gaussian or data.frozen or data.diagonal:
        cells = sum(np.size(leaf) for leaf in jax.tree.leaves(data))
    chains, draws = shape
    steps = (draws + SEGMENT) * ceil(chains / get_cpu_count())
    each = _draw_seconds(route, form, cells) + LEAPFROGS[form] * LEAST_SECONDS
    warn_if_long("sampling", steps * each, "fewer draws would be quicker")


def _draw_seconds(route: Route, form: str, cells: int | None) -> float:
    """A gradient passes over so many `cells`, or else takes two of the route's factorisations."""
    gradient = 2 / route.evaluations_in(1) if cells is None else CELL_SECONDS * cells
    return LEAPFROGS[form] * gradient
