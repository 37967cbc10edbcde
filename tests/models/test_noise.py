"""Gaussian noise that is unequal or correlated, against the rows' dense covariance."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import plumbfit as pf
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.oracle.objective import Objective

VISITS = {"sigma[0]": 0.5, "sigma[1]": 0.9, "sigma[2]": 1.4}
VISITS |= {"cor(0,1|cell)": 0.6, "cor(0,2|cell)": -0.2, "cor(1,2|cell)": 0.3}
CASES = {
    "ar(time | id)": {"rho": -0.6},
    "ar(when | id)": {"rho": 0.7},
    "ar(time | id, 2)": {"ar[1]": 1.1, "ar[2]": -0.4},
    "ar(time | id, 3) + sd(x)": {"ar[1]": 0.5, "ar[2]": 0.3, "ar[3]": -0.2, "log_sd(x)": 0.3},
    "sd(arm)": {"log_sd(arm[T.b])": 0.8},
    "sd(x + arm)": {"log_sd(x)": -0.4, "log_sd(arm[T.b])": 0.5},
    "unstructured(visit | cell)": VISITS,
}
GROUPS = ["", " + (x || id)", " + (x || id) + (1 | h)", " + (1 | h)"]
SDS = {"sd(Intercept|id)": 0.8, "sd(x|id)": 0.3, "sd(Intercept|h)": 0.6}


def table(times):
    """Eight series at some of these times, shuffled. Each three steps make a cell of visits."""
    rng = np.random.default_rng(len(times))
    data = pd.DataFrame([(i, t) for i in range(8) for t in times], columns=["id", "time"])
    data = data.sample(frac=0.8, random_state=0, ignore_index=True)
    n = len(data)
    data = data.assign(
        x=rng.normal(size=n), h=rng.integers(3, size=n), arm=rng.choice(["a", "b"], n)
    )
    data = data.assign(when=data.time + rng.uniform(0, 0.7, n), weight=rng.uniform(0.5, 2, n))
    data = data.assign(visit=data.time % 3, cell=data.id * 100 + data.time // 3)
    return data.assign(y=data.x + rng.normal(size=n))


FITTED, LATER = table(range(18)), table([18, 19, 23])


def select_unfitted_rows(times):
    """Return the rows of `table(times)` whose series and time are not in FITTED."""
    rows = table(times)
    return rows[~(100 * rows.id + rows.time).isin(100 * FITTED.id + FITTED.time)]


# Backcasts, gaps and forecasts; under `unstructured`, missed visits and new subjects.
UNFITTED = select_unfitted_rows([-4, -1, *range(19), 20])


def autocorrelations(coefficients, lags):
    """By the stationary covariance of the state, which owes nothing to partial autocorrelations."""
    p = len(coefficients)
    step = np.vstack([coefficients, np.eye(p - 1, p)])
    state = linalg.solve_discrete_lyapunov(step, np.diag(np.eye(p)[0]))
    values = [(np.linalg.matrix_power(step, h) @ state)[0, 0] for h in range(lags.max() + 1)]
    return np.array(values)[lags] / values[0]


def covariances(rows, noise, groups, hyper):
    """Those of the curve and of the noise, under the prior alpha = 1/4."""

    def same(name):
        return np.equal.outer(*[rows[name].to_numpy()] * 2)

    def gaps(name):
        return abs(np.subtract.outer(*[rows[name].to_numpy()] * 2))

    xx = np.outer(rows.x, rows.x)
    curve = 4 * (1 + xx) + ("id" in groups) * same("id") * (0.64 + 0.09 * xx)
    curve += ("h" in groups) * same("h") * 0.36
    log_sd = hyper.get("log_sd(x)", 0) * rows.x + hyper.get("log_sd(arm[T.b])", 0) * (
        rows.arm == "b"
    )
    sd, cor = hyper.get("sigma", 1) * np.exp(log_sd) / np.sqrt(rows.weight), np.eye(len(rows))
    if "when" in noise:
        step = FITTED.sort_values("when").groupby("id").when.diff().median()
        cor = same("id") * hyper["rho"] ** (gaps("when") / step)
    elif "ar(" in noise:
        coefficients = [x for name, x in hyper.items() if name.startswith(("rho", "ar["))]
        cor = same("id") * autocorrelations(coefficients, gaps("time"))
    elif "visit" in noise:
        sd *= np.array([hyper[f"sigma[{v}]"] for v in rows.visit])
        visits = np.eye(3)
        for i, j in (0, 1), (0, 2), (1, 2):
            visits[i, j] = visits[j, i] = hyper[f"cor({i},{j}|cell)"]
        cor = same("cell") * visits[np.ix_(rows.visit, rows.visit)]
    return curve, cor * np.outer(sd, sd)


def fitted(noise, groups, rows=FITTED):
    priors = dict(CASES[noise])
    priors |= {} if "visit" in noise else {"sigma": 0.7}
    priors |= {name: sd for name, sd in SDS.items() if f"| {name.split('|')[1]}" in groups}
    model = pf.Model(
        f"y ~ x{groups}", rows, alpha=0.25, priors=priors, weights="weight", noise=noise
    )
    return model.fit("exact")


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("noise", CASES)
def test_evidence_predictions_and_scores(noise, groups, tmp_path):
    fit, n = fitted(noise, groups), len(FITTED)
    curve, errors = covariances(pd.concat([FITTED, LATER]), noise, groups, fit.hyper)
    K, y = curve + errors, FITTED.y.to_numpy()
    evidence = stats.multivariate_normal(cov=K[:n, :n]).logpdf(y)
    assert fit.log_evidence == pytest.approx(evidence, abs=1e-8)

    inverse = np.linalg.inv(K[:n, :n])
    mean, cov = K[n:, :n] @ inverse @ y, K[n:, n:] - K[n:, :n] @ inverse @ K[:n, n:]
    fit.save(tmp_path / "fit.nc")
    for predicted in (fit.predict(LATER), pf.load(tmp_path / "fit.nc").predict(LATER)):
        assert_allclose(predicted["mean"], mean, atol=1e-7)
        assert_allclose(predicted.sd**2, np.diag(cov), rtol=1e-7)
        assert_allclose(predicted.get("curve", mean), curve[n:, :n] @ inverse @ y, atol=1e-7)

    draws = fit.draws(LATER, kind="observation")
    variances = np.diag(cov)
    assert (abs(draws.mean(axis=0) - mean) < 5 * np.sqrt(variances / 4000)).all()
    mcse = np.sqrt((np.outer(variances, variances) + cov**2) / 4000)
    assert (abs(np.cov(draws.T) - cov) < 5 * mcse).all()

    precision = np.diag(inverse)
    loo = stats.norm.logpdf(inverse @ y / precision, scale=precision**-0.5)
    assert_allclose(fit.loo().elpd_i, loo, atol=1e-8)
    others = (FITTED.id != 0).to_numpy()
    rest = stats.multivariate_normal(cov=K[:n, :n][np.ix_(others, others)]).logpdf(y[others])
    by_series = fit.loo(group="id", data=FITTED).elpd_i.sel(id="0")
    assert by_series == pytest.approx(evidence - rest, abs=1e-8)


def condition_densely(new, noise, groups, hyper):
    """Return the mean and covariance of the rows `new`, given FITTED."""
    n = len(FITTED)
    K = np.add(*covariances(pd.concat([FITTED, new]), noise, groups, hyper))
    gain = np.linalg.solve(K[:n, :n], K[:n, n:]).T
    return gain @ FITTED.y, K[n:, n:] - gain @ K[:n, n:]


def assert_moments_match(fit, new, mean, cov):
    """Compare `predict` exactly, and joint draws within 5 Monte Carlo standard errors."""
    predicted, variances = fit.predict(new), np.diag(cov)
    assert_allclose(predicted["mean"], mean, atol=1e-7)
    assert_allclose(predicted.sd**2, variances, rtol=1e-7)
    draws = fit.draws(new, kind="observation")
    assert (abs(draws.mean(axis=0) - mean) < 5 * np.sqrt(variances / len(draws))).all()
    mcse = np.sqrt((np.outer(variances, variances) + cov**2) / len(draws))
    assert (abs(np.cov(draws.T) - cov) < 5 * mcse).all()


@pytest.mark.parametrize("groups", [GROUPS[0], GROUPS[2]])
@pytest.mark.parametrize("noise", [noise for noise in CASES if not noise.startswith("sd")])
def test_new_rows_are_conditioned_on_their_series(noise, groups):
    fit = fitted(noise, groups)
    assert_moments_match(fit, UNFITTED, *condition_densely(UNFITTED, noise, groups, fit.hyper))


@pytest.mark.parametrize("rho", [0.7, -0.7])
def test_time_between_two_fitted_steps_is_conditioned_under_order_one(rho):
    time, new_time = np.arange(0.0, 20, 2), np.array([-0.6, 4.5, 5.0, 7.2, 19.0])
    y = np.random.default_rng(0).normal(size=10)
    data = {"time": time, "x": np.zeros(10), "y": y}
    priors = {"rho": rho, "sigma": 1.0, "Intercept": "Normal(0, 1)"}
    fit = pf.Model("y ~ 1", data, noise="ar(time)", priors=priors).fit("exact")
    lags = abs(np.subtract.outer(*[np.append(time, new_time) / 2] * 2))
    K = 1 + (complex(rho) ** lags).real
    gain = np.linalg.solve(K[:10, :10], K[:10, 10:]).T
    assert_moments_match(fit, {"time": new_time}, gain @ y, K[10:, 10:] - gain @ K[:10, 10:])


@pytest.mark.parametrize(
    "noise", ["ar(time | id, 2)", "ar(when | id)", "unstructured(visit | cell)"]
)
def test_fit_saved_without_rows_refuses_rows_that_depend_on_them(noise, tmp_path):
    fit = fitted(noise, "")
    fit.save(tmp_path / "fit.nc")
    pf.load(tmp_path / "fit.nc").save(tmp_path / "again.nc")
    loaded = pf.load(tmp_path / "again.nc")
    assert_allclose(loaded.predict(FITTED), fit.predict(FITTED), atol=1e-9)
    for method in (loaded.predict, partial(loaded.draws, kind="observation")):
        with pytest.raises(ValueError, match="rows=True"):
            method(UNFITTED)
    assert_allclose(loaded.draws(UNFITTED), fit.draws(UNFITTED), atol=1e-9)
    fit.save(tmp_path / "fit.nc", rows=True)
    assert_allclose(pf.load(tmp_path / "fit.nc").predict(UNFITTED), fit.predict(UNFITTED))


def test_gap_beside_a_smooth_and_a_new_level_has_the_density_of_the_evidence_ratio():
    priors = {"rho": 0.8, "sigma": 0.7, "sd(gaussian(x, 4))": 1.0, "sd(ridge(arm))": 0.5}
    formula = "y ~ gaussian(x, 4) + ridge(arm)"
    fit = pf.Model(formula, FITTED[1:], noise="ar(time | id)", priors=priors).fit("exact")
    new = pd.concat([FITTED[:1], FITTED[:1].assign(arm="new")])
    with pytest.warns(UserWarning, match="new level"):
        predicted = fit.predict(new).iloc[0]
    updated = fit.update(FITTED[:1])
    expected = updated.log_evidence - fit.log_evidence
    assert stats.norm.logpdf(FITTED.y[0], *predicted[["mean", "sd"]]) == pytest.approx(expected)


def test_curve_plot_shows_the_conditional_band_in_a_gap(tmp_path):
    data = pd.DataFrame({"time": np.delete(np.arange(21), [9, 10]), "y": FITTED.y[:19].cumsum()})
    fit = pf.Model("y ~ time", data, noise="ar(time)").fit("reml")
    band = fit.plot("curve", points=21).axes[0].collections[0].get_paths()[0].vertices
    expected = fit.predict({"time": 10})[["lower", "upper"]].iloc[0]
    assert_allclose(np.sort(band[band[:, 0] == 10, 1]), expected)
    fit.save(tmp_path / "fit.nc")
    labels = pf.load(tmp_path / "fit.nc").plot("curve").axes[0].get_legend_handles_labels()[1]
    assert "95% for a new observation, not interpolated" in labels


def test_validation_scores_the_conditional_density_and_ranks_the_true_model_first():
    time = np.arange(120)
    covariance = 0.9 ** abs(time[:, None] - time)
    y = np.linalg.cholesky(covariance) @ np.random.default_rng(0).normal(size=120)
    data = pd.DataFrame({"time": time, "y": y})
    priors = {"sigma": 1.0, "Intercept": "Normal(0, 1)"}
    validations = {
        "ar": pf.Model("y ~ 1", data, noise="ar(time)", priors=priors | {"rho": 0.9}).validate(3),
        "independent": pf.Model("y ~ 1", data, priors=priors).validate(3),
    }
    assert pf.compare(validations).index[0] == "ar"
    predictions, K = validations["ar"].predictions, covariance + 1
    held_out = (predictions.fold == 0).to_numpy()
    gain = np.linalg.solve(K[~held_out][:, ~held_out], K[~held_out][:, held_out]).T
    variances = np.diag(K[held_out][:, held_out] - gain @ K[~held_out][:, held_out])
    expected = stats.norm.logpdf(y[held_out], gain @ y[~held_out], np.sqrt(variances))
    assert_allclose(predictions.log_density[held_out], expected, atol=1e-8)


@pytest.mark.parametrize("noise", CASES)
def test_an_update_is_the_fit_to_all_rows(noise, tmp_path):
    first = FITTED.id < 5
    whole, part = (fitted(noise, GROUPS[2], rows) for rows in (FITTED, FITTED[first]))
    part.save(tmp_path / "fit.nc")
    if noise == "sd(arm)":  # for which sums suffice
        part = pf.load(tmp_path / "fit.nc")
    else:
        with pytest.raises(ValueError, match="rows=True"):
            pf.load(tmp_path / "fit.nc").update(FITTED[~first])
    updated = part.update(FITTED[~first])
    if "when" not in noise:  # whose step stays that of the first rows
        assert updated.log_evidence == pytest.approx(whole.log_evidence, abs=1e-7)
        assert_allclose(updated.predict(LATER), whole.predict(LATER), atol=1e-4)


@pytest.mark.parametrize("noise", ["sd(arm)", "ar(time | id, 2)"])
def test_dask_gives_the_same_fit(noise):
    import dask.dataframe

    parts = dask.dataframe.from_pandas(FITTED, npartitions=3)
    fit, expected = fitted(noise, GROUPS[2], parts), fitted(noise, GROUPS[2])
    assert fit.model.source.in_memory == noise.startswith("ar")
    assert fit.log_evidence == pytest.approx(expected.log_evidence, abs=1e-8)


def test_fitted_row_and_new_series_get_independent_noise():
    fit = fitted("ar(time | id)", "")
    fitted_time = FITTED.time[FITTED.id == 0].iloc[0]
    new = pd.DataFrame({"x": 0.0, "weight": 1, "id": [0, 0, 99], "time": [18, fitted_time, 18]})
    predicted = fit.predict(new)
    assert (predicted["mean"] == predicted.curve).tolist() == [False, True, True]
    assert_allclose(predicted.sd[1:] ** 2 - predicted.curve_sd[1:] ** 2, 0.49)
    with pytest.warns(UserWarning, match="'id', no row is a forecast"):
        assert_allclose(fit.predict(new.drop(columns="id")).sd, predicted.sd[1])
    with pytest.warns(UserWarning, match="arm, an observation's sd is NaN"):
        lacking = fitted("sd(arm)", "").predict(new)
    assert lacking.sd.isna().all() and lacking.curve_sd.notna().all()
    for noise, column, values in (
        ("sd(arm)", "arm", list("abc")),
        ("unstructured(visit | cell)", "visit", [0, 1, 1.5]),
    ):
        with pytest.warns(UserWarning, match=f"fitted value of {column}"):
            between = fitted(noise, "").predict(new.assign(**{column: values}))
        assert between.sd.isna().tolist() == [False, False, True]


@pytest.mark.parametrize(
    "times",
    [
        lambda t: 7 * t + 3,
        lambda t: np.round(1990 + t / 12, 3),
        lambda t: pd.Timestamp("2020-01-01") + pd.to_timedelta(7 * t, "D"),
        lambda t: pd.Timestamp("2020-01-01") + pd.to_timedelta(t, "h"),
        lambda t: pd.date_range("2020-01-01", periods=30, freq="MS")[t],
        lambda t: pd.date_range("2020-01-01", periods=30, freq="ME")[t],
        lambda t: pd.date_range("2024-03-01", periods=30, tz="America/New_York")[t],
        lambda t: pd.date_range("2020-01-01", periods=30, freq="MS", tz="Europe/London")[t],
    ],
    ids=["weeks", "years", "dates", "hours", "first days", "last days", "zoned", "zoned months"],
)
def test_any_grid_counts_in_its_own_steps(times):
    noise = "ar(time | id, 2)"
    fit, expected = fitted(noise, "", FITTED.assign(time=times(FITTED.time))), fitted(noise, "")
    assert fit.log_evidence == pytest.approx(expected.log_evidence, abs=1e-9)
    assert_allclose(fit.predict(LATER.assign(time=times(LATER.time))), expected.predict(LATER))


@pytest.mark.parametrize("noise", ["ar(when | id)", "sd(spline(x, 4))", "sd(x * arm)"])
def test_default_priors_have_no_units(noise):
    moved = FITTED.assign(y=1e3 * FITTED.y + 5, x=40 - FITTED.x / 50, when=60 * FITTED.when + 1e4)
    objectives = []
    for rows in (FITTED, moved):
        problem = pf.Model("y ~ x", rows, noise=noise).problem
        oracle = Oracle.of(problem.route, 100)
        objectives.append(oracle.peak.value + len(rows) * np.log(rows.y.std()))
    assert objectives[0] == pytest.approx(objectives[1], abs=1e-2)  # widths have three digits


def test_a_saved_fit_holds_only_the_ends_of_series(tmp_path):
    for noise, ends in {
        "sd(x + arm)": 0,
        "unstructured(visit | cell)": 0,
        "ar(when | id)": 8,
    }.items():
        fit = pf.Model("y ~ 0 + x", FITTED, noise=noise).fit("reml", draws=16)
        fit.save(tmp_path / "fit.nc")
        content, loaded = (tmp_path / "fit.nc").read_bytes(), pf.load(tmp_path / "fit.nc")
        assert sum(y.tobytes() in content for y in FITTED.y.to_numpy()) == ends
        assert_allclose(loaded.predict(LATER), fit.predict(LATER), rtol=1e-6)
        assert_allclose(loaded.summary(), fit.summary(), rtol=1e-6)
        assert loaded.loo(data=FITTED).elpd == pytest.approx(fit.loo().elpd)
        with pytest.raises(ValueError, match="rows=True"):
            loaded.model.fit("exact")


@pytest.mark.parametrize(
    ("noise", "change", "fault"),
    [
        ("ar(time)", {}, r"time is repeated in rows .* ar\(time \| id\)"),
        ("ar(visit | id)", {}, "one id has the same visit twice"),
        ("unstructured(visit | id)", {}, "one id has the same visit twice"),
        ("ar(time | id)", {"time": np.nan}, "'time' is missing"),
        ("ar(time | id)", {"time": "noon"}, "must be numeric"),
        ("ar(time | x)", {}, "no series .* has two rows"),
        ("ar(when | id, 2)", {}, "needs times on a grid"),
        ("ar(time | id, 13)", {}, "from 1 to 12"),
        ("unstructured(time | id)", {}, "from 2 to 16 visits, and time has 18"),
        ("unstructured(visit)", {}, r"write unstructured\(visit \| id\)"),
        ("sd(x + I(2 * x))", {}, "collinear"),
        ("sd(0 + arm)", {}, "beside an intercept"),
        ("sd(absent)", {}, "absent"),
        ("sd(y)", {}, "among its own terms"),
        ("censored(lower=100)", {}, "every row is censored"),
        ("censored(lower=1, upper=0)", {}, "not below the upper"),
        ("censored(upper=limit)", {"limit": np.nan}, "give inf for an upper one"),
        ("censored(0)", {}, r"write censored\(lower=0\)"),
        ("student(0)", {}, "positive"),
        ("student() + ar(time | id)", {}, "no other terms go together"),
        ("sd(x) + sd(arm)", {}, "twice"),
        ("corAR1(form = ~ time | id)", {}, r"write ar\(time\)"),
        ("ar(time = time, gr = id, p = 1)", {}, r"write ar\(time\)"),
        ("ar(time, id)", {}, r"write ar\(time\)"),
        ("varIdent(form = ~ 1 | arm)", {}, r"write sd\(arm\)"),
        ("sigma ~ arm", {}, r"write sd\(arm\)"),
        ("unstr(visit, cell)", {}, "write unstructured"),
        ("student", {}, r"write student\(\)"),
        ("", {}, "must be text"),
    ],
)
def test_bad_noise_is_refused_with_its_cause(noise, change, fault):
    with pytest.raises(ValueError, match=fault):
        pf.Model("y ~ x", FITTED.assign(**change), noise=noise)


def test_what_the_likelihood_cannot_determine_is_refused():
    lone = FITTED.assign(arm=FITTED.arm.mask(FITTED.index == 0, "c"))
    model = pf.Model("y ~ x", lone, noise="sd(arm)")
    with pytest.raises(ValueError, match="has one row"):
        model.fit("reml")
    assert model.fit("exact").audit.status == "pass"
    with pytest.raises(ValueError, match="cannot tell"):
        pf.Model("y ~ (1 | cell)", FITTED, noise="unstructured(visit | cell)").fit("reml")
    with pytest.raises(ValueError, match="stationary"):
        pf.Model("y ~ x", FITTED, noise="ar(time | id, 2)", priors={"ar[1]": 0.8, "ar[2]": 0.5})
    with pytest.raises(ValueError, match="use method='nuts'"):
        pf.Model("y ~ x", FITTED, noise="student()").fit("exact")


def test_other_times_are_neither_snapped_to_the_grid_nor_taken_for_the_fitted_ones():
    fit = fitted("ar(time | id)", "", FITTED.assign(time=2 * FITTED.time))
    with pytest.raises(ValueError, match="the step 2, but time is off that grid"):
        fit.update(LATER.assign(time=2 * LATER.time + 1))
    with pytest.raises(ValueError, match="rows that were fitted"):
        fit.loo(data=FITTED.assign(time=2 * ((7 * FITTED.time) % 18)))


def test_a_grid_does_not_depend_on_the_unit_of_time():
    time = np.cumsum(np.resize([2, 3, 3], 30))
    for unit in (1, 0.1):
        model = pf.Model("y ~ 1", {"y": FITTED.y[:30], "time": unit * time}, noise="ar(time)")
        assert f"on a grid with the step {unit:g}" in repr(model)


def test_a_limit_in_single_precision_still_censors():
    y = np.maximum(FITTED.y + 9, 9.3)
    model = pf.Model("y ~ x", FITTED.assign(y=y.astype(np.float32)), noise="censored(lower=9.3)")
    assert (model.problem.rows().noise.side == -1 * (y == 9.3)).all()


@pytest.mark.parametrize("quantity", ["log_evidence", "log_likelihood"])
@pytest.mark.parametrize("noise", ["ar(time | id, 2) + sd(x)", "unstructured(visit | cell)"])
def test_the_noises_slopes_are_those_of_differences(noise, quantity):
    priors = {"Intercept": "flat", "x": "flat"}
    model = pf.Model("y ~ x + ridge(when) + (1 | h)", FITTED, priors=priors, noise=noise)
    objective = Objective.of(model.problem.route, model.spec.free, quantity)
    assert objective.closed.sum() >= 4
    eta = objective.centre + np.random.default_rng(0).normal(0, 0.3, len(objective.centre))
    steps = 1e-4 * np.eye(len(eta))
    expected = (objective(eta + steps) - objective(eta - steps)) / 2e-4
    assert_allclose(objective.with_slope(eta)[1], expected, rtol=1e-4, atol=1e-4)
