"""Simulation-based calibration."""

import numpy as np
import pytest

# ArviZ loads NumPyro lazily, after which `import numpyro.distributions` leaves it half made.
from numpyro import distributions as dist
from scipy import stats

import plumbfit as pf
from plumbfit.analysis.calibration import Calibration, draw_prior, simulate
from plumbfit.inference.sampler import kernel

DATA = {"x": np.linspace(0, 1, 20), "t": np.sin(np.arange(20.0))}


def model(rate=3.0, formula="t ~ gaussian(x, 4)"):
    return pf.Model(formula, DATA, alpha=dist.Gamma(3, rate), beta=dist.Gamma(5, 0.5))


def test_a_right_model_passes_and_a_planted_fault_fails_with_one_compilation():
    before = kernel.compiled.cache_info().misses
    right = model().calibrate(100)
    assert right.status == "pass" and [*right.ranks] == [*model().spec.names, "beta", "alpha"]
    wrong = model().calibrate(50, against=model(rate=1.0))
    assert wrong.status == "fail" and "alpha" in repr(wrong)
    assert kernel.compiled.cache_info().misses <= before + 1


def test_prior_draws_and_simulated_targets_have_their_distributions():
    m, rng = model(), np.random.default_rng(0)
    rows = m.problem.rows()
    Phi = rows.X if m.design.change is None else rows.X @ m.design.change
    theta, a = draw_prior(m.spec, np.ones(2), 5000, rng)
    values, w = m.spec.report(theta), m.spec.written(a)
    t = simulate(m.spec, theta, a, rows, rng) + m.design.shift
    for draws, right in [
        (values["alpha"], stats.gamma(3, scale=1 / 3)),
        (values["beta"], stats.gamma(5, scale=2)),
        ((w * values["alpha"][:, None] ** 0.5).ravel(), stats.norm),
        (((t - w @ Phi.T) / values["sigma"][:, None]).ravel(), stats.norm),
    ]:
        assert stats.kstest(draws, right.cdf).pvalue > 1e-3


@pytest.mark.parametrize(("shift", "scale"), [(0.0, 1.0), (0.25, 1.0), (0.0, 1.2), (0.0, 0.8)])
def test_the_rank_test_sees_a_tilt_a_hump_and_a_u(shift, scale):
    rng = np.random.default_rng(0)
    ranks = rng.binomial(99, stats.norm.cdf(rng.normal(shift, scale, (500, 1000))))
    rate = np.mean([Calibration({"a": r}, 99).status == "fail" for r in ranks])
    assert rate <= 0.01 if (shift, scale) == (0, 1) else rate >= 0.95


def test_what_cannot_be_calibrated_is_refused():
    with pytest.raises(ValueError, match="proper priors"):
        pf.Model("t ~ x", DATA, alpha="evidence", beta=1.0).calibrate()
    with pytest.raises(ValueError, match="same columns"):
        model().calibrate(against=model(formula="t ~ x"))
    with pytest.raises(ValueError, match="same columns"):
        model().calibrate(against=model(formula="t ~ gaussian(x, 4) + (1 | x)"))
