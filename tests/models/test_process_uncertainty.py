"""Contrasts, slopes and joint draws of gp(x), against the dense Gaussian process."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from test_process import KERNELS, covariance

import plumbfit as pf

SIGMA = 0.3
X = np.sort(np.random.default_rng(0).uniform(0, 10, 60))
Y = np.sin(X) + np.random.default_rng(1).normal(0, SIGMA, 60)
PAIRS = {
    "close": (4.3 + np.geomspace(1e-3, 5, 20), np.full(20, 4.3)),
    "beyond one end": (np.linspace(11, 200, 100), np.full(100, 25.5)),
    "beyond both ends": (np.linspace(10, 80, 50), np.linspace(0, -70, 50)),
}


@pytest.fixture(scope="module", params=KERNELS)
def fitted(request):
    """A fit whose length scale has a prior, and its kernel."""
    term = f"gp(x, '{request.param}')"
    priors = {f"sd({term})": 1, "sigma": SIGMA}
    fit = pf.Model(f"y ~ 0 + {term}", {"x": X, "y": Y}, priors=priors).fit("exact")
    return fit, request.param


def compute_dense_sds(fit, kernel, first, second):
    """Return the sd of f(first) - f(second), with the length scale integrated out on a grid."""
    length_prior = stats.norm(*fit.model.spec.hypers[-1].prior.parameters)
    means, variances, log_masses = [], [], []
    for log_length in np.linspace(-2.5, 3, 45):
        length = np.exp(log_length)
        across = covariance(first, X, length, kernel) - covariance(second, X, length, kernel)
        noisy = covariance(X, X, length, kernel) + SIGMA**2 * np.eye(len(X))
        gain = np.linalg.solve(noisy, across.T).T
        prior = 2 - 2 * KERNELS[kernel](abs(first - second) / length)
        means.append(gain @ Y)
        variances.append(prior - np.sum(gain * across, axis=1))
        log_likelihood = stats.multivariate_normal(cov=noisy).logpdf(Y)
        log_masses.append(length_prior.logpdf(log_length) + log_likelihood)
    probabilities = special.softmax(log_masses)
    deviations = means - probabilities @ means
    return np.sqrt(probabilities @ (variances + deviations**2))


@pytest.mark.parametrize("pairs", PAIRS)
def test_contrasts_have_the_dense_sds(fitted, pairs):
    fit, kernel = fitted
    first, second = PAIRS[pairs]
    actual = fit.contrast({"x": first}, {"x": second})["sd"]
    assert_allclose(actual, compute_dense_sds(fit, kernel, first, second), rtol=0.03)


def test_differences_have_the_dense_sds(fitted):
    fit, kernel = fitted
    at = np.array([-20, 4.3, 4.31, 25, 40, 61])
    first, second = np.triu_indices(len(at), 1)
    actual = fit.differences("x", at={"x": at})["sd"]
    assert_allclose(actual, compute_dense_sds(fit, kernel, at[first], at[second]), rtol=0.03)


def test_slopes_have_the_dense_sds_inside_and_beyond_the_data(fitted):
    fit, kernel = fitted
    at, step = np.append(np.linspace(0, 10, 11), 10 + np.geomspace(0.1, 300, 30)), 1e-3
    expected = compute_dense_sds(fit, kernel, at + step / 2, at - step / 2) / step
    assert_allclose(fit.slopes("x", at={"x": at})["sd"], expected, rtol=0.03)


def test_joint_draws_beyond_the_data_have_the_dense_covariance(fitted):
    fit, kernel = fitted
    first, second = (
        np.append(PAIRS["beyond one end"][i], PAIRS["beyond both ends"][i]) for i in (0, 1)
    )
    left, right = np.split(fit.draws({"x": np.append(first, second)}), 2, axis=1)
    expected = compute_dense_sds(fit, kernel, first, second)
    standard_error = (2 * len(left)) ** -0.5  # of a normal sample's relative sd
    assert_allclose((left - right).std(axis=0), expected, rtol=0.03 + 4 * standard_error)


def test_contrasts_follow_levels_and_two_inputs():
    rng = np.random.default_rng(2)
    data = pd.DataFrame(rng.random((40, 2)), columns=["a", "b"])
    data = data.assign(g=["u", "v"] * 20, y=rng.normal(size=40))
    term = "gp(a, b, 'rbf'):g"
    priors = {f"sd({term})": 1, f"length({term})": 0.5, "sigma": SIGMA}
    fit = pf.Model(f"y ~ 0 + {term} - g", data, priors=priors).fit("exact")
    first = pd.DataFrame({"a": np.linspace(8, 30, 40), "b": 9.0, "g": data.g})
    distances = np.hypot(first.a - 8.2, 0.1)
    expected = np.sqrt(2 - 2 * (first.g == "u") * KERNELS["rbf"](distances / 0.5))
    actual = fit.contrast(first, {"a": [8.2], "b": [9.1], "g": ["u"]})["sd"]
    assert_allclose(actual, expected, rtol=0.03)


@pytest.mark.parametrize("at", [np.linspace(20, 120, 150), np.array([5, 25, 61, 61])])
def test_averages_over_distant_rows_have_the_dense_sd(at):
    data = pd.DataFrame({"x": X, "y": Y, "z": np.cos(X) + 2})
    term = "gp(x):z"
    priors = {f"sd({term})": 1, f"length({term})": 2, "sigma": SIGMA}
    fit = pf.Model(f"y ~ 0 + {term} - z", data, priors=priors).fit("exact")
    noisy = np.outer(data.z, data.z) * covariance(X, X, 2) + SIGMA**2 * np.eye(len(X))
    for z, setting in [(np.cos(at) + 2, None), (np.full(len(at), 3.0), {"z": 3})]:
        weights = z / len(at)
        across = weights @ covariance(at, X, 2) * data.z
        variance = weights @ covariance(at, at, 2) @ weights
        expected = np.sqrt(variance - across @ np.linalg.solve(noisy, across))
        actual = fit.means(at=setting, over={"x": at, "z": z})["sd"]
        assert_allclose(actual, expected, rtol=0.03)
