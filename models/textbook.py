"""The three variants of the model t = Φ w + ε, as NumPyro programs.

They run on bare arrays under NumPyro's own MCMC, SVI and Predictive. The second and third only
supply hyperparameters to the program that follows, `then`. So they chain, and every
`model.program` is the three in a row.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

PRECISIONS = {"alpha": dist.constraints.positive, "beta": dist.constraints.positive}


def fixed(
    Phi: Any, t: Any = None, *, alpha: Any, beta: Any, offset: Any = 0.0, transform: Any = None
) -> Any:
    """w ~ N(0, I/α) and t ~ N(offset + Φ w, I/β). Return the curve, offset + Φ w.

    α may differ by weight, and β by row. With a `transform`, w is its image of that normal.
    """
    prior = dist.Normal(0, alpha**-0.5).expand([Phi.shape[1]]).to_event(1)
    w = numpyro.sample("w", dist.TransformedDistribution(prior, transform) if transform else prior)
    curve = offset + jnp.dot(Phi, w)
    with numpyro.plate("row", len(Phi)):
        numpyro.sample("obs", dist.Normal(curve, beta**-0.5), obs=t)
    return curve


def hyper_prior(Phi: Any, t: Any = None, *, then: Callable[..., Any] = fixed, **theta: Any) -> Any:
    """Each hyperparameter that is given as a distribution is drawn from it."""
    for name, prior in theta.items():
        if isinstance(prior, dist.Distribution):
            theta[name] = numpyro.sample(name, prior)
    return then(Phi, t, **theta)


def empirical_bayes(
    Phi: Any,
    t: Any = None,
    *,
    then: Callable[..., Any] = fixed,
    tuned: Mapping[str, Any] = PRECISIONS,
    **theta: Any,
) -> Any:
    """The hyperparameters `tuned` are parameters, which start at their values here or else at one.

    Under a full-rank Gaussian guide, SVI's optimum is the maximum of the evidence.
    """
    for name, support in tuned.items():
        theta[name] = numpyro.param(name, theta.get(name, 1.0), constraint=support)
    return then(Phi, t, **theta)
