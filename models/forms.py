"""The whitened and collapsed forms: the model of `program`, computed from sums and not from rows.

Each takes the same three steps: draw θ, as `textbook.hyper_prior` does; give the weights their
prior, at the site `w`; and observe the rows, at the site `obs`. The algebra is the oracle's,
written again here so that each can check the other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from plumbfit.models.arguments import (
    Array,
    Data,
    Layout,
    PooledRows,
    Priors,
    SummedUnits,
    UnitRows,
    Units,
)
from plumbfit.models.distributions import distribution
from plumbfit.models.linear import colour, eliminate_each, gram, invert, solve_each
from plumbfit.models.pooled import from_patterns
from plumbfit.models.scales import Scales


def collapsed(layout: Layout, data: Data) -> None:
    """θ alone, with the weights integrated out: p(θ) p(t | θ)."""
    scales = Scales.at(layout, data.priors, hyperparameters(layout, data.priors))
    observe(data, scales, integrated(_eliminate(data.sums, scales), scales))


def collapsed_wide(layout: Layout, data: Data) -> None:
    """`collapsed` by way of the rows' covariance, where they are far fewer than the weights."""
    scales = Scales.at(layout, data.priors, hyperparameters(layout, data.priors))
    top, log_K = decorrelate(data.sums.R, data.sums.count, scales, data.sums.Cz)
    columns = jnp.concatenate([top, data.sums.Wy.T], axis=1) / scales.sigma
    A, y = scales.times(columns[:-1], transposed=True), columns[-1]
    v, log_det = _solved(gram(A.T) + jnp.eye(len(y)), y)
    misfit = 2 * y @ v - v @ v - jnp.sum((A @ v) ** 2)
    observe(data, scales, log_K + log_det + misfit)


def whitened(layout: Layout, data: Data) -> None:
    """θ and the weights, in coordinates ξ that are N(0, I) given θ if the algebra is right.

    The density is prior × likelihood × Jacobian at the weights that ξ maps to, so a fault in that
    map would cost speed and not truth.
    """
    assert data.rotation is not None
    scales = Scales.at(layout, data.priors, hyperparameters(layout, data.priors))
    (V, rows), Cz = data.rotation, data.sums.Cz[0]
    xi_c, xi_e, unseen = standard_weights(len(scales.inner), len(V), len(scales.unseen))

    left = _eliminate(data.sums, scales)
    if data.frozen:  # JAX computes only those parts of `left` that are used
        u, log_det = _thawed(data, scales, xi_c)
    else:
        u, log_det = colour(left.precision, left.pull, xi_c)
    c = scales.times(u)

    # Given c, each e is independent. Both e and v = V e are in units of their prior sd.
    sd = scales.Lambda[0, 0]
    a = data.sums.R[0, 0] * sd / scales.sigma
    shrink = jax.lax.rsqrt(1 + a**2)
    wide = V.shape[1] < len(V)
    along = xi_e @ V if wide else xi_e
    e = a * shrink**2 * (Cz[-1] - c @ Cz[:-1]) / scales.sigma + shrink * along
    v = xi_e + V @ (e - along) if wide else V @ e  # ξ stands in directions that no row reaches

    # A square V keeps lengths, so that the prior needs no product with it.
    weigh([u, v if wide else e, unseen], [c, sd * v, scales.unseen * unseen], log_det + left.log_K)
    residuals = rows @ jnp.concatenate([c, sd * e, -jnp.ones(1)]) / scales.sigma
    observe(data, scales, jnp.sum(residuals**2))


def whitened_singly(layout: Layout, data: Data) -> None:
    """`whitened` for many weights with scales of their own, as under a horseshoe.

    Each is whitened as if the others were known. That removes every funnel, and needs no
    factorisation, so a gradient is two products with the rows.
    """
    assert data.rotation is not None and data.diagonal is not None
    scales = Scales.at(layout, data.priors, hyperparameters(layout, data.priors))
    (V, rows), (information, pull) = data.rotation, data.diagonal
    xi, unseen = standard_weights(len(pull), len(scales.unseen))
    sds = jnp.append(scales.inner, jnp.full(len(V), scales.Lambda[0, 0]))
    ratio = sds / scales.sigma
    precision = 1 + ratio**2 * information
    u = ratio * pull / scales.sigma / precision + xi * jax.lax.rsqrt(precision)
    c, e = jnp.split(sds * u, [len(scales.inner)])
    weigh([u, unseen], [c, V @ e, scales.unseen * unseen], jnp.sum(jnp.log(precision)))
    residuals = rows @ jnp.append(sds * u, -1) / scales.sigma
    observe(data, scales, jnp.sum(residuals**2))


def whitened_groups(layout: Layout, data: Data) -> None:
    """`whitened` for a model with groups, one factor integrated out, or a noise with patterns."""
    scales = Scales.at(layout, data.priors, hyperparameters(layout, data.priors))
    left = _eliminate(data.sums, scales)
    xi, unseen = standard_weights(len(left.pull), len(scales.unseen))
    u, log_det = colour(left.precision, left.pull, xi)
    c = scales.times(u)
    weigh([u, unseen], [c, scales.unseen * unseen], log_det)
    observe(data, scales, left.log_K + left.squares(c))


def frozen_groups(layout: Layout, data: Data) -> None:
    """`whitened_groups` by a frozen map, so that only the residuals need be decorrelated."""
    sums: UnitRows = data.sums
    scales = Scales.at(layout, data.priors, hyperparameters(layout, data.priors))
    xi, unseen = standard_weights(len(data.frozen.pull), len(scales.unseen))
    u, log_det = _thawed(data, scales, xi)
    c = scales.times(u)
    weigh([u, unseen], [c, scales.unseen * unseen], log_det)
    x = jnp.append(-c, 1) / scales.sigma
    residuals = (sums.rows @ x).reshape(len(sums.R), -1)
    squares, log_K = unit_squares(sums.R, sums.count, scales, residuals)
    observe(data, scales, log_K + squares + jnp.sum((sums.Wy @ x) ** 2))


# The sites.


def hyperparameters(layout: Layout, priors: Priors) -> Array:
    """Draw θ. One site serves all of a family, so that a thousand sds cost little more than one."""
    theta = jnp.asarray(priors.theta)
    for family, parameters in zip(layout.families, priors.parameters, strict=True):
        prior = distribution(family.name, list(parameters), (len(family.hypers),))
        drawn = numpyro.sample(family.site, prior.to_event(1))
        theta = theta.at[np.array(family.hypers)].set(drawn)
    for i in layout.precisions:
        theta = theta.at[i].set(theta[i] ** -0.5)
    return numpyro.deterministic("theta", theta)


def standard_weights(*sizes: int) -> list[Array]:
    """The site ξ, which NUTS moves in place of the weights, split into parts of these sizes."""
    xi = numpyro.sample("xi", dist.ImproperUniform(dist.constraints.real, (), (sum(sizes),)))
    return jnp.split(xi, np.cumsum(sizes[:-1]))


def weigh(standard: list[Array], weights: list[Array], log_det: Array) -> None:
    """Record the weights, and give them their prior, under which `standard` is N(0, I).

    `log_det` is that of the precision by which ξ was mapped to `standard`.
    """
    numpyro.deterministic("weights", jnp.concatenate(weights))
    numpyro.factor("w", jnp.sum(dist.Normal().log_prob(jnp.concatenate(standard))))
    numpyro.factor("jacobian", -log_det / 2)


def observe(data: Data, scales: Scales, squares: Array) -> None:
    """The rows' Gaussian log likelihood, given all of −2 times it that is not σ's own term."""
    numpyro.factor("obs", data.log_constant - data.n * jnp.log(scales.sigma) - squares / 2)


# The algebra.


class Remainder(NamedTuple):
    """The regression on u = Γ⁻¹ c that is left once e is integrated out."""

    precision: Array
    pull: Array  # the precision times the mean
    squares: Callable[[Array], Array]  # of the whitened residuals, as a function of c
    log_K: Array  # Σ log |K| over the units, and what the noise's log determinant has beyond σ


def _thawed(data: Data, scales: Scales, xi: Array) -> tuple[Array, Array]:
    """`colour`, by the frozen map."""
    u, precision = data.frozen.colour(scales.lengths, scales.sigma, xi)
    return u, jnp.sum(jnp.log(precision))


def integrated(left: Remainder, scales: Scales) -> Array:
    """What `observe` needs, with the remaining weights integrated out too."""
    u, log_det = _solved(left.precision, left.pull)
    return left.log_K + log_det + left.squares(scales.times(u)) + u @ u


def _solved(H: Array, pull: Array) -> tuple[Array, Array]:
    """H⁻¹ pull as a constant, and log |H|.

    No derivative need pass through the inverse: the misfit is flat at that solution, and the slope
    of log |H| is H⁻¹.
    """
    held = jax.lax.stop_gradient(H)
    inverse, solution, log_det = invert(held, jax.lax.stop_gradient(pull))
    return solution, log_det + jnp.sum(inverse * (H - held))


def _eliminate(sums: Units | SummedUnits | PooledRows, scales: Scales) -> Remainder:
    combine = {Units: _from_units, SummedUnits: _from_summed, PooledRows: from_patterns}[type(sums)]
    return remainder(*combine(sums, scales), scales)


def remainder(
    products: Array, squares: Callable[[Array], Array], log_K: Array, scales: Scales
) -> Remainder:
    """The regression, from the Gram matrix of c's columns and the target for a σ of one."""
    half = scales.times(products[:-1], transposed=True) / scales.sigma**2
    precision = scales.times(half[:, :-1].T, transposed=True) + jnp.eye(len(half))
    return Remainder(precision, half[:, -1], squares, log_K)


def _from_units(sums: Any, scales: Scales) -> tuple[Array, Callable[[Array], Array], Array]:
    """The Gram matrix of the decorrelated [C z] and [W y], its misfit at c, and Σ log |K|."""
    top, log_K = decorrelate(sums.R, sums.count, scales, sums.Cz)

    def squares(c: Array) -> Array:
        x = jnp.append(-c, 1) / scales.sigma
        y = sums.Wy @ x
        return y @ y + jnp.sum((x @ top) ** 2)

    return sums.within + gram(top), squares, log_K


def _from_summed(sums: Any, scales: Scales) -> tuple[Array, Callable[[Array], Array], Array]:
    """The same from summed units, as each K⁻¹ times its sum of products."""
    inverse, log_K = inverses(sums.R, sums.count, scales)
    orthonormal, products = (sums.grams @ jnp.append(inverse, 1)).reshape(2, *sums.S.shape)

    def squares(c: Array) -> Array:
        y = sums.S @ (jnp.append(-c, 1) / scales.sigma)
        return y @ orthonormal @ y + (sums.residual / scales.sigma) ** 2

    return products, squares, log_K


def inverses(R: Array, count: Array, scales: Scales) -> tuple[Array, Array]:
    """Each unit's K⁻¹, as (q, q, G), and Σ log |K|."""
    q, _, G = R.shape
    root, log_K = decorrelate(R, count, scales, jnp.ones(R.shape) * jnp.eye(q)[..., None])
    return jnp.sum(root.reshape(q, 1, q, G) * root.reshape(1, q, q, G), axis=2), log_K


def decorrelate(R: Array, count: Array, scales: Scales, B: Array) -> tuple[Array, Array]:
    """L⁻¹ B and Σ log |K|, where σ² K = σ² L Lᵀ is the covariance of a unit's rows.

    B is (q, k, G), and the result (k, q · G).
    """
    return solve_each(_covariances(R, scales), count, B)


def unit_squares(R: Array, count: Array, scales: Scales, h: Array) -> tuple[Array, Array]:
    """Σ hᵀ K⁻¹ h for residuals h (q, G), and Σ log |K|."""
    left, pivots = eliminate_each(_covariances(R, scales), h)
    squares = sum(jnp.sum(x * x / pivot) for x, pivot in zip(left, pivots, strict=True))
    return squares, sum(count @ jnp.log(pivot) for pivot in pivots)


def _covariances(R: Array, scales: Scales) -> Any:
    """Each unit's K."""
    q, ratio = len(R), scales.Lambda / scales.sigma
    if q in (2, 3):  # the products of R's rows are constants, so that an entry is one dot product
        cov = gram(ratio).ravel()
        return [
            [(i == j) + cov @ (R[i, :, None] * R[j]).reshape(q * q, -1) for j in range(i + 1)]
            for i in range(q)
        ]
    A = jnp.sum(R[:, :, None] * ratio[..., None], axis=1)
    return jnp.eye(q)[..., None] + jnp.sum(A[:, None] * A[None], axis=2)
