"""What text files and workbooks share: a header to find, and rows of text cells below it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mode
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from plumbfit.tables.request import fold

HEADER_LINES = 100  # where a header is looked for: room for any title and notes above it


@dataclass(frozen=True)
class Grid:
    """Rows of trimmed text cells, and the line on which each row starts."""

    columns: list[pa.ChunkedArray]
    lines: np.ndarray
    blank: np.ndarray  # the rows whose cells are all empty
    is_last: bool  # whether the file ends with these rows

    @classmethod
    def of(cls, columns: Sequence[pa.ChunkedArray], lines: np.ndarray, *, last: bool) -> "Grid":
        """Trim the cells and, in a file's `last` chunk, leave out the empty rows at the end."""
        trimmed = [pc.utf8_trim_whitespace(column) for column in columns]
        filled = np.logical_or.reduce([pc.not_equal(column, "").to_numpy() for column in trimmed])
        # In a lone column an empty line is a missing value.
        blank = ~filled if len(trimmed) > 1 else np.zeros_like(filled)
        grid = cls(trimmed, lines, blank, last)
        if last:
            up_to_last_filled = np.logical_or.accumulate(filled[::-1])[::-1]
            grid = grid.take(up_to_last_filled)
        return grid

    def take(self, rows: np.ndarray) -> "Grid":
        """The rows at a mask."""
        if rows.all():
            return self
        columns = [column.filter(rows) for column in self.columns]
        return Grid(columns, self.lines[rows], self.blank[rows], self.is_last)


class HeaderScore(NamedTuple):
    """How well a row would head a table. Scores compare field by field, and more is better."""

    names_found: int
    looks_like_header: bool  # as wide as most rows, and mostly words
    several_cells: bool
    filled: bool
    earliness: int  # minus the row's position

    @property
    def position(self) -> int:
        """The row's position, counted from 0."""
        return -self.earliness


def find_header(rows: Sequence[list[str]], names: Sequence[str]) -> HeaderScore:
    """The score of the first row with most of `names` that could head a table."""
    wanted = set(map(fold, names))
    widths = [len(row) for row in reversed(rows) if any(row)]  # In a tie, later rows decide.
    usual_width = mode(widths or [0])

    def score(position: int, row: list[str]) -> HeaderScore:
        words = sum(any(map(str.isalpha, cell)) for cell in row)
        return HeaderScore(
            names_found=len(wanted.intersection(map(fold, row))),
            looks_like_header=len(row) == usual_width and 2 * words > len(row),
            several_cells=len(row) > 1,
            filled=any(row),
            earliness=-position,
        )

    return max(score(position, row) for position, row in enumerate(rows))
