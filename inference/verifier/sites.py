"""Any sampler's output, as arrays by the names of its sites."""

from __future__ import annotations

import re
from collections.abc import Mapping
from io import StringIO
from math import ceil, prod
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

INDEX_SUFFIX = re.compile(r"((\.\d+)+|\[[\d, ]+\])$")  # as in u.2.1 or u[2,1]


def sites_of(draws: Any) -> tuple[dict[str, Any], Any]:
    """The named arrays, and the divergences if the sampler recorded them."""
    if hasattr(draws, "get_samples"):
        extra = draws.get_extra_fields(group_by_chain=True)
        return dict(draws.get_samples(group_by_chain=True)), extra.get("diverging")
    if isinstance(draws, str | PathLike):
        return _files([Path(draws)])
    listed = isinstance(draws, list | tuple) and len(draws) > 0
    if listed and all(isinstance(path, str | PathLike) for path in draws):
        return _files([Path(path) for path in draws])
    if hasattr(type(draws), "to_idata"):
        draws = draws.to_idata(predictive=False, effects=False)
    diverging = getattr(getattr(draws, "sample_stats", None), "diverging", None)
    draws = getattr(draws, "posterior", draws)
    if hasattr(draws, "data_vars"):
        drawn = {str(k): x for k, x in draws.data_vars.items() if {"chain", "draw"} <= {*x.dims}}
        return {name: x.transpose("chain", "draw", ...) for name, x in drawn.items()}, diverging
    if not isinstance(draws, Mapping):
        raise ValueError(
            f"cannot read draws from {type(draws).__name__}; give ArviZ data, a NumPyro MCMC, "
            "a mapping of arrays, a netCDF file or CmdStan CSV files"
        )
    return dict(draws), draws.get("diverging")


def _files(paths: list[Path]) -> tuple[dict[str, Any], Any]:
    """The sites in one netCDF file, or in a CmdStan CSV file for each chain."""
    try:
        if all(path.suffix.lower() == ".csv" for path in paths):
            return _cmdstan(paths)
        if len(paths) > 1:
            raise ValueError("several files must be CmdStan CSV, one for each chain")
        import xarray as xr

        with xr.open_datatree(paths[0], engine="h5netcdf") as tree:
            return sites_of(tree.load())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read draws from {', '.join(map(str, paths))}: {error}") from None


def _cmdstan(paths: list[Path]) -> tuple[dict[str, Any], Any]:
    """Return the sites and divergences. Columns such as u.1.1 and u.2.1 make the array u."""
    tables = [_cmdstan_draws(path.read_text(encoding="utf-8-sig")) for path in paths]
    if len({(len(table), *table.columns) for table in tables}) > 1:
        raise ValueError("the chains differ in their columns or lengths")
    values = np.stack([table.to_numpy(float) for table in tables])
    columns: dict[str, dict[tuple[int, ...], int]] = {}
    for position, column in enumerate(tables[0].columns):
        name = INDEX_SUFFIX.sub("", column)
        index = tuple(map(int, re.findall(r"\d+", column[len(name) :])))
        columns.setdefault(name, {})[index] = position
    sites = {name: _assemble_array(values, positions) for name, positions in columns.items()}
    diverging = sites.get("divergent__")
    return {name: x for name, x in sites.items() if not name.endswith("__")}, diverging


def _assemble_array(values: np.ndarray, positions: dict[tuple[int, ...], int]) -> np.ndarray:
    """Return one site's (chain, draw, ...) array, given the column of `values` for each index."""
    shape = tuple(len(set(axis)) for axis in zip(*positions, strict=False))
    if prod(shape) != len(positions):  # some elements are absent, so only a vector can be made
        shape = (len(positions),)
    row_major = [positions[index] for index in sorted(positions)]
    return values[..., row_major].reshape(*values.shape[:2], *shape)


def _cmdstan_draws(text: str) -> pd.DataFrame:
    """One file's draws, without its warm-up or any other row that is not one."""
    settings = dict(re.findall(r"^#\s*(\w+) ?= ?(\w+)", text, re.MULTILINE))
    method = settings.get("method", "sample")
    if method not in ("sample", "variational", "pathfinder", "laplace"):
        raise ValueError(f"its method is {method}, whose rows are not draws of the parameters")
    before, marker, after = text.partition("# Adaptation terminated")
    header = next((line for line in before.splitlines() if line and line[0] != "#"), "")
    table = pd.read_csv(StringIO(f"{header}\n#{after}" if marker else text), comment="#")
    if method == "variational":
        return table[1:]  # the first row is the mean
    if not marker and settings.get("save_warmup") in ("1", "true"):
        warmup_rows = ceil(int(settings.get("num_warmup", 0)) / int(settings.get("thin", 1)))
        return table[warmup_rows:]
    return table
