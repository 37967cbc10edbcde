"""What to try against each misfit, in the user's own column names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count, islice
from math import prod

import numpy as np
import pandas as pd

from plumbfit.analysis.autocorrelation import Autocorrelation, Order
from plumbfit.analysis.misfits import MOST_BINS, Covariate
from plumbfit.analysis.newrows import or_fitted
from plumbfit.analysis.problem import Problem
from plumbfit.design.design import Design
from plumbfit.design.expressions import TOKEN, is_text, numeric
from plumbfit.design.formula import Term
from plumbfit.design.levels import Category, factorise
from plumbfit.design.noise_formula import MAX_ORDER, NoiseFormula, combines
from plumbfit.design.survey import MAX_HELD_CELLS, check_held
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.oracle.optimise import rough_peak
from plumbfit.inference.oracle.patterned import MAX_KEPT
from plumbfit.inference.oracle.quadrature import MAX_QUADRATURE
from plumbfit.inference.oracle.route import Route
from plumbfit.models.latent import Latent
from plumbfit.models.recipe import BY_EVIDENCE, Recipe
from plumbfit.models.resolve import resolve
from plumbfit.tables.source import Batch, Kept, open_source
from plumbfit.warning_scope import suppress_warnings

SPLINE_ROWS = 60  # with fewer, the log sd is given a line and not a spline
FINER_SPLINE = 12
MOST_TERMS = 3  # that are added to the log sd at once
BUSY_SPLINE = 10  # effective parameters; a fit with fewer is not following its noise
BETTER_BY = 5.0  # nats of evidence, which one more hyperparameter gains by chance once in 600
MOST_WORK = 2e7  # multiplications at one θ of that second fit, and cells of its columns
USUAL_SPLINE = 35  # columns, once the noise no longer swells it
FEW_GAPS = 20  # on a grid; each kind of gap has sums of its own
MOST_RECALLED = 10**5  # rows of a table whose other columns are searched for a time
MAX_TIME_CANDIDATES = 3  # columns that are tried as the time of ar()
NO_REMEDY = "; no remedy exists, because "


def typed(name: str) -> str:
    """A column's name as a formula takes it."""
    plain = TOKEN.findall(name) == [name] and (name[0].isalpha() or name[0] == "_")
    return name if plain else f"`{name}`"


@dataclass(frozen=True, eq=False)
class Adviser:
    """Advice for one fit. Each piece is a clause that ends a finding, or else empty.

    A suggested noise keeps every term of the model's own, and has been built on the fitted rows.
    """

    problem: Problem
    method: str

    @property
    def noise(self) -> NoiseFormula:
        """The model's own."""
        design = self.problem.design
        return design.noise.formula if design.noise else NoiseFormula()

    @cached_property
    def _rows(self) -> Batch | None:
        return _read_fitted_rows(self.problem)

    def suggest_noise(self, name: str, arguments: str) -> str:
        """Return the advice to add the term `name(arguments)`, or the reason why none exists."""
        try:
            return f"; {self._format_suggestion(self._build_trial(name, arguments, self._rows))}"
        except ValueError as error:
            return f"{NO_REMEDY}{error}"

    def _build_trial(self, name: str, arguments: str, rows: Batch | None) -> Problem:
        """Build the model's noise with a further term, or raise a ValueError.

        The trial has only an intercept, so that no basis is selected again. It has the group terms
        only if their effects could pass the limit for a noise model.
        """
        problem, design = self.problem, self.problem.design
        if not isinstance(design, Design):
            raise ValueError("a model made from a matrix takes no noise=")
        if design.se:
            raise ValueError("a model with se= takes no noise=")
        parts = self.noise.parts | {name: f"{name}({arguments})"}
        if not combines(parts):
            raise ValueError(f"{name}() cannot be combined with {self.noise.text}")
        spec = problem.spec
        noise_names = {spec.hypers[i].name for i in spec.noise.hypers}
        recipe = problem.recipe or Recipe(problem.formula, weights=design.weights)
        priors = tuple(prior for prior in recipe.priors if prior[0] in noise_names)
        recipe = replace(recipe, priors=priors, noise=" + ".join(parts.values()))
        data = or_fitted(problem, None) if rows is None else Kept(rows)
        effect_count = sum(map(prod, problem.stats.shape))
        keeps_groups = effect_count > MAX_KEPT and ("ar" in parts or len(design.factors) > 1)
        groups = design.formula.groups if keeps_groups else ()
        formula = replace(design.formula, terms=(Term(),), groups=groups)
        check_size = partial(check_held, problem.stats.n, len(spec.names), NoiseFormula(parts))
        try:
            if name != "sd":  # checked first, because such a noise reads every row into memory
                check_size()
            with suppress_warnings(UserWarning):
                trial = Problem.of(recipe, data, formula)
            if trial.needs_rows:
                check_size()
            if keeps_groups or name == "ar":
                _ = trial.route  # which checks the limits on group effects and on gaps in time
        except ValueError as error:
            raise ValueError(f"{parts[name]} is refused for this model ({error})") from None
        return trial

    def _format_suggestion(self, trial: Problem) -> str:
        """Return "try noise=...", after any other argument that the noise of `trial` requires."""
        assert trial.recipe is not None
        spec = self.problem.spec
        other_count = len(set(spec.free) - set(spec.noise.hypers))
        free_count = other_count + len(set(trial.spec.free) & set(trial.spec.noise.hypers))
        is_gaussian = not isinstance(trial.spec.noise, Latent)
        exceeds_exact = self.method == "exact" and free_count > MAX_QUADRATURE
        required = []
        if self.method != "nuts" and (exceeds_exact or not is_gaussian):
            required.append("method='nuts'")
        if spec.tuned and not is_gaussian:
            by_default = trial.recipe.hyper == "evidence"
            required.append("hyper='prior'" if by_default else "priors in place of 'evidence'")
        prefix = f"with {' and '.join(required)}, " if required else ""
        return f"{prefix}try noise={trial.recipe.noise!r}"

    def advise_on_autocorrelation(self, serial: Autocorrelation) -> str:
        """Suggest an autoregression in the order of `serial`, or one of a higher order."""
        noise, order = self.noise, serial.order
        if noise.time:
            time = typed(noise.time.text) if noise.time.column else noise.time.text
            if noise.order == MAX_ORDER:
                return f"{NO_REMEDY}{MAX_ORDER} is the highest order of ar()"
            return self.suggest_noise("ar", f"{_series(time, noise.series)}, {noise.order + 1}")

        rows = self._rows
        candidates = [(order.time, order.series)] if order.time else []
        if rows is not None and not order.time:
            candidates += islice(
                _find_time_columns(self.problem, rows, order.series), MAX_TIME_CANDIDATES
            )
        for time, series in candidates:
            with suppress(ValueError):
                trial = self._build_trial("ar", _series(typed(time), series), rows)
                # Off a grid, ar() has only positive correlations.
                if serial.correlation > 0 or trial.design.noise.clock.grid:
                    return f"; {self._format_suggestion(trial)}"
        return self._suggest_index_column(serial)

    def _suggest_index_column(self, serial: Autocorrelation) -> str:
        """Suggest ar() along a new column that numbers the rows in the order of `serial`."""
        rows, order = self._rows, serial.order
        if rows is None:  # a matrix model or too many rows, for which this gives the reason
            return self.suggest_noise("ar", "time")
        names = (f"time{i or ''}" for i in count())
        name = next(name for name in names if name not in rows.columns)
        numbers = pd.Series(
            numeric(rows.columns[order.time], name) if order.time else range(len(rows))
        )
        if order.series:
            numbers = numbers.groupby([np.asarray(rows.columns[key]) for key in order.series])
        rows = replace(rows, columns=rows.columns | {name: numbers.rank().to_numpy()})
        try:
            trial = self._build_trial("ar", _series(name, order.series), rows)
        except ValueError as error:
            return f"{NO_REMEDY}{error}"
        sorted_by = f" by {order.time}" if order.time else ""
        within = f" within {':'.join(order.series)}" if order.series else ""
        numbering = f"number the rows{sorted_by}{within} in a new column, {name}"
        return f"; {numbering}, and {self._format_suggestion(trial)}"

    def advise_on_variance(self, uneven: Sequence[Covariate], every: Sequence[Covariate]) -> str:
        """Suggest terms for the log sd: the predictor that it changes along, or all that may."""
        along = [covariate for covariate in uneven if not covariate.fitted]
        if uneven[0].fitted and len(every) > 1:  # so it is more than any one of them
            along = along or list(every)
        else:
            along = along[:1] or list(every)
        labels = [term.label for term in self.noise.sd.terms[1:]] if self.noise.sd else []
        advice = f"{NO_REMEDY}sd() has no further predictor to take"
        for term_count in range(min(len(along), MOST_TERMS), 0, -1):
            extended = labels
            for covariate in along[:term_count]:
                extended = self._extend_sd_terms(extended, covariate)
            if extended != labels:
                advice = self.suggest_noise("sd", " + ".join(extended))
            if not advice.startswith(NO_REMEDY):
                break
        return advice

    def _extend_sd_terms(self, labels: list[str], covariate: Covariate) -> list[str]:
        """Return the terms `labels` with the next more flexible term in `covariate`, if any."""
        name = typed(covariate.name)
        sequence = [name, f"spline({name})", f"spline({name}, {FINER_SPLINE})"]
        first = int(len(covariate.x) >= SPLINE_ROWS)
        if covariate.category or len(np.unique(covariate.x)) <= MOST_BINS:
            sequence, first = [name, f"C({name})"], 1
            if self._is_bare_category(covariate.name):
                return labels if {*sequence} & {*labels} else [*labels, name]
        present = [i for i, label in enumerate(sequence) if label in labels]
        index = max(first, max(present, default=-1) + 1)
        if index == len(sequence):
            return labels
        return [*(label for label in labels if label not in sequence), sequence[index]]

    def _is_bare_category(self, name: str) -> bool:
        """Whether the formula or the noise takes the column as a category without C()."""
        design = self.problem.design
        sides = [design.terms, *([design.noise.sd] if self.noise.sd else [])]
        return any(
            atom.kind == "value"
            and atom.inputs[0].column == name
            and isinstance(terms.bases[atom.label], Category)
            for terms in sides
            for term in terms.terms
            for atom in term.atoms
        )

    @cached_property
    def heavy_tail_advice(self) -> str:
        """The suggestion of Student-t noise, unless the model has it."""
        return "" if "student" in self.noise.parts else self.suggest_noise("student", "")

    def advise_on_pile(self, side: str, value: float) -> str:
        """Suggest censoring at `value`, beside any limit on the other side."""
        limits = {"lower": self.noise.lower, "upper": self.noise.upper, side: value}
        arguments = [
            f"{name}={typed(limit) if isinstance(limit, str) else repr(limit).removesuffix('.0')}"
            for name, limit in limits.items()
            if limit is not None
        ]
        return self.suggest_noise("censored", ", ".join(arguments))

    def advise_on_trend(self, covariate: Covariate | None) -> str:
        """Suggest a term for the formula, unless it has a category or a smooth of `covariate`."""
        if covariate is None or covariate.fitted:
            return ""
        design, name = self.problem.design, typed(covariate.name)
        own = [piece for piece in design.terms.pieces if piece.term.columns == [covariate.name]]
        is_flexible = any(
            basis.penalised or (isinstance(basis, Category) and coded.atom.inputs[0].column)
            for piece in own
            for coded, basis in zip(piece.coded, piece.bases, strict=True)
        )
        if is_flexible or (covariate.name,) in [factor.by for factor in design.factors]:
            return ""
        if not covariate.category and len(np.unique(covariate.x)) > MOST_BINS:
            return f"; try spline({name}) in the formula"
        replaced = " + ".join(dict.fromkeys(piece.term.label for piece in own))
        return f"; try C({name}) in the formula" + (f", in place of {replaced}" if own else "")


def _series(time: str, series: Sequence[str]) -> str:
    return f"{time} | {':'.join(map(typed, series))}" if series else time


def _read_fitted_rows(problem: Problem) -> Batch | None:
    """Return the fitted rows, with the table's other columns if it is in memory.

    Return None for a matrix model, or if the rows exceed what a noise model may hold.
    """
    design = problem.design
    cell_count = problem.stats.n * (len(design.names) + 1)
    if not isinstance(design, Design) or cell_count > MAX_HELD_CELLS:
        return None
    unfiltered = Batch.join(list(problem.fitted_source().batches()))
    batch, counted = design.complete(unfiltered)
    at_hand = problem.source.in_memory and problem.stats.n <= MOST_RECALLED
    if at_hand and problem.table.data is not None:
        # The model never had to read the other columns, so their faults are no concern.
        with suppress(ValueError), suppress_warnings(UserWarning):
            [whole] = open_source(problem.table.data, [], rest=True).batches()
            if whole.index.equals(unfiltered.index):
                others = whole.take(counted)
                usable = {k: x for k, x in others.columns.items() if k not in others.absent}
                dtypes = {**others.dtypes, **batch.dtypes}
                batch = replace(batch, columns=usable | batch.columns, dtypes=dtypes)
    return batch


def _find_time_columns(
    problem: Problem, rows: Batch, preferred: tuple[str, ...]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each column that is monotone in row order within some series, with that series.

    The series is `preferred` if that is given, and otherwise any whose rows are adjacent.
    """
    target = problem.design.target
    columns = {name: x for name, x in rows.columns.items() if name not in target.columns}
    grouping = [f.by[0] for f in problem.design.factors if len(f.by) == 1]
    times = [name for name, x in columns.items() if not is_text(x)]
    times.sort(key=lambda name: columns[name].dtype.kind != "M")  # dates first
    candidates = [*grouping, None, *(name for name in columns if name not in grouping)]
    for series in [preferred] if preferred else [(name,) if name else () for name in candidates]:
        codes = np.zeros(len(rows), int)
        if series:
            codes, labels = factorise([columns[name] for name in series])
            is_adjacent = np.count_nonzero(np.diff(codes)) == len(labels) - 1
            if not preferred and not (is_adjacent and len(labels) <= len(rows) / 2):
                continue
        order = Order.from_sequence(np.argsort(codes, kind="stable"), codes)
        for name in times:
            values = numeric(columns[name], name)
            steps = values[order.following] - values[order.previous]
            if (steps > 0).all() or (steps < 0).all():
                yield name, series


def spline_follows_noise(adviser: Adviser, route: Route, theta: np.ndarray) -> str:
    """A finding, if autoregressive noise explains a busy spline's wiggles better than it does."""
    problem = adviser.problem
    design, recipe = problem.design, problem.recipe
    if recipe is None or not isinstance(design, Design) or design.se:
        return ""
    splines = [atom for term in design.terms.terms for atom in term.atoms if atom.kind == "spline"]
    inputs = {atom.inputs[0].column: atom.label for atom in splines if len(atom.inputs) == 1}
    if not inputs or adviser.noise.kind != "sd":
        return ""
    of_smooths = [i for block in route.spec.blocks for i in block.hypers]
    if sum(route.effective_parameters(theta, i) for i in of_smooths) < BUSY_SPLINE:
        return ""

    own = problem.route_under(resolve(design, problem.stats, BY_EVIDENCE))
    for time, label in inputs.items():
        for series in [(), *(factor.by for factor in design.factors)] if time else []:
            if not _is_affordable(problem, str(time), series):
                continue
            arguments = _series(typed(str(time)), series)
            noise = " + ".join([*adviser.noise.parts.values(), f"ar({arguments})"])
            rival = Recipe(
                recipe.formula, (), "evidence", recipe.weights, None, recipe.missing, noise
            )
            with suppress(ValueError), suppress_warnings(UserWarning):  # as at a tie
                gain = _best_evidence(Problem.of(rival, problem.source).route) - _best_evidence(own)
                if gain > BETTER_BY:
                    return (
                        f"{label} follows what autocorrelated noise explains better (by {gain:.0f} "
                        f"in log evidence), so its band is too narrow"
                    ) + adviser.suggest_noise("ar", arguments)
                break
    return ""


def _is_affordable(problem: Problem, time: str, series: tuple[str, ...]) -> bool:
    """Whether the model can be fitted again with this ar in a few seconds."""
    design, stats = problem.design, problem.stats
    pairs = zip(design.factors, stats.shape, strict=True)
    effects = sum(levels * q for factor, (levels, q) in pairs if factor.by != series)
    width = effects + np.count_nonzero(~design.terms.in_splines) + USUAL_SPLINE
    if stats.n * width > MOST_WORK or not problem.source.in_memory:
        return False
    [batch] = problem.source.batches()
    gaps = np.diff(np.unique(numeric(design.complete(batch)[0].columns[time], time)))
    kinds_of_gap = len(np.unique(np.round(gaps / np.median(gaps), 2)))
    rows = 2 * width * kinds_of_gap if kinds_of_gap <= FEW_GAPS else stats.n
    return min(rows, stats.n) * width**2 <= MOST_WORK


def _best_evidence(route: Route) -> float:
    return rough_peak(Objective.of(route, route.spec.tuned)).value
