"""The numerical inverse of a target, on the interval about the response where it is monotone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

POINTS_PER_OCTAVE = 128  # of the table's geometric spacing
OCTAVES = 64  # that the table spans on each side of its unit distance
ZOOM_POINTS, ZOOM_COUNT = 2049, 8  # each zoom locates an end of the interval 10 bits more closely
UNBOUNDED_FROM = 1e6  # in units of the response's scale; a further end counts as infinite
CHORD_ITERATIONS = 3  # each multiplies the error of interpolation, about 4e-6, by about 0.005

Function = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class MonotoneInverse:
    """A table of a monotone function, in increasing order of its values."""

    function: Function
    arguments: np.ndarray
    values: np.ndarray  # strictly increasing
    limits: tuple[float, float]  # the inverse below and above all `values`; either may be infinite

    @classmethod
    def from_function(cls, function: Function, center: float, scale: float) -> MonotoneInverse:
        """Tabulate `function` on the widest finite and monotone interval about `center`.

        `scale` is a typical distance between arguments. The function must not be flat at `center`.
        """
        exponents = np.arange(-OCTAVES * POINTS_PER_OCTAVE, OCTAVES * POINTS_PER_OCTAVE)
        distances = scale * 2 ** (exponents / POINTS_PER_OCTAVE)
        coarse = distances[distances > scale * 2**-20]  # closer values differ mostly by rounding
        low, high = (_find_end(function, center + sign * coarse) for sign in (-1, 1))
        grids = [center - coarse, center + coarse, [low, high], low + distances, high - distances]
        arguments = np.unique(np.concatenate([*grids, -distances, distances]))
        arguments = arguments[(arguments >= low) & (arguments <= high)]
        values = function(arguments)
        below, above = (
            end if abs(end - center) < UNBOUNDED_FROM * scale else np.copysign(np.inf, end - center)
            for end in (low, high)
        )
        if values[-1] < values[0]:
            arguments, values, below, above = arguments[::-1], values[::-1], above, below
        is_increasing = np.diff(np.fmax.accumulate(values), prepend=-np.inf) > 0
        return cls(function, arguments[is_increasing], values[is_increasing], (below, above))

    def interpolate_inverse(self, values: np.ndarray) -> np.ndarray:
        """Return the inverse at `values` by linear interpolation, to about five digits."""
        return np.interp(values, self.values, self.arguments, *self.limits)

    def solve_inverse(self, values: np.ndarray) -> np.ndarray:
        """Return the inverse at `values` to nearly full precision, by the chord method."""
        index = np.clip(np.searchsorted(self.values, values), 1, len(self.values) - 1)
        first, second = self.arguments[index - 1], self.arguments[index]
        with np.errstate(all="ignore"):
            slope = (second - first) / (self.values[index] - self.values[index - 1])
            low, high = np.minimum(first, second), np.maximum(first, second)
            solution = start = self.interpolate_inverse(values)
            for _ in range(CHORD_ITERATIONS):
                solution = np.clip(solution - slope * (self.function(solution) - values), low, high)
        is_inside = (values > self.values[0]) & (values < self.values[-1])
        return np.where(is_inside & np.isfinite(solution), solution, start)


def _find_end(function: Function, points: np.ndarray) -> float:
    """Return how far along `points` the function stays finite and monotone."""
    values = function(points)
    direction = np.sign(values[POINTS_PER_OCTAVE] - values[0])
    for _ in range(ZOOM_COUNT):
        with np.errstate(invalid="ignore", over="ignore"):
            is_valid = np.isfinite(values[1:]) & (direction * np.diff(values) >= 0)
        if is_valid.all():
            return float(points[-1])
        last = int(is_valid.argmin())
        end = float(points[last])
        # A turning point or a pole may lie on either side of the last valid point.
        points = np.linspace(points[max(last - 1, 0)], points[last + 1], ZOOM_POINTS)
        values = function(points)
    return end
