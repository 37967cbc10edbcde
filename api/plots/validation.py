"""A validation's predictions beside what was held out."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from plumbfit.analysis.validation import Validation
from plumbfit.design.expressions import numeric
from plumbfit.plots import canvas
from plumbfit.plots.canvas import BLUE, GREY, INK, ORANGE, dots, plain, share, thinned

MOST_INTERVALS = 300
MOST_LEADS = 30  # bins of the time ahead


def validation(found: Validation) -> Figure:
    """Forecasts by time, and their error by lead; or else rows by prediction, and their errors."""
    table = found.predictions.assign(covered=found.covered)
    figure, (left, right) = canvas.panels(2, size=(5.2, 3.6))
    one_series = found.forward and not table.duplicated(["fold", "time"]).any()
    shown = table if one_series else table.iloc[thinned(len(table), MOST_INTERVALS)]
    if one_series:
        _forecasts(left, table)
        canvas.label_x(left, str(found.forward), table["time"].values, table["time"].dtype)
    else:
        order = shown.sort_values("mean")
        left.vlines(order["mean"], order["lower"], order["upper"], color=BLUE, alpha=0.2, lw=1)
        left.plot(order["mean"], order["mean"], color=BLUE, label="prediction, 95% interval")
        left.set_xlabel("predicted")
    x = shown["time" if one_series else "mean"]
    dots(left, x[shown["covered"]], shown["observed"][shown["covered"]], INK, label="held out")
    outside = ~shown["covered"]
    dots(left, x[outside], shown["observed"][outside], ORANGE, label="outside its interval")
    left.set_ylabel(plain(found.target))
    left.legend(fontsize=8, framealpha=0.7)

    if found.forward:
        _by_lead(right, table, found.forward)
    else:
        _by_fold(right, table)
    scores = f"RMSE {found.rmse:.3g}, coverage {found.coverage:.1%}"
    some = share(len(shown), len(table), "rows drawn")
    figure.suptitle(f"{plain(found.scheme.partition(';')[0], 60)}: {scores}{some}", size=11)
    return figure


def _forecasts(ax: Axes, table: pd.DataFrame) -> None:
    for _, fold in table.sort_values("time").groupby("fold"):
        ax.fill_between(fold["time"], fold["lower"], fold["upper"], color=BLUE, alpha=0.2, lw=0)
        ax.plot(fold["time"], fold["mean"], "-" if len(fold) > 1 else "o", color=BLUE, lw=1, ms=2)
        ax.axvline(fold["origin"].iloc[0], color=GREY, lw=0.5)
    ax.lines[0].set_label("forecast, 95% band")


def _by_lead(ax: Axes, table: pd.DataFrame, time: str) -> None:
    lead = table["time"] - table["origin"]
    lead = numeric(lead / pd.Timedelta(days=1) if lead.dtype.kind == "m" else lead, time)
    bins = np.ceil(np.round(lead / lead.max() * MOST_LEADS, 6))
    _errors(ax, table, bins, pd.Series(lead).groupby(bins).mean(), "-")
    ax.set_xlabel("days ahead" if table["time"].dtype.kind == "M" else f"{plain(time)}, ahead")


def _by_fold(ax: Axes, table: pd.DataFrame) -> None:
    _errors(ax, table, table["fold"].to_numpy(), np.unique(table["fold"]), "o")
    ax.set_xlabel("fold")
    ax.locator_params(axis="x", integer=True)


def _errors(ax: Axes, table: pd.DataFrame, bins: np.ndarray, x: np.ndarray, mark: str) -> None:
    """The root mean square error in each bin, beside what the model expected."""
    squares = pd.DataFrame({"met": table["observed"] - table["mean"], "own": table["sd"]}) ** 2
    roots = squares.groupby(bins).mean() ** 0.5
    ax.plot(x, roots["met"], mark, color=INK, label="as met")
    ax.plot(x, roots["own"], mark, color=BLUE, label="as the model expected")
    ax.set_ylim(0, 1.15 * ax.get_ylim()[1])
    ax.set_ylabel("root mean square error")
    ax.legend(fontsize=8, framealpha=0.7)
