"""R-hat, effective sample sizes (ESS) and Monte Carlo errors, all computed by ArviZ.

Draws are shaped (chain, draw, quantity). ArviZ is imported on first use, since exact fits need
none of this. Its autocovariance ignores all warnings in a `catch_warnings` block, and the verifier
calls it from two threads, so every call holds `filters_lock`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from plumbfit.importing import imported
from plumbfit.warning_scope import filters_lock

COLUMNS = ("ess_bulk", "ess_tail", "r_hat", "mcse_mean", "mcse_sd")


def diagnose(draws: np.ndarray, columns: Sequence[str] = COLUMNS) -> dict[str, np.ndarray]:
    """Some of the columns of ArviZ's summary, for each quantity. A constant's are NaN."""
    table = {column: np.full(draws.shape[2], np.nan) for column in columns}
    for k in np.flatnonzero(np.ptp(draws, axis=(0, 1)) > 0):
        series = np.ascontiguousarray(draws[..., k])
        for column in columns:
            # A stuck chain has no variance.
            with filters_lock, np.errstate(divide="ignore", invalid="ignore"):
                table[column][k] = _diagnostic(series, column)
    return table


def autocorrelation_time(draws: np.ndarray) -> np.ndarray:
    """Draws per effective draw, for the mean of each quantity over whole chains.

    Chains that disagree count as correlated at every lag, and a constant as one draw.
    """
    total = draws.shape[0] * draws.shape[1]
    times = np.full(draws.shape[2], float(total))
    for k in range(draws.shape[2]):
        series = np.ascontiguousarray(draws[..., k])
        width = np.ptp(series)
        if 0 < width < np.inf:
            with filters_lock:
                times[k] = total / _arviz().ess(series / width, method="identity")
    return times


def _diagnostic(series: np.ndarray, column: str) -> float:
    """One column's value for one quantity, (chain, draw)."""
    if column == "r_hat":
        return _arviz().rhat(series if len(series) > 1 else _halves(series[0]))
    if column == "ess_bulk":
        return _arviz().ess(series, method="bulk")
    if column == "ess_tail":
        return _arviz().ess(series, method="tail", prob=_tail())
    width = np.ptp(series)  # ArviZ takes a quantity in very small units for a constant
    return width * _arviz().mcse(series / width, method=column.removeprefix("mcse_"))


def _tail() -> float:
    """The share of the draws in each tail, as in ArviZ's own summary, which halved it in 1.4."""
    from arviz_base import rcParams
    from arviz_stats import __version__

    outside = 1 - rcParams["stats.ci_prob"]
    return outside / 2 if np.lib.NumpyVersion(__version__) >= "1.4.0" else outside


def _halves(chain: np.ndarray) -> np.ndarray:
    """One chain as two, which is the fewest that have an R-hat."""
    half = len(chain) // 2
    return np.stack([chain[:half], chain[-half:]])


@cache
def _arviz() -> Any:
    return imported("arviz_stats.base").array_stats
