"""The verifier: a quick seeded version of its benchmark, its edge cases, and what it reads."""

import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import known_draws as known
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr
from arviz_stats.base import array_stats
from numpyro.infer import MCMC, NUTS
from scipy import stats

import plumbfit as pf
from plumbfit.inference.oracle import importance
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.verifier import weights as verify_weights
from plumbfit.inference.verifier.diagnostics import autocorrelation_time, diagnose
from plumbfit.inference.verifier.hypers import Marginals, check_hypers
from plumbfit.inference.verifier.mixing import check_mixing

pytestmark = pytest.mark.study

HERE = Path(__file__).parents[1]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def case():
    return known.textbook(3, True)


def allowed(runs, rate):
    """The most events that a true `rate` gives in all but one of 1,000 sets of runs."""
    return stats.binom.ppf(0.999, runs, rate)


def failed(verdict):
    return {(r.check, r.quantity): r.finding for r in verdict.results if r.status == "fail"}


@pytest.mark.filterwarnings("error")
def test_diagnostics_of_one_chain_and_of_a_constant(rng):
    drifting = np.linspace(0, 5, 501) + rng.standard_normal(501)
    table = diagnose(np.dstack([drifting, np.ones(501)]))
    assert table["r_hat"][0] > 1.1
    assert table["ess_bulk"][0] == array_stats.ess(drifting[None])
    assert np.isnan([column[1] for column in table.values()]).all()


def test_diagnostics_do_not_depend_on_units(rng):
    x = known.autoregressive(rng, 0.8, (4, 500, 1))
    usual, tiny = diagnose(x), diagnose(1e-20 * x)
    for column in usual:
        unit = 1e-20 if column.startswith("mcse") else 1
        np.testing.assert_allclose(tiny[column], unit * usual[column], rtol=1e-6)
    np.testing.assert_allclose(autocorrelation_time(1e-20 * x), autocorrelation_time(x))


def test_autocorrelation_time(rng):
    x = known.autoregressive(rng, 0.8, (4, 2000, 50))
    assert autocorrelation_time(x).mean() == pytest.approx(1.8 / 0.2, rel=0.1)
    assert autocorrelation_time(np.ones((4, 100, 1))) == [400]


BADLY_MIXED = {
    "constant": lambda rng, x: 0 * x,
    "one chain stuck at the mean": lambda rng, x: x * [[0], [1], [1], [1]],
    "one chain shifted": lambda rng, x: np.add(x, [[0.7], [0], [0], [0]]),
    "one chain wide": lambda rng, x: x * [[2.5], [1], [1], [1]],
    "all chains drifting": lambda rng, x: x + np.linspace(0, 1.5, x.shape[1]),
    "slow": lambda rng, x: known.autoregressive(rng, 0.9, x.shape),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", BADLY_MIXED)
def test_one_badly_mixed_quantity_among_hundreds_is_named(rng, fault):
    draws = {f"x{k}": known.autoregressive(rng, 0.3, (4, 1000)) for k in range(600)}
    assert {check.status for check in check_mixing({}, draws)} == {"pass"}
    draws["x317"] = BADLY_MIXED[fault](rng, draws["x317"])
    for checks in check_mixing({}, draws), check_mixing(draws, {}), check_mixing({}, {}, draws):
        assert {check.quantity for check in checks if check.status == "inconclusive"} == {"x317"}


@pytest.mark.parametrize("rho", [0.7, 0.75, 0.8])
def test_near_the_limits_the_screen_decides_as_all_the_diagnostics_would(rng, rho):
    x = known.autoregressive(rng, rho, (4, 1000, 100))
    table = diagnose(x, ("r_hat", "ess_bulk"))
    rhat, ess = check_mixing({}, {str(k): x[..., k] for k in range(100)})
    assert (rhat.status == "pass") == (table["r_hat"].max() <= 1.02)
    assert (ess.status == "pass") == (table["ess_bulk"].min() >= 400)


def test_verifying_does_not_import_the_programs():
    code = (
        "import sys, numpy as np, plumbfit as pf;"
        "pf.Model.from_matrix(np.eye(2), np.ones(2), alpha=1, beta=1)"
        ".verify({'w': np.random.default_rng(0).random((2, 99, 2))});"
        "sys.exit('jax._src' in sys.modules)"  # ArviZ leaves a stand-in under the name jax
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_false_alarms(rng):
    plan = [("closed form", 2, 25), ("closed form", 10, 10), ("closed form", 50, 2)]
    plan += [("quadrature", 2, 8), ("importance", 2, 5), ("thinned", 10, 5)]
    total = Counter()
    for kind, rho in known.KINDS.items():
        found = sum((known.false_alarms(rng, *row[:2], rho, row[2]) for row in plan), Counter())
        assert not found["inconclusive"] or kind not in ("independent", "antithetic")
        total += found
    assert total["fail"] <= allowed(total.total(), 1 / 200)


def test_many_slow_directions_raise_no_alarm(rng):
    assert not known.false_alarms(rng, "closed form", 200, 0.9, 3)["fail"]


# Heavy tails confined to one direction are a known limit.
@pytest.mark.parametrize(
    "fault", [f for f in known.FIXED_FAULTS | known.FREE_FAULTS if "t(5) in one" not in f]
)
def test_power(rng, fault):
    caught, by_rhat_and_ess = known.caught(rng, fault, 10)
    assert 10 - caught <= allowed(10, 0.05)
    assert not by_rhat_and_ess


@pytest.mark.parametrize(
    ("route", "what"), [("closed form", "mean"), ("closed form", "sds"), ("quadrature", "alpha")]
)
def test_the_stated_error_is_caught(rng, route, what):
    size, caught = known.stated_caught(rng, route, 2, 0.0, what, 40)
    assert 40 - caught <= allowed(40, 0.05)
    assert size < (6 if what == "sds" else 0.15)


@pytest.mark.parametrize(
    ("rho", "shape"), [(0.999, (4, 1000)), (0.9999, (1, 1000)), (0.0, (4, 50)), (0.5, (1, 16))]
)
def test_too_few_effective_draws_are_inconclusive(rng, rho, shape):
    assert known.false_alarms(rng, "quadrature", 2, rho, 10, shape) == {"inconclusive": 10}


@pytest.mark.parametrize("shape", [(1, 4000), (200, 40)])
def test_one_chain_or_many_short_ones_can_pass(rng, case, shape):
    assert case.model.verify(case.right(rng, 0.0, shape)).status == "pass"


def test_a_high_rhat_alone_is_inconclusive(rng, case):
    draws = case.right(rng, 0.0)
    order = np.argsort(
        draws["w"][..., 0].ravel() / draws["w"][..., 0].std() + rng.normal(size=4000)
    )
    dealt = rng.permuted(order.reshape(4, 1000), axis=1)
    verdict = case.model.verify({k: x.reshape(4000, -1)[dealt] for k, x in draws.items()})
    assert verdict.status == "inconclusive"
    assert any(reason.startswith("R-hat: w[0]") for reason in verdict.reasons)


GROSS = {
    "offset": lambda x: x + 1e6,
    "astronomical offset": lambda x: x + 1e100 * (1 + abs(x)),
    "wide": lambda x: x * 1e3,
    "narrow": lambda x: x.mean(axis=(0, 1)) + (x - x.mean(axis=(0, 1))) / 1e3,
}
STUCK = {
    "all alike": lambda x: np.broadcast_to(x[:1, :1], x.shape),
    "each chain": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "one chain": lambda x: np.concatenate([x[1:], np.broadcast_to(x[:1, :1], x[:1].shape)]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("site", ["w", "alpha", "beta"])
@pytest.mark.parametrize("fault", GROSS | STUCK)
def test_gross_errors(rng, case, site, fault):
    draws = case.right(rng, 0.0)
    draws[site] = (GROSS | STUCK)[fault](draws[site])
    for verdict in case.model.verify(draws), case.verify(draws, rng, "importance"):
        assert verdict.status == "fail" if fault in GROSS else verdict.status != "pass"
        assert "nan" not in repr(verdict)


def test_a_failure_names_parameter_direction_and_size_and_nothing_else(rng):
    case = known.textbook(3)
    right = case.right(rng, 0.0)["w"]
    mean, sd = right.mean(axis=(0, 1)), right.std(axis=(0, 1))
    found = failed(case.model.verify({"w": right - 0.5 * sd * [0, 1, 0]}))
    assert [*found] == [("location", "w")]
    size = re.match(r"the mean of w\[1\] is ([\d.]+) sd too low", found["location", "w"])[1]
    assert float(size) == pytest.approx(0.5, abs=0.06)
    found = failed(case.model.verify({"w": mean + (right - mean) * [1, 1, 1.3]}))
    size = re.match(r"the sd of w\[2\] is ([\d.]+)% too large", found["scale", "w"])[1]
    assert float(size) == pytest.approx(30, abs=6)
    case, draws = known.faulty(rng, "no Jacobian on log α")
    found = failed(case.model.verify(draws))
    assert re.match(r"alpha is 0\.\d+ sd too low: its median", found["location", "alpha"])


def test_real_nuts_passes(rng):
    verdicts = [known.matrix_model(rng, 2, True).fit(seed=seed).verdict for seed in range(10)]
    assert sum(v.status != "pass" for v in verdicts) <= allowed(10, 1 / 200)
    assert "tested against quadrature: the weights, beta, alpha." in repr(verdicts[0])


def test_collapsed_weights_are_marked_and_reported_values_are_tested(rng):
    model = known.slopes_model(rng)
    fit = model.fit()
    assert fit.verdict.status == "pass"
    assert "The weights: drawn exactly, not tested." in repr(fit.verdict)
    assert "effective points): sigma, sd(Intercept|g)" in repr(fit.verdict)
    draws = {name: x.values for name, x in fit.idata.posterior.data_vars.items()}
    assert model.verify(draws).status == "pass"
    draws["sd(Intercept|g)"] = 1.2 * draws["sd(Intercept|g)"]
    found = failed(model.verify(draws))
    assert {name for _, name in found} - {"w", "group effects"} == {"sd(Intercept|g)"}
    assert f"is {np.median(draws['sd(Intercept|g)']):.4g}," in found["location", "sd(Intercept|g)"]


def test_quadrature_says_that_it_tests_centred_terms(rng):
    model = known.slopes_model(rng, priors={"sigma": 25.0})
    verdict = model.verify(model.fit("exact"))
    assert "quadrature" in verdict.oracle
    assert "sd(Intercept|g) of the centred terms" in {*verdict.checks.quantity}


def test_large_crossed_designs_are_thinned_and_can_pass(rng, monkeypatch):
    monkeypatch.setattr(verify_weights, "SECONDS", 0)
    a, b, x = rng.integers(200, size=2000), rng.integers(160, size=2000), rng.normal(size=2000)
    y = x + rng.normal(size=200)[a] + rng.normal(size=160)[b] + rng.normal(size=2000)
    priors = {"sigma": 1.0, "sd(Intercept|a)": 1.0}
    model = pf.Model("y ~ x + (1 | a) + (1 | b)", {"y": y, "x": x, "a": a, "b": b}, priors=priors)
    verdict = model.fit().verdict
    assert model.problem.route.heavy and verdict.status == "pass"
    assert re.search(r"sd in the weights' mean.*from 132 thinned draws", repr(verdict))


def test_the_funnels_neck(rng):
    assert sum(known.schools_run(rng, True) == "fail" for _ in range(5)) >= 3
    assert known.schools_run(rng, False) == "pass"


def test_pymc_draws():
    stored = np.load(HERE / "data" / "pymc_draws.npz")
    priors = {"w": dist.Normal(0, 2), "sigma": dist.HalfNormal(1)}
    model = pf.Model("y ~ x", {"x": stored["x"], "y": stored["y"]}, priors=priors)
    right, wrong = ({k: stored[f"{run}_{k}"] for k in "abs"} for run in ("right", "wrong"))
    assert model.verify(right, names={"w": ["a", "b"], "sigma": "s"}).status == "pass"
    verdict = model.verify(wrong, names={"Intercept": "a", "x": "b", "sigma": "s"})
    assert "too high" in failed(verdict)["location", "sigma"]


def test_numpyro_mcmc_of_the_program_in_float32(case):
    mcmc = MCMC(
        NUTS(case.model.program),
        num_warmup=300,
        num_samples=1000,
        num_chains=2,
        chain_method="vectorized",
        progress_bar=False,
    )
    with jax.enable_x64(False):
        mcmc.run(jax.random.key(0))
    assert mcmc.get_samples()["w"].dtype == np.float32
    verdict = case.model.verify(mcmc)
    assert verdict.status == "pass" and "divergences" in {*verdict.checks.check}


def test_rounding_is_not_blamed_on_the_sampler(rng):
    x = 2000 + rng.random(200)
    Phi = np.column_stack([x**0, x, x**2])
    model = pf.Model.from_matrix(Phi, rng.normal(size=200), priors={"w": "flat"}, beta=1.0)
    w = model.fit("exact").idata.posterior["w"].values
    assert model.verify({"w": w}).status == "pass"
    for stored in w.astype(np.float32), np.char.mod("%.6g", w).astype(float):
        verdict = model.verify({"w": stored})
        assert verdict.status == "inconclusive" and "too few digits" in verdict.reasons[0]


def labelled(case, draws, diverging=0):
    """ArviZ's groups, with the weights' labels out of order and `draw` before `chain`."""
    w = ("term", "draw", "chain"), draws["w"].T[::-1]
    hypers = {name: (("chain", "draw"), draws[name]) for name in ("alpha", "beta")}
    flags = np.arange(4000).reshape(4, 1000) < diverging
    return {
        "posterior": xr.Dataset({"w": w} | hypers, {"term": case.model.spec.names[::-1]}),
        "sample_stats": xr.Dataset({"diverging": (("chain", "draw"), flags)}),
    }


def test_arviz_data_old_new_and_on_disk(rng, case, tmp_path):
    draws = case.right(rng, 0.0)
    expected, groups = case.model.verify(draws), labelled(case, draws, diverging=3)
    assert expected.status == "pass"
    xr.DataTree.from_dict(groups).to_netcdf(path := tmp_path / "draws.nc", engine="h5netcdf")
    for source in xr.DataTree.from_dict(groups), SimpleNamespace(**groups), path, str(path):
        verdict = case.model.verify(source)
        assert verdict.reasons == ["divergences: 3 of the transitions diverged"]
        np.testing.assert_allclose(verdict.checks.p_value[:-1], expected.checks.p_value)
    assert case.model.verify(groups["posterior"]).status == "pass"


def test_cmdstan_files_with_saved_warmup_and_sigma_for_beta(rng, case, tmp_path):
    draws, paths = case.right(rng, 0.0), [tmp_path / f"chain{c}.csv" for c in range(4)]
    for c, path in enumerate(paths):
        columns = np.zeros((1000, 2)), draws["w"][c], draws["alpha"][c], draws["beta"][c] ** -0.5
        with path.open("w") as file:
            file.write("# save_warmup = true\nlp__,divergent__,b.1,b.2,b.3,alpha,s\n")
            file.write("0,1,9,9,9,9,9\n" * 50 + "# Adaptation terminated\n# Step size = 1\n")
            np.savetxt(file, np.column_stack(columns), "%.6g", ",", footer="Elapsed Time: 1")
    verdict = case.model.verify(paths, names={"w": "b", "sigma": "s"})
    assert verdict.status == "pass" and "divergences" in {*verdict.checks.check}
    assert case.model.verify(paths, names={"w": "b", "beta": "s"}).status == "fail"
    paths[0].write_text("\n".join(paths[0].read_text().splitlines()[:500]))
    with pytest.raises(ValueError, match="differ in their columns or lengths"):
        case.model.verify(paths)


@pytest.mark.parametrize(
    ("change", "names", "fault"),
    [
        (lambda d: {"b": d.pop("w")} | d, {}, "no 'w'"),
        (lambda d: {"tau": d.pop("beta")} | d, {}, "no 'sigma'"),
        (lambda d: d | {"w": d["w"][..., :2]}, {}, "shapes do not match"),
        (lambda d: d | {"beta": d["beta"][:2]}, {}, "shapes do not match"),
        (lambda d: {k: x[0] for k, x in d.items()}, {}, "at least 16 draws"),
        (lambda d: d, {"gamma": "beta"}, "nothing free named 'gamma'"),
    ],
)
def test_a_mismatch_lists_both_sides(rng, case, change, names, fault):
    both = r".*needs w \(3: w\[0\].*beta or sigma.*The draws hold .*alpha \("
    with pytest.raises(ValueError, match=fault + both):
        case.model.verify(change(case.right(rng, 0.0)), names=names)


def test_unreadable_draws(rng, case, tmp_path):
    draws = case.right(rng, 0.0)
    for source, fault in [
        (draws | {"w": draws["w"] * np.nan}, "NaN"),
        (draws | {"w": "text"}, "not an array of numbers"),
        (draws | {"alpha": np.log(draws["alpha"] / 1e3)}, "impossible values"),
        (draws["w"], "cannot read draws from ndarray"),
        (tmp_path / "absent.nc", "cannot read draws from .*absent"),
    ]:
        with pytest.raises(ValueError, match=fault):
            case.model.verify(source)


def test_a_short_importance_run_finds_the_mouth_of_a_funnel(monkeypatch):
    """Where a slope's sd nears zero, its correlation spreads out to its prior."""
    rng, g = np.random.default_rng(2), np.repeat(np.arange(200), 10)
    x = np.tile(np.linspace(-1, 1, 10), 200)
    y = rng.normal(size=200)[g] + rng.normal(0, 0.25, 200)[g] * x + rng.normal(size=2000)
    route = pf.Model("y ~ x + (x | g)", {"g": g, "x": x, "y": y}).problem.route
    long = Oracle.of(route, 20_000)
    draws = rng.choice(long.points.theta, (4, 1000), p=long.points.weight)
    monkeypatch.setattr(importance, "SECONDS", 1000 * route.seconds())
    for seed in range(20):
        points = importance.importance(
            Objective.of(route, route.spec.free), [long.peak], 4000, seed
        )
        exact = Marginals(replace(long, points=points))
        assert {check.status for check in check_hypers(exact, draws, exact.scores(draws))[0]} == {
            "pass"
        }


def test_more_weights_than_are_tested_in_pairs_pass_and_can_fail():
    rng = np.random.default_rng(6)
    Phi = rng.normal(size=(600, 300))
    model = pf.Model.from_matrix(Phi, Phi[:, 0] + rng.normal(size=600), alpha=1.0, beta=1.0)
    exact, u = model.fit("exact"), rng.normal(size=(4, 1000, 300))
    for i in range(1, 1000):  # alternating, as NUTS's draws are in many dimensions
        u[:, i] = -0.6 * u[:, i - 1] + 0.8 * u[:, i]
    right = exact.mean.to_numpy() + u @ np.linalg.cholesky(exact.cov).T
    assert model.verify({"w": right}).status == "pass"
    checks = model.verify({"w": exact.mean.to_numpy() + u * np.sqrt(np.diag(exact.cov))}).checks
    assert "covariance" in checks.check[checks.status == "fail"].tolist()


def test_group_effects_that_mix_slowly_withhold_a_pass(panel):
    priors = {"sigma": 0.6, "sd(Intercept|g)": 1.0}
    fit = pf.Model("y ~ 0 + (1 | g)", panel, priors=priors).fit("exact")
    effects = fit.idata.posterior["effects(g)"].values.copy()
    assert fit.model.verify({"effects(g)": effects}).status == "pass"
    effects[:, :, 3] = effects[:, ::20, 3].repeat(20, axis=1)
    checks = fit.model.verify({"effects(g)": effects}).checks.set_index("check")
    assert checks.status["ESS"] == "inconclusive"
    assert checks.quantity["ESS"] == "(Intercept | g) at 3"
