"""Rows may come all at once, in updates, in blocks of a file or from a cluster: one posterior."""

import os

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import plumbfit as pf
from plumbfit.tables import files

rng = np.random.default_rng(0)
N = 1200
# Sorted, so that no part has the whole range of x, every category or every group.
DATA = pd.DataFrame({"x": np.sort(rng.gamma(2, size=N)), "z": rng.normal(size=N)})
DATA["c"] = np.repeat(["red", "blue", "green"], N // 3)
DATA["g"] = 40 - np.arange(N) // 60 - rng.integers(0, 3, N)
DATA["h"], DATA["w"] = rng.choice(list("abcd"), N), rng.uniform(0.5, 2, N)
DATA["y"] = np.sin(DATA.x) + DATA.z + rng.normal(size=41)[DATA.g] + rng.normal(0, 0.3, N)
NEW = DATA.iloc[::97]
LEARNT = "y ~ spline(x) + poly(z, 2) + gaussian(z, 3) + scale(w) + c + (1 | g)"


def fitted(data):
    return pf.Model(LEARNT, data, hyper="evidence", weights="w").fit("exact")


def assert_same(fit, expected):
    assert fit.model.stats.n == N
    assert list(fit.mean.index) == list(expected.mean.index)
    assert_allclose(fit.predict(NEW), expected.predict(NEW), rtol=1e-4, atol=1e-5)
    assert fit.log_evidence == pytest.approx(expected.log_evidence, abs=1e-5)
    assert fit.hyper["sigma"] == pytest.approx(expected.hyper["sigma"], rel=1e-5)


@pytest.fixture(scope="module")
def in_memory():
    return fitted(DATA)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ gaussian(x, 6) + z", {"alpha": 0.5, "beta": 2}),
        ("y ~ spline(x, 8) + z", {"weights": "w"}),
        ("y ~ x + z + (1 + z | g) + (1 | h)", {"hyper": "evidence"}),
    ],
)
def test_updates_equal_one_fit_also_after_a_load(formula, options, tmp_path):
    model = pf.Model(formula, DATA[:500], **options)
    model.fit("exact", draws=16).update(DATA[500:502]).save(tmp_path / "fit.nc")
    updated, once = pf.load(tmp_path / "fit.nc").update(DATA[502:]), model.prior().update(DATA)
    assert_same(updated, once)
    if "| g" in formula:
        assert set(updated.effects("g").index.levels[0]) == set(DATA.g) != set(DATA.g[:500])
        assert_allclose(
            updated.effects("g").sort_index(), once.effects("g").sort_index(), atol=1e-3
        )

    # Scores need all of the rows, and never fall back on the last batch.
    assert updated.loo(data=DATA).elpd == pytest.approx(once.loo().elpd, abs=1e-2)
    for data in (None, DATA[502:]):
        with pytest.raises(ValueError, match="1,200"):
            updated.loo(data=data)


def test_a_streamed_file_equals_the_frame(in_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SMALL_BYTES", 1000)
    monkeypatch.setattr(files, "BLOCK_CELLS", 1000)
    DATA.to_parquet(path := tmp_path / "rows.parquet", row_group_size=500)
    streamed = fitted(path)
    assert not streamed.model.source.in_memory
    assert_same(streamed, in_memory)
    tables = list(streamed.predict_batches(path))
    assert len(tables) > 3
    pd.testing.assert_frame_equal(pd.concat(tables), streamed.predict(DATA))


@pytest.mark.parametrize("parts", [2, 7])
def test_what_is_learnt_does_not_depend_on_the_split(in_memory, parts):
    rows = DATA if parts == 7 else DATA.sample(frac=1, random_state=0).reset_index(drop=True)
    design, expected = fitted(dd.from_pandas(rows, parts)).model.design, in_memory.model.design
    assert design.factors[0].levels.labels == expected.factors[0].levels.labels
    assert design.names == expected.names
    for label, learnt in [("spline(x)", "knots"), ("gaussian(z, 3)", "centers")]:
        ours, theirs = (getattr(d.terms.bases[label], learnt) for d in (design, expected))
        assert_allclose(ours, theirs, rtol=1e-12)
    ours, theirs = (d.terms.bases["poly(z, 2)"](NEW.z) for d in (design, expected))
    assert_allclose(ours, theirs, atol=1e-12)


def test_a_cluster_gives_the_same_posterior_though_a_worker_dies(in_memory, tmp_path):
    def part(start, folder=tmp_path, rows=DATA):
        """Each pass reads each part. The third, which sums the rows, loses the worker of one."""
        with open(folder / str(start), "a") as visits:
            print(os.getpid(), file=visits, flush=True)
        if start == 600 and len((folder / str(start)).read_text().split()) == 3:
            os._exit(1)
        return rows[start : start + 200]

    local = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster):
        assert_same(fitted(dd.from_map(part, range(0, N, 200), meta=DATA[:0])), in_memory)
    readers = (tmp_path / "600").read_text().split()
    assert len(readers) > 3 and readers[2] not in readers[3:]
    assert str(os.getpid()) not in "\n".join(p.read_text() for p in tmp_path.iterdir()).split()
