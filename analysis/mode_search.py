"""Report where the search for other modes of the posterior was reduced to limit its cost."""

from __future__ import annotations

from typing import Any

from plumbfit.analysis.resolution import has_unknown_length
from plumbfit.inference.oracle.latent import LatentRoute
from plumbfit.inference.oracle.modes import STARTS, count_rival_starts
from plumbfit.inference.oracle.optimise import is_full_scan_affordable
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.oracle.scans import list_smoothing_hypers
from plumbfit.models.latent import Student


def describe_reduced_searches(design: Any, solver: Route) -> list[str]:
    """Return a sentence for each reduced search, for the verdict or for a fit's notes."""
    if not solver.stats.n or not solver.is_whole:
        return []
    spec = solver.spec
    varying = {*spec.free, *spec.tuned}
    sentences = [
        f"{atom.label} has the most columns allowed, so the search for other modes left out its "
        "shortest length scales"
        for atom, basis in design.processes
        if basis.at_limit and has_unknown_length(design, spec, atom)
    ]
    if isinstance(solver, LatentRoute):
        start_count = count_rival_starts(solver)
        if isinstance(solver.noise, Student) and 0 < start_count < STARTS:
            sentences.append(
                "to limit its cost, the search for other modes was reduced from "
                f"{STARTS} starting points to {start_count}"
            )
        return sentences
    may_be_multimodal = spec.has_marginals and varying - {spec.noise.sigma}
    if may_be_multimodal and not is_full_scan_affordable(solver, sorted(varying)):
        has_smooths = varying & list_smoothing_hypers(spec)
        extent = "reduced to the hyperparameters of bases and ridges" if has_smooths else "skipped"
        sentences.append(f"to limit its cost, the search for other modes was {extent}")
    return sentences
