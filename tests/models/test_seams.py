"""A prior and a noise from outside the package need one class and one registration each."""

import numpy as np
import pytest
from scipy import stats

import plumbfit as pf
from plumbfit.models import blocks, noise, noises


class Halving(blocks.Block):
    """Each column's sd is half that of the one before."""

    kind = "halving"

    @classmethod
    def build(cls, label, columns, names, spread, declare):
        return cls(label, columns, (declare.sd("top", spread),), 0.5 ** np.arange(len(columns)))

    def sd(self, theta):
        return theta[..., self.hypers[0], None] * self.constants


class Unweighted(noise.Noise):
    """It ignores the precision weights."""

    kind = "unweighted"

    def sd(self, theta, rows):
        return theta[..., self.sigma, None] * np.ones(len(rows))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(blocks.PENALTIES, Halving.kind, Halving)
    monkeypatch.setitem(noises.NOISES, Unweighted.kind, Unweighted)


def test_a_new_prior_has_its_evidence_a_verdict_and_a_saved_form(curve, tmp_path):
    priors = {"Intercept": "Normal(0, 1)", "top": 2.0, "sigma": 0.5}
    curve[["x", "z"]] = (curve[["x", "z"]] - curve[["x", "z"]].mean()) / curve[["x", "z"]].std(
        ddof=0
    )
    cov = 1 + 4 * np.outer(curve.x, curve.x) + np.outer(curve.z, curve.z) + 0.25 * np.eye(60)
    exact = pf.Model("t ~ halving(x + z)", curve, priors=priors).fit("exact")
    assert exact.log_evidence == pytest.approx(stats.multivariate_normal(cov=cov).logpdf(curve.t))

    fit = pf.Model("t ~ halving(x + z)", curve).fit()
    assert fit.verdict.status == "pass"
    fit.save(tmp_path / "fit.nc")
    assert pf.load(tmp_path / "fit.nc").predict(curve).equals(fit.predict(curve))


def test_a_new_noise_takes_the_dense_route_to_the_same_answers(panel):
    formula, priors = "y ~ x + (1 | g)", {"w": "Normal(0, 3)", "sigma": "HalfNormal(2)"}
    priors["sd(Intercept|g)"] = 1.0
    model = pf.Model(formula, panel, priors=priors, weights="weight", noise="unweighted()")
    plain = pf.Model(formula, panel, priors=priors)
    fit, expected = model.fit("exact"), plain.fit("exact")
    assert fit.log_evidence == pytest.approx(expected.log_evidence, abs=1e-5)
    assert fit.loo().elpd == pytest.approx(expected.loo().elpd, abs=1e-3)
    assert model.prior().update(panel).log_evidence == pytest.approx(fit.log_evidence, abs=1e-5)
    assert model.fit().verdict.status == "pass"
