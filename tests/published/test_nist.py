"""NIST's certified regressions, held to the digits that docs/maths.md claims."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from figures import FOLDER, read_figures
from numpy.testing import assert_allclose

import plumbfit as pf

pytestmark = pytest.mark.study

MANUAL = Path(__file__).resolve().parents[2] / "docs" / "maths.md"
FORMULAS = {
    "Norris": "y ~ x",
    "Pontius": "y ~ powers(x, 2)",
    "NoInt1": "y ~ 0 + x",
    "NoInt2": "y ~ 0 + x",
    "Longley": "y ~ .",
    "Filip": "y ~ powers(x, 10)",
    **{f"Wampler{i}": "y ~ powers(x, 5)" for i in range(1, 6)},
}
ROW_ORDERS = 40
SPARE_DIGITS = 1  # another processor or BLAS rounds differently
FLOORS = {"NoInt1": 14, "Filip": 11}  # these two are held closer than that


def claimed_digits():
    """The table under "Accuracy" in the manual, by data set."""
    section = MANUAL.read_text(encoding="utf-8").partition("\n## Accuracy\n")[2]
    rows = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("|")]
    names, _rule, digits = rows[:3]
    return {name.strip(): float(text) for name, text in zip(names, digits, strict=True)}


def table(name):
    return pd.read_csv(FOLDER / "nist" / f"{name}.csv", engine="pyarrow")


def test_the_manual_makes_a_claim_for_each_set_and_no_other():
    assert claimed_digits().keys() == FORMULAS.keys() == read_figures("nist").keys()


@pytest.mark.parametrize("name", FORMULAS)
def test_digits_in_any_row_order(name):
    data = table(name)
    certified = read_figures("nist")[name]
    estimates = np.array(certified["estimates"], float)
    errors = []
    for seed in range(ROW_ORDERS):
        fit = pf.Model(FORMULAS[name], data.sample(frac=1, random_state=seed)).fit("reml")
        errors.append(fit.mean.to_numpy() / estimates - 1)
    digits = -np.log10(np.abs(errors).max())
    print(f"{name}: {digits:.1f} digits")
    assert digits >= claimed_digits()[name] - SPARE_DIGITS
    assert digits >= FLOORS.get(name, 0)

    sds = np.array(certified["sd_of_estimates"], float)
    atol = 0 if sds.any() else 1e-8  # an exact fit's certified sds are zero
    assert_allclose(np.sqrt(np.diag(fit.cov)), sds, rtol=1e-7, atol=atol)


def test_default_priors_leave_longleys_collinear_columns_alone():
    model = pf.Model(FORMULAS["Longley"], table("Longley"))
    fit = model.fit("exact")
    assert (abs(fit.mean - model.fit("ml").mean) < 0.1 * np.sqrt(np.diag(fit.cov))).all()
