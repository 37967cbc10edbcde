import io
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import plumbfit as pf
from plumbfit import cli
from plumbfit.models.priors import Normal, Prior
from plumbfit.tables import files

rng = np.random.default_rng(0)
DATA = pd.DataFrame({"x": np.linspace(0, 2, 60), "w": rng.uniform(1, 2, 60), "g": list("abc") * 20})
DATA["y"] = 1 + DATA.x**2 + rng.normal(0, 0.1, 60)
LINE = ("data.csv", "y ~ x")
FIT = ("fit", *LINE, "--method", "exact", "--hyper", "evidence")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.to_csv("data.csv", index=False)


@pytest.fixture
def run(capsys):
    return lambda *arguments: (cli.main(arguments), *capsys.readouterr())


def process(*arguments, flags=(), stdout=subprocess.PIPE, **variables):
    command = [sys.executable, *flags, "-m", "plumbfit", *arguments]
    done = subprocess.run(
        command, env=os.environ | variables, stdout=stdout, stderr=subprocess.PIPE
    )
    return done.returncode, (done.stdout or b"").decode(), done.stderr.decode()


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def imported(log):
    return {line.split("|")[-1].strip().split(".")[0] for line in log.splitlines()}


def test_help_imports_nothing_heavy():
    status, out, log = process("fit", "--help", flags=["-X", "importtime"])
    assert status == 0 and "--prior" in out and "exit status" in out
    assert "argparse" in imported(log) and not imported(log) & {"numpy", "pandas", "jax"}


def test_options_mean_what_they_do_in_python(run):
    options = ["--alpha", "Gamma(1, 0.1)", "--beta", "25", "--prior", "x = Normal(1, 0.5)"]
    status, out, _ = run(*FIT, *options, "--weights", "w", "--json")
    priors = {"alpha": Prior("Gamma", (1, 0.1)), "beta": 25, "x": Normal(1, 0.5)}
    fit, result = pf.Model("y ~ x", DATA, priors=priors, weights="w").fit("exact"), strict(out)
    assert status == 0 and result["verdict"] is None and result["rows"] == 60
    assert result["log_evidence"] == pytest.approx(fit.log_evidence)
    pd.testing.assert_frame_equal(
        pd.DataFrame(result["summary"]).set_index("name"), fit.summary(), check_names=False
    )


def test_an_exact_fit_in_an_ascii_locale_never_imports_jax():
    DATA.assign(g=["é", "β", "c"] * 20).to_csv("data.csv", index=False)
    arguments = ["fit", "data.csv", "y ~ g", "--method", "exact", "--alpha", "Gamma(1, 1)"]
    status, out, log = process(*arguments, flags=["-X", "importtime"], PYTHONIOENCODING="ascii")
    assert status == 0 and r"g[T.\u03b2]" in out
    assert "scipy" in imported(log) and not imported(log) & {"jax", "xarray", "matplotlib"}


def test_predictions_stream_in_place_and_text_stays_text(run, monkeypatch):
    assert run(*FIT, "--missing", "drop", "-o", "fit.nc")[0] == 0
    ids = ["=1+1", "-2", "@a", "-2+3", "007", 'é,"b"'] * 10
    new = DATA.assign(x=DATA.x.where(DATA.index != 4), **{"=id": ids, "mean": 1})
    new.to_parquet("new.parquet")
    expected = pf.load("fit.nc").predict(new, prob=0.5)
    monkeypatch.setattr(files, "SMALL_BYTES", 10)
    monkeypatch.setattr(files, "BLOCK_CELLS", 25)

    arguments = "predict", "fit.nc", "new.parquet", "--prob", "0.5", "--keep", "=id"
    status, out, _ = run(*arguments, "--keep", "mean")
    table = pd.read_csv(io.StringIO(out), dtype={"'=id": str})
    assert status == 0 and list(table) == ["'=id", "mean_data", *expected]
    assert list(table["'=id"]) == ["'=1+1", "-2", "'@a", "'-2+3", "007", 'é,"b"'] * 10
    assert_allclose(table[list(expected)], expected, rtol=1e-12)
    rows = strict(run(*arguments, "--json")[1])
    assert [row["=id"] for row in rows] == ids and rows[4]["mean"] is None


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    assert process(*FIT, stdout=writer) == (141, "", "")
    os.close(writer)


def test_warnings_are_notes(run):
    DATA.assign(x=DATA.x.shift(2)).to_csv("data.csv", index=False)
    status, _, notes = run(*FIT, "--missing", "drop")
    assert (status, notes) == (0, "plumbfit: note: dropped 2 rows with missing values\n")


def test_verify_passes_right_draws_and_fails_wrong_ones(run):
    w = pf.Model("y ~ x", DATA, alpha=2, beta=25).fit("exact").idata.posterior["w"].to_numpy()
    sites = {name: (("chain", "draw"), w[..., j]) for j, name in enumerate("ab")}
    xr.DataTree.from_dict({"posterior": xr.Dataset(sites)}).to_netcdf("draws.nc")
    arguments = "verify", *LINE, "draws.nc", "--alpha", "2", "--names", "w=a,b", "--beta"
    status, out, _ = run(*arguments, "25")
    assert status == 0 and "Verdict: pass" in out
    status, out, _ = run(*arguments, "50", "--json")
    assert status == 1 and strict(out)["status"] == "fail"


def test_compare_ranks_saved_fits(run):
    for name, formula in [("line.nc", "y ~ x"), ("curve.nc", "y ~ powers(x, 2)")]:
        run("fit", "data.csv", formula, "--method", "ml", "-o", name)
    status, out, _ = run("compare", "data.csv", "line.nc", "curve.nc", "--json")
    assert status == 0 and [row["name"] for row in strict(out)] == ["curve.nc", "line.nc"]


def test_the_demo_passes_and_draws(run, tmp_path):
    status, out, _ = run("demo")
    assert status == 0 and "Verdict: pass" in out and "co2 ~" in out
    assert (tmp_path / "plumbfit-demo.png").read_bytes().startswith(b"\x89PNG")


def test_fit_writes_each_output(run, tmp_path):
    assert run(*FIT, "-o", "fit.nc", "--rows", "--report", "a.html", "--plot", "a.svg")[0] == 0
    assert pf.load("fit.nc").loo().n_data_points == 60
    assert (
        "y ~ x" in (tmp_path / "a.html").read_text() and "<svg" in (tmp_path / "a.svg").read_text()
    )


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (["fit", "absent.csv", "y ~ x"], "No such file"),
        (["fit", "data.csv", "y ~ xx"], "no column 'xx'"),
        (["fit", "data.csv", "y ~ __import__('os')"], "unknown function"),
        ([*FIT, "--alpha", "-1"], "positive"),
        ([*FIT, "--alpha", "print(1)"], "cannot read the prior"),
        ([*FIT, "--alpha", "Gamma(1)"], "takes the parameters"),
        ([*FIT, "--prior", "x=Normal(0)"], "cannot read the prior"),
        ([*FIT, "--prior", "Normal(0, 1)"], "each name once"),
        ([*FIT, "--prior", "z=flat"], "no prior is named 'z'"),
        ([*FIT, "--draws", "0"], "draws must be"),
        ([*FIT, "--rows"], "give -o"),
        ([*FIT, "-o", "./data.csv"], "overwrite the data"),
        ([*FIT, "--report", "link.csv"], "overwrite the data"),
        (["fit", ".", "y ~ x", "-o", "part.parquet"], "overwrite the data"),
        ([*FIT, "-o", "a", "--report", "./a"], "two outputs"),
        (["fit", "data.csv", "not read yet", "-o", "absent/fit.nc"], "no folder"),
        (["fit", "data.csv", "not read yet", "--plot", "fit.txt"], ".png"),
        (["predict", "data.csv", "data.csv"], "not a saved plumbfit fit"),
        (["verify", *LINE, "absent.nc"], "cannot read draws"),
        (["compare", "data.csv", "a.nc"], "two or more"),
    ],
)
def test_bad_input_is_one_line_and_status_2(run, arguments, fault):
    os.symlink("data.csv", "link.csv")
    status, out, error = run(*arguments)
    assert (status, out, error.count("\n")) == (2, "", 1) and fault in error
    assert len(pd.read_csv("data.csv")) == 60


def test_means_differences_and_slopes_are_pythons(run):
    DATA.assign(g=["=a", "b,c", "d"] * 20).to_csv("data.csv", index=False)
    run("fit", "data.csv", "log(y) ~ g * x + w", "--method", "reml", "-o", "fit.nc")
    fit = pf.load("fit.nc")
    status, out, _ = run("means", "fit.nc", "g", "--at", "x=0,1", "--scale", "response")
    table = pd.read_csv(io.StringIO(out))
    assert status == 0 and list(table.g) == ["'=a", "'=a", "b,c", "b,c", "d", "d"]
    assert_allclose(table.iloc[:, 2:], fit.means("g", at={"x": [0, 1]}, scale="response"))
    [row] = strict(run("means", "fit.nc", "g", "--differences", "--at", 'g="b,c",d', "--json")[1])
    assert row.pop("g") == "b,c - d"
    assert row == pytest.approx(fit.differences("g").loc["b,c - d"].to_dict())
    [row] = strict(run("means", "fit.nc", "x", "--slopes", "--over", "data.csv", "--json")[1])
    assert row["mean"] == pytest.approx(fit.slopes("x", over="data.csv")["mean"].item())
    assert run("means", "fit.nc", "dose")[0] == 2


def test_validate_gives_its_predictions_and_scores(run):
    found = pf.Model("y ~ w", DATA).validate(3, forward="x", horizon=0.2)
    arguments = "validate", "data.csv", "y ~ w", "--folds=3", "--forward=x", "--horizon=0.2"
    status, out, notes = run(*arguments, "--plot", "test.png")
    assert status == 0 and f"elpd {found.elpd:.2f}" in notes and os.path.getsize("test.png")
    assert_allclose(pd.read_csv(io.StringIO(out), index_col="row"), found.predictions)
    assert strict(run(*arguments, "--json")[1])["rmse"] == pytest.approx(found.rmse)
