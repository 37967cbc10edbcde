"""The whitened form for large crossed designs, where no factorisation fits in a gradient.

The largest factor is integrated out, and the likelihood of the rest takes sparse products only.
The map from ξ is frozen at the posterior's peak, apart from scales that follow θ. The few weights
that are not effects of a large factor (the head) are whitened jointly. Then the large factors (the
tail) are drawn from the smallest up, each given those before it, level by level.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from plumbfit.models.arguments import Array, Data, Layout
from plumbfit.models.forms import (
    hyperparameters,
    inverses,
    observe,
    standard_weights,
    unit_squares,
    weigh,
)
from plumbfit.models.linear import colour, each_times, inverse_roots
from plumbfit.models.scales import Scales

LANES = 1, 2, 4, 8  # how many entries of a sparse row may be multiplied together
STRIP_COST = 2  # that of adding a strip to its row, in entries


class Strips(NamedTuple):
    """A sparse matrix in strips of a few entries of a row, so that a product is mostly gathers."""

    values: Array  # (strips, lanes)
    columns: Array  # (strips, lanes)
    rows: Array  # (strips,)
    zeros: Array  # one for each row

    @classmethod
    def of(cls, matrix: Any) -> Strips:
        """From one of SciPy's sparse matrices."""
        matrix = matrix.tocsr()
        lengths = np.diff(matrix.indptr)
        lanes = min(LANES, key=lambda n: np.sum(-(-lengths // n)) * (n + STRIP_COST))
        strips = -(-lengths // lanes)
        starts = np.cumsum(strips) - strips
        place = np.arange(matrix.nnz) + np.repeat(starts * lanes - matrix.indptr[:-1], lengths)
        values = np.zeros(strips.sum() * lanes)
        columns = np.zeros(strips.sum() * lanes, np.int32)
        values[place], columns[place] = matrix.data, matrix.indices
        rows = np.repeat(np.arange(len(lengths), dtype=np.int32), strips)
        shape = -1, lanes
        return cls(values.reshape(shape), columns.reshape(shape), rows, np.zeros(len(lengths)))


class Tail(NamedTuple):
    """A large factor's posterior at the peak, with any larger factors integrated out."""

    information: Array  # (q, q, levels): each level's precision less the prior's, given the others
    on_head: Array  # its mean is this times (−head, 1),
    on_smaller: tuple[Strips, Strips] | None  # less this times the smaller factors; and transposed


class AtPeak(NamedTuple):
    """The posterior of u = Γ⁻¹ c at the peak of θ."""

    sigma: Array
    inverse_roots: list[Array]  # of each kept factor's prior, and
    inverse_sds: Array  # the coordinates'; zero in any direction that the prior forbids
    head_information: Array  # the head's precision less the prior's, with the tail integrated out
    head_pull: Array
    tails: list[Tail]  # the largest first


class SparseRows(NamedTuple):
    """The units' rows [C z], split between tail and head."""

    tail: Strips
    tail_transposed: Strips
    head: Array  # with z as its last column


class SparseSums(NamedTuple):
    """Gram matrices, one under another and split between tail and head.

    The last is that of all rows. The units come either as `rows`, or as the others: one for each
    entry of K and each distinct R.
    """

    R: Array  # (q, q, G)
    count: Array
    tail_grams: Strips
    between_grams: Array
    head_grams: Array
    rows: SparseRows | None
    frozen: AtPeak


def crossed(layout: Layout, data: Data) -> None:
    """θ and c, in coordinates ξ that are roughly N(0, I) given θ."""
    sums: SparseSums = data.sums
    scales = Scales.at(layout, data.priors, hyperparameters(layout, data.priors))
    tails = [len(factor.on_head) for factor in sums.frozen.tails]
    *xi, unseen = standard_weights(*tails, len(sums.frozen.head_pull), len(scales.unseen))
    u, log_det = _colour(sums.frozen, scales, xi)
    c = scales.times(u)
    weigh([u, unseen], [c, scales.unseen * unseen], log_det)

    # With (x, y) = (−c, 1), the residuals have the sum of squares totals[-1], and the part h along
    # the eliminated factor's columns. Each unit explains hᵀ (I − K⁻¹) h of it.
    x, y = -c[: sum(tails)], jnp.append(-c[sum(tails) :], 1)
    totals = _quadratics(sums, x, y)
    if rows := sums.rows:
        h = _product(rows.tail, rows.tail_transposed, x) + rows.head @ y
        squares, log_K = unit_squares(sums.R, sums.count, scales, h.reshape(len(sums.R), -1))
        explained = h @ h - squares
    else:
        inverse, log_K = inverses(sums.R, sums.count, scales)
        explained = (jnp.eye(len(inverse))[..., None] - inverse).ravel() @ totals[:-1]
    observe(data, scales, log_K + (totals[-1] - explained) / scales.sigma**2)


def _quadratics(sums: SparseSums, x: Array, y: Array) -> Array:
    """Each Gram matrix's quadratic form. The slope of xᵀ A x is 2 A x, so one product serves."""
    held = jax.lax.stop_gradient(x)
    shape = len(sums.head_grams), len(x)
    within = _times(sums.tail_grams, held).reshape(shape)
    between = (sums.between_grams @ y).reshape(shape)
    return jnp.sum(within * (2 * x - held) + 2 * between * x, axis=1) + sums.head_grams @ y @ y


def _colour(frozen: AtPeak, scales: Scales, xi: list[Array]) -> tuple[Array, Array]:
    """u from each tail's ξ and the head's, and the log determinant of that map.

    What the rows say of c is held at the peak. There, the same c has the standard values T u.
    """
    roots = zip(scales.kept, frozen.inverse_roots, strict=True)
    transfers = [(levels, inverse @ root) for (levels, root), inverse in roots]
    large = len(frozen.tails)
    T = replace(scales, kept=transfers[large:], inner=scales.inner * frozen.inverse_sds)
    information = T.times(T.times(frozen.head_information, transposed=True).T, transposed=True)
    pull = T.times(frozen.head_pull, transposed=True)
    u, log_det = colour(information + jnp.eye(len(pull)), pull, xi[-1])

    head, smaller = jnp.append(-T.times(u), 1), jnp.zeros(0)
    gain = (frozen.sigma / scales.sigma) ** 2
    for k in reversed(range(large)):
        tail, (_, transfer) = frozen.tails[k], transfers[k]
        mean = tail.on_head @ head
        if tail.on_smaller:
            mean -= _product(*tail.on_smaller, smaller)
        own, more = _colour_levels(tail.information, mean, transfer, gain, xi[k])
        u = jnp.append(own.T, u)
        smaller = jnp.append(each_times(transfer[..., None], own).T, smaller)
        log_det += more
    return u, log_det


def _colour_levels(
    information: Array, mean: Array, T: Array, gain: Array, xi: Array
) -> tuple[Array, Array]:
    """`colour` for each level of a tail, from its information and mean at the peak: (q, levels)."""
    q, _, levels = information.shape
    mean, xi = (x.reshape(levels, q).T for x in (mean, xi))
    pull = each_times(gain * T.T[..., None], mean + each_times(information, mean))
    both = gain * T[:, None, :, None] * T[None, :, None, :]
    own = jnp.sum(both[..., None] * information[:, :, None, None], axis=(0, 1))
    transposed, log_det = inverse_roots(own + jnp.eye(q)[..., None])
    white = each_times(transposed.swapaxes(0, 1), pull) + xi
    return each_times(transposed, white), log_det


def _times(matrix: Strips, x: Array) -> Array:
    unchecked = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    sums = jnp.sum(matrix.values * x.at[matrix.columns].get(**unchecked), axis=1)
    return jnp.asarray(matrix.zeros).at[matrix.rows].add(sums, indices_are_sorted=True, **unchecked)


@jax.custom_vjp
def _product(matrix: Strips, transposed: Strips, x: Array) -> Array:
    """matrix · x. Its gradient is a product with the transpose, which is far quicker than JAX's."""
    return _times(matrix, x)


_product.defvjp(
    lambda matrix, transposed, x: (_product(matrix, transposed, x), (transposed, matrix)),
    lambda saved, cotangent: (None, None, _product(*saved, cotangent)),
)
