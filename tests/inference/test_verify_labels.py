"""How the verifier reads labelled and CmdStan effects, and reports a centered model's."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pandas.testing import assert_frame_equal

import plumbfit as pf

PRIORS = {"sd(Intercept|g)": 1.0, "sd(x|g)": 0.4, "sigma": 0.5}
PERMUTATION = [3, 8, 0, 5, 1, 7, 2, 6, 4]
DATES = pd.date_range("2024-01-01", periods=9).to_numpy()
DOSES = np.arange(9) / 10


def draw_posterior(model):
    posterior = model.fit("exact", draws=300).to_idata(predictive=False).posterior
    return {name: x.values for name, x in posterior.data_vars.items()}


@pytest.mark.parametrize(
    ("levels", "labels"),
    [
        (np.arange(9), np.arange(9.0)),
        (np.arange(9), np.arange(9.0).astype(str)),
        (DOSES, DOSES.astype(np.float32)),
        (DATES, DATES),
        (np.array(list("abcdefghi")), np.array(list("abcdefghi"), "S")),
    ],
)
def test_level_labels_are_matched_by_value(panel, levels, labels):
    model = pf.Model("y ~ x + (x || g)", panel.assign(g=levels[panel.g]), priors=PRIORS)
    draws = draw_posterior(model)
    permuted = draws["effects(g)"][:, :, PERMUTATION]
    labelled = xr.DataArray(permuted, {"g": labels[PERMUTATION]}, ("chain", "draw", "g", "term"))
    expected = model.verify(draws)
    assert expected.status == "pass"
    for effects in (labelled, labelled.transpose(..., "term", "g")):
        assert_frame_equal(model.verify(draws | {"effects(g)": effects}).checks, expected.checks)


def test_partly_matching_labels_raise_and_a_numbering_is_positional(panel):
    model = pf.Model("y ~ x + (x || g)", panel, priors=PRIORS)
    draws = draw_posterior(model)

    def verify_with_labels(labels):
        effects = xr.DataArray(draws["effects(g)"], {"g": labels}, ("chain", "draw", "g", "term"))
        return model.verify(draws | {"effects(g)": effects})

    assert verify_with_labels(np.arange(1, 10)).status == "pass"
    assert verify_with_labels(list("abcdefghi")).status == "pass"
    with pytest.raises(ValueError, match=r"labels of 'effects\(g\)' .* match only some"):
        verify_with_labels([*PERMUTATION[:-1], 99])


@pytest.mark.parametrize("template", ["u.{0}.{1}", "u.{1}.{0}", "u[{0},{1}]"])
def test_cmdstan_matrix_columns_make_an_array(panel, tmp_path, template):
    model = pf.Model("y ~ x + (x || g)", panel.assign(g=np.arange(90) % 11), priors=PRIORS)
    draws = draw_posterior(model)
    paths = [tmp_path / f"chain{chain}.csv" for chain in range(4)]
    for path, w, u in zip(paths, draws["w"], draws["effects(g)"], strict=True):
        columns = {template.format(j + 1, k + 1): u[:, j, k] for k in range(2) for j in range(11)}
        pd.DataFrame({"w.1": w[:, 0], "w.2": w[:, 1], **columns}).to_csv(path, index=False)
    actual = model.verify(paths, names={"effects(g)": "u"})
    assert actual.status == "pass"
    assert_frame_equal(actual.checks, model.verify(draws).checks)


def test_centered_effects_give_a_valid_correlation_and_the_likely_cause():
    model = pf.Model("y ~ 1 + (1 | school)", pf.datasets.eight_schools(), se="se")
    draws = draw_posterior(model)
    assert "another prior" not in model.verify(draws).checks.finding.str.cat()
    centered = draws["effects(school)"] + draws["w"][..., None]
    verdict = model.verify(draws | {"effects(school)": centered})
    assert verdict.status == "fail"
    assert "another prior, or a centered model whose mean was not subtracted" in repr(verdict)
    correlations = re.findall(r"has correlation (\S+) with", verdict.checks.finding.str.cat())
    assert len(correlations) == 2 and all(abs(float(r)) <= 1 for r in correlations)
