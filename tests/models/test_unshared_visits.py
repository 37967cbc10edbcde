"""Unstructured noise where some pairs of visits have no subject in common, and nested series."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import plumbfit as pf


def simulate_visits(schedules):
    rng = np.random.default_rng(0)
    correlation = 0.85 ** abs(np.subtract.outer(range(4), range(4)))
    y = rng.normal(size=(90, 4)) @ np.linalg.cholesky(correlation).T * [1, 2, 1, 3]
    rows = [(i, f"w{v}", y[i, v]) for i in range(90) for v in schedules[i % len(schedules)]]
    return pd.DataFrame(rows, columns=["id", "visit", "y"])


def test_follow_up_means_are_regressions_on_the_shared_baseline():
    data = simulate_visits([(0, 1), (0, 2), (0, 3)])
    wide = data.pivot(index="id", columns="visit", values="y")
    expected = [wide.w0.mean()]
    for visit in ("w1", "w2", "w3"):
        line = np.polyfit(*wide[["w0", visit]].dropna().to_numpy().T, 1)
        expected.append(np.polyval(line, wide.w0.mean()))
    fit = pf.Model("y ~ 0 + visit", data, noise="unstructured(visit | id)").fit("ml")
    assert_allclose(fit.mean, expected, atol=1e-5)


@pytest.mark.parametrize("method", ["ml", "reml", "exact"])
def test_unshared_visits_are_independent_given_the_others(method):
    data = simulate_visits([(0, 1), (1, 2), (2, 3)])
    model = pf.Model("y ~ visit", data, noise="unstructured(visit | id)", hyper="evidence")
    fit = model.fit(method)
    chain = [fit.hyper[f"cor(w{v},w{v + 1}|id)"] for v in range(3)]
    assert fit.hyper["cor(w0,w2|id)"] == pytest.approx(chain[0] * chain[1])
    assert fit.hyper["cor(w0,w3|id)"] == pytest.approx(np.prod(chain))
    assert not fit.tuning.boundary


@pytest.mark.parametrize("term", ["ar", "unstructured"])
def test_nested_factors_name_the_innermost_series(term):
    data = simulate_visits([(0, 1, 2)]).assign(time=np.tile(range(3), 90))
    data = data.assign(block=data.id // 5, plot=data.id % 5)
    actual, expected = (
        pf.Model("y ~ time", data, noise=f"{term}(time | {series})").fit("reml")
        for series in ("block/plot", "id")
    )
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood)


def test_fit_names_the_correlations_that_no_subject_determines():
    data = simulate_visits([(0, 1), (1, 2), (2, 3)])
    notes = pf.Model("y ~ visit", data, noise="unstructured(visit | id)").fit("reml").notes
    assert any(note.startswith("no subject has both visits of") for note in notes)
