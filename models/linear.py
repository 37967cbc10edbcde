"""Small dense linear algebra in JAX, written so that XLA compiles it into the sampler's loop."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

UNROLLED = 4  # up to this size a factorisation is quicker spelt out than called
LOOPED = 48  # and up to this one, a loop that XLA compiles with the sampler is quicker than LAPACK
LOOPED_ROOT = 16  # the same for an inverse root, whose gradient needs two more products


@jax.custom_vjp
def gram(rows: Any) -> Any:
    """rows · rowsᵀ, whose symmetry saves a product in the gradient."""
    return _times(rows, rows.T)


gram.defvjp(lambda rows: (gram(rows), rows), lambda rows, g: (_times(g + g.T, rows),))


def _times(A: Any, B: Any) -> Any:
    return jnp.sum(A[:, None] * B.T, axis=2) if len(A) <= UNROLLED + 1 else A @ B


def invert(H: Any, pull: Any) -> tuple[Any, Any, Any]:
    """H⁻¹, H⁻¹ pull and log |H|, for a positive definite H."""
    P = len(H)
    if not P:
        return H, pull, 0.0
    if P > LOOPED:
        L = jnp.linalg.cholesky(H)
        root = solve_triangular(L, jnp.eye(P), lower=True)
        return root.T @ root, (root @ pull) @ root, jnp.sum(jnp.log(jnp.diag(L) ** 2))

    def sweep(A: Any, k: Any) -> tuple[Any, Any]:
        """The sweep operator of regression, on the k-th pivot."""
        row = A[k]
        at = jnp.arange(P + 1) == k
        edge = jnp.where(at, -1, row) / row[k]
        swept = jnp.where(at[:, None], edge, A - row[:, None] * edge)
        return jnp.where(at, edge[:, None], swept), row[k]

    A = jnp.block([[H, pull[:, None]], [pull[None], jnp.zeros((1, 1))]])
    A, pivots = jax.lax.scan(sweep, A, jnp.arange(P))
    return -A[:-1, :-1], A[:-1, -1], jnp.sum(jnp.log(pivots))


def colour(precision: Any, pull: Any, xi: Any) -> tuple[Any, Any]:
    """u = L⁻ᵀ (L⁻¹ pull + ξ), and log |L Lᵀ|, where L Lᵀ is the precision.

    If ξ is N(0, I), then u is the normal of that precision whose mean is precision⁻¹ pull.
    """
    if not len(pull):
        return pull, 0.0
    if UNROLLED < len(pull) <= LOOPED_ROOT:
        return _colour_by_loop(precision, pull, xi)
    if len(pull) > UNROLLED:
        L = jnp.linalg.cholesky(precision)
        u = solve_triangular(L, solve_triangular(L, pull, lower=True) + xi, lower=True, trans=1)
        return u, 2 * jnp.sum(jnp.log(jnp.diag(L)))
    # Eliminate the first weight, colour the others, and then draw the first given those.
    pivot = precision[0, 0]
    ratio = precision[1:, 0] / pivot
    remaining = precision[1:, 1:] - ratio[:, None] * precision[0, 1:]
    rest, log_det = colour(remaining, pull[1:] - ratio * pull[0], xi[1:])
    first = pull[0] / pivot + xi[0] * jax.lax.rsqrt(pivot) - jnp.sum(ratio * rest)
    return jnp.concatenate([first[None], rest]), log_det + jnp.log(pivot)


def _coloured(precision: Any, pull: Any, xi: Any) -> tuple[Any, Any]:
    """`colour`'s result, and what its gradient needs. Elimination turns [H I] into [Lᵀ L⁻¹]."""
    P = len(pull)

    def eliminate(A: Any, k: Any) -> tuple[Any, None]:
        row = A[k] * jax.lax.rsqrt(A[k, k])
        place = jnp.arange(P)[:, None]
        return jnp.where(place == k, row, A - jnp.where(place > k, row[:P, None], 0) * row), None

    W = jax.lax.scan(eliminate, jnp.hstack([precision, jnp.eye(P)]), jnp.arange(P))[0][:, P:]
    mean = jnp.sum(W * pull, axis=1)
    u = jnp.sum(W * (mean + xi)[:, None], axis=0)
    return (u, -2 * jnp.sum(jnp.log(jnp.diag(W)))), (W, mean, xi)


def _coloured_slopes(kept: Any, slopes: Any) -> tuple[Any, Any, Any]:
    """With W = L⁻¹, dW = −Φ(W dH Wᵀ) W, where Φ keeps the lower triangle and half the diagonal."""
    W, mean, xi = kept
    by_u, by_log_det = slopes
    by_xi = jnp.sum(W * by_u, axis=1)
    identity = jnp.eye(len(W))
    lower = (jnp.tri(len(W)) - identity / 2) * (
        jnp.outer(mean + xi, by_xi) + jnp.outer(by_xi, mean)
    )
    middle = by_log_det * identity - (lower + lower.T) / 2
    return _times(W.T, _times(middle, W)), jnp.sum(W * by_xi[:, None], axis=0), by_xi


_colour_by_loop = jax.custom_vjp(lambda precision, pull, xi: _coloured(precision, pull, xi)[0])
_colour_by_loop.defvjp(_coloured, _coloured_slopes)


def eliminate_each(K: Any, B: Any) -> tuple[list[Any], list[Any]]:
    """Gaussian elimination in G small matrices K: what is left of each row of B, and its pivot.

    K[i][j] is (G,), and is read for j ≤ i. B is (q, ..., G). XLA makes far better loops of these
    steps on whole entries than on slices of one array.
    """
    q = len(K)
    K = [[K[i][j] for j in range(i + 1)] for i in range(q)]
    B = [B[i] for i in range(q)]
    for i in range(q):
        for j in range(i + 1, q):
            ratio = K[j][i] / K[i][i]
            B[j] -= ratio * B[i]
            for k in range(i + 1, j + 1):
                K[j][k] -= ratio * K[k][i]
    return B, [K[i][i] for i in range(q)]


def solve_each(K: Any, count: Any, B: Any) -> tuple[Any, Any]:
    """L⁻¹ B and Σ count · log |K|, where K = L Lᵀ. B is (q, k, G), and the result (k, q · G)."""
    left, pivots = eliminate_each(K, B)
    solved = [x * jax.lax.rsqrt(pivot) for x, pivot in zip(left, pivots, strict=True)]
    return jnp.concatenate(solved, axis=1), sum(count @ jnp.log(pivot) for pivot in pivots)


def inverse_roots(K: Any) -> tuple[Any, Any]:
    """L⁻ᵀ for each K = L Lᵀ in (q, q, G), and Σ log |K|."""
    q, _, G = K.shape
    inverse, log_K = solve_each(K, jnp.ones(G), jnp.ones(K.shape) * jnp.eye(q)[..., None])
    return inverse.reshape(K.shape), log_K


def each_times(matrices: Any, vectors: Any) -> Any:
    """(q, G), from matrices (q, k, G or 1) and vectors (k, G)."""
    return jnp.sum(matrices * vectors, axis=1)


def first_of_inverses(matrices: Any) -> Any:
    """(K, p): the first column of the inverse of each positive definite matrix in (K, K, p)."""
    K = len(matrices)
    held = jax.lax.stop_gradient(matrices)

    def sweep(A: Any, k: Any) -> tuple[Any, None]:
        row = A[k]
        at = (jnp.arange(K) == k)[:, None]
        edge = jnp.where(at, -1, row) / row[k]
        swept = jnp.where(at[:, None], edge, A - row[:, None] * edge)
        return jnp.where(at, edge[:, None], swept), None

    inverses = -jax.lax.scan(sweep, held, jnp.arange(K))[0]
    # No derivative need pass through the sweeps: that of A⁻¹ b is −A⁻¹ dA A⁻¹ b.
    change = jnp.sum((matrices - held) * inverses[0], axis=1)
    return inverses[0] - jnp.sum(inverses * change, axis=1)
