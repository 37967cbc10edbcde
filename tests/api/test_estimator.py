import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import BayesianRidge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import parametrize_with_checks

from plumbfit import Model, Regressor

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3))
y = X @ [1, -2, 0] + rng.normal(0, 0.5, 60)


@parametrize_with_checks(
    [Regressor(), Regressor(1.0, 4.0, fit_intercept=False), Regressor(formula=".")]
)
def test_scikit_learn_accepts_it(estimator, check):
    check(estimator)


def test_it_agrees_with_bayesian_ridge():
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    theirs = BayesianRidge(fit_intercept=False, tol=1e-12, **flat).fit(X, y)
    ours = Regressor(fit_intercept=False).fit(X, y)
    assert_allclose(
        [ours.hyper_["alpha"], ours.hyper_["beta"]], [theirs.lambda_, theirs.alpha_], rtol=1e-4
    )
    assert_allclose(ours.predict(X, return_std=True), theirs.predict(X, True), rtol=1e-4)


def test_the_sd_counts_the_intercept_which_is_not_shrunk():
    fitted = Regressor(1, 1).fit([[99], [100], [101]], [1e8 + 1, 1e8 + 2, 1e8 + 3])
    mean, sd = fitted.predict([[100], [0]], return_std=True)
    assert_allclose(mean - 1e8, [2, 2 - 200 / 3], rtol=1e-7)
    assert_allclose(sd, [1.15470, 57.7466], rtol=1e-5)


def test_sample_weight_counts_rows():
    counts = np.arange(60) % 4
    weighted = Regressor().fit(X, y, counts)
    repeated = Regressor().fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(weighted.predict(X, True), repeated.predict(X, True), rtol=1e-6)
    assert weighted.hyper_ == pytest.approx(repeated.hyper_, rel=1e-6)
    with pytest.raises(ValueError, match="sum to one"):
        Regressor().fit(X, y, counts / counts.sum())


def test_a_grid_search_finds_the_degree():
    pipeline = make_pipeline(PolynomialFeatures(include_bias=False), Regressor())
    search = GridSearchCV(pipeline, {"polynomialfeatures__degree": [1, 2]}, cv=3)
    search.fit(X, y + X[:, 0] ** 2)
    assert search.best_params_ == {"polynomialfeatures__degree": 2}
    assert 0.4 < np.median(search.best_estimator_.predict(X, return_std=True)[1]) < 0.7


@pytest.mark.filterwarnings("ignore:each new level")
def test_a_formula_takes_frames_through_a_grid_search(curve):
    X, y = curve.drop(columns="t").rename(columns={"z": "y"}), curve.t.to_numpy()
    formulas = ["x + y", "spline(x) + y + (1 | c)"]
    search = GridSearchCV(make_pipeline(Regressor()), {"regressor__formula": formulas}, cv=3)
    assert search.fit(X, y).best_params_ == {"regressor__formula": formulas[1]}
    fit = Model("t ~ spline(x) + z + (1 | c)", curve, hyper="evidence").fit("exact")
    expected = fit.predict(curve)[["mean", "sd"]].T
    assert_allclose(search.best_estimator_.predict(X, return_std=True), expected)


def test_a_formula_names_an_arrays_columns_and_counts_rows():
    counts = np.arange(60) % 3
    fitted = Regressor(formula="x0 + x2", method="ml").fit(X, y, counts)
    Phi = np.column_stack([np.ones(60), X[:, [0, 2]]]).repeat(counts, axis=0)
    assert_allclose([fitted.intercept_, *fitted.coef_], np.linalg.lstsq(Phi, y.repeat(counts))[0])
    with pytest.raises(ValueError, match="only the terms"):
        Regressor(formula="log(y) ~ x0").fit(X, y)


@pytest.mark.parametrize(
    ("row_count", "options"),
    [
        (60, {}),
        (4, {"alpha": 1.0, "beta": 4.0}),  # so few rows are their own R factor
        (60, {"formula": "."}),
        (60, {"formula": "spline(x0) + x1", "method": "reml"}),
        (60, {"formula": "x1 + x2", "noise": "sd(x0)", "method": "reml"}),
    ],
)
def test_pickle_holds_no_rows_and_predicts_identically(row_count, options):
    fitted = Regressor(**options).fit(X[:row_count], y[:row_count])
    expected = fitted.predict(X + 0.1, return_std=True)
    pickled = pickle.dumps(fitted)
    for column in (y[:row_count], X[:row_count, 1]):
        for values in (column, column - column.mean()):
            # A column's range is part of the design. The two low bytes depend on rounding.
            assert not any(value.tobytes()[2:] in pickled for value in np.sort(values)[1:-1])
    assert_allclose(pickle.loads(pickled).predict(X + 0.1, return_std=True), expected, rtol=1e-10)
    assert_allclose(fitted.predict(X + 0.1, return_std=True), expected, rtol=0)
    assert pickle.loads(pickled).fit_.posterior.shape == fitted.fit_.posterior.shape


@pytest.mark.parametrize("formula", [None, "."])
def test_masked_cells_and_reordered_series_are_refused(formula):
    regressor = Regressor(formula=formula)
    masked = np.ma.masked_greater(X, 2)
    for arguments in ((masked, y), (X, np.ma.masked_greater(y, 2))):
        with pytest.raises(ValueError, match="NaN"):
            regressor.fit(*arguments)
    with pytest.raises(ValueError, match="X and y have different indexes"):
        regressor.fit(pd.DataFrame(X), pd.Series(y).sort_values())
    regressor.fit(pd.DataFrame(X), pd.Series(y, index=np.arange(60) * 2))
    with pytest.raises(ValueError, match="NaN"):
        regressor.predict(masked)


def test_formula_accepts_nested_lists_of_numbers_and_labels():
    rows = [[x, "ab"[i % 2]] for i, x in enumerate(X[:, 0].tolist())]
    expected = Regressor(formula=".").fit(pd.DataFrame(rows, columns=["a", "b"]), y)
    assert_allclose(Regressor(formula=".").fit(rows, y).coef_, expected.coef_)


@pytest.mark.parametrize(("formula", "noise"), [("x0", "student()"), ("horseshoe(x0)", None)])
def test_error_names_nuts_if_marginal_likelihood_has_no_closed_form(formula, noise):
    with pytest.raises(ValueError, match=r"method=.nuts"):
        Regressor(formula=formula, noise=noise).fit(X, y)


def test_student_noise_is_fitted_by_nuts_with_default_priors():
    regressor = Regressor(formula="x0", noise="student()", method="nuts").fit(X, y)
    expected = Model("y ~ x0", {"x0": X[:, 0], "y": y}, noise="student()").fit(seed=0)
    assert_allclose(regressor.coef_, expected.mean.drop("Intercept"))
    assert_allclose(pickle.loads(pickle.dumps(regressor)).predict(X), regressor.predict(X))


def test_without_scikit_learn_the_error_says_what_to_install():
    script = "import sys, plumbfit; sys.modules['sklearn'] = None; plumbfit.Regressor"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert (
        "ImportError: plumbfit.Regressor needs" in error and "pip install -U scikit-learn" in error
    )
