"""`scale="response"` inverts any monotone transformation of one column."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import plumbfit as pf


def simulate_proportions():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"arm": ["a", "b"] * 20, "x": rng.uniform(-1, 1, 40), "g": range(40)})
    data["g"] //= 4
    noise = rng.normal(0, 0.1, 10)[data.g] + rng.normal(0, 0.1, 40)
    return data.assign(y=expit(0.3 * data.x + 0.2 * (data.arm == "b") + noise))


DATA = simulate_proportions()
INVERSES = {
    "I(1 / y)": lambda t: 1 / t,
    "I(-1 / sqrt(y))": lambda t: t**-2,
    "scale(y)": lambda t: DATA.y.mean() + DATA.y.std() * t,
    "I(3 - y / 10)": lambda t: 30 - 10 * t,
    "log(2 * y)": lambda t: np.exp(t) / 2,
    "I(-log10(y))": lambda t: 10**-t,
    "log1p(-y)": lambda t: -np.expm1(t),
    "log(y / (1 - y))": expit,
    "I((y - 1) ^ 2)": lambda t: 1 - np.sqrt(np.maximum(t, 0)),
    "log(y + sqrt(y ^ 2 + 1))": np.sinh,
}


def assert_matches_draws(summary, draws):
    expected = [draws.mean(), draws.std(), *np.quantile(draws, [0.025, 0.975])]
    # Both sides may be estimated from draws, hence the factor √2.
    mcse = np.array([1, 0.71, 2.7, 2.7]) * draws.std() * np.sqrt(2 / len(draws))
    assert (abs(summary[["mean", "sd", "lower", "upper"]] - expected) < 4 * mcse).all()


@pytest.mark.parametrize("target", INVERSES)
def test_answers_match_transformed_draws(target):
    invert, fit = INVERSES[target], pf.Model(f"{target} ~ arm + x", DATA).fit("exact")
    rows = pd.DataFrame({"arm": ["a", "b", "a"], "x": [0, 0, 1e-6]})
    a, b, shifted = invert(fit.draws(rows)).T
    options = {"at": {"x": 0}, "scale": "response"}
    assert_matches_draws(fit.means("arm", **options).loc["a"], a)
    assert_matches_draws(fit.slopes("x", by="arm", **options).loc["a"], (shifted - a) / 1e-6)
    difference = fit.differences("arm", **options).iloc[0]
    is_ratio = target in ("log(2 * y)", "I(-log10(y))")
    assert difference.name == ("a / b" if is_ratio else "a - b")
    assert_matches_draws(difference, a / b if is_ratio else a - b)
    assert difference["prob_above_zero"] < 0.01


@pytest.mark.parametrize("target", ["I(1 / y)", "I((y - 1) ^ 2)", "scale(y)"])
def test_estimates_are_inverted_exactly_without_the_rows(target, tmp_path):
    pf.Model(f"{target} ~ arm", DATA).fit("reml").save(tmp_path / "fit.nc")
    fit = pf.load(tmp_path / "fit.nc")
    expected = INVERSES[target](fit.means("arm"))
    actual = fit.means("arm", scale="response")
    assert_allclose(actual["mean"], expected["mean"], rtol=1e-10)
    assert_allclose(actual[["lower", "upper"]], np.sort(expected[["lower", "upper"]]), rtol=1e-10)
    [line] = fit.plot("means", scale="response").axes[0].lines
    assert_allclose(line.get_ydata(), actual["mean"])


@pytest.mark.parametrize("target", ["log(y / (1 - y))", "I(-log10(y))", "I(1 / y)"])
def test_r2_is_the_fraction_of_simulated_variance(target):
    fit = pf.Model(f"{target} ~ x + (1 | g)", DATA).fit("reml", draws=100)
    rng, invert = np.random.default_rng(0), INVERSES[target]
    curve = fit.predict(DATA, groups=False)["mean"].to_numpy()
    own = curve + rng.normal(0, fit.hyper["sd(Intercept|g)"], (10_000, len(DATA)))
    first, second = invert(own + rng.normal(0, fit.hyper["sigma"], (2, *own.shape)))
    expected = np.corrcoef(first.ravel(), second.ravel())[0, 1], first.mean(0).var() / first.var()
    assert_allclose(fit.r2(scale="response")["mean"], expected, atol=0.004)


def test_r2_holds_an_offset_at_its_mean_on_both_scales():
    rng = np.random.default_rng(0)
    size, x = rng.uniform(90, 110, 200), rng.normal(size=200)
    data = {"size": size, "x": x, "y": size * np.exp(0.01 * x + rng.normal(0, 0.01, 200))}
    fit = pf.Model("log(y) ~ x + offset(log(size))", data).fit("reml")
    assert fit.r2(scale="response")["mean"].item() == pytest.approx(
        fit.r2()["mean"].item(), abs=0.01
    )


def test_r2_without_an_intercept_is_a_fraction_of_variance_about_the_mean():
    fit = pf.Model("y ~ 0 + g", DATA).fit("reml")
    curve = fit.predict()["mean"]
    explained = np.sum((curve - curve.mean()) ** 2)
    expected = explained / (explained + np.sum((DATA.y - curve) ** 2))
    assert fit.r2()["mean"].item() == pytest.approx(expected)


def test_moments_are_nan_where_the_target_reaches_a_pole():
    fit = pf.Model("I(1 / y) ~ x", DATA).fit("exact")
    with pytest.warns(UserWarning, match="response is infinite"):
        table = fit.means(at={"x": [0, -fit.mean["Intercept"] / fit.mean["x"]]}, scale="response")
    assert np.isfinite(table.iloc[0]).all()
    assert np.isnan(table["mean"].iloc[1]) and table["upper"].iloc[1] == np.inf


@pytest.mark.parametrize("target", ["I((y - 0.5) ^ 2)", "floor(10 * y)", "I(y / (x + 2))"])
def test_target_without_an_inverse_is_refused(target):
    with pytest.raises(ValueError, match=r"not strictly monotone|function of one column"):
        pf.Model(f"{target} ~ arm", DATA).fit("reml").means("arm", scale="response")


def test_comparison_includes_the_jacobian_of_each_target():
    fits = {t: pf.Model(f"{t} ~ x", DATA).fit("ml") for t in ("y", "scale(y)", "I(1 / y)")}
    totals = pf.compare(fits)["log_likelihood"]
    assert totals["scale(y)"] == pytest.approx(totals["y"])
    expected = fits["I(1 / y)"].log_likelihood - 2 * np.log(DATA.y).sum()
    assert totals["I(1 / y)"] == pytest.approx(expected)


@pytest.mark.parametrize("target", ["I(1 / y)", "scale(y)", "log(y / (1 - y))"])
def test_predictions_match_transformed_observations(target):
    fit = pf.Model(f"{target} ~ x", DATA).fit("exact")
    observations = INVERSES[target](fit.draws({"x": [0.5]}, kind="observation"))
    assert_matches_draws(fit.predict({"x": [0.5]}, scale="response").iloc[0], observations)


def test_validation_score_is_invariant_to_a_linear_target():
    validations = {
        t: pf.Model(f"{t} ~ x", DATA).validate(2, method="reml") for t in ("y", "scale(y)")
    }
    assert_allclose(pf.compare(validations)["elpd_diff"], 0, atol=1e-8)
