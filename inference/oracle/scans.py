"""Grid scans of the hyperparameters, whose local maxima start the search for other modes.

A smooth often has two modes: one treats the data's variation as noise, and the other as signal.
For a spline they differ in one scale, so a line finds both. For a Gaussian process the amplitude
and the length scale must change together, so their plane is scanned.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from plumbfit.inference.oracle.objective import Objective
from plumbfit.models.blocks import Shared
from plumbfit.models.process import Process
from plumbfit.models.spec import Spec

# The grid of one axis: for an sd, its log relative to the initial value; for any other, its η.
LOG_SCAN = np.concatenate([[-26, -20, -15], np.arange(-12.0, 12), np.arange(12, 56, 2)])
BOUNDED_SCAN = (LOG_SCAN - 14) / 2
REAL_SCAN = BOUNDED_SCAN / 5  # for a slope of the noise's log sd, in logs for each sd of its column
COARSE_LOG_SCAN = np.arange(-8.0, 15, 2)
SAME_MODE_RADIUS = 1.5  # in η: a grid maximum this near a known mode belongs to that mode
FLAT = 1e-7  # nats; a smaller difference is a plateau
# A parabola exceeds its highest grid value by at most an eighth of the drop to a neighbour.
SLACK_FRACTION = 1 / 4

# The plane of a Gaussian process.
LENGTH_RATIO, AMPLITUDE_RATIO = 2.0, 5.0  # between neighbouring grid values
MIN_LENGTH = 0.7  # times the reciprocal of the basis's highest angular frequency
MAX_LENGTH = 8.0  # times the prior's median, which gives at least the inputs' range
MIN_AMPLITUDE = 3.0  # standard errors of the response's mean
MAX_AMPLITUDE = 8.0  # sds of the response
MAX_AMPLITUDE_COUNT = 6


class GridMaximum(NamedTuple):
    """A local maximum of the objective on a grid."""

    value: float
    eta: np.ndarray
    slack: float  # nats by which the objective may exceed `value` between the grid points
    radius: np.ndarray | float = SAME_MODE_RADIUS  # for each axis, or one for all


def list_smoothing_hypers(spec: Spec) -> set[int]:
    """Return the indices in θ that `scan_shared_scales` and `scan_processes` can vary."""
    blocks = [block for block in spec.blocks if isinstance(block, Process | Shared)]
    return {index for block in blocks for index in block.hypers}


def list_line_hypers(spec: Spec, indices: list[int]) -> list[int]:
    """Return those of the hyperparameters `indices` that the planes of processes do not cover.

    A plane covers its amplitude and length scale, and σ too if the amplitude varies.
    """
    blocks = [block for block in spec.blocks if isinstance(block, Process)]
    covered = {index for block in blocks for index in block.hypers}
    if any(block.hypers[0] in indices for block in blocks):
        covered.add(spec.noise.sigma)
    return [index for index in indices if index not in covered]


def rescale_to_residuals(objective: Objective, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the points η (n, d) and their values, with all sds rescaled where that raises a value.

    The common factor is the one that gives the standardized residuals unit variance.
    """
    values, quadratic_forms = objective.with_misfit(eta)
    row_count = objective.route.stats.n
    if objective.sigma is None or not row_count:
        return eta, values
    log_factor = np.log(np.maximum(np.nan_to_num(quadratic_forms) / row_count, 1e-300)) / 2
    rescaled = np.clip(eta + np.outer(log_factor, objective.rescaling), *objective.bounds)
    rescaled_values = objective(rescaled)
    is_better = rescaled_values > values
    return np.where(is_better[:, None], rescaled, eta), np.where(is_better, rescaled_values, values)


def scan_each_axis(objective: Objective, eta: np.ndarray) -> list[GridMaximum]:
    """Return the local maxima along a line through η for each of `list_line_hypers`."""
    indices = list_line_hypers(objective.route.spec, objective.which)
    return _scan_lines(objective, eta, indices, LOG_SCAN)


def scan_shared_scales(objective: Objective, eta: np.ndarray) -> list[GridMaximum]:
    """Return the local maxima along a coarse line through η for the sd of each basis or ridge."""
    blocks = [block for block in objective.route.spec.blocks if isinstance(block, Shared)]
    return _scan_lines(objective, eta, [block.hypers[0] for block in blocks], COARSE_LOG_SCAN)


def scan_shared_scales_jointly(objective: Objective, eta: np.ndarray) -> list[GridMaximum]:
    """Return the local maxima along a coarse line on which the sds of all bases move together.

    The smooths share σ, so a signal in several of them may be worth fitting only in all at once.
    """
    blocks = [block for block in objective.route.spec.blocks if isinstance(block, Shared)]
    is_moved = np.isin(objective.which, [block.hypers[0] for block in blocks])
    is_moved &= objective.stretch != 0
    if is_moved.sum() < 2:
        return []
    line = np.where(is_moved, objective.centre + np.outer(COARSE_LOG_SCAN, objective.stretch), eta)
    points, values = rescale_to_residuals(objective, np.clip(line, *objective.bounds))
    slack = _estimate_slack(values)
    maxima = np.flatnonzero(_find_local_maxima(values) & (values + slack > objective(eta[None])))
    return [GridMaximum(values[i], points[i], slack[i]) for i in maxima]


def scan_processes(objective: Objective, eta: np.ndarray) -> list[GridMaximum]:
    """Return, for each Gaussian process, the local maxima over its length scale.

    At each length scale the amplitude takes its best grid value. The other hyperparameters stay at
    η, apart from a common rescaling.
    """
    blocks = [block for block in objective.route.spec.blocks if isinstance(block, Process)]
    varying = [block for block in blocks if set(block.hypers) & set(objective.which)]
    return [maximum for block in varying for maximum in _scan_plane(objective, eta, block)]


def _scan_lines(
    objective: Objective, eta: np.ndarray, indices: list[int], log_offsets: np.ndarray
) -> list[GridMaximum]:
    axes = np.flatnonzero(np.isin(objective.which, indices))
    if not len(axes):
        return []
    lines = np.tile(eta, (len(axes), len(log_offsets), 1))
    for line, axis in zip(lines, axes, strict=True):
        hyper = objective.hypers[axis]
        linear = np.interp(log_offsets, LOG_SCAN, REAL_SCAN if hyper.is_unbounded else BOUNDED_SCAN)
        offsets = log_offsets * hyper.stretch if hyper.stretch else linear
        line[:, axis] = objective.centre[axis] + offsets
    points = np.clip(lines.reshape(-1, len(eta)), *objective.bounds)
    points, values = rescale_to_residuals(objective, points)
    by_line = values.reshape(len(axes), -1)
    slack = _estimate_slack(by_line).ravel()
    indices = np.union1d(np.flatnonzero(_find_local_maxima(by_line)), [values.argmax()])
    return [GridMaximum(values[i], points[i], slack[i]) for i in indices]


def _scan_plane(objective: Objective, eta: np.ndarray, block: Process) -> list[GridMaximum]:
    spec, stats = objective.route.spec, objective.route.stats
    amplitude_index, length_index = block.hypers
    [theta] = objective.theta(eta[None])
    shortest = MIN_LENGTH / block.cutoff
    longest = MAX_LENGTH * spec.hypers[length_index].typical
    largest = MAX_AMPLITUDE * spec.hypers[amplitude_index].typical
    smallest = MIN_AMPLITUDE * theta[spec.noise.sigma] / np.sqrt(stats.weight or 1)
    smallest = np.clip(smallest, largest / AMPLITUDE_RATIO**MAX_AMPLITUDE_COUNT, largest / 10)

    lengths = _vary_axis(objective, eta, length_index, shortest, longest, LENGTH_RATIO)
    amplitudes = _vary_axis(objective, eta, amplitude_index, smallest, largest, AMPLITUDE_RATIO)
    plane = np.clip(lengths[:, None] + (amplitudes - eta), *objective.bounds)
    points, values = rescale_to_residuals(objective, plane.reshape(-1, len(eta)))
    points, values = points.reshape(plane.shape), values.reshape(plane.shape[:2])

    radius = np.full(len(eta), SAME_MODE_RADIUS)
    is_maximum = _find_local_maxima(values)
    slack = _estimate_slack(values)
    if length_index in objective.which:  # along the ridge, the length scale identifies a mode
        radius = np.where(np.equal(objective.which, length_index), np.log(LENGTH_RATIO), np.inf)
        profile = values.max(axis=1)
        is_maximum = (values == profile[:, None]) & _find_local_maxima(profile)[:, None]
        slack += _estimate_slack(profile)[:, None]
    indices = zip(*np.nonzero(is_maximum), strict=True)
    return [GridMaximum(values[index], points[index], slack[index], radius) for index in indices]


def _vary_axis(
    objective: Objective, eta: np.ndarray, index: int, low: float, high: float, ratio: float
) -> np.ndarray:
    """Return copies of η in which hyperparameter `index` takes geometrically spaced values.

    The values lie within its prior's support. If the objective holds it fixed, return η alone.
    """
    if index not in objective.which:
        return eta[None]
    hyper = objective.route.spec.hypers[index]
    count = int(np.ceil(abs(np.log(high / low)) / np.log(ratio))) + 1
    with np.errstate(invalid="ignore", divide="ignore"):
        coordinates = hyper.eta(np.geomspace(low, high, count))
    coordinates = coordinates[np.isfinite(coordinates)]
    if not len(coordinates):
        return eta[None]
    return np.where(np.equal(objective.which, index), coordinates[:, None], eta)


def _find_local_maxima(lines: np.ndarray) -> np.ndarray:
    """Return a mask of the local maxima along the last axis. A plateau counts where it begins."""
    padded = np.full((*lines.shape[:-1], lines.shape[-1] + 2), -np.inf)
    padded[..., 1:-1] = lines
    return (lines > padded[..., :-2] + FLAT) & (lines >= padded[..., 2:] - FLAT)


def _estimate_slack(lines: np.ndarray) -> np.ndarray:
    """Return how far the objective may exceed each value near it, along the last axis."""
    with np.errstate(invalid="ignore"):
        steps = np.nan_to_num(np.diff(lines), nan=0, posinf=0, neginf=0)
    zero = np.zeros((*lines.shape[:-1], 1))
    drops = np.concatenate([zero, steps], axis=-1), np.concatenate([-steps, zero], axis=-1)
    return SLACK_FRACTION * np.maximum(*drops).clip(min=0)
