"""The priors' scales at one θ, in JAX, for the forms that work from sums."""

from __future__ import annotations

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from plumbfit.models.arguments import Array, Layout, NoiseLayout, Priors
from plumbfit.models.distributions import effects_root
from plumbfit.models.frozen import TINY


@dataclass(frozen=True)
class Scales:
    """The noise sd and the roots of the priors' covariances, at one θ."""

    theta: Array
    noise: NoiseLayout
    Lambda: Array  # (q, q): of one unit of e
    kept: list[tuple[int, Array]]  # for each factor in c, its levels and one level's root
    inner: Array  # the sds of the coordinates in c
    unseen: Array

    @classmethod
    def at(cls, layout: Layout, priors: Priors, theta: Array) -> Scales:
        """Ask each block and factor for its scales."""
        blocks = zip(layout.blocks, priors.constants, strict=True)
        tables = [kind(hypers=own, constants=x).sd(theta) for (kind, own), x in blocks]
        sds = jnp.concatenate([*tables, jnp.ones(1)])
        roots = [
            (factor.levels, effects_root(theta, basis, np.array(factor.scale), factor.correlated))
            for factor, basis in zip(layout.factors, priors.bases, strict=True)
        ]
        kept = [(levels, root) for levels, root in roots if levels]
        Lambda = roots[0][1] if len(kept) < len(roots) else sds[priors.outer].reshape(1, 1)
        return cls(theta, layout.noise, Lambda, kept, sds[priors.inner], sds[priors.unseen])

    @property
    def sigma(self) -> Array:
        """The noise's σ."""
        return self.theta[self.noise.sigma]

    @property
    def lengths(self) -> Array:
        """That of each column of Γ."""
        kept = [jnp.tile(jnp.linalg.norm(root + TINY, axis=0), n) for n, root in self.kept]
        return jnp.concatenate([*kept, self.inner])

    def times(self, x: Array, transposed: bool = False) -> Array:
        """Γ x, or Γᵀ x, along the first axis, where Γ is the root of c's prior covariance."""
        parts = []
        start = 0
        for levels, root in self.kept:
            effects = x[start : start + levels * len(root)]
            start += len(effects)
            by_level = effects.reshape(levels, 1, len(root), -1)
            scaled = jnp.sum((root.T if transposed else root)[..., None] * by_level, axis=2)
            parts.append(scaled.reshape(effects.shape))
        return jnp.concatenate([*parts, (x[start:].T * self.inner).T])
