"""A model that is too large is refused before its sums are computed."""

import numpy as np
import pytest

import plumbfit as pf
from plumbfit.design import limits
from plumbfit.design.design import Design

INDICES = np.arange(6000)
DATA = {
    "g": INDICES % 2000,
    "item": np.char.add("item", (INDICES % 300).astype(str)),
    "id": INDICES % 2500,
    "y": np.random.default_rng(0).normal(size=len(INDICES)),
}


@pytest.fixture
def forbid_sums(monkeypatch):
    monkeypatch.setattr(Design, "stats", lambda *_: pytest.fail("the sums were computed"))


@pytest.mark.parametrize(
    ("formula", "count"),
    [
        ("y ~ (item | g)", "45,150"),
        ("y ~ (C(id) || g)", "2,500"),
        ("y ~ ard(C(id))", "2,499"),
        ("y ~ horseshoe(C(id))", "2,499"),
    ],
)
def test_too_many_hyperparameters_are_refused_before_the_sums(formula, count, forbid_sums):
    with pytest.raises(ValueError, match=f"at least {count} hyperparameters"):
        pf.Model(formula, DATA)


def test_too_many_crossed_effects_are_refused_before_the_sums(forbid_sums):
    with pytest.raises(ValueError, match="600,000 effects; the limit is 12,000"):
        pf.Model("y ~ (item || id) + (item || g)", DATA)


def test_nested_factors_have_no_limit_on_their_effects(monkeypatch):
    monkeypatch.setattr(limits, "MAX_RETAINED_EFFECTS", 10)
    data = DATA | {"parent": DATA["g"] // 10, "root": DATA["g"] // 100}
    formula = "y ~ (1 | root) + (1 | g) + (1 | parent)"
    assert len(pf.Model(formula, data).design.factors) == 3
    with pytest.raises(ValueError, match="220 effects"):
        pf.Model(formula, data | {"root": DATA["g"] % 20})
