"""The coordinates in which NUTS moves: those in which the exact posterior is nearly N(0, I).

A chart comes from the oracle, but NUTS allows for its Jacobian, so it changes how fast the chains
mix and never the distribution that they sample.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import nnls
from scipy.special import ndtri

from plumbfit.inference.oracle.exact import Oracle

POINTS_PER_AXIS = 10  # effective ones, below which the peak's curvature is the better guide
WARPED_FROM = 200  # effective points for each axis; fewer say too little of its tails
STEADIER = 0.9  # the most that a sum's log may vary, against σ's, for the sum to take σ's place
LEAST_SLOPE = 0.3  # of a warp, in sds for each of a standard normal's
LEAST_TAIL = 1e-5
BRISK, GENTLE, GENTLEST = 0.8, 0.95, 0.995  # target acceptance rates
LEAST_DEPTH, DEPTH = 5, 10  # the range of the limit on a trajectory's doublings
SKEWED = 0.5  # a third moment of η, over its variance, beyond which NUTS needs short steps


class Shear(NamedTuple):
    """From each sd's log ratio to σ, and the log of a weighted sum of their squares, back to η.

    Where the data fix a sum of variances better than its parts, the posterior of their logs is a
    bent ridge. These coordinates straighten it. The sum stands in σ's place.
    """

    stretch: Any  # (d,) η for each unit of log sd; zero for the hyperparameters that are left alone
    is_sigma: Any  # (d,) ones and zeros
    log_share: Any  # (d,) each variance's weight in the sum

    def undone(self, x: Any) -> Any:
        """η."""
        sheared = self.stretch != 0
        ratios = jnp.where(sheared, x * (1 - self.is_sigma), 0)
        log_sum = jnp.log(jnp.sum(jnp.exp(2 * ratios + self.log_share)))
        log_sigma = jnp.sum(x * self.is_sigma) - log_sum / 2
        return jnp.where(sheared, self.stretch * (ratios + log_sigma), x)


class Warp(NamedTuple):
    """A rising map along each axis, from a standard normal z to something skewed or long-tailed.

    With z = p − m split smoothly into positive parts, it is a weighted sum of p, p², −m and −m².
    A square gives an exponential tail, as the log of an sd that may be zero has.
    """

    shift: Any  # (d,)
    weights: Any  # (4, d), none negative

    @staticmethod
    def parts(z: Any) -> list[Any]:
        """The four functions of z."""
        length = (1 + z**2) ** 0.5
        p, m = (length + z) / 2, (length - z) / 2
        return [p, p**2, -m, -(m**2)]

    def __call__(self, z: Any) -> tuple[Any, Any]:
        """The image of z, and the log of the Jacobian."""
        a, b, c, d = (w * part for w, part in zip(self.weights, self.parts(z), strict=True))
        slope = (a + 2 * b - c - 2 * d) * (1 + z**2) ** -0.5
        return self.shift + a + b + c + d, jnp.sum(jnp.log(slope))

    @classmethod
    def none(cls, d: int) -> Warp:
        """The identity."""
        return cls(np.zeros(d), np.outer([1.0, 0, 1, 0], np.ones(d)))

    @classmethod
    def fitted(cls, y: np.ndarray, weight: np.ndarray) -> Warp:
        """By least squares, from the normal scores of each column of weighted points (n, d)."""
        shifts, weights = [], []
        for column in y.T:
            order = column.argsort()
            mass, values = weight[order], column[order]
            z = ndtri((mass.cumsum() - mass / 2).clip(LEAST_TAIL, 1 - LEAST_TAIL))
            parts = np.column_stack(cls.parts(z))
            least = np.array([LEAST_SLOPE, 0, LEAST_SLOPE, 0])
            centred = np.sqrt(mass)[:, None] * (parts - mass @ parts)
            weights.append(least + nnls(centred, np.sqrt(mass) * values - centred @ least)[0])
            shifts.append(mass @ (values - parts @ weights[-1]))
        return cls(np.array(shifts), np.transpose(weights))


class Chart(NamedTuple):
    """A warp, an affine map and then perhaps a shear, of the leading part of NUTS's vector."""

    warp: Warp
    centre: Any
    root: Any
    shear: Shear | None = None

    def sites(self, position: Any) -> tuple[Any, Any]:
        """The sites' unconstrained values end to end, and the log Jacobian less a constant."""
        size, d = len(self.centre), len(self.warp.shift)
        warped, log_jacobian = self.warp(position[:d])
        x = self.centre + jnp.sum(self.root * jnp.append(warped, position[d:size]), axis=1)
        if self.shear is not None:
            x = jnp.concatenate([self.shear.undone(x[:d]), x[d:]])
        return jnp.concatenate([x, position[size:]]), log_jacobian

    def extended(self, centre: np.ndarray, root: np.ndarray) -> Chart:
        """The chart of some further sites as well."""
        return self._replace(
            centre=np.append(self.centre, centre), root=block_diag(self.root, root)
        )


class Attempt(NamedTuple):
    """One way to run NUTS."""

    chart: Any
    acceptance: float
    depth: int = DEPTH

    def within_a_lap(self, size: int) -> Attempt:
        """The same, with trajectories of about one lap of a standard normal of this size.

        There every coordinate comes round together, and at some step sizes NUTS misses the U-turn
        lap after lap. Steps of ε give the energy an error whose sd is ε² √size / 4, and so the
        acceptance rate 2 Φ(−sd / 2) (Beskos et al. 2013).
        """
        step = np.sqrt(8 * ndtri(1 - self.acceptance / 2) / np.sqrt(size))
        depth = np.ceil(np.log2(2 * np.pi / step))
        return self._replace(depth=int(np.clip(depth, LEAST_DEPTH, DEPTH)))


def attempts_on(chart: Any, gently: bool) -> list[Attempt]:
    """Each with shorter steps than the last."""
    rates = (GENTLE, GENTLEST) if gently else (BRISK, GENTLE, GENTLEST)
    return [Attempt(chart, rate) for rate in rates]


class Charted(NamedTuple):
    """A chart of the hyperparameters with no warp, and what the oracle knows of their shape."""

    chart: Chart
    skewed: bool
    points: np.ndarray | None = None  # the oracle's, on that chart, if enough to fit a warp to
    weight: Any = None

    def attempts(self) -> list[Attempt]:
        """Those to make. A warp can sharpen a bend in a tail, so only the first has one."""
        if self.points is None:
            return attempts_on(self.chart, gently=self.skewed)
        warped = self.chart._replace(warp=Warp.fitted(self.points, self.weight))
        first = Attempt(warped, GENTLE if self.skewed else BRISK)
        return [first, *attempts_on(self.chart, gently=True)]


def of_hypers(oracle: Oracle, order: list[int]) -> Charted:
    """The chart of the free hyperparameters, in this order."""
    spec, points = oracle.route.spec, oracle.points
    units = np.array([spec.hypers[i].unit for i in order])
    if not order or points.effective < POINTS_PER_AXIS * len(order):
        rows = [spec.free.index(i) for i in order]
        centre, root = oracle.peak.eta[rows], oracle.peak.root[rows]
        chart = Chart(Warp.none(len(order)), units * centre, units[:, None] * root)
        may_be_skewed = set(order) if oracle.route.gaussian else set(order) - set(spec.noise.hypers)
        return Charted(chart, bool(may_be_skewed) and not oracle.route.heavy)

    x, shear = _sheared(oracle, order)
    centre = points.weight @ x
    cov = (x - centre).T * points.weight @ (x - centre)
    skewed = bool(np.any(abs(points.weight @ (x - centre) ** 3) > SKEWED * np.diag(cov)))
    root = np.linalg.cholesky(cov)
    chart = Chart(Warp.none(len(order)), units * centre, units[:, None] * root, shear)
    if points.effective < WARPED_FROM * len(order):
        return Charted(chart, skewed)
    return Charted(chart, skewed, np.linalg.solve(root, (x - centre).T).T, points.weight)


def _sheared(oracle: Oracle, order: list[int]) -> tuple[np.ndarray, Shear | None]:
    """The oracle's points in sheared coordinates, if σ and some other sd are free; else in η."""
    spec, points = oracle.route.spec, oracle.points
    x = spec.eta(points.theta, order)
    hypers = [spec.hypers[i] for i in order]
    stretch = np.array([h.stretch if h.is_scale and not h.support[0] else 0 for h in hypers], float)
    is_sigma = np.equal(order, spec.noise.sigma)
    scales = stretch != 0
    if not (is_sigma & scales).any() or scales.sum() < 2:
        return x, None
    logs = x[:, scales] / stretch[scales]
    variances = np.exp(2 * logs)
    share = np.full(len(order), 1e-300)
    steadiest = _steadiest_sum(variances, points.weight)
    candidates = np.log(variances @ np.transpose([steadiest, is_sigma[scales]]))
    of_sum, of_sigma = points.weight @ (candidates - points.weight @ candidates) ** 2
    # A sum that is hardly steadier than σ alone would only bend the posterior's tails.
    share[scales] += steadiest if of_sum < STEADIER * of_sigma else is_sigma[scales]
    x[:, scales] = logs - logs[:, is_sigma[scales]]
    x[:, is_sigma] = np.log(variances @ share[scales])[:, None] / 2
    return x, Shear(stretch, is_sigma.astype(float), np.log(share))


def _steadiest_sum(variances: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Non-negative shares that keep the sum of the variances (points, k) most nearly constant."""
    typical = weight @ variances
    root = np.sqrt(weight)
    A = root[:, None] * variances / typical
    kept = np.ones(len(typical), bool)
    while True:  # drop the most negative share until none is
        share = np.where(kept, np.linalg.lstsq(np.where(kept, A, 0), root)[0], 0)
        if share.min() >= 0:
            return share / typical
        kept[share.argmin()] = False
