"""Refuse the rows of a text file or workbook that summarize its other rows, such as a total."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from plumbfit.tables.grid import Grid

_EDGE_ROWS = 20  # searched at the top and at the bottom of a table
_LABEL_COLUMNS = 10  # searched from the left
_MIN_SUMMED_ROWS = 5  # above a total that has no recognized label
_MIN_DISTINCTIVE_TOTAL = 100  # A smaller integer, such as a dose, may be a sum by chance.
_RELATIVE_TOLERANCE = 1e-3  # allows for rounding in the summarized cells
_MAX_DECIMALS = 6  # to which a summary may have been rounded
_MAX_ROUNDING = 0.05  # relative; a coarser rounding would match small integers by chance

_TOTAL = r"(grand )?totals?|sum"
_SUBTOTAL = r"sub[- ]?total\b.*|.+ total"
# For each label, the values that its row may hold, given a column's other values.
_STATISTICS: dict[str, Callable[[np.ndarray], Any]] = {
    f"{_TOTAL}|all|overall": lambda x: [x.sum(), x.mean()],
    _SUBTOTAL: lambda x: x[::-1].cumsum()[1:],  # sums of the last 2, 3, ... rows
    r"(\w+ )?(mean|average)|avg|mittelwert|durchschnitt|moyenne|promedio|m[eé]dia": np.mean,
    r"median": np.median,
    r"min(imum)?": np.min,
    r"max(imum)?": np.max,
    r"n|count": len,
    r"sd|std?\.? ?(dev)?|standard deviation": lambda x: [x.std(), x.std(ddof=1)],
    r"var(iance)?": lambda x: [x.var(), x.var(ddof=1)],
    r"sem?|(std\.?|standard) err(or)?": lambda x: x.std(ddof=1) / np.sqrt(len(x)),
}
_SUMMARY_LABEL = re.compile(f"(?i)({'|'.join(_STATISTICS)})[.:]?")


def raise_if_summary_rows(grid: Grid, columns: Iterable[Any], file: str) -> None:
    """Raise a ValueError that lists the summary rows of `grid`, a file's last chunk.

    `columns` are the converted columns of `grid`. A label alone identifies only a total at the end
    of the table. Any other row must also hold the statistic that its label names, since "Average",
    "Max" and "SD" are ordinary categories too.
    """
    labels = _find_summary_labels(grid)
    numbers = [column for column in columns if column.dtype == np.float64]
    is_data = ~grid.blank
    is_data[list(labels)] = False
    rows = {row for row in labels if _holds_statistic(row, labels[row], numbers, is_data)}
    rows.update(_find_total_footer(grid, labels))
    if rows:
        listed = ", ".join(f"line {grid.lines[row]} ({labels[row]!r})" for row in sorted(rows))
    elif _has_unlabelled_total(numbers):
        listed = f"line {grid.lines[-1]}"
    else:
        return
    raise ValueError(
        f"{file}, {listed}: such a row looks like a summary or a sum of the others. "
        "Remove it, or relabel it if it is data."
    )


def _find_summary_labels(grid: Grid) -> dict[int, str]:
    """Return the labels such as "Total" near the top or bottom of `grid`, by row index.

    A label that its column repeats is a category, unless it marks subtotals.
    """
    row_count = len(grid.lines)
    edge_rows = {*range(row_count)[:_EDGE_ROWS], *range(row_count)[-_EDGE_ROWS:]}
    labels = {}
    for column in grid.columns[:_LABEL_COLUMNS]:
        for row in edge_rows:
            cell = column[row].as_py()
            if _SUMMARY_LABEL.fullmatch(cell):
                is_unique = column.index(cell).as_py() == row
                is_unique = is_unique and column.index(cell, row + 1).as_py() < 0
                if is_unique or cell.lower().startswith("sub"):
                    labels[row] = cell
    return labels


def _matches_label(pattern: str, label: str) -> bool:
    return bool(re.fullmatch(pattern, label.rstrip(".:"), re.IGNORECASE))


def _find_total_footer(grid: Grid, labels: dict[int, str]) -> list[int]:
    """Return the consecutive labelled rows that end `grid`, if one of them is a total."""
    footer = []
    for row in np.flatnonzero(~grid.blank)[::-1]:
        if row not in labels:
            break
        footer.append(int(row))
    return footer if any(_matches_label(_TOTAL, labels[row]) for row in footer) else []


def _holds_statistic(row: int, label: str, numbers: list[np.ndarray], is_data: np.ndarray) -> bool:
    """Return whether most nonzero numbers in `row` are the statistic that `label` names."""
    pattern = next(pattern for pattern in _STATISTICS if _matches_label(pattern, label))
    stop = row if pattern == _SUBTOTAL else None
    results = []
    for column in numbers:
        others = column[:stop][is_data[:stop]]
        others = others[np.isfinite(others)]
        if np.isfinite(column[row]) and column[row] != 0 and len(others) > 1:
            results.append(_equals_rounded(column[row], _STATISTICS[pattern](others)))
    return 2 * sum(results) > len(results)


def _has_unlabelled_total(numbers: list[np.ndarray]) -> bool:
    """Return whether the last values of the columns `numbers` are totals, and not so by chance."""
    filled = [column for column in numbers if np.isfinite(column[-1:]).any()]
    totals = [column[-1] for column in filled if _ends_with_sum(column)]
    if any(total % 1 or abs(total) >= _MIN_DISTINCTIVE_TOTAL for total in totals):
        return True
    return len(totals) > max(1, len(filled) / 2)


def _ends_with_sum(column: np.ndarray) -> bool:
    """Return whether the last value is the sum of the others, and too large to be one of them."""
    others = column[:-1][np.isfinite(column[:-1])]
    if len(others) < _MIN_SUMMED_ROWS or not abs(column[-1]) > 2 * abs(others).max():
        return False
    return bool(np.isclose(others.sum(), column[-1], _RELATIVE_TOLERANCE, 0))


def _equals_rounded(value: float, candidates: Any) -> bool:
    """Return whether `value` is any of `candidates`, rounded to any number of decimals."""
    candidates = np.atleast_1d(candidates)
    if value % 1 == 0:
        candidates = candidates[np.isclose(candidates, value, _MAX_ROUNDING, 0)]
    rounded = [np.round(candidates, decimals) for decimals in range(_MAX_DECIMALS + 1)]
    return bool(np.isclose([candidates, *rounded], value, _RELATIVE_TOLERANCE, 0).any())
