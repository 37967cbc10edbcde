"""After reml, draws have the Student-t distributions of the reported intervals."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import plumbfit as pf

pytestmark = pytest.mark.filterwarnings("ignore:each new level")

DRAWS = {"draws": 2500, "chains": 4}
MODELS = {
    "intercepts": ("y ~ x + (1 | g)", None),
    "slopes": ("y ~ x + (x | g)", None),
    "crossed": ("y ~ x + (1 | g) + (1 | time)", None),
    "no flat coefficient": ("y ~ 0 + (1 | g)", None),
    "spline": ("y ~ spline(x, 6)", None),
    "autoregressive": ("y ~ x + (1 | g)", "ar(time | g)"),
    "unequal sds": ("y ~ x + arm", "sd(arm)"),
}
NEW_ROWS = pd.DataFrame(
    {"x": [0.0, 4.0, 1.0], "g": [0, 1, 99], "time": [7, 2, 0], "arm": ["a", "b", "b"]}
)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    g, time, x = np.repeat(range(4), 6), np.tile(range(6), 4), rng.normal(size=24)
    y = 3 * rng.normal(size=4)[g] + (1 + rng.normal(size=4)[g]) * x + 2 * np.sin(2 * x)
    y += rng.normal(size=6)[time] + rng.normal(size=24)
    return pd.DataFrame({"y": y, "x": x, "g": g, "time": time, "arm": np.where(g, "a", "b")})


def assert_intervals_hold_95_percent(draws, lower, upper):
    """Each tail holds 2.5% of the draws, within 4.5 binomial standard errors."""
    draws = np.asarray(draws).reshape(-1, np.size(lower))
    tolerance = 4.5 * np.sqrt(0.025 * 0.975 / len(draws))
    np.testing.assert_allclose((draws < np.ravel(lower)).mean(axis=0), 0.025, atol=tolerance)
    np.testing.assert_allclose((draws > np.ravel(upper)).mean(axis=0), 0.025, atol=tolerance)


def test_intercept_draws_follow_the_t_distribution_of_group_means(data):
    draws = pf.Model("y ~ (1 | g)", data).fit("reml", **DRAWS).idata.posterior["w"].values
    means = data.groupby("g").y.mean()
    expected = stats.t(3, means.mean(), means.sem())
    assert stats.kstest(draws.ravel(), expected.cdf).pvalue > 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_draws_agree_with_intervals_before_and_after_saving(data, name, tmp_path):
    formula, noise = MODELS[name]
    original = pf.Model(formula, data, noise=noise).fit("reml", **DRAWS)
    original.save(tmp_path / "fit.npz")
    for fit in (original, pf.load(tmp_path / "fit.npz")):
        posterior = fit.to_idata(predictive=False).posterior
        if "w" in posterior:
            summary = fit.summary().loc[posterior["term"].values]
            assert_intervals_hold_95_percent(posterior["w"], summary.lower, summary.upper)
        if "| g" in formula:
            effects = fit.effects("g")
            assert_intervals_hold_95_percent(posterior["effects(g)"], effects.lower, effects.upper)
        for groups in (True, False):
            table = fit.predict(NEW_ROWS, groups=groups)
            observations = fit.draws(NEW_ROWS, kind="observation", groups=groups, seed=1)
            assert_intervals_hold_95_percent(observations, table.lower, table.upper)
            if groups or "w" in posterior:
                curves = fit.draws(NEW_ROWS, groups=groups)
                assert_intervals_hold_95_percent(curves, table.curve_lower, table.curve_upper)


def test_idata_row_draws_agree_with_predict(data):
    fit = pf.Model("y ~ x + arm", data, noise="sd(arm)").fit("reml", **DRAWS)
    table, idata = fit.predict(), fit.idata
    assert_intervals_hold_95_percent(idata["curve"]["mu"], table.curve_lower, table.curve_upper)
    assert_intervals_hold_95_percent(idata.posterior_predictive["y"], table.lower, table.upper)


def test_difference_of_draws_keeps_its_own_degrees_of_freedom(data):
    fit = pf.Model("y ~ x + (1 | g)", data).fit("reml", **DRAWS)
    rows = pd.DataFrame({"x": [0.5, -0.5], "g": 99})
    draws, contrast = fit.draws(rows), fit.contrast(rows[:1], rows[1:].set_axis([0]))
    assert_intervals_hold_95_percent(draws[:, 0] - draws[:, 1], contrast.lower, contrast.upper)
