"""Suit each smooth to its rows: here, a spline's stiffness and any size that it does not state."""

from __future__ import annotations

import numpy as np

from plumbfit.analysis.periodogram import FrequencyRange, find_unresolved_frequencies
from plumbfit.analysis.resolution import first_choice, resolved
from plumbfit.analysis.trials import Choices, Trial, summed
from plumbfit.design.design import Design
from plumbfit.design.formula import Atom
from plumbfit.design.knots import spacing
from plumbfit.design.splines import Spline, Surface
from plumbfit.design.stats import Stats
from plumbfit.design.survey import Survey
from plumbfit.models.recipe import Recipe
from plumbfit.models.spec import Spec

ROOM = 0.5  # a smooth may use this share of its basis
RESOLVED_FRACTION = 0.75  # half cycles that a spline resolves, for each of its B-splines
MIN_SIZE_GAIN = 1.0  # nats that a spline must gain by a size that it does not fill
STIFFEST = 4
UNEVEN = 2.0  # the ratio of the widest spacing to the closest, below which stiffness matters little
STIFFER_BY = 2.0  # nats of evidence that any stiffness must gain, over none


def sized(survey: Survey, recipe: Recipe) -> tuple[Design, Stats]:
    """The design with every basis chosen, and its sums."""
    atoms = list(dict.fromkeys(atom for term in survey.formula.terms for atom in term.atoms))
    processes = [atom for atom in atoms if atom.kind == "gp"]
    splines = [atom for atom in atoms if atom.kind == "spline"]
    choices = {atom.label: first_choice(survey, atom) for atom in processes}
    choices, design, stats = _with_splines(survey, splines, choices)
    if not processes:
        return design, stats
    return resolved(survey, recipe, Trial.of(survey, choices, design, stats, recipe), processes)


def _with_splines(
    survey: Survey, splines: list[Atom], choices: Choices
) -> tuple[Choices, Design, Stats]:
    """Enlarge each spline while an empirical-Bayes fit fills it, or leaves a faster signal."""
    limits = survey.spline_sizes()
    choices = choices | {atom.label: {"stiffness": 0} for atom in splines}
    for label, (first, _) in limits.items():
        choices[label]["k"] = first
    design, stats = summed(survey, choices)
    uneven = [atom for atom in splines if _is_uneven(design.terms.bases[atom.label])]
    max_sizes = {atom: limits[atom.label].most for atom in splines if atom.label in limits}
    trial = None
    while True:
        max_sizes = {a: most for a, most in max_sizes.items() if choices[a.label]["k"] < most}
        if not max_sizes and not uneven:
            return choices, design, stats
        trial = trial or Trial.of(survey, choices, design, stats)
        while uneven:
            trial = _stiffened(survey, trial, uneven.pop(0))
        if full := [atom for atom in max_sizes if _is_full(trial, atom, trial.choices)]:
            choices = _enlarge(trial.choices, dict.fromkeys(full, 0.0), max_sizes)
            design, stats = summed(survey, choices)
            trial = None
        else:
            larger = _try_faster_bases(survey, trial, max_sizes)
            if larger is None:
                return trial.choices, trial.design, trial.stats
            trial = larger
            choices, design, stats = trial.choices, trial.design, trial.stats


def _enlarge(choices: Choices, min_sizes: dict[Atom, float], max_sizes: dict[Atom, int]) -> Choices:
    """Return the choices with twice the columns, or more, for each spline in `min_sizes`."""
    enlarged = dict(choices)
    for atom, min_size in min_sizes.items():
        doubled = 2 ** (1 / len(atom.inputs)) * choices[atom.label]["k"]
        size = min(round(max(doubled, min_size)), max_sizes[atom])
        enlarged[atom.label] = choices[atom.label] | {"k": size}
    return enlarged


def _try_faster_bases(survey: Survey, trial: Trial, max_sizes: dict[Atom, int]) -> Trial | None:
    """Return a trial whose splines resolve the residuals' excess power, if it fits better."""
    ranges = {
        atom: FrequencyRange(RESOLVED_FRACTION * trial.choices[atom.label]["k"], max_size)
        for atom, max_size in max_sizes.items()
    }
    frequencies = find_unresolved_frequencies(survey, trial, ranges)
    min_sizes = {a: frequency / ROOM for a, frequency in frequencies.items() if frequency < np.inf}
    if not min_sizes:
        return None
    choices = _enlarge(trial.choices, min_sizes, max_sizes)
    larger = Trial.of(survey, choices, *summed(survey, choices))
    if larger.log_evidence <= trial.log_evidence + MIN_SIZE_GAIN:
        return None
    # A spline keeps its new size only if its earlier size would be full at the new mode.
    used = {a: size for a, size in min_sizes.items() if _is_full(larger, a, trial.choices)}
    if len(used) in (0, len(min_sizes)):
        return larger
    choices = _enlarge(trial.choices, used, max_sizes)
    return Trial.of(survey, choices, *summed(survey, choices))


def _is_uneven(basis: object) -> bool:
    if not isinstance(basis, Spline | Surface):
        return False
    return any(np.ptp(np.log(spacing(own))) > np.log(UNEVEN) for own in np.atleast_2d(basis.knots))


def _stiffened(survey: Survey, plain: Trial, atom: Atom) -> Trial:
    """The trial with one spline's best stiffness. A curve's sums do not depend on that."""
    best = plain
    for stiffness in range(1, STIFFEST + 1):
        choices = plain.choices | {atom.label: plain.choices[atom.label] | {"stiffness": stiffness}}
        is_curve = len(atom.inputs) == 1
        made = (survey.design(choices), plain.stats) if is_curve else summed(survey, choices)
        trial = Trial.of(survey, choices, *made)
        if trial.log_evidence < best.log_evidence - STIFFER_BY:
            break
        best = max(best, trial, key=lambda one: one.log_evidence)
    return best if best.log_evidence > plain.log_evidence + STIFFER_BY else plain


def _is_full(trial: Trial, atom: Atom, choices: Choices) -> bool:
    """Return whether a spline's effective parameter count exceeds ROOM of its size in `choices`."""
    route = trial.route
    indices = _sds_of(atom, trial.design, route.spec)
    used = max((route.effective_parameters(trial.theta, index) for index in indices), default=0)
    return used > ROOM * choices[atom.label]["k"] ** len(atom.inputs)


def _sds_of(atom: Atom, design: Design, spec: Spec) -> list[int]:
    """The hyperparameters of the blocks that hold a spline's columns."""
    inside = np.zeros(len(spec.names), bool)
    for piece in design.terms.pieces:
        inside[piece.where] = atom in piece.term.atoms
    return [i for block in spec.blocks if inside[block.columns].any() for i in block.hypers]
