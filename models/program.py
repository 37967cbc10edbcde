"""Any model, row by row: the program that users read, run and extend.

It is the textbook's three programs in a row. `empirical_bayes` makes parameters of the tuned
hyperparameters, `hyper_prior` draws those that have priors, and `fixed` is the regression, with
the α that the blocks give each weight and the β that the noise gives each row. A noise that is
not Gaussian or not independent observes the rows by its own program, from `likelihoods`.
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from plumbfit.design.stats import Grouping, Rows
from plumbfit.models import likelihoods, textbook
from plumbfit.models.arguments import NoiseLayout
from plumbfit.models.blocks import FLAT_SD
from plumbfit.models.correlated import Serial, durbin_levinson
from plumbfit.models.distributions import ToWeights, distribution, effects_root
from plumbfit.models.hypers import Hyper
from plumbfit.models.latent import Censored, Latent, Student
from plumbfit.models.noise import Independent
from plumbfit.models.noises import BUILT_IN
from plumbfit.models.spec import Spec
from plumbfit.models.varying import Varying

MARGIN = 1e-6  # a site cannot stand on its boundary, so it starts this far inside


@dataclass(frozen=True, eq=False)
class Program:
    """A model bound to its rows. Calling it runs the NumPyro program."""

    spec: Spec
    Phi: np.ndarray  # as written
    t: np.ndarray
    rows: Rows  # for their groups, offsets and noise
    start: np.ndarray  # θ, for the hyperparameters that are tuned

    @classmethod
    def of(cls, spec: Spec, design: Any, rows: Rows, start: np.ndarray) -> Program:
        """The program on a design's working rows."""
        Phi = rows.X if design.change is None else rows.X @ design.change
        return cls(spec, Phi, rows.t + design.shift, rows, start)

    def __call__(self, likelihood: bool = True) -> tuple[Any, Any]:
        """Return the curve and the noise sd at each row.

        Without `likelihood` the rows are not observed, so that another noise can take its place.
        """
        theta: dict[str, Any] = {}
        tuned = {}
        for site, hyper, start in zip(self.sites, self.spec.hypers, self.start, strict=True):
            if hyper.prior.family == "fixed":
                theta[site] = hyper.prior.parameters[0]
            elif hyper.prior.family == "evidence":
                theta[site] = _inside(hyper, start)
                tuned[site] = _support(hyper)
            else:
                theta[site] = distribution(hyper.prior.family, hyper.prior.parameters)

        drawn = partial(textbook.hyper_prior, then=self._given_theta)
        Phi, t = jnp.array(self.Phi), jnp.array(self.t)
        with nullcontext() if likelihood else numpyro.handlers.block(hide=likelihoods.SITES):
            return textbook.empirical_bayes(Phi, t, then=drawn, tuned=tuned, **theta)

    @property
    def sites(self) -> list[str]:
        """Each hyperparameter's site. One that is not on the reported scale is "raw"."""
        raw = {*self.spec.noise.transformed} | {
            i
            for varying in self.spec.covariances
            for part in varying.correlated
            for i in (*part.hypers, *varying.sds_of(part))
        }
        hypers = enumerate(self.spec.hypers)
        return [f"raw {hyper.name}" if i in raw else hyper.name for i, hyper in hypers]

    def _given_theta(self, Phi: Any, t: Any, **stated: Any) -> tuple[Any, Any]:
        spec = self.spec
        pairs = zip(spec.hypers, self.sites, strict=True)
        theta = jnp.array([hyper.unstated(stated[site]) for hyper, site in pairs])

        offset = self.rows.known
        for varying, group in zip(spec.varying, self.rows.groups, strict=True):
            offset = offset + _group_effects(spec, varying, group, theta)

        # A flat prior's width goes in the transform, since its square would overflow a float32.
        widths = np.ones(len(spec.names))
        widths[spec.flat] = FLAT_SD
        table = jnp.concatenate([jnp.zeros(0), *(block.sd(theta) for block in spec.distinct)])
        sds = table[spec.scale] / widths
        noise = self._noise_sd(theta)
        transform = ToWeights(spec.written, widths)
        own_likelihood = isinstance(spec.noise, Serial | Latent)
        with numpyro.handlers.block(hide=likelihoods.SITES) if own_likelihood else nullcontext():
            curve = textbook.fixed(
                Phi, t, alpha=sds**-2, beta=noise**-2, offset=offset, transform=transform
            )
        if own_likelihood:
            self._observe(theta, curve, noise, t)
        _record_noise(spec, theta)
        return curve, noise

    def _noise_sd(self, theta: Any) -> Any:
        noise, columns = self.spec.noise, self.rows.noise
        if isinstance(noise, Independent) or type(noise) not in BUILT_IN:
            return noise.sd(theta, self.rows)
        assert columns is not None
        u = noise.log_sd and jnp.array(columns.U @ noise.log_sd.basis)
        sds = likelihoods.sds(NoiseLayout.of(noise), theta, u, columns.time)
        return sds / jnp.array(np.sqrt(self.rows.weight))

    def _observe(self, theta: Any, curve: Any, sd: Any, t: Any) -> None:
        noise, columns = self.spec.noise, self.rows.noise
        assert columns is not None
        if isinstance(noise, Student):
            likelihoods.student(curve, sd, theta[noise.others[0]], t)
        elif isinstance(noise, Censored):
            likelihoods.censored(curve, sd, jnp.array(columns.side), t)
        else:
            history = columns.history
            layout = NoiseLayout.of(noise, history.patterns.at)
            likelihoods.serial(curve, sd, layout, theta, history, t)


def _record_noise(spec: Spec, theta: Any) -> None:
    """Record, as they are reported, those of the noise's hyperparameters whose sites are raw."""
    noise = spec.noise
    written = {}
    if noise.log_sd and noise.log_sd.is_centred:
        logs = jnp.append(jnp.log(theta[noise.sigma]), theta[np.array(noise.log_sd.places)])
        logs = jnp.array(noise.log_sd.written) @ logs
        written[noise.sigma] = jnp.exp(logs[0])
        written |= dict(zip(noise.log_sd.places, logs[1:], strict=True))
    if noise.kind == "ar":
        coefficients, _ = durbin_levinson([theta[i] for i in noise.others])
        written |= dict(zip(noise.others, coefficients, strict=True))
    for i in noise.transformed:
        numpyro.deterministic(spec.hypers[i].name, written[i])
    for visits in noise.covariances:
        root = effects_root(theta, jnp.array(visits.basis), visits.scale, visits.correlated)
        _record_covariance(spec, visits, root)


def _group_effects(spec: Spec, varying: Varying, group: Grouping, theta: Any) -> Any:
    """Draw a factor's effects, as Λ z with z ~ N(0, I), and return their part of the curve."""
    root = effects_root(theta, jnp.array(varying.basis), varying.scale, varying.correlated)
    standard = dist.Normal().expand([group.levels, len(varying.names)]).to_event(2)
    z = numpyro.sample(f"z({varying.name})", standard)

    written = jnp.linalg.solve(jnp.array(varying.change), root)
    numpyro.deterministic(f"effects({varying.name})", z @ written.T)
    _record_covariance(spec, varying, written)
    return jnp.sum(jnp.array(group.Z) * (z @ root.T)[group.codes], axis=1)


def _record_covariance(spec: Spec, varying: Varying, written: Any) -> None:
    """Record the sds and correlations of whatever is correlated, from a root of the covariance."""
    sd = jnp.linalg.norm(written, axis=1)
    for part in varying.correlated:
        for j in part.columns:
            numpyro.deterministic(spec.hypers[varying.scale[j]].name, sd[j])
        for i, j, place in part.pairs():
            correlation = written[i] @ written[j] / (sd[i] * sd[j])
            numpyro.deterministic(spec.hypers[place].name, correlation)


def _support(hyper: Hyper) -> Any:
    low, high = hyper.limits
    if hyper.is_unbounded:
        return constraints.real
    if high < inf:
        return constraints.interval(low, high)
    return constraints.greater_than(low) if low else constraints.positive


def _inside(hyper: Hyper, value: float) -> float:
    """The stated value, moved just off any boundary."""
    if hyper.is_scale:
        return float(hyper.stated(max(value, MARGIN * hyper.typical)))
    low, high = hyper.limits
    return float(np.clip(value, low + MARGIN, high - MARGIN))
