"""From the record that `schema` lays out to a result. It builds nothing but our own types."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.analysis.problem import Problem
from plumbfit.analysis.result import Remarks, Result
from plumbfit.design.bases import Linear
from plumbfit.design.clock import Clock
from plumbfit.design.design import Design, Factor
from plumbfit.design.formula import Formula
from plumbfit.design.levels import Levels
from plumbfit.design.matrix import Arrays, MatrixDesign
from plumbfit.design.noise_design import NoiseDesign
from plumbfit.design.noise_formula import parse_noise
from plumbfit.design.parser import parse
from plumbfit.design.periods import recover_fitted_ranges
from plumbfit.design.stats import Rows, Stats
from plumbfit.design.terms import Terms
from plumbfit.design.typical import Typical
from plumbfit.inference.oracle.chains import Chains
from plumbfit.inference.oracle.latent import LatentRoute
from plumbfit.inference.oracle.points import Points
from plumbfit.inference.oracle.posterior import Posterior, Tuning
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.verifier.verdict import Check, Verdict
from plumbfit.models.affine import Affine
from plumbfit.models.blocks import PENALTIES, block_class
from plumbfit.models.hypers import Hyper
from plumbfit.models.latent import Latent
from plumbfit.models.log_sd import LogSd
from plumbfit.models.noise import Noise
from plumbfit.models.noises import added_kinds, noise_class
from plumbfit.models.priors import Normal, Prior
from plumbfit.models.process import PROCESSES
from plumbfit.models.reading import Stated
from plumbfit.models.recipe import Recipe
from plumbfit.models.spec import Spec
from plumbfit.models.varying import Correlated, Varying
from plumbfit.saving.columns import restore_rows, restore_schema
from plumbfit.saving.schema import BASES, FORMAT, SCHEMA
from plumbfit.saving.tabulating import untabulated

Record = dict[str, Any]


def restored(record: Record, version: int = FORMAT) -> Result:
    """Return the result that a record holds. `version` is the format of its file."""
    design = _design(record["design"])
    source = record["rows"] and _source(design, record["rows"])
    if version <= 2 and isinstance(design, Design):
        design = recover_fitted_ranges(design, source)
    spec = _spec(record["priors"])
    if design.names != spec.names:
        raise ValueError("its formula does not give its weights")
    problem = Problem(
        recipe=record["recipe"] and _recipe(record["recipe"]),
        design=design,
        spec=spec,
        stats=_stats(record["sums"]),
        source=source,
        notes=record["model_notes"],
    )
    return Result(
        problem=problem,
        posterior=_posterior(record["posterior"], problem),
        verdict=record["verdict"] and _verdict(record["verdict"]),
        audit=record["audit"] and _check(record["audit"]),
        remarks=Remarks(record["notes"], record["unchecked"]),
    )


def _recipe(record: Record) -> Recipe:
    return Recipe(
        formula=record["formula"],
        priors=tuple((name, _stated(*parts)) for name, *parts in record["priors"]),
        hyper=record["hyper"],
        weights=record["weights"],
        se=record["se"],
        missing=record["missing"],
        noise=record["noise"],
    )


def _stated(kind: str, *parts: Any) -> Stated:
    if kind == "family":
        return Prior(*parts)
    return Normal(*parts) if kind == "normal" else parts[0]


def _design(record: Record) -> Design | MatrixDesign:
    if "formula" not in record:
        return MatrixDesign(record["names"], record["weights"], record["se"])
    bases = _bases(record["bases"])
    varying = [[_bases(side) for side in factor["bases"]] for factor in record["factors"]]
    every = [bases, *(side for sides in varying for side in sides)]
    numbers = {label for side in every for label in side if isinstance(side[label], Linear)}
    formula = parse(record["formula"], tuple(PENALTIES), record["dot"], record["constants"])
    formula = formula.knowing(record["learnt"]).with_numbers(numbers)

    factors = []
    groupings = dict.fromkeys(group.by for group in formula.groups)
    for by, factor, sides in zip(groupings, record["factors"], varying, strict=True):
        groups = [group for group in formula.groups if group.by == by]
        pairs = zip(groups, sides, strict=True)
        parts = tuple((Terms(group.terms, side), group.correlated) for group, side in pairs)
        factors.append(Factor(by, Levels(factor["levels"]), parts))
    return Design(
        formula=formula,
        terms=Terms(formula.terms, bases),
        factors=tuple(factors),
        shift=record["shift"],
        weights=record["weights"],
        se=record["se"],
        missing=record["missing"],
        schema=restore_schema(record["schema"]),
        noise=record["noise"] and _noise_design(record["noise"], formula),
        typical={name: Typical(*parts) for name, parts in record["typical"].items()},
    )


def _noise_design(record: Record, formula: Formula) -> NoiseDesign:
    noise = parse_noise(record["formula"], formula.target, added_kinds())
    terms = None
    if noise.sd:
        sd = noise.sd.knowing(record["learnt"])
        noise, terms = replace(noise, sd=sd), Terms(sd.terms, _bases(record["bases"]))
    clock = record["clock"]
    return NoiseDesign(
        formula=noise,
        sd=terms,
        moments=record["moments"],
        series=record["series"] and Levels(record["series"]),
        clock=clock and Clock(*(clock[key] for key in SCHEMA["clock"])),
        visits=record["visits"] and Levels(record["visits"]),
    )


def _bases(record: Record) -> dict[str, Any]:
    bases = {}
    for label, entry in record.items():
        kind, parameters = entry["kind"], entry["parameters"]
        if kind == "surface":  # whose products' roughness is the sum of their shapes' 1 / sd
            *others, sds = parameters
            kind, parameters = "plate", [*others, np.add.outer(*(1 / sds)).ravel()[1:], None]
        basis, names = BASES[kind]
        bases[label] = basis(**dict(zip(names, parameters, strict=True)))
    return bases


def _spec(record: Record) -> Spec:
    hypers = tuple(
        Hyper(
            name=entry["name"],
            kind=entry["kind"],
            prior=Prior(entry["family"], entry["parameters"]),
            typical=entry["typical"],
            limits=entry["limits"],
            twin=entry["other_name"],
        )
        for entry in record["hyperparameters"]
    )
    blocks = tuple(
        (PROCESSES.get(entry["kind"]) or block_class(entry["kind"]))(
            label=entry["label"],
            columns=entry["columns"],
            hypers=entry["hyperparameters"],
            constants=entry["constants"],
            role=entry["role"],
            originals=entry["originals"],
        )
        for entry in record["blocks"]
    )
    varying = tuple(
        Varying(
            name=entry["name"],
            names=entry["effects"],
            basis=entry["basis"],
            change=entry["change"],
            scale=entry["sds"],
            correlated=tuple(Correlated(*part) for part in entry["correlated"]),
        )
        for entry in record["factors"]
    )
    return Spec(
        names=record["weights"],
        hypers=hypers,
        noise=_noise(record["noise"]),
        blocks=blocks,
        written=Affine(record["written"]["origin"], record["written"]["basis"]),
        working=Affine(record["working"]["origin"], record["working"]["basis"]),
        varying=varying,
        undetermined=record["undetermined"],
    )


def _noise(record: Record) -> Noise:
    own = record["log_sd"]
    log_sd = own and LogSd(own["hyperparameters"], own["basis"], own["written"])
    return noise_class(record["kind"])(record["sigma"], record["others"], record["labels"], log_sd)


def _stats(record: Record) -> Stats:
    return Stats(
        n=record["rows"],
        root=record["root"],
        weight=record["weight"],
        log_weight=record["log_weight"],
        target=record["target"],
        fingerprint=record["fingerprint"],
        shape=record["factors"],
        ZZ=record["ZZ"],
        ZX=record["ZX"],
        pairing=record["pairing"],
        strata={key: _stats(stratum) for key, stratum in record["strata"]},
    )


def _source(design: Design | MatrixDesign, record: Record) -> Any:
    if isinstance(design, MatrixDesign):
        rows = Rows(record["Phi"], record["t"], record["weight"], (), response=record["t"])
        return Arrays(rows, pd.RangeIndex(len(rows)))
    return restore_rows(design, record)


def _posterior(record: Record, problem: Problem) -> Posterior:
    draws, tuning = record["draws"], record["tuning"]
    chains = Chains(
        theta=draws["theta"],
        coordinates=draws["coordinates"],
        form=draws["form"],
        stats=draws["sampler"],
        others=draws["effects"],
        largest=draws["eliminated_effects"],
    )
    points = Points(
        theta=record["theta"],
        weight=record["probabilities"],
        log_evidence=record["log_evidence"],
        cdfs=record["cdfs"],
        effective=record["effective"],
    )
    if tuning:
        tuning = Tuning(tuning["effective_parameters"], tuning["converged"], tuning["boundary"])
    by_nuts = record["method"] == "nuts"
    spec = _spec(record["priors"]) if record["priors"] else problem.spec
    route: Route
    settled = None
    if record["table"]:
        route, settled = untabulated(record["table"], problem, spec)
    elif isinstance(spec.noise, Latent) and problem.source is None and problem.stats.n:
        route = LatentRoute.of(spec, problem.stats, None)
    else:
        route = problem.route_under(spec) if record["priors"] else problem.route
    return Posterior(
        route=route,
        settled=settled,
        method=record["method"],
        points=points,
        seed=record["seed"],
        tuning=tuning,
        sampled=chains if by_nuts else None,
        dof=record["dof"],
        shape=record["shape"],
        stored=None if by_nuts else chains,
    )


def _verdict(record: Record) -> Verdict:
    checks = tuple(_check(entry) for entry in record["checks"])
    return Verdict(checks, record["power"], record["oracle"], record["priors"], record["sites"])


def _check(record: Record) -> Check:
    return Check(
        check=record["check"],
        quantity=record["quantity"],
        status=record["status"],
        finding=record["finding"],
        p_value=record["p_value"],
        mcse=record["mcse"],
    )
