"""A sampler's draws: beside the exact posterior, and chain by chain."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from plumbfit.analysis.result import Result
from plumbfit.inference.oracle.chains import flat
from plumbfit.inference.verifier.diagnostics import autocorrelation_time
from plumbfit.plots import canvas, contours, with_arviz
from plumbfit.plots.canvas import BLUE, GREY, ORANGE, Names, chosen, dots, plain, share, thinned
from plumbfit.plots.sides import Sides, free_names, pick, quantities

# How many quantities are shown, unless `only` names them.
MARGINALS = 9
PAIRED = 4
TRACES = 6

MOST_PAIRED = 6  # which make 15 panels
MOST_DOTS = 2000  # more draws would hide the contours
BARS = 40  # of a histogram
BAR_RANGE = (0.001, 0.999)  # the quantiles that it spans
LINE_RANGE = (0.0005, 0.9995)  # those that the exact density spans
LINE_EDGES = 80  # between which that density is averaged
ROUGH_LINE_EDGES = 30  # fewer, if it comes from importance sampling and not from quadrature
NO_SPREAD = 1e-13  # a range below this share of its values is only rounding

ECDF_GRID = np.linspace(0, 1, 101)
ECDF_SIZE = 0.05  # the chance that right draws leave the band, anywhere in any panel
ECDF_SLACK = 1e-12  # for rounding, where the band has no width
BAND_SIMULATIONS = 4000
LEAST_THINNED = 10  # draws that are kept from each chain


def marginals(
    result: Result, *, only: Names = None, draws: Any = None, names: Mapping[str, Any] | None = None
) -> Figure:
    """A histogram of each quantity's draws, under its exact density."""
    sides = _with_draws(result, draws, names)
    shown = pick(sides.spec, only, MARGINALS)
    figure, axes = canvas.panels(len(shown), size=(3.3, 2.0))
    for ax, name in zip(axes, shown, strict=True):
        _marginal(ax, sides, name)
    _title(figure, sides, "Draws (bars) and the exact posterior (line)", shown)
    return figure


def pairs(
    result: Result, *, only: Names = None, draws: Any = None, names: Mapping[str, Any] | None = None
) -> Figure:
    """The draws of each pair of quantities, within the exact posterior's contours."""
    sides = _with_draws(result, draws, names)
    shown = pick(sides.spec, only, PAIRED)
    if not 2 <= len(shown) <= MOST_PAIRED:
        raise ValueError(
            f"pairs take 2 to {MOST_PAIRED} quantities, not {len(shown)}; use kind='marginals'"
        )
    every_pair = list(combinations(shown, 2))
    figure, axes = canvas.panels(len(every_pair), size=(3.3, 3.0))
    for ax, (x, y) in zip(axes, every_pair, strict=True):
        _pair(ax, sides, sides.joint, x, y)
    _title(figure, sides, "Draws, and the exact 50, 90 and 99% regions", shown)
    return figure


def hyper(
    result: Result,
    *,
    only: Names = None,
    draws: Any = None,
    names: Mapping[str, Any] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """The exact posterior of one or two hyperparameters, with the draws if there are any."""
    sides = Sides.of(result, draws, names)
    free = free_names(sides.spec)
    if not free:
        raise ValueError("no hyperparameter of this fit has a posterior; use kind='evidence'")
    # By default the first two, with the first on the y axis.
    shown = list(reversed(free[:2])) if only is None else chosen(only, free, "free hyperparameter")
    if len(shown) > 2:
        raise ValueError("only= takes one or two hyperparameters here; for more use kind='pairs'")
    figure, ax = canvas.panel(ax, (6.5, 4.5))
    if len(shown) == 1:
        _marginal(ax, sides, shown[0])
        title = "The exact posterior's density"
    else:
        _pair(ax, sides, sides.hypers, *shown)
        title = "The exact posterior's 50, 90 and 99% regions"
    if sides.chains:
        title += ", and the draws"
    ax.set_title(title, size=11)
    return figure


def ecdf(
    result: Result, *, only: Names = None, draws: Any = None, names: Mapping[str, Any] | None = None
) -> Figure:
    """The draws' distribution function less the exact one. It is orange if it leaves its band."""
    sides = _with_draws(result, draws, names)
    shown = pick(sides.spec, only, MARGINALS)
    figure, axes = canvas.panels(len(shown), size=(3.3, 2.0))
    for ax, name in zip(axes, shown, strict=True):
        ax.set_title(plain(name, most=30), size=10)
        _ecdf(ax, sides, name, ECDF_SIZE / len(shown))
    _title(figure, sides, "Sampled less exact CDF, in a simultaneous 95% band", shown)
    return figure


def trace(result: Result, *, only: Names = None) -> Figure:
    """Each chain's draws in order, with any divergences marked."""
    spec = result.problem.spec
    chains = result.posterior.sampled
    if not chains:
        raise ValueError(f"a fit by {result.method!r} has no chains; fit by method='nuts'")
    values = quantities(spec, flat(chains.theta), flat(chains.coordinates))
    shown = pick(spec, only, TRACES)
    by_chain = [values[name].reshape(result.posterior.shape) for name in shown]
    figure, axes = canvas.panels(len(shown), across=2, size=(5, 1.7))
    with_arviz.traces(axes, by_chain, chains.stats.get("diverging"))
    for ax, name in zip(axes, shown, strict=True):
        ax.set_title(plain(name), size=10)
    some = share(len(shown), len(values), "quantities")
    figure.suptitle(f"Each chain, draw by draw{some}", size=11)
    return figure


def _with_draws(result: Result, draws: Any, names: Mapping[str, Any] | None) -> Sides:
    """Both sides, for a plot that cannot do without draws."""
    sides = Sides.of(result, draws, names)
    if not sides.chains:
        raise ValueError(
            f"a fit by {result.method!r} has no sampler's draws to compare; "
            "fit by method='nuts', pass draws=, or use kind='weights'"
        )
    return sides


def _title(figure: Figure, sides: Sides, text: str, shown: Sequence[str]) -> None:
    """Title the figure, and say what it leaves out or cannot test."""
    spec = sides.spec
    text += share(len(shown), len(spec.free) + len(spec.names), "quantities")
    if sides.chains and sides.chains.form == "collapsed" and set(shown) & set(spec.names):
        text += "\nThe weights were drawn exactly, given the sampled hyperparameters"
    figure.suptitle(text, size=11)


def _marginal(ax: Axes, sides: Sides, name: str) -> None:
    """One quantity's exact density, over a histogram of any draws."""
    ax.set(xlabel=sides.label(name), yticks=[])
    ax.spines["left"].set_visible(False)
    x, cdf = sides.margin(name)
    ends = np.interp(BAR_RANGE, cdf, x)
    if sides.chains:
        ends = np.append(ends, np.quantile(sides.sampled[name], BAR_RANGE))
    if np.ptp(ends) <= NO_SPREAD * abs(ends).max():  # a weight pruned to zero
        ax.axvline(ends[0], color=ORANGE)
        return
    if sides.chains:
        draws = sides.sampled[name]
        counts, edges = np.histogram(draws, np.linspace(ends.min(), ends.max(), BARS + 1))
        ax.stairs(counts / len(draws) / np.diff(edges), edges, fill=True, color=BLUE, alpha=0.45)
    rough = name not in sides.spec.names and sides.exact.points.cdfs is None
    low, high = np.interp(LINE_RANGE, cdf, x)
    edges = np.linspace(low, high, ROUGH_LINE_EDGES if rough else LINE_EDGES)
    density = np.diff(np.interp(edges, x, cdf)) / np.diff(edges)
    ax.plot((edges[1:] + edges[:-1]) / 2, density, color=ORANGE)


def _pair(ax: Axes, sides: Sides, exact: dict[str, np.ndarray], x: str, y: str) -> None:
    """The contours of two quantities' `exact` draws, over any of the sampler's."""
    ax.set(xlabel=sides.label(x), ylabel=sides.label(y))
    if sides.chains:
        keep = thinned(len(sides.sampled[x]), MOST_DOTS)
        dots(ax, sides.sampled[x][keep], sides.sampled[y][keep], BLUE)
    contours.regions(ax, exact[x], exact[y], sides.exact.points.effective)


def _ecdf(ax: Axes, sides: Sides, name: str, size: float) -> None:
    """One quantity's panel. Right draws are uniform once put through the exact CDF."""
    assert sides.chains
    x, cdf = sides.margin(name)
    if not np.ptp(x):
        return
    uniforms = np.interp(sides.sampled[name], x, cdf).reshape(sides.chains.theta.shape[:2])
    uniforms = _nearly_independent(uniforms)
    n = len(uniforms)
    widening = np.sqrt(1 + 2 * n / sides.exact.points.effective)  # for the exact side's own error
    half_width = _band(n, size) * widening
    gap = np.searchsorted(np.sort(uniforms), ECDF_GRID) / n - ECDF_GRID
    gap[-1] = 0  # even if some draws lie at one exactly
    outside = (abs(gap) > half_width + ECDF_SLACK).any()
    ax.fill_between(ECDF_GRID, -half_width, half_width, color=GREY, alpha=0.25, lw=0)
    ax.plot(ECDF_GRID, gap, color=ORANGE if outside else BLUE)
    ax.set_xlabel(f"exact quantile ({n:,} thinned draws)", size=9)


def _nearly_independent(uniforms: np.ndarray) -> np.ndarray:
    """Draws (chains, draws), thinned by the autocorrelation of their place and spread; flat."""
    time = autocorrelation_time(np.stack([uniforms, abs(uniforms - 0.5)], axis=2)).max()
    # Chains that disagree look endlessly correlated; a few draws from each still show it.
    longest_step = max(uniforms.shape[1] // LEAST_THINNED, 1)
    step = int(np.clip(np.ceil(2 * time - 1), 1, longest_step))
    return uniforms[:, ::step].ravel()


@lru_cache(maxsize=16)
def _band(n: int, size: float) -> np.ndarray:
    """The half-width that the ECDF of n uniform draws leaves, anywhere, with chance `size`."""
    rng = np.random.default_rng(0)
    ecdfs = rng.multinomial(n, np.diff(ECDF_GRID), BAND_SIMULATIONS).cumsum(axis=1) / n
    sd = np.sqrt(ECDF_GRID * (1 - ECDF_GRID) / n)
    scores = (ecdfs[:, :-1] - ECDF_GRID[1:-1]) / sd[1:-1]
    return np.quantile(abs(scores).max(axis=1), 1 - size) * sd
