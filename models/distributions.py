"""Our priors as NumPyro's distributions and JAX's arrays, for every form of the program."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr
from numpyro.distributions import constraints, transforms

from plumbfit.models.affine import Affine
from plumbfit.models.varying import Correlated

# ArviZ loads NumPyro lazily. If `numpyro.distributions` is imported next, Python runs that package
# twice, and keeps a copy that lacks the submodule in which `numpyro.factor` looks.
dist.distribution = import_module("numpyro.distributions.distribution")


def distribution(family: str, parameters: Sequence[Any], shape: tuple[int, ...] = ()) -> Any:
    """The NumPyro distribution of a Prior's family."""
    if family == "flat":
        return dist.ImproperUniform(constraints.positive, shape, ())
    if family == "HalfStudentT":
        return dist.FoldedDistribution(dist.StudentT(parameters[0], 0.0, parameters[1]))
    if family == "LKJ":
        stretch = transforms.AffineTransform(-1.0, 2.0, domain=constraints.unit_interval)
        return _PartialCorrelation(dist.Beta(parameters[0], parameters[0]), stretch)
    if family == "ShiftedGamma":
        shift = transforms.AffineTransform(parameters[2], 1.0, domain=constraints.positive)
        return _ShiftedGamma(dist.Gamma(*parameters[:2]), shift)
    if family == "LeftTruncatedNormal":
        return _LeftTruncatedNormal(dist.Normal(*parameters[:2]), parameters[2])
    if family == "TruncatedNormal":
        return _TruncatedNormal(dist.Normal(*parameters[:2]), *parameters[2:])
    return getattr(dist, family)(*parameters)


class _PartialCorrelation(dist.TransformedDistribution):
    """A symmetric beta on (−1, 1), whose log density is finite at a value rounded to ±1."""

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        """Return the log density, with `value` kept one machine epsilon inside its bounds."""
        bound = 1 - jnp.finfo(jnp.result_type(value, float)).eps
        return super().log_prob(jnp.clip(value, -bound, bound))


class _ShiftedGamma(dist.TransformedDistribution):
    """A shifted gamma, whose log density is finite at a value rounded to its lower bound."""

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        """Return the log density, with `value` kept one machine epsilon above its bound."""
        low = self.transforms[0].loc
        epsilon = jnp.finfo(jnp.result_type(value, float)).eps
        return super().log_prob(jnp.maximum(value, low + epsilon * abs(low)))


class _LeftTruncatedNormal(dist.LeftTruncatedDistribution):
    """NumPyro's distribution, normalized by log Φ because Φ underflows in the tail."""

    def log_prob(self, value: Any) -> Any:
        """Return the log density."""
        normal = self.base_dist
        return normal.log_prob(value) - log_ndtr((normal.loc - self.low) / normal.scale)


class _TruncatedNormal(dist.TwoSidedTruncatedDistribution):
    """NumPyro's distribution, with a normalizing constant that is finite for any interval."""

    def log_prob(self, value: Any) -> Any:
        """Return the log density."""
        normal, width = self.base_dist, self.high - self.low
        midpoint = (self.low + self.high) / 2
        distance, half_width = abs(midpoint - normal.loc) / normal.scale, width / 2 / normal.scale
        log_upper, log_lower = log_ndtr(half_width - distance), log_ndtr(-half_width - distance)
        is_narrow = half_width * (1 + distance) < jnp.cbrt(jnp.finfo(log_upper.dtype).eps)
        log_mass = jnp.where(
            is_narrow,
            normal.log_prob(midpoint) + jnp.log(width),
            log_upper + jnp.log(-jnp.expm1(log_lower - log_upper)),
        )
        return normal.log_prob(value) - log_mass


def effects_root(theta: Any, basis: Any, scale: Any, correlated: Sequence[Correlated]) -> Any:
    """Λ = basis · diag(sd) · chol(cor), the last built from partial correlations."""
    if not correlated:
        return basis * theta[scale]
    L: list[list[Any]] = np.eye(len(scale)).tolist()
    for part in correlated:
        for i, j, place in part.pairs():
            L[j][i] = theta[place] * L[j][j]
            L[j][j] = jnp.sqrt(1 - theta[place] ** 2) * L[j][j]
    return basis @ (theta[scale, None] * jnp.array(L))


class ToWeights(transforms.Transform):
    """w = affine(widths · a), as a NumPyro transform."""

    domain = codomain = constraints.real_vector

    def __init__(self, affine: Affine, widths: np.ndarray) -> None:
        self.affine = affine
        self.widths = widths

    def __call__(self, a: Any) -> Any:
        """The weights."""
        a = a * self.widths
        if self.affine.basis is not None:
            a = a @ jnp.array(self.affine.basis).T
        return jnp.array(self.affine.origin) + a

    def _inverse(self, w: Any) -> Any:
        a = w - jnp.array(self.affine.origin)
        if self.affine.basis is not None:
            a = a @ jnp.array(np.linalg.inv(self.affine.basis)).T
        return a / self.widths

    def log_abs_det_jacobian(self, a: Any, w: Any, intermediates: Any = None) -> Any:
        """A constant, since the map is affine."""
        log_det = np.log(self.widths).sum()
        if self.affine.basis is not None:
            log_det += np.linalg.slogdet(self.affine.basis)[1]
        return jnp.full(a.shape[:-1], log_det)

    def tree_flatten(self) -> tuple[Any, Any]:
        """Tell JAX that the transform holds only constants."""
        return (), ((), {"affine": self.affine, "widths": self.widths})
