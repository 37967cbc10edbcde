"""From a route's rearranged sums to the arguments of the compiled forms.

A form is compiled again only for a new layout or new shapes. So sizes are rounded up, with empty
units and with columns of zeros, whose weights keep their prior and are then left out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from plumbfit.inference.oracle.crossed import Crossed
from plumbfit.inference.oracle.grouped import Grouped, Summed
from plumbfit.inference.oracle.groups import in_c
from plumbfit.inference.oracle.latent import LatentRoute
from plumbfit.inference.oracle.nested import Nested
from plumbfit.inference.oracle.partition import in_coordinates
from plumbfit.inference.oracle.patterned import Patterned
from plumbfit.inference.oracle.pooling import kept_columns
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.oracle.spectral import Spectral
from plumbfit.inference.oracle.tree import Tree
from plumbfit.inference.oracle.units import Units
from plumbfit.inference.oracle.wide import Wide
from plumbfit.inference.sampler import freezing
from plumbfit.inference.sampler.sizes import Sizes, spare_in
from plumbfit.inference.sampler.sparse import sparse_sums
from plumbfit.models import arguments, crossed, forms, marginal, nested
from plumbfit.models.arguments import (
    Data,
    Diagonal,
    FactorLayout,
    Family,
    Layout,
    NoiseLayout,
    Priors,
    Rotation,
)
from plumbfit.models.frozen import Frozen
from plumbfit.models.latent import Gaussian

SINGLY_FROM = 48  # weights; with fewer, a factorisation in every gradient is cheap
MOST_ALIKE = 0.6  # a correlation of two columns, beyond which their weights trade places slowly

Form = Callable[[Layout, Data], None]


@dataclass(frozen=True, eq=False)
class Packed:
    """A model as the compiled forms take it."""

    layout: Layout
    data: Data
    whitened: Form  # the whitened form that suits the route
    collapsed: Form  # and the collapsed one,
    collapsed_data: Data  # with its own arguments
    size: int  # of the whitened form's weights
    places: np.ndarray  # (M,) where each coordinate stands among those
    largest: slice | None = None  # and the eliminated factor's effects, if the form draws them


def pack(
    route: Route,
    theta: np.ndarray,
    stand_in: Gaussian | None = None,
    room: Sizes | None = None,
    frozen: Frozen | None = None,
) -> Packed:
    """The arguments for a route. θ is the peak, which gives the hyperparameters with no prior.

    The latent route also needs Gaussian rows that can `stand_in` for the real ones there. The
    arrays are padded to fill any `room`. The whitened form uses any `frozen` map.
    """
    spare = spare_in(room or Sizes(), route)
    singly = whitens_singly(route)
    largest = None
    rotation = None
    beside = 0  # the weights that the form draws between the outer coordinates and the unseen
    sums: object
    if isinstance(route, Spectral):
        beside = spare.units + spare.unreached
        sums = _units(route.units, route.Wy, spare.columns, spare.units)
        rotation = _rotation(route, spare)
        whitened = forms.whitened
        if singly:
            rotation = rotation._replace(rows=rotation.rows[: len(route.stats.root) + spare.rows])
            whitened = forms.whitened_singly
    elif isinstance(route, Grouped):
        if frozen:  # which needs each unit's residual, and no sums of products
            R, count, Cz, Wy, _ = _units(route.pooled, route.Wy, spare.columns, spare.pooled)
            sums = arguments.UnitRows(R, count, np.concatenate(Cz.mT).copy(), Wy)
        elif route.summed:
            sums = _summed(route.summed, spare.columns, spare.units)
        else:
            sums = _units(route.pooled, route.Wy, spare.columns, spare.units)
        whitened = forms.frozen_groups if frozen else forms.whitened_groups
    elif isinstance(route, Nested):
        sums = _tree_sums(route.tree, spare)
        whitened = nested.whitened_nested
    elif isinstance(route, LatentRoute):
        assert stand_in is not None
        sums = _latent_rows(route, theta, stand_in, spare)
        whitened = marginal.marginal
        if route.eliminated is not None:
            levels, q = route.stats.shape[route.eliminated]
            beside = (levels + spare.units) * q
            start = route.size + spare.columns
            largest = slice(start, start + levels * q)
    elif isinstance(route, Patterned):
        sums = _pooled_rows(route, spare)
        whitened = forms.whitened_groups
    else:
        assert isinstance(route, Crossed)
        sums = sparse_sums(route, theta)
        whitened = crossed.crossed

    spec, stats = route.spec, route.stats
    layout = _layout(route, spare)
    log_constant = spec.log_flat + (stats.log_weight - stats.n * np.log(2 * np.pi)) / 2
    priors = _priors(route, layout, theta, spare)
    data = Data(priors, np.float64(stats.n), np.float64(log_constant), sums, rotation)
    if frozen:
        data = data._replace(frozen=freezing.padded(frozen, spare.columns))

    # The weights are c, then the outer coordinates, then the unseen ones.
    outer_start = route.size + spare.columns
    unseen_start = outer_start + len(route.outer) + beside
    places = np.empty(len(spec.names), np.intp)
    places[route.inner] = route.kept_effects + np.arange(len(route.inner))
    places[route.outer] = outer_start + np.arange(len(route.outer))
    places[route.unseen] = unseen_start + np.arange(len(route.unseen))
    size = unseen_start + len(route.unseen) + spare.unseen
    if singly:
        weights = np.zeros(size)
        weights[places] = route.at(theta[None]).mean[0]
        data = data._replace(diagonal=diagonal_at(data, weights))
    return Packed(layout, data, whitened, *_collapsed(route, data), size, places, largest)


def _collapsed(route: Route, data: Data) -> tuple[Form, Data]:
    """The collapsed form that suits a route, and its arguments."""
    if isinstance(route, Wide):
        sums = data.sums._replace(Wy=data.sums.Wy[: len(route.Wy)])
        return forms.collapsed_wide, data._replace(sums=sums)
    if isinstance(route, Nested):
        return nested.collapsed_nested, data
    return forms.collapsed, data


def whitens_singly(route: Route) -> bool:
    """Whether a horseshoe's columns are many, and so unlike that each can be whitened alone."""
    spec = route.spec
    if spec.has_marginals or not isinstance(route, Spectral) or route.wide:
        return False
    if route.size <= SINGLY_FROM or not route.stats.n:
        return False
    columns = spec.working.pull(route.stats.root[:, :-1])[:, route.inner]
    columns /= np.linalg.norm(columns, axis=0)
    return bool(abs(np.triu(columns.T @ columns, 1)).max() < MOST_ALIKE)


def _layout(route: Route, spare: Sizes) -> Layout:
    spec = route.spec
    families: dict[str, list[int]] = {}
    for i in spec.free:
        families.setdefault(spec.hypers[i].prior.family, []).append(i)
    factors = []
    for f in route.factors:
        levels = 0 if f == route.eliminated else route.stats.shape[f][0]
        varying = spec.varying[f]
        factors.append(FactorLayout(levels, tuple(varying.scale.tolist()), varying.correlated))
    return Layout(
        noise=NoiseLayout.of(spec.noise)._replace(lags=tuple(sorted(spare.lags))),
        precisions=tuple(i for i in spec.free if spec.hypers[i].kind == "precision"),
        families=tuple(Family(name, tuple(hypers)) for name, hypers in families.items()),
        blocks=tuple((type(block), block.hypers) for block in spec.distinct),
        factors=tuple(factors),
    )


def _priors(route: Route, layout: Layout, theta: np.ndarray, spare: Sizes) -> Priors:
    spec = route.spec
    one = spec.sd_table(theta[None]).shape[1]  # the index of the sd of a spare weight
    parameters = [
        np.array([spec.hypers[i].prior.parameters for i in family.hypers]).T
        for family in layout.families
    ]
    return Priors(
        theta=theta,
        parameters=parameters,
        constants=[block.constants for block in spec.distinct],
        bases=[spec.varying[f].basis for f in route.factors],
        inner=np.append(spec.scale[route.inner], np.full(spare.columns, one)),
        outer=np.intp(spec.scale[route.outer[0]] if route.outer.size else one),
        unseen=np.append(spec.scale[route.unseen], np.full(spare.unseen, one)),
    )


def _units(units: Units, Wy: np.ndarray, columns: int, spare: int) -> arguments.Units:
    q, _, G = units.R.shape
    width = Wy.shape[1]
    Cz = units.Cz.reshape(q, G, width).swapaxes(1, 2)
    Wy = _widened(_padded(Wy, width + columns - len(Wy), axis=0), columns, axes=[1])
    return arguments.Units(
        R=_padded(units.R, spare),
        count=_padded(units.count, spare),
        Cz=_widened(_padded(Cz, spare), columns, axes=[1]),
        Wy=Wy,
        within=Wy.T @ Wy,
    )


def _summed(summed: Summed, columns: int, spare: int) -> arguments.SummedUnits:
    grams = _padded(summed.grams, spare, axis=2).reshape(-1, *summed.within.shape)
    grams = np.concatenate([grams, summed.within[None]])
    both = np.stack([grams, summed.S.T @ grams @ summed.S], axis=1)
    both = _widened(both, columns, axes=[2, 3])
    return arguments.SummedUnits(
        R=_padded(summed.R, spare),
        count=_padded(summed.count, spare),
        grams=both.reshape(len(both), -1).T.copy(),
        S=_widened(summed.S, columns, axes=[0, 1]),
        residual=np.float64(summed.residual),
    )


def _tree_sums(tree: Tree, spare: Sizes) -> nested.TreeSums:
    """A spare pattern, cell or unit is zero, and so is a spare column of Q."""
    patterns = len(tree.patterns.counts) + spare.units
    most = len(tree.tiers[0].cells.level) + spare.cells  # no higher tier has more
    tiers = []
    for tier in tree.tiers:
        products, pattern, level = tier.cells
        r, width, levels = tier.sums.shape
        more = min(most, levels * patterns) - len(level)
        products = _grown(products.reshape(len(level), -1, r, width), [more, 0, 0, spare.rank])
        tiers.append(
            nested.TierSums(
                parents=tier.parents,
                total=_padded(tier.sums, spare.rank, axis=1),
                products=products.reshape(*products.shape[:2], -1).swapaxes(0, 1).copy(),
                pattern=_padded(pattern, more),
                level=_padded(level, more),
            )
        )
    if tree.is_summed:
        Q, which = _grown(tree.of_Q, [spare.units, 0, spare.rank, spare.rank]), None
        Q = Q.T.reshape(len(Q.T) ** 2, -1)
    else:
        Q = _grown(tree.Q, [0, spare.rows, spare.rank])
        which = _padded(tree.patterns.which, spare.rows)
    return nested.TreeSums(
        R=_padded(tree.patterns.R, spare.units),
        count=_padded(tree.patterns.counts.astype(float), spare.units),
        Q=Q,
        which=which,
        tiers=tiers,
        S=_widened(_padded(tree.S, spare.rank, axis=0), spare.columns, axes=[1]),
    )


def _rotation(route: Spectral, spare: Sizes) -> Rotation:
    rows = in_coordinates(route.spec, route.stats.root)
    inner = _padded(rows[:, route.inner], spare.columns)
    outer = _padded(rows[:, route.outer] @ route.rotation, spare.units)
    rows = np.column_stack([inner, outer, rows[:, -1]])
    if len(rows) > rows.shape[1]:  # as when unseen columns have left it
        rows = np.linalg.qr(rows, mode="r")
    V = _padded(block_diag(route.rotation, np.eye(spare.units)), spare.unreached, axis=0)
    return Rotation(V, _padded(rows, rows.shape[1] - len(rows), axis=0))


def diagonal_at(data: Data, weights: np.ndarray) -> Diagonal:
    """What the rows say of each weight, were the others at these values of the whitened form's."""
    assert data.rotation is not None
    V, rows = data.rotation
    c, outer, _ = np.split(weights, np.cumsum([len(data.priors.inner), len(V)]))
    at = np.append(c, outer @ V)
    X, t = rows[:, :-1], rows[:, -1]
    information = np.sum(X**2, axis=0)
    return Diagonal(information, (t - X @ at) @ X + information * at)


def _sd_columns(route: Route, U: np.ndarray) -> np.ndarray:
    log_sd = route.spec.noise.log_sd
    return U @ log_sd.basis if log_sd else U[..., :0]


def _pooled_rows(route: Patterned, spare: Sizes) -> arguments.PooledRows:
    """A spare row or cell is zero, a spare place is absent, and a spare pattern has no rows."""
    pooled = route.sums
    U, at, present, counts = pooled.patterns
    cells = pooled.cells
    if cells:
        widths = spare.cells, spare.places, spare.places, 0, spare.rank
        cells = arguments.Cells(
            products=_grown(cells.products, widths),
            pattern=_padded(cells.pattern, spare.cells),
            level=_grown(cells.level, [spare.cells], "edge"),
            ones=np.ones(cells.levels + spare.units),
        )
    present = _grown(_padded(present, spare.places), [spare.patterns, 0], "edge")
    return arguments.PooledRows(
        rows=_grown(pooled.rows, [spare.places, spare.rows, spare.rank]),
        pattern=_padded(pooled.pattern, spare.rows),
        u=_grown(_sd_columns(route, U), [spare.patterns, spare.places, 0], "edge"),
        at=_grown(at, [spare.patterns, spare.places], "edge"),
        present=present,
        count=_padded(counts.astype(float), spare.patterns),
        S=_widened(_grown(route.S, [spare.rank, 0]), spare.columns, axes=[1]),
        cells=cells,
    )


def _latent_rows(
    route: LatentRoute, theta: np.ndarray, stand_in: Gaussian, spare: Sizes
) -> arguments.LatentRows:
    rows = route.held
    assert rows.noise is not None
    for_unit_sigma = stand_in._replace(precision=stand_in.precision * theta[route.noise.sigma] ** 2)
    gram, by_level, _ = route.whitened(for_unit_sigma)
    if by_level is not None:
        by_level = _grown(by_level[:, :, 0], [0, spare.rank, spare.units])
    group = None if route.eliminated is None else rows.groups[route.eliminated]
    Xt = in_c(route, np.column_stack([rows.X, rows.net]))
    columns = np.hstack([kept_columns(route, rows), Xt])

    def lengthened(x: np.ndarray) -> np.ndarray:
        """Spare rows repeat the last, and do not count."""
        return _grown(x, [spare.rows] + [0] * (x.ndim - 1), "edge")

    return arguments.LatentRows(
        columns=_widened(lengthened(columns), spare.columns, axes=[1]),
        Z=group and lengthened(group.Z),
        level=group and lengthened(group.codes),
        u=lengthened(_sd_columns(route, rows.noise.U)),
        root_weight=lengthened(np.sqrt(rows.weight)),
        side=lengthened(rows.noise.side.astype(float)),
        counts=_padded(np.ones(len(rows), bool), spare.rows),
        gram=_grown(gram[0], [spare.rank, spare.rank]),
        by_level=by_level,
        S=_widened(_grown(route.S, [spare.rank, 0]), spare.columns, axes=[1]),
    )


def _grown(x: np.ndarray, more: Sequence[int], mode: Any = "constant") -> np.ndarray:
    """x with so many more entries at the end of each axis: zeros, or copies of its "edge"."""
    return np.pad(x, [(0, n) for n in more], mode) if any(more) else x


def _padded(x: np.ndarray, zeros: int, axis: int = -1) -> np.ndarray:
    """x with so many zeros at the end of one axis."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, zeros)
    return np.pad(x, widths)


def _widened(x: np.ndarray, zeros: int, axes: list[int]) -> np.ndarray:
    """x with so many zeros before the last entry, the target's, of some axes."""
    for axis in axes if zeros else ():
        x = np.insert(x, [-1] * zeros, 0, axis)
    return x
