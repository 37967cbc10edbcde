"""Means, differences and tests with nested fixed factors.

The expected figures are those of R's emmeans, emtrends and joint_tests on the same rows, after lm.
"""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import plumbfit as pf


def simulate_nested():
    rng = np.random.default_rng(0)
    variety = np.repeat(["o1", "o2", "r1", "r2", "w1", "w2", "w3"], [7, 9, 8, 11, 6, 10, 9])
    data = pd.DataFrame({"variety": variety, "crop": [name[0] for name in variety]})
    data["plot"] = pd.Categorical([int(name[1]) for name in variety])
    data["trt"], data["x"] = np.resize(["a", "b"], 60), rng.normal(size=60).round(3)
    data["sub"] = np.where((np.arange(60) % 3 == 0) & (variety != "r2"), "u", "v")
    return data.assign(y=rng.normal(5 + (data.crop == "w")).round(3))


DATA = simulate_nested()
CROP_MEANS = [5.16842063, 5.14073295, 5.96304815]


def fit_terms(terms, method="reml"):
    return pf.Model(f"y ~ {terms}", DATA).fit(method)


def test_means_and_differences_match_emmeans(tmp_path):
    fit_terms("crop/variety + x").save(tmp_path / "fit.nc")
    fit = pf.load(tmp_path / "fit.nc")
    assert_allclose(fit.means("crop").loc["w"], [5.96659734, 0.218355239, 5.5284355, 6.40475918])
    assert_allclose(fit.means("variety").loc["r2"][:2], [5.22667365, 0.31799593])
    assert_allclose(fit.means().iloc[0, :2], [5.42348041, 0.139431953])
    assert_allclose(fit.differences("crop").loc["o - w"][:2], [-0.802667616, 0.352596868])
    assert_allclose(fit.means("crop", over=DATA), fit.means("crop"))
    within = fit.differences("variety", by="crop")
    assert [pair for pair, _ in within.index] == [
        "o1 - o2",
        "r1 - r2",
        "w1 - w2",
        "w1 - w3",
        "w2 - w3",
    ]


def test_crossed_factor_and_slope_match_emmeans():
    means = fit_terms("trt * (crop/variety)").means("trt")
    assert_allclose(means[["mean", "sd"]], [[5.51876481, 0.183353454], [5.34280833, 0.186547078]])
    slopes = fit_terms("x * (crop/variety)").slopes("x", by="crop")
    assert_allclose(slopes.loc["w"][:2], [-0.211817272, 0.263797832])


def test_label_that_is_reused_is_shown_with_its_outer_level():
    fit = fit_terms("crop/plot")
    assert_allclose(fit.means("crop")["mean"], CROP_MEANS)
    plots = fit.means("plot")["mean"]
    assert len(plots) == 7 and plots[2, "r"] == pytest.approx(5.23009091)


@pytest.mark.parametrize(
    ("terms", "term", "df", "p"),
    [
        ("crop/variety + x", "crop", 2, 0.0237445061),
        ("crop/variety + x", "crop:variety", 4, 0.5864683991),
        ("trt * (crop/variety)", "trt", 1, 0.5045058423),
        ("trt * (crop/variety)", "trt:crop", 2, 0.0070681431),
        ("trt * (crop/variety)", "trt:crop:variety", 4, 0.788202834),
        ("crop/variety/sub", "crop", 2, 0.0320574386),
        ("crop/variety/sub", "crop:variety", 4, 0.2551941815),
        ("crop/variety/sub", "crop:variety:sub", 6, 0.2307240146),
    ],
)
def test_f_test_matches_joint_tests(terms, term, df, p):
    assert_allclose(fit_terms(terms).test(term)[["df", "p"]], [df, p], rtol=1e-6)


@pytest.mark.parametrize("terms", ["crop + variety", "crop/variety"])
def test_bayesian_fit_detects_nesting(terms):
    means = fit_terms(terms, "exact").means("crop")
    assert (abs(means["mean"] - CROP_MEANS) < 0.01 * means["sd"]).all()


def test_combination_that_does_not_exist_is_refused():
    fit = fit_terms("crop/variety")
    with pytest.raises(ValueError, match="nested"):
        fit.means(at={"crop": "r", "variety": "w1"})
    with pytest.raises(ValueError, match="nested"):
        fit.differences("crop", by="variety")
