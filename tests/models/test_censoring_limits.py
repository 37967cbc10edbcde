"""A censoring limit is on the scale of the response."""

import numpy as np
import pandas as pd
import pytest

import plumbfit as pf
from plumbfit.analysis.fold_models import FoldBuilder

X = np.linspace(-1, 3, 50)
DATA = pd.DataFrame({"x": X, "y": np.clip(np.exp(X), 2, 15), "log_limit": np.log(2)})


@pytest.mark.parametrize(
    ("formula", "noise", "message"),
    [
        ("log(y) ~ x", "censored(lower=0.693)", r"scale of log\(y\).* scale of y, such as 2"),
        ("log(y) ~ x", "censored(lower=log_limit)", r"scale of log\(y\).* such as 2"),
        ("log(y) ~ x", "censored(lower=2, upper=2.708)", r"upper is on the scale .* such as 15"),
        ("y ~ x", "censored(lower=0)", "lower censors no row, but 21 rows tie at y = 2"),
        ("y ~ x", "censored(upper=15.01)", "upper censors no row, but 4 rows tie at y = 15"),
    ],
)
def test_limit_that_contradicts_the_tied_responses_is_an_error(formula, noise, message):
    with pytest.raises(ValueError, match=message):
        pf.Model(formula, DATA, noise=noise)


def test_limit_on_the_response_scale_censors_the_tied_rows():
    model = pf.Model("log(y) ~ x", DATA, noise="censored(lower=2, upper=15)")
    assert np.bincount(model.problem.rows().noise.side + 1).tolist() == [21, 25, 4]


def test_fold_may_hold_out_the_only_censored_row():
    data = DATA.assign(y=DATA.y.mask(DATA.index == 0, 1.0))
    problem = pf.Model("y ~ x", data, noise="censored(lower=1)").problem
    fold = FoldBuilder(problem, problem.source, True).build_problem(problem.design.open(data[1:]))
    assert not fold.rows().noise.side.any()
