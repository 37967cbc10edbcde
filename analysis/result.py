"""Result: a problem with its posterior. `Fit` is the door to one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plumbfit.analysis.problem import Problem
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.verifier.verdict import Check, Verdict


@dataclass(frozen=True)
class Remarks:
    """What a fit says unasked."""

    notes: tuple[str, ...]
    unchecked: str  # why the model was not checked against its rows, if it was not


@dataclass(frozen=True, eq=False)
class Result:
    """All that any question about a fit needs."""

    problem: Problem
    posterior: Posterior
    verdict: Verdict | None = None  # of a NUTS run
    audit: Check | None = None  # of the route, after the other methods
    remarks: Remarks | None = None  # those made before it was saved, when it still had its rows

    @property
    def design(self) -> Any:
        """The problem's Design or MatrixDesign."""
        return self.problem.design

    @property
    def method(self) -> str:
        """One of "nuts", "exact", "ml" and "reml"."""
        return self.posterior.method

    @property
    def mean(self) -> np.ndarray:
        """Of the weights as written."""
        return self.posterior.spec.written(self.posterior.mean)

    @property
    def log_evidence(self) -> float | None:
        """log p(t), if the fit is Bayesian, with proper priors, Gaussian noise and no horseshoe."""
        bayesian = not self.posterior.by_likelihood and self.problem.spec.proper
        known = bayesian and self.posterior.route.is_integrable
        return self.posterior.points.log_evidence if known else None

    @property
    def log_likelihood(self) -> float | None:
        """The maximum that `ml` or `reml` found."""
        return self.posterior.points.log_evidence if self.posterior.by_likelihood else None

    def holding(self, data: Any) -> Result:
        """The same result, with `data` as its rows. None is no change."""
        if data is None:
            return self
        problem, posterior = self.problem.holding(data), self.posterior
        if problem.needs_rows:  # and so does its route, in their new order
            posterior = replace(posterior, route=problem.route_under(posterior.spec), settled=None)
        return replace(self, problem=problem, posterior=posterior)
