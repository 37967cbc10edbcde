"""The log density of the top-level priors at each draw, as ArviZ's power-scaling needs it.

Group effects are left out, and so are the coefficients of a penalized term, such as a spline, whose
scale has a prior of its own. Their density is part of the model's structure: raising it to a power
acts like extra groups, and so reports sensitivity under any prior (Kallioinen et al., 2024). A flat
prior adds zero, and so does anything that is held at one value.
"""

from __future__ import annotations

from itertools import combinations

import numpy as np
from scipy.special import betaln

from plumbfit.inference.oracle.chains import flat
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.models.blocks import Mixed
from plumbfit.models.spec import Spec
from plumbfit.models.varying import Correlated, Varying


def log_prior(posterior: Posterior) -> dict[str, np.ndarray]:
    """Return the log densities (draws,) of "w" and of the free hyperparameters."""
    spec = posterior.spec
    theta = flat(posterior.chains.theta)
    terms = _hyperparameters(spec, theta)
    if spec.names:
        terms["w"] = _weights(spec, theta, flat(posterior.chains.coordinates))
    return terms


def _hyperparameters(spec: Spec, theta: np.ndarray) -> dict[str, np.ndarray]:
    """Each one's density, as an sd or as a precision: whichever was given the prior.

    Correlated effects' sds and correlations, as reported, are not independent. Their joint density
    goes under their first correlation's name.
    """
    names = [hyper.name for hyper in spec.hypers]
    terms = {}
    mixing = {i for block in spec.blocks if isinstance(block, Mixed) for i in block.hypers}
    for i in spec.free:
        if i not in mixing:
            hyper = spec.hypers[i]
            terms[hyper.name] = hyper.prior.log_density(hyper.stated(theta[:, i]))
    for varying in spec.covariances:
        for part in varying.correlated:
            together = [names[i] for i in (*part.hypers, *varying.sds_of(part))]
            if all(name in terms for name in together):
                stated = sum(terms.pop(name) for name in together)
                stretch = _log_jacobian(varying, part, theta)
                terms[together[0]] = stated - stretch
    return terms


def _log_jacobian(varying: Varying, part: Correlated, theta: np.ndarray) -> np.ndarray:
    """log |∂(reported sds and correlations) / ∂(centred columns' sds and partial correlations)|.

    The way goes through the q × q covariance Σ. From sds and correlations to Σ the determinant is
    2^q ∏ sd^q, and from Σ to A Σ Aᵀ, which undoes the centring, it is |A|^(q + 1).
    """
    q = len(part.columns)
    total = np.zeros(len(theta))
    for (row, _), i in zip(combinations(range(q), 2), part.hypers, strict=True):
        total += (q - 2 - row) / 2 * np.log1p(-(theta[:, i] ** 2))  # from partial correlations
    reported = varying.as_written(theta)
    for i in varying.sds_of(part):
        total += q * np.log(theta[:, i] / reported[:, i])
    A = np.linalg.solve(varying.change, varying.basis)[np.ix_(part.columns, part.columns)]
    return total + (q + 1) * np.linalg.slogdet(A)[1]


def _weights(spec: Spec, theta: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Return the log density of the coefficients that have a top-level prior, as written."""
    sds = spec.sds(theta)
    included = (sds > 0).all(axis=0)
    included[spec.flat] = False
    densities = np.zeros_like(coordinates)
    densities[:, included] = log_normal(coordinates[:, included], sds[:, included])
    for block in spec.blocks:
        if isinstance(block, Mixed):
            densities[:, block.columns] = _log_heavy_tailed(block, coordinates[:, block.columns])
        elif not any(spec.hypers[i].twin for i in block.hypers):  # `alpha` is the user's prior on w
            included[block.governed_by(spec.free)] = False
    density = densities[:, included].sum(axis=1)
    if spec.written.basis is not None:
        density -= np.linalg.slogdet(spec.written.basis[np.ix_(included, included)])[1]
    return density


def _log_heavy_tailed(block: Mixed, x: np.ndarray) -> np.ndarray:
    """Return the standard Laplace or Student-t log density: the mixing variable integrated out."""
    df = block.constants[0]
    if np.isnan(df):
        return -abs(x) - np.log(2)
    return -(df + 1) / 2 * np.log1p(x**2 / df) - np.log(df) / 2 - betaln(df / 2, 0.5)


def log_normal(x: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """The log density of N(0, sd²) at x."""
    return -((x / sd) ** 2 + np.log(2 * np.pi)) / 2 - np.log(sd)
