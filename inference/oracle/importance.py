"""The posterior of many hyperparameters, by importance sampling.

The proposal is built at the peaks, and never from anyone's draws. Along each axis of a peak it
follows the posterior's own slice, which catches its skew. Slices miss a funnel's mouth, as where a
small sd frees a correlation, so two pilot rounds refit the proposal to its own weighted points, and
more do while it stays poor.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from plumbfit.inference.oracle.climbing import Peak
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.oracle.points import Points

SECONDS = 3.0  # the budget
FEWEST_POINTS = 150  # whatever they cost
MOST_PER_DRAW = 8  # points, for each effective one that is asked for
FEW_POINTS = 1000  # with a smaller budget, slices are coarse
MOST_PEAKS = 4
MOST_PILOTS = 5
PILOT_PARTS = 6  # a pilot round takes at most one part in so many of the budget
POINTS_PER_AXIS = 10  # effective ones, the fewest that a proposal can be fitted to
# Shares of a pilot round's points that are effective.
GOOD_SHARE, POOR_SHARE = 0.8, 0.05

EDGES = 2 * np.sinh(np.linspace(-3, 3, 121))  # of the cells of a tabulated density, in sds
COARSE_SLICE = np.array([-8, -2.5, 2.5, 8])
FINE_SLICE = 2 * np.sinh(np.linspace(-3, 3, 18))
TEMPER = 0.85  # the power of a slice that is proposed, so that its tails are a little heavier
BLUR = 3.0  # cells; the sd by which a histogram of points is smoothed
WIDE = 0.8  # how many of a point's coordinates are drawn from a wide t, on average


def importance(objective: Objective, peaks: list[Peak], effective: float, seed: int = 0) -> Points:
    """Weighted points worth about `effective` independent draws, if the budget allows."""
    rng = np.random.default_rng(seed)
    d = len(objective.which)
    affordable = objective.route.evaluations_in(SECONDS)
    left = int(np.clip(affordable, FEWEST_POINTS, MOST_PER_DRAW * effective))
    y = COARSE_SLICE if left < FEW_POINTS else FINE_SLICE
    proposals = [_Proposal.sliced(objective, peak, y) for peak in peaks[:MOST_PEAKS]]

    n = left
    pilot = min(left // PILOT_PARTS, max(FEW_POINTS, 4 * POINTS_PER_AXIS * d))
    for turn in range(MOST_PILOTS if pilot >= POINTS_PER_AXIS * d else 0):
        eta, log_mass = _weighted(objective, proposals, pilot, rng)
        weight = np.exp(log_mass - np.logaddexp.reduce(log_mass))
        worth = 1 / (weight @ weight)
        share = worth / pilot
        left -= pilot
        n = min(left, int(2 * effective / share))
        if share < GOOD_SHARE:
            trusted_alone = worth >= 2 * POINTS_PER_AXIS * d and len(peaks) == 1
            kept = [] if trusted_alone else proposals[: len(peaks)]
            proposals = [*kept, _Proposal.fitted(eta, weight)]
        if share < POOR_SHARE:
            pilot = max(pilot, min(2 * pilot, left // PILOT_PARTS))
        if turn and (share >= POOR_SHARE or left < 4 * pilot):
            break
    points = Points.normalised(objective, *_weighted(objective, proposals, n, rng))
    return replace(points, effective=float(1 / (points.weight @ points.weight)))


def _weighted(
    objective: Objective, proposals: list[_Proposal], n: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """About n points from an even mixture of the proposals, and their log masses."""
    each = n // len(proposals)
    eta = np.vstack([proposal.draw(each, rng) for proposal in proposals])
    low, high = objective.bounds
    eta = eta[((eta > low) & (eta < high)).all(axis=1)]
    log_q = np.logaddexp.reduce([proposal.log_density(eta) for proposal in proposals])
    return eta, objective(eta) - log_q - np.log(each)


@dataclass(frozen=True, eq=False)
class _Proposal:
    """η = centre + root · y, each y[k] having a tabulated density or, by chance, twice a t₃.

    The wide draws keep the weights bounded.
    """

    centre: np.ndarray
    root: np.ndarray
    masses: np.ndarray  # (d, cells)

    @classmethod
    def sliced(cls, objective: Objective, peak: Peak, y: np.ndarray) -> _Proposal:
        """From the objective at y sds along each axis of a peak."""
        d, root = len(peak.eta), peak.root
        steps = (y[:, None] * root.T[:, None]).reshape(-1, d)
        drops = peak.value - objective(np.clip(peak.eta + steps, *objective.bounds))
        # The drop from the peak, as a signed root, is nearly linear in y.
        signed = np.sign(y) * np.sqrt(np.clip(drops, 0, 1e3)).reshape(d, -1)
        middles = (EDGES[1:] + EDGES[:-1]) / 2
        densities = np.exp([-TEMPER * np.interp(middles, y, row) ** 2 for row in signed])
        masses = densities * np.diff(EDGES)
        return cls(peak.eta, root, masses / masses.sum(axis=1, keepdims=True))

    @classmethod
    def fitted(cls, eta: np.ndarray, weight: np.ndarray) -> _Proposal:
        """From weighted points."""
        d = eta.shape[1]
        while 1 / (weight @ weight) < min(POINTS_PER_AXIS * d, len(eta) / 4):
            weight = (weight + 1e-300) ** 0.8  # flatten a few dominant points
            weight /= weight.sum()
        centre = weight @ eta
        cov = (eta - centre).T * weight @ (eta - centre)
        trust = 1 / (1 + d * d * (weight @ weight))  # in the correlations
        root = np.linalg.cholesky(trust * cov + (1 - trust) * np.diag(np.diag(cov)))

        y = np.linalg.solve(root, (eta - centre).T)
        cells = np.arange(len(EDGES) - 1)
        blur = np.exp(-((cells[:, None] - cells) ** 2) / (2 * BLUR**2)) + 1e-6
        masses = np.array([np.histogram(row, EDGES, weights=weight)[0] for row in y]) @ blur
        return cls(centre, root, masses / masses.sum(axis=1, keepdims=True))

    @property
    def chance(self) -> float:
        """That any one y[k] is wide."""
        return WIDE / max(len(self.centre), 4)

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        cdfs = np.cumsum(np.pad(self.masses, ((0, 0), (1, 0))), axis=1)
        y = np.column_stack([np.interp(rng.random(n), cdf, EDGES) for cdf in cdfs])
        wide = rng.random(y.shape) < self.chance
        y[wide] = 2 * rng.standard_t(3, wide.sum())
        return self.centre + y @ self.root.T

    def log_density(self, eta: np.ndarray) -> np.ndarray:
        y = np.linalg.solve(self.root, (eta - self.centre).T)
        heights = np.pad(self.masses / np.diff(EDGES), ((0, 0), (1, 1)))
        tabulated = np.take_along_axis(heights, np.searchsorted(EDGES, y), axis=1)
        wide = 1 / (np.pi * np.sqrt(3) * (1 + y**2 / 12) ** 2)
        each = np.log((1 - self.chance) * tabulated + self.chance * wide)
        return each.sum(axis=0) - np.log(np.diag(self.root)).sum()
