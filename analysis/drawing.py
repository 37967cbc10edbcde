"""Joint draws of the curve or of new observations, one for each draw of the weights."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from plumbfit.analysis import newrows
from plumbfit.analysis.conditioning import Conditioning
from plumbfit.analysis.newrows import Groups
from plumbfit.analysis.prediction import rescale_row_draws
from plumbfit.analysis.process_remainder import Located, draw_remainder
from plumbfit.analysis.result import Result
from plumbfit.costs import refuse_if_large
from plumbfit.design.bases import count
from plumbfit.design.stats import Rows
from plumbfit.inference.oracle.chains import flat
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.query import Query


def draws(
    result: Result, new: Any, kind: str = "curve", seed: int = 0, groups: Groups = True
) -> np.ndarray:
    """(draws, rows) at a user's rows. An incomplete row gets NaN."""
    new = newrows.or_fitted(result.problem, new)
    if kind not in ("curve", "observation"):
        raise ValueError(f"kind must be 'curve' or 'observation', not {kind!r}")
    seed = count(seed, "seed", 0, 2**64)
    design = newrows.with_groups(result.design, groups)
    if kind == "curve":
        design = design.without_noise()
    posterior = result.posterior
    if not posterior.sampled and seed != posterior.seed:
        posterior = posterior.redrawn(seed, posterior.shape)
    posterior, [(rows, kept, _, inputs)] = newrows.gather(design, posterior, [new])
    size = prod(posterior.shape), len(kept)
    task = f"{size[0]:,} draws at {size[1]:,} rows"
    refuse_if_large(task, 2 * prod(size), "give fewer rows, or use predict")
    values = np.full(size, np.nan)
    noisy = kind == "observation"
    points = Located(Query.of(posterior.spec, replace(rows, groups=())), inputs)
    is_replaced, remainder = draw_remainder(design, posterior, points, seed)
    informed = replace(rows, X=rows.X * ~is_replaced)
    gaussian = draws_at(design, posterior, informed, noisy, seed) + remainder
    values[:, kept] = design.shift + rescale_row_draws(design, posterior, rows, gaussian, noisy)
    return values


def draws_at(design: Any, posterior: Posterior, rows: Rows, noisy: bool, seed: int) -> np.ndarray:
    """(draws, n). If `noisy`, each row has its own noise, and draw of any effect left out."""
    rng = np.random.default_rng([seed, 3])
    spec = posterior.spec
    curve = newrows.curve(design, spec, rows)
    if not noisy:
        return posterior.draws_of(curve, rng)
    theta = flat(posterior.chains.theta)
    weight = np.where(rows.weight > 0, rows.weight, np.nan)  # without one, the noise is unknown
    rows = replace(rows, weight=weight)
    if conditioning := Conditioning.from_rows(design, posterior, rows):
        neighbours, mask = conditioning.neighbours, conditioning.mask
        both = posterior.draws_of(curve.followed_by(Query.of(spec, neighbours)), rng)
        values, at_neighbours = np.split(both, [len(rows)], axis=1)
        values[:, mask] += conditioning.draw_noise(theta, neighbours.t - at_neighbours, rng)
        if not mask.all():
            values[:, ~mask] += spec.noise.draw(theta, rows[~mask], rng)
        return values
    values = posterior.draws_of(curve, rng) + spec.noise.draw(theta, rows, rng)
    for varying, Z in newrows.left_out(design, spec, rows):
        for column in varying.root(theta).transpose(2, 0, 1):
            values += column @ Z.T * rng.standard_normal(values.shape)
    return values
