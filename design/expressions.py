"""Arithmetic on columns, as written inside a formula's calls. It is interpreted, never run."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from plumbfit.design.comparisons import align_times, expand_categories, rank_categories
from plumbfit.tables.schema import DType, decode_column, encode_column, is_datetime, is_narrow_float

MAX_DEPTH = 100  # of nested brackets and operators, well inside Python's limit on recursion
SHOWN_CHARACTERS = 200  # of an expression that cannot be read, which may be very long

TOKEN = re.compile(
    r"`[^`]+`"  # a name in back-ticks
    r"""|"[^"]*"|'[^']*'"""  # text in quotes
    r"|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"  # a number
    r"|[^\W\d][\w.]*"  # a name, which may hold dots as in R
    r"|\*\*|\|\||//|[<>=!]="  # an operator of two characters
    r"|\S"
)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(np, name)
    for name in (
        *("abs", "sqrt", "square", "exp", "expm1", "log", "log1p", "log2", "log10", "sign"),
        *("sin", "cos", "tan", "tanh", "floor", "ceil", "minimum", "maximum"),
    )
} | {"I": lambda x: x, "exp10": lambda x: np.power(10.0, x)}
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide,
    ast.Pow: np.power, ast.Mod: np.mod, ast.FloorDiv: np.floor_divide,
    ast.USub: np.negative, ast.UAdd: np.positive, ast.Invert: np.logical_not,
    ast.BitAnd: np.logical_and, ast.BitOr: np.logical_or,
    ast.Eq: np.equal, ast.NotEq: np.not_equal, ast.Lt: np.less, ast.LtE: np.less_equal,
    ast.Gt: np.greater, ast.GtE: np.greater_equal,
}  # fmt: skip
LITERALS = {"True": True, "False": False, "None": None, "np.pi": np.pi}
LEARNT = ("center", "scale")  # functions whose constants come from the fitted rows
# Python's words bind as R's symbols do: more loosely than a comparison.
AS_PYTHON = {"^": "**", "&": "and", "|": "or", "!": "not"}
# Our spellings of R's functions.
SPELLINGS = {
    **dict.fromkeys(["factor", "as.factor", "as.character", "ordered"], "C"),
    **dict.fromkeys(["s", "te", "ti", "bs", "ns", "cr", "rcs"], "spline"),
    "pmin": "minimum",
    "pmax": "maximum",
    "ceiling": "ceil",
}


def is_name(token: str) -> bool:
    """Whether a token names a column or a function."""
    return (token[0] == "`" and len(token) > 2) or token[0] == "_" or token[0].isalpha()


def unknown_function(name: str | None, place: str, known: Sequence[str]) -> ValueError:
    """The error for an unknown function, with our spelling of it or else the known ones."""
    step = f"here it is {SPELLINGS[name]}()" if name in SPELLINGS else f"use {', '.join(known)}"
    return ValueError(f"unknown function {name!r} in {place}; {step}")


def _as_python(tokens: Sequence[str]) -> str:
    """The tokens as text that Python can parse."""
    words: list[str] = []
    for i, token in enumerate(tokens):
        if is_name(token):
            words.append(f"_{i}")
        elif token == "!" and words and words[-1] not in ("(", ",", "and", "or", "not"):
            words.append("~")  # Python has no room for `not` inside arithmetic
        else:
            words.append(AS_PYTHON.get(token, token))
    return " ".join(words)


class _Symbols(ast.NodeTransformer):
    """Turns `and`, `or` and `not` back into &, | and ~, once they have been grouped."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        """a and b as a & b; a or b as a | b."""
        symbol = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return reduce(lambda a, b: ast.BinOp(a, symbol, b), map(self.visit, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        """not a as ~a."""
        symbol = ast.Invert() if isinstance(node.op, ast.Not) else node.op
        return ast.UnaryOp(symbol, self.visit(node.operand))


@dataclass(frozen=True)
class Expr:
    """A syntax tree whose names are the formula's own tokens, back-ticks and dots included."""

    tree: ast.expr
    # The origin and unit of each call of center or scale inside it, by the call's text.
    learnt: Mapping[str, tuple[float, float]] = field(default_factory=dict, compare=False)

    @classmethod
    def parse(cls, tokens: Sequence[str]) -> Expr:
        """Read tokens by Python's grammar. Meanwhile a name goes by its place, as _0 or _2."""
        if len(tokens) == 1 and is_name(tokens[0]):
            return cls(ast.Name(tokens[0]))
        text = " ".join(tokens)
        try:
            tree = _Symbols().visit(ast.parse(_as_python(tokens), mode="eval").body)
        except (SyntaxError, RecursionError, MemoryError):
            raise ValueError(f"cannot read {text[:SHOWN_CHARACTERS]!r} in the formula") from None
        generation: list[ast.AST] = [tree]
        for _ in range(MAX_DEPTH):
            for node in generation:
                if isinstance(node, ast.Name):
                    node.id = tokens[int(node.id[1:])]
                elif isinstance(node, ast.keyword) and node.arg:
                    node.arg = tokens[int(node.arg[1:])]
                elif isinstance(node, ast.Attribute):
                    raise ValueError(f"methods and attributes are not allowed in {text!r}")
            generation = [child for node in generation for child in ast.iter_child_nodes(node)]
            if not generation:
                return cls(tree)
        raise ValueError(f"the formula nests deeper than the limit of {MAX_DEPTH}")

    @cached_property
    def text(self) -> str:
        """The expression as it is printed."""
        return self.column or ast.unparse(self.tree)

    @property
    def column(self) -> str | None:
        """The column's name, if the expression is nothing more."""
        return self.tree.id.strip("`") if isinstance(self.tree, ast.Name) else None

    @property
    def function(self) -> str | None:
        """The outermost function's name, if the expression is a call."""
        if isinstance(self.tree, ast.Call):
            return ast.unparse(self.tree.func).removeprefix("np.")
        return None

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The columns that it reads. Anything but known arithmetic is refused here."""
        match self.tree:
            case ast.Name(id=name):
                return () if name in LITERALS else (name.strip("`"),)
            case ast.Constant(value=int() | float() | str()):
                return ()
            case ast.Call(args=parts, keywords=[]) if self.function in (*FUNCTIONS, *LEARNT):
                wanted = getattr(FUNCTIONS.get(str(self.function)), "nin", 1)
                if len(parts) != wanted:
                    raise ValueError(f"{self.text}: {self.function} takes {wanted} argument(s)")
            case ast.Call():
                raise unknown_function(self.function, self.text, [*FUNCTIONS, *LEARNT])
            case ast.BinOp(op=op) if type(op) in OPERATORS:
                parts = [self.tree.left, self.tree.right]
            case ast.UnaryOp(op=op) if type(op) in OPERATORS:
                parts = [self.tree.operand]
            case ast.Compare(ops=ops) if all(type(op) in OPERATORS for op in ops):
                parts = [self.tree.left, *self.tree.comparators]
            case _:
                raise ValueError(f"{self.text} is not arithmetic that a formula allows")
        return tuple(dict.fromkeys(name for part in parts for name in Expr(part).columns))

    @property
    def to_learn(self) -> list[Expr]:
        """Its calls of center and scale, each after those inside it."""
        calls = [Expr(node) for node in ast.walk(self.tree) if isinstance(node, ast.Call)]
        return [call for call in reversed(calls) if call.function in LEARNT]

    @property
    def negates_a_side(self) -> bool:
        """Whether it holds the like of ~x > 0, which compares ~x and not x."""
        return any(
            isinstance(node, ast.Compare)
            and isinstance(getattr(node.left, "op", None), ast.Invert)
            and _is_inequality(node.ops[0])
            for node in ast.walk(self.tree)
        )

    @property
    def comparisons(self) -> list[Expr]:
        """The comparisons inside it, such as x > 0."""
        return [Expr(node) for node in ast.walk(self.tree) if isinstance(node, ast.Compare)]

    @property
    def is_inequality(self) -> bool:
        """Whether it is a comparison by <, <=, > or >=."""
        return isinstance(self.tree, ast.Compare) and any(map(_is_inequality, self.tree.ops))

    @property
    def argument(self) -> Expr:
        """The first argument of a call."""
        assert isinstance(self.tree, ast.Call)
        return Expr(self.tree.args[0], self.learnt)

    def __call__(self, columns: Mapping[str, Any], dtypes: Mapping[str, DType] = {}) -> Any:
        """Evaluate it on stored `columns` in float64, so that integers neither overflow nor XOR.

        Comparisons inside it follow the columns' `dtypes`.
        """
        if self.column and self.columns:
            return columns[self.column]
        with np.errstate(all="ignore"):
            return _Evaluator(columns, dtypes, self.learnt).evaluate_node(self.tree)

    def evaluate_labels(self, columns: Mapping[str, Any], dtypes: Mapping[str, DType]) -> Any:
        """Evaluate it on stored `columns` as their own `dtypes`, to give a category's labels."""
        with np.errstate(all="ignore"):
            return _Evaluator(columns, dtypes, self.learnt, is_typed=True).evaluate_node(self.tree)

    def underflows(self, columns: Mapping[str, Any], dtypes: Mapping[str, DType]) -> bool:
        """Whether any step gives a number too small for float64."""
        try:
            with np.errstate(all="ignore", under="raise"):
                _Evaluator(columns, dtypes, self.learnt).evaluate_node(self.tree)
        except FloatingPointError:
            return True
        return False


@dataclass(frozen=True)
class _Evaluator:
    """Evaluates syntax trees on a batch's stored columns."""

    columns: Mapping[str, Any]
    dtypes: Mapping[str, DType]
    learnt: Mapping[str, tuple[float, float]]
    # Whether columns have their own dtypes, as in pandas: 2 * dose is float32 if dose is.
    is_typed: bool = False

    def evaluate_node(self, node: ast.expr) -> Any:
        """Return the value of `node`: an array, or a scalar if it reads no column."""
        number = self._evaluate_number
        match node:
            case ast.Name(id=name) if name in LITERALS:
                return LITERALS[name]
            case ast.Name(id=name):
                name = name.strip("`")
                dtype = self.dtypes.get(name) if self.is_typed else None
                return decode_column(self.columns[name], dtype)
            case ast.Constant(value=value):
                return value
            case ast.Call(args=[inner]) if Expr(node).function == "I":
                value = self.evaluate_node(inner)
                is_logical = np.asarray(value).dtype == bool
                return np.asarray(value) if is_logical else self._to_number(value, inner)
            case ast.Call(args=[inner]) if Expr(node).function in LEARNT:
                origin, unit = self.learnt[Expr(node).text]
                return (number(inner) - origin) / unit
            case ast.Call(args=args):
                return FUNCTIONS[str(Expr(node).function)](*map(number, args))
            case ast.BinOp(left=left, op=op, right=right):
                return OPERATORS[type(op)](number(left), number(right))
            case ast.UnaryOp(op=op, operand=operand):
                return OPERATORS[type(op)](number(operand))
        assert isinstance(node, ast.Compare)
        typed = replace(self, is_typed=True)
        sides = [typed.evaluate_node(side) for side in (node.left, *node.comparators)]
        pairs = zip(node.ops, sides, sides[1:], strict=False)
        return reduce(np.logical_and, (_compare_operands(*pair, Expr(node).text) for pair in pairs))

    def _evaluate_number(self, node: ast.expr) -> Any:
        return self._to_number(self.evaluate_node(node), node)

    def _to_number(self, value: Any, node: ast.expr) -> Any:
        """Return the `value` of `node` as float64, unless it is typed and a narrower float."""
        if self.is_typed and is_narrow_float(getattr(value, "dtype", None)):
            return value
        return _unwrap_scalar(numeric(value, Expr(node).text))


def _unwrap_scalar(value: Any) -> Any:
    """Return a NumPy scalar as a Python one, which does not promote a float32 operand."""
    return value.item() if isinstance(value, np.ndarray | np.generic) and not value.ndim else value


def _is_inequality(op: ast.cmpop) -> bool:
    return not isinstance(op, ast.Eq | ast.NotEq)


def _compare_operands(op: ast.cmpop, left: Any, right: Any, expression: str) -> np.ndarray:
    """Compare two operands. Text beside dates or numbers is read as those."""
    if _is_inequality(op):
        left, right = rank_categories(left, right, expression)
    sides = align_times(expand_categories(left), expand_categories(right), expression)
    is_text_side = [is_text(np.asarray(side)) for side in sides]
    numbers = (
        numeric(side, f"one side of {expression}") if is_own and not all(is_text_side) else side
        for side, is_own in zip(sides, is_text_side, strict=True)
    )
    return OPERATORS[type(op)](*map(_unwrap_scalar, numbers))


def is_text(values: Any) -> bool:
    """Whether a column holds text or declared categories."""
    return not isinstance(values, np.ndarray) or values.dtype.kind in "OU"


def reads_as_number(value: Any) -> bool:
    """Whether `float` accepts it."""
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def numeric(values: Any, name: str) -> np.ndarray:
    """Values as float64; dates count days since 1970-01-01."""
    if is_datetime(getattr(values, "dtype", None)):
        values, _ = encode_column(getattr(values, "array", values))
    values = np.asarray(values)
    if values.dtype.kind == "M":
        return (values - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    try:
        return values.astype(np.float64, copy=False)
    except (TypeError, ValueError, OverflowError):
        stray = next((v for v in values.flat if not reads_as_number(v)), values.flat[0])
        raise ValueError(f"{name} must be numeric, but holds the text {str(stray)!r}") from None
