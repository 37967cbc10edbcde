"""Hold the fast route to the evidence to a plain one, which takes none of its short cuts.

The sampler and the oracle share a `Route`, so they would agree on any fault in it. But for any
weights w,

    log p(t | θ) = log p(t | w, θ) + log p(w | θ) − log p(w | t, θ).

The first term is summed over the rows, and the second over the weights. For the third, w is made
from standard normals ε by the fast route's own mean and root, so its density is that of ε over the
root's determinant. The two sides agree only if the evidence, the mean and the root are all right.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from plumbfit.design.stats import Rows, Stats
from plumbfit.inference.oracle.conditional import Conditional
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.verifier.verdict import Check
from plumbfit.models.spec import Spec

TOLERANCE = 1e-3  # nats, to which what rounding may explain is added
MOST_ROUNDING = 10.0  # nats; where rounding may explain more, agreement shows nothing
LEAST_SD = 1e-3  # of its typical size: a prior of no width has no density
MOST_COR = 0.999
FARTHEST = 12.0  # in η, for the noise's other hyperparameters
STEP = 0.5  # in each log sd, from the fit's θ to the other two


@dataclass(frozen=True)
class Draws:
    """Weights drawn by the fast route, one set for each of T values of θ."""

    coordinates: np.ndarray  # (T, M)
    effects: list[np.ndarray]  # (T, levels · q) for each factor
    log_ratio: np.ndarray  # (T,) log p(w | θ) − log p(w | t, θ)
    log_evidence: np.ndarray  # (T,) by the fast route


def audit(route: Route, theta: np.ndarray, design: Any, source: Any) -> Check:
    """Compare the two routes near θ, on the source's rows or, without them, on the raw sums."""
    spec, stats = route.spec, route.stats
    probes = _probes(spec, theta)
    with np.errstate(all="ignore"):
        draws = _draw(route, probes)
        if route.rows is not None:
            squares = _squares(spec, probes, draws, route.rows)
            log_det = spec.noise.log_det(probes, route.rows)
        else:
            strata = _strata(spec, stats, probes)
            log_det = sum(part.n * np.log(sd**2) for part, sd in strata) - stats.log_weight
            if source is None:
                squares = sum(_squares_from_sums(spec, part, draws) / sd**2 for part, sd in strata)
            else:
                summarise = partial(_squares_of_batch, design, spec, probes, draws)
                squares = source.reduce(summarise, np.add)
        sigma = np.exp((log_det + stats.log_weight) / (2 * stats.n))  # a typical innovation's sd
        log_likelihood = -(stats.n * np.log(2 * np.pi) + log_det + squares) / 2
        plain = spec.log_flat + draws.log_ratio + log_likelihood
        allowed = TOLERANCE + _rounding(spec, stats, draws, squares, sigma)
        gap = abs(plain - draws.log_evidence)

    basis = "sums" if source is None else "rows"
    solved = np.column_stack([draws.log_evidence, draws.coordinates, *draws.effects])
    # A σ on the boundary may be beyond float64 once the other sds are moved off theirs.
    is_interior = probes[:, spec.noise.sigma] >= probes[1:, spec.noise.sigma].min()
    if not np.isfinite(solved[is_interior]).all():
        finding = "the solver gives a non-finite log evidence or weight near the fitted θ"
        return Check("route", basis, "fail", finding)
    if not _same_weights(spec, stats, design, draws.coordinates[-1]):
        return Check("route", basis, "fail", "the weights as reported are not those fitted")
    if (gap > allowed).any():
        k = np.nanargmax(gap / allowed)
        finding = (
            f"the log evidence is {draws.log_evidence[k]:.9g} by the fast route, but "
            f"{plain[k]:.9g} by a plain one from the {basis}"
        )
        return Check("route", basis, "fail", finding)
    if not np.isfinite([gap, allowed]).all():
        return Check("route", basis, "not tested", "the comparison is not finite in float64")
    if not (telling := allowed < MOST_ROUNDING).any():
        return Check("route", basis, "not tested", "rounding would hide any fault in it")
    finding = f"the fast route's evidence matches a plain one from the {basis}"
    return Check("route", basis, "pass", f"{finding}, to {max(gap[telling].max(), 1e-12):.0e}")


def _strata(spec: Spec, stats: Stats, theta: np.ndarray) -> list[tuple[Stats, Any]]:
    """The sums over each set of rows that share an sd, and that sd at each θ."""
    if not stats.strata:
        return [(stats, theta[:, spec.noise.sigma])]
    sds = spec.noise.unweighted_sd(theta, np.array(list(stats.strata)), np.zeros(0))
    return list(zip(stats.strata.values(), sds.T, strict=True))


def _probes(spec: Spec, theta: np.ndarray) -> np.ndarray:
    """θ moved off any boundary, and two points on either side of it."""
    probes = np.tile(theta, (3, 1))
    for i, hyper in enumerate(spec.hypers):
        steps = STEP * (-1) ** i * np.array([0, 1, -1])
        if hyper.is_scale:
            probes[:, i] = max(theta[i], LEAST_SD * hyper.typical) * np.exp(steps)
        elif hyper.kind == "cor":
            probes[:, i] = np.tanh(np.arctanh(np.clip(theta[i], -MOST_COR, MOST_COR)) + steps)
        elif i in spec.noise.hypers:
            eta = np.clip(hyper.eta(theta[i]), -FARTHEST, FARTHEST)
            probes[:, i] = hyper.value(eta + steps) if hyper.prior.family != "fixed" else theta[i]
    probes[0, spec.noise.sigma] = theta[spec.noise.sigma]  # however small, the fit's own is tried
    return probes


def _draw(route: Route, theta: np.ndarray) -> Draws:
    rng = np.random.default_rng(0)
    runs = [_draw_run(conditional, rng) for _, conditional in route.runs(theta)]
    return Draws(
        np.concatenate([run.coordinates for run in runs]),
        [np.concatenate(parts) for parts in zip(*(run.effects for run in runs), strict=True)],
        np.concatenate([run.log_ratio for run in runs]),
        np.concatenate([run.log_evidence for run in runs]),
    )


def _draw_run(conditional: Conditional, rng: np.random.Generator) -> Draws:
    """Both densities are of the weights in units of their priors, so their constants cancel."""
    parts, theta = conditional.parts, conditional.theta
    spec, T = parts.spec, len(theta)
    white = rng.standard_normal((T, parts.dimension))
    white_e = rng.standard_normal((T, parts.eliminated_effects))
    coordinates = conditional.colour(white)
    effects = conditional.effects(conditional.draw_rest(white), white_e)

    white_squares = np.sum(white**2, axis=1) + np.sum(white_e**2, axis=1)
    prior_squares = np.sum((coordinates / spec.sds(theta)) ** 2, axis=1)
    for f, values in effects.items():
        standard = values @ np.linalg.inv(spec.varying[f].root(theta)).mT
        prior_squares += np.sum(standard**2, axis=(1, 2))
    log_ratio = (white_squares - prior_squares) / 2 + conditional.log_root
    in_order = [effects[f].reshape(T, -1) for f in sorted(effects)]
    return Draws(coordinates, in_order, log_ratio, conditional.log_evidence)


def _squares(spec: Spec, theta: np.ndarray, draws: Draws, rows: Rows) -> np.ndarray:
    """(T,) sums of the rows' squared residuals, in units of the noise."""
    residuals = rows.net - spec.working(draws.coordinates) @ rows.X.T
    for group, values in zip(rows.groups, draws.effects, strict=True):
        by_level = values.reshape(len(values), group.levels, -1)
        for j, column in enumerate(group.Z.T):
            residuals -= by_level[:, group.codes, j] * column
    return spec.noise.squares(theta, rows, residuals)


def _squares_of_batch(
    design: Any, spec: Spec, theta: np.ndarray, draws: Draws, batch: Any
) -> np.ndarray:
    each = (_squares(spec, theta, draws, rows) for rows in design.chunks(batch))
    return sum(each, np.zeros(len(theta)))


def _squares_from_sums(spec: Spec, stats: Stats, draws: Draws) -> np.ndarray:
    """The same, times σ²."""
    weights = spec.working(draws.coordinates)
    signed = np.vstack([-weights.T, np.ones(len(weights))])
    total = np.sum((stats.root @ signed) ** 2, axis=0)
    if draws.effects:
        b = np.hstack(draws.effects).T
        total += np.sum(b * (stats.ZZ @ b - 2 * stats.ZX @ signed), axis=0)
    return total


def _rounding(
    spec: Spec, stats: Stats, draws: Draws, squares: np.ndarray, sigma: np.ndarray
) -> np.ndarray:
    """A bound in nats. It grows with the terms that cancel in a residual."""
    working = spec.working
    norms = np.sqrt(np.einsum("ij,ij->j", stats.root, stats.root))
    each = norms[:-1] if working.basis is None else norms[:-1] @ abs(working.basis)
    terms = abs(draws.coordinates) @ each + abs(working.origin) @ norms[:-1] + norms[-1]
    misfit = abs(squares) + len(each)
    if not draws.effects:
        return 1e-9 * misfit + 1e-14 * terms / sigma * (np.sqrt(misfit) + 1e-14 * terms / sigma)
    # With groups, what is within them is a difference of sums of squares.
    varying = np.hstack(draws.effects) ** 2 @ stats.ZZ.diagonal()
    return 1e-9 * misfit + 1e-13 * (terms**2 + varying) / sigma**2


def _same_weights(spec: Spec, stats: Stats, design: Any, coordinates: np.ndarray) -> bool:
    """Whether the weights as written give the curve that the working weights do."""
    written, working = spec.written(coordinates), spec.working(coordinates)
    X, sizes = stats.root[:, :-1], abs(spec.written.origin) + abs(written)
    if design.change is not None:
        written = design.change @ written - design.shift * design.terms.constant
        sizes = abs(design.change) @ sizes
    if spec.written.basis is not None:
        spread = abs(spec.written.basis) @ abs(coordinates)
        sizes = sizes + (spread if design.change is None else abs(design.change) @ spread)
    norms = np.sqrt(np.einsum("ij,ij->j", X, X))
    return np.linalg.norm(X @ (written - working)) <= 1e-8 * (norms @ (sizes + abs(working)))
