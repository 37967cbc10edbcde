"""The log evidence as a surface over two scales, with its maximum."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from plumbfit.analysis.result import Result
from plumbfit.inference.oracle.objective import Objective
from plumbfit.inference.oracle.optimise import maximise
from plumbfit.inference.oracle.posterior import Posterior
from plumbfit.models.priors import Prior
from plumbfit.models.spec import Spec
from plumbfit.plots import canvas
from plumbfit.plots.canvas import INK, ORANGE, Names, chosen, plain

SECONDS = 1.0  # of algebra for the surface
POINTS = (15, 81)  # the fewest and the most along each side, however long they take
HEIGHTS = [-50, -20, -10, -5, -3, -2, -1, -0.5, 0]  # of the contours, from the maximum
FLOOR = -1e9  # stands for −∞, which cannot be contoured
FALL = 15  # in log evidence, at which the view ends
DISTANCES = (1e-3, 9)  # in η: the nearest to the maximum that the view ends, and the furthest
MARGIN = 1 / 8  # of that distance, kept around the fit's own point
SLOPE_RANGE = (-3, 20)  # in logs of an sd from its search's start; below it the surface is level
LEAST_SCALE = 1e-300  # stands for zero, whose log is not finite


def evidence(result: Result, *, only: Names = None, ax: Axes | None = None) -> Figure:
    """The log evidence over two hyperparameters, with the others as fitted."""
    spec = result.posterior.spec
    if result.posterior.by_likelihood or not result.problem.stats.n:
        raise ValueError("the evidence needs priors and rows; fit by method='exact' or 'nuts'")
    objective = _objective(result.posterior, _two_scales(spec, only))
    optimum = maximise(objective)
    top = objective.route.evaluate(optimum.theta[None])[0]
    best = _eta(objective, optimum.theta)
    fitted = _eta(objective, objective.base)
    if optimum.boundary:  # the surface is level there, so draw it from where it begins to fall
        low, high = np.sort(objective.centre + np.outer(SLOPE_RANGE, objective.stretch), axis=0)
        best = np.clip(best, low, high)
        fitted = np.clip(fitted, low, high)
    mesh = _mesh(objective, best, fitted, top)
    surface = objective(mesh.reshape(-1, 2)).reshape(mesh.shape[:2]) - top

    figure, ax = canvas.panel(ax, (7, 4.8))
    labels, decades = _axes(spec, objective.which)
    x, y = (mesh * decades).T
    colours = colormaps["Blues"](np.linspace(0.08, 0.85, len(HEIGHTS) - 1))
    filled = ax.contourf(x, y, surface.T.clip(FLOOR, 0), HEIGHTS, colors=colours)
    figure.colorbar(filled, ax=ax, label="log evidence, less its maximum", format="%g")
    where = ", on the boundary" if optimum.boundary else ""
    ax.plot(*(best * decades), "*", ms=14, c=ORANGE, mec="w", label=f"maximum, {top:.2f}{where}")
    ax.plot(*(fitted * decades), "o", ms=7, c="w", mec=INK, fillstyle="none", label="this fit")
    ax.set(xlabel=labels[0], ylabel=labels[1])
    others = ", with the other hyperparameters as fitted" if len(spec.shown) > 2 else ""
    ax.set_title(f"Evidence{others}", size=11)
    ax.legend(fontsize=9)
    return figure


def _two_scales(spec: Spec, only: Names) -> list[int]:
    """The places in θ of the x and y axes. By default the first two scales, with the first as y."""
    scales = {spec.hypers[i].name: i for i in spec.shown if spec.hypers[i].is_scale}
    if len(scales) < 2:
        raise ValueError("a surface needs two hyperparameters; give alpha=, or use kind='hyper'")
    names = list(scales)
    shown = [names[1], names[0]] if only is None else chosen(only, names, "hyperparameter")
    if len(shown) != 2 or shown[0] == shown[1]:
        raise ValueError(f"only= takes two hyperparameters here, from {', '.join(scales)}")
    return [scales[name] for name in shown]


def _objective(posterior: Posterior, which: list[int]) -> Objective:
    """The log evidence in two scales, rid of their priors.

    Its `base` is the fit's own θ: the posterior mean, which for those two is the geometric one.
    """
    nodes = posterior.nodes
    theta = nodes.weight @ nodes.theta
    theta[which] = np.exp(nodes.weight @ np.log(nodes.theta[:, which].clip(LEAST_SCALE)))
    hypers = list(posterior.spec.hypers)
    for i in which:
        hypers[i] = replace(hypers[i], prior=Prior("evidence", ()))
    route = posterior.route.under(replace(posterior.spec, hypers=tuple(hypers)))
    return Objective(route, which, theta)


def _eta(objective: Objective, theta: np.ndarray) -> np.ndarray:
    """The two scales' coordinates η, which are the logs of their stated values."""
    return np.log(theta[objective.which].clip(LEAST_SCALE)) * objective.stretch


def _mesh(objective: Objective, best: np.ndarray, fitted: np.ndarray, top: float) -> np.ndarray:
    """(points, points, 2): a grid of η that takes in the peak's slopes and the fit's own point."""
    points = int(np.clip(np.sqrt(objective.route.evaluations_in(SECONDS)), *POINTS))
    distances = np.geomspace(*DISTANCES, points)

    def reach(step: np.ndarray) -> float:
        """How many such steps from the maximum it takes for the surface to fall by FALL."""
        falls = top - objective(best + np.outer(distances, step))
        return distances[min(np.sum(falls < FALL), points - 1)]

    sides = []
    for k, step in enumerate(np.eye(2)):
        down = reach(-step)
        up = reach(step)
        low = min(best[k] - down, fitted[k] - MARGIN * down)
        high = max(best[k] + up, fitted[k] + MARGIN * up)
        sides.append(np.linspace(low, high, points))
    return np.stack(np.meshgrid(*sides), axis=2)


def _axes(spec: Spec, which: list[int]) -> tuple[list[str], np.ndarray]:
    """The two axes' labels, and the decades along each for a unit of η.

    The textbook's pair is drawn as precisions, whichever way their priors were stated.
    """
    textbook = all(spec.hypers[i].twin for i in which)
    centred = [i for varying in spec.varying if len(varying.scale) > 1 for i in varying.scale]
    labels = []
    powers = []
    for i in which:
        hyper = spec.hypers[i]
        name = plain(hyper.names[0] if textbook else hyper.name)
        labels.append(f"log₁₀ {name}, centred" if i in centred else f"log₁₀ {name}")
        powers.append(-2 if textbook and hyper.kind == "sd" else 1)
    return labels, np.divide(powers, np.log(10))
