"""R's rule for when a category leaves a level out, so that no column repeats what others span.

A category's indicators span the constant and its contrasts. So a term x:a:b, with categories a and
b, spans four parts: x, x:a, x:b and x:a:b, each with its categories as contrasts. The term keeps
the parts that no earlier term spans, and joins them into indicators again where it can.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from itertools import combinations
from typing import NamedTuple

from plumbfit.design.formula import Atom, Term

Part = dict[Atom, bool]  # a product of atoms, and whether each is reduced


class Coded(NamedTuple):
    """An atom, as it stands in one product."""

    atom: Atom
    reduced: bool  # whether it is a category that leaves a level out


def codings(
    terms: Iterable[Term], categories: Collection[str]
) -> Iterator[tuple[Term, tuple[Coded, ...]]]:
    """Each product that a term adds to the earlier ones. `categories` holds atoms' labels."""
    spanned: set[frozenset[Atom]] = set()
    for term in terms:
        added: list[Part] = []
        for part in _parts(term, categories):
            atoms = frozenset(part)
            if atoms not in spanned:
                spanned.add(atoms)
                _join(part, added)
        for part in added:
            yield term, tuple(Coded(atom, part[atom]) for atom in term.atoms if atom in part)


def _parts(term: Term, categories: Collection[str]) -> Iterator[Part]:
    """The term's numeric atoms times each subset of its categories, the smallest first."""
    categorical = [atom for atom in term.atoms if atom.label in categories]
    numeric = {atom: False for atom in term.atoms if atom.label not in categories}
    for how_many in range(len(categorical) + 1):
        for subset in combinations(categorical, how_many):
            yield numeric | dict.fromkeys(subset, True)


def _join(part: Part, added: list[Part]) -> None:
    """Put a part among those added: x and x:(contrasts of a) become x:(indicators of a)."""
    while found := _margin(part, added):
        atom, margin = found
        part[atom] = False
        added.remove(margin)
    added.append(part)


def _margin(part: Part, added: list[Part]) -> tuple[Atom, Part] | None:
    """A reduced category of the part, and the added part that lacks only it, if there is one."""
    for margin in added:
        for atom, reduced in part.items():
            if reduced and atom not in margin and margin | {atom: True} == part:
                return atom, margin
    return None
