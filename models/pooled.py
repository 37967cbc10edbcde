"""The rows' sums at one θ, in JAX, under Gaussian noise that is unequal or correlated.

A whitened row is a combination of the row and its predecessors, the same for all rows of a pattern.
So a few pooled rows stand for each pattern, however many rows have it.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from plumbfit.models import likelihoods
from plumbfit.models.arguments import Array, PooledRows
from plumbfit.models.linear import gram, solve_each
from plumbfit.models.scales import Scales


def from_patterns(
    sums: PooledRows, scales: Scales
) -> tuple[Array, Callable[[Array], Array], Array]:
    """The Gram matrix for a σ of one with e integrated out, its misfit, and its log_K."""
    b, variance = likelihoods.innovations(scales.noise, scales.theta, sums.at, sums.present)
    sds = likelihoods.sds(scales.noise, scales.theta, sums.u, sums.at) / scales.sigma
    sds = jnp.broadcast_to(sds, b.shape)
    multipliers = b / sds * jax.lax.rsqrt(variance)[:, None]
    log_det = sums.count @ jnp.log(variance * sds[:, 0] ** 2)

    white = jnp.sum(multipliers.T[:, sums.pattern, None] * sums.rows, axis=0)
    products = gram(white.T)
    if cells := sums.cells:
        own = multipliers[cells.pattern]
        pairs = (own[:, :, None] * own[:, None])[..., None, None]
        each = jnp.sum(pairs * cells.products, axis=(1, 2))
        by_level = jax.ops.segment_sum(each, cells.level, len(cells.ones), indices_are_sorted=True)
        _, explained, log_K = eliminate_levels(by_level.transpose(1, 2, 0), scales)
        products -= gram(explained)
        log_det += log_K
    return *in_c(products, sums.S, scales), log_det


def in_c(products: Array, S: Array, scales: Scales) -> tuple[Array, Callable[[Array], Array]]:
    """From a Gram matrix of orthonormal columns to that of c's, and its misfit at any c."""

    def squares(c: Array) -> Array:
        y = S @ (jnp.append(-c, 1) / scales.sigma)
        return y @ products @ y

    return S.T @ products @ S, squares


def eliminate_levels(by_level: Array, scales: Scales) -> tuple[Array, Array, Array]:
    """Integrate out each level's effects, from its products (q, q + r, G) of Z with [Z Q].

    With L Lᵀ = K = I + Λᵀ ZᵀZ Λ / σ², return L⁻¹ as (q, q · G); L⁻¹ Λᵀ ZᵀQ / σ as (r, q · G),
    whose Gram matrix is what the effects explain; and Σ log |K|.
    """
    q, _, G = by_level.shape
    K, pulls = level_precisions(by_level, scales.Lambda / scales.sigma)
    identities = jnp.ones((q, q, G)) * jnp.eye(q)[..., None]
    solved, log_K = solve_each(K, jnp.ones(G), jnp.concatenate([identities, pulls], axis=1))
    return solved[:q], solved[q:], log_K


def level_precisions(by_level: Array, ratio: Array) -> tuple[Array, Array]:
    """I + Λᵀ A Λ / σ² and Λᵀ B / σ, from each level's products [A B] and the ratio Λ / σ."""
    q = len(ratio)
    half = jnp.sum(ratio[:, :, None, None] * by_level[:, None], axis=0)
    K = jnp.eye(q)[..., None] + jnp.sum(half[:, :q, None] * ratio[..., None], axis=1)
    return K, half[:, q:]
