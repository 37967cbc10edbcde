"""Tests of residuals for each kind of misfit.

One fault shows in several ways: a missed bend looks like runs, and unequal variance like heavy
tails. So each fault that is found is taken out of the residuals, or allowed for, in later tests.

Throughout, `raw` are the residuals over their common sd and `z` the studentised ones, both
(rows,), and `usable` is a mask of the rows that count.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtr, chdtrc, fdtrc, log_ndtr, ndtri

from plumbfit.analysis.autocorrelation import Autocorrelation, Order, find_autocorrelation
from plumbfit.analysis.residuals import Residuals

SIZE = 2e-3  # the chance of a false alarm, for each kind of finding

# With enough rows any departure is significant, so a finding must also be this large.
LEAST_TREND = 0.3  # the range of the bins' means, in sds
LEAST_RATIO = 1.5  # the greatest of the bins' sds over the least
LEAST_SKEW = 0.5
LEAST_KURTOSIS = 0.7  # either way from the normal's
LEAST_NOISE_ERROR = 0.1  # as a share of a noise sd that was given

LEAST_ROWS = {"trend": 9, "autocorrelation": 10, "variance": 16, "distribution": 10}
WILD = 20.0  # sds; such a row is named even among heavy tails
LOPSIDED = 0.1  # the difference between the two halves of the middle 80%, as a share of it
MOST_NAMED = 5  # outliers in one finding

ROWS_PER_BIN = 10  # as far as the next two allow
FEWEST_BINS = 3  # that can show a bend
MOST_BINS = 8
LEAST_IN_BIN = 3  # a bin with fewer rows joins the largest

FITTED_DECIMALS = 10  # fitted values that agree to so many places differ only by rounding
DEVIATION_DECIMALS = 9  # the same for residuals' deviations from a median
LEAST_SQUARES = 1e-12  # left within the bins, so that an F ratio is finite
LEAST_SD = 1e-3  # of a bin, so that residuals can be divided by it
MOST_DISTANCE = 10  # Anderson and Darling's; far past it the formula for its tail turns upward


@dataclass(frozen=True, eq=False)
class Covariate:
    """A predictor or the fitted values, along which the residuals' mean and sd should not vary."""

    name: str
    x: np.ndarray  # (rows,)
    category: bool = False  # whether x holds the codes of levels
    fitted: bool = False  # whether x is the fit's own curve

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """Which distinct value each row has, and each value's rank between zero and one."""
        _, which, counts = np.unique(self.x, return_inverse=True, return_counts=True)
        return which, (counts.cumsum() - counts / 2) / len(which)

    @property
    def ranks(self) -> np.ndarray | None:
        """Each row's rank between zero and one, or None if each value has a bin to itself."""
        which, ranks = self._distinct
        if self.category or len(ranks) <= MOST_BINS:
            return None
        return ranks[which]

    @cached_property
    def bins(self) -> np.ndarray:
        """Each row's bin, from zero: its level, or one of a few ranges of about equal counts."""
        ranks = self.ranks
        if ranks is None:
            bins, _ = self._distinct
        else:
            count = np.clip(len(ranks) // ROWS_PER_BIN, FEWEST_BINS, MOST_BINS)
            bins = (ranks * count).astype(int)
        counts = np.bincount(bins)
        bins = np.where(counts[bins] < LEAST_IN_BIN, counts.argmax(), bins)
        without_gaps = np.cumsum(np.bincount(bins) > 0) - 1
        return without_gaps[bins]

    @property
    def bin_count(self) -> int:
        """How many bins there are."""
        return int(self.bins.max()) + 1

    def means(self, values: np.ndarray, usable: np.ndarray) -> np.ndarray:
        """(bins,): the mean of each bin's usable values, or zero if it has none."""
        sums = np.bincount(self.bins, np.where(usable, values, 0))
        counts = np.bincount(self.bins, usable)
        return sums / np.maximum(counts, 1)

    def squares_between(self, values: np.ndarray, usable: np.ndarray) -> float:
        """The sum of squares between the bins, as in a one-way analysis of variance."""
        deviations = self.means(values, usable) - values[usable].mean()
        counts = np.bincount(self.bins, usable)
        return float(counts @ deviations**2)

    def detrended(self, values: np.ndarray, usable: np.ndarray) -> np.ndarray:
        """The values less a straight line in each bin."""
        x = self.x - self.means(self.x, usable)[self.bins]
        variances = self.means(x**2, usable)
        slopes = self.means(x * values, usable) / np.where(variances > 0, variances, 1)
        return values - self.means(values, usable)[self.bins] - slopes[self.bins] * x


@dataclass(frozen=True)
class Outcome:
    """What was found and what could not be tested, each in words by its kind."""

    findings: dict[str, str] = field(default_factory=dict)
    untested: dict[str, str] = field(default_factory=dict)
    uneven: tuple[Covariate, ...] = ()  # along which the sd changes, the clearest first
    heavy_tailed: bool = False
    bent: Covariate | None = None  # along which the mean changes
    autocorrelation: Autocorrelation | None = None


class _Explained(NamedTuple):
    """A sum of squares that some pattern explains, with the pattern's degrees of freedom."""

    squares: float
    dof: int


class _Pattern(NamedTuple):
    """A mean or an sd that changes along a covariate by more than chance allows."""

    along: Covariate
    by_bin: np.ndarray  # the residuals' mean, or their sd, in each bin
    squares: float  # that it explains, by which the clearest of several is chosen


def examine(
    residuals: Residuals, along: Sequence[Covariate], names: Sequence[Any], orders: Sequence[Order]
) -> Outcome:
    """Test for a trend, autocorrelation, unequal variance, the wrong shape and outliers.

    `names` are the rows'. `orders` is empty if the rows are sorted by the target and have no time.
    """
    usable = residuals.usable
    dof = residuals.dof
    findings: dict[str, str] = {}
    untested = _untestable(int(usable.sum()), "" if orders else "the rows are sorted by the target")
    along = [d for d in (_fitted_values(residuals), *along) if d.bin_count > 1]
    raw = residuals.raw / residuals.scale
    z = residuals.studentised

    trend = None if "trend" in untested else _trend(raw, usable, along, dof)
    if trend:
        z = _without_trend(z, raw, usable, trend.along)

    serial = None
    if "autocorrelation" not in untested:
        detrending_dof = 2 * trend.along.bin_count if trend else 0
        serial = find_autocorrelation(residuals, z, orders, SIZE, detrending_dof)
    if serial:
        findings["autocorrelation"] = _describe_autocorrelation(serial, trend)
    lag = serial.correlation if serial else 0.0
    # How many residuals are worth one independent one, in a test of their means or their squares.
    mean_inflation = max((1 + lag) / (1 - lag), 1)
    square_inflation = usable.sum() / dof * (1 + lag**2) / (1 - lag**2)

    spreads = [] if "variance" in untested else _spreads(z, usable, along, square_inflation)
    spreads.sort(key=lambda pattern: -pattern.squares)
    spread = _clearest(spreads)
    if spread:
        sds = spread.by_bin
        findings["variance"] = (
            f"the noise has unequal variance: its sd changes {sds.max() / sds.min():.1f}-fold "
            f"along {spread.along.name}, so intervals are too narrow in places"
        )
        untested["distribution"] = "unequal variance would explain any shape"
        z = z / sds[spread.along.bins]
        raw = raw / sds[spread.along.bins]
        raw /= np.sqrt(np.sum(raw[usable] ** 2) / dof)

    if trend:  # it is reported only if autocorrelation and unequal variance do not explain it
        trend = _trend(raw, usable, along, dof, mean_inflation)
    if trend:
        findings["trend"] = (
            f"the residuals' mean varies by {np.ptp(trend.by_bin):.1f} sd along "
            f"{trend.along.name}: the curve misses some structure"
        )

    limit = residuals.limit(SIZE)
    if spread or trend:  # they were taken out only roughly
        limit *= LEAST_RATIO
    far = abs(z) > limit
    heavy_tailed = False
    if "distribution" not in untested and not _looks_normal(z[usable & ~far], square_inflation):
        shape, heavy_tailed = _shape(z[np.where(far, abs(z) < WILD, usable)])
        if shape:
            findings["distribution"] = (
                f"the residuals are not normal but {shape}, so intervals for new rows are misshapen"
            )
            far = abs(z) > WILD
    if far.any():
        findings["outliers"] = _outliers(z, np.flatnonzero(far), names)
    uneven = tuple(pattern.along for pattern in spreads)
    return Outcome(findings, untested, uneven, heavy_tailed, trend.along if trend else None, serial)


def wrong_noise(residuals: Residuals) -> dict[str, str]:
    """For a noise sd that was given: a finding, if a χ² test says the residuals have another."""
    dof = residuals.dof
    ratio = residuals.scale
    squares = dof * ratio**2
    p = 2 * min(chdtr(dof, squares), chdtrc(dof, squares))
    if p >= SIZE or abs(ratio - 1) < LEAST_NOISE_ERROR:
        return {}
    return {"distribution": f"the residuals are {ratio:.2g} times as large as the noise sd given"}


def _untestable(n: int, unordered: str) -> dict[str, str]:
    """The kinds of misfit that n usable rows cannot be tested for, with the reasons."""
    reasons = {kind: f"it needs {least} rows" for kind, least in LEAST_ROWS.items() if n < least}
    if unordered:
        reasons.setdefault("autocorrelation", unordered)
    return reasons


def _fitted_values(residuals: Residuals) -> Covariate:
    """The population's curve, rounded so that rows with the same predictors tie."""
    largest = abs(residuals.fitted).max() or 1
    rounded = np.round(residuals.fitted / largest, FITTED_DECIMALS)
    return Covariate("the fitted values", rounded, fitted=True)


def _clearest(patterns: Sequence[_Pattern]) -> _Pattern | None:
    return max(patterns, key=lambda pattern: pattern.squares, default=None)


# The mean.


def _trend(
    raw: np.ndarray,
    usable: np.ndarray,
    along: Sequence[Covariate],
    dof: float,
    inflation: float = 1.0,
) -> _Pattern | None:
    """The clearest change in the mean, by F tests between the bins and for a single bend."""
    found = []
    for covariate in along:
        x = covariate.x[usable]
        values = raw
        if covariate.fitted:  # shrinkage leaves the residuals a slope along its own curve
            values = np.zeros(len(raw))
            values[usable] = _less_line(raw[usable], x)

        tests = [_Explained(covariate.squares_between(values, usable), covariate.bin_count - 1)]
        if (ranks := covariate.ranks) is not None:
            bend = _less_line((ranks[usable] - 0.5) ** 2, x)
            tests.append(_Explained(_squares_of_line(values[usable], bend), 1))
        least_p = min(_f_test(test, dof, inflation) for test in tests)
        bonferroni = least_p * len(tests) * len(along)

        means = covariate.means(values, usable)
        if bonferroni < SIZE and np.ptp(means) > LEAST_TREND:
            found.append(_Pattern(covariate, means, max(test.squares for test in tests)))
    return _clearest(found)


def _f_test(explained: _Explained, dof: float, inflation: float) -> float:
    """The p value of a pattern, in residuals that are scaled so that their squares sum to `dof`."""
    dof_left = dof - explained.dof
    if dof_left < 1:
        return 1.0
    squares_left = max(dof - explained.squares, LEAST_SQUARES)
    ratio = (explained.squares / explained.dof) / (squares_left / dof_left)
    return float(fdtrc(explained.dof, dof_left, ratio / inflation))


def _without_trend(
    z: np.ndarray, raw: np.ndarray, usable: np.ndarray, along: Covariate
) -> np.ndarray:
    """The studentised residuals with a trend taken out, scaled again to a mean square of one."""
    share_left = np.divide(along.detrended(raw, usable), raw, np.zeros(len(raw)), where=raw != 0)
    z = z * share_left
    return z / (np.sqrt(np.mean(z[usable] ** 2)) or 1)


def _less_line(values: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The values less their least-squares line in x."""
    values = values - values.mean()
    x = x - x.mean()
    return values - x * (x @ values) / (x @ x or 1)


def _squares_of_line(values: np.ndarray, x: np.ndarray) -> float:
    """The sum of squares that a straight line in x explains."""
    x = x - x.mean()
    return float((x @ values) ** 2 / (x @ x or 1))


# The order.


def _describe_autocorrelation(serial: Autocorrelation, trend: _Pattern | None) -> str:
    """Return the finding for `serial`, which was measured after removing any `trend`."""
    detail = f"lag-one correlation {serial.estimate:.2f}"
    if trend:
        detail += f", with a trend in {trend.along.name} taken out"
    consequence = "rows are not independent, or a trend is missed, so intervals are too narrow"
    if serial.correlation < 0:
        consequence = "successive rows alternate about the curve, so intervals have the wrong width"
    return f"the residuals are autocorrelated in {serial.order.label} ({detail}): {consequence}"


# The variance.


def _spreads(
    z: np.ndarray, usable: np.ndarray, along: Sequence[Covariate], inflation: float
) -> list[_Pattern]:
    """The changes in the sd, by rank tests on Fligner and Killeen's scores.

    Each row's deviation from its bin's median is replaced by the half-normal quantile of its rank.
    The bins' mean squared scores are compared by Bartlett's statistic, which is sensitive to a bin
    with a small sd, and the scores are tested for a steady rise or fall.
    """
    n = usable.sum()
    half_normal = ndtri(0.5 + np.arange(1, n + 1) / (2 * n + 2))
    found = []
    for covariate in along:
        deviations = _from_medians(z, usable, covariate)
        scores = np.zeros(len(z))
        scores[usable] = _by_rank(deviations[usable].round(DEVIATION_DECIMALS), half_normal)
        statistic = _compute_bartlett_statistic(scores, usable, covariate) / inflation
        tests = [_Explained(statistic, covariate.bin_count - 1)]
        scores /= np.sqrt(scores[usable].var() * inflation) or 1
        if (ranks := covariate.ranks) is not None:
            tests.append(_Explained(_squares_of_line(scores[usable], ranks[usable]), 1))
        least_p = min(chdtrc(test.dof, test.squares) for test in tests)
        bonferroni = least_p * len(tests) * len(along)

        sds = np.sqrt(covariate.means(deviations**2, usable)).clip(LEAST_SD)
        if bonferroni < SIZE and sds.max() > LEAST_RATIO * sds.min():
            found.append(_Pattern(covariate, sds, max(test.squares for test in tests)))
    return found


def _compute_bartlett_statistic(
    scores: np.ndarray, usable: np.ndarray, covariate: Covariate
) -> float:
    """Return Bartlett's χ² for equal mean squares of `scores` in the bins of `covariate`."""
    dofs = np.bincount(covariate.bins, usable) - 1
    squares = np.bincount(covariate.bins, scores**2)[dofs > 0]
    dofs = dofs[dofs > 0]
    if len(dofs) < 2:
        return 0.0
    statistic = dofs @ np.log(squares.sum() / dofs.sum() / (squares / dofs))
    correction = 1 + (np.sum(1 / dofs) - 1 / dofs.sum()) / (3 * (len(dofs) - 1))
    return float(statistic / correction)


def _from_medians(z: np.ndarray, usable: np.ndarray, covariate: Covariate) -> np.ndarray:
    """Each residual's distance from the median of its bin."""
    members = (z[usable & (covariate.bins == b)] for b in range(covariate.bin_count))
    medians = np.array([np.median(inside) if inside.size else 0 for inside in members])
    return abs(z - medians[covariate.bins])


def _by_rank(values: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Give the kth least value the kth score. Values that tie share the mean of theirs."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    starts = counts.cumsum() - counts
    shared = np.add.reduceat(scores, starts) / counts
    return shared[which]


# The shape.


def _looks_normal(z: np.ndarray, inflation: float) -> bool:
    """Whether the residuals pass Anderson and Darling's test of normality."""
    n = len(z)
    x = np.sort(z - z.mean())
    if not x.any():
        return True
    x /= x.std(ddof=1)
    distance = -n - np.arange(1, 2 * n, 2) @ (log_ndtr(x) + log_ndtr(-x[::-1])) / n
    # Stephens's correction and his formula for the tail, for a mean and an sd that are estimated.
    distance *= 1 + 0.75 / n + 2.25 / n**2
    distance = min(distance / inflation, MOST_DISTANCE)
    p = np.exp(1.2937 - 5.709 * distance + 0.0186 * distance**2)
    return bool(p >= SIZE)


def _shape(z: np.ndarray) -> tuple[str, bool]:
    """In words, any departure from the normal that matters; and whether it is heavy tails."""
    x = (z - z.mean()) / z.std()
    skew = np.mean(x**3)
    kurtosis = np.mean(x**4) - 3
    # A few far rows on one side give heavy tails a skewness too, but leave the middle symmetric.
    low, middle, high = np.quantile(x, [0.1, 0.5, 0.9])
    lopsided = abs(high + low - 2 * middle) > LOPSIDED * (high - low)
    if abs(skew) > LEAST_SKEW and (lopsided or kurtosis < LEAST_KURTOSIS):
        side = "right" if skew > 0 else "left"
        return f"skewed to the {side} (skewness {skew:.1f})", False
    if abs(kurtosis) > LEAST_KURTOSIS:
        tails = "heavy" if kurtosis > 0 else "light"
        return f"{tails}-tailed (excess kurtosis {kurtosis:.1f})", bool(kurtosis > 0)
    return "", False


def _outliers(z: np.ndarray, far: np.ndarray, names: Sequence[Any]) -> str:
    """The finding for the rows at the positions `far`, the worst first."""
    far = far[np.argsort(-abs(z[far]))]
    shown = ", ".join(f"row {names[i]} ({z[i]:+.3g} sd)" for i in far[:MOST_NAMED])
    if len(far) > MOST_NAMED:
        shown += f" and {len(far) - MOST_NAMED:,} more"
    what = "an outlier" if len(far) == 1 else "outliers"
    return f"{what}, far from what the other rows predict: {shown}; look for a mistake"
