"""A few points of θ that can stand for many, in work on many rows.

Non-negative least squares finds weights, on few of the points, that keep many of their moments.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations_with_replacement
from math import ceil, comb

import numpy as np

from plumbfit.inference.oracle.points import Points
from plumbfit.inference.oracle.route import Route

MAX_NODES, MAX_HEAVY_NODES = 64, 15
DRAWN_NODES = 400  # for a horseshoe, which leaves an sd about 2% of Monte Carlo error
NEGLIGIBLE = 1e-9  # of the heaviest point
# The highest degree of moment that is kept, and that if every posterior sd of η is below NARROW.
DEGREE, NARROW_DEGREE = 15, 3
NARROW = 0.03
TIGHT = 0.02  # a higher moment with so small an sd in it is left out,
LEAST_MOMENT = 1e-4  # unless the product of its sds is still this large
MOST_PAIRED = 3  # effects in a level; with more, pairs of their root's entries are too many


def compress(route: Route, points: Points) -> Points:
    """The nodes for these points."""
    if len(points.weight) == 1:
        return replace(points, reused=True)
    if not route.spec.has_marginals:  # the points are draws, whose moments say too little
        drawn = points.theta[:: ceil(len(points.theta) / DRAWN_NODES)]
        return replace(Points.equal(drawn), reused=True)
    keep = np.flatnonzero(points.weight > NEGLIGIBLE * points.weight.max())
    keep = keep[np.argsort(-points.weight[keep], kind="stable")]
    theta = points.theta[keep]
    weight = points.weight[keep] / points.weight[keep].sum()

    spec = route.spec
    eta = spec.eta(theta, spec.free)
    eta -= weight @ eta
    sd = np.sqrt(weight @ eta**2) + 1e-300
    most = MAX_HEAVY_NODES if route.heavy else MAX_NODES
    if len(weight) <= most and sd.max() >= NARROW:
        return Points(theta, weight, reused=True)
    from scipy.optimize import nnls

    variances = theta[:, [i for i in spec.free if spec.hypers[i].is_scale]] ** 2
    features = _moments(np.arcsinh(eta / sd / 2), sd, most)
    features += list((variances / (weight @ variances)).T)
    for varying in spec.varying:
        if varying.correlated:
            features += _of_roots(varying.root(theta), weight)
    features += list(((eta / sd) ** 2).T)  # η's own variance, which far points would inflate
    root = np.sqrt(weight)
    Q = np.linalg.qr(np.array(features).T * root[:, None])[0]
    found = nnls(Q.T, Q.T @ root, maxiter=50 * len(Q))[0] * root
    return Points(theta[found > 0], found[found > 0] / found.sum(), reused=True)


def _of_roots(roots: np.ndarray, weight: np.ndarray) -> list[np.ndarray]:
    """The entries of a factor's covariance root, and their products if they are few.

    Where a level's rows say little, its effects are nearly linear in these, and far from so in η.
    """
    q = roots.shape[1]
    i, j = np.tril_indices(q)
    entries = list((roots[:, i, j] - weight @ roots[:, i, j]).T)
    if q > MOST_PAIRED:
        return entries
    return entries + [a * b for a, b in combinations_with_replacement(entries, 2)]


def _moments(z: np.ndarray, sd: np.ndarray, most: int) -> list[np.ndarray]:
    """Products of z's columns, up to the highest degree that has at most so many."""
    d = len(sd)
    highest = NARROW_DEGREE if sd.max() < NARROW else DEGREE
    degree = max((k for k in range(2, highest + 1) if comb(d + k, k) <= most), default=1)
    products = []
    for k in range(degree + 1):
        for pick in map(list, combinations_with_replacement(range(d), k)):
            if k <= 2 or sd[pick].min() > TIGHT or sd[pick].prod() > LEAST_MOMENT:
                products.append(np.prod(z[:, pick], axis=1))
    if degree == 1:  # too many hyperparameters for all pairs
        products += list((z**2).T)
    return products
