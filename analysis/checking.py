"""The model check: whether a model suits its data.

It gathers the fitted rows' residuals and predictors, hands them to the tests in `misfits`, and adds
the findings that need no residuals: a pile of rows at one end, and a prior at odds with the data.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from plumbfit.analysis import misfits
from plumbfit.analysis.advice import Adviser, spline_follows_noise
from plumbfit.analysis.autocorrelation import Order, find_orders
from plumbfit.analysis.conflict import prior_conflict
from plumbfit.analysis.discrete import describe_binary_response, describe_count_response
from plumbfit.analysis.loo import each_row
from plumbfit.analysis.misfits import Covariate, Outcome
from plumbfit.analysis.problem import Problem
from plumbfit.analysis.residuals import robust
from plumbfit.analysis.result import Result
from plumbfit.analysis.scores import LeftOut
from plumbfit.design.design import Design
from plumbfit.design.expressions import is_text, numeric, reads_as_number
from plumbfit.design.levels import Category, factorise

KINDS = ("outliers", "trend", "autocorrelation", "variance", "distribution")
CHEAP = 3e7  # about rows × weights, up to which the rows are checked whenever a fit prints
TESTS_WORK = 30  # the tests cost each row about as much as so many more weights would
MOST_PREDICTORS = 30  # that residuals are tested along, since each costs a sort of the rows
MOST_LEVELS = 20  # of a category that residuals are compared across
MAX_POPULOUS_LEVELS = 60  # the same, if the levels average MIN_LEVEL_ROWS rows; sd() allows 60
MIN_LEVEL_ROWS = 8
ROW_NUMBERS = 100  # whole labels under so many times the rows are numbers of rows, and not ids
LEAST_TAIL = 1e-12  # of a PIT, so that its normal score is finite

SORTED = 0.9  # the share of the steps from row to row that go one way, in a sorted column
LEAST_STEPS = 8  # fewer could go one way by chance

# A pile is of many rows at the target's greatest or least value.
DISCRETE_UP_TO = 10  # distinct values; such a target has many rows at each of them
LEAST_PILE = 8  # rows
LEAST_PILE_SHARE = 0.01  # of the rows
PILE_RATIO = 5  # a pile has so many times the rows of any neighbouring value
PILE_NEIGHBOURS = 5  # the values next to the end that count as neighbouring


@dataclass(frozen=True, eq=False, repr=False)
class Examination:
    """The result of a model check.

    `findings` names each misfit in words, by kind, and `untested` says what could not be tested.
    None found is no proof of a good model.
    """

    result: Result
    findings: dict[str, str]
    untested: dict[str, str]

    @cached_property
    def left_out(self) -> LeftOut:
        """Each row's leave-one-out scores."""
        return each_row(self.result.problem, self.result.posterior, strict=False)

    @property
    def loo_pit(self) -> np.ndarray:
        """Each row's quantile in what the others predict for it; NaN if it is fitted exactly."""
        return self.left_out.pit

    @property
    def residuals(self) -> np.ndarray:
        """`loo_pit` as normal scores, which are N(0, 1) if the model is right."""
        return ndtri(self.loo_pit.clip(LEAST_TAIL, 1 - LEAST_TAIL))

    @property
    def ran(self) -> bool:
        """Whether any test could be run."""
        return any(kind not in self.untested for kind in KINDS)

    @property
    def gaps(self) -> list[str]:
        """A sentence for each reason why something was not tested."""
        kinds: dict[str, list[str]] = {}
        for kind, reason in self.untested.items():
            kinds.setdefault(reason, []).append(kind)
        return [f"Not tested for {', '.join(kinds[reason])}: {reason}." for reason in kinds]

    def __repr__(self) -> str:
        if self.findings:
            headline = "the model does not suit the data"
        elif self.ran:
            headline = "no misfit found"
        else:
            headline = "could not be run"
        lines = [f"Model check: {headline}."]
        lines += [f"  - {finding}" for finding in self.findings.values()]
        lines += [f"  {gap}" for gap in self.gaps]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre style='white-space:pre-wrap'>{escape(repr(self))}</pre>"


class _Columns(NamedTuple):
    """The data at the fitted rows."""

    response: np.ndarray  # the target's column, before any transformation
    index: pd.Index  # the rows' labels
    numbers: dict[str, np.ndarray]  # the numeric predictors
    codes: dict[str, np.ndarray]  # of the categories' and the factors' levels
    times: dict[str, np.ndarray]  # the numeric predictors, and categories with numeric levels


def check(result: Result, private: bool = False) -> Examination:
    """Run every test. If `private`, a row whose label could identify it goes by its position."""
    outcome = _examine(result, private)
    findings = prior_conflict(result.posterior) | outcome.findings
    return Examination(result, findings, outcome.untested)


def cheap_findings(result: Result) -> tuple[list[str], str]:
    """What a fit prints unasked: its findings, and why its rows were not checked, if so."""
    problem = result.problem
    if problem.source is None:
        unchecked = "this fit has no rows; call check(data=...)" if problem.stats.n else ""
    elif not _is_cheap(result):
        unchecked = "on so much data it waits for check()"
    else:
        found = check(result, private=True)  # notes are saved, even without the rows
        unchecked = "" if found.ran else found.untested["outliers"]
        return list(found.findings.values()), unchecked
    return list(prior_conflict(result.posterior).values()), unchecked


def _is_cheap(result: Result) -> bool:
    """Whether the rows can be checked without a wait that anyone would notice."""
    problem = result.problem
    route = result.posterior.route
    work = problem.stats.n * (len(problem.spec.names) + TESTS_WORK) * (route.dense_size + 1) ** 0.5
    return problem.source.in_memory and work <= CHEAP and not route.heavy


def _examine(result: Result, private: bool) -> Outcome:
    """The tests that need the rows."""
    posterior = result.posterior
    sigma = posterior.spec.sigma
    residuals = robust(posterior, result.problem.chunks, misfits.SIZE)
    sigma_is_zero = posterior.tuning is not None and sigma.name in posterior.tuning.boundary
    if sigma_is_zero or not residuals.testable:
        outcome = Outcome({}, dict.fromkeys(KINDS, "the fit leaves too few degrees of freedom"))
        if sigma_is_zero or (sigma.prior.family == "evidence" and residuals.dof < 1):
            outcome.findings["interpolation"] = (
                "the curve passes through every row, so the noise sd is not measured and intervals "
                "cannot be trusted; fix sigma, give it a prior, or use fewer weights"
            )
        return outcome

    columns = _columns(result.problem)
    names = _anonymous(columns.index) if private else columns.index
    covariates = _covariates(columns)
    outcome = misfits.examine(residuals, covariates, names, _list_orders(result.problem, columns))
    _add_discrete_finding(result.problem, outcome, columns.response, residuals.fitted)
    _advise(result, outcome, covariates, columns.response)
    if sigma.prior.family == "fixed" and posterior.route.gaussian:
        outcome.findings.update(misfits.wrong_noise(residuals))
    fitted_exactly = np.count_nonzero(~residuals.usable & ~residuals.aside)
    if fitted_exactly:
        outcome.untested["rows"] = (
            f"{fitted_exactly:,} of them would be fitted exactly whatever their values"
        )
    return outcome


def _list_orders(problem: Problem, columns: _Columns) -> list[Order]:
    """Return the noise's own order of series and time, or else each order that the data suggest."""
    design = problem.design
    if design.noise and (time := design.noise.formula.time):
        own = problem.rows().noise
        assert own is not None
        series = design.noise.formula.series
        return [Order.from_sequence(own.sequence.rows, own.series, time.text, series)]
    factors = {
        factor.by: factorise([columns.codes[name] for name in factor.by])[0]
        for factor in design.factors
        if len(factor.by) > 1
    }
    factors |= {(name,): codes for name, codes in columns.codes.items()}
    dates = [name for name in columns.times if design.schema.is_datetime(name)]
    use_row_order = not _sorted_by_target(columns)
    return find_orders(columns.times, factors, dates, len(columns.response), use_row_order)


def _add_discrete_finding(
    problem: Problem, outcome: Outcome, response: np.ndarray, fitted: np.ndarray
) -> None:
    """Name a binary or count response, in place of the findings that its type explains."""
    design, findings = problem.design, outcome.findings
    is_formula = isinstance(design, Design)
    if is_formula and len(design.target.columns) > 1:
        return
    name = design.target.columns[0] if is_formula else "t"
    explained_kinds = ["distribution", "outliers", "variance"]
    finding = describe_binary_response(name, response)
    is_censored = design.noise and design.noise.formula.kind == "censored"
    if not finding and not is_censored and (not is_formula or design.target.column):
        has_misfit = any(kind in findings for kind in explained_kinds)
        finding = describe_count_response(name, response, fitted + design.shift, has_misfit)
        explained_kinds = ["distribution"]
    if finding:
        findings["response"] = finding
        for kind in explained_kinds:
            findings.pop(kind, None)
            outcome.untested[kind] = "the response is discrete"


def _advise(
    result: Result, outcome: Outcome, covariates: list[Covariate], response: np.ndarray
) -> None:
    """End each finding with what to try, and add those that need no residuals."""
    posterior = result.posterior
    adviser = Adviser(result.problem, result.method)
    findings = outcome.findings
    if "student" in adviser.noise.parts:  # which expects them, and is not moved by them
        findings.pop("outliers", None)
    if outcome.autocorrelation:
        findings["autocorrelation"] += adviser.advise_on_autocorrelation(outcome.autocorrelation)
    elif finding := spline_follows_noise(adviser, posterior.route, posterior.centre):
        findings["autocorrelation"] = finding
    if "variance" in findings:
        findings["variance"] += adviser.advise_on_variance(outcome.uneven, covariates)
    if "trend" in findings:
        findings["trend"] += adviser.advise_on_trend(outcome.bent)
    is_discrete = "response" in findings  # neither Student-t noise nor censoring models that
    if outcome.heavy_tailed and not is_discrete:
        findings["distribution"] += adviser.heavy_tail_advice
    if "outliers" in findings and not is_discrete:
        findings["outliers"] += adviser.heavy_tail_advice.replace(";", "; otherwise,", 1)
    for kind, (value, finding) in _piles(response).items():
        side = "upper" if kind == "cap" else "lower"
        if getattr(adviser.noise, side) is None and not (is_discrete and kind == "floor"):
            findings[kind] = finding + adviser.advise_on_pile(side, value)


def _columns(problem: Problem) -> _Columns:
    """Read the response, the predictors and the factors again. A matrix has only the first."""
    design = problem.design
    source = problem.fitted_source()
    if not isinstance(design, Design):
        return _Columns(source.rows.response, source.index, {}, {}, {})

    target = design.target.columns[0]
    grouping = [name for factor in design.factors for name in factor.by]
    of_sd = design.noise.formula.sd.predictors if design.noise and design.noise.formula.sd else []
    predictors = list(dict.fromkeys([*design.formula.predictors[:MOST_PREDICTORS], *of_sd]))
    names = [*predictors, *grouping]
    batches = [design.complete(batch)[0].select([target, *names]) for batch in source.batches()]

    def whole(name: str) -> np.ndarray:
        return np.concatenate([batch.columns[name] for batch in batches])

    categories = _categories(design)
    numbers = {}
    codes = {}
    times = {}
    for name in dict.fromkeys(names):
        column = whole(name)
        is_predictor = name in predictors
        if name in categories or name in grouping or is_text(column):
            codes[name], labels = factorise([column])
            if name in categories and all(map(reads_as_number, labels)):
                times[name] = np.array(labels, float)[codes[name]]
        if is_predictor and name not in categories and not is_text(column):
            times[name] = numbers[name] = numeric(column, name)
    index = batches[0].index.append([batch.index for batch in batches[1:]])
    return _Columns(numeric(whole(target), target), index, numbers, codes, times)


def _categories(design: Design) -> set[str | None]:
    """The columns that the formula takes as categories, even if they hold numbers."""
    atoms = (atom for term in design.terms.terms for atom in term.atoms)
    bases = design.terms.bases
    return {atom.inputs[0].column for atom in atoms if isinstance(bases[atom.label], Category)}


def _covariates(columns: _Columns) -> list[Covariate]:
    """What to test the residuals along: each number, and each category with few levels."""
    along = [Covariate(name, x) for name, x in columns.numbers.items()]
    for name, codes in columns.codes.items():
        level_limit = np.clip(len(codes) // MIN_LEVEL_ROWS, MOST_LEVELS, MAX_POPULOUS_LEVELS)
        if name not in columns.numbers and codes.max() < level_limit:
            along.append(Covariate(name, codes, category=True))
    return along


def _anonymous(index: pd.Index) -> pd.Index:
    """The rows' labels if they only number the rows, and otherwise their positions."""
    if index.dtype.kind in "iu" and index.max() < ROW_NUMBERS * len(index):
        return index
    return "at position " + pd.RangeIndex(len(index)).astype(str)


def _sorted_by_target(columns: _Columns) -> bool:
    """Whether the rows were sorted by the target, which would pass for autocorrelation.

    They were if it runs one way, overall or within ties, more steadily than any predictor does.
    A step is from one row to the next, and each set of steps is a mask (rows − 1,).
    """
    numbers = columns.numbers.values()
    every_step = np.ones(len(columns.response) - 1, bool)
    within_ties = [np.diff(x) == 0 for x in (*columns.codes.values(), *numbers)]
    mostly_tied = [steps for steps in within_ties if steps.mean() > 0.5]
    within_cells = np.all([every_step, *mostly_tied], axis=0)

    for steps in (every_step, *within_ties, within_cells):
        if steps.sum() < LEAST_STEPS:
            continue
        share = _share_one_way(columns.response, steps)
        if share >= SORTED and all(_share_one_way(x, steps) < share for x in numbers):
            return True
    return False


def _share_one_way(x: np.ndarray, steps: np.ndarray) -> float:
    """Of the steps at which x changes, the share that go the commoner way."""
    moves = np.sign(np.diff(x)[steps])
    count = np.count_nonzero(moves)
    return 0.5 + abs(moves.sum()) / (2 * count) if count else 0.0


def _piles(response: np.ndarray) -> dict[str, tuple[float, str]]:
    """The value and finding of any cap or floor, where many rows share the extreme value."""
    values, counts = np.unique(response, return_counts=True)
    if len(values) <= DISCRETE_UP_TO:
        return {}
    n = len(response)
    findings = {}
    for kind, value, inward in (("cap", values[-1], counts[::-1]), ("floor", values[0], counts)):
        piled = int(inward[0])
        neighbouring = int(inward[1 : 1 + PILE_NEIGHBOURS].max())
        if piled >= max(LEAST_PILE, LEAST_PILE_SHARE * n, PILE_RATIO * neighbouring):
            findings[kind] = (
                float(value),
                (
                    f"the target is piled at a {kind}: {piled:,} rows ({piled / n:.1%}) "
                    f"equal {value:.8g}, which the model takes for their true value"
                ),
            )
    return findings
