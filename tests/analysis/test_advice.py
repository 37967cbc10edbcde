"""Each finding of the model check names a noise, and that noise clears it."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import signal

import plumbfit as pf

N = 300


def correlated(rng, *coefficients):
    noise = signal.lfilter([1], [1, *np.negative(coefficients)], rng.normal(size=N + 100))[100:]
    return noise / noise.std()


def table(spoil):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"dose level": rng.uniform(0, 3, N), "arm": rng.choice(["a", "b"], N)})
    data["site"], data["day"] = rng.integers(3, size=N), pd.date_range("2020-01-01", periods=N)
    data["rat"], data["week"] = np.divmod(np.arange(N), 15)
    return data.assign(y=spoil(rng, data, 1 + data["dose level"]))


DOSE = "y ~ `dose level`"
MISFITS = {
    "ar(day)": ("autocorrelation", DOSE, lambda r, d, m: m + correlated(r, 0.7)),
    "ar(day | rat)": (
        "autocorrelation",
        f"{DOSE} + (1 | rat)",
        lambda r, d, m: m + correlated(r, 0.7),
    ),
    "sd(arm)": (
        "variance",
        f"{DOSE} + arm",
        lambda r, d, m: m + r.normal(0, 1 + 2 * (d.arm == "b")),
    ),
    "sd(C(site))": (
        "variance",
        f"{DOSE} + site",
        lambda r, d, m: m + r.normal(0, 1 + 2 * (d.site == 1)),
    ),
    "sd(spline(`dose level`))": ("variance", DOSE, lambda r, d, m: m + r.normal(0, m**2 / 4)),
    "student()": ("outliers", DOSE, lambda r, d, m: m + r.normal(size=N) + 30 * (d.index == 7)),
    "censored(upper=3.25)": ("cap", DOSE, lambda r, d, m: np.minimum(m + r.normal(size=N), 3.25)),
}


def advised(finding):
    return re.search(r"try noise='(.*)'$", finding)[1]


@pytest.mark.parametrize("noise", MISFITS)
def test_taking_the_advice_clears_the_finding(noise):
    kind, formula, spoil = MISFITS[noise]
    data = table(spoil)
    assert advised(pf.Model(formula, data).fit("reml").check().findings[kind]) == noise
    method = "nuts" if noise.startswith(("student", "censored")) else "reml"
    assert pf.Model(formula, data, noise=noise).fit(method).check().findings == {}


def test_advice_keeps_the_noise_that_is_there():
    data = table(lambda r, d, m: m + correlated(r, 1.4, -0.7) * (1 + 2 * (d.arm == "b")))
    shuffled, noise = data.sample(frac=1, random_state=0), "sd(arm) + ar(day)"
    findings = pf.Model(DOSE, shuffled, noise=noise).fit("reml").check().findings
    assert advised(findings["autocorrelation"]) == "sd(arm) + ar(day, 2)"


def test_a_spline_that_follows_its_noise_is_told_so_and_is_small_under_that_noise():
    x = np.linspace(0, 1, N)
    data = {"x": x, "y": np.sin(2 * np.pi * x) + correlated(np.random.default_rng(0), 0.8) / 2}
    alone = pf.Model("y ~ spline(x)", data)
    assert any("try noise='ar(x)'" in note for note in alone.fit("exact").notes)
    suited = pf.Model("y ~ spline(x)", data, noise="ar(x)")
    assert len(suited.spec.names) == 34 < len(alone.spec.names)
    assert suited.fit("exact").check().findings == {}

    wiggly = {"x": x, "y": np.sin(40 * x) + np.random.default_rng(0).normal(0, 0.3, N)}
    assert pf.Model("y ~ spline(x)", wiggly).fit("exact").check().findings == {}


def test_no_second_fit_is_made_of_many_rows_at_uneven_times(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.random(20_000)
    data = {"x": x, "y": np.sin(20 * x) + rng.normal(size=len(x))}
    fit = pf.Model("y ~ spline(x)", data).fit("reml")
    assert fit.tuning.effective_parameters > 12
    monkeypatch.setattr(type(fit.model.problem), "of", lambda *_: pytest.fail("fitted again"))
    assert "autocorrelation" not in fit.check().findings
