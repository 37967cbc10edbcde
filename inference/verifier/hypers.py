"""Tests of the free hyperparameters against their exact marginals.

Each one's exact distribution function F must turn its draws into standard normal scores
g = Φ⁻¹(F(draw)), with the exact correlations between them.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from plumbfit.inference.oracle.chains import flat
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.verifier.diagnostics import autocorrelation_time
from plumbfit.inference.verifier.montecarlo import Batches, proportion, rank_time
from plumbfit.inference.verifier.verdict import HYPERS, SIZES, Check, judged, misscaled, too_few

TAILS = np.array([0.005, 0.02, 0.1])  # the shares of the draws that are counted on each side
MOST_PAIRED = 64  # correlations are tested among so many hyperparameters
FAR = 2.0  # normal scores whose mean is beyond this say nothing of shape
PROBES = 8  # points of θ, enough to see whether an axis of the quadrature is a reported value
LEAST_TAIL = 1e-7  # the smallest tail probability for which the quadrature is trusted


class Marginals:
    """The exact marginal of each free hyperparameter: `tables` of values and their probabilities.

    Importance sampling gives those of the values that a fit reports. Quadrature gives those along
    its axes, which for correlated group terms belong to centred columns, and are named so.
    """

    def __init__(self, oracle: Oracle) -> None:
        self.points = oracle.points
        self.spec = oracle.route.spec
        self.names = [self.spec.hypers[i].name for i in self.spec.free]
        self.tables: list[tuple[np.ndarray, np.ndarray]] = []
        if self.points.cdfs is None:
            for values in self.values(self.points.theta).T:
                order = values.argsort()
                mass = self.points.weight[order]
                self.tables.append((values[order], mass.cumsum() - mass / 2))
            return
        probes = self.points.theta[:: len(self.points.theta) // PROBES + 1]
        reported = self.spec.report(probes)
        for k, (i, (eta, cdf)) in enumerate(zip(self.spec.free, self.points.cdfs, strict=True)):
            hyper = self.spec.hypers[i]
            self.tables.append((hyper.stated(hyper.value(eta)), cdf))
            if not np.allclose(reported[self.names[k]], hyper.stated(probes[:, i]), 1e-6, atol=0):
                partial = i in self.spec.noise.others
                self.names[k] += " as a partial correlation" if partial else " of the centred terms"

    def values(self, theta: np.ndarray) -> np.ndarray:
        """The d quantities that have tables, (..., d), from θ (..., hyperparameters)."""
        if self.points.cdfs is not None:
            stated = [self.spec.hypers[i].stated(theta[..., i]) for i in self.spec.free]
            return np.stack(stated, axis=-1)
        reported = self.spec.report(theta.reshape(-1, theta.shape[-1]))
        return np.stack([reported[name].reshape(theta.shape[:-1]) for name in self.names], axis=-1)

    def scores(self, theta: np.ndarray) -> np.ndarray:
        """Those quantities' normal scores, (..., d), kept within the tails that are known."""
        values = self.values(theta)
        columns = [np.interp(values[..., k], *table) for k, table in enumerate(self.tables)]
        least = max(LEAST_TAIL, 0.25 / self.points.effective)
        return special.ndtri(np.stack(columns, axis=-1).clip(least, 1 - least))


def check_hypers(
    exact: Marginals, theta: np.ndarray, scores: np.ndarray
) -> tuple[list[Check], list[str]]:
    """The checks of θ (chain, draw, hyperparameter), and what they could have missed."""
    values = exact.values(theta)
    # Times come from the draws' own ranks, which vary even where every score is off the scale.
    times = rank_time(values)
    # The oracle's own variance, doubled since its worth is an estimate.
    reference = 2 / exact.points.effective
    count = len(exact.names)
    location_size = SIZES["hyper location"] / count
    shape_size = SIZES["hyper other"] / count

    checks = []
    missed = []
    for k, name in enumerate(exact.names):
        g = scores[..., k : k + 1]
        shift = g.mean()
        finding = _misplaced(name, shift, values[..., k], exact.tables[k])
        batches = Batches.of(g.shape, times[k])
        if batches is None:
            checks.append(too_few("location", name, 2 * special.ndtr(-abs(shift)), finding))
            continue
        location = batches.test(batches.split(g).mean(axis=1), extra=reference)
        checks.append(judged("location", name, location.p, location_size, finding))
        missed.append(location.detectable(location_size))
        if abs(shift) > FAR:
            continue
        centred = g - shift if checks[-1].status == "fail" else g
        squares = batches.split(centred**2).mean(axis=1)
        scale = batches.test_variance(squares, least=2, extra=2 * reference)
        checks.append(judged("scale", name, scale.p, shape_size, misscaled(name, g.std())))
        checks.append(_tails(name, g, times[k], reference, shape_size))

    batches = Batches.of(scores.shape, times.max())
    if count > 1 and batches and all(check.status == "pass" for check in checks):
        checks.append(_correlations(exact, scores[..., :MOST_PAIRED], batches, reference))
    power = [f"{max(missed):.2g} sd in a hyperparameter"] if len(missed) == count else []
    return checks, power


def _misplaced(
    name: str, shift: float, draws: np.ndarray, table: tuple[np.ndarray, np.ndarray]
) -> str:
    """In words, how far the draws are from the exact marginal."""
    grid, cdf = table
    bound = "at least " if abs(shift) > FAR else ""
    side = "high" if shift > 0 else "low"
    return (
        f"{name} is {bound}{abs(shift):.2g} sd too {side}: "
        f"its median is {np.median(draws):.4g}, not {np.interp(0.5, cdf, grid):.4g}"
    )


def _tails(name: str, g: np.ndarray, time: float, reference: float, size: float) -> Check:
    """Whether each tail holds its share of the draws. A funnel's missing neck shows here."""
    cuts = special.ndtri(TAILS)
    beyond = np.concatenate([g < cuts, g > -cuts], axis=2).astype(float)
    expected = np.tile(TAILS, 2)
    found = beyond.mean(axis=(0, 1))
    times = np.where(found > 0, autocorrelation_time(beyond), 1)
    times = np.maximum(times, max(time, 1))
    worth = 1 / (times / g.size + reference)
    p = [proportion(*tail) for tail in zip(found, worth, expected, strict=True)]

    k = int(np.argmin(p))
    how = "often" if found[k] > expected[k] else "seldom"
    side = "low" if k < len(TAILS) else "high"
    finding = (
        f"{name} is too {how} {side}: {found[k]:.2%} of its draws lie in a tail that "
        f"should hold {expected[k]:.1%}"
    )
    return judged("tails", name, min(p[k] * len(p), 1), size, finding)


def _correlations(exact: Marginals, g: np.ndarray, batches: Batches, reference: float) -> Check:
    """Whether the scores g (chain, draw, d) have the exact posterior's correlations."""
    d = g.shape[2]
    pairs = np.triu_indices(d, 1)
    at_points = exact.scores(exact.points.theta)[:, :d]
    right = at_points.T * exact.points.weight @ at_points
    batched = batches.split(g)
    errors = (batched.mT @ batched / batches.length - right)[:, *pairs]
    oracle_variance = float(np.sum(1 + right[pairs] ** 2)) * reference
    p = batches.test(errors, extra=oracle_variance).p

    worst = abs(errors.mean(axis=0)).argmax()
    i, j = pairs[0][worst], pairs[1][worst]
    finding = (
        f"the rank correlation of {exact.names[i]} and {exact.names[j]} is "
        f"{np.corrcoef(flat(g)[:, [i, j]].T)[0, 1]:.2f}, not {right[i, j]:.2f}"
    )
    return judged("covariance", HYPERS, p, SIZES["other"], finding)
