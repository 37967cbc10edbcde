"""Saved fits. Running this file writes the fixtures of today's format: never after its release."""

import dataclasses
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import plumbfit as pf
from plumbfit import saving, writing
from plumbfit.design.bases import Basis
from plumbfit.models.priors import Prior
from plumbfit.saving.schema import BASES

FIXTURES = Path(__file__).parents[1] / "data"
FEW = {"draws": 16, "chains": 2}


def table(n=120, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({name: rng.uniform(0.1, 2, n) for name in ("x", "z", "u v", "w")})
    data["c"] = rng.choice(["red", "grün", "=1+1"], n)
    data["g"], data["h"] = np.arange(n) % 6 + 2**60, rng.choice(list("abc"), n)
    data["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 99, n), "D")
    data["kind"] = pd.Categorical(rng.choice(["low", "high"], n), ["low", "high"])
    data["flag"] = rng.random(n) < 0.5
    return data.assign(y=9 + np.sin(3 * data.x) + data.g % 3 + rng.normal(0, 0.3, n))


DATA, NEW = table(), table(7, seed=1)
EVIDENCE = {"hyper": "evidence"}
CASES = {
    "plain": ("y ~ x * c + center(z) + scale(`u v`) + day + kind + flag", {}, "exact"),
    "contrasts": ("log(y) ~ C(c, contr.sum) + I(x > 1)", {}, "ml"),
    "polynomials": ("y ~ powers(x, z, degree=2) + poly(w, 3)", {}, "reml"),
    "bumps": ("y ~ gaussian(x, z, k=4) + sigmoid(w, 3)", {"alpha": 0.1, "beta": 4}, "exact"),
    "waves": ("y ~ fourier(x, 2)", {"alpha": Prior("Gamma", (1.0, 0.1))}, "exact"),
    "spline": ("y ~ spline(x) + spline(z, w, k=4)", EVIDENCE, "exact"),
    "by": ("y ~ spline(x, 5, by=kind)", {}, "reml"),
    "shrunk": ("y ~ ridge(x + z) + ard(w + `u v`)", EVIDENCE, "exact"),
    "slopes": ("y ~ x + (1 + x | g) + (0 + z | g)", {}, "ml"),
    "nested": ("y ~ (1 | h/g)", EVIDENCE, "exact"),
    "curves": ("y ~ x + (spline(x, 4) || h)", EVIDENCE, "exact"),
    "weights": ("y ~ x", {"weights": "w", "priors": {"Intercept": "flat"}}, "exact"),
    "learnt": ("y ~ poly(scale(x), 2) + offset(center(z)) + spline(w, 4, by=z)", {}, "reml"),
    "overlap": ("y ~ x + spline(x, 5) + 0 + flag", {}, "reml"),
    "se": ("y ~ (1 | g)", {"se": "w"}, "exact"),
}


def reloaded(fit, folder, **options):
    fit.save(folder / "fit.nc", **options)
    return pf.load(folder / "fit.nc")


def assert_same(fit, loaded, new):
    assert_frame_equal(loaded.predict(new), fit.predict(new), check_exact=True)
    assert_array_equal(loaded.draws(new, seed=3), fit.draws(new, seed=3))
    assert repr(loaded) == repr(fit) and repr(loaded.model) == repr(fit.model)
    assert (loaded.tuning, loaded.hyper, loaded.notes) == (fit.tuning, fit.hyper, fit.notes)


@pytest.fixture(scope="module")
def line():
    return pf.Model("y ~ x + c", DATA, **EVIDENCE).fit("exact", **FEW)


@pytest.fixture
def path(line, tmp_path):
    line.save(tmp_path / "line.nc")
    return tmp_path / "line.nc"


@pytest.mark.parametrize("case", CASES)
def test_a_loaded_fit_is_the_same_fit(case, tmp_path):
    formula, options, method = CASES[case]
    fit = pf.Model(formula, DATA, **options).fit(method, **FEW)
    assert_same(fit, reloaded(fit, tmp_path), NEW)
    assert reloaded(fit, tmp_path, rows=True).loo().elpd == pytest.approx(fit.loo().elpd, rel=1e-9)


def test_a_dot_keeps_its_columns_and_dropped_rows_their_note(tmp_path):
    data = DATA[["z", "y", "c", "x"]].assign(c=DATA.c.where(DATA.index != 3))
    with pytest.warns(UserWarning, match="dropped 1 row"):
        fit = pf.Model("y ~ .", data, missing="drop").fit("reml", **FEW)
    loaded = reloaded(fit, tmp_path, rows=True)
    assert_same(fit, loaded, NEW)
    assert loaded.check().findings == fit.check().findings


def test_a_matrix_fit(tmp_path):
    Phi, t, weights = DATA[["x", "z"]].to_numpy(), DATA.y.to_numpy(), DATA.w.to_numpy()
    fit = pf.Model.from_matrix(Phi, t, weights=weights).fit("exact", **FEW)
    loaded = reloaded(fit, tmp_path, rows=True)
    assert_same(fit, loaded, Phi[:5])
    assert loaded.loo().elpd == pytest.approx(fit.loo().elpd)


def test_a_prior_is_saved_ready_for_its_rows(tmp_path):
    model = pf.Model("y ~ x + (1 | g)", DATA, **EVIDENCE)
    loaded = reloaded(prior := model.prior(), tmp_path)
    assert_same(prior, loaded, NEW)
    assert_allclose(loaded.update(DATA).mean, model.fit("exact").mean, rtol=1e-6)


def test_a_nuts_fit_needs_neither_jax_nor_its_rows_in_a_fresh_process(tmp_path):
    fit = pf.Model("y ~ x + (1 | g)", DATA).fit(draws=200, chains=2)
    loaded = reloaded(fit, tmp_path)
    assert_same(fit, loaded, NEW)
    assert_frame_equal(loaded.verdict.checks, fit.verdict.checks)
    with xr.open_datatree(tmp_path / "fit.nc") as tree:
        assert set(tree.children) == {"posterior", "sample_stats", "plumbfit"}
        for group in ("posterior", "sample_stats"):
            xr.testing.assert_equal(tree[group].to_dataset(), fit.idata[group].to_dataset())
        import arviz_stats

        means = arviz_stats.summary(tree, var_names=["w"], round_to="none")["mean"]
        assert_allclose(means, fit.mean)

    new = NEW[["x", "g"]].to_dict("list")
    script = (
        f"import sys, plumbfit; print(plumbfit.load('fit.nc').predict({new}).values.tolist())\n"
        "assert 'jax' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert_allclose(json.loads(printed), fit.predict(NEW), rtol=1e-13)


@pytest.mark.parametrize("columns", [3, 6, 40])
def test_no_row_is_in_the_file_unless_asked_for(columns, tmp_path):
    rng = np.random.default_rng(0)
    Phi, t = rng.normal(size=(7, columns)), rng.normal(size=7)
    Phi[:, 0] *= columns < 40  # an unpivoted QR would then leave the first row as it is
    fit = pf.Model.from_matrix(Phi, t, alpha=1, beta=2).fit("exact", **FEW)
    for rows in (True, False):
        loaded, content = reloaded(fit, tmp_path, rows=rows), (tmp_path / "fit.nc").read_bytes()
        assert {x.tobytes() in content for x in [*t, *Phi[:, 1:].flat]} == {rows}
    assert_allclose(loaded.predict(Phi + 1), fit.predict(Phi + 1), rtol=1e-11)
    assert_allclose(loaded.draws(Phi + 1), fit.draws(Phi + 1), rtol=1e-11)
    assert loaded.loo(data=(Phi, t)).elpd == pytest.approx(fit.loo().elpd)
    with pytest.raises(ValueError, match="data="):
        loaded.loo()
    with pytest.raises(ValueError, match="no longer has its rows"):
        loaded.save(tmp_path / "again.nc", rows=True)


def test_the_schema_covers_every_basis():
    kinds = [kind for kind, _ in BASES.values()]
    assert {sub for kind in [Basis, *kinds] for sub in kind.__subclasses__()} <= set(kinds)
    for kind, parameters in BASES.values():
        assert set(parameters) == {field.name for field in dataclasses.fields(kind)}, kind


@pytest.mark.parametrize("share", [0.001, 0.5, 0.99])
def test_a_truncated_file_is_refused(path, share):
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(ValueError, match=r"line\.nc' is truncated or damaged"):
        pf.load(path)


def test_a_file_that_arviz_holds_open_can_be_loaded_and_replaced(path):
    with xr.open_datatree(path):
        pf.load(path).update(NEW).save(path)
        assert pf.load(path).model.stats.n == len(DATA) + len(NEW)


def test_a_changed_byte_is_noticed(path):
    with h5py.File(path, "r+") as file:
        file["plumbfit/arrays"][3] ^= 1
    with pytest.raises(ValueError, match="checksum"):
        pf.load(path)


def test_newer_foreign_and_absent_files_are_refused(line, path):
    with h5py.File(path, "r+") as file:
        file.attrs["plumbfit_format"] = 4
    with pytest.raises(ValueError, match=r"format 4, newer .* upgrade"):
        pf.load(path)
    for write in (line.idata.to_netcdf, DATA.to_pickle, DATA.to_csv):
        write(path)
        with pytest.raises(ValueError, match="not a saved plumbfit fit"):
            pf.load(path)
    with pytest.raises(ValueError, match="no file"):
        pf.load(path.parent)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("y ~ x + c", "y ~ x + I(open('made', 'w'))", "unknown function 'open'"),
        ("y ~ x + c", "y ~ c + x", "does not give its weights"),
        ('"tuple"', '"pathlib.Path"', "unknown type"),
        ('"fixed"', '"pathlib.Path"', "no prior is of the kind"),
        ('"<f8"', '"O"', "array of O"),
    ],
)
def test_an_edited_record_builds_only_known_things(path, monkeypatch, old, new, fault):
    monkeypatch.chdir(path.parent)
    with h5py.File(path, "r+") as file:
        attrs = file["plumbfit"].attrs
        attrs["record"] = record = attrs["record"].replace(old, new)
        attrs["crc32"] = zlib.crc32(file["plumbfit/arrays"][:], zlib.crc32(record.encode()))
    with pytest.raises(ValueError, match=fault):
        pf.load(path)
    assert os.listdir() == ["line.nc"]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path):
    before = path.read_bytes()
    with pytest.raises(OSError, match="No space"), writing.atomic(path) as temporary:
        temporary.write_text("half")
        raise OSError(28, "No space left on device")
    assert path.read_bytes() == before and os.listdir(path.parent) == ["line.nc"]


def test_saving_through_a_link_keeps_the_link_and_makes_the_file_private(line, path):
    path.chmod(0o644)
    (link := path.with_name("link.nc")).symlink_to(path)
    line.save(link)
    assert path.stat().st_mode & 0o777 == 0o600 and link.is_symlink()


def test_a_bad_path_is_named(line, tmp_path):
    with pytest.raises(ValueError, match="there is no folder"):
        line.save(tmp_path / "absent" / "fit.nc")
    with pytest.raises(ValueError, match="it is a folder"):
        line.save(tmp_path)


def test_nothing_is_written_over_the_data(tmp_path):
    DATA.to_csv(path := tmp_path / "data.csv", index=False)
    before, fit = path.read_bytes(), pf.Model("y ~ x", path).fit("exact", **FEW)
    for write in (fit.save, fit.report, fit.update(NEW).save):
        with pytest.raises(ValueError, match="overwrite the data"):
            write(path)
    assert path.read_bytes() == before


KEPT = {
    "bases": (
        "log(y) ~ scale(x) + C(c, contr.sum) + powers(z, 2) + poly(w, 2) + gaussian(x, 2)"
        " + sigmoid(z, 2) + fourier(x, 1) + spline(`u v`, 4) + spline(x, w, k=4)",
        {"alpha": 0.5, "weights": "w"},
        "exact",
    ),
    "groups": ("y ~ x + kind + (1 + x | g) + (1 | h)", {}, "nuts"),
    "reml": ("y ~ x + c + day", {}, "reml"),
    "series": ("y ~ x + (1 | g)", {"noise": "ar(w | g) + sd(kind)"}, "reml"),
    "strata": ("y ~ x + (1 | g)", {"noise": "sd(kind)"}, "exact"),
    "student": ("y ~ x + (1 | g)", {"noise": "student()"}, "nuts"),
    "smooths": (
        "y ~ w + spline(exp(3 * z), 8) + spline(x, 4, period=2) + spline(x, w, k=4)",
        {"priors": {"`w`": "StudentT(3, 0, 1)"}},
        "nuts",
    ),
    "meanings": (
        "y ~ I(flag & x > 1) + I(x > 1 & z < 1) + flag:w + poly(x, 2):z + fourier(w, 1)",
        {"priors": {"Intercept": "flat"}, "hyper": "evidence"},
        "exact",
    ),
}

TYPED_FORMULA = (
    "y ~ C(tokyo) + I(berlin >= '2024-01-11') + I(dose > 0.2) + code + I(grade > 'low') + wait"
    " + C(month) + (1 | dose)"
)


def make_typed_table():
    """Return rows whose dtypes format 2 did not record, and format 3 does."""
    row = np.arange(60)
    grades = ["low", "medium", "high"]
    return pd.DataFrame(
        {
            "tokyo": pd.date_range("2024-01-01", periods=2, tz="Asia/Tokyo")[row % 2],
            "berlin": pd.date_range("2024-01-01", periods=len(row), tz="Europe/Berlin"),
            "dose": np.array([0.1, 0.2, 0.3, 0.6, 0.7], np.float32)[row % 5],
            "code": pd.Categorical.from_codes(row // 2 % 3, [3, 1, 2]),
            "grade": pd.Categorical.from_codes(row // 7 % 3, grades, ordered=True),
            "wait": pd.to_timedelta(row % 11, "h"),
            "month": pd.period_range("2024-01", periods=2, freq="M")[row // 4 % 2],
            "y": np.sin(row**2) + row % 5 % 2 + 3 * (row // 2 % 3 == 1),
        }
    )


def write_typed_fixture():
    """Write a fit with its rows, and with its predictions of them."""
    fit = pf.Model(TYPED_FORMULA, make_typed_table()).fit("reml", **FEW)
    fit.save(path := FIXTURES / f"version{saving.FORMAT}-types.nc", rows=True)
    with h5py.File(path, "r+") as file:
        file.attrs["test_predictions"] = json.dumps(fit.predict().values.tolist())


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("version*-types.nc")), ids=lambda p: p.stem)
def test_old_files_keep_the_meaning_of_typed_columns(path, tmp_path):
    with h5py.File(path) as file:
        expected = json.loads(file.attrs["test_predictions"])
    fit, data = pf.load(path), make_typed_table()
    for actual in (fit.predict(), fit.predict(data), reloaded(fit, tmp_path).predict(data)):
        assert_allclose(actual, expected, rtol=1e-7)
    refitted = fit.model.problem.rebuilt(fit.model.source)
    assert {"code[T.1]", "code[T.2]"} <= set(refitted.design.names)


def write_fixtures(names):
    """Each file also holds some rows to predict, and what was predicted for them."""
    for name in names:
        if name == "types":
            write_typed_fixture()
            continue
        formula, options, method = KEPT[name]
        fit = pf.Model(formula, table(60), **options).fit(method, **FEW)
        fit.save(path := FIXTURES / f"version{saving.FORMAT}-{name}.nc", rows=name == "reml")
        new = NEW.assign(w=NEW.w + 2) if name == "series" else NEW  # forecasts need no rows
        with h5py.File(path, "r+") as file:
            file.attrs["test_rows"] = json.dumps(new.to_dict("list"), default=str)
            file.attrs["test_predictions"] = json.dumps(fit.predict(new).values.tolist())


@pytest.mark.filterwarnings("ignore::plumbfit.analysis.conditioning.UnconditionedWarning")
@pytest.mark.parametrize(
    "path",
    sorted(path for path in FIXTURES.glob("version*.nc") if "types" not in path.stem),
    ids=lambda path: path.stem,
)
def test_old_files_predict_as_they_did(path, tmp_path):
    name = path.stem.partition("-")[2]
    with h5py.File(path) as file:
        rows, expected = (json.loads(file.attrs[f"test_{k}"]) for k in ("rows", "predictions"))
    fit, rows = pf.load(path), pd.DataFrame(rows).astype({"day": "datetime64[us]"})
    # Which points of θ stand for the rest may change with the platform.
    assert_allclose(fit.predict(rows), expected, rtol=1e-9 if name == "reml" else 1e-2)
    assert_allclose(fit.predict(rows)["mean"], np.array(expected)[:, 0], rtol=1e-4)
    assert_same(fit, reloaded(fit, tmp_path), rows)
    if name != "meanings":  # whose formula has other columns in each format
        formula, options, _ = KEPT[name]
        priors = pf.Model(formula, table(60), **options).problem.priors
        assert fit.model.problem.priors == priors


if __name__ == "__main__":
    write_fixtures(sys.argv[1:] or [*KEPT, "types"])
