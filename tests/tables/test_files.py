"""Every kind of table gives the same columns, or an error that names the cause."""

import gzip
import operator
import os
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from plumbfit.tables import files
from plumbfit.tables.source import open_source

TABLE = pd.DataFrame(
    {
        "y": [1234.5, -0.25, np.nan],
        "n": [1, 20, 3000],
        "site": ["Zürich", "Köln; Süd", None],
        "day": pd.to_datetime(["2024-01-02", "2024-01-31", None]).as_unit("us"),
        "ok": [True, False, True],
    }
)
CLEAN = TABLE.to_csv(index=False, lineterminator="\n")
GERMAN = (
    "y;n;site;day;ok\n1.234,5;1;Zürich;02.01.2024;TRUE\n"
    '-0,25;20;"Köln; Süd";31.01.2024;FALSE\n#N/A;3.000;;;TRUE\n'
)


def read(data, names=(), **options):
    batches = list(open_source(data, names, **{"rest": not names, **options}).batches())
    return {n: np.concatenate([b.columns[n] for b in batches]) for n in batches[0].columns}


def assert_is_table(data):
    columns = read(data, list(TABLE))
    assert [c.dtype for c in columns.values()] == ["f8", "f8", object, "M8[us]", bool]
    assert columns["site"].tolist() == ["Zürich", "Köln; Süd", None]
    for name in ["y", "n", "day", "ok"]:
        assert_array_equal(columns[name], TABLE[name])


@pytest.fixture
def write(tmp_path):
    def write(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(files, "SMALL_BYTES", 200)
    monkeypatch.setattr(files, "BLOCK_CELLS", 50)


def test_frames_and_mappings():
    in_arrow = TABLE.copy().convert_dtypes(dtype_backend="pyarrow")  # pandas 3.0.0 edits its input
    for data in [TABLE, TABLE.convert_dtypes(), in_arrow]:
        assert_is_table(data)
    assert_is_table(TABLE.to_dict("list"))
    assert_is_table({name: column.to_numpy()[:, None] for name, column in TABLE.items()})


def test_polars():
    pl = pytest.importorskip("polars")
    assert_is_table(pl.from_pandas(TABLE))
    assert_is_table(pl.from_pandas(TABLE).lazy())
    frame = pl.DataFrame({"g": pl.Series(["lo", "hi"], dtype=pl.Enum(["lo", "mid", "hi"]))})
    assert list(next(open_source(frame, ["g"]).batches()).columns["g"].categories) == [
        "lo",
        "mid",
        "hi",
    ]
    assert len(next(open_source(frame, []).batches())) == 2


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([Decimal("1.5"), 2, None], np.array([1.5, 2, np.nan])),
        ([True, None], np.array([True, None])),
        (np.ma.array([1, 2], mask=[0, 1]), np.array([1, np.nan])),
        ([date(2024, 1, 2), None], np.array(["2024-01-02", "NaT"], "M8[us]")),
        (pd.to_datetime(["2024-01-02T01:00+01:00"]), np.array(["2024-01-02"], "M8[us]")),
        (pd.to_timedelta(["36h", None]), np.array([1.5, np.nan])),
        ([1.5, "?", np.nan], np.array(["1.5", "?", None])),
        (np.array(["1", "2"]), np.array(["1", "2"], object)),
    ],
)
def test_column_types(values, expected):
    assert_array_equal(read({"x": values})["x"], expected, strict=True)


def test_labels_keep_their_digits(write):
    ids = ["007", "7", "1.1", "1.10", "12345678901234567891", "x"]
    assert read(write("\n".join(["g", *ids])), labels=["g"])["g"].tolist() == ids
    assert read({"g": [2**60, 2**60 + 1]}, labels=["g"])["g"].tolist() == [2**60, 2**60 + 1]
    assert read({"g": [2**60 + 1, None]}, labels=["g"])["g"].tolist() == [str(2**60 + 1), None]


def test_later_edits_do_not_reach_a_source():
    frame, array = TABLE.copy(), np.ones(3)
    from_frame, from_array = open_source(frame, list(frame)), open_source({"x": array}, ["x"])
    frame.iloc[0] = frame.iloc[1]
    array[0] = 9
    assert_is_table(from_frame)
    assert read(from_array)["x"].tolist() == [1, 1, 1]


def test_selection_and_index():
    source = open_source(TABLE.set_axis([7, 8, 9]), ["site"], optional=["w", "n"], rest=True)
    assert source.names == ["site", "n", "y", "day", "ok"]
    (batch,) = open_source(source, ["n"]).batches()
    taken = batch.take(np.array([True, False, True]))
    assert list(taken.index) == [7, 9]
    assert {name: c.tolist() for name, c in taken.columns.items()} == {"n": [1, 3000]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"Dose": [1]}, "no column 'dose'.*Did you mean 'Dose'"),
        ({"dose": []}, "no rows"),
        ({"dose": [1], "y": [1, 2]}, "differ in length"),
        ({"dose": pd.Series([1], [0]), "y": pd.Series([1], [5])}, "different indexes"),
        ({"dose": np.ones((2, 2))}, r"shape \(2, 2\)"),
        ({"dose": np.array([1j])}, "complex"),
        ({"dose": [[1], [2, 3]]}, "list values"),
        (pd.DataFrame([[1, 2]], columns=["dose", "dose"]), "2 columns named"),
        (np.ones(3), "type ndarray"),
        ("no-such-file.csv", "No such file"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(ValueError, match=message):
        read(data, ["dose"], rest=True)


SAVED = {
    "clean": CLEAN,
    "german": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": GERMAN.encode("cp1252"),
    "sep line": "sep=;\n" + GERMAN,
    "titles": "y by n and site\nday,2024-02-01\n\n" + CLEAN,
    "empty rows": CLEAN.replace("True\n", "True\n\n,,,,\n  \n"),
    "header spelling": CLEAN.replace("y,n,site", ' Y ,"N",Site'),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("3000", '"3,000"'),
    "us dates": CLEAN.replace("2024-01-02", "1/2/2024").replace("2024-01-31", "1/31/2024"),
}


@pytest.mark.parametrize("form", SAVED)
def test_text_as_people_save_it(write, form):
    assert_is_table(write(SAVED[form]))
    assert len(next(open_source(write(SAVED[form]), []).batches())) == 3


def test_other_formats(write, tmp_path):
    assert_is_table(write(gzip.compress(CLEAN.encode()), "t.csv.gz"))
    TABLE.set_axis([5, 3, 4]).to_parquet(tmp_path / "t.parquet")
    assert_is_table(tmp_path / "t.parquet")
    assert list(read(tmp_path / "t.parquet")) == list(TABLE)


def test_workbook(tmp_path):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        pd.DataFrame({"note": ["see the next sheet"]}).to_excel(book, sheet_name="about")
        TABLE.to_excel(book, sheet_name="data", startrow=2, startcol=1, index=False)
    assert_is_table(path)
    assert read(path, ["n"], labels=["n"])["n"].tolist() == ["1", "20", "3000"]
    pd.DataFrame({"x": [1.5, "?", 2], "t": datetime(2024, 1, 2, 3)}).to_excel(path, index=False)
    assert read(path, ["t"])["t"][0] == np.datetime64("2024-01-02T03")
    with pytest.raises(ValueError, match=r"line 3: '\?' in column 'x'"):
        read(path)
    pd.DataFrame({"x": ["1,5", "2,25"], "n": ["1.200", "3.400"]}).to_excel(path, index=False)
    with pytest.raises(ValueError, match=r"'1\.200'.*ambiguous"):
        read(path)


def test_floats_round_trip(write):
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000) * 10.0 ** rng.integers(-300, 300, 2000)
    text = "\n".join(["x", *map(repr, x.tolist())])
    assert_array_equal(read(write(text))["x"], x)
    assert_array_equal(read(write(text.replace(".", ",")))["x"], x)


def test_doubtful_categories_are_kept_with_a_warning(write):
    with pytest.warns(UserWarning, match="'NA' in column 'g' is read as a category"):
        columns = read(write("g,x\nNA,1\nNone,NA\n,3\n"))
    assert columns["g"].tolist() == ["NA", "None", None]
    assert_array_equal(columns["x"], [1, np.nan, 3])


def test_a_gap_in_a_lone_column_is_a_missing_value(write):
    assert_array_equal(read(write("x\n1\n\n3\n\n"))["x"], [1, np.nan, 3])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n1,2\n\n12kg,3\n4,5\n", "line 4: '12kg' in column 'x'"),
        ('x,y\n1,"a\nb"\n<5,c\n4,d\n', "line 4: '<5' in column 'x'"),
        ("x,y\n5%,1\n7%,2\n", "line 2: '5%'"),
        ("x\n" + "ND\n" * 30 + "\n".join(map(str, range(20))), "line 2: 'ND'"),
        ("x;y\n1.234;1\n2.500;2\n", "'1.234'.*ambiguous"),
        ("x;y\n1.119;1\n6.036;2\n2,5;3\n", "line 4: '2,5'.*one decimal mark"),
        ("x,y\n01/02/2024,1\n03/04/2024,2\n", "'01/02/2024'.*ambiguous"),
        ("x,y\n2024-01-02,1\n2024-02-30,2\n", "line 3: '2024-02-30'.*not a date"),
        ("x,y\n1,2\n3\n4,5\n", "line 3: 1 cell"),
        ("x,y\n1,2\n3,4,5\n6,7\n", "line 3: 3 cell"),
        ('x,y\n1,"a\n2,b\n3,c\n', "line 2: a quote is not closed"),
        ("g,x\na,1\nb,2\nTotal,3\n", "line 4.*sum of the others"),
        ("x,y\na,1\na\0,2\n", "line 3.*NUL character"),
        ("x,x\n1,2\n", "2 columns named 'x'"),
        ("a,b\n1,2\n", "no column 'x'. Its columns are 'a', 'b'"),
        ("x,y\n", "no rows"),
        ("", "empty"),
        (bytes(range(256)), "not text"),
    ],
)
def test_bad_text(write, content, message):
    with pytest.raises(ValueError, match=message):
        read(write(content), ["x"])


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.csv.gz"])
def test_damaged_files(write, name):
    with pytest.raises(ValueError, match=f"Cannot read {name}"):
        read(write(CLEAN, name))


def test_folder_without_parquet(write):
    with pytest.raises(ValueError, match="folder with no Parquet"):
        read(write(CLEAN).parent)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "parts"])
def test_large_files_stream(tmp_path, small_blocks, name):
    frame = pd.DataFrame({"x": np.arange(120) / 7, "g": ["é\nb", "c"] * 60})
    path = tmp_path / name
    if name == "parts":
        path.mkdir()
        for i in range(12):
            frame[10 * i : 10 * i + 10].to_parquet(path / f"part.{i}.parquet")
    else:
        (frame.to_csv if name == "t.csv" else frame.to_parquet)(path, index=False)
    source = open_source(path, ["x", "g"])
    assert not source.in_memory
    assert max(map(len, source.batches())) <= 25
    assert source.reduce(lambda batch: list(batch.index), operator.add) == list(range(120))
    assert {n: c.tolist() for n, c in read(source).items()} == frame.to_dict("list")
    assert open_source(path, []).reduce(len, operator.add) == 120


def test_partition_folders_give_a_column(tmp_path):
    pd.DataFrame({"x": [1.0, 2.0], "g": ["a", "b"]}).to_parquet(tmp_path, partition_cols=["g"])
    assert {n: c.tolist() for n, c in read(tmp_path).items()} == {"x": [1, 2], "g": ["a", "b"]}
    assert read(tmp_path, ["g"])["g"].tolist() == ["a", "b"]


def test_late_faults_in_a_stream(write, small_blocks):
    rows = "x,y\n" + "1,2\n" * 500
    source = open_source(write(rows + "1.7,?\n"), ["x"])
    assert read(source)["x"][-1] == 1.7
    with pytest.raises(ValueError, match=r"line 502: '\?'"):
        read(write(rows + "1.7,?\n", "other.csv"))
    write(rows)
    with pytest.raises(ValueError, match="has changed"):
        read(source)


def test_dask_summarises_on_its_workers():
    dd, distributed = pytest.importorskip("dask.dataframe"), pytest.importorskip("distributed")
    frame = dd.from_pandas(pd.DataFrame({"x": np.arange(50.0), "g": "a"}), npartitions=5)
    frame = frame[(frame.x < 10) | (frame.x >= 20)]  # One partition is now empty.
    expected = [*range(10), *range(20, 50)]
    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster),
    ):
        source = open_source(frame, ["x", "g"])
        assert source.reduce(lambda b: b.columns["x"].tolist(), operator.add) == expected
        assert os.getpid() not in source.reduce(lambda b: {os.getpid()}, operator.or_)
        assert read(source, ["x"])["x"].tolist() == expected
        assert open_source(frame, []).reduce(len, operator.add) == 40
        with pytest.raises(ValueError, match="no rows"):
            open_source(frame[frame.x < 0], ["x"]).reduce(len, operator.add)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_large_files_encoding_wherever_its_sample_ends(write, monkeypatch, encoding):
    path = write(("g\n" + "Zürich €\n" * 40).encode(encoding))
    for sample_bytes in range(200, 224, 2):
        monkeypatch.setattr(files, "SMALL_BYTES", sample_bytes)
        assert read(path, ["g"])["g"].tolist() == ["Zürich €"] * 40


def test_whole_numbers_do_not_settle_a_later_chunks_decimal_mark(write, small_blocks):
    rows = "x;g\n" + "1;a\n" * 500
    with pytest.raises(ValueError, match=r"line 502: '1,250'.*ambiguous"):
        read(write(rows + "1,250;a\n"))
    assert read(write(rows + "1,25;a\n"))["x"][-1] == 1.25
