"""Where each of a model's weights and group effects stands in a route's algebra.

A route splits them three ways:

    e        one large set that is eliminated in closed form: a block's coordinates, or the
             effects of a grouping factor;
    c        the P that are left, solved together: the other factors' effects, then coordinates;
    unseen   coordinates whose columns are all zero, as a spline's are beyond the data. They keep
             their prior.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from plumbfit.design.stats import Stats
from plumbfit.models.spec import Spec


def _none() -> np.ndarray:
    return np.zeros(0, np.intp)


@dataclass(frozen=True, eq=False, kw_only=True)
class Partition:
    """A model, its sums, and the split of its unknowns."""

    spec: Spec
    stats: Stats
    inner: np.ndarray  # the coordinates that end c, flat ones last
    outer: np.ndarray = field(default_factory=_none)  # the coordinates in e
    unseen: np.ndarray = field(default_factory=_none)
    kept: tuple[int, ...] = ()  # the factors whose effects begin c
    eliminated: int | None = None  # the factor whose effects are e

    def fields(self) -> dict[str, Any]:
        """The arguments from which a route takes on this partition."""
        return {field.name: getattr(self, field.name) for field in fields(Partition)}

    @property
    def factors(self) -> tuple[int, ...]:
        """Every grouping factor, the eliminated one first."""
        return self.kept if self.eliminated is None else (self.eliminated, *self.kept)

    @cached_property
    def places(self) -> dict[int, slice]:
        """Where each kept factor's effects stand in c."""
        places = {}
        start = 0
        for f in self.kept:
            places[f] = slice(start, start + prod(self.stats.shape[f]))
            start = places[f].stop
        return places

    @cached_property
    def kept_effects(self) -> int:
        """How many effects c holds."""
        return sum(prod(self.stats.shape[f]) for f in self.kept)

    @property
    def eliminated_effects(self) -> int:
        """How many effects e holds."""
        return 0 if self.eliminated is None else prod(self.stats.shape[self.eliminated])

    @property
    def size(self) -> int:
        """P, the length of c."""
        return self.kept_effects + len(self.inner)

    @property
    def ending(self) -> slice:
        """Where the coordinates stand in c."""
        return slice(self.kept_effects, self.size)

    @property
    def dense_size(self) -> int:
        """How many columns of the root of c's posterior are held dense: by default, all."""
        return self.size

    @property
    def dimension(self) -> int:
        """How many standard normals make one draw of the kept effects and all the coordinates."""
        return self.kept_effects + len(self.spec.names)

    @cached_property
    def flat_in_c(self) -> int:
        """How many coordinates at the end of c have a flat prior."""
        return int(np.isin(self.inner, self.spec.flat).sum())


def in_coordinates(spec: Spec, Xt: np.ndarray) -> np.ndarray:
    """From rows of [X t] to rows of [columns of the coordinates, t less the prior mean]."""
    X = Xt[:, :-1]
    return np.column_stack([spec.working.pull(X), Xt[:, -1] - X @ spec.working.origin])


def flat_last(spec: Spec, coordinates: np.ndarray) -> np.ndarray:
    """Some coordinates with the flat ones last, where maximum likelihood expects them."""
    return coordinates[np.argsort(np.isin(coordinates, spec.flat), kind="stable")]
