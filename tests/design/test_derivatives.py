"""A formula's arithmetic is differentiated exactly, and a jump adds nothing to a slope."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import plumbfit as pf
from plumbfit.design.derivatives import differentiate_expression
from plumbfit.design.expressions import FUNCTIONS, TOKEN, Expr


def parse_expression(text):
    return Expr.parse(TOKEN.findall(text))


CALLS = [
    f"{name}(2 * x, 1 + x / 7)" if getattr(function, "nin", 1) == 2 else f"{name}(1.3 * x)"
    for name, function in FUNCTIONS.items()
]


@pytest.mark.parametrize("text", [*CALLS, "-x ^ x / (1 + x)", "7.1 % x + x % 0.4 - 3 // x"])
def test_derivative_matches_a_central_difference_at_smooth_points(text):
    expression, x = parse_expression(text), np.array([0.31, 0.93, 2.17])
    expected = (expression({"x": x + 1e-6}) - expression({"x": x - 1e-6})) / 2e-6
    assert_allclose(
        differentiate_expression(expression, {"x": x}, "x", {}), expected, rtol=1e-6, atol=1e-8
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sign(x)", 0),
        ("(x == 0) + (x > 0) - (x < 0)", 0),
        ("ceil(x) + floor(x) + x // 2", 0),
        ("x % 2", 1),
        ("abs(x)", 0),
        ("maximum(x, 0)", 0.5),
        ("x * (x > 0)", 0.5),
        ("sign(x) * log1p(abs(x))", 1),
        ("sqrt(maximum(x - 1, 0))", 0),
        ("sign(x) * sqrt(abs(x))", np.inf),
    ],
)
def test_derivative_at_a_jump_or_kink_is_the_mean_of_its_sides(text, expected):
    assert_allclose(
        differentiate_expression(parse_expression(text), {"x": np.zeros(1)}, "x", {}), expected
    )


@pytest.mark.parametrize("step", ["sign(x)", "I(1 * (x == 0))", "poly(floor(x / 2), 2)"])
def test_step_adds_nothing_to_a_slope(step):
    x = np.tile(np.arange(-5.0, 6.0), 10)
    data = {"x": x, "y": x + 1.5 * np.sign(x) + np.random.default_rng(0).normal(0, 0.1, 110)}
    fit = pf.Model(f"y ~ x + {step} + offset(sign(x - 1))", data).fit("reml")
    for over in None, data:
        assert fit.slopes("x", over=over)["mean"].item() == pytest.approx(fit.mean["x"])


def test_vertical_tangent_is_an_error():
    fit = pf.Model("y ~ sqrt(x)", {"x": [0, 1, 2, 3], "y": [0.1, 1, 1.5, 1.7]}).fit("reml")
    with pytest.raises(ValueError, match=r"sqrt\(x\) has no finite derivative by x"):
        fit.slopes("x", at={"x": 0})
