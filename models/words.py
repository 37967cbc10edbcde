"""Phrases from which a block prints its prior. Every number is read from the fitted maps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from plumbfit.models.affine import Affine
from plumbfit.models.hypers import Hyper
from plumbfit.models.names import quoted
from plumbfit.models.priors import figure

Line = tuple[str, str]  # what the prior is of, and the prior
ROUNDING = 1e-9  # a smaller part of an sd prints as nothing


@dataclass(frozen=True, eq=False)
class Words:
    """What a block needs to know of the whole model in order to print itself."""

    names: list[str]
    hypers: tuple[Hyper, ...]
    scale: np.ndarray  # (M,) equal for the coordinates that share an sd
    written: Affine
    working: Affine
    shift: float  # what the design took from the target

    def weight(self, column: int) -> str:
        """A weight's name."""
        return quoted(self.names[column])

    def hyper(self, place: int) -> str:
        """The value at this place in θ, in terms of the hyperparameter's name."""
        hyper = self.hypers[place]
        return f"1/sqrt({hyper.name})" if hyper.kind == "precision" else hyper.name

    def normal(self, columns: Any, times: str | None = None) -> str:
        """The normal prior of some weights, whose coordinates have the sd one or else `times`."""
        sds = np.linalg.norm(self._loadings(columns), axis=1)
        means = self.written.origin[columns]
        means = np.where(abs(means) > ROUNDING / 10 * sds, means, 0)
        return normal(means, sds, times)

    def correlated(self, columns: Any) -> bool:
        """Whether some weights are correlated a priori."""
        loadings = self._loadings(columns)
        sds = np.linalg.norm(loadings, axis=1, keepdims=True)
        return np.count_nonzero(abs(loadings) > ROUNDING * sds) > len(loadings)

    def curve_mean(self) -> str:
        """The prior of an intercept whose coordinate is the curve's mean, standardised."""
        row = np.linalg.solve(self.working.matrix.T, np.eye(1, len(self.names))[0])
        mean = self.shift + row @ self.working.origin / row[0]
        return f"such that the curve's mean ~ Normal({mean:.6g}, {1 / abs(row[0]):.4g})"

    def _loadings(self, columns: Any) -> np.ndarray:
        """Each weight's loadings on the coordinates that share these weights' sds."""
        if self.written.basis is None:
            return np.ones((1, 1))
        return self.written.basis[columns][:, np.isin(self.scale, self.scale[columns])]


def normal(means: np.ndarray, sds: np.ndarray, times: str | None) -> str:
    """A normal prior in words, with ranges for means or sds that vary, and the sd times a name."""
    sd = _span(sds)
    if times:
        sd = times if sd == "1" else f"{sd} times {times}"
    return f"~ Normal({_span(means)}, {sd})"


def _span(values: np.ndarray) -> str:
    low, high = figure(values.min()), figure(values.max())
    return low if low == high else f"{low} to {high}"
