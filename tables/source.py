"""Any table as re-iterable batches of rows."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from plumbfit.tables.batch import NO_ROWS, Batch
from plumbfit.tables.frames import from_mapping, from_pandas, from_polars, is_a
from plumbfit.tables.request import Request
from plumbfit.tables.schema import Column

__all__ = ["Batch", "Column", "Filtered", "Kept", "Source", "in_memory", "open_source"]

T = TypeVar("T")


class Source:
    """A table's rows, which can be read any number of times."""

    names: list[str]
    path: Path | None = None  # of the file or folder that it came from
    in_memory: bool = False
    may_change: bool = False  # whether its rows can change without the source noticing

    def batches(self) -> Iterator[Batch]:
        """Non-empty batches in row order; just one if the rows are in memory."""
        raise NotImplementedError

    def reduce(self, summarise: Callable[[Batch], T], merge: Callable[[T, T], T]) -> T:
        """Summarise each batch and merge the summaries, the earlier rows on the left."""
        return reduce(merge, map(summarise, self.batches()))

    def select(self, names: list[str]) -> "Source":
        """The same rows with only these columns."""
        raise NotImplementedError


def open_source(
    data: Any,
    names: Sequence[str],
    *,
    optional: Sequence[str] = (),
    rest: bool = False,
    labels: Collection[str] = (),
    gaps: bool = False,
) -> Source:
    """Open a pandas, Polars or Dask frame, one row of one, a mapping, a path or another `Source`.

    Batches hold the columns `names`, then those of `optional` that exist and, with `rest`, all
    others in table order. `labels` serve only as categories, so their digits are kept as they are.
    With `gaps`, a file's empty rows keep their places.
    """
    request = Request(names, optional, rest, labels, gaps)
    if isinstance(data, pd.Series):
        row = from_mapping(data.to_dict(), request)
        if data.name is not None:
            row = replace(row, index=pd.Index([data.name]))
        return Kept(row)
    if isinstance(data, Source):
        return data.select(list(request.locate(data.names, "The data")))
    if isinstance(data, pd.DataFrame):
        keys = request.keys_in(data.columns.tolist())
        return Kept(from_pandas(data, keys, labels))
    if isinstance(data, Mapping):
        return Kept(from_mapping(data, request))
    if isinstance(data, str | os.PathLike):
        return _from_path(data, request)
    if is_a(data, "polars", "DataFrame", "LazyFrame"):
        return Kept(from_polars(data.lazy(), request))
    if is_a(data, "dask", "DataFrame"):
        return _Partitioned(data, request.keys_in(list(data.columns)), labels)
    raise ValueError(
        f"Cannot read data of type {type(data).__name__}; give a pandas, Polars or Dask DataFrame, "
        "a mapping from column names to arrays, or a file's path."
    )


class Kept(Source):
    """Rows in memory."""

    in_memory = True

    def __init__(self, batch: Batch, path: Path | None = None) -> None:
        if not len(batch):
            raise ValueError(NO_ROWS)
        self.names = list(batch.columns)
        self.path = path
        self._batch = batch

    def batches(self) -> Iterator[Batch]:
        """All of the rows, as one batch."""
        yield self._batch

    def select(self, names: list[str]) -> Source:
        """The same rows with only these columns."""
        return Kept(self._batch.select(names), self.path)


def in_memory(source: Source) -> Source:
    """The same rows, read once and kept."""
    return source if source.in_memory else Kept(Batch.join(list(source.batches())), source.path)


@dataclass
class _Streamed(Source):
    """A file, read again for each pass."""

    names: list[str]
    path: Path = field()  # required, though `Source` gives it a default
    request: Request
    stamp: object
    file: Any = None  # opened again after pickling

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"file": None}

    def batches(self) -> Iterator[Batch]:
        """One pass over the file."""
        from plumbfit.tables.files import open_file

        if self.file is None:
            self.file = replace(open_file(self.path, self.request), stamp=self.stamp)
        start = 0
        for chunk in self.file.chunks():
            if chunk.rows:
                wanted = {name: chunk.columns[name] for name in self.names}
                yield Batch.of(wanted, pd.RangeIndex(start, start + chunk.rows), chunk.blank)
                start += chunk.rows
        if not start:
            raise ValueError(NO_ROWS)

    def select(self, names: list[str]) -> Source:
        """The same rows with only these columns."""
        return replace(self, names=names)


@dataclass
class Filtered(Source):
    """Those rows of another source that `keep` leaves of each batch."""

    source: Source
    keep: Callable[[Batch], Batch]
    names: list[str]

    def batches(self) -> Iterator[Batch]:
        """What is left of each batch, if anything is."""
        kept = (self.keep(batch).select(self.names) for batch in self.source.batches())
        return filter(len, kept)

    def select(self, names: list[str]) -> Source:
        """The same rows with only these columns."""
        return replace(self, names=names)


def map_batches(source: Source, transform: Callable[[Batch], Batch], names: list[str]) -> Source:
    """Return the columns `names` of each batch after `transform`, which must keep every row."""
    mapped = _MappedSource(source, transform, names)
    return Kept(next(mapped.batches()), source.path) if source.in_memory else mapped


@dataclass
class _MappedSource(Source):
    """A source whose batches are transformed as they are read."""

    source: Source
    transform: Callable[[Batch], Batch]
    names: list[str]

    def __post_init__(self) -> None:
        self.path = self.source.path
        self.may_change = self.source.may_change

    def batches(self) -> Iterator[Batch]:
        """Yield the transformed batches."""
        return (self.transform(batch).select(self.names) for batch in self.source.batches())

    def reduce(self, summarise: Callable[[Batch], T], merge: Callable[[T, T], T]) -> T:
        """Transform and summarise each batch where the underlying source holds it."""
        transform, names = self.transform, self.names  # so that a Dask task does not carry `self`
        return self.source.reduce(lambda batch: summarise(transform(batch).select(names)), merge)

    def select(self, names: list[str]) -> Source:
        """Return the same rows with only these columns."""
        return replace(self, names=names)


class _Partitioned(Source):
    """A Dask frame, summarised on the workers that hold it."""

    may_change = True

    def __init__(self, frame: Any, keys: dict[str, Any], labels: Collection[str]) -> None:
        self.names = list(keys)
        self._frame = frame
        self._keys = keys
        self._labels = labels

    def _partitions(self) -> list[Any]:
        # With no column wanted, the first still gives the number of rows.
        keys = list(self._keys.values()) or list(self._frame.columns[:1])
        return self._frame[keys].to_delayed()

    def batches(self) -> Iterator[Batch]:
        """The partitions, brought to this process one at a time."""
        rows = 0
        for partition in self._partitions():
            frame = partition.compute()
            if len(frame):
                rows += len(frame)
                yield from_pandas(frame, self._keys, self._labels)
        if not rows:
            raise ValueError(NO_ROWS)

    def reduce(self, summarise: Callable[[Batch], T], merge: Callable[[T, T], T]) -> T:
        """Summarise and merge on the workers, so that only summaries travel."""
        from dask import delayed

        # Named here, so that a task does not carry `self` and with it the whole frame.
        keys = self._keys
        labels = self._labels

        # A summary travels in a list, which is empty where there were no rows.
        def leaf(frame: pd.DataFrame) -> list[T]:
            return [summarise(from_pandas(frame, keys, labels))] if len(frame) else []

        def join(left: list[T], right: list[T]) -> list[T]:
            return [merge(left[0], right[0])] if left and right else left or right

        summaries = list(map(delayed(leaf), self._partitions()))
        while len(summaries) > 1:  # Merge neighbours in pairs, until one summary is left.
            merged = list(map(delayed(join), summaries[::2], summaries[1::2]))
            if len(summaries) % 2:
                merged.append(summaries[-1])
            summaries = merged
        total = summaries[0].compute()
        if not total:
            raise ValueError(NO_ROWS)
        return total[0]

    def select(self, names: list[str]) -> Source:
        """The same rows with only these columns."""
        keys = {name: self._keys[name] for name in names}
        return _Partitioned(self._frame, keys, self._labels)


def _from_path(path: str | os.PathLike[str], request: Request) -> Source:
    """A small file's rows in memory, or a large one's as a stream."""
    from plumbfit.tables.files import open_file  # Not at the top: it imports much of pyarrow.

    file = open_file(path, request)
    source = _Streamed(file.names, file.path, request, file.stamp, file)
    return Kept(next(source.batches()), file.path) if file.small else source
