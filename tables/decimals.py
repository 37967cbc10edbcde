"""Read text cells as numbers, with a decimal point or a decimal comma."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from plumbfit.tables.spelling import Cells, matches, missing

GAPS = " '’\u00a0\u202f\u2009"  # thousands separators under either decimal mark
_THOUSANDS = {".": f"[,{GAPS}]", ",": f"[.{GAPS}]"}  # the separators under each decimal mark

# The decimal mark that files with each separator between cells seldom have.
_UNLIKELY_MARK: dict[str | None, str] = {",": ",", ";": "."}

# Gives the decimal marks that the formula's columns show. Few files need it, so it is called late.
ShownMarks = Callable[[], set[str]]


def read_numbers(cells: Cells, mark: str) -> np.ndarray:
    """The cells as correctly rounded floats, given their decimal mark."""
    if mark == ".":
        numbers = plain_numbers(cells.text)
        if numbers is not None:
            return numbers
    valid = _are_numbers(cells.text, mark)
    expected = "a plain number with a decimal comma" if mark == "," else "a plain number"
    cells.refuse_strays(~valid, expected)
    text = pc.replace_substring_regex(cells.text, rf"{_THOUSANDS[mark]}|\+", "")
    text = pc.replace_substring(text, mark, ".")
    text = pc.replace_substring(text, "−", "-")
    return pc.if_else(valid, text, "nan").cast(pa.float64()).to_numpy()


def read_numbers_afresh(cells: Cells, shown: ShownMarks, separator: str | None) -> np.ndarray:
    """The cells as floats, under the decimal mark that holds for this chunk of them."""
    mark = decimal_mark(cells, shown, separator) if has_marks(cells.text) else "."
    return read_numbers(cells, mark)


def has_marks(text: pa.ChunkedArray) -> bool:
    """Whether any cell has a point or a comma."""
    return bool(matches(text, "[.,]").any())


def plain_numbers(text: pa.ChunkedArray) -> np.ndarray | None:
    """The numbers, if all are written as programs write them."""
    with suppress(pa.ArrowInvalid):
        return text.cast(pa.float64()).to_numpy()
    with suppress(pa.ArrowInvalid):
        return pc.if_else(missing(text), "nan", text).cast(pa.float64()).to_numpy()
    return None


def shown_mark(text: pa.ChunkedArray) -> str | None:
    """The decimal mark under which all cells are numbers, if there is exactly one."""
    text = text.filter(~missing(text))
    marks = [mark for mark in ".," if _are_numbers(text, mark).all()]
    return marks[0] if len(marks) == 1 else None


def decimal_mark(cells: Cells, shown: ShownMarks, separator: str | None) -> str:
    """The mark that the column shows, or else the formula's others, or else the kind of file."""
    with_point = _are_numbers(cells.text, ".")
    with_comma = _are_numbers(cells.text, ",")
    either = with_point & with_comma
    if with_point.sum() > with_comma.sum():
        _refuse_outvoted(cells, ".", proof=with_point & ~either, either=either)
        return "."
    if with_comma.sum() > with_point.sum():
        _refuse_outvoted(cells, ",", proof=with_comma & ~either, either=either)
        return ","

    marks = shown()
    if _other_columns_decide(cells, marks, separator):
        return "." if "." in marks else ","

    point_in_doubt = separator == ";" or "," in marks
    doubtful = either & matches(cells.text, "[.,]" if point_in_doubt else ",")
    if doubtful.any():
        raise cells.fault(
            int(doubtful.argmax()),
            "is ambiguous: the mark may be a decimal mark or a thousands separator. "
            "Save the file with commas between cells, decimal points and no thousands separators",
        )
    return "."


def _are_numbers(text: pa.ChunkedArray, mark: str) -> np.ndarray:
    """Which cells are numbers under a decimal mark."""
    whole = rf"(\d+|[1-9]\d?\d?({_THOUSANDS[mark]}\d\d\d)+)"
    digits = rf"({whole}([{mark}]\d*)?|[{mark}]\d+)"
    exponent = r"(e[-+−]?\d+)?"
    return matches(text, rf"(?i)^[-+−]?({digits}{exponent}|inf|infinity)$")


def _refuse_outvoted(cells: Cells, mark: str, proof: np.ndarray, either: np.ndarray) -> None:
    """One mistyped 2,5 among 1.119 and 6.036 must not turn those into thousands.

    The cells in `proof` are numbers only under `mark`, and those in `either` under both marks.
    """
    other = "," if mark == "." else "."
    has_other = matches(cells.text, f"[{other}]")
    outvoted = (either & has_other).sum() > proof.sum()
    if outvoted and not (proof & has_other).any():
        raise cells.fault(
            int(proof.argmax()),
            f"has the decimal mark {mark!r}, but more cells have {other!r}. "
            "Use one decimal mark and no thousands separators",
        )


def _other_columns_decide(cells: Cells, marks: set[str], separator: str | None) -> bool:
    """Whether the `marks` of the formula's columns hold for a column that shows none itself."""
    if len(marks) != 1:
        return False
    if separator is None:
        # A workbook's own numbers have points, whatever mark its text cells show.
        return plain_numbers(cells.text) is None
    if _UNLIKELY_MARK.get(separator) in marks:
        # Another column's "1,4" may be a list, and its "1.2" a version. Where the separator argues
        # against the mark that they show, it does not decide what this column's marks mean.
        return not matches(cells.text, "," if separator == ";" else "[.,]").any()
    return True
