"""Evaluate a grid of θ for a Gaussian process with one SVD for each length scale.

At a fixed length scale, the process's coefficients have the sds amplitude × shape. With the shape
moved into the columns they share one sd, so the spectral solver's rotation applies, and each
amplitude and noise sd costs time linear in the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from plumbfit.inference.oracle.conditional import Conditional
from plumbfit.inference.oracle.partition import flat_last, in_coordinates
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.oracle.spectral import Spectral, rotate_rows
from plumbfit.inference.oracle.units import run_length
from plumbfit.models.blocks import Shared
from plumbfit.models.process import Process
from plumbfit.models.spec import Spec

POINTS_PER_LENGTH = 200  # in a typical grid, which share the cost of one SVD
SVD_SECONDS = 1e-9  # for each unit of the longer side times the square of the shorter side
MIN_SPEEDUP = 1.5
MAX_CACHED_ELEMENTS = 2**26  # of the slices' rotations

Result = TypeVar("Result")


def slice_by_length(solver: Route) -> Route:
    """Return the faster of `solver` and a sliced one, for marginal likelihoods and means only."""
    spec = solver.spec
    blocks = [b for b in spec.blocks if isinstance(b, Process) and b.hypers[1] in spec.free]
    if not isinstance(solver, Spectral) or not solver.stats.n or len(blocks) != 1:
        return solver
    seen = np.sort(np.concatenate([solver.inner, solver.outer]))
    is_process = np.isin(seen, blocks[0].columns)
    sliced = _SlicedSolver(
        spec=spec,
        stats=solver.stats,
        inner=flat_last(spec, seen[~is_process]),
        outer=seen[is_process],
        unseen=solver.unseen,
        block=blocks[0],
    )
    return sliced if MIN_SPEEDUP * sliced.seconds() < solver.seconds() else solver


@dataclass(frozen=True, eq=False, kw_only=True)
class _SlicedSolver(Route):
    """A solver that groups the points of θ by length scale, so its batches are index arrays."""

    block: Process

    def at(self, theta: np.ndarray) -> Conditional:
        """Return the posterior at points of θ that share one length scale."""
        return self._get_slice(theta[0]).at(theta)

    def seconds(self) -> float:
        """Return the estimated time of one θ, with its part of an SVD."""
        shorter, longer = sorted([len(self.stats.root), len(self.outer)])
        solve_seconds = 1e-9 * (500 + 10 * shorter * (self.size + 1) * (1 + self.size / 40))
        return solve_seconds + SVD_SECONDS * longer * shorter**2 / POINTS_PER_LENGTH

    def run_length(self, cells: int) -> int:
        """Return how many θ to take at once. A slice answers no query, so `cells` is not needed."""
        return run_length(min(len(self.stats.root), len(self.outer)), self.size + 1, 0)

    def runs(self, theta: np.ndarray, cells: int = 0) -> Iterator[tuple[Any, Conditional]]:
        """Yield the indices of points that share a length scale, and their posterior."""
        lengths, step = theta[:, self.block.hypers[1]], max(self.run_length(cells), 1)
        for length in np.unique(lengths):
            indices = np.flatnonzero(lengths == length)
            for batch in np.split(indices, range(step, len(indices), step)):
                yield batch, self.at(theta[batch])

    def each_run(
        self, work: Callable[[Any, Conditional], Result], theta: np.ndarray, cells: int = 0
    ) -> list[Result]:
        """Call `work` on each batch of `runs`."""
        return [work(*run) for run in self.runs(theta, cells)]

    @cached_property
    def _rows(self) -> np.ndarray:
        return in_coordinates(self.spec, self.stats.root)

    @cached_property
    def _shared_scale_spec(self) -> Spec:
        """The priors, with the amplitude as the sd of all the process's rotated coefficients."""
        shared = Shared(self.block.label, self.block.columns, self.block.hypers[:1])
        blocks = tuple(shared if block is self.block else block for block in self.spec.blocks)
        return replace(self.spec, blocks=blocks)

    @cached_property
    def _slices(self) -> dict[float, Spectral]:
        return {}

    def _get_slice(self, theta: np.ndarray) -> Spectral:
        """Return the solver for the length scale of one θ, from the cache or from a new SVD."""
        amplitude_index, length_index = self.block.hypers
        length = theta[length_index]
        if length not in self._slices:
            unit_theta = np.where(np.arange(len(theta)) == amplitude_index, 1, theta)
            [shape] = self.spec.sds(unit_theta[None], self.outer)
            U, d, Vt = np.linalg.svd(self._rows[:, self.outer] * shape, full_matrices=False)
            units, Wy = rotate_rows(U, d, self._rows[:, [*self.inner, -1]])
            if len(self._slices) * Vt.size > MAX_CACHED_ELEMENTS:
                del self._slices[next(iter(self._slices))]
            partition: dict[str, Any] = self.fields() | {"spec": self._shared_scale_spec}
            rotation = shape[:, None] * Vt.T  # to the process's own coefficients
            self._slices[length] = Spectral(**partition, units=units, rotation=rotation, Wy=Wy)
        return self._slices[length]
