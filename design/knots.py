"""Where a spline's knots go: at quantiles of an input's distinct values, which are on [0, 1].

The values are known from a sketch: the least one in each occupied cell of the finest binary grid
on which there are at most MOST_VALUES. It is the same however the rows are ordered or split.
"""

from __future__ import annotations

import numpy as np

MOST_VALUES = 4096
FINEST = 40  # halvings of the range; values that are closer differ only by rounding
MOST_RANGE = 1e10  # over the middle half of the values, which then still fills a hundred cells
ROUNDING = 1e-12  # of a value; a nearer one is the same
SHIFT = 0.1234567891234567  # of the grid, so that round values do not fall on its edges
FAR = 2.0  # a gap between values that is so many times their interquartile range
LEAST_FOR_FAR = 7  # B-splines, which make four pieces
OUTSIZED = 4.0
SMOOTHING = 0.08  # the sd of the kernel that smooths the spacing, as a share of the knots


def sketch_of(u: np.ndarray) -> np.ndarray:
    """(1, inputs, 1 + MOST_VALUES): each input's halvings, then its values, padded with NaN."""
    sketch = np.full((1, u.shape[1], 1 + MOST_VALUES), np.nan)
    for row, column in zip(sketch[0], u.T, strict=True):
        row[0], values = _thinned(np.sort(column), FINEST)
        row[1 : 1 + len(values)] = values
    return sketch


def check_resolved(x: np.ndarray, spans: np.ndarray, sketch: np.ndarray) -> None:
    """Refuse inputs (n, d) most of whose values the sketch would take for one."""
    for column, span, halvings in zip(x.T, spans, sketch[0, :, 0], strict=True):
        if halvings < FINEST:  # it has as many values as it can hold
            continue
        values = np.unique(column)
        values = values[np.append(True, np.diff(values) > ROUNDING * abs(values[1:]))]
        middle = np.ptp(np.quantile(values, [0.25, 0.75]))
        if len(values) >= LEAST_FOR_FAR and middle * MOST_RANGE < span:
            raise ValueError(
                f"its input's range, {span:.3g}, is over {MOST_RANGE:.0e} times that of the middle "
                "half of its values; correct the far ones, or take logs"
            )


def distinct_values(sketch: np.ndarray | None) -> list[np.ndarray]:
    """Each input's sorted values, from the sketches of all the batches."""
    assert sketch is not None
    every = []
    for rows in sketch.swapaxes(0, 1):
        values = rows[:, 1:]
        _, values = _thinned(np.sort(values[~np.isnan(values)]), int(rows[:, 0].min()))
        values[-1] = 1  # the greatest value, and not the least in its cell
        every.append(values)
    return every


def _thinned(values: np.ndarray, halvings: int) -> tuple[int, np.ndarray]:
    """At most so many halvings, and the first of the sorted values in each of their cells."""
    cells = ((values + SHIFT) * 2.0**halvings).astype(np.int64)
    # Neighbours fall in different cells until the highest bit in which they differ is dropped.
    _, bits = np.frexp(cells[1:] ^ cells[:-1])
    apart = len(bits) - np.cumsum(np.bincount(bits, minlength=1))
    dropped = int(np.argmax(apart < MOST_VALUES))
    return halvings - dropped, values[np.append(True, bits > dropped)]


def quantile_knots(values: np.ndarray, k: int) -> np.ndarray:
    """The knots of k cubic B-splines.

    A few values beyond a far gap get the outermost piece to themselves. Otherwise one cubic would
    have to span both that gap and the edge of the other values.
    """
    gaps = np.diff(values)
    far = np.flatnonzero(gaps > FAR * np.ptp(np.quantile(values, [0.25, 0.75])))
    share = len(gaps) / (k - 3) if k >= LEAST_FOR_FAR else 0  # of the gaps, in one piece
    first = max(far[far < share - 1] + 1, default=0)
    last = min(far[far > len(gaps) - share], default=len(gaps))
    below, above = [0] if first else [], [len(gaps)] if last < len(gaps) else []
    places = np.linspace(first, last, k - 2 - len(below) - len(above))
    return np.interp([*below, *places, *above], np.arange(len(values)), values)


def spacing(knots: np.ndarray) -> np.ndarray:
    """For each piece between the knots, the geometric mean length around it, over the typical.

    What a piece has beyond OUTSIZED times its neighbours' length stays with it alone.
    """
    logs = np.log(np.diff(knots))
    around = np.pad(logs, 1, mode="reflect")
    excess = np.maximum(logs - np.maximum(around[:-2], around[2:]) - np.log(OUTSIZED), 0)
    places = np.arange(len(logs)) / len(logs)
    kernel = np.exp(-(((places[:, None] - places) / SMOOTHING) ** 2) / 2)
    smoothed = kernel @ (logs - excess) / kernel.sum(axis=1)
    return np.exp(smoothed - smoothed.mean() + excess)
