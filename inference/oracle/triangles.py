"""Triangular factors of many small matrices at once, one for each θ."""

from __future__ import annotations

import numpy as np

from plumbfit.design.stats import GRAM_CONDITION

CHOLESKY_FROM = 8  # columns; with fewer, QR is as quick
LOST_IN_MISFIT = 1e3  # the most by which cancellation may magnify the rounding in a large ρ²
PIVOT_ROUNDING = 1e-14  # of its column; a smaller pivot may be nothing but rounding
INVERTED_WHOLE = 17  # a triangle up to this size is not split in halves
LEAST_HALVED = 1e-5  # nor is one with a pivot that is a smaller part of its column


def with_prior(columns: np.ndarray) -> np.ndarray:
    """The R of a QR factorisation of [A; I 0], from Aᵀ (T, P + 1, rows).

    Cholesky's factor of the Gram matrix is the same and several times quicker. It serves where no
    pivot is so small a part of its column that rounding would show, in the last one above all.

    Under a vast sd, the rounding in collinear columns outweighs their prior, and would seem to
    explain the target. The misfit is then NaN.
    """
    T, width, rows = columns.shape
    if width == 1:
        return np.sqrt(columns @ columns.mT)
    if width >= CHOLESKY_FROM:
        gram = columns @ columns.mT
        diagonal = gram.reshape(T, -1)[:, :: width + 1]
        diagonal[:, :-1] += 1
        factor = cholesky(gram).mT
        lost = diagonal / factor.diagonal(0, 1, 2) ** 2
        misfit_is_exact = (lost[:, -1] < LOST_IN_MISFIT) | (diagonal[:, -1] < GRAM_CONDITION)
        if lost.max() < GRAM_CONDITION and misfit_is_exact.all():
            return factor
    stacked = np.empty((T, width, rows + width - 1))
    stacked[..., :rows] = columns
    stacked[..., rows:] = np.eye(width, width - 1)
    factor = np.linalg.qr(stacked.mT, mode="r")
    sizes = abs(factor[:, :-1, :-1])
    unresolved = sizes.diagonal(0, 1, 2) < PIVOT_ROUNDING * sizes.max(axis=1, initial=0)
    factor[unresolved.any(axis=1), -1, -1] = np.nan
    return factor


def invert(U: np.ndarray) -> np.ndarray:
    """Invert upper triangles (T, n, n) in place.

    SciPy has a routine for it, but on threads of its own, which stall NumPy's when calls alternate.
    Working by halves is quicker than substitution, but squares the condition number.
    """
    sizes = abs(U[:, :-1, :-1])  # the last column may be a target
    if (sizes.diagonal(0, 1, 2) < LEAST_HALVED * sizes.max(axis=1, initial=0)).any():
        U[:] = np.linalg.inv(U)
        return U
    return _by_halves(U)


def _by_halves(U: np.ndarray) -> np.ndarray:
    if U.shape[1] <= INVERTED_WHOLE:
        U[:] = np.linalg.inv(U)
        return U
    half = U.shape[1] // 2
    first = _by_halves(U[:, :half, :half])
    last = _by_halves(U[:, half:, half:])
    U[:, :half, half:] = -first @ U[:, :half, half:] @ last
    return U


def substitute(U: np.ndarray, b: np.ndarray) -> np.ndarray:
    """U⁻¹ b for upper triangles (T, n, n) and columns (T, n, 1), by blocks from the last."""
    x = b.copy()
    for stop in range(U.shape[1], 0, -INVERTED_WHOLE):
        block = slice(max(stop - INVERTED_WHOLE, 0), stop)
        left = x[:, block] - U[:, block, stop:] @ x[:, stop:]
        x[:, block] = np.linalg.solve(U[:, block, block], left)
    return x


def cholesky(grams: np.ndarray) -> np.ndarray:
    """Each matrix's lower Cholesky factor, or NaN where it has none."""
    try:
        return np.linalg.cholesky(grams)
    except np.linalg.LinAlgError:
        if len(grams) == 1:
            return np.nan * grams
        return np.concatenate([cholesky(half) for half in np.array_split(grams, 2)])


def decorrelate(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """With L Lᵀ = I + A Aᵀ, replace B by L⁻¹ B and return log |L Lᵀ|.

    The matrices' indices come first, so that each step works on every θ and unit at once.
    """
    q = len(A)
    if q == 1:
        K = 1 + A[0, 0] ** 2
        B[0] /= np.sqrt(K)
        return np.log(K)
    return solve_each(np.einsum("ik...,jk...->ij...", A, A), B)


def solve_each(K: np.ndarray, B: np.ndarray) -> np.ndarray:
    """The same with L Lᵀ = I + K. It overwrites K."""
    q = len(K)
    log_det = np.zeros(K.shape[2:])
    for i in range(q):
        square = 1 + np.maximum(K[i, i], 0)
        pivot = np.sqrt(square)
        log_det += np.log(square)
        B[i] /= pivot
        if i + 1 < q:
            column = K[i + 1 :, i] / pivot
            B[i + 1 :] -= column[:, None] * B[i]
            K[i + 1 :, i + 1 :] -= column[:, None] * column
    return log_det
