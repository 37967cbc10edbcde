"""Means, differences, slopes, tests and R², against predictions averaged by hand."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import plumbfit as pf

SUMMARY = ["mean", "sd", "lower", "upper"]


def trial(n=160, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "arm": rng.choice(["a", "b", "c"], n, p=[0.5, 0.3, 0.2]),
            "month": np.arange(n) % 4 * 2,
            "id": np.arange(n) // 4,
            "x": rng.uniform(1, 4, n),
            "z": rng.normal(size=n),
            "old": rng.random(n) < 0.3,
            "treated": rng.integers(2, size=n),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(n), "D"),
        }
    )
    curve = 0.2 * np.sin(2 * data.x) + 0.05 * (data.arm == "b") * data.month + 0.1 * data.z
    return data.assign(y=np.exp(curve + rng.normal(0, 0.2, n)[data.id] + rng.normal(0, 0.2, n)))


DATA = trial()
FORMULAS = [
    "y ~ arm * C(month) + old * log(x)",
    "y ~ spline(x, by=arm) + poly(z, 2):old + offset(z / 10) + (1 | id)",
    "y ~ spline(x, z, k=4) + I(x * (arm == 'b')) + fourier(day, 1, period=30)",
    "y ~ 0 + arm + ridge(x * z + C(month)) + gaussian(x, 3)",
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_averages_over_rows_are_those_of_predictions(formula):
    fit = pf.Model(formula, DATA, hyper="evidence").fit("exact")

    def predicted(**columns):
        return fit.predict(DATA.assign(**columns), groups=False)["mean"].mean()

    means = fit.means("arm", over=DATA)
    assert_allclose(means["mean"], [predicted(arm=arm) for arm in "abc"], rtol=1e-10)
    slope = fit.slopes("x", by="arm", over=DATA).loc["b", "mean"]
    by_hand = (predicted(arm="b", x=DATA.x + 1e-5) - predicted(arm="b", x=DATA.x - 1e-5)) / 2e-5
    assert slope == pytest.approx(by_hand, rel=1e-6)

    columns = [fit.columns(DATA.assign(arm=arm)).mean() for arm in "ac"]
    change = columns[0] - columns[1]
    expected = [change @ fit.mean, np.sqrt(change @ fit.cov @ change)]
    assert_allclose(fit.differences("arm", over=DATA).loc["a - c"][:2], expected, atol=1e-10)


@pytest.mark.parametrize(
    ("method", "noise"),
    [
        ("ml", None),
        ("reml", "unstructured(month | id)"),
        ("exact", "ar(month | id)"),
        ("exact", "sd(arm)"),
        ("nuts", "student()"),
    ],
)
def test_every_method_and_noise_answers_and_a_loaded_fit_too(method, noise, tmp_path):
    fit = pf.Model("log(y) ~ arm * C(month) + log(x)", DATA, noise=noise).fit(method)
    fit.save(tmp_path / "fit.nc")
    loaded = pf.load(tmp_path / "fit.nc")
    rows = {"month": 4, "x": DATA.x.mean()}
    expected = fit.contrast(rows | {"arm": "a"}, rows | {"arm": "b"}).iloc[0]
    assert_allclose(fit.differences("arm", by="month").loc["a - b", 4], expected, atol=1e-9)

    assert_allclose(loaded.means("arm"), fit.means("arm"), rtol=1e-8)
    assert_allclose(*(f.slopes("x", scale="response") for f in (loaded, fit)), rtol=1e-6)
    assert_allclose(loaded.test("C(month):arm"), fit.test("arm:C(month)"), rtol=1e-6)
    assert fit.test("arm:C(month)")["df"] == 6
    data = DATA if "unstructured" in str(noise) else None
    assert_allclose(loaded.r2(data=data), fit.r2(), rtol=1e-6)
    least_squares = pf.Model(fit.model.formula, DATA).fit("reml").r2()["mean"]
    assert_allclose(fit.r2()["mean"], least_squares, atol=0.06)


def test_nothing_depends_on_the_coding():
    codings = ["arm", "C(arm, contr.treatment('c'))", "C(arm, contr.helmert)"]
    fits = [pf.Model(f"y ~ {arm} * old * x + (1 | id)", DATA).fit("reml") for arm in codings]
    for fit, arm in zip(fits, codings, strict=True):
        assert_allclose(fit.differences("old"), fits[0].differences("old"), rtol=1e-4)
        for own, first in ("old", "old"), (arm, "arm"), (f"{arm}:x", "arm:x"):
            assert fit.test(own)["statistic"] == pytest.approx(fits[0].test(first).iloc[0], 1e-4)


def test_labels():
    fit = pf.Model("log(y) ~ arm * C(month) + treated + x + day", DATA).fit("exact")
    table = fit.means("arm", by="C(month)", at={"x": [1, 2], "treated": 1})
    assert table.index.names == ["arm", "month", "x"] and len(table) == 24
    assert list(table) == SUMMARY
    assert list(fit.differences("arm").index) == ["a - b", "a - c", "b - c"]
    assert list(fit.differences("arm", at={"arm": ["c", "a"]}).index) == ["c - a"]
    assert list(fit.differences("treated", scale="response").index) == ["0 / 1"]
    days = fit.differences("day", at={"day": ["2024-02-01", "2024-01-01"]})
    assert days.loc["2024-02-01 - 2024-01-01", "mean"] == pytest.approx(31 * fit.mean["day"])
    assert fit.slopes("day").loc["day", "mean"] == pytest.approx(fit.mean["day"], rel=1e-6)
    assert_allclose(fit.means("month", at={"month": ["4"]}), fit.means("month").loc[[4]])


@pytest.mark.parametrize("target", ["log(y)", "sqrt(y)", "log1p(y)"])
def test_the_responses_scale_agrees_with_draws(target):
    fit = pf.Model(f"{target} ~ arm + x", DATA).fit("exact", draws=20_000)
    undo = {"log(y)": np.exp, "sqrt(y)": np.square, "log1p(y)": np.expm1}[target]
    a, b, moved = undo(fit.draws({"arm": ["a", "b", "a"], "x": [2, 2, 2 + 1e-6]})).T
    options = {"at": {"x": 2}, "scale": "response"}
    for table, draws in [
        (fit.means("arm", **options), a),
        (fit.differences("arm", **options), a / b if target == "log(y)" else a - b),
        (fit.slopes("x", by="arm", **options), (moved - a) / 1e-6),
    ]:
        expected = [draws.mean(), draws.std(), *np.quantile(draws, [0.025, 0.975])]
        mcse = np.array([1, 0.71, 2.7, 2.7]) * draws.std() / np.sqrt(len(draws))
        assert (abs(table[SUMMARY].iloc[0] - expected) < 4 * mcse).all()


def test_a_slope_ignores_jumps_and_holds_near_zero():
    data = DATA.assign(k=DATA.month, small=np.exp(6 * DATA.z) / 1e3, centred=DATA.x - DATA.x.mean())
    formula = "y ~ k + I(k > 0) + floor(k / 4) + log(small) + centred + I(centred^2)"
    fit = pf.Model(formula, data).fit("reml")
    assert fit.slopes("k", over=data)["mean"].item() == pytest.approx(fit.mean["k"], rel=1e-6)
    assert fit.slopes("centred")["mean"].item() == pytest.approx(fit.mean["centred"], rel=1e-6)
    expected = fit.mean["log(small)"] * (1 / data.small).mean()
    assert fit.slopes("small", over=data)["mean"].item() == pytest.approx(expected, rel=1e-6)


def test_an_update_holds_numbers_at_the_mean_of_all_its_rows():
    formula = "y ~ arm + log(x)"
    whole = pf.Model(formula, DATA).fit("reml").means("arm")
    assert_allclose(pf.Model(formula, DATA[:50]).fit("reml").update(DATA[50:]).means("arm"), whole)
    later = pf.Model(formula, DATA[:50]).prior().update(DATA[50:])
    assert_allclose(later.means(), later.means(at={"x": DATA.x[50:].mean()}))


@pytest.mark.parametrize("method", ["reml", "exact"])
def test_an_empty_cell_has_no_answer_and_the_others_do(method):
    data = DATA[(DATA.arm != "c") | (DATA.month != 6)]
    fit = pf.Model("y ~ arm * C(month) + x", data).fit(method)
    for question in fit.means, fit.differences:
        with pytest.raises(ValueError, match=r"no row has arm = c with C\(month\) = 6"):
            question("arm")
    assert len(fit.differences("arm", at={"month": [0, 2]})) == 6
    assert fit.slopes("x")["mean"].item() == pytest.approx(fit.mean["x"])
    assert fit.test("arm:C(month)")["df"] == 5


def test_a_prior_of_the_users_or_a_ridge_fills_an_empty_cell():
    data = DATA[(DATA.arm != "c") | (DATA.month != 6)]
    fit = pf.Model("y ~ arm + C(month) + ridge(arm:C(month))", data).fit("exact")
    assert fit.means("arm", by="month")["sd"].max() < data.y.std()


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda fit: fit.means("Arm"), "no predictor 'Arm'; it has arm, x, z"),
        (lambda fit: fit.means("id"), "names groups"),
        (lambda fit: fit.means("arm", by="arm"), "named twice"),
        (lambda fit: fit.means(at={"arm": "d"}), "arm: the level 'd' was not in the fitted"),
        (lambda fit: fit.means(at={"x": "high"}), "x must be numeric"),
        (lambda fit: fit.means(at={"x": [1, np.nan]}), "missing value"),
        (lambda fit: fit.means(at={"x": -1}), r"log\(x\) is not finite"),
        (lambda fit: fit.means(at={"x": range(1, 200), "z": range(200)}), "limit is 20,000"),
        (lambda fit: fit.means("arm", over=DATA[["x"]]), "'z'"),
        (lambda fit: fit.differences("x"), "two or more values"),
        (lambda fit: fit.slopes("arm"), "use differences"),
        (lambda fit: fit.slopes("z"), "collinear"),
        (lambda fit: fit.test("z"), "collinear"),
        (lambda fit: fit.test("x"), r"no term is named 'x'; there are Intercept, arm, log\(x\)"),
    ],
)
def test_a_question_without_an_answer_says_why(ask, message):
    data = DATA.assign(twice=2 * DATA.z)
    fit = pf.Model("y ~ arm + log(x) + z + twice + (1 | id)", data, hyper="evidence").fit("exact")
    with pytest.raises(ValueError, match=message):
        ask(fit)


@pytest.mark.parametrize("formula", ["y ~ C(month) + x", "y ~ C(month) + x + (1 | id)"])
def test_the_posterior_tail_is_that_of_draws(formula):
    fit = pf.Model(formula, DATA[:24]).fit("exact", draws=20_000)
    w = fit.idata.posterior["w"].to_numpy().reshape(-1, 5)[:, 1:4]
    mean, precision = fit.mean.to_numpy()[1:4], np.linalg.inv(fit.cov.to_numpy()[1:4, 1:4])
    distance = mean @ precision @ mean
    beyond = np.mean(np.sum((w - mean) @ precision * (w - mean), axis=1) > distance)
    found = fit.test("C(month)")
    assert found["statistic"] == pytest.approx(distance, rel=1e-3) and found["df"] == 3
    assert abs(found["p"] - beyond) < 4 * np.sqrt(beyond * (1 - beyond) / len(w))


@pytest.mark.study
def test_a_splines_test_holds_its_size_and_finds_a_faint_curve():
    rng = np.random.default_rng(0)
    x = rng.random(100)

    def p(signal):
        data = {"x": x, "y": signal * np.sin(2 * np.pi * x) + rng.normal(size=100)}
        return pf.Model("y ~ spline(x)", data).fit("reml").test("spline(x)")["p"]

    assert stats.binomtest(sum(p(0) < 0.05 for _ in range(100)), 100, 0.05).pvalue > 0.001
    # On such data mgcv 1.8 rejects in 86% of fits.
    assert stats.binomtest(sum(p(0.6) < 0.05 for _ in range(40)), 40, 0.86).pvalue > 0.001


def test_r2_is_the_share_of_simulated_variance():
    fit = pf.Model("log(y) ~ x + z + (1 | id)", DATA).fit("reml")
    rng, hyper = np.random.default_rng(0), fit.hyper
    curve = fit.predict(DATA, groups=False)["mean"].to_numpy()
    own = curve + rng.normal(0, hyper["sd(Intercept|id)"], (20_000, len(DATA)))
    y = np.exp(own + rng.normal(0, hyper["sigma"], own.shape))
    expected = np.exp(own + hyper["sigma"] ** 2 / 2).var(), y.mean(axis=0).var()
    assert_allclose(fit.r2(scale="response")["mean"], np.divide(expected, y.var()), atol=0.003)

    bayesian = pf.Model("log(y) ~ x + z + (1 | id)", DATA).fit("exact").r2()
    assert list(bayesian.index) == ["conditional", "marginal"]
    assert_allclose(bayesian[["mean", "sd"]], fit.r2()[["mean", "sd"]], atol=0.02)
    tuned = pf.Model("log(y) ~ x + z + (1 | id)", DATA, hyper="evidence").fit("exact").r2()
    assert_allclose(tuned["sd"], bayesian["sd"], rtol=0.15)


def test_r2_of_a_matrix_and_with_weights_is_lms():
    Phi, weight = np.column_stack([np.ones(160), DATA.x, DATA.z]), DATA.x.to_numpy()
    fit = pf.Model.from_matrix(Phi, DATA.y, weights=weight).fit("ml")
    left = weight @ (DATA.y - Phi @ fit.mean) ** 2
    total = weight @ (DATA.y - np.average(DATA.y, weights=weight)) ** 2
    assert fit.r2()["mean"].item() == pytest.approx(1 - left / total)


def test_columns_are_the_designs_with_a_gap_for_an_incomplete_row():
    fit = pf.Model("y ~ arm * x + powers(z, 2) + (1 | id)", DATA, missing="drop").fit("reml")
    columns = fit.columns({"arm": ["b", "a"], "x": [2.0, np.nan], "z": [3.0, 1.0]})
    assert list(columns) == list(fit.mean.index) and columns.iloc[1].isna().all()
    assert_allclose(columns.iloc[0], [1, 1, 0, 2, 3, 9, 2, 0], atol=1e-12)


def test_an_average_over_many_rows_holds_few_numbers_for_each():
    fit = pf.Model("y ~ arm * spline(x) + z", DATA, hyper="evidence").fit("exact")
    many = trial(200_000)[["x", "z"]]
    tracemalloc.start()
    fit.differences("arm", over=many)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 30 * 8 * len(many)
