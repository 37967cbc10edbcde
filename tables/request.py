"""Find the columns that a formula names among those of a table."""

import difflib
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from plumbfit.tables.columns import NoColumnError

# A message lists so many columns, and so much of each name, to stay readable.
_LISTED_COLUMNS = 30
_LISTED_CHARACTERS = 60


@dataclass(frozen=True)
class Request:
    """The columns wanted from a table; `open_source` explains the fields."""

    names: Sequence[str]
    optional: Sequence[str]
    rest: bool
    labels: Collection[str]
    gaps: bool = False

    @property
    def asked(self) -> list[str]:
        """The columns asked for by name, needed or optional, each once."""
        return list(dict.fromkeys([*self.names, *self.optional]))

    def locate(self, header: Sequence[str], where: str, *, loose: bool = False) -> dict[str, int]:
        """Each wanted column's position. If `loose`, spacing and letter case may differ."""
        unclaimed: dict[str, list[int]] = {}
        for i, name in enumerate(header):
            unclaimed.setdefault(name, []).append(i)
        found = {name: unclaimed.pop(name, []) for name in self.asked}
        if loose:
            for name in self.asked:
                found[name] = found[name] or _claim_alike(name, unclaimed)
        for name in self.names:
            if not found[name]:
                raise NoColumnError(_unknown(name, header, where), name)
        if self.rest:
            found |= {name: places for name, places in unclaimed.items() if name}
        for name, places in found.items():
            if len(places) > 1:
                raise ValueError(f"{where} has {len(places)} columns named {name!r}; rename them.")
        return {name: places[0] for name, places in found.items() if places}

    def keys_in(self, keys: Sequence[Any]) -> dict[str, Any]:
        """Each wanted column's key in a frame or a mapping, whose keys need not be text."""
        places = self.locate([str(key) for key in keys], "The data")
        return {name: keys[i] for name, i in places.items()}


def fold(name: str) -> str:
    """A name less its letter case, spaces and underscores."""
    caseless = unicodedata.normalize("NFKC", name).casefold()
    return "".join(caseless.replace("_", " ").split())


def _claim_alike(name: str, unclaimed: dict[str, list[int]]) -> list[int]:
    """Take out of `unclaimed` the positions of the headings that fold as `name` does."""
    alike = [heading for heading in unclaimed if fold(heading) == fold(name)]
    return [i for heading in alike for i in unclaimed.pop(heading)]


def _unknown(name: str, header: Sequence[str], where: str) -> str:
    """The message for a column that is not there."""
    listed = [repr(heading[:_LISTED_CHARACTERS]) for heading in header[:_LISTED_COLUMNS]]
    shown = ", ".join(listed) or "none"
    if len(header) > len(listed):
        shown += f" and {len(header) - len(listed)} more"
    spelling = {fold(heading): heading for heading in header}
    near = difflib.get_close_matches(fold(name), spelling, n=1)
    step = f"Did you mean {spelling[near[0]]!r}?" if near else "Use those names, or add the column."
    return f"{where} has no column {name!r}. Its columns are {shown}. {step}"
