"""Adjusted means and slopes along one predictor, for each level of another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from plumbfit.analysis import means as questions
from plumbfit.analysis.estimable import left_open
from plumbfit.analysis.grids import Population
from plumbfit.analysis.links import name_on_scale, resolve_link, tails, undone
from plumbfit.analysis.mixture import Mixture
from plumbfit.analysis.newrows import Groups
from plumbfit.analysis.result import Result
from plumbfit.plots import canvas
from plumbfit.plots.canvas import BLUE, GREY, INK, MOST_COLOURS, plain, share
from plumbfit.plots.predictors import Predictors, taking_grids

LINE_POINTS = 200
MOST_RUG = 500  # rows that are marked along the axis
DODGE = 0.4  # of the gap between levels, over which their intervals are spread
LEVEL_LETTERS = 24  # in all of an axis's levels; more are slanted
MANY_LEVELS = 15  # that need smaller type


@dataclass(frozen=True, eq=False)
class Sweep:
    """Where means are drawn: along x, at each value of any second predictor."""

    predictors: Predictors
    x: str
    xs: Any
    by: str | None = None
    levels: Any = (None,)
    held: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        predictors: Predictors,
        x: str,
        by: str | None,
        at: Mapping[str, Any],
        limits: Any = None,
    ) -> Sweep:
        """Each takes its values from `at`, or else its own: `by` its levels or a few numbers."""
        xs = np.ravel(at[x]) if x in at else predictors.sweep(x, LINE_POINTS, limits)
        levels: Any = (None,)
        if by is not None:
            levels = np.ravel(at[by]) if by in at else predictors.few(by)
        held = {name: value for name, value in at.items() if name not in (x, by)}
        if several := [name for name, value in held.items() if np.size(value) > 1]:
            raise ValueError(f"at= gives {several[0]} several values; name it as x or by")
        return cls(predictors, x, xs, by, levels[:MOST_COLOURS], held)

    @property
    def shape(self) -> tuple[int, int]:
        """(levels, points along x)."""
        return len(self.levels), len(self.xs)

    def build_options(self, **options: Any) -> questions.Options:
        """Return `options` with the `by` and `at` of a question whose answers have that shape."""
        values = {self.x: self.xs} if self.by is None else {self.by: self.levels, self.x: self.xs}
        at = self.predictors.forgotten | dict(self.held) | values
        return questions.Options(list(values), at, **options)

    def means(
        self, result: Result, prob: float, kept: Any = 1.0, **options: Any
    ) -> list[np.ndarray]:
        """The mean and its interval's ends, from the `kept` columns. An empty cell is NaN."""
        grid = self.build_options(**options).build_grid(result, None)
        averages = grid.average_design()
        averages = averages._replace(columns=averages.columns * kept)
        mixture = Mixture.of(result.posterior, questions.query(result, averages))
        gaps = left_open(result, averages.columns[:, :-1]) | ~grid.exists
        values = mixture.mean, *map(mixture.quantile, tails(prob))
        return [np.where(gaps, np.nan, x).reshape(self.shape) for x in values]

    def draw(self, ax: Axes, mean: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> None:
        """A line in its band, or a dot in its interval at each level of x."""
        predictors = self.predictors
        canvas.label_x(ax, self.x, self.xs, predictors.schema.dtypes.get(self.x))
        if predictors.is_category(self.x):
            self._intervals(ax, mean, lower, upper)
            some = share(len(self.xs), len(predictors.values[self.x]), "levels")
            ax.set_xlabel(plain(self.x) + some)
        else:
            for i, (colour, label) in enumerate(self._styles):
                ax.fill_between(self.xs, lower[i], upper[i], color=colour, alpha=0.25, lw=0)
                ax.plot(self.xs, mean[i], color=colour, label=label)
            if predictors.rows is not None:
                self._rug(ax, predictors.rows[self.x])
        if self.by is not None:
            total = len(predictors.values[self.by]) if predictors.is_category(self.by) else 0
            title = plain(self.by, most=20) + share(len(self.levels), total, "levels")
            ax.legend(title=title, fontsize=8, title_fontsize=8)

    @property
    def _styles(self) -> list[tuple[str, str]]:
        """Each level's colour, and its label after a space: Matplotlib hides one that starts _."""
        if self.by is None:
            return [(BLUE, "")]
        levels = [self.predictors.schema.decode_time(self.by, level) for level in self.levels]
        words = [f"{x:.4g}" if isinstance(x, float) else x for x in levels]
        return [(f"C{i}", f" {plain(word, most=20)}") for i, word in enumerate(words)]

    def _intervals(self, ax: Axes, mean: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> None:
        places = np.arange(len(self.xs))
        marks = "o" if self.by is None else "o-"
        for i, (colour, label) in enumerate(self._styles):
            dodged = places + DODGE * ((i + 0.5) / len(self.levels) - 0.5)
            ax.vlines(dodged, lower[i], upper[i], color=colour)
            ax.plot(dodged, mean[i], marks, ms=4, lw=0.9, color=colour, label=label)
        labels = [plain(level, most=16) for level in self.xs]
        style: dict[str, Any] = {"size": 9 if len(labels) < MANY_LEVELS else 5}
        if sum(map(len, labels)) > LEVEL_LETTERS:
            style |= {"rotation": 45, "ha": "right"}
        ax.set_xticks(places, labels, **style)
        ax.set_xlim(-0.5, len(places) - 0.5)

    def _rug(self, ax: Axes, x: pd.Series) -> None:
        """Marks along the foot of the axes, where the rows lie."""
        marks = x[x.between(min(self.xs), max(self.xs))].iloc[:: len(x) // MOST_RUG + 1]
        foot = ax.get_xaxis_transform()
        ax.plot(marks, np.zeros(len(marks)), "|", c=INK, alpha=0.3, transform=foot)


def in_order(predictors: Predictors, names: Sequence[str]) -> list[str]:
    """Predictors by their claim to the x axis: numbers, then visits, then the most levels."""

    def claim(name: str) -> tuple[bool, bool, int]:
        if not predictors.is_category(name):
            return len(predictors.few(name)) <= 2, False, 0
        levels = predictors.values[name]
        return True, any(isinstance(x, str | bool) for x in levels), -len(levels)

    return sorted(names, key=claim)


def means(
    result: Result,
    *,
    x: str | None = None,
    by: str | None = None,
    at: Mapping[str, Any] | None = None,
    over: Any = None,
    groups: Groups = True,
    prob: float = 0.95,
    scale: str = "model",
    data: Any = None,
    ax: Axes | None = None,
) -> Figure:
    """Adjusted means along `x` for each level of `by`: by default, the first interaction's."""
    result = taking_grids(result)
    link = resolve_link(result.problem, scale)
    sweep = _chosen(result, Predictors.of(result, data), x, by, at, categorical=True)
    figure, ax = canvas.panel(ax, (6.5, 4))
    targets = sweep.means(result, prob, over=over, groups=groups)
    sweep.draw(ax, *(undone(values, link) for values in targets))
    ax.set_ylabel(plain(name_on_scale(result.design.target, link)))
    ax.set_title(f"Adjusted means, with {100 * prob:g}% intervals{_at(sweep)}", size=11)
    return figure


def slopes(
    result: Result,
    *,
    x: str | None = None,
    by: str | None = None,
    at: Mapping[str, Any] | None = None,
    over: Any = None,
    groups: Groups = True,
    limits: Any = None,
    prob: float = 0.95,
    scale: str = "model",
    data: Any = None,
    ax: Axes | None = None,
) -> Figure:
    """The derivative of the adjusted mean along `x`, for each level of `by`."""
    result = taking_grids(result)
    sweep = _chosen(result, Predictors.of(result, data), x, by, at, False, limits)
    options = sweep.build_options(over=over, groups=groups, prob=prob, scale=scale)
    grid = options.build_grid(result, None)
    table = questions.compute_slopes(result, sweep.x, grid, options)
    values = np.full((3, len(grid.exists)), np.nan)
    values[:, grid.exists] = table[["mean", "lower", "upper"]].to_numpy().T
    figure, ax = canvas.panel(ax, (6.5, 4))
    sweep.draw(ax, *values.reshape(3, *sweep.shape))
    ax.axhline(0, color=GREY, lw=0.6)
    name = name_on_scale(result.design.target, resolve_link(result.problem, scale))
    unit = "day" if result.design.schema.is_datetime(sweep.x) else f"unit of {sweep.x}"
    ax.set_ylabel(f"{plain(name, 24)} per {plain(unit, 30)}")
    ax.set_title(f"Slope, with its {100 * prob:g}% band{_at(sweep)}", size=11)
    return figure


def _chosen(
    result: Result,
    predictors: Predictors,
    x: str | None,
    by: str | None,
    at: Mapping[str, Any] | None,
    categorical: bool,
    limits: Any = None,
) -> Sweep:
    """The sweep asked for. Unless it is told, it prefers a `categorical` x, or else a number."""
    population = Population(result.problem)
    at = dict(zip(population.named(list(at or ())), (at or {}).values(), strict=True))
    by = by and population.named(by)[0]
    free = [name for name in population.names if name != by and np.size(at.get(name, (0, 0))) > 1]
    terms = sorted(result.design.terms.terms, key=lambda term: -len(term.columns))
    if x is None:
        usable = [name for name in free if predictors.is_category(name) == categorical] or free
        if not usable:
            raise ValueError("there is no predictor to draw along; use kind='weights'")
        together = ([name for name in term.columns if name in usable] for term in terms)
        x = in_order(predictors, next(filter(None, together), usable))[0]
    [x] = population.named(x)
    if by is None:
        partners = (name for term in terms if x in term.columns for name in term.columns)
        by = next((n for n in partners if n != x and n in free and predictors.is_category(n)), None)
    if by == x:
        raise ValueError(f"{x} is both x and by; choose two predictors")
    return Sweep.of(predictors, x, by, at, limits)


def _at(sweep: Sweep) -> str:
    words = ", ".join(f"{name} = {np.ravel(value)[0]}" for name, value in sweep.held.items())
    return f", at {plain(words, most=50)}" if words else ""
