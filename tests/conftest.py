"""Fixtures that several folders of tests share."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import plumbfit as pf
from plumbfit import progress

SHARED = Path(__file__).resolve().parents[2] / "shared" / "reference"


@pytest.fixture(scope="session", autouse=True)
def surroundings(tmp_path_factory):
    """The workers share a compilation cache that is not the user's, and show no progress."""
    folder = tmp_path_factory.getbasetemp()
    if os.environ.get("PYTEST_XDIST_WORKER"):
        folder = folder.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLUMBFIT_CACHE_DIR", str(folder / "samplers"))
        patch.setenv("TQDM_DISABLE", "1")  # for the processes that tests start
        patch.setattr(progress, "QUIET_SECONDS", 10**6)
        yield


@pytest.fixture(scope="session")
def shared_table():
    """Read a data set that is kept beside the checkout, since it may not be committed."""

    def read(name):
        path = SHARED / f"{name}.csv"
        if not path.is_file():
            reason = f"no ../shared/reference/{name}.csv: see tests/data/published/SOURCES.md"
            if os.environ.get("CI"):
                pytest.fail(reason)
            pytest.skip(reason)
        return pd.read_csv(path, engine="pyarrow")

    return read


@pytest.fixture
def curve():
    rng = np.random.default_rng(0)
    x, z = rng.random(60), rng.normal(size=60)
    t = np.sin(2 * np.pi * x) + 0.3 * z + 0.2 * rng.normal(size=60)
    return pd.DataFrame({"x": x, "z": z, "t": t, "c": rng.choice(["a", "b", "c"], 60)})


@pytest.fixture
def panel():
    """Unbalanced, with crossed factors g and h."""
    rng = np.random.default_rng(1)
    g, h, x = rng.integers(9, size=90), rng.integers(5, size=90), 3 + rng.normal(size=90)
    slopes = 0.5 + 0.4 * rng.normal(size=9)
    y = 1 + rng.normal(size=9)[g] + slopes[g] * x + rng.normal(size=5)[h] + rng.normal(size=90) / 2
    return pd.DataFrame({"y": y, "x": x, "g": g, "h": h, "weight": rng.uniform(0.5, 2, 90)})


@pytest.fixture
def short_cuts():
    """Models whose routes take each short cut, and leave some spline weights unseen."""
    rng, g = np.random.default_rng(3), np.repeat(np.arange(480), [2, 3, 4, 5] * 120)
    data = pd.DataFrame({"g": g, "x": np.arange(len(g)) - np.searchsorted(g, g)})
    data[["z", "v"]], data["weight"] = rng.random((len(g), 2)), rng.lognormal(size=len(g))
    data["y"] = rng.normal(size=480)[g] + rng.normal(size=len(g))
    return {
        "patterns": pf.Model("y ~ x + spline(z, 6) + (x | g)", data),
        "nodes": pf.Model("y ~ spline(z, 6) + (1 | g)", data, weights="weight"),
        "levels": pf.Model("y ~ spline(z, 6) + (v | g)", data),
        "wide": pf.Model("y ~ spline(z, 55) + spline(v, 60)", data),
    }
