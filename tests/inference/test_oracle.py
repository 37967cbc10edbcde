"""The closed form, evidence and quadrature, against dense algebra and mpmath."""

import mpmath as mp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import plumbfit as pf
from plumbfit.inference.oracle import grouped, routes


def designs():
    rng = np.random.default_rng(0)
    tall = rng.normal(size=(40, 6))
    return {
        "tall": tall,
        "wide": rng.normal(size=(7, 25)),
        "very wide": rng.normal(size=(9, 700)),
        "very wide, repeated rows": np.tile(rng.normal(size=(4, 700)), (2, 1)),
        "deficient": np.column_stack([tall, tall[:, 0] - tall[:, 1], np.zeros(40)]),
        "graded": tall * np.logspace(-3, 3, 6),
        "by Gram": rng.normal(size=(900, 50)),
    }


def dense(Phi, t, mean, cov, noise):
    """Posterior and evidence from the N × N covariance of the target."""
    K = Phi @ cov @ Phi.T + np.diag(noise)
    gain = np.linalg.solve(K, Phi @ cov).T
    r = t - Phi @ mean
    evidence = -(np.linalg.slogdet(2 * np.pi * K)[1] + r @ np.linalg.solve(K, r)) / 2
    return mean + gain @ r, cov - gain @ Phi @ cov, evidence


@pytest.mark.parametrize("name", designs())
@pytest.mark.parametrize("prior", ["alpha", "full", "mixed"])
def test_closed_form_against_dense(name, prior):
    Phi, rng = designs()[name], np.random.default_rng(1)
    n, M = Phi.shape
    t, weights, new = rng.normal(size=n), rng.uniform(0.5, 2, n), rng.normal(size=(3, M))
    mean, cov, options = np.zeros(M), np.eye(M) / 2, {"alpha": 2.0}
    if prior == "full":
        root = rng.normal(size=(M, M)) / M**0.5
        mean, cov = rng.normal(size=M), root @ root.T + np.eye(M)
        options = {"priors": {"w": (mean, cov)}}
    if prior == "mixed":
        mean[1], cov[1, 1] = 3, 16
        options["priors"] = {"w[1]": dist.Normal(3, 4)}
    fit = pf.Model.from_matrix(Phi, t, beta=3.0, weights=weights, **options).fit("exact")
    mean, cov, evidence = dense(Phi, t, mean, cov, 1 / (3 * weights))
    assert_allclose(fit.mean, mean, atol=1e-7)
    assert_allclose(fit.cov, cov, atol=1e-7)
    assert fit.log_evidence == pytest.approx(evidence, abs=1e-5)
    assert_allclose(fit.summary().sd[:M] ** 2, np.diag(cov), atol=1e-7)
    predicted, variance = fit.predict(new), np.einsum("im,mk,ik->i", new, cov, new)
    assert_allclose(predicted["mean"], new @ mean, atol=1e-6)
    assert_allclose(predicted.sd**2, variance + 1 / 3, rtol=1e-6)
    draws = fit.draws(new)
    assert (abs(draws.mean(axis=0) - new @ mean) < 4.5 * np.sqrt(variance / 4000)).all()
    assert (abs(draws.var(axis=0) / variance - 1) < 4.5 * np.sqrt(2 / 4000)).all()


def precise(Phi, t, alpha, beta):
    with mp.workdps(120):
        Phi, t = mp.matrix(Phi), mp.matrix(t.tolist())
        precision = alpha * mp.eye(Phi.cols) + beta * Phi.T * Phi
        cov = precision**-1
        mean = beta * cov * Phi.T * t
        misfit = beta * mp.norm(t - Phi * mean) ** 2 + alpha * mp.norm(mean) ** 2
        logs = Phi.cols * mp.log(alpha) + Phi.rows * mp.log(beta / (2 * mp.pi))
        evidence = (logs - mp.log(mp.det(precision)) - misfit) / 2
        sds = [float(mp.sqrt(cov[j, j])) for j in range(Phi.cols)]
        return np.array(mean.tolist(), float).ravel(), np.array(sds), float(evidence)


@pytest.mark.parametrize("by_formula", [True, False])
@pytest.mark.parametrize(
    ("x", "degree"), [(np.arange(101), 9), (np.arange(1980, 2021), 5), (np.arange(0, 101, 25), 9)]
)
def test_raw_powers_against_mpmath(x, degree, by_formula):
    t = np.sin(6 * (x - x[0]) / np.ptp(x)) + 0.3 * np.random.default_rng(2).normal(size=len(x))
    Phi = [[int(value) ** k for k in range(degree + 1)] for value in x]
    if by_formula:
        model = pf.Model(f"t ~ powers(x, {degree})", {"x": x, "t": t}, alpha=5e-3, beta=11.1)
    else:
        Phi = np.array(Phi, float).tolist()
        model = pf.Model.from_matrix(Phi, t, alpha=5e-3, beta=11.1)
    fit, (mean, sds, evidence) = model.fit("exact"), precise(Phi, t, 5e-3, 11.1)
    assert (abs(fit.mean - mean) < 1e-4 * sds).all()
    assert_allclose(np.sqrt(np.diag(fit.cov)), sds, rtol=1e-4)
    assert fit.log_evidence == pytest.approx(evidence, abs=1e-3)


@pytest.mark.parametrize("name", ["tall", "wide", "deficient"])
def test_closed_form_against_mpmath(name):
    Phi = designs()[name]
    t = np.random.default_rng(3).normal(size=len(Phi))
    fit = pf.Model.from_matrix(Phi, t, alpha=0.3, beta=7.0).fit("exact")
    mean, sds, evidence = precise(Phi.tolist(), t, 0.3, 7.0)
    assert_allclose(fit.mean, mean, atol=1e-12)
    assert_allclose(np.sqrt(np.diag(fit.cov)), sds, rtol=1e-12)
    assert fit.log_evidence == pytest.approx(evidence, abs=1e-10)


def spectral_evidence(Phi, t):
    values, vectors = np.linalg.eigh(Phi @ Phi.T)
    z = t @ vectors

    def evidence(alpha, beta):
        variance = np.multiply.outer(1 / alpha, values.clip(0)) + np.asarray(1 / beta)[..., None]
        return -np.sum(np.log(2 * np.pi * variance) + z**2 / variance, axis=-1) / 2

    return evidence


@pytest.mark.parametrize("seed", range(30))
def test_evidence_optimum_is_global(seed):
    """Columns of very different sizes give the evidence several peaks."""
    rng = np.random.default_rng(seed)
    Phi = rng.normal(size=(12, 4)) * 10.0 ** rng.uniform(-2, 2, 4)
    t = Phi @ (rng.normal(size=4) / np.linalg.norm(Phi, axis=0) * 4) + rng.normal(size=12)
    fit = pf.Model.from_matrix(Phi, t, alpha="evidence", beta="evidence").fit("exact")
    grid = np.meshgrid(np.exp(np.linspace(-14, 25, 400)), np.exp(np.linspace(-6, 4, 200)))
    assert fit.log_evidence >= spectral_evidence(Phi, t)(*grid).max() - 1e-5
    assert fit.tuning.converged


def test_evidence_optimum_satisfies_mackays_equations(curve):
    Phi = pf.basis("gaussian", curve.x, 9)(curve.x)
    fit = pf.Model.from_matrix(Phi, curve.t, alpha="evidence", beta="evidence").fit("exact")
    alpha, beta, gamma = fit.hyper["alpha"], fit.hyper["beta"], fit.tuning.effective_parameters
    assert gamma == pytest.approx(9 - alpha * np.trace(fit.cov), rel=1e-6)
    assert alpha == pytest.approx(gamma / (fit.mean @ fit.mean), rel=1e-5)
    assert beta == pytest.approx((60 - gamma) / np.sum((curve.t - Phi @ fit.mean) ** 2), rel=1e-5)


def test_evidence_reports_a_boundary():
    Phi, t = np.array([[1.0], [-1], [1], [-1]]), np.array([1, 1, -1, -0.9])
    fit = pf.Model.from_matrix(Phi, t, alpha="evidence", beta="evidence").fit("exact")
    assert (fit.tuning.boundary, fit.hyper["alpha"], fit.mean.iloc[0]) == (("alpha",), np.inf, 0)
    assert "boundary" in repr(fit)


@pytest.mark.parametrize("name", ["tall", "wide"])
def test_quadrature_against_a_plain_grid(name):
    Phi, rng = designs()[name], np.random.default_rng(4)
    t = Phi @ rng.normal(size=Phi.shape[1]) + rng.normal(size=len(Phi))
    fit = pf.Model.from_matrix(Phi, t, alpha=dist.Gamma(2, 0.5), beta=dist.Gamma(2, 0.25)).fit(
        "exact"
    )
    axis = np.linspace(-12, 7, 500)
    alpha, beta = np.exp(np.meshgrid(axis, axis, indexing="ij"))
    prior = stats.gamma.pdf(alpha, 2, scale=2) * stats.gamma.pdf(beta, 2, scale=4) * alpha * beta
    mass = np.exp(spectral_evidence(Phi, t)(alpha, beta)) * prior * (axis[1] - axis[0]) ** 2
    assert fit.log_evidence == pytest.approx(np.log(mass.sum()), abs=1e-5)
    mass /= mass.sum()
    assert fit.hyper["alpha"] == pytest.approx(np.sum(mass * alpha), rel=1e-5)
    assert fit.hyper["beta"] == pytest.approx(np.sum(mass * beta), rel=1e-5)
    values, V = np.linalg.eigh(Phi.T @ Phi)
    variance = 1 / (alpha[..., None] + beta[..., None] * values)
    means = (beta[..., None] * variance * (t @ Phi @ V)) @ V.T
    mean = np.einsum("ab,abm->m", mass, means)
    spread = np.einsum("ab,abm->m", mass, variance @ V.T**2 + (means - mean) ** 2)
    assert_allclose(fit.mean, mean, atol=1e-5)
    assert_allclose(np.diag(fit.cov), spread, rtol=1e-4)
    marginal = mass.sum(axis=1)
    upper = np.interp(0.975, marginal.cumsum() - marginal / 2, axis)
    assert fit.summary().loc["alpha", "upper"] == pytest.approx(np.exp(upper), rel=3e-3)


def test_flat_priors_give_student_t(curve):
    """Uniform in σ, the posterior is the reml Student-t with one degree of freedom fewer."""
    rows, flat = curve[:12], {"w": "flat", "sigma": "flat"}
    fit, ls = pf.Model("t ~ x", rows, priors=flat).fit("exact"), pf.Model("t ~ x", rows).fit("reml")
    ours, theirs = fit.predict(curve[20:24]), ls.predict(curve[20:24])
    assert_allclose(theirs.upper, theirs["mean"] + stats.t.ppf(0.975, 10) * theirs.sd)
    half = stats.t.ppf(0.975, 9) * theirs.sd * np.sqrt(10 / 9)
    assert_allclose(ours.upper - ours["mean"], half, rtol=1e-4)
    assert fit.log_evidence is None


def test_evidence_with_the_other_hyperparameter_integrated_out(curve):
    Phi = pf.basis("gaussian", curve.x[:12], 5)(curve.x[:12])
    t, evidence = curve.t[:12], spectral_evidence(Phi, curve.t[:12].to_numpy())

    def loss(log_alpha):
        def density(beta):
            return np.exp(evidence(np.exp(log_alpha), beta)) * stats.expon.pdf(beta, scale=8)

        return -np.log(integrate.quad(density, 0, 300, epsabs=0)[0])

    best = optimize.minimize_scalar(loss, (-2, 2))
    fit = pf.Model.from_matrix(Phi, t, alpha="evidence", beta=dist.Exponential(0.125)).fit("exact")
    assert fit.hyper["alpha"] == pytest.approx(np.exp(best.x), rel=1e-3)
    assert fit.log_evidence == pytest.approx(-best.fun, abs=1e-5)


@pytest.mark.parametrize("sparse", [False, True])
def test_groups_against_dense(panel, sparse, monkeypatch):
    monkeypatch.setattr(routes, "CROSSED_FROM", 0 if sparse else 150)
    priors = {"sigma": 0.6}
    for g, (a, b, r) in {"g": (1.2, 0.4, -0.5), "h": (0.7, 0.2, 0.3)}.items():
        priors |= {f"sd(Intercept|{g})": a, f"sd(x|{g})": b, f"cor(Intercept,x|{g})": r}
    fit = pf.Model(
        "y ~ x + (x | g) + (x | h)", panel, alpha=0.5, priors=priors, weights="weight"
    ).fit("exact")

    def columns(rows):
        X = np.column_stack([np.ones(len(rows)), rows.x])
        Z = [
            (rows[f].to_numpy() == k)[:, None] * X
            for f, n in (("g", 11), ("h", 5))
            for k in range(n)
        ]
        return np.hstack([X, *Z])

    cov = np.zeros((34, 34))
    cov[:2, :2] = 2 * np.eye(2)
    cov[2:24, 2:24] = np.kron(np.eye(11), [[1.44, -0.24], [-0.24, 0.16]])
    cov[24:, 24:] = np.kron(np.eye(5), [[0.49, 0.042], [0.042, 0.04]])
    mean, cov, evidence = dense(columns(panel), panel.y, np.zeros(34), cov, 0.36 / panel.weight)
    assert fit.log_evidence == pytest.approx(evidence, abs=1e-8)
    assert_allclose(fit.mean, mean[:2], atol=1e-9)
    assert_allclose(fit.cov, cov[:2, :2], atol=1e-9)
    for name, where in (("g", slice(2, 20)), ("h", slice(24, None))):
        assert_allclose(fit.effects(name)["mean"], mean[where], atol=1e-9)
        assert_allclose(fit.effects(name).sd ** 2, np.diag(cov)[where], atol=1e-9)

    new = pd.DataFrame({"x": [0.0, 2, 5, 1], "g": [3, 9, 9, 10], "h": [0, 1, 4, 4], "weight": 1})
    A = columns(new)
    with pytest.warns(UserWarning, match="new level"):
        predicted, draws, contrast = fit.predict(new), fit.draws(new), fit.contrast(new, new[1:2])
    assert_allclose(predicted["mean"], A @ mean, atol=1e-9)
    assert_allclose(predicted.curve_sd**2, np.diag(joint := A @ cov @ A.T), atol=1e-9)
    assert_allclose(contrast.sd**2, np.diag((A - A[1]) @ cov @ (A - A[1]).T), atol=1e-9)
    errors = np.sqrt((np.outer(np.diag(joint), np.diag(joint)) + joint**2) / 4000)
    assert (abs(np.cov(draws.T) - joint) < 4.5 * errors).all()
    assert_allclose(fit.predict(new[["x", "weight"]], groups=False)["mean"], A[:, :2] @ mean[:2])


def test_ard_prunes_irrelevant_columns():
    rng = np.random.default_rng(5)
    data = pd.DataFrame(rng.normal(size=(200, 20))).add_prefix("x")
    data["y"] = 2 * data.x0 - data.x1 + 0.5 * rng.normal(size=200)
    fit = pf.Model("y ~ ard(.)", data, hyper="evidence").fit("exact")
    assert fit.tuning.converged
    assert_allclose(fit.mean[["x0", "x1"]], [2, -1], atol=0.15)
    # Tipping and Faul: a column stays if and only if its t statistic, given the rest, exceeds 1.
    X, sds = (
        data.iloc[:, :20] - data.iloc[:, :20].mean(),
        np.array([fit.hyper[f"sd(x{j})"] for j in range(20)]),
    )
    X = (X / X.std(ddof=0)).to_numpy()
    for j in range(20):
        others = np.delete(X * sds, j, axis=1)
        solved = np.linalg.solve(others @ others.T + fit.hyper["sigma"] ** 2 * np.eye(200), X[:, j])
        assert ((solved @ data.y) ** 2 > solved @ X[:, j]) == (fit.mean[f"x{j}"] != 0)
    assert (fit.mean == 0).sum() >= 8


def test_groups_keep_ill_conditioned_columns_and_large_targets_accurate(panel):
    data = panel.assign(year=1990 + np.arange(90) % 31, c=panel.h.astype("category"))
    raw = pf.Model("y ~ year + I(year**2) + I(year**3) + I(year**4) + (1 | g)", data).fit("ml")
    centred = pf.Model("y ~ powers(year, 4) + (1 | g)", data).fit("ml")
    assert raw.log_likelihood == pytest.approx(centred.log_likelihood, abs=1e-4)
    assert_allclose(raw.predict(data), centred.predict(data), atol=1e-4)
    for method in ("reml", "exact"):
        small, large = (
            pf.Model("y ~ 0 + c + (1 | g)", data.assign(y=data.y + s)).fit(method) for s in (0, 1e9)
        )
        assert large.hyper == pytest.approx(small.hyper, rel=1e-5)
        assert_allclose(large.mean - 1e9, small.mean, atol=1e-5)
    with pytest.raises(ValueError, match="too small beside"):
        pf.Model("y ~ (1 | g)", data.assign(y=data.y + 1e9 * data.g)).fit("reml")


def test_rounding_in_collinear_columns_explains_nothing_under_a_vast_sd():
    rng = np.random.default_rng(7)
    data = {"x": rng.normal(size=8000), "g": rng.integers(200, size=8000)}
    data["h"] = rng.integers(6, size=8000)
    data["y"] = rng.normal(size=200)[data["g"]] + data["h"] + rng.normal(size=8000)
    route = pf.Model("y ~ x + (1 | h/g)", data).fit("reml").posterior.route
    theta = np.ones((22, 3))
    theta[:, 1] = 10.0 ** np.arange(4, 26)
    misfits = route.evaluate(theta, "misfit")
    assert np.isfinite(misfits[:7]).all()
    assert np.nanmax(abs(misfits - misfits[0])) < 1


@pytest.mark.parametrize("groups", ["(1 | g) + (1 | h)", "(1 | h/g)"])
def test_summed_groups_leave_no_false_peak_where_the_noise_vanishes(groups, monkeypatch):
    rng = np.random.default_rng(7)
    data = {"x": rng.normal(size=8000), "g": rng.integers(200, size=8000)}
    data["h"] = rng.integers(6, size=8000)
    data["y"] = rng.normal(size=200)[data["g"]] + data["h"] + rng.normal(size=8000)
    summed = pf.Model(f"y ~ x + {groups}", data).fit("reml")
    assert summed.posterior.route.summed
    monkeypatch.setattr(grouped, "SUMMING_GAIN", 10**6)
    expected = summed.model.fit("reml")
    assert summed.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-6)
    assert summed.hyper == pytest.approx(expected.hyper, rel=1e-4)
