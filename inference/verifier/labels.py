"""Match the coordinate labels of another sampler's draws to the model's names and levels."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.models.names import listed

NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d{1,3})?")


def get_labels(site: Any, axis: int) -> list[str]:
    """Return the labels along an axis of a site as text, or [] if the site has none."""
    if not hasattr(site, "dims"):
        return []
    return [_format_label(label) for label in site[site.dims[axis]].values]


def match_labels(site_name: str, labels: list[str], expected: list[str]) -> list[int]:
    """Return the index in `labels` of each expected label.

    Labels match by their text, or else by value, as 4.0 matches 4. A default numbering, or labels
    that do not contradict the expected order, are taken in that order.
    """
    in_order = list(range(len(expected)))
    if len(labels) != len(expected):
        return in_order
    for to_key in (str, _normalize_label):
        indices = {to_key(label): i for i, label in enumerate(labels)}
        found = [indices.get(to_key(label), -1) for label in expected]
        if sorted(found) == in_order:
            return found
    is_numbering = any(list(indices) == [(i + first,) for i in in_order] for first in (0, 1))
    if is_numbering or all(index in (i, -1) for i, index in enumerate(found)):
        return in_order
    raise ValueError(
        f"the labels of {site_name!r} ({listed(labels, most=8)}) match only some of the model's "
        f"({listed(expected, most=8)}); relabel them, or pass an array in the model's order"
    )


def _format_label(label: Any) -> str:
    """Return a label as the model prints a level."""
    if isinstance(label, tuple):
        return ":".join(map(_format_label, label))
    if isinstance(label, np.datetime64):
        return pd.Series([label]).astype(str)[0]
    return label.decode() if isinstance(label, bytes) else str(label)


def _normalize_label(label: str) -> tuple[Decimal | str, ...]:
    """Return the parts of a label such as "a:4.0", with numbers by value and text in lower case."""
    parts = label.split(":")
    return tuple(Decimal(part) if NUMBER.fullmatch(part) else part.lower() for part in parts)
