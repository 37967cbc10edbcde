"""gp(...) against a dense Gaussian process, written here from its kernel."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import plumbfit as pf
from plumbfit.analysis import resolution

KERNELS = {
    "matern32": lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    "matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
    "rbf": lambda r: np.exp(-(r**2) / 2),
}


def covariance(a, b, length, kernel="matern52"):
    a, b = (np.reshape(x, (len(x), -1)) for x in (a, b))
    return KERNELS[kernel](np.linalg.norm(a[:, None] - b, axis=2) / length)


def dense(K, across, prior_variance, y, sigma):
    """The curve's means and sds, and the log evidence."""
    noisy = K + sigma**2 * np.eye(len(y))
    gain = np.linalg.solve(noisy, across.T).T
    sds = np.sqrt(prior_variance - np.sum(gain * across, axis=1))
    return gain @ y, sds, stats.multivariate_normal(cov=noisy).logpdf(y)


def assert_as_dense(fit, new, expected):
    means, sds, log_evidence = expected
    table = fit.predict(new)
    assert_allclose((table["mean"] - means) / sds, 0, atol=0.05)
    assert_allclose(table["curve_sd"], sds, rtol=0.03)
    assert fit.log_evidence == pytest.approx(log_evidence, abs=0.1)


def held(term, length, sigma):
    return {f"sd({term})": 1, f"length({term})": length, "sigma": sigma}


@pytest.fixture
def wavy():
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 10, 80))
    return pd.DataFrame({"x": x, "y": np.sin(x) + rng.normal(0, 0.3, 80), "g": np.arange(80) % 4})


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("inputs", "length", "skew"), [(1, 0.1, 1), (1, 2, 1), (1, 0.3, 4), (2, 0.8, 1)]
)
def test_it_is_the_dense_process_inside_the_data_and_far_outside(kernel, inputs, length, skew):
    rng = np.random.default_rng(1)
    x, names = rng.random((100, inputs)) ** skew, ["a", "b"][:inputs]
    K = covariance(x, x, length, kernel)
    y = np.linalg.cholesky(K + 0.09 * np.eye(100)) @ rng.normal(size=100)
    far = np.geomspace(0.003, 100, 40)[:, None] * np.ones(inputs)
    new = np.vstack([rng.random((40, inputs)) ** skew, 1 + far, -far])

    term = f'gp({", ".join(names)}, kernel="{kernel}")'
    data = pd.DataFrame(x, columns=names).assign(y=y)
    fit = pf.Model(f"y ~ 0 + {term}", data, priors=held(term, length, 0.3)).fit("exact")
    expected = dense(K, covariance(new, x, length, kernel), 1, y, 0.3)
    assert_as_dense(fit, pd.DataFrame(new, columns=names), expected)


def test_it_is_stationary_about_the_intercept_and_independent_between_levels(wavy):
    priors = held("gp(x):C(g)", 2, 0.3)
    fit = pf.Model("y ~ gp(x):C(g) - C(g)", wavy, priors=priors).fit("exact")
    new = pd.DataFrame({"x": np.linspace(-10, 30, 80), "g": wavy.g})
    vague, same = 100 * wavy.y.var(ddof=0), wavy.g.to_numpy() == wavy.g.to_numpy()[:, None]
    K, across = (vague + same * covariance(x, wavy.x, 2) for x in (wavy.x, new.x))
    means, sds, log_evidence = dense(K, across, vague + 1, wavy.y - wavy.y.mean(), 0.3)
    assert_as_dense(fit, new, (means + wavy.y.mean(), sds, log_evidence))


def test_ml_finds_the_dense_optimum(wavy):
    def loss(eta):
        sd, length, sigma = np.exp(eta[:3])
        cov = sd**2 * covariance(wavy.x, wavy.x, length) + sigma**2 * np.eye(80)
        return -stats.multivariate_normal(cov=cov).logpdf(wavy.y - eta[3])

    best = optimize.minimize(loss, np.zeros(4))
    fit = pf.Model("y ~ gp(x)", wavy).fit("ml")
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=0.1)
    found = [fit.hyper[name] for name in ("sd(gp(x))", "length(gp(x))", "sigma")]
    assert loss([*np.log(found), fit.mean["Intercept"]]) == pytest.approx(best.fun, abs=0.1)


@pytest.mark.study
def test_the_posterior_of_the_length_is_the_dense_one_and_nuts_finds_it(wavy):
    data = wavy[::4]
    model = pf.Model("y ~ 0 + gp(x)", data, priors={"sd(gp(x))": 1, "sigma": 0.3})
    logs = np.linspace(-3, 5, 200)
    prior = stats.norm(*model.problem.spec.hypers[-1].prior.parameters)
    assert_allclose(np.exp(prior.interval(0.98)), np.ptp(data.x) * np.array([1 / 20, 1]), 1e-3)
    covs = (covariance(data.x, data.x, length) + 0.09 * np.eye(20) for length in np.exp(logs))
    mass = prior.pdf(logs) * [stats.multivariate_normal(cov=cov).pdf(data.y) for cov in covs]
    expected = mass @ np.exp(logs) / mass.sum()

    exact = model.fit("exact")
    assert exact.log_evidence == pytest.approx(np.log(np.trapezoid(mass, logs)), abs=0.1)
    row = exact.summary().loc["length(gp(x))"]
    assert abs(row["mean"] - expected) < 0.05 * row["sd"]
    sampled = model.fit(form="collapsed")
    assert type(model.problem.route).__name__ == "Wide" and sampled.verdict.status == "pass"
    drawn = sampled.summary().loc["length(gp(x))"]
    assert abs(drawn["mean"] - row["mean"]) < 4 * drawn["mcse_mean"]


def test_units_and_row_order_change_nothing(wavy):
    fit = pf.Model("y ~ gp(x)", wavy).fit("reml")
    other = wavy.assign(x=1e6 + 1e3 * wavy.x, y=wavy.y / 50)[::-1]
    scaled = pf.Model("y ~ gp(x)", other).fit("reml")
    assert_allclose(50 * scaled.predict(other).sort_index(), fit.predict(wavy), atol=1e-4)


@pytest.mark.parametrize("noise", [None, "sd(C(g > 1))", "ar(x | g)"])
def test_its_collinear_waves_lose_no_digits_beside_groups(wavy, noise):
    audit = pf.Model("y ~ gp(x) + (1 | g)", wavy, noise=noise).fit("reml").audit
    assert audit.status == "pass" and float(audit.finding.split()[-1]) < 1e-5


@pytest.mark.study
def test_it_interpolates_rows_without_noise(wavy, monkeypatch):
    monkeypatch.setattr(resolution, "MOST_WAVES", 400)  # such rows would take all there are
    data = wavy[::2].assign(y=lambda table: np.sin(table.x))
    fit = pf.Model("y ~ gp(x)", data).fit("reml")
    assert fit.audit.status == "pass"
    assert_allclose(fit.predict(wavy[1:-1])["mean"], np.sin(wavy.x[1:-1]), atol=0.01)


def test_an_update_reaches_new_ground_while_the_rows_are_there(wavy, tmp_path):
    first = pf.Model("y ~ 0 + gp(x)", wavy[:30], priors=held("gp(x)", 2, 0.3)).fit("exact")
    K = covariance(wavy.x, wavy.x, 2)
    assert_as_dense(first.update(wavy[30:55]).update(wavy[55:]), wavy, dense(K, K, 1, wavy.y, 0.3))

    first.save(tmp_path / "fit.nc")
    loaded = pf.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.predict(wavy), first.predict(wavy))
    with pytest.raises(ValueError, match=r"gp\(x\) is beyond the fitted range"):
        loaded.update(wavy[30:])
    precise = pd.concat([wavy[:30]] * 2000)
    assert any("more columns than it was built with" in x for x in loaded.update(precise).notes)


def test_a_fit_says_when_its_waves_are_too_few_or_its_inputs_unlike(wavy, monkeypatch):
    priors = held("gp(x)", 0.2, 0.3)
    assert not any(
        "columns" in x for x in pf.Model("y ~ gp(x)", wavy, priors=priors).fit("exact").notes
    )
    monkeypatch.setattr(resolution, "MOST_WAVES", 100)
    notes = pf.Model("y ~ gp(x)", wavy, priors=priors).fit("exact").notes
    assert any("more columns than the limit of 100" in note for note in notes)
    notes = pf.Model("y ~ gp(x, I(g / 10), 'rbf')", wavy).fit("reml").notes
    assert any("scale() each" in note for note in notes)


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("ridge(gp(x))", {}, "prior of its own"),
        ("gp(x)", {"alpha": 1}, "prior of its own"),
        ("gp(x):spline(g)", {}, "multiplies a process by a basis"),
        ("(gp(x) | g)", {}, "cannot stand in a group term"),
        ("x", {"noise": "sd(gp(x))"}, "or in the noise"),
        ("gp(x, 10)", {}, "kernel must be one of"),
        ("gp(I(0 * x))", {}, "one value only"),
    ],
)
def test_misuse_is_named(wavy, terms, options, message):
    with pytest.raises(ValueError, match=message):
        pf.Model(f"y ~ {terms}", wavy, **options)


@pytest.mark.parametrize("kernel", KERNELS)
def test_slopes_have_the_dense_sds(wavy, kernel):
    term = f"gp(I(x / 5), '{kernel}')"
    fit = pf.Model(f"y ~ 0 + {term}", wavy, priors=held(term, 0.4, 0.3)).fit("exact")
    at, step = np.linspace(1, 12, 12), 1e-4
    K = covariance(wavy.x, wavy.x, 2, kernel)
    up, down = (covariance(at + side, wavy.x, 2, kernel) for side in (step, -step))
    prior = {"matern32": 3, "matern52": 5 / 3, "rbf": 1}[kernel] / 2**2
    _, sds, _ = dense(K, (up - down) / (2 * step), prior, wavy.y, 0.3)
    assert_allclose(fit.slopes("x", at={"x": at})["sd"], sds, rtol=0.03)


def test_reml_is_the_same_whatever_the_priors(wavy):
    plain = pf.Model("y ~ gp(x)", wavy, hyper="evidence").fit("reml")
    other = pf.Model("y ~ gp(x)", wavy, priors={"length(gp(x))": 0.2}).fit("reml")
    pd.testing.assert_frame_equal(other.predict(wavy), plain.predict(wavy))


def test_forecasts_within_a_range_of_each_other_have_the_kernels_correlation(wavy):
    fit = pf.Model("y ~ 0 + gp(x)", wavy, priors=held("gp(x)", 0.15, 0.1)).fit("exact")
    lags = np.linspace(0.1, 9, 200)
    expected = np.sqrt(2 - 2 * KERNELS["matern52"](lags / 0.15))
    assert_allclose(fit.contrast({"x": 30 + lags}, {"x": [30]})["sd"], expected, rtol=0.03)
