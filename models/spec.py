"""All that a model assumes: its noise, its blocks of weights, and its group effects.

The weights are an affine map of *coordinates* a that are independent a priori,

    w = origin + basis · a,        a[j] ~ N(0, sd[j]²),

where each block gives its own sds from the hyperparameters θ. The textbook model is the case of one
block and the identity map. Arrays of θ are (points, hyperparameters).
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from plumbfit.models.affine import Affine
from plumbfit.models.blocks import FLAT_SD, Block, Flat
from plumbfit.models.hypers import Hyper
from plumbfit.models.noise import Known, Noise
from plumbfit.models.priors import Prior
from plumbfit.models.varying import Varying


class Alike(NamedTuple):
    """Hyperparameters that differ only in name."""

    hyper: Hyper
    places: np.ndarray  # among those that were asked for
    in_theta: np.ndarray


@dataclass(frozen=True, eq=False)
class Spec:
    """A model's priors, resolved against its columns."""

    names: list[str]  # of the M weights
    hypers: tuple[Hyper, ...]
    noise: Noise
    blocks: tuple[Block, ...]  # between them they hold each coordinate once
    written: Affine  # from coordinates to the weights as written
    working: Affine  # and to the weights of the design's working columns
    varying: tuple[Varying, ...] = ()
    # Under ml and reml: (k, M) directions of the working weights that no fitted row determines.
    undetermined: np.ndarray | None = None

    # The hyperparameters.

    @cached_property
    def free(self) -> list[int]:
        """The places in θ of the hyperparameters that have a prior."""
        return [i for i, hyper in enumerate(self.hypers) if hyper.prior.sampled]

    @cached_property
    def tuned(self) -> list[int]:
        """Those of the hyperparameters that are set at the maximum of the evidence."""
        return [i for i, hyper in enumerate(self.hypers) if hyper.prior.family == "evidence"]

    @property
    def shown(self) -> list[int]:
        """Those that users see: all but the σ of a known noise."""
        hidden = self.noise.sigma if isinstance(self.noise, Known) else None
        return [i for i in range(len(self.hypers)) if i != hidden]

    @property
    def sigma(self) -> Hyper:
        """The noise's scale."""
        return self.hypers[self.noise.sigma]

    @property
    def covariances(self) -> tuple[Varying, ...]:
        """Every set of sds and correlations: the factors', and any that the noise has."""
        return (*self.varying, *self.noise.covariances)

    @property
    def start(self) -> np.ndarray:
        """θ with each fixed hyperparameter at its value, and the others where a search begins."""
        return self._start.copy()

    @cached_property
    def _start(self) -> np.ndarray:
        values = [
            h.unstated(h.prior.parameters[0]) if h.prior.family == "fixed" else h.value(h.start)
            for h in self.hypers
        ]
        return np.array(values, float)

    def place(self, base: np.ndarray, which: list[int], eta: np.ndarray) -> np.ndarray:
        """θ that is `base`, but for the hyperparameters `which`, which are at the points η."""
        theta = np.repeat(base[None], len(eta), axis=0)
        for hyper, places, in_theta in self.alike(which):
            theta[:, in_theta] = hyper.value(eta[:, places])
        return theta

    def alike(self, which: list[int]) -> list[Alike]:
        """Some hyperparameters, in sets that can be transformed together."""
        key = tuple(which)
        if key not in self._alike:
            sets: dict[Hyper, list[int]] = {}
            for k, i in enumerate(which):
                sets.setdefault(replace(self.hypers[i], name=""), []).append(k)
            self._alike[key] = [Alike(h, np.array(k), np.take(which, k)) for h, k in sets.items()]
        return self._alike[key]

    @cached_property
    def _alike(self) -> dict[tuple[int, ...], list[Alike]]:
        return {}

    def eta(self, theta: np.ndarray, which: list[int]) -> np.ndarray:
        """(..., which): the unconstrained coordinates of some hyperparameters."""
        with np.errstate(divide="ignore"):
            columns = [self.hypers[i].eta(theta[..., i]) for i in which]
        return np.stack(columns, axis=-1) if which else theta[..., :0]

    def report(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        """Every hyperparameter by each of its names, on the scale that the name says."""
        theta = self.noise.as_written(theta)
        for varying in self.covariances:
            theta = varying.as_written(theta)
        values = {}
        for i in self.shown:
            hyper = self.hypers[i]
            if hyper.twin:
                values[hyper.names[0]] = _precision(hyper, theta[:, i])
            values[hyper.names[-1]] = theta[:, i]
        return values

    def read(self, values: Mapping[str, Any], base: np.ndarray, points: int) -> np.ndarray:
        """The inverse of `report`: θ from the free hyperparameters by name, and from `base`."""
        theta = np.repeat(base[None], points, axis=0)
        for i in self.free:
            *precision, name = self.hypers[i].names
            if precision and precision[0] in values:
                theta[:, i] = values[precision[0]] ** -0.5
            else:
                theta[:, i] = values[name]
        if free := [i for i in self.noise.transformed if i in self.free]:
            theta[:, free] = self.noise.from_written(theta)[:, free]
        for varying in self.covariances:
            for part in varying.correlated:
                if {*part.hypers, *varying.sds_of(part)} & {*self.free}:
                    theta = varying.from_written(theta, part)
        return theta

    def holding(self, theta: np.ndarray) -> Spec:
        """The same model with its tuned hyperparameters fixed at θ."""
        hypers = list(self.hypers)
        with np.errstate(divide="ignore"):
            for i in self.tuned:
                stated = float(hypers[i].stated(theta[i]))
                hypers[i] = replace(hypers[i], prior=Prior("fixed", (stated,)))
        return replace(self, hypers=tuple(hypers))

    # The coordinates.

    @cached_property
    def _scales(self) -> tuple[list[Block], np.ndarray]:
        distinct: list[Block] = []
        scale = np.empty(len(self.names), np.intp)
        entries: dict[Any, np.ndarray] = {}
        theta = np.full((1, len(self.hypers)), 0.5)  # any will do, to find how many sds a block has
        count = 0
        for block in self.blocks:
            key = type(block), block.hypers, block.constants.tobytes()
            if key not in entries:
                entries[key] = count + np.arange(block.sd(theta).shape[-1])
                count += len(entries[key])
                distinct.append(block)
            own = entries[key]
            scale[block.columns] = own if len(own) == 1 else own[block.places]
        return distinct, scale

    @property
    def distinct(self) -> list[Block]:
        """The blocks, less any whose sds are always those of an earlier one."""
        return self._scales[0]

    @property
    def scale(self) -> np.ndarray:
        """(M,): where each coordinate's sd stands among those of the distinct blocks."""
        return self._scales[1]

    def sd_table(self, theta: np.ndarray) -> np.ndarray:
        """(points, k): the distinct blocks' sds, side by side."""
        return np.concatenate([theta[:, :0], *(block.sd(theta) for block in self.distinct)], axis=1)

    def sds(self, theta: np.ndarray, coordinates: Any = slice(None)) -> np.ndarray:
        """(points, coordinates): the prior sds of some coordinates, by default all."""
        return self.sd_table(theta)[:, self.scale[coordinates]]

    def with_role(self, role: str) -> np.ndarray:
        """The coordinates of the blocks that have this role."""
        return _columns([block for block in self.blocks if block.role == role])

    @cached_property
    def flat(self) -> np.ndarray:
        """The coordinates that have a flat prior."""
        return _columns([block for block in self.blocks if isinstance(block, Flat)])

    @property
    def aliased(self) -> np.ndarray:
        """Under ml and reml: the coordinates held at zero, since others span their columns."""
        return self.with_role("aliased")

    @property
    def has_marginals(self) -> bool:
        """Whether the oracle can integrate the hyperparameters. A horseshoe's funnel defeats it."""
        return all(block.has_marginals for block in self.blocks)

    @property
    def proper(self) -> bool:
        """Whether every prior is a distribution."""
        return not self.flat.size and all(h.prior.family != "flat" for h in self.hypers)

    @cached_property
    def log_flat(self) -> float:
        """What makes the flat weights' prior density 1, as lme4's REML criterion has it."""
        if not self.flat.size:
            return 0.0
        volume = np.linalg.slogdet(self.written.matrix[np.ix_(self.flat, self.flat)])[1]
        return float(volume + self.flat.size * np.log(FLAT_SD * np.sqrt(2 * np.pi)))

    def grown(self, names: list[str], models: np.ndarray, copies: np.ndarray) -> Spec:
        """The same prior over more weights: each new one is an independent copy of its model.

        `models` holds each weight's model among the old, and `copies` is zero for the old ones.
        """

        def spread(affine: Affine) -> Affine:
            basis = affine.matrix[np.ix_(models, models)]
            return Affine(affine.origin[models], basis * (copies[:, None] == copies))

        undetermined = self.undetermined
        return replace(
            self,
            names=names,
            blocks=tuple(block.grown(models) for block in self.blocks),
            written=spread(self.written),
            working=spread(self.working),
            undetermined=None if undetermined is None else undetermined[:, models] * (copies == 0),
        )


def _columns(blocks: list[Block]) -> np.ndarray:
    return np.sort(np.concatenate([np.zeros(0, np.intp), *(block.columns for block in blocks)]))


def _precision(hyper: Hyper, sd: np.ndarray) -> np.ndarray:
    """1 / sd². One that the user fixed is given back as it was typed, without rounding."""
    if hyper.kind == "precision" and hyper.prior.family == "fixed":
        return np.full(len(sd), hyper.prior.parameters[0])
    with np.errstate(divide="ignore"):
        return sd**-2.0
