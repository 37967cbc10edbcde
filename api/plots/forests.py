"""Forest plots: a dot and an interval for each weight, or for each group's effect."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from plumbfit.analysis import explained, summaries
from plumbfit.analysis.links import tails
from plumbfit.analysis.result import Result
from plumbfit.design.design import Design
from plumbfit.plots import canvas
from plumbfit.plots.canvas import BLUE, GREY, INK, Names, plain, share

MOST_LABELS = 50  # a taller forest is drawn small, without names
MOST_WEIGHTS = 40  # unless more are asked for by name
MOST_PREDICTORS = 25
MOST_LEVELS = 200  # more are shown by an even selection of their ranks
MOST_TERMS = 4  # that vary by one factor, side by side


def weights(
    result: Result, *, only: Names = None, prob: float = 0.95, ax: Axes | None = None
) -> Figure:
    """The weights' means and intervals. Of many, it shows those most sds from zero."""
    names = result.problem.spec.names
    if not names:
        raise ValueError("this model has only group effects; use kind='effects'")
    table = summaries.estimates(result.posterior, tails(prob)).iloc[: len(names)]
    if only is None:
        table = table[_worth_showing(result)]
        total = len(table)
        distance = abs(table["mean"] / table["sd"]).to_numpy()
        furthest = np.argsort(-distance)[:MOST_WEIGHTS]
        table = table.iloc[np.sort(furthest)]
    else:
        table = table.loc[canvas.chosen(only, names, "weight")]
        total = len(table)
    table = table.rename(summaries.titles(result.design))
    height = 0.6 + 0.23 * min(len(table), MOST_LABELS)
    figure, ax = canvas.panel(ax, (8, height))
    _forest(ax, table)
    if len(table) <= MOST_LABELS:
        _print_beside(ax, table)
    some = share(len(table), total, "weights: those most sds from zero")
    ax.set_xlabel(f"mean and {100 * prob:g}% interval{some}")
    return figure


def importance(result: Result, *, prob: float = 0.95, ax: Axes | None = None) -> Figure:
    """The predictors that move the curve most, all in the target's units."""
    table = explained.importance(result, prob)
    kept = table[table["sd"] > 0]
    if kept.empty:
        raise ValueError("no predictor moves the curve; use kind='weights'")
    shown = kept[:MOST_PREDICTORS]
    figure, ax = canvas.panel(ax, (7, 0.9 + 0.21 * len(shown)))
    _forest(ax, shown)
    target = plain(result.design.target.text)
    ax.set_xlabel(f"change in {target} for one sd of a predictor, with {100 * prob:g}% intervals")
    pruned = f"; {len(table) - len(kept):,} more were pruned" if len(kept) < len(table) else ""
    ax.set_title(
        f"Predictors by importance{share(len(shown), len(kept), 'are shown')}{pruned}", size=11
    )
    return figure


def _worth_showing(result: Result) -> np.ndarray:
    """A mask of the weights. It leaves out the intercept and splines, unless nothing else is left.

    The intercept would dwarf the rest, and a spline is read from its curve. Pruned weights go too.
    """
    design = result.design
    shown = np.array([name != "Intercept" for name in design.names])
    shown &= ~summaries.pruned(result.posterior)
    if not shown.any():
        return ~shown
    if isinstance(design, Design) and (shown & ~design.terms.in_splines).any():
        return shown & ~design.terms.in_splines
    return shown


def _print_beside(ax: Axes, table: pd.DataFrame) -> None:
    """Each interval in figures, since weights in different units may be too small to read off."""
    rows = summaries.formatted(table).to_dict("records")
    text = [f"{row['mean']} [{row['lower']}, {row['upper']}]" for row in rows]
    numbers = ax.secondary_yaxis("right")
    numbers.set_yticks(range(len(table)), text, size=8)
    numbers.tick_params(length=0)
    numbers.spines["right"].set_visible(False)


def effects(result: Result, *, group: str | None = None, prob: float = 0.95) -> Figure:
    """One factor's group effects, ranked by the first term, with a panel for each that varies."""
    factors = result.design.factors
    if not factors:
        raise ValueError("this model has no group terms; use kind='weights'")
    if group is None:
        group = factors[0].name
    table = summaries.effects(result.design, result.posterior, group, tails(prob))
    [factor] = [factor for factor in factors if factor.name == group]
    names = factor.names[:MOST_TERMS]
    by_term = [table.iloc[k :: len(factor.names)] for k in range(len(names))]

    levels = len(factor.levels)
    ranked = np.argsort(-by_term[0]["mean"].to_numpy())
    shown = ranked[np.linspace(0, levels - 1, min(levels, MOST_LEVELS)).round().astype(int)]
    named = levels <= MOST_LABELS
    width = 3.6 if len(names) < 3 else 2.6
    height = 0.9 + 0.2 * levels if named else 5
    figure, axes = canvas.panels(len(names), MOST_TERMS, (width, height))
    for ax, part, name in zip(axes, by_term, names, strict=True):
        _forest(ax, part.set_axis(factor.levels.text).iloc[shown], labelled=ax is axes[0])
        ax.set_xlabel(plain(name, most=28))
    axes[0].set_ylabel(plain(group) if named else f"{plain(group)}, ranked")
    some = share(len(shown), levels, "levels") + share(len(names), len(factor.names), "terms")
    figure.suptitle(f"Group effects, with {100 * prob:g}% intervals{some}", size=11)
    return figure


def _forest(ax: Axes, table: pd.DataFrame, labelled: bool = True) -> None:
    """A summary's rows, from the top down."""
    y = np.arange(len(table))
    few = len(table) <= MOST_LABELS
    ax.axvline(0, color=GREY, lw=0.6)
    ax.hlines(y, table["lower"], table["upper"], color=BLUE, lw=1.5 if few else 0.5)
    ax.plot(table["mean"], y, "o", color=INK, ms=4 if few else 1.5)
    ax.set_ylim(len(table) - 0.4, -0.6)
    labels = [plain(label) for label in table.index] if few and labelled else []
    ax.set_yticks(range(len(labels)), labels)
