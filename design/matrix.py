"""The design of `Model.from_matrix`: Φ as given, behind the interface of `Design` and `Source`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.design.expressions import Expr, numeric
from plumbfit.design.misreads import check_size
from plumbfit.design.screening import finite_values, refuse_rows, row_weights
from plumbfit.design.stats import LEAST_ROWS_PER_COLUMN, Rows, Stats
from plumbfit.tables.request import Request

MAX_COLUMNS = 20_000  # a matrix of columns by columns then takes 3.2 GB
COPIED_CELLS = 10**7  # a larger Φ is read in place
CHUNK_CELLS = 2**22  # of Φ that are summed at once: 32 MB, if they have to be copied
SHOWN_LABELS = 10  # in an error message
SUSPECT_BELOW = 1e-50  # sums above this rule out a Φ that is too small to square


@dataclass(frozen=True, eq=False)
class Arrays:
    """A source that is its own single batch."""

    rows: Rows
    index: pd.Index
    may_change: bool = False  # whether Φ is the user's own array, and not a copy
    in_memory = True
    path = None

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self) -> Iterator[Arrays]:
        """The one batch."""
        yield self

    def reduce(self, summarise: Callable[[Arrays], Any], merge: Any) -> Any:
        """The one batch's summary; there is nothing to merge."""
        return summarise(self)


@dataclass(frozen=True, eq=False)
class MatrixDesign:
    """The names of Φ's columns. It has no formula, no groups and nothing to learn."""

    names: list[str]
    weights: str | None = None
    se: str | None = None
    change = None
    factors = ()
    processes = ()
    left_out = ()
    noise = None
    shift = 0.0
    target = Expr.parse(["t"])

    @classmethod
    def of(cls, Phi: Any, weights: Any, se: Any) -> MatrixDesign:
        """Name the columns as a frame does, if those names are distinct text, or else w[j]."""
        shape = np.shape(Phi)
        if len(shape) != 2 or not all(shape):
            raise ValueError(f"Phi must have rows and columns, but its shape is {shape}")
        if shape[1] > MAX_COLUMNS:
            raise ValueError(f"Phi has {shape[1]:,} columns; the limit is {MAX_COLUMNS:,}")
        names = _get_column_labels(Phi)
        if len({name for name in names if isinstance(name, str)}) != shape[1]:
            names = _name_by_index(names if _is_permutation(names) else range(shape[1]))
        return cls(
            names,
            weights=None if weights is None else "weights",
            se=None if se is None else "se",
        )

    def open(self, data: Any, target: bool = True) -> Arrays:
        """`data` is Φ or, with a target, (Φ, t); the weights or standard errors may follow."""
        if isinstance(data, Arrays):
            return data
        Phi, *vectors = self._parts(data, target)
        X, index = self._matrix(Phi, target)
        borrowed = target and X.size > COPIED_CELLS
        if not target:  # rows to fit show any fault in their sums
            _check(X, index)
        elif not borrowed:
            X = X.copy()

        t = _vector(vectors.pop(0), "t", index) if target else np.zeros(len(X))
        weight = np.full(len(X), np.inf if self.se else 1.0)
        name = self.weights or self.se
        if name and vectors:
            weight = row_weights(_vector(vectors[0], name, index), name, bool(self.se), index)
        rows = Rows(X, t, weight, (), t)
        if not target or weight.all():
            return Arrays(rows, index, borrowed)
        if not weight.any():
            raise ValueError("every row has weight zero, so none is left to fit")
        return Arrays(rows[weight > 0], index[weight > 0])

    def _parts(self, data: Any, target: bool) -> list[Any]:
        """Φ and the vectors that follow it. Rows to predict need no precision weights."""
        parts = list(data) if isinstance(data, tuple) else [data]
        wanted = ["Phi", "t"] if target else ["Phi"]
        if name := self.weights or self.se:
            wanted.append(name)
        least = len(wanted) if target else 1
        if not least <= len(parts) <= len(wanted):
            raise ValueError(f"a model made from a matrix takes its data as ({', '.join(wanted)})")
        if not isinstance(parts[0], pd.Series):  # whose index would name columns
            validate_indexes(dict(zip(wanted, parts, strict=False)))
        return parts

    def _matrix(self, Phi: Any, target: bool) -> tuple[np.ndarray, pd.Index]:
        """Φ as numbers, with named columns in the fitted order, and its rows' labels."""
        if isinstance(Phi, pd.Series) and not target and len(Phi) == len(self.names):
            Phi = Phi.to_frame().T
        X = numeric(fill_masked(self._select_columns(Phi)), "Phi")
        if X.ndim != 2 or X.shape[1] != len(self.names) or not len(X):
            raise ValueError(
                f"Phi must have rows of {len(self.names)} columns, not shape {X.shape}"
            )
        index = Phi.index if isinstance(Phi, pd.DataFrame) else pd.RangeIndex(len(X))
        return X, index

    def _select_columns(self, Phi: Any) -> Any:
        """Return `Phi` with its columns in the fitted order.

        Columns are matched by position only if either they or the fitted ones have no names.
        """
        labels = _get_column_labels(Phi)
        is_numbered = set(self.names) == set(_name_by_index(range(len(self.names))))
        if is_numbered and len(labels) == len(self.names) and _is_permutation(labels):
            if self.names == _name_by_index(range(len(labels))) != _name_by_index(labels):
                raise ValueError(
                    f"the columns of Phi are labelled {labels[:SHOWN_LABELS]}, which is not their "
                    "order; pass Phi.sort_index(axis=1), or Phi.to_numpy() to match by position"
                )
            header = _name_by_index(labels)
        else:
            header = list(map(str, labels))
            has_names = any(isinstance(label, str) for label in labels)
            if not has_names or (is_numbered and not set(self.names) & set(header)):
                return Phi
        if header == self.names:
            return Phi
        indices = Request(self.names, (), False, ()).locate(header, "Phi").values()
        selected = [labels[i] for i in indices]
        return Phi[selected] if isinstance(Phi, pd.DataFrame) else Phi.select(selected)

    def without_noise(self) -> MatrixDesign:
        """The same design: its noise has no columns."""
        return self

    def before_rows(self) -> MatrixDesign:
        """The same design: it remembers nothing of the rows."""
        return self

    def covering(self, batches: Any, target: bool = False) -> MatrixDesign:
        """The same design: new rows of Φ bring no new levels."""
        return self

    def covering_source(self, source: Arrays) -> MatrixDesign:
        """The same design, as for `covering`."""
        return self

    def complete(self, batch: Arrays, target: bool = True) -> tuple[Arrays, np.ndarray]:
        """Every row counts, since `open` has dealt with those that do not."""
        return batch, np.ones(len(batch), bool)

    def chunks(self, batch: Arrays, target: bool = True) -> Iterator[Rows]:
        """The batch's rows, a chunk at a time."""
        step = max(CHUNK_CELLS // len(self.names), LEAST_ROWS_PER_COLUMN * len(self.names))
        return (batch.rows[start : start + step] for start in range(0, len(batch), step))

    def check_sizes(self, source: Arrays, stats: Stats) -> None:
        """Refuse a target, or a whole Φ, that cannot be squared in float64."""
        check_size("t", abs(source.rows.t).max())
        if abs(stats.root[:, :-1]).max() < SUSPECT_BELOW:  # only then is a pass worth its time
            check_size("Phi", abs(source.rows.X).max())

    def stats(self, source: Arrays) -> Stats | None:
        """The sums over the rows. If those fail, name the value of Φ that is at fault."""
        try:
            return Stats.of(lambda: self.chunks(source))
        except ValueError:
            _check(source.rows.X, source.index)
            raise


def fill_masked(values: Any) -> Any:
    """Return a masked array with NaN in its masked cells, and any other `values` unchanged."""
    if not isinstance(values, np.ma.MaskedArray) or not values.mask.any():
        return values
    return values.astype(float if values.dtype.kind in "biuf" else object).filled(np.nan)


def _get_column_labels(Phi: Any) -> list[Any]:
    """Return the column labels of a pandas, Polars or Arrow table; an array has none."""
    if isinstance(Phi, pd.DataFrame):
        return list(Phi.columns)
    return list(getattr(Phi, "column_names", None) or getattr(Phi, "columns", ()))


def _name_by_index(indices: Iterable[int]) -> list[str]:
    return [f"w[{j}]" for j in indices]


def _is_permutation(labels: list[Any]) -> bool:
    """Return whether `labels` are pandas' default labels 0, 1, ..., in any order."""
    are_integers = bool(labels) and all(map(pd.api.types.is_integer, labels))
    return are_integers and sorted(labels) == list(range(len(labels)))


def validate_indexes(arguments: dict[str, Any], allow_other_labels: bool = False) -> None:
    """Raise a ValueError unless all pandas objects among `arguments` have the same index.

    With `allow_other_labels`, only the same labels in another order are an error.
    """
    indexes = {
        name: value.index
        for name, value in arguments.items()
        if isinstance(value, pd.Series | pd.DataFrame)
    }
    for (first, first_index), (second, second_index) in combinations(indexes.items(), 2):
        if first_index.equals(second_index):
            continue
        if not allow_other_labels or set(first_index) == set(second_index):
            raise ValueError(
                f"{first} and {second} have different indexes; pass {second}.loc[{first}.index] "
                f"to match rows by label, or {second}.to_numpy() to match them by position"
            )


def _vector(given: Any, name: str, index: pd.Index) -> np.ndarray:
    """A copy of one finite number for each row."""
    values = numeric(fill_masked(given), name)
    n = len(index)
    if values.shape not in ((n,), (n, 1)):
        raise ValueError(f"Phi has {n} rows, but {name} has shape {values.shape}")
    return finite_values(values.ravel(), name, index).copy()


def _check(X: np.ndarray, index: pd.Index) -> None:
    """Refuse a Φ that is not finite, naming the first such column and its rows."""
    finite = np.isfinite(X)
    if not finite.all():
        column = finite.all(axis=0).argmin()
        refuse_rows(~finite[:, column], index, f"column {column} of Phi is NaN or infinite")
