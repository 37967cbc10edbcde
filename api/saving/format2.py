"""Migrate a record in format 2 to the current format."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.design.levels import factorise
from plumbfit.saving.columns import store_dtype
from plumbfit.saving.schema import section
from plumbfit.tables.schema import DATETIME, DURATION, FLOAT, is_narrow_float

Record = dict[str, Any]

UTC_DATETIME = pd.DatetimeTZDtype("us", "UTC")
# The dtype for each value of "kinds". Format 2 labelled and compared zoned times in UTC.
KIND_DTYPES = {"durations": DURATION, "times with a zone": UTC_DATETIME}
# The end of a quoted time with a UTC offset, beside which format 2 took naive times as UTC.
ZONED_LITERAL = re.compile(r""":\d\d(\.\d+)? ?(Z|[-+]\d\d(:?\d\d)?)\\?['"]""")
# For each section, the keys that format 3 added, with the values that format 2 implies.
ADDED_KEYS: dict[str, Record] = {
    "clock": {"weekdays": None, "time_zone": None, "tolerance": 0.1},
    "table": {"times": None},
}
# For each kind of basis, the parameters that format 3 appended.
ADDED_PARAMETERS: dict[str, list[Any]] = {"fourier": [None], "cyclic": [None]}


def migrate_record(old: Record) -> Record:
    """Return a format 2 record in the current format."""
    posterior = old["posterior"] | {"table": _add_keys("table", old["posterior"]["table"])}
    rows = old["rows"]
    if rows and "formula" in old["design"]:
        dates = old["design"]["dates"]
        rows = {name: x if name in dates else _migrate_column(x) for name, x in rows.items()}
    return old | {"design": _migrate_design(old["design"]), "posterior": posterior, "rows": rows}


def _migrate_column(column: Any) -> Any:
    """Return a saved column with the labels that format 2 gave to its categories.

    Format 2 saved a Categorical of times or of float32 as a plain array of that dtype.
    """
    if not isinstance(column, np.ndarray):
        return column
    if column.dtype.kind in "mM":
        return factorise([pd.Categorical(column)])
    return column.astype(FLOAT) if is_narrow_float(column.dtype) else column


def _add_keys(name: str, old: Record | None) -> Record | None:
    """Return the section `name` with the keys that it lacks, or None if it is absent."""
    return old and ADDED_KEYS[name] | old


def _migrate_design(old: Record) -> Record:
    """Return the design with a schema in place of "kinds" and "dates"."""
    if "formula" not in old:
        return old
    old = {"typical": {}} | old
    factors = [
        factor | {"bases": [_migrate_bases(side) for side in factor["bases"]]}
        for factor in old["factors"]
    ]
    noise = old["noise"] and old["noise"] | {
        "bases": old["noise"]["bases"] and _migrate_bases(old["noise"]["bases"]),
        "clock": _add_keys("clock", old["noise"]["clock"]),
    }
    bases = _migrate_bases(old["bases"])
    return old | {"schema": _infer_schema(old), "bases": bases, "factors": factors, "noise": noise}


def _migrate_bases(old: Record) -> Record:
    """Return the bases with the parameters that they lack."""
    return {
        label: basis | {"parameters": basis["parameters"] + ADDED_PARAMETERS.get(basis["kind"], [])}
        for label, basis in old.items()
    }


def _infer_schema(design: Record) -> Record:
    """Return the dtypes that a design's "kinds", "dates" and bases determine."""
    kinds = design["kinds"]
    formulas = (design["formula"], design["noise"] and design["noise"]["formula"])
    is_naive_utc = bool(ZONED_LITERAL.search(str(formulas)))
    dtypes: dict[str, Any] = dict.fromkeys(
        design["dates"], UTC_DATETIME if is_naive_utc else DATETIME
    )
    dtypes |= {name: KIND_DTYPES[kind] for name, kind in kinds.items() if kind in KIND_DTYPES}
    sides = [design["bases"], *(side for factor in design["factors"] for side in factor["bases"])]
    if design["noise"] and design["noise"]["bases"]:
        sides.append(design["noise"]["bases"])
    for name, basis in (item for side in sides for item in side.items()):
        is_unrecorded = name in kinds and name not in dtypes and name not in design["typical"]
        if basis["kind"] == "category" and is_unrecorded:
            _, labels, _, suffixes, _ = basis["parameters"]
            # The suffix "" marks a logical column. Fractions may have been widened from float32.
            if suffixes != [""] and not any(isinstance(label, float) for label in labels):
                dtypes[name] = pd.CategoricalDtype(pd.Index(labels, object))
    return section(
        "schema",
        dtypes={name: store_dtype(dtype) for name, dtype in dtypes.items()},
        accepts_stored_values=is_naive_utc or not kinds,  # Format 1 recorded no kinds.
    )
