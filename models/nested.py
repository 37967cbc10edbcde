"""The forms for nested factors, which are integrated out from the lowest up.

A level's narrow columns are its own r effects, those of each of its ancestors, and k orthonormal
columns Q that span the coordinates and the target. The letters are those of docs/maths.md.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from plumbfit.models.arguments import Array, Data, Layout
from plumbfit.models.forms import (
    Remainder,
    hyperparameters,
    integrated,
    inverses,
    observe,
    remainder,
    standard_weights,
    weigh,
)
from plumbfit.models.linear import colour, each_times, gram, inverse_roots, solve_each
from plumbfit.models.pooled import in_c, level_precisions
from plumbfit.models.scales import Scales


class TierSums(NamedTuple):
    """A kept factor's products of a level's own columns with its narrow ones."""

    parents: Array  # its level, for each level of the tier below
    total: Array  # (r, width, levels) over all rows
    # (pairs, cells, r · width): for each pair i ≤ j of a unit's rows, over the units of a cell,
    # which have one R and lie in one level.
    products: Array
    pattern: Array  # (cells,)
    level: Array  # (cells,)


class TreeSums(NamedTuple):
    """The distinct R of the units, and the tiers above them."""

    R: Array  # (q, q, patterns)
    count: Array  # (patterns,)
    # The units' products of Q with itself, (k · k, pairs · patterns); or else, with each unit's
    # pattern in `which`, their rows of it, (q, G, k).
    Q: Array
    which: Array | None
    tiers: list[TierSums]
    S: Array  # (k, coordinates + 1)


class Step(NamedTuple):
    """A tier, with all that lies below it integrated out."""

    products: Array  # (r, width, levels): [A B], with only the units integrated out
    precision: Array  # (r, r, levels): L Lᵀ
    E: Array  # (width − r, r, levels)


def collapsed_nested(layout: Layout, data: Data) -> None:
    """θ alone."""
    scales = Scales.at(layout, data.priors, hyperparameters(layout, data.priors))
    shares, within, log_K = _without_units(data.sums, scales)
    _, left = _climbed(data.sums, scales, shares, within)
    observe(data, scales, log_K + integrated(left, replace(scales, kept=[])))


def whitened_nested(layout: Layout, data: Data) -> None:
    """θ, the coordinates, and then each tier from the top down, in coordinates ξ."""
    sums: TreeSums = data.sums
    scales = Scales.at(layout, data.priors, hyperparameters(layout, data.priors))
    shares, within, log_K = _without_units(sums, scales)
    steps, left = _climbed(sums, scales, shares, within)
    sizes = [levels * len(root) for levels, root in scales.kept]
    *xi, xi_inner, unseen = standard_weights(*sizes, len(scales.inner), len(scales.unseen))

    u, log_det = colour(left.precision, left.pull, xi_inner)
    on_Q = sums.S @ jnp.append(-scales.inner * u, 1) / scales.sigma
    squares = on_Q @ within @ on_Q
    y = on_Q[:, None] * jnp.ones(scales.kept[-1][0])
    for t in reversed(range(len(steps))):
        (levels, root), step = scales.kept[t], steps[t]
        white = jnp.sum(step.E * y[:, None], axis=0) + xi[t].reshape(levels, -1).T
        own = each_times(inverse_roots(step.precision)[0], white)
        u = jnp.append(own.T, u)
        x = -each_times(root[..., None], own) / scales.sigma
        squares += jnp.sum(x * each_times(step.products, jnp.concatenate([x, 2 * y])))
        y = jnp.concatenate([x, y])[:, sums.tiers[t].parents]

    weigh([u, unseen], [scales.times(u), scales.unseen * unseen], log_det + left.log_K)
    observe(data, scales, log_K + squares)


def _without_units(sums: TreeSums, scales: Scales) -> tuple[Array, Array, Array]:
    """A unit explains Cᵀ (I − K⁻¹) C.

    Return that middle factor for each pair and pattern, the Gram matrix of Q that is left, and
    Σ log |K|.
    """
    inverse, log_K = inverses(sums.R, sums.count, scales)
    q, k = len(inverse), len(sums.S)
    lost = jnp.eye(q)[..., None] - inverse
    pairs = zip(*np.triu_indices(q), strict=True)
    shares = jnp.stack([lost[i, j] / 2 if i == j else lost[i, j] for i, j in pairs])
    if sums.which is None:
        explained = (sums.Q @ shares.ravel()).reshape(k, k)
    else:
        weighted = jnp.sum(lost[..., sums.which, None] * sums.Q, axis=1)
        explained = sums.Q.reshape(-1, k).T @ weighted.reshape(-1, k)
    return shares, jnp.eye(k) - explained, log_K


def _climbed(
    sums: TreeSums, scales: Scales, shares: Array, of_Q: Array
) -> tuple[list[Step], Remainder]:
    """Each level takes EᵀE from the products of its ancestors and of Q. The coordinates remain."""
    k = len(sums.S)
    steps = []
    log_det = 0.0
    handed = None  # what the tiers so far explain of their ancestors' products
    for (levels, root), tier in zip(scales.kept, sums.tiers, strict=True):
        r = len(root)
        by_cell = jnp.sum(shares[:, tier.pattern, None] * tier.products, axis=0)
        by_level = jax.ops.segment_sum(by_cell, tier.level, levels)
        products = left = tier.total - by_level.T.reshape(tier.total.shape)
        if handed is not None:
            handed = jax.ops.segment_sum(handed.T, tier.parents, levels).T
            left = products - handed[:r]
        precision, pulls = level_precisions(left, root / scales.sigma)
        E, own_log_det = solve_each(precision, jnp.ones(levels), pulls)
        log_det += own_log_det
        of_Q -= gram(E[-k:])
        E = E.reshape(-1, r, levels)
        steps.append(Step(products, precision, E))
        explained = jnp.sum(E[:-k, None] * E, axis=2)
        handed = explained if handed is None else explained + handed[r:, r:]

    scales = replace(scales, kept=[])
    return steps, remainder(*in_c(of_Q, sums.S, scales), log_det, scales)
