"""Sums from which the whitened rows' products follow at any θ, under a noise with patterns.

A whitened row is a combination of the row and its predecessors, and all rows of a pattern take the
same combination. So the rows of a pattern, each beside its predecessors, can be replaced by the
triangle of their QR factorisation, whose size does not depend on how many they are.

Everything is kept in orthonormal columns Q, with [kept factors' columns, X, t] = Q S, so that a
Gram matrix squares only the condition number of the noise.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from plumbfit.design.series import History, Patterns
from plumbfit.design.stats import Rows, Stats
from plumbfit.inference.oracle.groups import FAINT, change_basis, orthonormal, rotate_rows
from plumbfit.inference.oracle.partition import Partition
from plumbfit.models.noise import Noise

MAX_CELLS = 2 * 10**8  # of any one array here: 1.6 GB


class Whitened(NamedTuple):
    """Products of the whitened columns, at each of T values of θ."""

    gram: np.ndarray  # (T, r, r) of Q
    by_level: np.ndarray | None  # (q, q + r, T, G) of the eliminated factor's Z with [Z Q]
    log_det: np.ndarray  # (T,) of the noise's covariance


@dataclass(frozen=True, eq=False)
class Cells:
    """For each level of the eliminated factor and each pattern in it, sums over those rows."""

    products: np.ndarray  # (cells, K, K, q, q + r): of Z at one place with [Z Q] at another
    pattern: np.ndarray  # (cells,)
    level: np.ndarray  # (cells,) in rising order
    levels: int
    patterns: int

    @classmethod
    def of(cls, history: History, Z: np.ndarray, Q: np.ndarray, codes: np.ndarray, G: int) -> Cells:
        """From each row's columns, and its level among G."""
        from scipy.sparse import csr_array

        p = len(history.patterns.rows)
        keys, cell = np.unique(codes * p + history.pattern, return_inverse=True)
        (n, K), q = history.before.shape, Z.shape[1]
        ZQ = np.hstack([Z, Q])
        products = np.empty(_held(len(keys), K, K, q, ZQ.shape[1]))
        for k, other, i in np.ndindex(K, K, q):
            entries = Z[history.before[:, k], i], (cell, history.before[:, other])
            products[:, k, other, i] = csr_array(entries, (len(keys), n)) @ ZQ
        return cls(products, keys % p, keys // p, G, p)

    @cached_property
    def matrix(self) -> Any:
        """The sparse map from each pattern's K × K multipliers to every level's products."""
        from scipy.sparse import csr_array

        cells, K, _, q, width = self.products.shape
        values = self.products.reshape(cells, K * K, q * width)
        cell, pair, entry = np.nonzero(values)
        places = entry * self.levels + self.level[cell], self.pattern[cell] * K * K + pair
        shape = q * width * self.levels, self.patterns * K * K
        return csr_array((values[cell, pair, entry], places), shape)

    def summed(self, pairs: np.ndarray) -> np.ndarray:
        """(q, q + r, T, G), from the products of each pattern's multipliers, (T, ...)."""
        sums = self.matrix @ pairs.reshape(len(pairs), -1).T
        return sums.reshape(*self.products.shape[3:], self.levels, -1).swapaxes(2, 3).copy()


@dataclass(frozen=True, eq=False)
class Pooled:
    """R rows that stand for all, each beside its predecessors."""

    S: np.ndarray  # (r, kept effects + M + 1)
    rows: np.ndarray  # (K, R, r)
    pattern: np.ndarray  # (R,)
    patterns: Patterns
    cells: Cells | None
    log_weight: float  # Σ log of the rows' precision weights

    @classmethod
    def of_rows(cls, parts: Partition, rows: Rows) -> Pooled:
        """From rows in memory."""
        assert rows.noise is not None
        history = rows.noise.history
        root = np.sqrt(rows.weight)[:, None]
        Q, S = np.linalg.qr(root * np.column_stack([kept_columns(parts, rows), rows.X, rows.net]))
        cells = None
        if parts.eliminated is not None:
            group = rows.groups[parts.eliminated]
            cells = Cells.of(history, root * group.Z, Q, group.codes, group.levels)
        return cls(S, *_pooled(history, Q), history.patterns, cells, parts.stats.log_weight)

    @classmethod
    def of_strata(cls, parts: Partition) -> Pooled:
        """From the sums for each combination of the sd's categories."""
        keys = sorted(parts.stats.strata)
        strata = [parts.stats.strata[key] for key in keys]
        cells = None
        if parts.eliminated is None:
            S, inverse = orthonormal(np.vstack([stratum.root for stratum in strata]))
            factors = [change_basis(stratum.root, S, inverse) for stratum in strata]
        else:
            S, factors, cells = _factor_grouped_strata(parts, strata)
        pattern = np.repeat(np.arange(len(keys)), [len(factor) for factor in factors])
        alone = np.ones((len(keys), 1), bool)
        counts = np.array([stratum.n for stratum in strata])
        patterns = Patterns(np.array(keys)[:, None], np.zeros(alone.shape), alone, counts)
        rows = np.vstack(factors)[None]
        return cls(S, rows, pattern, patterns, cells, parts.stats.log_weight)

    def multipliers(self, noise: Noise, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What whitens each pattern's rows, (T, p, K), and the noise's log determinant."""
        U, at, _, counts = patterns = self.patterns
        b, variance = noise.innovations(theta, patterns)
        sds = noise.unweighted_sd(theta, U.reshape(at.size, -1), at.ravel())
        sds = np.broadcast_to(sds, (len(theta), at.size)).reshape(b.shape)
        multipliers = b / sds / np.sqrt(variance)[..., None]
        return multipliers, -2 * np.log(multipliers[..., 0]) @ counts - self.log_weight

    def expected_deviance(self, noise: Noise, theta: np.ndarray, root: np.ndarray) -> np.ndarray:
        """(T,): the mean of −2 log p(t | w, θ), to a constant, for residuals Q · root · N(0, I)."""
        K = len(self.rows)
        residuals = (self.rows @ root).swapaxes(0, 1)
        products = np.zeros((len(self.patterns.rows), K, K))
        np.add.at(products, self.pattern, residuals @ residuals.mT)
        multipliers, log_det = self.multipliers(noise, theta)
        by_pattern = multipliers.swapaxes(0, 1)
        return log_det + np.sum((by_pattern @ products) * by_pattern, axis=(0, 2))

    def at(self, noise: Noise, theta: np.ndarray) -> Whitened:
        """Whiten the pooled rows, and multiply them."""
        multipliers, log_det = self.multipliers(noise, theta)
        # For each pooled row, one small product makes its whitened version at every θ.
        each = multipliers.swapaxes(0, 1)[self.pattern]
        if len(self.rows) == 1:
            white = each.swapaxes(0, 1) * self.rows
        else:
            white = (each @ self.rows.swapaxes(0, 1)).swapaxes(0, 1)
        by_level = None
        if self.cells:
            by_level = self.cells.summed(multipliers[..., None] * multipliers[:, :, None])
        return Whitened(white.mT @ white, by_level, log_det)

    @property
    def size(self) -> int:
        """How many numbers one θ needs."""
        K, R, r = self.rows.shape
        by_level = self.cells.matrix.shape[0] if self.cells else 0
        return R * r + len(self.patterns.rows) * K * K + 2 * by_level

    def seconds(self) -> float:
        """Roughly how long `at` takes."""
        K, R, r = self.rows.shape
        innovations = len(self.patterns.rows) * (30 if K <= 2 else 300 + 20 * K * K)
        by_level = self.cells.matrix.nnz + 6 * self.cells.matrix.shape[0] if self.cells else 0
        return 1e-9 * (innovations + R * r * (K + r / 20) + by_level)


@dataclass(frozen=True, eq=False)
class Tabulated:
    """The whitened products at a few values of θ: all that a fit saved without its rows keeps."""

    S: np.ndarray
    theta: np.ndarray
    values: Whitened

    def at(self, noise: Noise, theta: np.ndarray) -> Whitened:
        """Those at the value whose noise is nearest."""
        own = self.theta[:, noise.hypers]
        spread = own.std(axis=0)
        gaps = (theta[:, None, noise.hypers] - own) / np.where(spread > 0, spread, 1)
        nearest = np.sum(gaps**2, axis=2).argmin(axis=1)
        gram, by_level, log_det = self.values
        by_level = None if by_level is None else by_level[:, :, nearest]
        return Whitened(gram[nearest], by_level, log_det[nearest])

    @property
    def size(self) -> int:
        """How many numbers one θ needs."""
        by_level = self.values.by_level
        return self.theta.size + (0 if by_level is None else by_level[:, :, 0].size)

    def seconds(self) -> float:
        """No further θ can be afforded."""
        return np.inf


def kept_columns(parts: Partition, rows: Rows) -> np.ndarray:
    """(n, kept effects): the columns of the factors that are not eliminated."""
    _held(len(rows), parts.size + 1)
    columns = [rows.groups[f].matrix.toarray() for f in parts.kept]
    return np.hstack([np.zeros((len(rows), 0)), *columns])


def _held(*shape: int) -> tuple[int, ...]:
    """The shape, if an array of it is within the limit."""
    if np.prod(shape, dtype=float) > MAX_CELLS:
        raise ValueError(
            f"this noise would need {np.prod(shape, dtype=float):,.0f} cells in memory for these "
            f"rows and columns; the limit is {MAX_CELLS:,}"
        )
    return shape


def _pooled(history: History, Q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pooled rows (K, R, r), and the pattern of each. A rare pattern keeps its own rows."""
    K, r = history.before.shape[1], Q.shape[1]
    places = history.patterns.present.sum(axis=1)
    common = history.patterns.rows > places * r
    rare = np.flatnonzero(~common[history.pattern])
    _held(K, len(rare), r)
    pooled, patterns = [Q[history.before[rare]]], [history.pattern[rare]]
    members = np.split(np.argsort(history.pattern), np.cumsum(history.patterns.rows))
    for p in np.flatnonzero(common):
        _held(len(members[p]), places[p], r)
        beside = Q[history.before[members[p], : places[p]]].reshape(len(members[p]), -1)
        triangle = np.linalg.qr(beside, mode="r").reshape(-1, places[p], r)
        pooled.append(np.pad(triangle, ((0, 0), (0, K - places[p]), (0, 0))))
        patterns.append(np.full(len(triangle), p))
    return np.concatenate(pooled).swapaxes(0, 1).copy(), np.concatenate(patterns)


def _factor_grouped_strata(
    parts: Partition, strata: list[Stats]
) -> tuple[np.ndarray, list[np.ndarray], Cells]:
    """Return S, each stratum's R factor of Q, and the cells, where each pattern is a stratum.

    The solver subtracts the cells' products from the Gram matrix of Q. Both are computed from the
    same rows of Q, so the difference is positive definite however collinear the columns are.
    """
    assert parts.eliminated is not None
    G, q = parts.stats.shape[parts.eliminated]
    width = parts.kept_effects + parts.stats.root.shape[1]
    _held(G, len(strata), q, q + width)
    levels, Z, rows = [], [], []
    for stratum in strata:
        R, between, within = rotate_rows(replace(parts, stats=stratum))
        present = np.flatnonzero(R.any(axis=(0, 1)))
        between = between.reshape(q, G, width).swapaxes(0, 1)[present]
        levels.append(present)
        Z.append(R.transpose(2, 0, 1)[present])
        rows.append(np.vstack([between.reshape(-1, width), within]))
    S, inverse = orthonormal(np.vstack([np.linalg.qr(x, mode="r") for x in rows]), FAINT)

    factors, products = [], []
    for stratum_Z, stratum_rows in zip(Z, rows, strict=True):
        Q = change_basis(stratum_rows, S, inverse)
        between = Q[: len(stratum_Z) * q].reshape(-1, q, len(S))
        products.append(stratum_Z.mT @ np.concatenate([stratum_Z, between], axis=2))
        factors.append(np.linalg.qr(Q, mode="r"))
    level = np.concatenate(levels)
    pattern = np.repeat(np.arange(len(strata)), [len(present) for present in levels])
    order = np.argsort(level, kind="stable")
    by_cell = np.concatenate(products)[order, None, None]
    return S, factors, Cells(by_cell, pattern[order], level[order], G, len(strata))
