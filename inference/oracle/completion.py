"""Tuned correlations of visits that no subject shares, under `unstructured` noise.

The likelihood does not depend on such a correlation, so an optimizer leaves it at an arbitrary
value. It is set so that the two visits are independent given the others. That is the completion of
the correlation matrix with the maximum determinant (Dempster's covariance selection).
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from plumbfit.inference.oracle.optimise import Optimum
from plumbfit.inference.oracle.route import Route
from plumbfit.models.correlated import Unstructured
from plumbfit.models.varying import from_root

MAX_SWEEPS = 2000
TOLERANCE = 1e-9  # in a correlation


def find_unshared_correlations(route: Route) -> list[int]:
    """Return the indices in θ of the tuned correlations of visits that no subject shares."""
    noise = route.spec.noise
    if not isinstance(noise, Unstructured) or route.rows is None or route.rows.noise is None:
        return []
    [correlated] = noise.covariances[0].correlated
    if not set(correlated.hypers) <= set(route.spec.tuned):
        return []
    visits = route.rows.noise.history.patterns.at.astype(int)
    is_shared = np.zeros((len(noise.scales), len(noise.scales)), bool)
    is_shared[visits, visits[:, :1]] = True  # a predecessor's visit is the earlier of the two
    return [index for i, j, index in correlated.pairs() if not is_shared[i, j]]


def complete_correlations(route: Route, optimum: Optimum) -> Optimum:
    """Return the optimum with its unshared correlations completed. The likelihood is unchanged."""
    unshared, noise = find_unshared_correlations(route), route.spec.noise
    if not unshared:
        return optimum
    assert isinstance(noise, Unstructured)
    [correlated] = noise.covariances[0].correlated
    [estimate] = noise.correlations(optimum.theta, np.array([correlated.columns]))
    pairs = [[i, j] for i, j, index in correlated.pairs() if index not in unshared]
    completed = _fit_pairs(estimate, pairs)
    if completed is None:
        return optimum
    theta = optimum.theta.copy()
    _, [theta[list(correlated.hypers)]] = from_root(np.linalg.cholesky(completed)[None])
    names = {route.spec.hypers[index].name for index in correlated.hypers}
    boundary = tuple(name for name in optimum.boundary if name not in names)
    return replace(optimum, theta=theta, boundary=boundary)


def _fit_pairs(target: np.ndarray, pairs: list[list[int]]) -> np.ndarray | None:
    """Return the maximum-determinant matrix that equals `target` on the diagonal and at `pairs`.

    It is found by iterative proportional scaling. Return None if every such matrix is singular.
    """
    first, second = np.transpose(pairs)
    if abs(target[first, second]).max() > 1 - TOLERANCE:
        return None
    matrix = np.eye(len(target))
    for _ in range(MAX_SWEEPS):
        previous = matrix
        for pair in pairs:
            block = np.ix_(pair, pair)
            slopes = np.linalg.solve(matrix[block], matrix[pair])
            matrix = matrix + slopes.T @ (target[block] - matrix[block]) @ slopes
        if abs(matrix - previous).max() < TOLERANCE:
            return matrix if np.linalg.eigvalsh(matrix)[0] > TOLERANCE else None
    return None
