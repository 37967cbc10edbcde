"""Split a spreadsheet workbook into a header and text cells."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from plumbfit.tables.grid import HEADER_LINES, Grid, HeaderScore, find_header

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


@dataclass(frozen=True)
class _Sheet:
    """A visible sheet that is not empty."""

    title: str
    rows: list[list[Any]]
    merged: list[Any]  # ranges of merged cells, as ((top, left), (bottom, right))
    header: HeaderScore


def read_workbook(path: Path, names: Sequence[str]) -> tuple[list[str], Grid]:
    """The header and cells of the first visible sheet that has the columns `names`."""
    sheet = _choose_sheet(_read_sheets(path, names), path.name)
    _fill_merged_cells(sheet)
    header_row, *rows = sheet.rows[sheet.header.position :]
    header = [_spell(cell).strip() for cell in header_row]
    columns = [
        pa.chunked_array([[_spell(row[i]) for row in rows]], pa.string())
        for i in range(len(header))
    ]
    header_line = sheet.header.position + 1
    lines = header_line + 1 + np.arange(len(rows))
    return header, Grid.of(columns, lines, last=True)


def _read_sheets(path: Path, names: Sequence[str]) -> list[_Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    has_merges = path.suffix.lower() != ".ods"  # whose merged cells calamine does not report
    sheets = []
    try:
        with CalamineWorkbook.from_path(path) as book:
            for about in book.sheets_metadata:
                if about.visible != SheetVisibleEnum.Visible:
                    continue
                sheet = book.get_sheet_by_name(about.name, load_merged_cells=has_merges)
                rows = sheet.to_python(skip_empty_area=False)
                if not rows:
                    continue
                merged = sheet.merged_cell_ranges if has_merges else None
                head = [list(map(_spell, row)) for row in rows[:HEADER_LINES]]
                sheets.append(_Sheet(about.name, rows, merged or [], find_header(head, names)))
    except CalamineError as error:
        raise ValueError(f"Cannot read {path.name} ({error}). Save it again as xlsx.") from None
    return sheets


def _choose_sheet(sheets: list[_Sheet], file: str) -> _Sheet:
    """The first sheet with most of the wanted columns."""
    if not sheets:
        raise ValueError(f"{file} is empty; it needs a header row and rows of data.")
    most = max(sheet.header.names_found for sheet in sheets)
    chosen, *others = (sheet for sheet in sheets if sheet.header.names_found == most)
    if others and most:
        titles = [sheet.title for sheet in others]
        warnings.warn(
            f"{file}: reading the sheet {chosen.title!r}, though {titles} have the same columns. "
            "To use another, move it to the front.",
            stacklevel=3,
        )
    return chosen


def _fill_merged_cells(sheet: _Sheet) -> None:
    """Below the header, give a merged cell's value to every cell that it covers."""
    for (top, left), (bottom, right) in sheet.merged:
        if top <= sheet.header.position:
            continue
        for row in sheet.rows[top : bottom + 1]:
            for i in range(left, min(right + 1, len(row))):
                row[i] = sheet.rows[top][left]


def _spell(cell: object) -> str:
    """A workbook's cell as text that reads back as the same value."""
    if isinstance(cell, timedelta):
        return str(pd.Timedelta(cell))
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell)
