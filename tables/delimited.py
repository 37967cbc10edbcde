"""Split delimited text, such as CSV, into a header and chunks of text cells."""

import csv
import gzip
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.csv

from plumbfit.tables.grid import HEADER_LINES, Grid, HeaderScore, find_header
from plumbfit.tables.spelling import QUOTED_CHARACTERS

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of precedence; UTF-16 needs a byte-order mark
_ALIGNED = "aligned"  # stands for a separator that is any run of spaces and tabs
_SEPARATORS = [",", ";", "\t", "|", " ", _ALIGNED]  # In a tie, the earlier one is taken.
_MOST_LINES_IN_CELL = 1000  # so that an unclosed quote does not pull the whole file into memory


class TextFile:
    """Delimited text. The formula's `names` settle the header row and the separator.

    It is `small` if it has no more than `sample_bytes`, which are what settle its encoding.
    """

    def __init__(self, path: Path, names: Sequence[str], sample_bytes: int) -> None:
        self.path = path
        with _open_bytes(path) as stream:
            sample = _whole_characters(stream, sample_bytes)
            self.small = not stream.read(1)
        # With no threshold, the result holds the encodings under which the bytes are valid.
        valid = charset_normalizer.from_bytes(
            sample, cp_isolation=_ENCODINGS, threshold=np.inf, preemptive_behaviour=False
        )
        if not valid:
            raise ValueError(
                f"{path.name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in "
                "UTF-8, or name it .parquet, .xlsx or .gz if it is one of those."
            )
        self._encoding = min((match.encoding for match in valid), key=_ENCODINGS.index)
        header = _choose_header(self._first_lines(), names)
        self.header = header.names
        self._is_aligned = header.separator == _ALIGNED
        self.separator = " " if self._is_aligned else header.separator
        self._header_end = header.last_line

    def grids(self, characters: int) -> Iterator[Grid]:
        """Chunks of whole rows, of about so many characters each."""
        with self._open() as stream:
            for _ in range(self._header_end):
                stream.readline()
            line = self._header_end + 1
            start = stream.read(characters)
            while start:
                chunk = _finish_row(start, stream)
                start = stream.read(characters)
                yield self._parse(chunk, line, last=not start)
                line += chunk.count("\n")

    def _open(self) -> TextIO:
        return io.TextIOWrapper(_open_bytes(self.path), self._encoding)

    def _first_lines(self) -> list[str]:
        """The lines in which to look for a header. Refuses an empty file."""
        with self._open() as stream:
            first = stream.readline().removeprefix("\N{BYTE ORDER MARK}")
            lines = [first, *islice(stream, HEADER_LINES - 1)]
        if not "".join(lines).strip():
            raise ValueError(f"{self.path.name} is empty; it needs a header row and rows of data.")
        return lines

    def _parse(self, text: str, first_line: int, last: bool) -> Grid:
        """Split whole rows into cells."""
        if self._is_aligned:
            text = _remove_padding(text)
        text = _trim_quoted_cells(text, self.separator)
        data = text.encode()
        if not data.endswith(b"\n"):
            data += b"\n"
        keys = [str(i) for i in range(len(self.header))]
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=keys, block_size=len(data), use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=lambda row: "skip",  # `_row_lines` accounts for each.
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )
        lines = np.arange(first_line, first_line + data.count(b"\n"))
        if len(lines) != table.num_rows:
            lines = np.fromiter(self._row_lines(text, first_line), np.int64)
        grid = Grid.of(table.columns, lines, last=last)
        if not grid.blank.any():
            return grid
        has_separator = np.array([self.separator in row for row in text.split("\n")])
        bare_line = grid.blank & ~has_separator[grid.lines - first_line]
        return grid.take(~bare_line)

    def _row_lines(self, text: str, first_line: int) -> Iterator[int]:
        """Where each row starts, when rows and lines differ; refuses broken rows."""
        reader = csv.reader(io.StringIO(text), delimiter=self.separator, strict=True)
        line = first_line
        width = len(self.header)
        try:
            for row in reader:
                if len(row) in (0, width):
                    yield line
                elif "".join(row).strip():
                    shown = self.separator.join(row)[:QUOTED_CHARACTERS]
                    raise ValueError(
                        f"{self.path.name}, line {line}: {len(row)} cell(s), but the header has "
                        f"{width}: {shown!r}. Complete or remove the row, "
                        f"and put quotes around any cell that holds {self.separator!r}."
                    )
                line = first_line + reader.line_num
        except csv.Error:
            raise ValueError(
                f"{self.path.name}, line {line}: a quote is not closed at the end of its cell. "
                "Close or remove it."
            ) from None


@dataclass(frozen=True)
class _Header:
    """The best header row under one separator."""

    score: HeaderScore
    separator: str
    names: list[str]
    last_line: int


def _choose_header(lines: list[str], names: Sequence[str]) -> _Header:
    """The best header row under any separator."""
    candidates = (_find_header_under(separator, lines, names) for separator in _SEPARATORS)
    return max(filter(None, candidates), key=lambda candidate: candidate.score)


def _find_header_under(separator: str, lines: list[str], names: Sequence[str]) -> _Header | None:
    """Return the best header row under `separator`, or None if spaces do not separate cells."""
    delimiter = " " if separator == _ALIGNED else separator
    unpadded = map(_remove_padding, lines) if separator == _ALIGNED else lines
    reader = csv.reader(unpadded, delimiter=delimiter, skipinitialspace=delimiter != " ")
    rows, last_lines = [], []
    for row in reader:
        rows.append(row)
        last_lines.append(reader.line_num)
    score = find_header(rows, names)
    header = [name.strip() for name in rows[score.position]]
    last_line = last_lines[score.position]
    body = [row for row in rows[score.position + 1 :] if any(row)]

    is_quoted = "".join(lines[last_line:]).startswith('"')
    # Between commas, an extra unquoted cell is more often the second half of a decimal number.
    has_row_names = (is_quoted or separator != ",") and _has_row_names(header, body)
    if has_row_names:
        header.insert(0, "")
    if has_row_names and (is_quoted or len(header) > 2) and score.names_found:
        score = score._replace(looks_like_header=True, several_cells=True)
    if delimiter == " " and not (score.names_found and score.looks_like_header):
        return None  # Any title has spaces.
    tab_counts = {line.count("\t") for line in lines[last_line - 1 :] if line.strip()}
    if separator == _ALIGNED and len(tab_counts) == 1 and tab_counts != {0}:
        return None  # Equally many tabs in each line separate cells, which may be empty.
    # Where single spaces separate cells, two in a row enclose an empty cell.
    if separator == " " and not (all(header) and all(len(row) == len(header) for row in body)):
        return None
    return _Header(score, separator, header, last_line)


def _has_row_names(header: list[str], body: list[list[str]]) -> bool:
    """Return whether each row starts with a unique name that `header` omits, as R writes tables."""
    if not body or any(len(row) != len(header) + 1 for row in body):
        return False
    has_trailing_separator = not any(row[-1].strip() for row in body)
    return not has_trailing_separator and len({row[0] for row in body}) == len(body)


def _remove_padding(text: str) -> str:
    """Return aligned `text` with one space between cells, and none at either end of a line."""
    padding = r'(?m)("[^"]*")|^ +| +$|(?<= ) +'
    return re.sub(padding, r"\1", text.replace("\t", " "))


def _open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _whole_characters(stream: Any, count: int) -> bytes:
    """About `count` bytes that do not end inside a character."""
    sample = stream.read(count)
    while not sample[-1:].isascii() and stream.peek(1):
        sample += stream.read(2)  # two at a time, to keep step with UTF-16
    return sample


def _trim_quoted_cells(text: str, separator: str) -> str:
    """Remove the spaces around quoted cells, since Arrow takes a quote after a space for text."""
    if separator == " " or ' "' not in text:
        return text
    cell_start = f"(?:^|(?<={re.escape(separator)}))"
    quoted = '("(?:[^"]|"")*+")'
    return re.sub(f"{cell_start} *{quoted} *", r"\1", text, flags=re.MULTILINE)


def _finish_row(start: str, stream: TextIO) -> str:
    """`start` and the rest of its last row, which may hold a quoted cell of several lines."""
    pieces = [start, stream.readline()]
    quotes = sum(piece.count('"') for piece in pieces)
    for _ in range(_MOST_LINES_IN_CELL):
        if quotes % 2 == 0:
            break
        pieces.append(stream.readline())
        quotes += pieces[-1].count('"')
    return "".join(pieces)
