"""What a parsed formula is made of: atoms, their products, and lme4's group terms."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from plumbfit.design.expressions import TOKEN, Expr

MAX_COLUMNS = 10_000  # a matrix of columns by columns then takes 800 MB
# The start of a call or of {arithmetic}; or a quoted column or a [level], which stay as they are.
_CALL_OR_LITERAL = re.compile(r"[^\W\d][\w.]* *\(|\{|`[^`]*`|\[[^\]]*\]")


@dataclass(frozen=True)
class Atom:
    """A column, arithmetic on columns, or a learnt function of those. Equal labels, equal atoms."""

    label: str
    kind: str = field(compare=False)  # the function's name, or "value" if there is none
    inputs: tuple[Expr, ...] = field(compare=False)
    options: dict[str, Any] = field(compare=False, default_factory=dict)

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return list(dict.fromkeys(name for one in self.inputs for name in one.columns))


@dataclass(frozen=True)
class Penalty:
    """A prior of learned width that some columns share, such as that of ridge(a + b)."""

    kind: str  # the wrapper's name, "smooth" for the wiggles of a basis, or "process"
    label: str
    options: tuple[tuple[str, float], ...] = ()  # as in horseshoe(., expected=5)


@dataclass(frozen=True)
class Term:
    """A product of atoms; the empty product is the intercept."""

    atoms: tuple[Atom, ...] = ()
    penalty: Penalty | None = None  # of the ridge(), or the like, around it

    @property
    def by(self) -> Atom | None:
        """The g of spline(x, by=g)."""
        return self.atoms[1] if len(self.atoms) > 1 and "by" in self.atoms[0].options else None

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return list(dict.fromkeys(name for atom in self.atoms for name in atom.columns))

    @property
    def label(self) -> str:
        """The term as it is printed, such as a:b."""
        atoms = self.atoms[:1] if self.by else self.atoms
        return ":".join(atom.label for atom in atoms) or "Intercept"


@dataclass(frozen=True)
class GroupTerm:
    """Effects that vary by level: (terms | by), or (terms || by) if they are uncorrelated."""

    terms: tuple[Term, ...]
    by: tuple[str, ...]
    correlated: bool


@dataclass(frozen=True)
class Formula:
    """A formula, expanded into its terms. It knows nothing yet of the data."""

    text: str
    target: Expr
    terms: tuple[Term, ...]
    groups: tuple[GroupTerm, ...]
    divided: dict[Atom, str]  # the left of each a/b, which has to be a category
    dot: tuple[str, ...] | None  # what "." stands for; None if there is no "."
    offsets: tuple[Expr, ...]
    constants: bool  # whether a basis in an interaction brings the other atoms' product along
    penalties: tuple[str, ...]  # the wrappers that it was read with

    @property
    def all_terms(self) -> list[Term]:
        """The terms, followed by those inside group terms."""
        return [*self.terms, *(term for group in self.groups for term in group.terms)]

    @property
    def grouping_columns(self) -> list[str]:
        """The columns to the right of each group term's bar."""
        return [name for group in self.groups for name in group.by]

    @property
    def atoms(self) -> list[Atom]:
        """Each atom of the terms and of the group terms, once."""
        return list(dict.fromkeys(atom for term in self.all_terms for atom in term.atoms))

    @property
    def predictors(self) -> list[str]:
        """Columns that the terms and offsets read, grouping columns aside."""
        return list(dict.fromkeys(name for e in self.expressions for name in e.columns))

    @property
    def expressions(self) -> list[Expr]:
        """All the arithmetic on the right-hand side."""
        return [*(e for atom in self.atoms for e in atom.inputs), *self.offsets]

    def knowing(self, learnt: Mapping[str, tuple[float, float]]) -> Formula:
        """The same formula, with the constants of each inner center and scale."""

        def bound(expressions: Iterable[Expr]) -> tuple[Expr, ...]:
            return tuple(replace(expression, learnt=learnt) for expression in expressions)

        formula = self.map_atoms(lambda atom: replace(atom, inputs=bound(atom.inputs)))
        return replace(formula, target=bound([self.target])[0], offsets=bound(self.offsets))

    def with_numbers(self, labels: Collection[str]) -> Formula:
        """The same formula, reading these values of by= as numbers and not as categories."""

        def numeric(atom: Atom) -> Atom:
            if atom.kind == "C" and atom.label in labels:
                return replace(atom, kind="value")
            return atom

        return self.map_atoms(numeric)

    def map_atoms(self, change: Callable[[Atom], Atom]) -> Formula:
        """Return the formula with `change` applied to each atom of its terms and group terms."""

        def changed(terms: Iterable[Term]) -> tuple[Term, ...]:
            return tuple(replace(term, atoms=tuple(map(change, term.atoms))) for term in terms)

        groups = tuple(replace(group, terms=changed(group.terms)) for group in self.groups)
        return replace(self, terms=changed(self.terms), groups=groups)


def squeezed(name: Any) -> str:
    """A name without what users need not match: spaces around punctuation, and kinds of quote.

    Arithmetic is respelt as terms are labelled, so that I(x^2) matches I(x ** 2).
    """
    return re.sub(r"(?<!\w) +| +(?!\w)", "", _respell_calls(str(name))).replace('"', "'")


@lru_cache(maxsize=4096)  # Each prior's name is looked up several times, and parsing is slow.
def _respell_calls(name: str) -> str:
    """Return `name` with each call, and each {expression}, as `Expr.text` prints it."""
    pieces = []
    stop = 0
    while opening := _CALL_OR_LITERAL.search(name, stop):
        pieces.append(name[stop : opening.start()])
        text, stop = opening.group(), opening.end()
        if text[-1] in "({":
            call = _get_balanced_prefix(name[opening.start() :])
            with suppress(ValueError):  # For sd(a:b|g), say, the calls inside are respelt.
                text = Expr.parse(TOKEN.findall(call[1:-1] if text == "{" else call)).text
                stop = opening.start() + len(call)
        pieces.append(text)
    return "".join(pieces) + name[stop:]


def _get_balanced_prefix(text: str) -> str:
    """Return `text` up to the bracket that closes its first one, or all of it."""
    depth = 0
    for token in TOKEN.finditer(text):
        if token.group() in ("(", "{"):
            depth += 1
        elif token.group() in (")", "}"):
            depth -= 1
            if not depth:
                return text[: token.end()]
    return text
