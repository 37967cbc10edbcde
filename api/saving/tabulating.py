"""What stands for the rows in a saved fit whose noise needs them.

The pooled sums would give away each row that has a rare pattern. So the file holds only the
whitened sums at the few values of θ that predictions use, the ends of the series, and the times
at which each series has a row.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from plumbfit.analysis.problem import Problem
from plumbfit.design.series_index import SavedTimes, SeriesIndex
from plumbfit.design.stats import Grouping, Rows
from plumbfit.inference.oracle.patterned import Patterned, partition
from plumbfit.inference.oracle.points import Points
from plumbfit.inference.oracle.pooling import Tabulated, Whitened
from plumbfit.inference.oracle.posterior import Posterior, Settled
from plumbfit.models.correlated import Serial
from plumbfit.models.spec import Spec
from plumbfit.saving.schema import section

Record = dict[str, Any]


def tabulated(posterior: Posterior) -> Record | None:
    """The record. A posterior that is held as draws needs none."""
    route = posterior.route
    if not isinstance(route, Patterned) or not route.gaussian:
        return None
    nodes, nudged = posterior.nodes, posterior.nudged
    theta = np.vstack([nodes.theta, nudged.theta]) if nudged else nodes.theta
    each = [route.sums.at(posterior.spec.noise, one[None]) for one in theta]
    grams, by_level, log_dets = zip(*each, strict=True)
    return section(
        "table",
        times=_encode_times(route),
        eliminated=route.eliminated,
        columns=route.sums.S,
        theta=theta,
        gram=np.concatenate(grams),
        by_level=None if route.eliminated is None else np.concatenate(by_level, axis=2),
        log_det=np.concatenate(log_dets),
        weights=nodes.weight,
        nudged=nudged is not None,
        drift=posterior.drift,
        ends=None if route.ends is None else _stored_ends(route.ends),
    )


def _encode_times(route: Patterned) -> tuple[np.ndarray, ...] | None:
    """Return the run-length encoding of the fitted times, if the noise has known times."""
    if not isinstance(route.spec.noise, Serial):
        return None
    index = route.saved_times.index if route.saved_times else route.indexed_rows[1]
    return None if index is None else index.encode_runs()


def _restore_times(runs: tuple[np.ndarray, ...] | None, problem: Problem) -> SavedTimes | None:
    """Invert `_encode_times`. A file in format 2 has no `runs`."""
    design = problem.design.noise
    if design.formula.time is None:
        return None
    series_count = len(design.series) if design.series else 1
    if runs is None and design.visits and problem.stats.n == series_count * len(design.visits):
        visit_counts = np.full(series_count, len(design.visits))  # no visit was missed
        runs = visit_counts - 1.0, np.arange(series_count), 1.0 - visit_counts, visit_counts
    columns = design.blank(0)
    index = None if runs is None else SeriesIndex.from_runs(runs, columns.order, columns.grid)
    return SavedTimes(series_count, index)


def _stored_ends(ends: Rows) -> Record:
    assert ends.noise is not None
    return section(
        "ends",
        X=ends.X,
        t=ends.t,
        weight=ends.weight,
        offset=ends.offset,
        groups=[(group.codes, group.Z, group.levels) for group in ends.groups],
        U=ends.noise.U,
        series=ends.noise.series,
        time=ends.noise.time,
    )


def untabulated(record: Record, problem: Problem, spec: Spec) -> tuple[Patterned, Settled]:
    """The route, and the points of θ at which it can work."""
    eliminated, theta, weights = record["eliminated"], record["theta"], record["weights"]
    parts = partition(spec, problem.stats, [] if eliminated is None else [eliminated])
    values = Whitened(record["gram"], record["by_level"], record["log_det"])
    ends = record["ends"] and _restored_ends(record["ends"], problem)
    sums = Tabulated(record["columns"], theta, values)
    saved_times = _restore_times(record["times"], problem)
    route = Patterned(**parts.fields(), sums=sums, ends=ends, saved_times=saved_times)
    nudged = None
    if record["nudged"]:
        nudged = replace(Points.equal(theta[len(weights) :]), reused=True)
    nodes = Points(theta[: len(weights)], weights, reused=True)
    return route, Settled(nodes, nudged, record["drift"])


def _restored_ends(record: Record, problem: Problem) -> Rows:
    t = record["t"]
    blank = problem.design.noise.blank(len(t))
    noise = replace(blank, U=record["U"], series=record["series"], time=record["time"])
    groups = tuple(Grouping(*group) for group in record["groups"])
    return Rows(record["X"], t, record["weight"], groups, t, record["offset"], noise)
