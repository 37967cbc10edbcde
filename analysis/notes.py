"""What a reader of a fit's results should know."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from plumbfit.analysis import checking, resolution, summaries
from plumbfit.analysis.mode_search import describe_reduced_searches
from plumbfit.analysis.result import Remarks, Result
from plumbfit.design.periods import describe_guessed_periods
from plumbfit.inference.oracle.completion import find_unshared_correlations
from plumbfit.models.flat import empty_cells
from plumbfit.models.latent import Censored
from plumbfit.models.names import listed


def remarks(result: Result) -> Remarks:
    """The model's notes, those on its estimate, and the findings of a check if that is cheap."""
    if result.remarks:
        saved = result.remarks  # files of formats 1 and 2 have no note on a guessed period
        notes = dict.fromkeys([*saved.notes, *describe_guessed_periods(result.design)])
        return replace(saved, notes=tuple(notes))
    findings, unchecked = checking.cheap_findings(result)
    return Remarks((*besides_findings(result), *findings), unchecked)


def besides_findings(result: Result) -> list[str]:
    """The model's notes, and those on its estimate."""
    notes = [
        *result.problem.notes,
        *describe_guessed_periods(result.design),
        *_on_censoring(result),
        *_on_aliases(result),
        *_on_tuning(result),
        *resolution.notes(result.design, result.posterior),
    ]
    if not result.verdict:  # which reports them itself
        notes += describe_reduced_searches(result.design, result.posterior.route)
    if heavy := summaries.heavy_tailed(result.posterior):
        notes.append(f"{heavy} may have no finite sd or mean: read medians and intervals")
    return notes


def _on_censoring(result: Result) -> list[str]:
    problem = result.problem
    if not isinstance(problem.spec.noise, Censored) or problem.source is None:
        return []
    columns = problem.rows().noise
    assert columns is not None
    return [f"{np.count_nonzero(columns.side):,} of the {problem.stats.n:,} rows are censored"]


def _on_aliases(result: Result) -> list[str]:
    spec = result.posterior.spec
    if not spec.aliased.size:
        return []
    names = listed([spec.names[j] for j in spec.aliased])
    notes = [f"other terms already fit the columns {names}, which are held at zero"]
    if cells := empty_cells(spec, result.design, result.problem.stats):
        notes.append(f"these cells are empty, and cannot be predicted: {listed(cells)}")
    return notes


def _on_tuning(result: Result) -> list[str]:
    tuning = result.posterior.tuning
    notes = []
    if tuning and tuning.boundary:
        note = f"the optimum is on the boundary for {listed(tuning.boundary)}"
        if result.posterior.spec.sigma.name in tuning.boundary:
            note += ": the rows are fitted exactly"
        notes.append(note)
    if tuning and not tuning.converged:
        notes.append("the optimiser did not converge")
    if unshared := find_unshared_correlations(result.posterior.route):
        names = listed([result.posterior.spec.hypers[i].name for i in unshared])
        notes.append(
            f"no subject has both visits of {names}; they are taken as independent given the "
            "other visits"
        )
    return notes
