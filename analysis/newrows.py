"""The rows that a question is about, and the curve at them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from plumbfit.analysis.growth import covering
from plumbfit.analysis.problem import Problem
from plumbfit.design.design import Design
from plumbfit.design.formula import Atom
from plumbfit.design.screening import atom_inputs, refuse_rows
from plumbfit.design.stats import Rows
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.query import Query
from plumbfit.models.flat import inestimable
from plumbfit.models.spec import Spec
from plumbfit.models.varying import Varying
from plumbfit.tables.source import Filtered

Groups = bool | str | Sequence[str]  # the grouping factors whose effects are wanted


class Gathered(NamedTuple):
    """One table's complete rows."""

    rows: Rows
    kept: np.ndarray  # a mask of which they are
    labels: pd.Index  # of all its rows
    process_inputs: dict[Atom, np.ndarray]  # (complete rows, d) for each Gaussian process


def or_fitted(problem: Problem, new: Any) -> Any:
    """The rows to predict: by default, those that counted in the fit."""
    if new is not None:
        return new
    if problem.source is None:
        raise ValueError("this fit does not have its rows; give the rows to predict")
    design, source = problem.design, problem.fitted_source()
    if not isinstance(design, Design):
        return source
    return Filtered(source, lambda batch: design.complete(batch)[0], source.names)


def with_groups(design: Any, groups: Groups) -> Any:
    """The design that reads the levels of just these grouping factors."""
    names = [factor.name for factor in design.factors]
    if isinstance(groups, bool | np.bool_):
        groups = names if groups else []
    asked = [groups] if isinstance(groups, str) else groups
    if not isinstance(asked, list | tuple | set) or any(name not in names for name in asked):
        raise ValueError(
            f"groups takes True, False or a list of this model's grouping factors, {names}, "
            f"not {groups!r}"
        )
    left_out = tuple(name for name in names if name not in asked)
    return replace(design, left_out=left_out) if left_out else design


def gather(
    design: Any, posterior: Posterior, tables: Sequence[Any]
) -> tuple[Posterior, list[Gathered]]:
    """Each table's rows in memory, and the posterior that knows the new levels in any of them."""
    opened = [list(design.open(table, target=False).batches()) for table in tables]
    design, posterior = covering(design, posterior, [b for batches in opened for b in batches])
    gathered = []
    for batches in opened:
        kept = np.concatenate([design.complete(batch, target=False)[1] for batch in batches])
        if not kept.any():
            raise ValueError("every row has a missing value")
        rows = Rows.join(rows for batch in batches for rows in design.chunks(batch, target=False))
        labels = batches[0].index.append([batch.index for batch in batches[1:]])
        check_estimable(posterior, rows, labels[kept])
        inputs = {atom: _read_inputs(design, atom, batches) for atom, _ in design.processes}
        gathered.append(Gathered(rows, kept, labels, inputs))
    return posterior, gathered


def _read_inputs(design: Design, atom: Atom, batches: Sequence[Any]) -> np.ndarray:
    """Return the numeric inputs of `atom` at the batches' complete rows."""
    complete = (design.complete(batch, target=False)[0] for batch in batches)
    return np.vstack([atom_inputs(atom, design.cast(b), categorical=False) for b in complete if b])


def check_estimable(posterior: Posterior, rows: Rows, labels: Sequence[Any]) -> None:
    """Refuse rows whose curve ml or reml leaves open."""
    refuse_rows(
        inestimable(posterior.spec, posterior.stats, rows.X),
        labels,
        "the fitted rows do not determine the curve",
        ", which is in an empty cell or off their line; leave it out, or use method='exact'",
    )


def curve(design: Any, spec: Spec, rows: Rows) -> Query:
    """The curve at the rows, without the effects that the design leaves out."""
    if len(design.left_out) == len(design.factors):
        return Query.of(spec, replace(rows, groups=()))
    groups = tuple(
        replace(group, Z=np.zeros_like(group.Z)) if factor.name in design.left_out else group
        for factor, group in zip(design.factors, rows.groups, strict=False)
    )
    return Query.of(spec, replace(rows, groups=groups))


def left_out(design: Any, spec: Spec, rows: Rows) -> list[tuple[Varying, np.ndarray]]:
    """The prior and the columns of each factor that the curve leaves out."""
    pairs = zip(spec.varying, rows.groups, strict=False)  # some terms' part has no groups
    return [(varying, group.Z) for varying, group in pairs if varying.name in design.left_out]
