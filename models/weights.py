"""The prior of the weights: the user's where it is given, and otherwise a unit-free default.

Each prior is first written as what it makes of the working weights v, in coordinates

    a = A · v − b,

with a row of A for each weight. Inverting A then gives the map from coordinates to weights.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plumbfit.design.design import Design
from plumbfit.design.matrix import MatrixDesign
from plumbfit.design.terms import Terms
from plumbfit.models.affine import Affine, solved
from plumbfit.models.blocks import PENALTIES, VAGUE, Block, Fixed, Flat, Mixed, Shared
from plumbfit.models.declaring import Declarations
from plumbfit.models.names import quoted
from plumbfit.models.priors import Normal
from plumbfit.models.process import PROCESSES
from plumbfit.models.reading import hyper_prior, weights_prior
from plumbfit.models.sizes import COLLINEAR, Sizes


class WeightsPrior(NamedTuple):
    """The blocks, and the maps from their coordinates to the weights."""

    blocks: list[Block]
    written: Affine
    working: Affine


@dataclass(frozen=True, eq=False)
class _Stated:
    """A block with a prior on the weights as written. With no Normal they are its coordinates."""

    block: Block
    normal: Normal | None = None

    @classmethod
    def of(
        cls,
        label: str,
        columns: np.ndarray,
        normal: Normal | None,
        names: list[str],
        declare: Declarations,
    ) -> _Stated:
        if normal and normal.family != "Normal":
            own = [names[j] for j in columns]
            return cls(Mixed.of(label, columns, own, normal, declare), normal)
        kind = Fixed if normal else Flat
        return cls(kind(label, columns, role="user's"), normal)


class _Equations(NamedTuple):
    """A block, and its coordinates' rows of A and b."""

    block: Block
    A: np.ndarray
    b: np.ndarray | float = 0.0


def prior_of_weights(
    design: Design | MatrixDesign, sizes: Sizes, declare: Declarations, likelihood: bool
) -> WeightsPrior:
    """With `likelihood`, as for ml and reml, weights that are under no penalty are flat."""
    stated = _named(design.names, declare)
    if isinstance(design, Design) and declare.has("w", "alpha", "sd(w)"):
        _refuse_processes(design.terms)
    others = _unclaimed(len(design.names), stated)
    stated += _for_all_others(design, sizes, declare, others, likelihood)
    blocks = [part.block for part in stated]
    if not isinstance(design, Design):
        written = _as_stated(stated, np.zeros(len(design.names)))
        return WeightsPrior(blocks, written, written)

    T, shift = design.terms.change, design.shift * design.terms.constant
    rest = _unclaimed(len(design.names), stated)
    if not rest.size and not all(isinstance(block, Flat) for block in blocks):
        written = _as_stated(stated, shift)
        working = Affine(T @ written.origin - shift, T @ written.matrix)
        return WeightsPrior(blocks, written, working)

    equations = _stated_equations(design, stated)
    equations += _defaults(design.terms, sizes, declare, rest, likelihood)
    working = _to_weights(equations, len(design.names))
    written = Affine(solved(T, working.origin + shift), solved(T, working.matrix))
    return WeightsPrior([part.block for part in equations], written, working)


def _refuse_processes(terms: Terms) -> None:
    for piece in terms.pieces:
        if piece.waves:
            raise ValueError(
                f"{piece.term.label} has a prior of its own, which one for all the weights would "
                "replace; give the other weights their priors by name"
            )


def _unclaimed(size: int, stated: list[_Stated]) -> np.ndarray:
    """The weights that are in none of these blocks."""
    free = np.ones(size, bool)
    for part in stated:
        free[part.block.columns] = False
    return np.flatnonzero(free)


def _named(names: list[str], declare: Declarations) -> list[_Stated]:
    """The priors that the user gave to single weights."""
    if not set(declare.unclaimed) - {"alpha"}:  # which saves a search of a wide model's names
        return []
    stated = []
    for j, name in enumerate(names):
        if (given := declare.take(quoted(name))) is not None:
            normal = weights_prior(given, name)
            stated.append(_Stated.of(quoted(name), np.array([j]), normal, names, declare))
    return stated


def _for_all_others(
    design: Design | MatrixDesign,
    sizes: Sizes,
    declare: Declarations,
    others: np.ndarray,
    likelihood: bool,
) -> list[_Stated]:
    """The prior that priors["w"] or α gives to the weights not named. A matrix always has one."""
    label = "w" if len(others) == len(design.names) else "other weights"
    textbook = declare.has("alpha", "sd(w)")
    if (given := declare.take("w")) is not None:
        if textbook:
            raise ValueError("priors['w'] leaves no weight for alpha; give one of them")
        normal = weights_prior(given, "w", len(others))
        return [_Stated.of(label, others, normal, design.names, declare)] if others.size else []
    if isinstance(design, Design) and not textbook:
        return []
    if likelihood:
        return [_Stated.of(label, others, None, design.names, declare)]
    if not others.size:
        if (alpha := declare.take("alpha")) is not None:
            hyper_prior(alpha, "alpha")  # it has no weight left, but must still make sense
        return []

    # The typical sd is that at which the weights would explain the whole target.
    root = sizes.root[:, :-1] if design.change is None else sizes.root[:, :-1] @ design.change
    size = np.sqrt(np.einsum("ij,ij->j", root, root)[others].sum())
    typical = np.hypot(sizes.spread, design.shift) / (size or 1)
    return [_Stated(Shared(label, others, (declare.sd("sd(w)", typical, VAGUE),)))]


def _as_stated(stated: list[_Stated], shift: np.ndarray) -> Affine:
    """The map to the weights as written, where every one of them has a stated prior."""
    origin, sds = np.zeros(len(shift)), np.ones(len(shift))
    joint = None
    for part in stated:
        columns = part.block.columns
        if isinstance(part.block, Flat):
            origin[columns] = shift[columns]  # any origin would do; this one rounds least
        elif part.normal:
            origin[columns] = part.normal.loc
            if part.normal.joint and len(columns) > 1:
                joint = np.ix_(columns, columns), part.normal.scale
            else:
                sds[columns] = part.normal.scale.ravel()
    if not joint and (sds == 1).all():
        return Affine(origin)
    basis = np.diag(sds)
    if joint:
        basis[joint[0]] = joint[1]
    return Affine(origin, basis)


def _stated_equations(design: Design, stated: list[_Stated]) -> list[_Equations]:
    """The equations of single weights' priors, and of flat ones."""
    if not stated:
        return []
    terms = design.terms
    to_natural, to_written = solved(terms.natural), solved(terms.change)
    equations = []
    for part in stated:
        columns = part.block.columns
        if part.normal:
            sd, rows = part.normal.scale.ravel(), to_written[columns]
            centre = part.normal.loc - rows @ terms.constant * design.shift
            equations.append(_Equations(part.block, rows / sd[:, None], centre / sd))
        else:
            equations.append(_Equations(part.block, to_natural[columns]))
    return equations


def _defaults(
    terms: Terms, sizes: Sizes, declare: Declarations, rest: np.ndarray, likelihood: bool
) -> list[_Equations]:
    """The equations of the default priors, for the weights `rest`."""
    to_natural = solved(terms.natural)
    columns = sizes.centred[:, :-1] @ terms.natural
    # All that centring took from each column, which bounds the rounding left in it.
    shifts = np.hypot(terms.shifts, sizes.means[:-1] @ terms.natural)
    penalties = terms.penalties(likelihood)
    plain = np.array([j for j in rest if not penalties[j]], np.intp)
    vague = VAGUE * sizes.spread

    equations = []
    if likelihood and plain.size:
        equations.append(_Equations(Flat("plain terms", plain, role="vague"), to_natural[plain]))
    elif plain.size:
        if terms.intercept and plain[0] == 0:
            block = Fixed(terms.names[0], plain[:1], role="mean")
            # A process is stationary about the rest of the curve, so that mean leaves it out.
            stationary = [bool(penalty and penalty.kind == "process") for penalty in penalties]
            means = np.where(stationary, 0, sizes.means[:-1])
            equations.append(_Equations(block, means / vague, sizes.means[-1] / vague))
            plain = plain[1:]
        if plain.size:
            A = _whitening(columns[:, plain], shifts[plain]) @ to_natural[plain] / vague
            equations.append(_Equations(Fixed("plain terms", plain, role="vague"), A))

    lengths = np.linalg.norm(columns, axis=0)
    for penalty in dict.fromkeys(penalties[j] for j in rest):
        if not penalty:
            continue
        inside = np.array([j for j in rest if penalties[j] == penalty], np.intp)
        if penalty.kind == "process":
            process = _process(penalty.label, inside, terms, sizes, declare)
            equations.append(_Equations(process, to_natural[inside]))
            continue
        kind = Shared if penalty.kind == "smooth" else PENALTIES[penalty.kind]
        names = [terms.names[j] for j in inside]
        units = kind.units(lengths[inside])
        own_sizes = np.where(shifts[inside] > 0, shifts[inside], 1)  # for a column that is constant
        units = np.where(units > COLLINEAR * shifts[inside], units, own_sizes)
        options = dict(penalty.options)
        if unknown := options.keys() - {*kind.options}:
            known = ", ".join(kind.options) or "none"
            raise ValueError(f"{penalty.label}: no option {min(unknown)!r}; it has {known}")
        built = kind.build(penalty.label, inside, names, sizes.spread, declare, **options)
        equations.append(_Equations(built, units[:, None] * to_natural[inside]))
    return equations


def _process(
    label: str, columns: np.ndarray, terms: Terms, sizes: Sizes, declare: Declarations
) -> Block:
    """The block of a Gaussian process. Its coordinates are its weights."""
    places = np.zeros(len(terms.names), np.intp)
    for piece in terms.pieces:
        if piece.waves and piece.term.label == label:
            waves, places[piece.where] = piece.waves
    # The squares of a cosine and a sine sum to one, which leaves the size of what multiplies them.
    multiplier = np.linalg.norm(sizes.root[:, columns]) / np.sqrt(waves.near)
    typical = sizes.spread / (multiplier or 1)
    return PROCESSES[waves.kernel].of(label, columns, places[columns], waves, typical, declare)


def _to_weights(equations: list[_Equations], size: int) -> Affine:
    """The map from coordinates to working weights."""
    A, b = np.zeros((size, size)), np.zeros(size)
    for part in equations:
        A[part.block.columns] = part.A
        b[part.block.columns] = part.b
    norms = np.linalg.norm(A, axis=1)  # rows of one length, so that pivoting is not misled
    basis = solved(A / norms[:, None]) / norms
    return Affine(basis @ b, basis)


def _whitening(columns: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """W with ‖W v‖ = ‖columns · v‖, as in Zellner's prior.

    A direction that the data do not span gets the scale of one standardised column.
    """
    norms = np.linalg.norm(columns, axis=0)
    uncentred = np.hypot(norms, shifts)
    constant = norms <= COLLINEAR * uncentred
    norms[constant] = np.where(uncentred > 0, uncentred, 1)[constant]
    wide = len(columns) < len(norms)
    _, singular, directions = np.linalg.svd(columns / norms, full_matrices=wide)
    singular = np.pad(singular, (0, len(norms) - len(singular)))
    rounding = COLLINEAR * np.maximum(np.linalg.norm(directions * uncentred / norms, axis=1), 1)
    singular = np.where(singular > rounding, singular, 1)
    return singular[:, None] * directions * norms
