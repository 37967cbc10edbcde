"""Tables that could be read as other data than they hold."""

import pickle
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import plumbfit as pf
from plumbfit.design import matrix
from plumbfit.tables import files
from plumbfit.tables.source import open_source


def read(data, names=()):
    [batch] = open_source(data, names, rest=not names).batches()
    return {name: column.tolist() for name, column in batch.columns.items()}


@pytest.fixture
def csv(tmp_path):
    def write(text):
        (tmp_path / "t.csv").write_text(text, "utf-8")
        return tmp_path / "t.csv"

    return write


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ('price,rooms,wards\n"100,000",1,"1,4"\n"250,000",2,"2,3"\n', ["price", "rooms"]),
        ('price,rooms,wards\n"100,000",1,"1,4"\n"250,000",2,"2,3"\n', []),
        ("version;x;y\n1.2;3,141;6,283\n1.3;2,718;5,436\n", ["x", "y"]),
        ("version;x;y\n1.2;3,141;6,283\n1.3;2,718;5,436\n", []),
        ("version\tx\n1.2\t3,141\n1.3\t2,718\n", ["x"]),
    ],
)
def test_another_column_does_not_decide_the_decimal_mark(csv, text, names):
    with pytest.raises(ValueError, match="ambiguous"):
        read(csv(text), names)


def test_quotes_after_a_space_are_quotes(csv):
    columns = read(csv('x, "g", y\n1, "a", 2\n3, "b, ""c"" " , 4\n'))
    assert columns == {"x": [1, 3], "g": ["a", 'b, "c"'], "y": [2, 4]}


def test_dates_long_ago(csv):
    assert [day.year for day in read(csv("day\n1659-01-01\n2024-01-31\n"))["day"]] == [1659, 2024]


def test_one_label_in_two_types(csv):
    rows = "g,y\n001,1\n001,2\n007,4\n007,6\n"
    fit = pf.Model("y ~ (1 | g)", csv(rows), beta=1).fit("exact")
    for ask in (fit.update, fit.predict):
        with pytest.raises(ValueError, match="new level 1 reads like the fitted level '001'"):
            ask({"g": [1, 7], "y": [1, 2]})
    fit = pf.Model("y ~ C(g)", {"g": [True, False] * 2, "y": [1, 2, 3, 5]}).fit("reml")
    assert_allclose(fit.predict(csv("g\nTRUE\nfalse\n"))["mean"], [2, 3.5])
    accents = {"g": ["caf\u00e9", "cafe\u0301", "bar", "bar"], "y": [1, 3, 5, 7]}
    assert_allclose(pf.Model("y ~ 0 + g", accents).fit("reml").mean, [6, 2])


def test_one_column_in_two_kinds(curve, csv, tmp_path):
    waits = pd.to_timedelta(curve.x, "h")
    times = pd.Timestamp("2024-01-01", tz="Europe/Berlin") + waits
    naive, cases = times.dt.tz_localize(None), []
    for a, b in ((waits, curve.x), (times, naive), (times, naive.astype(str))):
        cases += [(a, b)] if b.dtype.kind == "O" else [(a, b), (b, a)]
    for fitted, other in cases:
        model = pf.Model("t ~ x", curve.assign(x=fitted))
        model.fit("reml").save(tmp_path / "fit.nc", rows=True)
        fit = pf.load(tmp_path / "fit.nc")
        with pytest.raises(ValueError, match=r"'x' holds .*, but held"):
            fit.predict({"x": other})
        from_file = fit.predict(csv(pd.DataFrame({"x": fitted}).to_csv(index=False)))
        assert_allclose(from_file, fit.predict(), atol=1e-6)
        assert fit.plot().axes
    with pytest.raises(ValueError, match=r"line 4.*with a zone"):
        read(csv("t\n2024-01-01T09:00Z\n2024-01-01T09:00+01:00\n2024-01-01T09:00\n"))


def test_data_that_change_under_a_model(curve, tmp_path, monkeypatch):
    values = curve[["x", "t"]].to_numpy(copy=True)
    fit = pf.Model("t ~ x", pd.DataFrame(values, columns=["x", "t"], copy=False)).fit("exact")
    before = fit.loo().elpd
    monkeypatch.setattr(matrix, "COPIED_CELLS", 0)
    in_place = pf.Model.from_matrix(values, curve.z).fit("exact")
    values[:5, 0] += 1
    assert fit.loo().elpd == before
    for ask in (in_place.loo, in_place.check, lambda: in_place.model.fit("exact")):
        with pytest.raises(ValueError, match="have changed"):
            ask()

    monkeypatch.setattr(files, "SMALL_BYTES", 0)
    for i in range(2):
        curve[30 * i : 30 * i + 30].to_parquet(tmp_path / f"part.{i}.parquet")
    fit = pf.Model("t ~ x", tmp_path).fit("exact")
    copy = pickle.loads(pickle.dumps(fit))
    assert copy.loo().elpd == pytest.approx(before)
    curve[:29].to_parquet(tmp_path / "part.1.parquet")
    for changed in (fit, pickle.loads(pickle.dumps(fit))):
        assert_frame_equal(changed.predict(curve), copy.predict(curve))
        with pytest.raises(ValueError, match="has changed"):
            changed.loo()


def test_parquet_is_read_as_pandas_and_polars_read_it(curve, tmp_path):
    curve.set_axis(pd.Index(np.arange(60) ** 2, name="id")).to_parquet(tmp_path / "t.parquet")
    assert list(read(tmp_path / "t.parquet")) == list(curve)
    assert read(tmp_path / "t.parquet", ["id"])["id"][3] == 9
    table = pd.DataFrame({"y": [1.0, 2], "day": ["2024-01-01", "2024-01-02"], "dose": [0.5, 1.5]})
    table.to_parquet(tmp_path / "parts", partition_cols=["day", "dose"])
    assert read(tmp_path / "parts") == read(table.astype({"day": "M8[us]"}))


def test_a_workbooks_durations_merged_cells_and_hidden_sheet(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["g", "wait"])
    book.active.append(["old", 1])
    book.active.sheet_state, sheet = "hidden", book.create_sheet("data")
    sheet.append(["g", "wait"])
    for label, hours in [("a", 6), (None, 36), ("b", 48), (None, 12)]:
        sheet.append([label, timedelta(hours=hours)])
    sheet.merge_cells("A2:A3")
    sheet.merge_cells("A4:A5")
    book.active = 1
    book.save(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx") == {"g": list("aabb"), "wait": [0.25, 1.5, 2, 0.5]}


def test_an_ods_workbook(curve, tmp_path):
    pytest.importorskip("odf")
    curve[:5].round(3).to_excel(tmp_path / "t.ods", index=False, engine="odf")
    assert read(tmp_path / "t.ods") == read(curve[:5].round(3))
