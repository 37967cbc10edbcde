"""The sizes of the columns and of the target, from which default priors take their units."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plumbfit.design.design import Design
from plumbfit.design.matrix import MatrixDesign
from plumbfit.design.misreads import check_size
from plumbfit.design.stats import Stats

COLLINEAR = 1e-13  # a singular value of unit-norm columns that rounding alone can explain


@dataclass(frozen=True, eq=False)
class Sizes:
    """Weighted moments of the working columns, with the target's as a last column."""

    root: np.ndarray  # of the mean squares and products
    means: np.ndarray  # zeros, in a model without an intercept
    centred: np.ndarray  # a root of the covariances about those means
    spread: float  # the target's sd
    row_weight: float  # the mean of the rows' precision weights

    @classmethod
    def of(cls, design: Design | MatrixDesign, stats: Stats) -> Sizes:
        """Read them from the sums over the rows."""
        row_weight = stats.weight / stats.n
        check_size("the rows' weights", row_weight)
        root = stats.root / np.sqrt(stats.weight)
        means, centred = np.zeros(root.shape[1]), root
        if isinstance(design, Design) and design.terms.intercept:
            means = root[:, 0] @ root
            centred = root - np.outer(root[:, 0], means)

        # One very precise row must not narrow the priors, so the unweighted spread is a floor.
        mean, square = stats.target / stats.n
        if isinstance(design, Design) and design.terms.constant.any():
            square -= mean**2
        spread = max(np.linalg.norm(centred[:, -1]), np.sqrt(max(square, 0)))
        if design.se:
            spread = np.hypot(spread, row_weight**-0.5)
        if spread <= COLLINEAR * abs(design.shift):  # the target is constant
            spread = abs(design.shift) or 1.0
        return cls(root, means, centred, float(spread), row_weight)
