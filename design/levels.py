"""Categories and grouping factors: their levels, and each row's place among them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.design.bases import Basis, Descent, count
from plumbfit.design.comparisons import expand_categories
from plumbfit.design.expressions import reads_as_number
from plumbfit.tables.schema import is_narrow_float, is_subsequence, widen_as_printed

CONTRASTS = ("treatment", "sum", "helmert", "poly", "diff")
SHOWN_LEVELS = 20  # in an error, which then stays a few lines long
ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+][\d:]+)?)?")


class UnknownLevelError(ValueError):
    """A row has a level of a category that the fitted rows did not have."""


def _plain(value: Any) -> Any:
    """A label as a number or text, which JSON can hold."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if isinstance(value, int | float):
        return value
    return str(pd.Series([value]).astype(str)[0])  # a date, say, as pandas prints it


def _key(level: Any) -> Any:
    """One key for 308, 308.0 and "308", since files and frames spell the same level so.

    A time's key is its instant, in whichever zone it is written. Without a zone it counts as UTC.
    """
    if isinstance(level, tuple | list):
        return tuple(map(_key, level))
    if isinstance(level, str):
        if level.removeprefix("-").isdecimal() and str(int(level)) == level:
            return int(level)
        if reads_as_number(level) and repr(float(level)) == level and level != "nan":
            return float(level)
        if time := _parse_time(level):
            return time if time.tzinfo else time.replace(tzinfo=UTC)
        logical = {"true": True, "false": False}
        return logical.get(level.lower(), unicodedata.normalize("NFC", level))
    return level


def _parse_time(label: Any) -> datetime | None:
    """Return a label in ISO 8601 as a time, and None for any other label."""
    if isinstance(label, str) and ISO_TIME.fullmatch(label):
        with suppress(ValueError):  # text such as 2024-13-45
            return datetime.fromisoformat(label)
    return None


def _localize_label(label: Any, levels: list[Any]) -> Any:
    """Return the zoned level whose wall-clock time is the naive `label`; or any other unchanged."""
    naive = _parse_time(label)
    if naive is None or naive.tzinfo:
        return label
    zoned = [(time, level) for level in levels if (time := _parse_time(level)) and time.tzinfo]
    matches = [level for time, level in zoned if time.replace(tzinfo=None) == naive]
    if zoned and len(matches) != 1:
        raise ValueError(f"give the level {label!r} with its UTC offset, as in {zoned[0][1]!r}")
    return matches[0] if matches else label


def _look(level: Any) -> Any:
    """One value for "007", "7" and 7, or "a" and "a ": what other programs turn into each other."""
    if isinstance(level, tuple | list):
        return tuple(map(_look, level))
    if isinstance(level, str):
        level = " ".join(level.split())
        if level.isdecimal():
            return int(level)
        if "." in level and reads_as_number(level):
            return float(level)
    return _key(level)


def to_labels(values: Any) -> list[Any]:
    """Return each value of a typed array as the number or text that pandas prints for it."""
    if is_narrow_float(values.dtype):
        values = widen_as_printed(np.asarray(values))
    return [_plain(value) for value in values.tolist()]


def factorise(columns: Sequence[Any]) -> tuple[np.ndarray, list[Any]]:
    """Each row's code, and the labels that occur: tuples, if there are several columns."""
    codes, values = pd.factorize(columns[0], sort=isinstance(columns[0], pd.Categorical))
    labels = to_labels(expand_categories(values))
    if len(columns) == 1:
        return codes, labels
    # Number each pair of a first label and a combination of the rest, and code those numbers.
    inner, rest = factorise(columns[1:])
    codes, pairs = pd.factorize(codes * len(rest) + inner)
    if len(columns) == 2:
        rest = [(label,) for label in rest]
    return codes, [(labels[pair // len(rest)], *rest[pair % len(rest)]) for pair in pairs]


def ordered(labels: Iterable[Any]) -> list[Any]:
    """Sort labels: numbers by value, then times by instant, then text alphabetically."""

    def rank(key: Any) -> tuple[Any, ...]:
        if isinstance(key, tuple):
            return tuple(map(rank, key))
        if isinstance(key, str):
            return (0, int(key), key) if key.isdecimal() else (2, key)  # 007 is sorted as 7
        return (1, key) if isinstance(key, datetime) else (0, key, "")

    keyed: dict[Any, Any] = {}
    for label in labels:
        twin = keyed.setdefault(_key(label), label)
        if isinstance(twin, str) and isinstance(label, str) and twin != label:
            raise ValueError(
                f"the levels {twin!r} and {label!r} read alike; spell them one way, or apart"
            )
    return [keyed[key] for key in sorted(keyed, key=rank)]


@dataclass(frozen=True)
class Seen:
    """The labels that occur, and their order if the column declares one."""

    labels: frozenset[Any]
    order: tuple[Any, ...] = ()

    @classmethod
    def of(cls, columns: list[Any]) -> Seen:
        """The labels of one column, or the combinations of several."""
        declared = len(columns) == 1 and isinstance(columns[0], pd.Categorical)
        order = to_labels(columns[0].categories) if declared else []
        _, labels = factorise(columns)
        return cls(frozenset(labels), tuple(order))

    def __add__(self, other: Seen) -> Seen:
        """Return the labels of both, in a declared order if both have one. A conflict is sorted."""
        shorter, longer = sorted([self.order, other.order], key=len)
        if not is_subsequence(shorter, longer):
            longer = tuple(ordered({*shorter, *longer}))
        return Seen(self.labels | other.labels, shorter and longer)

    @property
    def logical(self) -> bool:
        """Whether the labels are only true and false."""
        return not self.order and all(isinstance(label, bool) for label in self.labels)

    @cached_property
    def levels(self) -> list[Any]:
        """The labels in their declared order, or else sorted."""
        declared = [label for label in dict.fromkeys(self.order) if label in self.labels]
        return declared or ordered(self.labels)


@dataclass(frozen=True, eq=False)
class Levels:
    """Levels in a fixed order, found by value however a file spells them."""

    labels: list[Any]

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {_key(label): i for i, label in enumerate(self.labels)}

    def __len__(self) -> int:
        return len(self.labels)

    def find(self, labels: Iterable[Any]) -> np.ndarray:
        """Each label's position, or −1."""
        return np.array([self._positions.get(_key(label), -1) for label in labels], np.intp)

    def locate(self, columns: Sequence[Any]) -> np.ndarray:
        """Each row's position, or −1, from the columns that make up its label."""
        codes, labels = factorise(columns)
        return self.find(labels)[codes]

    def extended(self, labels: Iterable[Any]) -> Levels:
        """These levels in their places, followed by any new ones."""
        new = [label for label in labels if _key(label) not in self._positions]
        if not new:
            return self
        looks = {_look(label): label for label in self.labels}
        for label in new:
            if _look(label) in looks:
                raise ValueError(
                    f"the new level {label!r} reads like the fitted level {looks[_look(label)]!r}; "
                    "spell it as that was, or apart from it"
                )
        return Levels([*self.labels, *ordered(new)])

    @property
    def text(self) -> list[str]:
        """Each level as it is printed; a combination is a:b."""
        return [
            ":".join(map(str, label)) if isinstance(label, tuple | list) else str(label)
            for label in self.labels
        ]


@dataclass(frozen=True, eq=False)
class Category(Basis):
    """Contrasts among levels if `reduced`, and otherwise an indicator for each."""

    labels: list[Any]
    contrasts: np.ndarray | None = None  # None: each level against the first
    suffixes: list[str] | None = None  # what each contrast adds to the atom's name
    reduced: bool = field(default=True, kw_only=True)

    @classmethod
    def learn(cls, seen: list[Any], contrasts: Any = None, levels: Any = None) -> Category:
        """Take the levels seen, or those given. `contrasts` is [name, arguments...]."""
        labels = seen if levels is None else [_localize_label(level, seen) for level in levels]
        count(len(labels), "the number of levels (for many, use a group term)")
        if contrasts is None:
            return cls(labels)
        from formulaic.transforms.contrasts import ContrastsRegistry

        name, *arguments = contrasts
        if name not in CONTRASTS:
            raise ValueError("the contrasts are contr.treatment, sum, helmert, poly and diff")
        if name == "treatment" and arguments:
            base = Levels(labels).find([_localize_label(arguments[0], labels)])[0]
            if base < 0:
                raise ValueError(f"{arguments[0]!r} is not among the levels {labels}")
            arguments = [labels[base]]
        scheme = getattr(ContrastsRegistry, name)(*arguments)
        matrix = scheme.get_coding_matrix(labels)
        template = scheme.get_factor_format(labels)
        suffixes = [template.format(name="", field=column) for column in matrix]
        return cls(labels, matrix.to_numpy(float), suffixes)

    @classmethod
    def logical(cls) -> Category:
        """False and True. Their contrast goes by the column's bare name."""
        return cls([False, True], suffixes=[""])

    @property
    def is_logical(self) -> bool:
        """Whether it stands for a column of true and false."""
        return self.suffixes == [""]

    @cached_property
    def levels(self) -> Levels:
        """The labels, ready to be looked up."""
        return Levels(self.labels)

    @property
    def first_level(self) -> int:
        """The level that the first indicator stands for."""
        return 1 if self.reduced else 0

    @property
    def size(self) -> int:
        """One column for each level, less one if it is reduced."""
        return len(self.labels) - self.first_level

    @property
    def smooth(self) -> np.ndarray:
        """No level is under a smooth's learned scale."""
        return np.zeros(self.size, bool)

    @property
    def coding(self) -> np.ndarray:
        """(levels, size): each level's contrasts or indicators."""
        return self._coded(np.arange(len(self.labels))).astype(float)

    def work(self, x: Any) -> np.ndarray:
        """Each row's contrasts or indicators, from its label."""
        return self._coded(self.places(x))

    def places(self, x: Any) -> np.ndarray:
        """Each row's place among the levels. An unknown level is an error."""
        codes, labels = factorise([x])
        positions = self.levels.find(labels)
        if (positions < 0).any():
            raise UnknownLevelError(
                f"the level {labels[positions.argmin()]!r} was not in the fitted data, "
                f"whose levels are {', '.join(self.levels.text[:SHOWN_LEVELS])}"
            )
        return positions[codes]

    def _coded(self, places: np.ndarray) -> np.ndarray:
        if self.reduced and self.contrasts is not None:
            return self.contrasts[places]
        return places[:, None] == np.arange(self.first_level, len(self.labels))

    def inherited(self, old: Category, like: int = 0) -> list[Descent]:
        """Each new level's column is a copy of the level `like`'s."""
        parent = max(like - self.first_level, 0)
        kept = [Descent(j, 0) for j in range(old.size)]
        new = [Descent(parent, 1 + i) for i in range(self.size - old.size)]
        return kept + new

    def names(self, label: str) -> list[str]:
        """g[a] for an indicator, and the like of g[T.b] for a contrast."""
        if not self.reduced:
            return [f"{label}[{level}]" for level in self.levels.text]
        if self.suffixes:
            return [label + suffix for suffix in self.suffixes]
        return [f"{label}[T.{level}]" for level in self.levels.text[1:]]
