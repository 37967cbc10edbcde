"""Collect a model's hyperparameters, each under the user's prior for it or a default."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

import numpy as np

from plumbfit.design.formula import squeezed
from plumbfit.models.hypers import Hyper
from plumbfit.models.names import PRECISION_OF, RESERVED, quoted
from plumbfit.models.priors import Normal, Prior
from plumbfit.models.reading import Stated, correlation_prior, hyper_prior, parsed
from plumbfit.models.recipe import Recipe
from plumbfit.models.varying import from_root

TAILS = 4.0  # degrees of freedom of the default half-Student-t prior of an sd
LKJ = 2.0  # the default concentration of correlations, which keeps them off ±1


class Declarations:
    """The hyperparameters declared so far, and the user's priors that are still unclaimed.

    Each method that declares a hyperparameter returns its place in θ.
    """

    def __init__(self, recipe: Recipe, weights: Sequence[str], rows: int) -> None:
        self.rows = rows
        self.hypers: list[Hyper] = []
        self.by_evidence = recipe.hyper == "evidence"
        self._unclaimed: dict[str, tuple[str, Stated]] = {}  # by the name without its spaces
        for name, value in recipe.priors:
            key = _key(name, value, weights)
            if key in self._unclaimed and key in PRECISION_OF.values():
                raise ValueError(f"{name} is given both as an argument and in priors")
            if key in self._unclaimed:
                first_name, _ = self._unclaimed[key]
                raise ValueError(f"priors has {first_name!r} and {name!r}, which are one name")
            self._unclaimed[key] = name, value

    @property
    def unclaimed(self) -> list[str]:
        """The names of the priors that nothing has taken yet."""
        return [name for name, _ in self._unclaimed.values()]

    def has(self, *names: str) -> bool:
        """Whether the user gave a prior under any of these names."""
        return any(squeezed(name) in self._unclaimed for name in names)

    def is_tuned(self, name: str) -> bool:
        """Whether a hyperparameter of this name would be set at the maximum of the evidence."""
        if not self.has(name):
            return self.by_evidence
        _, given = self._unclaimed[squeezed(name)]
        return isinstance(given, str) and given == "evidence"

    def take(self, name: str) -> Stated | None:
        """Claim the user's prior of this name, if there is one."""
        return self._unclaimed.pop(squeezed(name), (name, None))[1]

    def add(self, hyper: Hyper) -> int:
        """Declare a hyperparameter just as it is."""
        self.hypers.append(hyper)
        return len(self.hypers) - 1

    def sd(self, name: str, typical: float, width: float = 1.0) -> int:
        """Declare an sd. Its default prior is a half-Student-t of scale `typical` × `width`."""
        kind, twin = "sd", PRECISION_OF.get(name)
        if twin and self.has(twin):
            if self.has(name):
                raise ValueError(f"give either {twin} or {name}, not both")
            kind, name, twin = "precision", twin, name
        default = Prior("HalfStudentT", (TAILS, float(typical * width)))
        prior = self._prior(name, default, (0.0, inf))
        return self.add(Hyper(name, kind, prior, float(typical), twin=twin))

    def number(
        self,
        name: str,
        default: str | Prior,
        typical: float,
        limits: tuple[float, float] | None = None,
    ) -> int:
        """Declare a hyperparameter that is not an sd, with a default prior such as "Gamma(2, 1)".

        Whatever prior it gets, it is confined to the `limits`, or else to that prior's range.
        Searches begin at `typical`; for one that may be any real number, that is its unit.
        """
        usual = hyper_prior(
            parsed(default) if isinstance(default, str) else default, name, (-inf, inf)
        )
        low, high = limits or usual.bounds or (0.0, inf)
        prior = self._prior(name, usual, (low, high))
        return self.add(Hyper(name, "number", prior, float(typical), (low, high)))

    def give(self, name: str, prior: Stated) -> None:
        """Stand in for the user, and give a prior to a name that has none."""
        self._unclaimed.setdefault(squeezed(name), (name, prior))

    def _prior(self, name: str, default: Prior, limits: tuple[float, float]) -> Prior:
        given = self.take(name)
        if given is not None:
            return hyper_prior(given, name, limits)
        return Prior("evidence") if self.by_evidence else default

    def correlations(self, names: list[str], firsts: list[int], whole: str) -> tuple[int, ...]:
        """Declare the partial correlations of some effects, which under LKJ are independent.

        `firsts` holds the place of each pair's first effect. One LKJ serves all the pairs, whether
        it is given for one of them or under the name of the `whole`.
        """
        effects = max(firsts) + 2
        stated = {name: self.take(name) for name in names}
        if self.has(whole):
            stated[names[0]] = self.take(whole)
        given = {n: correlation_prior(x, n, effects) for n, x in stated.items() if x is not None}

        if len(given) == len(names) > 1 and all(p.family == "fixed" for p in given.values()):
            return self._fixed_correlations(given, effects)
        lkjs = {prior for prior in given.values() if prior.family == "LKJ"}
        if len(lkjs) > 1:
            raise ValueError(f"one LKJ serves all of {', '.join(names)}; give just one")
        if Prior("evidence") in given.values() or (self.by_evidence and not lkjs):
            default = Prior("evidence")
        else:
            default = lkjs.pop() if lkjs else Prior("LKJ", (LKJ,))

        places = []
        for name, first in zip(names, firsts, strict=True):
            prior = given.get(name, default)
            if prior.family == "LKJ":
                prior = Prior("LKJ", (prior.parameters[0] + (effects - 2 - first) / 2,))
            elif first and prior.family != "evidence":
                raise ValueError(
                    f"{name} takes LKJ or 'evidence', or a number if all the others have one; "
                    "for no correlation between group effects, write ||"
                )
            places.append(self.add(Hyper(name, "cor", prior, limits=(-1.0, 1.0))))
        return tuple(places)

    def _fixed_correlations(self, given: dict[str, Prior], effects: int) -> tuple[int, ...]:
        """Declare the partial correlations of a whole correlation matrix that is given."""
        matrix = np.eye(effects)
        matrix[*np.triu_indices(effects, 1)[::-1]] = [p.parameters[0] for p in given.values()]
        try:
            _, [partials] = from_root(np.linalg.cholesky(matrix)[None])
        except np.linalg.LinAlgError:
            raise ValueError(f"{', '.join(given)} do not form a correlation matrix") from None
        priors = (Prior("fixed", (partial,)) for partial in partials.tolist())
        pairs = zip(given, priors, strict=True)
        return tuple(self.add(Hyper(name, "cor", p, limits=(-1.0, 1.0))) for name, p in pairs)


def _key(name: str, value: Stated, weights: Sequence[str]) -> str:
    """The name under which a prior is claimed. A column may share a hyperparameter's name."""
    key = squeezed(name)
    if key not in RESERVED or key not in weights:
        return key
    if key == "w" or (isinstance(value, str) and value == "flat"):
        raise ValueError(
            f"the prior {key!r} is ambiguous, since a column has that name: write '`{key}`' "
            "for the column's weight, or rename the column"
        )
    return quoted(key) if isinstance(value, Normal) else key  # only a weight takes a Normal
