"""Each kind of noise as a NumPyro program that observes the rows, given the curve.

The oracle has its own copy of this algebra, in NumPy, so that each can check the other.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr

from plumbfit.design.series import History
from plumbfit.models.arguments import Array, NoiseLayout
from plumbfit.models.correlated import durbin_levinson, visit_count
from plumbfit.models.linear import first_of_inverses

SITES = ["row", "obs", "censored"]


def student(curve: Array, sd: Array, nu: Array, t: Array) -> None:
    """t = curve + sd · Student-t(ν)."""
    with numpyro.plate("row", len(curve)):
        numpyro.sample("obs", dist.StudentT(nu, curve, sd), obs=t)


def censored(curve: Array, sd: Array, side: Array, t: Array) -> None:
    """t ~ N(curve, sd²), but where `side` is −1 or 1, the true target is only below or above t."""
    with numpyro.plate("row", len(curve)):
        numpyro.sample("obs", dist.Normal(curve, sd).mask(side == 0), obs=t)
        numpyro.factor("censored", jnp.where(side == 0, 0, log_ndtr(side * (curve - t) / sd)))


def serial(
    curve: Array, sd: Array, noise: NoiseLayout, theta: Array, history: History, t: Array
) -> None:
    """t = curve + sd · ε, where each ε is a regression on those before it in its series."""
    b, variance = innovations(noise, theta, history.patterns.at, history.patterns.present)
    slopes, spread = -b[history.pattern, 1:], jnp.sqrt(variance[history.pattern])
    order = np.argsort(history.depth, kind="stable")
    numpyro.sample("obs", Series(curve, sd, slopes, spread, history.before[:, 1:], order), obs=t)


def sds(noise: NoiseLayout, theta: Array, u: Array, at: Array) -> Array:
    """The noise's sds, for rows of precision weight one with the sd's columns u and visits `at`."""
    if noise.kind == "unstructured":
        visits = np.array([noise.sigma, *noise.others[: visit_count(noise.others) - 1]])
        return theta[visits][at.astype(int)]
    if not noise.log_sd:
        return theta[noise.sigma]
    return theta[noise.sigma] * jnp.exp(jnp.sum(u * theta[np.array(noise.log_sd)], axis=-1))


# Correlations.


def innovations(noise: NoiseLayout, theta: Array, at: Array, present: Array) -> tuple[Array, Array]:
    """For each pattern: b, such that b · (ε, its predecessors) is new, and that part's variance.

    Both come from the first row of the inverse of the pattern's correlation matrix.
    """
    patterns, K = at.shape
    if K == 1:
        return jnp.ones((patterns, 1)), jnp.ones(patterns)
    if noise.kind == "ar" and len(noise.others) == 1:
        r = jnp.where(present[:, 1], theta[noise.others[0]] ** at[:, 1], 0)
        return jnp.stack([jnp.ones(patterns), -r], axis=1), 1 - r**2
    correlations = _autoregressive if noise.kind == "ar" else _unstructured
    both = present.T[:, None] & present.T
    first = first_of_inverses(
        jnp.where(both, correlations(noise, theta, at.T), jnp.eye(K)[..., None])
    )
    return (first / first[0]).T, 1 / first[0]


def _autoregressive(noise: NoiseLayout, theta: Array, at: Array) -> Array:
    """(K, K, p): the first few autocorrelations, carried on by the autoregression's recursion."""
    coefficients, first = durbin_levinson([theta[i] for i in noise.others])
    p = len(coefficients)
    step = jnp.eye(p, k=1).at[-1].set(jnp.array(coefficients[::-1]))
    lags = np.array(noise.lags)
    states = jnp.broadcast_to(jnp.array([1.0, *first[:-1]]), (len(lags), p))
    for bit in range(int(lags[-1]).bit_length()):  # each lag's power of the step, by squaring
        moved = jnp.sum(step * states[:, None], axis=2)
        states = jnp.where((lags >> bit & 1)[:, None], moved, states)
        step = jnp.sum(step[:, :, None] * step, axis=1)
    return states[jnp.searchsorted(lags, jnp.abs(at[:, None] - at), method="compare_all"), 0]


def _unstructured(noise: NoiseLayout, theta: Array, at: Array) -> Array:
    """(K, K, p): from the partial correlations between the visits."""
    V = visit_count(noise.others)
    partials = (
        jnp.zeros((V, V)).at[np.triu_indices(V, 1)].set(theta[np.array(noise.others[V - 1 :])])
    )
    left = jnp.exp(np.tril(np.ones((V, V)), -1) @ jnp.log1p(-(partials**2)) / 2)
    root = (partials + jnp.eye(V)) * left  # each column has length one
    visits = at.astype(int)
    return jnp.sum(root[:, :, None] * root[:, None], axis=0)[visits[:, None], visits]


class Series(dist.Distribution):
    """Rows curve + sd · ε, with ε[i] ~ N(slopes[i] · ε[before[i]], spread[i]²)."""

    support = dist.constraints.real_vector
    pytree_data_fields = ("curve", "sd", "slopes", "spread", "before", "order")

    def __init__(
        self, curve: Array, sd: Array, slopes: Array, spread: Array, before: Array, order: Array
    ) -> None:
        self.curve, self.sd = curve, sd
        self.slopes, self.spread = slopes, spread
        self.before, self.order = jnp.array(before), jnp.array(order)
        super().__init__(event_shape=curve.shape)

    def log_prob(self, value: Array) -> Array:
        """The sum of each row's log density, given its predecessors."""
        noise = (value - self.curve) / self.sd
        expected = jnp.sum(self.slopes * noise[..., self.before], axis=-1)
        return jnp.sum(dist.Normal(expected, self.spread).log_prob(noise) - jnp.log(self.sd), -1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw the rows in order of time."""

        def step(noise: Array, i: Array) -> tuple[Array, None]:
            expected = jnp.sum(self.slopes[i] * noise[..., self.before[i]], axis=-1)
            return noise.at[..., i].set(expected + self.spread[i] * noise[..., i]), None

        standard = jax.random.normal(key, (*sample_shape, *self.event_shape))
        return self.curve + self.sd * jax.lax.scan(step, standard, self.order)[0]
