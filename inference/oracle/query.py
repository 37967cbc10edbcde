"""Linear functions of the weights and group effects, such as the curve at some rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from plumbfit.design.stats import Rows
from plumbfit.models.spec import Spec


@dataclass(frozen=True, eq=False)
class Query:
    """n quantities, offset + A · coordinates + Σ Z[f] · effects[f].

    Each Z is sparse. Its columns beyond the fitted levels' belong to levels never seen.
    """

    offset: np.ndarray  # (n,)
    A: np.ndarray  # (n, M)
    Z: tuple[Any, ...] = ()  # one for each factor, or none

    @classmethod
    def of(cls, spec: Spec, rows: Rows) -> Query:
        """The curve at the rows, less the design's shift."""
        Z = tuple(group.matrix for group in rows.groups)
        return cls(rows.X @ spec.working.origin + rows.known, spec.working.pull(rows.X), Z)

    @classmethod
    def of_weights(cls, spec: Spec) -> Query:
        """The weights as written."""
        return cls(spec.written.origin, spec.written.matrix)

    def __len__(self) -> int:
        return len(self.A)

    def __getitem__(self, rows: Any) -> Query:
        return Query(self.offset[rows], self.A[rows], tuple(Z[rows] for Z in self.Z))

    def followed_by(self, other: Query) -> Query:
        """These quantities, and then another query's."""
        from scipy.sparse import vstack

        Z = tuple(vstack(pair, format="csr") for pair in zip(self.Z, other.Z, strict=True))
        return Query(np.append(self.offset, other.offset), np.vstack([self.A, other.A]), Z)

    def combined(self, D: Any) -> Query:
        """The combinations of these quantities that the rows of a sparse matrix give."""
        return Query(D @ self.offset, D @ self.A, tuple(D @ Z for Z in self.Z))

    def __sub__(self, other: Query) -> Query:
        Z = tuple(a - b for a, b in zip(self.Z, other.Z, strict=True))
        return Query(self.offset - other.offset, self.A - other.A, Z)


@dataclass(frozen=True, eq=False)
class Split:
    """A query, with what one route can work out about it before any θ is given."""

    query: Query
    on_e: Any = None  # its loadings on the eliminated weights, dense or sparse
    unreached: np.ndarray | None = None  # on a wide block, in directions that no fitted row reaches
