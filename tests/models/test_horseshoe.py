"""horseshoe(...) against sums over its prior, and what its verdict can see."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer.util import log_density

import plumbfit as pf
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.sampler.packing import pack
from plumbfit.inference.verifier.verify import verify
from plumbfit.models import forms


def sparse(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    y = X[:, :2] @ [2, -1] + rng.normal(size=rows)
    return pd.DataFrame(X).add_prefix("x").assign(y=y)


@pytest.fixture(scope="module")
def small():
    data = sparse(25, 4)
    return data, pf.Model("y ~ 0 + horseshoe(., expected=1)", data, priors={"sigma": 1}).fit()


@pytest.mark.study
def test_its_means_are_those_of_a_sum_over_draws_of_the_prior(small):
    data, fit = small
    X, y = data.drop(columns="y").to_numpy(), data.y.to_numpy()
    spread, units = np.sqrt(np.mean(y**2)), np.sqrt(np.mean(X**2, axis=0))
    rng, draws = np.random.default_rng(0), 400_000
    tau = spread / 2 / 3 / 5 * abs(rng.standard_cauchy((draws, 1)))
    slab = spread**2 * 8 / rng.gamma(2, size=(draws, 1))
    precisions = units**2 * ((tau * rng.standard_cauchy((draws, 4))) ** -2 + 1 / slab)
    posterior = X.T @ X + precisions[..., None] * np.eye(4)
    means = np.linalg.solve(posterior, X.T @ y)
    log_det = np.linalg.slogdet(posterior)[1] - np.log(precisions).sum(axis=1)
    log_mass = (means @ X.T @ y - log_det) / 2
    mass = np.exp(log_mass - log_mass.max())
    mass /= mass.sum()
    expected = mass @ means
    error = np.sqrt(mass**2 @ (means - expected) ** 2)

    assert fit.verdict.status == "pass" and "are not tested" in repr(fit.verdict)
    table = fit.summary()[:4]
    assert (abs(table["mean"] - expected) < 4 * np.hypot(table["mcse_mean"], error)).all()


@pytest.mark.parametrize(("place", "factor"), [(1, 1.6), (slice(3, None), 1.6)])
def test_the_verdict_fails_scales_that_are_off(small, place, factor):
    posterior = small[1].posterior
    theta = posterior.sampled.theta.copy()
    theta[..., place] *= factor
    chains = replace(posterior.sampled, theta=theta, form="collapsed")
    assert verify(Oracle.of(posterior.route, 4000), chains).status == "fail"


def test_it_prints_saves_and_scores(small, tmp_path):
    data, fit = small
    assert "4 local scales" in str(fit) and fit.log_evidence is None
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(pf.load(tmp_path / "fit.nc").predict(data), fit.predict(data))
    curves = fit.draws(data)
    assert_allclose(fit.predict(data)["curve_sd"], curves.std(axis=0), rtol=0.1)
    assert fit.loo().elpd > pf.Model("y ~ 1", data).fit("exact").loo().elpd


def test_whitening_each_weight_alone_leaves_the_density_as_it_is():
    problem = pf.Model("y ~ horseshoe(.)", sparse(60, 95)).problem
    route, spec, rng = problem.route, problem.spec, np.random.default_rng(0)
    packed = pack(route, spec.start)
    assert packed.whitened is forms.whitened_singly
    theta = spec.start * rng.lognormal(size=len(spec.start))
    sites = {family.site: theta[list(family.hypers)] for family in packed.layout.families}
    arguments = packed.layout, packed.data

    def weights(xi):
        program = handlers.substitute(packed.whitened, sites | {"xi": xi})
        return handlers.trace(program).get_trace(*arguments)["weights"]["value"]

    with jax.enable_x64(True):
        xi = rng.normal(size=packed.size)
        found = float(log_density(packed.whitened, arguments, {}, sites | {"xi": xi})[0])
        w, jacobian = np.array(weights(xi)), np.array(jax.jacfwd(weights)(xi))
    sds = np.ones(packed.size)  # the spare weights' prior
    sds[packed.places] = spec.sds(theta[None])[0]
    rows = problem.rows()
    residuals = (rows.t - rows.X @ spec.working(w[packed.places])) / theta[0]
    squares = np.sum((w / sds) ** 2) + residuals @ residuals + (len(w) + 60) * np.log(2 * np.pi)
    expected = np.linalg.slogdet(jacobian)[1] - np.log(sds).sum() - 60 * np.log(theta[0])
    expected += sum(h.prior.log_density(x) for h, x in zip(spec.hypers, theta, strict=True))
    assert found == pytest.approx(expected - squares / 2, abs=1e-7)


@pytest.mark.parametrize("rows", [20, 200])
def test_the_slopes_of_all_the_scales_match_differences(rows):
    route = pf.Model("y ~ horseshoe(.)", sparse(rows, 40)).problem.route
    objective = Objective.of(route, route.spec.free)
    eta = objective.centre + np.random.default_rng(0).normal(size=43)
    steps = 1e-4 * np.eye(43)
    expected = (objective(eta + steps) - objective(eta - steps)) / 2e-4
    assert_allclose(objective.slope(eta), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("terms", "options", "method", "message"),
    [
        ("horseshoe(.)", {}, "exact", "must be sampled"),
        ("horseshoe(.)", {}, "reml", "must be sampled"),
        ("horseshoe(.)", {"hyper": "evidence"}, "nuts", "no exact evidence"),
        ("horseshoe(., expected=4)", {}, "nuts", "between 0 and its 4 columns"),
        ("horseshoe(., size=2)", {}, "nuts", "no option 'size'"),
        ("ridge(., expected=2)", {}, "nuts", "no option 'expected'"),
        ("(horseshoe(x0 + x1) | g)", {}, "nuts", "cannot vary by group"),
    ],
)
def test_misuse_is_named(terms, options, method, message):
    data = sparse(25, 4)
    if "|" in terms:
        data["g"] = np.arange(25) % 5
    with pytest.raises(ValueError, match=message):
        pf.Model(f"y ~ {terms}", data, **options).fit(method)


def test_a_local_scale_takes_a_prior_of_its_own():
    model = pf.Model("y ~ horseshoe(.)", sparse(25, 4), priors={"local(x1)": 3})
    assert "each local()" in str(model) and " ".join(str(model).split()).count("local(x1) = 3") == 1


def test_a_constant_columns_size_does_not_reach_the_intercept():
    data = sparse(25, 4)
    fits = [pf.Model("y ~ ridge(.)", data.assign(k=k)).fit("exact") for k in (1, 2020)]
    assert_allclose(*(fit.summary().loc["Intercept"] for fit in fits), rtol=1e-5)
