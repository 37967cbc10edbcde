"""Right and faulty draws under each kind of noise, for the verifier's tests and its benchmark.

The densities are written here, and owe nothing to plumbfit's. Draws are resampled from a large
weighted pool, so they are independent.
"""

from functools import cache

import numpy as np
from scipy import optimize, special, stats

import plumbfit as pf

N, POOL = 80, 400_000
X, ARM = np.random.default_rng(0).normal(size=N), np.arange(N) % 2


def normal(r, sd):
    return -((r / sd) ** 2) / 2 - np.log(sd)


def autoregressive(r, sigma, rho):
    new = r[:, 1:] - rho * r[:, :-1]
    return np.hstack([normal(r[:, :1], sigma), normal(new, sigma * np.sqrt(1 - rho**2))])


def paired(r, first, second, cor):
    new = r[:, 1::2] - cor * second / first * r[:, ::2]
    return np.hstack([normal(r[:, ::2], first), normal(new, second * np.sqrt(1 - cor**2))])


def student(r, sigma, nu):
    constant = special.gammaln((nu + 1) / 2) - special.gammaln(nu / 2) - np.log(nu) / 2
    return constant - np.log(sigma) - (nu + 1) / 2 * np.log1p((r / sigma) ** 2 / nu)


def censored(r, sigma):
    return np.where(target("censored") <= 0, special.log_ndtr(r / sigma), normal(r, sigma))


# For each hyperparameter: its prior, its value from the real line, and its log density there.
SD = "LogNormal(0, 1)", np.exp, lambda z: -(z**2) / 2
DOF = "LogNormal(1.5, 1)", lambda z: np.exp(1.5 + z), SD[2]
SLOPE = "Normal(0, 1)", lambda z: z, SD[2]
COR = "Uniform(-1, 1)", np.tanh, lambda z: -2 * np.logaddexp(z, -z)

NOISES = {
    "ar": ("ar(time)", {"sigma": SD, "rho": COR}, autoregressive),
    "sd": (
        "sd(arm)",
        {"sigma": SD, "log_sd(arm)": SLOPE},
        lambda r, s, g: normal(r, s * np.exp(g * ARM)),
    ),
    "unstructured": (
        "unstructured(arm | pair)",
        {"sigma[0]": SD, "sigma[1]": SD, "cor(0,1|pair)": COR},
        paired,
    ),
    "student": ("student()", {"sigma": SD, "nu": DOF}, student),
    "censored": ("censored(lower=0)", {"sigma": SD}, censored),
}
WRONG_LIKELIHOODS = {
    "ρ ignored": ("ar", lambda r, sigma, rho: normal(r, sigma)),
    "the innovation sd taken for the marginal": (
        "ar",
        lambda r, s, rho: autoregressive(r, s / np.sqrt(1 - rho**2), rho),
    ),
    "a Gaussian likelihood for a Student-t": ("student", lambda r, sigma, nu: normal(r, sigma)),
    "censoring ignored": ("censored", normal),
}


@cache
def target(kind):
    rng = np.random.default_rng(1)
    noise = rng.standard_t(4, N) if kind == "student" else rng.normal(size=N)
    if kind in ("ar", "unstructured"):
        for i in range(1, N, 1 if kind == "ar" else 2):
            noise[i] = 0.6 * noise[i - 1] + 0.8 * noise[i]
    y = 0.5 + 0.7 * X + noise * (1 + ARM * (kind == "sd"))
    return np.maximum(y, 0) if kind == "censored" else y


@cache
def model(kind):
    noise, hypers, _ = NOISES[kind]
    data = {"y": target(kind), "x": X, "arm": ARM, "time": np.arange(N), "pair": np.arange(N) // 2}
    priors = {name: hyper[0] for name, hyper in hypers.items()}
    return pf.Model("y ~ x", data, alpha=1, priors=priors, noise=noise)


def log_posterior(kind, z, likelihood=None):
    """At points z: the two weights, and then the hyperparameters on the real line."""
    _, hypers, right = NOISES[kind]
    pairs = list(zip(hypers.values(), z.T[2:], strict=True))
    values = [value(x)[:, None] for (_, value, _), x in pairs]
    prior = sum(density(x) for (_, _, density), x in pairs) - np.sum(z[:, :2] ** 2, axis=1) / 2
    residuals = target(kind) - z[:, :1] - z[:, 1:2] * X
    return prior + (likelihood or right)(residuals, *values).sum(axis=1)


@cache
def pool(kind, likelihood=None, size=POOL):
    """Points from a wide Student-t at the mode, and their probabilities."""
    start = np.zeros(2 + len(NOISES[kind][1]))
    best = optimize.minimize(lambda z: -log_posterior(kind, z[None], likelihood)[0], start)
    proposal = stats.multivariate_t(best.x, 1.3 * best.hess_inv, df=5, seed=0)
    z = proposal.rvs(size)
    with np.errstate(all="ignore"):
        density = np.concatenate(
            [log_posterior(kind, part, likelihood) for part in np.split(z, 20)]
        )
    return z, special.softmax(np.nan_to_num(density, nan=-np.inf) - proposal.logpdf(z))


def draws(rng, kind, likelihood=None, shifted=None, size=POOL):
    """4 × 1,000 draws, perhaps with the parameter at the place `shifted` moved by 0.2 sd."""
    points, probabilities = pool(kind, likelihood, size)
    z = points[rng.choice(size, (4, 1000), p=probabilities)]
    if shifted is not None:
        z[..., shifted] += 0.2 * z[..., shifted].std() * rng.choice([-1, 1])
    hypers = NOISES[kind][1]
    values = {name: hyper[1](z[..., 2 + k]) for k, (name, hyper) in enumerate(hypers.items())}
    return {"w": z[..., :2]} | values
