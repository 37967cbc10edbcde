"""The test of residuals for lag-one autocorrelation, in each plausible order of the rows.

Fitting correlates residuals even if the noise is independent: with a fixed effect for each series
of T rows, neighbours correlate by −1 / (T − 1). The test subtracts that expected correlation.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from plumbfit.analysis.residuals import Residuals

MIN_CORRELATION = 0.1  # a smaller magnitude is not reported, however significant
MAX_CORRELATION = 0.99  # keeps the variance inflation (1 + r) / (1 − r) finite
MIN_PAIRS = 9
MAX_SAMPLED_PAIRS = 2000  # from which the expected correlation is estimated
NEGLIGIBLE_BIAS = 0.01  # a smaller bound on the expected correlation is treated as zero
MAX_ORDERS = 6  # beside the row order; each costs a sort of the rows
MIN_SERIES_LENGTH = 3  # mean rows per level, for a factor to be tested as a series
MIN_SERIES_COUNT = 5  # levels, for a factor to be tested without a time column
SCREENED_ROWS = 1000  # leading rows that are searched for duplicates before all rows are sorted
SPACING_TOLERANCE = 0.11  # relative to the median step; months of 28 to 31 days are even


class Order(NamedTuple):
    """An order of the rows, as the indices of each row and its successor in the same series."""

    previous: np.ndarray
    following: np.ndarray
    time: str | None = None  # the column or expression that is sorted; None for the row order
    series: tuple[str, ...] = ()  # the columns that identify a series

    @classmethod
    def from_sequence(
        cls,
        indices: np.ndarray,
        series_codes: np.ndarray | None = None,
        time: str | None = None,
        series: tuple[str, ...] = (),
    ) -> Order:
        """Pair consecutive `indices` that have the same value of `series_codes`."""
        previous, following = indices[:-1], indices[1:]
        if series_codes is not None:
            is_same = series_codes[previous] == series_codes[following]
            previous, following = previous[is_same], following[is_same]
        return cls(previous, following, time, series)

    @property
    def label(self) -> str:
        """The order as it is printed, such as "order of year within state"."""
        label = f"order of {self.time}" if self.time else "row order"
        return f"{label} within {':'.join(self.series)}" if self.series else label


class Autocorrelation(NamedTuple):
    """A significant lag-one correlation."""

    order: Order
    correlation: float  # without the outliers; corrected for the correlation that fitting induces
    z_score: float
    estimate: float  # the same, or that of all the rows if it is stronger


def find_orders(
    times: Mapping[str, np.ndarray],
    factors: Mapping[tuple[str, ...], np.ndarray],
    dates: Sequence[str],
    row_count: int,
    use_row_order: bool,
) -> list[Order]:
    """Return the orders to test, given the numeric columns `times` and each factor's codes.

    If `use_row_order` is false, only orders that sort by one of `times` are returned.
    """
    orders = list(islice(_generate_orders(times, factors, dates, use_row_order), MAX_ORDERS))
    return [*orders, Order.from_sequence(np.arange(row_count))] if use_row_order else orders


def _generate_orders(
    times: Mapping[str, np.ndarray],
    factors: Mapping[tuple[str, ...], np.ndarray],
    dates: Sequence[str],
    use_row_order: bool,
) -> Iterator[Order]:
    """Yield orders by time within a factor, by time alone, and then by row within a factor."""
    without_time = []
    for series, codes in factors.items():
        level_count = codes.max() + 1
        if not 1 < level_count <= len(codes) / MIN_SERIES_LENGTH:
            continue
        has_time = False
        for name, values in times.items():
            if name not in series and _is_panel_time(values, codes, name in dates):
                has_time = True
                yield Order.from_sequence(np.lexsort((values, codes)), codes, name, series)
        if not has_time and use_row_order and level_count >= MIN_SERIES_COUNT:
            without_time.append((series, codes))
    for name, values in times.items():
        if _is_unsorted_time(values, name in dates):
            yield Order.from_sequence(np.argsort(values), time=name)
    for series, codes in without_time:
        yield Order.from_sequence(np.argsort(codes, kind="stable"), codes, series=series)


def _is_panel_time(values: np.ndarray, codes: np.ndarray, is_date: bool) -> bool:
    """Whether `values` never repeat within a series, and are dates or shared between series."""
    for rows in (slice(SCREENED_ROWS), slice(None)):
        distinct, ranks = np.unique(values[rows], return_inverse=True)
        if not is_date and len(distinct) > len(values) / 2:
            return False
        if not np.diff(np.sort(codes[rows] * len(distinct) + ranks)).all():
            return False
    return True


def _is_unsorted_time(values: np.ndarray, is_date: bool) -> bool:
    """Whether `values` are distinct dates or evenly spaced numbers, not already in row order."""
    steps = np.diff(values)
    if (steps > 0).all() or (steps < 0).all():
        return False
    steps = np.diff(np.sort(values))
    usual_step = np.median(steps)
    is_even = np.mean(abs(steps - usual_step) <= SPACING_TOLERANCE * usual_step) > 0.75
    return bool(steps.all() and (is_date or is_even))


def find_autocorrelation(
    residuals: Residuals,
    z: np.ndarray,
    orders: Sequence[Order],
    significance_level: float,
    detrending_dof: int,
) -> Autocorrelation | None:
    """Return the clearest autocorrelation of the studentised residuals `z`, of either sign.

    `detrending_dof` parameters were fitted to `z` afterwards, which biases it downward.
    An order with a time column is preferred to one without, which usually has the same pairs.
    """
    critical_z = -ndtri(significance_level / 2 / len(orders))
    tests = (_test_order(residuals, z, order, critical_z, detrending_dof) for order in orders)
    return max(
        filter(None, tests),
        key=lambda found: (found.order.time is not None, abs(found.z_score)),
        default=None,
    )


def _test_order(
    residuals: Residuals, z: np.ndarray, order: Order, critical_z: float, detrending_dof: int
) -> Autocorrelation | None:
    """Test one order; return None unless its correlation is both significant and material."""
    usable = residuals.usable
    is_usable = usable[order.previous] & usable[order.following]
    previous, following = order.previous[is_usable], order.following[is_usable]
    products, squares = _compute_pair_moments(z, previous, following)
    if len(products) < MIN_PAIRS or not squares.any():
        return None
    observed = products.sum() / squares.sum()
    # The sandwich estimate exceeds 1 / √pairs where neighbours share a large variance.
    sandwich_error = np.linalg.norm(products - observed * squares) / squares.sum()
    standard_error = max(len(products) ** -0.5, sandwich_error)
    threshold = max(critical_z * standard_error, MIN_CORRELATION)

    bias_bound = usable.sum() / residuals.dof - 1
    if abs(observed) + bias_bound < threshold:
        return None
    expected = 0.0
    if bias_bound > NEGLIGIBLE_BIAS:
        sample = np.random.default_rng(0).permutation(len(previous))[:MAX_SAMPLED_PAIRS]
        expected = residuals.compute_correlations(previous[sample], following[sample]).mean()
    if -threshold - detrending_dof / residuals.dof <= observed - expected <= threshold:
        return None
    # An isolated outlier attenuates a correlation, and so does omitting a run of large residuals.
    all_products, all_squares = _compute_pair_moments(z, order.previous, order.following)
    stronger = max if observed > expected else min
    estimate = stronger(observed, all_products.sum() / all_squares.sum())
    z_score = (observed - expected) / standard_error
    return Autocorrelation(
        order, _correct_bias(observed, expected), z_score, _correct_bias(estimate, expected)
    )


def _compute_pair_moments(
    z: np.ndarray, previous: np.ndarray, following: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's product and mean square."""
    return z[previous] * z[following], (z[previous] ** 2 + z[following] ** 2) / 2


def _correct_bias(observed: float, expected: float) -> float:
    """Return ρ, where residuals correlate by `expected` if ρ = 0 (Nickell 1981, to first order).

    With an effect for each series of T rows, they correlate by about ρ − (1 + ρ) / (T − 1).
    """
    correlation = (observed - expected) / max(1 - abs(expected), 1 - MAX_CORRELATION)
    return float(np.clip(correlation, -MAX_CORRELATION, MAX_CORRELATION))
