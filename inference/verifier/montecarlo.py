"""Whether averages over Markov chains differ from zero by more than Monte Carlo error."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import special

from plumbfit.inference.verifier.diagnostics import autocorrelation_time

LEAST_BATCHES = 12  # with fewer, the Monte Carlo error is itself unknown
MOST_BATCHES = 128  # more would add cost, and little power
SPAN = 3  # autocorrelation times in a batch
MISSED = 0.05  # how often an error of the stated length may go unnoticed
STICKY_STEP = 4  # about a horseshoe's autocorrelation time, so that more draws would add little
LEAST_THINNED = 128  # draws that are tested, however dear each one is
LEAST_PER_CHAIN = 8  # of thinned draws
TINY = 1e-300  # keeps a logarithm or a quotient finite


def thinning(shape: tuple[int, ...], affordable: float, sticky: bool = False) -> int:
    """The step between tested draws that leaves about as many as are affordable."""
    chains, draws = shape[:2]
    if sticky:
        affordable = min(affordable, chains * draws / STICKY_STEP)
    step = chains * draws / max(affordable, LEAST_THINNED)
    return int(np.clip(step, 1, max(draws // LEAST_PER_CHAIN, 1)))


def rank_time(draws: np.ndarray) -> np.ndarray:
    """For each quantity in (chain, draw, k), the slower time of its ranks' scores and squares."""
    scores = rank_scores(draws)
    return np.maximum(autocorrelation_time(scores), autocorrelation_time(scores**2))


def rank_scores(draws: np.ndarray) -> np.ndarray:
    """Each quantity in (chain, draw, k) as the normal scores of its ranks."""
    return np.dstack([_rank_scores(draws[..., k]) for k in range(draws.shape[2])])


def _rank_scores(x: np.ndarray) -> np.ndarray:
    """The normal score of each value's rank. Ties share their mean rank."""
    _, which, counts = np.unique(x, return_inverse=True, return_counts=True)
    twice_rank = 2 * counts.cumsum() - counts - 1  # counting from zero
    return _blom(x.size)[twice_rank][which].reshape(x.shape)


@lru_cache(maxsize=2)
def _blom(n: int) -> np.ndarray:
    """Blom's normal scores of the ranks 1, 1½, 2, ..., n."""
    return special.ndtri((np.arange(2 * n - 1) / 2 + 5 / 8) / (n + 1 / 4))


@dataclass(frozen=True)
class Evidence:
    """One test: the chance of so large an average, and that average's standard error."""

    p: float
    error: float  # the standard error of one component, in the series' own units
    dof: tuple[float, float]

    def detectable(self, size: float) -> float:
        """The length of an offset that a test of this size finds 19 times in 20."""
        threshold = special.fdtri(*self.dof, 1 - size)
        noncentrality = special.ncfdtrinc(*self.dof, MISSED, threshold)
        return float(self.error * np.sqrt(noncentrality))


@dataclass(frozen=True)
class Batches:
    """Runs of consecutive draws, long enough that only neighbours are correlated."""

    chains: int
    each: int  # batches in a chain
    length: int

    @classmethod
    def of(cls, shape: tuple[int, ...], time: float) -> Batches | None:
        """The batches for draws with this autocorrelation time; None if they would be too few."""
        chains, draws = shape[:2]
        each = int(draws / (SPAN * max(time, 1)))
        each = min(each, max(MOST_BATCHES // chains, 1))
        if chains * each < LEAST_BATCHES:
            return None
        return cls(chains, each, draws // each)

    def split(self, x: np.ndarray) -> np.ndarray:
        """(batches, length, k) from (chain, draw, k)."""
        kept = x[:, -self.each * self.length :]
        return kept.reshape(self.chains * self.each, self.length, -1)

    def test(self, means: np.ndarray, least: float = 0.0, extra: float = 0.0) -> Evidence:
        """Whether the series behind these batch means (batches, ...) all have mean zero.

        The statistic is the squared length of the grand mean, so no rotation changes it. It is
        divided by its own expectation, and referred to an F with Satterthwaite's degrees of
        freedom. One draw's total variance counts as at least `least`; `extra` is variance in the
        reference itself.
        """
        B = len(means)
        means = means.reshape(B, -1)
        grand = means.mean(axis=0)
        centred = means - grand
        gram = centred @ centred.T
        variance = np.trace(gram) / (B - 1)

        # Estimate tr(Λ²) / tr(Λ)², the inverse of the number of directions that vary.
        ratio = np.sum((gram / np.trace(gram)) ** 2) if variance else 1.0
        spread = np.clip(((B - 1) * ratio - 1) / (B - 1 - ratio), 1 / len(grand), 1)

        # Neighbours' covariance may only widen the error, and being noisy it is rounded up.
        same_chain = np.arange(1, B) % self.each > 0
        neighbours = np.diagonal(gram, 1)[same_chain].sum() / (B - 1)
        neighbours += same_chain.sum() * variance / B**2  # the bias from centring
        variance += max(2 * neighbours, 0) + variance * np.sqrt(spread / B) / 2

        total = max(variance, least / self.length) / B + extra
        dof = (1 / spread, (B - 1) / spread)
        p = special.fdtrc(*dof, grand @ grand / total) if total else 0.0
        return Evidence(float(p), float(np.sqrt(total * spread)), dof)

    def test_variance(self, squares: np.ndarray, least: float, extra: float = 0.0) -> Evidence:
        """Whether batch means of squares average one. On the log scale, which removes most skew."""
        mean = max(squares.mean(), TINY)
        return self.test(np.log(mean) + squares / mean - 1, least, extra)


def proportion(share: float, n: float, p: float) -> float:
    """The two-sided binomial chance of this share of hits among n effective draws."""
    hits = share * n
    below = special.betainc(max(n - hits, 1e-9), hits + 1, 1 - p)
    above = special.betainc(max(hits, 1e-9), n - hits + 1, p)
    return float(min(1, 2 * min(below, above)))
