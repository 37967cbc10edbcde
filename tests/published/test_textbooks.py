"""Worked examples of Bishop, and of Rogers and Girolami."""

import numpy as np
import pytest
from figures import read_figures, rounding
from numpy.testing import assert_allclose

import plumbfit as pf

pytestmark = pytest.mark.study


def polynomial(order, rows):
    return pf.Model(f"time ~ powers(x, {order})", rows).fit("ml")


@pytest.fixture
def olympics(shared_table):
    """The men's 100 m, with x counting Olympiads from the first."""
    data = shared_table("textbook/olympic_men_100m")
    return data.assign(x=(data.year - 1896) / 4)


def test_bishop_table_1_1(shared_table):
    data = shared_table("textbook/bishop_curvefitting")
    for order, weights in read_figures("textbooks")["bishop_table_1_1"].items():
        formula = "t ~ 1" if order == "0" else f"t ~ powers(x, {order})"
        fit = pf.Model(formula, data).fit("ml")
        # The data are rounded to six places, and the table to two.
        assert_allclose(fit.mean, np.array(weights, float), rtol=2e-5, atol=0.005)


def test_olympic_100m(olympics):
    published = read_figures("textbooks")["olympic_100m"]
    line = pf.Model("time ~ year", olympics).fit("ml")
    prior = {"w": (np.zeros(2), np.diag([100, 5]))}
    bayes = pf.Model("time ~ x", olympics[:25], priors=prior, beta=0.5).fit("exact")
    upper = np.triu_indices(2)
    ours = {
        "w_linear": line.mean,
        "w_linear_long": line.mean,
        "sigma2_ml": [line.hyper["sigma"] ** 2],
        "cov_w": line.cov.to_numpy()[upper],
        "predictions": line.predict({"year": [2012, 2016]})["mean"],
        "rss_order_1": [len(olympics) * line.hyper["sigma"] ** 2],
        "posterior_mean": bayes.mean,
        "posterior_cov": bayes.cov.to_numpy()[upper],
    }
    for name, values in ours.items():
        for value, text in zip(values, published[name], strict=True):
            assert abs(value - float(text)) <= rounding(text), name

    # These three are ill-conditioned, and the published figures are wrong in their last places.
    quadratic = pf.Model("time ~ powers(year, 2)", olympics).fit("ml")
    assert_allclose(quadratic.mean, np.array(published["w_quadratic"], float), rtol=1e-8)

    rss = len(olympics) * polynomial(8, olympics).hyper["sigma"] ** 2
    assert rss == pytest.approx(float(published["rss_order_8"][0]), abs=1e-3)

    early = olympics[olympics.year < 1980]
    late = olympics[olympics.year >= 1980]
    forecasts = [polynomial(order, early).predict(late)["mean"] for order in (1, 4, 8)]
    errors = [np.mean((forecast - late.time) ** 2) for forecast in forecasts]
    assert_allclose(errors, np.array(published["validation_mse"], float), rtol=1e-4)


def test_default_priors_leave_a_quadratic_in_the_year_alone(olympics):
    model = pf.Model("time ~ year + I(year**2)", olympics)
    fit = model.fit("exact")
    assert (abs(fit.mean - model.fit("ml").mean) < 0.1 * np.sqrt(np.diag(fit.cov))).all()
