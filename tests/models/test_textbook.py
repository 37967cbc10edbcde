"""The textbook programs and `model.program`, under NumPyro's own inference."""

from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from numpyro.infer.util import log_density

import plumbfit as pf
from plumbfit.models import textbook

GAMMAS = {"alpha": dist.Gamma(1, 0.1), "beta": dist.Gamma(1, 0.1)}


def test_programs_run_under_numpyro(curve):
    Phi, t = pf.basis("gaussian", curve.x, 4)(curve.x), curve.t.to_numpy()
    model = pf.Model.from_matrix(Phi, t, **GAMMAS)
    mcmc = MCMC(
        NUTS(model.program, dense_mass=True), num_warmup=500, num_samples=4000, progress_bar=False
    )
    mcmc.run(jax.random.key(0))
    assert model.verify(mcmc).status == "pass"
    replicated = Predictive(partial(textbook.hyper_prior, Phi, **GAMMAS), mcmc.get_samples())(
        jax.random.key(1)
    )
    expected = model.fit("exact").predict(Phi)
    assert (
        abs(replicated["obs"].mean(axis=0) - expected["mean"]) < 4.5 * expected.sd / np.sqrt(3000)
    ).all()
    point = {name: x[0] for name, x in mcmc.get_samples().items()}
    by_hand = float(log_density(textbook.hyper_prior, (Phi, t), GAMMAS, point)[0])
    assert log_density(model.program, (), {}, point)[0] == pytest.approx(by_hand, rel=1e-5)


@pytest.mark.study
def test_svi_finds_the_evidence_optimum(curve):
    Phi, t = pf.basis("gaussian", curve.x, 4, width=0.15)(curve.x), curve.t.to_numpy()
    model = pf.Model.from_matrix(Phi, t, alpha="evidence", beta="evidence")
    fit, program = model.fit("exact"), partial(textbook.empirical_bayes, Phi, t)
    optimiser = numpyro.optim.Adam(lambda step: 0.05 * 0.998**step)
    svi = SVI(program, autoguide.AutoMultivariateNormal(program), optimiser, Trace_ELBO(32))
    found = svi.run(jax.random.key(0), 3000, progress_bar=False).params
    trace = numpyro.handlers.trace(numpyro.handlers.seed(model.program, 0)).get_trace()
    for name in ("alpha", "beta"):
        assert found[name] == pytest.approx(fit.hyper[name], rel=0.02)
        assert (trace[name]["type"], trace[name]["value"]) == (
            "param",
            pytest.approx(fit.hyper[name]),
        )
