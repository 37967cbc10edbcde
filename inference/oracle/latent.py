"""The latent route, for Student-t and censored noise: the weights given each row's latent value.

Those values make the rows Gaussian and independent, each with its own precision and target. So this
is the patterned route with a pattern for every row.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from plumbfit.design.series import History, Patterns
from plumbfit.design.stats import Rows, Stats
from plumbfit.inference.oracle.conditional import Conditional
from plumbfit.inference.oracle.partition import Partition
from plumbfit.inference.oracle.patterned import Patterned, partition
from plumbfit.inference.oracle.pooling import Cells, Whitened, kept_columns
from plumbfit.inference.oracle.route import CELLS
from plumbfit.models.latent import Gaussian, Latent
from plumbfit.models.spec import Spec

MOST_PRODUCTS = 2**23  # each row's products of columns are kept, if they are no more than this


@dataclass(frozen=True, eq=False)
class Columns:
    """The rows as Q S. Q's last column is the target's residual on the others, in its `unit`."""

    S: np.ndarray
    Q: np.ndarray  # (n, r)
    cells: Cells | None  # a cell for each row

    @classmethod
    def of(cls, parts: Partition, rows: Rows) -> Columns:
        """From the rows."""
        Q, S = np.linalg.qr(np.column_stack([kept_columns(parts, rows), rows.X]))
        along = rows.net @ Q
        unit = parts.spec.sigma.typical * np.sqrt(len(rows))
        S = np.pad(S, (0, 1))
        S[:, -1] = np.append(along, unit)
        Q = np.column_stack([Q, (rows.net - Q @ along) / unit])
        cells = None
        if parts.eliminated is not None:
            group = rows.groups[parts.eliminated]
            each = np.arange(len(rows))
            history = History(each[:, None], each, each, Patterns(each, each, each, each))
            cells = Cells.of(history, group.Z, Q, group.codes, group.levels)
        return cls(S, Q, cells)

    @cached_property
    def _products(self) -> np.ndarray | None:
        n, r = self.Q.shape
        if n * r * r > MOST_PRODUCTS:
            return None
        return (self.Q[:, :, None] * self.Q[:, None]).reshape(n, -1)

    def gram(self, precision: np.ndarray) -> np.ndarray:
        """(T, r, r): Qᵀ diag(precision) Q."""
        if self._products is None:
            return np.array([self.Q.T * one @ self.Q for one in precision])
        return (precision @ self._products).reshape(-1, *[self.Q.shape[1]] * 2)


@dataclass(frozen=True, eq=False, kw_only=True)
class LatentRoute(Patterned):
    """Its `sums` are Columns, or None in a fit that was saved without its rows."""

    gaussian = False

    @classmethod
    def of(cls, spec: Spec, stats: Stats, rows: Rows | None) -> LatentRoute:
        """The route for these rows."""
        parts = partition(spec, stats)
        sums = None if rows is None else Columns.of(parts, rows)
        return cls(**parts.fields(), sums=sums, rows=rows)

    @property
    def is_whole(self) -> bool:
        """Only with its rows."""
        return self.rows is not None

    @property
    def noise(self) -> Latent:
        """The model's."""
        assert isinstance(self.spec.noise, Latent)
        return self.spec.noise

    @property
    def held(self) -> Rows:
        """The rows."""
        assert self.rows is not None
        return self.rows

    def at(self, theta: np.ndarray) -> Conditional:
        """There is no such posterior."""
        raise ValueError(f"under {self.noise.kind} noise there is no exact posterior or evidence")

    def whitened(self, gaussian: Gaussian) -> Whitened:
        """The products of Gaussian rows that stand in for the real ones."""
        columns, precision = self.sums, gaussian.precision
        gram = columns.gram(precision)
        by_level = columns.cells and columns.cells.summed(precision)
        if np.ndim(gaussian.moved):
            moved = gaussian.moved / columns.S[-1, -1]
            pull = precision * moved
            along = pull @ columns.Q
            gram[:, -1] += along
            gram[:, :, -1] += along
            gram[:, -1, -1] += np.sum(pull * moved, axis=1)
            if self.eliminated is not None:
                by_effect = pull @ self.held.groups[self.eliminated].matrix
                by_level[:, -1] += np.moveaxis(
                    by_effect.reshape(len(pull), -1, len(by_level)), 2, 0
                )
        return Whitened(gram, by_level, np.full(len(gram), np.nan))

    def given(self, theta: np.ndarray, gaussian: Gaussian) -> Conditional:
        """The posterior at each θ, were the rows these Gaussian ones."""
        return self.conditional(theta, self.whitened(gaussian))

    def residuals(self, coordinates: np.ndarray, effects: Any) -> np.ndarray:
        """(T, n): straight from the rows. `effects` gives each factor's, (T, levels, q)."""
        rows = self.held
        residuals = rows.net - self.spec.working(coordinates) @ rows.X.T
        for f, group in enumerate(rows.groups):
            for j, column in enumerate(group.Z.T):
                residuals -= effects[f][:, group.codes, j] * column
        return residuals

    def residuals_at_mean(self, conditional: Conditional) -> np.ndarray:
        """(T, n): at a conditional's mean."""
        c = conditional.rest[..., -1]
        effects = conditional.effects(c, np.zeros((len(c), self.eliminated_effects)))
        return self.residuals(conditional.mean, effects)

    def seconds(self) -> float:
        """That of drawing the latent values, summing the rows, and two factorisations."""
        if not self.is_whole:
            return np.inf
        n, r = self.sums.Q.shape
        by_level = 3 * self.sums.cells.matrix.nnz if self.sums.cells else 0
        return 1e-9 * (2000 + n * (60 + r * r / 12) + by_level + 15 * r**2 + r**3 / 6)

    def run_length(self, cells: int) -> int:
        """Enough that a product over the rows is one of matrices."""
        r = len(self.sums.S)
        return max(CELLS // (self.stats.n + (3 * r + self.eliminated_effects) * r + cells), 4)
