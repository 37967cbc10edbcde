"""Every form of the program has one density, which is the oracle's."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy import stats

import plumbfit as pf
from plumbfit.inference.oracle import routes, tree
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.oracle.modes import nearest_mode
from plumbfit.inference.sampler import freezing, packing, sparse
from plumbfit.inference.sampler.sizes import Sizes
from plumbfit.models import crossed, forms, linear, nested

pytestmark = pytest.mark.study

FORMULAS = [
    "y ~ gaussian(x, 7)",
    "y ~ h + spline(x, 6) + fourier(x, 3)",
    "y ~ x + (x | g) + (1 | h)",
    "y ~ (powers(x, 2) + h | g)",
]
NOISES = {
    "y ~ x + (x | g) + (1 | h)": "ar(time | g, 2) + sd(x)",
    "y ~ spline(x, 5) + (1 | h)": "ar(I(time + x / 20) | g)",
    "y ~ x": "unstructured(visit | cell)",
    "y ~ x + (x || g) + (1 | h)": "sd(C(visit))",
}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def random_theta(spec, rng):
    ranges = [(-0.7, 0.7) if hyper.kind == "cor" else (0.3, 0.9) for hyper in spec.hypers]
    return rng.uniform(*np.transpose(ranges))


def exact_density(route, theta):
    """log p(θ) + log p(t | θ) at points of θ, by the oracle."""
    priors = zip(route.spec.hypers, theta.T, strict=True)
    return route.evaluate(theta) + sum(hyper.prior.log_density(x) for hyper, x in priors)


def density(form, packed, theta, **others):
    """Compiled as a whole, as in a fit, which is also far quicker than step by step."""

    def at(data, sites):
        return log_density(form, (packed.layout, data), {}, sites)[0]

    sites = {family.site: theta[np.array(family.hypers)] for family in packed.layout.families}
    return jax.jit(at)(packed.data, sites | others)


def integral(log_f, size):
    """The log of the integral of a Gaussian function, for which Laplace's formula is exact."""
    at = jax.jit(jax.value_and_grad(log_f))
    value, slope = at(np.zeros(size))
    bend = np.array([slope - at(step)[1] for step in np.eye(size)])  # the slope is linear
    log_det = np.linalg.slogdet(bend / (2 * np.pi))[1]
    return float(value + slope @ np.linalg.solve(bend, slope) / 2 - log_det / 2)


def with_times(panel):
    time = panel.groupby("g").cumcount()
    return panel.assign(time=time + time // 4 * 3, visit=time % 3, cell=100 * panel.g + time // 3)


@pytest.mark.parametrize(("formula", "noise"), [*((f, None) for f in FORMULAS), *NOISES.items()])
def test_the_three_forms_have_one_density(panel, formula, noise):
    model = pf.Model(formula, with_times(panel), weights="weight", noise=noise)
    rng = np.random.default_rng(0)
    spec, route, program = model.spec, model.problem.route, model.program
    theta = random_theta(spec, rng)
    packed = packing.pack(route, theta)
    [expected] = exact_density(route, theta[None])
    assert density(forms.collapsed, packed, theta) == pytest.approx(expected, abs=1e-7)

    xi = rng.normal(size=packed.size)
    whitened = density(packed.whitened, packed, theta, xi=xi)
    assert whitened - stats.norm.logpdf(xi).sum() == pytest.approx(expected, abs=1e-7)

    shapes = {f"z({v.name})": s for v, s in zip(spec.varying, model.stats.shape, strict=True)}
    shapes["w"] = len(spec.names)
    zeros, unravel = ravel_pytree({site: np.zeros(shape) for site, shape in shapes.items()})
    named = dict(zip(program.sites, jax.numpy.array(theta), strict=True))
    plain = integral(lambda x: log_density(program, (), {}, named | unravel(x))[0], len(zeros))
    assert plain == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("noise", ["student() + sd(x)", "censored(upper=3)"])
def test_the_latent_noises_have_one_density_in_both_forms_and_the_verifier(panel, noise):
    model = pf.Model("y ~ x + (x | g) + (1 | h)", panel, weights="weight", noise=noise)
    spec, route, program = model.spec, model.problem.route, model.program
    rng, mode = np.random.default_rng(0), nearest_mode(route)
    packed = packing.pack(route, mode.theta, mode.gaussian)
    theta = random_theta(spec, rng) + [2 * (hyper.name == "nu") for hyper in spec.hypers]
    sites = {family.site: theta[np.array(family.hypers)] for family in packed.layout.families}

    def at(xi):
        value, trace = log_density(
            packed.whitened, (packed.layout, packed.data), {}, sites | {"xi": xi}
        )
        return value, trace["weights"]["value"]

    xi = rng.normal(size=packed.size)
    at = jax.jit(at)
    value, drawn = map(np.array, at(xi))
    jacobian = np.linalg.slogdet([at(xi + step)[1] - drawn for step in np.eye(packed.size)])[1]
    a = drawn[packed.places]
    effects = [drawn[packed.largest].reshape(9, 2), drawn[: route.kept_effects, None]]
    roots = [varying.root(theta[None])[0] for varying in spec.varying]
    pairs = list(zip(effects, roots, strict=True))

    residuals = route.residuals(a[None], [own[None] for own in effects])
    expected = spec.noise.log_density(theta[None], route.held, residuals).sum()
    expected += sum(h.prior.log_density(x) for h, x in zip(spec.hypers, theta, strict=True))
    expected += stats.norm.logpdf(a).sum()
    expected += sum(stats.multivariate_normal(cov=L @ L.T).logpdf(own).sum() for own, L in pairs)
    assert value - jacobian == pytest.approx(expected, abs=1e-8)

    point = dict(zip(program.sites, jax.numpy.array(theta), strict=True)) | {"w": spec.written(a)}
    point |= {
        f"z({f})": np.linalg.solve(L, own.T).T for f, (own, L) in zip("gh", pairs, strict=True)
    }
    to_standard = sum(len(own) * np.linalg.slogdet(L)[1] for own, L in pairs)
    plain = jax.jit(lambda point: log_density(program, (), {}, point)[0])(point)
    plain += np.linalg.slogdet(spec.written.matrix)[1]
    assert plain - to_standard == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    ("formula", "noise"),
    [
        ("y ~ h + spline(x, 6)", None),
        ("y ~ x + (x | g) + (1 | h)", "ar(time | g, 2) + sd(x)"),
        ("y ~ x", "unstructured(visit | cell)"),
        ("y ~ x + (x | g)", "student()"),
        ("y ~ x", "censored(upper=3)"),
    ],
)
def test_padding_leaves_the_density_as_it_was(panel, formula, noise):
    route = pf.Model(formula, with_times(panel), noise=noise).problem.route
    mode = None if route.gaussian else nearest_mode(route)
    theta = mode.theta if mode else random_theta(route.spec, np.random.default_rng(0))
    own = Sizes.of(route)
    lengths = {name: x + 3 for name, x in vars(own).items() if name != "lags" and x}
    room = Sizes(**lengths | {"unreached": 2 * (not noise), "unseen": own.unseen + 2})

    def at_zero(room):
        packed = packing.pack(route, theta, mode and mode.gaussian, room)
        value = density(packed.whitened, packed, theta, xi=np.zeros(packed.size))
        return packed.size, float(value) - packed.size * stats.norm.logpdf(0)

    (size, value), (padded_size, padded) = at_zero(None), at_zero(room)
    assert padded_size > size and padded == pytest.approx(value, abs=1e-8)


@pytest.mark.parametrize(("head", "summed"), [(0, False), (0, True), (48, False)])
@pytest.mark.parametrize(
    "groups", ["(1 | g) + (1 | h)", "(x | g) + (x | h)", "(1 | g) + (1 | h) + (1 | top)"]
)
def test_the_crossed_form_has_that_density_too(panel, groups, head, summed, monkeypatch):
    """Its map from ξ is frozen at one θ, so it is tried there and at another."""
    monkeypatch.setattr(routes, "CROSSED_FROM", 0)
    monkeypatch.setattr(sparse, "HEAD_EFFECTS", head)
    monkeypatch.setattr(sparse, "_is_quicker_summed", lambda *_: summed)
    rows = panel.assign(top=panel.h % 2)
    route = pf.Model(f"y ~ spline(x, 5) + {groups}", rows, weights="weight").problem.route
    rng = np.random.default_rng(2)
    frozen_at, elsewhere = random_theta(route.spec, rng), random_theta(route.spec, rng)
    packed = packing.pack(route, frozen_at)
    assert packed.whitened is crossed.crossed
    assert len(packed.data.sums.frozen.tails) == (len(route.kept) if head == 0 else 0)
    for theta in (frozen_at, elsewhere):
        found = integral(
            lambda xi, t=theta: density(crossed.crossed, packed, t, xi=xi), packed.size
        )
        assert found == pytest.approx(exact_density(route, theta[None])[0], abs=1e-7)


def test_the_crossed_map_still_whitens_when_a_correlation_moves(monkeypatch):
    """Each level has many rows, so that its effects must stay put as their prior's root turns."""
    monkeypatch.setattr(routes, "CROSSED_FROM", 0)
    monkeypatch.setattr(sparse, "HEAD_EFFECTS", 0)
    rng = np.random.default_rng(0)
    g, h, x = rng.integers(40, size=3000), rng.integers(8, size=3000), rng.normal(size=3000)
    y = x * rng.normal(size=8)[h] + rng.normal(size=3000)
    route = pf.Model("y ~ 0 + (1 | g) + (x | h)", {"y": y, "x": x, "g": g, "h": h}).problem.route
    is_cor = np.array([hyper.kind == "cor" for hyper in route.spec.hypers])
    theta = np.where(is_cor, 0.6, 1.0)
    packed, moved = packing.pack(route, theta), np.where(is_cor, -0.6, theta)
    slope = jax.jit(jax.grad(lambda xi: density(crossed.crossed, packed, moved, xi=xi)))
    assert abs(slope(np.zeros(packed.size))).max() < 1


@pytest.mark.parametrize("name", ["patterns", "nodes", "levels", "wide"])
def test_short_cuts_keep_the_density_and_its_slope(name, short_cuts):
    route = short_cuts[name].problem.route
    d, step = len(route.spec.hypers), 1e-5
    theta = np.random.default_rng(4).uniform(0.3, 0.9, d)
    packed = packing.pack(route, theta)
    collapsed = jax.value_and_grad(lambda theta: density(forms.collapsed, packed, theta))
    value, slope = jax.jit(collapsed)(theta)
    assert value == pytest.approx(exact_density(route, theta[None])[0], abs=1e-7)
    up, down = (exact_density(route, theta + side * step * np.eye(d)) for side in (1, -1))
    assert_allclose(slope, (up - down) / (2 * step), rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("size", [3, 9, 20])
def test_each_way_to_colour_has_choleskys_value_and_slope(size):
    rng = np.random.default_rng(size)
    A, pull, xi, loadings = rng.normal(size=(size, size)), *rng.normal(size=(3, size))

    def plain(precision, pull, xi):
        inverse = jax.numpy.linalg.inv(jax.numpy.linalg.cholesky(precision))
        return (inverse @ pull + xi) @ inverse, jax.numpy.linalg.slogdet(precision)[1]

    def with_slope(colour):
        def total(A, pull, xi):
            u, log_det = colour(A @ A.T + np.eye(size), pull, xi)
            return u @ loadings + 0.7 * log_det

        return ravel_pytree(jax.jit(jax.value_and_grad(total, (0, 1, 2)))(A, pull, xi))[0]

    with jax.enable_x64(True):
        assert_allclose(with_slope(linear.colour), with_slope(plain), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    "terms", ["(1 | h/g)", "(x | h/g)", "(x | top) + (1 | top:h) + (x | top:h:g)"]
)
@pytest.mark.parametrize("summed_room", [0, np.inf], ids=["by rows", "summed"])
def test_the_nested_forms_have_the_oracles_density(panel, terms, summed_room, monkeypatch):
    monkeypatch.setattr(tree, "SUMMED_ROOM", summed_room)
    monkeypatch.setattr(routes, "QUICKER_BY", 0)
    rows = panel.assign(top=panel.h % 2)
    route = pf.Model(f"y ~ x + {terms}", rows, weights="weight").problem.route
    theta = random_theta(route.spec, np.random.default_rng(0))
    room = Sizes(columns=route.size + 3, units=70, cells=80, rows=60, rank=5)
    packed = packing.pack(route, theta, room=room)
    assert packed.collapsed is nested.collapsed_nested
    expected = exact_density(route, theta[None])[0]
    assert density(packed.collapsed, packed, theta) == pytest.approx(expected, abs=1e-7)
    xi = np.random.default_rng(1).normal(size=packed.size)
    found = density(packed.whitened, packed, theta, xi=xi) - stats.norm.logpdf(xi).sum()
    assert found == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(
    "formula", ["y ~ spline(x, 6) + spline(weight, 5)", "y ~ spline(x, 5) + (x | g) + (1 | h)"]
)
def test_a_frozen_map_is_exact_at_the_peak_and_keeps_the_density(panel, formula, monkeypatch):
    monkeypatch.setattr(freezing, "_is_dear", lambda route: True)
    monkeypatch.setattr(freezing, "MOST_ERROR", np.inf)
    oracle = Oracle.of(pf.Model(formula, panel).problem.route, 100)
    route, frozen = oracle.route, freezing.frozen_for(oracle)
    packed = packing.pack(route, oracle.theta, frozen=frozen)
    assert len(frozen.turns) >= 1

    def at(theta):
        return lambda xi: density(packed.whitened, packed, theta, xi=xi)

    theta = random_theta(route.spec, np.random.default_rng(0))
    [expected] = exact_density(route, theta[None])
    assert integral(at(theta), packed.size) == pytest.approx(expected, abs=1e-6)
    xi = np.random.default_rng(1).standard_normal(packed.size)
    assert_allclose(jax.grad(at(oracle.theta))(xi), -xi, atol=1e-6)


@pytest.mark.parametrize("q", [1, 2, 3, 4])
def test_each_level_is_decorrelated_as_by_a_dense_factor(q):
    rng = np.random.default_rng(q)
    R, B, root = rng.normal(size=(q, q, 5)), rng.normal(size=(q, 2, 5)), rng.normal(size=(q, q))
    scales = SimpleNamespace(Lambda=root, sigma=0.5)
    white, log_K = forms.decorrelate(R, np.arange(5.0), scales, B)
    A = R.transpose(2, 0, 1) @ root / 0.5
    K = np.eye(q) + A @ A.mT
    expected = np.linalg.solve(np.linalg.cholesky(K), B.transpose(2, 0, 1))
    assert_allclose(white, expected.transpose(2, 1, 0).reshape(2, -1), atol=1e-12)
    assert log_K == pytest.approx(np.arange(5) @ np.linalg.slogdet(K)[1])
