"""A maximized log evidence never shares a column with an integrated one."""

import pytest

import plumbfit as pf
from plumbfit.plots import order_table

DATA = pf.datasets.sine(30)
TUNED = {"hyper": "evidence"}


@pytest.mark.parametrize(
    ("first", "second", "is_comparable"),
    [
        ({}, {"beta": 10}, True),
        (TUNED, TUNED, True),
        ({"alpha": "evidence"}, {"alpha": "evidence"}, True),
        (TUNED, {}, False),
        (TUNED, TUNED | {"beta": 10}, False),
        ({"alpha": "evidence"}, {"alpha": "evidence", "beta": "evidence"}, False),
        ({"alpha": "evidence", "beta": 10}, {"alpha": 1, "beta": 10}, False),
    ],
)
def test_compare_shows_evidence_of_one_kind_only(first, second, is_comparable):
    fits = {
        "cubic": pf.Model("t ~ poly(x, 3)", DATA, **first).fit("exact"),
        "other": pf.Model("t ~ poly(x, 3)", DATA, **second).fit("exact"),
    }
    table = pf.compare(fits)
    assert ("log_evidence" in table) == is_comparable
    assert any("Bayes factor" in note for note in table.attrs["notes"]) != is_comparable


def test_order_table_omits_evidence_if_only_some_orders_are_tuned():
    mixed = order_table(DATA, "x", "t", [0, 3], beta=10, **TUNED)
    assert mixed["log_evidence"].isna().all() and mixed.attrs["notes"]
    assert order_table(DATA, "x", "t", [0, 3], **TUNED)["log_evidence"].notna().all()
