"""Read `noise=`: a sum of terms such as ar(time | id) + sd(arm), in the formula's own syntax."""

from __future__ import annotations

import ast
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import accumulate
from math import inf
from typing import Any

from plumbfit.design.expressions import MAX_DEPTH, TOKEN, Expr
from plumbfit.design.formula import Formula
from plumbfit.design.parser import MAX_LENGTH, NESTING, parse

MAX_ORDER = 12  # of an autoregression, which is a year of months
USAGE = {
    "ar": "ar(time), ar(time | id) or ar(time | id, 2)",
    "unstructured": "unstructured(visit | id)",
    "sd": "sd(arm) or sd(spline(x))",
    "student": "student() or student(4)",
    "censored": "censored(lower=0) or censored(upper=column)",
}
# Other packages' names for our terms, in lower case.
SPELLINGS = {
    **dict.fromkeys(["ar1", "ar2", "arma", "car1", "corar1", "corcar1", "corarma"], "ar"),
    **dict.fromkeys(["unstr", "us", "un", "corsymm"], "unstructured"),
    **dict.fromkeys(["sigma", "varident", "varpower", "varexp", "varfixed"], "sd"),
    **dict.fromkeys(["t", "studentt", "student_t"], "student"),
    **dict.fromkeys(["cens", "tobit", "surv"], "censored"),
    **{name: name for name in USAGE},
}

Limit = float | str | None  # a number, or a column's name


@dataclass(frozen=True)
class NoiseFormula:
    """What `noise=` says. It knows nothing yet of the data."""

    parts: dict[str, str] = field(default_factory=dict)  # each term's text, by its name
    sd: Formula | None = None  # the terms of the log sd, under the model's own target
    time: Expr | None = None  # of ar, or the visit of unstructured
    series: tuple[str, ...] = ()  # the columns that name a row's series or subject
    order: int = 0  # of ar
    dof: float | None = None  # of student, if it is fixed
    lower: Limit = None
    upper: Limit = None

    @property
    def text(self) -> str:
        """The terms as they are printed."""
        return " + ".join(self.parts.values())

    @property
    def kind(self) -> str:
        """The name of its term other than sd, if it has one."""
        return next((name for name in self.parts if name != "sd"), "sd")

    @property
    def limit_columns(self) -> list[str]:
        """The columns that hold limits of censoring."""
        return [limit for limit in (self.lower, self.upper) if isinstance(limit, str)]

    def clipped(self, target: Expr) -> Expr:
        """The target, with a response that is past a limit taken at that limit."""
        if self.kind != "censored":
            return target
        tokens = [f"`{target.columns[0]}`"]
        for function, limit in (("maximum", self.lower), ("minimum", self.upper)):
            if limit is not None:
                bound = [f"`{limit}`"] if isinstance(limit, str) else TOKEN.findall(repr(limit))
                tokens = [function, "(", *tokens, ",", *bound, ")"]
        written = TOKEN.findall(ast.unparse(target.tree))
        replaced = [tokens if t.strip("`") == target.columns[0] else [t] for t in written]
        return replace(target, tree=Expr.parse([t for part in replaced for t in part]).tree)


def parse_noise(text: Any, target: Expr, others: Collection[str] = ()) -> NoiseFormula:
    """Read the noise of a model with this target. `others` are further terms, with no arguments."""
    noise = NoiseFormula()
    for tokens in _terms(text):
        name = tokens[0]
        if name not in (*USAGE, *others) or tokens[1:2] != ["("] or tokens[-1] != ")":
            raise _unknown(tokens)
        if name in noise.parts:
            raise ValueError(f"the noise has {name}() twice; give it once, as in {USAGE[name]}")
        inside = tokens[2:-1]
        noise = replace(noise, parts=noise.parts | {name: f"{name}({_printed(inside)})"})
        if name == "sd":
            noise = replace(noise, sd=_sd_terms(inside, target))
        elif name in ("ar", "unstructured"):
            noise = _with_series(noise, name, inside)
        elif name == "student":
            noise = replace(noise, dof=_dof(inside))
        elif name == "censored":
            noise = _with_limits(noise, inside, target)
        elif inside:
            raise ValueError(f"the noise {name}() takes no arguments")
    if not combines(noise.parts):
        raise ValueError(
            f"the noise cannot be {noise.text}: sd combines with one of ar, student and censored, "
            "and no other terms go together"
        )
    return noise


def combines(names: Collection[str]) -> bool:
    """Whether terms of these names can be one noise."""
    return len(names) == 1 or set(names) - {"sd"} in ({"ar"}, {"student"}, {"censored"})


def _terms(text: Any) -> list[list[str]]:
    """The tokens of each term."""
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"noise must be text such as 'ar(time)', or None, not {text!r}")
    if len(text) > MAX_LENGTH:
        raise ValueError(f"the noise has {len(text):,} characters; the limit is {MAX_LENGTH:,}")
    tokens = TOKEN.findall(text)
    depths = list(accumulate(NESTING.get(token, 0) for token in tokens))
    if depths[-1] or min(depths) < 0 or max(depths) > MAX_DEPTH:
        raise ValueError(f"the brackets in the noise {text!r} do not balance, or nest too deeply")
    terms = _split(tokens, "+")
    if not all(terms):
        raise ValueError(f"the noise {text!r} has a + with no term beside it")
    return terms


def _split(tokens: list[str], separator: str) -> list[list[str]]:
    """The runs of tokens between separators that stand outside all brackets."""
    runs: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += NESTING.get(token, 0)
        if token == separator and not depth:
            runs.append([])
        else:
            runs[-1].append(token)
    return runs


def _printed(tokens: list[str]) -> str:
    spaced = {"|": " | ", ",": ", ", "+": " + ", "*": " * "}
    return "".join(spaced.get(token, token) for token in tokens)


def _unknown(tokens: list[str]) -> ValueError:
    name = next((token for token in tokens if token != "~"), "").lower()
    step = f"its terms are {'; '.join(USAGE.values())}"
    if name in SPELLINGS:
        step = f"write {USAGE[SPELLINGS[name]]}"
    elif name in ("cosy", "cs", "corcompsymm"):
        step = "for equal correlations within a group, add (1 | g) to the formula"
    return ValueError(f"cannot read {_printed(tokens)!r} in the noise; {step}")


def _misuse(name: str, inside: list[str]) -> ValueError:
    return ValueError(f"cannot read {name}({_printed(inside)}) in the noise; write {USAGE[name]}")


def _sd_terms(inside: list[str], target: Expr) -> Formula:
    if not inside or "~" in inside[:2] or len(_split(inside, ",")) > 1:
        raise _misuse("sd", inside)
    if len(_split(inside, "|")) > 1:
        raise _misuse("sd", inside)
    formula = parse(f"`{target.columns[0]}` ~ {' '.join(inside)}", ())
    simple = not formula.groups and not formula.offsets and formula.dot is None
    if not simple or len(formula.terms) < 2 or formula.terms[0].atoms:
        raise ValueError(
            f"sd({_printed(inside)}) takes columns, categories and bases, beside an intercept that "
            "is sigma; it has no group terms, offsets or '.'"
        )
    return formula


def _with_series(noise: NoiseFormula, name: str, inside: list[str]) -> NoiseFormula:
    """Read time | id and, for ar, the order."""
    first, *rest = _split(inside, ",")
    time, *by = _split(first, "|")
    if not time or "=" in first or time[0] == "~" or len(by) > 1 or len(rest) > 1:
        raise _misuse(name, inside)
    # As in nlme, the series of block/plot are its innermost levels: those of block:plot.
    names = _split([":" if token == "/" else token for token in by[0]], ":") if by else []
    columns = [Expr.parse(part).column if part else None for part in names]
    order = rest[0] if rest else ["1"]
    if order[:2] == ["p", "="]:
        order = order[2:]
    when = Expr.parse(time)
    if not all(columns) or not when.columns or when.to_learn:
        raise _misuse(name, inside)
    if len(order) != 1 or not order[0].isdecimal():
        raise _misuse(name, inside)
    if name == "unstructured" and (rest or not by):
        raise _misuse(name, inside)
    if not 1 <= int(order[0]) <= MAX_ORDER:
        raise ValueError(f"the order of ar must be from 1 to {MAX_ORDER}, not {order[0]}")
    series = tuple(map(str, columns))
    return replace(noise, time=when, series=series, order=int(order[0]) if name == "ar" else 0)


def _number(tokens: list[str]) -> float | None:
    try:
        return float("".join(tokens))
    except ValueError:
        return None


def _dof(inside: list[str]) -> float | None:
    if not inside:
        return None
    named = inside[:2] in (["nu", "="], ["df", "="])
    dof = _number(inside[2:] if named else inside)
    if dof is None:
        raise _misuse("student", inside)
    if not 0 < dof < inf:
        raise ValueError(f"student's degrees of freedom must be positive and finite, not {dof:g}")
    return dof


def _with_limits(noise: NoiseFormula, inside: list[str], target: Expr) -> NoiseFormula:
    limits: dict[str, Limit] = {}
    for side, *value in (argument or [""] for argument in _split(inside, ",")):
        if side not in ("lower", "upper") or side in limits or value[:1] != ["="] or not value[1:]:
            raise _misuse("censored", inside)
        column = Expr.parse(value[1:]).column
        limits[side] = column or _number(value[1:])
        if limits[side] is None or limits[side] in (inf, -inf):
            raise _misuse("censored", inside)
        if column in target.columns:
            raise ValueError(f"the target {column} cannot be its own limit; give another column")
    if target.to_learn:
        raise ValueError(f"censoring cannot be combined with {target.text}; use the plain target")
    if len(target.columns) > 1:
        raise ValueError(f"censoring needs a target of one column, and {target.text} has several")
    return replace(noise, lower=limits.get("lower"), upper=limits.get("upper"))
