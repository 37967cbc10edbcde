"""Small example data sets. `data/SOURCES.md` gives their credits."""

from __future__ import annotations

from importlib.resources import files

import numpy as np
import pandas as pd

from plumbfit.design.bases import count


def sine(n: int = 25, noise: float = 0.3, seed: int = 0) -> pd.DataFrame:
    """t = sin(2πx) + N(0, noise²), with x uniform on (0, 1). A longer set extends a shorter one."""
    if not 0 <= noise < np.inf:
        raise ValueError(f"noise is a standard deviation, so it cannot be {noise!r}")
    x = np.random.default_rng([seed, 0]).random(count(n, "n", most=10**9))
    errors = noise * np.random.default_rng([seed, 1]).standard_normal(len(x))
    return pd.DataFrame({"x": x, "t": np.sin(2 * np.pi * x) + errors})


def mauna_loa() -> pd.DataFrame:
    """Weekly CO₂ in ppm, 1958 to 2001: `date`, the same as a decimal `year`, and `co2`."""
    table = _read("mauna_loa.csv")
    date = pd.to_datetime(table["date"])
    year = date.dt.year + (date.dt.day_of_year - 1) / (365 + date.dt.is_leap_year)
    return pd.DataFrame({"date": date, "year": year, "co2": table["co2"]})


def grunfeld() -> pd.DataFrame:
    """A panel of 11 US firms over 20 years: `invest`, `value`, `capital`, `firm` and `year`."""
    return _read("grunfeld.csv")


def eight_schools() -> pd.DataFrame:
    """The effect `y` of coaching on test scores in each `school`, with its standard error `se`."""
    return pd.DataFrame(
        {
            "school": list("ABCDEFGH"),
            "y": [28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0],
            "se": [15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0],
        }
    )


def _read(name: str) -> pd.DataFrame:
    with (files("plumbfit") / "data" / name).open("rb") as file:
        return pd.read_csv(file)
