"""A user's priors, however they are written, as checked records."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from plumbfit.models.priors import FAMILIES, MIXTURES, Normal, Prior, figure

# A word, a number, a distribution, or the mean and covariance of all the weights.
Stated = str | float | Prior | Normal | tuple[np.ndarray, np.ndarray]


def record(value: Any) -> Stated:
    """A copy of a prior that holds nothing of NumPyro's. It is checked later, where it is used."""
    if isinstance(value, str):
        return parsed(value)
    if isinstance(value, Prior):
        return value
    if isinstance(value, tuple | list) and len(value) == 2:
        return np.array(value[0], float), np.array(value[1], float)
    if hasattr(value, "__float__") and not isinstance(value, bool) and not np.ndim(value):
        return float(value)
    family = type(value).__name__
    if family in ("Independent", "ExpandedDistribution"):
        inner = record(value.base_dist)
        return inner if isinstance(inner, Normal) else Prior(family)
    if isinstance(value, Normal):
        return replace(value, loc=np.array(value.loc, float), scale=np.array(value.scale, float))
    if family in ("Normal", *MIXTURES):
        df = np.unique(getattr(value, "df", inf))
        if df.size > 1:
            raise ValueError("a StudentT prior takes one df for all its weights")
        loc, scale = np.array(value.loc, float), np.array(value.scale, float)
        return Normal(loc, scale, family=family, df=float(df[0]))
    if family == "MultivariateNormal":
        return Normal(np.array(value.loc, float), np.array(value.scale_tril, float), joint=True)
    return _scalar_distribution(value)


def _scalar_distribution(distribution: Any) -> Prior:
    """A NumPyro distribution as a Prior. One that we cannot use gets a family outside FAMILIES."""
    family = _family(distribution)
    if family not in FAMILIES:
        return Prior(family)
    if getattr(distribution, "batch_shape", None):
        return Prior(f"{family} of shape {distribution.batch_shape}")
    base = getattr(distribution, "base_dist", None)
    open_ends = {"low": -inf, "high": inf}
    values = [distribution.dimension] if family == "LKJ" else []
    for name in FAMILIES[family][0]:
        owner = distribution if hasattr(distribution, name) else base
        values.append(getattr(owner, name, open_ends.get(name)))
    return Prior(family, tuple(float(value) for value in values))


def _family(distribution: Any) -> str:
    family = type(distribution).__name__
    base: Any = getattr(distribution, "base_dist", None)
    inner = type(base).__name__
    if family == "LKJCholesky":
        return "LKJ"
    if inner == "Normal" and "Truncated" in family:
        return "LeftTruncatedNormal" if family.startswith("Left") else "TruncatedNormal"
    if inner == "StudentT" and family in ("FoldedDistribution", "LeftTruncatedDistribution"):
        off_centre = np.any(base.loc) or np.any(getattr(distribution, "low", 0))
        return family if off_centre else "HalfStudentT"
    return family


def parsed(text: str) -> str | Prior | Normal:
    """A prior written as it prints, such as "Gamma(1, 0.1)". A bare word is returned as it is."""
    call = re.fullmatch(r"\s*(\w+)\((.*)\)\s*", text)
    if not call:
        return text
    family = call[1]
    names: tuple[str, ...] = FAMILIES[family][0] if family in FAMILIES else ()
    if family in MIXTURES:
        names = ("df", "loc", "scale") if family == "StudentT" else ("loc", "scale")
    arguments = [argument.rpartition("=") for argument in call[2].split(",")]
    keywords = [keyword.strip() for keyword, _, _ in arguments]
    if all(keyword in ("", *names[i : i + 1]) for i, keyword in enumerate(keywords)):
        with suppress(ValueError, TypeError):
            parameters = tuple(float(number) for _, _, number in arguments)
            if family == "StudentT":
                df, loc, scale = parameters
                return Normal(loc, scale, family=family, df=df)
            if family in ("Normal", *MIXTURES):
                loc, scale = parameters
                return Normal(loc, scale, family=family)
            if family == "TruncatedNormal" and len(parameters) == 3:
                return Prior("LeftTruncatedNormal", (*parameters, inf))
            if family in FAMILIES:
                return Prior(family, parameters)
    known = (f"{name}({', '.join(takes)})" for name, (takes, _) in FAMILIES.items() if takes)
    raise ValueError(
        f"cannot read the prior {text!r}; give a number, evidence, flat, for a weight "
        "Normal(loc, scale), StudentT(df, loc, scale), Cauchy(loc, scale) or Laplace(loc, scale), "
        f"or for a hyperparameter one of {', '.join(known)}"
    )


def hyper_prior(value: Stated, name: str, limits: tuple[float, float] = (0, inf)) -> Prior:
    """The prior of the hyperparameter `name`, which can only lie between the limits."""
    low, high = limits
    allowed = f"between {low:g} and {high:g}".replace("-", "−")
    if isinstance(value, float):
        if not low < value < high:
            wanted = "positive and finite" if limits == (0, inf) else f"strictly {allowed}"
            raise ValueError(f"{name} must be {wanted}, not {value:g}")
        return Prior("fixed", (value,))
    if isinstance(value, str) and value == "evidence":
        return Prior("evidence")
    if isinstance(value, str) and value == "flat":
        if low == -inf:
            raise ValueError(f"{name} cannot be flat; give it a wide Normal")
        return Prior("flat") if high == inf else Prior("Uniform", limits)
    is_normal = isinstance(value, Normal) and value.family == "Normal" and low == -inf
    if isinstance(value, Normal) and is_normal and np.size(value.loc * value.scale) == 1:
        value = Prior("Normal", (np.ravel(value.loc).item(), np.ravel(value.scale).item()))
    if not isinstance(value, Prior) or not value.sampled:
        raise ValueError(
            f"{name} takes a number, 'evidence', 'flat' or one scalar NumPyro distribution "
            f"({', '.join(list(FAMILIES)[:-1])}), not {_shown(value)}"
        )
    prior = value
    if prior.family == "LKJ":  # whose dimension, if it is given, comes first
        prior = Prior(
            "LKJ", prior.parameters[-1:] if len(prior.parameters) == 2 else prior.parameters
        )
    if len(prior.parameters) != len(FAMILIES[prior.family][0]):
        raise ValueError(f"{prior.family} takes the parameters {FAMILIES[prior.family][0]}")
    least, most = prior.bounds or ((-1, 1) if prior.family == "LKJ" else (0, inf))
    if not low <= least < most <= high:
        wanted = "positive values" if limits == (0, inf) else f"values {allowed}"
        raise ValueError(f"the prior of {name} must be confined to {wanted}; got {prior}")
    _check_parameters(prior, name)
    return prior


def correlation_prior(value: Stated, name: str, effects: int) -> Prior:
    """The prior of one correlation among so many `effects`."""
    if isinstance(value, str) and value == "flat":
        return Prior("LKJ", (1.0,))
    if isinstance(value, Prior) and value.family == "LKJ" and len(value.parameters) == 2:
        dimension, concentration = value.parameters
        if dimension != effects:
            raise ValueError(
                f"the prior of {name} is an LKJ of dimension {dimension:g}, but {effects} "
                f"effects are correlated; write LKJ({effects}, {figure(concentration)})"
            )
    return hyper_prior(value, name, (-1, 1))


def _check_parameters(prior: Prior, name: str) -> None:
    for parameter, x in zip(FAMILIES[prior.family][0], prior.parameters, strict=True):
        signed = parameter in ("loc", "low", "high") and prior.family != "LogUniform"
        open_ended = (prior.family, parameter) == ("LeftTruncatedNormal", "high")
        if not x > (-inf if signed else 0) or (x == inf and not open_ended):
            raise ValueError(f"the prior of {name} has an impossible {parameter}: {x}")


def weights_prior(value: Stated, name: str, size: int = 1) -> Normal | None:
    """The prior of `size` weights, with a mean and an sd for each; None if it is flat."""
    if isinstance(value, str) and value == "flat":
        return None
    if name == "w" and isinstance(value, tuple):
        value = _from_covariance(*value, size)
    if not isinstance(value, Normal):
        raise ValueError(
            f"the weight {name!r} takes dist.Normal, StudentT, Cauchy, Laplace or 'flat', "
            f"not {_shown(value)}"
        )
    if value.family == "StudentT" and not 0 < value.df < inf:
        raise ValueError(f"the prior of {name!r} needs a positive, finite df, not {value.df:g}")
    try:
        loc = np.broadcast_to(value.loc, size)
        scale = np.broadcast_to(value.scale, (size, size) if value.joint else size)
    except ValueError:
        raise ValueError(f"the prior of {name!r} must have {size} element(s)") from None
    sds = np.diag(scale) if value.joint else scale
    if not (np.isfinite(loc).all() and np.isfinite(scale).all() and (sds > 0).all()):
        raise ValueError(f"the prior of {name!r} needs a finite mean and a positive sd")
    return replace(value, loc=loc, scale=scale)


def _from_covariance(loc: np.ndarray, cov: np.ndarray, size: int) -> Normal:
    if cov.shape != (size, size) or not np.allclose(cov, cov.T, rtol=1e-8, atol=0):
        raise ValueError(f"Σ0 must be a symmetric {size} × {size} matrix; got {cov.shape}")
    try:
        return Normal(loc, np.linalg.cholesky(cov), joint=True)
    except np.linalg.LinAlgError:
        raise ValueError("the prior covariance Σ0 is not positive definite") from None


def _shown(value: Stated) -> str:
    if isinstance(value, Prior | Normal):
        return value.family
    return repr(value) if isinstance(value, str | float) else type(value).__name__
