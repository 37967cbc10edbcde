"""The whitened form for Student-t and censored noise, whose likelihood needs every row.

The weights and effects are a map of θ and ξ, which would make ξ N(0, I) for some Gaussian rows that
resemble the real ones at the posterior's mode. The density is the real model's, whatever that map.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpyro

from plumbfit.models import likelihoods
from plumbfit.models.arguments import Array, Data, LatentRows, Layout
from plumbfit.models.forms import hyperparameters, remainder, standard_weights, weigh
from plumbfit.models.linear import colour, gram
from plumbfit.models.pooled import eliminate_levels, in_c
from plumbfit.models.scales import Scales


def marginal(layout: Layout, data: Data) -> None:
    """θ, the weights and every group effect, with the latent values integrated out."""
    rows: LatentRows = data.sums
    theta = hyperparameters(layout, data.priors)
    scales = Scales.at(layout, data.priors, theta)
    c, effects = _weights(rows, scales)

    curve = rows.columns[:, :-1] @ c
    if rows.by_level is not None:
        curve += jnp.sum(rows.Z * effects[rows.level], axis=1)
    sd = likelihoods.sds(layout.noise, theta, rows.u, None) / rows.root_weight
    t = rows.columns[:, -1]
    with numpyro.handlers.mask(mask=rows.counts):
        if layout.noise.kind == "student":
            likelihoods.student(curve, sd, theta[layout.noise.others[0]], t)
        else:
            likelihoods.censored(curve, sd, rows.side, t)


def _weights(rows: LatentRows, scales: Scales) -> tuple[Array, Array]:
    """Give the weights their prior, and return c and the eliminated factor's effects (G, q)."""
    products, log_K = rows.gram, 0.0
    q = G = 0
    if rows.by_level is not None:
        q, _, G = rows.by_level.shape
        inverse, explained, log_K = eliminate_levels(rows.by_level, scales)
        products -= gram(explained)
    left = remainder(*in_c(products, rows.S, scales), log_K, scales)
    xi_c, xi_e, unseen = standard_weights(len(left.pull), q * G, len(scales.unseen))
    u, log_det = colour(left.precision, left.pull, xi_c)
    c = scales.times(u)

    standard = effects = jnp.zeros((G, q))
    if rows.by_level is not None:
        white = rows.S @ jnp.append(-c, 1) @ explained / scales.sigma + xi_e
        standard = jnp.sum((inverse * white).reshape(q, q, G), axis=1).T
        effects = jnp.sum(standard[:, None] * scales.Lambda, axis=2)
    weights = [c, effects.ravel(), scales.unseen * unseen]
    weigh([u, standard.ravel(), unseen], weights, log_det + log_K)
    return c, effects
