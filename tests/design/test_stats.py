"""Rows, and the sums that stand for them."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from plumbfit.design.stats import Grouping, Rows, Stats


def test_widened_rows_sum_to_the_widened_sums():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, 3))
    t = rng.normal(size=12)
    group = Grouping(codes=np.arange(12) % 4, Z=np.ones((12, 1)), levels=4)
    rows = Rows(X, t, rng.uniform(1, 2, 12), (group,), t, offset=rng.normal(size=12))
    old = np.array([True, False, True, True, False])

    wide = rows.widened(old)
    assert_array_equal(wide.X[:, old], X)
    assert not wide.X[:, ~old].any()

    summed = Stats.of(lambda: [wide])
    expected = Stats.of(lambda: [rows]).widened(old)
    assert_allclose(summed.root.T @ summed.root, expected.root.T @ expected.root, atol=1e-12)
    assert_allclose(summed.ZX, expected.ZX, atol=1e-12)
