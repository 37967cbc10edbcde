"""How the likelihood, the evidence and the leave-one-out score change with a polynomial's order."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from plumbfit.analysis import fitting
from plumbfit.analysis.comparison import explain_mixed_evidence
from plumbfit.analysis.loo import loo
from plumbfit.analysis.problem import Problem
from plumbfit.design.bases import count
from plumbfit.models.recipe import Recipe, named_priors
from plumbfit.plots import canvas
from plumbfit.plots.canvas import BLUE, ORANGE

MOST_ORDER = 100
MOST_TICKS = 13
SHAPE = (4, 1000)  # chains and draws, as `Model.fit` has by default
TITLES = {
    "log_likelihood": "Maximised log likelihood",
    "log_evidence": "Log evidence",
    "elpd": "Leave-one-out log density",
}


def order_table(
    data: Any, x: str, target: str, orders: Iterable[int] = range(1, 11), **model_options: Any
) -> pd.DataFrame:
    """By polynomial order: the maximised `log_likelihood`, `log_evidence`, and LOO `elpd` and `se`.

    With `alpha` the prior is the textbook's, on raw powers. Without it the polynomials are
    orthogonal, under one learned scale. The other options are `Model`'s too. `log_evidence` is NaN
    if only some orders maximize it over a hyperparameter; `table.attrs["notes"]` then says so.
    """
    alpha = model_options.pop("alpha", None)
    beta = model_options.pop("beta", None)
    priors = named_priors(model_options.pop("priors", None), alpha, beta)
    basis = "poly" if alpha is None else "powers"
    rows = {}
    specs = []
    for given in orders:
        order = count(given, "an order", 0, MOST_ORDER)
        terms = f"{basis}(`{x}`, {order})" if order else "1"
        problem = Problem.of(Recipe(f"`{target}` ~ {terms}", priors, **model_options), data)
        exact = fitting.fit(problem, "exact", SHAPE, seed=0)
        ml = fitting.fit(problem, "ml", SHAPE, seed=0)
        specs.append(problem.spec)
        score = loo(exact)
        rows[order] = {
            "log_likelihood": ml.log_likelihood,
            "log_evidence": exact.log_evidence,
            "elpd": score.elpd,
            "se": score.se,
        }
    if not rows:
        raise ValueError("orders is empty; give some, such as range(1, 11)")
    table = pd.DataFrame(list(rows.values()), pd.Index(rows, name="order"), dtype=float)
    table.attrs["notes"] = []
    if obstacle := explain_mixed_evidence(specs):
        table["log_evidence"] = float("nan")
        table.attrs["notes"].append(obstacle)
    return table.sort_index()


def orders(
    data: Any, x: str, target: str, orders: Iterable[int] = range(1, 11), **model_options: Any
) -> Figure:
    """Draw `order_table`, which the figure keeps as its `table`. A star marks each best order."""
    table = order_table(data, x, target, orders, **model_options)
    scores = [name for name in TITLES if table[name].notna().all()]
    figure, axes = canvas.panels(len(scores), size=(3.4, 2.9))
    for ax, name in zip(axes, scores, strict=True):
        ax.plot(table[name], "o-", color=BLUE, ms=4)
        ax.plot(table[name].idxmax(), table[name].max(), "*", color=ORANGE, ms=13)
        ax.set(xlabel="order", xticks=table.index[:: len(table) // MOST_TICKS + 1])
        ax.set_title(TITLES[name], size=10)
    axes[-1].vlines(table.index, table.elpd - table.se, table.elpd + table.se, color=BLUE, lw=0.8)
    figure.table = table  # type: ignore[attr-defined]
    return figure
