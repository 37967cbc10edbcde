"""Drawing a fit's curves, bands and rows on one axes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from plumbfit.analysis import drawing
from plumbfit.analysis.links import invert_interval, name_on_scale, resolve_link, undone
from plumbfit.analysis.result import Result
from plumbfit.plots.canvas import BLUE, INK, ORANGE, dots, plain, thinned
from plumbfit.plots.predictors import predicted


def predict_curve(result: Result, new: Any, **options: Any) -> pd.DataFrame:
    """Predict only the curve, which never depends on the fitted residuals."""
    problem = replace(result.problem, design=result.design.without_noise())
    return predicted(replace(result, problem=problem), new, **options)


class Pen:
    """Takes values on the model's scale, and draws them on that scale or the response's."""

    def __init__(self, result: Result, ax: Axes, prob: float, scale: str) -> None:
        self.result = result
        self.ax = ax
        self.prob = prob
        self.colour = BLUE
        self.level = (
            ""  # the legend's words for the level being drawn, if there is a curve for each
        )
        self.crowded = False  # with too many curves for their outer bands to be told apart
        self._in_view: list[float] = []  # heights that must stay in view
        self._level_labels: set[str] = set()
        target = result.design.target
        self._link = resolve_link(result.problem, scale)
        self.label = plain(name_on_scale(target, self._link))
        ax.set_ylabel(self.label)

    def bands(self, x: Any, table: pd.DataFrame, outer: str = "a new observation") -> None:
        """A table of predictions: the bands for an observation and for the curve, and the mean."""
        if not self.crowded and table["lower"].notna().all():
            self.band(x, table["lower"], table["upper"], outer, opacity=0.13)
        self.curve(x, table)
        conditional = table["mean"].where(table["mean"] != table["curve"])
        if conditional.notna().any():
            label = "forecast or interpolation"
            self.ax.plot(x, self.heights(conditional), "--", c=self.colour, zorder=4, label=label)

    def curve(self, x: Any, table: pd.DataFrame) -> None:
        """The curve's band and its mean."""
        self.band(x, table["curve_lower"], table["curve_upper"], "the curve", opacity=0.3)
        if self.level:
            label = f" {plain(self.level)}"  # Matplotlib hides a label that starts with _
            self._level_labels.add(label)
        else:
            label = "median" if self._link and not self._link.is_affine else "mean"
        self.ax.plot(
            x, self.heights(table["curve"]), color=self.colour, lw=1.6, zorder=4, label=label
        )

    def lines(self, x: Any, curves: np.ndarray, colour: str, label: str) -> None:
        """Thin curves (curves, points), with one entry in the legend."""
        if len(curves):
            self.ax.plot(x, self.heights(curves).T, color=colour, lw=0.7, alpha=0.6)
            self.ax.lines[-1].set_label(label)

    def draws(self, x: Any, new: Any, n: int, groups: bool = True) -> None:
        """n random draws of the curve at the rows `new`."""
        if not n:
            return
        if self.result.posterior.by_likelihood:
            label = "curves from the estimate's covariance"
        else:
            label = "posterior curves" if self.result.problem.stats.n else "prior curves"
        draws = drawing.draws(self.result, new, groups=groups)
        colour = self.colour if self.level else ORANGE
        self.lines(x, draws[thinned(len(draws), n)], colour, label)

    def rows(self, x: Any, t: Any, label: str) -> None:
        """The data, as dots."""
        if len(x):
            heights = self.heights(t)
            dots(self.ax, x, heights, self.colour if self.level else INK, zorder=3, label=label)
            self._in_view += [heights.min(), heights.max()]

    def clip(self) -> None:
        """Keep the view near the rows and bands, or a polynomial's wild ends would flatten them."""
        low = min(self._in_view, default=0)
        high = max(self._in_view, default=0)
        if high > low:
            bottom, top = self.ax.get_ylim()
            self.ax.set_ylim(max(bottom, 2 * low - high), min(top, 2 * high - low))

    def legend(self) -> None:
        """One entry for each label, with the levels first."""
        handles, labels = self.ax.get_legend_handles_labels()
        by_label = dict(zip(labels, handles, strict=True))
        labels = sorted(by_label, key=lambda label: label not in self._level_labels)
        self.ax.legend([by_label[label] for label in labels], labels, fontsize=8, framealpha=0.7)

    def heights(self, t: Any) -> np.ndarray:
        """Values of the target, on the scale that is drawn."""
        return undone(np.asarray(t), self._link)

    def band(self, x: Any, lower: pd.Series, upper: pd.Series, what: str, opacity: float) -> None:
        """One band, which is for `what`."""
        low, high = invert_interval([np.asarray(lower), np.asarray(upper)], self._link)
        label = f"{100 * self.prob:g}% for {what}"
        self.ax.fill_between(x, low, high, color=self.colour, alpha=opacity, lw=0, label=label)
        for ends, probability in ((low, 0.25), (high, 0.75)):
            if (is_finite := np.isfinite(ends)).any():  # not past the pole of a target like 1 / y
                self._in_view.append(np.quantile(ends[is_finite], probability))
