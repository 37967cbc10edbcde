"""The thin route: the crossed one, where few levels meet, so that Cholesky's factor is sparse too.

That is so where factors are nearly nested, as when a few pupils change school. The effects are put
in an order that keeps the factor sparse, and SciPy's SuperLU finds it. The coordinates stay last.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from plumbfit.inference.oracle import threads, triangles
from plumbfit.inference.oracle.conditional import Conditional, Factored
from plumbfit.inference.oracle.crossed import Crossed, CrossedConditional
from plumbfit.inference.oracle.route import CELLS

QUICKER_BY = 3.0  # than the crossed route, which answers queries more quickly
LEAST_SECONDS, ENTRY_SECONDS, STEP_SECONDS = 6e-4, 1.3e-7, 1e-10  # for a θ, an entry and an update
UNPIVOTED = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True, "Equil": False}}


@dataclass(frozen=True, eq=False, kw_only=True)
class Thin(Crossed):
    """The order, and the sums that make each entry of the Gram matrix's upper triangle."""

    order: np.ndarray  # (P + 1,) the column of [c, target] that stands at each place
    upper: Any  # sparse (P + 1, P + 1): the entries that are ever other than zero
    mixing: Any  # sparse (those entries, shares), which gives half of each on the diagonal
    cost: float  # seconds

    @classmethod
    def if_quicker(cls, route: Crossed) -> Crossed:
        """This route in place of a crossed one, if that saves time."""
        from scipy import sparse
        from scipy.sparse.linalg import spilu

        width, kept = route.size + 1, route.kept_effects
        most = route.seconds() / QUICKER_BY
        products = route.products.tocoo()
        above = np.flatnonzero(products.row // width <= products.row % width)
        places, entry = np.unique(products.row[above], return_inverse=True)
        if LEAST_SECONDS + ENTRY_SECONDS * len(places) > most:
            return route
        upper = sparse.csr_array((np.ones(len(places)), np.divmod(places, width)), (width, width))
        links = (upper + upper.T + width * sparse.eye_array(width)).tocsc()
        # An incomplete factorisation that keeps nothing gives the order, at no risk of a long wait.
        ordered = spilu(links[:kept, :kept], 1, permc_spec="MMD_AT_PLUS_A", **UNPIVOTED)
        order = np.append(np.argsort(ordered.perm_c), np.arange(kept, width))
        cost = _seconds(sparse.triu(links[order][:, order], 1, "csr"), most)
        if cost > most:
            return route
        shape = len(places), products.shape[1]
        values = products.data[above] / np.where(places // width == places % width, 2, 1)[entry]
        mixing = sparse.csr_array((values, (entry, products.col[above])), shape)
        own = {"order": order, "upper": upper, "mixing": mixing, "cost": cost}
        return cls(**route.fields(), units=route.units, gram=route.gram, **own)

    def at(self, theta: np.ndarray) -> Conditional:
        """The posterior at each θ."""
        return _ThinConditional(self, theta)

    def seconds(self) -> float:
        """That of the sparse factorisation."""
        return self.cost

    def run_length(self, cells: int) -> int:
        """Enough to share between threads."""
        return 8 * CELLS // (4 * self.upper.nnz + cells)

    @cached_property
    def numbered_root(self) -> Any:
        """Sparse: Γ and then a one, its columns in order and its distinct entries numbered."""
        from scipy import sparse

        blocks = []
        first = 1
        for levels, q in (self.stats.shape[f] for f in self.kept):
            numbers = first + np.arange(q * q).reshape(q, q)
            blocks.append(sparse.kron(sparse.eye_array(levels), numbers, "coo"))
            first += q * q
        ending = sparse.diags_array(first + np.arange(len(self.inner) + 1.0))
        return sparse.block_diag([*blocks, ending], "csr", int)[:, self.order]


def _seconds(later: Any, most: float) -> float:
    """The time to factor a matrix with these entries above its diagonal, counted up to `most`.

    Eliminating a column links all the later ones that it meets.
    """
    rows = [set(row.tolist()) for row in np.split(later.indices, later.indptr[1:-1])]
    seconds = LEAST_SECONDS
    for row in rows:
        seconds += ENTRY_SECONDS * len(row) + STEP_SECONDS * len(row) ** 2
        if seconds > most:
            break
        if row:
            first = min(row)
            rows[first] |= row - {first}
    return seconds


class _ThinConditional(CrossedConditional):
    parts: Thin

    def factorise(self) -> Factored:
        route = self.parts
        shares, log_K = self.shares()
        tasks = list(enumerate(np.ascontiguousarray((route.mixing @ shares.T).T)))
        whole = threads.shared(lambda task: self._triangle(*task), tasks, threads.allowed())
        kept = route.kept_effects
        corners = np.array([U[kept:, kept:].toarray() for U in whole])
        return Factored(corners, log_K + 2 * self._log_det_of_effects(whole), whole)

    def _log_det_of_effects(self, whole: list[Any]) -> np.ndarray:
        """The kept effects' part of log |U|, for each θ's triangle."""
        return np.log([U.diagonal()[: self.parts.kept_effects] for U in whole]).sum(axis=1)

    def _triangle(self, t: int, entries: np.ndarray) -> Any:
        """The sparse [[U, b], [0, ρ]] at one θ, in the route's order; NaN if it has none."""
        from scipy import sparse
        from scipy.sparse.linalg import splu

        route, width = self.parts, self.parts.size + 1
        upper = sparse.csr_array((entries, route.upper.indices, route.upper.indptr), (width, width))
        root = self._root(t)
        half = root.T @ (upper @ root)
        precision = half + half.T + sparse.diags_array(np.append(np.ones(width - 1), 0))
        failed = sparse.csc_array((np.full(width, np.nan), np.arange(width), np.arange(width + 1)))
        try:  # the conversion sorts its indices, more quickly than SuperLU would
            factors = splu(precision.tocsr().T, "NATURAL", **UNPIVOTED)
        except RuntimeError:  # a pivot of exactly zero
            return failed
        U = factors.U
        pivots = U.diagonal()
        if not (pivots > 0).all() or (factors.perm_r != np.arange(width)).any():
            return failed
        U.data *= (pivots**-0.5)[U.indices]
        return U

    def _root(self, t: int) -> Any:
        """`Thin.numbered_root`, with its entries' values at one θ."""
        route = self.parts
        roots = [self.roots[f][t].ravel() for f in route.kept]
        root = route.numbered_root.copy()
        root.data = np.concatenate([*roots, self.sds(route.inner)[t], [1]])[root.data - 1]
        return root

    @property
    def sparse_triangles(self) -> list[Any]:
        """Each θ's."""
        return self.factored.sparse

    def _in_c(self, u: np.ndarray) -> np.ndarray:
        """Γ u, for u (T, P, n) in the route's order."""
        return self.times_root(u[:, np.argsort(self.parts.order[:-1])])

    @cached_property
    def rest(self) -> np.ndarray:
        """By a dense inverse."""
        dense = np.array([U.toarray() for U in self.sparse_triangles])
        dense[:, -1, -1] = -1
        return self._in_c(triangles.invert(dense)[:, :-1])

    @property
    def log_root(self) -> np.ndarray:
        return super().log_root - self._log_det_of_effects(self.sparse_triangles)

    def draw_rest(self, white: np.ndarray) -> np.ndarray:
        from scipy.sparse.linalg import spsolve_triangular

        columns = self.as_columns(white[:, self.parts.order[:-1]])
        u = [
            spsolve_triangular(U[:-1, :-1], x + U[:-1, [-1]].toarray(), lower=False)
            for U, x in zip(self.sparse_triangles, columns, strict=True)
        ]
        return self.as_rows(self._in_c(np.array(u)))

    def whiten_kept(self, a: np.ndarray, effects: np.ndarray) -> np.ndarray:
        route = self.parts
        u, singular = self.in_prior_units(a, effects)
        u[:, singular] = np.nan
        columns = self.as_columns(np.column_stack([u, -np.ones(len(u))])[:, route.order])
        white = np.array([U @ x for U, x in zip(self.sparse_triangles, columns, strict=True)])
        return self.as_rows(white[:, np.argsort(route.order)[: route.kept_effects]])
