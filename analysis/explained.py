"""R²: the share of a new observation's variance, over the fitted rows, that the model explains.

That variance is the population curve's, plus the group effects', plus the noise's. The marginal R²
is the first part's share, and the conditional that of the first two (Nakagawa and Schielzeth 2013;
Johnson 2014). Each is a function of the weights and θ, and so has a posterior (Gelman et al. 2019).
An offset is known, not explained, so on either scale it is held at its mean.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from plumbfit.analysis.links import (
    MAX_POLE_PROBABILITY,
    Link,
    compute_pole_probability,
    resolve_link,
    tails,
)
from plumbfit.analysis.prediction import SUMMARY
from plumbfit.analysis.problem import Problem
from plumbfit.analysis.result import Result
from plumbfit.analysis.satterthwaite import rescale_draws
from plumbfit.design.bases import Linear
from plumbfit.design.design import Design
from plumbfit.design.series import distinct
from plumbfit.design.stats import Rows
from plumbfit.inference.oracle.chains import flat
from plumbfit.inference.oracle.dense import Dense
from plumbfit.inference.oracle.posterior import NUDGE, Posterior
from plumbfit.inference.oracle.query import Query
from plumbfit.models.latent import Student

CELLS = 2**17  # draws times rows at once
KINDS = ["conditional", "marginal"]


def r2(result: Result, prob: float, scale: str) -> pd.DataFrame:
    """A row for each kind of R² that the model has."""
    link, ends = resolve_link(result.problem, scale), tails(prob)
    posterior = result.posterior
    if result.problem.stats.n < 2:
        raise ValueError("R² is a share of the variance between rows, and needs two or more")
    shares = partial(_of_target, result)
    if link and not link.is_affine:
        shares = partial(_of_response, result, link, _compute_mean_offset(result.problem))
    coordinates = flat(posterior.chains.coordinates)
    at_centre = shares(posterior.centre[None], posterior.mean[None])

    def errors(moved: np.ndarray) -> np.ndarray:
        """The delta method's, along random directions of the tuned hyperparameters' errors."""
        return (shares(_nudged(posterior, len(moved)), moved) - at_centre) / NUDGE

    if posterior.by_likelihood:
        changes = errors(posterior.mean + NUDGE * (coordinates - posterior.mean))
        [mean], sd = at_centre, np.sqrt(np.mean(changes**2, axis=0))
        values = [mean, sd, *(np.clip(mean + ndtri(p) * sd, 0, 1) for p in ends)]
    else:
        draws = shares(flat(posterior.chains.theta), coordinates)
        if posterior.spec.tuned:  # a σ that counted as known would leave R² almost no error
            draws = np.clip(draws + errors(np.tile(posterior.mean, (len(draws), 1))), 0, 1)
        values = [draws.mean(axis=0), draws.std(axis=0), *np.quantile(draws, ends, axis=0)]
    table = pd.DataFrame(np.column_stack(values), KINDS, SUMMARY)
    return table if result.design.factors else table[:1]


def importance(result: Result, prob: float) -> pd.DataFrame:
    """The sd over the rows of each predictor's part of the curve, the largest first.

    Predictors that interact count as one. A number with one column keeps its weight's sign.
    """
    posterior = result.posterior
    if result.problem.stats.n < 2:
        raise ValueError("importance is measured over the fitted rows, and needs two or more")
    root, means = _column_spread(result.problem)
    working = posterior.spec.working
    weights = working(flat(posterior.chains.coordinates))
    rows = {}
    for label, (own, signed) in _parts(result.design).items():
        draws = np.sqrt(_variance(root[:, own], means[own], weights[:, own]))
        if signed:
            coefficient = Query(working.origin[own], working.matrix[own])
            signed_weights = rescale_draws(posterior, coefficient, weights[:, own])
            draws = np.sqrt(_variance(root[:, own], means[own], signed_weights))
            draws *= np.sign(signed_weights[:, 0])
        rows[label] = [draws.mean(), draws.std(), *np.quantile(draws, tails(prob))]
    table = pd.DataFrame(list(rows.values()), list(rows), SUMMARY)
    return table.sort_values("mean", key=abs, ascending=False, kind="stable")


def _parts(design: Any) -> dict[str, tuple[np.ndarray, bool]]:
    """The columns of each set of predictors that share terms, and whether a sign means anything."""
    from scipy.cluster.hierarchy import DisjointSet

    if not isinstance(design, Design):
        return {name: (np.array([j]), True) for j, name in enumerate(design.names)}
    pieces = [piece for piece in design.terms.pieces if piece.term.atoms]
    joined = DisjointSet(name for piece in pieces for name in piece.term.columns)
    for piece in pieces:
        for name in piece.term.columns:
            joined.merge(piece.term.columns[0], name)
    members = defaultdict(list)
    for piece in pieces:
        members[joined[piece.term.columns[0]]].append(piece)
    parts = {}
    for own in members.values():
        columns = np.concatenate([np.arange(p.where.start, p.where.stop) for p in own])
        signed = len(columns) == 1 and all(isinstance(basis, Linear) for basis in own[0].bases)
        names = dict.fromkeys(name for piece in own for name in piece.term.columns)
        parts[own[0].term.label if signed else f"{' with '.join(names)} (size)"] = columns, signed
    return parts


def _nudged(posterior: Posterior, n: int) -> np.ndarray:
    """Values of θ whose errors about the estimate are NUDGE times the estimate's own."""
    steps = posterior.nudged.theta - posterior.centre if posterior.nudged else np.zeros((1, 1))
    standard = np.random.default_rng([posterior.seed, 10]).standard_normal((n, len(steps)))
    return posterior.centre + standard @ steps


def _of_target(result: Result, theta: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """(T, KINDS), from the sums."""
    posterior, stats = result.posterior, result.problem.stats
    spec = posterior.spec
    curve = _variance(*_column_spread(result.problem), spec.working(coordinates))
    groups = np.zeros(len(theta))
    for f, varying in enumerate(spec.varying):
        root = varying.root(theta)
        groups += np.sum(root * (stats.level_grams(f).sum(axis=0) @ root), (1, 2)) / stats.weight
    noise = sum(spec.noise.variance(theta, rows) @ counts for rows, counts in _kinds(result))
    noise /= stats.weight
    if np.isinf(noise).any():
        raise ValueError("Student-t noise with nu of 2 or less has no variance, and so no R²")
    if posterior.by_likelihood and len(spec.hypers) == 1 and spec.tuned:  # so that it is lm's
        noise *= min(posterior.dof, stats.n) / (stats.n - 1)
    return np.column_stack([curve + groups, curve]) / (curve + groups + noise)[:, None]


def _column_spread(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """R and m, such that the working columns' covariance over the rows is RᵀR − m mᵀ."""
    design, stats = problem.design, problem.stats
    root = stats.root[:, :-1] / np.sqrt(stats.weight)
    if isinstance(design, Design) and design.terms.constant.any():
        ones = root @ design.terms.constant
        root, means = root - np.outer(ones, ones @ root), np.zeros(root.shape[1])
    else:  # the sums do not hold the columns' means
        means = sum(rows.weight @ rows.X for rows in problem.chunks()) / stats.weight
    unbiased = np.sqrt(stats.n / (stats.n - 1))
    return unbiased * root, unbiased * means


def _variance(root: np.ndarray, means: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(T,): that of some columns times each set of their weights."""
    if len(root) > root.shape[1]:
        root = np.linalg.qr(root, mode="r")
    return np.maximum(np.sum((weights @ root.T) ** 2, axis=1) - (weights @ means) ** 2, 0)


def _kinds(result: Result) -> Iterator[tuple[Rows, np.ndarray]]:
    """Rows that have every sd that the noise takes, and the total precision weight of each kind."""
    problem, stats = result.problem, result.problem.stats
    design = problem.design.noise
    if isinstance(result.posterior.route, Dense):
        yield from ((rows, rows.weight) for rows in _few_at_a_time(result))
    elif design and design.spread_columns and not stats.strata:
        rows = problem.rows()
        assert rows.noise is not None
        visit = rows.noise.time if design.visits else np.zeros(len(rows))
        kind, examples = distinct(np.column_stack([rows.noise.U, visit]))
        counts = np.bincount(kind) * rows.weight[examples]
        for part in np.array_split(np.arange(len(examples)), len(examples) // _step(result) + 1):
            yield rows[examples[part]], counts[part]
    else:
        counts = np.array([sums.n for sums in stats.strata.values() or [stats]])
        ones = np.ones(len(counts))
        noise = design and design.blank(len(counts))
        if stats.strata:
            noise = replace(noise, U=np.array(list(stats.strata)))
        yield Rows(ones[:, None], ones, ones, (), ones, noise=noise), counts


def _step(result: Result) -> int:
    return max(CELLS // len(flat(result.posterior.chains.theta)), 1)


def _few_at_a_time(result: Result) -> Iterator[Rows]:
    step = _step(result)
    for rows in result.problem.chunks():
        yield from (rows[start : start + step] for start in range(0, len(rows), step))


def _compute_mean_offset(problem: Problem) -> float:
    """Return the offset's mean over the fitted rows, under their precision weights."""
    if not problem.design.formula.offsets:
        return 0.0
    return sum(rows.weight @ rows.known for rows in problem.chunks()) / problem.stats.weight


def _of_response(
    result: Result, link: Link, offset: float, theta: np.ndarray, coordinates: np.ndarray
) -> np.ndarray:
    """(T, KINDS) with the link undone, from the rows."""
    spec = result.posterior.spec
    if isinstance(spec.noise, Student):
        raise ValueError("on the response's scale, Student-t noise has no variance, and so no R²")
    weights = spec.working(coordinates)
    sums = np.zeros((4, len(theta)))
    pole_probability = 0.0
    for rows in _few_at_a_time(result):
        curve = weights @ rows.X.T + offset + result.design.shift
        noise = spec.noise.variance(theta, rows)
        groups = np.zeros(curve.shape)
        for varying, group in zip(spec.varying, rows.groups, strict=True):
            groups += np.sum((group.Z @ varying.root(theta)) ** 2, axis=2)
        if np.isfinite(link.finite_range).any():
            beyond = compute_pole_probability(link, curve, groups + noise)
            pole_probability += beyond.mean(axis=0) @ rows.weight / result.problem.stats.weight
        mean, variance, of_groups = link.decompose_variance(curve, groups, noise)
        sums += np.array([mean, mean**2, variance, of_groups]) @ rows.weight
    if pole_probability > MAX_POLE_PROBABILITY:
        raise ValueError(
            f"the model reaches values of {result.design.target.text} at which the response is "
            "infinite, so on the response's scale it has no variance and no R²; use scale='model'"
        )
    mean, square, variance, of_groups = sums / result.problem.stats.weight
    of_curve = np.maximum(square - mean**2, 0)
    return np.column_stack([of_curve + of_groups, of_curve]) / (of_curve + variance)[:, None]
