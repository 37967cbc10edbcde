"""The model of each validation fold: learnt from its own rows, with the user's priors intact.

A prior on the intercept of `y ~ center(x)` is a statement about the curve at one value of x. If a
fold learnt another centre, the same numbers would be another prior. So the constants on which a
user's prior depends are those of the whole model. These include the origin and unit of `scale(y)`,
in which priors are stated. All else that depends on the response is learnt from the fold's rows.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from plumbfit.analysis.problem import Problem
from plumbfit.analysis.sizing import sized
from plumbfit.design.bases import Basis
from plumbfit.design.design import Design
from plumbfit.design.formula import Atom, Formula, squeezed
from plumbfit.design.levels import Category
from plumbfit.design.periods import pin_guessed_periods
from plumbfit.design.stats import Stats
from plumbfit.design.survey import Choices, Survey
from plumbfit.design.terms import Piece, Terms
from plumbfit.models.affine import Affine
from plumbfit.models.blocks import Block, Flat
from plumbfit.models.resolve import resolve
from plumbfit.models.sizes import COLLINEAR, Sizes
from plumbfit.models.spec import Spec


@dataclass(frozen=True)
class _FoldSurvey(Survey):
    """A survey whose designs take some bases as given, by the atom's label."""

    fixed_bases: dict[str, Basis] = field(default_factory=dict)

    def design(self, choices: Choices, beyond: bool = True) -> Design:
        """Learn every basis, and then substitute the fixed ones."""

        def substitute_bases(terms: Terms) -> Terms:
            bases = {label: self.fixed_bases.get(label, own) for label, own in terms.bases.items()}
            return Terms(terms.terms, bases)

        design = super().design(choices, beyond)
        factors = tuple(
            replace(
                factor, parts=tuple((substitute_bases(terms), flag) for terms, flag in factor.parts)
            )
            for factor in design.factors
        )
        return replace(design, terms=substitute_bases(design.terms), factors=factors)


@dataclass(frozen=True, eq=False)
class FoldBuilder:
    """Builds the problem of each fold of `problem`, whose fitted rows are `source`."""

    problem: Problem
    source: Any
    uses_priors: bool  # false for ml and reml
    is_forward: bool = False  # whether the folds are forecasts

    def build_problem(self, fold_source: Any) -> Problem:
        """Return the problem for the rows that one fold learns from."""
        recipe = self.problem.recipe
        if recipe is None or not isinstance(self.problem.design, Design):
            return self.problem.rebuilt(fold_source)
        survey = self._fix_response(self._survey_rows(fold_source))
        survey = self._fix_noise(self._fix_bases(survey))
        design, stats = sized(survey, recipe)
        spec = self._fix_column_scales(design, stats, resolve(design, stats, recipe))
        return Problem(recipe, design, spec, stats, survey.source)

    def _survey_rows(self, source: Any) -> Survey:
        design = self.problem.design
        noise = design.noise and design.noise.formula
        formula = design.formula
        if not self.is_forward:  # a forecast with a guessed period is an error
            formula = pin_guessed_periods(design)
            if noise and noise.sd:
                noise = replace(noise, sd=pin_guessed_periods(replace(design, formula=noise.sd)))
        return Survey.of(formula, source, design.weights, design.se, design.missing, noise)

    # What the user's priors depend on.

    @cached_property
    def _stated_names(self) -> set[str]:
        """The names, without spaces, that have a prior which depends on their scale or origin."""
        recipe = self.problem.recipe
        priors = recipe.priors if recipe and self.uses_priors else ()
        return {squeezed(name) for name, prior in priors if prior not in ("evidence", "flat")}

    def _has_stated_prior(self, spec: Spec, indices: Iterable[int]) -> bool:
        names = (squeezed(spec.hypers[index].name) for index in indices)
        return not self._stated_names.isdisjoint(names)

    @cached_property
    def _fixed_atoms(self) -> set[Atom] | None:
        """The atoms on whose constants a user's prior depends; None if it sets only the noise."""
        design, spec = self.problem.design, self.problem.spec
        atoms: set[Atom] = set()
        has_prior = False
        for block in spec.blocks:
            is_stated = self.uses_priors and block.role == "user's" and not isinstance(block, Flat)
            if not is_stated and not self._has_stated_prior(spec, block.hypers):
                continue
            has_prior = True
            for piece in _find_pieces(design.terms, block):
                if _is_penalty(design.terms, block):
                    atoms.update(piece.term.atoms)
                    continue
                # A coefficient also absorbs the origin of each term that contains its own.
                columns = _find_contrasted_columns(piece)
                terms = (term for term in design.terms.terms if columns <= set(term.columns))
                atoms.update(atom for term in terms for atom in term.atoms)
        for factor, varying in zip(design.factors, spec.varying, strict=True):
            joint_names = {squeezed(varying.whole_name(part)) for part in varying.correlated}
            if self._has_stated_prior(spec, varying.hypers) or joint_names & self._stated_names:
                has_prior = True
                atoms.update(a for side in factor.sides for term in side.terms for a in term.atoms)
        # A center or scale inside arithmetic has one value for all the atoms that contain it.
        atoms.update(a for a in design.formula.atoms if any(x.to_learn for x in a.inputs))
        return atoms if has_prior else None

    @property
    def fixes_response(self) -> bool:
        """Whether a user's prior is in the units of `center(y)` or `scale(y)`."""
        design = self.problem.design
        if not isinstance(design, Design) or not design.formula.target.to_learn:
            return False
        return bool(self._stated_names) or self._fixed_atoms is not None

    @cached_property
    def _whole_survey(self) -> Survey:
        return self._survey_rows(self.source)

    # Fixing it in a fold.

    def _fix_response(self, survey: Survey) -> Survey:
        if not self.fixes_response:
            return survey
        target = self.problem.design.formula.target
        fixed = {call.text: target.learnt[call.text] for call in target.to_learn}
        formula = survey.formula.knowing({**survey.formula.target.learnt, **fixed})
        return replace(survey, formula=formula)

    def _fix_bases(self, survey: Survey) -> Survey:
        if self._fixed_atoms is None:
            return survey
        design = self.problem.design
        bases = {}
        extents = dict(survey.found.extents)
        for atom, basis in design.atoms:
            if atom not in self._fixed_atoms or isinstance(basis, Category):
                continue
            if basis.penalised:  # its size depends on the response, so only its inputs are fixed
                extents[atom] = self._whole_survey.found[atom]
            else:
                bases[atom.label] = basis
        survey = replace(
            survey,
            formula=_merge_constants(survey.formula, design.formula),
            found=replace(survey.found, extents=extents),
        )
        return _FoldSurvey(**vars(survey), fixed_bases=bases)

    def _fix_noise(self, survey: Survey) -> Survey:
        """Keep the model's time step, and the bases of sd(...) if a prior depends on them."""
        whole, spec = self.problem.design.noise, self.problem.spec
        if survey.noise is None:
            return survey
        noise = replace(survey.noise, clock=whole.clock)
        log_sd = spec.noise.log_sd
        if log_sd and self._has_stated_prior(spec, [spec.noise.sigma, *log_sd.places]):
            noise = replace(noise, formula=whole.formula, sd=whole.sd, moments=whole.moments)
        return replace(survey, noise=noise)

    def _fix_column_scales(self, design: Design, stats: Stats, spec: Spec) -> Spec:
        """Standardize each penalty's columns over all rows, if its scale has a user's prior."""
        blocks = [
            block
            for block in spec.blocks
            if self._has_stated_prior(spec, block.hypers)
            and _is_penalty(design.terms, block, excluded_kind="process")
        ]
        if not blocks:
            return spec
        covering = design.covering(self.source.batches(), target=False)
        whole_stats = covering.stats(self.source)
        assert whole_stats is not None
        whole = Sizes.of(covering, whole_stats)
        indices = [covering.names.index(name) for name in design.names]
        whole_sds = np.linalg.norm(whole.centred[:, :-1] @ covering.terms.natural, axis=0)[indices]
        centred = Sizes.of(design, stats).centred[:, :-1]
        fold_sds = np.linalg.norm(centred @ design.terms.natural, axis=0)
        ratios = np.ones(len(design.names))
        for block in blocks:
            own, target = (block.units(sds[block.columns]) for sds in (fold_sds, whole_sds))
            varies = own > COLLINEAR * np.maximum(target, abs(design.terms.shifts[block.columns]))
            ratios[block.columns[varies]] = own[varies] / target[varies]
        written, working = (
            Affine(x.origin, x.matrix * ratios) for x in (spec.written, spec.working)
        )
        return replace(spec, written=written, working=working)


def _find_pieces(terms: Terms, block: Block) -> list[Piece]:
    """Return the pieces that hold any of a block's columns."""
    is_inside = np.isin(np.arange(len(terms.names)), block.columns)
    return [piece for piece in terms.pieces if is_inside[piece.where].any()]


def _is_penalty(terms: Terms, block: Block, excluded_kind: str | None = None) -> bool:
    """Return whether a block is a term's own penalty, and not a prior on raw coefficients."""
    penalty = terms.penalties()[block.columns[0]]
    return penalty is not None and penalty.label == block.label and penalty.kind != excluded_kind


def _find_contrasted_columns(piece: Piece) -> set[str]:
    """Return a piece's data columns, less the categories whose indicators sum to a constant."""
    pairs = zip(piece.coded, piece.bases, strict=True)
    atoms = (c.atom for c, basis in pairs if not isinstance(basis, Category) or basis.reduced)
    return {name for atom in atoms for name in atom.columns}


def _merge_constants(fold: Formula, whole: Formula) -> Formula:
    """Return `fold` with the inner center and scale of `whole`, except those of the response."""
    of_response = {call.text for call in fold.target.to_learn}
    fixed = {text: x for text, x in whole.target.learnt.items() if text not in of_response}
    return fold.knowing({**fold.target.learnt, **fixed}) if fixed else fold
