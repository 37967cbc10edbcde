"""Run NUTS on one form of a model's program, and return the draws in the oracle's coordinates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from plumbfit.design.stats import Rows
from plumbfit.inference.oracle.chains import Chains, draw_weights, flat
from plumbfit.inference.oracle.dense import Dense
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.oracle.modes import LatentOracle
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.sampler import pricing
from plumbfit.inference.sampler.chart import GENTLE, Attempt, attempts_on, of_hypers
from plumbfit.inference.sampler.freezing import frozen_for
from plumbfit.inference.sampler.kernel import Site, Target, run
from plumbfit.inference.sampler.packing import Packed, diagonal_at, pack, whitens_singly
from plumbfit.inference.sampler.pilot import PilotChart
from plumbfit.inference.sampler.sizes import Sizes
from plumbfit.models.arguments import Data
from plumbfit.models.program import Program

# With more weights than these in c, or in e, whitening them costs more than drawing them exactly.
WHITENED_C, WHITENED_E = 48, 1000
MARKS = 10_000  # few enough that rounding almost never changes a mark
PILOTS, PILOT_SHAPE = 2, (2, 200)  # the runs that a horseshoe's chart is learnt from


def forms_of(route: Route) -> tuple[str, ...]:
    """The forms that can sample a route's model, the default first unless a map is frozen."""
    if isinstance(route, Dense):  # the fast forms know only the noises that are built in
        return ("plain",)
    if route.heavy or not route.gaussian:
        return ("whitened", "plain")
    if whitens_singly(route):
        return ("whitened", "collapsed", "plain")
    large = route.size > WHITENED_C or len(route.outer) > WHITENED_E
    if route.spec.free and (route.factors or large):
        return ("collapsed", "whitened", "plain")
    return ("whitened", "collapsed", "plain")


def sample(
    oracle: Oracle,
    design: Any,
    rows: Callable[[], Rows],
    shape: tuple[int, int],
    seed: int,
    form: str | None = None,
    room: Sizes | None = None,
) -> Chains:
    """So many chains and draws. Only the plain form asks for the `rows`.

    Models that are given the same `room` share a compilation.
    """
    route = oracle.route
    usable = forms_of(route)
    frozen = None
    if (form or usable[0]) == "whitened" or (not form and pricing.is_quicker_frozen(route)):
        frozen = frozen_for(oracle)
    form = form or ("whitened" if frozen else usable[0])
    if route.gaussian and not route.spec.free and (form == "collapsed" or not route.dimension):
        raise ValueError(f"the {form} form leaves NUTS nothing to sample here; use method='exact'")
    if form not in usable:
        cause = "is too slow for large crossed factors" if route.heavy else "cannot take this noise"
        raise ValueError(f"the {form} form {cause}; use {usable[0]!r}")
    seeds = _seeds(route, seed)
    if form == "plain":
        return _plain(oracle, Program.of(route.spec, design, rows(), oracle.theta), shape, seeds)
    stand_in = oracle.modes[0].gaussian if isinstance(oracle, LatentOracle) else None
    packed = pack(route, oracle.theta, stand_in, room, frozen)
    return _from_sums(oracle, packed, form, shape, seeds)


def _seeds(route: Route, seed: int) -> list[int]:
    """The user's seed, and a mark of the rows that neither their order nor their units change.

    In NUTS's coordinates all models of one size look alike. On the seed alone they would share
    their Monte Carlo errors, and so their false alarms, for everyone who keeps the default.
    """
    root = route.stats.root
    lengths = np.linalg.norm(root, axis=0)
    cosines = root[:, -1] @ root / np.maximum(lengths * lengths[-1], np.finfo(float).tiny)
    return [seed, route.stats.n, round(MARKS * float(cosines @ cosines))]


def _from_sums(
    oracle: Oracle, packed: Packed, form: str, shape: tuple[int, int], seeds: list[int]
) -> Chains:
    route = oracle.route
    families = packed.layout.families
    order = [i for family in families for i in family.hypers]
    sites = tuple(Site(family.site, (len(family.hypers),)) for family in families)
    if form == "collapsed":
        target = Target(packed.collapsed, packed.layout, sites, ("theta",))
    else:
        sites += (Site("xi", (packed.size,)),)
        target = Target(packed.whitened, packed.layout, sites, ("theta", "weights"))

    data = packed.collapsed_data if form == "collapsed" else packed.data
    pricing.foresee(route, data, form, shape)
    if route.spec.has_marginals:
        attempts = of_hypers(oracle, order).attempts()
    else:
        chart, data = _piloted(oracle, order, target, data, seeds)
        attempts = attempts_on(chart, gently=True)
    if route.heavy or data.frozen or (route.gaussian and not route.spec.free):
        attempts = [attempt.within_a_lap(target.size) for attempt in attempts]

    thin = pricing.steps_for_a_draw(route, form)
    result, stats = run(target, data, attempts, shape, seeds, thin)
    if form == "collapsed":
        drawn = draw_weights(route, result["theta"], np.random.default_rng([*seeds, 1]))
        return replace(drawn, form=form, stats=stats)
    coordinates = result["weights"].take(packed.places, axis=2)
    others = result["weights"][..., : route.kept_effects].copy()
    largest = None if packed.largest is None else result["weights"][..., packed.largest].copy()
    return Chains(result["theta"], coordinates, form, stats, others, largest)


def _piloted(
    oracle: Oracle, order: list[int], target: Target, data: Data, seeds: list[int]
) -> tuple[PilotChart, Data]:
    """A horseshoe's chart, and the data with any weights' means, after some short runs."""
    chart = PilotChart.first(oracle, order)
    for turn in range(PILOTS):
        pilot, _ = run(target, data, [Attempt(chart, GENTLE)], PILOT_SHAPE, [*seeds, 10 + turn])
        chart = chart.learnt(oracle, order, flat(pilot["theta"]))
        if data.diagonal and "weights" in pilot:
            data = data._replace(diagonal=diagonal_at(data, flat(pilot["weights"]).mean(axis=0)))
    return chart, data


def _plain(oracle: Oracle, program: Program, shape: tuple[int, int], seeds: list[int]) -> Chains:
    """Sample the row-by-row program, with `w` scaled by its posterior at the peak."""
    route = oracle.route
    spec = route.spec
    M = len(spec.names)
    mean, steps = oracle.at_peak.axes()
    chart = of_hypers(oracle, spec.free).chart
    chart = chart.extended(spec.written(mean), spec.written.linear(steps).T)

    names = program.sites
    effects = [
        Site(f"z({v.name})", s) for v, s in zip(spec.varying, route.stats.shape, strict=True)
    ]
    sites = (*(Site(names[i], ()) for i in spec.free), Site("w", (M,)), *effects)
    target = Target(lambda *_: program(), None, sites, tuple(site.name for site in sites))
    result, stats = run(target, None, attempts_on(chart, gently=bool(spec.free)), shape, seeds)

    theta = np.tile(oracle.theta, (*shape, 1))
    for i in spec.free:
        theta[..., i] = spec.hypers[i].unstated(result[names[i]])
    working = [
        (flat(result[site.name]) @ varying.root(flat(theta)).mT).reshape(*shape, -1)
        for site, varying in zip(effects, spec.varying, strict=True)
    ]
    others = np.concatenate([theta[..., :0], *(working[f] for f in route.kept)], axis=2)
    largest = None if route.eliminated is None else working[route.eliminated]
    coordinates = spec.written.invert(flat(result["w"])).reshape(*shape, M)
    return Chains(theta, coordinates, "plain", stats, others, largest)
