"""Adjusted means, their differences and their slopes.

Each is an average of the curve, and so a linear query with an exact answer.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.analysis.estimable import check_answerable
from plumbfit.analysis.grids import Averages, Grid, Names, check_answers, labelled
from plumbfit.analysis.links import (
    ElementaryLink,
    Link,
    described,
    invert_interval,
    resolve_link,
    tails,
)
from plumbfit.analysis.mixture import Mixture, Sample
from plumbfit.analysis.newrows import Groups
from plumbfit.analysis.prediction import SUMMARY
from plumbfit.analysis.process_remainder import (
    Located,
    add_slope_remainder,
    add_variance,
    split_averages,
    split_contrasts,
)
from plumbfit.analysis.result import Result
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.query import Query

STEP = 1e-4  # in standard errors, of the differences that linearise a function


@dataclass(frozen=True)
class Options:
    """The arguments that `Fit.means`, `Fit.differences` and `Fit.slopes` share."""

    by: Names = None
    at: Mapping[str, Any] | None = None
    over: Any = None
    groups: Groups = True
    prob: float = 0.95
    scale: str = "model"

    def build_grid(self, result: Result, name: Names) -> Grid:
        """Return the grid of the columns `name`, then those of `by`, and then those of `at`."""
        return Grid.of(result, name, self.by, self.at, self.over, self.groups)


def means(result: Result, name: Names, options: Options) -> pd.DataFrame:
    """The curve at each level, averaged over the other predictors."""
    link, ends = resolve_link(result.problem, options.scale), tails(options.prob)
    grid = options.build_grid(result, name).add_ambiguous_ancestors()
    index = grid.index[grid.exists]
    level = _answerable(result, grid.average_design(), index, np.flatnonzero(grid.exists))
    return _table(result.posterior, _compute_averages(result, grid, level), ends, link, index)


def differences(result: Result, name: Names, options: Options) -> pd.DataFrame:
    """Each level's adjusted mean less each later one's, or for a log target their ratio."""
    link, ends = resolve_link(result.problem, options.scale), tails(options.prob)
    posterior = result.posterior
    grid = options.build_grid(result, name).add_ambiguous_ancestors()
    is_ratio = link is not None and link.gives_ratios
    first, second, index = _pairs(grid, grid.population.named(name), "/" if is_ratio else "-")
    averages = grid.average_design()
    if link is None or is_ratio or link.is_affine:
        # The difference of responses, or their log ratio, is a multiple of the targets' difference.
        factor = 1 / link.outer_scale if isinstance(link, ElementaryLink) else 1.0
        row_count = len(averages.columns)
        contrasts = _build_selector(first, row_count) - _build_selector(second, row_count)
        change = _answerable(result, averages.combine_rows(factor * contrasts), index)
        compute_variance = None
        if result.design.processes:
            scaling = factor * _build_selector(np.arange(row_count), row_count)
            points = Located(
                query(result, averages.combine_rows(scaling)), grid.compute_process_inputs()
            )
            change, compute_variance = split_contrasts(
                result.design,
                posterior.spec,
                points.select_points(first),
                points.select_points(second),
            )
        mixture = add_variance(posterior, _compute_averages(result, grid, change), compute_variance)
    else:
        left, right = (_answerable(result, averages, index, side) for side in (first, second))
        mixture = _function_of(
            posterior, left, right, lambda a, b: link.invert_target(a) - link.invert_target(b)
        )
    table = _table(posterior, mixture, ends, ElementaryLink("log") if is_ratio else None, index)
    return table.assign(prob_above_zero=mixture.prob_above_zero)


def slopes(result: Result, name: str, options: Options) -> pd.DataFrame:
    """The derivative of the adjusted mean along one predictor."""
    grid = options.build_grid(result, None).add_ambiguous_ancestors()
    return compute_slopes(result, name, grid, options)


def compute_slopes(result: Result, name: str, grid: Grid, options: Options) -> pd.DataFrame:
    """Return `slopes` at each combination of `grid` that exists."""
    link, ends = resolve_link(result.problem, options.scale), tails(options.prob)
    posterior = result.posterior
    if not isinstance(name, str):
        raise ValueError(f"slopes takes the name of one predictor, not {name!r}")
    along = grid.population.along(*grid.population.named(name))
    index = grid.index[grid.exists] if grid.shown else pd.Index([along.name])
    existing = np.flatnonzero(grid.exists)
    slope = _answerable(result, grid.average_design(along), index, existing)
    factor: Any = 1.0
    if isinstance(link, ElementaryLink) and link.is_affine:
        factor = 1 / link.outer_scale
        scaling = factor * _build_selector(np.arange(len(slope)), len(slope))
        mixture = Mixture.of(posterior, slope.combined(scaling))
    elif link:
        level = _answerable(result, grid.average_design(), index, existing)
        mixture = _function_of(
            posterior, level, slope, lambda t, dt: link.differentiate_inverse(t) * dt
        )
        factor = link.differentiate_inverse(Mixture.of(posterior, level).mean)
    else:
        mixture = Mixture.of(posterior, slope)
    mixture = add_slope_remainder(posterior, mixture, slope, factor)
    table = _table(posterior, mixture, ends, None, index)
    return table.assign(prob_above_zero=mixture.prob_above_zero)


def _compute_averages(result: Result, grid: Grid, averages: Query) -> Mixture:
    """Return the posterior of `averages`, which are over the rows that `grid` averages."""
    posterior = result.posterior
    rows = grid.read_averaged_rows()
    averages, compute_variance = split_averages(result.design, posterior.spec, averages, rows)
    return add_variance(posterior, Mixture.of(posterior, averages), compute_variance)


def query(result: Result, averages: Averages) -> Query:
    """The quantities that have these averaged rows of the design."""
    design, working = result.design, result.posterior.spec.working
    X, offset = averages.columns[:, :-1], averages.columns[:, -1]
    shifted = working.origin + design.shift * design.terms.constant
    return Query(X @ shifted + offset, working.pull(X), averages.group_columns)


def _answerable(
    result: Result, averages: Averages, labels: pd.Index, indices: Any = slice(None)
) -> Query:
    """The `query` of the rows `indices` of `averages`, or an error if any is undetermined."""
    check_answerable(result, averages.columns[indices, :-1], labels)
    return query(result, averages)[indices]


def _build_selector(indices: np.ndarray, row_count: int) -> Any:
    """Return the sparse matrix that takes the rows `indices` from `row_count` rows."""
    from scipy.sparse import eye_array

    return eye_array(row_count, format="csr")[indices]


def _pairs(grid: Grid, compared: list[str], sign: str) -> tuple[np.ndarray, np.ndarray, pd.Index]:
    """For each answer, the indices in the grid of its two sides; and the answers' labels."""
    levels = labelled({name: grid.labels[name] for name in compared})
    if len(levels) < 2:
        name = compared[0] if compared else "dose"
        raise ValueError(
            f"differences needs a category, or two or more values as in at={{{name!r}: [1, 2]}}"
        )
    others = {name: labels for name, labels in grid.labels.items() if name not in compared}
    exists = grid.exists.reshape(len(levels), -1)
    level_counts = exists.sum(axis=0)
    check_answers(int(level_counts @ (level_counts - 1)) // 2)
    first, second, setting = np.nonzero(
        np.triu(exists.T[:, :, None] & exists.T[:, None], 1).transpose(1, 2, 0)
    )
    if not first.size:
        raise ValueError(
            f"no two levels of {':'.join(compared)} share a level of {':'.join(others) or 'at='}, "
            "because the factors are nested; leave the nested factor out of by= and at="
        )
    words = [" ".join(map(_word, x)) if isinstance(x, tuple) else _word(x) for x in levels]
    pairs = [f"{words[i]} {sign} {words[j]}" for i, j in zip(first, second, strict=True)]
    index = pd.Index(pairs, name=":".join(compared))
    if others:
        settings = labelled(others)[setting]
        index = pd.MultiIndex.from_arrays(
            [index, *map(settings.get_level_values, range(len(others)))]
        )
    return first * exists.shape[1] + setting, second * exists.shape[1] + setting, index


def _word(level: Any) -> str:
    if isinstance(level, float):
        return f"{level:.15g}"
    return str(level).removesuffix(" 00:00:00") if isinstance(level, pd.Timestamp) else str(level)


def _function_of(
    posterior: Posterior, first: Query, second: Query, function: Callable[[Any, Any], np.ndarray]
) -> Mixture:
    """A function of two quantities: from draws or, after ml and reml, by the delta method."""
    from scipy.sparse import diags_array

    both = first.followed_by(second)
    if not posterior.by_likelihood:
        return Sample.of_draws(function(*np.split(Sample.drawn(posterior, both).means, 2, axis=1)))
    estimated = Mixture.of(posterior, both)
    a, b = np.split(estimated.mean, 2)
    step_a, step_b = np.split(STEP * np.where(estimated.sd > 0, estimated.sd, 1), 2)
    by_a = (function(a + step_a, b) - function(a - step_a, b)) / (2 * step_a)
    by_b = (function(a, b + step_b) - function(a, b - step_b)) / (2 * step_b)
    gradient = diags_array([by_a, by_b], offsets=[0, len(a)], shape=(len(a), len(both)))
    linear = both.combined(gradient.tocsr())
    return replace(Mixture.of(posterior, linear), means=function(a, b)[None])


def _table(
    posterior: Posterior,
    mixture: Mixture,
    ends: tuple[float, float],
    link: Link | None,
    index: pd.Index,
) -> pd.DataFrame:
    """The summary. An estimate is undone as it is, with the delta method's standard error."""
    if link and posterior.by_likelihood:
        sd = abs(link.differentiate_inverse(mixture.mean)) * mixture.sd
        values = [
            link.invert_target(mixture.mean),
            sd,
            *invert_interval(map(mixture.quantile, ends), link),
        ]
    else:
        values = described(mixture, ends, link)
    return pd.DataFrame(np.column_stack(values), index, SUMMARY)
