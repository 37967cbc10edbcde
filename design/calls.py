"""Read one column or call of a formula, such as spline(x, 12, by=g), with its options."""

from __future__ import annotations

import ast
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from plumbfit.design.expressions import FUNCTIONS, LITERALS, Expr, unknown_function
from plumbfit.design.formula import Atom, Term


@dataclass(frozen=True)
class Signature:
    """How a function is called in a formula."""

    options: tuple[str, ...] = ()  # the first may be given without its name
    most_inputs: int = 1
    is_basis: bool = False  # whether its columns are a curve less its constant


# Every function that a formula has beyond arithmetic.
SIGNATURES = {
    "powers": Signature(("degree",), most_inputs=100, is_basis=True),
    "poly": Signature(("degree",), is_basis=True),
    "gaussian": Signature(("k", "centers", "width", "cov"), most_inputs=100, is_basis=True),
    "sigmoid": Signature(("k", "centers", "width"), is_basis=True),
    "spline": Signature(("k", "by", "period"), most_inputs=2, is_basis=True),
    "gp": Signature(("kernel", "by"), most_inputs=2, is_basis=True),
    "fourier": Signature(("k", "period"), is_basis=True),
    "C": Signature(("contrasts", "levels")),
    "center": Signature(),
    "scale": Signature(),
    "offset": Signature(),
}
BASES = tuple(kind for kind, signature in SIGNATURES.items() if signature.is_basis)


def read_term(expr: Expr, penalties: Collection[str] = ()) -> Term:
    """A column or a call as a term. `penalties` are only listed in an error, as known names."""
    kind = expr.function
    if kind not in SIGNATURES:
        if kind and kind not in FUNCTIONS:
            raise unknown_function(kind, "the formula", [*SIGNATURES, *penalties, *FUNCTIONS])
        if not expr.columns:
            raise ValueError(f"{expr.text} uses no column")
        return Term((Atom(expr.text, "value", (expr,)),))

    inputs, given = _arguments(expr, kind)
    options = {name: _literal(node) for name, node in given.items() if name != "by"}
    if "by" not in given:
        return Term((Atom(expr.text, kind, inputs, options),))
    by = Expr(given["by"])
    if by.function == "C":
        category = read_term(by).atoms[0]
    elif by.columns:
        category = Atom(by.text, "C", (by,))
    else:
        raise ValueError(f"{expr.text}: by takes a column")
    smooth = Atom(expr.text, kind, inputs, options | {"by": category.label})
    return Term((smooth, category))


def _arguments(call: Expr, kind: str) -> tuple[tuple[Expr, ...], dict[str, ast.expr]]:
    """A call's inputs, and its options by name, checked against its signature."""
    assert isinstance(call.tree, ast.Call)
    options = SIGNATURES[kind].options
    most = SIGNATURES[kind].most_inputs
    given = {str(keyword.arg): keyword.value for keyword in call.tree.keywords}
    inputs = [Expr(arg) for arg in call.tree.args]
    ends_in_option = len(inputs) > 1 and options and (kind == "C" or not inputs[-1].columns)
    if ends_in_option:
        if options[0] in given:
            raise ValueError(f"{call.text} gives {options[0]} twice")
        given[options[0]] = inputs.pop().tree
    if not 0 < len(inputs) <= most or not all(e.columns for e in inputs):
        raise ValueError(f"{call.text}: {kind} takes 1 to {most} columns, then named options")
    if unknown := given.keys() - options:
        raise ValueError(f"{call.text}: unknown option {min(unknown)!r}; use {options}")
    return tuple(inputs), given


def _literal(node: ast.expr) -> Any:
    """An option's value: a constant, a list of them, or a contrast as [name, arguments...]."""
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_literal(item) for item in items]
        case ast.Name(id=name) if name.startswith("contr."):
            return [name.removeprefix("contr.")]
        case ast.Call(func=ast.Name(id=name)) if name.startswith("contr."):
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            return [name.removeprefix("contr."), *map(_literal, arguments)]
    constants = {"pi": LITERALS["np.pi"]}
    if set(Expr(node).columns) - constants.keys() or Expr(node).to_learn:
        raise ValueError(f"the option {Expr(node).text} must be written out as numbers")
    value = Expr(node)(constants)
    return value.item() if hasattr(value, "item") else value
