"""Whether the chains mixed: R-hat, bulk ESS and divergences. These withhold a pass, but never fail.

ArviZ takes about a millisecond for each quantity. So a cheap screen ranks them all, and ArviZ
diagnoses the worst few. If those come anywhere near a limit, it diagnoses many more.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from plumbfit.inference.verifier.diagnostics import diagnose
from plumbfit.inference.verifier.verdict import Check

LEAST_ESS = 400
MOST_RHAT = 1.02
# The screen's order is noisy, so the rest are trusted only if the worst few are this healthy.
SAFE_ESS = 2 * LEAST_ESS
SAFE_RHAT = 1.01
FEW_HYPERS = 3
FEW_WEIGHTS = 2  # the stickiest, and the one on which the chains agree least
MANY = 50  # of each kind
MEDIAN_DRAWS = 128  # enough to put a median near the middle, which is all that the screen needs
SCREENED = 256  # quantities at a time

Named = Mapping[str, np.ndarray]


def check_mixing(hypers: Named, weights: Named, effects: Named | None = None) -> list[Check]:
    """The highest R-hat and the least ESS found in these named draws, each (chain, draw)."""
    kinds = [_worst_first(draws) for draws in (hypers, weights, effects or {})]
    if not any(kinds):
        return []
    counts = zip(kinds, (FEW_HYPERS, FEW_WEIGHTS, FEW_WEIGHTS), strict=True)
    names, rhat, ess = _diagnosed([one for ranked, few in counts for one in ranked[:few]])
    if rhat.max() > SAFE_RHAT or ess.min() < SAFE_ESS:
        names, rhat, ess = _diagnosed([one for ranked in kinds for one in ranked[:MANY]])

    among = ""
    if len(names) < sum(map(len, kinds)):
        among = f" of the {len(names)} slowest"
    high = rhat.argmax()
    highest = f"{names[high]} has the highest{among}, {rhat[high]:.4f}; at most {MOST_RHAT} passes"
    low = ess.argmin()
    least = f"{names[low]} has the least{among}, {ess[low]:,.0f}; at least {LEAST_ESS} passes"
    return [
        _required("R-hat", names[high], rhat[high] <= MOST_RHAT, highest),
        _required("ESS", names[low], ess[low] >= LEAST_ESS, least),
    ]


def check_divergences(diverging: np.ndarray) -> Check:
    """Whether the sampler got through with no divergent transition."""
    count = int(diverging.sum())
    return _required("divergences", "sampler", count == 0, f"{count:,} of the transitions diverged")


def _required(check: str, quantity: str, met: bool, finding: str) -> Check:
    return Check(check, quantity, "pass" if met else "inconclusive", finding)


def _diagnosed(named: list[tuple[str, np.ndarray]]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The names, R-hats and ESSs. What never moves has an infinite R-hat, and is worth one draw."""
    names, series = zip(*named, strict=True)
    table = diagnose(np.dstack(series), ("r_hat", "ess_bulk"))
    rhat = np.where(np.isnan(table["r_hat"]), np.inf, table["r_hat"])
    ess = np.where(np.isnan(table["ess_bulk"]), 1, table["ess_bulk"])
    return list(names), rhat, ess


def _worst_first(draws: Named) -> list[tuple[str, np.ndarray]]:
    """The named draws, taken in turn from the stickiest and from those whose chains differ most."""
    named, series = list(draws.items()), list(draws.values())
    if len(named) < 2:
        return named
    runs = (np.stack(series[k : k + SCREENED]) for k in range(0, len(series), SCREENED))
    stickiness, disagreement = np.hstack([_screened(x) for x in runs])
    in_turn = np.column_stack([np.argsort(-stickiness), np.argsort(-disagreement)]).ravel()
    return [named[k] for k in dict.fromkeys(in_turn.tolist())]


def _screened(x: np.ndarray) -> np.ndarray:
    """(2, quantity): how sticky each of (quantity, chain, draw) is, and how far its chains differ.

    Like ranks, the screen ignores outliers: it asks only whether a draw is above the median, and
    whether it is in the half that is farther from the median.
    """
    deviations = x - _rough_median(x)
    above = deviations > 0
    distances = abs(deviations)
    far = distances > _rough_median(distances)
    stickiness = np.count_nonzero(above[..., 1:] == above[..., :-1], axis=(1, 2))  # at lag one
    return np.array([stickiness, np.maximum(_disagreement(above), _disagreement(far))])


def _rough_median(x: np.ndarray) -> np.ndarray:
    """(quantity, 1, 1) from (quantity, chain, draw)."""
    pooled = x.reshape(len(x), -1)
    step = max(pooled.shape[1] // MEDIAN_DRAWS, 1)
    return np.median(pooled[:, ::step], axis=1)[:, None, None]


def _disagreement(events: np.ndarray) -> np.ndarray:
    """The variance, between half chains, of how often each event (event, chain, draw) happens."""
    half = events.shape[2] // 2
    halves = events[..., : 2 * half].reshape(len(events), -1, half)
    return halves.mean(axis=2).var(axis=1)
