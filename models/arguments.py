"""What the fast forms take, in place of a Spec and rows.

A `Layout` is the model's structure, for which a program is compiled. Everything else is arrays,
which may change without compiling it again. The letters are those of docs/maths.md: the weights e
are eliminated, in G units of q each, and the other P weights are c.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from plumbfit.models.blocks import Block
from plumbfit.models.noise import Noise
from plumbfit.models.varying import Correlated

Array = Any


class Family(NamedTuple):
    """The hyperparameters that have priors of one family. They are drawn at one site."""

    name: str
    hypers: tuple[int, ...]

    @property
    def site(self) -> str:
        """The site's name."""
        return f"theta ~ {self.name}"


class FactorLayout(NamedTuple):
    """A grouping factor, as `Varying` has it."""

    levels: int  # that stand in c: none, if the factor is eliminated
    scale: tuple[int, ...]
    correlated: tuple[Correlated, ...]


class NoiseLayout(NamedTuple):
    """A noise's kind and the places of its hyperparameters, as `Noise` has them."""

    kind: str
    sigma: int
    others: tuple[int, ...]
    log_sd: tuple[int, ...]
    lags: tuple[int, ...]  # those that occur, for an autoregression above the order one

    @classmethod
    def of(cls, noise: Noise, at: Any = None) -> NoiseLayout:
        """The layout for patterns with these times."""
        lags: tuple[int, ...] = ()
        if noise.kind == "ar" and len(noise.others) > 1 and at is not None:
            lags = tuple(np.unique(abs(at[:, None] - at[..., None])).astype(int).tolist())
        log_sd = noise.log_sd.places if noise.log_sd else ()
        return cls(noise.kind, noise.sigma, noise.others, log_sd, lags)


@dataclass(frozen=True)
class Layout:
    """Which hyperparameter does what."""

    noise: NoiseLayout
    precisions: tuple[int, ...]  # the hyperparameters whose sites are precisions
    families: tuple[Family, ...]
    blocks: tuple[tuple[type[Block], tuple[int, ...]], ...]  # each one's class and hyperparameters
    factors: tuple[FactorLayout, ...]  # any eliminated one first


class Priors(NamedTuple):
    """The numbers in the priors. An index of an sd refers to the blocks' sds, followed by a one."""

    theta: Array  # for the hyperparameters that are not drawn
    parameters: list[Array]  # (parameters, hyperparameters) for each family
    constants: list[Array]  # each block's
    bases: list[Array]  # (q, q) for each factor
    inner: Array  # the index of the sd of each coordinate in c
    outer: Array  # that of the eliminated coordinates, if there are no groups
    unseen: Array  # and of each coordinate that no row informs


class Units(NamedTuple):
    """The rotated rows, unit by unit: z[g] = R[g] e[g] + C[g] c + noise, and y = W c + noise."""

    R: Array  # (q, q, G)
    count: Array  # (G,) how many units each stands for
    Cz: Array  # (q, P + 1, G)
    Wy: Array  # (P + 1, P + 1)
    within: Array  # Wyᵀ Wy


class UnitRows(NamedTuple):
    """The same, for a form that needs only their residuals."""

    R: Array
    count: Array
    rows: Array  # (q · G, P + 1)
    Wy: Array


class SummedUnits(NamedTuple):
    """The same where there are only G distinct R, with the products of [C z] summed for each."""

    R: Array  # (q, q, G)
    count: Array  # (G,)
    # (2 (P + 1)², q · q · G + 1): the sums, and that of Wy's rows, in orthonormal columns and then
    # in those of c.
    grams: Array
    S: Array  # (P + 1, P + 1) from the columns of c to the orthonormal ones
    residual: Array  # the length of the part of the target that no column reaches


class Cells(NamedTuple):
    """Sums over the rows of each level of the eliminated factor, pattern by pattern."""

    products: Array  # (cells, K, K, q, q + r): of Z at one place with [Z Q] at another
    pattern: Array  # (cells,)
    level: Array  # (cells,) in rising order
    ones: Array  # (G,)


class PooledRows(NamedTuple):
    """Under a noise with patterns: rows beside their predecessors, in orthonormal columns Q."""

    rows: Array  # (K, R, r)
    pattern: Array  # (R,)
    u: Array  # (p, K, k) the columns of the log sd
    at: Array  # (p, K)
    present: Array  # (p, K)
    count: Array  # (p,) the fitted rows that have each pattern
    S: Array  # (r, P + 1) the columns of c and the target are Q S
    cells: Cells | None


class LatentRows(NamedTuple):
    """Under Student-t or censored noise: the rows, and Gaussian sums that resemble them."""

    columns: Array  # (n, P + 1) those of c, and the target
    Z: Array  # (n, q) those of the eliminated factor, if there is one
    level: Array  # (n,)
    u: Array  # (n, k)
    root_weight: Array  # (n,)
    side: Array  # (n,)
    counts: Array  # (n,) false for a spare row
    gram: Array  # (r, r) the Gaussian rows', in orthonormal columns and for a σ of one
    by_level: Array | None  # (q, q + r, G) their products of Z with [Z Q]
    S: Array  # (r, P + 1)


class Rotation(NamedTuple):
    """Without groups: how e gives the eliminated coordinates, and the likelihood of c and e."""

    V: Array  # (coordinates, G)
    rows: Array  # a square root of the sums of squares and products of [c's columns, e's, t]


class Diagonal(NamedTuple):
    """What the rows say of each of c and e, were all the others at their means."""

    information: Array  # its column's sum of squares
    pull: Array  # that column's product with what the others leave of the target


class Data(NamedTuple):
    """All the arrays of one model."""

    priors: Priors
    n: Array  # rows
    log_constant: Array  # the part of the log likelihood that depends on nothing
    sums: Any  # Units, SummedUnits, PooledRows, LatentRows, or the crossed form's SparseSums
    rotation: Rotation | None = None
    diagonal: Diagonal | None = None
    frozen: Any = None  # a Frozen, if the whitened form is to factorise nothing
