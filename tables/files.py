"""Read local files as chunks of typed columns, in bounded memory."""

import csv
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from plumbfit.progress import detail
from plumbfit.tables.cells import (
    HEAD_CELLS,
    choose_label_reader,
    choose_reader,
    raise_if_spelling_variants,
)
from plumbfit.tables.decimals import shown_mark
from plumbfit.tables.delimited import TextFile
from plumbfit.tables.grid import Grid
from plumbfit.tables.parquet import PARQUET_SUFFIXES, Parquet
from plumbfit.tables.request import Request
from plumbfit.tables.spelling import Cells
from plumbfit.tables.summary_rows import raise_if_summary_rows
from plumbfit.tables.workbooks import WORKBOOK_SUFFIXES, read_workbook
from plumbfit.warning_scope import emit_warning

SMALL_BYTES = 32_000_000  # Up to this much is read once and kept.
BLOCK_CELLS = 2_000_000  # the values in each chunk of a larger file: 16 MB as floats
_BYTES_IN_VALUE = 8
_CHARACTERS_IN_CELL = 4  # a short cell and its separator
_QUOTED_PATH = 200  # characters; a whole table is sometimes given in place of its path


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a file, as converted columns."""

    columns: dict[str, Any]
    rows: int
    blank: np.ndarray | None = None  # which rows are empty, if any are


@dataclass(frozen=True)
class File:
    """An opened file. A `small` one is a single chunk, worth keeping."""

    path: Path
    names: list[str]
    small: bool
    read: Callable[[], Iterator[Chunk]]
    stamp: object  # shows whether the file has changed since
    rows: int | None = None

    def chunks(self) -> Iterator[Chunk]:
        """One pass over the rows."""
        with _reading(self.path):
            if _stamp(self.path) != self.stamp:
                raise ValueError(f"{self.path.name} has changed; make the model again from it.")
            if self.small:
                yield from self.read()
                return
            with detail(f"rows of {self.path.name}", self.rows) as reading:
                for chunk in self.read():
                    yield chunk
                    reading.done += chunk.rows


def open_file(name: str | os.PathLike[str], request: Request) -> File:
    """Open a file as its suffix says, or a folder as Parquet."""
    path = _local_path(os.fsdecode(name))
    with _reading(path):
        if path.is_dir() or path.suffix.lower() in PARQUET_SUFFIXES:
            return _open_parquet(path, request)
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            return _open_workbook(path, request)
        return _open_text(path, request)


def _local_path(given: str) -> Path:
    """The absolute path of a file or folder that exists."""
    if re.match(r"\w\w+://", given):
        raise ValueError(f"{given!r} is a URL; download the file and give its local path.")
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if not given or not os.path.exists(path):
        raise ValueError(
            f"No such file: {given[:_QUOTED_PATH]!r} (from {os.getcwd()}). Check the path."
        )
    if not (path.is_file() or path.is_dir()):
        raise ValueError(f"{given!r} is not a regular file; save the data to a file first.")
    return path


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn the libraries' errors into ones that name the file and the next step."""
    try:
        yield
    except UnicodeError:
        raise ValueError(f"{path.name} mixes text encodings; save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, csv.Error, pa.ArrowException) as error:
        raise ValueError(
            f"Cannot read {path.name}: {str(error).strip('. ')}. Check that it is readable, "
            "complete and of the kind that its name says."
        ) from None


def _stamp(path: Path) -> object:
    """The size and time of a file, or of each file in a folder."""
    parts = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, parts)]


def _open_parquet(path: Path, request: Request) -> File:
    stamp = _stamp(path)
    parquet = Parquet(path, request)
    width = max(len(parquet.names), 1)
    small = _BYTES_IN_VALUE * parquet.rows * width <= SMALL_BYTES

    def read() -> Iterator[Chunk]:
        tables = parquet.tables(rows=max(BLOCK_CELLS // width, 1))
        if small and parquet.rows:
            tables = iter([pa.concat_tables(tables)])
        for table in tables:
            yield Chunk(parquet.columns(table), len(table))

    return File(path, parquet.names, small, read, stamp, parquet.rows)


def _open_workbook(path: Path, request: Request) -> File:
    header, grid = read_workbook(path, request.asked)
    names, typed = _choose_types(path, header, lambda: [grid], request, separator=None)
    return File(path, names, small=True, read=lambda: map(typed, [grid]), stamp=_stamp(path))


def _open_text(path: Path, request: Request) -> File:
    stamp = _stamp(path)
    text = TextFile(path, request.asked, SMALL_BYTES)
    # Twice the limit is sure to take in all of a small file, which may be a few bytes over it.
    kept = list(text.grids(2 * SMALL_BYTES)) if text.small else []

    def grids() -> Iterable[Grid]:
        return kept if text.small else text.grids(_CHARACTERS_IN_CELL * BLOCK_CELLS)

    names, typed = _choose_types(path, text.header, grids, request, text.separator)
    return File(path, names, text.small, lambda: map(typed, grids()), stamp)


def _choose_types(
    path: Path,
    header: list[str],
    grids: Callable[[], Iterable[Grid]],
    request: Request,
    separator: str | None,
) -> tuple[list[str], Callable[[Grid], Chunk]]:
    """The wanted columns, and a function that reads any of the `grids` with the first's types."""

    def filled_grids() -> Iterator[Grid]:
        return (grid for grid in grids() if not grid.blank.all())

    first = next(filled_grids(), None)
    places = request.locate(header, path.name, loose=True)
    if first is None:
        raise ValueError(f"{path.name} has a header but no rows; give at least one.")
    if request.rest:
        _warn_of_unnamed(path, header, first)

    def cells(grid: Grid, name: str) -> Cells:
        return Cells(name, grid.columns[places[name]], grid.lines, path.name)

    unlabelled = [name for name in places if name not in request.labels]
    heads = [cells(first, name).text[:HEAD_CELLS] for name in unlabelled]

    @cache
    def shown() -> set[str]:
        return {mark for mark in map(shown_mark, heads) if mark}

    readers = {}
    for name in places:
        if name in request.labels:
            readers[name] = choose_label_reader(cells(first, name))
            continue
        later = (cells(grid, name) for grid in islice(filled_grids(), 1, None))
        readers[name] = choose_reader(cells(first, name), later, shown, separator)

    def typed(grid: Grid) -> Chunk:
        if not request.gaps:
            grid = grid.take(~grid.blank)
        if grid.is_last:  # by label alone, before "Total" is reported as a stray among dates
            raise_if_summary_rows(grid, [], path.name)
        columns = {name: reader(cells(grid, name)) for name, reader in readers.items()}
        if not request.gaps:  # New rows are matched to the fitted levels, however those are spelt.
            for name in (name for name, column in columns.items() if column.dtype == object):
                raise_if_spelling_variants(cells(grid, name))
        if grid.is_last:
            raise_if_summary_rows(grid, columns.values(), path.name)
        blank = grid.blank if grid.blank.any() else None
        return Chunk(columns, len(grid.lines), blank)

    return list(places), typed


def _warn_of_unnamed(path: Path, header: list[str], grid: Grid) -> None:
    for i, name in enumerate(header):
        if not name and any(grid.columns[i].to_pylist()):
            emit_warning(f"{path.name}: '.' leaves out the unnamed column {i + 1}.", stacklevel=3)
