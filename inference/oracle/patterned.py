"""The patterned route, for Gaussian noise that is unequal or correlated.

`pooling` gives the whitened columns' products at each θ. A factor whose levels' noises are
independent of each other is then eliminated level by level, and the other factors stay in c. With
A and B a level's products of Z with Z and with Q, and L Lᵀ = K = I + Λᵀ A Λ, its effects take
Bᵀ Λ K⁻¹ Λᵀ B from the Gram matrix of Q.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from plumbfit.design.series_index import SavedTimes, SeriesIndex
from plumbfit.design.stats import Rows, Stats
from plumbfit.inference.oracle import groups, triangles
from plumbfit.inference.oracle.conditional import Conditional, Factored
from plumbfit.inference.oracle.partition import Partition
from plumbfit.inference.oracle.pooling import Pooled, Tabulated, Whitened
from plumbfit.inference.oracle.query import Query, Split
from plumbfit.inference.oracle.route import CELLS, Route
from plumbfit.models.spec import Spec

MAX_KEPT = 1000  # effects of the factors that are not eliminated
MIN_RELATIVE_PIVOT = 1e-13  # of its diagonal entry; a smaller squared pivot has under three digits
LEAST_SQUARE = 1e-200  # stands in for a target's squares that are exactly zero


@dataclass(frozen=True, eq=False, kw_only=True)
class Patterned(Route):
    """Pooled rows, and the last rows of each series."""

    sums: Any  # Pooled or, for a fit that was saved without its rows, Tabulated
    ends: Rows | None = None  # on which forecasts depend, in order of series and time
    saved_times: SavedTimes | None = None  # under correlated noise, if it has no `rows`

    @classmethod
    def of(cls, spec: Spec, stats: Stats, rows: Rows | None) -> Patterned:
        """The route for these rows or, without them, for the strata of the sums."""
        if rows is None:
            parts = partition(spec, stats)
            return cls(**parts.fields(), sums=Pooled.of_strata(parts))
        assert rows.noise is not None
        before = rows.noise.history.before
        nested = [f for f, g in enumerate(rows.groups) if (g.codes == g.codes[before].T).all()]
        parts = partition(spec, stats, nested)
        ends = rows[rows.noise.ends] if rows.noise.order > 0 else None
        return cls(**parts.fields(), sums=Pooled.of_rows(parts, rows), rows=rows, ends=ends)

    @property
    def is_whole(self) -> bool:
        """Not if it has only a table."""
        return not isinstance(self.sums, Tabulated)

    @cached_property
    def indexed_rows(self) -> tuple[Rows, SeriesIndex]:
        """The fitted rows that it holds, which are all of them or the `ends`, and their index."""
        rows = self.ends if self.rows is None else self.rows
        assert rows is not None and rows.noise is not None
        return rows, SeriesIndex.from_rows(rows.noise)

    @cached_property
    def S(self) -> np.ndarray:
        """(r, P + 1): c's columns and the target are Q S."""
        S = self.sums.S
        return np.hstack([S[:, : self.kept_effects], groups.in_c(self, S[:, self.kept_effects :])])

    def at(self, theta: np.ndarray) -> Conditional:
        """The posterior at each θ."""
        return self.conditional(theta, self.sums.at(self.spec.noise, theta))

    def conditional(self, theta: np.ndarray, whitened: Whitened) -> Conditional:
        """The posterior, given the whitened products at each θ."""
        kind = _PatternedConditional if self.eliminated is None else _ConditionalByLevel
        return kind(self, theta, whitened)

    @property
    def has_noise_slopes(self) -> bool:
        """Unless a factor is eliminated."""
        return self.gaussian and self.eliminated is None

    def expected_deviance(self, given: Conditional, theta: np.ndarray, hold_flat: bool) -> Any:
        """From the second moments of the residuals, pattern by pattern."""
        root = np.vstack([-given.rest[0], np.eye(1, self.size + 1, self.size)])
        if hold_flat:  # the last columns of the root are those that move the flat weights
            root[:, self.size - self.flat_in_c : -1] = 0
        return self.sums.expected_deviance(self.spec.noise, theta, self.S @ root)

    def seconds(self) -> float:
        """That of whitening, and of two factorisations."""
        width = max(self.S.shape)
        return self.sums.seconds() + 1e-9 * (2000 + 15 * width**2 + width**3 / 6)

    def run_length(self, cells: int) -> int:
        """As many as keep their arrays in the cache."""
        return 2 * CELLS // (self.sums.size + 3 * max(self.S.shape) ** 2 + cells)

    @property
    def query_cells(self) -> int:
        """Each level's loadings on c."""
        return super().query_cells + self.eliminated_effects * (self.size + 2)

    def split(self, query: Query) -> Split:
        """Take the query's columns for the eliminated factor's fitted levels."""
        if self.eliminated is None or not query.Z:
            return Split(query)
        return Split(query, query.Z[self.eliminated][:, : self.eliminated_effects])

    def widened(self, spec: Spec, old: np.ndarray) -> Self:
        """The route with columns of zeros wherever the mask `old` is false."""
        eligible = [] if self.eliminated is None else [self.eliminated]
        parts = partition(spec, self.stats.widened(old), eligible)
        sums = self.sums
        if sums is not None:
            S = np.zeros((len(sums.S), self.kept_effects + len(old) + 1))
            S[:, np.concatenate([np.ones(self.kept_effects, bool), old, [True]])] = sums.S
            sums = replace(sums, S=S)
        rows = None if self.rows is None else self.rows.widened(old)
        ends = None if self.ends is None else self.ends.widened(old)
        return replace(self, **parts.fields(), sums=sums, rows=rows, ends=ends)


def partition(spec: Spec, stats: Stats, eligible: list[int] | None = None) -> Partition:
    """As for any model with groups, but that fewer effects can be kept."""
    parts = groups.partition(spec, stats, eligible)
    if parts.kept_effects > MAX_KEPT:
        raise ValueError(
            f"under this noise, grouping factors may have {MAX_KEPT:,} effects besides those of "
            f"one factor whose levels hold whole series; these have {parts.kept_effects:,}"
        )
    return parts


class _PatternedConditional(Conditional):
    parts: Any

    def __init__(self, parts: Patterned, theta: np.ndarray, whitened: Whitened) -> None:
        super().__init__(parts, theta)
        self.whitened = whitened

    @property
    def noise_log_det(self) -> np.ndarray:
        return self.whitened.log_det

    def factorise(self) -> Factored:
        return Factored(self.from_gram(self.whitened.gram), 0.0)

    def from_gram(self, gram: np.ndarray) -> np.ndarray:
        """The triangle, from the Gram matrix of Q."""
        # The last column may be fitted exactly, so its pivot is raised here and lowered again.
        raised = abs(gram[:, -1, -1]) + LEAST_SQUARE
        gram = gram.copy()
        gram[:, -1, -1] += raised
        root = triangles.cholesky(gram)
        # What rounding hides is not known to be zero: that would reward a vanishing noise.
        hidden = triangles.PIVOT_ROUNDING * raised
        root[:, -1, -1] = np.sqrt(np.maximum(root[:, -1, -1] ** 2 - raised, hidden))
        # A pivot that is mostly rounding error could give a spurious maximum of the evidence.
        min_squares = MIN_RELATIVE_PIVOT * self.whitened.gram.diagonal(0, 1, 2)
        root[(root.diagonal(0, 1, 2) ** 2 < min_squares)[:, :-1].any(axis=1)] = np.nan
        columns = self.parts.S.T @ root
        if not self.parts.size:
            return np.sqrt(columns @ columns.mT)
        return triangles.with_prior(self.times_root(columns, transposed=True))


class _ConditionalByLevel(_PatternedConditional, groups.GroupConditional):
    @cached_property
    def _eliminated(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """L⁻¹ Λᵀ (q, q, T, G); L⁻¹ Λᵀ B as (T, r, q · G); and Σ log |K|."""
        products = self.whitened.by_level
        assert products is not None
        q, width, T, G = products.shape
        solved = np.einsum("tia,iwtg->awtg", self.Lambda, products)
        K = np.einsum("ajtg,tjb->abtg", solved[:, :q], self.Lambda)
        solved[:, :q] = self.Lambda.T[..., None]
        log_K = triangles.solve_each(K, solved).sum(axis=1)
        explained = solved[:, q:].transpose(2, 1, 0, 3).reshape(T, width - q, q * G)
        return solved[:, :q], explained, log_K

    @cached_property
    def own(self) -> np.ndarray:
        return self._eliminated[0]

    def factorise(self) -> Factored:
        _, explained, log_K = self._eliminated
        return Factored(self.from_gram(self.whitened.gram - explained @ explained.mT), log_K)

    def mean_of_e(self, c: np.ndarray, affine: Any = 1.0) -> np.ndarray:
        own, explained, _ = self._eliminated
        T, _, k = c.shape
        signed = np.concatenate([-c, np.broadcast_to(affine, (T, 1, k))], axis=1)
        pulls = (explained.mT @ (self.parts.S @ signed)).reshape(T, len(own), -1, k)
        return np.einsum("ijtg,tigk->tgjk", own, pulls)
