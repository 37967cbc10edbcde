"""Errors in whitened draws, put into words that name the weight or effect that shows them most.

Each function gives a sentence for each of "location", "scale", "covariance" and "skewness". It
takes whitened draws u (draws, k), and a mask of the k that are `live`, not pruned to zero.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.verifier.verdict import misplaced, misscaled

MOST_NAMED = 1000  # weights; naming more would need a dense root of their covariance
LEAST_SD = 1e-100  # its cube is still a float


def about_weights(oracle: Oracle, u: np.ndarray, live: np.ndarray) -> dict[str, str]:
    """The worst error of each kind among the weights."""
    names, x, exact = _recoloured(oracle, u, live)
    mean, sd, skew = _moments(x)
    shifted = abs(mean).argmax()
    stretched = abs(np.log(sd)).argmax()
    skewed = abs(skew).argmax()
    single = misscaled(names[stretched], sd[stretched])

    centred = x - mean
    cor = centred.T @ centred / len(x) / sd / sd[:, None]
    gaps = abs(cor - exact)
    i, j = np.unravel_index(gaps.argmax(), gaps.shape)
    pair = f"the correlation of {names[i]} and {names[j]} is {cor[i, j]:.3f}, not {exact[i, j]:.3f}"

    # An error across the weights' correlations can be large, and yet show little in any one.
    centre = u.mean(axis=0)
    length = np.linalg.norm(centre)
    overall = np.linalg.norm(u - centre) / np.sqrt(u.size)
    side = "right" if skew[skewed] > 0 else "left"
    return {
        "location": f"{misplaced(names[shifted], mean[shifted])}; "
        f"the weights together are {length:.2g} sd off",
        "scale": f"{single}; the weights together have {overall:.3g} times the exact sd",
        "covariance": pair if gaps[i, j] > abs(sd[stretched] - 1) else single,
        "skewness": f"{names[skewed]} is skewed to the {side}: "
        f"its skewness is {skew[skewed]:.2g}, not 0",
    }


def about_effects(names: Sequence[str], u: np.ndarray, live: np.ndarray) -> dict[str, str]:
    """The worst error of each kind among the effects, in sds given θ and the weights."""
    names = [name for name, tested in zip(names, live, strict=True) if tested]
    mean, sd, skew = _moments(u)
    shifted = abs(mean).argmax()
    stretched = abs(np.log(sd)).argmax()
    skewed = abs(skew).argmax()
    single = misscaled(names[stretched], sd[stretched])
    overall = np.sqrt(np.mean(sd**2))
    return {
        "location": f"{misplaced(names[shifted], mean[shifted])}, given the weights",
        "scale": f"{single}; the effects have {overall:.3g} times the exact sd",
        "covariance": f"the effects' covariance is off; at the worst, {single}",
        "skewness": f"{names[skewed]} is skewed: its skewness is {skew[skewed]:.2g}, not 0",
    }


def _recoloured(
    oracle: Oracle, u: np.ndarray, live: np.ndarray
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Names, u as errors of the weights in exact sds, and their exact correlations, at θ's peak."""
    spec = oracle.route.spec
    if len(spec.names) > MOST_NAMED:
        x = u[:, :MOST_NAMED]
        return [f"whitened weight {j}" for j in range(x.shape[1])], x, np.eye(x.shape[1])
    _, steps = oracle.at_peak.axes()
    root = spec.written.linear(steps)[live]
    sds = np.linalg.norm(root, axis=0)
    varying = np.flatnonzero(sds)
    root = root[:, varying] / sds[varying]
    return [spec.names[j] for j in varying], u @ root, root.T @ root


def _moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's mean, sd and skewness."""
    mean = x.mean(axis=0)
    centred = x - mean
    sd = np.sqrt(np.einsum("nm,nm->m", centred, centred) / len(x)) + LEAST_SD
    skew = np.einsum("nm,nm,nm->m", centred, centred, centred) / len(x) / sd**3
    return mean, sd, skew
