"""From a formula's text to its terms, by R's algebra of terms and lme4's group terms."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, combinations

from plumbfit.design.calls import BASES, read_term
from plumbfit.design.expressions import MAX_DEPTH, TOKEN, Expr, is_name, reads_as_number
from plumbfit.design.formula import MAX_COLUMNS, Atom, Formula, GroupTerm, Penalty, Term

MAX_LENGTH = 100_000  # characters, which is room to name every column
MAX_ORDER = 10  # atoms in an interaction; coding one visits every subset of them
# While terms are expanded, repeats and later removals may swell them past MAX_COLUMNS.
MOST_CROSSED = 2 * MAX_COLUMNS
MOST_SUMMED = 4 * MAX_COLUMNS
SHOWN_CHARACTERS = 60  # of the text before a fault, which is enough to find the place

INTERCEPT = Term()
NESTING = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}  # each bracket's change of depth


def parse(
    text: str, penalties: Collection[str], dot: Sequence[str] = (), constants: bool = True
) -> Formula:
    """Read a formula.

    `penalties` names the wrappers, such as ridge, that terms may have, and `dot` the columns that
    "." stands for. With `constants`, spline(x):z brings z with it.
    """
    tokens = _tokens(text)
    tilde = tokens.index("~")
    target = _target(tokens[:tilde])
    parser = _Parser(tokens[tilde + 1 :], penalties, dot, constants)
    terms = parser.side()
    if parser.next:
        raise parser.unexpected()
    formula = Formula(
        text=text,
        target=target,
        terms=tuple(term for term in terms if not _is_offset(term)),
        groups=tuple(parser.groups),
        divided=parser.divided,
        dot=tuple(dot) if parser.dotted else None,
        offsets=tuple(term.atoms[0].inputs[0] for term in terms if _is_offset(term)),
        constants=constants,
        penalties=tuple(penalties),
    )
    if misplaced := [atom.label for atom in formula.atoms if atom.kind == "offset"]:
        raise ValueError(f"{misplaced[0]} can only be added, outside group terms and interactions")
    return formula


def _tokens(text: str) -> list[str]:
    """The text's tokens, if it has two sides and its brackets balance."""
    if not isinstance(text, str):
        raise ValueError(f"the formula must be text such as 'y ~ x', not {type(text).__name__}")
    if len(text) > MAX_LENGTH:
        raise ValueError(f"the formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}")
    tokens = TOKEN.findall(text)
    if "~" not in tokens[1:-1]:
        raise ValueError(f"a formula reads 'target ~ terms', not {text!r}")
    depths = list(accumulate(NESTING.get(token, 0) for token in tokens))
    if max(depths) > MAX_DEPTH:
        raise ValueError(f"the formula nests deeper than the limit of {MAX_DEPTH}")
    if depths[-1] or min(depths) < 0:
        raise ValueError(f"the brackets in {text!r} do not balance")
    return tokens


def _target(tokens: list[str]) -> Expr:
    """The left-hand side, where {a + b} is short for I(a + b)."""
    if tokens[0] == "{":
        tokens = ["I", "(", *tokens[1:-1], ")"]
    target = Expr.parse(tokens)
    if not (target.column or target.function) or not target.columns:
        raise ValueError(f"the target must be one column or call: write I({target.text})")
    return target


def _is_offset(term: Term) -> bool:
    return [atom.kind for atom in term.atoms] == ["offset"] and not term.penalty


def _column(name: str) -> Term:
    """The term for a column, whatever characters its name has."""
    quoted = Expr(ast.Name(f"`{name}`"))
    return Term((Atom(name, "value", (quoted,)),))


def _distinct(terms: Iterable[Term]) -> list[Term]:
    """Each product once; a penalised one replaces its plain twin."""
    seen: dict[frozenset[Atom], Term] = {}
    for term in terms:
        if term.penalty or frozenset(term.atoms) not in seen:
            seen[frozenset(term.atoms)] = term
    return list(seen.values())


def _with_constants(terms: list[Term], removed: Collection[frozenset[Atom]]) -> list[Term]:
    """A basis holds no constant, so spline(x):z brings z, unless the formula takes z out."""
    present = {*removed, *(frozenset(term.atoms) for term in terms)}
    brought = []
    for term in terms:
        bases = [atom for atom in term.atoms if atom.kind in BASES]
        for how_many in range(1, len(bases) + 1):
            for gone in combinations(bases, how_many):
                rest = tuple(atom for atom in term.atoms if atom not in gone)
                if rest and frozenset(rest) not in present:
                    present.add(frozenset(rest))
                    brought.append(replace(term, atoms=rest))
    return terms + brought


def _cross(left: list[Term], right: list[Term]) -> list[Term]:
    """The product of each term on the left with each on the right."""
    if len(left) * len(right) > MOST_CROSSED:
        raise ValueError(f"the formula expands past the limit of {MAX_COLUMNS:,} columns")
    return _distinct(
        Term(tuple(dict.fromkeys(a.atoms + b.atoms)), a.penalty or b.penalty)
        for a in left
        for b in right
    )


class _Parser:
    """Recursive descent, from the loosest operator to the tightest: + -, * /, :, **."""

    def __init__(
        self, tokens: list[str], penalties: Collection[str], dot: Sequence[str], constants: bool
    ) -> None:
        self.tokens = tokens
        self.penalties = penalties
        self.dot = dot
        self.constants = constants
        self.at = 0  # the place of the next token
        self.dotted = False  # whether a "." has been met
        self.removed: set[frozenset[Atom]] = set()  # the products that a minus sign took out
        self.groups: list[GroupTerm] = []
        self.divided: dict[Atom, str] = {}

    @property
    def next(self) -> str:
        """The next token, which is empty at the end."""
        return self.tokens[self.at] if self.at < len(self.tokens) else ""

    def advance(self) -> str:
        """Consume the next token."""
        token = self.next
        self.at += 1
        return token

    def take(self, *wanted: str) -> str:
        """Consume the next token if it is one of these. Otherwise give empty text."""
        return self.advance() if self.next in wanted else ""

    def since(self, start: int) -> str:
        """The text consumed since the token `start`."""
        return "".join(self.tokens[start : self.at])

    def unexpected(self) -> ValueError:
        """The error for a next token that has no place here."""
        found = repr(self.next) if self.next else "end"
        before = self.since(0)[-SHOWN_CHARACTERS:]
        return ValueError(
            f"unexpected {found} after '~ {before}' in the formula; put arithmetic "
            "inside I(), group terms in brackets, and odd column names in `back-ticks`"
        )

    def side(self) -> tuple[Term, ...]:
        """The right-hand side, or a group term's effects, with the lower orders first."""
        terms = self.sum(whole_side=True)
        for term in list(terms):  # a smooth for each level needs that level's own height
            if term.by:
                terms = _distinct([*terms, Term(term.atoms[1:])])
        too_deep = any(len(term.atoms) > MAX_ORDER for term in terms)
        if self.constants and not too_deep:
            terms = _with_constants(terms, self.removed)
        if len(terms) > MAX_COLUMNS or too_deep:
            raise ValueError(
                f"the formula is past the limit of {MAX_COLUMNS:,} columns, "
                f"or of {MAX_ORDER} factors in an interaction"
            )
        return tuple(sorted(terms, key=lambda term: len(term.atoms)))

    def sum(self, whole_side: bool) -> list[Term]:
        """a + b - c. A whole side starts with an intercept, and a bracket with nothing."""
        terms = [INTERCEPT] if whole_side else []
        sign = self.take("+", "-") or "+"
        while sign:
            adding = sign == "+"
            if self.take("0"):  # + 0 is - 1, and - 0 is + 1
                adding = not adding
                found = [INTERCEPT]
            else:
                groups_before = len(self.groups)
                found = self.product()
                if not adding and len(self.groups) > groups_before:
                    raise ValueError("a group term can only be added")
            if adding:
                terms += found
            elif INTERCEPT in found and not whole_side:
                raise ValueError("0 and -1 remove the intercept only outside brackets")
            else:
                gone = {frozenset(term.atoms) for term in found}
                self.removed |= gone
                terms = [term for term in terms if frozenset(term.atoms) not in gone]
            if len(terms) > MOST_SUMMED:
                raise ValueError(f"the formula expands past the limit of {MAX_COLUMNS:,} columns")
            sign = self.take("+", "-")
        return _distinct(terms)

    def product(self) -> list[Term]:
        """a * b, which is a + b + a:b, and a / b, which is a + a:b."""
        start = self.at
        terms = self.interaction()
        while operator := self.take("*", "/"):
            right = self.interaction()
            if operator == "*":
                terms = _distinct(terms + right + _cross(terms, right))
                continue
            outer = tuple(dict.fromkeys(atom for term in terms for atom in term.atoms))
            if not outer or right == [INTERCEPT]:
                raise ValueError(f"arithmetic goes inside I(): write I({self.since(start)})")
            self.divided |= dict.fromkeys(outer, self.since(start))
            terms = _distinct(terms + _cross([Term(outer)], right))
        return terms

    def interaction(self) -> list[Term]:
        """a:b, the product alone."""
        terms = self.power()
        while self.take(":"):
            terms = _cross(terms, self.power())
        return terms

    def power(self) -> list[Term]:
        """(a + b + c)**2: the terms, and their interactions up to that order."""
        start = self.at
        base = self.operand()
        if not self.take("**", "^"):
            return base
        order = self.advance()
        if len(base) < 2 or not order.isdecimal() or not 0 < int(order) <= MAX_ORDER:
            raise ValueError(
                f"{self.since(start)} is no power outside a call: "
                f"write I({self.since(start).replace('^', '**')})"
            )
        terms = base
        for _ in range(int(order) - 1):
            terms = _distinct(terms + _cross(terms, base))
        return terms

    def operand(self) -> list[Term]:
        """1, a dot, a bracket, a column, a call, or a wrapper such as ridge(a + b)."""
        start = self.at
        token = self.next
        if self.take("1"):
            return [INTERCEPT]
        if self.take("."):
            self.dotted = True
            return [_column(name) for name in self.dot]
        if token == "(":
            return self.bracket()
        if token == "{":
            return [read_term(Expr.parse(self.enclosed()[1:-1]))]
        if not token or not is_name(token):
            raise self.unexpected()
        self.at += 1
        if self.next != "(":
            return [read_term(Expr.parse([token]))]
        if token not in self.penalties:
            return [read_term(Expr.parse([token, *self.enclosed()]), self.penalties)]
        options: list[tuple[str, float]] = []
        terms = self.bracket(options)
        label = self.since(start).replace("+", " + ")
        penalty = Penalty(token, label, tuple(options))
        return [replace(term, penalty=penalty) for term in terms if term.atoms]

    def enclosed(self, outermost: bool = False) -> list[str]:
        """Consume a bracket and return its tokens, or only those not nested further."""
        found = []
        depth = 0
        while True:
            token = self.advance()
            depth += NESTING.get(token, 0)
            if depth <= 1 or not outermost:
                found.append(token)
            if not depth:
                return found

    def bracket(self, options: list[tuple[str, float]] | None = None) -> list[Term]:
        """The terms in round brackets. A group term gives none, and joins `groups`.

        Any name=number after them joins `options`.
        """
        start = self.at
        outermost = self.enclosed(outermost=True)
        grouped = "|" in outermost or "||" in outermost
        self.at = start + 1  # back to just inside the bracket
        if grouped:
            self.group_term(start)
            terms = []
        else:
            terms = self.sum(whole_side=False)
        while options is not None and self.take(","):
            name = self.advance()
            if not self.take("=") or not reads_as_number(self.next):
                raise self.unexpected()
            options.append((name, float(self.advance())))
        if not self.take(")"):
            raise self.unexpected()
        before = self.tokens[start - 1]
        if grouped and (self.next in ("*", ":", "/") or before in ("*", ":", "/", "-")):
            raise ValueError(f"the group term {self.since(start)} can only be added")
        return terms

    def group_term(self, start: int) -> None:
        """effects | by, in a bracket that opened at `start`. By a/b it makes two group terms."""
        effects = self.side()
        correlated = self.take("|", "||") == "|"
        for by in self.product():
            if not by.atoms or not all(a.label == a.inputs[0].column for a in by.atoms):
                raise ValueError(f"in {self.since(start)}), group by columns: g, a:b or a/b")
            if not effects:
                raise ValueError(f"{self.since(start)}) has no effects")
            columns = tuple(atom.label for atom in by.atoms)
            self.groups.append(GroupTerm(effects, columns, correlated))
            for atom in by.atoms:  # a grouping column is read as labels, even if it holds numbers
                self.divided.pop(atom, None)
