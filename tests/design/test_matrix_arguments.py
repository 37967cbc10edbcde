"""`from_matrix` matches columns by name and rows by index, or raises an error."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import plumbfit as pf

rng = np.random.default_rng(0)
PHI = pd.DataFrame(rng.normal(size=(30, 3)), columns=["a", "b", "c"])
T = pd.Series(PHI.to_numpy() @ [1, -2, 3] + rng.normal(size=30))


def fit_matrix(Phi, t=T, **options):
    return pf.Model.from_matrix(Phi, t, alpha=1, **options).fit("exact")


@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
def test_columns_are_matched_by_name(library):
    convert = {"pandas": pd.DataFrame, "arrow": pa.table}.get(library)
    convert = convert or pytest.importorskip("polars").from_pandas
    fit = fit_matrix(convert(PHI), beta=1)
    assert list(fit.mean.index) == ["a", "b", "c"]
    reordered = convert(PHI[["c", "a", "b"]])
    assert_allclose(fit.predict(reordered), fit.predict(PHI.to_numpy()))
    assert_allclose(fit.update((reordered, T)).mean, fit.update((PHI.to_numpy(), T)).mean)
    assert fit.loo(data=(reordered, T)).elpd == pytest.approx(fit.loo().elpd)
    with pytest.raises(ValueError, match="Phi has no column 'b'"):
        fit.predict(convert(PHI.rename(columns={"b": "B"})))


def test_unnamed_columns_are_matched_by_position():
    named, unnamed = fit_matrix(PHI, beta=1), fit_matrix(PHI.to_numpy(), beta=1)
    numbered = PHI.set_axis(range(3), axis=1)
    assert_allclose(unnamed.predict(PHI), named.predict(numbered))
    with pytest.raises(ValueError, match=r"labelled \[2, 0, 1\]"):
        unnamed.predict(numbered[[2, 0, 1]])
    permuted = fit_matrix(numbered[[2, 0, 1]], beta=1)
    assert_allclose(permuted.predict(numbered), named.predict(PHI))


def test_masked_cells_are_missing():
    fit = fit_matrix(np.ma.array(PHI.to_numpy()), beta=1)
    masked = np.ma.array(PHI.to_numpy())
    masked[4, 1] = np.ma.masked
    for call in (fit_matrix, fit.predict, lambda Phi: fit.update((Phi, T))):
        with pytest.raises(ValueError, match=r"column 1 of Phi is .* in row 4"):
            call(masked)
    vector = np.ma.array(np.ones(30), mask=np.arange(30) == 7)
    for name in ("t", "weights", "se"):
        with pytest.raises(ValueError, match=f"{name} is not finite in row 7"):
            fit_matrix(PHI, **{name: vector})


@pytest.mark.parametrize("name", ["t", "weights", "se"])
def test_reordered_series_is_refused(name):
    with pytest.raises(ValueError, match=f"Phi and {name} have different indexes"):
        fit_matrix(PHI, **{name: T.abs().sort_values()})


def test_reordered_series_is_refused_in_update():
    fit = fit_matrix(PHI, weights=T.abs())
    with pytest.raises(ValueError, match="t and weights have different indexes"):
        fit.update((PHI.to_numpy(), T, T.abs().sort_values()))
