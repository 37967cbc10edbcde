"""How the command line prints: notes on standard error, and JSON or CSV on standard output."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable
from math import isfinite
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

# Text that a spreadsheet would run: it starts with one of = + @ -, and is not just a number.
SPREADSHEET_FORMULA = re.compile(r"\s*(?![-+][\d.]+([eE][-+]?\d+)?\Z)[=+@-]")


def note(text: object) -> None:
    """Tell the user something that is no part of the result."""
    print(f"plumbfit: note: {text}", file=sys.stderr)


def as_json(value: Any) -> str:
    """Strict JSON, in which NaN and infinity are null."""
    return json.dumps(_plain(value), allow_nan=False, default=str)


def _plain(value: Any) -> Any:
    """The value in Python's own types, with None for a number that is not finite."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "item"):  # a NumPy scalar
        value = value.item()
    return None if isinstance(value, float) and not isfinite(value) else value


def print_json_rows(tables: Iterable[pd.DataFrame]) -> None:
    """Print the tables' rows as they come, as one JSON array with a row to a line."""
    before = "["
    for table in tables:
        rows = [as_json(row) for row in table.to_dict("records")]
        print(before + ",\n".join(rows), end="")
        before = ",\n"
    print("]")


def print_csv(tables: Iterable[pd.DataFrame]) -> None:
    """Print the tables as they come, as one UTF-8 CSV file that is safe in a spreadsheet."""
    for i, table in enumerate(tables):
        sys.stdout.buffer.write(_csv(table, with_header=i == 0))


def _csv(table: pd.DataFrame, with_header: bool) -> Any:
    """A buffer of the table's bytes."""
    import pyarrow as pa
    from pyarrow import csv

    out = pa.BufferOutputStream()
    if with_header:
        header = table[:0].rename(columns=_inert).to_csv(index=False, lineterminator="\n")
        out.write(header.encode())
    columns = [x.astype(object).map(_inert) if x.dtype.kind == "O" else x for _, x in table.items()]
    csv.write_csv(pa.table(columns, list(table)), out, csv.WriteOptions(include_header=False))
    return out.getvalue()


def _inert(cell: Any) -> Any:
    """The cell, after an apostrophe if a spreadsheet would run it as a formula."""
    if isinstance(cell, str) and SPREADSHEET_FORMULA.match(cell):
        return f"'{cell}"
    return cell
