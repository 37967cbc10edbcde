"""Weights under a flat prior, which only the rows can determine."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from math import prod

import numpy as np

from plumbfit.design.design import Design
from plumbfit.design.levels import Category
from plumbfit.design.matrix import MatrixDesign
from plumbfit.design.stats import Stats
from plumbfit.models.affine import Affine
from plumbfit.models.blocks import Block, Fixed, Flat
from plumbfit.models.sizes import COLLINEAR
from plumbfit.models.spec import Spec

OVERLAP = 1e-9  # as COLLINEAR, for a smooth's line, which is computed from B-splines
ESTIMABLE = 1e-6  # the share of a row that may lie in an undetermined direction
MOST_CELLS = 2000  # of an interaction that are searched for empty ones


def flatten(
    spec: Spec, design: Design | MatrixDesign, stats: Stats, spread: float, likelihood: bool
) -> Spec:
    """Make the flat coordinates' columns orthogonal, or refuse them if they are collinear.

    Under ml and reml, a column that may overlap others and does is held at zero instead.
    """
    flat, M = spec.flat, len(spec.names)
    if not flat.size:
        return spec
    columns = spec.working.pull(stats.root[:, :-1] / np.sqrt(stats.weight))[:, flat]
    norms = np.linalg.norm(columns, axis=0)
    if isinstance(design, Design):
        norms = np.hypot(norms, spec.working.pull(design.terms.shifts)[flat])
    norms = np.where(norms > 0, norms, 1)
    unit = columns / norms
    spare = np.zeros(len(flat), bool)
    if isinstance(design, Design) and likelihood:
        spare = _spanned(unit, design.terms.may_overlap[flat])
    kept, aliased = flat[~spare], flat[spare]
    _check_rank(unit[:, ~spare], [spec.names[j] for j in kept], stats.n, likelihood)

    if aliased.size:
        # Each aliased column, less the kept columns that span it, is a direction that no row sees.
        shares = np.linalg.lstsq(unit[:, ~spare], unit[:, spare])[0].T
        null = np.eye(M)[aliased]
        null[:, kept] = -shares * (abs(shares) > OVERLAP) * norms[spare, None] / norms[~spare]
        blocks = _with_aliased(spec.blocks, aliased)
        spec = replace(spec, blocks=blocks, undetermined=spec.working.linear(null))

    unmix = np.linalg.inv(np.linalg.qr(columns[:, ~spare], mode="r"))
    change = np.eye(M)
    change[np.ix_(kept, kept)] = unmix * 2 ** np.round(np.log2(spread))  # which rounds nothing
    change[:, aliased] = 0
    written = Affine(spec.written.origin, spec.written.matrix @ change)
    working = Affine(spec.working.origin, spec.working.matrix @ change)
    return replace(spec, written=written, working=working)


def _with_aliased(blocks: tuple[Block, ...], aliased: np.ndarray) -> tuple[Block, ...]:
    """Move some flat coordinates to a block of their own."""
    rest = (
        replace(block, columns=np.setdiff1d(block.columns, aliased))
        if isinstance(block, Flat)
        else block
        for block in blocks
    )
    return (*rest, Fixed("aliased", aliased, role="aliased"))


def _spanned(columns: np.ndarray, optional: np.ndarray) -> np.ndarray:
    """Which optional columns lie in the span of the others and of earlier optional ones."""
    spanned = np.zeros(len(optional), bool)
    if not optional.any():
        return spanned
    Q = np.linalg.qr(columns[:, ~optional])[0]
    for j in np.flatnonzero(optional):
        rest = columns[:, j] - Q @ (columns[:, j] @ Q)
        rest -= Q @ (rest @ Q)  # once more, for what rounding left
        if (size := np.linalg.norm(rest)) > OVERLAP:
            Q = np.column_stack([Q, rest / size])
        else:
            spanned[j] = True
    return spanned


def _check_rank(columns: np.ndarray, names: list[str], rows: int, likelihood: bool) -> None:
    _, singular, directions = np.linalg.svd(columns)
    rank = int(np.sum(singular > COLLINEAR))
    if rank == len(names) > 0:
        return
    involved = np.flatnonzero(abs(directions[rank:]).max(axis=0, initial=0) > 1e-6)
    cause = f"the columns {', '.join(names[j] for j in involved[:20])} are collinear, or constant"
    if rows < len(names):
        cause = f"{rows} rows cannot determine {len(names)} weights: {cause}"
    result = "no unique maximum likelihood" if likelihood else "an improper posterior"
    raise ValueError(f"{cause}, which gives {result}; drop one, or use proper priors")


def inestimable(spec: Spec, stats: Stats, X: np.ndarray) -> np.ndarray:
    """Which rows of working columns have a curve that the fitted rows leave open."""
    if spec.undetermined is None:
        return np.zeros(len(X), bool)
    loadings, sizes = loadings_on_gaps(spec, stats, X)
    return (abs(loadings) > ESTIMABLE * sizes).any(axis=1)


def loadings_on_gaps(spec: Spec, stats: Stats, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's loading on each undetermined direction, and a size to judge that against."""
    assert spec.undetermined is not None
    typical = np.linalg.norm(stats.root[:, :-1], axis=0) / np.sqrt(stats.weight)
    return X @ spec.undetermined.T, (abs(X) + typical) @ abs(spec.undetermined.T)


def empty_cells(spec: Spec, design: Design, stats: Stats) -> list[str]:
    """The combinations of interacting categories that cannot be estimated, in words."""
    terms = design.terms
    cells = []
    for term in terms.terms:
        categories = [terms.bases[atom.label] for atom in term.atoms]
        levels = [basis.labels for basis in categories if isinstance(basis, Category)]
        if not 1 < len(levels) == len(term.atoms) or prod(map(len, levels)) > MOST_CELLS:
            continue
        grid = np.array([*product(*levels)], object)
        names = [atom.label for atom in term.atoms]
        X = np.empty((len(grid), len(terms.names)))
        terms.fill(X, dict(zip(names, grid.T, strict=True)))
        for cell in grid[inestimable(spec, stats, X)]:
            cells.append(" with ".join(f"{n} = {v}" for n, v in zip(names, cell, strict=True)))
    return cells
