"""A fit as the `xarray.DataTree` that ArviZ reads."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
import xarray as xr

from plumbfit.analysis.calibration import draw_prior, simulate
from plumbfit.analysis.drawing import draws_at
from plumbfit.analysis.logprior import log_normal, log_prior
from plumbfit.analysis.prediction import rescale_row_draws
from plumbfit.analysis.problem import Problem
from plumbfit.analysis.result import Result
from plumbfit.analysis.satterthwaite import rescale_draws
from plumbfit.analysis.summaries import build_effects_query, hyper_means, hyperparameters
from plumbfit.costs import BYTES_IN_CELL, refuse_if_large
from plumbfit.design.stats import Rows
from plumbfit.inference.oracle.chains import flat
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.query import Query
from plumbfit.models.correlated import Serial
from plumbfit.models.latent import Latent, as_recorded
from plumbfit.models.noise import Noise
from plumbfit.warning_scope import emit_warning

# Unless asked for, arrays with more cells than these are left out.
PREDICTIVE_CELLS = 10**7
EFFECT_CELLS = 4 * 10**7
OBSERVED_ROWS = 2 * 10**6
PRIOR_DRAWS = 500
DRAW = ("chain", "draw")
# Names that ArviZ gives to dimensions. xarray would take a variable of one name for a coordinate.
RESERVED_NAMES = (*DRAW, "sample")
# A factor's dimension must also differ from those that ArviZ's tables and plots add.
RESERVED_DIMENSIONS = (*RESERVED_NAMES, "term", "summary", "label", "column", "plot")


def variable(name: str) -> str:
    """A name that netCDF can hold."""
    return name.replace("/", "∕")


def build(
    result: Result,
    predictive: bool | None = None,
    effects: bool | None = None,
    log_likelihood: bool | None = None,
) -> xr.DataTree:
    """The fit's groups. A part that is None is put in unless it is large, or the rows are gone.

    Leaving one out for those reasons emits a warning. `log_likelihood` brings the groups `curve`
    and `log_prior` too, and by default goes with `predictive`.
    """
    problem, posterior = result.problem, result.posterior
    spec = posterior.spec
    draws = prod(posterior.shape)
    has_rows = problem.source is not None
    effect_count = sum(levels * q for levels, q in problem.stats.shape)
    if effects is None:
        effects = draws * effect_count <= EFFECT_CELLS
        if not effects:
            message = _describe_omission("the group effects", draws * effect_count, "effects=True")
            emit_warning(message, stacklevel=4)
    if predictive is None:
        predictive = has_rows and draws * problem.stats.n <= PREDICTIVE_CELLS
        if not predictive and log_likelihood is None and problem.stats.n:
            emit_warning(_describe_omitted_rows(problem, draws), stacklevel=4)
    if log_likelihood is None:
        log_likelihood = predictive
    cells = effect_count if effects else 0
    if predictive:
        cells += problem.stats.n
    if log_likelihood:  # and the curve
        cells += 2 * problem.stats.n
    refuse_if_large("these draws", draws * cells, "leave out predictive, log_likelihood or effects")

    groups = {
        "posterior": parameters(posterior, posterior.chains.theta, posterior.chains.coordinates)
    }
    if effects and effect_count:
        groups["posterior"] = groups["posterior"].assign(_effects(result))
    if posterior.sampled:
        groups["sample_stats"] = _by_draw(posterior.sampled.stats, posterior.shape)
    rng = np.random.default_rng([posterior.seed, 5])
    if spec.proper:
        prior = draw_prior(spec, posterior.points.theta[0], PRIOR_DRAWS, rng)
        groups["prior"] = parameters(posterior, prior[0][None], prior[1][None])

    target = variable(problem.design.target.text)
    if target in RESERVED_NAMES:
        target += " response"
    row_dim = "observation" if target == "row" else "row"
    shift = problem.design.shift
    if predictive or log_likelihood or (has_rows and problem.stats.n <= OBSERVED_ROWS):
        observed = np.concatenate([rows.t for rows in problem.chunks()])
        groups["observed_data"] = _dataset({target: ([row_dim], observed + shift)})
    if not predictive and not log_likelihood:
        return xr.DataTree.from_dict(groups)

    rows = problem.rows()
    if predictive:
        true = draws_at(problem.design, posterior, rows, True, posterior.seed)
        true = rescale_row_draws(problem.design, posterior, rows, true, noisy=True)
        replicated = shift + as_recorded(rows, true)
        groups["posterior_predictive"] = _by_row(target, row_dim, replicated, posterior.shape)
        if spec.proper:
            simulated = shift + simulate(spec, *prior, rows, rng)
            groups["prior_predictive"] = _by_row(target, row_dim, simulated, (1, PRIOR_DRAWS))
    if log_likelihood:
        curve = draws_at(problem.design, posterior, rows, False, posterior.seed)
        theta = flat(posterior.chains.theta)
        densities = _log_likelihood(spec.noise, theta, rows, rows.t - curve)
        groups["log_likelihood"] = _by_row(target, row_dim, densities, posterior.shape)
        # The log likelihood is at the Gaussian draws, which importance sampling needs.
        curve = rescale_row_draws(problem.design, posterior, rows, curve, noisy=False)
        # R² takes the curve and the noise's sd from one group. In `posterior`, the curve would add
        # a line for each row to ArviZ's tables.
        noise = np.sqrt(np.mean(spec.noise.variance(theta, rows), axis=1)).reshape(posterior.shape)
        means = _by_row("mu", row_dim, shift + curve, posterior.shape)
        groups["curve"] = means.assign(noise=(DRAW, noise))
        if not posterior.by_likelihood:
            groups["log_prior"] = _by_draw(log_prior(posterior), posterior.shape)
    return xr.DataTree.from_dict(groups)


def _describe_omitted_rows(problem: Problem, draw_count: int) -> str:
    """Return the warning that the groups with a value for each row are left out."""
    parts = "log_likelihood, log_prior and the predictive draws"
    if problem.source is None or problem.stats.n > OBSERVED_ROWS:
        parts = f"observed_data, {parts}"
    if problem.source is None:
        return _describe_omission(parts, None, "predictive=True, data=...")
    return _describe_omission(parts, 3 * draw_count * problem.stats.n, "predictive=True")


def _describe_omission(parts: str, element_count: int | None, arguments: str) -> str:
    """Return the warning for omitted `parts`. `element_count` is None if the fit lacks its rows."""
    cause = "this fit does not have its rows"
    if element_count is not None:
        cause = f"they would take {BYTES_IN_CELL * element_count / 1e6:,.0f} MB"
    return f"idata leaves out {parts}, because {cause}; fit.to_idata({arguments}) includes them"


def _log_likelihood(
    noise: Noise, theta: np.ndarray, rows: Rows, residuals: np.ndarray
) -> np.ndarray:
    """(draws, rows). Under correlated noise, each row's is given all the other rows."""
    if isinstance(noise, Latent):
        return noise.log_density(theta, rows, residuals)
    if isinstance(noise, Serial):
        return log_normal(*noise.given_others(theta, rows, residuals))
    return log_normal(residuals, noise.sd(theta, rows))


def parameters(posterior: Posterior, theta: np.ndarray, coordinates: np.ndarray) -> xr.Dataset:
    """`w` and the hyperparameters that vary, from arrays shaped (chain, draw, ...)."""
    spec = posterior.spec
    chains, draws = theta.shape[:2]
    varying = {
        variable(name): (DRAW, x.reshape(chains, draws))
        for name, x in hyperparameters(posterior, flat(theta)).items()
        if (x != x[0]).any()
    }
    if not spec.names:
        return _dataset(varying).assign_coords(chain=range(chains), draw=range(draws))
    # A fit by reml has no prior group, so for it these are always `posterior.chains`.
    w = rescale_draws(posterior, Query.of_weights(spec), spec.written(flat(coordinates)))
    w = w.reshape(coordinates.shape)
    return _dataset({"w": ((*DRAW, "term"), w)} | varying).assign_coords(term=spec.names)


def _effects(result: Result) -> dict[str, xr.DataArray]:
    """Each factor's effects as written, (chain, draw, level, term)."""
    posterior = result.posterior
    runs = [effects for _, effects in posterior.draw_effects()]
    taken = (*RESERVED_DIMENSIONS, "w", *hyper_means(posterior))
    arrays = {}
    for f, factor in enumerate(result.design.factors):
        working = np.concatenate([effects[f] for effects in runs])
        written = working @ np.linalg.inv(posterior.spec.varying[f].change).T
        query = build_effects_query(posterior, f)
        written = rescale_draws(posterior, query, written.reshape(len(written), -1))
        written = written.reshape(*posterior.shape, *working.shape[1:])
        name = variable(factor.name)
        level = f"{name} level" if name in taken else name
        coords = {level: factor.levels.text, f"{name} term": factor.names}
        arrays[f"effects({name})"] = xr.DataArray(written, coords, (*DRAW, *coords))
    return arrays


def _by_draw(values: dict[str, np.ndarray], shape: tuple[int, int]) -> xr.Dataset:
    """A group of variables that have one value for each draw."""
    return _dataset({variable(name): (DRAW, x.reshape(shape)) for name, x in values.items()})


def _by_row(name: str, row_dim: str, values: np.ndarray, shape: tuple[int, int]) -> xr.Dataset:
    """A group of one variable, from its values (draws, rows)."""
    return _dataset({name: ((*DRAW, row_dim), values.reshape(*shape, values.shape[1]))})


def _dataset(variables: dict[str, Any]) -> xr.Dataset:
    """A group that holds copies of (dimensions, array) pairs, numbered along each dimension."""
    dataset = xr.Dataset({name: (dims, np.array(x)) for name, (dims, x) in variables.items()})
    counted = {dim: np.arange(size) for dim, size in dataset.sizes.items() if dim != "term"}
    return dataset.assign_coords(counted).assign_attrs(inference_library="plumbfit")
