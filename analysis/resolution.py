"""Choose each Gaussian process's waves, from the length scales that its posterior visits.

The widest margin follows from the longest of those. For the highest frequency, a trial is fitted
with more waves than it needs, and they are taken away from the top until that begins to show. The
trial searches every length scale that its waves resolve, and its residuals' periodogram covers the
shorter ones, down to the inputs' spacing.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from plumbfit.analysis.periodogram import FrequencyRange, find_unresolved_frequencies
from plumbfit.analysis.process_remainder import list_process_blocks
from plumbfit.analysis.trials import Trial, summed
from plumbfit.design.design import Design
from plumbfit.design.formula import Atom
from plumbfit.design.knots import distinct_values
from plumbfit.design.stats import Stats
from plumbfit.design.survey import Survey
from plumbfit.design.waves import Waves
from plumbfit.inference.oracle.conditional import Conditional
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.inference.oracle.query import Query
from plumbfit.inference.oracle.route import Route
from plumbfit.models.process import Process
from plumbfit.models.recipe import Recipe
from plumbfit.models.spec import Spec

MOST_WAVES = 1600  # columns of one term that the fitted rows inform
# A first trial, by the number of inputs: the half waves across their range, and the margin.
FIRST_HALF_WAVES = {1: 64, 2: 12}
FIRST_MARGIN = {1: 25, 2: 3}  # ranges
MARGIN = 7.0  # lengths
VISITED = 2.0  # posterior sds of the length, either way
LAXER = 3.0  # the tolerances there, against those at the peak
MIN_MODE_MASS = 0.005  # relative to the heaviest mode; the basis ignores a lighter one
HEADROOM = 2.0  # a trial's highest frequency, over that of a signal in the last one's residuals
SHORTER_FRACTIONS = np.array([1 / 2, 1 / 4, 1 / 8])  # of the mode's length scale
STEP = 0.88  # between the highest frequencies that are tried
LEAST_STEPS = 2  # that a trial must have to spare, to stand for the whole process
MOST_STEPS = 40
AVERAGED_OVER = 1.5  # of the shortest half waves, either way: about the rows that the curve pools

# What leaving waves out may change. Each is under half of what is promised of any one prediction.
EVIDENCE = 0.03  # nats
MEANS = 0.007  # of the curve, in its posterior sds, as a root mean square over the rows
VARIANCE = 0.018  # the prior variance left out, as a share of the least posterior one
NOTED_VARIANCE = 0.06  # which moves an sd by 3%

UNLIKE_RANGES = 10.0  # a ratio of two inputs' ranges that suggests that their units differ


@dataclass(frozen=True, eq=False)
class _Curve:
    """A fit at one θ, seen through rows that have the same sums as the fitted ones."""

    route: Route
    conditional: Conditional

    @classmethod
    def of(cls, route: Route, theta: np.ndarray) -> _Curve:
        return cls(route, route.at(theta[None]))

    @cached_property
    def log_evidence(self) -> float:
        return self.conditional.log_evidence[0]

    @cached_property
    def means(self) -> np.ndarray:
        return self.route.stats.root[:, :-1] @ self.route.spec.working(self.conditional.mean[0])

    @cached_property
    def variance(self) -> float:
        """The posterior variance of the curve, summed over those rows."""
        loadings = self.route.spec.working.pull(self.route.stats.root[:, :-1])
        query = self.route.split(Query(np.zeros(len(loadings)), loadings))
        return self.conditional.moments(query)[1].sum()


def first_choice(survey: Survey, atom: Atom) -> dict[str, Any]:
    """A process's waves in the first trial."""
    span, inputs = float(survey.found[atom].span.max()), len(atom.inputs)
    half_waves = FIRST_HALF_WAVES[inputs] / _levels(survey, atom) ** (1 / 3)
    return {"highest": np.pi * half_waves / span, "widest": FIRST_MARGIN[inputs] * span}


def _levels(survey: Survey, atom: Atom) -> int:
    """The most copies of a process in any one term, as `by=` makes them."""
    categories = survey.found.categories
    return max(
        prod(len(categories[other].labels) for other in term.atoms if other in categories)
        for term in survey.formula.terms
        if atom in term.atoms
    )


def resolved(
    survey: Survey, recipe: Recipe, trial: Trial, atoms: list[Atom]
) -> tuple[Design, Stats]:
    """The design with as few waves as give each process's posterior, and its sums."""
    while True:
        needed = {atom: _needed(survey, trial, atom) for atom in atoms}
        limits = {atom: _find_limit(survey, trial, atom, needed[atom]["widest"]) for atom in atoms}
        unresolved = _find_unresolved(survey, trial, limits)
        final, larger = {}, {}
        for atom in atoms:
            current = trial.choices[atom.label]["highest"]
            final[atom.label] = choice = needed[atom]
            is_full = choice["highest"] > current * STEP ** (LEAST_STEPS - 0.5)
            if not is_full and atom not in unresolved:
                continue
            requested = unresolved.get(atom, 0.0) * HEADROOM
            if is_full or requested < np.inf:
                doubled = current * 2 ** (1 / len(atom.inputs))
                highest = min(max(doubled, np.nan_to_num(requested, posinf=0)), limits[atom])
                if highest > current / STEP:
                    larger[atom.label] = choice | {"highest": highest}
                    continue
            at_limit = atom in unresolved or choice["highest"] == current
            highest = max(current, limits[atom]) if is_full else choice["highest"]
            final[atom.label] = choice | {"highest": highest, "at_limit": at_limit}
        if not larger:
            return summed(survey, trial.choices | final)
        choices = trial.choices | larger
        trial = Trial.of(survey, choices, *summed(survey, choices), recipe)


def _find_unresolved(survey: Survey, trial: Trial, limits: dict[Atom, float]) -> dict[Atom, float]:
    """Return `find_unresolved_frequencies` as angular frequencies, as the `limits` are.

    A process whose length scale is fixed has no other mode, so it is left out.
    """
    units, ranges = {}, {}
    for atom, limit in limits.items():
        if has_unknown_length(trial.design, trial.route.spec, atom):
            units[atom] = unit = np.pi / _waves(trial.design, atom).span
            ranges[atom] = FrequencyRange(trial.choices[atom.label]["highest"] / unit, limit / unit)
    frequencies = find_unresolved_frequencies(survey, trial, ranges)
    return {atom: frequency * units[atom] for atom, frequency in frequencies.items()}


def has_unknown_length(design: Design, spec: Spec, atom: Atom) -> bool:
    """Return whether any length scale of the process `atom` has a prior or is tuned."""
    lengths = {block.hypers[1] for block in list_process_blocks(design, spec, atom)}
    return bool(lengths & {*spec.free, *spec.tuned})


def _waves(design: Design, atom: Atom) -> Waves:
    waves = design.terms.bases[atom.label]
    assert isinstance(waves, Waves)
    return waves


def _find_limit(survey: Survey, trial: Trial, atom: Atom, widest: float) -> float:
    """Return the highest frequency at which a process has at most MOST_WAVES informed columns."""
    waves, extent = _waves(trial.design, atom), survey.found[atom]
    copy_count = _levels(survey, atom)
    # Without margins there would be a column for each half cycle, or for each cell of a disc.
    highest = np.pi * (MOST_WAVES / copy_count / extent.span.prod()) ** (1 / len(extent.span))
    for _ in range(MOST_STEPS):
        column_count = 2 * copy_count * Waves.learn(extent, highest, widest, waves.kernel).near
        if column_count <= MOST_WAVES:
            break
        highest *= min((MOST_WAVES / column_count) ** (1 / len(extent.span)), STEP**0.25)
    return highest


def _needed(survey: Survey, trial: Trial, atom: Atom) -> dict[str, Any]:
    """The highest frequency and the widest margin that a process needs, in all of its terms."""
    highest = widest = 0.0
    for block in list_process_blocks(trial.design, trial.route.spec, atom):
        visited, tolerances = _list_visited_points(trial, block)
        widest = max(widest, MARGIN * visited[:, block.hypers[1]].max())
        highest = max(highest, _highest(survey, trial, atom, block, visited, tolerances))
    return {"highest": highest, "widest": widest}


def _list_visited_points(trial: Trial, block: Process) -> tuple[np.ndarray, np.ndarray]:
    """Return points of θ that the basis must serve, and a factor on the tolerances at each.

    If the length scale has a prior, they are each mode that has mass, and the points beside it
    where the length scale is short and long. Otherwise there is only the highest mode.
    """
    objective = trial.objective
    if block.hypers[1] not in trial.route.spec.free:
        return trial.theta[None], np.ones(1)
    log_masses = np.array([mode.log_mass for mode in trial.modes])
    points, tolerances = [], []
    for mode, mass in zip(trial.modes, np.exp(log_masses - log_masses.max()), strict=True):
        if mass >= MIN_MODE_MASS:
            row = mode.root[objective.which.index(block.hypers[1])]
            step = VISITED * mode.root @ row / np.linalg.norm(row)
            points += [mode.eta, mode.eta - step, mode.eta + step]
            tolerances += [1 / mass, LAXER / mass, LAXER / mass]
    return objective.theta(np.array(points)), np.array(tolerances)


def _highest(
    survey: Survey,
    trial: Trial,
    atom: Atom,
    block: Process,
    visited: np.ndarray,
    tolerances: np.ndarray,
) -> float:
    """The lowest cut that changes nothing, nor does any above it; or else the trial's own."""
    route, spec, waves = trial.route, trial.route.spec, _waves(trial.design, atom)
    values = distinct_values(survey.found[atom].sketch)
    wholes = [_Curve.of(route, theta) for theta in visited]
    shorter, log_weights = _list_shorter_lengths(trial, block, wholes[0])
    true_influence = np.exp(route.evaluate(shorter) + log_weights).sum() if len(shorter) else 0

    def is_enough(frequency: float) -> bool:
        blocks = tuple(block.up_to(frequency) if b is block else b for b in spec.blocks)
        fewer = route.under(replace(spec, blocks=blocks))
        reach = AVERAGED_OVER * np.pi / frequency / waves.span
        crowding = max(_crowding(own, reach) for own in values)
        for theta, whole, allowed in zip(visited, wholes, tolerances, strict=True):
            left_out = _left_out(route, block, waves, theta, frequency)
            if left_out * crowding > allowed * VARIANCE * whole.variance:
                return False
            part = _Curve.of(fewer, theta)
            moved = np.linalg.norm(part.means - whole.means) / np.sqrt(whole.variance)
            lost = abs(part.log_evidence - whole.log_evidence)
            if not (moved <= allowed * MEANS and lost <= allowed * EVIDENCE):
                return False
        if not len(shorter):
            return True
        return np.exp(fewer.evaluate(shorter) + log_weights).sum() <= true_influence + VARIANCE

    highest = trial.choices[atom.label]["highest"]
    for _ in range(MOST_STEPS):
        if highest * waves.span < np.pi or not is_enough(highest * STEP):
            break
        highest *= STEP
    return highest


def _list_shorter_lengths(
    trial: Trial, block: Process, at_mode: _Curve
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mode's θ at shorter length scales, and a log weight for each marginal likelihood.

    Without its high frequencies the process is too smooth at those scales, so they get too much
    posterior mass. The weighted sum is about their part of a slope's variance.
    """
    objective, theta = trial.objective, trial.theta
    amplitude_index, length_index = block.hypers
    if length_index not in trial.route.spec.free:
        return np.zeros((0, len(theta))), np.zeros(0)
    fractions = SHORTER_FRACTIONS[
        SHORTER_FRACTIONS * theta[length_index] > trial.route.spec.hypers[length_index].support[0]
    ]
    shorter = np.tile(theta, (len(fractions), 1))
    shorter[:, length_index] *= fractions
    log_priors = objective.prior(trial.route.spec.eta(shorter, objective.which))
    prior_variance = trial.stats.weight * theta[amplitude_index] ** 2
    log_weights = np.log(prior_variance / at_mode.variance / fractions**2)
    return shorter, log_weights + log_priors - trial.modes[0].value


def _crowding(values: np.ndarray, reach: float) -> float:
    """About how much less the curve's variance is where the inputs are densest, than on average."""
    neighbours = np.searchsorted(values, values + reach) - np.searchsorted(values, values - reach)
    return neighbours.max() * np.mean(1 / neighbours)


def _left_out(
    route: Route, block: Process, waves: Waves, theta: np.ndarray, frequency: float
) -> float:
    """The prior variance of the waves faster than this, summed over the rows."""
    amplitude, length = theta[list(block.hypers)]
    rows = np.sum(route.stats.root[:, block.columns] ** 2) / waves.near
    return rows * amplitude**2 * block.share_beyond(frequency, length)


def notes(design: Any, posterior: Posterior) -> list[str]:
    """On each process that a fit does not resolve, or whose inputs seem to differ in units."""
    found = []
    for atom, waves in design.processes if posterior.stats.n else ():
        if waves.at_limit or _is_coarse(design, posterior, atom):
            cause = f"the limit of {MOST_WAVES:,}" if waves.at_limit else "it was built with"
            found.append(
                f"{atom.label} needs more columns than {cause}, so it only approximates the "
                f"{waves.kernel} process: its finest wiggles are missing, and its sds may be low; "
                "a spline needs fewer, as does the rbf kernel"
            )
        ranges = waves.high - waves.low
        if ranges.max() > UNLIKE_RANGES * ranges.min():
            found.append(
                f"{atom.label} has one length for both inputs, whose ranges differ "
                f"{ranges.max() / ranges.min():.0f}-fold; if their units differ, scale() each"
            )
    return found


def _is_coarse(design: Design, posterior: Posterior, atom: Atom) -> bool:
    route, waves = posterior.route, _waves(design, atom)
    if not route.gaussian or not route.is_whole:
        return False
    theta = posterior.centre
    allowed = NOTED_VARIANCE * _Curve.of(route, theta).variance
    blocks = list_process_blocks(design, route.spec, atom)
    return any(_left_out(route, block, waves, theta, block.cutoff) > allowed for block in blocks)
