"""Leave-out scores that allow for hyperparameters having been tuned on the rows left out.

A score at the tuned θ flatters the model, by about one nat for each hyperparameter.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from plumbfit.analysis.scores import LeftOut, by_group, by_row
from plumbfit.design.stats import Rows
from plumbfit.inference.oracle.climbing import NEWTON_UP_TO
from plumbfit.inference.oracle.exact import Oracle, tune
from plumbfit.inference.oracle.likelihood import estimate
from plumbfit.inference.oracle.points import Points
from plumbfit.inference.oracle.posterior import NUDGE, Posterior
from plumbfit.inference.oracle.relevance import own_scales
from plumbfit.inference.oracle.routes import route_on
from plumbfit.models.correlated import Serial
from plumbfit.models.spec import Spec

REFITS = 20  # times that the hyperparameters are tuned again, at most, unless that is quick
SECONDS = 10.0  # for those, where the noise has many hyperparameters
EVALUATIONS = 10  # about, in tuning again, for each pair of hyperparameters
ARD_EVALUATIONS, ARD_OVERHEAD = 300, 1e-4  # ard's search costs so many, with these seconds on each
STEADY = 0.1  # nats of flattery up to which one Newton step measures it
UNRELIABLE = 1.0  # nats of flattery beyond which a score that was not refitted is in doubt
DRAWS = 1000  # that the points of any hyperparameters with priors are worth


def retuned(
    posterior: Posterior,
    scores: LeftOut,
    score: Callable[[Posterior], LeftOut],
    rows: Callable[[], Rows] | None,
    codes: np.ndarray | None,
) -> LeftOut:
    """Correct the scores of each fold: a row, or a group of rows with one of the `codes`.

    `score` gives every fold's under any posterior, and `rows` all rows, if they can be held.
    """
    density = scores.log_density.copy()
    if rows and _jumps(posterior.spec):
        flattery = np.full(len(density), np.inf)
        order = np.argsort(density, kind="stable")  # so that the rows' own order does not matter
        count = min(_refits(posterior), len(order))
        refits = [np.sort(order[k::count]) for k in range(count)]
    else:
        flattery = _flattery(posterior, score)
        density -= flattery
        evaluations = EVALUATIONS * len(posterior.spec.tuned) ** 2
        affordable = posterior.route.evaluations_in(SECONDS) / evaluations
        many = len(posterior.spec.tuned) > NEWTON_UP_TO
        worst = np.argsort(-flattery)[: int(min(REFITS, affordable)) if many else REFITS]
        refits = [np.array([fold]) for fold in worst if flattery[fold] > STEADY]
    if rows and refits:
        held = rows()
        for folds in refits:
            try:
                density[folds] = _without(posterior, held, codes, folds)
            except ValueError:  # the other rows cannot be fitted, so the score stays in doubt
                flattery[folds] = np.inf
            else:
                flattery[folds] = 0
    trust = np.where(flattery > UNRELIABLE, 0, scores.reweighting)
    return replace(scores, log_density=density, reweighting=trust)


def _refits(posterior: Posterior) -> int:
    """How many times to tune again. Where ard has its own quick search, as often as time allows."""
    if posterior.by_likelihood or not own_scales(posterior.spec):
        return REFITS
    return max(int(posterior.route.evaluations_in(SECONDS, ARD_OVERHEAD) / ARD_EVALUATIONS), REFITS)


def _jumps(spec: Spec) -> bool:
    """Whether the optimum may jump as rows come and go, as when each weight has its own sd."""
    if len(set(spec.tuned) - set(spec.noise.others)) > NEWTON_UP_TO:
        return True
    weights_governed = (sum(len(b.governed_by([i])) for b in spec.blocks) for i in spec.tuned)
    return 1 in weights_governed


def _flattery(posterior: Posterior, score: Callable[[Posterior], LeftOut]) -> np.ndarray:
    """gᵀ A g for each fold, where g is its score's slope in θ and A the covariance of θ's estimate.

    Leaving the fold out moves the optimum by about −A g, and so its score by that much.
    """

    def at(theta: np.ndarray) -> np.ndarray:
        return score(posterior.moved(Points.equal(theta[None]))).log_density

    centre = at(posterior.centre)
    flattery = np.zeros(len(centre))
    if posterior.nudged:
        for theta in posterior.nudged.theta:
            flattery += ((at(theta) - centre) / NUDGE) ** 2
    return flattery


def _without(
    posterior: Posterior, rows: Rows, codes: np.ndarray | None, folds: np.ndarray
) -> np.ndarray:
    """Some folds' scores, in rising order of fold, at the θ that the other rows tune."""
    spec = posterior.spec
    inside = np.isin(np.arange(len(rows)) if codes is None else codes, folds)
    rest = route_on(spec, rows[~inside])
    optimum = estimate(rest, posterior.method) if posterior.by_likelihood else tune(rest, DRAWS)
    points = Points.equal(optimum.theta[None])
    if spec.free:
        points = Oracle.of(posterior.route.under(spec.holding(optimum.theta)), DRAWS).points
    moved = posterior.moved(points)
    if codes is None and isinstance(spec.noise, Serial):  # a row's score needs its neighbours
        return by_row(moved, rows).log_density[inside]
    if codes is None:
        return by_row(moved, rows[inside]).log_density
    return by_group(moved, rows[inside], np.searchsorted(folds, codes[inside])).log_density
