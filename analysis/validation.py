"""Validation by real refits. Each fold builds the model anew, without the held-out responses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.analysis import fitting, prediction
from plumbfit.analysis.fold_models import FoldBuilder
from plumbfit.analysis.folds import Dealt, Forward
from plumbfit.analysis.growth import covering
from plumbfit.analysis.links import log_jacobian
from plumbfit.analysis.problem import Problem
from plumbfit.analysis.recalling import fitted_rows
from plumbfit.analysis.result import Result
from plumbfit.design.design import Design
from plumbfit.design.expressions import numeric
from plumbfit.design.levels import UnknownLevelError
from plumbfit.design.matrix import Arrays
from plumbfit.design.screening import numbers, refuse_rows
from plumbfit.design.stats import Rows
from plumbfit.inference.oracle.quadrature import MAX_QUADRATURE, RidgeError
from plumbfit.inference.sampler.sizes import Sizes
from plumbfit.models.latent import Censored, Latent
from plumbfit.progress import counted
from plumbfit.tables.source import Kept
from plumbfit.warning_scope import NewLevelWarning, NoiseColumnWarning, suppress_warnings

SHAPE = (4, 1000)  # chains and draws, in each fold
PROB = 0.95  # of the intervals whose coverage is counted
SAME_RESPONSE = 1e-6  # relative; single precision in one copy of the data stays within it
NEW_LEVEL = (
    ". Only held-out rows have it, so nothing can predict them; merge that level with another, "
    "or make its column a group term or put it in ridge()"
)


@dataclass(frozen=True)
class Plan:
    """How the rows are to be split: the arguments of `Model.validate`."""

    folds: int
    group: str | None
    forward: str | None
    horizon: Any
    seed: int

    def __post_init__(self) -> None:
        if not all(isinstance(name, str | None) for name in (self.group, self.forward)):
            raise ValueError("group and forward each name one column")
        if self.group and self.forward:
            raise ValueError("give group or forward, not both; forward forecasts every group")
        if self.horizon is not None and not self.forward:
            raise ValueError("horizon is the reach of a forecast, so it needs forward=")


@dataclass(frozen=True, eq=False, repr=False)
class Validation:
    """Each held-out row's prediction, and their scores on the target's scale."""

    title: str
    target: str
    scheme: str  # in words
    forward: str | None
    predictions: pd.DataFrame
    notes: tuple[str, ...]
    # For each prediction:
    unit: np.ndarray  # its row, group or forecast. Units are taken as independent.
    response: np.ndarray  # the target's column
    jacobian: np.ndarray  # what its log density gains in the response's units
    side: np.ndarray  # −1 or 1 if it is censored

    @property
    def elpd(self) -> float:
        """The sum of the held-out rows' log predictive densities."""
        return float(self.predictions["log_density"].sum())

    @property
    def se(self) -> float:
        """Its standard error."""
        return float(total_error(self.by_unit(self.predictions["log_density"])))

    @property
    def rmse(self) -> float:
        """The root mean square error. A censored row errs only if it is predicted short of it."""
        errors = (self.predictions["observed"] - self.predictions["mean"]).to_numpy()
        return float(np.sqrt(np.mean(np.where(errors * self.side < 0, 0, errors) ** 2)))

    @property
    def coverage(self) -> float:
        """The share of the rows that are inside their 95% intervals, or censored and may be."""
        return float(np.mean(self.covered))

    @property
    def covered(self) -> np.ndarray:
        """Which those are."""
        table = self.predictions
        above = (table["observed"] >= table["lower"]).to_numpy() | (self.side > 0)
        return above & ((table["observed"] <= table["upper"]).to_numpy() | (self.side < 0))

    def by_unit(self, scores: Any) -> np.ndarray:
        """The predictions' scores, summed within each unit."""
        return np.bincount(self.unit, scores)

    def has_same_folds(self, other: Validation) -> bool:
        """Whether both predicted the same values from the same rows."""
        own, theirs = ([v.predictions["fold"], v.unit, v.side] for v in (self, other))
        if self.scheme.partition(";")[0] != other.scheme.partition(";")[0]:
            return False
        if not all(np.array_equal(a, b) for a, b in zip(own, theirs, strict=True)):
            return False
        return np.allclose(self.response, other.response, rtol=SAME_RESPONSE, atol=0)

    def __repr__(self) -> str:
        scores = (
            f"elpd {self.elpd:,.2f} (se {self.se:,.2f}), RMSE {self.rmse:.4g}, "
            f"{self.coverage:.1%} of {len(self.predictions):,} inside their {PROB:.0%} intervals"
        )
        return "\n".join([self.title, self.scheme, scores, *(f"Note: {x}" for x in self.notes)])

    def _repr_html_(self) -> str:
        return f"<pre style='white-space:pre-wrap'>{escape(repr(self))}</pre>"


def total_error(scores: np.ndarray) -> np.ndarray:
    """The standard error of the sum of independent scores (units, ...). One unit shows none."""
    return np.sqrt(len(scores) * scores.var(axis=0)) * (1 if len(scores) > 1 else np.nan)


def validate(problem: Problem, plan: Plan, method: str | None, data: Any) -> Validation:
    """Fit each fold, and predict what it holds out."""
    rows, folds, scheme = _split(problem, plan, data)
    chosen = method or _quickest(problem)
    every_row = _source(problem, rows, np.ones(len(rows.index), bool))
    uses_priors = chosen not in ("ml", "reml")
    builder = FoldBuilder(problem, every_row, uses_priors, is_forward=bool(plan.forward))
    room = Sizes()
    if chosen == "nuts":  # pad every fold to the largest, so that they share a compilation
        for k, (fitted, _) in enumerate(counted("folds to size", folds)):
            with _in_fold(k):
                room |= Sizes.of(builder.build_problem(_source(problem, rows, fitted)).route)

    tables = []
    methods = set()
    verdicts: Counter[str] = Counter()
    for k, (fitted, held_out) in enumerate(counted("folds", folds)):
        with _in_fold(k):
            own = builder.build_problem(_source(problem, rows, fitted))
            try:
                result = fitting.fit(own, chosen, SHAPE, plan.seed, room=room)
            except RidgeError:
                if method:
                    raise
                result = fitting.fit(own, "nuts", SHAPE, plan.seed)
            table = _scored(result, _source(problem, rows, held_out))
        unit = k if isinstance(folds, Forward) else folds.unit[held_out]
        table = table.assign(fold=k, unit=unit, place=np.flatnonzero(held_out))
        if isinstance(folds, Forward):
            is_zoned = isinstance(rows.get_dtype(plan.forward), pd.DatetimeTZDtype)
            times = rows.decode(plan.forward) if is_zoned else rows.columns[plan.forward]
            table = table.assign(time=times[held_out], origin=times[fitted].max())
        tables.append(table)
        methods.add(result.method)
        if result.verdict and result.verdict.status != "pass":
            verdicts[result.verdict.status] += 1

    table = pd.concat(tables)
    places = table.pop("place").to_numpy()
    if not plan.forward:
        table = table.iloc[np.argsort(places)]
    extra = {name: table.pop(name).to_numpy() for name in ("unit", "response", "jacobian", "side")}
    notes = [f"the verdict was {status} in {n} fold(s)" for status, n in verdicts.items()]
    scheme += f"; each fitted by {' or '.join(sorted(methods))}"
    target = problem.design.target.text
    if builder.fixes_response:
        notes.append(
            f"the priors are in the units of {target}, so each fold keeps its constants, which "
            "depend on the held-out responses too"
        )
    return Validation(problem.title, target, scheme, plan.forward, table, tuple(notes), **extra)


def _split(problem: Problem, plan: Plan, data: Any) -> tuple[Any, Dealt | Forward, str]:
    """The fitted rows as one batch, their folds, and those in words."""
    design = problem.design
    name = plan.group or plan.forward
    if name and not isinstance(design, Design):
        raise ValueError("a model made from a matrix has no columns for group or forward to name")
    by = next((f.by for f in design.factors if f.name == plan.group), (name,) if name else ())
    rows = fitted_rows(problem, by, data, as_labels=bool(plan.group))
    folds: Dealt | Forward
    if plan.forward:
        column = rows.columns[plan.forward]
        folds = Forward.of(plan.forward, column, rows.index, plan.folds, plan.horizon)
        reach = f"{folds.horizon:g}{' days' if column.dtype.kind == 'M' else ''}"
        count = "1 origin" if len(folds) == 1 else f"{len(folds)} origins"
        return rows, folds, f"Forecasts {reach} ahead in {name}, from {count}"
    if plan.group:
        folds = Dealt.by_level([rows.decode(name) for name in by], plan.folds, plan.seed)
        return rows, folds, f"{len(folds)} folds of whole levels of {name}"
    folds = Dealt.of(np.arange(len(rows)), plan.folds, plan.seed)
    return rows, folds, f"{len(folds)} folds of random rows"


def _source(problem: Problem, rows: Any, mask: np.ndarray) -> Any:
    if isinstance(rows, Arrays):
        return Arrays(rows.rows[mask], rows.index[mask])
    return problem.design.open(Kept(rows.take(mask)))


def _quickest(problem: Problem) -> str:
    """The exact posterior where quadrature reaches it soon, and otherwise NUTS."""
    # A noise that needs the rows has no route in a fit loaded without them, and never a heavy one.
    most = 1 if not problem.needs_rows and problem.route.heavy else MAX_QUADRATURE
    is_gaussian = not isinstance(problem.spec.noise, Latent)
    return "exact" if is_gaussian and len(problem.spec.free) <= most else "nuts"


@contextmanager
def _in_fold(k: int) -> Iterator[None]:
    """Say which fold an error is in."""
    try:
        yield
    except ValueError as error:
        advice = NEW_LEVEL if isinstance(error, UnknownLevelError) else ""
        raise ValueError(f"in fold {k}, {error}{advice}") from None


def _scored(result: Result, source: Any) -> pd.DataFrame:
    """The predictions of some rows, beside their targets and log densities."""
    [batch] = source.batches()
    with suppress_warnings(NewLevelWarning, NoiseColumnWarning):
        table = prediction.predict(result, source, prob=PROB)[prediction.SUMMARY]
        design, posterior = covering(result.design, result.posterior, [batch])
    censored = isinstance(posterior.spec.noise, Censored)
    rows = Rows.join(design.chunks(batch, target=censored))
    if isinstance(design, Design):
        observed = numbers(design.observed, batch)
        response = numeric(batch.columns[design.target.columns[0]], "the target")
    else:
        observed = response = rows.t
    step = prediction.rows_at_once(posterior)
    parts = (slice(start, start + step) for start in range(0, len(rows), step))
    t = observed - design.shift
    density = np.concatenate(
        [prediction.log_density(design, posterior, rows[p], t[p]) for p in parts]
    )
    refuse_rows(
        np.isnan(density), batch.index, "the noise has a level or visit that was not fitted"
    )
    side = rows.noise.side if rows.noise else np.zeros(len(rows), np.int8)
    table.insert(0, "observed", observed)
    jacobian = np.where(side == 0, log_jacobian(design.target, [batch]), 0)
    return table.assign(log_density=density, response=response, jacobian=jacobian, side=side)
