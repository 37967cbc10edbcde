"""The values that a model's predictors take, from which a plot lays out its grid."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.analysis.prediction import predict
from plumbfit.analysis.result import Result
from plumbfit.design.averaging import MICROSECONDS_A_DAY
from plumbfit.design.bases import Fourier, Gaussian, Linear
from plumbfit.design.design import Design
from plumbfit.design.expressions import is_text
from plumbfit.design.levels import Category, factorise
from plumbfit.design.stats import Rows
from plumbfit.plots.canvas import MOST_POINTS, SEED
from plumbfit.tables.schema import Schema
from plumbfit.warning_scope import NoiseColumnWarning, suppress_warnings

MOST_LEVELS = 40  # of a category along an axis
BUMP_WIDTHS = 3  # from its centre, by which a lone Gaussian bump has died away


@dataclass(frozen=True, eq=False)
class Predictors:
    """The values that each predictor takes, and a sample of the rows if there are any."""

    names: list[str]
    values: dict[str, Any]  # by column: a list of levels, or an array of numbers or dates
    rows: pd.DataFrame | None
    total: int  # of the rows that were sampled from
    forgotten: dict[str, Any]  # a middle value of each number whose mean the fit has not kept
    schema: Schema  # of the fitted columns

    @classmethod
    def of(cls, result: Result, data: Any) -> Predictors:
        """From `data`, or else the fitted rows, or else what the bases remember of them."""
        design = result.design
        if not isinstance(design, Design):
            raise ValueError("a model made from a matrix has no terms; use kind='weights'")
        source = result.problem.source if data is None else design.open(data)
        rows = None
        total = 0
        values = {}
        if source is not None:
            rows, ends, total = _sample(design, source)
            values = {name: _seen(rows[name], ends) for name in rows}
        values = _completed(values, result)
        names = list(design.formula.predictors)
        if lost := [name for name in names if name not in values]:
            raise ValueError(f"without its rows this fit has no range for {lost[0]}; pass data=")
        found = cls(names, values, rows, total, {}, design.schema)
        if source is None:
            lost = [name for name in found.numeric if name not in design.typical]
            found.forgotten.update({name: found.typical(name) for name in lost})
        return found

    @property
    def numeric(self) -> list[str]:
        """The predictors that hold numbers or dates."""
        return [name for name in self.names if not self.is_category(name)]

    @property
    def categories(self) -> list[str]:
        """The predictors that hold levels."""
        return [name for name in self.names if self.is_category(name)]

    def is_category(self, name: str) -> bool:
        """Whether a column holds levels."""
        return isinstance(self.values[name], list)

    def typical(self, name: str) -> Any:
        """The median, or the commonest level."""
        values = self.values[name]
        if not self.is_category(name):
            return np.sort(values)[len(values) // 2]
        # A tie goes by the levels' spelling, since their order is a matter of coding.
        return min(values if self.rows is None else self.rows[name].mode(), key=str)

    def few(self, name: str) -> Any:
        """A category's levels, a number's only two values, or else three between its ends."""
        values = self.values[name]
        if self.is_category(name):
            return values
        distinct = np.unique(values)
        if len(distinct) <= 2:
            return distinct
        return distinct[[len(distinct) // 6, len(distinct) // 2, len(distinct) * 5 // 6]]

    def sweep(self, name: str, points: int, limits: Any = None) -> Any:
        """A category's levels, or evenly spaced values between `limits`, by default its ends."""
        values = self.values[name]
        if self.is_category(name):
            return values[:MOST_LEVELS]
        low, high = (values.min(), values.max()) if limits is None else limits
        if pd.api.types.is_number(low):
            return np.linspace(low, high, points)
        time_zone = None  # limits without a zone are local times, and stored values are in UTC
        if limits is not None and pd.Timestamp(low).tz is None:
            time_zone = getattr(self.schema.dtypes.get(name), "tz", None)
        return pd.date_range(low, high, periods=points, tz=time_zone).to_numpy("M8[us]")


def taking_grids(result: Result) -> Result:
    """The same result, ready for grids: they hold durations as days, and times in UTC."""
    if not isinstance(result.design, Design):
        return result
    design = result.design.accept_stored_values()
    return replace(result, problem=replace(result.problem, design=design))


def predicted(result: Result, new: Any, **options: Any) -> pd.DataFrame:
    """Predictions at a grid, which may lack the noise's columns, always with the column `curve`."""
    with suppress_warnings(NoiseColumnWarning):
        table = predict(result, new, **options)
    return table if "curve" in table else table.assign(curve=table["mean"])


def columns_at(design: Design, labels: list[str], grid: pd.DataFrame) -> Rows:
    """Some terms' working columns at a grid, which needs only those terms' predictors."""
    part = design.part(labels)
    [batch] = part.open(grid, target=False).batches()
    return Rows.join(part.chunks(batch, target=False))


def _sample(design: Design, source: Any) -> tuple[pd.DataFrame, pd.DataFrame, int]:
    """A random sample of the complete rows; each numeric column's ends; and the row count.

    It takes one pass: each row gets a random key, and those with the least keys are kept.
    """
    rng = np.random.default_rng(SEED)
    kept = None
    ends = []
    total = 0
    for batch in source.batches():
        batch, _ = design.complete(batch)
        if not len(batch):
            continue
        total += len(batch)
        rows = pd.DataFrame(batch.columns, index=rng.random(len(batch)), copy=False)
        ends.append(rows.select_dtypes(["number", "datetime"]).agg(["min", "max"]))
        if kept is not None:
            rows = pd.concat([kept, rows])
        last = min(MOST_POINTS, len(rows)) - 1
        greatest_key = np.partition(rows.index, last)[last]
        kept = rows[rows.index <= greatest_key]
    if kept is None:
        raise ValueError("every row of data= has a missing value")
    return kept.reset_index(drop=True), pd.concat(ends), total


def _seen(column: pd.Series, ends: pd.DataFrame) -> Any:
    """A sampled column's levels; or its numbers, with the ends of the whole table's."""
    if is_text(column.to_numpy()) or column.dtype in (bool, "category"):
        _, levels = factorise([column.to_numpy()])
        return levels
    return np.concatenate([column, ends[column.name]])


def _completed(seen: dict[str, Any], result: Result) -> dict[str, Any]:
    """The values seen, with every fitted level, and the bases' ranges for columns not seen."""
    design = result.design
    values = dict(seen)
    sides = [design.terms, *(side for factor in design.factors for side in factor.sides)]
    atoms = [(a, side.bases[a.label]) for side in sides for term in side.terms for a in term.atoms]
    for atom, basis in atoms:
        for k, expression in enumerate(atom.inputs):
            name = expression.column
            if not name:  # arithmetic, whose range says nothing of its columns'
                continue
            if isinstance(basis, Category):
                values[name] = list(basis.labels)
            elif name not in values:
                values[name] = _remembered(result, atom.label, basis, k)
                if design.schema.is_datetime(name):
                    values[name] = (values[name] * MICROSECONDS_A_DAY).astype("M8[us]")
    return values


def _remembered(result: Result, label: str, basis: Any, k: int) -> np.ndarray:
    """The ends and middle of a basis's k-th input, as far as a fit without rows knows them."""
    if isinstance(basis, Linear):
        return basis.mean + _half_range(result, label, basis) * np.array([-1, 0, 1])
    if isinstance(basis, Fourier):
        return np.linspace(*(basis.fitted_range or (0, basis.period)), 3)
    if isinstance(basis, Gaussian):
        centres = basis.centers[:, k]
        margin = BUMP_WIDTHS * basis.root[k, k] if len(centres) == 1 else 0
        return np.linspace(centres.min() - margin, centres.max() + margin, 3)
    return np.linspace(basis.low[k], basis.high[k], 3)


def _half_range(result: Result, label: str, basis: Linear) -> float:
    """√3 sds of a plain column, as for a uniform; or a guess, if the sums do not give its sd."""
    stats = result.problem.stats
    if stats.n > 1:
        for piece in result.design.terms.pieces:
            if piece.term.label == label and piece.bases[0].centred:
                squares = np.sum(stats.root[1:, piece.where] ** 2)
                return np.sqrt(3 * squares / stats.weight) * basis.unit
    return max(abs(basis.mean), 1.0)
