"""Formulas and bases, against formulaic and their definitions; and what bad input is told."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from formulaic import model_matrix
from numpy.testing import assert_allclose
from scipy.interpolate import make_smoothing_spline

import plumbfit as pf


def columns(formula, data):
    model = pf.Model(formula, data, alpha=1, beta=1)
    return pd.DataFrame(model.program.Phi, columns=model.spec.names)


@pytest.mark.parametrize(
    "terms",
    [
        "x*z", "z:x + x + z", "0 + c + x", "c*d", "c:d", "0 + c:d", "x:c", "x*c*d - x:c:d",
        "c/x", "c/d",
        "(x + z + c)**2", "z:c:x + x*z*c", "log(x) + I(z**2) + {x + z}", "I(x > 0.5)*z", "x - 1",
        "`odd name` + log(`odd name`)", "C(k)", "C(c, contr.treatment('b'))", "C(c, contr.sum) * x",
        "C(c, levels=['c', 'b', 'a'])", "center(x) + scale(z)", "poly(x, 3)", "np.exp(x)",
        ".", ". - z",
    ],
)  # fmt: skip
def test_plain_terms_match_formulaic(curve, terms):
    data = curve.assign(d=["u", "v"] * 30, k=[10, 2, 3] * 20, **{"odd name": curve.x + curve.z**2})
    ours, theirs = columns(f"t ~ {terms}", data), model_matrix(f"t ~ {terms}", data).rhs
    assert list(ours) == list(theirs)
    assert_allclose(ours, theirs, atol=1e-12)


def test_bases_match_their_definitions(curve):
    x, z, cov = curve.x.to_numpy(), curve.z.to_numpy(), np.array([[1, 0.5], [0.5, 2]])
    offsets = np.column_stack([x, z])[:, None] - [[0, 0], [1, -1]]
    grid = np.linspace(x.min(), x.max(), 4)
    expected = {
        "powers(x, 3)": [x, x**2, x**3],
        "powers(x, z, degree=2)": [x, z, x * x, x * z, z * z],
        "powers(x, 2) * powers(z, 1)": [x, x * x, z, x * z, x * x * z],
        "gaussian(x, 4)": np.exp(-(((x - grid[:, None]) / (grid[1] - grid[0])) ** 2) / 2),
        "gaussian(x, z, centers=[[0, 0], [1, -1]], cov=[[1, 0.5], [0.5, 2]])": np.exp(
            -np.einsum("nki,ij,nkj->kn", offsets, np.linalg.inv(cov), offsets) / 2
        ),
        "sigmoid(x, centers=[-0.5, 0.5], width=0.1)": 1
        / (1 + np.exp(-(x - [[-0.5], [0.5]]) / 0.1)),
        "fourier(x, 2, period=2*pi)": [np.sin(x), np.cos(x), np.sin(2 * x), np.cos(2 * x)],
        "ridge(x + z)": [x, z],
    }
    for terms, values in expected.items():
        assert_allclose(columns(f"t ~ {terms}", curve).iloc[:, 1:].T, values, atol=1e-12)
        assert_allclose(columns(f"t ~ 0 + {terms}", curve).T, values, atol=1e-12)
    for kind in ("powers", "poly", "gaussian", "sigmoid", "spline", "fourier"):
        assert_allclose(
            pf.basis(kind, x, 5)(x), columns(f"t ~ {kind}(x, 5)", curve).iloc[:, 1:], atol=1e-12
        )


def test_spline_is_the_smoothing_spline(curve):
    """With knots enough, its prior is the penalty ∫ f″², which SciPy solves another way."""
    rows = curve.sort_values("x")
    fit = pf.Model("t ~ spline(x, 80)", rows).fit("reml")

    def gap(log_penalty):
        theirs = make_smoothing_spline(rows.x, rows.t, lam=np.exp(log_penalty))(rows.x)
        return abs(theirs - fit.predict(rows)["mean"]).max()

    assert min(map(gap, np.linspace(-10, -4, 121))) < 0.003


def test_default_spline_grows_to_what_the_data_hold():
    rng = np.random.default_rng(0)
    x = rng.random(1500)
    for cycles in (1, 8, 30):
        truth = np.sin(2 * np.pi * cycles * x)
        fit = pf.Model("y ~ spline(x)", {"x": x, "y": truth + 0.3 * rng.normal(size=1500)}).fit(
            "reml"
        )
        assert np.std(fit.predict({"x": x})["mean"] - truth) < 0.11
        assert len(fit.mean) < 60 + 20 * cycles


@pytest.mark.parametrize(
    "formula", ["y ~ spline(x, by=g)", "y ~ spline(x) + (spline(x) | g)", "y ~ spline(x, z) + C(g)"]
)
def test_smooths_by_group_and_surfaces_recover_the_truth(formula):
    rng = np.random.default_rng(1)
    data = pd.DataFrame(
        {"x": rng.random(900), "z": rng.random(900), "g": rng.integers(4, size=900)}
    )
    truth = data.g + np.sin(5 * data.x) * (3 * data.z if "z" in formula else data.g - 1)
    fit = pf.Model(
        formula, data.assign(y=truth + 0.2 * rng.normal(size=900)), hyper="evidence"
    ).fit("exact")
    predicted = fit.predict(data)
    assert np.std(predicted["mean"] - truth) < 0.06
    assert truth.between(predicted.curve_lower, predicted.curve_upper).mean() > 0.85


FORMULAS = [
    "y ~ x * weight", "y ~ x + I(x**2)", "y ~ powers(x, 4)", "y ~ powers(x, 2) * powers(weight, 2)",
    "y ~ poly(x, 3) + C(h)", "y ~ gaussian(x, weight, k=7)", "y ~ sigmoid(x, 5)", "y ~ spline(x)",
    "y ~ spline(x, weight)", "y ~ ridge(x + weight)", "y ~ x + (x | g)", "y ~ (1 | g/h)",
]  # fmt: skip


@pytest.mark.parametrize("formula", FORMULAS)
def test_defaults_ignore_units_origins_and_row_order(panel, formula):
    rng = np.random.default_rng(len(formula))
    a, c = 10 ** rng.uniform(-5, 5, 2)
    moved = panel.assign(x=a * (panel.x + 300), y=c * (panel.y - 1000)).sample(
        frac=1, random_state=1
    )
    results = []
    for rows in (panel, moved):
        model = pf.Model(formula, rows)
        results.append(
            pf.Model(formula, rows, hyper="prior" if len(model.spec.free) <= 3 else "evidence").fit(
                "exact"
            )
        )
    first, second = results[0].predict(panel), results[1].predict(moved).sort_index()
    assert_allclose((second["mean"] / c + 1000 - first["mean"]) / first.curve_sd, 0, atol=1e-3)
    assert_allclose(second.curve_sd / c, first.curve_sd, rtol=1e-3)
    assert results[1].log_evidence + 90 * np.log(c) == pytest.approx(
        results[0].log_evidence, abs=1e-4
    )


def test_terms_add_up_and_need_only_their_own_columns(curve):
    fit = pf.Model("t ~ spline(x) + z * c", curve).fit("exact")
    parts = [
        fit.predict(curve, terms=term)["mean"]
        for term in ("Intercept", "spline(x)", "z", "c", "z:c")
    ]
    assert_allclose(sum(parts), fit.predict(curve)["mean"], atol=1e-9)
    assert_allclose(
        fit.predict(curve[["z"]], terms="z")["mean"], fit.mean["z"] * curve.z, atol=1e-9
    )


def test_response_scale_and_contrast_match_the_draws(curve):
    fit = pf.Model("log(y) ~ x + z", curve.assign(y=np.exp(curve.t))).fit("exact")
    ours, draws = (
        fit.predict(curve[:3], scale="response"),
        np.exp(fit.draws(curve[:3], kind="observation")),
    )
    assert (abs(ours["mean"] - draws.mean(axis=0)) < 4 * ours.sd / np.sqrt(4000)).all()
    assert_allclose(ours.upper, np.exp(fit.predict(curve[:3]).upper))
    step = fit.contrast({"x": [0.0], "z": [1.0]}, {"x": [0.0], "z": [0.0]}).iloc[0]
    assert_allclose(
        step[["mean", "sd", "lower"]], fit.summary().loc["z", ["mean", "sd", "lower"]], rtol=1e-5
    )
    assert step.prob_above_zero > 0.99


def test_dates_count_days():
    dates = pd.date_range("2020-01-01", periods=6, freq="2D")
    fit = pf.Model("y ~ when", {"when": dates, "y": [0, 2.1, 3.9, 6, 8.1, 9.9]}).fit("ml")
    assert fit.mean["when"] == pytest.approx(1, abs=0.02)
    assert fit.predict({"when": ["2020-01-21"]})["mean"].item() == pytest.approx(20, abs=0.3)
    with pytest.raises(ValueError, match="must hold dates"):
        fit.predict({"when": [5]})


def test_prior_then_updates_equal_one_fit(curve):
    for options in ({"alpha": 2.0, "beta": 25.0}, {}, {"hyper": "evidence"}):
        model = pf.Model("t ~ gaussian(x, 5) + c", curve, **options)
        stepwise = model.prior().update(curve[:25]).update(curve[25:])
        assert_allclose(stepwise.summary(), model.fit("exact").summary(), rtol=1e-3, atol=1e-6)
    before = pf.Model("t ~ x", curve, alpha=2.0, beta=25.0).prior()
    assert_allclose(before.cov, np.eye(2) / 2, atol=1e-12)
    assert_allclose(
        before.update(curve[:1]).cov,
        np.linalg.inv(2 * np.eye(2) + 25 * np.outer(*[[1, curve.x[0]]] * 2)),
    )


def test_print_shows_every_prior(panel):
    text = repr(
        pf.Model("y ~ x + spline(weight) + (x | g)", panel, priors={"x": dist.Normal(1, 2)})
    )
    for line in (
        "Intercept ",
        "Normal(1, 2)",
        "sd(spline(weight))",
        "sd(x|g)",
        "cor(Intercept,x|g)",
        "sigma",
    ):
        assert line in text


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("t ~ xx", {}, "xx"),
        ("t ~ foo(x)", {}, "unknown function 'foo'"),
        ("t ~ I(__import__('os'))", {}, "unknown function"),
        ("t ~ I(x.mean())", {}, "unknown function"),
        ("t ~ I((x).real)", {}, "not allowed"),
        ("t ~ I([x for x in z])", {}, "cannot read"),
        ("t ~ I(9**9**9**9 * x)", {}, "not finite"),
        ("t ~ log(x - x)", {}, r"log\(x - x\) is not finite in rows 0"),
        ("t ~ log(c)", {}, "c must be numeric"),
        ("c ~ x", {}, "c must be numeric"),
        ("t ~ stray", {}, "'12kg' among numbers"),
        ("t ~ infinite", {}, "infinite is not finite in row 7"),
        ("t ~ x/z", {}, r"write I\(x/z\)"),
        ("t ~ x^2", {}, r"write I\(x\*\*2\)"),
        ("t ~ 2*x", {}, r"inside I\(\)"),
        ("t + z ~ x", {}, r"write I\(t \+ z\)"),
        ("t ~ (x", {}, "do not balance"),
        ("t ~ x +", {}, "unexpected end"),
        ("t x", {}, "target ~ terms"),
        ("t ~ 0", {}, "no terms"),
        ("t ~ x * (1 | c)", {}, "can only be added"),
        ("t ~ (1 | c) + (x | c)", {}, "twice"),
        ("t ~ spline(x, by=C(z))", {}, "by= takes a category"),
        ("t ~ (0 + x)", {}, "outside brackets"),
        ("t ~ powers(x)", {}, "degree must be"),
        ("t ~ gaussian(x, 5, widht=1)", {}, "unknown option 'widht'"),
        ("t ~ gaussian(x, 5, width=0)", {}, "width must be positive"),
        ("t ~ gaussian(x, 10**9)", {}, "10,000"),
        ("t ~ gaussian(x, 9000) * gaussian(z, 9000)", {}, "10,000 columns"),
        ("t ~ " + "*".join(f"I(x + {i})" for i in range(40)), {}, "limit"),
        ("t ~ " + "(" * 200 + "x" + ")" * 200, {}, "limit"),
        ("t ~ " + "x + " * 30_000 + "x", {}, "limit"),
        ("t ~ x", {"alpha": 0}, "alpha must be positive"),
        ("t ~ x", {"beta": np.nan}, "beta must be positive"),
        ("t ~ x", {"alpha": dist.Normal(0, 1)}, "alpha takes"),
        ("t ~ x", {"beta": 1, "priors": {"sigma": 1}}, "not both"),
        ("t ~ x", {"priors": {"x": dist.Gamma(1, 1)}}, "Laplace or 'flat'"),
        ("t ~ x", {"priors": {"w": ([0, 0], [[1, 2], [2, 1]])}}, "not positive definite"),
        ("t ~ x + I(2 * x)", {"priors": {"w": "flat"}}, "improper"),
        ("t ~ x", {"weights": "z"}, "'z' must be positive"),
        ("t ~ x", {"se": "x", "beta": 1}, "noise is known"),
        (
            "t ~ (1 | c)",
            {"priors": {"w": "flat", "sd(Intercept|c)": "flat"}, "missing": "no"},
            "missing must",
        ),
        ("t ~ (1 | two)", {"priors": {"w": "flat", "sd(Intercept|two)": "flat"}}, "improper"),
        ("t ~ (x | c)", {}, "use method='nuts'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_its_cause(curve, formula, options, message):
    data = curve.assign(
        stray=[*map(str, curve.x[1:]), "12kg"],
        infinite=curve.x.mask(curve.index == 7, np.inf),
        two=[0, 1] * 30,
    )
    with pytest.raises(ValueError, match=message):
        pf.Model(formula, data, **options).fit("exact")


@pytest.mark.parametrize(
    ("Phi", "t", "message"),
    [
        (np.ones((3, 2)), np.ones(4), "3 rows, but t has shape"),
        (np.ones(3), np.ones(3), "rows and columns"),
        (np.ones((0, 2)), np.ones(0), "rows and columns"),
        ([[1, 2], [np.nan, 3]], [1, 2], "column 0 of Phi is NaN or infinite in row 1"),
        ([[1], [2]], [1, np.inf], "t is not finite in row 1"),
        ([["a"], ["b"]], [1, 2], "must be numeric"),
    ],
)
def test_bad_matrices(Phi, t, message):
    with pytest.raises(ValueError, match=message):
        pf.Model.from_matrix(Phi, t)


def test_priors_reach_the_weight_that_they_name(curve):
    data = curve.assign(**{"a b": curve.x, "ab": curve.z, "w": curve.x, "beta": curve.z})
    pinned = dist.Normal(7, 1e-4)
    for terms, key, name in [
        ("`a b` + ab", "ab", "ab"),
        ("w + beta", "`w`", "w"),
        ("I(z**2)", "I(z**2)", "I(z ** 2)"),
    ]:
        fit = pf.Model(f"t ~ {terms}", data, priors={key: pinned}).fit("exact")
        assert fit.mean.index[abs(fit.mean - 7) < 0.01].tolist() == [name]
        assert fit.summary().index.is_unique
    with pytest.raises(ValueError, match="ambiguous"):
        pf.Model("t ~ w", data, priors={"w": pinned})
    assert "alpha" not in pf.Model("t ~ ard(w + beta)", data).fit("exact").hyper


def test_response_scale_undoes_the_whole_target_or_refuses(curve):
    def predicted(target, **options):
        return pf.Model(f"{target} ~ x", curve).fit("exact").predict(curve, **options)

    assert_allclose(predicted("log(t + 1000)", scale="response"), predicted("t"), atol=0.01)
    halved, whole = (predicted(t, scale="response") for t in ("log((t + 9) / 2)", "log(t + 9)"))
    assert_allclose(halved, whole, atol=1e-6)
    with pytest.raises(ValueError, match="monotone"):
        predicted("abs(t)", scale="response")


@pytest.mark.parametrize(
    "terms", ["spline(x, 12)", "spline(x, 8, by=c)", "z * spline(x, 8) + (1 | c)"]
)
def test_updates_beyond_a_spline_extend_it_in_any_order(curve, terms):
    middle = curve.x.between(0.3, 0.6)
    model = pf.Model(f"t ~ {terms}", curve[middle], hyper="evidence")
    fit, whole = model.fit("exact"), model.prior().update(curve)
    for rows in (curve.x.between(0.6, 0.8), curve.x < 0.3, curve.x > 0.8):
        fit = fit.update(curve[rows])
    assert len(fit.mean) > len(model.spec.names)
    assert_allclose(fit.predict(curve), whole.predict(curve), atol=1e-4)


def test_an_extended_spline_forecasts_like_a_fresh_one():
    data, ahead = pf.datasets.sine(400, noise=0.05), {"x": [0.5, 0.9, 1.0, 1.1]}
    updated = pf.Model("t ~ spline(x)", data[data.x < 0.6]).fit("exact").update(data[data.x >= 0.6])
    ours, fresh = (
        updated.predict(ahead),
        pf.Model("t ~ spline(x)", data).fit("exact").predict(ahead),
    )
    assert (abs(ours["mean"] - fresh["mean"]) < 0.3 * fresh.curve_sd).all()
    assert_allclose(ours.curve_sd, fresh.curve_sd, rtol=0.15)


@pytest.mark.parametrize(
    ("scale", "prior"), [(1, dist.LogUniform(1e-8, 1e8)), (1e-6, dist.Uniform(0, 1e6))]
)
def test_wide_bounded_priors(curve, scale, prior):
    data = curve.assign(t=scale * curve.t)
    fit = pf.Model("t ~ x", data, priors={"sigma": prior}).fit("exact")
    assert fit.hyper["sigma"] == pytest.approx(fit.model.fit("reml").hyper["sigma"], rel=0.03)


def test_infinite_moments_get_a_note(curve):
    flat = {"w": "flat", "sd(Intercept|c)": "flat"}
    assert "no finite sd" in repr(pf.Model("t ~ x + (1 | c)", curve, priors=flat).fit("exact"))
    assert "no finite sd" not in repr(pf.Model("t ~ x + (1 | c)", curve).fit("exact"))


def test_one_precise_row_does_not_narrow_the_default_priors():
    studies = {"y": [0, 10, -12, 25, 8, -20], "se": [0.001, 3, 3, 3, 3, 3], "study": list("abcdef")}
    model = pf.Model("y ~ 1 + (1 | study)", studies, se="se")
    # Integrating over the heterogeneity can only add to the variance that reml's estimate gives.
    assert model.fit("exact").cov.iloc[0, 0] > model.fit("reml").cov.iloc[0, 0]
    with pytest.warns(UserWarning, match="no noise"):
        model.fit("exact").predict({"study": ["a"]})


def test_a_very_diffuse_prior_prints(curve):
    vague = dist.Gamma(0.001, 0.001)
    assert (
        not pf.Model("t ~ x", curve, alpha=vague, beta=vague)
        .prior()
        .summary()
        .isna()
        .any(axis=None)
    )
