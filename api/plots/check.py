"""The model against its rows: residuals, LOO-PIT and the posterior predictive check."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from plumbfit.analysis.drawing import draws_at
from plumbfit.analysis.misfits import Covariate
from plumbfit.analysis.problem import Problem
from plumbfit.analysis.result import Result
from plumbfit.analysis.scores import by_row
from plumbfit.design.stats import Rows
from plumbfit.models.correlated import Serial
from plumbfit.models.latent import as_recorded
from plumbfit.plots import canvas, with_arviz
from plumbfit.plots.canvas import GREY, ORANGE, dots, plain, share, thinned

LEAST_TAIL = 1e-12  # of a PIT value, so that its normal score is finite
NORMAL_95 = 1.96  # sds either side of zero, which should hold 95% of the residuals
LEAST_TREND_ROWS = 40  # the binned means of fewer would be mostly noise
TIE_DECIMALS = 10  # fitted values that differ only by rounding share a bin
MOST_PIT_ROWS = 1000
REPLICAS = 20  # of the data
LEAST_DENSITY_VALUES = 20  # a target with fewer distinct values is shown by its ECDF


def check(result: Result, *, data: Any = None) -> Figure:
    """Leave-one-out residuals by fitted value and by row, LOO-PIT, and replicas of the data."""
    n = result.problem.stats.n
    if not n:
        raise ValueError("a prior has no rows to check; use kind='curve'")
    result = result.holding(data)
    design = result.design
    posterior = result.posterior
    positions = thinned(n)
    rows = _rows_at(result.problem, positions)
    if isinstance(posterior.spec.noise, Serial):  # a row's score needs its neighbours
        pit = by_row(posterior, result.problem.rows(), strict=False).pit[positions]
    else:
        pit = by_row(posterior, rows, strict=False).pit
    known = np.isfinite(pit)
    if not known.any():
        raise ValueError("every row is fitted exactly, so there are no residuals to draw")
    rows = rows[known]
    positions = positions[known]
    pit = pit[known]
    residuals = ndtri(pit.clip(LEAST_TAIL, 1 - LEAST_TAIL))
    # Not each row's leave-one-out mean, which falls as its own target rises.
    fitted = rows.X @ posterior.spec.working(posterior.mean)
    fitted += rows.known + design.shift

    figure, (by_fit, in_order, uniformity, replicas) = canvas.panels(4, across=2, size=(5, 3))
    _residuals(by_fit, fitted, residuals, f"fitted {plain(design.target.text)}")
    by_fit.set_title("Residuals should be level and evenly spread", size=10)
    _residuals(in_order, positions, residuals, "row")
    in_order.set_title("and show no runs in row order", size=10)
    _uniformity(uniformity, pit, n)
    _replicas(replicas, result, rows)
    figure.suptitle(f"Model check{share(len(rows), n, 'rows')}", size=11)
    return figure


def _rows_at(problem: Problem, positions: np.ndarray) -> Rows:
    """The fitted rows at these positions, which are in order."""
    parts = []
    start = 0
    for chunk in problem.chunks():
        stop = start + len(chunk)
        inside = positions[(start <= positions) & (positions < stop)]
        parts.append(chunk[inside - start])
        start = stop
    return Rows.join(parts)


def _residuals(ax: Axes, x: np.ndarray, residuals: np.ndarray, label: str) -> None:
    """Residuals against x, with a line through their binned means."""
    ax.axhspan(-NORMAL_95, NORMAL_95, color=GREY, alpha=0.12, lw=0)
    dots(ax, x, residuals)
    if len(x) >= LEAST_TREND_ROWS:
        bins = Covariate(label, x.round(TIE_DECIMALS)).bins
        members = [bins == b for b in range(bins.max() + 1)]
        centres = [x[member].mean() for member in members]
        means = [residuals[member].mean() for member in members]
        ax.plot(centres, means, color=ORANGE)
    ax.set(xlabel=label, ylabel="leave-one-out residual, in sds")


def _uniformity(ax: Axes, pit: np.ndarray, n: int) -> None:
    """How far the LOO-PIT values, of some of the n rows, are from uniform."""
    shown = pit[thinned(len(pit), MOST_PIT_ROWS)]
    with_arviz.pit_ecdf(ax, shown)
    ax.set(xlabel="LOO-PIT" + share(len(shown), n, "rows"), ylabel="ECDF less uniform")
    ax.set_title("LOO-PIT should be uniform", size=10)


def _replicas(ax: Axes, result: Result, rows: Rows) -> None:
    """The target's distribution at these rows, over those of data simulated from the fit."""
    design = result.design
    posterior = result.posterior
    if posterior.route.gaussian:
        posterior = posterior.redrawn(posterior.seed, (1, REPLICAS))
    true = draws_at(design, posterior, rows, True, 0)
    replicas = as_recorded(rows, true[thinned(len(true), REPLICAS)]) + design.shift
    smooth = len(np.unique(rows.t)) >= LEAST_DENSITY_VALUES
    with_arviz.predictive(ax, replicas, rows.t + design.shift, "kde" if smooth else "ecdf")
    ax.set(xlabel=plain(design.target.text), ylabel="density" if smooth else "ECDF")
    ax.set_title("The data (black) should look like their replicas", size=10)
