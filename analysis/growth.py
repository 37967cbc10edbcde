"""Widen a fit for what new rows bring: groups, shrunk categories and a spline's range."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from plumbfit.design.design import Design
from plumbfit.design.levels import Category, Levels
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.routes import widened
from plumbfit.models.names import listed
from plumbfit.models.spec import Spec
from plumbfit.warning_scope import NewLevelWarning, emit_warning

MOST_NAMED = 5  # new levels in one warning


def grown(design: Design, wider: Design, spec: Spec, theta: np.ndarray) -> tuple[Spec, np.ndarray]:
    """The prior over a wider design's columns, and a mask of the columns that are old."""
    widths = np.linalg.norm(spec.written.matrix * spec.sds(theta[None]), axis=1)
    models, copies = wider.terms.inherited(design.terms, widths)
    return spec.grown(wider.names, models, copies), copies == 0


def covering(design: Any, posterior: Posterior, batches: Sequence[Any]) -> tuple[Any, Posterior]:
    """The design and the posterior, knowing the batches' new groups and shrunk categories too."""
    wider = design.covering(batches)
    for before, after in zip(design.factors, wider.factors, strict=True):
        _note_levels(before.name, before.levels, after.levels, "a fresh draw from the population")
    if len(wider.names) == len(design.names):
        return wider, posterior
    for label, basis in design.terms.bases.items():
        if isinstance(basis, Category):
            levels = wider.terms.bases[label].levels
            _note_levels(label, basis.levels, levels, "a fresh weight from the prior")
    spec, old = grown(design, wider, posterior.spec, posterior.centre)
    return wider, posterior.grown(widened(posterior.route, spec, old), old)


def _note_levels(name: str, old: Levels, new: Levels, gets: str) -> None:
    """Warn of any levels that are new, and say what each `gets`."""
    if len(new) > len(old):
        shown = listed(new.text[len(old) :], most=MOST_NAMED)
        emit_warning(
            f"each new level of {name} ({shown}) gets {gets}", NewLevelWarning, stacklevel=7
        )
