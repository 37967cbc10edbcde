"""The prior of one grouping factor's effects."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from plumbfit.models.names import correlations_name
from plumbfit.models.words import Line, Words, normal


class Correlated(NamedTuple):
    """Some effects that are correlated with each other."""

    columns: tuple[int, ...]
    hypers: tuple[int, ...]  # each pair's partial correlation, in the order of `combinations`

    def pairs(self) -> Iterator[tuple[int, int, int]]:
        """Each pair of columns, and the place of its partial correlation in θ."""
        for (i, j), place in zip(combinations(self.columns, 2), self.hypers, strict=True):
            yield i, j, place


@dataclass(frozen=True, eq=False)
class Varying:
    """At each level, the q working effects are basis · diag(sd) · chol(cor) · N(0, I)."""

    name: str
    names: list[str]
    basis: np.ndarray  # (q, q)
    change: np.ndarray  # (q, q): the working effects are this times the effects as written
    scale: np.ndarray  # (q,) the place in θ of each sd
    correlated: tuple[Correlated, ...]

    @property
    def hypers(self) -> set[int]:
        """The places in θ of its sds and correlations."""
        return {*self.scale.tolist(), *(i for part in self.correlated for i in part.hypers)}

    def sds_of(self, part: Correlated) -> list[int]:
        """The places in θ of some correlated effects' sds."""
        return self.scale[list(part.columns)].tolist()

    def root(self, theta: np.ndarray) -> np.ndarray:
        """(points, q, q): Λ, for which a level's working effects have the covariance Λ Λᵀ."""
        L = np.tile(np.eye(len(self.names)), (len(theta), 1, 1))
        for part in self.correlated:
            for i, j, place in part.pairs():
                L[:, j, i] = theta[:, place] * L[:, j, j]
                L[:, j, j] *= np.sqrt(1 - theta[:, place] ** 2)
        return self.basis @ (theta[:, self.scale, None] * L)

    def as_written(self, theta: np.ndarray) -> np.ndarray:
        """θ with the sds and plain correlations of the correlated effects as they are written.

        θ itself holds partial correlations, and may refer to effects at the centre of the data.
        """
        if not self.correlated:
            return theta
        root = np.linalg.solve(self.change, self.root(theta))
        cov, sd = root @ root.mT, np.linalg.norm(root, axis=2)
        written = theta.copy()
        for part in self.correlated:
            written[:, self.sds_of(part)] = sd[:, part.columns]
            for i, j, place in part.pairs():
                product = sd[:, i] * sd[:, j]
                written[:, place] = cov[:, i, j] / np.where(product, product, 1)
        return written

    def from_written(self, written: np.ndarray, part: Correlated) -> np.ndarray:
        """The inverse of `as_written`, for one set of correlated effects."""
        q, sds = len(part.columns), self.sds_of(part)
        i, j = np.triu_indices(q, 1)
        cor = np.tile(np.eye(q), (len(written), 1, 1))
        cor[:, i, j] = cor[:, j, i] = written[:, part.hypers]
        back = np.linalg.solve(self.basis, self.change)[np.ix_(part.columns, part.columns)]
        root = back @ (written[:, sds, None] * np.linalg.cholesky(cor))
        theta = written.copy()
        theta[:, sds], theta[:, part.hypers] = from_root(np.linalg.qr(root.mT, "r").mT)
        return theta

    def whole_name(self, part: Correlated) -> str:
        """The name of all the correlations of some effects together."""
        return correlations_name([self.names[j] for j in part.columns], self.name)

    def lines(self, words: Words) -> Iterator[Line]:
        """A line for the effects under each sd, and one for those whose priors are centred."""
        basis = np.linalg.solve(self.change, self.basis)
        for place in dict.fromkeys(self.scale.tolist()):
            members = np.flatnonzero(self.scale == place)
            sds = np.linalg.norm(basis[np.ix_(members, members)], axis=1)
            effects = self.names[members[0]] + (", ..." if len(members) > 1 else "")
            yield f"({effects} | {self.name})", normal(np.zeros(1), sds, words.hyper(place))
        for part in self.correlated:
            own = basis[np.ix_(part.columns, part.columns)]
            if not np.allclose(own, np.diag(np.diag(own))):
                effects = " + ".join(self.names[j] for j in part.columns)
                remark = "has its sds and correlations' priors at the mean of the data"
                yield f"({effects} | {self.name})", remark


def from_root(L: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sds and partial correlations of the covariances L Lᵀ, for lower triangles (n, q, q)."""
    L = L * np.sign(np.diagonal(L, axis1=1, axis2=2))[:, None]
    # The length of each row from each column onward.
    remaining = np.sqrt(np.cumsum(L[..., ::-1] ** 2, axis=2)[..., ::-1])
    first, second = np.triu_indices(L.shape[1], 1)
    return remaining[..., 0], L[:, second, first] / remaining[:, second, first]
