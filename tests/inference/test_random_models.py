"""Invariants that hold for random crossings of terms, group structures and noise models.

PLUMBFIT_RANDOM_CASES sets the number of cases. A case that the product refuses, with one of
DOCUMENTED_REFUSALS, is reported as skipped; `pytest -rs` counts those by their cause.
"""

import os
import re
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from random_models import generate_case

import plumbfit as pf
from plumbfit.analysis.problem import Problem
from plumbfit.analysis.resolution import first_choice
from plumbfit.analysis.trials import summed
from plumbfit.inference.oracle.dense import Dense
from plumbfit.inference.oracle.query import Query
from plumbfit.models.priors import Prior
from plumbfit.models.resolve import resolve

CASE_COUNT = int(os.environ.get("PLUMBFIT_RANDOM_CASES", "30"))
REGRESSION_SEEDS = [1920]  # a predictor far from zero, without an intercept, beside two factors
DOCUMENTED_REFUSALS = [  # of reml, where the rows do not determine the model: see docs/fits.md
    "the rows cannot tell .* apart",
    "the rows say nothing of",
    "cannot tell its variance from the others",
    "leaving reml no noise to estimate",
    "noise within groups is zero",
    "a level of the noise's sd has one row",
    "the columns .* are collinear",
]
TOLERANCE = 1e-3  # the audit's, in nats; also of means and sds, in units of the posterior sd
MAX_SEARCHED_HYPERS = 6  # a search over more would take seconds

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@contextmanager
def skip_documented_refusals():
    try:
        yield
    except ValueError as error:
        for pattern in DOCUMENTED_REFUSALS:
            if type(error) is ValueError and re.search(pattern, str(error)):
                pytest.skip(f"refused: {pattern}")
        raise


def build_model(case):
    with skip_documented_refusals():
        return pf.Model(case.formula, case.data, noise=case.noise, weights=case.weights)


def choose_random_bases(rng, survey, recipe):
    """Stand in for the trial fits that choose each smooth's basis, which are slow."""
    sizes, choices = survey.spline_sizes(), {}
    for atom in (atom for term in survey.formula.terms for atom in term.atoms):
        if atom.kind == "gp":
            choices[atom.label] = first_choice(survey, atom)
        elif atom.kind == "spline":
            size = {"k": sizes[atom.label][0]} if atom.label in sizes else {}
            choices[atom.label] = size | {"stiffness": int(rng.integers(3))}
    return summed(survey, choices)


def draw_theta(spec, rng):
    """Return three values of θ, scattered about the point at which searches start."""
    indices = list(range(len(spec.hypers)))
    reach = np.array([2.5 if hyper.is_scale else 1.0 for hyper in spec.hypers])
    eta = spec.eta(spec.start, indices) + rng.uniform(-1, 1, (3, len(indices))) * reach
    return spec.place(spec.start, indices, eta)


def evaluate_solver(route, theta, rows):
    """Return the log evidence, and the means and sds of the coefficients and the fitted values."""
    conditional = route.at(theta)
    queries = Query.of_weights(route.spec), Query.of(route.spec, rows)
    means, variances = np.concatenate([conditional.moments(route.split(q)) for q in queries], 2)
    results = conditional.log_evidence, means, np.sqrt(variances)
    assert all(np.isfinite(values).all() for values in results)
    return results


def assert_same_posterior(actual, expected):
    (log_evidence, means, sds), (expected_log_evidence, expected_means, expected_sds) = (
        actual,
        expected,
    )
    assert_allclose(log_evidence, expected_log_evidence, rtol=1e-9, atol=TOLERANCE)
    assert_allclose((means - expected_means) / expected_sds, 0, atol=TOLERANCE)
    assert_allclose(sds, expected_sds, rtol=TOLERANCE)


def assert_matches_dense_solver(problem, theta):
    rows = problem.rows()
    dense = Dense.of(problem.spec, problem.stats, rows)
    assert_same_posterior(*(evaluate_solver(one, theta, rows) for one in (problem.route, dense)))


def assert_neutral_noise_matches_no_noise(problem, theta):
    """The model without `noise=` keeps this one's bases, which trial fits would choose anew."""
    spec, noise = problem.spec, problem.spec.noise
    neutral = theta.copy()
    neutral[:, noise.hypers] = 0
    neutral[:, noise.scales] = theta[:, [noise.sigma]]

    design, recipe = problem.design.without_noise(), replace(problem.recipe, noise=None)
    stats = design.stats(problem.source)
    plain = Problem(recipe, design, resolve(design, stats, recipe), stats, problem.source)
    indices = {hyper.name: i for i, hyper in enumerate(spec.hypers)} | {"sigma": noise.sigma}
    plain_theta = neutral[:, [indices[hyper.name] for hyper in plain.spec.hypers]]
    assert_same_posterior(
        evaluate_solver(problem.route, neutral, problem.rows()),
        evaluate_solver(plain.route, plain_theta, plain.rows()),
    )


def fit_at_theta(problem, theta):
    hypers = tuple(
        replace(hyper, prior=Prior("fixed", (float(hyper.stated(value)),)))
        for hyper, value in zip(problem.spec.hypers, theta, strict=True)
    )
    model = pf.Model.of(replace(problem, spec=replace(problem.spec, hypers=hypers)))
    return model.fit("exact", draws=16, chains=1)


def assert_fit_is_finite(fit, data):
    is_sigma_zero = fit.posterior.centre[fit.model.spec.noise.sigma] < 1e-3 * data.y.std()
    assert fit.audit.status == "pass" or (is_sigma_zero and fit.audit.status == "not tested")
    assert np.isfinite(fit.log_evidence or fit.log_likelihood)
    assert np.isfinite(fit.summary()["mean"]).all()
    assert np.isfinite(fit.predict(data)).all(axis=None)
    assert np.isfinite(fit.draws(data, kind="observation")).all()


def assert_column_type_is_kept(case, fixed_fit, path):
    """A lost type changes the model's columns or levels, and so its names and predictions."""
    data, priors = case.data, {h.name: fixed_fit.hyper[h.name] for h in fixed_fit.model.spec.hypers}
    model = pf.Model(case.formula, data, noise=case.noise, weights=case.weights, priors=priors)
    fit = model.fit("exact", draws=16, chains=1)
    expected_scores = model.validate(2)
    for has_rows in (False, True):
        fit.save(path, rows=has_rows)
        loaded = pf.load(path)
        assert list(loaded.summary().index) == list(fit.summary().index)
        pd.testing.assert_frame_equal(loaded.predict(data), fit.predict(data), rtol=1e-6, atol=0)
        scores = loaded.model.validate(2, data=None if has_rows else data)
        assert scores.rmse == pytest.approx(expected_scores.rmse, rel=1e-6)


@pytest.mark.parametrize("seed", sorted({*range(CASE_COUNT), *REGRESSION_SEEDS}))
def test_random_model_satisfies_invariants(seed, tmp_path):
    case, rng = generate_case(seed), np.random.default_rng(seed)
    print(case)
    random_bases = patch("plumbfit.analysis.problem.sized", partial(choose_random_bases, rng))
    with random_bases:
        problem = build_model(case).problem
    theta = draw_theta(problem.spec, rng)
    assert_matches_dense_solver(problem, theta)
    if case.noise:
        assert_neutral_noise_matches_no_noise(problem, theta)

    fit = fit_at_theta(problem, theta[0])
    assert_fit_is_finite(fit, case.data)
    if case.column_type:
        assert_column_type_is_kept(case, fit, tmp_path / "fit.nc")
    if seed % 4 == 1 and len(problem.spec.hypers) <= MAX_SEARCHED_HYPERS:
        with (
            skip_documented_refusals(),
            random_bases if problem.design.processes else nullcontext(),
        ):
            fit = build_model(case).fit("reml", draws=16, chains=1)
        assert_fit_is_finite(fit, case.data)
