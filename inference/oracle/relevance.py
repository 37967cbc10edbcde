"""Maximise the evidence over ard's many sds, which have closed forms one at a time.

With C the rows' covariance, and Φ the columns, write S = Φᵀ C⁻¹ Φ and Q = Φᵀ C⁻¹ t. The best change
in one column's variance is (Q[j]² − S[j, j]) / S[j, j]², or else to zero (Tipping and Faul 2003),
and it changes S and Q by rank one. So a sweep over the columns needs no factorisation.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plumbfit.inference.oracle import triangles
from plumbfit.inference.oracle.climbing import CONVERGED, NEWTON_UP_TO
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.oracle.optimise import Optimum, maximise
from plumbfit.inference.oracle.query import Query
from plumbfit.inference.oracle.route import Route
from plumbfit.models.blocks import Ard
from plumbfit.models.spec import Spec

MOST_ROUNDS = 30  # of tuning ard's sds and the other hyperparameters in turn
MOST_SWEEPS = 2000
SETTLED = 1e-7  # nats; a sweep that gains less is the last
GENTLE_STEPS = 8  # that move all the variances at once, so that the first columns have no advantage
LEAST_SHARE = 1e-3  # of a coordinate that the rows fix; those steps prune one with less
PANEL = 32  # rank-one changes that are gathered into one product
LEAST_LEFT = 1e-7  # of the misfit; with less, rounding shows, and the general search must serve
LEAST_NOISE = 1e-9  # of its first variance; with less, the rows are being fitted exactly


def own_scales(spec: Spec) -> list[tuple[int, int]]:
    """The coordinate and the place in θ of each sd that this search would tune.

    There are none if the general search can take so few, or if any hyperparameter has a prior.
    """
    blocks = [b for b in spec.blocks if isinstance(b, Ard) and b.originals is None]
    is_tuned = set(spec.tuned)
    every = (pair for b in blocks for pair in zip(b.columns, b.hypers, strict=True))
    pairs = [(j, i) for j, i in every if i in is_tuned]
    return pairs if len(pairs) > NEWTON_UP_TO and not spec.free else []


def tuned(route: Route) -> Optimum:
    """The θ of greatest evidence, where no hyperparameter has a prior."""
    spec = route.spec
    pairs = own_scales(spec)
    if not pairs or not route.stats.n:
        return maximise(Objective.of(route, spec.tuned))
    is_tuned = set(spec.tuned)
    columns, own = np.transpose(pairs)
    others = sorted(is_tuned - set(own.tolist()))
    # One factor for all the sds has a closed form too, if none is fixed. That leaves nothing for a
    # second round, unless the noise or the priors have more to them.
    scales = [i for i in others if spec.hypers[i].is_scale]
    can_scale = all(i in is_tuned for i, hyper in enumerate(spec.hypers) if hyper.is_scale)
    has_own_priors = spec.with_role("user's").size > 0
    one_round = not others or (can_scale and others == [spec.noise.sigma] and not has_own_priors)

    theta = spec.start
    theta[own] /= np.sqrt(len(own))
    value = -np.inf
    for turn in range(MOST_ROUNDS):
        information = _Information.of(route, theta, columns, own, can_scale and not turn)
        variances = information.gently() if not turn else theta[own] ** 2
        variances, misfit = information.ascended(variances)
        if misfit < LEAST_LEFT * information.gram[-1, -1] and len(own) < route.stats.n:
            return maximise(Objective.of(route, spec.tuned))
        scale = information.scale(misfit)
        theta[own] = np.sqrt(variances * scale)
        theta[scales] *= np.sqrt(scale)
        optimum = maximise(Objective(route, others, theta), start=spec.eta(theta, others))
        theta = optimum.theta
        before, value = value, route.evaluate(theta[None])[0]
        converged = one_round or value < before + CONVERGED
        if converged:
            break
    pruned = [spec.hypers[i].name for i in own if not theta[i]]
    return Optimum(theta, bool(converged and optimum.converged), (*optimum.boundary, *pruned))


@dataclass(frozen=True, eq=False)
class _Information:
    """What the rows say of some coordinates, with everything else integrated out."""

    gram: np.ndarray  # [Φ t]ᵀ C⁻¹ [Φ t], for the C in which those coordinates are zero
    first: np.ndarray  # the variances to begin from
    dof: float | None  # what is left of the rows to measure C's scale, if that is to be tuned

    @classmethod
    def of(
        cls, route: Route, theta: np.ndarray, columns: np.ndarray, own: np.ndarray, can_scale: bool
    ) -> _Information:
        """From the posterior at θ, less a prior under which no coordinate is pruned."""
        spec = route.spec
        theta = theta.copy()
        theta[own] = sds = spec.start[own] / np.sqrt(len(own))
        given = route.at(theta[None])
        standard = np.eye(len(spec.names))[columns] / sds[:, None]
        [mean], [root] = given.joint(route.split(Query(np.zeros(len(own)), standard)))
        precision = np.linalg.inv(root @ root.T)
        pull = precision @ mean
        misfit = given.misfit + mean @ pull
        gram = np.block([[precision - np.eye(len(own)), pull[:, None]], [pull, misfit]])
        units = np.append(sds, 1)
        wide = sum(len(block.columns) for block in spec.blocks if block.role in ("mean", "vague"))
        dof = max(route.stats.n - wide, 1) if can_scale else None
        return cls(gram / units / units[:, None], sds**2, dof)

    def scale(self, misfit: float) -> float:
        """The best factor for all the variances."""
        return max(misfit / self.dof, LEAST_NOISE) if self.dof else 1.0

    def _whitener(self, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The columns in use, and W such that WᵀW is their coordinates' posterior covariance."""
        used = np.flatnonzero(variances)
        sds = np.sqrt(variances[used])
        K = np.eye(len(used)) + self.gram[np.ix_(used, used)] * sds * sds[:, None]
        return used, triangles.invert(triangles.cholesky(K[None]).mT.copy())[0].T * sds

    def gently(self) -> np.ndarray:
        """A few of MacKay's steps: each variance becomes its squared mean over its share of fit."""
        variances = self.first
        for _ in range(GENTLE_STEPS):
            used, W = self._whitener(variances)
            white = W @ self.gram[used, -1]
            shares = 1 - np.sum(W**2, axis=0) / variances[used]
            squares = (white @ W) ** 2 / self.scale(self.gram[-1, -1] - white @ white)
            variances = np.zeros(len(variances))
            variances[used] = np.where(
                shares > LEAST_SHARE, squares / np.maximum(shares, LEAST_SHARE), 0
            )
        return variances

    def ascended(self, variances: np.ndarray) -> tuple[np.ndarray, float]:
        """The variances at the nearest peak, and the misfit there."""
        variances = variances.copy()
        for _ in range(MOST_SWEEPS):
            used, W = self._whitener(variances)
            explained = W @ self.gram[used]
            diagonal = np.diag(self.gram) - np.sum(explained**2, axis=0)
            Q = self.gram[-1] - explained[:, -1] @ explained
            scale = self.scale(Q[-1])
            wanted = (Q[:-1] ** 2 > scale * diagonal[:-1]) & (diagonal[:-1] > 0)
            working = np.append(np.flatnonzero(wanted | (variances > 0)), -1)
            part = explained[:, working]
            S = self.gram[np.ix_(working, working)] - part.T @ part
            variances[working[:-1]], gain = self._swept(S, variances[working[:-1]])
            if not gain > SETTLED or scale == LEAST_NOISE:
                break
        return variances, float(Q[-1])

    def _swept(self, S: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, float]:
        """Give each variance in turn its best value. S has Q and the misfit in its last row."""
        gain = 0.0
        scale = self.scale(S[-1, -1])
        for start in range(0, len(variances), PANEL):
            rest = S[start:, start:]
            panel = min(PANEL, len(variances) - start)
            rows, factors = np.zeros((panel, len(rest))), np.zeros(panel)
            for j in range(panel):
                rows[j] = rest[j] - (factors * rows[:, j]) @ rows
                s, squared = rows[j, j], rows[j, -1] ** 2 / scale
                change = max((squared - s) / s**2, -variances[start + j]) if s > 0 else 0.0
                if (growth := 1 + change * s) > 0:
                    variances[start + j] += change
                    factors[j] = change / growth
                    gain += (factors[j] * squared - np.log(growth)) / 2
            rest -= rows.T * factors @ rows
        return variances, gain
