"""Every fast route against the dense one, and the dense one against the rows' covariance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats

import plumbfit as pf
from plumbfit.design.limits import MAX_RETAINED_EFFECTS
from plumbfit.inference.oracle import routes, thin, tree
from plumbfit.inference.oracle.crossed import Crossed
from plumbfit.inference.oracle.dense import Dense
from plumbfit.inference.oracle.grouped import Grouped
from plumbfit.inference.oracle.nested import Nested
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.query import Query
from plumbfit.inference.oracle.spectral import Spectral
from plumbfit.inference.oracle.thin import Thin
from plumbfit.inference.oracle.wide import Wide

FLAT = {"priors": {"Intercept": "flat"}}
CASES = {
    "one block": (Spectral, "y ~ gaussian(x, 7)", {"alpha": "Gamma(1, 1)"}),
    "several blocks": (Spectral, "y ~ h + spline(x, 6) + ard(g + weight)", FLAT),
    "few rows": (Wide, "y ~ h + gp(x, by=g, kernel='matern32')", {}),
    "slopes": (Grouped, "y ~ x + offset(h) + (x | g)", FLAT),
    "few crossed": (Grouped, "y ~ spline(x, 5) + (x | g) + (1 | h)", {}),
    "many crossed": (Crossed, "y ~ spline(x, 5) + (x | g) + (x | h)", FLAT),
    "thinly crossed": (Thin, "y ~ spline(x, 5) + (x | g:h) + (x | g) + (1 | h)", FLAT),
}


def assert_as_dense(problem, points=3):
    fast, rows, spec = problem.route, problem.rows(), problem.spec
    dense = Dense.of(spec, problem.stats, rows)
    theta = np.random.default_rng(0).uniform(0.3, 0.9, (points, len(spec.hypers)))
    ours, plain = fast.at(theta), dense.at(theta)
    for quantity in ("log_evidence", "log_likelihood", "misfit"):
        assert_allclose(getattr(ours, quantity), getattr(plain, quantity), rtol=1e-12)
    assert_allclose(ours.mean, plain.mean, atol=1e-10)
    assert_allclose(*(Posterior.given(route, theta[0]).cov for route in (fast, dense)), atol=1e-10)

    curve = Query.of(spec, rows)[:12]
    means, root = ours.joint(fast.split(curve))
    expected, dense_root = plain.joint(dense.split(curve))
    assert_allclose(means, expected, atol=1e-10)
    assert_allclose(root @ root.mT, dense_root @ dense_root.mT, atol=1e-10)
    assert_allclose(ours.moments(fast.split(curve))[1], np.sum(dense_root**2, axis=2), atol=1e-10)


@pytest.mark.parametrize("name", CASES)
def test_each_route_agrees_with_the_dense_one(panel, name, monkeypatch):
    kind, formula, options = CASES[name]
    if issubclass(kind, Crossed):
        monkeypatch.setattr(routes, "CROSSED_FROM", 0)
    if kind is Thin:
        monkeypatch.setattr(thin, "QUICKER_BY", 1e-9)
    problem = pf.Model(formula, panel, weights="weight", **options).problem
    assert type(problem.route) is kind
    assert_as_dense(problem)


@pytest.mark.parametrize("name", ["patterns", "nodes", "levels", "wide"])
def test_so_does_each_short_cut(name, short_cuts):
    problem = short_cuts[name].problem
    assert bool(getattr(problem.route, "summed", None)) == (name in ("patterns", "nodes"))
    assert len(problem.route.unseen) == 14 * problem.formula.count("spline")
    assert_as_dense(problem, points=1)


def test_the_dense_route_gives_the_density_of_the_rows(panel):
    priors = {"sigma": 0.6, "sd(Intercept|g)": 1.5}
    problem = pf.Model("y ~ x + (1 | g)", panel, alpha=0.5, priors=priors, weights="weight").problem
    x, g = panel.x.to_numpy(), panel.g.to_numpy()
    cov = 2 * (1 + np.outer(x, x)) + 2.25 * (g[:, None] == g) + np.diag(0.36 / panel.weight)
    dense = Dense.of(problem.spec, problem.stats, problem.rows())
    expected = stats.multivariate_normal(cov=cov).logpdf(panel.y)
    assert dense.evaluate(problem.spec.start[None])[0] == pytest.approx(expected, abs=1e-9)


def test_the_wide_route_draws_from_the_posterior_and_whitens_its_draws(panel):
    problem = pf.Model(CASES["few rows"][1], panel).problem
    theta = problem.spec.start[None]
    ours, plain = problem.route.at(theta), Dense.of(problem.spec, problem.stats, problem.rows())
    (mean, steps), (expected, dense_steps) = ours.axes(), plain.at(theta).axes()
    assert_allclose(mean, expected, atol=1e-9)
    assert_allclose(steps.T @ steps, dense_steps.T @ dense_steps, atol=1e-9)
    white = np.random.default_rng(0).normal(size=(3, len(mean)))
    assert_allclose(ours.whiten(ours.colour(white)), white, atol=1e-7)
    squares = plain.at(theta).expected_squares[:, problem.route.inner]
    assert_allclose(ours.expected_squares, squares, atol=1e-9)


NESTED = [
    "(1 | h/g)",
    "(x | h/g)",
    "(x | h) + (1 | h:g) + spline(x, 5)",
    "(1 | top/h/g)",
    "(x | top) + (1 | top:h) + (x | top:h:g)",
]


def nested_problem(panel, formula, monkeypatch, **options):
    monkeypatch.setattr(routes, "QUICKER_BY", 0)
    problem = pf.Model(formula, panel.assign(top=panel.h % 2), weights="weight", **options).problem
    assert type(problem.route) is Nested
    return problem


@pytest.mark.parametrize("room", [0, np.inf], ids=["by rows", "summed"])
@pytest.mark.parametrize("terms", NESTED)
def test_the_nested_route_agrees_with_the_dense_one(panel, terms, room, monkeypatch):
    monkeypatch.setattr(tree, "SUMMED_ROOM", room)
    for options in ({}, FLAT):
        assert_as_dense(nested_problem(panel, f"y ~ x + C(h) + {terms}", monkeypatch, **options))


def test_it_needs_no_weights_but_does_need_nesting(panel, monkeypatch):
    assert_as_dense(nested_problem(panel, "y ~ 0 + (1 | h/g)", monkeypatch))
    for crossed in ("(1 | g) + (1 | h)", "(1 | h/g) + (1 | g)"):
        assert type(pf.Model(f"y ~ x + {crossed}", panel).problem.route) is Grouped


@pytest.mark.parametrize("terms", NESTED)
def test_it_answers_for_levels_that_were_never_seen_together(panel, terms, monkeypatch):
    problem = nested_problem(panel, f"y ~ x + {terms}", monkeypatch)
    route, rng = problem.route, np.random.default_rng(0)
    plain = Grouped.of(route)
    theta = rng.uniform(0.3, 0.9, (3, len(route.spec.hypers)))
    Z = [rng.normal(size=(4, (levels + 2) * q)) for levels, q in route.stats.shape]
    Z = tuple(sparse.csr_array(z * (abs(z) > 1)) for z in Z)
    query = Query(np.zeros(4), rng.normal(size=(4, len(route.spec.names))), Z)
    (means, root), (expected, plain_root) = (
        one.at(theta).joint(one.split(query)) for one in (route, plain)
    )
    assert_allclose(means, expected, atol=1e-10)
    assert_allclose(root @ root.mT, plain_root @ plain_root.mT, atol=1e-10)


@pytest.mark.parametrize("points", [1, 3])
@pytest.mark.parametrize("terms", NESTED)
def test_its_draws_whiten_again_and_have_the_right_density(panel, terms, points, monkeypatch):
    route = nested_problem(panel, f"y ~ x + {terms}", monkeypatch).route
    rng = np.random.default_rng(0)
    theta = rng.uniform(0.3, 0.9, (points, len(route.spec.hypers)))
    ours, plain = route.at(theta), Grouped.of(route).at(theta)
    white = rng.normal(size=(3, route.dimension))
    a, effects = ours.colour(white), ours.draw_rest(white)[:, : route.kept_effects]
    assert_allclose(ours.whiten(a), white[:, route.kept_effects :], atol=1e-9)
    assert_allclose(ours.whiten_kept(a, effects), white[:, : route.kept_effects], atol=1e-9)
    assert_allclose(
        abs(plain.whiten_kept(a, effects)), abs(white[:, : route.kept_effects]), atol=1e-9
    )
    assert_allclose(ours.log_root, plain.log_root, atol=1e-9)


@pytest.mark.parametrize("points", [1, 3])
def test_the_thin_routes_draws_follow_the_posterior_and_whiten_again(panel, points, monkeypatch):
    monkeypatch.setattr(routes, "CROSSED_FROM", 0)
    monkeypatch.setattr(thin, "QUICKER_BY", 1e-9)
    route = pf.Model(CASES["thinly crossed"][1], panel).problem.route
    rng, kept = np.random.default_rng(0), route.kept_effects
    theta = rng.uniform(0.3, 0.9, (points, len(route.spec.hypers)))
    ours, plain = route.at(theta), route.dense_at(theta)
    white = rng.normal(size=(3, route.dimension))
    a, effects = ours.colour(white), ours.draw_rest(white)[:, :kept]
    assert_allclose(ours.whiten(a), white[:, kept:], atol=1e-9)
    assert_allclose(ours.whiten_kept(a, effects), white[:, :kept], atol=1e-9)
    lengths = np.linalg.norm(plain.whiten_kept(a, effects), axis=1)
    assert_allclose(lengths, np.linalg.norm(white[:, :kept], axis=1))
    assert_allclose(ours.log_root, plain.log_root, atol=1e-9)


def test_a_tree_beyond_the_limit_on_crossed_effects_is_fitted():
    rng = np.random.default_rng(0)
    pupil = np.arange(60_000) // 2
    rows = {"pupil": pupil, "pair": pupil // 2, "school": pupil // 100}
    sds = {"pupil": 0.7, "pair": 0.5, "school": 0.4}
    y = sum(sds[name] * rng.normal(size=codes[-1] + 1)[codes] for name, codes in rows.items())
    rows["y"] = y + rng.normal(size=len(y))
    model = pf.Model("y ~ (1 | pupil) + (1 | pair) + (1 | school)", rows)
    assert model.problem.route.kept_effects > MAX_RETAINED_EFFECTS

    # In a balanced design, reml gives the estimates of the analysis of variance.
    means = [rows["y"].reshape(-1, n).mean(axis=1).repeat(n) for n in (1, 2, 4, 200, 60_000)]
    freedom = -np.diff([60_000, 30_000, 15_000, 300, 1])
    squares = np.sum(np.diff(means, axis=0) ** 2, axis=1) / freedom
    expected = np.sqrt(np.append(squares[0], np.diff(squares) / [2, 4, 200]))
    hyper = model.fit("reml").hyper
    found = [hyper["sigma"], *(hyper[f"sd(Intercept|{name})"] for name in sds)]
    assert_allclose(found, expected, rtol=1e-4)


def test_a_large_tree_has_a_prior_before_any_rows(panel, monkeypatch):
    monkeypatch.setattr(routes, "CROSSED_FROM", 0)
    priors = {"sigma": 0.6, "sd(Intercept|h)": 0.8, "sd(Intercept|h:g)": 1.5}
    prior = pf.Model("y ~ x + (1 | h/g)", panel, alpha=4.0, priors=priors).prior()
    assert type(prior.posterior.route) is Nested
    assert_allclose(prior.cov, np.eye(2) / 4, atol=1e-12)
    assert_allclose(prior.effects("h")["sd"], 0.8)
