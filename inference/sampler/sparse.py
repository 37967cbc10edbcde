"""From the crossed route's sums to the arguments of the crossed form."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from plumbfit.inference.oracle.crossed import Crossed
from plumbfit.models.crossed import AtPeak, SparseRows, SparseSums, Strips, Tail

HEAD_EFFECTS = 48  # a kept factor with more is in the tail
SLIGHT = 0.02  # of one effect's posterior sd, for each of another's
# What a gradient spends on a sparse entry and on a unit's row, in entries of a dense matrix.
ENTRY_COST, ROW_COST = 3, 20


def sparse_sums(route: Crossed, theta: np.ndarray) -> SparseSums:
    """The arguments, with the map frozen at θ."""
    large = [where for where in route.places.values() if where.stop - where.start > HEAD_EFFECTS]
    tail = max((where.stop for where in large), default=0)
    if _is_quicker_summed(route, tail):
        R, _, count = route.patterns
        grams, rows = _grams(route), None
    else:
        R, Cz, count = route.units.R, route.units.Cz, route.units.count
        grams = [route.gram]
        rows = SparseRows(
            Strips.of(Cz[:, :tail]), Strips.of(Cz[:, :tail].T), Cz[:, tail:].toarray()
        )
    return SparseSums(
        R=R,
        count=count.astype(float),
        tail_grams=Strips.of(sparse.vstack([gram[:tail, :tail] for gram in grams])),
        between_grams=np.vstack([gram[:tail, tail:].toarray() for gram in grams]),
        head_grams=np.array([gram[tail:, tail:].toarray() for gram in grams]),
        rows=rows,
        frozen=_at_peak(route, theta, large, tail),
    )


def _is_quicker_summed(route: Crossed, tail: int) -> bool:
    """Whether the units' products, summed for each distinct R, are fewer than their rows."""
    width, Cz = route.size + 1, route.units.Cz
    in_tail = np.count_nonzero(route.products.indices % width < tail)
    summed = route.products.shape[1] * width * (width - tail + ENTRY_COST)
    by_rows = Cz.shape[0] * (width - tail + ROW_COST)
    return summed + 2 * ENTRY_COST * in_tail < by_rows + 2 * ENTRY_COST * Cz[:, :tail].nnz


def _grams(route: Crossed) -> list[Any]:
    """Each column of the route's products, as a symmetric matrix."""
    width = route.size + 1
    squares = (column.reshape(width, width) for column in route.products.T)
    return [(sparse.triu(square) + sparse.triu(square, 1).T).tocsr() for square in squares]


def _at_peak(route: Crossed, theta: np.ndarray, large: list[slice], head: int) -> AtPeak:
    """The `large` factors come first in c, and the head starts where they end."""
    peak = route.dense_at(theta[None])
    [triangle], [sds] = peak.factored.triangle, peak.sds(route.inner)
    U = triangle[head:-1, head:-1]
    return AtPeak(
        sigma=peak.sigma[0],
        inverse_roots=[np.linalg.pinv(peak.roots[f][0]) for f in route.kept],
        inverse_sds=np.divide(1, sds, out=np.zeros(len(sds)), where=sds > 0),
        head_information=U.T @ U - np.eye(len(U)),
        head_pull=U.T @ triangle[head:-1, -1],
        tails=[
            _tail(triangle, own, route.stats.shape[f][1], head)
            for f, own in zip(route.kept, large, strict=False)
        ],
    )


def _tail(triangle: np.ndarray, own: slice, q: int, head: int) -> Tail:
    """A factor's part of the frozen map. A slight link to another factor gives way to its mean."""
    U = triangle[own, own]
    columns = U.reshape(len(U), -1, q)
    precision = np.einsum("nli,nlj->ijl", columns, columns)
    information = precision - np.eye(q)[..., None]
    regression = solve_triangular(U, triangle[own, own.stop :])
    smaller = head - own.stop
    on_smaller, on_head = regression[:, :smaller], regression[:, smaller:]
    if not smaller:
        return Tail(information, on_head, None)
    rows = triangle[own.stop : head, own.stop :]
    sizes = abs(on_smaller) * np.sqrt(precision.diagonal()).reshape(-1, 1) / abs(rows.diagonal())
    strong = sparse.csr_array(np.where(sizes > SLIGHT, on_smaller, 0))
    means = solve_triangular(rows[:, :smaller], rows[:, smaller:])
    links = Strips.of(strong), Strips.of(strong.T)
    return Tail(information, on_head - on_smaller @ means + strong @ means, links)
