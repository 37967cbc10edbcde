"""A chart for a horseshoe, learnt from short pilot runs.

The peak of its many scales lies far from their mass, so the oracle has no chart to offer. Like any
other, this one changes how fast the chains mix and never the distribution that they sample.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from plumbfit.inference.oracle.exact import Oracle
from plumbfit.models.blocks import LOCAL_SD, local_scales

CLEAR = 0.25  # a correlation that a pilot run can tell from its own noise


class PilotChart(NamedTuple):
    """Every hyperparameter follows a few leading ones, and each local scale also moves alone."""

    centre: Any  # (d,)
    leading: Any  # (k,) the places of those that are not local
    loadings: Any  # (k, d)
    own: Any  # (d,) zero for the leading ones

    def sites(self, position: Any) -> tuple[Any, Any]:
        """The sites' unconstrained values end to end, and the log Jacobian less a constant."""
        size = len(self.centre)
        shared = jnp.sum(self.loadings * position[self.leading][:, None], axis=0)
        x = self.centre + shared + self.own * position[:size]
        return jnp.concatenate([x, position[size:]]), 0.0

    @classmethod
    def first(cls, oracle: Oracle, order: list[int]) -> PilotChart:
        """From the oracle's peak, for the free hyperparameters in this order."""
        spec = oracle.route.spec
        is_local = np.isin(order, local_scales(spec.blocks))
        leading = np.flatnonzero(~is_local)
        rows = [spec.free.index(order[k]) for k in leading]
        root = _units(oracle, order)[leading, None] * oracle.peak.root[rows]
        loadings = np.zeros((len(leading), len(order)))
        loadings[:, leading] = np.linalg.cholesky(root @ root.T).T
        centre = _units(oracle, order) * spec.eta(oracle.theta, order)
        return cls(centre, leading, loadings, LOCAL_SD * is_local)

    def learnt(self, oracle: Oracle, order: list[int], theta: np.ndarray) -> PilotChart:
        """From draws of θ, by regression on the leading hyperparameters."""
        x = _units(oracle, order) * oracle.route.spec.eta(theta, order)
        centre = x.mean(axis=0)
        x = x - centre
        Q, _ = np.linalg.qr(x[:, self.leading])
        loadings = Q.T @ x / np.sqrt(len(x))
        own = np.std(x - Q @ (Q.T @ x), axis=0) * (self.own > 0)
        # The local scales that show no clear loading share their mean one.
        unclear = (abs(loadings) < CLEAR * x.std(axis=0)) & (self.own > 0)
        shared = np.sum(loadings * unclear, axis=1) / np.maximum(unclear.sum(axis=1), 1)
        return PilotChart(centre, self.leading, np.where(unclear, shared[:, None], loadings), own)


def _units(oracle: Oracle, order: list[int]) -> np.ndarray:
    return np.array([oracle.route.spec.hypers[i].unit for i in order])
