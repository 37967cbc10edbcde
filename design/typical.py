"""What a design remembers of each numeric predictor, so that questions need no rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plumbfit.design.expressions import is_text, numeric
from plumbfit.design.formula import Formula
from plumbfit.tables.source import Batch

FIRST_ROWS = 16  # which show at once that most columns have more than two values


@dataclass(frozen=True)
class Typical:
    """One column over some rows. Dates count days. It holds no row's value, if there are many."""

    n: int
    mean: float
    variance: float
    values: tuple[float, ...]  # the distinct ones if there are at most two, and otherwise none

    @classmethod
    def of(cls, x: np.ndarray) -> Typical:
        """The summary of some numbers."""
        values = set(x[:FIRST_ROWS].tolist())
        if len(values) <= 2:
            values = set(np.unique(x)[:3].tolist())
        with np.errstate(all="ignore"):  # a column that overflows is refused where it is used
            mean = x.sum() / len(x)
            deviations = x - mean
            variance = deviations @ deviations / len(x)
        return cls(len(x), float(mean), float(variance), _few(values))

    def __add__(self, other: Typical) -> Typical:
        """The summary of both sets of rows."""
        if not self.n:
            return other
        share = other.n / (self.n + other.n)
        gap = other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap * gap) + share * other.variance
        values = _few({*self.values, *other.values}) if self.values and other.values else ()
        return Typical(self.n + other.n, self.mean + share * gap, variance, values)


def _few(values: set[float]) -> tuple[float, ...]:
    return tuple(sorted(values)) if len(values) <= 2 else ()


def typical_values(formula: Formula, batch: Batch) -> dict[str, Typical]:
    """Summarize each predictor that holds numbers or dates, and a transformed response."""
    responses = () if formula.target.column else formula.target.columns
    return {
        name: Typical.of(numeric(batch.columns[name], name))
        for name in (*formula.predictors, *responses)
        if not is_text(batch.columns[name])
    }


def merged(first: dict[str, Typical], second: dict[str, Typical]) -> dict[str, Typical]:
    """The summaries of the columns that both sets of rows have, unless one has no rows."""
    if not first or not second:
        return first or second
    return {name: first[name] + second[name] for name in first if name in second}
