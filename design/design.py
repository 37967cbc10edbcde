"""A frozen design: it turns any batch of rows into the same columns."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from plumbfit.design.bases import Basis
from plumbfit.design.casting import BatchCaster
from plumbfit.design.expressions import Expr, numeric
from plumbfit.design.formula import Atom, Formula
from plumbfit.design.levels import Category, Levels, factorise
from plumbfit.design.noise_design import NoiseDesign
from plumbfit.design.noise_formula import NoiseFormula
from plumbfit.design.novelties import Novelties
from plumbfit.design.screening import (
    atom_inputs,
    complete,
    numbers,
    refuse_rows,
    row_weights,
)
from plumbfit.design.splines import Spline
from plumbfit.design.stats import LEAST_ROWS_PER_COLUMN, Grouping, Rows, Stats
from plumbfit.design.terms import Terms
from plumbfit.design.typical import Typical, merged, typical_values
from plumbfit.design.waves import Waves
from plumbfit.design.weight_column import open_weighted_source
from plumbfit.tables.columns import NoColumnError
from plumbfit.tables.schema import Schema
from plumbfit.tables.source import Batch, Source, map_batches

CHUNK_CELLS = 2**19  # held as columns at once: 4 MB, which a processor's cache can keep


class Needed(NamedTuple):
    """The columns to read from a table."""

    names: list[str]
    labels: set[str]  # those of them that only name levels, even if they hold numbers

    def beside(self, other: Needed) -> Needed:
        """The columns of both. One that either reads as numbers is no mere label."""
        numbers = ({*self.names} - self.labels) | ({*other.names} - other.labels)
        names = list(dict.fromkeys([*self.names, *other.names]))
        return Needed(names, (self.labels | other.labels) - numbers)


def needed(
    formula: Formula, atoms: Sequence[Atom], others: Sequence[Expr], by: Sequence[str]
) -> Needed:
    """The columns that some atoms, other arithmetic and grouping columns `by` read."""
    arithmetic: list[Expr] = []
    categories = []  # columns that stand bare in C()
    for atom in atoms:
        if atom.kind == "C" and atom.inputs[0].column:
            categories.append(atom.inputs[0].column)
        else:
            arithmetic += atom.inputs
    values = [name for expression in (*arithmetic, *others) for name in expression.columns]
    names = list(dict.fromkeys([*values, *categories, *by]))
    labels = {*by, *categories} - {*values, *formula.target.columns}
    return Needed(names, labels)


def needed_by_noise(formula: Formula, noise: NoiseFormula | None) -> Needed:
    """The columns that a noise reads."""
    if noise is None:
        return Needed([], set())
    atoms = noise.sd.atoms if noise.sd else []
    names, labels = needed(formula, atoms, [noise.time] if noise.time else [], noise.series)
    return Needed(names, labels).beside(Needed(noise.limit_columns, set()))


@dataclass(frozen=True, eq=False)
class Factor:
    """A grouping factor, with every term that varies by it."""

    by: tuple[str, ...]
    levels: Levels
    parts: tuple[tuple[Terms, bool], ...]  # each term, and whether its effects are correlated

    @property
    def name(self) -> str:
        """The factor as it is printed: g, or a:b."""
        return ":".join(self.by)

    @property
    def sides(self) -> list[Terms]:
        """The effects of each of its group terms."""
        return [terms for terms, _ in self.parts]

    @property
    def names(self) -> list[str]:
        """The name of each effect that a level has."""
        return [name for terms in self.sides for name in terms.names]


@dataclass(frozen=True, eq=False)
class Design:
    """A formula with all that was learnt from the fitted rows: its bases and its levels."""

    formula: Formula
    terms: Terms
    factors: tuple[Factor, ...]
    shift: float  # taken from the target, when the terms can give a constant back
    weights: str | None  # the column of precision weights
    se: str | None  # the column of known standard errors
    missing: str  # "raise" or "drop"
    schema: Schema
    noise: NoiseDesign | None = None
    typical: dict[str, Typical] = field(default_factory=dict)  # of numeric predictors, if known
    only: tuple[Atom, ...] | None = None  # compute just these atoms' columns: no groups or offset
    left_out: tuple[str, ...] = ()  # factors whose levels are not read; their codes mean nothing

    @property
    def names(self) -> list[str]:
        """Each weight's name."""
        return self.terms.names

    @property
    def change(self) -> np.ndarray | None:
        """T, for which the columns as written are the working columns times T."""
        return self.terms.change

    @property
    def target(self) -> Expr:
        """The formula's left-hand side."""
        return self.formula.target

    @cached_property
    def observed(self) -> Expr:
        """The target as it is fitted: where it is censored, at its limit."""
        return self.noise.formula.clipped(self.target) if self.noise else self.target

    @cached_property
    def atoms(self) -> list[tuple[Atom, Basis]]:
        """Each atom that is computed, with its basis."""
        sides = [self.terms, *(terms for factor in self.factors for terms in factor.sides)]
        bases = {label: basis for terms in sides for label, basis in terms.bases.items()}
        atoms = self.formula.atoms if self.only is None else self.only
        return [(atom, bases[atom.label]) for atom in atoms]

    @property
    def _grouped(self) -> tuple[Factor, ...]:
        return self.factors if self.only is None else ()

    @property
    def _offsets(self) -> tuple[Expr, ...]:
        return self.formula.offsets if self.only is None else ()

    @cached_property
    def _needed(self) -> Needed:
        """The columns that the curve reads."""
        atoms = [atom for atom, _ in self.atoms]
        by = [name for f in self._grouped if f.name not in self.left_out for name in f.by]
        columns = needed(self.formula, atoms, self._offsets, by)
        return self._with_category_labels(columns, self.atoms)

    @cached_property
    def _for_noise(self) -> Needed:
        """The columns that the noise reads."""
        if self.noise is None or self.only is not None:
            return Needed([], set())
        columns = needed_by_noise(self.formula, self.noise.formula)
        return self._with_category_labels(columns, self._noise_atoms)

    @property
    def _noise_atoms(self) -> list[tuple[Atom, Basis]]:
        """Each atom of the noise's sd, with its basis."""
        sd = self.noise.sd if self.noise else None
        return [(a, sd.bases[a.label]) for term in sd.terms for a in term.atoms] if sd else []

    def _with_category_labels(self, columns: Needed, atoms: list[tuple[Atom, Basis]]) -> Needed:
        """Return `columns`, with those that were fitted as text or categories read as labels."""
        dtypes = self.schema.dtypes
        labels = {name for name in columns.names if name in dtypes and dtypes[name].kind == "O"}
        for atom, basis in atoms:
            name = atom.inputs[0].column
            if isinstance(basis, Category) and name:
                if basis.is_logical:
                    labels.discard(name)
                elif name not in dtypes:
                    labels.add(name)
        return Needed(columns.names, columns.labels | labels)

    @cached_property
    def _label_columns(self) -> set[str]:
        """The columns that are read as labels. Dates are always read as dates."""
        labels = self._needed.beside(self._for_noise).labels
        return {name for name in labels if getattr(self.schema.dtypes.get(name), "kind", "") != "M"}

    @cached_property
    def cast(self) -> BatchCaster:
        """A function that casts a batch to the dtypes of the fitted rows."""
        noise = self.noise.formula if self.noise else None
        atoms = [*self.atoms, *self._noise_atoms]
        expressions = [self.target, *self._offsets, *(e for atom, _ in atoms for e in atom.inputs)]
        comparisons = [own for e in expressions if not e.column for own in e.comparisons]
        discrete = {*self.formula.grouping_columns, *(n for c in comparisons for n in c.columns)}
        discrete.update(n for a, basis in atoms if isinstance(basis, Category) for n in a.columns)
        if noise:
            discrete.update(noise.series, noise.time.columns if noise.time else ())
        ranked = {name for own in comparisons if own.is_inequality for name in own.columns}
        numeric_columns = {*self._needed.names, *self._for_noise.names} - self._label_columns
        return BatchCaster(self.schema, numeric_columns, discrete, ranked)

    def accept_stored_values(self) -> Design:
        """Return the design that takes numbers as durations in days, and naive times as UTC."""
        return replace(self, schema=replace(self.schema, accepts_stored_values=True))

    def without_noise(self) -> Design:
        """The design of the curve alone, which reads none of the noise's columns."""
        return replace(self, noise=None)

    def before_rows(self) -> Design:
        """The design whose typical values give way wholly to those of the next rows."""
        return replace(self, typical={name: replace(x, n=0) for name, x in self.typical.items()})

    def open(self, data: Any, target: bool = True) -> Source:
        """Open the columns of `data` that the design reads, cast to the fitted dtypes.

        Rows to predict have no `target`.
        """
        source = self._open_columns(data, target)
        return map_batches(source, self.cast, source.names)

    def _open_columns(self, data: Any, target: bool) -> Source:
        names = self._needed.names
        labels = self._label_columns
        weight = self.weights or self.se
        of_noise = [name for name in (weight, *self._for_noise.names) if name]
        if target:
            names = list(dict.fromkeys([*self.target.columns, *names, *of_noise]))
            return open_weighted_source(data, weight, names, labels=labels)
        limits = self.noise.formula.limit_columns if self.noise else []
        optional = [name for name in dict.fromkeys(of_noise) if name not in (*names, *limits)]
        try:
            return open_weighted_source(data, weight, names, optional, labels=labels, gaps=True)
        except NoColumnError as error:
            if error.name in self.formula.predictors:
                raise
            raise ValueError(f"{error} For the population's curve, pass groups=False.") from None

    def part(self, labels: Sequence[str]) -> Design:
        """The design of some terms alone, reading only what they need."""
        terms = [term for term in self.terms.terms if term.label in labels]
        return replace(self, only=tuple(dict.fromkeys(a for term in terms for a in term.atoms)))

    def complete(self, batch: Batch, target: bool = True) -> tuple[Batch, np.ndarray]:
        """The rows that count, and which they are. A row to predict needs no weight."""
        if target:
            return complete(batch, self.missing, self.weights)
        weight = self.weights or self.se
        spare = None if weight in self._needed.names else weight
        return complete(batch, self.missing, spare=spare)

    def covering(self, batches: Iterable[Batch], target: bool = False) -> Design:
        """The same design, knowing the batches' new groups and new shrunk categories.

        For rows with a target, its splines also reach them.
        """
        design = self
        for batch in batches:
            design = design._knowing(self._novelties(batch, target))
        return design

    def covering_source(self, source: Source) -> Design:
        """`covering`, for rows with a target, summarised where they live."""
        novelties = source.reduce(partial(self._novelties, target=True), operator.add)
        return self._knowing(novelties)

    @cached_property
    def _shrunk(self) -> list[Atom]:
        """Categories that stand only in ridge or ard, whose prior serves a new level too."""
        varying = (term for group in self.formula.groups for term in group.terms)
        plain = (term for term in self.terms.terms if not term.penalty)
        elsewhere = {atom for term in (*varying, *plain) for atom in term.atoms}
        return [
            atom
            for atom, basis in self.atoms
            if isinstance(basis, Category) and basis.suffixes is None and atom not in elsewhere
        ]

    @property
    def _splines(self) -> list[Atom]:
        return [a for a, _ in self.atoms if isinstance(self.terms.bases.get(a.label), Spline)]

    @property
    def processes(self) -> list[tuple[Atom, Waves]]:
        """Each Gaussian process, with its basis."""
        return [(atom, basis) for atom, basis in self.atoms if isinstance(basis, Waves)]

    def _novelties(self, batch: Batch, target: bool) -> Novelties:
        """What the batch holds that the design may have to grow for."""
        batch, _ = self.complete(batch, target)
        if not len(batch):
            return Novelties()
        batch = self.cast(batch)
        groups = {}
        for factor in self._grouped:
            if factor.name not in self.left_out:
                _, groups[factor.by] = factorise([batch.decode(name) for name in factor.by])
        series = self.noise.formula.series if self.noise else ()
        if series and all(name in batch.columns for name in series):
            _, groups[series] = factorise([batch.decode(name) for name in series])
        categories = {}
        for atom in self._shrunk:
            _, categories[atom.label] = factorise([atom_inputs(atom, batch, categorical=True)])
        ranges = {}
        typical = {}
        if target:
            typical = typical_values(self.formula, batch) if self.typical else {}
            for atom in self._splines:
                x = atom_inputs(atom, batch, categorical=False)
                ranges[atom.label] = (x.min(), x.max())
            for atom, waves in self.processes:
                refuse_rows(
                    ~waves.reaches(atom_inputs(atom, batch, categorical=False)),
                    batch.index,
                    f"{atom.label} is beyond the fitted range",
                    ", and without the earlier rows in memory it cannot grow; fit all rows afresh",
                )
        return Novelties(groups, categories, ranges, typical)

    def _knowing(self, novelties: Novelties) -> Design:
        """The design, grown to hold these levels and ranges."""
        factors = []
        for factor in self.factors:
            levels = factor.levels.extended(novelties.groups.get(factor.by, []))
            factors.append(replace(factor, levels=levels))
        terms = self.terms
        if grown := novelties.grown(terms.bases):
            terms = Terms(terms.terms, terms.bases | grown)
        noise = self.noise and self.noise.knowing(
            novelties.groups.get(self.noise.formula.series, [])
        )
        typical = merged(self.typical, novelties.typical)
        return replace(self, terms=terms, factors=tuple(factors), noise=noise, typical=typical)

    def chunks(self, batch: Batch, target: bool = True) -> Iterator[Rows]:
        """The batch's complete rows as columns, a chunk at a time."""
        batch, _ = self.complete(batch, target)
        if not len(batch):
            return
        batch = self.cast(batch)
        inputs = {
            atom.label: atom_inputs(atom, batch, isinstance(basis, Category))
            for atom, basis in self.atoms
        }
        t = response = np.zeros(len(batch))
        if target:
            t = numbers(self.observed, batch) - self.shift
            response = numeric(batch.columns[self.target.columns[0]], "target")
        offset = None
        if self._offsets:
            offset = np.sum([numbers(known, batch) for known in self._offsets], axis=0)
        weight = self._precision_weights(batch)
        codes = [self._codes(factor, batch) for factor in self._grouped]
        noise = self.noise.rows(batch, target) if self.noise else None
        if target and self.noise and noise:
            noise = self.noise.censored(noise, batch, self.target, self.shift)

        width = len(self.names)
        step = max(CHUNK_CELLS // (width + 1), LEAST_ROWS_PER_COLUMN * width)
        for start in range(0, len(batch), step):
            rows = slice(start, start + step)
            n = len(t[rows])
            here = {label: x[rows] for label, x in inputs.items()}
            groups = tuple(
                Grouping(code[rows], _columns(factor.sides, here, n), len(factor.levels))
                for factor, code in zip(self._grouped, codes, strict=True)
            )
            yield Rows(
                X=_columns([self.terms], here, n),
                t=t[rows],
                weight=weight[rows],
                groups=groups,
                response=response[rows],
                offset=None if offset is None else offset[rows],
                noise=None if noise is None else noise[rows],
            )

    def _precision_weights(self, batch: Batch) -> np.ndarray:
        """Each row's precision weight. A row to predict that gives no `se` has no noise."""
        name = self.weights or self.se
        if name is None or name not in batch.columns:
            return np.full(len(batch), np.inf if self.se else 1.0)
        return row_weights(batch.columns[name], f"column {name!r}", bool(self.se), batch.index)

    def _codes(self, factor: Factor, batch: Batch) -> np.ndarray:
        """Each row's place among a factor's levels."""
        if factor.name in self.left_out:
            return np.zeros(len(batch), np.intp)
        codes, labels = factorise([batch.decode(name) for name in factor.by])
        positions = factor.levels.find(labels)
        if (positions < 0).any():
            level = labels[positions.argmin()]
            raise ValueError(f"the level {level!r} of {factor.name} was not in the fitted data")
        return positions[codes]

    def stats(self, source: Source) -> Stats | None:
        """The sums over a source's complete rows, if it has any."""
        return source.reduce(self._stats, _add)

    def _stats(self, batch: Batch) -> Stats | None:
        collinear = any(basis.redundant for _, basis in self.atoms)
        return Stats.of(lambda: self.chunks(batch), collinear)


def _columns(sides: Sequence[Terms], inputs: Mapping[str, Any], n: int) -> np.ndarray:
    """The working columns of some terms at n rows, side by side."""
    width = sum(len(side.names) for side in sides)
    columns = np.empty((n, width), order="F")
    start = 0
    for side in sides:
        stop = start + len(side.names)
        side.fill(columns[:, start:stop], inputs)
        start = stop
    return columns


def _add(a: Stats | None, b: Stats | None) -> Stats | None:
    """The sums over both batches, either of which may have had no complete row."""
    if a is None or b is None:
        return a or b
    return a + b
