"""Condition the noise of new rows on the fitted rows of their series.

Under `ar` and `unstructured`, a new row of a fitted series has the noise

    ε = Σ φ[k] ε[k] + an innovation,

where the ε[k] are the residuals of its neighbours: the fitted rows, before and after it, that make
it independent of the others. Residuals are linear in the coefficients, so given θ the prediction
is one more query. A forecast is the case in which all the neighbours are earlier.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from plumbfit.design.design import Design
from plumbfit.design.series import EVERY_VISIT, GAP_DECIMALS, NoiseRows, Patterns, distinct
from plumbfit.design.series_index import Location, SavedTimes, SeriesIndex
from plumbfit.design.stats import Rows
from plumbfit.inference.oracle.patterned import Patterned
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.query import Query
from plumbfit.models.correlated import Serial
from plumbfit.warning_scope import emit_warning

SAVE_ROWS = "fit the model again and save it with rows=True"


class FittedRowsRequiredError(ValueError):
    """A prediction depends on fitted rows that were not saved."""


class UnconditionedWarning(UserWarning):
    """A saved fit cannot tell whether a prediction depends on fitted rows that were not saved."""


@dataclass(frozen=True, eq=False)
class Conditioning:
    """The m rows to predict that depend on fitted rows, and the f fitted rows concerned."""

    noise: Serial
    mask: np.ndarray  # (n,) which of the rows to predict they are
    rows: Rows
    neighbours: Rows
    neighbour_indices: np.ndarray  # (m, K − 1) into `neighbours`; padding repeats the first
    pattern: np.ndarray  # (m,)
    patterns: Patterns
    joint_columns: NoiseRows  # the series and times of the f neighbours, then of the m rows
    _innovations: dict[bytes, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    @classmethod
    def from_rows(cls, design: Any, posterior: Posterior, rows: Rows) -> Conditioning | None:
        """Return the conditioning of `rows`, or None if none of them depends on a fitted row.

        A row at the series and time of a fitted row is a replicate, and has independent noise.
        """
        route, noise, new = posterior.route, posterior.spec.noise, rows.noise
        if not isinstance(noise, Serial) or not isinstance(route, Patterned) or new is None:
            return None
        assert isinstance(design, Design) and design.noise is not None
        if design.only is not None or design.left_out:
            return None
        tolerance = design.noise.clock.tolerance if design.noise.clock else 0.0
        mask = (rows.weight > 0) & ~np.isnan(new.U).any(axis=1) & ~np.isnan(new.time)
        if route.rows is None:
            mask &= _select_forecasts(route, new, mask, tolerance)
        if not mask.any():
            return None
        fitted, index = route.indexed_rows
        location = index.locate_rows(new, tolerance)
        mask &= location.is_new
        if not mask.any():
            return None
        location = Location(*(values[mask] for values in location))
        return cls._from_location(noise, mask, rows[mask], fitted, index, location)

    @classmethod
    def _from_location(
        cls,
        noise: Serial,
        mask: np.ndarray,
        rows: Rows,
        fitted: Rows,
        index: SeriesIndex,
        location: Location,
    ) -> Conditioning:
        assert rows.noise is not None and fitted.noise is not None
        start, stop = index.find_neighbours(rows.noise.series, location.position)
        slots = np.arange((stop - start).max())
        present = slots < (stop - start)[:, None]
        positions = start[:, None] + present * slots
        used, indices = np.unique(positions, return_inverse=True)
        neighbours = fitted[fitted.noise.sequence.rows[used]]
        pairs = zip(neighbours.groups, rows.groups, strict=True)
        groups = tuple(replace(own, levels=wider.levels) for own, wider in pairs)
        neighbours = replace(neighbours, groups=groups)
        assert neighbours.noise is not None

        joint_columns = NoiseRows.join([neighbours.noise, rows.noise])
        offsets = np.column_stack([location.offset, index.offset[positions]])
        if index.order == EVERY_VISIT:
            at = offsets + index.last_time[rows.noise.series, None]
        else:
            at = np.round(offsets[:, :1] - offsets, GAP_DECIMALS)
            time = np.append(index.offset[used], location.offset)
            joint_columns = replace(joint_columns, time=time, grid=False)
        present = np.pad(present, ((0, 0), (1, 0)), constant_values=True)
        pattern, examples = distinct(np.where(present, at, np.nan))
        patterns = Patterns(np.zeros(0), at[examples], present[examples], np.bincount(pattern))
        indices = indices.reshape(positions.shape)
        return cls(noise, mask, rows, neighbours, indices, pattern, patterns, joint_columns)

    def _get_innovations(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `Serial.innovations` at one θ. The mean and the variance share the result."""
        key = theta.tobytes()
        if key not in self._innovations:
            self._innovations[key] = self.noise.innovations(theta, self.patterns)
        return self._innovations[key]

    def build_mean_query(self, curve: Query, at_neighbours: Query, theta: np.ndarray) -> Query:
        """Return each row's mean at one θ, from the curve at the rows and at the neighbours."""
        from scipy.sparse import csr_array

        b, _ = self._get_innovations(theta)
        indices = self.neighbour_indices
        sd, neighbour_sd = (self.noise.sd(theta, rows) for rows in (self.rows, self.neighbours))
        phi = -b[self.pattern, 1:] * sd[:, None] / neighbour_sd[indices]
        coordinates = np.repeat(np.arange(len(indices)), indices.shape[1]), indices.ravel()
        gain = csr_array((phi.ravel(), coordinates), (len(self.rows), len(self.neighbours)))
        negated_residuals = replace(at_neighbours, offset=at_neighbours.offset - self.neighbours.t)
        return curve - negated_residuals.combined(gain)

    def compute_variance(self, theta: np.ndarray) -> np.ndarray:
        """Return the variance (T, m) of each row's noise, given its neighbours' noise."""
        fraction = np.array([self._get_innovations(point)[1] for point in theta])
        return self.noise.variance(theta, self.rows) * fraction[:, self.pattern]

    def draw_noise(
        self, theta: np.ndarray, residuals: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw the rows' noise (T, m) jointly, given the neighbours' residuals (T, f).

        By Matheron's rule: draw all the noise unconditionally, then add φ times the amount by
        which the residuals exceed the neighbours' draws.
        """
        unconditional = self.noise.draw_standardized(theta, self.joint_columns, rng)
        at_neighbours, noise = np.split(unconditional, [len(self.neighbours)], axis=1)
        excess = residuals / self.noise.sd(theta, self.neighbours) - at_neighbours
        b, _ = self.noise.compute_draw_innovations(theta, self.patterns)
        for slot, indices in enumerate(self.neighbour_indices.T, start=1):
            noise = noise - b[:, self.pattern, slot] * excess[:, indices]
        return self.noise.sd(theta, self.rows) * noise


def drop_saved_times(posterior: Posterior) -> Posterior:
    """Return a posterior loaded without its rows that conditions only forecasts, and warns."""
    route = posterior.route
    assert isinstance(route, Patterned) and route.saved_times is not None
    saved_times = SavedTimes(route.saved_times.series_count, None)
    return replace(posterior, route=replace(route, saved_times=saved_times))


def _select_forecasts(
    route: Patterned, new: NoiseRows, mask: np.ndarray, tolerance: float
) -> np.ndarray:
    """Return the mask of the forecasts, which a fit saved without its rows can condition.

    Raise if another row in `mask` depends on fitted rows. Warn if the file cannot tell.
    """
    saved = route.saved_times
    assert saved is not None
    is_forecast = np.zeros(len(mask), bool)
    undecided = mask & (new.series >= 0) & (new.series < saved.series_count)
    if route.ends is not None:
        location = route.indexed_rows[1].locate_rows(new, tolerance)
        is_forecast = location.offset > 0
        undecided &= ~is_forecast & ~location.is_fitted
    if not undecided.any():
        return is_forecast
    if saved.index is None:
        message = (
            "this saved fit has neither its rows nor their times, so each row of a fitted series "
            "that is not a forecast is predicted as a fitted row, with independent noise. To "
            f"condition a gap or a missed visit on the series' other rows, {SAVE_ROWS}"
        )
        emit_warning(message, UnconditionedWarning, stacklevel=10)
    elif count := np.count_nonzero(saved.index.locate_rows(new, tolerance).is_new & undecided):
        raise FittedRowsRequiredError(
            f"{count:,} row(s) to predict are gaps, backcasts or missed visits of a fitted series, "
            f"and depend on that series' rows, which this fit was saved without; {SAVE_ROWS}"
        )
    return is_forecast
