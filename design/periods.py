"""Fourier terms whose period was guessed from the input's range, because the formula gives none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from plumbfit.design.bases import GRID_TOLERANCE, Extent, Fourier
from plumbfit.design.design import Design
from plumbfit.design.formula import Atom, Formula
from plumbfit.design.screening import atom_inputs
from plumbfit.design.terms import Terms
from plumbfit.design.typical import Typical


def describe_guessed_periods(design: Any) -> list[str]:
    """Return one note for each term of the formula or the noise whose period was guessed."""
    if not isinstance(design, Design):
        return []
    periods = {
        atom: basis.period for terms in _list_sides(design) for atom, basis in _find_guessed(terms)
    }
    notes = []
    for atom, period in periods.items():
        unit = " days" if design.schema.is_datetime(str(atom.inputs[0].column)) else ""
        notes.append(
            f"{atom.label} has the period {period:.6g}{unit}, guessed from its input's range; give "
            "period= if the cycle has another length, or to predict outside that range"
        )
    return notes


def pin_guessed_periods(design: Design) -> Formula:
    """Return the formula with each guessed period as an explicit option.

    Cross-validation refits this formula, so that every fold has the period of the whole model.
    """
    periods = {
        atom: basis.period for terms in _list_sides(design) for atom, basis in _find_guessed(terms)
    }

    def pin_period(atom: Atom) -> Atom:
        if atom not in periods:
            return atom
        return replace(atom, options=atom.options | {"period": periods[atom]})

    return design.formula.map_atoms(pin_period)


def recover_fitted_ranges(design: Design, source: Any) -> Design:
    """Set `fitted_range` on each guessed Fourier basis of a file that did not store it.

    The range comes from the saved rows `source`, or else from the input's mean and variance.
    """

    def recover_range(atom: Atom, basis: Fourier) -> tuple[float, float] | None:
        if source is not None:
            [batch] = source.batches()
            extent = Extent.of(atom_inputs(atom, design.complete(batch)[0], categorical=False))
            return float(extent.low[0]), float(extent.high[0])
        moments = design.typical.get(str(atom.inputs[0].column))
        return _bound_range(moments, basis.period) if moments else None

    def recover_terms(terms: Terms) -> Terms:
        recovered = {
            atom.label: replace(basis, fitted_range=recover_range(atom, basis))
            for atom, basis in _find_guessed(terms)
        }
        return replace(terms, bases=terms.bases | recovered) if recovered else terms

    factors = tuple(
        replace(factor, parts=tuple((recover_terms(terms), flag) for terms, flag in factor.parts))
        for factor in design.factors
    )
    noise = design.noise
    if noise and noise.sd:
        noise = replace(noise, sd=recover_terms(noise.sd))
    return replace(design, terms=recover_terms(design.terms), factors=factors, noise=noise)


def _bound_range(moments: Typical, period: float) -> tuple[float, float] | None:
    """Return an interval that contains every input, given that their range is under `period`.

    It is exact for m equally frequent values on a grid, whose variance is period² (1 − 1/m²) / 12.
    Otherwise it is the bound of Bhatia and Davis: variance ≤ (high − mean) (mean − low).
    """
    relative_variance = moments.variance / period**2
    if relative_variance > 1 / 4:  # an update added inputs outside the range
        return None
    half_width = (1 + np.sqrt(1 - 4 * relative_variance)) / 2
    if relative_variance < 1 / 12:
        value_count = (1 - 12 * relative_variance) ** -0.5
        if value_count > 1.5 and abs(value_count - round(value_count)) < GRID_TOLERANCE:
            half_width = (1 - 1 / round(value_count)) / 2
    return moments.mean - period * half_width, moments.mean + period * half_width


def _list_sides(design: Design) -> list[Terms]:
    """Return the terms of the formula, of each group term and of the noise's sd."""
    sides = [design.terms, *(terms for factor in design.factors for terms in factor.sides)]
    return [*sides, design.noise.sd] if design.noise and design.noise.sd else sides


def _find_guessed(terms: Terms) -> Iterator[tuple[Atom, Fourier]]:
    """Yield each atom of `terms` whose period was guessed, with its basis."""
    for term in terms.terms:
        for atom in term.atoms:
            basis = terms.bases[atom.label]
            if isinstance(basis, Fourier) and atom.options.get("period") is None:
                yield atom, basis
