"""Tables of the weights, the hyperparameters and the group effects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.analysis.mixture import Mixture
from plumbfit.design.design import Design
from plumbfit.inference.oracle.chains import flat
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.query import Query
from plumbfit.inference.verifier import diagnostics
from plumbfit.models.blocks import Ard
from plumbfit.models.names import quoted

COLUMNS = ["mean", "sd", "median", "lower", "upper"]
PRINTED_ROWS = 60  # of a longer table, pandas prints half as many from each end
QUANTILE_DRAWS = 20_000  # an even sweep of each exact marginal, from which its quantiles are read
MIXTURE_SECONDS = 0.1  # if it takes no longer, the weights are mixed over every point of θ
SECONDS_PER_PAIR = 1e-9  # of weights, in mixing them at one point
FAR_MASS = 1e-7  # a point of the quadrature is at its far edge below this share of the peak's mass
HEAVY_SHARE = 0.1  # of a second moment; more at the far edge suggests that it is infinite
FEW_SPARE_ROWS = 2  # with no more rows than this beyond the weights, 1 / σ² may have no mean


def hyperparameters(posterior: Posterior, theta: np.ndarray) -> dict[str, np.ndarray]:
    """The reported hyperparameters at θ. A precision with no finite mean gives way to its sd."""
    spec = posterior.spec
    stats = posterior.stats
    values = spec.report(theta)
    spare_rows = stats.n - len(spec.names) - sum(levels * q for levels, q in stats.shape)
    for hyper in (hyper for hyper in spec.hypers if hyper.twin):
        precision, sd = hyper.names
        finite = not hyper.prior.sampled or (hyper.kind == "precision" and hyper.prior.has_mean)
        if hyper is spec.sigma:  # the rows bound it, and its sd is always reported
            if not finite and spare_rows <= FEW_SPARE_ROWS:
                del values[precision]
        elif not finite:
            del values[precision]
        elif hyper.kind == "precision":
            del values[sd]
    return values


def heavy_tailed(posterior: Posterior) -> str:
    """The hyperparameters whose variance lies partly at the far edge of the quadrature."""
    points = posterior.points
    if points.cdfs is None:
        return ""
    far = points.weight < FAR_MASS * points.weight.max()
    values = hyperparameters(posterior, points.theta)
    squares = {name: points.weight * x**2 for name, x in values.items()}
    return ", ".join(name for name, x in squares.items() if x[far].sum() > HEAVY_SHARE * x.sum())


def hyper_means(posterior: Posterior) -> dict[str, float]:
    """Each reported hyperparameter's estimate or posterior mean."""
    points = posterior.points
    values = hyperparameters(posterior, points.theta)
    return {name: average(x, points.weight) for name, x in values.items()}


def average(x: np.ndarray, weight: np.ndarray) -> float:
    """The weighted mean. That of a constant is the constant, with no rounding."""
    return float(x[0] if (x == x[0]).all() else weight @ x)


def summary(posterior: Posterior, tails: tuple[float, float]) -> pd.DataFrame:
    """The estimates, and after NUTS all of ArviZ's diagnostics beside them."""
    table = estimates(posterior, tails)
    return table.join(_diagnosed(posterior, table.index, diagnostics.COLUMNS))


def printed(posterior: Posterior, table: pd.DataFrame) -> pd.DataFrame:
    """Some estimates, and after NUTS the bulk ESS and R-hat of those that pandas will print."""
    shown = list(table.index)
    if len(shown) > PRINTED_ROWS:
        half = PRINTED_ROWS // 2
        shown = shown[:half] + shown[-half:]
    return table.join(_diagnosed(posterior, shown, ("ess_bulk", "r_hat")))


def estimates(posterior: Posterior, tails: tuple[float, float]) -> pd.DataFrame:
    """The mean, sd, median and interval of each weight, and then of each hyperparameter."""
    hypers = _hyper_rows(posterior, tails)
    values = np.vstack([_weight_rows(posterior, tails), *hypers.values()])
    return pd.DataFrame(values, _labels(posterior, list(hypers)), COLUMNS)


def _diagnosed(posterior: Posterior, names: Sequence[str], columns: Sequence[str]) -> pd.DataFrame:
    """ArviZ's diagnostics for some rows of the summary. Without NUTS there are no columns."""
    if not posterior.sampled:
        return pd.DataFrame(index=names)
    hypers = hyperparameters(posterior, flat(posterior.sampled.theta))
    weights = posterior.spec.written(flat(posterior.sampled.coordinates))
    labels = _labels(posterior, list(hypers))
    series = dict(zip(labels, [*weights.T, *hypers.values()], strict=True))
    draws = np.array([series[name] for name in names]).reshape(len(names), *posterior.shape)
    return pd.DataFrame(diagnostics.diagnose(np.moveaxis(draws, 0, 2), columns), names)


def _labels(posterior: Posterior, hypers: list[str]) -> list[str]:
    """The names of the summary's rows. A weight that has a hyperparameter's name is quoted."""
    weights = posterior.spec.names
    return [quoted(name) if name in hypers else name for name in weights] + hypers


def _hyper_rows(posterior: Posterior, tails: tuple[float, float]) -> dict[str, list[float]]:
    """Each reported hyperparameter's row of the summary."""
    if posterior.sampled:
        theta = flat(posterior.sampled.theta)
        weight = np.full(len(theta), 1 / len(theta))
    else:
        theta = posterior.points.theta
        weight = posterior.points.weight
    values = hyperparameters(posterior, theta)
    draws = values
    if posterior.spec.free and not posterior.sampled:
        swept = posterior.draw_theta(QUANTILE_DRAWS, np.random.default_rng(0), even=True)
        draws = hyperparameters(posterior, swept)

    rows = {}
    for name, x in values.items():
        mean = average(x, weight)
        if (x == x[0]).all():
            rows[name] = _held(mean)
        else:
            sd = np.sqrt(weight @ (x - mean) ** 2)
            rows[name] = [mean, sd, *np.quantile(draws[name], (0.5, *tails))]
    return rows


def _weight_rows(posterior: Posterior, tails: tuple[float, float]) -> np.ndarray:
    """The weights' rows of the summary: from NUTS's draws, or from the exact mixture."""
    spec = posterior.spec
    if posterior.sampled:
        w = spec.written(flat(posterior.sampled.coordinates)).T
        quantiles = np.quantile(w, (0.5, *tails), axis=1)
        return np.column_stack([spec.written(posterior.mean), w.std(axis=1, ddof=1), *quantiles])
    mixing = SECONDS_PER_PAIR * len(spec.names) ** 2
    affordable = posterior.route.evaluations_in(MIXTURE_SECONDS, mixing)
    points = posterior.points if len(posterior.points.weight) < affordable else None
    rows = _mixture_rows(Mixture.of(posterior, Query.of_weights(spec), points), tails)
    rows[spec.aliased] = _held(0.0)
    return rows


def _held(value: float) -> list[float]:
    """The row of a value that is held. It is not known for sure, so it has no sd or interval."""
    return [value, np.nan, value, np.nan, np.nan]


def _mixture_rows(mixture: Mixture, tails: tuple[float, float]) -> np.ndarray:
    """A row of the summary for each of a mixture's quantities."""
    quantiles = [mixture.quantile(p) for p in (0.5, *tails)]
    return np.column_stack([mixture.mean, mixture.sd, *quantiles])


def effects(
    design: Any, posterior: Posterior, group: str, tails: tuple[float, float]
) -> pd.DataFrame:
    """The summary of one factor's effects, by level, and by term if several vary."""
    names = [factor.name for factor in design.factors]
    if group not in names:
        raise ValueError(f"{group!r} is no grouping factor of this model; it has {names or 'none'}")
    f = names.index(group)
    factor = design.factors[f]
    query = build_effects_query(posterior, f)
    index = pd.Index(factor.levels.text if len(factor.by) > 1 else factor.levels.labels, name=group)
    if len(factor.names) > 1:
        index = pd.MultiIndex.from_product([index, factor.names], names=[group, "term"])
    return pd.DataFrame(_mixture_rows(Mixture.of(posterior, query), tails), index, COLUMNS)


def build_effects_query(posterior: Posterior, factor_index: int) -> Query:
    """Return the query of one factor's G · q effects as written, which involves no coefficient."""
    from scipy.sparse import csr_array, eye_array, kron

    G, q = posterior.stats.shape[factor_index]
    Z = [csr_array((G * q, levels * width)) for levels, width in posterior.stats.shape]
    to_written = np.linalg.inv(posterior.spec.varying[factor_index].change)
    Z[factor_index] = kron(eye_array(G), to_written, format="csr")
    no_weights = np.broadcast_to(0.0, (G * q, len(posterior.spec.names)))
    return Query(np.zeros(G * q), no_weights, tuple(Z))


def pruned(posterior: Posterior) -> np.ndarray:
    """A mask of the weights in ard() whose sds were tuned to zero."""
    spec = posterior.spec
    mask = np.zeros(len(spec.names), bool)
    for block in spec.blocks:
        if isinstance(block, Ard):
            mask[block.columns] = spec.sds(posterior.points.theta[:1], block.columns)[0] == 0
    return mask


def titles(design: Any) -> dict[str, str]:
    """How weights are printed, where that is plainer than their names: fourier(x, 2)[sin 1]."""
    if not isinstance(design, Design):
        return {}
    pieces = design.terms.pieces
    return {k: v for piece in pieces for k, v in zip(piece.names, piece.titles, strict=True)}


def formatted(table: pd.DataFrame) -> pd.DataFrame:
    """A summary as text, each row to the digits that its sd supports."""
    rows = [
        [_cell(column, x, row["sd"]) for column, x in row.items()]
        for row in table.to_dict("records")
    ]
    return pd.DataFrame(rows, table.index, table.columns)


def _cell(column: str, x: float, sd: float) -> str:
    """One number as text: to the third digit of its sd, unless that would be a long decimal."""
    if np.isnan(x):
        return ""
    if column == "r_hat":
        return f"{x:.3f}"
    if column.startswith("ess"):
        return f"{x:.0f}"
    if 0 < sd < np.inf:
        places = 2 - int(np.floor(np.log10(sd)))
        if -4 < places < 8:
            return f"{x:.{max(places, 0)}f}"
    return f"{x:.6g}"
