"""Read a Parquet file, or a directory of Parquet parts, as Arrow tables of one schema."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from plumbfit.tables.columns import convert, from_arrow
from plumbfit.tables.request import Request, fold

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_MAGIC_BYTES = b"PAR1"
_BUFFER_BYTES = 2**20  # Without a buffer, Arrow holds a whole row group in memory.


class _Part(NamedTuple):
    """One Parquet file of a table."""

    path: str
    schema: pa.Schema
    row_count: int
    keys: dict[str, str | None]  # from its directories' names, as in dose=0.5
    ranges: dict[str, range]  # each named pandas RangeIndex, which is stored only as metadata
    categorical: set[str]  # the columns that were written as categories


class Parquet:
    """The requested columns of a Parquet file or directory: their `names`, and how many `rows`."""

    def __init__(self, path: Path, request: Request) -> None:
        # pandas registers its Arrow types on demand. Without them, a Period is read as an integer.
        import_module("pandas.core.arrays.arrow.extension_types")
        self._parts = _open_parts(path)
        self._labels = request.labels
        self._stored = _locate_columns(self._parts, request, path.name)
        self._schema = self._unify_schemas()
        self.names = list(self._stored)
        self.rows = sum(part.row_count for part in self._parts)

    def tables(self, rows: int) -> Iterator[pa.Table]:
        """The parts in order, in tables of at most so many rows."""
        import pyarrow.parquet as pq

        names = self._schema.names
        for part in self._parts:
            inside = [name for name in names if name in part.schema.names]
            outside = set(names) - set(inside)
            if absent := outside - {*part.keys, *part.ranges}:
                raise ValueError(f"{part.path} has no column {min(absent)!r}, unlike other parts.")
            start = 0
            with pq.ParquetFile(part.path, pre_buffer=False, buffer_size=_BUFFER_BYTES) as file:
                for batch in file.iter_batches(rows, columns=inside):
                    indices = slice(start, start + len(batch))
                    start = indices.stop
                    for name in outside:
                        batch = batch.append_column(name, _generate_column(part, name, indices))
                    table = pa.Table.from_batches([batch])
                    yield table.select(names).cast(self._schema) if names else table

    def columns(self, table: pa.Table) -> dict[str, Any]:
        """A table's columns, converted, under the names that were asked for."""
        columns = {}
        for name, stored in self._stored.items():
            is_category = stored in self._parts[0].categorical
            values = convert(name, from_arrow(table[stored]), is_category or name in self._labels)
            if is_category and not isinstance(values, pd.Categorical):
                values = convert(name, pd.Series(values, dtype="category"), label=True)
            columns[name] = values
        return columns

    def _unify_schemas(self) -> pa.Schema:
        """Return types for the requested columns that hold every part's values."""
        requested = set(self._stored.values())
        schemas = [pa.schema([f for f in p.schema if f.name in requested]) for p in self._parts]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        descriptions = _get_pandas_columns(self._parts[0].schema)
        for name, stored in self._stored.items():
            if stored not in schema.names:
                keys = [part.keys[stored] for part in self._parts if stored in part.keys]
                arrow_type = _infer_key_type(
                    keys, name in self._labels, descriptions.get(stored, {})
                )
                schema = schema.append(pa.field(stored, arrow_type))
        return schema


def _open_parts(path: Path) -> list[_Part]:
    """Read the metadata of a Parquet file, or of each one in a directory, in natural order."""
    import pyarrow.dataset as ds  # Not at the top: other kinds of file start sooner without it.

    # Given a schema, Arrow lists the files without opening any. It skips names such as _SUCCESS.
    files = ds.dataset(path, pa.schema([]), format="parquet").files
    if path.is_dir():
        files = [file for file in files if _is_parquet(Path(file))]
    if not files:
        raise ValueError(f"{path} is a folder with no Parquet files; give a file's path.")
    files.sort(key=lambda file: (_natural(file), file))
    return [_open_part(file, Path(file).relative_to(path).parts[:-1]) for file in files]


def _open_part(file: str, directories: tuple[str, ...]) -> _Part:
    """Read the metadata of one file, which lies in these subdirectories of the table's."""
    import pyarrow.dataset as ds
    import pyarrow.parquet as pq

    names = dict.fromkeys(own.partition("=")[0] for own in directories if "=" in own)
    partitioning = ds.HivePartitioning(pa.schema([(name, pa.string()) for name in names]))
    keys = ds.get_partition_keys(partitioning.parse("/".join([*directories, ""])))
    with pq.ParquetFile(file) as opened:
        schema, metadata = opened.schema_arrow, opened.metadata

    # Arrow restores only categories of text. The metadata shows the others, and their time zones.
    columns = _get_pandas_columns(schema)
    categorical = {name for name in columns if columns[name]["pandas_type"] == "categorical"}
    if encoded := (metadata.metadata or {}).get(b"ARROW:schema"):
        for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded))):
            if pa.types.is_dictionary(field.type):
                categorical.add(field.name)
                if pa.types.is_timestamp(field.type.value_type):
                    index = schema.get_field_index(field.name)
                    schema = schema.set(index, field.with_type(field.type.value_type))
    ranges = _find_ranges(schema, metadata.num_rows)
    keys = {name: keys.get(name) for name in names}
    return _Part(file, schema, metadata.num_rows, keys, ranges, categorical)


def _is_parquet(path: Path) -> bool:
    """Return whether a file is Parquet. One with a Parquet suffix counts, even if damaged."""
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return True
    with path.open("rb") as stream:
        return stream.read(len(_MAGIC_BYTES)) == _MAGIC_BYTES


def _find_ranges(schema: pa.Schema, row_count: int) -> dict[str, range]:
    """Return each named RangeIndex of a part, unless it describes the unpartitioned table."""
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    ranges = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in indexes
        if isinstance(index, dict) and index["name"] is not None
    }
    return {name: values for name, values in ranges.items() if len(values) == row_count}


def _generate_column(part: _Part, name: str, indices: slice) -> pa.Array:
    """Return some rows of a partition key or a RangeIndex, which the file does not store."""
    if name in part.keys:
        return pa.repeat(pa.scalar(part.keys[name], pa.string()), indices.stop - indices.start)
    values = part.ranges[name][indices]
    return pa.array(np.arange(values.start, values.stop, values.step))


def _get_pandas_columns(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """Return the description of each column that pandas wrote, if pandas wrote the file."""
    columns = (schema.pandas_metadata or {}).get("columns", [])
    return {column.get("field_name", column["name"]): column for column in columns}


def _locate_columns(parts: list[_Part], request: Request, file: str) -> dict[str, str]:
    """Return each requested column's name in the file. A pandas index counts only if requested."""
    first = parts[0]
    keys = [name for part in parts for name in part.keys]
    stored = [*first.schema.names, *dict.fromkeys(n for n in keys if n not in first.schema.names)]
    ranges = [name for name in first.ranges if name not in stored]
    index = [*(first.schema.pandas_metadata or {}).get("index_columns", []), *ranges]
    asked = set(map(fold, request.asked))
    header = [name for name in (*stored, *ranges) if name not in index or fold(name) in asked]
    return {name: header[i] for name, i in request.locate(header, file, loose=True).items()}


def _infer_key_type(keys: list[str | None], is_label: bool, written: dict[str, Any]) -> pa.DataType:
    """Return the type of a partition key, under which distinct `keys` remain distinct.

    `written` is pandas' description of the column, if there is one. Labels keep their spelling.
    """
    text = pa.array(keys, pa.string()).unique()
    was_text = written.get("pandas_type") == "unicode" or written.get("numpy_type") == "str"
    with suppress(pa.ArrowInvalid):
        is_canonical = text.cast(pa.int64()).cast(pa.string()).equals(text)
        if is_canonical or is_label or was_text:
            return pa.int64() if is_canonical and not was_text else pa.string()
    time_zone = (written.get("metadata") or {}).get("timezone") or "UTC"
    candidates = (pa.float64(), pa.timestamp("us"), pa.timestamp("us", time_zone), pa.bool_())
    for arrow_type in () if is_label else candidates:
        with suppress(pa.ArrowInvalid):
            if len(text.cast(arrow_type).unique()) == len(text):
                return arrow_type
    return pa.string()


def _natural(name: str) -> list[str | int]:
    """A sort key that puts part.2 before part.10."""
    pieces = re.split(r"(\d+)", name)
    return [int(piece) if piece.isdecimal() else piece for piece in pieces]
