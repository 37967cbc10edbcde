"""Plain values and arrays as JSON and bytes. Every JSON object has one key, which is its type."""

from __future__ import annotations

import json
from collections.abc import Collection
from math import prod
from typing import Any

import numpy as np


def dumps(value: Any) -> tuple[str, np.ndarray]:
    """The JSON, and the bytes of the arrays that it points to."""
    arrays = bytearray()
    text = json.dumps(_encoded(value, arrays))
    return text, np.frombuffer(arrays, np.uint8)


def loads(text: str, arrays: np.ndarray, named: Collection[str] = ()) -> Any:
    """The value again. An object of one of the `named` types becomes a map that has its "type"."""
    return json.loads(text, object_hook=lambda entry: _decoded(entry, arrays, named))


def _encoded(value: Any, arrays: bytearray) -> Any:
    """A value as JSON holds it. It appends to `arrays`."""
    match value:
        case np.generic():
            return value.item()
        case None | int() | float() | str():
            return value
        case list():
            return [_encoded(item, arrays) for item in value]
        case tuple():
            return {"tuple": _encoded(list(value), arrays)}
        case dict():
            return {"map": [[key, _encoded(item, arrays)] for key, item in value.items()]}
        case np.ndarray():  # its order in memory is kept, since rounding in BLAS depends on it
            start = len(arrays)
            order = "F" if value.flags.fnc else "C"
            arrays += value.tobytes(order)  # type: ignore[arg-type]
            return {"array": [value.dtype.str, value.shape, order, start]}
    csr = value.tocsr()
    return {"csr": _encoded([csr.data, csr.indices, csr.indptr, csr.shape], arrays)}


def _decoded(entry: dict[str, Any], arrays: np.ndarray, named: Collection[str]) -> Any:
    [(kind, parts)] = entry.items()
    if kind == "array":
        dtype, shape, order, start = parts
        if np.dtype(dtype).kind not in "biufM":
            raise ValueError(f"it holds an array of {dtype}")
        return np.frombuffer(arrays, dtype, prod(shape), start).copy().reshape(shape, order=order)
    if kind == "csr":
        from scipy.sparse import csr_array

        matrix = csr_array(tuple(parts[:3]), parts[3])
        matrix.check_format()
        return matrix
    if kind == "tuple":
        return tuple(parts)
    if kind == "map":
        return dict(parts)
    if kind not in named:
        raise ValueError(f"it holds the unknown type {kind!r}")
    return dict(parts) | {"type": kind}
