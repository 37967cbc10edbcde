"""A panel for each subject or series: its rows with its own curve, or with its forecast."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from plumbfit.analysis.folds import length_of
from plumbfit.analysis.recalling import fitted_rows
from plumbfit.analysis.result import Result
from plumbfit.design.design import Design
from plumbfit.design.expressions import numeric
from plumbfit.design.levels import Levels
from plumbfit.plots import canvas
from plumbfit.plots.adjusted import in_order
from plumbfit.plots.canvas import GREY, MOST_PANELS, ORANGE, chosen, dots, plain, share, thinned
from plumbfit.plots.pen import Pen, predict_curve
from plumbfit.plots.predictors import Predictors, predicted, taking_grids
from plumbfit.tables.source import Batch, in_memory, open_source

MOST_SUBJECTS = 20
ACROSS = 5
POINTS = 60  # along each subject's curve
HISTORY = 4  # lengths of the forecast that are shown before it
LEAST_HISTORY = 30  # rows
MOST_STEPS = 2000  # of a forecast that is laid out from its horizon


def subjects(
    result: Result,
    *,
    group: str | None = None,
    x: str | None = None,
    only: Any = None,
    prob: float = 0.95,
    scale: str = "model",
    data: Any = None,
) -> Figure:
    """Some groups' rows along `x`, each with its own curve and the population's."""
    result = result.holding(data)
    groupings = _groupings(result.design)
    if not groupings:
        raise ValueError("this model has no group terms or series; use kind='curve'")
    group = next(iter(groupings)) if group is None else chosen(group, list(groupings), "factor")[0]
    by, levels = groupings[group]
    places = thinned(len(levels), MOST_SUBJECTS)
    if only is not None:
        names = chosen([str(level) for level in np.ravel(only)], levels.text, "level")
        places = np.array([levels.text.index(name) for name in names])
    predictors = Predictors.of(result, None)
    batches = (result.design.complete(b)[0] for b in result.problem.fitted_source().batches())
    tables = _rows_of(batches, by, levels, places)
    x = _within(predictors, tables) if x is None else chosen(x, predictors.names, "predictor")[0]

    figure, axes = canvas.panels(len(places), ACROSS, (2.1, 1.7))
    result = taking_grids(result)
    for ax, place, rows in zip(axes, places, tables, strict=True):
        pen = Pen(result, ax, prob, scale)
        _subject(pen, predictors, rows, x)
        ax.set_title(plain(levels.text[place], most=20), size=9, pad=2)
        ax.set(xlabel="", ylabel="")
    for ax in axes[1:]:
        ax.sharex(axes[0])
        ax.sharey(axes[0])
    axes[0].autoscale()
    figure.supxlabel(plain(x), size=10)
    figure.supylabel(pen.label, size=10)
    some = share(len(places), len(levels), "levels")
    dashed = "; the population's is dashed" if result.design.factors else ""
    figure.suptitle(f"Each {plain(group)}'s curve and {100 * prob:g}% band{dashed}{some}", size=11)
    return figure


def _subject(pen: Pen, predictors: Predictors, rows: pd.DataFrame, x: str) -> None:
    """The curve runs over a grid if nothing else changes between the rows, and else joins them."""
    labelled = predictors.is_category(x)

    def along(table: pd.DataFrame) -> np.ndarray:
        column = table[x].to_numpy()
        return Levels(predictors.values[x]).locate([column]) if labelled else column

    grid = rows = rows.iloc[np.argsort(along(rows))]
    steady = all(rows[name].nunique() == 1 for name in predictors.names if name != x)
    if steady and not labelled:
        xs = predictors.sweep(x, POINTS, (rows[x].iloc[0], rows[x].iloc[-1]))
        grid = rows.iloc[[0] * POINTS].assign(**{x: xs})
    own = predict_curve(pen.result, grid, prob=pen.prob)
    pen.curve(along(grid), own)
    if len(rows) == 1:  # whose band has no width
        ends = pen.heights(own[["curve_lower", "curve_upper"]].iloc[0])
        pen.ax.vlines(along(rows), *ends, color=pen.colour, alpha=0.3, lw=4)
    if pen.result.design.factors:
        population = predict_curve(pen.result, grid, groups=False)["curve"]
        pen.ax.plot(along(grid), pen.heights(population), "--", color=GREY, lw=1)
    pen.rows(along(rows), _observed(pen.result.design, rows), "data")
    canvas.label_x(pen.ax, x, along(rows), pen.result.design.schema.dtypes.get(x))
    if labelled:
        names = [plain(level, most=8) for level in predictors.values[x]]
        pen.ax.set_xticks(range(len(names)), names, size=7)


def forecast(
    result: Result,
    *,
    new: Any = None,
    horizon: Any = None,
    x: str | None = None,
    prob: float = 0.95,
    scale: str = "model",
    data: Any = None,
) -> Figure:
    """The last rows of each series, and the forecast of the rows `new` or up to a `horizon`."""
    if (new is None) == (horizon is None):
        raise ValueError("give the rows to forecast as new=, or how far ahead as horizon=")
    design = result.design
    groupings = _groupings(design)
    if result.problem.source is None:  # rows to forecast may lie before the end of their series
        result = result.holding(data)
    by, levels = next(reversed(groupings.values()), ((), Levels([()])))
    places = thinned(len(levels), MOST_PANELS)
    time = () if x is None else (x,)
    future = None
    if new is not None:
        [batch] = in_memory(design.open(new, target=False)).batches()
        others = open_source(new, [], optional=[*design.target.columns, *time])
        [whole] = in_memory(others).batches()
        future = pd.DataFrame(whole.columns | batch.columns)
        if x is not None and x not in future:
            raise ValueError(f"the rows to forecast need the column {x!r}")
        of_future = _places(batch, by, levels)
        places = np.unique(of_future)
        places = places[places >= 0][:MOST_PANELS]
        if not places.size:
            raise ValueError(f"new= holds none of the fitted levels of {':'.join(by)}")
    tables = _rows_of([fitted_rows(result.problem, time, data, False)], by, levels, places)
    x = x or _time(design, tables[0], future)

    figure, axes = canvas.panels(len(places), size=(7.5, 4) if len(places) == 1 else (3.4, 2.4))
    for ax, place, rows in zip(axes, places, tables, strict=True):
        if future is None:
            ahead = _ahead(design, rows, x, by, horizon)
        else:
            ahead = future[of_future == place].sort_values(x)
        _forecast(Pen(taking_grids(result), ax, prob, scale), rows.sort_values(x), ahead, x)
        ax.set_title(plain(levels.text[place]), size=9)
    axes[0].legend(fontsize=8, framealpha=0.7)
    figure.suptitle(f"Forecast{share(len(places), len(levels), 'series')}", size=11)
    return figure


def _forecast(pen: Pen, rows: pd.DataFrame, ahead: pd.DataFrame, x: str) -> None:
    design = pen.result.design
    last = rows[x].iloc[-1]
    recent = np.count_nonzero(rows[x] >= last - HISTORY * (ahead[x].iloc[-1] - last))
    rows = rows[-max(recent, LEAST_HISTORY) :]
    rows = rows.iloc[thinned(len(rows))]
    fitted = predict_curve(pen.result, rows)["curve"]
    pen.ax.plot(rows[x], pen.heights(fitted), color=GREY, lw=1, label="fitted curve")
    pen.rows(rows[x], _observed(design, rows), "data")
    table = predicted(pen.result, ahead, prob=pen.prob)
    pen.band(ahead[x], table["lower"], table["upper"], "a new observation", opacity=0.25)
    mark = "o" if len(ahead) == 1 else "-"
    pen.ax.plot(ahead[x], pen.heights(table["mean"]), mark, color=pen.colour, label="forecast")
    if all(name in ahead for name in design.target.columns):
        truth = pen.heights(_observed(design, ahead))
        dots(pen.ax, ahead[x], truth, ORANGE, zorder=3, label="what happened")
    canvas.label_x(pen.ax, x, rows[x], design.schema.dtypes.get(x))


def _ahead(
    design: Design, rows: pd.DataFrame, x: str, by: tuple[str, ...], horizon: Any
) -> pd.DataFrame:
    """The series' last row, carried on at its usual step."""
    of_noise = design.noise.formula.time if design.noise else None
    for name in [*design.formula.predictors, *(of_noise.columns if of_noise else ())]:
        if name != x and (not by or rows[name].nunique() > 1):
            raise ValueError(f"a forecast needs the future of {name}; give the rows as new=")
    times = np.unique(numeric(rows[x], x))
    is_date = rows[x].dtype.kind == "M"
    reach = length_of(horizon, is_date)
    step = max(np.median(np.diff(times)) if len(times) > 1 else reach, reach / MOST_STEPS)
    if not 0 < step <= reach:
        raise ValueError(f"horizon must be at least one step of {x}, {step:g}")
    gaps: Any = step * np.arange(1, int(reach / step + 1e-9) + 1)
    last = rows.sort_values(x).iloc[[-1] * len(gaps)].drop(columns=list(design.target.columns))
    ahead = last.assign(**{x: rows[x].max() + (pd.to_timedelta(gaps, "D") if is_date else gaps)})
    clock = design.noise.clock if design.noise and of_noise and of_noise.column == x else None
    if clock and clock.weekdays and is_date:
        dates = pd.Series(design.schema.decode(x, ahead[x].to_numpy()))
        is_business_day = dates.dt.weekday.isin(clock.weekdays).to_numpy()
        return ahead[is_business_day] if is_business_day.any() else ahead
    return ahead


def _time(design: Design, rows: pd.DataFrame, future: pd.DataFrame | None) -> str:
    """The noise's time; or the first predictor that holds dates, or whose future is all later."""
    names = [name for name in design.formula.predictors if rows[name].dtype.kind in "fiuM"]
    if design.noise and design.noise.formula.time and design.noise.formula.time.column:
        names.insert(0, design.noise.formula.time.column)
    if future is not None:
        names = [name for name in names if name in future and future[name].min() > rows[name].max()]
    if not names:
        raise ValueError("no column of the model runs on past the fitted rows; name the time as x=")
    return names[0]


def _groupings(design: Any) -> dict[str, tuple[tuple[str, ...], Levels]]:
    """The columns and the levels of each grouping factor, and lastly of the noise's series."""
    if not isinstance(design, Design):
        raise ValueError("a model made from a matrix has no subjects or times; use kind='curve'")
    found = {factor.name: (factor.by, factor.levels) for factor in design.factors}
    if design.noise and design.noise.series is not None:
        by = design.noise.formula.series
        found[":".join(by)] = (by, design.noise.series)
    return found


def _places(batch: Batch, by: tuple[str, ...], levels: Levels) -> np.ndarray:
    """Each row's place among the levels."""
    if not by:
        return np.zeros(len(batch), np.intp)
    if absent := [name for name in by if name not in batch.columns]:
        raise ValueError(f"the rows to forecast need the column {absent[0]!r}")
    return levels.locate([batch.decode(name) for name in by])


def _rows_of(
    batches: Iterable[Batch], by: tuple[str, ...], levels: Levels, places: np.ndarray
) -> list[pd.DataFrame]:
    """The fitted rows of each of some levels."""
    parts = []
    for batch in batches:
        own = _places(batch, by, levels)
        parts.append(pd.DataFrame(batch.columns, own)[np.isin(own, places)])
    table = pd.concat(parts)
    return [table.loc[[place]].reset_index(drop=True) for place in places]


def _within(predictors: Predictors, tables: list[pd.DataFrame]) -> str:
    """The likeliest of the predictors that change within a subject."""
    changing = [n for n in predictors.names if any(rows[n].nunique() > 1 for rows in tables)]
    if not changing:
        raise ValueError("no predictor changes within a group; use kind='effects'")
    return in_order(predictors, changing)[0]


def _observed(design: Design, rows: pd.DataFrame) -> np.ndarray:
    target = design.observed if {*design.observed.columns} <= {*rows} else design.target
    return np.asarray(target({name: rows[name].to_numpy() for name in rows}), float)
