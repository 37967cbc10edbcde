"""Detection of the time step of an autoregression."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.tseries.holiday import USFederalHolidayCalendar

import plumbfit as pf

STEPS = np.arange(80)
FITTED_STEPS = np.delete(STEPS[:70], [5, 31, 32])
NEW_STEPS = np.array([5, 32, 70, 71, 79])
Y = np.random.default_rng(0).normal(size=len(FITTED_STEPS))
HOLIDAY_MONTH_END = pd.offsets.CustomBusinessMonthEnd(calendar=USFederalHolidayCalendar())
SUNDAY_TO_THURSDAY = pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu")


def make_dates(freq, start="2018-02-01", **options):
    return pd.date_range(start, periods=len(STEPS), freq=freq, **options)


def make_decimal_years(freq, day_fraction=0.0):
    dates = make_dates(freq, "2019-11-20")
    elapsed_days = dates.day_of_year - 1 + day_fraction
    return np.asarray(dates.year + elapsed_days / (365 + dates.is_leap_year))


def count_days(dates):
    return np.asarray((dates - dates[0]).days)


def fit_times(times):
    priors = {"rho": -0.6, "sigma": 1.0}
    return pf.Model("y ~ 1", {"t": times, "y": Y}, noise="ar(t)", priors=priors).fit("exact")


GRIDS = {
    "last business days": (make_dates("BME"), "1 month"),
    "first business days": (make_dates("BMS"), "1 month"),
    "last days before holidays": (make_dates(HOLIDAY_MONTH_END), "1 month"),
    "third Fridays": (make_dates("WOM-3FRI"), "1 month"),
    "the 30th or February's end": (
        pd.DatetimeIndex([pd.Timestamp("2020-01-30") + pd.DateOffset(months=k) for k in range(80)]),
        "1 month",
    ),
    "month ends in Berlin": (make_dates("ME", tz="Europe/Berlin"), "1 month"),
    "month starts in Sydney": (make_dates("MS", tz="Australia/Sydney"), "1 month"),
    "quarters": (make_dates("BQE"), "3 month"),
    "quarter periods": (pd.period_range("2000Q1", periods=80, freq="Q"), "3 month"),
    "years": (make_dates("BYE"), "12 month"),
    "business days": (make_dates("B"), "1 business day"),
    "business days in Berlin": (make_dates("B", tz="Europe/Berlin"), "1 business day"),
    "Sunday to Thursday": (make_dates(SUNDAY_TO_THURSDAY), "1 business day"),
    "days across daylight saving": (make_dates("D", tz="Europe/Berlin"), "1 day"),
    "four weeks": (make_dates("28D"), "28 day"),
    "weeks with holidays": (
        make_dates("W-FRI") - pd.to_timedelta(1 * (STEPS % 9 == 0), "D"),
        "7 day",
    ),
    "elapsed hours": (make_dates("h", "2018-10-27", tz="Europe/Berlin"), "0.0416667"),
    "wall-clock hours": (make_dates("6h", "2018-03-20").tz_localize("Europe/Berlin"), "0.25"),
    "months to two decimals": (np.round(1990 + STEPS / 12, 2), "0.0833333"),
    "mid-months to two decimals": (np.round(1990 + (STEPS + 0.5) / 12, 2), "0.0833333"),
    "months in float32": (np.round(1990 + STEPS / 12, 2).astype(np.float32), "0.0833333"),
    "quarters to one decimal": (np.round(1990 + STEPS / 4, 1), "0.25"),
    "weeks to three decimals": (np.round(1990 + STEPS * 7 / 365.25, 3), "0.01916"),
    "days as decimal years": (make_decimal_years("D").round(3), "1 day"),
    "middays as decimal years": (make_decimal_years("D", 0.5).round(4), "1 day"),
    "business days as decimal years": (make_decimal_years("B"), "1 business day"),
    "weeks as decimal years": (make_decimal_years("W"), "0.01916"),
    "month starts as decimal years": (make_decimal_years("MS"), "0.0833333"),
    "months as day counts": (count_days(make_dates("MS")), "30.4369"),
    "quarters as day counts": (count_days(make_dates("QE")), "91.3106"),
    "half months": (make_dates("SMS"), "15.2184 day"),
}


@pytest.mark.parametrize(("times", "step"), GRIDS.values(), ids=GRIDS)
def test_calendar_grid_gives_the_fit_of_its_step_numbers(times, step):
    fit, expected = fit_times(times[FITTED_STEPS]), fit_times(FITTED_STEPS)
    assert f"on a grid with the step {step}" in repr(fit)
    assert fit.log_evidence == pytest.approx(expected.log_evidence, abs=1e-9)
    steps = np.append(FITTED_STEPS, NEW_STEPS)
    assert_allclose(fit.predict({"t": times[steps]}), expected.predict({"t": steps}), atol=1e-9)


@pytest.mark.parametrize("name", ["last business days", "business days in Berlin"])
def test_saved_fit_and_update_keep_the_calendar(name, tmp_path):
    times, _ = GRIDS[name]
    fit_times(times[FITTED_STEPS]).save(tmp_path / "fit.nc", rows=True)
    actual = pf.load(tmp_path / "fit.nc").update({"t": times[NEW_STEPS], "y": Y[:5]})
    expected = fit_times(FITTED_STEPS).update({"t": NEW_STEPS, "y": Y[:5]})
    assert actual.log_evidence == pytest.approx(expected.log_evidence, abs=1e-9)


def test_each_series_may_have_its_own_day_of_the_month():
    dates = [make_dates("MS")[:12] + pd.Timedelta(days=day) for day in (2, 19)]
    data = {"t": np.concatenate(dates), "id": np.repeat([0, 1], 12), "y": Y[:24]}
    assert "the step 1 month" in repr(pf.Model("y ~ 1", data, noise="ar(t | id)"))


@pytest.mark.parametrize("max_gap", [6, 60])
def test_irregular_dates_count_calendar_days(max_gap):
    gaps = np.random.default_rng(0).integers(max_gap // 3, max_gap, len(Y))
    dates = pd.bdate_range("2000-01-03", periods=gaps.sum() + 1)[np.cumsum(gaps)]
    assert "the step 1 day" in repr(fit_times(dates))


def test_irregular_decimals_are_not_rounded_to_a_grid():
    jitter = np.random.default_rng(0).uniform(-0.1, 0.1, len(Y))
    assert "uneven times" in repr(
        pf.Model("y ~ 1", {"t": np.round(STEPS[: len(Y)] + jitter, 2), "y": Y}, noise="ar(t)")
    )
