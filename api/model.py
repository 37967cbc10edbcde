"""Model: what is assumed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from html import escape
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plumbfit.analysis import fitting, validation
from plumbfit.analysis.problem import Problem
from plumbfit.design.bases import count
from plumbfit.design.design import Design
from plumbfit.design.periods import describe_guessed_periods
from plumbfit.design.stats import Stats
from plumbfit.fit import Fit, Validation
from plumbfit.inference.verifier.verdict import Verdict
from plumbfit.models.recipe import Recipe, choose, named_priors
from plumbfit.models.spec import Spec
from plumbfit.progress import stage

if TYPE_CHECKING:
    from plumbfit.analysis.calibration import Calibration

METHODS = ("nuts", "exact", "ml", "reml")
FORMS = ("whitened", "collapsed", "plain")


class Model:
    """A linear model in basis functions, t = Φ w + ε, with its priors. `print(model)` shows them.

    Parameters
    ----------
    formula : such as "y ~ dose + spline(age) + (1 + dose | clinic)".
    data : a pandas, Polars or Dask frame, a mapping of arrays, or a file's path.
    alpha : the precision of the textbook prior w ~ N(0, I/α): a number, a NumPyro distribution or
        "evidence". Without it the weights have unit-free defaults.
    beta : the noise precision, in the same three ways.
    priors : priors by the names that `print(model)` shows.
    hyper : "prior" or "evidence", for the hyperparameters not set otherwise.
    noise : other than independent and Gaussian: a sum of ar(time | id), unstructured(visit | id),
        sd(terms), student() and censored(lower=, upper=).
    weights, se : precision weights, or known noise sds: a column, or an expression such as
        "sqrt(vi)".
    missing : "raise", or "drop" to leave out incomplete rows.
    """

    problem: Problem

    def __init__(
        self,
        formula: str,
        data: Any,
        *,
        alpha: Any = None,
        beta: Any = None,
        priors: Mapping[str, Any] | None = None,
        hyper: str = "prior",
        weights: str | None = None,
        se: str | None = None,
        missing: str = "raise",
        noise: str | None = None,
    ) -> None:
        named = named_priors(priors, alpha, beta)
        recipe = Recipe(formula, named, hyper, weights, se, missing, noise)
        with stage("building the model"):
            self.problem = Problem.of(recipe, data)

    @classmethod
    def from_matrix(
        cls,
        Phi: Any,
        t: Any,
        *,
        alpha: Any = None,
        beta: Any = None,
        priors: Mapping[str, Any] | None = None,
        hyper: str = "prior",
        weights: Any = None,
        se: Any = None,
    ) -> Model:
        """The textbook model on Φ (rows, columns) exactly as given; no intercept is added."""
        recipe = Recipe(
            priors=named_priors(priors, alpha, beta),
            hyper=hyper,
            weights=None if weights is None else "weights",
            se=None if se is None else "se",
        )
        with stage("building the model"):
            return cls.of(Problem.of_matrix(recipe, Phi, t, weights, se))

    @classmethod
    def of(cls, problem: Problem) -> Model:
        """The model of a problem that is already built."""
        model = cls.__new__(cls)
        model.problem = problem
        return model

    def fit(
        self,
        method: str = "nuts",
        *,
        draws: int = 1000,
        chains: int = 4,
        seed: int = 0,
        form: str | None = None,
    ) -> Fit:
        """Compute the posterior by "nuts" or "exact", or an estimate by "ml" or "reml".

        A NUTS run is always verified. `form` picks the program that it samples: "whitened",
        "collapsed" or "plain"; by default the model's shape decides.
        """
        choose("method", method, METHODS)
        choose("form", form, (None, *FORMS) if method == "nuts" else (None,))
        shape = count(chains, "chains", most=1000), count(draws, "draws", 16, 10**7)
        seed = count(seed, "seed", 0, 2**64)
        return Fit(self, fitting.fit(self.problem, method, shape, seed, form))

    def verify(self, draws: Any, *, names: Mapping[str, Any] | None = None) -> Verdict:
        """Hold any sampler's draws of `w` and the free hyperparameters to the exact posterior.

        `draws` is ArviZ data, a NumPyro `MCMC`, a mapping of (chain, draw, ...) arrays, a netCDF
        file or CmdStan CSV files. `names` maps ours to yours: {"w": ["a", "b"], "sigma": "s"}.
        The effects of a factor g are tested too, if the draws hold them as "effects(g)".
        """
        return fitting.verify(self.problem, draws, names)

    @stage("validating")
    def validate(
        self,
        folds: int = 10,
        *,
        group: str | None = None,
        forward: str | None = None,
        horizon: Any = None,
        method: str | None = None,
        seed: int = 0,
        data: Any = None,
    ) -> Validation:
        """Refit everything without each fold of the rows, and score the predictions of those.

        `group` keeps a column's levels whole. `forward` names a column of times, and each fold then
        forecasts `horizon` past its origin. The default method is the quickest that is Bayesian.
        A model that no longer has its rows takes them as `data`.
        """
        choose("method", method, (None, *METHODS))
        folds = count(folds, "folds", 1 if forward else 2, 10**6)
        plan = validation.Plan(folds, group, forward, horizon, count(seed, "seed", 0, 2**64))
        return Validation(**vars(validation.validate(self.problem, plan, method, data)))

    @stage("calibrating")
    def calibrate(
        self, replications: int = 1000, *, seed: int = 0, against: Model | None = None
    ) -> Calibration:
        """Simulation-based calibration of NUTS on this design: ranks of true values among draws.

        Data are simulated from `against`, by default the model itself, whose ranks are uniform.
        """
        from plumbfit.analysis.calibration import calibrate

        if against and not against.stats.matches(self.stats):
            raise ValueError("the model to simulate from must have the same columns and rows")
        replications = count(replications, "replications", 20, 10**6)
        return calibrate(self.problem, (against or self).spec, replications, seed)

    def prior(self) -> Fit:
        """The fit before any rows, with this model's bases and priors, ready for `update`."""
        result = fitting.before_rows(self.problem)
        return Fit(Model.of(result.problem), result)

    @property
    def program(self) -> Callable[..., Any]:
        """The row-by-row NumPyro program, bound to the data. Its weights are the site `w`.

        `program(likelihood=False)` observes nothing and returns the curve and the noise sd.
        """
        from plumbfit.models.program import Program

        return Program.of(self.spec, self.design, self.problem.rows(), self.problem.start)

    @property
    def formula(self) -> str:
        """The formula as it was typed."""
        return self.problem.formula

    @property
    def design(self) -> Any:
        """How rows become columns."""
        return self.problem.design

    @property
    def spec(self) -> Spec:
        """The priors."""
        return self.problem.spec

    @property
    def stats(self) -> Stats:
        """The sums over the rows."""
        return self.problem.stats

    @property
    def source(self) -> Any:
        """The rows, or None after an update or a load without them."""
        return self.problem.source

    @property
    def notes(self) -> tuple[str, ...]:
        """On any rows that were left out."""
        return self.problem.notes

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files that its rows came from."""
        return self.problem.paths

    def __repr__(self) -> str:
        lines = [self.problem.title, self.problem.sizes, "Priors:"]
        lines += [f"  {line}" for line in self.problem.priors.splitlines()]
        lines += [f"Note: {note}" for note in (*_periods(self.design), *self.notes)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"


@stage("loading")
def load(path: str | PathLike[str]) -> Fit:
    """The fit that `Fit.save` wrote. Nothing in the file is run as code."""
    from plumbfit.saving import read

    result = read(path)
    return Fit(Model.of(result.problem), result)


def _periods(design: Any) -> list[str]:
    """The steps and periods that were not given, and so were taken from the data."""
    if not isinstance(design, Design):
        return []
    steps = []
    if design.noise and design.noise.clock:
        steps.append(f"{design.noise.formula.parts['ar']} {design.noise.clock}")
    return [*steps, *describe_guessed_periods(design)]
