"""Predictions and contrasts at users' rows, exact given each point of θ."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp, ndtri

from plumbfit.analysis import newrows
from plumbfit.analysis.conditioning import Conditioning
from plumbfit.analysis.growth import covering
from plumbfit.analysis.links import Link, described, invert_interval, moments, resolve_link, tails
from plumbfit.analysis.mixture import Mixture, Question, Sample
from plumbfit.analysis.newrows import Groups
from plumbfit.analysis.process_remainder import Located, add_variance, split_contrasts
from plumbfit.analysis.result import Result
from plumbfit.analysis.satterthwaite import has_satterthwaite_dof, rescale_draws
from plumbfit.design.design import Design
from plumbfit.design.formula import squeezed
from plumbfit.design.stats import Rows, Stats
from plumbfit.inference.oracle.chains import flat
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.query import Query
from plumbfit.models.correlated import Serial
from plumbfit.models.latent import Latent, Student
from plumbfit.models.noise import Independent
from plumbfit.warning_scope import NoiseColumnWarning, emit_warning

SUMMARY = ["mean", "sd", "lower", "upper"]
COLUMNS = [*SUMMARY, "curve_sd", "curve_lower", "curve_upper"]
CELLS = 2**21  # nodes times rows, in one mixture
COLUMN_ROUNDING = 1e-13  # relative; a basis rounds differently in batches of different sizes
NO_MOMENTS = (
    "on the response's scale, an observation under Student-t noise has no finite mean or sd, so "
    "those are NaN; read the intervals, or undo the mean on the model's scale for a median"
)


def predict(result: Result, new: Any, **options: Any) -> pd.DataFrame:
    """The tables of `batches`, as one."""
    tables = list(batches(result, new, **options))
    return tables[0] if len(tables) == 1 else pd.concat(tables)


def batches(
    result: Result,
    new: Any,
    prob: float = 0.95,
    groups: Groups = True,
    terms: str | Sequence[str] | None = None,
    scale: str = "model",
) -> Iterator[pd.DataFrame]:
    """A table of COLUMNS for each batch of the rows. An incomplete row gets NaN."""
    new = newrows.or_fitted(result.problem, new)
    link, ends = resolve_link(result.problem, scale), tails(prob)
    design = newrows.with_groups(result.design, groups)
    labels = None
    if terms is not None:
        labels = _term_labels(design, np.ravel(terms).astype(str).tolist())
        design = design.part(labels)
    source = design.open(new, target=False)
    if isinstance(design, Design) and terms is None:
        _note_noise(design, source)

    noise = result.posterior.spec.noise
    names = [*COLUMNS, "curve"] if isinstance(noise, Serial) else COLUMNS
    if isinstance(noise, Student) and link and not link.is_affine:
        emit_warning(NO_MOMENTS, stacklevel=5)
    step = rows_at_once(result.posterior)
    for batch in source.batches():
        wider, posterior = covering(design, result.posterior, [batch])
        part, shift = (None, design.shift) if labels is None else _part(wider, labels)
        _, kept = wider.complete(batch, target=False)
        values = np.full((len(batch), len(names)), np.nan)
        places = np.flatnonzero(kept)
        for chunk in wider.chunks(batch, target=False):
            here, places = np.split(places, [len(chunk)])
            if part is None:
                newrows.check_estimable(posterior, chunk, batch.index[here])
            else:
                chunk = replace(chunk, X=chunk.X @ part)
            for i in range(0, len(chunk), step):
                rows = chunk[i : i + step]
                table = _predicted(wider, posterior, rows, shift, ends, link)
                values[here[i : i + len(rows)]] = table[:, : len(names)]
        yield pd.DataFrame(values, batch.index, names)


def _predicted(
    design: Any,
    posterior: Posterior,
    rows: Rows,
    shift: float,
    ends: tuple[float, float],
    link: Link | None,
) -> np.ndarray:
    """(n, COLUMNS and then the curve's mean)."""
    query, curve = _curve(design, posterior, rows, shift)
    mean, *spread = described(curve, ends, link)

    # Without a precision weight or the sd's columns the noise is unknown, and so, under a link, is
    # the observation's mean.
    table = np.full((len(rows), len(SUMMARY)), np.nan)
    if not link or link.is_affine:
        table[:, 0] = mean
    known = _noise_is_known(posterior, rows)
    if design.noise and design.only is None and not known[rows.weight > 0].all():
        needed = ", ".join(design.noise.spread_columns)
        emit_warning(
            f"without a fitted value of {needed}, an observation's sd is NaN",
            NoiseColumnWarning,
            stacklevel=7,
        )
    if not isinstance(curve, Sample):
        for which, _, observation in _observations(design, posterior, rows, query, curve, known):
            table[which] = np.column_stack(described(observation, ends, link))
    elif known.any():
        drawn = _drawn_observation(design, posterior, rows[known], curve[known], ends, link)
        table[known] = np.column_stack(drawn)
    return np.column_stack([table, *spread, mean])


def log_density(design: Any, posterior: Posterior, rows: Rows, t: np.ndarray) -> np.ndarray:
    """Each new row's predictive log density at t, a target less the design's shift.

    It is NaN where the noise is unknown. Censored rows must say that they are.
    """
    noise = posterior.spec.noise
    density = np.full(len(rows), np.nan)
    known = _noise_is_known(posterior, rows)
    query, curve = _curve(design, posterior, rows, 0.0)
    if isinstance(noise, Latent):
        each = noise.log_density(flat(posterior.chains.theta), rows, t - curve.means)
        return np.where(known, logsumexp(each, axis=0) - np.log(len(each)), np.nan)
    for which, _, observation in _observations(design, posterior, rows, query, curve, known):
        density[which] = observation.log_density(t[which])
    return density


def rescale_row_draws(
    design: Any, posterior: Posterior, rows: Rows, draws: np.ndarray, noisy: bool
) -> np.ndarray:
    """Return the result of `draws_at`, with the Student-t marginals of `predict` after reml."""
    if not has_satterthwaite_dof(posterior):
        return draws
    query, curve = _curve(design, posterior, rows, 0.0)
    if not noisy:
        return rescale_draws(posterior, query, draws, curve)
    known = _noise_is_known(posterior, rows)
    rescaled = draws.copy()
    for which, mean, observation in _observations(design, posterior, rows, query, curve, known):
        mean_query = mean if isinstance(mean, Query) else mean(posterior.centre)
        rescaled[:, which] = rescale_draws(posterior, mean_query, draws[:, which], observation)
    return rescaled


def rows_at_once(posterior: Posterior) -> int:
    """How many rows' mixtures fit in CELLS."""
    by_draws = isinstance(posterior.spec.noise, Latent)
    components = prod(posterior.shape) if by_draws else len(posterior.nodes.weight)
    return max(CELLS // components, 1)


def _curve(design: Any, posterior: Posterior, rows: Rows, shift: float) -> tuple[Query, Mixture]:
    """The curve's query, and its posterior."""
    query = newrows.curve(design, posterior.spec, rows)
    query = replace(query, offset=query.offset + shift)
    return query, _compute_marginals(posterior, query)


def _compute_marginals(posterior: Posterior, query: Query) -> Mixture:
    if isinstance(posterior.spec.noise, Latent):
        return Sample.from_marginals(posterior, query)
    return Mixture.of(posterior, query)


def _noise_is_known(posterior: Posterior, rows: Rows) -> np.ndarray:
    if rows.noise is None and not isinstance(posterior.spec.noise, Independent):
        return np.zeros(len(rows), bool)  # the design is that of the curve alone
    with np.errstate(divide="ignore"):
        return (rows.weight > 0) & ~np.isnan(posterior.spec.noise.sd(posterior.spec.start, rows))


def _observations(
    design: Any, posterior: Posterior, rows: Rows, query: Query, curve: Mixture, known: np.ndarray
) -> Iterator[tuple[np.ndarray | slice, Question, Mixture]]:
    """Yield masks of the rows whose Gaussian noise is `known`, with their means and observations.

    New rows of a fitted series are conditioned on its rows. The others get independent noise, and
    the variance of the effects that the curve leaves out.
    """
    spec = posterior.spec
    if known.any() and (conditioning := Conditioning.from_rows(design, posterior, rows)):
        mask, at_neighbours = conditioning.mask, Query.of(spec, conditioning.neighbours)
        mean = partial(conditioning.build_mean_query, query[mask], at_neighbours)
        observation = Mixture.of(posterior, mean).widened(posterior, conditioning.compute_variance)
        yield mask, mean, observation
        known = known & ~mask
    if not known.any():
        return
    which = slice(None) if known.all() else known
    fresh = rows[which]

    def beyond_curve(theta: np.ndarray) -> np.ndarray:
        left_out = _left_out_variance(design, posterior, fresh, theta)
        return spec.noise.variance(theta, fresh) + left_out

    yield which, query[which], curve[which].widened(posterior, beyond_curve)


def _left_out_variance(design: Any, posterior: Posterior, rows: Rows, theta: np.ndarray) -> Any:
    """(T, n): that of the group effects which the curve leaves out."""
    variance: Any = 0.0
    for varying, Z in newrows.left_out(design, posterior.spec, rows):
        root = varying.root(theta)
        products = (Z[:, :, None] * Z[:, None]).reshape(len(Z), -1)
        variance = variance + (root @ root.mT).reshape(len(theta), -1) @ products.T
    return variance


def _drawn_observation(
    design: Any,
    posterior: Posterior,
    rows: Rows,
    curve: Mixture,
    ends: tuple[float, float],
    link: Link | None,
) -> list[np.ndarray]:
    """The SUMMARY of an observation, from draws of the curve.

    Each draw gets one quantile of the noise, from an even sweep that all rows share. So the bands
    are smooth, and have little Monte Carlo error of the noise's own.
    """
    noise, theta = posterior.spec.noise, flat(posterior.chains.theta)
    assert isinstance(noise, Latent)
    rng = np.random.default_rng([posterior.seed, 9])
    sweep, second_sweep = ((rng.permutation(len(theta)) + 0.5) / len(theta) for _ in range(2))
    left_out = _left_out_variance(design, posterior, rows, theta)
    values = curve.means + noise.sd(theta, rows) * noise.quantile(theta, sweep)[:, None]
    values += np.sqrt(left_out) * ndtri(second_sweep)[:, None]
    interval = invert_interval(np.quantile(values, ends, axis=0), link)
    if link and not link.is_affine and isinstance(noise, Student):
        return [*np.full((2, len(rows)), np.nan), *interval]
    variances = noise.variance(theta, rows) + left_out
    return [*moments(Mixture(curve.weight, curve.means, variances), link), *interval]


def columns(result: Result, new: Any) -> pd.DataFrame:
    """The columns as written at some rows. An incomplete row gets NaN."""
    design = newrows.with_groups(result.design, False).without_noise()
    if isinstance(design, Design):
        design = design.part([term.label for term in design.terms.terms])
    tables = []
    for batch in design.open(newrows.or_fitted(result.problem, new), target=False).batches():
        values = np.full((len(batch), len(design.names)), np.nan)
        _, kept = design.complete(batch, target=False)
        if kept.any():
            X = Rows.join(design.chunks(batch, target=False)).X
            values[kept] = X if design.change is None else X @ design.change
        tables.append(pd.DataFrame(values, batch.index, design.names))
    return pd.concat(tables)


def _term_labels(design: Any, labels: Sequence[str]) -> list[str]:
    """The terms asked for, as the formula spells them."""
    if not isinstance(design, Design):
        raise ValueError("a model made from a matrix has no terms; set the other columns to zero")
    known = {squeezed(piece.term.label): piece.term.label for piece in design.terms.pieces}
    if unknown := [label for label in labels if squeezed(label) not in known]:
        raise ValueError(f"no term is named {unknown[0]!r}; there are {', '.join(known.values())}")
    return [known[squeezed(label)] for label in labels]


def _part(design: Design, labels: Sequence[str]) -> tuple[np.ndarray, float]:
    """The map that keeps just some terms' columns, and their share of the target's shift."""
    chosen = np.zeros(len(design.names), bool)
    for piece in design.terms.pieces:
        chosen[piece.where] = piece.term.label in labels
    T = design.terms.change
    shift = design.shift if design.terms.constant[chosen].any() else 0.0
    return T[:, chosen] @ np.linalg.inv(T)[chosen], shift


def _note_noise(design: Design, source: Any) -> None:
    name = design.weights or design.se
    if name and name not in source.names:
        assumed = "has weight 1" if design.weights else "has no noise"
        emit_warning(f"without the column {name!r}, each new observation {assumed}", stacklevel=6)
    if design.noise is None:
        return
    formula = design.noise.formula
    for_forecasts = (
        [*formula.time.columns, *formula.series] if formula.order and formula.time else []
    )
    if absent := [name for name in for_forecasts if name not in source.names]:
        emit_warning(
            f"without the column {absent[0]!r}, no row is a forecast",
            NoiseColumnWarning,
            stacklevel=6,
        )


def contrast(result: Result, a: Any, b: Any, prob: float, groups: Groups) -> pd.DataFrame:
    """The curve at rows `a` less that at rows `b`; either may be a single row."""
    design = newrows.with_groups(result.design, groups).without_noise()
    posterior, sides = newrows.gather(design, result.posterior, [a, b])
    sizes = [len(side.kept) for side in sides]
    if min(sizes) > 1 and sizes[0] != sizes[1]:
        raise ValueError(f"a has {sizes[0]} rows and b has {sizes[1]}; give as many, or one")
    both = sides[0].kept & sides[1].kept
    indices = [np.broadcast_to(np.cumsum(side.kept) - 1, both.shape)[both] for side in sides]
    first, second = (side.rows[index] for side, index in zip(sides, indices, strict=True))
    second = _remove_rounding(second, first, posterior.stats)
    points = [
        Located(
            newrows.curve(design, posterior.spec, rows),
            {atom: inputs[index] for atom, inputs in side.process_inputs.items()},
        )
        for rows, side, index in zip((first, second), sides, indices, strict=True)
    ]
    difference, compute_variance = split_contrasts(design, posterior.spec, *points)
    mixture = add_variance(posterior, _compute_marginals(posterior, difference), compute_variance)
    values = np.full((len(both), len(SUMMARY) + 1), np.nan)
    values[both] = np.column_stack([*described(mixture, tails(prob)), mixture.prob_above_zero])
    labels = max((side.labels for side in sides), key=len)
    return pd.DataFrame(values, labels, [*SUMMARY, "prob_above_zero"])


def _remove_rounding(rows: Rows, reference: Rows, stats: Stats) -> Rows:
    """Return `rows`, with the columns of `reference` in each row that differs only by rounding."""

    def match(own: np.ndarray, other: np.ndarray, scale: np.ndarray) -> np.ndarray:
        is_close = abs(own - other) <= COLUMN_ROUNDING * (abs(other) + scale)
        return np.where(is_close.all(axis=1, keepdims=True), other, own)

    column_rms = np.linalg.norm(stats.root[:, :-1], axis=0) / np.sqrt(stats.weight or 1)
    groups = tuple(
        replace(own, Z=match(own.Z, other.Z, abs(other.Z).max(axis=1, keepdims=True)))
        for own, other in zip(rows.groups, reference.groups, strict=True)
    )
    return replace(rows, X=match(rows.X, reference.X, column_rms), groups=groups)
