"""One fit's leave-one-out or leave-one-group-out score."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from plumbfit.analysis.problem import Problem
from plumbfit.analysis.result import Result
from plumbfit.analysis.retuning import retuned
from plumbfit.analysis.scores import LEAST_REWEIGHTING, LeftOut, by_group, by_row, refitted
from plumbfit.design.design import Design
from plumbfit.design.levels import Levels, factorise
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.models.correlated import Serial
from plumbfit.tables.source import open_source

GOOD_K = 0.7  # ArviZ's record needs a bound on Pareto's k, though no k is estimated here


class Folds(NamedTuple):
    """The groups of rows that are left out together."""

    codes: np.ndarray  # each row's group
    labels: np.ndarray  # each group's name


def each_row(problem: Problem, posterior: Posterior, strict: bool = True) -> LeftOut:
    """Each fitted row's scores, with any tuned hyperparameters at their estimates."""
    return LeftOut.join([by_row(posterior, rows, strict) for rows in problem.chunks()])


def scored(result: Result, folds: Folds | None) -> LeftOut:
    """Each fold's scores, or each row's, with the hyperparameters learnt from the other rows."""
    problem = result.problem
    codes = folds.codes if folds else None
    rows = cache(problem.rows)

    def score(posterior: Posterior) -> LeftOut:
        return each_row(problem, posterior) if codes is None else by_group(posterior, rows(), codes)

    if folds and isinstance(problem.spec.noise, Serial):
        _check_whole_series(problem, folds)
    scores = score(result.posterior)
    if not result.posterior.route.is_integrable:
        return scores
    can_hold = problem.source.in_memory or codes is not None
    if scores.reweighting.min() < LEAST_REWEIGHTING and can_hold:
        each = np.arange(problem.stats.n) if codes is None else codes
        scores = refitted(result.posterior, scores, rows(), each)
    if result.posterior.spec.tuned:
        scores = retuned(result.posterior, scores, score, rows if can_hold else None, codes)
    return scores


def _check_whole_series(problem: Problem, folds: Folds) -> None:
    columns, formula = problem.rows().noise, problem.design.noise.formula
    assert columns is not None
    if (folds.codes != folds.codes[columns.history.before].T).any():
        raise ValueError(
            f"these groups cut across the series of {formula.text}, whose rows are correlated; "
            "leave out whole series, or single rows"
        )


def loo(result: Result, group: str | None = None, data: Any = None) -> Any:
    """The scores as ArviZ's `ELPDData`."""
    import xarray as xr
    from arviz_stats import utils

    result = result.holding(data)
    folds = folds_of([result.problem], group, data)
    scores = scored(result, folds)
    pointwise = scores.log_density
    labels = folds.labels if folds else np.arange(len(pointwise))
    record = getattr(utils, "ELPDDataLOO", utils.ELPDData)
    kind: dict[str, Any] = {"kind": "loo"} if record is utils.ELPDData else {}  # before ArviZ 1.3
    return record(
        **kind,
        elpd=float(pointwise.sum()),
        se=float(np.sqrt(len(pointwise) * pointwise.var())),
        p=float(np.sum(scores.fitted_density - pointwise)),
        n_samples=prod(result.posterior.shape),
        n_data_points=len(pointwise),
        scale="log",
        warning=bool(scores.reweighting.min() < LEAST_REWEIGHTING),
        good_k=GOOD_K,
        elpd_i=xr.DataArray(pointwise, {group or "row": labels}, name="elpd_i"),
    )


def folds_of(problems: Sequence[Problem], group: str | None, data: Any) -> Folds | None:
    """The levels of a factor, or of a column that `data` or any of the problems holds."""
    if group is None:
        return None
    if not isinstance(group, str):
        raise ValueError(f"group names one factor or column, not {group!r}")
    for problem in problems:
        if isinstance(problem.design, Design):
            by = next((f.by for f in problem.design.factors if f.name == group), (group,))
            if data is not None or set(by) <= set(problem.fitted_source().names):
                return _levels(problem, by, problem.source if data is None else data)
    raise ValueError(f"no formula uses the column {group!r}; pass the rows again as data=")


def _levels(problem: Problem, by: tuple[str, ...], data: Any) -> Folds:
    """A fold for each combination of the columns `by` in `data`, over the fitted rows."""
    batches = problem.fitted_source().batches()
    fitted = np.concatenate([problem.design.complete(batch)[1] for batch in batches])
    levels = Levels([])
    codes = []
    for batch in open_source(data, by, labels=by).batches():
        columns = [batch.decode(name) for name in by]
        local, labels = factorise(columns)
        levels = levels.extended(labels)
        codes.append(np.where(local < 0, -1, levels.find(labels)[local]))
    used, inverse = np.unique(np.concatenate(codes)[fitted], return_inverse=True)
    if used[0] < 0:
        raise ValueError(f"column {':'.join(by)!r} has missing values")
    return Folds(inverse, np.array(levels.text)[used])
