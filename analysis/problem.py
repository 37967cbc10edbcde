"""Problem: a model bound to its data. `Model` is the door to one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.analysis.growth import grown
from plumbfit.analysis.sizing import sized
from plumbfit.design.design import Design
from plumbfit.design.formula import Formula
from plumbfit.design.matrix import Arrays, MatrixDesign
from plumbfit.design.noise_formula import parse_noise
from plumbfit.design.parser import parse
from plumbfit.design.screening import uncounted
from plumbfit.design.stats import Rows, Stats
from plumbfit.design.survey import Survey, check_held
from plumbfit.inference.oracle.exact import tune
from plumbfit.inference.oracle.objective import NO_ROWS
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.oracle.routes import route_for
from plumbfit.models import describe
from plumbfit.models.blocks import PENALTIES
from plumbfit.models.noises import added_kinds
from plumbfit.models.recipe import BY_EVIDENCE, Recipe
from plumbfit.models.resolve import resolve
from plumbfit.models.spec import Spec
from plumbfit.tables.source import Batch, Kept, in_memory
from plumbfit.warning_scope import emit_warning

TUNING_DRAWS = 1000  # that the other hyperparameters' points are worth, while some are tuned


class Table:
    """The user's own table, for the columns that the model does not read. It is never pickled."""

    def __init__(self, data: Any = None) -> None:
        self.data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, ()


@dataclass(frozen=True, eq=False)
class Problem:
    """The columns, the priors and the sums over the rows, and the rows while it has them."""

    recipe: Recipe | None  # None for a fit that was saved in format 1
    design: Any  # a Design, or a MatrixDesign
    spec: Spec
    stats: Stats
    source: Any = None  # the rows; None after an update, or a load without them
    notes: tuple[str, ...] = ()
    paths: tuple[Path, ...] = ()  # of the files that its rows came from, never to be written over
    table: Table = field(default_factory=Table)

    @classmethod
    def of(cls, recipe: Recipe, data: Any, formula: Formula | None = None) -> Problem:
        """Build a model on some rows. A `formula` given is the recipe's, as it was read before."""
        is_rebuilt = formula is not None
        formula = formula or parse(recipe.formula, tuple(PENALTIES))  # type: ignore[arg-type]
        noise = None
        if recipe.noise is not None:
            noise = parse_noise(recipe.noise, formula.target, added_kinds())
        survey = Survey.of(formula, data, recipe.weights, recipe.se, recipe.missing, noise)
        design, stats = sized(survey, recipe)
        spec = resolve(design, stats, recipe)
        notes = _notes(*survey.uncounted)
        source = survey.source
        problem = cls(recipe, design, spec, stats, source, notes, _paths(source), Table(data))
        if noise and noise.kind == "censored" and not is_rebuilt:
            assert design.noise is not None
            design.noise.validate_limits(design.complete(next(source.batches()))[0], design.target)
        problem._check_noise()
        return problem

    @classmethod
    def of_matrix(cls, recipe: Recipe, Phi: Any, t: Any, weights: Any, se: Any) -> Problem:
        """The same for Φ as given."""
        design = MatrixDesign.of(Phi, weights, se)
        source = design.open((Phi, t, *(x for x in (weights, se) if x is not None)))
        return cls._of_arrays(recipe, design, source)

    @classmethod
    def _of_arrays(cls, recipe: Recipe, design: MatrixDesign, source: Arrays) -> Problem:
        stats = design.stats(source)
        assert stats is not None
        design.check_sizes(source, stats)
        return cls(recipe, design, resolve(design, stats, recipe), stats, source)

    def rebuilt(self, source: Any) -> Problem:
        """The same recipe on other rows, with its bases and default priors learnt anew."""
        if self.recipe is None:
            raise ValueError("a fit saved in format 1 has lost its arguments; make the model again")
        if isinstance(self.design, MatrixDesign):
            return self._of_arrays(self.recipe, self.design, source)
        return self.of(self.recipe, source, self.design.formula)

    def for_likelihood(self) -> Problem:
        """The problem with each process's waves chosen without the priors, if it has its rows."""
        recipe = self.recipe
        if not self.design.processes or self.source is None or recipe is None:
            return self
        if recipe.hyper == "evidence" and not recipe.priors:
            return self
        noise = self.design.noise and self.design.noise.formula
        settings = recipe.weights, recipe.se, recipe.missing, noise
        design, stats = sized(Survey.of(self.design.formula, self.source, *settings), BY_EVIDENCE)
        return replace(self, design=design, stats=stats, spec=resolve(design, stats, recipe))

    def updated(self, data: Any) -> Problem:
        """The same bases and priors, on the old rows and these.

        A Gaussian process's waves suit only the rows that chose them, so while those are in memory
        the model is built again.
        """
        source = self.design.open(data)
        if self.design.processes and _in_memory(self.source) and _in_memory(source):
            rebuilt = self.rebuilt(self._after_own_rows(source))
            return replace(rebuilt, paths=self.paths + _paths(source))
        design = self.design.covering_source(source)
        spec, before = self.spec, self.stats
        if len(design.names) > len(spec.names):
            spec, old = grown(self.design, design, spec, np.ones(len(spec.hypers)))
            before = before.widened(old)
        stats = design.stats(source)
        if stats is None:
            raise ValueError("every new row has a missing value or weight zero, so none is added")
        notes = self.notes
        if isinstance(design, Design) and (design.missing == "drop" or design.weights):
            notes += _notes(*source.reduce(partial(_uncounted, design), np.add))
        every_row = None if before.n else source
        if self.needs_rows:
            check_held(before.n + stats.n, len(spec.names), design.noise.formula)
            every_row = self._after_own_rows(source)
        paths = self.paths + _paths(source)
        problem = Problem(self.recipe, design, spec, before + stats, every_row, notes, paths)
        problem._check_noise()
        return problem

    def _after_own_rows(self, source: Any) -> Kept:
        """Its rows and then these, in memory and numbered afresh."""
        if self.stats.n and self.source is None:
            raise ValueError(f"under this noise an update needs the earlier rows, and {NO_ROWS}")
        batches = [*(self.source.batches() if self.stats.n else ()), *source.batches()]
        joined = Batch.join([self.design.cast(batch) for batch in batches])
        return Kept(replace(joined, index=pd.RangeIndex(len(joined))))

    def _check_noise(self) -> None:
        """Refuse rows that its noise cannot have made."""
        if not self.needs_rows:
            return
        design, columns = self.design.noise, self.rows().noise
        assert columns is not None
        if columns.side.all():
            raise ValueError(
                f"every row is censored by {design.formula.parts['censored']}, so none shows the "
                "target's value; check the limit, and which of lower and upper it is"
            )
        if design.formula.time:
            [batch] = self.source.batches()
            design.check_order(columns, self.design.complete(batch)[0].index)

    # Its algebra.

    @cached_property
    def route(self) -> Route:
        """The route to its posterior."""
        return self.route_under(self.spec)

    def route_under(self, spec: Spec) -> Route:
        """The route for its rows under other priors."""
        return route_for(spec, self.stats, None if self.source is None else self.rows)

    @cached_property
    def start(self) -> np.ndarray:
        """θ with the tuned hyperparameters at their optimum."""
        return tune(self.route, TUNING_DRAWS).theta if self.spec.tuned else self.spec.start

    # Its rows.

    @property
    def needs_rows(self) -> bool:
        """Whether its noise is one for which sums cannot stand for the rows."""
        return self.design.noise is not None and not self.design.noise.by_strata

    def holding(self, data: Any) -> Problem:
        """The problem with its rows again, if `data` holds the same ones. None is no change."""
        if data is None:
            return self
        source = self.design.open(data)
        if self.needs_rows:
            source = in_memory(source)
        stats = self.design.stats(source)
        if stats is None or not stats.matches(self.stats):
            found = stats.n if stats else 0
            raise ValueError(
                f"data= must hold the {self.stats.n:,} rows that were fitted, not these {found:,}"
            )
        return replace(self, source=source, paths=self.paths + _paths(source))

    def fitted_source(self) -> Any:
        """The source, or the reason why there is none."""
        if not self.stats.n:
            raise ValueError("this needs rows, and a prior has none")
        if self.source is None:
            raise ValueError(
                f"this fit no longer has its rows; pass all {self.stats.n:,} of them as data="
            )
        self.check_unchanged()
        return self.source

    def check_unchanged(self) -> None:
        """Rows that the model does not own are summed again, and held to their first sums."""
        if self.source is not None and self.source.may_change:
            stats = self.design.stats(self.source)
            if stats is None or not stats.matches(self.stats):
                raise ValueError("the data have changed since the model was made; make it again")

    def chunks(self) -> Iterator[Rows]:
        """The fitted rows, a chunk at a time; or all at once, if the noise needs them."""
        return iter([self._held]) if self.needs_rows else self._fresh_chunks()

    @cached_property
    def _held(self) -> Rows:
        return Rows.join(self._fresh_chunks())

    def _fresh_chunks(self) -> Iterator[Rows]:
        batches = self.fitted_source().batches()
        return (rows for batch in batches for rows in self.design.chunks(batch))

    def rows(self) -> Rows:
        """All the fitted rows."""
        return Rows.join(self.chunks())

    # In words.

    @property
    def formula(self) -> str:
        """The formula as it was typed."""
        return self.design.formula.text if isinstance(self.design, Design) else "t ~ Phi w"

    @property
    def title(self) -> str:
        """The formula, and any noise."""
        noise = self.design.noise
        return f"{self.formula}, with the noise {noise.formula.text}" if noise else self.formula

    @property
    def priors(self) -> str:
        """A line for each prior."""
        return describe.priors(self.spec, self.design.shift)

    @property
    def sizes(self) -> str:
        """How many rows, weights and levels it has."""
        counts = [f"{self.stats.n:,} rows", f"{len(self.spec.names):,} weights"]
        counts += [f"{len(f.levels):,} levels of {f.name}" for f in self.design.factors]
        return ", ".join(counts)


def _in_memory(source: Any) -> bool:
    return source is not None and source.in_memory


def _paths(source: Any) -> tuple[Path, ...]:
    return (source.path,) if source.path else ()


def _uncounted(design: Design, batch: Any) -> np.ndarray:
    return uncounted(batch, design.complete(batch)[1], design.weights)


def _notes(missing: int, weightless: int) -> tuple[str, ...]:
    """Notes on the rows left out."""

    def rows(n: int) -> str:
        return "1 row" if n == 1 else f"{n:,} rows"

    notes = []
    if missing:
        notes.append(f"dropped {rows(missing)} with missing values")
        emit_warning(notes[0], stacklevel=4)
    if weightless:
        notes.append(f"left out {rows(weightless)} of weight zero")
    return tuple(notes)
