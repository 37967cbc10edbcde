"""One hyperparameter: its prior, and its map to and from the real line.

A hyperparameter has three scales. θ holds its *value*, which for a precision is the sd that the
precision implies. Its name and prior refer to its *stated* value. Searches and samplers move its
unconstrained coordinate η, which is NumPyro's for the stated value, in its `unit`.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np

from plumbfit.models.priors import Prior


@dataclass(frozen=True)
class Hyper:
    """A scalar hyperparameter. The noise, block or factor that owns it knows its place in θ."""

    name: str
    kind: str  # "sd", "precision", "cor", or "number" for any other
    prior: Prior
    typical: float = 1.0  # a value of the right order, to search from
    limits: tuple[float, float] = (0.0, inf)  # of the stated value, whatever the prior
    twin: str | None = None  # its other name, if it is reported both as a precision and as an sd

    @property
    def is_scale(self) -> bool:
        """Whether its value is an sd, and so changes with the target's units."""
        return self.kind in ("sd", "precision")

    @property
    def names(self) -> tuple[str, ...]:
        """The names that it goes by. Of two, the precision's comes first."""
        if not self.twin:
            return (self.name,)
        return (self.name, self.twin) if self.kind == "precision" else (self.twin, self.name)

    @property
    def support(self) -> tuple[float, ...]:
        """The least and greatest stated value that its prior allows."""
        return self.prior.bounds or self.limits

    @property
    def is_unbounded(self) -> bool:
        """Whether it may be any real number."""
        return self.support[0] == -inf

    @property
    def unit(self) -> float:
        """NumPyro's unconstrained value for each unit of η, which has no units of its own."""
        return self.typical if self.is_unbounded else 1.0

    @property
    def stretch(self) -> int:
        """How far η moves when the log of the value moves by one; zero unless it is like a log."""
        if self.support[1] < inf or self.is_unbounded:
            return 0
        return -2 if self.kind == "precision" else 1

    @property
    def start(self) -> float:
        """The η at which a search begins. For an sd, that of half its typical value."""
        if self.kind == "cor" or self.is_unbounded:
            return 0.0
        value = self.typical / 2 if self.is_scale else self.typical
        if self.stretch:
            return np.log(value) * self.stretch
        low, high = self.support
        if not self.is_scale and low < value < high:
            return self.eta(value)
        inside = low + 0.1 * min(abs(low), high - low), 0.9 * high + 0.1 * low
        return self.eta(self.unstated(np.clip(self.stated(value), *inside)))

    def stated(self, value: Any) -> Any:
        """The stated value, from the value."""
        return value**-2.0 if self.kind == "precision" else value

    def unstated(self, stated: Any) -> Any:
        """The value, from the stated value."""
        return stated**-0.5 if self.kind == "precision" else stated

    def value(self, eta: Any) -> Any:
        """The value at η."""
        return self.unstated(self._stated_at(eta))

    def eta(self, value: Any) -> Any:
        """η at the value."""
        low, high = self.support
        stated = self.stated(value)
        if self.is_unbounded:
            return stated / self.unit
        if high == inf:
            return np.log(stated - low)
        return np.log(stated - low) - np.log(high - stated)

    def log_prior(self, eta: np.ndarray) -> np.ndarray:
        """The prior's log density in η, Jacobian included."""
        low, high = self.support
        if self.is_unbounded:
            jacobian = np.log(self.unit)
        elif high == inf:
            jacobian = eta
        else:
            jacobian = np.log(high - low) + eta - 2 * np.logaddexp(0, eta)
        return self.prior.log_density(self._stated_at(eta)) + jacobian

    def _stated_at(self, eta: Any) -> Any:
        low, high = self.support
        if self.is_unbounded:
            return eta * self.unit
        if high == inf:
            return low + np.exp(eta)
        return low + (high - low) / (1 + np.exp(-eta))
