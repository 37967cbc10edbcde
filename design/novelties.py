"""What new rows may bring that a design has to grow for: levels, and a spline's wider range."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from plumbfit.design.bases import Basis
from plumbfit.design.levels import Category
from plumbfit.design.splines import Spline
from plumbfit.design.typical import Typical, merged


@dataclass(frozen=True)
class Novelties:
    """The labels and ranges in some rows, whether or not the design knows them already."""

    groups: dict[tuple[str, ...], list[Any]] = field(default_factory=dict)  # by a factor's columns
    categories: dict[str, list[Any]] = field(default_factory=dict)  # by the atom's label
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)  # by the spline's label
    typical: dict[str, Typical] = field(default_factory=dict)  # by the column

    def __add__(self, other: Novelties) -> Novelties:
        """What both sets of rows hold."""
        ranges = dict(self.ranges)
        for label, (low, high) in other.ranges.items():
            own_low, own_high = ranges.get(label, (low, high))
            ranges[label] = (min(own_low, low), max(own_high, high))
        groups = _united(self.groups, other.groups)
        categories = _united(self.categories, other.categories)
        return Novelties(groups, categories, ranges, merged(self.typical, other.typical))

    def grown(self, bases: Mapping[str, Basis]) -> dict[str, Basis]:
        """The categories that gain a level, and the splines, made to reach these rows."""
        grown: dict[str, Basis] = {}
        for label, seen in self.categories.items():
            category = bases[label]
            assert isinstance(category, Category)
            levels = category.levels.extended(seen)
            if levels is not category.levels:
                grown[label] = replace(category, labels=levels.labels)
        for label, (low, high) in self.ranges.items():
            spline = bases[label]
            assert isinstance(spline, Spline)
            grown[label] = spline.covering(low, high)
        return grown


def _united(first: dict[Any, list[Any]], second: dict[Any, list[Any]]) -> dict[Any, list[Any]]:
    """For each key, the labels of both, once each."""
    keys = first | second
    return {key: list(dict.fromkeys(first.get(key, []) + second.get(key, []))) for key in keys}
