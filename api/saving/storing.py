"""From a result to the record that `schema` lays out."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.linalg import qr

from plumbfit.analysis.result import Remarks, Result
from plumbfit.design.clock import Clock
from plumbfit.design.design import Design
from plumbfit.design.matrix import Arrays
from plumbfit.design.noise_design import NoiseDesign
from plumbfit.design.stats import Stats
from plumbfit.design.terms import Terms
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.verifier.verdict import Check, Verdict
from plumbfit.models.noise import Noise
from plumbfit.models.priors import Normal, Prior
from plumbfit.models.reading import Stated
from plumbfit.models.recipe import Recipe
from plumbfit.models.spec import Spec
from plumbfit.saving.columns import store_rows, store_schema
from plumbfit.saving.schema import BASES, SCHEMA, section
from plumbfit.saving.tabulating import tabulated

Record = dict[str, Any]


def stored(result: Result, remarks: Remarks) -> Record:
    """The record of a result. It holds the rows if the result does."""
    problem = result.problem
    has_rows = problem.source is not None
    return section(
        "fit",
        recipe=problem.recipe and _recipe(problem.recipe),
        design=_design(problem.design, has_rows),
        priors=_priors(problem.spec),
        sums=_sums(problem.stats, has_rows),
        rows=_rows(problem.design, problem.source) if has_rows else None,
        model_notes=problem.notes,
        posterior=_posterior(result.posterior, problem.spec, problem.needs_rows and not has_rows),
        verdict=result.verdict and _verdict(result.verdict),
        audit=result.audit and _check(result.audit),
        notes=remarks.notes,
        unchecked=remarks.unchecked,
    )


def _recipe(recipe: Recipe) -> Record:
    return section(
        "recipe",
        formula=recipe.formula,
        priors=[[name, *_stated(prior)] for name, prior in recipe.priors],
        hyper=recipe.hyper,
        weights=recipe.weights,
        se=recipe.se,
        missing=recipe.missing,
        noise=recipe.noise,
    )


def _stated(prior: Stated) -> list[Any]:
    """A user's prior, as its kind and then its parts."""
    if isinstance(prior, Prior):
        return ["family", prior.family, prior.parameters]
    if isinstance(prior, Normal):
        return ["normal", prior.loc, prior.scale, prior.joint, prior.family, prior.df]
    return ["value", prior]


def _design(design: Any, has_rows: bool) -> Record:
    if not isinstance(design, Design):
        return section("matrix design", names=design.names, weights=design.weights, se=design.se)
    factors = [
        section("factor", levels=f.levels.labels, bases=[_bases(side) for side in f.sides])
        for f in design.factors
    ]
    return section(
        "formula design",
        formula=design.formula.text,
        dot=design.formula.dot or (),
        constants=design.formula.constants,
        learnt=dict(design.target.learnt),
        schema=store_schema(design, has_rows),
        shift=design.shift,
        weights=design.weights,
        se=design.se,
        missing=design.missing,
        bases=_bases(design.terms),
        factors=factors,
        noise=design.noise and _noise_design(design.noise),
        typical={name: (x.n, x.mean, x.variance, x.values) for name, x in design.typical.items()},
    )


def _noise_design(design: NoiseDesign) -> Record:
    formula, clock = design.formula, design.clock
    return section(
        "noise design",
        formula=formula.text,
        learnt=dict(formula.sd.target.learnt) if formula.sd else {},
        bases=design.sd and _bases(design.sd),
        moments=design.moments,
        series=design.series and design.series.labels,
        clock=clock and _clock(clock),
        visits=design.visits and design.visits.labels,
    )


def _clock(clock: Clock) -> Record:
    return section("clock", **{key: getattr(clock, key) for key in SCHEMA["clock"]})


def _bases(terms: Terms) -> Record:
    kinds = {basis: (kind, names) for kind, (basis, names) in BASES.items()}
    record = {}
    for label, basis in terms.bases.items():
        kind, names = kinds[type(basis)]
        record[label] = section("basis", kind=kind, parameters=[getattr(basis, n) for n in names])
    return record


def _priors(spec: Spec) -> Record:
    hyperparameters = [
        section(
            "hyperparameter",
            name=hyper.name,
            other_name=hyper.twin,
            kind=hyper.kind,
            family=hyper.prior.family,
            parameters=hyper.prior.parameters,
            typical=hyper.typical,
            limits=hyper.limits,
        )
        for hyper in spec.hypers
    ]
    blocks = [
        section(
            "block",
            kind=block.kind,
            label=block.label,
            role=block.role,
            columns=block.columns,
            hyperparameters=block.hypers,
            constants=block.constants,
            originals=block.originals,
        )
        for block in spec.blocks
    ]
    factors = [
        section(
            "factor's prior",
            name=varying.name,
            effects=varying.names,
            basis=varying.basis,
            change=varying.change,
            sds=varying.scale,
            correlated=[(part.columns, part.hypers) for part in varying.correlated],
        )
        for varying in spec.varying
    ]
    return section(
        "priors",
        weights=spec.names,
        hyperparameters=hyperparameters,
        noise=_noise(spec.noise),
        blocks=blocks,
        written=section("affine map", origin=spec.written.origin, basis=spec.written.basis),
        working=section("affine map", origin=spec.working.origin, basis=spec.working.basis),
        factors=factors,
        undetermined=spec.undetermined,
    )


def _noise(noise: Noise) -> Record:
    log_sd = None
    if own := noise.log_sd:
        log_sd = section("log sd", hyperparameters=own.places, basis=own.basis, written=own.written)
    return section(
        "noise",
        kind=noise.kind,
        sigma=noise.sigma,
        others=noise.others,
        labels=noise.labels,
        log_sd=log_sd,
    )


def _sums(stats: Stats, has_rows: bool) -> Record:
    root = stats.root
    if not has_rows and 0 < stats.n <= root.shape[1]:
        # So few rows are their own root. A pivoted QR keeps only what their sums determine.
        triangle, order = qr(root, mode="r", pivoting=True)
        root = triangle[:, np.argsort(order)]
    return section(
        "sums",
        rows=stats.n,
        root=root,
        weight=stats.weight,
        log_weight=stats.log_weight,
        target=stats.target,
        fingerprint=stats.fingerprint,
        factors=stats.shape,
        ZZ=stats.ZZ,
        ZX=stats.ZX,
        pairing=stats.pairing,
        strata=[(key, _sums(stratum, has_rows)) for key, stratum in stats.strata.items()],
    )


def _rows(design: Any, source: Any) -> Record:
    """Return the record of a matrix's rows, or of a table's."""
    if isinstance(source, Arrays):
        return section("matrix rows", Phi=source.rows.X, t=source.rows.t, weight=source.rows.weight)
    return store_rows(design, source)


def _posterior(posterior: Posterior, models_spec: Spec, loses_rows: bool) -> Record:
    points, chains = posterior.points, posterior.chains
    tuning = posterior.tuning and section(
        "tuning",
        effective_parameters=posterior.tuning.effective_parameters,
        converged=posterior.tuning.converged,
        boundary=posterior.tuning.boundary,
    )
    # Even independent draws are kept, since fresh ones would depend on LAPACK's signs.
    draws = section(
        "draws",
        form=chains.form,
        theta=chains.theta,
        coordinates=chains.coordinates,
        effects=chains.others,
        eliminated_effects=chains.largest,
        sampler=chains.stats,
    )
    return section(
        "posterior",
        method=posterior.method,
        seed=posterior.seed,
        shape=posterior.shape,
        dof=posterior.dof,
        priors=None if posterior.spec is models_spec else _priors(posterior.spec),
        theta=points.theta,
        probabilities=points.weight,
        log_evidence=points.log_evidence,
        cdfs=points.cdfs,
        effective=points.effective,
        tuning=tuning,
        draws=draws,
        table=tabulated(posterior) if loses_rows else None,
    )


def _verdict(verdict: Verdict) -> Record:
    return section(
        "verdict",
        checks=[_check(check) for check in verdict.results],
        power=verdict.power,
        oracle=verdict.oracle,
        priors=verdict.priors,
        sites=verdict.sites,
    )


def _check(check: Check) -> Record:
    return section(
        "check",
        check=check.check,
        quantity=check.quantity,
        status=check.status,
        finding=check.finding,
        p_value=check.p_value,
        mcse=check.mcse,
    )
