"""Small inputs for faults that users of other tools have reported."""

import subprocess
import sys
import tracemalloc

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import plumbfit as pf

UNIT = {"alpha": 1.0, "beta": 1.0}
FLAT = {"priors": {"Intercept": "flat"}, **UNIT}


def run(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout


def test_predictive_sd_counts_the_intercept():
    fit = pf.Model("y ~ x", {"x": [99, 100, 101], "y": [1, 2, 3]}, **FLAT).fit("exact")
    assert fit.mean["x"] == pytest.approx(2 / 3)
    assert_allclose(fit.predict({"x": [100, 0]}).sd, [1.15470, 57.7466], rtol=1e-5)


def test_evidence_constants():
    fit = pf.Model.from_matrix([[1], [2]], [1, 3], alpha=2, beta=4).fit("exact")
    assert fit.log_evidence == pytest.approx(-3.8323485, abs=1e-7)


def test_units_of_the_target():
    y, results = np.array([1.1, 1.9, 3.2, 3.8, 5.1, 5.9]), []
    for c in (1, 1e6, 1e-6):
        fit = pf.Model("y ~ x", {"x": np.arange(1, 7), "y": c * y}, hyper="evidence").fit("exact")
        results.append(fit.summary().loc["x", ["mean", "sd"]].to_numpy() / c)
    assert_allclose(results, [results[0]] * 3, rtol=1e-7)


def test_constant_target():
    data = {"y": [7, 7, 7, 7]}
    for fit in (
        pf.Model("y ~ 1", data, beta="evidence").fit("exact"),
        pf.Model("y ~ 1", data).fit("reml"),
    ):
        assert fit.mean.iloc[0] == pytest.approx(7)
        assert "fitted exactly" in repr(fit)
        assert not fit.summary().loc["Intercept"].isna().any()
    for method in ("exact", "nuts"):
        with pytest.raises(ValueError, match="constant, or fitted exactly"):
            pf.Model("y ~ 1", data).fit(method)


def test_weights():
    fit = pf.Model.from_matrix([[1], [1]], [0, 10], weights=[3, 1], **UNIT).fit("exact")
    assert (fit.mean.iloc[0], fit.cov.iloc[0, 0]) == pytest.approx((2, 0.2))


def test_collinear_columns():
    model = pf.Model("y ~ 0 + a + b", {"a": [1, 2], "b": [1, 2], "y": [1, 2]}, **UNIT)
    assert_allclose(model.fit("exact").mean, [5 / 11] * 2)
    assert_allclose(model.fit("exact").cov, np.array([[6, -5], [-5, 6]]) / 11)
    with pytest.raises(ValueError, match="columns a, b are collinear"):
        model.fit("ml")


def test_float64_in_a_fresh_process_that_keeps_its_own_setting():
    code = """
import jax, plumbfit as pf
data = {"x": [-1, 0, 1], "y": [1e8 + 1, 1e8 + 2, 1e8 + 3]}
fit = pf.Model("y ~ x", data, alpha=1, beta=1, priors={"Intercept": "flat"}).fit()
print(*fit.summary().loc["x", ["mean", "mcse_mean"]], fit.verdict.status, jax.config.jax_enable_x64)
"""
    mean, error, *rest = run(code).split()
    assert abs(float(mean) - 2 / 3) < 4 * float(error) < 0.05
    assert rest == ["pass", "False"]


def test_fits_without_sampling_never_import_jax():
    code = """
import sys, plumbfit as pf
assert "numpy" not in sys.modules
data = pf.datasets.sine(40).assign(g=[0, 1, 2, 3] * 10)
for options in ({}, {"hyper": "evidence"}, {"alpha": 1, "beta": 2}):
    for method in ("exact", "ml", "reml"):
        fit = pf.Model("t ~ spline(x) + (1 | g)", data, **options).fit(method)
        repr(fit), fit.predict(data), fit.draws(data)
print("jax" in sys.modules)
"""
    assert run(code).strip() == "False"


@pytest.mark.parametrize("term", ["I(x**3)", "I(x^3)", "I(x * x * x)"])
def test_integers_do_not_overflow(term):
    x = np.array([2000, 2001, 2002], np.int32)
    fit = pf.Model(f"y ~ 0 + {term}", {"x": x, "y": x.astype(float) ** 3}).fit("ml")
    assert fit.predict({"x": x[:1]})["mean"].item() == pytest.approx(8e9)
    assert fit.mean.item() == pytest.approx(1)


def test_column_shaped_target():
    column = np.array([[1], [2], [3]])
    assert pf.Model.from_matrix(column, column, **UNIT).fit("exact").mean.item() == pytest.approx(
        14 / 15
    )


@pytest.mark.parametrize(
    "term",
    [
        "powers(x, 3)",
        "poly(x, 3)",
        "gaussian(x, 4)",
        "sigmoid(x, 4)",
        "spline(x)",
        "fourier(x, 2)",
        "scale(x)",
    ],
)
def test_bases_are_not_relearnt(term):
    x = np.arange(10)
    fit = pf.Model(f"y ~ 0 + {term}", {"x": x, "y": x**2}, **UNIT).fit("exact")
    assert_allclose(fit.predict({"x": [3]}).iloc[0], fit.predict({"x": x}).iloc[3], rtol=1e-10)


def test_spline_goes_on_straight_with_a_growing_sd():
    x = np.arange(11)
    data = {"x": x, "y": 2 * x + 0.01 * np.random.default_rng(0).normal(size=11)}
    predicted = pf.Model("y ~ spline(x)", data).fit("exact").predict({"x": [10, 30, 50]})
    assert predicted["mean"][2] == pytest.approx(100, abs=1)
    assert np.diff(predicted["mean"], 2).item() == pytest.approx(0, abs=1e-7)
    assert np.diff(predicted.curve_sd, 2).item() > 0 < np.diff(predicted.curve_sd)[0]


def test_unseen_category():
    fit = pf.Model("y ~ colour", {"colour": ["red", "blue"], "y": [1, 2]}, **UNIT).fit("exact")
    with pytest.raises(ValueError, match=r"colour.*'green'"):
        fit.predict({"colour": ["green"]})


def test_one_nan():
    data = pd.DataFrame({"x": [0, 1, np.nan, 3, 4], "y": [0, 1, 2, 3, 4]}, index=list("abcde"))
    with pytest.raises(ValueError, match=r"'x' is missing.* row c"):
        pf.Model("y ~ gaussian(x, 3)", data, **UNIT)
    with pytest.warns(UserWarning, match="dropped 1 row"):
        fit = pf.Model("y ~ gaussian(x, 3)", data, missing="drop", **UNIT).fit("exact")
    clean = pf.Model("y ~ gaussian(x, 3)", data.dropna(), **UNIT).fit("exact")
    pd.testing.assert_frame_equal(
        fit.predict(data), clean.predict(data.dropna()).reindex(data.index)
    )


def test_misspelt_prior():
    with pytest.raises(ValueError, match=r"'dsoe'.*dose.*sigma"):
        pf.Model(
            "y ~ dose", {"dose": [1, 2, 3], "y": [1, 2, 4]}, priors={"dsoe": dist.Normal(0, 1)}
        )


@pytest.mark.parametrize("form", ["plain", "whitened", "collapsed"])
def test_prior_mean_survives_every_form(form):
    beta = dist.Uniform(0.9999, 1.0001) if form == "collapsed" else 1
    fit = pf.Model("y ~ 1", {"y": [7]}, beta=beta, priors={"Intercept": dist.Normal(5, 1)}).fit(
        form=form
    )
    row = fit.summary().loc["Intercept"]
    assert abs(row["mean"] - 6) < 4 * row.mcse_mean < 0.1


def test_seen_and_new_groups():
    data = {"g": list("aabb"), "y": [2, 2, -2, -2]}
    fit = pf.Model("y ~ 0 + (1 | g)", data, beta=1, priors={"sd(Intercept|g)": 1}).fit("exact")
    new = {"g": list("accd")}
    with pytest.warns(UserWarning, match="fresh draw"):
        predicted, draws, again = (
            fit.predict(new),
            fit.draws(new, kind="observation"),
            fit.draws(new, kind="observation"),
        )
    assert_allclose(predicted["mean"], [4 / 3, 0, 0, 0])
    assert_allclose(predicted.sd**2, [4 / 3, 2, 2, 2])
    assert_allclose(
        np.cov(draws.T[1:]), [[2, 1, 0], [1, 2, 0], [0, 0, 2]], atol=4.5 * np.sqrt(8 / 4000)
    )
    assert (draws == again).all()


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_many_groups_stay_sparse():
    rng = np.random.default_rng(0)
    g = np.arange(100_000) // 2
    data = {"g": g, "y": rng.normal(size=50_000)[g] + rng.normal(size=100_000)}
    effects, peak = peak_bytes(lambda: pf.Model("y ~ (1 | g)", data).fit("exact").effects("g"))
    assert len(effects) == 50_000
    assert peak < 3e8


def test_loo_holds_no_array_of_draws_by_rows():
    rng = np.random.default_rng(0)
    fit = pf.Model("y ~ x", {"x": rng.normal(size=200_000), "y": rng.normal(size=200_000)}).fit()
    loo, peak = peak_bytes(fit.loo)
    assert loo.p == pytest.approx(3, abs=0.3)
    assert peak < 5e8


def test_the_few_points_that_stand_for_the_draws_keep_their_variance():
    rng = np.random.default_rng(0)
    model = pf.Model("y ~ x", {"x": rng.normal(size=20_000), "y": rng.normal(size=20_000)})
    for seed in range(4):
        posterior = model.fit(seed=seed).posterior
        drawn, nodes = (
            np.log(points.theta[:, 0]) for points in (posterior.points, posterior.nodes)
        )
        variance = posterior.nodes.weight @ (nodes - drawn.mean()) ** 2
        assert variance == pytest.approx(drawn.var(), rel=1e-3)
