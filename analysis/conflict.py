"""Whether a prior that the user chose, or a vague one, conflicts with the data."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr

from plumbfit.analysis.mixture import Mixture
from plumbfit.inference.oracle.points import Points
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.query import Query
from plumbfit.models.blocks import Fixed, Horseshoe
from plumbfit.models.process import Process
from plumbfit.models.spec import Spec

SIZE = 1e-3  # the chance of a false alarm
LEAST_DRAG = 0.5  # posterior sds by which the prior must move a weight
MOST_TESTED = 1000  # coordinates, since the query about them is a dense matrix
MOST_VARIANCE = 1 - 1e-9  # of a posterior's over its prior's, so that 1 − v can divide
MOST_DRAWN_VARIANCE = 0.8  # the same from draws, whose own error would swamp a smaller 1 − v
RANK_CUTOFF = 1e-12  # least squares ignores directions whose singular values are this much smaller


def prior_conflict(posterior: Posterior) -> dict[str, str]:
    """A finding that names the weight which its prior drags furthest, if any is in conflict.

    In prior sds, a coordinate's posterior mean has the variance 1 − v before the data are seen,
    where v is its posterior variance. A mean that is too far out for that is in conflict.
    """
    spec = posterior.spec
    tested = _under_firm_priors(spec)[:MOST_TESTED]
    if not tested.size or not posterior.stats.n or posterior.by_likelihood:
        return {}
    theta = posterior.nodes.theta[[posterior.nodes.weight.argmax()]]
    sds = spec.sds(theta, tested)[0]
    in_prior_sds = np.zeros((len(tested), len(spec.names)))
    in_prior_sds[np.arange(len(tested)), tested] = 1 / sds
    query = Query(np.zeros(len(tested)), in_prior_sds)
    if posterior.route.gaussian:
        given = Mixture.over(posterior, query, Points.equal(theta))
        v = given.variances[0].clip(0, MOST_VARIANCE)
    else:
        given = Mixture.of(posterior, query)
        v = np.minimum(given.sd**2, MOST_DRAWN_VARIANCE)
    z = abs(given.mean) / np.sqrt(1 - v)
    bonferroni = 2 * ndtr(-z) * len(tested)
    drag = z * np.sqrt(v / (1 - v))  # from least squares to the posterior mean, in posterior sds
    suspect = (bonferroni < SIZE) & (drag > LEAST_DRAG)
    if not suspect.any():
        return {}

    unshrunk = _least_squares(posterior)
    mean = spec.written(posterior.mean)
    moved = abs(unshrunk - mean)[tested] / sds
    j = tested[suspect][moved[suspect].argmax()]
    finding = (
        f"the prior conflicts with the data: it drags {spec.names[j]} from {unshrunk[j]:.4g} "
        f"(least squares) to {mean[j]:.4g}; widen it, or leave it to the default"
    )
    return {"prior": finding}


def _least_squares(posterior: Posterior) -> np.ndarray:
    """The weights as written that the rows would give without any prior."""
    spec = posterior.spec
    root = posterior.stats.root
    working = np.linalg.lstsq(root[:, :-1], root[:, -1], rcond=RANK_CUTOFF)[0]
    return spec.written(spec.working.invert(working[None]))[0]


def _under_firm_priors(spec: Spec) -> np.ndarray:
    """The coordinates whose sd is not free to follow the data."""
    yielding = ("HalfStudentT", "evidence")
    firm = [i for i, hyper in enumerate(spec.hypers) if hyper.prior.family not in yielding]
    is_firm = np.zeros(len(spec.names), bool)
    for block in spec.blocks:
        if isinstance(block, Fixed):
            is_firm[block.columns] = True
        elif not isinstance(block, Process | Horseshoe):  # whose whole purpose is to shrink
            is_firm[block.governed_by(firm)] = True
    return np.flatnonzero(is_firm)
