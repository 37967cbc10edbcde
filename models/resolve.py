"""From a recipe and the data's sums to a Spec, in which every prior is settled."""

from __future__ import annotations

from collections import Counter
from itertools import combinations

import numpy as np
from scipy.linalg import block_diag

from plumbfit.design.design import Design, Factor
from plumbfit.design.limits import MAX_HYPERPARAMETERS
from plumbfit.design.matrix import MatrixDesign
from plumbfit.design.stats import Stats
from plumbfit.design.terms import Terms
from plumbfit.models.declaring import Declarations
from plumbfit.models.flat import flatten
from plumbfit.models.names import correlations_name, quoted
from plumbfit.models.noises import noise_of
from plumbfit.models.recipe import Recipe
from plumbfit.models.sizes import Sizes
from plumbfit.models.spec import Spec
from plumbfit.models.varying import Correlated, Varying
from plumbfit.models.weights import prior_of_weights

MOST_LISTED = 60  # names of weights, and of hyperparameters, in an error


def resolve(
    design: Design | MatrixDesign, stats: Stats, recipe: Recipe, likelihood: bool = False
) -> Spec:
    """With `likelihood`, the Spec of ml and reml: flat, but for penalised and group terms."""
    if len(set(design.names)) < len(design.names):
        [(twice, _)] = Counter(design.names).most_common(1)
        raise ValueError(f"two weights would be named {twice!r}; rename the column")
    declare = Declarations(recipe, design.names, stats.n)
    sizes = Sizes.of(design, stats)

    noise = noise_of(design, sizes.spread * np.sqrt(sizes.row_weight), declare)
    blocks, written, working = prior_of_weights(design, sizes, declare, likelihood)
    varying = tuple(
        _varying(factor, stats.level_grams(f).sum(axis=0) / stats.weight, sizes.spread, declare)
        for f, factor in enumerate(design.factors)
    )
    spec = Spec(
        design.names, tuple(declare.hypers), noise, tuple(blocks), written, working, varying
    )

    names = [spec.hypers[i].name for i in spec.shown]
    if declare.unclaimed:
        valid = ", ".join([*map(quoted, design.names[:MOST_LISTED]), "w", *names[:MOST_LISTED]])
        raise ValueError(f"no prior is named {declare.unclaimed[0]!r}; the names are {valid}")
    if len(names) > MAX_HYPERPARAMETERS:
        raise ValueError(
            f"the model has {len(names)} hyperparameters; the limit is {MAX_HYPERPARAMETERS}"
        )
    return flatten(spec, design, stats, sizes.spread, likelihood)


def _varying(factor: Factor, squares: np.ndarray, spread: float, declare: Declarations) -> Varying:
    """A factor's prior, from the mean squares and products of its columns."""
    bases = []
    scale: list[int] = []
    correlated = []
    for terms, together in factor.parts:
        start = len(scale)
        where = slice(start, start + len(terms.names))
        part = _group_term(factor.name, terms, together, squares[where, where], spread, declare)
        bases.append(part.basis)
        scale += part.scale.tolist()
        for columns, hypers in part.correlated:
            correlated.append(Correlated(tuple(start + j for j in columns), hypers))
    change = block_diag(*(terms.change for terms, _ in factor.parts))
    basis = block_diag(*bases)
    return Varying(factor.name, factor.names, basis, change, np.array(scale), tuple(correlated))


def _group_term(
    factor: str,
    terms: Terms,
    together: bool,
    squares: np.ndarray,
    spread: float,
    declare: Declarations,
) -> Varying:
    """The prior of one term, such as (1 + x | g). Plain effects are correlated if `together`."""
    penalties = terms.penalties()
    plain = [j for j, penalty in enumerate(penalties) if not penalty]
    sds = np.array([f"sd({label}|{factor})" for label in _sd_labels(terms)])
    pairs = list(combinations(plain, 2)) if together else []
    cors = [correlations_name([terms.names[i], terms.names[j]], factor) for i, j in pairs]
    whole = correlations_name([terms.names[j] for j in plain], factor)

    # Unless the user names them, correlated effects take their priors at the centre of the data,
    # so that shifting a column changes nothing.
    basis = terms.natural.copy()
    if declare.has(*sds, *cors, whole) or not together:
        basis[:, plain] = terms.change[:, plain]
    elif terms.intercept and len(plain) > 1:
        basis[0, 1:] = -(squares[0] @ basis)[1:]

    lengths = np.sqrt(np.einsum("ij,ik,kj->j", basis, squares, basis))
    scale = np.zeros(len(sds), int)
    for name in dict.fromkeys(sds.tolist()):
        members = np.flatnonzero(sds == name)
        size = float(np.linalg.norm(lengths[members])) or 1.0
        if penalties[members[0]]:  # its sd is the size of its part of the curve
            basis[:, members] /= size
            size = 1.0
        scale[members] = declare.sd(name, spread / size)

    correlated = []
    if pairs:
        firsts = [plain.index(i) for i, _ in pairs]
        correlated.append(Correlated(tuple(plain), declare.correlations(cors, firsts, whole)))
    return Varying(factor, terms.names, basis, terms.change, scale, tuple(correlated))


def _sd_labels(terms: Terms) -> list[str]:
    """For each effect of a group term, what its sd is named after: itself, or its penalty."""
    labels = []
    for name, penalty in zip(terms.names, terms.penalties(), strict=True):
        if not penalty or penalty.kind == "ard":
            labels.append(name)
        elif penalty.kind in ("smooth", "ridge"):
            labels.append(penalty.label)
        else:
            raise ValueError(f"{penalty.label} cannot vary by group; use ridge or ard there")
    return labels
