"""ArviZ's plots, drawn on our axes. ArviZ is slow to import, so that waits until one is drawn."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

UNTITLED = {"title": False, "remove_axis": False}


def traces(axes: Sequence[Axes], draws: Iterable[np.ndarray], diverging: np.ndarray | None) -> None:
    """Each quantity's draws (chains, draws) on its own axes, with a colour for each chain."""
    posterior = _dataset(("chain", "draw"), draws)
    groups = {"posterior": posterior}
    if diverging is not None:
        groups["sample_stats"] = _dataset(("chain", "draw"), [diverging]).rename(v0="diverging")
    line = {"linewidth": 0.4, "alpha": 0.7, "rasterized": True}
    visuals = {"trace": line, "title": False, "xlabel": False}
    collection = _collection(axes, posterior, {"color": ["chain"]})
    _draw("plot_trace", groups, collection, visuals=visuals)


def pit_ecdf(ax: Axes, pit: np.ndarray) -> None:
    """The distribution function of some rows' PIT values, less the uniform's."""
    values = _dataset(("row",), [pit])
    collection = _collection([ax], values, {})
    options = {"group": "pit", "sample_dims": ["row"], "visuals": UNTITLED}
    _draw("plot_ecdf_pit", {"pit": values}, collection, **options)


def predictive(ax: Axes, replicas: np.ndarray, observed: np.ndarray, kind: str) -> None:
    """The "kde" or "ecdf" of the observed target, over those of its replicas (replicas, rows)."""
    # ArviZ warns that values close to 0 or 1 look binary, so it is given values from 2 to 3.
    scale = np.ptp(observed) or 1.0
    origin = observed.min() - 2 * scale
    replicas, observed = (replicas - origin) / scale, (observed - origin) / scale
    replicated = _dataset(("chain", "draw", "row"), [replicas[None]])
    groups = {"posterior_predictive": replicated, "observed_data": _dataset(("row",), [observed])}
    stacked = replicated.stack(sample=("chain", "draw"))
    collection = _collection([ax], stacked, {"overlay_ppc": ["sample"]})
    options = {"kind": kind, "num_samples": len(replicas), "visuals": UNTITLED}
    _draw("plot_ppc_dist", groups, collection, **options)
    for line in ax.lines:
        x, y = map(np.asarray, line.get_data())
        line.set_data(origin + scale * x, y / scale if kind == "kde" else y)
    ax.relim()
    ax.autoscale_view()


def _dataset(dims: tuple[str, ...], arrays: Iterable[np.ndarray]) -> Any:
    """The arrays as the variables v0, v1 and so on."""
    import xarray as xr

    data = xr.Dataset({f"v{i}": (dims, x) for i, x in enumerate(arrays)})
    return data.assign_coords({dim: np.arange(size) for dim, size in data.sizes.items()})


def _collection(axes: Sequence[Axes], data: Any, aesthetics: dict[str, list[str]]) -> Any:
    """ArviZ's layout of a figure, which sends each variable of `data` to one of our axes."""
    import xarray as xr
    from arviz_plots import PlotCollection

    targets = {k: xr.DataArray(np.array(ax, object)) for k, ax in zip(data, axes, strict=True)}
    layout = {
        "/": xr.Dataset({"figure": np.array(axes[0].figure, object)}),
        "plot": xr.Dataset(targets),
    }
    return PlotCollection(data, xr.DataTree.from_dict(layout), aes=aesthetics, backend="matplotlib")


def _draw(name: str, groups: dict[str, Any], collection: Any, **options: Any) -> None:
    """Call one of ArviZ's plots by its name."""
    import arviz_plots
    import xarray as xr

    draw = getattr(arviz_plots, name)
    draw(xr.DataTree.from_dict(groups), plot_collection=collection, **options)
