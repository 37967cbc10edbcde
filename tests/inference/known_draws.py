"""Draws that are known to be right or faulty, for the verifier's tests and its benchmark.

They come from dense algebra written here, and not from plumbfit's own.
"""

import re
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.hmc import hmc
from numpyro.infer.util import potential_energy
from scipy import signal, special

import plumbfit as pf
from plumbfit.inference.oracle.chains import Chains
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.oracle.importance import importance
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.verifier import weights as verify_weights
from plumbfit.inference.verifier.diagnostics import diagnose
from plumbfit.inference.verifier.verify import verify

ALPHA, BETA, SHAPE, RATE = 2.0, 4.0, 1.0, 0.1  # fixed precisions, or Gamma priors on both
KINDS = {"independent": 0.0, "lag-one 0.9": 0.9, "antithetic": -0.5, "one slow direction": None}
KINDS["lag-one 0 to 0.9"] = "spread"


def autoregressive(rng, rho, shape):
    """Stationary standard normals (chain, draw, k) whose lag-one correlation is rho."""
    z = rng.standard_normal(shape)
    z[:, 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1.0], [1.0, -rho], z, axis=1) if rho else z


def direction(rng, M):
    v = rng.standard_normal(M)
    return v / np.linalg.norm(v)


def along(z, v, values):
    """z with its component along v replaced."""
    return z + (values - z @ v)[..., None] * v


def normals(rng, rho, shape, slow=None):
    """With rho None, only the direction `slow`, by default a random one, has lag-one 0.9."""
    if rho == "spread":
        axes = [autoregressive(rng, r, shape[:2]) for r in np.linspace(0, 0.9, shape[2])]
        return np.dstack(axes) @ np.linalg.qr(rng.standard_normal((shape[2], shape[2])))[0]
    if rho is not None:
        return autoregressive(rng, rho, shape)
    v = direction(rng, shape[2]) if slow is None else slow
    return along(rng.standard_normal(shape), v, autoregressive(rng, 0.9, shape[:2]))


def matrix(rng, M):
    Phi = (rng.standard_normal((80 + 2 * M, M)) + rng.standard_normal((80 + 2 * M, 1))) / 3
    return Phi, Phi @ rng.normal(0, ALPHA**-0.5, M) + rng.normal(0, BETA**-0.5, len(Phi))


def model_of(Phi, t, free):
    alpha, beta = [dist.Gamma(SHAPE, RATE)] * 2 if free else (ALPHA, BETA)
    return pf.Model.from_matrix(Phi, t, alpha=alpha, beta=beta)


class Textbook:
    """t = Φ w + ε with M correlated columns, and its posterior from the SVD of Φ."""

    def __init__(self, M, free):
        Phi, t = matrix(np.random.default_rng(M), M)
        self.M, self.N, self.free, self.model = M, len(t), free, model_of(Phi, t, free)
        self.oracle = Oracle.of(self.model.problem.route, 4000)
        U, self.d, self.Vt = np.linalg.svd(Phi, full_matrices=False)
        self.seen, self.rss = U.T @ t, t @ t - np.sum((U.T @ t) ** 2)

    @cache  # noqa: B019
    def grid(self, jacobian):
        """Cells of (log α, log β) with their cumulative posterior mass, and the cells' width."""
        a, b, step = np.arange(-9, 6, 0.01)[:, None], np.arange(0, 3, 0.01), 0.01
        log_p = (self.N - self.M) / 2 * b - np.exp(b) * self.rss / 2
        for d, seen in zip(self.d, self.seen, strict=True):
            variance = np.exp(-b) + d**2 * np.exp(-a)
            log_p = log_p - (np.log(variance) + seen**2 / variance) / 2
        log_p += (SHAPE - (not jacobian)) * a + SHAPE * b - RATE * (np.exp(a) + np.exp(b))
        mass = np.exp(log_p - log_p.max())
        return a.ravel(), b, (mass / mass.sum()).cumsum(), step

    def hypers(self, rng, g, jacobian=True):
        """(α, β) from normals g (chain, draw), which become α's normal scores."""
        if not self.free:
            return np.full(g.shape, ALPHA), np.full(g.shape, BETA)
        a, b, cdf, step = self.grid(jacobian)
        i, j = np.divmod(np.searchsorted(cdf[:-1], special.ndtr(g)), len(b))
        return np.exp([a[i], b[j]] + step * rng.uniform(-0.5, 0.5, (2, *g.shape)))

    def draws(self, z, alpha=ALPHA, beta=BETA):
        """Weights whose standardised errors given (α, β) are z, beside α and β."""
        a, b = (np.asarray(x)[..., None] for x in (alpha, beta))
        precision = a + b * self.d**2
        w = (b * self.d * self.seen / precision + z / np.sqrt(precision)) @ self.Vt
        return {"w": w} | ({"alpha": alpha, "beta": beta} if self.free else {})

    def right(self, rng, rho, shape=(4, 1000), slow=None):
        g = autoregressive(rng, rho if isinstance(rho, float) else 0.0, shape)
        return self.draws(normals(rng, rho, (*shape, self.M), slow), *self.hypers(rng, g))

    def verify(self, draws, rng, route="quadrature"):
        """As `model.verify`, but keeping the oracle; an importance sample is drawn afresh."""
        oracle, (chains, n, _) = self.oracle, draws["w"].shape
        spec = oracle.route.spec
        if route == "importance":
            objective = Objective.of(oracle.route, spec.free)
            points = importance(objective, [oracle.peak], chains * n, rng.integers(2**32))
            oracle = replace(oracle, points=points)
        theta = spec.read({k: x.ravel() for k, x in draws.items()}, oracle.theta, chains * n)
        thinned = mock.patch.object(verify_weights, "SECONDS", 0)
        with thinned if route == "thinned" else nullcontext():
            return verify(oracle, Chains(theta.reshape(chains, n, -1), draws["w"], "foreign"))


@cache
def textbook(M, free=False):
    return Textbook(M, free)


def false_alarms(rng, route, M, rho, runs, shape=(4, 1000)):
    case = textbook(M, route != "closed form")
    return Counter(case.verify(case.right(rng, rho, shape), rng, route).status for _ in range(runs))


def _shifted(case, rng, z):
    return case.draws(z + 0.12 * direction(rng, case.M))


def _skewed(case, rng, z):
    v = direction(rng, case.M)
    x = z @ v
    a = 0.0843  # gives a skewness of 0.5
    return case.draws(along(z, v, (x + a * (x**2 - 1)) / np.sqrt(1 + 2 * a**2)))


def _uncorrelated(case, z, mean_field):
    precision = case.Vt.T * (ALPHA + BETA * case.d**2) @ case.Vt
    variances = 1 / np.diag(precision) if mean_field else np.diag(np.linalg.inv(precision))
    return {"w": case.draws(0 * z)["w"] + z * np.sqrt(variances)}


def _student(rng, z, shape):
    return z * np.sqrt(3 / rng.chisquare(5, shape))


def _student_along(case, rng, z):
    v = direction(rng, case.M)
    return case.draws(along(z, v, _student(rng, z @ v, z.shape[:2])))


def _free(case, rng, z, beta=1.0, jacobian=True, shuffle=False):
    a, b = case.hypers(rng, z[..., -1], jacobian)
    draws = case.draws(z[..., :-1], a, b * beta)
    return draws | {"beta": draws["beta"][::-1]} if shuffle else draws


# Each makes faulty draws of a case c from a generator r and right normals z.
FIXED_FAULTS = {
    "mean off by 0.12 sd in a random direction": _shifted,
    "all sds 2.5% too large": lambda c, r, z: c.draws(1.025 * z),
    "all sds 2.5% too small": lambda c, r, z: c.draws(0.975 * z),
    "skewness 0.5 in a random direction": _skewed,
    "correlations dropped, mean-field sds": lambda c, r, z: _uncorrelated(c, z, True),
    "correlations dropped, right sds": lambda c, r, z: _uncorrelated(c, z, False),
    "multivariate t(5), right variance": lambda c, r, z: c.draws(_student(r, z, z[..., :1].shape)),
    "t(5) in every direction, right variance": lambda c, r, z: c.draws(_student(r, z, z.shape)),
    "t(5) in one direction, right variance": _student_along,
    "fixed β 10% too high": lambda c, r, z: c.draws(z, beta=1.1 * BETA),
    "fixed β 10% too low": lambda c, r, z: c.draws(z, beta=0.9 * BETA),
    "β taken for the noise sd": lambda c, r, z: c.draws(z, beta=BETA**-2),
    "α taken for the prior sd": lambda c, r, z: c.draws(z, alpha=ALPHA**-2),
    "prior left out": lambda c, r, z: c.draws(z, alpha=0.0),
}
FREE_FAULTS = {
    "free β 10% too high": lambda c, r, z: _free(c, r, z, beta=1.1),
    "no Jacobian on log α": lambda c, r, z: _free(c, r, z, jacobian=False),
    "weights paired with another chain's β": lambda c, r, z: _free(c, r, z, shuffle=True),
}


def faulty(rng, fault, rho=0.0):
    """A case with M = 10, and 4,000 effective draws that have the fault."""
    case, draws = textbook(10, fault in FREE_FAULTS), round(1000 * (1 + rho) / (1 - rho))
    z = autoregressive(rng, rho, (4, draws, 10 + case.free))
    return case, (FIXED_FAULTS | FREE_FAULTS)[fault](case, rng, z)


def caught(rng, fault, runs, rho=0.0, route="quadrature"):
    """How many runs the verifier fails, and how many have R-hat over 1.01 or ESS under 400."""
    failed = flagged = 0
    for _ in range(runs):
        case, draws = faulty(rng, fault, rho)
        failed += case.verify(draws, rng, route).status == "fail"
        table = diagnose(np.dstack([*draws.values()]), ("r_hat", "ess_bulk"))
        flagged += bool(table["r_hat"].max() > 1.01 or table["ess_bulk"].min() < 400)
    return failed, flagged


def stated_caught(rng, route, M, rho, what, runs, shape=(4, 1000)):
    """Put into fresh draws the error that a right run says it could miss: its size, and fails."""
    case, sizes, failed = textbook(M, route != "closed form"), [], 0
    pattern = {"mean": "sd in the weights", "sds": "in all their", "alpha": "sd in a hyper"}[what]
    for run in range(runs):
        v = direction(rng, M)  # also the slow direction, where an error hides best
        if run % 5 == 0:
            stated = case.verify(case.right(rng, rho, shape, v), rng, route).power
            sizes.append(float(re.search(rf"([\d.]+)%? {pattern}", stated)[1]))
        z, g = (
            normals(rng, rho, (*shape, M), v),
            autoregressive(rng, rho if isinstance(rho, float) else 0.0, shape),
        )
        size = sizes[-1] * (-1) ** run
        if what == "mean":
            z = z + size * v
        elif what == "sds":
            z = z * (1 + size / 100)
        else:
            g = g + size
        draws = case.draws(z, *case.hypers(rng, g))
        failed += case.verify(draws, rng, route).status == "fail"
    return float(np.median(sizes)), failed


def matrix_model(rng, M, free):
    return model_of(*matrix(rng, M), free)


def slopes_model(rng, **options):
    g, x = np.repeat(np.arange(18), 10), np.tile(np.arange(10.0), 18)
    y = 250 + rng.normal(0, 25, 18)[g] + rng.normal(10, 6, 18)[g] * x + rng.normal(0, 25, 180)
    return pf.Model("y ~ x + (1 + x | g)", {"y": y, "x": x, "g": g}, **options)


EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
TAU = "sd(Intercept|school)"


def schools_model():
    data = {"y": EFFECTS, "se": ERRORS, "school": list("ABCDEFGH")}
    priors = {"Intercept": dist.Normal(0, 5), TAU: dist.HalfCauchy(5)}
    return pf.Model("y ~ 1 + (1 | school)", data, se="se", priors=priors)


def _schools(centred):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    x = numpyro.sample("x", (dist.Normal(mu, tau) if centred else dist.Normal()).expand([8]))
    numpyro.sample("y", dist.Normal(x if centred else mu + tau * x, ERRORS), obs=EFFECTS)


@jax.jit(static_argnums=0)
def _schools_chain(centred, key):
    """NumPyro's NUTS at its defaults: a warm-up of 1,000, then 10,000 draws of (μ, log τ, x)."""
    start, step = hmc(
        lambda z: potential_energy(_schools, (centred,), {}, {"mu": z[0], "tau": z[1], "x": z[2:]})
    )
    first, rest = jax.random.split(key)
    state = start(jax.random.uniform(first, (10,), minval=-2, maxval=2), 1000, rng_key=rest)
    return jax.lax.scan(lambda s, _: (step(s), s.z), state, length=11_000)[1][1000:]


def schools_verdicts(rng, centred):
    """What the checks of τ alone, of the effects alone and of all say, without R-hat or ESS."""
    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(rng.integers(2**31)), 4)
        z = np.array(jnp.stack([_schools_chain(centred, key) for key in keys]))
    mu, tau, x = z[..., :1], np.exp(z[..., 1]), z[..., 2:]
    draws = {"w": mu, TAU: tau, "effects(school)": x - mu if centred else tau[..., None] * x}
    verdict = schools_model().verify(draws)
    tests = [r for r in verdict.results if r.check not in ("R-hat", "ESS")]
    parts = [[r for r in tests if r.quantity == name] for name in (TAU, "group effects")]
    return [replace(verdict, results=tuple(part)).status for part in (*parts, tests)]


def schools_run(rng, centred):
    return schools_verdicts(rng, centred)[0]
