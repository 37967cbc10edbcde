"""The mergeable passes that learn a design: ranges and levels, then what each basis asks for.

Nothing learnt here depends on the order of the rows or on how they are split.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plumbfit.design.bases import Basis, Extent
from plumbfit.design.design import Design, Factor, needed, needed_by_noise
from plumbfit.design.expressions import Expr
from plumbfit.design.findings import Findings
from plumbfit.design.formula import Atom, Formula, Term
from plumbfit.design.knots import distinct_values
from plumbfit.design.learning import KINDS, learn, needs_sketch
from plumbfit.design.levels import Levels
from plumbfit.design.limits import validate_effect_count, validate_hyperparameter_count
from plumbfit.design.misreads import check_columns, check_formula, numeric_by
from plumbfit.design.noise_design import NoiseDesign
from plumbfit.design.noise_formula import NoiseFormula
from plumbfit.design.parser import parse
from plumbfit.design.screening import atom_inputs, complete, numbers, refuse_rows
from plumbfit.design.terms import Terms
from plumbfit.design.weight_column import open_weighted_source
from plumbfit.tables.schema import Schema
from plumbfit.tables.source import Batch, Source, in_memory, open_source

# The k of a spline that states none. What a cubic smoothing spline needs grows as n^(1/5).
CURVE_K_RATE = 0.2
CURVE_K_SCALE = 3  # times that power, which passes FIRST_CURVE_K near 17,000 rows
FIRST_CURVE_K = 20  # ample for most curves, so that most are fitted once
LAST_CURVE_K = 640  # five doublings
FIRST_SURFACE_K = 8  # along each input, which makes 63 columns
LAST_SURFACE_K = 32  # 1,023 columns
LEAST_FIRST_K = 6  # however few distinct values there are, this leaves a curve some wiggles
GROUP_SPLINE_K = 8  # in a group term it stays small, since every level has its own
SD_SPLINE_K = 6  # in the noise's sd, where each column is a hyperparameter
MAX_SD_COLUMNS = 60
MAX_HELD_CELLS = 5 * 10**7  # of the columns of a model whose noise needs its rows: 400 MB

LEAST_RELATIVE_SD = 1e-15  # against the mean; a smaller sd is rounding in a constant
NO_ROWS = "every row has a missing value or weight zero, so none is left to fit"

Counted = Callable[[Batch], tuple[Batch, np.ndarray]]  # `complete`, with its settings
Choices = Mapping[str, Mapping[str, Any]]  # options chosen for the user, by the atom's label


class SplineSizes(NamedTuple):
    """The k that a spline starts from, and the most that can help it."""

    first: int
    most: int


class _Moments(NamedTuple):
    """An expression's values in one batch."""

    n: int
    mean: float
    squares: float  # about that mean


@dataclass(frozen=True)
class Survey:
    """All that the rows say about a formula. Designs of any spline sizes can be made from it."""

    formula: Formula
    source: Source
    found: Findings
    weights: str | None
    se: str | None
    missing: str
    noise: NoiseDesign | None = None

    @classmethod
    def of(
        cls,
        parsed: Formula,
        data: Any,
        weights: str | None,
        se: str | None,
        missing: str,
        noise: NoiseFormula | None = None,
    ) -> Survey:
        """Open the data, pass over its rows, and refuse what the formula would misread."""
        weight = [name for name in (weights, se) if name]
        formula, source = _opened(parsed, data, weight, noise)
        survey = cls._looked_over(formula, source, weights, se, missing, noise)
        if slopes := numeric_by(survey.formula, survey.found):  # they were read as labels
            formula, source = _opened(survey.formula.with_numbers(slopes), data, weight, noise)
            survey = cls._looked_over(formula, source, weights, se, missing, noise)
        survey = survey.sketched()
        if len(survey.found.groups) > 1:
            validate_effect_count(survey.build_factors(), survey.source, missing, weights)
        return survey.with_noise(noise) if noise else survey

    @classmethod
    def _looked_over(
        cls,
        formula: Formula,
        source: Source,
        weights: str | None,
        se: str | None,
        missing: str,
        noise: NoiseFormula | None = None,
    ) -> Survey:
        """The survey of an open source, without the bases' sketches."""
        check_formula(formula)
        if noise and noise.limit_columns:
            source.reduce(partial(_check_limits, noise, formula.target.columns[0]), max)
        counted = partial(complete, missing=missing, weights=weights)
        formula = _with_constants_learnt(formula, source, counted)
        observed = replace(formula, target=noise.clipped(formula.target)) if noise else formula
        found = _surveyed(observed, source, missing, weights)
        return cls(formula, source, found, weights, se, missing)

    def sketched(self) -> Survey:
        """Check the columns against the formula, and add what each basis asks for."""
        check_columns(self.formula, self.found)
        counted = partial(complete, missing=self.missing, weights=self.weights)
        return replace(self, found=_with_sketches(self.found, self.formula, self.source, counted))

    def with_noise(self, noise: NoiseFormula) -> Survey:
        """Learn the bases of the noise's sd and its series, and hold the rows if it needs them."""
        design = NoiseDesign(noise)
        if noise.sd:
            survey = self._looked_over(noise.sd, self.source, self.weights, None, self.missing)
            survey = survey.sketched()
            choices = {label: {"k": SD_SPLINE_K} for label in survey.spline_sizes()}
            own = survey.design(choices, beyond=False)
            if len(own.names) > MAX_SD_COLUMNS + 1:
                raise ValueError(
                    f"{noise.parts['sd']} has {len(own.names) - 1:,} columns; "
                    f"the limit is {MAX_SD_COLUMNS}"
                )
            gram = self.source.reduce(partial(_unweighted_gram, own), operator.add)
            learnt = replace(noise, sd=survey.formula)
            design = NoiseDesign(learnt, own.terms, gram / self.found.target.n)
        if design.by_strata:
            return replace(self, noise=design)
        check_held(self.found.target.n, len(self.formula.terms), noise)
        source = in_memory(self.source)
        if noise.time:
            [batch] = source.batches()
            design = design.learning_series(complete(batch, self.missing, self.weights)[0])
        return replace(self, source=source, noise=design)

    @property
    def uncounted(self) -> np.ndarray:
        """How many rows have a missing value, and how many weight zero."""
        return self.found.uncounted

    def spline_sizes(self) -> dict[str, SplineSizes]:
        """For each spline outside group terms that states no k: the range of k to try."""
        atoms = (atom for term in self.formula.terms for atom in term.atoms)
        return {
            atom.label: _spline_sizes(self.found[atom])
            for atom in atoms
            if atom.kind == "spline" and "k" not in atom.options
        }

    def design(self, choices: Choices, beyond: bool = True) -> Design:
        """Learn every basis. `choices` gives what was chosen for each spline and process."""
        formula = self.formula
        terms = self._terms(formula.terms, choices, beyond)
        factors = self.build_factors()
        if not terms.names and not factors:
            raise ValueError(f"{formula.text!r} has no terms")
        target, *offsets = self.found.target.mean
        shift = float(target - sum(offsets)) if terms.constant.any() else 0.0
        design = Design(
            formula=formula,
            terms=terms,
            factors=factors,
            shift=shift,
            weights=self.weights,
            se=self.se,
            missing=self.missing,
            schema=Schema(self.found.dtypes),
            noise=self.noise,
            typical=self.found.typical,
        )
        validate_hyperparameter_count(design)
        return design

    def build_factors(self) -> tuple[Factor, ...]:
        """Return each grouping factor, in the formula's order."""
        return tuple(map(self._factor, dict.fromkeys(group.by for group in self.formula.groups)))

    def _factor(self, by: tuple[str, ...]) -> Factor:
        """The factor of these columns, with every group term that varies by it."""
        parts = tuple(
            (self._terms(group.terms, choices={}, beyond=False), group.correlated)
            for group in self.formula.groups
            if group.by == by
        )
        factor = Factor(by, Levels(self.found.groups[by].levels), parts)
        if len(set(factor.names)) < len(factor.names):
            raise ValueError(
                f"an effect varies by {factor.name} twice, among {factor.names}; "
                f"a second term leaves the intercept out with (0 + x | {factor.name})"
            )
        return factor

    def _terms(self, terms: tuple[Term, ...], choices: Choices, beyond: bool) -> Terms:
        """Learn some terms' bases. With `beyond`, splines may bend past the data."""
        learnt: dict[str, Basis] = {}
        for atom in dict.fromkeys(atom for term in terms for atom in term.atoms):
            options = {name: value for name, value in atom.options.items() if name != "by"}
            if atom.kind == "spline":
                chosen = choices.get(atom.label, {})
                options = {"k": GROUP_SPLINE_K, **chosen, **options, "beyond": beyond}
            elif atom.kind == "gp":
                if not beyond:
                    raise ValueError(
                        f"{atom.label} cannot stand in a group term or in the noise; "
                        "use spline there, or gp(x, by=g) for a process at each level"
                    )
                options |= choices[atom.label]
            found = self.found.categories.get(atom) or self.found[atom]
            learnt[atom.label] = learn(atom.label, atom.kind, found, options)
        return Terms(terms, learnt)


def _spline_sizes(extent: Extent) -> SplineSizes:
    """Start from what so many rows usually need; stop where the distinct values run out."""
    values = distinct_values(extent.sketch)
    useful = 2 * max(map(len, values))  # a knot at each, and one between each two
    if len(values) == 2:
        usual = FIRST_SURFACE_K
        limit = LAST_SURFACE_K
    else:
        usual = max(int(CURVE_K_SCALE * extent.n**CURVE_K_RATE), FIRST_CURVE_K)
        limit = LAST_CURVE_K
    first = min(usual, max(useful, LEAST_FIRST_K))
    most = max(min(useful, limit), first)
    return SplineSizes(first, most)


def check_held(rows: int, columns: int, noise: NoiseFormula) -> None:
    """Refuse more rows than can be held in memory, for a noise that needs them there."""
    if rows * (columns + 1) > MAX_HELD_CELLS:
        raise ValueError(
            f"sums cannot stand for the rows under the noise {noise.text}, and {rows:,} rows of "
            f"{columns + 1:,} columns are past the limit of {MAX_HELD_CELLS:,} cells in memory"
        )


def _check_limits(noise: NoiseFormula, response: str, batch: Batch) -> int:
    """Refuse a missing limit beside a response, since dropping such rows would bias the fit."""
    seen = ~batch.absent.get(response, np.zeros(len(batch), bool))
    for name in noise.limit_columns:
        if name in batch.absent:
            advice = "; where there is no limit, give inf for an upper one and -inf for a lower"
            refuse_rows(batch.absent[name] & seen, batch.index, f"{name} is missing", advice)
    return len(batch)


def _unweighted_gram(design: Design, batch: Batch) -> np.ndarray:
    grams = (rows.X.T @ rows.X for rows in design.chunks(batch))
    return sum(grams, np.zeros((len(design.names), len(design.names))))


def _opened(
    formula: Formula, data: Any, weight: list[str], noise: NoiseFormula | None
) -> tuple[Formula, Source]:
    """The formula with any "." spelt out, and the columns that it and the noise read."""
    by = formula.grouping_columns
    of_noise = needed_by_noise(formula, noise)
    names, labels = needed(formula, formula.atoms, formula.offsets, by).beside(of_noise)
    names = list(dict.fromkeys([*formula.target.columns, *names, *weight]))
    weight_column = weight[0] if weight else None
    if formula.dot != ():  # there is no ".", or it is spelt out already
        return formula, open_weighted_source(data, weight_column, names, labels=labels)
    source = open_weighted_source(data, weight_column, names, rest=True, labels=labels)
    offsets = (name for offset in formula.offsets for name in offset.columns)
    taken = list(dict.fromkeys([*formula.target.columns, *weight, *by, *offsets]))
    if noise:
        taken = list(dict.fromkeys([*taken, *noise.series, *noise.limit_columns]))
    rest = [name for name in source.names if name not in taken]
    formula = parse(formula.text, formula.penalties, rest)
    used = list(dict.fromkeys([*taken, *formula.predictors, *of_noise.names]))
    return formula, open_source(source, used, labels=labels)


def _with_constants_learnt(formula: Formula, source: Source, counted: Counted) -> Formula:
    """Learn each center and scale inside other arithmetic, by a pass over the rows."""
    learnt: dict[str, tuple[float, float]] = {}
    expressions = (formula.target, *formula.expressions)
    calls = [call for expression in expressions for call in expression.to_learn]
    for call in calls:
        if call.text in learnt:
            continue
        inner = replace(call.argument, learnt=dict(learnt))
        moments = source.reduce(partial(_moments, inner, counted), operator.add)
        if not moments:
            raise ValueError(NO_ROWS)
        n, means, squares = np.transpose(moments)
        mean = float(n @ means / n.sum())
        total_squares = squares.sum() + n @ (means - mean) ** 2  # within and between batches
        sd = float(np.sqrt(total_squares / max(n.sum() - 1, 1)))
        if call.function == "scale" and sd <= LEAST_RELATIVE_SD * abs(mean):
            raise ValueError(f"{call.text}: its input takes one value only")
        unit = sd if call.function == "scale" else 1.0
        learnt[call.text] = (mean, unit)
    return formula.knowing(learnt) if learnt else formula


def _moments(expression: Expr, counted: Counted, batch: Batch) -> list[_Moments]:
    """One batch's moments, in a list that is empty if none of its rows count."""
    batch, _ = counted(batch)
    x = numbers(expression, batch)
    if not len(x):
        return []
    return [_Moments(len(x), x.mean(), len(x) * x.var())]


def _surveyed(formula: Formula, source: Source, missing: str, weights: str | None) -> Findings:
    """The findings over all the rows, of which some must count."""
    found = source.reduce(partial(Findings.of, formula, missing, weights), operator.add)
    if not found.extents:  # even the target has none
        raise ValueError(NO_ROWS)
    return found


def _with_sketches(found: Findings, formula: Formula, source: Source, counted: Counted) -> Findings:
    """Add the sketches that the bases ask for, by another pass over the rows if any does."""
    extents = {atom: found[atom] for atom in formula.atoms if needs_sketch(atom.kind)}
    if not extents:
        return found
    sketches = source.reduce(partial(_sketches, extents, counted), _stacked)
    sketched = {atom: replace(extents[atom], sketch=sketch) for atom, sketch in sketches.items()}
    return replace(found, extents=found.extents | sketched)


def _sketches(
    extents: dict[Atom, Extent], counted: Counted, batch: Batch
) -> dict[Atom, np.ndarray]:
    """Each atom's sketch of one batch, if any of its rows count."""
    batch, _ = counted(batch)
    if not len(batch):
        return {}
    sketches = {}
    for atom, extent in extents.items():
        x = atom_inputs(atom, batch, categorical=False)
        try:
            sketches[atom] = KINDS[atom.kind].sketch(x, extent, **atom.options)
        except ValueError as error:
            raise ValueError(f"{atom.label}: {error}") from None
    return sketches


def _stacked(
    first: dict[Atom, np.ndarray], second: dict[Atom, np.ndarray]
) -> dict[Atom, np.ndarray]:
    """Each atom's two sketches, one above the other."""
    if not first or not second:
        return first or second
    return {atom: np.concatenate([first[atom], second[atom]]) for atom in first}
