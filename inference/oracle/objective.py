"""The function of the hyperparameters that is maximised or integrated."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from plumbfit.inference.oracle.conditional import Conditional
from plumbfit.inference.oracle.route import Route
from plumbfit.models.hypers import Hyper

STEP = 1e-3  # of central differences in η
# How far float64 can follow a hyperparameter: an sd, in logs from where its search begins, and
# one that is bounded on both sides, in η.
LOG_RANGE = (-30, 60)
BOUNDED_RANGE = 30
NO_ROWS = "the fit was saved without them; save it with rows=True"


@dataclass(frozen=True, eq=False)
class Objective:
    """A log density at points η (n, d) of the hyperparameters `which`, with the rest at `base`.

    It is one of a conditional's scalars, plus the log prior of those that have one.
    """

    route: Route
    which: list[int]
    base: np.ndarray
    quantity: str = "log_evidence"

    def __post_init__(self) -> None:
        if not self.route.is_whole:
            raise ValueError(f"under this noise that needs the rows, and {NO_ROWS}")

    @classmethod
    def of(cls, route: Route, which: list[int], quantity: str = "log_evidence") -> Objective:
        """The objective with the other hyperparameters at their fixed or starting values."""
        return cls(route, which, route.spec.start, quantity)

    def __call__(self, eta: np.ndarray) -> np.ndarray:
        """The values."""
        return self.with_misfit(eta)[0]

    def with_misfit(self, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values, and each point's misfit."""
        values, misfits = np.empty((2, len(eta)))

        def record(where: slice, conditional: Conditional) -> None:
            values[where] = getattr(conditional, self.quantity)
            misfits[where] = conditional.misfit

        with np.errstate(all="ignore"):
            self.route.each_run(record, self.theta(eta))
            values += self.prior(eta)
        # Points so extreme that the factorisation fails hold no mass, and are never the peak.
        return np.where(np.isfinite(values), values, -np.inf), misfits

    def with_slope(self, eta: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and the gradient at one point."""
        return self(eta[None])[0], self.slope(eta)

    def slope(self, eta: np.ndarray) -> np.ndarray:
        """The gradient at one point.

        The evidence's slope in a coordinate's log sd is E u² − 1, where u is the coordinate over
        its sd. That, or the route's slopes for the noise, serves the hyperparameters that are
        `closed`. The others are differenced.
        """
        closed = self.closed
        slope = np.subtract(*self._priors(np.array([eta + STEP, eta - STEP]))) / (2 * STEP)
        if closed.any():
            with np.errstate(all="ignore"):
                slope[closed] += self._closed_slope(eta)[closed]
        if not closed.all():
            steps = _steps(~closed)
            up, down = self(np.vstack([eta + steps, eta - steps])).reshape(2, -1)
            slope[~closed] = (up - down) / (2 * STEP)
        return slope

    def _closed_slope(self, eta: np.ndarray) -> np.ndarray:
        """Those that govern one column each are all moved at once, in the last step."""
        route = self.route
        given = route.at(self.theta(eta[None]))
        owned = self._owners >= 0
        local = np.bincount(self._owners[owned], minlength=len(eta)) > 0
        alone = self.closed & ~local
        steps = np.vstack([_steps(alone), STEP * local])
        moved = self.theta(np.vstack([eta + steps, eta - steps]))
        sds = route.spec.sds(moved, route.inner)
        up, down = np.split(np.log(np.where(sds > 0, sds, 1)), 2)
        changes = (up - down) * (given.expected_squares[0] - 1)

        slope = np.zeros(len(eta))
        slope[self._owners[owned]] = changes[-1, owned]
        slope[alone] = changes[:-1].sum(axis=1)
        if route.has_noise_slopes:
            deviances = route.expected_deviance(given, moved, self.quantity == "log_likelihood")
            slope[alone] -= np.subtract(*np.split(deviances, 2))[:-1] / 2
        return slope / (2 * STEP)

    @cached_property
    def _owners(self) -> np.ndarray:
        """For each coordinate in c: the place of a hyperparameter that governs just it, or −1."""
        owners = np.full(len(self.route.spec.names), -1)
        places = {i: k for k, i in enumerate(self.which)}
        for block in self.route.spec.blocks:
            for i in places.keys() & set(block.hypers):
                if len(columns := block.governed_by([i])) == 1 < len(block.columns):
                    owners[columns] = places[i]
        return owners[self.route.inner]

    def theta(self, eta: np.ndarray) -> np.ndarray:
        """θ at the points."""
        return self.route.spec.place(self.base, self.which, eta)

    def prior(self, eta: np.ndarray) -> np.ndarray:
        """The log prior at the points, Jacobian included."""
        return self._priors(eta).sum(axis=1)

    def _priors(self, eta: np.ndarray) -> np.ndarray:
        each = np.zeros(eta.shape)
        for hyper, places, _ in self.route.spec.alike(self.which):
            if hyper.prior.sampled:
                each[:, places] = hyper.log_prior(eta[:, places])
        return each

    @cached_property
    def hypers(self) -> list[Hyper]:
        """Those that vary."""
        return [self.route.spec.hypers[i] for i in self.which]

    @cached_property
    def sigma(self) -> int | None:
        """Where σ stands among them, if it does."""
        place = self.route.spec.noise.sigma
        return self.which.index(place) if place in self.which else None

    @cached_property
    def closed(self) -> np.ndarray:
        """A mask of those that only set the sds of coordinates in c, and perhaps the noise's."""
        of_noise = self.route.spec.noise.hypers if self.route.has_noise_slopes else ()
        if self.quantity != "log_evidence":
            return np.isin(self.which, of_noise)
        eliminated = np.isin(np.arange(len(self.route.spec.names)), self.route.outer)
        found = [
            i
            for block in self.route.spec.blocks
            for i in block.hypers
            if not eliminated[block.governed_by([i])].any()
        ]
        return np.isin(self.which, [*found, *of_noise])

    @cached_property
    def stretch(self) -> np.ndarray:
        """Each one's `Hyper.stretch`."""
        return np.array([hyper.stretch for hyper in self.hypers])

    @cached_property
    def rescaling(self) -> np.ndarray:
        """How far each η moves when the target, and so every sd, is multiplied by e."""
        return np.array([hyper.stretch if hyper.is_scale else 0 for hyper in self.hypers])

    @cached_property
    def centre(self) -> np.ndarray:
        """The η at which a search begins."""
        return np.array([hyper.start for hyper in self.hypers])

    @cached_property
    def bounds(self) -> np.ndarray:
        """(2, d): the least and greatest η."""
        low, high = np.sort(self.centre + np.outer(LOG_RANGE, self.stretch), axis=0)
        bounded = self.stretch == 0
        low[bounded] = np.minimum(self.centre[bounded], 0) - BOUNDED_RANGE
        high[bounded] = BOUNDED_RANGE
        return np.array([low, high])


def _steps(which: np.ndarray) -> np.ndarray:
    """A STEP along each axis of η in a mask."""
    return STEP * (np.flatnonzero(which)[:, None] == np.arange(len(which)))
