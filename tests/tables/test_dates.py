"""Dates are read in the layout that pandas infers, or refused with the cause."""

from datetime import datetime

import pytest

from plumbfit.tables import files
from plumbfit.tables.source import open_source

DAYS = [
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%Y/%m/%d", "%d.%m.%Y", "%d.%m.%y"),
    *("%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d", "%Y.%m.%d", "%Y-%m-%d"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%A, %B %d, %Y"),
    *("%d %b %y", "%a, %d %b %Y"),
]
CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]

# pandas sees only the first date, and left alone it goes wrong on each of these.
FIRST_DATES = [
    datetime(2024, 1, 31, 20, 24, 5, 120000),  # an evening, whose time spells the year
    datetime(2024, 5, 2, 9, 4, 5),  # either order fits, and May is both short and full
    datetime(2012, 12, 12, 0, 12, 12),  # all fields alike, and 12 AM
]
SETTLING_DATE = datetime(1999, 9, 28, 12, 30, 59)  # fits only one order


@pytest.fixture
def read(tmp_path):
    def read(cells):
        path = tmp_path / "t.csv"
        path.write_text("day\n" + "".join(f'"{cell}"\n' for cell in cells), "utf-8")
        batches = open_source(path, ["day"]).batches()
        return [day for batch in batches for day in batch.columns["day"].tolist()]

    return read


@pytest.mark.parametrize("day", DAYS)
def test_layouts(read, day):
    for clock in CLOCKS:
        for first in FIRST_DATES:
            cells = [date.strftime(day + clock) for date in (first, SETTLING_DATE)]
            assert read(cells) == [datetime.strptime(cell, day + clock) for cell in cells]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("31-JAN-24", datetime(2024, 1, 31)),
        ("1/31/24 3:04 pm", datetime(2024, 1, 31, 15, 4)),
        ("1/31/2024 3:04\u202fPM", datetime(2024, 1, 31, 15, 4)),
        ("2024-01-31 3:04 pm", datetime(2024, 1, 31, 15, 4)),
        ("29/02/00", datetime(2000, 2, 29)),
        ("31/01/69", datetime(1969, 1, 31)),
        ("99/12/31", datetime(1999, 12, 31)),
        ("31/01/0999", datetime(999, 1, 31)),
        ("01.02.2024", datetime(2024, 2, 1)),
        ("2024/01/02", datetime(2024, 1, 2)),
        ("03/03/2024", datetime(2024, 3, 3)),
    ],
)
def test_one_date(read, cell, expected):
    assert read(["NA", cell]) == [None, expected]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/01/2024", "01/02/2024"], "line 3: '01/02/2024'.*order of day, month and year"),
        (["01/02/24 3:04 PM"], "line 2.*order of day, month and year"),
        (["24-01-31"], "line 2.*order of day, month and year"),
        (["13/02/2024", "02/13/2024", "14/02/2024"], "line 3.*written like 31/01/2024"),
        (["13/02/2024", "now", "14/02/2024"], "line 3: 'now'"),
        (["01.31.2024"], "line 2.*not a date"),
        (["2024/31/01"], "line 2.*not a date"),
        (["31/01/2024 10:00 EST"], "line 2.*not a date"),
        (["January 1st, 2024"], "line 2.*written like 2024-01-31"),
    ],
)
def test_refused_dates(read, cells, message):
    with pytest.raises(ValueError, match=message):
        read(cells)


@pytest.mark.parametrize("layout", ["%d/%m/%Y", "%m/%d/%Y"])
def test_a_later_chunk_settles_the_order(read, monkeypatch, layout):
    monkeypatch.setattr(files, "SMALL_BYTES", 200)
    monkeypatch.setattr(files, "BLOCK_CELLS", 50)
    days = [datetime(2024, 1, 1)] * 60 + [datetime(2024, 1, 2)] * 60 + [datetime(2024, 1, 20)]
    cells = [day.strftime(layout) for day in days]
    assert read(cells) == days
    with pytest.raises(ValueError, match=r"line 62.*ambiguous"):
        read(cells[:-1])
