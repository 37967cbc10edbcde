"""Refuse a formula that would run on these columns, and not mean what its writer meant."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from plumbfit.design.calls import BASES
from plumbfit.design.expressions import reads_as_number
from plumbfit.design.findings import Findings
from plumbfit.design.formula import Atom, Formula, Term
from plumbfit.design.levels import Seen, ordered
from plumbfit.tables.labels import find_spelling_variants

MOST_BY = 50  # levels of by=, each of which costs a smooth and its scale
FEW_BY = 12  # whole values of by= that are always a category, as the months are
LEAST_BY_ROWS = 10  # more whole values, with fewer rows each than this, may be a measurement
MOST_SWEPT_LEVELS = 1000  # of a category that only "." brings in
FEW_LEVELS = 20  # so few are never taken for an identifier
LEAST_LEVEL_ROWS = 2  # more labels, with fewer rows each than this, look like identifiers
# Powers of ten, either way. Float64 ends near 10^±308, and columns are squared and summed.
MOST_MAGNITUDE = 100  # of an input
MOST_PRODUCT = 140  # of a column made from inputs


def check_formula(formula: Formula) -> None:
    """Refuse the faults that show without any data."""
    for expression in (formula.target, *formula.expressions):
        if expression.negates_a_side:
            raise ValueError(
                f"in {expression.text}, ~ negates one side only; put the comparison in brackets"
            )
    for term in formula.terms:
        _check_process(term)
    read = {*formula.predictors, *formula.grouping_columns}
    if read >= {*formula.target.columns}:
        raise ValueError(
            f"the target {formula.target.text} is among its own terms, which would fit it "
            f"perfectly; take {formula.target.columns[0]} out of the right-hand side"
        )


def _check_process(term: Term) -> None:
    """A Gaussian process has a prior of its own, which no other can join."""
    if not any(atom.kind == "gp" for atom in term.atoms):
        return
    if term.penalty:
        raise ValueError(f"{term.label} has a prior of its own; take it out of {term.penalty.kind}")
    if sum(atom.kind in BASES for atom in term.atoms) > 1:
        raise ValueError(f"{term.label} multiplies a process by a basis; write gp(a, b)")


def numeric_by(formula: Formula, found: Findings) -> set[str]:
    """The values of by= that multiply their smooth: numbers, unless a few whole ones."""
    given = [term.by for term in formula.all_terms if term.by]
    undeclared = [atom for atom in given if atom.label == atom.inputs[0].text]  # not in C()
    return {atom.label for atom in undeclared if _is_measured(atom, found)}


def _is_measured(atom: Atom, found: Findings) -> bool:
    """Whether a value of by= is a measurement. It is an error if it could be either."""
    if atom in found.extents:
        return True
    seen = found.categories[atom]
    if seen.order or seen.logical or not all(map(reads_as_number, seen.labels)):
        return False
    if atom.inputs[0].function == "I" or len(seen.labels) > MOST_BY:
        return True
    if any(float(label) % 1 for label in seen.labels):
        return True
    rows = found.target.n
    if len(seen.labels) > max(FEW_BY, rows / LEAST_BY_ROWS):
        raise ValueError(
            f"by={atom.label} has {len(seen.labels)} whole values in {rows:,} rows; write "
            f"by=I({atom.label}) to multiply the smooth, or by=C({atom.label}) for one each"
        )
    return False


def check_columns(formula: Formula, found: Findings) -> None:
    """Refuse columns whose kinds, magnitudes or labels do not suit their places in the formula."""
    for atom, text in formula.divided.items():
        if atom in found.extents:
            raise ValueError(f"{text} nests terms, but {atom.label} is numeric: write I({text})")
    for by in (term.by for term in formula.terms if term.by):
        if by in found.categories and len(found.categories[by].labels) > MOST_BY:
            raise ValueError(
                f"by= takes a category of up to {MOST_BY} levels, and {by.label} has more; "
                f"for many groups write (spline(x) | {by.label})"
            )
    for atom, extent in found.extents.items():
        for expression, low, high in zip(atom.inputs, extent.low, extent.high, strict=True):
            check_size(expression.text, max(-low, high))
    for term in formula.terms:
        _check_product(term, found)
    for atom, seen in found.categories.items():
        if atom.kind == "value" and not seen.logical:
            if not seen.order:
                _check_text(atom.label, seen)
                _validate_spelling(atom.label, seen.labels)
            if atom.label in (formula.dot or ()):
                _check_identifier(atom.label, len(seen.labels), found.target.n)
    for columns, seen in found.groups.items():
        if len(columns) == 1 and not seen.order:
            _validate_spelling(columns[0], seen.labels)


def check_size(name: str, largest: float) -> None:
    """Refuse values whose `largest` is too small or too large to square in float64."""
    if largest:
        _check_magnitude(name, np.log10(largest), MOST_MAGNITUDE)


def _check_product(term: Term, found: Findings) -> None:
    """An interaction or a power can be out of range where its inputs are not."""
    magnitude = 0.0
    for atom in (a for a in term.atoms if a.kind in ("value", "center", "powers")):
        degree = atom.options.get("degree", 1)
        if atom in found.extents and isinstance(degree, int | float):
            largest = np.maximum(-found[atom].low, found[atom].high)
            magnitudes = np.log10(largest[largest > 0])
            magnitude += degree * max(magnitudes, key=abs, default=0)
    _check_magnitude(term.label, magnitude, MOST_PRODUCT)


def _check_magnitude(name: str, magnitude: float, most: int) -> None:
    if abs(magnitude) > most:
        raise ValueError(
            f"the values of {name} are about 1e{magnitude:.0f}, too "
            f"{'small' if magnitude < 0 else 'large'} to square in float64; rescale them"
        )


def _check_text(name: str, seen: Seen) -> None:
    """Dates and numbers held as text would each get an indicator."""
    stray = ordered(label for label in seen.labels if not reads_as_number(label))
    whole = all(str(label).lstrip("-").isdecimal() for label in seen.labels)
    mostly_numbers = 2 * len(stray) <= len(seen.labels)
    held = None
    if mostly_numbers and not whole:
        held = f"the text {stray[0]!r} among numbers" if stray else "numbers as text"
    elif any(character.isdigit() for label in seen.labels for character in str(label)):
        from plumbfit.tables.cells import disguise  # Not at the top: it imports much of pyarrow.

        if kind := disguise([str(label).strip() for label in seen.labels]):
            held = f"{kind} as text"
    if held:
        how = "pd.to_datetime" if held == "dates as text" else "pd.to_numeric"
        raise ValueError(
            f"column {name!r} holds {held}; convert it, as with {how}, "
            f"or write C({name}) if its values are categories"
        )


def _validate_spelling(name: str, labels: Iterable[Any]) -> None:
    """Raise a ValueError if two of the column's `labels` are spellings of one category."""
    if variants := find_spelling_variants(x for x in labels if isinstance(x, str)):
        raise ValueError(
            f"column {name!r} has the labels {variants[0]!r} and {variants[1]!r}, which look "
            "like two spellings of one category; spell them the same, or make the column a "
            "pandas Categorical if they are distinct"
        )


def _check_identifier(name: str, levels: int, rows: int) -> None:
    """A column with a label for nearly every row would get an indicator for each."""
    if levels > np.clip(rows / LEAST_LEVEL_ROWS, FEW_LEVELS, MOST_SWEPT_LEVELS):
        raise ValueError(
            f"'.' takes in the column {name!r}, whose {levels:,} labels in {rows:,} rows look like "
            f"identifiers; write '. - {name}', and add (1 | {name}) or C({name}) if it matters"
        )
