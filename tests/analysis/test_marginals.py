"""Predictions and contrasts at rows whose posteriors are identical."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import plumbfit as pf

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RNG.uniform(size=60), "g": np.arange(60) % 6})
DATA["y"] = DATA.x + DATA.g % 3 + RNG.normal(size=60)


@pytest.fixture(scope="module")
def student_fit():
    return pf.Model("y ~ x + (1 | g)", DATA, noise="student()").fit(draws=500, chains=2)


def test_identical_new_groups_get_one_prediction(student_fit):
    new = pd.DataFrame({"x": 0.5, "g": np.arange(100, 130)})
    with pytest.warns(UserWarning, match="new level"):
        table, single = student_fit.predict(new), student_fit.predict(new[:1])
        draws = student_fit.draws(new)
    assert_allclose(table, np.tile(single, (30, 1)), rtol=1e-12)
    # Each draw's 30 groups share θ, so the standard error is that of the draws' own fractions.
    below = (draws < table.curve_lower[0]).mean(axis=1)
    mcse = np.sqrt((below.var() + 0.025 * 0.975) / len(draws))
    assert below.mean() == pytest.approx(0.025, abs=4 * mcse)


@pytest.mark.parametrize("method", ["exact", "ml", "reml", "nuts"])
def test_contrast_of_identical_rows_is_not_above_zero(method, student_fit):
    fit = student_fit
    if method != "nuts":
        fit = pf.Model("y ~ spline(x) + poly(g, 2)", DATA).fit(method)
    assert (fit.contrast(DATA, DATA) == 0).all(axis=None)
    for row in range(5):
        assert (fit.contrast(DATA, DATA[row : row + 1]).iloc[row] == 0).all()


def test_decreasing_target_swaps_the_interval_on_the_response_scale():
    fit = pf.Model("I(1 / y) ~ x", DATA.assign(y=DATA.y + 20)).fit("reml")
    target, response = fit.predict(DATA[:3]), fit.predict(DATA[:3], scale="response")
    assert_allclose(response[["lower", "upper"]], 1 / target[["upper", "lower"]])
    band = fit.plot("curve", scale="response").axes[0].collections[0].get_paths()[0].vertices
    assert band[:, 1].min() < response.lower.min() < response.upper.max() < band[:, 1].max()
