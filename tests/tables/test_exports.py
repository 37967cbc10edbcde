"""A file as users save it gives the clean file's columns, or an error that names the cause."""

import numpy as np
import pandas as pd
import pytest

import plumbfit as pf
from plumbfit.tables import files
from plumbfit.tables.source import open_source


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, names, encoding="utf-8", **options):
        path = tmp_path / "table.txt"
        path.write_bytes(text.encode(encoding))
        batches = list(open_source(path, names, **options).batches())
        return {
            name: [None if pd.isna(x) else x for batch in batches for x in batch.columns[name]]
            for name in names
        }

    return read_text


@pytest.mark.parametrize("labels", [["A×B", "B×C"], ["✓", "✗"], ["±", "°"], ["×÷×÷", "¬¬¬"]])
@pytest.mark.parametrize("title", ["", "# encoding: cp1252\n"])
def test_valid_utf8_is_decoded_as_utf8(read_text, labels, title):
    text = title + "g,y\n" + "".join(f"{label},1\n" for label in labels * 20)
    assert read_text(text, ["g"])["g"] == labels * 20


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("sample_bytes", [200, 10**6])
def test_first_non_ascii_character_is_late(read_text, monkeypatch, encoding, sample_bytes):
    monkeypatch.setattr(files, "SMALL_BYTES", sample_bytes)
    text = "g,y\n" + "#$%,1\n" * 3000 + "A×B,2\n"
    if encoding == "cp1252" and sample_bytes < len(text):
        with pytest.raises(ValueError, match="save it as UTF-8"):
            read_text(text, ["g"], encoding)
    else:
        assert read_text(text, ["g"], encoding)["g"][-1] == "A×B"


@pytest.mark.parametrize(
    "text",
    [
        "id width mass\n 1   1.5   2.1\n10  12.5    NA\n",
        "A title\n\n  width   mass  \n    1.5    2.1  \n\n   12.5     NA\n",
        "width mass\n1.5\t2.1\n12.5\t\tNA\n",
        'site  width  mass\n"a  b"  1.5  2.1\n"c"    12.5   NA\n',
        "width id mass\n1.5  2.1\n12.5 7 \n",  # single spaces, with empty cells
        "width\tmass\t\t\n1.5\t2.1\t\t\n12.5\t\t\t\n",
        '"width" "mass"\n"1" 1.5 2.1\n"2" 12.5 NA\n',
        '"width","mass"\n"a b",1.5,2.1\n"c",12.5,NA\n',
        '"width";"mass"\n"1";1,5;2,1\n"2";12,5;NA\n',
        "width\tmass\n1\t1.5\t2.1\n2\t12.5\tNA\n",
        "   width  mass\n0    1.5   2.1\n1   12.5   NaN\n",
    ],
)
def test_aligned_columns_and_row_names(read_text, text):
    assert read_text(text, ["width", "mass"]) == {"width": [1.5, 12.5], "mass": [2.1, None]}


def test_one_column_with_row_names(read_text):
    assert read_text('"y"\n"1" 2.5\n"2" 3.5\n', ["y"]) == {"y": [2.5, 3.5]}


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1,2,5\n2,3,5\n",  # unquoted decimal commas
        "x;y\n1;2;\n2;3;\n",  # a trailing separator
        "x;y\n1;2;3\n1;4;5\n",  # first cells that repeat
        "g   x   y\na   1   2\nb       3\nc   4   5\n",  # a gap in aligned columns
    ],
)
def test_extra_or_absent_cells_do_not_shift_columns(read_text, text):
    with pytest.raises(ValueError, match=r"line \d: \d cell"):
        read_text(text, ["x", "y"])


def format_dates(dates, layout):
    return "day\n" + "\n".join(pd.DatetimeIndex(dates).strftime(layout))


@pytest.mark.parametrize("separator", "/.-")
@pytest.mark.parametrize("frequency", ["D", "W", "MS", "QS", "YS"])
def test_two_digit_year_first_is_not_read_as_day(read_text, separator, frequency):
    dates = pd.date_range("2013-01-01", periods=12, freq=frequency)
    layout = separator.join(["%y", "%m", "%d"])
    for rows in (dates, dates[::-1], np.tile(dates, 3)):
        with pytest.raises(ValueError, match=r"line 2.*order of day, month and year"):
            read_text(format_dates(rows, layout), ["day"])


@pytest.mark.parametrize("layout", ["%d/%m/%y", "%d.%m.%y", "%m/%d/%y", "%d-%b-%y"])
def test_two_digit_year_last_is_shown_by_row_order(read_text, layout):
    dates = pd.date_range("2024-01-01", periods=12, freq="W-MON")
    for rows in (dates, dates[::-1]):
        assert read_text(format_dates(rows, layout), ["day"])["day"] == list(rows)


@pytest.mark.parametrize("layout", ["%d/%m/%y", "%d.%m.%y"])
@pytest.mark.parametrize("frequency", ["D", "3D"])
def test_two_digit_year_last_is_shown_by_span(read_text, layout, frequency):
    dates = pd.date_range("2024-01-01", "2024-01-20", freq=frequency)
    for rows in (dates, dates.append(dates), dates[np.argsort(np.sin(dates.day))]):
        assert read_text(format_dates(rows, layout), ["day"])["day"] == list(rows)


@pytest.mark.parametrize("frequency", ["MS", "BMS"])
def test_long_monthly_series_with_year_first_is_not_read_as_days(read_text, frequency):
    dates = pd.date_range("2001-01-01", "2024-12-31", freq=frequency)
    with pytest.raises(ValueError, match="order of day, month and year"):
        read_text(format_dates(dates, "%y/%m/%d"), ["day"])


@pytest.mark.parametrize("cell", ["15/06/65", "6/15/65", "15-Jun-65", "65-06-15", "15.06.65 10:30"])
def test_two_digit_year_in_far_future_is_ambiguous(read_text, cell):
    with pytest.raises(ValueError, match=f"line 2: '{cell}'.*1965 or 2065"):
        read_text(f"day\n{cell}\n", ["day"])


def test_shared_utc_offset_is_kept(tmp_path):
    days = pd.date_range("2024-01-01", periods=20, tz="Asia/Tokyo")
    data = pd.DataFrame({"day": days, "y": np.sin(np.arange(20))})
    data.to_csv(tmp_path / "days.csv", index=False)
    fit = pf.Model('y ~ I(day >= "2024-01-11")', tmp_path / "days.csv").fit("reml")
    assert fit.mean["Intercept"] == pytest.approx(data["y"][:10].mean())


ROWS = "a,1,9.5\nb,2,8.25\nc,3,7\nd,4,6.5\ne,5,5\nf,7,3\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (ROWS + "Total,22,39.25\nAverage,3.7,6.5\n", r"line 8 \('Total'\), line 9 \('Average'\)"),
        (ROWS + "\nMean:,3.67,6.54\nSD,2.16,2.32\n", r"line 9 \('Mean:'\), line 10 \('SD'\)"),
        (ROWS + "TOTAL,22,39.25\nSource: a survey,,\n", r"line 8 \('TOTAL'\)"),
        (ROWS + "Max,7,9.5\n", r"line 8 \('Max'\)"),
        (ROWS + "Subtotal,16,14.5\ng,1,1\n", r"line 8 \('Subtotal'\)"),
        ("Total,22,39.25\n" + ROWS, r"line 2 \('Total'\)"),
        (ROWS + ",22,39.25\n", "line 8:"),
        (ROWS + "Gesamt,22,39.25\n", "line 8:"),
        ("a,1,2\n" * 6 + "Gesamt,6,12\n", "line 8:"),
        ("a,0.01,2\nb,0.04,3\nc,0.02,7\nAverage,0.02,4\n", r"line 5 \('Average'\)"),
    ],
)
def test_summary_rows_are_refused(read_text, body, message):
    with pytest.raises(ValueError, match=message):
        read_text("g,x,y\n" + body, ["x", "y"])


@pytest.mark.parametrize("doses", [[0, 1, 2, 3, 4, 10], [0, 1, 1, 1, 0, 0, 0, 3]])
@pytest.mark.parametrize("names", [["dose"], ["dose", "y"]])
def test_small_integer_that_is_a_sum_by_chance_is_data(read_text, doses, names):
    text = "dose,y\n" + "".join(f"{dose},{index}.5\n" for index, dose in enumerate(doses))
    assert read_text(text, names)["dose"] == doses


@pytest.mark.parametrize(
    "footer",
    ["Average,1,2\n", "Max,3,4\nSD,5,6\n", "Total,5,6\nShell,4,3\n", "g,100,200\n", "SD,2,2\n"],
)
def test_categories_named_like_statistics_are_data(read_text, footer):
    assert len(read_text("g,x,y\n" + ROWS + footer, ["x", "y"])["y"]) == 6 + footer.count("\n")


def test_summary_rows_in_workbook(tmp_path):
    pytest.importorskip("openpyxl")
    table = pd.DataFrame({"g": ["a", "b", "c", "Average"], "y": [1, 2, 6, 3]})
    table.to_excel(tmp_path / "table.xlsx")
    with pytest.raises(ValueError, match=r"line 5 \('Average'\)"):
        open_source(tmp_path / "table.xlsx", ["y"])


@pytest.mark.parametrize(
    "labels",
    [["007", "7", "NA"], ["S01", "S02", "n/a"], ["TRUE", "FALSE", "NA"], ["a", "b", "#N/A"]],
)
def test_marker_among_ids_is_missing(read_text, labels):
    assert read_text("\n".join(["g", *labels]), ["g"], labels=["g"])["g"] == [*labels[:2], None]


def test_composed_and_decomposed_accents_are_one_label(read_text):
    assert read_text("g\ncaf\u00e9\ncafe\u0301\n", ["g"])["g"] == ["caf\u00e9"] * 2


def test_country_code_na_is_a_category(read_text):
    for labels in (["NA", "ZA", "BW"], ["NA"]):
        with pytest.warns(UserWarning, match="read as a category"):
            assert read_text("\n".join(["g", *labels]), ["g"], labels=["g"])["g"] == labels


@pytest.mark.parametrize(
    ("common", "rare", "rare_count"),
    [
        ("control", "CONTROL", 1),
        ("Control", "control", 10),
        ("M", "m", 1),
        ("control", "control.", 1),
        ("low dose", "low\u00a0dose", 10),
        ("low dose", "Low  Dose", 1),
    ],
)
def test_spelling_variants_in_file_are_refused(read_text, common, rare, rare_count):
    text = "\n".join(["g", *[common, "other"] * 11, *[rare] * rare_count])
    with pytest.raises(ValueError, match=rf"line 24: .*'{common}' \({rare_count} and 11 rows\)"):
        read_text(text, ["g"])


@pytest.mark.parametrize(
    "labels",
    [
        ["AA"] * 30 + ["Aa"] * 6 + ["aa"],
        ["AABB"] * 9 + ["aabb"],
        ["A", "a"] * 5,
        ["xQzRt", "XqZrt"] * 3,
    ],
)
def test_case_sensitive_labels_are_distinct(read_text, labels):
    assert read_text("\n".join(["g", *labels]), ["g"])["g"] == labels


@pytest.mark.parametrize("formula", ["y ~ g", "y ~ (1 | g)"])
@pytest.mark.parametrize("variant", ["CONTROL", "control "])
def test_spelling_variants_in_frame_need_a_categorical(formula, variant):
    data = pd.DataFrame({"g": ["control", "treated"] * 4 + [variant], "y": np.arange(9.0)})
    with pytest.raises(ValueError, match=f"'{variant}'.*two spellings"):
        pf.Model(formula, data)
    assert pf.Model(formula, data.astype({"g": "category"})).stats.n == 9
