"""Gaussian noise that is correlated within a series or a subject.

Taken in order of time, each row's noise is a regression on its predecessors' plus something new.
Those innovations are independent, so they whiten the rows, and their variances give the
determinant.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations
from math import isqrt
from typing import Any, Self

import numpy as np

from plumbfit.design.noise_design import NoiseDesign
from plumbfit.design.series import NoiseRows, Patterns
from plumbfit.design.stats import Rows
from plumbfit.models.declaring import Declarations
from plumbfit.models.names import correlations_name
from plumbfit.models.noise import Noise
from plumbfit.models.reading import Stated
from plumbfit.models.varying import Correlated, Varying

SPARSE_GAP = 4  # steps; with a longer median gap, the default prior is stated for that gap
FIRST_CORRELATION = 0.3  # at the median gap, where a search begins
MAX_BATCH_ELEMENTS = 2**22  # of the correlation matrices that are solved at once


class Serial(Noise):
    """A noise whose rows are correlated. A subclass gives `correlations`."""

    def correlations(self, theta: np.ndarray, at: np.ndarray) -> np.ndarray:
        """(..., p, K, K): between the places of each pattern, whose times are `at` (p, K)."""
        raise NotImplementedError

    def innovations(self, theta: np.ndarray, patterns: Patterns) -> tuple[np.ndarray, np.ndarray]:
        """The first row of the inverse correlation matrix holds both."""
        pattern_count, K = patterns.at.shape
        batch_size = max(MAX_BATCH_ELEMENTS // (pattern_count * K * K), 1)
        if theta.ndim == 2 and len(theta) > batch_size:
            starts = range(0, len(theta), batch_size)
            batches = [self.innovations(theta[i : i + batch_size], patterns) for i in starts]
            b, variance = map(np.concatenate, zip(*batches, strict=True))
            return b, variance
        both = patterns.present[:, :, None] & patterns.present[:, None]
        correlations = np.where(both, self.correlations(theta, patterns.at), np.eye(K))
        try:
            first = np.linalg.solve(correlations, np.eye(K, 1))[..., 0]
        except np.linalg.LinAlgError:  # some θ is so extreme that a correlation has rounded to one
            singular = ~(abs(np.linalg.det(correlations)) > 0)[..., None, None]
            first = np.linalg.solve(np.where(singular, np.nan, correlations), np.eye(K, 1))[..., 0]
        return first / first[..., :1], 1 / first[..., 0]

    def whiten(self, theta: np.ndarray, rows: Rows, values: np.ndarray) -> np.ndarray:
        """Each row's innovation, over its sd."""
        history = _columns(rows).history
        multipliers = self._multipliers(theta, rows)
        return sum(
            multipliers[..., k, None] * values[..., before, :]
            for k, before in enumerate(history.before.T)
        )

    def whitener(self, theta: np.ndarray, rows: Rows) -> Any:
        """`whiten` at one θ, as a sparse matrix."""
        from scipy.sparse import csr_array

        before = _columns(rows).history.before
        places = np.repeat(np.arange(len(rows)), before.shape[1]), before.ravel()
        return csr_array((self._multipliers(theta, rows).ravel(), places), (len(rows), len(rows)))

    def given_others(
        self, theta: np.ndarray, rows: Rows, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """What all the other rows' noise leaves unexplained of each row's (T, n), and its sd."""
        from scipy.sparse import csr_array

        multipliers = self._multipliers(theta, rows)
        before = _columns(rows).history.before
        white = np.sum(multipliers * noise[:, before], axis=2)
        places = np.arange(before.size), before.ravel()
        to_rows = csr_array((np.ones(before.size), places), (before.size, len(rows)))
        precision = (multipliers**2).reshape(len(theta), -1) @ to_rows
        pull = (multipliers * white[..., None]).reshape(len(theta), -1) @ to_rows
        return pull / precision, precision**-0.5

    def _multipliers(self, theta: np.ndarray, rows: Rows) -> np.ndarray:
        history = _columns(rows).history
        b, variance = self.innovations(theta, history.patterns)
        standard = (b / np.sqrt(variance[..., None]))[..., history.pattern, :]
        return standard / self.sd(theta, rows)[..., history.before]

    def own_variance(self, theta: np.ndarray, rows: Rows) -> np.ndarray:
        """That of each row's innovation."""
        history = _columns(rows).history
        _, share = self.innovations(theta, history.patterns)
        return self.variance(theta, rows) * share[..., history.pattern]

    def draw(self, theta: np.ndarray, rows: Rows, rng: np.random.Generator) -> np.ndarray:
        """Fresh noise, correlated within each series."""
        return self.sd(theta, rows) * self.draw_standardized(theta, _columns(rows), rng)

    def compute_draw_innovations(
        self, theta: np.ndarray, patterns: Patterns
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `innovations`, with a first axis of length one if all draws of θ share them."""
        own = theta[:, self.others]
        return self.innovations(theta[:1] if (own == own[0]).all() else theta, patterns)

    def draw_standardized(
        self, theta: np.ndarray, rows: NoiseRows, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw noise (T, n) with unit variance. Rows of one series at one time share a draw."""
        sequence = rows.sequence
        is_distinct = sequence.gaps > 0
        history = rows[sequence.rows[is_distinct]].recent_history
        distinct_index = np.empty(len(is_distinct), np.intp)
        distinct_index[sequence.rows] = np.cumsum(is_distinct) - 1

        b, variance = self.compute_draw_innovations(theta, history.patterns)
        b, sd = b.transpose(1, 2, 0), np.sqrt(variance.T)
        noise = rng.standard_normal((is_distinct.sum(), len(theta)))
        by_depth = np.argsort(history.depth, kind="stable")
        for now in np.split(by_depth, np.flatnonzero(np.diff(history.depth[by_depth])) + 1):
            pattern = history.pattern[now]
            expected = -np.sum(b[pattern, 1:] * noise[history.before[now, 1:]], axis=1)
            noise[now] = expected + sd[pattern] * noise[now]
        return noise[distinct_index].T


class Autoregressive(Serial):
    """A stationary autoregression. θ holds its partial autocorrelations; ρ is the first."""

    kind = "ar"

    @classmethod
    def build(cls, typical: float, declare: Declarations, design: NoiseDesign | None) -> Self:
        """By default each partial autocorrelation is uniform."""
        assert design is not None and design.clock is not None
        sigma = declare.sd("sigma", typical)
        if design.formula.order > 1:
            return cls(sigma, _declare_partials(design.formula.order, declare))
        clock = design.clock
        limits = (-1.0 if clock.grid else 0.0), 1.0
        if clock.usual_gap < SPARSE_GAP:
            prior, start = f"Uniform({limits[0]}, 1)", FIRST_CORRELATION
        else:  # the correlation over the median gap is uniform
            prior, start = (
                f"Beta({clock.usual_gap:.6g}, 1)",
                FIRST_CORRELATION ** (1 / clock.usual_gap),
            )
        return cls(sigma, (declare.number("rho", prior, start, limits),))

    @property
    def transformed(self) -> tuple[int, ...]:
        """The last coefficient is its own partial autocorrelation."""
        return (*super().transformed, *self.others[:-1])

    def as_written(self, theta: np.ndarray) -> np.ndarray:
        """With the autoregression's coefficients."""
        theta = super().as_written(theta).copy()
        theta[:, self.others] = np.transpose(durbin_levinson(list(theta[:, self.others].T))[0])
        return theta

    def from_written(self, written: np.ndarray) -> np.ndarray:
        """With the partial autocorrelations."""
        theta = super().from_written(written).copy()
        theta[:, self.others] = partials_of(theta[:, self.others])
        return theta

    def remarks(self) -> list[str]:
        """That the priors are not the coefficients' own."""
        own = ["has the priors of ar[k] on its partial autocorrelations"] if self.others[1:] else []
        return super().remarks() + own

    def innovations(self, theta: np.ndarray, patterns: Patterns) -> tuple[np.ndarray, np.ndarray]:
        """For the order one they are ε − r ε′ and 1 − r², where r = ρ^gap."""
        if len(self.others) > 1 or patterns.at.shape[1] != 2:
            return super().innovations(theta, patterns)
        r = _compute_autocorrelation(theta[..., self.others], abs(patterns.at[:, 1]))
        r = np.where(patterns.present[:, 1], r, 0)
        return np.stack([np.ones(r.shape), -r], axis=-1), 1 - r**2

    def correlations(self, theta: np.ndarray, at: np.ndarray) -> np.ndarray:
        """Beyond the order p, autocorrelations follow the autoregression's own recursion."""
        lags = abs(at[:, :, None] - at[:, None])
        if len(self.others) == 1:
            return _compute_autocorrelation(theta[..., self.others[0], None, None, None], lags)
        coefficients, first = durbin_levinson([theta[..., i] for i in self.others])
        p = len(coefficients)
        step = np.tile(np.eye(p, k=1), (*theta.shape[:-1], 1, 1))
        step[..., -1, :] = np.stack(coefficients[::-1], axis=-1)
        distinct, which = np.unique(lags.astype(np.int64), return_inverse=True)
        state = np.stack(np.broadcast_arrays(1.0, *first[:-1]), axis=-1)[..., None]
        values = []
        for gap in np.diff(distinct, prepend=0):
            state = np.linalg.matrix_power(step, gap) @ state
            values.append(state[..., 0, 0])
        return np.stack(values, axis=-1)[..., which.reshape(lags.shape)]

    def draw_standardized(
        self, theta: np.ndarray, rows: NoiseRows, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw noise (T, n) with unit variance, also between the steps of a grid.

        If ρ < 0 the process is not Markov there. It is A cos(πt) + B sin(πt), where A and B are
        independent processes with the parameter |ρ|.
        """
        draw = super().draw_standardized
        is_negative = theta[:, self.others[:1]] < 0
        if rows.grid or not is_negative.any() or not (rows.time % 1 > 0).any():
            return draw(theta, rows, rng)
        positive = theta.copy()
        positive[:, self.others] = abs(theta[:, self.others])
        angle = np.pi * rows.time * is_negative
        return np.cos(angle) * draw(positive, rows, rng) + np.sin(angle) * draw(positive, rows, rng)


def _compute_autocorrelation(rho: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Return the real part of ρ^lag, which is |ρ|^lag cos(π lag) if ρ < 0."""
    magnitude = abs(rho) ** lags
    return magnitude * np.where(rho < 0, np.cos(np.pi * lags), 1) if (rho < 0).any() else magnitude


def durbin_levinson(partials: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The coefficients, and the autocorrelations at lags 1 to p, of NumPy's or JAX's partials."""
    coefficients: list[Any] = []
    correlations: list[Any] = []
    variance = 1.0
    for partial in partials:
        expected = sum(a * r for a, r in zip(coefficients, correlations[::-1], strict=True))
        correlations.append(expected + partial * variance)
        pairs = zip(coefficients, coefficients[::-1], strict=True)
        coefficients = [*(a - partial * opposite for a, opposite in pairs), partial]
        variance = variance * (1 - partial**2)
    return coefficients, correlations


def partials_of(coefficients: np.ndarray) -> np.ndarray:
    """The inverse, for coefficients (points, p). They are stationary if all lie within ±1."""
    partials = coefficients.copy()
    for k in range(coefficients.shape[1] - 1, 0, -1):
        last, rest = partials[:, k, None], partials[:, :k]
        with np.errstate(all="ignore"):
            partials[:, :k] = (rest + last * rest[:, ::-1]) / (1 - last**2)
    return partials


def _declare_partials(order: int, declare: Declarations) -> tuple[int, ...]:
    """The user may fix every coefficient, and otherwise give a prior only to the last."""
    names = [f"ar[{k + 1}]" for k in range(order)]
    given: list[Stated | None] = [declare.take(name) for name in names]
    if all(isinstance(value, float) for value in given):
        given = partials_of(np.array([given], float))[0].tolist()
        if not (np.abs(np.array(given, float)) < 1).all():
            raise ValueError(
                f"the values of {', '.join(names)} are not those of a stationary noise"
            )
    elif any(value not in (None, "evidence", "flat") for value in given[:-1]):
        raise ValueError(
            f"to keep the noise stationary, give numbers for all of {', '.join(names)}, "
            f"or a prior for {names[-1]} alone"
        )
    for name, value in zip(names, given, strict=True):
        if value is not None:
            declare.give(name, value)
    starts = [FIRST_CORRELATION] + [0.0] * (order - 1)
    pairs = zip(names, starts, strict=True)
    return tuple(declare.number(name, "Uniform(-1, 1)", start) for name, start in pairs)


class Unstructured(Serial):
    """Any covariance between a subject's visits. σ is the first visit's sd.

    `others` holds the other sds and then the partial correlations; `labels` names the subjects'
    column and then the visits.
    """

    kind = "unstructured"

    @classmethod
    def build(cls, typical: float, declare: Declarations, design: NoiseDesign | None) -> Self:
        """A prior for sigma serves every visit that has none of its own."""
        assert design is not None and design.visits is not None
        subject, visits = ":".join(design.formula.series), design.visits.text
        shared = declare.take("sigma")
        sds = []
        for visit in visits:
            if shared is not None:
                declare.give(f"sigma[{visit}]", shared)
            sds.append(declare.sd(f"sigma[{visit}]", typical))
        pairs = list(combinations(range(len(visits)), 2))
        names = [correlations_name([visits[i], visits[j]], subject) for i, j in pairs]
        whole = correlations_name(visits, subject)
        correlations = declare.correlations(names, [i for i, _ in pairs], whole)
        return cls(sds[0], (*sds[1:], *correlations), (subject, *visits))

    @property
    def scales(self) -> tuple[int, ...]:
        """Each visit's sd."""
        return (self.sigma, *self.others[: visit_count(self.others) - 1])

    @cached_property
    def covariances(self) -> tuple[Varying, ...]:
        """The visits, as if each were an effect of its subject."""
        subject, *visits = self.labels
        same = np.eye(len(visits))
        together = Correlated(tuple(range(len(visits))), self.others[len(visits) - 1 :])
        return (Varying(subject, visits, same, same, np.array(self.scales), (together,)),)

    def unweighted_sd(self, theta: np.ndarray, U: np.ndarray, at: np.ndarray) -> np.ndarray:
        """Each row's visit's."""
        sds = theta[..., np.array(self.scales)[np.nan_to_num(at).astype(int)]]
        return np.where(np.isnan(at), np.nan, sds)

    def correlations(self, theta: np.ndarray, at: np.ndarray) -> np.ndarray:
        """From the partial correlations."""
        points = theta.reshape(-1, theta.shape[-1]).copy()
        points[:, self.scales] = 1
        root = self.covariances[0].root(points)
        matrix = (root @ root.mT).reshape(*theta.shape[:-1], *root.shape[1:])
        visits = at.astype(int)
        return matrix[..., visits[:, :, None], visits[:, None]]


def visit_count(others: Sequence[int]) -> int:
    """V, from the V (V + 1) / 2 − 1 hyperparameters that an unstructured noise has beyond σ."""
    return isqrt(2 * (len(others) + 1))


def _columns(rows: Rows) -> NoiseRows:
    assert rows.noise is not None
    return rows.noise
