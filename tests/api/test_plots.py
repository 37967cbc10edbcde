"""What the plots draw, read back from their artists."""

from dataclasses import replace
from io import BytesIO

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy import stats

import plumbfit as pf
from plumbfit import plots
from plumbfit.analysis.calibration import Calibration
from plumbfit.plots.canvas import MOST_POINTS, ORANGE

SINE = pf.datasets.sine(40)


def labelled(ax, start):
    [artist] = [a for a in ax.get_children() if str(a.get_label()).strip().startswith(start)]
    return artist


def band(artist):
    """x, and the lower and upper edges."""
    edges = pd.DataFrame(artist.get_paths()[0].vertices).groupby(0)[1]
    return edges.min().index.to_numpy(), edges.min().to_numpy(), edges.max().to_numpy()


def without_rows(fit):
    problem = replace(fit.model.problem, source=None)
    return pf.Fit(pf.Model.of(problem), replace(fit.result, problem=problem))


def independent(fit):
    return {name: x.to_numpy() for name, x in fit.idata.posterior.items()}


@pytest.fixture(scope="module")
def fixed():
    return pf.Model("t ~ powers(x, 3)", SINE, alpha=0.005, beta=11.1).fit("exact")


@pytest.fixture(scope="module")
def learnt():
    return pf.Model("t ~ gaussian(x, 6)", SINE).fit("exact")


@pytest.fixture(scope="module")
def panel():
    return pf.Model("log(invest) ~ year + (1 | firm)", pf.datasets.grunfeld()).fit("reml")


@pytest.fixture(scope="module")
def several():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.random(200), "b": 2000 + rng.random(200), "g": [*"uv"] * 100})
    data["y"] = np.sin(5 * data.a) + 3 * data.b + (data.g == "v") + rng.normal(0, 0.1, 200)
    return pf.Model("y ~ spline(a, 8) + b + g", data).fit("reml"), data


def test_the_curve_is_what_predict_and_draws_give(learnt):
    [ax] = learnt.plot(prob=0.8, limits=(-0.2, 1.2), curves=3, points=50).axes
    x, *outer = band(labelled(ax, "80% for a new observation"))
    table, draws = learnt.predict({"x": x}, prob=0.8), learnt.draws({"x": x})
    np.testing.assert_allclose(x, np.linspace(-0.2, 1.2, 50))
    np.testing.assert_allclose(outer, table[["lower", "upper"]].T)
    inner = band(labelled(ax, "80% for the curve"))[1:]
    np.testing.assert_allclose(inner, table[["curve_lower", "curve_upper"]].T)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), table["mean"])
    np.testing.assert_allclose(labelled(ax, "data").get_offsets(), SINE)
    assert [abs(draws - c.get_ydata()).max(axis=1).min() < 1e-9 for c in ax.lines[1:]] == [True] * 3


def test_groups_get_a_line_each_and_a_band_for_a_new_one(panel):
    [ax] = panel.plot(scale="response").axes
    year, *edges = band(labelled(ax, "95% for a new observation in a new group"))
    with pytest.warns(UserWarning, match="new level"):
        table = panel.predict({"year": year, "firm": ["new"] * len(year)}, scale="response")
    np.testing.assert_allclose(edges, table[["lower", "upper"]].T)
    assert (len(ax.lines), ax.get_ylabel()) == (1 + 11, "invest")

    [ax], rows = panel.plot(at={"firm": "IBM"}).axes, pf.datasets.grunfeld().query("firm == 'IBM'")
    np.testing.assert_allclose(labelled(ax, "data").get_offsets()[:, 1], np.log(rows.invest))
    ends = panel.predict(rows)["mean"].iloc[[0, -1]]
    np.testing.assert_allclose(ax.lines[0].get_ydata()[[0, -1]], ends)


def test_other_predictors_are_held_and_the_rows_moved_with_them(several):
    fit, data = several
    [ax] = fit.plot(x="a", at={"b": 2000.25, "g": "v"}).axes
    a, y = labelled(ax, "data, adjusted").get_offsets().T
    rows = data[data.g == "v"]
    np.testing.assert_allclose(a, rows.a)
    np.testing.assert_allclose(y, rows.y + fit.mean["b"] * (2000.25 - rows.b))
    u, v = fit.plot(x="b").axes[0].lines
    np.testing.assert_allclose(v.get_ydata() - u.get_ydata(), fit.mean["g[T.v]"])


def test_terms_are_adjusted_means(several):
    fit, data = several
    smooth, line, category = fit.plot().axes
    a, drawn = smooth.lines[0].get_data()
    each = [fit.predict({"a": a, "b": data.b.mean(), "g": g})["mean"] for g in "uv"]
    np.testing.assert_allclose(drawn, np.mean(each, axis=0))
    b, *edges = band(line.collections[0])
    np.testing.assert_allclose(edges, fit.means("b", at={"b": b})[["lower", "upper"]].T)
    assert (b[0], b[-1]) == (data.b.min(), data.b.max())
    assert np.diff(category.lines[0].get_ydata()) == pytest.approx(fit.mean["g[T.v]"])


def test_no_plot_of_an_interaction_depends_on_the_reference_level(curve):
    data = curve.assign(visit=np.arange(60) % 4)

    def heights(arm, **options):
        figure = pf.Model(f"t ~ x + {arm} * C(visit)", data).fit("reml").plot(**options)
        return np.concatenate([line.get_ydata() for ax in figure.axes for line in ax.lines])

    for options in {}, {"x": "visit", "by": "c"}, {"x": "x", "curves": 0}, {"kind": "slopes"}:
        other = heights("C(c, contr.treatment('c'))", **options)
        np.testing.assert_allclose(other, heights("c", **options), atol=1e-7)
    means = pf.Model("t ~ x + c * C(visit)", data).fit("reml").means("c", by="visit")
    np.testing.assert_allclose(heights("c", kind="means"), means["mean"])


def test_each_subject_has_its_rows_and_its_curve(panel):
    [ax] = panel.plot("subjects", only="IBM").axes
    rows = pf.datasets.grunfeld().query("firm == 'IBM'")
    np.testing.assert_allclose(labelled(ax, "data").get_offsets()[:, 1], np.log(rows.invest))
    for line, groups in zip(ax.lines, (True, False), strict=True):
        table = panel.predict({"year": line.get_xdata(), "firm": "IBM"}, groups=groups)
        np.testing.assert_allclose(line.get_ydata(), table["mean"])
    assert len(panel.plot("subjects").axes) == 11


def test_a_forecast_has_the_band_of_predict():
    data = pf.datasets.grunfeld()
    fit = pf.Model("invest ~ year + (1 | firm)", data, noise="ar(year | firm)").fit("reml")
    new = pd.DataFrame({"firm": "IBM", "year": [1955, 1956, 1957]})
    [by_horizon] = [ax for ax in fit.plot(horizon=3).axes if ax.get_title() == "IBM"]
    for ax in by_horizon, fit.plot(new=new).axes[0]:
        years, *edges = band(labelled(ax, "95% for a new observation"))
        np.testing.assert_allclose(years, new.year)
        np.testing.assert_allclose(edges, fit.predict(new)[["lower", "upper"]].T)


def test_many_predictors_are_ranked_on_one_scale_without_the_pruned():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(100, 20)) * 2.0 ** np.arange(20)).add_prefix("x")
    data["y"] = data.x3 / 8 - 3 * data.x15 / 2**15 + rng.normal(0, 0.3, 100)
    fit = pf.Model("y ~ ard(.)", data, hyper="evidence").fit("exact")
    [ax] = fit.plot().axes
    names = [text.get_text() for text in ax.get_yticklabels()]
    assert names[:2] == ["x15", "x3"] and {*names} == {*fit.mean[1:].loc[lambda w: w != 0].index}
    expected = (fit.mean * data.std())[names]
    np.testing.assert_allclose(ax.lines[1].get_xdata(), expected, atol=0.005)
    printed = repr(fit)
    assert "(20 scales of ard are in summary())" in printed and "sd(x3)" not in printed


def test_a_validation_draws_each_held_out_row(curve):
    model = pf.Model("t ~ x", curve.assign(day=range(60)))
    for plan, along in ({}, "mean"), ({"forward": "day", "horizon": 5}, "time"):
        found = model.validate(3, **plan)
        drawn = labelled(found.plot().axes[0], "held out").get_offsets()
        np.testing.assert_allclose(drawn, found.predictions[[along, "observed"]][found.covered])


def test_dates_stay_dates():
    data = pf.datasets.mauna_loa()[:200]
    fit = pf.Model("co2 ~ date + fourier(date, 1, period=365.25)", data).fit("reml")
    dates, mean = fit.plot(limits=("1960-01-01", "1970-01-01")).axes[0].lines[0].get_data()
    assert pd.Timestamp(dates[-1]) == pd.Timestamp("1970-01-01")
    np.testing.assert_allclose(mean, fit.predict({"date": dates})["mean"])
    season = fit.plot("terms").axes[1].lines[0].get_xdata()
    assert pd.Timedelta(np.ptp(season)).days == 730
    assert "fourier(date, 1, period=365.25)[cos 1]" in repr(fit)


def test_a_fit_without_rows_remembers_its_range(fixed, panel):
    for fit in (without_rows(fixed), fixed.model.prior()):
        [ax] = fit.plot().axes
        x, low, _ = band(labelled(ax, "95% for the curve"))
        assert (x[0], x[-1], len(ax.collections)) == (SINE.x.min(), SINE.x.max(), 2)
        np.testing.assert_allclose(low, fit.predict({"x": x})["curve_lower"])
    assert len(labelled(fit.plot(data=SINE[:3]).axes[0], "data").get_offsets()) == 3
    years = without_rows(panel).plot().axes[0].lines[0].get_xdata()
    assert years[[0, -1]] == pytest.approx([1935, 1954], abs=0.6)


def test_a_matrix_model_is_drawn_at_its_rows():
    Phi = np.vander(SINE.x, 4)
    fit = pf.Model.from_matrix(Phi, SINE.t, alpha=0.01, beta=10).fit("exact")
    mean = fit.plot(x=SINE.x).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(mean, (Phi @ fit.mean.to_numpy())[np.argsort(SINE.x)])
    np.testing.assert_allclose(fit.plot().axes[0].lines[1].get_xdata(), fit.mean)


def test_large_data_are_thinned_but_keep_their_range():
    data = pf.datasets.sine(200_000)
    [ax] = pf.Model("t ~ powers(x, 3)", data).fit("reml").plot().axes
    x = labelled(ax, "data (3,000 of 200,000 rows)").get_offsets()[:, 0]
    assert len(x) == MOST_POINTS and stats.kstest(np.asarray(x), "uniform").pvalue > 0.001
    assert ax.lines[0].get_xdata()[-1] == data.x.max()


def test_forests_hold_the_tables(fixed, panel):
    ranked = panel.effects("firm").sort_values("mean", ascending=False)
    for figure, table in (
        (fixed.plot("weights"), fixed.summary()[1:4]),
        (panel.plot("effects"), ranked),
    ):
        ax = figure.axes[0]
        ends = np.array(ax.collections[0].get_segments())[..., 0]
        np.testing.assert_allclose(ends, table[["lower", "upper"]])
        assert [text.get_text() for text in ax.get_yticklabels()] == list(table.index)


@pytest.mark.parametrize(
    ("formula", "shown"),
    [
        ("t ~ spline(x, 5) + `spline(z)[1]`", ["spline(z)[1]"]),
        ("t ~ spline(x, 5)", [f"spline(x, 5)[{j}]" for j in range(1, 19)]),
        ("t ~ 1", ["Intercept"]),
    ],
)
def test_splines_and_the_intercept_are_left_out_unless_alone(formula, shown):
    data = SINE.assign(**{"spline(z)[1]": np.arange(40) % 3})
    ax = pf.Model(formula, data).fit("reml").plot("weights").axes[0]
    assert [text.get_text() for text in ax.get_yticklabels()] == shown


def test_the_exact_marginal_ignores_the_draws(fixed):
    shifted = {"w": independent(fixed)["w"] + 0.2}
    [ax] = fixed.plot("marginals", only="Intercept", draws=shifted).axes
    x, density = ax.lines[0].get_data()
    exact = stats.norm(fixed.mean.iloc[0], fixed.cov.iloc[0, 0] ** 0.5)
    np.testing.assert_allclose(density, exact.pdf(x), rtol=0.01)
    heights, edges, _ = ax.patches[0].get_data()
    centre = np.average(edges[1:] + edges[:-1], weights=heights) / 2
    assert centre == pytest.approx(exact.mean() + 0.2, abs=0.02)


def enclosed(ax, points):
    paths = ax.collections[-1].get_paths()
    return [path.contains_points(points).mean() for path in paths]


def test_contours_enclose_their_shares(fixed, learnt):
    ridge = ["powers(x, 3)[2]", "powers(x, 3)[3]"]
    [ax] = fixed.plot(
        "pairs", only=ridge, draws={"b": independent(fixed)["w"]}, names={"w": "b"}
    ).axes
    normal = stats.multivariate_normal(fixed.mean[ridge], fixed.cov.loc[ridge, ridge], seed=0)
    assert enclosed(ax, normal.rvs(20_000)) == pytest.approx([0.99, 0.9, 0.5], abs=0.015)

    draws = independent(learnt)
    [ax] = learnt.plot("hyper").axes
    names = [label.removeprefix("log₁₀ ") for label in (ax.get_xlabel(), ax.get_ylabel())]
    points = np.log10([draws[name].ravel() for name in names]).T
    assert enclosed(ax, points) == pytest.approx([0.99, 0.9, 0.5], abs=0.025)


def test_ecdf_bands_allow_for_autocorrelation_and_catch_a_shift(fixed):
    def flagged(fit, draws, only=None):
        axes = fit.plot("ecdf", draws=draws, only=only).axes
        return [ax.lines[0].get_color() == ORANGE for ax in axes]

    sticky = np.repeat(independent(fixed)["w"], 20, axis=1)
    alarms = [flagged(fixed, {"w": w}, "Intercept") for w in np.split(sticky, 10, axis=1)]
    assert np.sum(alarms) <= 2
    w = independent(fixed)["w"] + [0.3 * fixed.cov.iloc[0, 0] ** 0.5, 0, 0, 0]
    assert flagged(fixed, {"w": w}) == [True, False, False, False]


def test_the_evidence_peaks_where_empirical_bayes_does(fixed):
    best = pf.Model("t ~ powers(x, 3)", SINE, alpha="evidence", beta="evidence").fit("exact")
    ax = fixed.plot("evidence").axes[0]
    star = labelled(ax, f"maximum, {best.log_evidence:.2f}").get_xydata()[0]
    np.testing.assert_allclose(10**star, [best.hyper["alpha"], best.hyper["beta"]], rtol=1e-3)
    np.testing.assert_allclose(10 ** labelled(ax, "this fit").get_xydata()[0], [0.005, 11.1])
    alpha, beta = 10 ** ax.collections[0].get_paths()[-1].vertices[0]
    edge = pf.Model("t ~ powers(x, 3)", SINE, alpha=alpha, beta=beta).fit("exact")
    assert best.log_evidence - edge.log_evidence == pytest.approx(0.5, abs=0.02)


def test_the_check_draws_its_residuals(fixed):
    check = fixed.check()
    against_fit, in_order, pit, predictive = check.figure.axes
    np.testing.assert_allclose(against_fit.collections[0].get_offsets()[:, 1], check.residuals)
    np.testing.assert_allclose(in_order.collections[0].get_offsets()[:, 0], range(40))
    assert pit.lines and len(predictive.lines) == 21


def test_a_check_of_a_shifted_target_is_in_its_units():
    fit = pf.Model("t ~ x", SINE.assign(t=SINE.t + 100)).fit("reml")
    fitted = fit.plot("check").axes[0].collections[0].get_offsets()[:, 0]
    np.testing.assert_allclose(fitted, fit.predict(SINE)["mean"], atol=0.3)


def test_traces_hold_the_chains(fixed):
    posterior = replace(fixed.posterior, sampled=fixed.posterior.chains)
    fit = pf.Fit(fixed.model, replace(fixed.result, posterior=posterior))
    [ax] = fit.plot("trace", only="Intercept").axes
    np.testing.assert_allclose([c.get_ydata() for c in ax.lines], independent(fixed)["w"][..., 0])
    assert len({line.get_color() for line in ax.lines}) == 4


def test_ranks_put_the_worst_first():
    even = np.arange(1000) % 100
    figure = plots.ranks(Calibration({"even": even, "low": even // 2}, 99))
    counts = [ax.patches[1].get_data().values.tolist() for ax in figure.axes]
    assert counts == [[100] * 10 + [0] * 10, [50] * 20]
    assert "fail" in figure.get_suptitle()


def test_likelihood_rises_with_order_while_the_evidence_peaks():
    figure = plots.orders(SINE, "x", "t", range(10), alpha=0.005, beta=11.1)
    table = figure.table
    assert (np.diff(table.log_likelihood) > 0).all()
    assert 3 <= table.log_evidence.idxmax() < 9 and table.elpd.idxmax() >= 3
    for ax, name in zip(figure.axes, table, strict=False):
        np.testing.assert_allclose(ax.lines[0].get_ydata(), table[name])


def test_labels_stay_text_and_nothing_global_changes():
    name, levels = r"$\oops$", [r"_$\bad$", "$x^$"]
    data = SINE.rename(columns={"x": name}).assign(g=levels * 20, h=np.repeat(levels, 20))
    fit = pf.Model(f"t ~ `{name}` * g + (1 | h)", data, hyper="evidence").fit("exact")
    before = dict(matplotlib.rcParams.copy().items())
    for kind in ("curve", "terms", "means", "slopes", "subjects", "weights", "effects"):
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            fit.plot(kind).savefig(image := BytesIO(), format="svg")
        assert r"_$\bad$" in image.getvalue().decode()
    assert fit.plot()._repr_png_().startswith(b"\x89PNG")
    assert dict(matplotlib.rcParams.copy().items()) == before and not pyplot.get_fignums()


def test_a_callers_axes_are_used(fixed):
    left, right = (figure := Figure()).subplots(1, 2)
    assert fixed.plot(ax=right, curves=0, legend=False) is figure
    assert (len(left.lines), len(right.lines), right.get_legend()) == (0, 1, None)


@pytest.mark.parametrize(
    ("kind", "options", "advice"),
    [
        ("spiral", {}, "use one of curve, terms"),
        ("curve", {"colour": "red"}, "use x, by"),
        ("curve", {"x": "z"}, "there are x"),
        ("curve", {"limits": 3}, "low, high"),
        ("effects", {}, "kind='weights'"),
        ("subjects", {}, "no group terms"),
        ("forecast", {}, "new=, or how far ahead"),
        ("marginals", {}, "pass draws="),
        ("hyper", {}, "kind='evidence'"),
        ("trace", {}, "method='nuts'"),
        ("check", {}, "data="),
        ("weights", {"only": "z"}, "there are Intercept"),
    ],
)
def test_a_refusal_says_what_to_use(fixed, kind, options, advice):
    with pytest.raises(ValueError, match=advice):
        without_rows(fixed).plot(kind, **options)
