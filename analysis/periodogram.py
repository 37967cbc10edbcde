"""Search a trial fit's residuals for variation that is too fast for the basis of a smooth.

The sampler and the oracle share the basis, so neither can see a mode that it cannot represent. The
periodogram of the whitened residuals covers the remaining frequencies, up to the Nyquist frequency
of the inputs' spacing, for one pass over the rows. Each band that starts at the basis's highest
frequency is tested for excess power by Whittle's likelihood ratio.

Inputs are mapped to [0, 1], and a frequency counts the half cycles in that interval.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import numpy as np
from numpy.fft import fftfreq, rfftfreq, rfftn
from scipy.special import kl_div

from plumbfit.analysis.trials import Trial
from plumbfit.design.averaging import compute_multipliers
from plumbfit.design.design import Design
from plumbfit.design.formula import Atom
from plumbfit.design.knots import MOST_VALUES, distinct_values
from plumbfit.design.screening import atom_inputs
from plumbfit.design.splines import Cyclic
from plumbfit.design.stats import Rows
from plumbfit.design.survey import Survey
from plumbfit.design.terms import Piece
from plumbfit.models.correlated import Serial
from plumbfit.models.noise import Noise
from plumbfit.tables.source import Batch

MAX_BIN_COUNT = 2**18  # of one smooth, over all its inputs and levels
BINS_PER_HALF_CYCLE = 2  # at the highest frequency, where binning keeps 90% of an amplitude
BIN_OFFSET = 1 / np.e  # of a bin, so that no round input lies on an edge
BAND_RATIO = 2 ** (1 / 4)  # between the upper limits of successive bands
MIN_GAIN = 5.0  # nats, for which a larger basis is tried
MIN_UNREACHABLE_GAIN = 12.0  # nats, for which variation beyond the largest basis is reported


class FrequencyRange(NamedTuple):
    """The highest frequency of a smooth's trial basis, and of its largest allowed basis."""

    current: float
    limit: float


@dataclass(frozen=True, eq=False)
class _Binning:
    """An even grid over one smooth's inputs, for each column that multiplies the smooth."""

    atom: Atom
    nodes: list[tuple[np.ndarray, np.ndarray]]  # for each input, a piecewise linear map to [0, 1]
    period: float | None
    piece: Piece  # the widest run of columns that holds the smooth
    nyquist: float
    bin_count: int  # along each input

    @classmethod
    def from_survey(cls, survey: Survey, design: Design, atom: Atom) -> _Binning:
        """Map a process's inputs linearly, and a spline's by their ranks, as its knots are."""
        extent, basis = survey.found[atom], design.terms.bases[atom.label]
        period = basis.period if isinstance(basis, Cyclic) else None
        nodes, gaps = [], []
        by_input = zip(distinct_values(extent.sketch), extent.low, extent.span, strict=True)
        for fractions, low, span in by_input:
            if atom.kind == "gp" or period:
                mapped = fractions * (1 if period else span / extent.span.max())
            else:
                mapped = np.linspace(0, 1, len(fractions))
            nodes.append((period * fractions if period else low + span * fractions, mapped))
            gaps.append(np.median(np.diff(mapped)) if len(mapped) > 1 else 1.0)
            if len(fractions) >= MOST_VALUES // 2:  # the sketch may have merged values
                gaps[-1] = min(gaps[-1], 1 / extent.n)
        spacing = max(gaps)
        if len(nodes) == 2:  # scattered points are further apart than their coordinates
            spacing = max(spacing, np.sqrt(nodes[0][1][-1] * nodes[1][1][-1] / extent.n) / 2)

        pieces = [p for p in design.terms.pieces if any(c.atom == atom for c in p.coded)]
        piece = max(pieces, key=lambda p: p.where.stop - p.where.start)
        multiplier_count = (piece.where.stop - piece.where.start) // basis.size
        max_bin_count = int((MAX_BIN_COUNT / multiplier_count) ** (1 / len(nodes)))
        nyquist = min(1 / spacing, max_bin_count / BINS_PER_HALF_CYCLE)
        bin_count = 2 ** int(np.ceil(np.log2(BINS_PER_HALF_CYCLE * nyquist)))
        return cls(atom, nodes, period, piece, nyquist, bin_count)

    def compute_sums(self, batch: Batch, residuals: np.ndarray, sds: np.ndarray) -> np.ndarray:
        """Return each bin's score and precision for each multiplier, as (2, multipliers, bins).

        `residuals` are whitened, and `sds` are the noise sds that whitened them.
        """
        inputs = atom_inputs(self.atom, batch, categorical=False)
        if self.period:
            inputs = inputs % self.period
        indices = np.zeros(len(inputs), np.intp)
        for column, nodes in zip(inputs.T, self.nodes, strict=True):
            position = np.interp(column, *nodes) * (self.bin_count - 1) + BIN_OFFSET
            indices = indices * self.bin_count + position.astype(np.intp)
        multipliers = compute_multipliers(self.piece, self.atom, batch).T / sds
        size = self.bin_count ** len(self.nodes)
        scores = [np.bincount(indices, column * residuals, size) for column in multipliers]
        precisions = [np.bincount(indices, column**2, size) for column in multipliers]
        return np.array([scores, precisions])

    def compute_band_gains(self, sums: np.ndarray, lowest: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the upper limits of bands above the frequency `lowest`, and each one's gain.

        The gain is the log likelihood ratio for excess power in the band: against the fitted noise
        or against the frequencies above the band, whichever is greater. The second detects a
        signal that group effects or an inflated noise sd have partly absorbed.
        """
        dimension = len(self.nodes)
        sums = sums[:, sums[1].sum(axis=1) > 0]
        totals = sums[1].sum(axis=1, keepdims=True)
        scaled = np.array([sums[0] / np.sqrt(totals), sums[1] / totals])
        grids = scaled.reshape(2, -1, *[self.bin_count] * dimension)
        padded = 2 * self.bin_count
        transforms = rfftn(grids, [padded] * dimension, axes=range(-dimension, 0))
        power, window = (abs(transforms) ** 2).mean(axis=1).reshape(2, -1)
        axes = [*[fftfreq(padded, 1 / padded)] * (dimension - 1), rfftfreq(padded, 1 / padded)]
        frequencies = np.sqrt(reduce(np.add.outer, [axis**2 for axis in axes])).ravel()

        band_count = int(np.ceil(np.log(self.nyquist / lowest) / np.log(BAND_RATIO)))
        limits = np.geomspace(lowest, self.nyquist, band_count + 1)
        bands = np.searchsorted(limits, frequencies)

        def accumulate_bands(values: np.ndarray | None) -> np.ndarray:
            return np.bincount(bands, values, band_count + 2)[:-1].cumsum()

        # Padding and uneven inputs correlate the ordinates, by the spectral window's total power.
        independent_fraction = len(totals) / (2 * accumulate_bands(window)[1:] - 1)
        counts, powers = (
            total[1:] - total[0] for total in (accumulate_bands(None), accumulate_bands(power))
        )
        pooled = powers[-1] / max(counts[-1], 1)
        against_noise = _compute_gain(counts, powers, 1.0)
        against_rest = _compute_gain(counts, powers, pooled)
        against_rest += _compute_gain(counts[-1] - counts, powers[-1] - powers, pooled)
        gains = np.maximum(
            np.where(powers > counts, against_noise, 0),
            np.where(powers > pooled * counts, against_rest, 0),
        )
        return limits[1:], gains * independent_fraction


def _compute_gain(counts: np.ndarray, powers: np.ndarray, null_mean: float) -> np.ndarray:
    """Return the log likelihood ratio of exponential ordinates' own mean against `null_mean`."""
    return kl_div(counts, powers / max(null_mean, np.finfo(float).tiny))


def find_unresolved_frequencies(
    survey: Survey, trial: Trial, ranges: dict[Atom, FrequencyRange]
) -> dict[Atom, float]:
    """Return the frequency that each smooth's basis should reach, where the trial's falls short.

    The frequency is infinite if the excess power lies only beyond the smooth's `limit`.
    """
    binnings = [_Binning.from_survey(survey, trial.design, atom) for atom in ranges]
    binnings = [binning for binning in binnings if binning.nyquist > ranges[binning.atom].current]
    if not binnings:
        return {}
    summarize = partial(_bin_residuals, _FittedMean.from_trial(trial), binnings)
    all_sums = survey.source.reduce(summarize, lambda a, b: list(map(add, a, b)))
    unresolved = {}
    for binning, sums in zip(binnings, all_sums, strict=True):
        current, limit = ranges[binning.atom]
        frequencies, gains = binning.compute_band_gains(sums, current)
        reachable_gains = np.where(frequencies <= limit * BAND_RATIO, gains, 0)
        if reachable_gains.max() > MIN_GAIN:
            unresolved[binning.atom] = frequencies[reachable_gains.argmax()]
        elif gains.max() > MIN_UNREACHABLE_GAIN:
            unresolved[binning.atom] = np.inf
    return unresolved


class _FittedMean(NamedTuple):
    """What a trial fit's residuals are computed from. It is small enough to send to workers."""

    design: Design
    noise: Noise
    theta: np.ndarray
    coefficients: np.ndarray  # of the design's working columns
    effects: dict[int, np.ndarray]  # (levels, q) for each grouping factor
    working_rows: Rows | None  # Gaussian rows that replace those of a non-Gaussian noise

    @classmethod
    def from_trial(cls, trial: Trial) -> _FittedMean:
        """Return the posterior mean at the trial's highest mode."""
        solver, theta = trial.route, trial.theta
        conditional = solver.at(theta[None])
        zeros = np.zeros((1, solver.eliminated_effects))
        effects = conditional.effects(conditional.rest[..., -1], zeros)
        coefficients = solver.spec.working(conditional.mean[0])
        by_factor = {factor: values[0] for factor, values in effects.items()}
        return cls(trial.design, solver.spec.noise, theta, coefficients, by_factor, trial.stand_in)

    def whiten_residuals(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' whitened residuals, and the sd of each row's innovation."""
        residuals = rows.net - rows.X @ self.coefficients
        for factor, group in enumerate(rows.groups):
            residuals -= np.sum(group.Z * self.effects[factor][group.codes], axis=1)
        whitened = self.noise.whiten(self.theta, rows, residuals[:, None])[:, 0]
        return whitened, np.sqrt(self.noise.own_variance(self.theta, rows))


def _bin_residuals(fitted: _FittedMean, binnings: list[_Binning], batch: Batch) -> list[np.ndarray]:
    """Return `_Binning.compute_sums` of one batch, for each smooth."""
    batch, _ = fitted.design.complete(batch)
    chunks: Iterable[Rows] = fitted.design.chunks(batch)
    if fitted.working_rows is not None:
        chunks = [fitted.working_rows]
    elif isinstance(fitted.noise, Serial):  # a row's innovation depends on rows in other chunks
        chunks = [Rows.join(chunks)]
    residuals, sds = np.hstack([np.zeros((2, 0)), *map(fitted.whiten_residuals, chunks)])
    return [binning.compute_sums(batch, residuals, sds) for binning in binnings]
