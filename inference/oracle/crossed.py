"""The crossed route, for further factors too large for QR: sparse sums, then Cholesky's factor.

The Gram matrix of the decorrelated rows is that of all rows less Σ Cz[g]ᵀ (I − K[g]⁻¹) Cz[g]. Units
with the same R have the same K, so their products are summed once, and each θ mixes those sums.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import lapack

from plumbfit.design.limits import MAX_RETAINED_EFFECTS
from plumbfit.inference.oracle.conditional import Conditional, Factored
from plumbfit.inference.oracle.groups import GroupConditional, GroupRoute, Rotated, in_c
from plumbfit.inference.oracle.partition import Partition
from plumbfit.inference.oracle.route import CELLS


@dataclass(frozen=True, eq=False, kw_only=True)
class Crossed(GroupRoute):
    """Each level's sparse rows, and the Gram matrix of all rows."""

    heavy = True

    gram: Any  # sparse (P + 1, P + 1), of c's columns and the target

    @classmethod
    def of(cls, parts: Partition) -> Crossed:
        """The route for a partition that eliminates a factor."""
        from scipy import sparse

        if parts.kept_effects > MAX_RETAINED_EFFECTS:
            raise ValueError(
                f"the grouping factors after the largest have {parts.kept_effects:,} effects; "
                f"the limit is {MAX_RETAINED_EFFECTS:,}, unless each factor lies within the next"
            )
        rotated = Rotated.of(parts)
        root, ZX = in_c(parts, parts.stats.root), in_c(parts, rotated.ZX)
        XX = sparse.csr_array(root.T @ root)
        gram = sparse.block_array([[rotated.ZZ, ZX], [ZX.T, XX]], format="csr")
        return cls(**parts.fields(), units=rotated.sparse_units(parts), gram=gram)

    def at(self, theta: np.ndarray) -> Conditional:
        """The posterior at each θ."""
        return self.dense_at(theta)

    def dense_at(self, theta: np.ndarray) -> Conditional:
        """The same with its whole triangle, dense and in the order of c."""
        return CrossedConditional(self, theta)

    def seconds(self) -> float:
        """That of the sparse product and the factorisation."""
        width = self.size + 1
        return 1e-9 * (1e5 + width**3 / 100 + 5 * width**2 + 20 * self.units.Cz.nnz)

    def run_length(self, cells: int) -> int:
        """More than the cache holds, so that one pass over the sparse sums serves several θ."""
        rows, width = self.units.Cz.shape
        return 8 * CELLS // (width**2 + rows + cells)

    @cached_property
    def products(self) -> Any:
        """The sums that make any θ's Gram matrix, each flattened into a sparse column.

        Column (i, j, k) is Σ Cz[g, i]ᵀ Cz[g, j] over the units with the k-th R, and the last is
        the Gram matrix of all rows.
        """
        from scipy import sparse

        _, which, counts = self.patterns
        q, _, G = self.units.R.shape
        width = self.size + 1
        rows = [self.units.Cz[i * G : (i + 1) * G] for i in range(q)]
        sums = []
        for left in (row.tocoo() for row in rows):
            places = which[left.row] * width + left.col, left.row
            by_pattern = sparse.csr_array((left.data, places), (len(counts) * width, G))
            sums += [self._flattened(by_pattern @ right) for right in rows]
        return sparse.vstack([*sums, self._flattened(self.gram)], format="csr").T

    def _flattened(self, stack: Any) -> Any:
        """Square matrices, one under another, as rows. Each keeps its upper triangle's blocks."""
        from scipy import sparse

        stack = stack.tocoo()
        width = self.size + 1
        matrix, row = np.divmod(stack.row.astype(np.int64), width)
        widest = max(q for _, q in self.stats.shape)
        upper = np.flatnonzero(row < stack.col + widest)
        places = matrix[upper], (row * width + stack.col)[upper]
        return sparse.csr_array((stack.data[upper], places), (stack.shape[0] // width, width**2))


class CrossedConditional(GroupConditional):
    """The posterior, by a dense factorisation."""

    parts: Crossed

    def shares(self) -> tuple[np.ndarray, np.ndarray]:
        """(T, columns of `products`): each one's weight in the Gram matrix; and Σ log |K|."""
        T = len(self.theta)
        R, _, counts = self.parts.patterns
        inverse, log_K = self.inverse(R)
        lost = np.eye(len(R))[..., None] - inverse
        shares = np.column_stack([-lost.reshape(T, -1), np.ones(T)]) / self.sigma[:, None] ** 2
        return shares, log_K @ counts

    def factorise(self) -> Factored:
        """One θ at a time, by LAPACK."""
        T, P = len(self.theta), self.parts.size
        shares, log_K = self.shares()
        gram = (self.parts.products @ shares.T).T.reshape(T, P + 1, P + 1)
        self.times_root(gram, transposed=True)
        self.times_root(gram.mT, transposed=True)
        gram[:, range(P), range(P)] += 1
        for t in range(T):
            lower, failed = lapack.dpotrf(gram[t].T, lower=True, overwrite_a=True)
            if failed:
                gram[t] = np.nan
            elif not np.shares_memory(lower, gram):
                gram[t] = lower.T
        return Factored(gram, log_K)
