"""`weights=` and `se=` accept an expression of columns."""

import pickle

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import plumbfit as pf
from plumbfit.tables import files


@pytest.fixture
def studies():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=30), "vi": rng.uniform(0.1, 2, 30)})
    return data.assign(y=data["x"] + rng.normal(0, data["vi"] ** 0.5))


@pytest.mark.parametrize(
    ("argument", "expression", "power"), [("se", "sqrt(vi)", 0.5), ("weights", "1/vi", -1)]
)
def test_expression_equals_precomputed_column(studies, tmp_path, argument, expression, power):
    studies["site"] = np.arange(30) % 3
    precomputed = studies.assign(column=studies["vi"] ** power)
    expected = pf.Model("y ~ x", precomputed, **{argument: "column"}).fit("exact")
    actual = pf.Model("y ~ x", studies, **{argument: expression}).fit("exact")
    assert_frame_equal(actual.predict(studies), expected.predict(precomputed))
    assert_series_equal(actual.update(studies).mean, expected.update(precomputed).mean)
    scores = [fit.model.validate(3, group="site").elpd for fit in (actual, expected)]
    assert scores[0] == pytest.approx(scores[1])
    with pytest.warns(UserWarning, match="without the column"):
        actual.predict({"x": [0.0]})
    for rows, data in ((True, None), (False, studies)):
        actual.save(tmp_path / "fit.nc", rows=rows)
        loaded = pf.load(tmp_path / "fit.nc")
        assert loaded.loo(data=data).elpd == pytest.approx(expected.loo().elpd)


def test_expression_on_streamed_file_is_excluded_from_dot(studies, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SMALL_BYTES", 200)
    monkeypatch.setattr(files, "BLOCK_CELLS", 100)
    studies.to_csv(tmp_path / "studies.csv", index=False)
    model = pf.Model("y ~ .", tmp_path / "studies.csv", weights="1/vi")
    expected = pf.Model("y ~ x", studies.assign(w=1 / studies["vi"]), weights="w").fit("reml")
    assert model.paths == (tmp_path / "studies.csv",)
    assert_series_equal(pickle.loads(pickle.dumps(model)).fit("reml").mean, expected.mean)


def test_column_name_takes_precedence_over_expression(studies):
    actual = pf.Model("y ~ x", studies.assign(**{"1/vi": 1.0}), weights="1/vi").fit("reml")
    assert_series_equal(actual.mean, pf.Model("y ~ x", studies).fit("reml").mean)


def test_invalid_expression_names_the_cause(studies):
    with pytest.raises(ValueError, match="it needs 'var'"):
        pf.Model("y ~ x", studies, se="sqrt(var)")
    studies.loc[3, "vi"] = -1
    with pytest.raises(ValueError, match=r"sqrt\(vi\) is undefined \(NaN\) in row 3"):
        pf.Model("y ~ x", studies, se="sqrt(vi)", missing="drop")
    studies.loc[3, "vi"] = np.nan
    with pytest.warns(UserWarning, match="dropped 1 row"):
        pf.Model("y ~ x", studies, se="sqrt(vi)", missing="drop")
