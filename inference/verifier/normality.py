"""Tests that autocorrelated draws u are N(0, I). None depends on how the whitening is rotated."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from plumbfit.inference.oracle.posterior import flat
from plumbfit.inference.verifier.diagnostics import autocorrelation_time
from plumbfit.inference.verifier.montecarlo import TINY, Batches
from plumbfit.inference.verifier.verdict import SIZES, Check, judged, spoken, too_few

MOST_DIRECTIONS = 200  # beyond this, correlations are tested among so many whitened weights
MOST_TURNED = 600  # directions; finding the slow ones among more would cost too much
DRAWS_PER_AXIS = 8  # with fewer, the axes would be mostly noise
MOST_SLOW = 3  # directions that are given less weight
RHO_RANGE = (-0.9, 0.995)  # so that no direction's weight is zero
MARDIA_UP_TO = 16  # weights; their third moments number M³
LEAST_CHANCE = 1e-5  # of one draw's distance from the mean, so that no one draw rules a test


@dataclass(frozen=True)
class Turned:
    """Draws on the axes of their lag-one autocovariance, slowest last.

    A slow direction then stands alone, and can be given less weight than the others.
    """

    u: np.ndarray  # (chain or batch, draw, M)
    rho: np.ndarray  # (M,) each axis's lag-one autocorrelation

    @classmethod
    def of(cls, u: np.ndarray) -> Turned:
        """Turn draws (chain, draw, M)."""
        n, M = flat(u).shape
        x = u - u.mean(axis=(0, 1))
        if min(MOST_TURNED, n / DRAWS_PER_AXIS) >= M:
            lagged = np.sum(x[:, 1:].mT @ x[:, :-1], axis=0)
            axes = np.linalg.eigh(lagged + lagged.T)[1]
            u = u @ axes
            x = x @ axes
        rho = np.einsum("cdm,cdm->m", x[:, 1:], x[:, :-1]) / (np.einsum("cdm,cdm->m", x, x) + TINY)
        order = rho.argsort()
        rho = rho[order]
        # Eigenvalues scatter by chance, and weights that followed that scatter would bias the
        # tests. So only a few are believed, and only if they stand clear of the rest.
        usual = rho[max(M - MOST_SLOW - 1, 0)]
        scatter = 2 * np.sqrt((M + 4) / n * max(1 - usual**2, 0))
        believed = np.where(rho - usual > scatter, rho, usual)
        return cls(u.take(order, axis=2), believed.clip(*RHO_RANGE))

    def time(self) -> float:
        """The longest autocorrelation time: of the slowest axes, or if draws alternate, squares."""
        x = self.u - self.u.mean(axis=(0, 1))
        series = np.concatenate([x[..., -2:], x[..., [0, -1]] ** 2, _radius(x)], axis=2)
        return float(autocorrelation_time(series).max())

    def batched(self, batches: Batches) -> Turned:
        """The same draws, by batch and not by chain."""
        return replace(self, u=batches.split(self.u))

    def centred(self) -> Turned:
        """The same draws, less their mean."""
        return replace(self, u=self.u - self.u.mean(axis=(0, 1)))

    def shrunk(self, sd: float) -> Turned:
        """The same draws, divided by an sd."""
        return replace(self, u=self.u / sd)


def slowest_time(draws: np.ndarray) -> float:
    """The longest autocorrelation time of any direction in draws that are not whitened."""
    return Turned.of(_standard(draws)).time()


def check_normal(
    quantity: str,
    u: np.ndarray,
    findings: dict[str, str],
    hypers: dict[str, np.ndarray],
    time: float | None = None,
) -> tuple[list[Check], list[str]]:
    """The checks of u (chain, draw, M), and what they could have missed.

    `findings` words each kind of error, and `hypers` holds normal scores (chain, draw) that u must
    not depend on. The autocorrelation time is u's own, unless it is given.
    """
    M = u.shape[2]
    every = Turned.of(u)
    some = every
    if M > MOST_DIRECTIONS:
        # These are chosen before turning: a choice among axes that follow the draws is biased.
        chosen = np.linspace(0, M - 1, MOST_DIRECTIONS).round().astype(int)
        some = Turned.of(u[..., chosen])
    batches = Batches.of(u.shape, every.time() if time is None else time)
    if batches is None:
        return [_as_one_draw(quantity, u, findings)], []
    return _tests(
        quantity, batches, every.batched(batches), some.batched(batches), findings, hypers
    )


def _as_one_draw(quantity: str, u: np.ndarray, findings: dict[str, str]) -> Check:
    """Whether the typical draw's distance from the mean is absurd."""
    M = u.shape[2]
    radius = np.median(_radius(u))
    p = 2 * min(special.chdtr(M, radius), special.chdtrc(M, radius))
    offset = np.sum(flat(u).mean(axis=0) ** 2)
    worst = "location" if offset > radius / 2 > M else "scale"
    return too_few(worst, quantity, p, findings[worst])


def _tests(
    quantity: str,
    batches: Batches,
    every: Turned,
    some: Turned,
    findings: dict[str, str],
    hypers: dict[str, np.ndarray],
) -> tuple[list[Check], list[str]]:
    """Run each test on batched draws of `every` direction, or where it is dear, of `some`.

    A fault, once found, is taken out of the draws, so that later tests do not report it as another.
    """
    checks: list[Check] = []

    def record(name: str, p: float, finding: str) -> bool:
        """Keep a test's outcome, and say whether it failed."""
        checks.append(judged(name, quantity, p, SIZES.get(name, SIZES["other"]), finding))
        return checks[-1].status == "fail"

    speed = _speed(every.rho)
    location = batches.test(every.u.mean(axis=1) * speed)
    if record("location", location.p, findings["location"]):
        every = every.centred()
        some = some.centred()

    share = _speed(every.rho**2) ** 2
    share /= share.sum()
    squares = np.einsum("bnm,bnm->bm", every.u, every.u) @ share / batches.length
    scale = batches.test_variance(squares, least=2 * share @ share)
    if record("scale", scale.p, findings["scale"]):
        sd = np.sqrt(squares.mean() + TINY)
        every = every.shrunk(sd)
        some = some.shrunk(sd)

    radius = _radius(every.u)
    M = len(every.rho)
    misshapen = False
    if M > 1:
        misshapen = record("covariance", batches.test(_products(some)).p, findings["covariance"])
    record("skewness", batches.test(_third_moments(every, radius)).p, findings["skewness"])
    if not misshapen:
        record("tails", *_tails(quantity, batches, radius, M))
    if hypers:
        record("given theta", *_dependence(quantity, batches, some, radius, M, hypers))

    shift = location.detectable(SIZES["location"]) / speed.min()
    percent = 100 * np.expm1(scale.detectable(SIZES["scale"]) / 2)
    return checks, [f"{shift:.2g} sd in {spoken(quantity)}' mean, {percent:.3g}% in all their sds"]


def _products(draws: Turned) -> np.ndarray:
    """Batch means of the upper triangle of u uᵀ − I, each scaled to about the same variance."""
    count, n, M = draws.u.shape
    i, j = np.triu_indices(M)
    products = (draws.u.mT @ draws.u).reshape(count, -1).take(i * M + j, axis=1)
    products -= n * (i == j)
    products *= _speed(draws.rho[i] * draws.rho[j]) * np.where(i == j, 0.5**0.5, 1) / n
    return products


def _third_moments(draws: Turned, radius: np.ndarray) -> np.ndarray:
    """Batch means of every third Hermite moment, as in Mardia's test; for many, of their trace."""
    u = draws.u
    rho = draws.rho
    _, n, M = u.shape
    if M > MARDIA_UP_TO:
        return (radius - M - 2).mT @ u * _speed(rho) / n
    cubes = np.stack([(u * u[..., [m]]).mT @ u for m in range(M)], axis=1)
    linear = np.eye(M)[:, :, None] * u.sum(axis=1)[:, None, None]
    cubes -= linear + linear.swapaxes(2, 3) + linear.swapaxes(1, 3)
    return cubes * (_speed(rho[:, None, None] * rho[:, None] * rho) / n)


def _tails(quantity: str, batches: Batches, radius: np.ndarray, M: int) -> tuple[float, str]:
    """The p-value and finding for the spread of |u|², Mardia's kurtosis, as a normal score."""
    chance = special.chdtr(M, radius * M / max(radius.mean(), TINY))
    scores = special.ndtri(chance.clip(LEAST_CHANCE, 1 - LEAST_CHANCE))
    squares = np.mean(scores**2, axis=1)
    ratio = np.sqrt(squares.mean())
    finding = (
        f"{spoken(quantity)}' tails are too {'heavy' if ratio > 1 else 'light'}: their "
        f"distance from the mean varies {ratio:.3g} times as much as it should"
    )
    return batches.test_variance(squares, least=2).p, finding


def _dependence(
    quantity: str,
    batches: Batches,
    some: Turned,
    radius: np.ndarray,
    M: int,
    hypers: dict[str, np.ndarray],
) -> tuple[float, str]:
    """The p-value and finding for the correlations of u, and of its length, with θ's scores."""
    g = _standard(batches.split(np.dstack(list(hypers.values())))).mT
    with_directions = g @ some.u * _speed(some.rho)
    with_radius = g @ (radius - M) / np.sqrt(2 * M)
    cross = np.concatenate([with_directions, with_radius], axis=2) / batches.length
    # The test relies on u's variance under the null; the reported figure uses its actual one.
    series = _standard(np.concatenate([some.u, radius], axis=2))
    correlations = (g @ series).mean(axis=0) / batches.length
    k, m = np.unravel_index(abs(correlations).argmax(), correlations.shape)
    what = "distance from their mean" if m == len(some.rho) else "error in one direction"
    finding = (
        f"{spoken(quantity)} do not follow {list(hypers)[k]}: their whitened {what} has "
        f"correlation {correlations[k, m]:.2g} with it, not 0"
    )
    return batches.test(cross).p, finding


def _radius(u: np.ndarray) -> np.ndarray:
    """Each draw's squared length, (..., 1)."""
    return np.einsum("...m,...m->...", u, u)[..., None]


def _standard(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(axis=(0, 1))) / (x.std(axis=(0, 1)) + TINY)


def _speed(rho: np.ndarray) -> np.ndarray:
    """The weight that gives the mean of an AR(1) series the variance of independent draws'."""
    rho = np.maximum(rho, 0)
    return np.sqrt((1 - rho) / (1 + rho))
