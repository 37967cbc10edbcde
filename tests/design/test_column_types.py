"""A column keeps its type through readers, predictions, updates, validation and saved fits."""

import operator
import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import plumbfit as pf
from plumbfit.tables import files
from plumbfit.tables.source import Batch, open_source

ROW_COUNT = 48
CYCLE = np.arange(ROW_COUNT) % 4
FIXED_HYPERPARAMETERS = {"alpha": 0.01, "beta": 4}
FEW_DRAWS = {"draws": 16, "chains": 2}
DOSES = np.array([0.1, 0.2, 0.3, 0.7], np.float32)
GRADES = ["low", "medium", "high", "top"]


def make_frame(column):
    """Return a frame whose response depends on the position in CYCLE, and not linearly."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, len(column))
    y = np.array([0, 5, -3, 2])[np.arange(len(column)) % 4] + x + rng.normal(0, 0.3, len(column))
    return pd.DataFrame({"c": column, "x": x, "t": np.arange(len(column)), "y": y})


def fit_exactly(formula, data):
    return pf.Model(formula, data, **FIXED_HYPERPARAMETERS).fit("exact", **FEW_DRAWS)


def save_and_load(fit, directory, **options):
    fit.save(directory / "fit.nc", **options)
    return pf.load(directory / "fit.nc")


def read_column(data, name="c", **options):
    return Batch.join(list(open_source(data, [name], **options).batches())).decode(name)


def get_levels(data, formula="y ~ (1 | c)"):
    return pf.Model(formula, data).design.factors[0].levels.labels


@pytest.fixture
def streamed(monkeypatch):
    monkeypatch.setattr(files, "SMALL_BYTES", 0)
    monkeypatch.setattr(files, "BLOCK_CELLS", 9)


SPRING_HOURS = pd.date_range("2024-03-30", periods=48, freq="h", tz="Europe/Berlin")
AUTUMN_HOURS = pd.date_range("2024-11-02", periods=48, freq="h", tz="America/New_York")
COMPARISONS = {
    "midnights": (pd.date_range("2024-01-01", periods=48, tz="Europe/Berlin"), "2024-01-11"),
    "spring": (SPRING_HOURS, "2024-03-31 03:00"),
    "offset": (AUTUMN_HOURS, "2024-11-03 01:00-05:00"),
    "months": (pd.period_range("2020-01", periods=48, freq="M"), "2021-03-15"),
    "quarters": (pd.period_range("2010Q1", periods=48, freq="Q"), "2013Q2"),
    "float32": (DOSES[CYCLE], 0.2),
    "nullable float32": (pd.array(DOSES[CYCLE], "Float32"), 0.7),
    "ordered text": (pd.Categorical.from_codes(CYCLE, GRADES, ordered=True), "medium"),
    "ordered integers": (pd.Categorical.from_codes(CYCLE, [3, 1, 4, 2], ordered=True), 1),
    "large integers": (10**17 + CYCLE, 10**17 + 1),
}


@pytest.mark.parametrize("case", COMPARISONS)
def test_comparisons_match_pandas(case, tmp_path):
    column, limit = COMPARISONS[case]
    data = make_frame(column)
    operators = {">=": operator.ge, "<=": operator.le, "==": operator.eq}
    terms = " + ".join(f"I(c {symbol} {limit!r})" for symbol in operators)
    expected = np.column_stack([compare(data.c, limit) for compare in operators.values()])
    fit = fit_exactly(f"y ~ {terms}", data)
    loaded = save_and_load(fit, tmp_path, rows=True)
    for actual in (fit.columns(), loaded.columns(), loaded.columns(data.to_dict("list"))):
        assert_array_equal(actual.iloc[:, 1:], expected.astype(float))


def test_arithmetic_in_comparisons_and_labels_uses_float32():
    data = make_frame(DOSES[CYCLE])
    fit = fit_exactly("y ~ I(2 * c > 0.4) + C(floor(10 * c)) + log(c)", data)
    assert_array_equal(fit.columns()["I(2 * c > 0.4)"], 2 * data.c > 0.4)
    assert "C(floor(10 * c))[T.7]" in fit.mean
    assert_array_equal(fit.columns()["log(c)"], np.log(data.c.astype(float)))


@pytest.mark.parametrize(
    ("column", "comparison", "message"),
    [
        (SPRING_HOURS, "c > '2024-03-31 02:30'", "skipped or repeated"),
        (SPRING_HOURS, "c > 2024", "dates with numbers"),
        (SPRING_HOURS.tz_localize(None), "c > '2024-03-31 01:00Z'", "zone and without"),
        (COMPARISONS["ordered text"][0], "c > 'middle'", "'middle' is not among"),
    ],
)
def test_undefined_comparisons_are_refused(column, comparison, message):
    with pytest.raises(ValueError, match=message):
        pf.Model(f"y ~ I({comparison})", make_frame(column))


def test_new_value_has_no_rank_among_ordered_categories():
    fit = fit_exactly("y ~ I(c > 'low')", make_frame(COMPARISONS["ordered text"][0]))
    with pytest.raises(ValueError, match="'other', which has no rank"):
        fit.predict({"c": ["top", "other"]})


LABELS = {
    "Tokyo": pd.date_range("2024-01-01", periods=4, tz="Asia/Tokyo"),
    "repeated hour": pd.date_range("2024-10-27", periods=4, freq="h", tz="Europe/Berlin"),
    "fixed offset": pd.date_range("2024-01-01T00:00+05:30", periods=4),
    "weeks": pd.period_range("2024-01-01", periods=4, freq="W"),
    "float32": pd.Index(DOSES),
    "integer categories": pd.CategoricalIndex([3, 1, 4, 2], [3, 9, 1, 4, 2]),
    "ordered categories": pd.CategoricalIndex(GRADES, GRADES, ordered=True),
    "zoned categories": pd.CategoricalIndex(
        pd.date_range("2024-01-01", periods=4, tz="Asia/Tokyo")
    ),
    "float32 categories": pd.CategoricalIndex(DOSES),
    "intervals": pd.CategoricalIndex(pd.interval_range(0, 20, 4)),
}


@pytest.mark.parametrize("case", LABELS)
def test_levels_are_labelled_and_ordered_as_in_pandas(case, tmp_path):
    data = make_frame(LABELS[case][CYCLE])
    labels = [str(label) for label in LABELS[case].to_numpy()]
    fit = fit_exactly("y ~ 0 + C(c)", data)
    assert fit.mean.index.tolist() == [f"C(c)[{label}]" for label in labels]
    assert list(map(str, get_levels(data))) == labels

    data.to_csv(tmp_path / "data.csv", index=False)
    expected = fit.predict()
    loaded = save_and_load(fit, tmp_path, rows=True)
    assert_frame_equal(loaded.predict(), expected)
    for copy in (pickle.loads(pickle.dumps(fit)), save_and_load(fit, tmp_path)):
        for new in (data, data.to_dict("list"), tmp_path / "data.csv"):
            assert_frame_equal(copy.predict(new), expected)


def test_reference_level_without_an_offset_is_a_local_time():
    data = make_frame(pd.date_range("2024-01-01", periods=4, freq="9h", tz="Asia/Tokyo")[CYCLE])
    fit = fit_exactly("y ~ C(c, contr.treatment('2024-01-01 09:00'))", data)
    assert_array_equal(fit.columns().iloc[:, 1:].sum(axis=1), CYCLE != 1)


def test_adjusted_means_compare_in_the_fitted_zone():
    data = make_frame(COMPARISONS["midnights"][0])
    fit = fit_exactly("y ~ I(c >= '2024-01-11')", data)
    means = fit.means("c", at={"c": data.c[9:11]})
    assert means.index.tolist() == data.c[9:11].tolist()
    assert_allclose(means["mean"], fit.mean.cumsum())


def test_new_rows_in_another_zone_are_read_in_the_fitted_zone():
    data = make_frame(LABELS["Tokyo"][CYCLE])
    converted = data.assign(c=data.c.dt.tz_convert("America/New_York"))
    fit = pf.Model("y ~ I(c >= '2024-01-03') + (1 | c)", data).fit("reml", **FEW_DRAWS)
    assert_frame_equal(fit.predict(converted), fit.predict(data))
    assert_frame_equal(fit.update(converted).effects("c"), fit.update(data).effects("c"))


@pytest.mark.parametrize(("fitted", "new"), [("float32", "float64"), ("float64", "float32")])
def test_float32_and_float64_rows_share_their_levels(fitted, new):
    data = make_frame(np.array([0.1, 0.2, 0.3, 0.7])[CYCLE])
    model = pf.Model("y ~ I(c > 0.2) + (1 | c)", data.astype({"c": fitted}), noise="ar(t)")
    fit = model.fit("reml", **FEW_DRAWS)
    updated = fit.update(data.assign(t=data.t + ROW_COUNT).astype({"c": new}))
    assert updated.model.design.factors[0].levels.labels == [0.1, 0.2, 0.3, 0.7]
    assert updated.columns()["I(c > 0.2)"].sum() == ROW_COUNT


@pytest.mark.parametrize("case", ["integer categories", "ordered categories"])
def test_validation_keeps_categories_of_untyped_and_saved_rows(case, tmp_path):
    data = make_frame(LABELS[case][CYCLE])
    model = pf.Model("y ~ c + x", data, **FIXED_HYPERPARAMETERS)
    expected = model.validate(2).predictions
    data.to_csv(tmp_path / "data.csv", index=False)
    data.to_parquet(tmp_path / "data.parquet")
    fit = model.fit("exact", **FEW_DRAWS)
    assert_frame_equal(
        save_and_load(fit, tmp_path, rows=True).model.validate(2).predictions, expected
    )
    loaded = save_and_load(fit, tmp_path).model
    for rows in (data.to_dict("list"), tmp_path / "data.csv", tmp_path / "data.parquet"):
        assert_frame_equal(loaded.validate(2, data=rows).predictions, expected)


def test_validation_keeps_a_number_that_is_given_as_a_category():
    data = make_frame(CYCLE)
    model = pf.Model("y ~ c", data, **FIXED_HYPERPARAMETERS)
    actual = model.validate(2, data=data.astype({"c": "category"}))
    assert_frame_equal(actual.predictions, model.validate(2).predictions)


@pytest.mark.parametrize(("term", "noise"), [("gp(x, kernel='rbf')", None), ("x", "ar(t)")])
def test_update_keeps_integer_categories(term, noise):
    data = make_frame(LABELS["integer categories"][CYCLE])
    formula = f"y ~ c + {term}"
    fit = pf.Model(formula, data[:32], noise=noise).fit("reml", **FEW_DRAWS)
    updated = fit.update(data[32:].astype({"c": int}))
    # The true contrasts, each with the standard error 0.3 √(2 / 12).
    assert_allclose(updated.mean[["c[T.1]", "c[T.4]", "c[T.2]"]], [5, -3, 2], atol=4 * 0.123)
    assert read_column(updated.model.source).dtype == data.c.dtype


def test_saved_fit_omits_unused_categories(tmp_path):
    data = make_frame(pd.Categorical.from_codes(CYCLE, [*GRADES, "excluded patient"]))
    fit_exactly("y ~ c", data).save(tmp_path / "fit.nc")
    content = (tmp_path / "fit.nc").read_bytes()
    assert b"medium" in content and b"excluded patient" not in content


@pytest.mark.parametrize("first_id", [10**17, 10**25])
def test_decimal_ids_remain_distinct(first_id, tmp_path):
    ids = [first_id + i for i in range(4)]
    data = make_frame([Decimal(ids[i]) for i in CYCLE])
    data.to_parquet(tmp_path / "data.parquet")
    for rows in (data, tmp_path / "data.parquet"):
        assert list(map(int, get_levels(rows))) == ids


def test_decimal_labels_keep_digits_beyond_float64():
    labels = [f"1.0000000000000000000{i}" for i in range(1, 5)]
    assert get_levels(make_frame([Decimal(labels[i]) for i in CYCLE])) == labels


def test_large_ids_in_arithmetic_remain_distinct_or_are_refused():
    formula = f"y ~ I(c > {10**17}) + (1 | c)"
    assert len(get_levels(make_frame(10**17 + CYCLE), formula)) == 4
    with pytest.raises(ValueError, match="'c' identifies levels"):
        get_levels(make_frame([10**25 + int(i) for i in CYCLE]), formula)


def test_join_keeps_large_ids_beside_missing_ones():
    parts = [{"c": [2**60, 2**60 + 1]}, {"c": [7, None]}]
    batches = [next(open_source(part, ["c"], labels=["c"]).batches()) for part in parts]
    assert Batch.join(batches).columns["c"][:3].tolist() == [2**60, 2**60 + 1, 7]


@pytest.mark.parametrize(
    ("second", "categories", "is_ordered"),
    [(["z", "m", "a"], ["z", "m", "a"], True), (["z", "m", "b"], ["z", "a", "b", "m"], False)],
)
def test_join_unites_categories(second, categories, is_ordered):
    parts = [pd.Categorical(own, own, ordered=True) for own in (["z", "a"], second)]
    batches = [next(open_source({"c": part}, ["c"]).batches()) for part in parts]
    joined = Batch.join(batches).columns["c"]
    assert joined.tolist() == ["z", "a", *second]
    assert (joined.categories.tolist(), joined.ordered) == (categories, is_ordered)


def test_booleans_with_missing_values_remain_booleans(tmp_path):
    data = make_frame(pd.array([None, *(CYCLE[1:] > 1)], "boolean"))
    with pytest.warns(UserWarning, match="dropped 1 row"):
        fit = pf.Model("y ~ I(c & x > 0.5)", data, missing="drop").fit("reml", **FEW_DRAWS)
    data[1:].to_csv(tmp_path / "data.csv", index=False)
    assert_allclose(fit.predict(tmp_path / "data.csv"), fit.predict())


def test_polars_types():
    pl = pytest.importorskip("polars")
    ids = [10**25, 10**25 + 1]
    frame = pl.DataFrame(
        {"c": pl.Series(ids, dtype=pl.Int128), "x": pl.Series([1, None], dtype=pl.Int128)}
    )
    assert list(map(int, read_column(frame, labels=["c"]))) == ids
    assert_array_equal(read_column(frame, "x"), [1, np.nan])
    for case in ("Tokyo", "float32"):
        assert read_column(pl.from_pandas(make_frame(LABELS[case]))).dtype == LABELS[case].dtype
    enum = pl.DataFrame({"c": pl.Series(["top"], dtype=pl.Enum(GRADES))})
    assert read_column(enum).dtype == LABELS["ordered categories"].dtype


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("case", ["Tokyo", "weeks", "float32", "ordered categories"])
def test_parquet_keeps_dtypes(case, is_streamed, tmp_path, request):
    if is_streamed:
        request.getfixturevalue("streamed")
    data = make_frame(LABELS[case][np.sort(CYCLE)])
    data.to_parquet(tmp_path / "data.parquet", row_group_size=10)
    pd.testing.assert_extension_array_equal(
        pd.Series(read_column(tmp_path / "data.parquet")).array, data.c.array
    )


def test_parquet_categories_of_zoned_times_keep_their_zone(tmp_path):
    column = pa.DictionaryArray.from_arrays(CYCLE, pa.array(LABELS["Tokyo"]))
    pq.write_table(pa.table({"c": column}), tmp_path / "data.parquet")
    assert read_column(tmp_path / "data.parquet").dtype == LABELS["zoned categories"].dtype


def test_parquet_integer_categories_are_categories(tmp_path, streamed):
    data = make_frame(pd.Categorical(np.sort(CYCLE)[::-1] * 5))
    data.to_parquet(tmp_path / "pandas.parquet")
    data.to_parquet(tmp_path / "partitioned", partition_cols=["c"])
    table = pa.Table.from_pandas(data).replace_schema_metadata(None)
    pq.write_table(table, tmp_path / "arrow.parquet")
    expected = fit_exactly("y ~ c", data).mean
    for name in ("pandas.parquet", "partitioned", "arrow.parquet"):
        pd.testing.assert_series_equal(fit_exactly("y ~ c", tmp_path / name).mean, expected)


def test_parquet_periods_do_not_depend_on_earlier_imports(tmp_path):
    make_frame(LABELS["weeks"]).to_parquet(tmp_path / "data.parquet")
    script = (
        "from plumbfit.tables.source import open_source\n"
        "print(next(open_source('data.parquet', ['c']).batches()).get_dtype('c'))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.strip() == "period[W-SUN]"


@pytest.mark.parametrize(
    ("keys", "is_label", "expected"),
    [
        (["007", "7"], True, ["007", "7"]),
        (["007", "7"], False, ["007", "7"]),
        (["1.1", "1.10"], False, ["1.1", "1.10"]),
        (["01", "10"], False, [1, 10]),
        (["1", "10"], True, [1, 10]),
        (["a%2Fb", "__HIVE_DEFAULT_PARTITION__"], True, ["a/b", None]),
    ],
)
def test_distinct_partition_keys_remain_distinct(keys, is_label, expected, tmp_path):
    for order, key in enumerate(keys):
        (directory := tmp_path / str(order) / f"c={key}").mkdir(parents=True)
        pq.write_table(pa.table({"y": [1.0]}), directory / "part.parquet")
    assert read_column(tmp_path, labels=["c"] if is_label else []).tolist() == expected


def test_zero_padded_labels_are_ordered_by_value():
    assert get_levels(make_frame(np.array(["10", "09", "7", "007"])[CYCLE])) == [
        "7",
        "007",
        "09",
        "10",
    ]


def test_parquet_range_index_is_read_if_it_is_named(tmp_path, streamed):
    data = make_frame(CYCLE).set_axis(pd.RangeIndex(200, 104, -2, name="year"))
    data.to_parquet(tmp_path / "data.parquet")
    assert_array_equal(read_column(tmp_path / "data.parquet", "year"), data.index)
    assert open_source(tmp_path / "data.parquet", [], rest=True).names == list(data)


def test_parquet_directory_skips_other_files_but_not_damaged_parts(tmp_path):
    data = make_frame(CYCLE)
    data[:20].to_parquet(tmp_path / "part.0.parquet")
    data[20:].to_parquet(tmp_path / "part.1")
    (tmp_path / "readme.txt").write_text("Measured in 2024.")
    assert_array_equal(read_column(tmp_path), CYCLE)
    (tmp_path / "part.2.parquet").write_bytes(b"")
    with pytest.raises(ValueError, match="Cannot read"):
        read_column(tmp_path)
