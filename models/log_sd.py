"""A noise sd whose log is linear in some terms: log sd = log σ + u · γ."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from plumbfit.design.levels import Category
from plumbfit.design.noise_design import NoiseDesign
from plumbfit.design.terms import Terms
from plumbfit.models.declaring import Declarations

# The default priors' sds, in logs of the noise's sd.
BETWEEN_LEVELS = 2.0  # a sevenfold ratio is ordinary
PER_SD = 1.0  # for each sd of a numeric column
OF_WIGGLES = 1.5  # for all of a basis's wiggles together
COLLINEAR = 1e-10  # an eigenvalue of the columns' correlations


@dataclass(frozen=True, eq=False)
class LogSd:
    """The coefficients γ. Unless the user names one, or σ, they belong to centred columns."""

    places: tuple[int, ...]  # in θ
    basis: np.ndarray  # (k + 1, k): u, from the working columns
    written: np.ndarray  # (k + 1, k + 1): log σ and γ as written, from those in θ

    @classmethod
    def build(cls, design: NoiseDesign, declare: Declarations, sigma_is_named: bool) -> LogSd:
        """Declare a coefficient for each column."""
        terms, moments = design.sd, design.moments
        assert terms is not None and moments is not None
        names = [f"log_sd({name})" for name in terms.names[1:]]
        columns = terms.change.copy()
        if not sigma_is_named and not declare.has(*names):
            columns = terms.natural.copy()
            columns[0, 1:] -= (moments[0] @ columns)[1:]
        basis = columns[:, 1:]
        cov = basis.T @ (moments - np.outer(moments[0], moments[0])) @ basis
        sds = np.sqrt(np.diag(cov).clip(0))
        if not sds.all() or np.linalg.eigvalsh(cov / sds / sds[:, None])[0] < COLLINEAR:
            raise ValueError(
                f"the columns of {design.formula.parts['sd']} are collinear or constant, as for an "
                "empty cell or a spline of few distinct values; use fewer terms"
            )
        places = tuple(
            declare.number(name, f"Normal(0, {width:.3g})", 1 / sd)
            for name, width, sd in zip(names, _widths(terms, sds), sds, strict=True)
        )
        return cls(places, basis, np.linalg.solve(terms.change, columns))

    @property
    def is_centred(self) -> bool:
        """Whether θ differs from the values as written."""
        return not np.allclose(self.written, np.eye(len(self.written)), rtol=0, atol=1e-12)

    def __call__(self, theta: Any, U: np.ndarray) -> Any:
        """(..., n): u · γ, from θ (..., hyperparameters) and working columns (n, k + 1)."""
        return theta[..., np.array(self.places)] @ (U @ self.basis).T

    def mapped(self, theta: np.ndarray, sigma: int, matrix: np.ndarray) -> np.ndarray:
        """θ (points, hyperparameters), with log σ and γ multiplied by a matrix."""
        logs = np.column_stack([np.log(theta[:, sigma]), theta[:, self.places]]) @ matrix.T
        theta = theta.copy()
        with np.errstate(over="ignore"):
            theta[:, sigma] = np.exp(logs[:, 0])
        theta[:, self.places] = logs[:, 1:]
        return theta


def _widths(terms: Terms, sds: np.ndarray) -> np.ndarray:
    """Each coefficient's default prior sd, given its column's sd."""
    widths = np.append(np.nan, PER_SD / sds)
    for piece in terms.pieces[1:]:
        if all(isinstance(basis, Category) for basis in piece.bases):
            widths[piece.where] = BETWEEN_LEVELS
    widths = widths[1:]
    penalties = terms.penalties()[1:]
    for penalty in set(penalties) - {None}:
        inside = np.array([own == penalty for own in penalties])
        widths[inside] = OF_WIGGLES / np.linalg.norm(sds[inside])
    return widths
