"""Derivatives of a formula's arithmetic, by forward-mode differentiation of its syntax tree.

A piecewise-constant operation has derivative zero, so a jump adds nothing. At a kink or a jump the
result is the mean of the derivatives on its two sides.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from plumbfit.design.expressions import FUNCTIONS, LEARNT, OPERATORS, Expr, numeric
from plumbfit.tables.schema import DType

SIDE_ULPS = 16  # the distance to each side of a point, in units in the last place
MIN_MAGNITUDE = 1e-80  # replaces a smaller |x| in that distance, so that powers do not underflow
DATE_STEP = np.timedelta64(10, "us")  # the same distance for dates
FAR_STEPS = 2**20  # a derivative that is SINGULAR_RATIO times its value this far away is infinite
SINGULAR_RATIO = 4

# For each operation, the partial derivative by each argument. The others are piecewise constant.
PARTIALS: dict[Any, Callable[..., tuple[Any, ...]]] = {
    "I": lambda x: (1.0,),
    "abs": lambda x: (np.sign(x),),
    "sqrt": lambda x: (0.5 / np.sqrt(x),),
    "square": lambda x: (2 * x,),
    "exp": lambda x: (np.exp(x),),
    "expm1": lambda x: (np.exp(x),),
    "exp10": lambda x: (np.log(10) * np.power(10.0, x),),
    "log": lambda x: (1 / x,),
    "log1p": lambda x: (1 / (1 + x),),
    "log2": lambda x: (1 / (x * np.log(2)),),
    "log10": lambda x: (1 / (x * np.log(10)),),
    "sin": lambda x: (np.cos(x),),
    "cos": lambda x: (-np.sin(x),),
    "tan": lambda x: (np.cos(x) ** -2,),
    "tanh": lambda x: (np.cosh(x) ** -2,),
    "minimum": lambda a, b: (np.heaviside(b - a, 0.5), np.heaviside(a - b, 0.5)),
    "maximum": lambda a, b: (np.heaviside(a - b, 0.5), np.heaviside(b - a, 0.5)),
    ast.USub: lambda x: (-1.0,),
    ast.UAdd: lambda x: (1.0,),
    ast.Add: lambda a, b: (1.0, 1.0),
    ast.Sub: lambda a, b: (1.0, -1.0),
    ast.Mult: lambda a, b: (b, a),
    ast.Div: lambda a, b: (1 / b, -a / b / b),
    ast.Mod: lambda a, b: (1.0, -np.floor_divide(a, b)),
    ast.Pow: lambda a, b: (b * a ** (b - 1), np.where(a == 0, 0, a**b * np.log(a))),
}


def differentiate_expression(
    expression: Expr, columns: Mapping[str, Any], name: str, dtypes: Mapping[str, DType]
) -> np.ndarray:
    """Return the derivative of `expression` by the column `name` at each row; per day, for dates.

    It is infinite or NaN where the expression has a vertical tangent or its domain ends.
    """
    x = columns[name]
    if name not in expression.columns or expression.column:
        return np.full(len(x), float(name in expression.columns))
    step: Any = DATE_STEP
    if x.dtype.kind != "M":
        x = numeric(x, name)
        step = SIDE_ULPS * np.spacing(np.maximum(abs(x), MIN_MAGNITUDE))

    def differentiate_sides(distance: Any) -> np.ndarray:
        sides = ({**columns, name: moved} for moved in (x - distance, x + distance))
        derivatives = (_propagate_tangent(expression, side, name, dtypes)[1] for side in sides)
        return np.array([np.broadcast_to(derivative, len(x)) for derivative in derivatives])

    with np.errstate(all="ignore"):
        near, far = differentiate_sides(step), differentiate_sides(FAR_STEPS * step)
        is_singular = abs(near).sum(axis=0) > SINGULAR_RATIO * abs(far).sum(axis=0) + 1e-9
        return np.where(is_singular, np.inf, near.mean(axis=0))


def _propagate_tangent(
    expression: Expr, columns: Mapping[str, Any], name: str, dtypes: Mapping[str, DType]
) -> tuple[Any, Any]:
    """Return the value of `expression` and its derivative by the column `name`."""
    operation: Any = None
    operands: list[ast.expr] = []
    match expression.tree:
        case ast.Call(args=operands):
            operation = expression.function
        case ast.BinOp(left, op, right):
            operation, operands = type(op), [left, right]
        case ast.UnaryOp(op, operand):
            operation, operands = type(op), [operand]
    is_smooth = operation in PARTIALS or operation in LEARNT
    if not is_smooth or name not in expression.columns:
        return numeric(expression(columns, dtypes), expression.text), float(
            expression.column == name
        )

    parts = (
        _propagate_tangent(Expr(node, expression.learnt), columns, name, dtypes)
        for node in operands
    )
    values, tangents = zip(*parts, strict=True)
    if operation in LEARNT:
        origin, unit = expression.learnt[expression.text]
        return (values[0] - origin) / unit, tangents[0] / unit
    pairs = zip(PARTIALS[operation](*values), tangents, strict=True)
    derivative = sum(np.where(tangent == 0, 0, partial * tangent) for partial, tangent in pairs)
    return (FUNCTIONS.get(operation) or OPERATORS[operation])(*values), derivative
