"""The nested route: factors that form a tree are eliminated one above another, level by level.

Let [A B] be the products of a level's own columns with its narrow ones, once all that lies below it
is integrated out. With Λ the root of its prior and L Lᵀ = I + Λᵀ A Λ / σ², put E = L⁻¹ Λᵀ B / σ.
Integrating the level out takes EᵀE from the products of its ancestors and of Q. Given those,

    effects = Λ L⁻ᵀ (E y / σ + N(0, I)),    y = (−ancestors' effects, S (−coordinates, 1)).

So a θ costs one pass over the levels, and the dense triangle is that of the coordinates alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from plumbfit.inference.oracle import triangles
from plumbfit.inference.oracle.conditional import ByLevel, Conditional, Factored, entries_of
from plumbfit.inference.oracle.groups import GroupConditional, GroupRoute, Rotated
from plumbfit.inference.oracle.partition import Partition
from plumbfit.inference.oracle.query import Query
from plumbfit.inference.oracle.route import CELLS
from plumbfit.inference.oracle.tree import Tier, Tree, summed_by


@dataclass(frozen=True, eq=False, kw_only=True)
class Nested(GroupRoute):
    """Each unit's sparse rows, and the tree above them."""

    tree: Tree

    @classmethod
    def of(cls, parts: Partition, parents: list[np.ndarray]) -> Nested:
        """The route for a partition whose kept factors have these `parents`."""
        rotated = Rotated.of(parts)
        tree = Tree.of(parts, rotated, parents)
        return cls(**parts.fields(), units=rotated.sparse_units(parts), tree=tree)

    def at(self, theta: np.ndarray) -> Conditional:
        """The posterior at each θ."""
        return _NestedConditional(self, theta)

    @property
    def dense_size(self) -> int:
        """Only the coordinates."""
        return len(self.inner)

    def seconds(self) -> float:
        """That of the units, of each tier, and of the triangle."""
        tree = self.tree
        q, G, k = tree.Q.shape
        patterns = len(tree.patterns.counts)
        of_Q = patterns * q * q * k * k / 8 if tree.is_summed else q * G * k * (2 * q + k / 20)
        total = 2000 + 10 * patterns * q**3 + of_Q + 8 * k**2 + k**3 / 12
        for tier in tree.tiers:
            effects = tier.sums.shape[1] - k
            total += tier.cells.products.size / 2 + tier.sums.size * (5 + 5 * effects + k / 10)
        return 1e-9 * total

    def run_length(self, cells: int) -> int:
        """More than the cache holds, since a run takes many small steps."""
        tree = self.tree
        own = tree.tiers[0].sums.size + tree.patterns.R.size + tree.S.size
        if not tree.is_summed:
            own += tree.Q.size
        return 2 * CELLS // (2 * own + cells)


class _Step(NamedTuple):
    """A tier's posterior given what is above it."""

    own: np.ndarray  # (r, r, levels, T): L⁻¹ Λᵀ
    E: np.ndarray  # (r, width − r, levels, T)


class _NestedConditional(GroupConditional):
    parts: Nested

    def factorise(self) -> Factored:
        tree, T = self.parts.tree, len(self.theta)
        k = len(tree.S)
        shares, gram, log_K = self._without_units()
        steps = []
        handed = None  # what the tiers so far explain of their ancestors' products
        for tier in tree.tiers:
            r, width, levels = tier.sums.shape
            products = tier.sums[..., None] - (tier.mixing @ shares).reshape(r, width, levels, T)
            if handed is not None:
                handed = summed_by(tier.parents, levels, handed, axis=2)
                products -= handed[:r]
            step, log_det = self._eliminated(tier, products)
            steps.append(step)
            log_K += log_det
            on_Q = np.ascontiguousarray(step.E[:, -k:].transpose(3, 1, 0, 2)).reshape(T, k, -1)
            gram -= on_Q @ on_Q.mT
            explained = np.einsum("ialt,iwlt->awlt", step.E[:, :-k], step.E)
            handed = explained if handed is None else explained + handed[r:, r:]

        columns = tree.S.T @ triangles.cholesky(gram) / self.sigma[:, None, None]
        columns[:, :-1] *= self.sds(self.parts.inner)[..., None]
        return Factored(triangles.with_prior(columns), log_K, steps)

    def _without_units(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A unit explains Cᵀ (I − K⁻¹) C.

        Return that middle factor as (patterns · pairs, T), the Gram matrix of Q that is left, and
        Σ log |K|.
        """
        tree, T = self.parts.tree, len(self.theta)
        q, _, k = tree.Q.shape
        R, which, counts = tree.patterns
        inverse, log_K = self.inverse(R)
        lost = np.eye(q)[..., None] - inverse
        i, j = np.triu_indices(q)
        shares = (lost[:, i, j] / np.where(i == j, 2, 1)[:, None]).T.reshape(-1, T)
        if tree.is_summed:
            explained = (shares.T @ tree.of_Q.reshape(-1, k * k)).reshape(T, k, k)
        else:
            weighted = np.einsum("tijg,jgk->tigk", lost[..., which], tree.Q)
            explained = tree.Q.reshape(-1, k).T @ weighted.reshape(T, -1, k)
        return shares, np.eye(k) - explained, log_K @ counts

    def _eliminated(self, tier: Tier, products: np.ndarray) -> tuple[_Step, np.ndarray]:
        """A tier's step and Σ log |L Lᵀ|, from its [A B] as (r, width, levels, T)."""
        r = len(products)
        root = self.roots[tier.factor].T.copy()
        ratio = root / self.sigma
        solved = np.einsum("ijt,jwlt->iwlt", ratio, products)
        K = np.einsum("ijlt,mjt->imlt", solved[:, :r], ratio)
        solved[:, :r] = root[:, :, None]
        log_det = triangles.solve_each(K, solved).sum(axis=0)
        return _Step(solved[:, :r], solved[:, r:]), log_det

    @property
    def steps(self) -> list[_Step]:
        """Each tier's, from the lowest up."""
        return self.factored.sparse

    def _descended(self, u: np.ndarray, affine: Any, white: np.ndarray | None) -> np.ndarray:
        """c (T, P, n), from the coordinates in units of their sds, and any effects' normals."""
        route = self.parts
        T, _, n = u.shape
        c = np.empty((T, route.size, n))
        c[:, route.ending] = self.sds(route.inner)[..., None] * u
        for tier, step, pull in self._pulls(c, affine):
            where = route.places[tier.factor]
            if white is not None:
                pull += white[:, where].reshape(pull.shape)
            c[:, where] = np.einsum("ijlt,tlin->tljn", step.own, pull).reshape(T, -1, n)
        return c

    def _pulls(self, c: np.ndarray, affine: Any) -> Iterator[tuple[Tier, _Step, np.ndarray]]:
        """From the top down, E y / σ as (T, levels, r, n). A tier's c is read after its turn."""
        route, tree = self.parts, self.parts.tree
        (T, _, n), k = c.shape, len(tree.S)
        on_Q = tree.S[:, -1:] * affine - tree.S[:, :-1] @ c[:, route.ending]
        ancestors = np.zeros((T, tree.tiers[-1].sums.shape[2], 0, n))
        for tier, step in zip(tree.tiers[::-1], self.steps[::-1], strict=True):
            r, _, levels = tier.sums.shape
            E = step.E.transpose(3, 2, 0, 1)
            pull = (E[..., -k:].reshape(T, -1, k) @ on_Q).reshape(T, levels, r, n)
            pull -= np.einsum("tlia,tlan->tlin", E[..., :-k], ancestors)
            yield tier, step, pull / self.sigma[:, None, None, None]
            if tier is not tree.tiers[0]:
                own = c[:, route.places[tier.factor]].reshape(T, levels, r, n)
                ancestors = np.concatenate([own, ancestors], axis=2)[:, tier.parents]

    @cached_property
    def rest(self) -> np.ndarray:
        """The columns that move the coordinates. The others move one branch each, by level."""
        M = self.parts.dense_size
        return self._descended(self.standard, np.arange(M + 1) == M, None)

    @property
    def log_root(self) -> np.ndarray:
        total = super().log_root
        for tier, step in zip(self.parts.tree.tiers, self.steps, strict=True):
            own = np.linalg.slogdet(step.own.T)[1]
            total += np.sum(own - np.linalg.slogdet(self.roots[tier.factor])[1][:, None], axis=1)
        return total

    def draw_rest(self, white: np.ndarray) -> np.ndarray:
        white = self.as_columns(white[:, : self.parts.size])
        u = self.standard[..., :-1] @ white[:, self.parts.ending] + self.standard[..., -1:]
        return self.as_rows(self._descended(u, 1.0, white))

    def whiten_kept(self, a: np.ndarray, effects: np.ndarray) -> np.ndarray:
        route = self.parts
        c = self.as_columns(np.hstack([effects, a[:, route.inner]]))
        white = np.full(c[:, : route.kept_effects].shape, np.nan)
        for tier, step, pull in self._pulls(c, 1.0):
            where = route.places[tier.factor]
            if np.linalg.matrix_rank(self.roots[tier.factor]).min() == len(tier.sums):
                standard = np.linalg.solve(step.own.T, c[:, where].reshape(pull.shape))
                white[:, where] = (standard - pull).reshape(white[:, where].shape)
        return self.as_rows(white)

    def by_level(self, query: Query) -> Iterator[ByLevel]:
        """A fitted level hands what it does not settle up to its ancestors."""
        yield from super().by_level(query)
        if not query.Z:
            return
        route, tree = self.parts, self.parts.tree
        (z, rows, levels), _ = entries_of(query, route, route.eliminated)
        own = self.own[..., levels]
        pull = np.einsum("ijte,ej,ilte->elt", own, z, own) / self.sigma**2
        C = tree.C[:, levels, : -len(tree.S)]
        RC = np.einsum("mle,mea->ela", route.units.R[..., levels], C)
        handed = -np.einsum("elt,ela->eat", pull, RC)

        for tier, step in zip(tree.tiers, self.steps, strict=True):
            r, _, count = tier.sums.shape
            (z, own_rows, own_levels), _ = entries_of(query, route, tier.factor)
            codes = np.append(rows * count + tier.parents[levels], own_rows * count + own_levels)
            distinct, entry = np.unique(codes, return_inverse=True)
            total = summed_by(entry[: len(rows)], len(distinct), handed)
            total[entry[len(rows) :], :r] += z[..., None]
            rows, levels = np.divmod(distinct, count)
            loadings = np.einsum("ijet,ejt->tei", step.own[:, :, levels], total[:, :r])
            yield ByLevel(loadings, rows, levels)
            E = step.E[:, : -len(tree.S), levels]
            handed = total[:, r:] - np.einsum("tei,iaet->eat", loadings, E) / self.sigma
