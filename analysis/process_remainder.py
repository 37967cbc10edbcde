"""The part of a Gaussian process that its informed waves do not represent.

The waves are selected for predictions at single points. They omit the highest frequencies, which
matter in slopes and in contrasts of close points, and beyond the data they repeat, which would
correlate distant points. The remainder is nearly independent of the fitted rows, and its covariance
is the kernel's minus the near waves'. Contrasts, averages and joint draws use it for the far waves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from plumbfit.analysis.mixture import Mixture, Sample
from plumbfit.costs import refuse_if_large
from plumbfit.design.averaging import compute_multipliers
from plumbfit.design.design import Design
from plumbfit.design.formula import Atom
from plumbfit.design.screening import atom_inputs
from plumbfit.design.waves import Waves
from plumbfit.inference.oracle.chains import flat
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.query import Query
from plumbfit.models.process import Process
from plumbfit.models.spec import Spec
from plumbfit.tables.source import Batch

HIGH_FREQUENCY_FRACTION = 0.7  # of the highest frequency
POINT_TOLERANCE = 1e-6  # relative; loadings that differ more from one point's are an average
LENGTH_BIN_COUNT = 8  # quantile ranges of the drawn length scales, which share a covariance matrix
DISTANCE_STEP = 0.01  # relative width of a bin of distances
PAIR_CHUNK_SIZE = 256  # rows whose pairs are held at once
RANDOM_STREAM = 11

VarianceFunction = Callable[[np.ndarray], np.ndarray]  # from θ (T, hyperparameters) to (T, n)


class Located(NamedTuple):
    """The linear predictor at n points, and the inputs (n, d) of each process there."""

    query: Query
    inputs: dict[Atom, np.ndarray]

    def select_points(self, indices: np.ndarray) -> Located:
        """Return the points at `indices`."""
        return Located(self.query[indices], {atom: x[indices] for atom, x in self.inputs.items()})


def list_process_blocks(design: Design, spec: Spec, atom: Atom) -> list[Process]:
    """Return the prior of each term that holds the process `atom`."""
    labels = {term.label for term in design.terms.terms if atom in term.atoms}
    return [block for block in spec.blocks if isinstance(block, Process) and block.label in labels]


@dataclass(frozen=True, eq=False)
class _ProcessPoints:
    """One term's process at n points. The term has a copy of it for each level of `by=`."""

    block: Process
    basis: Waves
    inputs: np.ndarray  # (n, d)
    loadings: np.ndarray  # (n, waves, copies)
    multipliers: np.ndarray  # (n, copies)
    is_point: np.ndarray  # (n,) false for an average over several values of the inputs

    @classmethod
    def from_query(
        cls, block: Process, basis: Waves, inputs: np.ndarray, query: Query
    ) -> _ProcessPoints:
        """Factor each row of the query's loadings into the waves at `inputs` and multipliers."""
        by_wave = block.columns[np.argsort(block.places, kind="stable")].reshape(basis.size, -1)
        loadings, values = query.A[:, by_wave], basis.work(inputs)
        squared_norms = np.sum(values**2, axis=1, keepdims=True)
        multipliers = np.einsum("nj,njl->nl", values, loadings) / squared_norms
        projected = np.sum(multipliers**2 * squared_norms, axis=1)
        is_point = projected >= (1 - POINT_TOLERANCE) * np.sum(loadings**2, axis=(1, 2))
        return cls(block, basis, inputs, loadings, multipliers, is_point)


def _list_far_columns(block: Process, basis: Waves) -> np.ndarray:
    """Return the indices of the far waves' coefficients."""
    return block.columns[block.places >= 2 * basis.near]


def _compute_near_variances(block: Process, basis: Waves, theta: np.ndarray) -> np.ndarray:
    """Return (T, waves): each near wave's own part of the kernel's variance, else zero.

    The prior gives those waves the omitted frequencies' part too, which is taken out here.
    """
    omitted = block.share_beyond(block.cutoff, theta[:, block.hypers[1], None])
    return block.sd(theta) ** 2 * (1 - omitted) * (np.arange(basis.size) < 2 * basis.near)


def _locate_processes(design: Any, spec: Spec, points: Located) -> list[_ProcessPoints]:
    return [
        _ProcessPoints.from_query(block, basis, points.inputs[atom], points.query)
        for atom, basis in design.processes
        for block in list_process_blocks(design, spec, atom)
    ]


def split_contrasts(
    design: Any, spec: Spec, first: Located, second: Located
) -> tuple[Query, VarianceFunction | None]:
    """Return `first - second` without the far waves, and the variance of the remainder in it."""
    contrasts = first.query - second.query
    sides = (_locate_processes(design, spec, points) for points in (first, second))
    pairs = [(a, b, a.is_point & b.is_point) for a, b in zip(*sides, strict=True)]
    for a, _, mask in pairs:
        contrasts.A[np.ix_(mask, _list_far_columns(a.block, a.basis))] = 0

    def compute_variance(theta: np.ndarray) -> np.ndarray:
        variance = np.zeros((len(theta), len(contrasts)))
        for a, b, mask in pairs:
            amplitude, length = (theta[:, index, None] for index in a.block.hypers)
            distances = np.linalg.norm(a.inputs - b.inputs, axis=1)
            decorrelation = 1 - a.block.compute_correlation(distances / length)
            exact = 2 * np.sum(a.multipliers * b.multipliers, axis=1) * decorrelation
            exact += np.sum((a.multipliers - b.multipliers) ** 2, axis=1)
            squares = np.sum((a.loadings - b.loadings) ** 2, axis=2)
            near = _compute_near_variances(a.block, a.basis, theta) @ squares.T
            variance += mask * np.maximum(amplitude**2 * exact - near, 0)
        return variance

    return contrasts, compute_variance if pairs else None


def split_averages(
    design: Design, spec: Spec, averages: Query, rows: Iterable[Batch]
) -> tuple[Query, VarianceFunction | None]:
    """Return `averages` over `rows` without the far waves, and the variance of the remainder.

    This applies to each process whose inputs are columns of `rows`, some of them beyond the data.
    """
    if not design.processes or not (batches := list(rows)):
        return averages, None
    batch = Batch.join(batches)
    averages = replace(averages, A=averages.A.copy())
    terms = []
    for atom, basis in design.processes:
        if not set(atom.columns) <= set(batch.columns):
            continue
        inputs = atom_inputs(atom, batch, categorical=False)
        outside = ~basis.reaches(inputs)
        for block in list_process_blocks(design, spec, atom) if outside.any() else ():
            piece = next(p for p in design.terms.pieces if p.where.start == block.columns[0])
            multipliers = compute_multipliers(piece, atom, batch)
            columns = basis.work(inputs)
            # The predictors that are not in `rows` multiply each average by a constant.
            gain = np.sum(averages.A[:, block.columns] ** 2, axis=1)
            gain /= np.sum((columns.T @ multipliers) ** 2)
            averages.A[:, _list_far_columns(block, basis)] = 0
            squares = np.sum((columns[outside].T @ multipliers[outside]) ** 2, axis=1)
            terms.append((block, basis, inputs[outside], multipliers[outside], squares, gain))

    def compute_variance(theta: np.ndarray) -> np.ndarray:
        variance = np.zeros((len(theta), len(averages)))
        for block, basis, inputs, multipliers, squares, gain in terms:
            amplitudes, lengths = theta[:, list(block.hypers)].T
            exact = amplitudes**2 * _sum_correlations(block, inputs, multipliers, lengths)
            near = _compute_near_variances(block, basis, theta) @ squares
            variance += np.outer(np.maximum(exact - near, 0), gain)
        return variance

    return averages, compute_variance if terms else None


def _sum_correlations(
    block: Process, inputs: np.ndarray, multipliers: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Return the variance of a weighted sum over `inputs`, at unit amplitude and each length."""
    # One pass over the pairs serves every length, by binning the distances on a log scale.
    step = DISTANCE_STEP * lengths.min()
    bin_count = int(np.log1p(np.linalg.norm(np.ptp(inputs, axis=0)) / step) / DISTANCE_STEP) + 2
    totals = np.zeros(bin_count)
    for start in range(0, len(inputs), PAIR_CHUNK_SIZE):
        chunk = slice(start, start + PAIR_CHUNK_SIZE)
        bins = np.rint(np.log1p(cdist(inputs[chunk], inputs) / step) / DISTANCE_STEP)
        products = multipliers[chunk] @ multipliers.T
        totals += np.bincount(bins.astype(np.intp).ravel(), products.ravel(), bin_count)
    distances = step * np.expm1(DISTANCE_STEP * np.arange(bin_count))
    return block.compute_correlation(distances / lengths[:, None]) @ totals


def add_slope_remainder(
    posterior: Posterior, mixture: Mixture, slopes: Query, factor: Any = 1.0
) -> Mixture:
    """Add the omitted frequencies' variance to `mixture`, the posterior of `factor * slopes`."""
    blocks = [block for block in posterior.spec.blocks if isinstance(block, Process)]
    if not blocks:
        return mixture

    def compute_variance(theta: np.ndarray) -> np.ndarray:
        variance = np.zeros((len(theta), len(slopes)))
        for block in blocks:
            # The highest frequencies show how the query scales, multiplies and averages the input.
            squares, _, far, _ = block.constants
            gain = np.zeros(len(slopes))
            for side in (far == 0, far == 1):
                is_high = side & (squares >= HIGH_FREQUENCY_FRACTION**2 * squares[side].max())
                loadings = slopes.A[:, block.columns[is_high[block.places]]]
                gain += 2 * np.sum(loadings**2, axis=1) / squares[is_high].sum()
            amplitude, length = (theta[:, index, None] for index in block.hypers)
            variance += amplitude**2 * gain * block.slope_beyond(block.cutoff, length)
        return variance * factor**2

    return add_variance(posterior, mixture, compute_variance)


def add_variance(
    posterior: Posterior, mixture: Mixture, compute: VarianceFunction | None
) -> Mixture:
    """Return `mixture` plus independent Gaussian terms, whose variances `compute` gives from θ."""
    if compute is None:
        return mixture
    if not isinstance(mixture, Sample):
        return mixture.widened(posterior, compute)
    rng = np.random.default_rng([posterior.seed, RANDOM_STREAM])
    sds = np.sqrt(compute(flat(posterior.chains.theta)))
    return Sample.of_draws(mixture.means + sds * rng.standard_normal((len(sds), 1)))


def draw_remainder(
    design: Any, posterior: Posterior, points: Located, seed: int
) -> tuple[np.ndarray, np.ndarray | float]:
    """Return a mask of the far waves' columns, and joint draws (draws, n) that replace them."""
    theta = flat(posterior.chains.theta)
    rng = np.random.default_rng([seed, RANDOM_STREAM])
    is_replaced = np.zeros(points.query.A.shape[1], bool)
    draws: Any = 0.0
    for process in _locate_processes(design, posterior.spec, points):
        outside = np.flatnonzero(~process.basis.reaches(process.inputs))
        if not outside.size:
            continue
        task = f"joint draws of {process.block.label} at {len(outside):,} rows beyond the data"
        refuse_if_large(task, 4 * len(outside) ** 2, "give fewer rows, or use predict")
        is_replaced[_list_far_columns(process.block, process.basis)] = True
        draws = draws + np.zeros((len(theta), len(points.query)))
        draws[:, outside] += _draw_outside(process, outside, theta, rng)
    return is_replaced, draws


def _draw_outside(
    process: _ProcessPoints, rows: np.ndarray, theta: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return one draw of the remainder at `rows` for each θ.

    Each draw has the variances of its own θ, and the correlations of a nearby length scale.
    """
    amplitude_index, length_index = process.block.hypers
    multipliers, loadings = process.multipliers[rows], process.loadings[rows]
    products = multipliers @ multipliers.T
    distances = cdist(process.inputs[rows], process.inputs[rows])
    unit_theta = theta.copy()
    unit_theta[:, amplitude_index] = 1
    near_variances = _compute_near_variances(process.block, process.basis, unit_theta)
    variances = products.diagonal() - near_variances @ np.sum(loadings**2, axis=2).T

    lengths = theta[:, length_index]
    edges = np.quantile(lengths, np.arange(1, LENGTH_BIN_COUNT) / LENGTH_BIN_COUNT)
    bins = np.searchsorted(edges, lengths)
    standardized = np.empty(variances.shape)
    for members in (np.flatnonzero(bins == index) for index in np.unique(bins)):
        median = members[np.argsort(lengths[members])[len(members) // 2]]
        near = (loadings * np.sqrt(near_variances[median])[:, None]).reshape(len(rows), -1)
        kernel = products * process.block.compute_correlation(distances / lengths[median])
        eigenvalues, vectors = np.linalg.eigh(kernel - near @ near.T)
        root = vectors * np.sqrt(eigenvalues.clip(min=0))
        root /= np.linalg.norm(root, axis=1, keepdims=True).clip(min=np.finfo(float).tiny)
        standardized[members] = rng.standard_normal((len(members), len(rows))) @ root.T
    return theta[:, amplitude_index, None] * np.sqrt(variances.clip(min=0)) * standardized
