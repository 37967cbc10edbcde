"""The prior of a Gaussian process: each wave's variance is its share of the kernel's spectrum."""

from __future__ import annotations

from dataclasses import replace
from math import inf
from typing import Any, ClassVar, Self

import numpy as np

from plumbfit.design.waves import Waves
from plumbfit.models.blocks import Block
from plumbfit.models.declaring import Declarations
from plumbfit.models.priors import Prior
from plumbfit.models.words import Line, Words

AMPLITUDE = 2.0  # the scale of its default prior, in sds of the target: what a plain trend needs
# The default prior of the length has 98% between the inputs' spacing, as a share of their range
# within these bounds, and that range. A shorter length needs the rows to ask for it.
SHORTEST = (1 / 50, 1 / 3)
NORMAL_SCORE = 2.326  # of 99%
LENGTHS_IN_MARGIN = 2.5  # a tuned length is kept so far within the widest margin
LEAST_SD = 1e-12  # of the amplitude; a wave keeps this much, so that its precision is finite


class Process(Block):
    """Its hyperparameters are the kernel's amplitude, and its length.

    The constants have a column for each wave: its squared frequency, its mass, whether it is a far
    one, and the number of inputs. The near waves share out the amplitude's square, as do the far.
    """

    smoothness: ClassVar[float]  # Matérn's ν

    @classmethod
    def of(
        cls,
        label: str,
        columns: np.ndarray,
        places: np.ndarray,
        waves: Waves,
        typical: float,
        declare: Declarations,
    ) -> Self:
        """The block for columns that stand at these `places` among the waves'."""
        amplitude = declare.sd(f"sd({label})", typical, AMPLITUDE)
        k, inputs = waves.frequencies.shape
        squares = np.sum(waves.frequencies**2, axis=1)
        constants = [squares, waves.masses, np.arange(k) >= waves.near, np.full(k, inputs)]
        hypers = amplitude, _length(f"length({label})", waves, declare)
        return cls(label, columns, hypers, np.repeat(constants, 2, axis=1), originals=places)

    def sd(self, theta: Any) -> Any:
        """The amplitude, times the root of each wave's share."""
        amplitude, length = (theta[..., i, None] for i in self.hypers)
        squares, masses, far, inputs = self.constants
        roots = self.root_spectrum(squares, length, inputs) * masses**0.5
        totals = [(roots**2 * side).sum(axis=-1, keepdims=True) / 2 for side in (1 - far, far)]
        return amplitude * (roots * (totals[0] * (1 - far) + totals[1] * far) ** -0.5 + LEAST_SD)

    @property
    def cutoff(self) -> float:
        """The angular frequency up to which the near waves cover the spectrum."""
        _, masses, far, inputs = self.constants
        if inputs[0] == 2:  # the waves tile half of a disc, and each has two columns
            return float(np.sqrt(masses[far == 0].sum() / np.pi))
        return float(masses[far == 0].sum() / 2)

    def compute_correlation(self, distances: np.ndarray) -> np.ndarray:
        """Return the kernel's correlation at `distances`, which are in units of the length."""
        raise NotImplementedError

    def root_spectrum(self, squares: Any, length: Any, inputs: Any) -> Any:
        """√S at some squared frequencies, up to a factor: that of a Student-t density."""
        nu = self.smoothness
        return (1 + squares * length**2 / (2 * nu)) ** -(nu / 2 + inputs / 4)

    def share_beyond(self, frequency: float, length: Any) -> Any:
        """The share of the kernel's variance that lies in waves faster than this."""
        from scipy.special import chdtrc, fdtrc

        inputs, square = self.constants[3, 0], (frequency * length) ** 2
        if self.smoothness == inf:
            return chdtrc(inputs, square)
        return fdtrc(inputs, 2 * self.smoothness, square / inputs)

    def slope_beyond(self, frequency: float, length: Any) -> Any:
        """Those waves' mean squared gradient, for an amplitude of one."""
        from scipy.special import chdtrc, fdtrc

        inputs, square = self.constants[3, 0], (frequency * length) ** 2
        if self.smoothness == inf:
            return inputs / length**2 * chdtrc(inputs + 2, square)
        df = 2 * self.smoothness
        share = fdtrc(inputs + 2, df - 2, square * (df - 2) / (df * (inputs + 2)))
        return inputs / length**2 * df / (df - 2) * share

    def up_to(self, frequency: float) -> Self:
        """The same prior without the near waves that are faster than this."""
        squares, masses, far, inputs = self.constants
        masses = np.where((squares > frequency**2) & (far == 0), 0, masses)
        return replace(self, constants=np.array([squares, masses, far, inputs]))

    def lines(self, words: Words) -> list[Line]:
        """One line."""
        amplitude, length = (words.hyper(i) for i in self.hypers)
        return [(self.label, f"~ a {self.kind} Gaussian process, of {amplitude} and {length}")]


class Matern32(Process):
    """(1 + r) exp(−r), for r = √3 distance / length."""

    kind = "matern32"
    smoothness = 1.5

    def compute_correlation(self, distances: np.ndarray) -> np.ndarray:
        """Return the correlation at `distances`, which are in units of the length."""
        r = np.sqrt(3) * distances
        return (1 + r) * np.exp(-r)


class Matern52(Process):
    """(1 + r + r² / 3) exp(−r), for r = √5 distance / length."""

    kind = "matern52"
    smoothness = 2.5

    def compute_correlation(self, distances: np.ndarray) -> np.ndarray:
        """Return the correlation at `distances`, which are in units of the length."""
        r = np.sqrt(5) * distances
        return (1 + r + r**2 / 3) * np.exp(-r)


class Rbf(Process):
    """exp(−r² / 2), for r = distance / length."""

    kind = "rbf"
    smoothness = inf

    def compute_correlation(self, distances: np.ndarray) -> np.ndarray:
        """Return the correlation at `distances`, which are in units of the length."""
        return np.exp(-(distances**2) / 2)

    def root_spectrum(self, squares: Any, length: Any, inputs: Any) -> Any:
        """That of a normal density, raised by rounding's worth so that it cannot underflow."""
        return np.e ** (-squares * length**2 / 4) + LEAST_SD


PROCESSES: dict[str, type[Process]] = {block.kind: block for block in (Matern52, Matern32, Rbf)}


def _length(name: str, waves: Waves, declare: Declarations) -> int:
    """Declare the length. One that is tuned is kept to what the waves can show."""
    shortest = waves.span * np.clip(waves.spacing / waves.span, *SHORTEST)
    typical = float(np.sqrt(shortest * waves.span))
    if declare.is_tuned(name):
        fastest = np.linalg.norm(waves.frequencies, axis=1).max()
        limits = float(1 / fastest), float(waves.margins.max() / LENGTHS_IN_MARGIN)
        return declare.number(name, Prior("LogUniform", limits), typical)
    spread = float(np.log(waves.span / typical) / NORMAL_SCORE)
    return declare.number(name, Prior("LogNormal", (float(np.log(typical)), spread)), typical)
