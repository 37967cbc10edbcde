"""Blocks: sets of weights under one prior.

Each weight has a coordinate a[j], and a priori the coordinates are independent,

    a[j] ~ N(0, sd[j]²),        sd = block.sd(θ).

Means, units and correlations belong to the affine map from coordinates to weights, so a new prior
only has to say what its hyperparameters are, and what sds they give.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from plumbfit.models.declaring import Declarations
from plumbfit.models.hypers import Hyper
from plumbfit.models.names import quoted
from plumbfit.models.priors import Normal, Prior
from plumbfit.models.words import Line, Words

VAGUE = 10.0  # a vague prior may move the curve by this many sds of the target
# A flat coordinate is scaled so that the data leave it an sd of order one. A normal this wide is
# then flat to the last bit of a float64, and needs no algebra of its own.
FLAT_SD = 1e30
EXPECTED_SHARE = 0.1  # of a horseshoe's weights that matter, unless the formula says
NOISE_SHARE = 0.5  # of the target's sd, which stands in for σ in the horseshoe's scale
LOCAL_SD = np.pi / 2  # that of the log of a half-Cauchy
LOCAL = Prior("HalfCauchy", (1.0,))
SLAB = Prior("InverseGamma", (2.0, 8.0))  # a large weight is then t₄, of twice the target's sd
LEAST_COORDINATE = 1e-7  # stands in for a smaller one, whose inverse would lose digits in a draw


@dataclass(frozen=True, eq=False)
class Block:
    """Some weights, their hyperparameters, and the sds that those give them.

    A subclass adds no field: whatever else it must remember goes in `constants`. That is how it is
    saved, and passed to the compiled programs, without any code of its own.
    """

    kind: ClassVar[str]  # its name in saved files and, for a penalty, in formulas
    options: ClassVar[tuple[str, ...]] = ()  # that a formula may pass to `build`
    has_marginals: ClassVar[bool] = True  # whether the oracle can integrate its hyperparameters

    label: str = ""
    columns: np.ndarray = field(default_factory=lambda: np.zeros(0, np.intp))  # in rising order
    hypers: tuple[int, ...] = ()  # their places in θ
    constants: Any = field(default_factory=lambda: np.zeros(0))  # one array of floats
    role: str = "learned"  # or, without hyperparameters: "user's", "mean", "vague" or "aliased"
    # Once new levels of a category have joined it: for each column, the original that it copies.
    originals: np.ndarray | None = None

    @classmethod
    def build(
        cls,
        label: str,
        columns: np.ndarray,
        names: Sequence[str],
        spread: float,
        declare: Declarations,
    ) -> Self:
        """The block for a term's columns, which have these `names`. `spread` is the target's sd."""
        raise NotImplementedError

    @staticmethod
    def units(sizes: np.ndarray) -> np.ndarray:
        """Each coordinate per unit of its weight, given the columns' sds.

        By default the columns are standardised, so that coordinates are in the target's units.
        """
        return sizes

    def sd(self, theta: Any) -> Any:
        """(..., 1) or (..., columns): the coordinates' sds, from θ (..., hyperparameters).

        It is called with NumPy's arrays and with JAX's.
        """
        raise NotImplementedError

    @property
    def places(self) -> np.ndarray:
        """For each column, which of the block's sds is its own, if they differ."""
        return np.arange(len(self.columns)) if self.originals is None else self.originals

    def grown(self, models: np.ndarray) -> Self:
        """The block in a wider model, where column j takes after the old column `models[j]`."""
        columns = np.flatnonzero(np.isin(models, self.columns))
        originals = self.places[np.searchsorted(self.columns, models[columns])]
        return replace(self, columns=columns, originals=originals)

    def governed_by(self, hypers: Collection[int]) -> np.ndarray:
        """The columns whose sds depend on any of these hyperparameters."""
        return self.columns if set(self.hypers) & set(hypers) else self.columns[:0]

    def lines(self, words: Words) -> list[Line]:
        """The prior, as `print(model)` shows it."""
        names = " and ".join(words.hyper(i) for i in self.hypers)
        sd = names if len(self.hypers) == 1 else f"a function of {names}"
        return [(self.label, words.normal(self.columns, times=sd))]


class Fixed(Block):
    """A prior with no hyperparameter. Its sds are in the map, so its coordinates are N(0, 1)."""

    kind = "fixed"

    def sd(self, theta: Any) -> Any:
        """One."""
        return np.ones((*theta.shape[:-1], 1))

    def lines(self, words: Words) -> list[Line]:
        """One line or, for the vague default, one for each weight."""
        if self.role == "mean":
            return [(self.label, words.curve_mean())]
        if self.role == "vague":
            return [(words.weight(j), f"{words.normal([j])}, vague") for j in self.columns]
        remark = ", correlated" if words.correlated(self.columns) else ""
        return [(self.label, words.normal(self.columns) + remark)]


class Flat(Block):
    """An improper, uniform prior."""

    kind = "flat"

    def sd(self, theta: Any) -> Any:
        """FLAT_SD."""
        return np.full((*theta.shape[:-1], 1), FLAT_SD)

    def lines(self, words: Words) -> list[Line]:
        """One line."""
        return [(self.label, "~ flat")]


class Shared(Block):
    """One learned sd for all the weights: the textbook's α, and a smooth's penalty."""

    kind = "shared"

    @classmethod
    def build(
        cls,
        label: str,
        columns: np.ndarray,
        names: Sequence[str],
        spread: float,
        declare: Declarations,
    ) -> Self:
        """A smooth's block. Its sd has a vague prior."""
        return cls(label, columns, (declare.sd(f"sd({label})", spread, VAGUE),))

    @staticmethod
    def units(sizes: np.ndarray) -> np.ndarray:
        """One unit for all, such that the sd is the size of the block's part of the curve."""
        return np.full(len(sizes), np.linalg.norm(sizes))

    def sd(self, theta: Any) -> Any:
        """The hyperparameter itself."""
        return theta[..., self.hypers[0], None]


class Ridge(Shared):
    """One learned sd for standardised columns."""

    kind = "ridge"

    @classmethod
    def build(
        cls,
        label: str,
        columns: np.ndarray,
        names: Sequence[str],
        spread: float,
        declare: Declarations,
    ) -> Self:
        """Its sd is of the order of the target's."""
        return cls(label, columns, (declare.sd(f"sd({label})", spread),))

    @staticmethod
    def units(sizes: np.ndarray) -> np.ndarray:
        """Standardised columns, which share the block's part of the curve equally."""
        return sizes * len(sizes) ** 0.5


class OneEach(Block):
    """A prior with one hyperparameter for each column."""

    def governed_by(self, hypers: Collection[int]) -> np.ndarray:
        """Each hyperparameter governs one column."""
        return self.columns[np.isin(self.hypers, list(hypers))[self.places]]


class Ard(OneEach):
    """Automatic relevance determination: a learned sd for each standardised column."""

    kind = "ard"

    @classmethod
    def build(
        cls,
        label: str,
        columns: np.ndarray,
        names: Sequence[str],
        spread: float,
        declare: Declarations,
    ) -> Self:
        """Each sd is of the order of the target's."""
        hypers = tuple(declare.sd(f"sd({quoted(name)})", spread) for name in names)
        return cls(label, columns, hypers)

    def sd(self, theta: Any) -> Any:
        """The hyperparameters themselves."""
        return theta[..., np.array(self.hypers)]

    def lines(self, words: Words) -> list[Line]:
        """A line for each weight."""
        return [
            (words.weight(j), words.normal([j], times=words.hyper(self.hypers[k])))
            for j, k in zip(self.columns, self.places, strict=True)
        ]


class Horseshoe(Block):
    """The regularised horseshoe of Piironen and Vehtari (2017), for standardised columns.

    A global τ and each column's local λ are half-Cauchy. Their product is a weight's sd where it is
    small, and a slab bounds it: 1 / sd² = 1 / (τ λ)² + 1 / c². The hyperparameters are τ, c² in
    units of the target's variance, and then each λ. The constant is the target's sd.
    """

    kind = "horseshoe"
    options = ("expected",)
    has_marginals = False

    @classmethod
    def build(
        cls,
        label: str,
        columns: np.ndarray,
        names: Sequence[str],
        spread: float,
        declare: Declarations,
        expected: float | None = None,
    ) -> Self:
        """τ's scale is that at which about the `expected` number of weights escape shrinkage."""
        share = EXPECTED_SHARE if expected is None else expected / len(names)
        if not 0 < share < 1:
            raise ValueError(f"{label}: expected must lie between 0 and its {len(names)} columns")
        tau = float(share / (1 - share) * NOISE_SHARE * spread / np.sqrt(declare.rows))
        numbers = {f"slab({label})": (SLAB, 4.0)}
        numbers |= {f"local({quoted(name)})": (LOCAL, 1.0) for name in names}
        # Each is given its prior, so that hyper="evidence" cannot take it.
        declare.give(f"sd({label})", Prior("HalfCauchy", (tau,)))
        hypers = [declare.sd(f"sd({label})", 2 * tau)]
        for name, (prior, typical) in numbers.items():
            declare.give(name, prior)
            hypers.append(declare.number(name, prior, typical))
        return cls(label, columns, tuple(hypers), np.array([spread]))

    def sd(self, theta: Any) -> Any:
        """τ λ, bounded by the slab."""
        tau, slab = (theta[..., i, None] for i in self.hypers[:2])
        plain = tau * theta[..., self.hypers[2] : self.hypers[-1] + 1]
        return plain * (1 + plain**2 / (slab * self.constants[0] ** 2)) ** -0.5

    def governed_by(self, hypers: Collection[int]) -> np.ndarray:
        """τ and the slab govern every column, and each λ its own."""
        if set(self.hypers[:2]) & set(hypers):
            return self.columns
        return self.columns[np.isin(self.hypers[2:], list(hypers))[self.places]]

    def lines(self, words: Words) -> list[Line]:
        """One line for the weights, and one for the slab."""
        tau, slab = (words.hyper(i) for i in self.hypers[:2])
        return [
            (self.label, words.normal(self.columns, times=f"{tau} times its own local()")),
            ("its slab", f"keeps that last product under {self.constants[0]:.4g} sqrt({slab})"),
        ]


def local_scales(blocks: Sequence[Block]) -> list[int]:
    """The places in θ of the horseshoes' λ, which are too many to print."""
    return [i for block in blocks if isinstance(block, Horseshoe) for i in block.hypers[2:]]


class Mixed(OneEach):
    """A user's heavy-tailed prior, as a normal whose width is drawn for each weight.

    Student's t is N(0, 1 / m) with m ~ Gamma(ν/2, ν/2), and Cauchy's is that with ν = 1. Laplace's
    is N(0, m) with m ~ Exponential(1/2). The constants are ν, which is NaN for Laplace's, and the
    power of m that is the sd.
    """

    kind = "mixed"

    @classmethod
    def of(
        cls,
        label: str,
        columns: np.ndarray,
        names: Sequence[str],
        given: Normal,
        declare: Declarations,
    ) -> Self:
        """The block for some weights. Their location and scale belong to the affine map."""
        if given.family == "Laplace":
            prior, constants = Prior("Exponential", (0.5,)), [np.nan, 0.5]
        else:
            df = given.df if given.family == "StudentT" else 1.0
            prior, constants = Prior("Gamma", (df / 2, df / 2)), [df, -0.5]
        hypers = [Hyper(f"mixing({quoted(name)})", "number", prior) for name in names]
        return cls(label, columns, tuple(map(declare.add, hypers)), np.array(constants), "user's")

    def sd(self, theta: Any) -> Any:
        """A power of each m."""
        return theta[..., np.array(self.hypers)] ** self.constants[1]

    def draw_mixing(self, coordinates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Each m from its exact conditional, given draws (n, columns) of its coordinate."""
        df = self.constants[0]
        if np.isnan(df):
            return 1 / rng.wald(1 / np.maximum(abs(coordinates), LEAST_COORDINATE), 1)
        return rng.gamma((df + 1) / 2, 2 / (df + coordinates**2))

    def lines(self, words: Words) -> list[Line]:
        """The prior as it was given."""
        df = self.constants[0]
        family = "Laplace(" if np.isnan(df) else "Cauchy(" if df == 1 else f"StudentT({df:g}, "
        return [(self.label, words.normal(self.columns).replace("Normal(", family))]


# The priors that a formula can put around terms, as in ridge(a + b). Register a new one here.
PENALTIES: dict[str, type[Block]] = {block.kind: block for block in (Ridge, Ard, Horseshoe)}


def block_class(kind: str) -> type[Block]:
    """The class of block that has this `kind`."""
    known = {block.kind: block for block in (Fixed, Flat, Shared, Mixed)} | PENALTIES
    if kind not in known:
        raise ValueError(f"no prior is of the kind {kind!r}")
    return known[kind]
