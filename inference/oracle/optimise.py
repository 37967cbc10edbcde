"""The highest peak of an objective, its rivals, and optima that lie on a boundary."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plumbfit.inference.oracle.climbing import Peak, climb
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.oracle.scans import (
    FLAT,
    LOG_SCAN,
    GridMaximum,
    list_line_hypers,
    rescale_to_residuals,
    scan_each_axis,
    scan_processes,
    scan_shared_scales,
    scan_shared_scales_jointly,
)
from plumbfit.progress import stage

SCAN_SECONDS = 1.0  # if a scan of every hyperparameter costs more, only smooths' are scanned
SCANNED_FIRST = 2  # with more hyperparameters, lines through the start say little
MOST_SCANNED = 3  # hyperparameters of a trial fit; with more, only smooths' are scanned
MOST_SCANS = 20
MOST_STARTS = 4  # tops of one scan that are climbed from
SAME_VALUE = 1e-6  # nats
RIVAL = 12.0  # nats; a lower peak holds no mass that matters
JOINT_LOSS = 1e-4  # nats that may be lost by moving several hyperparameters to their ends at once
STRONG_CORRELATION = 3.0  # in η, which is 0.9

# σ cannot be zero, so its boundary is a depth, in logs below its start.
SIGMA_FLOOR = 13  # about a millionth of the target's spread
PAST_PEAK = 2  # or this much beyond a peak that is deeper still
ROUNDING_DEPTH = 27  # a peak deeper than this is fitting rounding error,
EXACT_DEPTH = 18  # and σ steps back to here


@dataclass(frozen=True, eq=False)
class Optimum:
    """The result of a maximisation."""

    theta: np.ndarray
    converged: bool
    boundary: tuple[str, ...]  # hyperparameters whose best value is an end of their range


def maximise(objective: Objective, start: np.ndarray | None = None) -> Optimum:
    """The best θ, or the best near `start`, with each sd that does as well at zero put there."""
    if start is not None and len(start):
        return _snapped(objective, climb(objective, np.clip(start, *objective.bounds)))
    best = peaks(objective)[0]
    optimum = _snapped(objective, best)
    correlations = np.array([hyper.kind == "cor" for hyper in objective.hypers], bool)
    if not optimum.boundary or not correlations.any():
        return optimum
    # A zero sd hides the slope in its correlations, so try again from either side.
    for side in (-STRONG_CORRELATION, STRONG_CORRELATION):
        again = np.where(correlations, side, objective.centre)
        peak = climb(objective, rescale_to_residuals(objective, again[None])[0][0])
        if peak.value > best.value:
            best = peak
    return _snapped(objective, best)


def rough_peak(objective: Objective) -> Peak:
    """A peak that is good enough to choose between two models by."""
    return find_trial_modes(objective)[0]


def find_trial_modes(objective: Objective) -> list[Peak]:
    """Return the modes of a trial fit. With many hyperparameters, only smooths' are scanned."""
    return peaks(objective, smooths_only=len(objective.which) > MOST_SCANNED)


def is_full_scan_affordable(route: Route, indices: list[int]) -> bool:
    """Return whether `peaks` scans all the hyperparameters `indices`, and not only the smooths'."""
    line_count = len(list_line_hypers(route.spec, indices))
    return 2 * line_count * len(LOG_SCAN) <= route.evaluations_in(SCAN_SECONDS)


@stage("optimising")
def peaks(objective: Objective, smooths_only: bool = False) -> list[Peak]:
    """Return the highest mode, then the secondary modes within RIVAL nats of it.

    The hyperparameters are scanned over their whole ranges, from the first mode and again from each
    higher one. Those of smooths are always scanned, and the others unless `smooths_only` is set or
    the scan is too expensive.
    """
    start = objective.centre
    d = len(start)
    if not d:
        return [Peak(start, float(objective(start[None])[0]), np.zeros((0, 0)), True)]
    scans_all = not smooths_only and is_full_scan_affordable(objective.route, objective.which)
    if scans_all and d <= SCANNED_FIRST and (maxima := scan_each_axis(objective, start)):
        start = max(maxima, key=lambda point: point.value).eta
    else:
        start = rescale_to_residuals(objective, start[None])[0][0]
    found = [climb(objective, start)]

    for _ in range(MOST_SCANS if d > 1 else 1):
        best = found[0]
        candidates = scan_processes(objective, best.eta)
        candidates += (scan_each_axis if scans_all else scan_shared_scales)(objective, best.eta)
        candidates += scan_shared_scales_jointly(objective, best.eta)
        attempt_count = 0
        for candidate in sorted(candidates, key=lambda point: -point.value):
            if attempt_count < MOST_STARTS and _is_promising(candidate, found):
                attempt_count += 1
                peak = climb(objective, candidate.eta)
                if all(abs(peak.value - other.value) > SAME_VALUE for other in found):
                    found.append(peak)
                    found.sort(key=lambda peak: -peak.value)
        if found[0] is best:
            break
    return [peak for peak in found if peak.value >= found[0].value - RIVAL]


def _is_promising(candidate: GridMaximum, found: list[Peak]) -> bool:
    """Return whether a scan's local maximum beats the modes `found`, or may lead to a new one."""
    best = found[0].value
    if candidate.value > best + SAME_VALUE:
        return True
    is_known = any((abs(candidate.eta - peak.eta) < candidate.radius).all() for peak in found)
    is_plateau = abs(candidate.value - best) < SAME_VALUE  # as where an sd is nearly zero
    return not is_known and not is_plateau and candidate.value + candidate.slack >= best - RIVAL


def _snapped(objective: Objective, peak: Peak) -> Optimum:
    """The peak, with each hyperparameter that does as well at an end of its range put there."""
    eta = peak.eta
    if not len(eta):
        return Optimum(objective.base.copy(), peak.converged, ())
    ends, exact = _ends(objective, eta)
    one_each = np.where(np.eye(len(eta), dtype=bool), ends, eta)
    at_end = objective(one_each) >= peak.value - FLAT - 1e-13 * abs(peak.value)
    if at_end.sum() > 1:
        together = objective(np.where(at_end, ends, eta)[None])[0]
        if together < peak.value - JOINT_LOSS:  # they stand in for each other, so one must stay
            at_end[np.flatnonzero(at_end)[1:]] = False
    if exact:
        at_end[objective.sigma] = True
    theta = objective.theta(np.where(at_end, ends, eta)[None])[0]
    names = tuple(objective.hypers[k].name for k in np.flatnonzero(at_end))
    return Optimum(theta, bool(peak.converged or exact), names)


def _ends(objective: Objective, eta: np.ndarray) -> tuple[np.ndarray, bool]:
    """The end of each range that η may be heading for, and whether the rows are fitted exactly."""
    stretch = objective.stretch
    ends = np.where(stretch, np.copysign(np.inf, -stretch), np.copysign(objective.bounds[1], eta))
    k = objective.sigma
    if k is None or not stretch[k]:
        return ends, False
    depth = (objective.centre[k] - eta[k]) / stretch[k]
    exact = bool(depth > ROUNDING_DEPTH)
    end_depth = EXACT_DEPTH if exact else max(SIGMA_FLOOR, depth + PAST_PEAK)
    ends[k] = objective.centre[k] - stretch[k] * end_depth
    return ends, exact
