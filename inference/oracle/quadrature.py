"""The exact posterior of up to three hyperparameters, on a grid.

It is the trapezoid rule in y, where η = peak + 2 sd · sinh(y / 2) reaches into the tails. Cells are
filled outward from the peaks until they are negligible, and the step is halved on each axis until
every second point alone gives the same mass and moments.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from plumbfit.inference.oracle.climbing import Peak
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.oracle.points import Points

MAX_QUADRATURE = 3  # hyperparameters
NEGLIGIBLE = 22.0  # nats below the highest cell
TOLERANCE = 2e-3  # between a grid and every second point of it; halving the step squares the error
MAX_CELLS = 4e7
MAX_SECONDS = 100.0  # a grid that took longer is not refined again
TABLE = 2048  # values in each tabulated distribution function


class RidgeError(ValueError):
    """Quadrature cannot follow this posterior, though importance sampling may."""


def quadrature(objective: Objective, peaks: list[Peak]) -> Points:
    """The objective's normalised mass, with each hyperparameter's distribution function."""
    grid = _Grid(objective, peaks[0])
    grid.fill(grid.around(peaks))
    while (coarse := grid.coarse_axes()).size:
        too_many = grid.values.size * 2.0**coarse.size > MAX_CELLS
        if too_many or grid.massive().sum() > objective.route.evaluations_in(MAX_SECONDS):
            raise RidgeError(
                "the hyperparameters lie on a ridge too thin for quadrature, since the data "
                "cannot tell them apart; fix one of them, or use method='nuts'"
            )
        for k in coarse:
            grid.halve(k)
        grid.fill(_grown(grid.massive(), 1))
    return grid.points()


class _Grid:
    """Log masses at cells of y. They are NaN until they are computed."""

    def __init__(self, objective: Objective, peak: Peak) -> None:
        self.objective = objective
        self.centre = peak.eta
        self.width = 2 * np.minimum(np.linalg.norm(peak.root, axis=1), 1.0)
        self.axes = [
            np.arange(np.ceil(2 * low), np.floor(2 * high) + 1) / 2
            for low, high in self.y(objective.bounds).T
        ]
        self.values = np.full([len(axis) for axis in self.axes], np.nan)
        # Cells are filled in layers. With few axes a thicker layer costs less than another call.
        self.layer = 2 if len(self.axes) < 3 else 1

    def y(self, eta: np.ndarray) -> np.ndarray:
        return 2 * np.arcsinh((eta - self.centre) / self.width)

    def eta(self, y: np.ndarray) -> np.ndarray:
        return self.centre + self.width * np.sinh(y / 2)

    def y_at(self, cells: np.ndarray) -> np.ndarray:
        return np.column_stack([axis[i] for axis, i in zip(self.axes, cells.T, strict=True)])

    def around(self, peaks: list[Peak]) -> np.ndarray:
        """A mask of the cells near any of the peaks."""
        mask = np.zeros(self.values.shape, bool)
        for peak in peaks:
            pairs = zip(self.axes, self.y(peak.eta), strict=True)
            mask[np.ix_(*(abs(axis - y) <= 2 * self.layer for axis, y in pairs))] = True
        return mask

    def massive(self) -> np.ndarray:
        """A mask of the cells that are not negligible."""
        return self.values > np.nanmax(self.values) - NEGLIGIBLE

    def fill(self, wanted: np.ndarray) -> None:
        """Compute the wanted cells, and then their neighbours for as long as those have mass."""
        while len(cells := np.argwhere(wanted & np.isnan(self.values))):
            y = self.y_at(cells)
            jacobian = np.log(self.width / 2 * np.cosh(y / 2)).sum(axis=1)
            self.values[*cells.T] = self.objective(self.eta(y)) + jacobian
            wanted = _grown(self.massive(), self.layer)

    def halve(self, k: int) -> None:
        """Put a new cell between each two along one axis."""
        axis = self.axes[k]
        self.axes[k] = np.linspace(axis[0], axis[-1], 2 * len(axis) - 1)
        self.values = np.insert(self.values, range(1, len(axis)), np.nan, axis=k)

    def coarse_axes(self) -> np.ndarray:
        """The axes along which the odd and the even cells differ in mass, mean or variance."""
        cells = np.argwhere(self.massive())
        mass = np.exp(self.values[*cells.T] - np.nanmax(self.values))
        mass /= mass.sum()
        y = self.y_at(cells)
        y -= mass @ y
        z = y / np.sqrt(mass @ y**2 + 1e-300)
        signs = 1 - 2 * (cells % 2)
        signed = signs.T * mass
        alone = signed @ np.column_stack([np.ones(len(z)), z / 2, z**2 / 8])
        in_pairs = signed @ signs - np.eye(len(self.axes))  # as a ridge along a diagonal aliases
        return np.flatnonzero(abs(np.hstack([alone, in_pairs])).max(axis=1) > TOLERANCE)

    def points(self) -> Points:
        """The cells that have mass."""
        cells = np.argwhere(self.massive())
        log_volume = sum(np.log(axis[1] - axis[0]) for axis in self.axes)
        log_mass = self.values[*cells.T] + log_volume
        points = Points.normalised(self.objective, self.eta(self.y_at(cells)), log_mass)
        margins = zip(self.axes, cells.T, strict=True)
        cdfs = np.array([_cdf(y, np.bincount(i, points.weight, len(y))) for y, i in margins])
        cdfs[:, 0] = self.eta(cdfs[:, 0].T).T
        return replace(points, cdfs=cdfs)


def _grown(mask: np.ndarray, steps: int) -> np.ndarray:
    """Spread a mask, in place, by so many cells along every axis."""
    for axis in list(range(mask.ndim)) * steps:
        view = np.moveaxis(mask, axis, 0)
        view[1:] |= view[:-1].copy()
        view[:-1] |= view[1:].copy()
    return mask


def _cdf(axis: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """(2, TABLE): y, and the distribution function of a band-limited density with these masses."""
    used = np.flatnonzero(mass)
    where = slice(max(used[0] - 2, 0), used[-1] + 3)
    axis, mass = axis[where], mass[where]
    period = len(mass) | 1  # odd, so that no frequency is split
    thinning = 1 + len(used) // 256
    fine = TABLE * thinning
    density = np.maximum(np.fft.irfft(np.fft.rfft(mass, period), fine), 0)
    y = axis[0] + (axis[1] - axis[0]) * period * np.arange(fine) / fine
    cdf = (np.cumsum(density) - density / 2) / density.sum()
    return np.array([y, cdf])[:, ::thinning]
