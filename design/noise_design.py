"""The noise's part of a design: what it learns from the fitted rows, and its columns at any."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from plumbfit.design.clock import Clock
from plumbfit.design.expressions import Expr, numeric
from plumbfit.design.levels import Category, Levels, Seen
from plumbfit.design.noise_formula import Limit, NoiseFormula
from plumbfit.design.screening import atom_inputs, finite_values, refuse_rows
from plumbfit.design.series import EVERY_VISIT, GAP_DECIMALS, NoiseRows
from plumbfit.design.terms import Terms
from plumbfit.tables.source import Batch

MAX_VISITS = 16  # which have 136 sds and correlations
LIMIT_ROUNDING = 5e-3  # relative; a limit such as 0.693 stands for log(2)
MAX_STRATA = 100  # combinations of sd's categories that get sums of their own


@dataclass(frozen=True, eq=False)
class NoiseDesign:
    """A noise's formula, with all that was learnt from the fitted rows."""

    formula: NoiseFormula
    sd: Terms | None = None
    moments: np.ndarray | None = None  # the mean squares and products of sd's working columns
    series: Levels | None = None
    clock: Clock | None = None  # of ar
    visits: Levels | None = None  # of unstructured

    @property
    def by_strata(self) -> bool:
        """Whether sums can stand for the rows, as when the sd only differs between categories."""
        if self.formula.kind != "sd" or self.sd is None:
            return False
        bases = list(self.sd.bases.values())
        levels = [len(basis.labels) for basis in bases if isinstance(basis, Category)]
        return len(levels) == len(bases) and prod(levels) <= MAX_STRATA

    @property
    def spread_columns(self) -> list[str]:
        """The columns without which a new row's noise has no known sd."""
        if self.visits is not None and self.formula.time:
            return list(self.formula.time.columns)
        return self.formula.sd.predictors if self.formula.sd else []

    def learning_series(self, batch: Batch) -> NoiseDesign:
        """The design that knows the series and the times of all the fitted rows."""
        formula = self.formula
        assert formula.time is not None
        design = self
        if formula.series:
            seen = Seen.of([batch.decode(name) for name in formula.series])
            design = replace(design, series=Levels(seen.levels))
        if formula.kind == "unstructured":
            labels = formula.time.evaluate_labels(batch.columns, batch.dtypes)
            visits = Levels(Seen.of([labels]).levels)
            if not 2 <= len(visits) <= MAX_VISITS:
                raise ValueError(
                    f"unstructured takes from 2 to {MAX_VISITS} visits, and {formula.time.text} "
                    f"has {len(visits):,}; for many times, use ar({formula.time.text} | ...)"
                )
            design = replace(design, visits=visits)
            time = design.times(batch)
        else:
            values = formula.time(batch.columns, batch.dtypes)
            time = finite_values(values, formula.time.text, batch.index)
        rows = replace(design.blank(len(batch)), series=design.series_codes(batch), time=time)
        design.check_order(rows, batch.index)
        sequence = rows.sequence
        if np.isinf(sequence.gaps).all():
            raise ValueError(
                f"no series of {formula.text} has two rows, so nothing shows a correlation"
            )
        if formula.kind == "unstructured":
            return design
        clock = Clock.learn(values, sequence.rows, sequence.first)
        name = formula.time.column
        if name and (zone := getattr(batch.get_dtype(name), "tz", None)):
            local = batch.get_local_times(name)
            clock = clock.prefer_local(local, str(zone), sequence.rows, sequence.first)
        if formula.order > 1 and not clock.grid:
            raise ValueError(
                f"{formula.parts['ar']} needs times on a grid, and those of {formula.time.text} "
                "are uneven; use the order 1, or a column that counts the steps"
            )
        return replace(design, clock=clock)

    def check_order(self, rows: NoiseRows, index: Sequence[Any]) -> None:
        """Refuse rows that are off the grid, or two of one series at one time."""
        assert self.formula.time is not None
        sequence = rows.sequence
        if self.clock and self.clock.grid:
            time = rows.time[sequence.rows]
            off_grid = np.zeros(len(time), bool)
            distance = abs(time - time[sequence.first] - sequence.time)
            off_grid[sequence.rows] = distance > self.clock.tolerance
            fault = f"the model {self.clock}, but {self.formula.time.text} is off that grid"
            refuse_rows(off_grid, index, fault, "; fit all the rows anew")
        gaps = sequence.gaps if self.clock is None else np.round(sequence.gaps, GAP_DECIMALS)
        again = gaps == 0
        repeated = np.zeros(len(again), bool)
        repeated[sequence.rows] = again | np.roll(again, -1)
        time = self.formula.time.text
        if self.formula.series:
            fault = f"one {':'.join(self.formula.series)} has the same {time} twice"
            advice = "; average such rows, or name a column that tells their series apart"
        else:
            fault = f"{time} is repeated"
            advice = f"; for several series, write ar({time} | id) with the column that names them"
        refuse_rows(repeated, index, fault, advice)

    def knowing(self, labels: Sequence[Any]) -> NoiseDesign:
        """The same design, with any of these series that are new."""
        return self if self.series is None else replace(self, series=self.series.extended(labels))

    # Its columns at some rows.

    def blank(self, n: int) -> NoiseRows:
        """Rows that give the noise nothing."""
        return NoiseRows(
            U=np.ones((n, 1)) if self.sd is None else np.full((n, len(self.sd.names)), np.nan),
            series=np.full(n, -1),
            time=np.full(n, np.nan),
            lower=np.full(n, -np.inf),
            upper=np.full(n, np.inf),
            side=np.zeros(n, np.int8),
            order=self.formula.order if self.visits is None else EVERY_VISIT,
            grid=bool(self.clock and self.clock.grid),
            by_strata=self.by_strata,
        )

    def rows(self, batch: Batch, fitted: bool = True) -> NoiseRows:
        """The sd's columns, the series and the times, as far as the batch has them.

        A level or a visit that was not fitted is an error in `fitted` rows, and otherwise NaN.
        """
        rows = self.blank(len(batch))
        if self.sd and _has(batch, self.spread_columns):
            known = np.ones(len(batch), bool)
            inputs = {}
            for atom in {atom for term in self.sd.terms for atom in term.atoms}:
                basis = self.sd.bases[atom.label]
                inputs[atom.label] = atom_inputs(atom, batch, isinstance(basis, Category))
                if isinstance(basis, Category) and not fitted:
                    known &= basis.levels.locate([inputs[atom.label]]) >= 0
            if known.any():
                U = np.empty((known.sum(), len(self.sd.names)))
                self.sd.fill(U, {label: x[known] for label, x in inputs.items()})
                rows.U[known] = U
        if self.formula.time and _has(batch, self.formula.time.columns):
            rows = replace(rows, time=self.times(batch))
            if fitted and self.visits:
                advice = f"; the visits are {', '.join(self.visits.text)}"
                refuse_rows(np.isnan(rows.time), batch.index, "the visit is a new one", advice)
            if _has(batch, self.formula.series):
                rows = replace(rows, series=self.series_codes(batch))
        return rows

    def series_codes(self, batch: Batch) -> np.ndarray:
        """Each row's series, or −1 for one that the design does not know."""
        if self.series is None:
            return np.zeros(len(batch), np.intp)
        return self.series.locate([batch.decode(name) for name in self.formula.series])

    def times(self, batch: Batch) -> np.ndarray:
        """Each row's time in steps, or the number of its visit."""
        assert self.formula.time is not None
        time = self.formula.time
        if self.clock:
            values = time(batch.columns, batch.dtypes)
            finite_values(values, time.text, batch.index)
            if self.clock.time_zone and time.column:
                values = batch.get_local_times(time.column)
            return self.clock(values)
        assert self.visits is not None
        places = self.visits.locate([time.evaluate_labels(batch.columns, batch.dtypes)])
        return np.where(places < 0, np.nan, places)

    def censored(self, rows: NoiseRows, batch: Batch, target: Expr, shift: float) -> NoiseRows:
        """The rows with their limits, and the side on which each is censored."""
        if self.formula.kind != "censored":
            return rows
        [name] = target.columns
        response = numeric(batch.columns[name], name)
        lower = _limits(self.formula.lower, batch, -np.inf)
        upper = _limits(self.formula.upper, batch, np.inf)
        refuse_rows(lower >= upper, batch.index, "the lower limit is not below the upper")
        side = _reaches(response, upper).astype(np.int8) - _reaches(-response, -lower)

        def as_target(limit: np.ndarray) -> np.ndarray:
            values = numeric(target({name: limit}), name) - shift
            return np.where(np.isinf(limit), limit, values)

        inside = np.unique(np.clip(response, lower, upper))
        if (np.diff(as_target(inside)) < 0).any():
            raise ValueError(f"censoring needs a target that rises with {name}, not {target.text}")
        return replace(rows, lower=as_target(lower), upper=as_target(upper), side=side)

    def validate_limits(self, batch: Batch, target: Expr) -> None:
        """Raise if the responses show that a censoring limit is not the one that they had."""
        [name] = target.columns
        response = numeric(batch.columns[name], name)
        transformed = numeric(target({name: response}), name)
        for side, sign in (("lower", -1), ("upper", 1)):
            limit = _limits(getattr(self.formula, side), batch, sign * np.inf)
            is_at_limit = _reaches(response, limit) & _reaches(-response, -limit)
            if is_at_limit.any() or np.isinf(limit).all():
                continue
            extreme = sign * np.max(sign * response)
            is_tied = (response == extreme) & np.isfinite(limit)
            with np.errstate(invalid="ignore"):
                tolerance = np.where(is_tied, LIMIT_ROUNDING, 1e-6)
                is_misscaled = np.isclose(transformed, limit, rtol=tolerance, atol=0)
                is_misscaled &= ~np.isclose(response, limit, rtol=tolerance, atol=0)
            term = self.formula.parts["censored"]
            if is_misscaled.sum() > 1:
                raise ValueError(
                    f"in {term}, {side} is on the scale of {target.text}, which equals it in "
                    f"{is_misscaled.sum():,} rows; give the limit on the scale of {name}, such as "
                    f"{response[is_misscaled][0]:.10g}"
                )
            if is_tied.sum() > 1 and not _reaches(sign * response, sign * limit).any():
                raise ValueError(
                    f"in {term}, {side} censors no row, but {is_tied.sum():,} rows tie at "
                    f"{name} = {extreme:.10g}. A limit is on the scale of {name}: write "
                    f"{side}={extreme:.10g} if those rows are censored, or else remove {side}"
                )


def _reaches(response: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Which responses are at or above their limit, as it is or as single precision stores it."""
    with np.errstate(over="ignore"):
        return (response >= upper) | (response == upper.astype(np.float32))


def _has(batch: Batch, names: Sequence[str]) -> bool:
    return all(name in batch.columns for name in names)


def _limits(limit: Limit, batch: Batch, default: float) -> np.ndarray:
    if isinstance(limit, str):
        return numeric(batch.columns[limit], f"column {limit!r}")
    return np.full(len(batch), default if limit is None else limit)
