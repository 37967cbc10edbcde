"""Priors: how they are read, what they mean, and how they print."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import biject_to
from scipy import integrate, stats

import plumbfit as pf
from plumbfit.analysis.problem import Problem
from plumbfit.models import distributions
from plumbfit.models.affine import Affine
from plumbfit.models.hypers import Hyper
from plumbfit.models.priors import FAMILIES, Prior
from plumbfit.models.reading import hyper_prior, record


@pytest.mark.parametrize(
    "distribution",
    [
        dist.Gamma(2.0, 3.0), dist.InverseGamma(2.0, 3.0), dist.Exponential(2.0), dist.Chi2(3.0),
        dist.Weibull(2.0, 1.5), dist.LogNormal(-1.0, 2.0), dist.HalfNormal(2.0),
        dist.HalfCauchy(2.0),
        dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 2.0)), dist.Uniform(0.25, 3.0),
        dist.LogUniform(0.25, 3.0), dist.TruncatedNormal(1.0, 2.0, low=0.0),
        dist.TruncatedNormal(1.0, 2.0, low=0.25, high=3.0),
    ],
    ids=lambda d: type(d).__name__,
)  # fmt: skip
def test_prior_records_match_numpyro(distribution):
    prior, x = hyper_prior(record(distribution), "sigma"), np.array([0.5, 1.0, 2.5])
    assert_allclose(prior.log_density(x), distribution.log_prob(x), atol=1e-5)
    assert_allclose(
        distributions.distribution(prior.family, prior.parameters).log_prob(x),
        distribution.log_prob(x),
        atol=1e-5,
    )


@partial(jax.jit, static_argnums=0)
def compute_program_log_density(family, parameters, x):
    return distributions.distribution(family, parameters).log_prob(x)


@pytest.mark.parametrize(
    ("loc", "scale", "low", "high"),
    [
        (10, 1, 0, 1), (100, 1, 0, 1), (-100, 1, 0, 1), (0.5, 1e18, 0, 1), (0.5, 1e4, 0, 1),
        (2e18, 1e18, 0, 1), (-50, 1, 0, np.inf), (0, 1, 50, np.inf), (50, 1, 0, np.inf),
    ],
)  # fmt: skip
def test_truncated_normal_integrates_to_one_in_any_tail(loc, scale, low, high):
    family = "TruncatedNormal" if high < np.inf else "LeftTruncatedNormal"
    prior = Prior(family, tuple(map(float, (loc, scale, low, high))))
    x = np.linspace(low, min(high, max(low + 1, loc + 10)), 20_001)
    with jax.enable_x64(True):
        in_program = np.array(compute_program_log_density(family, prior.parameters, x))
    for log_density in (prior.log_density(x), in_program):
        assert integrate.simpson(np.exp(log_density), x=x) == pytest.approx(1, abs=1e-8)


@pytest.mark.parametrize("family", FAMILIES)
def test_log_prior_is_finite_far_along_the_real_line(family):
    values = {"loc": -60.0, "low": 2.0, "high": np.inf if "Left" in family else 3.0}
    limits = (-1, 1) if family == "LKJ" else (0, np.inf)
    eta = np.array([-100.0, -40.0, 40.0, 100.0])

    @jax.jit
    def evaluate_in_program(parameters):
        distribution = distributions.distribution(family, parameters)
        return distribution.log_prob(biject_to(distribution.support)(eta))

    for shape in (0.5, 1.0, 2.0):
        parameters = tuple(values.get(name, shape) for name in FAMILIES[family][0])
        hyper = Hyper("a", "number", Prior(family, parameters), limits=limits)
        assert np.isfinite(hyper.log_prior(eta)).all()
        with jax.enable_x64(True):
            assert np.isfinite(evaluate_in_program(parameters)).all()


def test_exact_fit_under_a_truncated_normal_far_from_its_mode(curve):
    priors = {"sigma": dist.TruncatedNormal(10.0, 1.0, low=0.0, high=1.0)}
    fit = pf.Model("t ~ x", curve, alpha=1.0, priors=priors).fit("exact")
    X = np.column_stack([np.ones(len(curve)), curve.x])
    sigma = np.linspace(0.2, 1, 201)
    covariances = [X @ X.T + value**2 * np.eye(len(X)) for value in sigma]
    likelihood = np.array([stats.multivariate_normal(cov=cov).pdf(curve.t) for cov in covariances])
    evidence = integrate.simpson(likelihood * stats.truncnorm(-10, -9, 10).pdf(sigma), x=sigma)
    assert fit.log_evidence == pytest.approx(np.log(evidence), abs=1e-4)


def test_partial_correlations_make_lkj(panel):
    fit = pf.Model("y ~ (x + weight | g)", panel, priors={"cor(x,weight|g)": dist.LKJ(3, 3.0)}).fit(
        "ml"
    )
    prior = fit.model.prior().idata.prior
    for name in ("cor(Intercept,x|g)", "cor(x,weight|g)"):  # each margin is Beta(η + ½, η + ½)
        assert (
            stats.kstest(prior[name].values.ravel(), stats.beta(3.5, 3.5, -1, 2).cdf).pvalue > 1e-3
        )


def with_spec(model, **changes):
    return pf.Model.of(replace(model.problem, spec=replace(model.spec, **changes)))


def test_the_printed_prior_follows_the_spec(curve, panel):
    model = pf.Model("t ~ powers(x, 3)", curve, alpha=1)
    assert "w      ~ Normal(0, 1/sqrt(alpha))" in repr(model)
    written = model.spec.written
    model = with_spec(model, written=Affine(written.origin, 3 * written.matrix))
    assert "w      ~ Normal(0, 3 times 1/sqrt(alpha))" in repr(model)

    model = pf.Model("y ~ x + (1 | g)", panel, priors={"x": dist.Normal(1, 2.5)})
    mean = f"mean ~ Normal({panel.y.mean():.6g}, {10 * panel.y.std(ddof=0):.4g})"
    assert "~ Normal(1, 2.5)\n" in repr(model) and mean in repr(model)
    [varying] = model.spec.varying
    model = with_spec(model, varying=(replace(varying, basis=2 * varying.basis),))
    assert "Normal(0, 2 times sd(Intercept|g))" in repr(model)


def test_a_printed_prior_can_be_typed_back(panel):
    formula, name = "y ~ x + (x + weight | g)", "cor(Intercept,x,weight|g)"
    priors = {
        "cor(Intercept,x|g)": dist.LKJ(3, 1.5),
        "sigma": dist.TruncatedNormal(1, 2, low=0.125),
    }
    model = pf.Model(formula, panel, priors=priors)
    lines = dict(line.strip().split("~ ") for line in repr(model).splitlines()[-5:])
    typed = {key.strip(): text for key, text in lines.items()}
    assert typed[name] == "LKJ(3, 1.5)" and typed["sigma"] == "TruncatedNormal(1, 2, low=0.125)"
    assert repr(pf.Model(formula, panel, priors=typed)) == repr(model)
    assert repr(pf.Model(formula, panel, priors=typed | {name: dist.LKJ(3, 1.5)})) == repr(model)
    with pytest.raises(ValueError, match=r"dimension 2, but 3 effects.*LKJ\(3, 1\)"):
        pf.Model(formula, panel, priors={name: dist.LKJ(2)})


def test_a_recipe_builds_the_model_again_on_other_rows(panel, tmp_path):
    formula, scale = "y ~ spline(x, 6) + (1 | g)", np.array(2.0)
    priors = {"Intercept": dist.Normal(1, scale), "sigma": dist.HalfNormal(3)}
    options = {"priors": priors, "hyper": "evidence", "weights": "weight"}
    model, expected = (pf.Model(formula, rows, **options) for rows in (panel, panel[:50]))
    scale *= 5  # the recipe is frozen, whatever becomes of the arguments
    priors.clear()
    model.fit("exact").save(tmp_path / "fit.nc")
    for original in (model, pf.load(tmp_path / "fit.nc").model):
        again = pf.Model.of(Problem.of(original.problem.recipe, panel[:50]))
        assert repr(again) == repr(expected) != repr(model)
        assert again.fit("exact").log_evidence == expected.fit("exact").log_evidence
