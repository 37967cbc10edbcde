"""From a problem to a result, by each of the four methods. Every one is checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from plumbfit.analysis.mode_search import describe_reduced_searches
from plumbfit.analysis.problem import Problem
from plumbfit.analysis.result import Result
from plumbfit.costs import refuse_if_large, warn_if_long
from plumbfit.importing import imported
from plumbfit.inference.oracle import exact, likelihood
from plumbfit.inference.oracle.chains import Chains, flat
from plumbfit.inference.oracle.climbing import NEWTON_UP_TO
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.oracle.importance import FEWEST_POINTS
from plumbfit.inference.oracle.information import undetermined
from plumbfit.inference.oracle.modes import oracle_for
from plumbfit.inference.oracle.points import Points
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.quadrature import MAX_QUADRATURE
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.sampler.sizes import Sizes
from plumbfit.inference.verifier.audit import audit
from plumbfit.inference.verifier.verdict import HYPERS, Check, Verdict
from plumbfit.models.latent import Latent
from plumbfit.models.recipe import BY_EVIDENCE
from plumbfit.models.resolve import resolve
from plumbfit.progress import stage

FACTORING = 3  # copies of a matrix that are held while it is factorised
SEARCH_STEPS = 10  # about, on the way to a peak
REFINED = 10**5  # cells of Φ up to which least squares is refined on the rows


@stage("fitting")
def fit(
    problem: Problem,
    method: str,
    shape: tuple[int, int],
    seed: int,
    form: str | None = None,
    room: Sizes | None = None,
) -> Result:
    """Fit by one method. `shape` is the number of chains, and of draws in each.

    NUTS pads its arrays to fill any `room`.
    """
    spec = problem.spec
    if isinstance(spec.noise, Latent) and method != "nuts":
        raise ValueError(
            f"under the noise {problem.design.noise.formula.text} the posterior has no closed "
            f"form, which {method!r} needs; use method='nuts'"
        )
    if not spec.has_marginals and method != "nuts":
        raise ValueError(
            f"a horseshoe's scales must be sampled, which {method!r} does not do; use "
            "method='nuts', or ard() to tune a scale for each column"
        )
    if method in ("nuts", "exact"):
        _foresee(problem.route, method, shape)
        _check_tunable(problem)
    if method == "nuts":
        return _sample(problem, shape, seed, form, room)
    if method == "exact":
        posterior = exact.exact(problem.route, seed)
    else:
        problem = problem.for_likelihood()
        flat_spec = resolve(problem.design, problem.stats, BY_EVIDENCE, likelihood=True)
        route = problem.route_under(flat_spec)
        _foresee(route, method, shape)
        posterior = likelihood.likelihood(route, method, seed)

    posterior.raise_if_not_finite()
    checked = _audit(problem, posterior.route, posterior.centre)
    if checked.status == "fail":
        raise RuntimeError(f"this fit would be wrong, by a fault in plumbfit: {checked.finding}")
    if _can_be_refined(problem, posterior):
        posterior = likelihood.refined(posterior, problem.design, problem.rows())
    return Result(problem, replace(posterior, shape=shape), audit=checked)


def refit(problem: Problem, before: Posterior) -> Result:
    """Fit as an earlier posterior was fitted, as far as the problem allows."""
    method = before.method
    can_be_exact = len(problem.spec.free) <= MAX_QUADRATURE and problem.route.is_integrable
    if method == "exact" and not can_be_exact:
        method = "nuts"
    form = before.sampled.form if before.sampled else None
    if form == "plain" or (form and problem.route.heavy):
        form = None
    return fit(problem, method, before.shape, before.seed, form)


def before_rows(problem: Problem) -> Result:
    """The prior, as the result of a problem with no rows."""
    if not problem.spec.proper:
        raise ValueError("a flat prior has no distribution before any rows; give proper priors")
    design, stats = problem.design.before_rows(), problem.stats.emptied()
    empty = replace(problem, design=design, stats=stats, source=None, notes=())
    # No rows can tune a hyperparameter, so until some come it keeps its value from these.
    held = problem.spec.holding(problem.start)
    return Result(empty, exact.before_rows(empty.route_under(held)))


@stage("testing the draws")
def verify(problem: Problem, draws: Any, names: Mapping[str, Any] | None) -> Verdict:
    """The verdict on another sampler's draws."""
    from plumbfit.inference.verifier.foreign import read

    oracle, chains, sites = read(problem.route, problem.design.factors, draws, names)
    return replace(_verdict(problem, oracle, chains), sites=sites)


def _foresee(route: Route, method: str, shape: tuple[int, int]) -> None:
    """Speak up if a fit is too large or too long. The sampler foresees its own time."""
    spec = route.spec
    cells = FACTORING * route.size * route.dense_size
    refuse_if_large(f"solving for {route.size:,} weights", cells, "use fewer columns or levels")
    points = SEARCH_STEPS * min(len(spec.free) + len(spec.tuned), NEWTON_UP_TO) ** 2
    remedy = "fewer columns or levels would be quicker"
    if method == "nuts":
        cells = 2 * prod(shape) * (route.dimension + len(spec.hypers))
        refuse_if_large(f"{prod(shape):,} draws", cells, "ask for fewer")
        points += FEWEST_POINTS if spec.free else 0
    elif method == "exact" and 0 < len(spec.free) <= MAX_QUADRATURE:
        points += exact.CELLS_PER_AXIS ** len(spec.free)
        remedy = "hyper='evidence' would be quicker"
    warn_if_long("this fit", points / route.evaluations_in(1), remedy)


def _check_tunable(problem: Problem) -> None:
    """Refuse to tune an sd that belongs to one row, or variances that cannot be told apart."""
    if problem.spec.tuned and problem.route.gaussian:
        likelihood.check_sd_levels(problem.route)
        if problem.spec.covariances and problem.source is not None:
            undetermined(problem.route)


def _sample(
    problem: Problem, shape: tuple[int, int], seed: int, form: str | None, room: Sizes | None
) -> Result:
    nuts = imported("plumbfit.inference.sampler.nuts")
    route = problem.route
    oracle = oracle_for(route, shape[0] * shape[1])
    chains = nuts.sample(oracle, problem.design, problem.rows, shape, seed, form, room)
    theta = flat(chains.theta) if problem.spec.free else oracle.theta[None]
    points = Points.equal(theta, oracle.points.log_evidence)
    kept = replace(chains, largest=None) if route.gaussian else chains  # or it is drawn afresh
    posterior = Posterior(route, "nuts", points, seed, oracle.tuning, kept, shape=shape)
    posterior.raise_if_not_finite()
    return Result(problem, posterior, _verdict(problem, oracle, chains))


@stage("verifying")
def _verdict(problem: Problem, oracle: Oracle, chains: Chains) -> Verdict:
    from plumbfit.inference.verifier.verify import verify

    reduced = describe_reduced_searches(problem.design, oracle.route)
    extra = [Check("modes", HYPERS, "not tested", sentence) for sentence in reduced]
    if problem.stats.n and oracle.route.gaussian:  # the other tests go straight to the rows
        extra.append(_audit(problem, oracle.route, oracle.theta))
    verdict = verify(oracle, chains, extra, _sampled_effects(problem, chains))
    return replace(verdict, priors=problem.priors)


def _sampled_effects(problem: Problem, chains: Chains) -> list[str]:
    """The names of the group effects that a sampler drew, in the order of the chains."""
    if chains.form == "collapsed" or chains.others is None:
        return []
    drawn = list(problem.route.kept)
    if chains.largest is not None:
        drawn.append(problem.route.factors[0])
    return [
        f"({name} | {factor.name}) at {level}"
        for factor in (problem.design.factors[f] for f in drawn)
        for level in factor.levels.text
        for name in factor.names
    ]


def _audit(problem: Problem, route: Route, theta: np.ndarray) -> Check:
    checked = audit(route, theta, problem.design, problem.source)
    if checked.status == "fail":
        problem.check_unchanged()  # in which case the fault is not the route's
    return checked


def _can_be_refined(problem: Problem, posterior: Posterior) -> bool:
    """Whether it is plain least squares, on rows few enough to go over again."""
    plain = posterior.by_likelihood and len(posterior.spec.hypers) == 1
    few = problem.stats.n * len(problem.spec.names) <= REFINED
    return plain and few and problem.source is not None and posterior.route.rows is None
