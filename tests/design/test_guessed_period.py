"""A Fourier period that was guessed from the data is printed, and is not used to extrapolate."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import plumbfit as pf
from plumbfit.design.periods import recover_fitted_ranges

OUTSIDE_RANGE = "outside the range 3 to 10.*period="


def simulate_months(months):
    rng = np.random.default_rng(0)
    y = -10 * np.cos(2 * np.pi * (months - 1) / 12) + rng.normal(size=len(months))
    return pd.DataFrame({"m": months, "site": np.arange(len(months)) % 5, "y": y})


DATA = simulate_months(np.tile(np.arange(3.0, 11), 10))


@pytest.fixture(scope="module")
def fit():
    return pf.Model("y ~ fourier(m, 2)", DATA).fit("reml")


def test_fit_prints_only_a_guessed_period(fit):
    assert "fourier(m, 2) has the period 8, guessed" in repr(fit)
    explicit = pf.Model("y ~ fourier(m, 2, period=12)", DATA).fit("reml")
    assert "guessed" not in repr(explicit)
    january = explicit.predict({"m": [1]}).iloc[0]
    assert abs(january["mean"] + 10) < 4 * january["curve_sd"]


@pytest.mark.parametrize(
    "query",
    [
        lambda fit: fit.predict({"m": [5, 1]}),
        lambda fit: fit.draws({"m": [11]}),
        lambda fit: fit.contrast({"m": [5]}, {"m": [1]}),
        lambda fit: fit.means(at={"m": 1}),
        lambda fit: fit.slopes("m", at={"m": 12}),
        lambda fit: fit.update({"m": [1], "y": [-10.0]}),
        lambda fit: pf.basis("fourier", DATA.m, 2)([1.0]),
    ],
)
def test_query_outside_the_fitted_range_raises(fit, query):
    with pytest.raises(ValueError, match=OUTSIDE_RANGE):
        query(fit)


def test_range_endpoints_are_accepted(fit):
    assert np.isfinite(fit.slopes("m", at={"m": [3, 10]})).all(axis=None)
    assert fit.plot().axes and fit.plot("terms").axes


def test_cyclic_spline_extrapolates_with_its_explicit_period():
    predictions = pf.Model("y ~ spline(m, period=12)", DATA).fit("reml").predict({"m": [1, 13]})
    assert_allclose(*predictions.to_numpy())


def test_guessed_period_in_the_noise_is_printed_and_enforced():
    fit = pf.Model("y ~ m", DATA, noise="sd(fourier(m, 1))").fit("reml")
    assert "fourier(m, 1) has the period 8, guessed" in repr(fit)
    with pytest.raises(ValueError, match=OUTSIDE_RANGE):
        fit.predict({"m": [1]})


def recover_range(data, has_rows):
    """Return the range recovered for a design that lacks it, as those of older files do."""
    model = pf.Model("y ~ fourier(m, 2)", data)
    [(label, basis)] = model.design.terms.bases.items()
    terms = replace(model.design.terms, bases={label: replace(basis, fitted_range=None)})
    design = recover_fitted_ranges(
        replace(model.design, terms=terms), model.source if has_rows else None
    )
    return design.terms.bases[label].fitted_range


def test_range_is_recovered_from_rows_or_moments():
    assert_allclose(recover_range(DATA, has_rows=False), (3, 10))
    skewed = simulate_months(np.repeat(np.arange(3.0, 11), [40, 20, 10, 5, 2, 1, 1, 1]))
    assert recover_range(skewed, has_rows=True) == (3, 10)
    low, high = recover_range(skewed, has_rows=False)
    assert low <= 3 and 10 <= high < 13


def test_loaded_fit_prints_and_enforces_the_guessed_period(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded = pf.load(tmp_path / "fit.nc")
    assert repr(loaded).count("has the period 8, guessed") == 1
    with pytest.raises(ValueError, match=OUTSIDE_RANGE):
        loaded.predict({"m": [1]})
