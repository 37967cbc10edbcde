"""Rows, and the mergeable sums that stand for them in every later step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
from scipy.linalg import lapack

from plumbfit.design.series import NoiseRows, distinct

# A Gram matrix squares the condition number. Below this bound it still leaves ten digits.
GRAM_CONDITION = 1e6
GRAM_WORK = 2e6  # for fewer operations than this, QR is quick enough
LEAST_ROWS_PER_COLUMN = 4  # in a chunk, so that merging its root is a small share of the work
MOST_SQUARED = 1e150  # float64 ends near 1e308, so larger entries' squares cannot be summed
BLOCKED_QR_FROM = 50_000  # entries; below this, NumPy's plain QR is quick enough
QR_PANEL = 16  # columns that LAPACK's blocked QR takes at once
MATCH_TOLERANCE = 1e-7  # between sums of the same rows; single precision rounds by about this

# Odd multipliers, from SplitMix64, that spread each bit of a value over its hash. Saved
# fingerprints depend on these three numbers.
HASH_FIRST = np.uint64(0x9E3779B97F4A7C15)
HASH_SHIFT = np.uint64(29)
HASH_SECOND = np.uint64(0xBF58476D1CE4E5B9)


@dataclass(frozen=True, eq=False)
class Grouping:
    """The rows of one grouping factor."""

    codes: np.ndarray  # (n,) each row's level
    Z: np.ndarray  # (n, q) the columns whose weights vary by level
    levels: int  # how many the factor has

    @property
    def matrix(self) -> Any:
        """Sparse (n, levels · q)."""
        from scipy.sparse import csr_array

        n, q = self.Z.shape
        columns = (self.codes[:, None] * q + np.arange(q)).ravel()
        return csr_array((self.Z.ravel(), columns, np.arange(n + 1) * q), (n, self.levels * q))


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of the data, as the columns of a design."""

    X: np.ndarray  # (n, M) working columns
    t: np.ndarray  # (n,) the target less the design's shift; zeros, for rows to predict
    weight: np.ndarray  # (n,) a row's variance is σ² / weight
    groups: tuple[Grouping, ...]
    response: np.ndarray  # (n,) the target's column, before any transformation
    offset: np.ndarray | None = None  # (n,) the known part of the curve
    noise: NoiseRows | None = None  # the columns of a noise that has any

    def __len__(self) -> int:
        return len(self.X)

    def __getitem__(self, rows: Any) -> Rows:
        groups = tuple(replace(g, codes=g.codes[rows], Z=g.Z[rows]) for g in self.groups)
        offset = None if self.offset is None else self.offset[rows]
        response = self.response[rows]
        noise = None if self.noise is None else self.noise[rows]
        return Rows(self.X[rows], self.t[rows], self.weight[rows], groups, response, offset, noise)

    @property
    def known(self) -> np.ndarray | float:
        """The offset, or zero."""
        return 0.0 if self.offset is None else self.offset

    @property
    def net(self) -> np.ndarray:
        """The target less the offset: what the weights have to explain."""
        return self.t if self.offset is None else self.t - self.offset

    @staticmethod
    def join(parts: Iterable[Rows]) -> Rows:
        """The parts' rows, one part after another."""
        parts = list(parts)
        first = parts[0]
        if len(parts) == 1:
            return first

        def joined(items: Iterable[Any], name: str) -> np.ndarray:
            return np.concatenate([getattr(item, name) for item in items])

        groups = tuple(
            Grouping(joined(same, "codes"), joined(same, "Z"), same[0].levels)
            for same in zip(*(part.groups for part in parts), strict=True)
        )
        return Rows(
            X=joined(parts, "X"),
            t=joined(parts, "t"),
            weight=joined(parts, "weight"),
            groups=groups,
            response=joined(parts, "response"),
            offset=None if first.offset is None else joined(parts, "offset"),
            noise=None if first.noise is None else NoiseRows.join([part.noise for part in parts]),
        )

    def weighted(self) -> tuple[np.ndarray, np.ndarray]:
        """X and the net target, times the root of each row's precision weight."""
        if (self.weight == 1).all():
            return self.X, self.net
        root = np.sqrt(self.weight)
        return self.X * root[:, None], self.net * root

    def widened(self, old: np.ndarray) -> Rows:
        """The rows with columns of zeros wherever the mask `old` is false, as `Stats.widened`."""
        X = np.zeros((len(self), len(old)))
        X[:, old] = self.X
        return replace(self, X=X)


@dataclass(frozen=True, eq=False)
class Stats:
    """Weighted sums over the rows of the working columns X, the target t and group columns Z."""

    n: int
    root: np.ndarray  # (at most M + 1, M + 1), with rootᵀ root = [X t]ᵀ [X t]
    weight: float  # Σ weight
    log_weight: float  # Σ log weight
    target: np.ndarray  # Σ t and Σ t², unweighted
    fingerprint: int  # of the response's values, in any order
    shape: tuple[tuple[int, int], ...] = ()  # levels and columns of each grouping factor
    ZZ: Any = None  # sparse (Q, Q)
    ZX: Any = None  # (Q, M + 1): Zᵀ [X t]
    # Where the noise's sd differs between categories: the sums for each row of the sd's columns.
    strata: dict[tuple[float, ...], Stats] = field(default_factory=dict)
    pairing: int = 0  # a fingerprint of the noise's columns, each row's beside its response

    @classmethod
    def of(cls, chunks: Callable[[], Iterable[Rows]], collinear: bool = False) -> Stats | None:
        """Sum chunks of rows, by their Gram matrix if that loses nothing and else by QR.

        `chunks` is called a second time if the Gram matrix proves too ill conditioned, which is
        not tried for columns that are known to be nearly `collinear`.
        """
        sums = None
        gram = None
        for rows in chunks():
            X, t = rows.weighted()
            n, M = X.shape
            part = cls._sums(rows)
            worth_a_gram = n > 2 * M and n * M * M > GRAM_WORK and not collinear
            if gram is not None or worth_a_gram:
                gram = _gram(X, t) if gram is None else gram + _gram(X, t)
            else:
                part = replace(part, root=_triangle(np.column_stack([X, t])))
            sums = part if sums is None else sums + part
        if sums is None or gram is None:
            return sums
        root = _cholesky(gram + sums.root.T @ sums.root)
        if root is None:
            roots = (_triangle(np.column_stack(rows.weighted())) for rows in chunks())
            root = reduce(lambda a, b: _triangle(np.vstack([a, b])), roots)
        return replace(sums, root=root)

    @classmethod
    def _sums(cls, rows: Rows) -> Stats:
        """Everything but the root."""
        root = np.zeros((0, rows.X.shape[1] + 1))
        weight = float(rows.weight.sum())
        log_weight = float(np.log(rows.weight).sum())
        t = rows.net
        target = np.array([t.sum(), t @ t])
        sums = cls(len(rows), root, weight, log_weight, target, fingerprint(rows.response))
        if noise := rows.noise:
            columns = rows.response, noise.series, noise.time, noise.side, *noise.U.T
            strata = _strata(rows, noise.U) if noise.by_strata else {}
            sums = replace(sums, strata=strata, pairing=fingerprint(*columns))
        if not rows.groups:
            return sums
        from scipy.sparse import hstack

        Z = hstack([group.matrix for group in rows.groups], format="csr")
        weighted = (Z * rows.weight[:, None]).T.tocsr()
        shape = tuple((group.levels, group.Z.shape[1]) for group in rows.groups)
        ZX = weighted @ np.column_stack([rows.X, t])
        return replace(sums, shape=shape, ZZ=weighted @ Z, ZX=ZX)

    def __add__(self, other: Stats) -> Stats:
        """The sums over both sets of rows. `other` may know further levels of each factor."""
        root = _triangle(np.vstack([self.root, other.root]))
        sums = replace(
            other,
            n=self.n + other.n,
            root=root,
            weight=self.weight + other.weight,
            log_weight=self.log_weight + other.log_weight,
            target=self.target + other.target,
            fingerprint=(self.fingerprint + other.fingerprint) % 2**64,
            strata=self._strata_with(other),
            pairing=(self.pairing + other.pairing) % 2**64,
        )
        if not self.shape:
            return sums
        from scipy.sparse import block_diag, eye_array

        # E puts each old level's columns in their places among the new.
        pairs = zip(self.shape, other.shape, strict=True)
        E = block_diag([eye_array(new * q, old * q) for (old, q), (new, _) in pairs], "csr")
        return replace(sums, ZZ=E @ self.ZZ @ E.T + other.ZZ, ZX=E @ self.ZX + other.ZX)

    def _strata_with(self, other: Stats) -> dict[tuple[float, ...], Stats]:
        """The strata of both. Each gains the levels that `other` knows, rows or none."""
        if not self.strata:
            return other.strata
        nothing = other.emptied()
        own = {key: sums + other.strata.get(key, nothing) for key, sums in self.strata.items()}
        return other.strata | own

    def matches(self, other: Stats) -> bool:
        """Whether both sum the same rows, in any order."""
        if (self.n, self.fingerprint, self.pairing) != (other.n, other.fingerprint, other.pairing):
            return False
        if self.shape != other.shape or self.root.shape[1] != other.root.shape[1]:
            return False
        squares = np.sum(self.root**2, axis=0)
        if not np.allclose(squares, np.sum(other.root**2, axis=0), atol=0):
            return False
        # Each column's product with the target, against the most that it could be.
        difference = self.root[:, -1] @ self.root - other.root[:, -1] @ other.root
        most = np.sqrt(squares * squares[-1])
        if not np.all(abs(difference) <= MATCH_TOLERANCE * most):
            return False
        if self.strata.keys() != other.strata.keys():
            return False
        if not all(sums.matches(other.strata[key]) for key, sums in self.strata.items()):
            return False
        if not self.shape:
            return True
        return bool(np.allclose(self.ZX, other.ZX, atol=MATCH_TOLERANCE * abs(self.ZX).max()))

    def widened(self, old: np.ndarray) -> Stats:
        """The sums with columns of zeros wherever the mask `old` is false."""

        def spread(sums: np.ndarray) -> np.ndarray:
            wide = np.zeros((len(sums), len(old) + 1))
            wide[:, np.append(old, True)] = sums
            return wide

        ZX = spread(self.ZX) if self.shape else None
        strata = {key: sums.widened(old) for key, sums in self.strata.items()}
        return replace(self, root=spread(self.root), ZX=ZX, strata=strata)

    def emptied(self) -> Stats:
        """The sums over no rows."""
        empty = Stats(
            n=0, root=self.root[:0], weight=0.0, log_weight=0.0, target=np.zeros(2), fingerprint=0
        )
        if not self.shape:
            return empty
        return replace(empty, shape=self.shape, ZZ=self.ZZ * 0, ZX=self.ZX * 0)

    def group_slice(self, factor: int) -> slice:
        """Where a factor's columns lie among the Q columns of Z."""
        ends = np.cumsum([0, *(levels * q for levels, q in self.shape)])
        return slice(ends[factor], ends[factor + 1])

    def level_grams(self, factor: int) -> np.ndarray:
        """(levels, q, q): ZᵀZ within each level of a factor."""
        levels, q = self.shape[factor]
        where = self.group_slice(factor)
        entries = self.ZZ[where, where].tocoo()
        grams = np.zeros((levels, q, q))
        grams[entries.row // q, entries.row % q, entries.col % q] = entries.data
        return grams


def _strata(rows: Rows, U: np.ndarray) -> dict[tuple[float, ...], Any]:
    """The sums over the rows that share each distinct row of U."""
    which, examples = distinct(U)
    plain = replace(rows, noise=None)
    return {
        tuple(U[example].tolist()): Stats.of([plain[which == k]].copy)
        for k, example in enumerate(examples)
    }


def fingerprint(*columns: np.ndarray) -> int:
    """A sum of the rows' hashes, in single precision, to survive a trip through a text file."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for values in columns:
        with np.errstate(over="ignore"):
            single = values.astype(np.float32) + np.float32(0)  # adding zero turns −0 into 0
        hashes += single.view(np.uint32)
        hashes *= HASH_FIRST
        hashes ^= hashes >> HASH_SHIFT
        hashes *= HASH_SECOND
    return int(hashes.sum())


def _gram(X: np.ndarray, t: np.ndarray) -> np.ndarray:
    """[X t]ᵀ [X t], without copying X. It may overflow."""
    with np.errstate(all="ignore"):
        Xt = (t @ X)[None]
        return np.block([[X.T @ X, Xt.T], [Xt, t @ t]])


def _triangle(A: np.ndarray) -> np.ndarray:
    """A root of AᵀA that is no taller than it is wide: the triangle of A's QR, or a short A."""
    sizes = np.maximum(A.max(axis=0, initial=0), -A.min(axis=0, initial=0))
    if not (sizes <= MOST_SQUARED).all():
        raise ValueError("a column of the design is not finite, or too large to square; rescale it")
    if len(A) <= A.shape[1]:
        return A
    if (A.size < BLOCKED_QR_FROM and sizes.all()) or not sizes.any():
        return np.linalg.qr(A, mode="r")
    used = np.flatnonzero(sizes)  # columns of zeros, as beyond a smooth's range, cost nothing
    packed = lapack.dgeqrt(min(QR_PANEL, len(used)), A[:, used], overwrite_a=True)[0]
    triangle = np.zeros((len(used), A.shape[1]))
    triangle[:, used] = np.triu(packed[: len(used)])
    return triangle


def _cholesky(gram: np.ndarray) -> np.ndarray | None:
    """The Gram matrix's root, or None where rounding in it would show."""
    if not np.isfinite(gram).all():
        return None
    used = np.flatnonzero(np.diag(gram))
    norms = np.sqrt(np.diag(gram)[used])
    unit = gram[np.ix_(used, used)] / norms / norms[:, None]
    spectrum = np.linalg.eigvalsh(unit)
    if not used.size or spectrum[0] * GRAM_CONDITION < spectrum[-1]:
        return None
    root = np.zeros((len(used), len(gram)))
    root[:, used] = np.linalg.cholesky(unit).T * norms
    return root
