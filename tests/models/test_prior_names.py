"""A prior may be named as its term was typed in the formula."""

import numpy as np
import numpyro.distributions as dist
import pytest

import plumbfit as pf

rng = np.random.default_rng(0)
DATA = {"x": rng.uniform(1, 2, 40), "z": rng.normal(size=40), "y": rng.normal(size=40)}
DATA["g"] = ["f(1.50)", "f(1.5)", "a", "b"] * 10


@pytest.mark.parametrize(
    "term",
    ["I(x^2)", "I(x^2):z", "{x^2}", "I((.5*x))", "I(x > 15e-1 & !(z > 0))", "log(x^2 + 1)"],
)
def test_coefficient_prior_named_as_typed(term):
    fit = pf.Model(f"y ~ {term}", DATA, priors={term: dist.Normal(7, 1e-6)}, beta=1).fit("exact")
    assert fit.mean.iloc[1] == pytest.approx(7)


def test_hyperparameter_prior_named_as_typed():
    priors = {"sd(I(x^2):z|g)": 0.25}
    model = pf.Model("y ~ (0 + I(x^2):z | g)", DATA, priors=priors, beta=1)
    assert model.fit("exact").hyper["sd(I(x ** 2):z|g)"] == 0.25


def test_levels_are_not_respelt():
    priors = {"g[T.f(1.50)]": dist.Normal(7, 1e-6)}
    mean = pf.Model("y ~ g", DATA, priors=priors, beta=1).fit("exact").mean
    assert mean["g[T.f(1.50)]"] == pytest.approx(7)


def test_two_spellings_of_one_prior_are_refused():
    priors = dict.fromkeys(["I(x^2)", "I(x**2)"], dist.Normal(0, 1))
    with pytest.raises(ValueError, match="are one name"):
        pf.Model("y ~ I(x^2)", DATA, priors=priors)
