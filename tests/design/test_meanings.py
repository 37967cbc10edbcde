"""A formula means on its columns what it means in R, or is refused."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import plumbfit as pf


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.random(300), "z": rng.normal(size=300)})
    table["age"], table["flag"] = rng.integers(5, 90, 300), rng.random(300) < 0.4
    table["g"], table["c"] = np.arange(300) % 10, rng.choice(["a", "b"], 300)
    return table.assign(y=table.z * (2 + np.sin(6 * table.x)) + rng.normal(0, 0.2, 300))


def columns(terms, data):
    model = pf.Model(f"y ~ {terms}", data, alpha=1, beta=1)
    return pd.DataFrame(model.program.Phi, columns=model.spec.names)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("age > 18 & age < 65", "(age > 18) & (age < 65)"),
        ("flag & z > 0", "flag & (z > 0)"),
        ("age < 18 | age > 65 & c == 'a'", "(age < 18) | ((age > 65) & (c == 'a'))"),
        ("!z > 0 & flag", "~(z > 0) & flag"),
        ("~flag * x", "(1 - flag) * x"),
        ("18 < age < 65", "(age > 18) & (age < 65)"),
    ],
)
def test_logic_binds_more_loosely_than_comparison(data, written, meant):
    assert_allclose(columns(f"I({written})", data).iloc[:, 1], data.eval(meant), atol=1e-12)


@pytest.mark.parametrize("dtype", [bool, "boolean", object])
def test_a_logical_column_has_two_levels(data, dtype):
    yes, data = data.flag, data.astype({"flag": dtype})
    assert_allclose(columns("0 + flag", data).T, [~yes, yes])
    assert_allclose(columns("x:flag", data).iloc[:, 1:].T, [data.x * ~yes, data.x * yes])
    assert list(columns("flag * x", data)) == ["Intercept", "flag", "x", "flag:x"]
    assert list(columns("0 + I(z > 0)", data)) == ["I(z > 0)[False]", "I(z > 0)[True]"]
    assert "sd(flag[False]|g)" in repr(pf.Model("y ~ (0 + flag | g)", data))


@pytest.mark.parametrize("terms", ["x + flag", "ridge(x + flag)"])
def test_a_logical_column_that_is_always_true_keeps_a_finite_prior(data, terms):
    for n in range(40, 60):
        fits = [
            pf.Model(f"y ~ {terms}", data[:n].assign(flag=one)).fit("exact") for one in (True, 1.0)
        ]
        assert_allclose(*(fit.update(data[n:]).mean["x"] for fit in fits), atol=0.01)


def test_whole_numbers_can_multiply_a_smooth(data):
    fit = pf.Model("y ~ spline(x, 5, by=I(g))", data).fit("reml")
    assert list(fit.hyper)[2:] == ["sd(spline(x, 5, by=I(g)))"]


def test_a_logical_column_with_gaps_has_them_too(data, tmp_path):
    data["flag"] = data.flag.astype("boolean").mask(data.index == 3)
    data.to_csv(tmp_path / "t.csv", index=False)
    for source in (data, tmp_path / "t.csv"):
        with pytest.warns(UserWarning, match="dropped 1 row"):
            fit = pf.Model("y ~ 0 + flag", source, missing="drop").fit("reml")
        assert_allclose(fit.mean, data.groupby("flag").y.mean())
        assert_allclose(fit.predict({"flag": [0, 1]})["mean"], fit.mean)


@pytest.mark.parametrize(
    "terms",
    ["spline(x):z", "spline(x, by=z)", "z + spline(x, by=z)", "poly(x, 5):z", "z:powers(x, 5)"],
)
def test_a_basis_in_an_interaction_keeps_its_constant(data, terms, tmp_path):
    data.to_csv(tmp_path / "t.csv", index=False)
    for source in (data, tmp_path / "t.csv"):
        fit = pf.Model(f"y ~ {terms}", source).fit("reml")
        assert fit.hyper["sigma"] == pytest.approx(0.2, rel=0.1)


def test_unless_the_formula_takes_it_out(data):
    assert "z" not in columns("poly(x, 2):z - z", data)


@pytest.mark.parametrize(
    ("values", "period"),
    [
        (np.arange(1, 13), 12),
        ([1, 2, 3, 7, 11, 12], 12),
        (np.arange(48) / 2, 24),
        ([0, 1.3, 3], 4.5),
    ],
)
def test_the_default_period_keeps_the_ends_apart(data, values, period):
    model = pf.Model("y ~ fourier(t, 2)", data.assign(t=np.resize(values, 300)))
    assert model.design.terms.bases["fourier(t, 2)"].period == pytest.approx(period)
    assert f"fourier(t, 2) has the period {period}" in repr(model)


def test_center_and_scale_work_inside_arithmetic(data):
    centred, scaled = data.x - data.x.mean(), (data.x - data.x.mean()) / data.x.std()
    by_hand = data.assign(u=centred, s=scaled, t=(data.y - data.y.mean()) / data.y.std())
    by_hand["v"] = centred**2 - (centred**2).mean()
    for ours, plain in {
        "y ~ center(x) + I(center(x)**2)": "y ~ u + I(u**2)",
        "y ~ poly(scale(x), 2)": "y ~ poly(s, 2)",
        "y ~ exp(center(center(x)**2))": "y ~ exp(v)",
        "scale(y) ~ z + offset(scale(x))": "t ~ z + offset(s)",
    }.items():
        fit, expected = pf.Model(ours, data).fit("reml"), pf.Model(plain, by_hand).fit("reml")
        assert_allclose(fit.mean, expected.mean, atol=1e-12)
        assert_allclose(fit.predict(data[:3]), expected.predict(by_hand[:3]), atol=1e-12)


@pytest.mark.parametrize("method", ["exact", "reml"])
@pytest.mark.parametrize("terms", ["z", "z + (1 | g)"])
def test_an_offset_is_fitted_and_added_to_predictions(data, terms, method):
    fit = pf.Model(f"y ~ {terms} + offset(age)", data).fit(method)
    net = pf.Model(f"I(y - age) ~ {terms}", data).fit(method)
    assert_allclose(fit.mean, net.mean, rtol=1e-6)
    assert_allclose(fit.predict()["upper"], net.predict()["upper"] + data.age, atol=1e-4)
    assert_allclose(fit.draws(), net.draws() + data.age.to_numpy(), atol=1e-3)
    assert fit.loo().elpd == pytest.approx(net.loo().elpd)
    assert_allclose(fit.predict(terms="z"), net.predict(terms="z"), atol=1e-4)


def test_the_program_has_the_offset(data):
    from numpyro import handlers

    model = pf.Model("y ~ 0 + z + offset(age)", data)
    program = handlers.substitute(handlers.seed(model.program, 0), {"w": np.zeros(1)})
    assert_allclose(program(likelihood=False)[0], data.age)


@pytest.mark.parametrize("method", ["exact", "reml"])
def test_rows_of_weight_zero_count_for_nothing(data, method):
    data["w"] = np.where(data.x > 0.8, 0, 1 + data.g)
    data.loc[data.x.idxmax(), ["y", "c", "g"]] = np.nan, "odd", 99
    fit, without = (
        pf.Model("y ~ spline(x) + c + (1 | g)", rows, weights="w").fit(method)
        for rows in (data, data[data.w > 0])
    )
    assert_frame_equal(fit.summary(), without.summary())
    assert fit.loo().elpd == pytest.approx(without.loo().elpd)
    assert_frame_equal(fit.predict(), without.predict())
    Phi = data[["x", "z"]].to_numpy()
    matrix, kept = (
        pf.Model.from_matrix(Phi[rows], data.age[rows], weights=data.w[rows]).fit(method)
        for rows in (slice(None), data.w > 0)
    )
    assert_frame_equal(matrix.summary(), kept.summary())


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + y", "among its own terms"),
        ("log(y + 9) ~ spline(y)", "among its own terms"),
        ("age ~ x + (1 | age)", "among its own terms"),
        ("y ~ factor(g)", r"here it is C\(\)"),
        ("y ~ s(x)", r"here it is spline\(\)"),
        ("y ~ I(~z > 0)", "negates one side only"),
        ("y ~ spline(x, by=floor(age / 2))", r"by=I\(.*by=C\("),
        ("y ~ x:offset(z)", "can only be added"),
        ("y ~ day", r"dates as text; convert it, as with pd.to_datetime, or write C\(day\)"),
        ("y ~ month", "dates as text"),
        ("y ~ years", r"numbers as text.*C\(years\)"),
        ("y ~ price", "numbers as text"),
        ("y ~ . - day - month - years - price", r"column 'id'.*'\. - id'"),
    ],
)
def test_what_would_mislead_is_refused(data, formula, message):
    data["day"] = pd.date_range("2024-01-01", periods=60).repeat(5).strftime("%Y-%m-%d")
    data["month"] = pd.period_range("2020-01", periods=30, freq="M").repeat(10).astype(str)
    data["years"], data["price"] = data.age.astype(str), data.age.map("${:,}.50".format)
    with pytest.raises(ValueError, match=message):
        pf.Model(formula, data.assign(id=[f"p{i}" for i in range(300)]))


def test_a_change_score_and_a_few_codes_as_text_are_allowed(data):
    assert pf.Model("I(y - x) ~ x + g", data.astype({"g": str})).spec.names[2] == "g[T.1]"
