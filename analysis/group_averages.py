"""The group effects' part in an average over the rows of `over=`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from plumbfit.analysis.newrows import Groups, with_groups
from plumbfit.design.averaging import Along, average_group_columns, select_rows
from plumbfit.design.design import Design, Factor
from plumbfit.design.levels import factorise
from plumbfit.models.names import listed
from plumbfit.tables.columns import NoColumnError
from plumbfit.tables.source import Batch, open_source
from plumbfit.warning_scope import NewLevelWarning, emit_warning

MAX_NAMED_LEVELS = 5  # in one warning


def select_factors(design: Design, over: Any, groups: Groups) -> tuple[Factor, ...]:
    """Return the grouping factors whose effects an average over the table `over` includes.

    `groups=True` selects each factor whose columns `over` has.
    """
    excluded = with_groups(design, groups).left_out
    factors = [factor for factor in design.factors if factor.name not in excluded]
    if isinstance(groups, bool | np.bool_):
        return tuple(f for f in factors if over is not None and _has_columns(over, f, design))
    if factors and over is None:
        raise ValueError(f"groups={groups!r} needs over=, whose rows give the levels to average")
    return tuple(factors)


def _has_columns(over: Any, factor: Factor, design: Design) -> bool:
    """Whether `over` has the factor's columns. Those that are predictors too may be set instead."""
    names = [name for name in factor.by if name not in design.formula.predictors] or factor.by
    try:
        open_source(over, list(names), labels=names)
    except NoColumnError:
        return False
    return True


class GroupAverage:
    """Accumulates each factor's design matrix Z, summed over rows at each of some settings."""

    def __init__(
        self, design: Design, included: Sequence[Factor], settings: Batch, along: Along | None
    ) -> None:
        self._factors = design.factors
        self._settings = settings
        self._along = along
        self._levels = {factor: factor.levels for factor in included}  # extended by new levels
        # For each factor, blocks of (values, setting indices, effect indices).
        self._entries: dict[Factor, list[tuple[np.ndarray, ...]]] = {f: [] for f in included}

    def add_batch(self, rows: Batch) -> None:
        """Add the sums over `rows`. A grouping column that the settings set has their value."""
        for factor in self._entries:
            set_columns = [self._settings.decode(n) for n in factor.by if n not in rows.columns]
            codes = factorise(set_columns)[0] if set_columns else np.zeros(len(self._settings), int)
            for code in range(codes.max() + 1):
                self._add_settings(factor, rows, np.flatnonzero(codes == code))

    def _add_settings(self, factor: Factor, rows: Batch, indices: np.ndarray) -> None:
        """Add the sums at the settings `indices`, which agree in the factor's grouping columns."""
        from scipy.sparse import csc_array

        setting = self._settings.take(np.full(len(rows), indices[0]))
        sources = [rows if name in rows.columns else setting for name in factor.by]
        codes, labels = factorise(list(map(Batch.decode, sources, factor.by)))
        levels = self._levels[factor] = self._levels[factor].extended(labels)
        membership = csc_array((np.ones(len(rows)), (codes, np.arange(len(rows)))))
        background = partial(select_rows, rows, membership)
        sums = average_group_columns(factor, self._settings.take(indices), background, self._along)
        row, level, effect = np.nonzero(sums)
        effect_indices = levels.find(labels)[level] * sums.shape[2] + effect
        self._entries[factor].append((sums[row, level, effect], indices[row], effect_indices))

    def build_sums(self) -> tuple[Any, ...]:
        """Return a sparse (settings, effects) matrix for every factor; none if none is included."""
        return tuple(map(self._build_matrix, self._factors)) if self._entries else ()

    def _build_matrix(self, factor: Factor) -> Any:
        from scipy.sparse import csr_array

        levels = self._levels.get(factor, factor.levels)
        shape = len(self._settings), len(levels) * len(factor.names)
        if factor not in self._entries:
            return csr_array(shape)
        if new := levels.text[len(factor.levels) :]:
            emit_warning(
                f"each new level of {factor.name} ({listed(new, most=MAX_NAMED_LEVELS)}) in over= "
                "gets a fresh draw from the population",
                NewLevelWarning,
                stacklevel=7,
            )
        values, *indices = map(np.concatenate, zip(*self._entries[factor], strict=True))
        return csr_array((values, tuple(indices)), shape)
