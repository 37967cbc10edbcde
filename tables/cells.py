"""Decide what a column of text cells holds, so that every chunk of it is read the same way."""

import unicodedata
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from plumbfit.tables.dates import DATE, date_layout, infer_zone, read_dates
from plumbfit.tables.decimals import (
    GAPS,
    ShownMarks,
    decimal_mark,
    has_marks,
    plain_numbers,
    read_numbers,
    read_numbers_afresh,
    shown_mark,
)
from plumbfit.tables.labels import find_spelling_variants
from plumbfit.tables.spelling import MISSING_MARKERS, Cells, matches, missing, mostly
from plumbfit.warning_scope import emit_warning

FEW = 12  # So few distinct doses or codes are categories; more are measurements.
HEAD_CELLS = 1000  # enough to show how a column writes its numbers, and quick to search

_AMOUNT = (
    rf"^[-+−(<>≤≥~='\p{{Sc}}{GAPS}]*"  # a sign, a bound or a currency
    rf"[.,]?\d[\d.,{GAPS}]*([eE][-+]?\d+)?"  # digits, under any marks
    rf"[-%)\p{{Sc}}{GAPS}]*$"  # a sign, a percentage or a currency
)
_MEASURE = (
    r"^([A-Z]{3} )?[-+−]?\d[\d.,]*\s*[\pL°][\pL°/²³]{0,7}$"  # 71.5kg
    r"|^[A-Z]{3} -?\d[\d.,]*$"  # EUR 12
)
_DURATION = r"^-?\d+ days \+?\d\d:\d\d:\d\d(\.\d+)?$"
_MONTH_OR_TIME = r"^\d{4}-(0[1-9]|1[0-2])$|^\d\d?:\d\d(:\d\d)?$"
_PROGRAM_MARKERS = ("#N/A", "<NA>", "NaN", "NaT")  # missing values that no category is named after

Reader = Callable[[Cells], Any]


def choose_reader(
    cells: Cells, later: Iterable[Cells], shown: ShownMarks, separator: str | None
) -> Reader:
    """How to read a column, given its first chunk. A workbook has no `separator`."""
    if _has_decimal_points(cells.text[:HEAD_CELLS], separator):
        return partial(read_numbers, mark=".")
    text = cells.text.filter(~missing(cells.text))
    if len(text):
        if mostly(text, DATE):
            return partial(read_dates, layout=date_layout(cells, later), zone=infer_zone(text))
        if mostly(text, _DURATION):
            return _read_durations
        if mostly(text, "(?i)^(true|false)$"):
            return _read_booleans
    if mostly(text, _AMOUNT) or _are_measurements(text):
        if has_marks(cells.text):
            return partial(read_numbers, mark=decimal_mark(cells, shown, separator))
        # Whole numbers do not show what a later chunk means by 1,250.
        return partial(read_numbers_afresh, shown=shown, separator=separator)
    return choose_label_reader(cells)


def choose_label_reader(cells: Cells) -> Reader:
    """Return the reader of a column of labels, given its first chunk.

    A marker such as NA is a missing value if every other label has a digit, as ids and doses do.
    Among words it is a category, since it may be a country code or a survey's answer.
    """
    distinct = pa.chunked_array([pc.unique(cells.text)])
    labels = distinct.filter(~missing(distinct))
    are_ids = len(labels) > 0 and matches(labels, r"(?i)\d|^(true|false)$").all()
    return partial(_read_labels, markers_are_missing=bool(are_ids))


def raise_if_spelling_variants(cells: Cells) -> None:
    """Raise a ValueError if two of the labels in `cells` name one category."""
    labels, row_counts = pc.value_counts(cells.text).flatten()
    text = pa.chunked_array([labels])
    is_candidate = ~(missing(text) | matches(text, r"(?i)^(\d+|true|false)$"))
    pairs = (array.filter(is_candidate).to_pylist() for array in (labels, row_counts))
    counts = dict(zip(*pairs, strict=True))
    if variants := find_spelling_variants(counts, counts):
        rare, common = variants
        raise cells.fault(
            cells.text.index(rare).as_py(),
            f"looks like another spelling of {common!r} "
            f"({counts[rare]:,} and {counts[common]:,} rows). Spell them the same, "
            "or rename one if they are two categories",
        )


def disguise(labels: list[str]) -> str | None:
    """What distinct labels mostly are, if they are "dates" or "numbers" in disguise."""
    text = pa.chunked_array([labels], pa.string())
    many = len(labels) > FEW
    if mostly(text, DATE) or (many and mostly(text, _MONTH_OR_TIME)):
        return "dates"
    if many and mostly(text, f"{_AMOUNT}|{_MEASURE}|{_DURATION}"):
        return "numbers"
    return None


def _read_labels(cells: Cells, markers_are_missing: bool) -> np.ndarray:
    """Return the cells as text, with None for each missing value."""
    coded = cells.text.combine_chunks().dictionary_encode()
    levels = [unicodedata.normalize("NFC", level) for level in coded.dictionary.to_pylist()]
    if any("\0" in level for level in levels):  # It would make a level that looks like another.
        row = int(matches(cells.text, r"\x00").argmax())
        raise cells.fault(row, "holds a NUL character. Remove it")
    values = np.array(levels, object)
    if markers_are_missing:
        values[missing(pa.chunked_array([coded.dictionary]))] = None
    else:
        values[np.isin(values, ["", *_PROGRAM_MARKERS])] = None
        _warn_of_markers(cells, list(filter(None, values)))
    return values[coded.indices.to_numpy()]


def _has_decimal_points(head: pa.ChunkedArray, separator: str | None) -> bool:
    """Whether a column's first cells settle the common case, without a look at every cell."""
    if separator == "," and plain_numbers(head) is not None and not missing(head).all():
        return True
    return shown_mark(head) == "."


def _are_measurements(text: pa.ChunkedArray) -> bool:
    """A few doses such as "5mg" are categories; many different masses such as "71.5kg" are not."""
    distinct = pa.chunked_array([pc.unique(text)])
    return len(distinct) > FEW and mostly(distinct, f"{_AMOUNT}|{_MEASURE}")


def _warn_of_markers(cells: Cells, levels: list[str]) -> None:
    markers = [level for level in levels if level.lower() in MISSING_MARKERS]
    if markers:
        emit_warning(
            f"{cells.file}: {markers[0]!r} in column {cells.name!r} is read as a category. "
            "If it means a missing value, leave those cells empty.",
            stacklevel=3,
        )


def _read_booleans(cells: Cells) -> np.ndarray:
    true = matches(cells.text, "(?i)^true$")
    known = true | matches(cells.text, "(?i)^false$")
    cells.refuse_strays(~known, "true or false")
    return true if known.all() else np.where(known, true.astype(object), None)


def _read_durations(cells: Cells) -> np.ndarray:
    valid = matches(cells.text, _DURATION)
    cells.refuse_strays(~valid, "a duration")
    return pd.to_timedelta(pc.if_else(valid, cells.text, "").to_pandas()).to_numpy()
