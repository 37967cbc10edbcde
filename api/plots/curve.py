"""The fitted curve along one predictor, with its bands and the rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from plumbfit.analysis.conditioning import (
    FittedRowsRequiredError,
    UnconditionedWarning,
    drop_saved_times,
)
from plumbfit.analysis.result import Result
from plumbfit.design.bases import count
from plumbfit.design.design import Design, Factor
from plumbfit.design.levels import Levels, factorise
from plumbfit.models.flat import inestimable
from plumbfit.plots import canvas
from plumbfit.plots.canvas import GREY, MOST_COLOURS, chosen, plain, share, thinned
from plumbfit.plots.pen import Pen, predict_curve
from plumbfit.plots.predictors import Predictors, columns_at, predicted, taking_grids
from plumbfit.warning_scope import NewLevelWarning, suppress_warnings

DRAWN_CURVES = 8  # by default, unless the plot has a curve for each level or group
MOST_CURVES = 1000
MOST_GRID_POINTS = 20_000
MOST_OUTER_BANDS = 2  # more would overlap too much to be told apart
MOST_GROUPS = 40  # that get a line each
GROUP_POINTS = 60  # along each of those lines
NEW_GROUP = "\0a new group"  # a level that no data hold


@dataclass(frozen=True)
class _Setting:
    """Where one curve lies."""

    x: str  # the predictor along the axis
    held: dict[str, Any]  # the values of the other predictors, and of any groups asked for
    asked: tuple[str, ...]  # those of them that `at` or `by` set; the rest are typical values


def curve(
    result: Result,
    *,
    x: Any = None,
    by: str | None = None,
    at: Mapping[str, Any] | None = None,
    limits: Sequence[Any] | None = None,
    points: int = 600,
    curves: int | None = None,
    prob: float = 0.95,
    scale: str = "model",
    legend: bool = True,
    data: Any = None,
    ax: Axes | None = None,
) -> Figure:
    """The data, the mean, both bands and some posterior `curves` along the predictor `x`.

    Each level of the category `by` gets its own curve. Other predictors are held at their values
    in `at`, or else at typical ones.
    """
    if limits is not None and np.shape(limits) != (2,):
        raise ValueError(f"limits must be (low, high), not {limits!r}")
    if curves is not None:
        curves = count(curves, "curves", 0, MOST_CURVES)
    figure, ax = canvas.panel(ax)
    pen = Pen(taking_grids(result), ax, prob, scale)
    if isinstance(result.design, Design):
        predictors = Predictors.of(pen.result, data)
        x = _along(predictors, x)
        at = _checked_at(result.design, predictors, at or {})
        by = _split_by(predictors, by, at)
        points = count(points, "points", 2, MOST_GRID_POINTS)
        grid = pd.DataFrame({x: predictors.sweep(x, points, limits)})
        _formula_curves(pen, predictors, grid, by, at, curves)
    else:
        _matrix_curve(pen, x, data, DRAWN_CURVES if curves is None else curves)
    if limits is None:
        pen.clip()
    if legend:
        pen.legend()
    return figure


def _along(predictors: Predictors, x: Any) -> str:
    """The predictor to draw along: by default, the first numeric one."""
    if not predictors.numeric:
        other = "'means'" if predictors.names else "'effects' or 'weights'"
        raise ValueError(f"there is no numeric predictor to draw along; use kind={other}")
    if x is None:
        return predictors.numeric[0]
    return chosen(str(x), predictors.numeric, "numeric input")[0]


def _checked_at(design: Design, predictors: Predictors, at: Mapping[str, Any]) -> dict[str, Any]:
    """`at`, with each predictor and grouping column spelt as the model has it."""
    known = [*predictors.names, *_group_columns(design, predictors)]
    return {chosen(name, known, "predictor")[0]: value for name, value in dict(at).items()}


def _group_columns(design: Design, predictors: Predictors) -> list[str]:
    """The columns that name groups, but for any that is also a numeric predictor."""
    names = dict.fromkeys(name for factor in design.factors for name in factor.by)
    return [name for name in names if name not in predictors.numeric]


def _split_by(predictors: Predictors, by: str | None, at: dict[str, Any]) -> str | None:
    """The category whose levels get a curve each: by default, a lone one with few levels."""
    categories = predictors.categories
    if by is None:
        if len(categories) != 1 or categories[0] in at:
            return None
        return categories[0] if len(predictors.values[categories[0]]) <= MOST_COLOURS else None
    by = chosen(by, categories, "category")[0]
    if len(predictors.values[by]) > MOST_COLOURS:
        raise ValueError(f"{by} has over {MOST_COLOURS} levels to draw; choose one with at=")
    return by


def _formula_curves(
    pen: Pen,
    predictors: Predictors,
    grid: pd.DataFrame,
    by: str | None,
    at: dict[str, Any],
    curves: int | None,
) -> None:
    """One curve along the grid's only column, or one for each level of `by`."""
    [x] = grid.columns
    held = {name: predictors.typical(name) for name in predictors.names if name not in (x, by)}
    held |= at
    if curves is None:
        alone = by is None and not _group_columns(pen.result.design, predictors)
        curves = DRAWN_CURVES if alone else 0
    if by is None:
        _formula_curve(pen, predictors, grid, _Setting(x, held, tuple(at)), curves)
    else:
        levels = predictors.values[by]
        pen.crowded = len(levels) > MOST_OUTER_BANDS
        for i, level in enumerate(levels):
            pen.colour = f"C{i}"
            pen.level = f"{by} = {level}"
            setting = _Setting(x, held | {by: level}, (*at, by))
            _formula_curve(pen, predictors, grid, setting, curves)
    schema = pen.result.design.schema
    shown = {name: schema.decode_time(name, value) for name, value in held.items()}
    pen.ax.set_title(_title(shown), fontsize=9)
    canvas.label_x(pen.ax, x, grid[x], schema.dtypes.get(x))


def _title(held: dict[str, Any]) -> str:
    """The values held, in words."""
    if not held:
        return ""
    words = [
        f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}"
        for name, value in held.items()
    ]
    return fill("At " + plain(", ".join(words), most=160), width=90)


def _formula_curve(
    pen: Pen, predictors: Predictors, grid: pd.DataFrame, setting: _Setting, curves: int
) -> None:
    """One curve, with its bands and its rows."""
    design = pen.result.design
    rows = predictors.rows
    grouping = [name for factor in design.factors for name in factor.by]
    unset = [name for name in grouping if name not in (*setting.held, setting.x)]
    with_effects = any(name in setting.asked for name in grouping)

    grid = grid.assign(**setting.held, **dict.fromkeys(unset, NEW_GROUP))
    weight = design.weights or design.se
    if rows is not None and weight is not None and weight not in grid:
        grid[weight] = rows[weight].median()
    if rows is not None and design.noise:
        unset_noise = (name for name in design.noise.spread_columns if name not in grid)
        grid = grid.assign(**{name: predictors.typical(name) for name in unset_noise})
    grid = grid[_estimable(pen.result, grid)]
    if len(grid):
        with suppress_warnings(NewLevelWarning):
            table, where = _predict_bands(pen, grid, with_effects)
            where = " in a new group" if unset and not with_effects else where
            pen.bands(grid[setting.x], table, f"a new observation{where}")
            pen.draws(grid[setting.x], grid, curves, with_effects)
            lone_curve = not (with_effects or pen.level)
            if lone_curve and design.factors and set(design.factors[0].by) <= set(unset):
                _group_lines(pen, design.factors[0], grid, setting.x)
    if rows is not None:
        _adjusted_rows(pen, predictors, rows, setting)


def _predict_bands(pen: Pen, grid: pd.DataFrame, groups: bool) -> tuple[pd.DataFrame, str]:
    """Return the predictions along the grid, and any qualifier for the outer band's label."""
    result, noise = pen.result, pen.result.design.noise
    if noise and noise.clock:  # the points between two steps would make the band oscillate
        noise = replace(noise, clock=replace(noise.clock, tolerance=0.5))
        problem = replace(result.problem, design=replace(result.design, noise=noise))
        result = replace(result, problem=problem)
    try:
        return predicted(result, grid, prob=pen.prob, groups=groups), ""
    except FittedRowsRequiredError:
        result = replace(result, posterior=drop_saved_times(result.posterior))
        with suppress_warnings(UnconditionedWarning):
            table = predicted(result, grid, prob=pen.prob, groups=groups)
        return table, ", not interpolated"


def _estimable(result: Result, grid: pd.DataFrame) -> np.ndarray:
    """Where the fitted rows determine the curve. After ml or reml, an empty cell has none."""
    posterior = result.posterior
    if posterior.spec.undetermined is None:
        return np.ones(len(grid), bool)
    labels = [term.label for term in result.design.terms.terms]
    rows = columns_at(result.design, labels, grid)
    return ~inestimable(posterior.spec, posterior.stats, rows.X)


def _group_lines(pen: Pen, factor: Factor, grid: pd.DataFrame, x: str) -> None:
    """The mean curve of each of a factor's groups."""
    coarse = grid.iloc[:: len(grid) // GROUP_POINTS + 1]
    levels = [factor.levels.labels[i] for i in thinned(len(factor.levels), MOST_GROUPS)]
    groups = pd.DataFrame(levels, columns=factor.by)
    every_pair = groups.merge(coarse.drop(columns=list(factor.by)), how="cross")
    means = predict_curve(pen.result, every_pair)["curve"].to_numpy().reshape(len(levels), -1)
    some = share(len(levels), len(factor.levels), "levels")
    pen.lines(coarse[x], means, GREY, f"each {plain(factor.name)}{some}")


def _adjusted_rows(pen: Pen, predictors: Predictors, rows: pd.DataFrame, setting: _Setting) -> None:
    """The rows at the levels asked for, each moved along the fit to the other values held."""
    result = pen.result
    some = share(len(rows), predictors.total, "rows")
    matched = [name for name in setting.asked if name not in predictors.numeric]
    for name in matched:
        rows = _at_level(result.design, rows, name, setting.held[name])
    t = np.asarray(result.design.observed({name: rows[name].to_numpy() for name in rows}), float)

    moved = {name: value for name, value in setting.held.items() if name not in matched}
    if moved and len(rows):
        kept = _estimable(result, rows.assign(**moved))
        rows = rows[kept]
        t = t[kept]
    if moved and len(rows):
        after = predict_curve(result, rows.assign(**moved), groups=False)["curve"]
        before = predict_curve(result, rows, groups=False)["curve"]
        t = t + (after - before).to_numpy()
    label = "data, adjusted to those values" if moved else "data"
    pen.rows(rows[setting.x], t, label + some)


def _at_level(design: Design, rows: pd.DataFrame, name: str, level: Any) -> pd.DataFrame:
    """The rows whose column `name` holds this level."""
    if not len(rows):
        return rows
    codes, labels = factorise([design.schema.decode(name, rows[name].to_numpy())])
    is_level = Levels([level]).find(labels) == 0
    return rows[is_level[codes]]


def _matrix_curve(pen: Pen, x: Any, data: Any, curves: int) -> None:
    """Φ is known only at its own rows, so the curve joins those."""
    design = pen.result.design
    source = pen.result.problem.fitted_source() if data is None else design.open(data)
    rows = source.rows
    if x is None:
        label = "row"
        x = np.arange(len(rows))
    elif isinstance(x, str):
        [label] = chosen(x, design.names, "column")
        x = rows.X[:, design.names.index(label)]
    else:
        label = getattr(x, "name", None) or "x"
        x = np.squeeze(np.asarray(x))
    if x.shape != (len(rows),):
        raise ValueError(f"x must name a column of Phi, or hold a value for its {len(rows)} rows")

    keep = thinned(len(rows))
    keep = keep[np.argsort(x[keep], kind="stable")]
    new = rows.X[keep]
    if design.se:
        new = (new, rows.weight[keep] ** -0.5)
    elif design.weights:
        new = (new, rows.weight[keep])
    pen.bands(x[keep], predicted(pen.result, new, prob=pen.prob))
    pen.draws(x[keep], new, curves)
    pen.rows(x[keep], rows.t[keep], "data" + share(len(keep), len(rows), "rows"))
    canvas.label_x(pen.ax, label, x)
