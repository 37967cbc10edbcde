"""Limits on a model's size that are checked from its design, before any sums are computed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from math import comb, prod

import numpy as np

from plumbfit.design.design import Design, Factor
from plumbfit.design.screening import complete
from plumbfit.design.terms import Terms
from plumbfit.tables.source import Batch, Source

MAX_HYPERPARAMETERS = 2000
MAX_RETAINED_EFFECTS = 12_000  # of the factors after the largest, unless all are nested
PER_COLUMN_PENALTIES = ("ard", "horseshoe")  # which have one hyperparameter for each column


def validate_hyperparameter_count(design: Design) -> None:
    """Raise ValueError if the group terms and penalties alone exceed MAX_HYPERPARAMETERS."""
    counts = {"ard and horseshoe": _count_local_scales(design.terms)}
    for factor in design.factors:
        source = f"the sds and correlations of the effects by {factor.name}"
        counts[source] = sum(_count_group_hyperparameters(*part) for part in factor.parts)
    if (total := sum(counts.values())) > MAX_HYPERPARAMETERS:
        source = max(counts, key=counts.__getitem__)
        raise ValueError(
            f"the model has at least {total:,} hyperparameters; the limit is "
            f"{MAX_HYPERPARAMETERS}. Of these, {counts[source]:,} come from {source}; use fewer "
            "columns there, or one shared sd, as ridge(...) and (1 | g:item) have"
        )


def _count_local_scales(terms: Terms) -> int:
    """Return the number of columns whose penalty gives each its own scale."""
    return sum(
        prod(piece.shape)
        for piece in terms.pieces
        if piece.term.penalty and piece.term.penalty.kind in PER_COLUMN_PENALTIES
    )


def _count_group_hyperparameters(terms: Terms, is_correlated: bool) -> int:
    """Return the number of one group term's sds and correlations, omitting shared sds."""
    plain_count = terms.penalties().count(None)
    return plain_count + is_correlated * comb(plain_count, 2) + _count_local_scales(terms)


def validate_effect_count(
    factors: Sequence[Factor], source: Source, missing: str, weights: str | None
) -> None:
    """Raise ValueError if crossed factors exceed MAX_RETAINED_EFFECTS. Only then are rows read."""
    ranked = sorted(factors, key=_count_effects, reverse=True)
    retained_count = sum(map(_count_effects, ranked[1:]))
    if retained_count <= MAX_RETAINED_EFFECTS:
        return
    paths = source.reduce(partial(_find_level_paths, ranked, missing, weights), _merge_paths)
    for child, parent in pairwise(paths.T):
        if len(np.unique(child * (parent.max() + 1) + parent)) > len(np.unique(child)):
            raise ValueError(
                f"the grouping factors after the largest have {retained_count:,} effects; "
                f"the limit is {MAX_RETAINED_EFFECTS:,}, unless each factor lies within the next"
            )


def _count_effects(factor: Factor) -> int:
    return len(factor.levels) * len(factor.names)


def _find_level_paths(
    factors: Sequence[Factor], missing: str, weights: str | None, batch: Batch
) -> np.ndarray:
    """Return combinations of the factors' level indices that show whether the factors nest."""
    batch, _ = complete(batch, missing, weights)
    if not len(batch):
        return np.empty((0, len(factors)), np.intp)
    indices = [f.levels.locate([batch.decode(name) for name in f.by]) for f in factors]
    return _merge_paths(np.column_stack(indices))


def _merge_paths(*parts: np.ndarray) -> np.ndarray:
    """Return the first path of each level of the first factor, and any one path that differs."""
    paths = np.concatenate(parts)
    _, first, inverse = np.unique(paths[:, 0], return_index=True, return_inverse=True)
    is_different = (paths != paths[first][inverse]).any(axis=1)
    return np.concatenate([paths[first], paths[is_different][:1]])
