"""A column of text cells, and tests of how its cells are spelled."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING_MARKERS = ["na", "n/a", "#n/a", "<na>", "nan", "nat", "null"]
QUOTED_CHARACTERS = 60  # enough of a cell or a row to recognise it in a message


@dataclass(frozen=True)
class Cells:
    """One column of a chunk of rows: trimmed text, and the line that each cell is on."""

    name: str
    text: pa.ChunkedArray
    lines: np.ndarray
    file: str

    def fault(self, row: int, problem: str) -> ValueError:
        """An error that says where a cell is, what it holds and what is wrong with it."""
        cell = self.text[row].as_py()[:QUOTED_CHARACTERS]
        return ValueError(
            f"{self.file}, line {self.lines[row]}: {cell!r} in column {self.name!r} {problem}."
        )

    def refuse_strays(self, bad: np.ndarray, expected: str) -> None:
        """Refuse the first cell that is `bad` and not marked as missing."""
        strays = bad & ~missing(self.text)
        if strays.any():
            raise self.fault(
                int(strays.argmax()),
                f"is not {expected}. Correct it or leave it empty; "
                f"if the column holds categories, write C({self.name})",
            )


def matches(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
    """Which cells match a regular expression, in Arrow's syntax (RE2)."""
    return pc.match_substring_regex(text, pattern).to_numpy()


def mostly(text: pa.ChunkedArray, pattern: str) -> bool:
    """Whether at least half of the cells match a regular expression."""
    return 2 * matches(text, pattern).sum() >= len(text)


def missing(text: pa.ChunkedArray) -> np.ndarray:
    """Which cells are empty, or hold a marker such as NA."""
    return pc.is_in(pc.ascii_lower(text), pa.array(["", *MISSING_MARKERS])).to_numpy()
