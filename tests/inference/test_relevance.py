"""ard's own ascent, against the general search."""

import numpy as np
import pandas as pd
import pytest

import plumbfit as pf
from plumbfit.inference.oracle import relevance
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.oracle.optimise import maximise


@pytest.mark.parametrize(
    ("others", "options"),
    [
        ("", {}),
        ("", {"beta": 2.0}),
        ("", {"priors": {"Intercept": "flat"}}),
        ("+ z", {"priors": {"z": "Normal(1, 0.05)", "sd(x1)": 0.1}}),
        ("+ spline(z, 6) + (1 | g)", {}),
        ("", {"noise": "ar(time)"}),
    ],
)
def test_no_general_search_improves_on_it(others, options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 40)) + rng.normal(size=(120, 1))
    data = pd.DataFrame(X).add_prefix("x")
    formula = f"y ~ ard({' + '.join(data)}) {others}"
    data = data.assign(z=rng.random(120), g=np.arange(120) // 10, time=range(120))
    data["y"] = X[:, :4] @ [2, -1, 0.5, 0.3] + rng.normal(size=12)[data.g] + rng.normal(size=120)
    route = pf.Model(formula, data, hyper="evidence", **options).problem.route
    spec = route.spec
    found = relevance.tuned(route)
    assert found.converged and 10 < len(found.boundary) < 37

    # The general search starts with every pruned sd revived.
    revived = np.where(found.theta == 0, 0.02, found.theta)
    general = maximise(Objective(route, spec.tuned, found.theta), spec.eta(revived, spec.tuned))
    ours, theirs = route.evaluate(np.array([found.theta, general.theta]))
    assert ours > theirs - 1e-3


def test_a_faint_effect_is_found_beside_one_a_million_times_its_size():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(100, 15))).add_prefix("x")
    data["y"] = 2e6 * data.x3 + data.x5 + rng.normal(0, 0.5, 100)
    fit = pf.Model("y ~ ard(.)", data, hyper="evidence").fit("exact")
    assert abs(fit.mean["x5"] - 1) < 4 * 0.5 / np.sqrt(100)
