"""The rank histograms of a simulation-based calibration."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from plumbfit.plots import canvas
from plumbfit.plots.canvas import BLUE, GREY, MOST_PANELS, plain, share

if TYPE_CHECKING:
    from plumbfit.analysis.calibration import Calibration

SIZE = 0.05  # the chance that uniform ranks leave the band, in any bar of any panel
MANY_REPLICATIONS = 400  # enough to fill twice as many bars
BARS = 10


def ranks(calibration: Calibration) -> Figure:
    """Rank histograms from `model.calibrate()`, the least uniform first."""
    from scipy.stats import binom

    p_values = calibration.p_values
    shown = sorted(p_values, key=lambda name: p_values[name])[:MOST_PANELS]
    replications = len(calibration.ranks[shown[0]])
    possible = calibration.draws + 1  # ranks
    bars = 2 * BARS if replications >= MANY_REPLICATIONS else BARS
    edges = np.linspace(0, possible, min(bars, possible) + 1).round()
    coverage = 1 - SIZE / len(shown) / len(edges)
    low, high = binom.interval(coverage, replications, np.diff(edges) / possible)

    figure, axes = canvas.panels(len(shown), size=(3.3, 2.1))
    for ax, name in zip(axes, shown, strict=True):
        counts, _ = np.histogram(calibration.ranks[name], edges)
        ax.stairs(high, edges, baseline=low, fill=True, color=GREY, alpha=0.25)
        ax.stairs(counts, edges, baseline=None, color=BLUE, lw=1.5)
        ax.set_title(f"{plain(name, most=24)} (p = {p_values[name]:.2g})", size=10)
        ax.set(xlabel="rank of the true value", ylim=(0, 1.1 * max(*counts, *high)))
    some = share(len(shown), len(p_values), "quantities")
    figure.suptitle(f"Calibration: {calibration.status}; simultaneous 95% band{some}", size=11)
    return figure
