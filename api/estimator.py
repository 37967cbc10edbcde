"""The textbook model, or a formula's, as a scikit-learn regressor."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.analysis.notes import besides_findings
from plumbfit.analysis.problem import Problem
from plumbfit.analysis.result import Remarks
from plumbfit.design.matrix import MatrixDesign, fill_masked, validate_indexes
from plumbfit.fit import Fit
from plumbfit.inference.oracle.dense import Dense
from plumbfit.model import Model
from plumbfit.models.latent import Latent
from plumbfit.models.recipe import Recipe, named_priors
from plumbfit.models.resolve import resolve

try:
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils import check_array, check_consistent_length, column_or_1d
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "plumbfit.Regressor needs scikit-learn 1.6 or later: pip install -U scikit-learn"
    ) from error

HAS_TARGET = re.compile(r"[\w.\s]*(\([^()~]*\)\s*)?~")  # as y ~ or log(y) ~
_FIT_RECORD = "fit_record"  # the key that replaces "fit_" in a pickle


class Regressor(RegressorMixin, BaseEstimator):
    """y = intercept + X w + ε, with w ~ N(0, I/α), ε ~ N(0, I/β) and a flat prior on the intercept.

    Parameters
    ----------
    alpha, beta : the precisions of the weights and of the noise: a number, "evidence" or a NumPyro
        distribution. scikit-learn's `BayesianRidge` calls them `lambda_` and `alpha_`.
    formula : terms such as "spline(x) + (1 | g)", of the columns of a data frame X. Those of an
        array are x0, x1 and so on. The weights then have `Model`'s priors, with every scale set by
        evidence, unless `alpha` is a number or a distribution.
    noise : with a formula, as in `Model`. `student`, `censored` and a `horseshoe` term need
        `method="nuts"`. They leave no marginal likelihood to maximize, so every scale then has
        `Model`'s default prior.
    fit_intercept : whether there is an intercept.
    method, seed : as in `Model.fit`.

    Attributes
    ----------
    coef_, intercept_ : posterior means.
    hyper_ : the hyperparameters by name, as `Fit.hyper`.
    fit_ : the `Fit` to y − `y_offset_`, on a column of ones and X − `X_offset_`; or the formula's.
        After unpickling it has no rows, like a saved fit.
    """

    def __init__(
        self,
        alpha: Any = "evidence",
        beta: Any = "evidence",
        *,
        formula: str | None = None,
        noise: str | None = None,
        fit_intercept: bool = True,
        method: str = "exact",
        seed: int = 0,
    ) -> None:
        self.alpha, self.beta, self.fit_intercept = alpha, beta, fit_intercept
        self.formula, self.noise = formula, noise
        self.method, self.seed = method, seed

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Regressor:
        """A row counts `sample_weight` times, as scikit-learn has it; these are not precisions."""
        # scikit-learn matches rows by position, so pipelines may reset an index.
        validate_indexes({"X": X, "y": y, "sample_weight": sample_weight}, allow_other_labels=True)
        X, y, sample_weight = map(fill_masked, (X, y, sample_weight))
        if self.formula is not None:
            return self._fit_formula(X, y, sample_weight)
        if self.noise is not None:
            raise ValueError("noise= needs a formula, as in formula='.'")
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        counts = _check_sample_weight(sample_weight, X, dtype=X.dtype, ensure_non_negative=True)
        if (n := float(counts.sum())) < 1.001 * bool(self.fit_intercept) or not n:
            raise ValueError(
                f"the rows count as {n:g} sample(s), which is too few; sample_weight holds each "
                "row's count, so it must not be all zero or scaled to sum to one"
            )
        if not counts.all():
            X, y, counts = X[counts > 0], y[counts > 0], counts[counts > 0]
        share = counts / n * bool(self.fit_intercept)
        self.X_offset_, self.y_offset_ = share @ X, float(share @ y)

        priors = {"Intercept": "flat"} if self.fit_intercept else {}
        design = MatrixDesign([*priors, *(f"w[{j}]" for j in range(X.shape[1]))], "weights")
        stats = design.stats(design.open((self._columns(X), y - self.y_offset_, counts)))
        assert stats is not None
        # Repeated rows have the sums of precision-weighted ones, and another normalising constant.
        stats = replace(stats, n=int(n) if n.is_integer() else n, log_weight=0.0)  # type: ignore[arg-type]

        recipe = Recipe(priors=named_priors(priors, self.alpha, self.beta), weights="weights")
        problem = Problem(recipe, design, resolve(design, stats, recipe), stats)
        self.fit_ = Model.of(problem).fit(self.method, seed=self.seed)
        mean, self.hyper_ = self.fit_.mean.to_numpy(), self.fit_.hyper
        self.coef_ = mean[len(priors) :].copy()
        self.intercept_ = self.y_offset_ + mean[: len(priors)].sum() - self.X_offset_ @ self.coef_
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The posterior mean and, with `return_std`, the sd of a new observation."""
        check_is_fitted(self)
        X = fill_masked(X)
        if self.formula is not None:
            table = self.fit_.predict(self._frame(X, reset=False))
            mean, sd = table[["mean", "sd"]].to_numpy(copy=True).T
            return (mean, sd) if return_std else mean
        X = validate_data(self, X, dtype=np.float64, reset=False)
        mean = X @ self.coef_ + self.intercept_
        if not return_std:
            return mean
        return mean, self.fit_.predict(self._columns(X))["sd"].to_numpy(copy=True)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, in which `fit_` is the record of a fit saved without rows."""
        state = dict(super().__getstate__())
        if "fit_" in state:
            state[_FIT_RECORD] = _serialize_fit(state.pop("fit_"))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if _FIT_RECORD in state:
            state["fit_"] = _deserialize_fit(*state.pop(_FIT_RECORD))
        super().__setstate__(state)

    def _fit_formula(self, X: Any, y: Any, sample_weight: Any) -> Regressor:
        if not isinstance(self.formula, str) or HAS_TARGET.match(self.formula):
            raise ValueError(f"formula gives only the terms, as 'a + b', not {self.formula!r}")
        frame = self._frame(X, reset=True)
        y = column_or_1d(y, dtype=np.float64, warn=True)
        check_consistent_length(frame, y)
        target = "y"
        while target in frame:
            target += "_"
        frame = frame.assign(**{target: y})
        if sample_weight is not None:
            counts = _check_sample_weight(sample_weight, y, ensure_non_negative=True)
            if (counts % 1).any():
                raise ValueError(
                    "with a formula, sample_weight holds whole counts of rows; for precision "
                    "weights use plumbfit.Model(..., weights=)"
                )
            frame = frame.iloc[np.repeat(np.arange(len(frame)), counts.astype(int))]

        formula = f"{target} ~ {self.formula}{'' if self.fit_intercept else ' - 1'}"
        pairs = ("alpha", self.alpha), ("beta", self.beta)
        given = {name: x for name, x in pairs if not (isinstance(x, str) and x == "evidence")}
        model = Model(formula, frame, hyper="evidence", noise=self.noise, **given)
        spec = model.problem.spec
        if isinstance(spec.noise, Latent) or not spec.has_marginals:
            model = Model(formula, frame, noise=self.noise, **given)
        self.fit_ = model.fit(self.method, seed=self.seed)
        self.hyper_ = self.fit_.hyper
        self.intercept_ = float(self.fit_.mean.get("Intercept", 0.0))
        self.coef_ = self.fit_.mean.drop("Intercept", errors="ignore").to_numpy(copy=True)
        return self

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        """X as a pandas frame, whose columns must be those that were fitted."""
        is_table = isinstance(X, pd.DataFrame) or hasattr(X, "to_pandas")
        if not is_table:
            X = _validate_array(X)
        validate_data(self, X, reset=reset, skip_check_array=True)
        frame = X.to_pandas() if hasattr(X, "to_pandas") else pd.DataFrame(X)
        unnamed = [f"x{j}" for j in range(frame.shape[1])]
        return frame.set_axis(list(getattr(self, "feature_names_in_", unnamed)), axis=1)

    def _columns(self, X: np.ndarray) -> np.ndarray:
        columns = np.ones((len(X), X.shape[1] + bool(self.fit_intercept)))
        np.subtract(X, self.X_offset_, out=columns[:, bool(self.fit_intercept) :])
        return columns


def _serialize_fit(fit: Fit) -> tuple[dict[str, Any], int, tuple[int, int] | None]:
    """Return the record of `fit` without rows, its format, and the shape of any omitted draws.

    Independent draws would be most of a pickle, so they are omitted if they can be made again.
    """
    from plumbfit.saving import FORMAT
    from plumbfit.saving.storing import stored

    result, posterior = fit.result, fit.posterior
    if isinstance(posterior.route, Dense):
        raise ValueError("a Regressor with this noise needs its rows, so it cannot be pickled")
    notes = tuple(besides_findings(result))
    remarks = result.remarks or Remarks(notes, "an unpickled estimator has no rows")
    omitted_shape = None
    if not posterior.sampled and not result.problem.needs_rows:
        omitted_shape = posterior.shape
        posterior = posterior.redrawn(posterior.seed, (1, 1))
    result = replace(result, problem=replace(result.problem, source=None), posterior=posterior)
    return stored(result, remarks), FORMAT, omitted_shape


def _deserialize_fit(
    record: dict[str, Any], version: int, omitted_shape: tuple[int, int] | None
) -> Fit:
    """Return the fit that `_serialize_fit` described."""
    from plumbfit.saving.restoring import restored

    result = restored(record, version)
    if omitted_shape:
        posterior = result.posterior.redrawn(result.posterior.seed, omitted_shape)
        result = replace(result, posterior=posterior)
    return Fit(Model.of(result.problem), result)


def _validate_array(X: Any) -> np.ndarray:
    """Return `X` as a dense 2-D array, whose cells may be numbers, dates or labels."""
    dtype = object if isinstance(X, list | tuple) else None  # NumPy would turn numbers into text.
    array = check_array(X, dtype=dtype, ensure_all_finite="allow-nan", input_name="X")
    if array.dtype == object:
        for cell in array.flat:
            if not pd.api.types.is_scalar(cell):
                raise TypeError(
                    "each cell of the X argument must be a string, a date or a number, "
                    f"not {type(cell).__name__}"
                )
    return array
