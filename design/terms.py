"""From terms and their learnt bases to the columns of a design matrix."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product
from math import prod
from typing import Any

import numpy as np

from plumbfit.design.bases import Basis, Linear
from plumbfit.design.coding import Coded, codings
from plumbfit.design.formula import MAX_COLUMNS, Atom, Penalty, Term
from plumbfit.design.levels import Category, UnknownLevelError
from plumbfit.design.waves import Waves


@dataclass(frozen=True, eq=False)
class Piece:
    """A run of columns: the row-wise product of one coding of a term's atoms."""

    term: Term
    coded: tuple[Coded, ...]
    bases: tuple[Basis, ...]
    where: slice

    @property
    def names(self) -> list[str]:
        """Each column's name, such as x:g[T.b]."""
        pairs = zip(self.coded, self.bases, strict=True)
        return _joined([basis.names(coded.atom.label) for coded, basis in pairs])

    @property
    def titles(self) -> list[str]:
        """Each column's name as it is printed."""
        pairs = zip(self.coded, self.bases, strict=True)
        return _joined([basis.titles(coded.atom.label) for coded, basis in pairs])

    @property
    def shape(self) -> list[int]:
        """How many columns each atom has."""
        return [basis.size for basis in self.bases]

    @property
    def waves(self) -> tuple[Waves, np.ndarray] | None:
        """If it holds a Gaussian process: that basis, and which of its waves each column has."""
        for k, basis in enumerate(self.bases):
            if isinstance(basis, Waves):
                columns = np.arange(prod(self.shape))
                return basis, np.unravel_index(columns, self.shape, order="F")[k]
        return None

    def margins(self) -> Iterator[tuple[list[Coded], np.ndarray]]:
        """Its columns as written, as a sum over products of some of its atoms' working columns.

        Each atom is `work @ change + offset`, so multiplying out picks one of the two for each:
        (a + ā)(b + b̄) = ab + āb + b̄a + āb̄. A pick gives the atoms that it keeps, and its matrix.
        """
        choices = []
        for coded, basis in zip(self.coded, self.bases, strict=True):
            options: list[tuple[Coded | None, np.ndarray]] = [(coded, basis.change)]
            if basis.offset.any():
                options.append((None, basis.offset[None]))
            choices.append(options)
        for pick in product(*choices):
            kept = [coded for coded, _ in pick if coded is not None]
            yield kept, kron([matrix for _, matrix in pick])

    def places(self, order: Sequence[Coded]) -> np.ndarray:
        """Where each of its columns would be, were its atoms multiplied in another order."""
        shape = [self.bases[self.coded.index(coded)].size for coded in order]
        places = np.arange(prod(shape)).reshape(shape, order="F")
        axes = [order.index(coded) for coded in self.coded]
        return places.transpose(axes).ravel("F")


def _product(parts: Sequence[Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
    """Each choice of one item from every part, in the order of `kron`."""
    return (choice[::-1] for choice in product(*parts[::-1]))


def _joined(parts: Sequence[Sequence[str]]) -> list[str]:
    return [":".join(names) or "Intercept" for names in _product(parts)]


def kron(parts: list[np.ndarray]) -> np.ndarray:
    """A Kronecker product in which the first part varies fastest, as columns do in R."""
    return reduce(np.kron, parts[::-1]) if parts else np.ones((1, 1))


def multiply_by_row(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each column of one times each of the other, in the order of `kron`."""
    return (second[:, :, None] * first[:, None]).reshape(len(first), -1)


def work(atom: Atom, basis: Basis, inputs: Mapping[str, Any]) -> np.ndarray:
    """An atom's working columns, or an error that names it."""
    try:
        return basis.work(inputs[atom.label])
    except UnknownLevelError as error:
        raise UnknownLevelError(f"{atom.label}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{atom.label}: {error}") from None


@dataclass(frozen=True, eq=False)
class Terms:
    """The columns of one side of a formula, or of one group term."""

    terms: tuple[Term, ...]
    bases: dict[str, Basis]  # by the atom's label

    @cached_property
    def pieces(self) -> list[Piece]:
        """The runs of columns, in order."""
        categories = {label for label, basis in self.bases.items() if isinstance(basis, Category)}
        products = list(codings(self.terms, categories))
        present = {frozenset(coded) for _, coded in products}
        # An atom can be centred only if every product that holds it is there without it too.
        uncentred = {c for coded in present for c in coded if coded - {c} not in present}
        pieces = []
        start = 0
        for term, coded in products:
            bases = tuple(self._basis(c, centred=c not in uncentred) for c in coded)
            stop = start + prod(basis.size for basis in bases)
            if stop == start:
                raise ValueError(f"{term.label} has a category with one level only; leave it out")
            if stop > MAX_COLUMNS:
                raise ValueError(f"{term.label} takes the model past {MAX_COLUMNS:,} columns")
            pieces.append(Piece(term, coded, bases, slice(start, stop)))
            start = stop
        return pieces

    def _basis(self, coded: Coded, centred: bool) -> Basis:
        """An atom's basis as one product uses it. A category is never centred."""
        basis = self.bases[coded.atom.label]
        if isinstance(basis, Category):
            return replace(basis, reduced=coded.reduced)
        return replace(basis, centred=centred)

    @cached_property
    def names(self) -> list[str]:
        """Each column's name."""
        return [name for piece in self.pieces for name in piece.names]

    @property
    def intercept(self) -> bool:
        """Whether there is an intercept, which is then the first column."""
        return Term() in self.terms[:1]

    @cached_property
    def constant(self) -> np.ndarray:
        """Weights that make 1 from an intercept or a category's indicators; otherwise zeros."""
        constant = np.zeros(len(self.names))
        for piece in self.pieces:
            if all(isinstance(b, Category) and not b.reduced for b in piece.bases):
                if not piece.term.penalty:
                    constant[piece.where] = 1
                break
        return constant

    def inherited(self, old: Terms, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """After bases have grown: each column's parent among the old, and which copy it is.

        A new column takes its parent's prior. An old column is its own parent, and copy zero. New
        columns have the same number if they come from the same new levels and steps. A new level
        takes after the level whose weight has the widest prior, by `widths`.
        """
        like = old._widest_levels(widths)
        parents = []
        copies = []
        numbers = {frozenset[tuple[str, int]](): 0}  # by the copies that a column is made of
        for new, before in zip(self.pieces, old.pieces, strict=True):
            atoms = [coded.atom for coded in new.coded]
            by_atom = [
                basis.inherited(was, like[atom])
                for atom, basis, was in zip(atoms, new.bases, before.bases, strict=True)
            ]
            shape = before.shape
            for column in _product(by_atom):  # a descent from each atom
                places = [descent.parent for descent in column]
                place = np.ravel_multi_index(places, shape, order="F") if atoms else 0
                parents.append(before.where.start + place)
                pairs = zip(atoms, column, strict=True)
                made_of = frozenset((atom.label, own.copy) for atom, own in pairs if own.copy)
                copies.append(numbers.setdefault(made_of, len(numbers)))
        return np.array(parents), np.array(copies)

    def _widest_levels(self, widths: np.ndarray) -> dict[Atom, int]:
        """For each atom, its level in the widest column of the first piece that holds it."""
        levels: dict[Atom, int] = {}
        for piece in self.pieces:
            widest = np.unravel_index(widths[piece.where].argmax(), piece.shape, order="F")
            for (atom, reduced), place in zip(piece.coded, widest, strict=True):
                first_level = 1 if reduced else 0
                levels.setdefault(atom, first_level + int(place))
        return levels

    def fill(self, out: np.ndarray, inputs: Mapping[str, Any]) -> None:
        """Write the working columns into `out`: zeros, where an atom's inputs are not given."""
        shared: dict[Coded, np.ndarray] = {}  # an atom's columns, kept for later interactions
        for piece in self.pieces:
            if any(coded.atom.label not in inputs for coded in piece.coded):
                out[:, piece.where] = 0
                continue
            parts = []
            for coded, basis in zip(piece.coded, piece.bases, strict=True):
                part = shared[coded] if coded in shared else work(coded.atom, basis, inputs)
                if len(piece.coded) > 1:
                    shared[coded] = part
                parts.append(part)
            out[:, piece.where] = reduce(multiply_by_row, parts) if parts else 1.0

    @cached_property
    def change(self) -> np.ndarray:
        """T, for which the columns as written are the working columns times T."""
        change = np.zeros((len(self.names), len(self.names)))
        by_atoms = {frozenset(piece.coded): piece for piece in self.pieces}
        for piece in self.pieces:
            for kept, matrix in piece.margins():
                margin = by_atoms[frozenset(kept)]
                if len(kept) > 1:  # the margin may list the same atoms in another order
                    matrix = matrix[margin.places(kept)]
                change[margin.where, piece.where] += matrix
        return change

    @cached_property
    def natural(self) -> np.ndarray:
        """Working weights from the weights on which the default priors are stated."""
        natural = np.zeros_like(self.change)
        for piece in self.pieces:
            natural[piece.where, piece.where] = kron([basis.natural for basis in piece.bases])
        return natural

    @property
    def shifts(self) -> np.ndarray:
        """What centring took from each plain column, which bounds the rounding left in it."""
        plain = np.zeros(len(self.names), bool)
        if self.intercept:
            for piece in self.pieces[1:]:
                plain[piece.where] = all(isinstance(basis, Linear) for basis in piece.bases)
        return np.where(plain, self.change[:1].ravel(), 0.0)

    @property
    def may_overlap(self) -> np.ndarray:
        """The columns that other terms may already span, through no fault of the formula's.

        They are a smooth's straight line, and interactions, where a category's cells may be empty.
        """
        overlap = np.zeros(len(self.names), bool)
        for piece in self.pieces:
            cells = len(piece.bases) > 1 and any(isinstance(b, Category) for b in piece.bases)
            overlap[piece.where] = cells or any(basis.penalised for basis in piece.bases)
        return overlap

    @property
    def in_splines(self) -> np.ndarray:
        """Which columns belong to a spline or a process, whose weights mean little one by one."""
        inside = np.zeros(len(self.names), bool)
        for piece in self.pieces:
            inside[piece.where] = any(basis.penalised for basis in piece.bases)
        return inside

    def penalties(self, likelihood: bool = False) -> list[Penalty | None]:
        """For each column, the penalty that it is under, if any.

        With `likelihood`, as for ml and reml, only splines and processes have a penalty.
        """
        return [penalty for piece in self.pieces for penalty in self._penalties(piece, likelihood)]

    def _penalties(self, piece: Piece, likelihood: bool) -> list[Penalty | None]:
        term = piece.term
        names = piece.names
        if piece.waves:
            return [Penalty("process", term.label)] * len(names)
        if term.penalty:
            return [term.penalty] * len(names)
        # A product is plain only if each of its atoms' columns is.
        plain = kron([_plain(basis, likelihood) for basis in piece.bases]).ravel()
        labels = [term.label] * len(names)
        if term.by and len(piece.coded) > 1 and isinstance(self.bases[term.by.label], Category):
            # Each level's smooth has its own scale, labelled with the end of its name: :g[a].
            opening = f":{term.by.label}["
            labels = [term.label + name[name.rindex(opening) :] for name in names]
        return [
            None if is_plain else Penalty("smooth", label)
            for label, is_plain in zip(labels, plain, strict=True)
        ]


def _plain(basis: Basis, likelihood: bool) -> np.ndarray:
    """Which of a basis's columns are under no learned scale."""
    if likelihood and not basis.penalised:
        return np.ones(basis.size, bool)
    return ~basis.smooth
