"""The settings that a question is asked at, and what the other predictors do meanwhile."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from plumbfit.analysis.estimable import detect_nesting
from plumbfit.analysis.group_averages import GroupAverage, select_factors
from plumbfit.analysis.newrows import Groups
from plumbfit.analysis.problem import Problem
from plumbfit.analysis.result import Result
from plumbfit.design.averaging import MICROSECONDS_A_DAY, Along, averaged, select_rows
from plumbfit.design.bases import Basis, Linear
from plumbfit.design.design import Design, Factor
from plumbfit.design.expressions import is_text, numeric
from plumbfit.design.formula import Atom, squeezed
from plumbfit.design.levels import Category, Seen
from plumbfit.design.nesting import Nesting
from plumbfit.design.screening import atom_inputs
from plumbfit.design.typical import Typical
from plumbfit.models.names import listed
from plumbfit.tables.source import Batch, open_source

Names = str | Sequence[str] | None
MOST_ANSWERS = 20_000  # rows in the table of one question


@dataclass(frozen=True, eq=False)
class Population:
    """The predictors of the population's curve, and the values that each takes unless it is set."""

    problem: Problem
    factors: tuple[Factor, ...] = ()  # whose group terms count as part of the curve

    def __post_init__(self) -> None:
        if not isinstance(self.problem.design, Design):
            raise ValueError(
                "a model made from a matrix has no predictors to set; use contrast or predict"
            )

    @cached_property
    def _bases(self) -> dict[Atom, Basis]:
        """The basis of each atom of the curve."""
        sides = [self.problem.design.terms, *(terms for f in self.factors for terms in f.sides)]
        return {a: side.bases[a.label] for side in sides for term in side.terms for a in term.atoms}

    @cached_property
    def names(self) -> list[str]:
        """The columns that its terms and offsets read."""
        parts = [*self._bases, *self.problem.design.formula.offsets]
        return list(dict.fromkeys(name for part in parts for name in part.columns))

    @cached_property
    def categories(self) -> dict[str, Category]:
        """The columns that the formula takes as levels."""
        return {
            atom.inputs[0].column: basis
            for atom, basis in self._bases.items()
            if atom.inputs[0].column and isinstance(basis, Category)
        }

    def named(self, names: Names) -> list[str]:
        """The columns that a user means. An atom of one column, such as C(month), stands for it."""
        design = self.problem.design
        atoms = [atom for atom in self._bases if atom.kind == "C"]
        known = {squeezed(atom.label): atom.inputs[0].column for atom in atoms}
        known |= {name: name for name in self.names}
        columns = []
        for name in [] if names is None else np.ravel(names).tolist():
            column = known.get(name) or known.get(squeezed(name))
            if column is None and name in design.formula.grouping_columns:
                raise ValueError(
                    f"{name} names groups, and this is a question about their population; for "
                    f"single groups use predict, or effects({name!r})"
                )
            if column is None:
                raise ValueError(
                    f"the population's curve has no predictor {name!r}; "
                    f"it has {listed(self.names) or 'none'}"
                )
            columns.append(column)
        return columns

    def values(self, name: str, shown: bool = False) -> np.ndarray:
        """A category's levels, or a number's mean. One of two values is `shown` at both."""
        if name in self.categories:
            return _array(self.categories[name].labels)
        typical = self._typical(name)
        if isinstance(typical, Seen):
            return _array(typical.levels)
        values = np.array(typical.values if shown and typical.values else [typical.mean])
        if self.problem.design.schema.is_datetime(name):
            return np.round(values * MICROSECONDS_A_DAY).astype("M8[us]")
        return values

    def along(self, name: str) -> Along:
        """A predictor that has a slope."""
        bases = [basis for atom, basis in self._bases.items() if name in atom.columns]
        only_levels = bases and all(isinstance(basis, Category) for basis in bases)
        typical = None if only_levels else self._typical(name)
        if not isinstance(typical, Typical):
            raise ValueError(f"{name} enters only by its levels, so use differences and not slopes")
        return Along(name, typical.variance**0.5 or max(abs(typical.mean), 1.0))

    def _typical(self, name: str) -> Typical | Seen:
        """What the design remembers of a column; or what the rows, or a plain basis, show."""
        design = self.problem.design
        if name in design.typical:
            return design.typical[name]
        if self.problem.source is not None:
            batches = self.problem.fitted_source().batches()
            rows = Batch.join([design.complete(batch)[0].select([name]) for batch in batches])
            column = rows.columns[name]
            return Seen.of([column]) if is_text(column) else Typical.of(numeric(column, name))
        if isinstance(basis := design.terms.bases.get(name), Linear):
            return Typical(0, basis.mean, 0.0, ())
        raise ValueError(f"without its rows this fit has no usual value of {name}; give one in at=")

    def given(self, name: str, values: Any) -> np.ndarray:
        """A user's values of a column, as the design takes them."""
        values = values if pd.api.types.is_list_like(values) else [values]
        design = self.problem.design
        labels = [name] if name in self.categories else []
        if not len(values):
            raise ValueError(f"at= gives {name} no value")
        [batch] = open_source({name: values}, [name], labels=labels).batches()
        if batch.absent:
            raise ValueError(f"at= gives {name} a missing value")
        is_datetime = design.schema.is_datetime(name)
        if is_datetime or name not in self.categories:
            batch = design.cast(batch)
        if name in self.categories:
            category = self.categories[name]
            try:
                return _array(category.labels)[category.places(batch.decode(name))]
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        column = batch.columns[name]
        is_number = name in design.typical and not is_datetime
        return numeric(column, name) if is_number else np.asarray(column)

    def cast_settings(self, settings: Batch) -> Batch:
        """Return a batch of the predictors' stored values, with the fitted dtypes."""
        return self.problem.design.accept_stored_values().cast(settings)

    def restore_time_zone(self, name: str, values: np.ndarray) -> Any:
        """Return the stored `values` of predictor `name` in its time zone, if it has one."""
        schema = self.problem.design.schema
        is_zoned = isinstance(schema.dtypes.get(name), pd.DatetimeTZDtype)
        return schema.decode(name, values) if is_zoned else values


class Averages(NamedTuple):
    """Averaged rows of the design matrices, one for each answer."""

    columns: np.ndarray  # (answers, M + 1): the working columns and then the offset
    group_columns: tuple[Any, ...] = ()  # sparse (answers, effects) for each factor, or none

    def combine_rows(self, matrix: Any) -> Averages:
        """Return the linear combinations that the rows of the sparse `matrix` give."""
        return Averages(matrix @ self.columns, tuple(matrix @ Z for Z in self.group_columns))


@dataclass(frozen=True, eq=False)
class Grid:
    """Every combination of some predictors' values, the last varying fastest."""

    population: Population
    values: dict[str, np.ndarray]
    shown: list[str]  # the predictors that label the answers
    nesting: Nesting
    over: Any = None  # the rows to average over; None for a balanced average

    @classmethod
    def of(
        cls,
        result: Result,
        first: Names,
        by: Names,
        at: Mapping[str, Any] | None,
        over: Any = None,
        groups: Groups = True,
    ) -> Grid:
        """The grid of a question's own columns, then those of `by`, and then those of `at`."""
        population = Population(result.problem)
        population = replace(population, factors=select_factors(result.design, over, groups))
        if not isinstance(at, Mapping | None):
            raise ValueError("at must map predictors to values, as in {'dose': [1, 2]}")
        named = [*population.named(first), *population.named(by)]
        if len(set(named)) < len(named):
            raise ValueError(f"{max(named, key=named.count)} is named twice; name it once")
        pairs = zip(population.named(list(at or ())), (at or {}).values(), strict=True)
        given = {name: population.given(name, values) for name, values in pairs}
        values = {
            name: given[name] if name in given else population.values(name, shown=True)
            for name in [*named, *given]
        }
        check_answers(prod(map(len, values.values())))
        shown = [name for name in values if name in named or len(values[name]) > 1]
        return cls(population, values, shown, detect_nesting(result), over)

    def add_ambiguous_ancestors(self) -> Grid:
        """Return the grid with each outer factor that is needed to identify a nested level."""
        names = self.nesting.find_ambiguous_ancestors(self.values)
        values = self.values | {name: self.population.values(name) for name in names}
        check_answers(prod(map(len, values.values())))
        return replace(self, values=values, shown=[*self.shown, *names])

    @property
    def labels(self) -> dict[str, Any]:
        """The values of each predictor that labels the answers, as they are printed."""
        restore = self.population.restore_time_zone
        return {name: restore(name, self.values[name]) for name in self.shown}

    @property
    def index(self) -> pd.Index:
        """A label for each combination."""
        return labelled(self.labels)

    @property
    def exists(self) -> np.ndarray:
        """A mask of the combinations that put no nested level under the wrong outer level."""
        _, matrix = self._expansion
        return matrix.sum(axis=1) > 0

    @cached_property
    def _expansion(self) -> tuple[Batch, Any]:
        """The settings to evaluate, and the sparse (combinations, settings) averaging matrix.

        A combination that sets a nested factor or its ancestor has a setting for each compatible
        combination of the related factors' levels. Any other is its own setting.
        """
        from scipy.sparse import csr_array, eye_array

        cells = _combinations(self.values)
        relatives = self.nesting.find_relatives(self.values)
        if not relatives:
            return cells, eye_array(len(cells), format="csr")
        categories = self.population.categories
        levels, probabilities = self.nesting.compute_marginal(relatives)
        matches = np.ones((len(cells), len(levels)), bool)
        for name in set(relatives) & set(self.values):
            indices = categories[name].places(cells.columns[name])
            matches &= indices[:, None] == levels[name].to_numpy()
        cell, combination = np.nonzero(matches)
        if not cell.size:
            raise ValueError(
                f"no fitted row has these levels of {listed(relatives)}, which are nested"
            )
        weights = probabilities[combination] / np.bincount(cell, probabilities[combination])[cell]
        matrix = csr_array((weights, (cell, np.arange(len(cell)))), (len(cells), len(cell)))
        settings = cells.take(cell)
        columns = settings.columns | self._decode_levels(levels.iloc[combination])
        return replace(settings, columns=columns), matrix

    def _decode_levels(self, levels: pd.DataFrame) -> dict[str, np.ndarray]:
        """Return the labels of the categories' level indices `levels`."""
        return {name: self.population.values(name)[levels[name].to_numpy()] for name in levels}

    def average_design(self, along: Along | None = None) -> Averages:
        """Average the design, or its slope `along` a predictor, at each combination."""
        design = self.population.problem.design
        settings, matrix = self._expansion
        settings = self.population.cast_settings(settings)
        if self.over is None:
            return Averages(
                averaged(design, settings, self._build_balanced_rows, along)
            ).combine_rows(matrix)
        columns: Any = 0.0
        groups = GroupAverage(design, self.population.factors, settings, along)
        row_count = 0
        for batch in self._read_over(settings):
            ones = np.ones((1, len(batch)))
            columns += averaged(design, settings, partial(select_rows, batch, ones), along)
            groups.add_batch(batch)
            row_count += len(batch)
        if not row_count:
            raise ValueError("every row of over= has a missing value")
        return Averages(columns, groups.build_sums()).combine_rows(matrix / row_count)

    def _build_balanced_rows(self, names: list[str]) -> tuple[Batch, np.ndarray]:
        """Return every existing combination of these predictors' usual values, and its weight."""
        nested = [name for name in names if name in self.nesting.levels]
        crossed = _combinations({n: self.population.values(n) for n in names if n not in nested})
        levels, probabilities = self.nesting.compute_marginal(nested)
        row, combination = np.indices((len(crossed), len(levels))).reshape(2, -1)
        rows = crossed.take(row)
        rows = replace(rows, columns=rows.columns | self._decode_levels(levels.iloc[combination]))
        return self.population.cast_settings(rows), probabilities[None, combination] / len(crossed)

    def compute_process_inputs(self) -> dict[Atom, np.ndarray]:
        """Return each Gaussian process's inputs at each combination, with unset ones typical."""
        population, inputs = self.population, {}
        for atom, _ in population.problem.design.processes:
            unset = {n: population.values(n)[:1] for n in atom.columns if n not in self.values}
            settings = population.cast_settings(_combinations(self.values | unset))
            inputs[atom] = atom_inputs(atom, settings, categorical=False)
        return inputs

    def read_averaged_rows(self) -> Iterator[Batch]:
        """Yield the complete rows of `over`, if any, with the columns that are not set."""
        if self.over is not None:
            yield from self._read_over(self._expansion[0])

    def _read_over(self, settings: Batch) -> Iterator[Batch]:
        """Yield the complete rows of `over`, with the columns that `settings` leaves unset."""
        population, design = self.population, self.population.problem.design
        grouping = [name for factor in population.factors for name in factor.by]
        names = dict.fromkeys([*population.names, *grouping])
        unset = [name for name in names if name not in settings.columns]
        labels = [n for n in unset if n in population.categories or n not in population.names]
        for batch in open_source(self.over, unset, labels=labels).batches():
            batch, _ = design.complete(batch, target=False)
            if len(batch):
                yield design.cast(batch)


def check_answers(n: int) -> None:
    """Refuse a question with too many answers."""
    if n > MOST_ANSWERS:
        raise ValueError(
            f"this asks for {n:,} answers, and the limit is {MOST_ANSWERS:,}; choose some with at="
        )


def labelled(values: Mapping[str, Any]) -> pd.Index:
    """An index of every combination of these values."""
    if not values:
        return pd.Index(["overall"])
    index = pd.MultiIndex.from_product(list(values.values()), names=list(values))
    return index if len(values) > 1 else index.get_level_values(0)


def _combinations(values: Mapping[str, np.ndarray]) -> Batch:
    sizes = [len(x) for x in values.values()]
    places = np.indices(sizes).reshape(len(sizes), prod(sizes))
    columns = {name: x[place] for (name, x), place in zip(values.items(), places, strict=True)}
    return Batch(columns, pd.RangeIndex(prod(sizes)))


def _array(labels: list[Any]) -> np.ndarray:
    """Labels as an array that keeps each one's type."""
    return np.array(labels, object if any(isinstance(x, str) for x in labels) else None)
