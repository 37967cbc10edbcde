"""Which questions the rows can answer.

Under ml and reml an empty cell has no estimate. Under the vague default prior it has a posterior,
but one that only repeats that prior, so it is no answer either.
"""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from plumbfit.analysis.result import Result
from plumbfit.design.nesting import Nesting, find_nesting
from plumbfit.models.flat import OVERLAP, empty_cells, inestimable
from plumbfit.models.names import listed
from plumbfit.models.spec import Spec

_FOUND: WeakKeyDictionary[Result, Spec] = WeakKeyDictionary()


def with_gaps(result: Result) -> Spec:
    """The posterior's spec, with the directions that neither rows nor real priors determine."""
    if result not in _FOUND:
        _FOUND[result] = _with_gaps(result)
    return _FOUND[result]


def _with_gaps(result: Result) -> Spec:
    spec, stats = result.posterior.spec, result.problem.stats
    vague = np.union1d(spec.with_role("vague"), spec.with_role("mean"))
    if result.posterior.by_likelihood or not stats.n or not vague.size:
        return spec
    weights = result.design.terms.natural[:, vague]
    columns = stats.root[:, :-1] @ weights
    # What centring took from a column bounds the rounding that it left there.
    shifts = np.sqrt(stats.weight) * result.design.terms.shifts @ weights
    norms = np.hypot(np.linalg.norm(columns, axis=0), shifts)
    norms = np.where(norms > 0, norms, 1)
    _, singular, directions = np.linalg.svd(columns / norms)
    null = directions[np.count_nonzero(singular > OVERLAP) :]
    null = null * (abs(null) > OVERLAP) / norms
    return replace(spec, undetermined=null @ weights.T) if len(null) else spec


def detect_nesting(result: Result) -> Nesting:
    """Return the nested fixed factors of a formula model."""
    has_gaps = with_gaps(result).undetermined is not None
    return find_nesting(result.design.terms, result.problem.stats, has_gaps)


def left_open(result: Result, X: np.ndarray) -> np.ndarray:
    """Which rows of working columns have no answer."""
    return inestimable(with_gaps(result), result.problem.stats, X)


def check_answerable(result: Result, X: np.ndarray, labels: pd.Index) -> None:
    """Refuse any of these quantities that has no answer."""
    bad = left_open(result, X)
    if bad.any():
        names = [", ".join(map(str, np.ravel(np.array(label, object)))) for label in labels[bad]]
        answers = listed([f"({name})" for name in names], most=5)
        raise ValueError(f"the rows do not determine the answer for {answers}: {why_open(result)}")


def why_open(result: Result) -> str:
    """The cause of the gaps, and what to do."""
    if cells := empty_cells(with_gaps(result), result.design, result.problem.stats):
        return (
            f"no row has {listed(cells, most=5)}; keep to the cells that have rows with at=, "
            "or leave the interaction out"
        )
    return "some of the model's columns are collinear or constant; drop one, or use ridge()"
