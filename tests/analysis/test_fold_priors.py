"""A user's prior has the same meaning in every validation fold as in the whole model."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import plumbfit as pf

X = np.arange(40.0)
RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"x": X, "z": RNG.normal(size=40) + X / 9, "block": X // 10, "g": X % 4})
DATA = DATA.assign(
    y=2 * X + RNG.normal(size=40),
    cx=X - X.mean(),
    sx=(X - X.mean()) / DATA.x.std(),
    cz=DATA.z - DATA.z.mean(),
)
DATA["sy"] = (DATA.y - DATA.y.mean()) / DATA.y.std()
DATA[["p1", "p2"]] = pf.basis("poly", X, 2)(X)
NARROW = "Normal(39, 0.5)"
VAGUE = "Normal(0, 100)"


def validate(formula, priors, data=DATA, **options):
    model = pf.Model(formula, data, priors={"sigma": 1.0} | priors, **options)
    return model.validate(4, group="block").predictions


@pytest.mark.parametrize(
    ("learnt", "precomputed"),
    [
        (("y ~ center(x)", {"Intercept": NARROW}), ("y ~ cx", {"Intercept": NARROW})),
        (("y ~ scale(x)", {"scale(x)": "Normal(20, 0.1)"}), ("y ~ sx", {"sx": "Normal(20, 0.1)"})),
        (("y ~ x * center(z)", {"x": "Normal(1, 0.01)"}), ("y ~ x * cz", {"x": "Normal(1, 0.01)"})),
        (("y ~ poly(x, 2)", {"w": VAGUE}), ("y ~ p1 + p2", {"w": VAGUE})),
        (
            ("y ~ x + I(center(x) ** 2)", {"x": "Normal(1, 0.01)"}),
            ("y ~ x + I(cx ** 2)", {"x": "Normal(1, 0.01)"}),
        ),
        (
            ("y ~ (0 + scale(x) | g)", {"sd(scale(x)|g)": 0.3}),
            ("y ~ (0 + sx | g)", {"sd(sx|g)": 0.3}),
        ),
        (
            ("y ~ ridge(x)", {"sd(ridge(x))": 0.2, "Intercept": VAGUE}),
            ("y ~ x", {"x": f"Normal(0, {0.2 / X.std()})", "Intercept": VAGUE}),
        ),
        (("scale(y) ~ x", {"x": "Normal(0.08, 0.001)"}), ("sy ~ x", {"x": "Normal(0.08, 0.001)"})),
    ],
    ids=["center", "scale", "interaction", "poly", "inner center", "group sd", "ridge", "scale(y)"],
)
def test_prior_equals_the_prior_on_precomputed_columns(learnt, precomputed):
    assert_allclose(validate(*learnt), validate(*precomputed), rtol=1e-6)


def test_noise_sd_prior_keeps_its_centre():
    actual = validate("y ~ x", {"log_sd(center(x))": 0.05}, noise="sd(center(x))")
    assert_allclose(actual, validate("y ~ x", {"log_sd(cx)": 0.05}, noise="sd(cx)"), rtol=1e-6)


def test_fold_keeps_a_guessed_period_unless_it_forecasts():
    data = DATA.assign(month=3 + DATA.x % 8)
    guessed, stated = (
        pf.Model(f"y ~ fourier(month, 1{period})", data, noise=f"sd(fourier(month, 1{period}))")
        for period in ("", ", period=8")
    )
    actual, expected = (m.validate(2, group="month", method="reml") for m in (guessed, stated))
    assert_allclose(actual.predictions, expected.predictions)
    with pytest.raises(ValueError, match="period="):
        pf.Model("y ~ fourier(month, 1)", data).validate(1, forward="month", method="reml")


def test_fold_keeps_the_time_step_of_the_whole_model():
    data = pd.DataFrame({"time": [*range(0, 40, 2), 39, 40], "y": DATA.y[:22] % 2})
    priors = {"sigma": 1.0, "rho": 0.5, "Intercept": "Normal(0, 1e-9)"}
    model = pf.Model("y ~ 1", data, noise="ar(time)", priors=priors)
    predictions = model.validate(1, forward="time", horizon=2).predictions
    assert_allclose(predictions["mean"], data.y[19] * np.array([0.5, 0.25]), atol=1e-7)


@pytest.mark.parametrize(
    ("formula", "priors"),
    [
        ("y ~ center(x) + spline(z)", {"Intercept": NARROW, "sd(spline(z))": 1.0}),
        ("y ~ I(center(x) ** 2) + center(x)", {"Intercept": NARROW}),
    ],
)
def test_held_out_responses_do_not_inform_their_fold(formula, priors):
    held_out = DATA.block == 0
    changed = DATA.assign(y=DATA.y + held_out * 50 * np.sin(9 * DATA.z))
    actual, expected = (validate(formula, priors, data)[held_out] for data in (changed, DATA))
    assert_allclose(actual[["mean", "sd"]], expected[["mean", "sd"]], rtol=1e-9)


def test_scaled_response_is_learnt_in_each_fold_unless_a_prior_has_its_units():
    held_out = DATA.block == 0
    changed = DATA.assign(y=DATA.y + held_out * 50)
    actual, expected = (
        pf.Model("scale(y) ~ x", data).validate(4, group="block") for data in (changed, DATA)
    )
    assert_allclose(actual.predictions["mean"][held_out], expected.predictions["mean"][held_out])
    assert not actual.notes
    [note] = pf.Model("scale(y) ~ x", DATA, priors={"sigma": 0.1}).validate(4).notes
    assert "scale(y)" in note and "held-out" in note
