"""From a record in format 1 to one in format 2."""

from __future__ import annotations

from math import inf
from typing import Any

import numpy as np

from plumbfit.design.expressions import TOKEN
from plumbfit.models.names import quoted
from plumbfit.saving.schema import BASES, section

Record = dict[str, Any]

# Format 1 named the type of each of its maps.
TYPES = frozenset(
    [
        "Linear",
        "Powers",
        "Poly",
        "Gaussian",
        "Sigmoid",
        "Fourier",
        "Spline",
        "Surface",
        "Category",
        "MatrixDesign",
        "Rows",
        "Stats",
        "Spec",
        "Hyper",
        "Prior",
        "Affine",
        "Varying",
        "Points",
        "Chains",
        "Tuning",
        "Verdict",
        "Check",
    ]
)
UNIT, FLAT = -2, -1  # in place of a hyperparameter, as the scale of a coordinate
OTHER_NAME = {"alpha": "sd(w)", "sd(w)": "alpha", "beta": "sigma", "sigma": "beta"}
COMPARISONS = frozenset(["<", "<=", ">", ">=", "==", "!="])
# The parameters of those bases whose entry in BASES has changed since.
PARAMETERS = {
    "surface": ("centred", "low", "high", "knots", "shapes", "sds"),
    "fourier": ("centred", "k", "period"),
}


def migrated(old: Record) -> Record:
    """The whole record. It has no recipe and no audit, which format 1 did not keep."""
    sums, rows, verdict = old["stats"], old["rows"], old["verdict"]
    if rows and old["design"].get("type") == "MatrixDesign":
        rows = section("matrix rows", Phi=rows["X"], t=rows["t"], weight=rows["weight"])
    return section(
        "fit",
        recipe=None,
        design=_design(old["design"]),
        priors=_priors(old["spec"]),
        sums=sums | {"rows": sums["n"], "factors": sums["shape"], "strata": [], "pairing": 0},
        rows=rows,
        model_notes=old["model_notes"],
        posterior=_posterior(old),
        verdict=verdict and verdict | {"checks": verdict["results"], "sites": ""},
        audit=None,
        notes=old["notes"],
        unchecked="",
    )


def _design(old: Record) -> Record:
    """Its formula keeps the meaning that it was fitted with."""
    if "formula" not in old:
        return old
    factors = [
        section("factor", levels=levels, bases=[_bases(side) for side in sides])
        for levels, sides in old["factors"]
    ]
    return old | {
        "formula": _bracketed(old["formula"]),
        "constants": False,
        "learnt": {},
        "kinds": {},
        "noise": None,
        "bases": _bases(old["bases"]),
        "factors": factors,
    }


def _bases(old: Record) -> Record:
    bases = {}
    for label, basis in old.items():
        kind = basis["type"].lower()
        names = PARAMETERS.get(kind) or BASES[kind][1]
        bases[label] = section("basis", kind=kind, parameters=[basis[name] for name in names])
    return bases


def _priors(old: Record) -> Record:
    hyperparameters = [
        section(
            "hyperparameter",
            name=hyper["name"],
            other_name=None if i == 0 and old["known_noise"] else OTHER_NAME.get(hyper["name"]),
            kind=hyper["kind"],
            family=hyper["prior"]["family"],
            parameters=hyper["prior"]["parameters"],
            typical=hyper["typical"],
            limits=(-1.0, 1.0) if hyper["kind"] == "cor" else (0.0, inf),
        )
        for i, hyper in enumerate(old["hypers"])
    ]
    noise = "known" if old["known_noise"] else "independent"
    return section(
        "priors",
        weights=old["names"],
        hyperparameters=hyperparameters,
        noise=section("noise", kind=noise, sigma=0, others=(), labels=(), log_sd=None),
        blocks=_blocks(old),
        written=old["written"],
        working=old["working"],
        factors=[v | {"effects": v["names"], "sds": v["scale"]} for v in old["varying"]],
        undetermined=None,
    )


def _blocks(spec: Record) -> list[Record]:
    """Format 1 kept a scale for each coordinate, and a sentence for each prior. Match them up."""
    scale = spec["scale"]
    places = {quoted(name): j for j, name in enumerate(spec["names"])}
    hypers = [hyper["name"] for hyper in spec["hypers"]]
    unclaimed = np.ones(len(scale), bool)
    blocks = []

    def claim(label: str, role: str, columns: np.ndarray) -> None:
        unclaimed[columns] = False
        own = int(scale[columns[0]])
        block = section(
            "block",
            kind={UNIT: "fixed", FLAT: "flat"}.get(own, "shared"),
            label=label,
            role=role if own < 0 else "learned",
            columns=columns,
            hyperparameters=() if own < 0 else (own,),
            constants=np.zeros(0),
            originals=None,
        )
        blocks.append(block)

    for label, words in spec["priors"].items():
        _, learned, hyper = words.partition("with the scale ")
        if learned:
            claim(label, "learned", np.flatnonzero(scale == hypers.index(hyper)))
        elif label in places and words.startswith("such that"):
            claim(label, "mean", np.array([places[label]]))
        elif label in places:
            claim(
                label, "vague" if words.endswith("vague") else "user's", np.array([places[label]])
            )
        elif label in ("w", "other weights") and unclaimed.any():
            claim(label, "user's", np.flatnonzero(unclaimed))
    # No sentence is about the plain terms of ml and reml, or the new levels that an update added.
    for own in np.unique(scale[unclaimed]):
        claim("other weights", "user's", np.flatnonzero(unclaimed & (scale == own)))
    return blocks


def _posterior(old: Record) -> Record:
    points, chains = old["points"], old["chains"]
    hypers = (old["fitted_spec"] or old["spec"])["hypers"]
    precisions = [i for i, hyper in enumerate(hypers) if hyper["kind"] == "precision"]

    def as_sds(theta: np.ndarray) -> np.ndarray:
        """Format 1 held a precision in θ as itself."""
        theta = theta.copy()
        with np.errstate(divide="ignore"):
            theta[..., precisions] **= -0.5
        return theta

    draws = section(
        "draws",
        form=chains["form"],
        theta=as_sds(chains["theta"]),
        coordinates=chains["coordinates"],
        effects=chains["others"],
        eliminated_effects=None,
        sampler=chains["stats"],
    )
    return section(
        "posterior",
        method=old["method"],
        seed=old["seed"],
        shape=old["shape"],
        dof=old["dof"],
        priors=old["fitted_spec"] and _priors(old["fitted_spec"]),
        theta=as_sds(points["theta"]),
        probabilities=points["weight"],
        log_evidence=points["log_evidence"],
        cdfs=points["cdfs"],
        effective=points["effective"],
        tuning=old["tuning"],
        draws=draws,
        table=None,
    )


def _bracketed(formula: str) -> str:
    """In format 1, & and | bound more tightly than a comparison. Say so with brackets."""
    tokens, spans = list(TOKEN.finditer(formula)), []
    starts = [0]  # at each depth, the token with which the current operand began
    for i, token in enumerate(tokens):
        if token[0] in "([{":
            starts.append(i + 1)
        elif token[0] in ")]},=" or token[0] in COMPARISONS:
            first = starts.pop()
            compared = {token[0], tokens[first - 1][0]} & COMPARISONS
            if compared and _has_logic([t[0] for t in tokens[first:i]]):
                spans += [(tokens[first].start(), "("), (tokens[i - 1].end(), ")")]
            if token[0] not in ")]}":
                starts.append(i + 1)
    for place, bracket in sorted(spans, reverse=True):
        formula = formula[:place] + bracket + formula[place:]
    return formula


def _has_logic(tokens: list[str]) -> bool:
    """Whether & or | stands among the tokens, outside any brackets."""
    depth = 0
    for token in tokens:
        depth += (token in "([{") - (token in ")]}")
        if not depth and token in "&|":
            return True
    return False
