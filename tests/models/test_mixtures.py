"""Student-t, Cauchy and Laplace priors on weights, against a grid over the real densities."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import plumbfit as pf

X = np.linspace(-1, 2, 8)
DATA = {"x": X, "y": 1 + 0.8 * X + np.random.default_rng(0).normal(size=8)}
PRIORS = {
    "StudentT(3, 0.5, 0.2)": (dist.StudentT(3, 0.5, 0.2), stats.t(3, 0.5, 0.2)),
    "Cauchy(0, 0.1)": (dist.Cauchy(0, 0.1), stats.cauchy(0, 0.1)),
    "Laplace(0, 0.3)": (dist.Laplace(0, 0.3), stats.laplace(0, 0.3)),
}


def on_a_grid(prior):
    """Both weights, the mass at each pair of them, and the log evidence, with σ = 1."""
    axis = np.linspace(-4, 5, 1801)
    w = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1).reshape(-1, 2)
    Phi, y = np.column_stack([np.ones(8), X]), DATA["y"]
    squares = y @ y - 2 * w @ (y @ Phi) + np.sum(w @ (Phi.T @ Phi) * w, axis=1)
    density = np.outer(prior.pdf(axis), prior.pdf(axis)).ravel() * np.exp(-squares / 2)
    return w, density / density.sum(), np.log(density.sum() * 0.005**2 / (2 * np.pi) ** 4)


@pytest.mark.parametrize("text", PRIORS)
def test_the_exact_posterior_is_the_grids_and_is_saved(text, tmp_path):
    given, real = PRIORS[text]
    w, mass, log_evidence = on_a_grid(real)
    for priors in {"w": given}, {"Intercept": text, "x": given}:
        fit = pf.Model("y ~ x", DATA, beta=1, priors=priors).fit("exact")
        assert f"~ {text}" in repr(fit.model)
        assert_allclose(fit.mean, mass @ w, atol=1e-4)
        assert_allclose(fit.cov, np.cov(w.T, aweights=mass, ddof=0), atol=1e-4)
        assert fit.log_evidence == pytest.approx(log_evidence, abs=1e-3)
    fit.save(tmp_path / "fit.nc", rows=True)
    loaded = pf.load(tmp_path / "fit.nc")
    assert loaded.model.validate(2).elpd == pytest.approx(fit.model.validate(2).elpd)


@pytest.mark.parametrize("text", PRIORS)
def test_verify_needs_only_the_weights_and_tells_a_normal_prior_apart(text):
    given, real = PRIORS[text]
    model = pf.Model("y ~ x", DATA, beta=1, priors={"w": given})
    rng = np.random.default_rng(1)
    for prior, status in (real, "pass"), (stats.norm(real.median(), 0.3), "fail"):
        w, mass, _ = on_a_grid(prior)
        draws = rng.choice(w, (4, 1000), p=mass) + rng.uniform(-0.0025, 0.0025, (4, 1000, 2))
        assert model.verify({"w": draws}).status == status


def test_nuts_passes_under_them():
    priors = {"Intercept": dist.StudentT(3, 0, 2.5), "x": dist.Laplace(0, 0.3)}
    assert pf.Model("y ~ x", DATA, priors=priors).fit().verdict.status == "pass"


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"x": "StudentT(0, 0, 1)"}, "positive, finite df"),
        ({"x": "Cauchy(0, -1)"}, "positive sd"),
        ({"sigma": dist.Cauchy(0, 1)}, "not Cauchy"),
        ({"log_sd(x)": dist.Laplace(0, 1)}, "not Laplace"),
    ],
)
def test_a_bad_one_is_refused(priors, message):
    with pytest.raises(ValueError, match=message):
        pf.Model("y ~ x", DATA, priors=priors, noise="sd(x)")
