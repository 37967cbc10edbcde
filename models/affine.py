"""The affine map from a model's coordinates to its weights."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Affine:
    """w = origin + basis · a, for coordinates a along an array's last axis."""

    origin: np.ndarray
    basis: np.ndarray | None = None  # None is the identity, which for wide models saves M² work

    @property
    def matrix(self) -> np.ndarray:
        """The basis, even if it is the identity."""
        return np.eye(len(self.origin)) if self.basis is None else self.basis

    def columns(self, coordinates: np.ndarray) -> np.ndarray:
        """Some columns of the basis."""
        if self.basis is None:
            return (np.arange(len(self.origin))[:, None] == coordinates).astype(float)
        return self.basis[:, coordinates]

    def __call__(self, a: np.ndarray) -> np.ndarray:
        """The weights at these coordinates."""
        return self.origin + self.linear(a)

    def linear(self, a: np.ndarray) -> np.ndarray:
        """The map without its origin."""
        return a if self.basis is None else a @ self.basis.T

    def pull(self, X: np.ndarray) -> np.ndarray:
        """Columns that multiply a, from columns that multiply w."""
        return X if self.basis is None else X @ self.basis

    def invert(self, w: np.ndarray) -> np.ndarray:
        """The coordinates of these weights."""
        centred = w - self.origin
        return centred if self.basis is None else np.linalg.solve(self.basis, centred.T).T


def solved(A: np.ndarray, B: np.ndarray | None = None) -> np.ndarray:
    """A⁻¹ B, or A⁻¹. A row of A that has only its diagonal, as most have, needs only a division."""
    B = np.eye(len(A)) if B is None else B
    diagonal = A.diagonal()
    mixed = np.flatnonzero(np.count_nonzero(A, axis=1) > (diagonal != 0))
    divisors = diagonal.copy()
    divisors[mixed] = np.inf
    x = (B.T / divisors).T
    x[mixed] = np.linalg.solve(A[np.ix_(mixed, mixed)], B[mixed] - A[mixed] @ x)
    return x
