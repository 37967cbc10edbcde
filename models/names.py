"""The names that users know weights and hyperparameters by."""

from __future__ import annotations

from collections.abc import Sequence

# The textbook's two hyperparameters, by their names as sds and as precisions.
PRECISION_OF = {"sd(w)": "alpha", "sigma": "beta"}
RESERVED = frozenset(["w", "alpha", "beta", "sigma"])


def quoted(name: str) -> str:
    """A weight's name, back-ticked if it would read as a hyperparameter's or as all weights'."""
    return f"`{name}`" if name in RESERVED else name


def correlations_name(effects: Sequence[str], factor: str) -> str:
    """The name of the correlation between some of a factor's effects."""
    return f"cor({','.join(effects)}|{factor})"


def listed(names: Sequence[str], most: int = 12) -> str:
    """The first few names, for a message."""
    return ", ".join([*names[:most], "..."] if len(names) > most else names)
