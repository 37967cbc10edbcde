"""The effects plot: adjusted means along each predictor, or each pair that interacts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import binary_dilation

from plumbfit.analysis.result import Result
from plumbfit.design.bases import Fourier
from plumbfit.design.design import Design
from plumbfit.design.formula import Term
from plumbfit.plots import canvas
from plumbfit.plots.adjusted import Sweep, in_order
from plumbfit.plots.canvas import MOST_PANELS, Names, plain, share
from plumbfit.plots.predictors import Predictors, taking_grids

SURFACE_POINTS = 40  # along each side
CYCLES = 2  # of a periodic term; more would only repeat them


class _Panel(NamedTuple):
    """One or two predictors; or a cycle, which is drawn apart from its input's trend."""

    names: tuple[str, ...]
    cycle: Term | None = None


def terms(result: Result, *, only: Names = None, prob: float = 0.95, data: Any = None) -> Figure:
    """A panel for each: lines, intervals by level, or a surface over two numbers."""
    result = taking_grids(result)
    design = result.design
    predictors = Predictors.of(result, data)
    known = {term.label: term for term in design.terms.terms if term.atoms}
    if not known:
        raise ValueError(
            "the model has no terms but its intercept; use kind='weights' or 'effects'"
        )
    cycles = _cycles(design)
    if only is None:
        every = _panels(predictors, _widest(list(known.values()), cycles), cycles)
        panels = every[:MOST_PANELS]
    else:
        asked = [known[label] for label in canvas.chosen(only, list(known), "term")]
        panels = every = _panels(predictors, asked, cycles)

    figure, axes = canvas.panels(len(panels), size=(3.3, 2.6) if len(panels) > 2 else (4.6, 3.2))
    for ax, panel in zip(axes, panels, strict=True):
        _draw(ax, result, predictors, panel, cycles, prob)
    target = plain(design.target.text)
    some = share(len(panels), len(every), "panels")
    figure.suptitle(f"Adjusted means of {target}, with {100 * prob:g}% intervals{some}", size=11)
    return figure


def _cycles(design: Design) -> list[Term]:
    """The lone Fourier terms whose input has a trend too, which many cycles would hide."""
    every = design.terms.terms
    lone = [term for term in every if len(term.atoms) == 1 and term.atoms[0].inputs[0].column]
    waves = [term for term in lone if isinstance(design.terms.bases[term.atoms[0].label], Fourier)]
    return [
        wave
        for wave in waves
        if any(term.columns == wave.columns and term not in waves for term in every)
        and not any(wave.atoms[0] in term.atoms for term in every if term != wave)
    ]


def _widest(every: list[Term], cycles: list[Term]) -> list[Term]:
    """The cycles, and the terms whose predictors are not just some of another term's."""
    sets = [set(term.columns) for term in every]
    return [term for term in every if term in cycles or not any({*term.columns} < s for s in sets)]


def _panels(predictors: Predictors, chosen: list[Term], cycles: list[Term]) -> list[_Panel]:
    """A term of three or more predictors gets a panel for the first with each other."""
    panels: dict[Any, _Panel] = {}
    for term in chosen:
        x, *others = in_order(predictors, term.columns)
        cycle = term if term in cycles else None
        pairs: list[tuple[str, ...]] = [(x, other) for other in others]
        for names in pairs or [(x,)]:
            panels.setdefault((frozenset(names), cycle), _Panel(names, cycle))
    return list(panels.values())


def _draw(
    ax: Axes, result: Result, predictors: Predictors, panel: _Panel, cycles: list[Term], prob: float
) -> None:
    terms = result.design.terms
    x, by = (*panel.names, None)[:2]
    assert x is not None
    kept = np.full(len(terms.names) + 1, panel.cycle is None)
    for piece in terms.pieces:
        if piece.term in cycles:
            kept[piece.where] = piece.term == panel.cycle

    limits = None
    shown = [term for term in terms.terms if x in term.columns and term not in cycles]
    inputs = [atom for term in shown for atom in term.atoms if x in atom.columns]
    bases = [terms.bases[a.label] for a in (panel.cycle.atoms if panel.cycle else inputs)]
    if all(isinstance(b, Fourier) for b in bases) and all(a.inputs[0].column for a in inputs):
        limits = _first_cycles(predictors.values[x], max(basis.period for basis in bases))
    if panel.cycle:
        ax.set_title(f"added by {plain(panel.cycle.label, most=30)}", fontsize=9)
    elif any(x in cycle.columns for cycle in cycles):
        ax.set_title("without its cycles", fontsize=9)

    sweep = Sweep.of(predictors, x, by, {}, limits)
    if by is None or predictors.is_category(by) or len(sweep.levels) <= 2:
        sweep.draw(ax, *sweep.means(result, prob, kept=kept))
        return
    xs, ys = (predictors.sweep(name, SURFACE_POINTS) for name in (x, by))
    sweep = replace(sweep, xs=xs, levels=ys)
    mean, _, _ = sweep.means(result, prob, kept=kept)
    filled = ax.contourf(xs, ys, np.ma.masked_where(~_near_rows(sweep), mean), levels=12)
    ax.figure.colorbar(filled, ax=ax)
    canvas.label_x(ax, x, xs, predictors.schema.dtypes.get(x))
    ax.set_ylabel(plain(by))


def _first_cycles(values: np.ndarray, period: float) -> tuple[Any, Any]:
    """The ends of the first few cycles that the values span. For dates, a period is in days."""
    start = values.min()
    span: Any = CYCLES * period
    if start.dtype.kind == "M":
        span = pd.Timedelta(days=span).to_numpy()
    return start, min(start + span, values.max())


def _near_rows(sweep: Sweep) -> np.ndarray:
    """Which points of a surface to draw. Far from the rows, it is only its prior."""
    rows = sweep.predictors.rows
    if rows is None:
        return np.ones(sweep.shape, bool)
    down = np.searchsorted(sweep.levels[:-1], rows[sweep.by])
    across = np.searchsorted(sweep.xs[:-1], rows[sweep.x])
    occupied = np.zeros(sweep.shape, bool)
    occupied[down, across] = True
    reach = 2 + int(70 / len(rows) ** 0.5)  # in cells: enough to close the gaps between even rows
    return binary_dilation(occupied, iterations=reach)
