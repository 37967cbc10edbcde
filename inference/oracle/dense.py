"""The dense route: every row, every weight and every group effect in one QR factorisation.

It eliminates nothing and takes no short cut. The other routes are tested against it, and it serves
any noise that they cannot.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plumbfit.design.stats import Rows, Stats
from plumbfit.inference.oracle.conditional import Conditional, Factored
from plumbfit.inference.oracle.partition import flat_last, in_coordinates
from plumbfit.inference.oracle.route import CELLS, Route
from plumbfit.models.spec import Spec


@dataclass(frozen=True, eq=False, kw_only=True)
class Dense(Route):
    """The rows' columns for all of c, with the target last."""

    rows: Rows
    columns: np.ndarray  # (n, P + 1)

    @classmethod
    def of(cls, spec: Spec, stats: Stats, rows: Rows) -> Dense:
        """The route for the rows that `stats` sums."""
        inner = flat_last(spec, np.arange(len(spec.names)))
        Xt = in_coordinates(spec, np.column_stack([rows.X, rows.net]))
        Z = [group.matrix.toarray() for group in rows.groups]
        columns = np.column_stack([*Z, Xt[:, inner], Xt[:, -1]])
        kept = tuple(range(len(Z)))
        return cls(spec=spec, stats=stats, inner=inner, kept=kept, rows=rows, columns=columns)

    def at(self, theta: np.ndarray) -> Conditional:
        """The posterior at each θ."""
        return _DenseConditional(self, theta)

    def seconds(self) -> float:
        """That of a QR factorisation."""
        width = self.size + 1
        return 1e-9 * (500 + (len(self.columns) + width) * (width**2 / 4 + 10 * width))

    def run_length(self, cells: int) -> int:
        """As many as keep the whitened rows in the cache."""
        return CELLS // (self.columns.size + self.size**2 + cells + 1)


class _DenseConditional(Conditional):
    parts: Dense

    def factorise(self) -> Factored:
        route = self.parts
        T, P = len(self.theta), route.size
        white = route.spec.noise.whiten(self.theta, route.rows, route.columns)
        scaled = self.times_root(white.mT.copy(), transposed=True).mT
        prior = np.broadcast_to(np.eye(P, P + 1), (T, P, P + 1))
        return Factored(np.linalg.qr(np.concatenate([scaled, prior], axis=1), mode="r"), 0.0)

    @property
    def noise_log_det(self) -> np.ndarray:
        return self.parts.spec.noise.log_det(self.theta, self.parts.rows)
