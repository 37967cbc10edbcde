"""The ranking of several fits to the same rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from plumbfit.analysis import checking
from plumbfit.analysis.links import log_jacobian
from plumbfit.analysis.loo import folds_of, scored
from plumbfit.analysis.problem import Problem
from plumbfit.analysis.result import Result
from plumbfit.analysis.scores import LEAST_REWEIGHTING
from plumbfit.analysis.validation import SAME_RESPONSE, Validation, total_error
from plumbfit.models.names import listed
from plumbfit.models.spec import Spec
from plumbfit.warning_scope import ScoreWarning, emit_warning

WEIGHT_DECIMALS = 9  # a stacking weight at its lower bound then reads as zero
WEIGHT_BOUNDS = (1e-12, 2)  # the lower keeps every log finite, and the upper is never reached


def compare(results: Mapping[str, Result], data: Any, group: str | None) -> pd.DataFrame:
    """Rank fits by leave-out log density in the response's own units, as `pf.compare` shows."""
    _check_comparable(results)
    held = [result.holding(data) for result in results.values()]
    problems = [result.problem for result in held]
    responses = [np.concatenate([rows.response for rows in p.chunks()]) for p in problems]
    jacobians = [_log_jacobian(problem) for problem in problems]
    if not all(np.allclose(y, responses[0], rtol=SAME_RESPONSE, atol=0) for y in responses):
        raise ValueError(
            "these fits hold their rows in different orders; pass the rows once as data="
        )

    if len({_censored(problem).tobytes() for problem in problems}) > 1:
        raise ValueError(
            "these fits do not take the same rows as censored, and the chance of a censored row "
            "cannot be compared with the density of one that is seen"
        )

    folds = folds_of(problems, group, data)
    scores = [scored(result, folds) for result in held]
    pointwise = np.column_stack([score.log_density for score in scores])
    pointwise += np.column_stack([np.bincount(folds.codes, j) if folds else j for j in jacobians])
    columns = _standing(pointwise)
    columns["p"] = [np.sum(score.fitted_density - score.log_density) for score in scores]
    columns["weight"] = stacking(pointwise).round(WEIGHT_DECIMALS)
    notes = [
        f"the score of {name} is in doubt: some rows move its hyperparameters far"
        for name, score in zip(results, scores, strict=True)
        if score.reweighting.min() < LEAST_REWEIGHTING
    ]
    if obstacle := _why_no_total(held):
        notes.append(obstacle)
    else:
        name = "log_likelihood" if held[0].posterior.by_likelihood else "log_evidence"
        totals = [result.posterior.points.log_evidence for result in held]
        columns[name] = np.add(totals, [jacobian.sum() for jacobian in jacobians])

    best = int(np.argmax(columns["elpd"]))
    if folds is None and (wrong := _why_wrong_score(list(results)[best], held[best])):
        notes.insert(0, wrong)
        emit_warning(wrong, ScoreWarning, stacklevel=4)
    return _ranked(columns, list(results), notes)


def compare_validations(validations: Mapping[str, Validation]) -> pd.DataFrame:
    """The same from real refits, which must have predicted the same rows in the same folds."""
    first, *others = every = list(validations.values())
    if not all(first.has_same_folds(other) for other in others):
        raise ValueError(
            "these validations differ in their rows, their censoring or their folds; give each the "
            "same data, and the same folds, group, forward, horizon and seed"
        )
    scores = [
        one.by_unit(one.predictions["log_density"] + _checked(one.jacobian, one.target))
        for one in every
    ]
    pointwise = np.column_stack(scores)
    columns = _standing(pointwise)
    if len({one.target for one in every}) == 1:
        columns["rmse"] = [one.rmse for one in every]
    columns["coverage"] = [one.coverage for one in every]
    columns["weight"] = stacking(pointwise).round(WEIGHT_DECIMALS)
    notes = [f"{name}: {note}" for name, one in validations.items() for note in one.notes]
    return _ranked(columns, list(validations), notes)


def _standing(pointwise: np.ndarray) -> dict[str, Any]:
    """Each model's total and its distance from the best, from scores (units, models)."""
    behind = pointwise - pointwise[:, [pointwise.sum(axis=0).argmax()]]
    return {
        "elpd": pointwise.sum(axis=0),
        "se": total_error(pointwise),
        "elpd_diff": behind.sum(axis=0),
        "dse": total_error(behind),
    }


def _ranked(columns: dict[str, Any], names: list[str], notes: list[str]) -> pd.DataFrame:
    table = pd.DataFrame(columns, names).sort_values("elpd", ascending=False, kind="stable")
    table.insert(0, "rank", range(len(table)))
    table.attrs["notes"] = notes
    return table


def _why_wrong_score(name: str, best: Result) -> str:
    """A note, if a row's neighbours in time give it away, as they could not in a forecast."""
    noise = best.design.noise
    modelled = noise is not None and noise.formula.order > 0
    if not modelled and "autocorrelation" not in checking.check(best).findings:
        return ""
    return (
        f"the noise about {name!r} is autocorrelated, so leave-one-out rewards filling in a row "
        "from its neighbours, and is the wrong score for forecasts; to rank those, compare each "
        "model's validate(forward=..., horizon=...)"
    )


def _check_comparable(results: Mapping[str, Result]) -> None:
    """Refuse fits to different rows, and REML fits with different plain terms."""
    stats = {name: result.problem.stats for name, result in results.items()}
    if len({(sums.n, sums.fingerprint) for sums in stats.values()}) > 1:
        sizes = ", ".join(f"{name}: {sums.n:,}" for name, sums in stats.items())
        raise ValueError(
            f"these are fits to different rows or targets ({sizes} rows), so no score compares them"
        )
    restricted = [result.posterior.spec for result in results.values() if result.method == "reml"]
    if len({_named(spec, spec.flat) for spec in restricted}) > 1:
        raise ValueError(
            "REML likelihoods with different plain terms cannot be compared; fit by 'ml'"
        )


def _why_no_total(results: Sequence[Result]) -> str:
    """Why the fits' evidences or likelihoods cannot be compared, if they cannot."""
    methods = {result.method for result in results}
    if methods == {"reml"} and len({result.design.target.text for result in results}) > 1:
        return "no log likelihood: REML's does not carry over between scales of the target"
    if methods in ({"ml"}, {"reml"}):
        return ""
    if any(result.log_evidence is None for result in results):
        return (
            "no log evidence: it needs Bayesian fits with proper priors, Gaussian noise and no "
            "horseshoe"
        )
    specs = [result.problem.spec for result in results]
    if len({_named(spec, spec.with_role("vague")) for spec in specs}) > 1:
        return (
            "no log evidence: the fits differ in terms with the vague default prior, "
            "whose width would decide it"
        )
    return explain_mixed_evidence(specs)


def explain_mixed_evidence(specs: Sequence[Spec]) -> str:
    """Return why these models' log evidences are not of one kind, or else an empty string.

    Maximizing over a hyperparameter omits the penalty that integrating over its prior pays. So
    either no model is tuned, or all are, and all integrate the same hyperparameters.
    """
    tuned = [_name_hyperparameters(spec, spec.tuned) for spec in specs]
    integrated = [_name_hyperparameters(spec, spec.free) for spec in specs]
    any_tuned = frozenset[str]().union(*tuned)
    present = [any_tuned & _name_hyperparameters(spec, range(len(spec.hypers))) for spec in specs]
    if not any_tuned or (all(tuned) and len(set(integrated)) == 1 and present == tuned):
        return ""
    return (
        f"no log evidence: some fits maximize it over {listed(sorted(any_tuned), most=5)}, where "
        "others integrate or fix hyperparameters, so a difference would not be a log Bayes factor; "
        "tune the same hyperparameters in every fit, or none"
    )


def _name_hyperparameters(spec: Spec, indices: Iterable[int]) -> frozenset[str]:
    """Return the names at `indices`. A precision such as beta goes by its sd's name."""
    hypers = [spec.hypers[i] for i in indices]
    return frozenset(str(h.twin) if h.kind == "precision" else h.name for h in hypers)


def _censored(problem: Problem) -> np.ndarray:
    """The places of the censored rows."""
    columns = problem.rows().noise if problem.needs_rows else None
    return np.flatnonzero(columns.side if columns else [])


def _named(spec: Spec, columns: np.ndarray) -> frozenset[str]:
    return frozenset(spec.names[j] for j in columns)


def _log_jacobian(problem: Problem) -> np.ndarray:
    """That of each fitted row."""
    design = problem.design
    batches = (design.complete(batch)[0] for batch in problem.source.batches())
    jacobian = log_jacobian(design.target, batches)
    jacobian[_censored(problem)] = 0  # a chance is the same on every scale
    return _checked(jacobian, design.target.text)


def _checked(jacobian: np.ndarray, target: str) -> np.ndarray:
    if not np.isfinite(jacobian).all():
        raise ValueError(f"{target} is not a smooth, one-to-one function on these rows")
    return jacobian


def stacking(pointwise: np.ndarray) -> np.ndarray:
    """The weights (models,) whose mixture of (rows, models) predictive densities scores best."""
    from scipy.optimize import minimize

    density = np.exp(pointwise - pointwise.max(axis=1, keepdims=True))
    k = pointwise.shape[1]

    def loss(weight: np.ndarray) -> tuple[float, np.ndarray]:
        # With the penalty Σ weight, the optimum over positive weights sums to one by itself.
        mixed = density @ weight
        return weight.sum() - np.log(mixed).mean(), 1 - (density / mixed[:, None]).mean(axis=0)

    options = {"ftol": 1e-15, "gtol": 1e-10}
    equal = np.full(k, 1 / k)
    weight = minimize(loss, equal, jac=True, bounds=[WEIGHT_BOUNDS] * k, options=options).x
    return weight / weight.sum()
