"""The modes of a posterior under Student-t or censored noise, by Laplace's approximation.

They give the sampler its coordinates, and tell the verifier where it must find draws. No result is
computed from them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from plumbfit.inference.oracle.climbing import Peak, climb
from plumbfit.inference.oracle.conditional import Conditional
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.oracle.latent import LatentRoute
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.oracle.optimise import peaks
from plumbfit.inference.oracle.points import Points
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.oracle.scans import SAME_MODE_RADIUS, list_smoothing_hypers
from plumbfit.models.latent import Gaussian, Student

MOST_STEPS = 100  # toward the weights' mode at one θ
SETTLED = 1e-3  # noise sds by which such a step may still move the curve
MOST_ROUNDS = 20  # of finding the weights' mode and θ's in turn
SAME_THETA = 0.2  # posterior sds
SAME_MODE = 1.5  # posterior sds between two modes' curves

# The search for rival modes.
STARTS = 24  # of each of its two kinds
SEARCH_SECONDS = 1.0  # with dearer fits there are fewer starts
SEARCH_STEPS = 12
SEARCH_DOF = 2.0
IGNORED = 1e-8  # the relative precision of the rows that a fit begins without
FORCED = 1e4  # and that of a row which a fit must pass through
OUTLYING = 3.0  # noise sds
MOST_RIVALS = 3  # of each kind, that are climbed from
APART = 2.0  # noise sds between two curves at some row, for both to be climbed from
MEDIAN_OF_T2 = 0.816  # the median of |t| with SEARCH_DOF degrees of freedom


@dataclass(frozen=True, eq=False)
class Mode:
    """A local maximum of the approximate posterior of θ, and the weights' mode there."""

    route: LatentRoute
    peak: Peak
    theta: np.ndarray
    residuals: np.ndarray  # (1, n)

    @cached_property
    def gaussian(self) -> Gaussian:
        """Gaussian rows whose posterior has the same mode."""
        return self.route.noise.near(self.theta[None], self.route.held, self.residuals)

    @cached_property
    def conditional(self) -> Conditional:
        """The weights' posterior under those rows."""
        return self.route.given(self.theta[None], self.gaussian)

    @property
    def log_mass(self) -> float:
        """Roughly the log of its share of the evidence."""
        return self.peak.log_mass


@dataclass(frozen=True, eq=False)
class LatentOracle(Oracle):
    """What is known of such a posterior without sampling it. Its one point is worth nothing."""

    route: LatentRoute
    modes: list[Mode]  # the heaviest first
    searched: bool  # whether a search for rivals was made, or none is needed

    @classmethod
    def of(cls, route: LatentRoute, draws: int | None = None) -> LatentOracle:  # type: ignore[override]
        """Find the modes. Under censoring the likelihood is log-concave, so one search serves."""
        spec = route.spec
        if spec.tuned:
            raise ValueError(
                f"under {route.noise.kind} noise there is no exact evidence to maximise; give "
                f"{spec.hypers[spec.tuned[0]].name} a prior or a value"
            )
        modes = find_smooth_modes(route)
        starts = count_rival_starts(route)
        may_have_rivals = isinstance(route.noise, Student)
        if may_have_rivals and starts:
            for theta, residuals in _rival_starts(modes[0], starts):
                rival = nearest_mode(route, theta, residuals)
                if all(_distance(rival, mode) > SAME_MODE for mode in modes):
                    modes.append(rival)
        best, *_ = modes = sorted(modes, key=lambda mode: -mode.log_mass)
        points = replace(Points.equal(best.theta[None]), effective=0)
        return cls(
            route, points, best.peak, best.theta, None, modes, bool(starts) or not may_have_rivals
        )

    @property
    def at_peak(self) -> Conditional:
        """A Gaussian that resembles the weights' posterior at the heaviest mode."""
        return self.modes[0].conditional


def oracle_for(route: Route, draws: int) -> Oracle:
    """The oracle that can judge so many draws of a route's posterior."""
    if isinstance(route, LatentRoute):
        return LatentOracle.of(route)
    return Oracle.of(route, draws)


def count_rival_starts(route: LatentRoute) -> int:
    """Return how many starting points of each kind the search for other modes can afford."""
    return int(min(STARTS, route.evaluations_in(SEARCH_SECONDS) / SEARCH_STEPS))


def find_smooth_modes(route: LatentRoute) -> list[Mode]:
    """Return the nearest mode and those with another degree of smoothing, the heaviest first.

    The search for the others runs on the Gaussian rows that approximate the first mode.
    """
    spec = route.spec
    modes = [first := nearest_mode(route)]
    of_smooths = list_smoothing_hypers(spec) & set(spec.free)
    if not of_smooths:
        return modes
    varying = sorted((of_smooths | {spec.noise.sigma}) & set(spec.free))
    objective = _WorkingObjective(
        which=varying, base=first.theta, route=route, working=first.gaussian
    )
    for peak in peaks(objective, smooths_only=True):
        if abs(peak.eta - spec.eta(first.theta, varying)).max() < SAME_MODE_RADIUS:
            continue
        theta = objective.theta(peak.eta[None])
        residuals = route.residuals_at_mean(objective.condition_on(theta)[0])
        other = nearest_mode(route, theta[0], residuals)
        if all(_distance(other, mode) > SAME_MODE for mode in modes):
            modes.append(other)
    return sorted(modes, key=lambda mode: -mode.log_mass)


@dataclass(frozen=True, eq=False, kw_only=True)
class _WorkingObjective(Objective):
    """The log posterior under fixed Gaussian rows, whose noise sds are proportional to σ."""

    route: LatentRoute
    working: Gaussian  # the rows at θ = `base`

    @cached_property
    def closed(self) -> np.ndarray:
        """A mask that is all false, since no derivative has a closed form."""
        return np.zeros(len(self.which), bool)

    def condition_on(self, theta: np.ndarray) -> tuple[Conditional, np.ndarray]:
        """Return the coefficients' posterior at each θ, and the rows' precisions."""
        sigma = self.route.spec.noise.sigma
        precision = self.working.precision * (self.base[sigma] / theta[:, sigma, None]) ** 2
        return self.route.given(theta, self.working._replace(precision=precision)), precision

    def with_misfit(self, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values, and the quadratic form of the residuals at each point."""
        theta, step = self.theta(eta), max(self.route.run_length(0), 1)
        values, quadratic_forms = np.empty((2, len(eta)))
        with np.errstate(all="ignore"):
            for start in range(0, len(eta), step):
                batch = slice(start, start + step)
                conditional, precision = self.condition_on(theta[batch])
                quadratic_forms[batch] = conditional.misfit
                values[batch] = np.log(precision).sum(axis=1) - conditional.log_det
            values = (values - quadratic_forms) / 2 + self.prior(eta)
        return np.where(np.isfinite(values), values, -np.inf), quadratic_forms


def nearest_mode(
    route: LatentRoute, theta: np.ndarray | None = None, residuals: np.ndarray | None = None
) -> Mode:
    """The mode that is reached from this θ and curve, by default least squares' curve."""
    spec = route.spec
    if theta is None or residuals is None:
        theta = spec.start
        precision = route.noise.sd(theta[None], route.held) ** -2.0
        residuals = route.residuals_at_mean(route.given(theta[None], Gaussian(precision)))
    eta = spec.eta(theta, spec.free)
    for _ in range(MOST_ROUNDS):
        residuals = _settled(route, theta[None], residuals)
        objective = _Laplace(which=spec.free, base=theta, route=route, anchor=residuals)
        if not spec.free:
            peak = Peak(eta, float(objective(eta[None])[0]), np.zeros((0, 0)), True)
            break
        peak = climb(objective, eta)
        moved = np.linalg.solve(peak.root, peak.eta - eta)
        eta, theta = peak.eta, objective.theta(peak.eta[None])[0]
        if abs(moved).max() < SAME_THETA:
            break
    if not np.isfinite(peak.value):
        raise ValueError("the posterior has no mode; give the weights and sigma firmer priors")
    return Mode(route, peak, theta, _settled(route, theta[None], residuals))


def _stepped(route: LatentRoute, theta: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    gaussian = route.noise.near(theta, route.held, residuals)
    return route.residuals_at_mean(route.given(theta, gaussian))


def _settled(route: LatentRoute, theta: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """The residuals at the weights' nearest mode."""
    sd = route.noise.sd(theta, route.held)
    for _ in range(MOST_STEPS):
        before, residuals = residuals, _stepped(route, theta, residuals)
        if not (abs(residuals - before) > SETTLED * sd).any():
            break
    return residuals


@dataclass(frozen=True, eq=False, kw_only=True)
class _Laplace(Objective):
    """The evidence of Gaussian rows near an `anchor`, corrected to the real likelihood."""

    route: LatentRoute
    anchor: np.ndarray  # (1, n) residuals

    @cached_property
    def closed(self) -> np.ndarray:
        """None has a slope in closed form."""
        return np.zeros(len(self.which), bool)

    def with_misfit(self, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values. There is no one misfit."""
        theta = self.theta(eta)
        step = self.route.run_length(0)
        with np.errstate(all="ignore"):
            runs = [self._log_evidence(theta[i : i + step]) for i in range(0, len(theta), step)]
            values = np.concatenate(runs) + self.prior(eta)
        return np.where(np.isfinite(values), values, -np.inf), np.full(len(eta), np.nan)

    def _log_evidence(self, theta: np.ndarray) -> np.ndarray:
        route, rows = self.route, self.route.held
        gaussian = route.noise.near(theta, rows, np.repeat(self.anchor, len(theta), axis=0))
        conditional = route.given(theta, gaussian)
        residuals = route.residuals_at_mean(conditional)
        squares = np.sum(gaussian.precision * (residuals + gaussian.moved) ** 2, axis=1)
        log_likelihood = route.noise.log_density(theta, rows, residuals).sum(axis=1)
        return log_likelihood - (conditional.log_det + conditional.misfit - squares) / 2


def _rival_starts(mode: Mode, starts: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """θ and residuals of a few fits that differ from a mode's and from each other."""
    route = mode.route
    found: list[tuple[np.ndarray, np.ndarray]] = []
    for search in (_resistant_fits, _fits_to_outliers):
        with np.errstate(all="ignore"):
            theta, residuals = search(mode, starts)
            sd = route.noise.sd(theta, route.held)
            log_likelihood = route.noise.log_density(theta, route.held, residuals).sum(axis=1)
        room = len(found) + MOST_RIVALS
        for k in np.argsort(-log_likelihood):
            tried = [mode.residuals, *(other for _, other in found)]
            gap = min(np.max(abs(residuals[k] - other) / sd[k]) for other in tried)
            if gap > APART and len(found) < room:
                eta = np.nan_to_num(route.spec.eta(theta[[k]], route.spec.free), neginf=0.0)
                found.append(
                    (route.spec.place(mode.theta, route.spec.free, eta)[0], residuals[[k]])
                )
    return found


def _resistant_fits(mode: Mode, starts: int) -> tuple[np.ndarray, np.ndarray]:
    """Fits that begin from a few random rows, of which some miss a cluster that drags the mode."""
    route, rows = mode.route, mode.route.held
    noise, n = route.noise, len(rows)
    theta = np.tile(mode.theta, (starts, 1))
    theta[:, noise.others[0]] = SEARCH_DOF
    sd = noise.sd(theta, rows)
    chosen = min(len(route.inner) + 1, n // 2)
    ranks = np.random.default_rng(0).random((starts, n)).argsort(axis=1)
    precision = np.empty((starts, n))
    precision[:, np.argsort(mode.residuals[0])] = np.where(ranks < chosen, 1, IGNORED)
    residuals = route.residuals_at_mean(route.given(theta, Gaussian(precision / sd**2)))
    for _ in range(SEARCH_STEPS):
        ratios = np.median(abs(residuals) / sd, axis=1) / MEDIAN_OF_T2
        theta[:, noise.sigma] = mode.theta[noise.sigma] * ratios
        residuals = _stepped(route, theta, residuals)
    return theta, residuals


def _fits_to_outliers(mode: Mode, starts: int) -> tuple[np.ndarray, np.ndarray]:
    """Fits that begin through one of the mode's outliers, as when a few rows disagree."""
    route = mode.route
    [sd] = route.noise.sd(mode.theta[None], route.held)
    distances = abs(mode.residuals[0]) / sd
    worst = np.argsort(-distances)[: np.clip(np.sum(distances > OUTLYING), 1, starts)]
    theta = np.tile(mode.theta, (len(worst), 1))
    precision = np.tile(mode.gaussian.precision, (len(worst), 1))
    precision[np.arange(len(worst)), worst] = FORCED / sd[worst] ** 2
    residuals = route.residuals_at_mean(route.given(theta, Gaussian(precision)))
    for _ in range(SEARCH_STEPS):
        residuals = _stepped(route, theta, residuals)
    return theta, residuals


def _distance(mode: Mode, other: Mode) -> float:
    """About how far one mode's curve is from another's, in the other's posterior sds."""
    return float(
        np.sqrt(np.sum(other.gaussian.precision * (mode.residuals - other.residuals) ** 2))
    )
