"""Route: a way to eliminate the weights at any θ. `routes.py` picks one for a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from plumbfit.design.stats import Rows
from plumbfit.inference.oracle import threads
from plumbfit.inference.oracle.conditional import Conditional
from plumbfit.inference.oracle.partition import Partition
from plumbfit.inference.oracle.query import Query, Split
from plumbfit.models.spec import Spec
from plumbfit.progress import stage

CELLS = 2**17  # one run of θ fills arrays of about this size, which stay in the cache
DRAW_CELLS = 2**22  # draws at a single θ are handled in runs of about this size
SHARED_FROM = 0.005  # seconds of work, from which runs are shared between threads
SHARED_CELLS = 2**27  # what those threads may hold in all
LONGER = 4  # their runs are this much longer, or they would spend them waiting for the GIL
LOG_STEP = 1e-4  # in a log sd, for the slope that gives the effective number of parameters

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False, kw_only=True)
class Route(Partition, ABC):
    """The data, rearranged once so that each θ is cheap."""

    # Whether even one θ takes a large factorisation, so that callers should ask for few.
    heavy: ClassVar[bool] = False
    gaussian: ClassVar[bool] = True  # whether the weights are Gaussian given θ alone

    rows: Rows | None = None  # held only by a route that cannot work from the sums

    @property
    def is_whole(self) -> bool:
        """Whether it can work at any θ. One that was saved without its rows may not."""
        return True

    @property
    def is_integrable(self) -> bool:
        """Whether θ's posterior can be integrated: not under a horseshoe or latent noise."""
        return self.gaussian and self.spec.has_marginals

    @abstractmethod
    def at(self, theta: np.ndarray) -> Conditional:
        """The posterior of the weights at each θ, (T, hyperparameters)."""

    @abstractmethod
    def seconds(self) -> float:
        """Roughly how long one θ takes, from the arrays' sizes. Others ask `evaluations_in`."""

    @abstractmethod
    def run_length(self, cells: int) -> int:
        """How many θ to take at once, if the caller holds `cells` more numbers for each."""

    @property
    def query_cells(self) -> int:
        """Roughly how many numbers a θ needs to answer queries, beyond those of c."""
        return len(self.unseen)

    @property
    def held_cells(self) -> int:
        """And how many in all."""
        return self.query_cells + 4 * self.size * self.dense_size

    @property
    def has_noise_slopes(self) -> bool:
        """Whether it offers `expected_deviance`."""
        return False

    def expected_deviance(self, given: Conditional, theta: np.ndarray, hold_flat: bool) -> Any:
        """(T,): −2 log p(t | w, θ) at each θ, averaged over the weights' posterior `given` one θ.

        By Fisher's identity it has the slopes of −2 log evidence there, in the noise's
        hyperparameters. With `hold_flat`, flat weights stay at their best values, as for ml.
        """
        raise NotImplementedError

    def evaluations_in(self, seconds: float, overhead: float = 0.0) -> float:
        """About how many θ fit in this time, if the caller spends `overhead` seconds more on each.

        It is worked out and not timed, so that choices which rest on it are the same everywhere.
        """
        return seconds / (self.seconds() + overhead)

    def under(self, spec: Spec) -> Self:
        """The same route for a Spec with the same coordinates, as with other hyper-priors."""
        return replace(self, spec=spec)

    def split(self, query: Query) -> Split:
        """Prepare a query for this route's conditionals."""
        return Split(query)

    def own_covariance(self, variances: np.ndarray) -> np.ndarray:
        """(M, M): the weights' covariance given c, from the mean of `Conditional.own_variances`."""
        steps = self.spec.written.columns(self.unseen)
        return steps * variances @ steps.T

    def runs(self, theta: np.ndarray, cells: int = 0) -> Iterator[tuple[slice, Conditional]]:
        """Conditionals over runs of θ short enough to hold, with `cells` more for each."""
        for where in _slices(len(theta), self.run_length(cells)):
            yield where, self.at(theta[where])

    def each_run(
        self, work: Callable[[slice, Conditional], Result], theta: np.ndarray, cells: int = 0
    ) -> list[Result]:
        """Give each run to `work`, on all the cores if they take long enough."""
        if len(theta) < self.evaluations_in(SHARED_FROM):
            return [work(*run) for run in self.runs(theta, cells)]
        step, room = max(self.run_length(cells), 1), 1
        if not self.heavy:  # one large factorisation is better left to BLAS's own threads
            step = min(LONGER * step, ceil(len(theta) / 2))
            room = SHARED_CELLS // (LONGER * (self.held_cells + cells + 1))
        with stage("points", len(theta)) as points:

            def one(where: slice) -> Result:
                result = work(where, self.at(theta[where]))
                points.done += len(theta[where])
                return result

            runs = _slices(len(theta), step)
            return threads.shared(one, runs, min(threads.allowed(), room))

    def over_draws(self, theta: np.ndarray, cells: int = 0) -> Iterator[tuple[slice, Conditional]]:
        """Runs of draws and their conditionals: one and the same, if θ does not vary."""
        if (theta != theta[0]).any():
            yield from self.runs(theta, cells + len(self.outer) + len(self.unseen))
            return
        conditional = self.at(theta[:1])
        for where in _slices(len(theta), DRAW_CELLS // (cells + 1)):
            yield where, conditional

    def each_draw(
        self, work: Callable[[slice, Conditional], Result], theta: np.ndarray, cells: int = 0
    ) -> list[Result]:
        """`each_run` for the runs of `over_draws`."""
        if (theta != theta[0]).any():
            return self.each_run(work, theta, cells + len(self.outer) + len(self.unseen))
        return [work(*run) for run in self.over_draws(theta, cells)]

    def evaluate(self, theta: np.ndarray, quantity: str = "log_evidence") -> np.ndarray:
        """One of a conditional's scalars at each θ; NaN where rounding defeats the algebra."""
        with np.errstate(all="ignore"):
            return np.concatenate(self.each_run(lambda _, given: getattr(given, quantity), theta))

    def effective_parameters(self, theta: np.ndarray, hyper: int | None = None) -> float:
        """The hat matrix's trace, or one sd's share of it: the slope of ½ log det in its log."""
        moved = np.tile(theta, (2, 1))
        which = list(self.spec.noise.scales) if hyper is None else [hyper]
        moved[:, which] *= np.exp([[-LOG_STEP], [LOG_STEP]])
        lower, upper = self.evaluate(moved, "log_det") / 2
        return float(abs(upper - lower) / (2 * LOG_STEP))


def _slices(length: int, step: int) -> list[slice]:
    step = max(step, 1)
    return [slice(start, start + step) for start in range(0, length, step)]
