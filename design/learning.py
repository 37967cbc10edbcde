"""Which class each function of a formula stands for, and how to learn one from its inputs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from plumbfit.design import bases
from plumbfit.design.bases import Basis, Extent
from plumbfit.design.calls import SIGNATURES
from plumbfit.design.levels import Category, Seen
from plumbfit.design.splines import Spline
from plumbfit.design.waves import Waves

KINDS: dict[str, Any] = {
    "powers": bases.Powers,
    "poly": bases.Poly,
    "gaussian": bases.Gaussian,
    "sigmoid": bases.Sigmoid,
    "fourier": bases.Fourier,
    "spline": Spline,
    "gp": Waves,
    "scale": bases.Linear,
}


def needs_sketch(kind: str) -> bool:
    """Whether its basis asks for more than the inputs' ranges and means."""
    return kind in KINDS and KINDS[kind].sketch is not Basis.sketch


def learn(label: str, kind: str, found: Extent | Seen, options: dict[str, Any]) -> Basis:
    """An atom's basis, from its extent or its labels. An error names the atom."""
    try:
        if isinstance(found, Seen) and found.logical and kind == "value":
            return Category.logical()
        if isinstance(found, Seen):
            return Category.learn(found.levels, **options)
        if kind in ("value", "center", "scale"):
            return bases.Linear.learn(found, kind)
        return KINDS[kind].learn(found, **options)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{label}: {error}") from None


def basis(kind: str, x: Any, size: int | None = None, **options: Any) -> Basis:
    """Learn a formula's basis from an array, (n,) or (n, d). Calling the result gives columns.

    `pf.basis("gaussian", x, 9, width=0.1)(new_x)` is `gaussian(x, 9, width=0.1)` at `new_x`.
    A spline's last 14 columns are zero within the range of `x`; they bend the curve beyond it.
    A "fourier" basis without `period` raises outside the range of `x`.
    """
    known = [name for name in KINDS if name != "gp"]  # whose waves are chosen by a fit
    if kind not in known:
        raise ValueError(f"unknown basis {kind!r}; there are {', '.join(known)}")
    x = bases.finite(x, "x")
    x = x.reshape(len(x), -1)
    signature = SIGNATURES[kind]
    if x.shape[1] > signature.most_inputs:
        raise ValueError(f"{kind} takes at most {signature.most_inputs} input(s), not {x.shape[1]}")
    if size is not None:
        options[signature.options[0]] = size
    extent = Extent.of(x)
    extent = replace(extent, sketch=KINDS[kind].sketch(x, extent, **options))
    return replace(learn(kind, kind, extent, options), centred=kind == "spline")
