"""The regions that hold 50, 90 and 99% of some draws of two quantities."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from scipy.ndimage import gaussian_filter, map_coordinates

from plumbfit.plots.canvas import ORANGE

SHARES = np.array([0.99, 0.9, 0.5])  # of the draws within each contour
CELLS = 160  # along each side of the histogram
TAIL = 2e-4  # the histogram reaches one sd past these quantiles
BANDWIDTH = 1.8  # times n^(−1/6), which is Scott's rule; it is wider, so that the tails are smooth
JITTER = 1e-13  # lets two quantities that lie exactly on a line be whitened


def regions(ax: Axes, x: np.ndarray, y: np.ndarray, effective: float) -> None:
    """Contours of the draws' smoothed density, each at the height that encloses its share.

    The draws are worth at most `effective` independent ones.
    """
    centre = np.array([x.mean(), y.mean()])
    sd = np.array([x.std(), y.std()])
    if not sd.all():
        return
    # Smooth in whitened coordinates, or a thin ridge would be smeared wide.
    standard = (np.column_stack([x, y]) - centre) / sd
    root = np.linalg.cholesky(standard.T @ standard / len(x) + JITTER * np.eye(2))
    white = np.linalg.solve(root, standard.T)  # (2, draws)

    low = np.quantile(white, TAIL, axis=1) - 1
    high = np.quantile(white, 1 - TAIL, axis=1) + 1
    step = (high - low) / CELLS
    counts, _, _ = np.histogram2d(white[0], white[1], CELLS, np.transpose([low, high]))
    width = BANDWIDTH * min(len(x), effective) ** (-1 / 6)
    density = gaussian_filter(counts, width / step, mode="constant")

    in_cells = (white - low[:, None]) / step[:, None] - 0.5
    at_draws = map_coordinates(density, in_cells, order=1)
    heights = np.unique(np.quantile(at_draws, 1 - SHARES))
    cell_centres = low + step * (np.indices(density.shape).transpose(1, 2, 0) + 0.5)
    mesh = centre + sd * (cell_centres @ root.T)  # (CELLS, CELLS, 2), in the draws' own units

    # Frame the outermost contour, and not the whole mesh.
    ax.use_sticky_edges = False
    limits = ax.dataLim.frozen()
    lines = ax.contour(mesh[..., 0], mesh[..., 1], density, heights, colors=ORANGE)
    ax.dataLim.set(limits)
    ax.update_datalim(lines.get_paths()[0].vertices)
    ax.autoscale_view()
