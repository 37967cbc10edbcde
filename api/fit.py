"""Fit: a model with its posterior, whichever method computed it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import pandas as pd

from plumbfit import printing
from plumbfit.analysis import (
    checking,
    comparison,
    drawing,
    explained,
    fitting,
    means,
    notes,
    prediction,
    significance,
    summaries,
    validation,
)
from plumbfit.analysis.grids import Names
from plumbfit.analysis.links import tails
from plumbfit.analysis.loo import loo
from plumbfit.analysis.newrows import Groups
from plumbfit.analysis.result import Remarks, Result
from plumbfit.inference.oracle.posterior import Posterior, Tuning
from plumbfit.inference.verifier.verdict import Check, Verdict
from plumbfit.progress import stage

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.figure import Figure
    from xarray import DataTree


class ModelCheck(checking.Examination):
    """What `Fit.check` found, with its figure."""

    @cached_property
    def figure(self) -> Figure:
        """Residuals, LOO-PIT and ArviZ's predictive check."""
        from plumbfit.plots import plot

        return plot(self.result, "check")


class Validation(validation.Validation):
    """What `Model.validate` found, with its plot."""

    def plot(self) -> Figure:
        """Forecasts against time, or predictions against the truth; and their calibration."""
        from plumbfit.plots.validation import validation

        return validation(self)


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """An immutable result, with the `model` that it came from."""

    model: Any  # a Model, which stands above this module
    result: Result

    @property
    def method(self) -> str:
        """One of "nuts", "exact", "ml" and "reml"."""
        return self.result.method

    @property
    def posterior(self) -> Posterior:
        """The points of θ and the draws, in the oracle's own terms."""
        return self.result.posterior

    @property
    def verdict(self) -> Verdict | None:
        """After NUTS: whether the draws match the exact posterior."""
        return self.result.verdict

    @property
    def audit(self) -> Check | None:
        """After the other methods: how the fast route compared with a plain one."""
        return self.result.audit

    @property
    def mean(self) -> pd.Series:
        """The weights' posterior mean, or their estimate. Given θ it is also the MAP."""
        return pd.Series(self.result.mean, self.posterior.spec.names, name="mean")

    @property
    def cov(self) -> pd.DataFrame:
        """The weights' covariance."""
        names = self.posterior.spec.names
        return pd.DataFrame(self.posterior.cov, names, names, copy=True)

    @property
    def hyper(self) -> Mapping[str, float]:
        """Each hyperparameter's estimate or posterior mean."""
        return summaries.hyper_means(self.posterior)

    @property
    def tuning(self) -> Tuning | None:
        """After a maximisation: the effective number of parameters, convergence and boundaries."""
        return self.posterior.tuning

    @property
    def log_evidence(self) -> float | None:
        """log p(t), with tuned hyperparameters at their optimum; None if a prior is improper."""
        return self.result.log_evidence

    @property
    def log_likelihood(self) -> float | None:
        """The maximum that `ml` or `reml` found, with lme4's constants."""
        return self.result.log_likelihood

    @stage("summarising")
    def summary(self, *, prob: float = 0.95) -> pd.DataFrame:
        """The weights and hyperparameters, with ArviZ's diagnostics after NUTS."""
        return summaries.summary(self.posterior, tails(prob))

    @stage("predicting")
    def predict(
        self,
        new: Any = None,
        *,
        prob: float = 0.95,
        groups: Groups = True,
        terms: str | Sequence[str] | None = None,
        scale: str = "model",
    ) -> pd.DataFrame:
        """Row for row with `new`: the mean, and the spread of an observation and of the curve.

        Without `new`, the rows are the fitted ones. `groups=False` gives the population's curve, a
        list of factors the curve with just their effects, and `terms` some terms' part of it. For a
        target such as log(y), `scale="response"` answers in y.
        """
        return prediction.predict(
            self.result, new, prob=prob, groups=groups, terms=terms, scale=scale
        )

    def predict_batches(self, new: Any = None, **options: Any) -> Iterator[pd.DataFrame]:
        """`predict`, a batch at a time, for rows that do not fit in memory."""
        return prediction.batches(self.result, new, **options)

    @stage("drawing")
    def draws(
        self, new: Any = None, *, kind: str = "curve", seed: int = 0, groups: Groups = True
    ) -> np.ndarray:
        """Joint draws (draws, rows) of the "curve" or of a new "observation" at each row."""
        return drawing.draws(self.result, new, kind, seed, groups)

    @stage("predicting")
    def contrast(
        self, a: Any, b: Any, *, prob: float = 0.95, groups: Groups = True
    ) -> pd.DataFrame:
        """The curve at rows `a` less that at rows `b`; either may be a single row."""
        return prediction.contrast(self.result, a, b, prob, groups)

    @stage("averaging")
    def means(
        self,
        name: Names = None,
        *,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        over: Any = None,
        groups: Groups = True,
        prob: float = 0.95,
        scale: str = "model",
    ) -> pd.DataFrame:
        """The adjusted mean at each level of `name`, and of `by`.

        `at` sets predictors' values. Other categories are averaged equally and other numbers held
        at their means, unless `over` gives rows to average over. The average includes the group
        effects of each factor whose columns `over` has; `groups=False` leaves them all out, and a
        list names the factors to include. For a target such as log(y), `scale="response"` inverts
        the transformation of each mean.
        """
        return means.means(self.result, name, means.Options(by, at, over, groups, prob, scale))

    @stage("averaging")
    def differences(
        self,
        name: Names,
        *,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        over: Any = None,
        groups: Groups = True,
        prob: float = 0.95,
        scale: str = "model",
    ) -> pd.DataFrame:
        """Every pair of `means`, as "a - b"; or for log(y) on the response's scale, as "a / b"."""
        return means.differences(
            self.result, name, means.Options(by, at, over, groups, prob, scale)
        )

    @stage("averaging")
    def slopes(
        self,
        name: str,
        *,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        over: Any = None,
        groups: Groups = True,
        prob: float = 0.95,
        scale: str = "model",
    ) -> pd.DataFrame:
        """The derivative of `means` along the predictor `name`. For dates it is by the day."""
        return means.slopes(self.result, name, means.Options(by, at, over, groups, prob, scale))

    @stage("testing")
    def test(self, term: str) -> pd.Series:
        """Whether a whole term is zero: its `statistic`, `df` and `p`.

        After "reml" it is an F test, whose denominator has `df_error` degrees of freedom. Otherwise
        the statistic is zero's squared Mahalanobis distance, and p the posterior's mass beyond it.
        """
        return significance.test(self.result, term)

    @stage("finding R squared")
    def r2(self, *, prob: float = 0.95, scale: str = "model", data: Any = None) -> pd.DataFrame:
        """The share of variance explained: `conditional`, and without any groups' `marginal`."""
        return explained.r2(self.result.holding(data), prob, scale)

    @stage("making the columns")
    def columns(self, new: Any = None) -> pd.DataFrame:
        """Φ at the rows `new`, by the weights' names, without any offset or group terms."""
        return prediction.columns(self.result, new)

    @stage("summarising")
    def effects(self, group: str, *, prob: float = 0.95) -> pd.DataFrame:
        """A factor's group effects, by level, and by term if several vary."""
        return summaries.effects(self.result.design, self.posterior, group, tails(prob))

    @cached_property
    def idata(self) -> DataTree:
        """The draws for ArviZ, with group effects and predictive draws unless those are large."""
        return self.to_idata()

    @stage("preparing the draws")
    def to_idata(
        self,
        *,
        predictive: bool | None = None,
        effects: bool | None = None,
        log_likelihood: bool | None = None,
        data: Any = None,
    ) -> DataTree:
        """`idata`, with each large part put in or left out on request."""
        from plumbfit.analysis.idata import build

        return build(self.result.holding(data), predictive, effects, log_likelihood)

    @stage("leaving out")
    def loo(self, *, group: str | None = None, data: Any = None) -> Any:
        """ArviZ's `ELPDData` from leaving out each row, or each level of a grouping factor."""
        return loo(self.result, group, data)

    @stage("checking")
    def check(self, *, data: Any = None) -> ModelCheck:
        """Whether the model suits the data, which the verdict does not say."""
        found = checking.check(self.result.holding(data))
        return ModelCheck(found.result, found.findings, found.untested)

    @stage("plotting")
    def plot(self, kind: str | None = None, **options: Any) -> Figure:
        """A Matplotlib figure; `help(plumbfit.plots)` lists the kinds."""
        from plumbfit.plots import plot

        return plot(self.result, kind, **options)

    @stage("updating")
    def update(self, data: Any) -> Fit:
        """The fit to the old rows and these, with the same bases, priors and method.

        A model with a `gp` is built again on all the rows, if they are in memory.
        """
        problem = self.result.problem.updated(data)
        return Fit(self.model.of(problem), fitting.refit(problem, self.posterior))

    @stage("saving")
    def save(self, path: str | PathLike[str], *, rows: bool = False) -> None:
        """Write one netCDF file for `pf.load` and ArviZ, readable only by its owner.

        It holds the table of rows only with `rows=True`, but its sums can reveal the rows of small
        groups.
        """
        from plumbfit.saving import write

        write(self.result, self._remarks, path, rows)

    @stage("reporting")
    def report(self, path: str | PathLike[str], *, data: Any = None) -> None:
        """Write one self-contained HTML page."""
        from plumbfit.report import write

        write(self.result.holding(data), self.notes, path)

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of the results should know, with the cheap findings of `check`."""
        return self._remarks.notes

    @cached_property
    def _remarks(self) -> Remarks:
        return notes.remarks(self.result)

    @stage("summarising")
    def __repr__(self) -> str:
        return printing.as_text(self.result, self._remarks)

    @stage("summarising")
    def _repr_html_(self) -> str:
        return printing.as_html(self.result, self._remarks)


@stage("comparing")
def compare(
    fits: Mapping[str, Fit] | Mapping[str, Validation],
    *,
    data: Any = None,
    group: str | None = None,
) -> pd.DataFrame:
    """Rank fits by leave-one-out log density, or validations by theirs, in the response's units.

    The table gives `elpd` with its `se`, the difference from the best with its own, the effective
    number of parameters `p` and stacking `weight`s. `log_evidence` or `log_likelihood` is there
    only where it can be compared; `table.attrs["notes"]` says why not.
    """
    named: dict[str, Any] = dict(fits) if isinstance(fits, Mapping) else {}
    if len(named) > 1 and all(isinstance(fit, Fit) for fit in named.values()):
        return comparison.compare({name: fit.result for name, fit in named.items()}, data, group)
    if len(named) < 2 or not all(isinstance(one, Validation) for one in named.values()):
        raise ValueError(
            "compare takes two or more fits by name, as {'line': fit1, 'curve': fit2}, "
            "or two or more results of validate"
        )
    if data is not None or group is not None:
        raise ValueError("validations have their rows and folds already; give those to validate")
    return comparison.compare_validations(named)
