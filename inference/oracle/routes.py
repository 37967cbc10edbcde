"""Pick the route for a model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from plumbfit.design.stats import Rows, Stats
from plumbfit.inference.oracle import groups
from plumbfit.inference.oracle.crossed import Crossed
from plumbfit.inference.oracle.dense import Dense
from plumbfit.inference.oracle.grouped import Grouped
from plumbfit.inference.oracle.latent import LatentRoute
from plumbfit.inference.oracle.nested import Nested
from plumbfit.inference.oracle.objective import NO_ROWS
from plumbfit.inference.oracle.partition import Partition
from plumbfit.inference.oracle.patterned import Patterned
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.oracle.spectral import Spectral
from plumbfit.inference.oracle.thin import Thin
from plumbfit.inference.oracle.tree import parents_in
from plumbfit.inference.oracle.wide import Wide
from plumbfit.models.latent import Latent
from plumbfit.models.noise import Independent
from plumbfit.models.noises import BUILT_IN
from plumbfit.models.spec import Spec

CROSSED_FROM = 150  # effects of further factors, beyond which sparse sums are quicker than QR
# The nested route replaces the grouped one if it is so much quicker, and if at least this share of
# the residual squares lies within units. With less, its differences of sums would lose digits.
QUICKER_BY, LEAST_WITHIN = 1.5, 1e-4


def route_for(spec: Spec, stats: Stats, rows: Callable[[], Rows] | None = None) -> Route:
    """The quickest route. `rows` is called only if the noise needs the rows that `stats` sums."""
    noise = spec.noise
    if stats.strata:
        return Patterned.of(spec, stats, None)
    if stats.n and not isinstance(noise, Independent):
        if rows is None:
            raise ValueError(f"under this noise that needs the rows, and {NO_ROWS}")
        if type(noise) not in BUILT_IN:
            return Dense.of(spec, stats, rows())
        return (LatentRoute if isinstance(noise, Latent) else Patterned).of(spec, stats, rows())
    if not spec.varying:
        return Wide.if_quicker(Spectral.of(spec, stats))
    return _for_groups(groups.partition(spec, stats))


def _for_groups(parts: Partition) -> Route:
    parents = parents_in(parts)
    if parents is None:
        return _unnested(parts)
    nested = Nested.of(parts, parents)
    if parts.kept_effects > CROSSED_FROM:
        return nested
    grouped = Grouped.of(parts)
    is_precise = grouped.Wy[-1, -1] ** 2 > LEAST_WITHIN * np.sum(parts.stats.root[-1:] ** 2)
    return nested if is_precise and QUICKER_BY * nested.seconds() < grouped.seconds() else grouped


def _unnested(parts: Partition) -> Route:
    if parts.kept_effects > CROSSED_FROM:
        return Thin.if_quicker(Crossed.of(parts))
    return Grouped.of(parts)


def route_on(spec: Spec, rows: Rows) -> Route:
    """The route for some rows held in memory, as when others have been left out."""
    stats = Stats.of(lambda: [rows]) if len(rows) else None
    if stats is None:
        raise ValueError("no other rows are left")
    return route_for(spec, stats, lambda: rows)


def widened(route: Route, spec: Spec, old: np.ndarray) -> Route:
    """The route for a wider model, whose columns are zero wherever the mask `old` is false."""
    if isinstance(route, Patterned):
        return route.widened(spec, old)
    rows = None if route.rows is None else partial(route.rows.widened, old)
    return route_for(spec, route.stats.widened(old), rows)
