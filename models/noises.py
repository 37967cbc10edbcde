"""Every kind of noise, and the one that a design calls for."""

from __future__ import annotations

from dataclasses import replace

from plumbfit.design.design import Design
from plumbfit.design.matrix import MatrixDesign
from plumbfit.models.correlated import Autoregressive, Unstructured
from plumbfit.models.declaring import Declarations
from plumbfit.models.latent import Censored, Student
from plumbfit.models.log_sd import LogSd
from plumbfit.models.noise import Independent, Known, Noise, Unequal

BUILT_IN = (Independent, Known, Unequal, Autoregressive, Unstructured, Student, Censored)

# Register a new one here, and noise= takes its kind as a term with no arguments.
NOISES: dict[str, type[Noise]] = {noise.kind: noise for noise in BUILT_IN}


def added_kinds() -> list[str]:
    """The kinds that have been registered beyond those that are built in."""
    return [kind for kind, noise in NOISES.items() if noise not in BUILT_IN]


def noise_class(kind: str) -> type[Noise]:
    """The class of noise that has this `kind`."""
    if kind not in NOISES:
        raise ValueError(f"no noise is named {kind!r}; there are {', '.join(NOISES)}")
    return NOISES[kind]


def noise_of(design: Design | MatrixDesign, typical: float, declare: Declarations) -> Noise:
    """A design's noise, with its hyperparameters declared."""
    if design.noise is None:
        return (Known if design.se else Independent).build(typical, declare, None)
    sigma_is_named = declare.has("sigma", "beta")
    noise = noise_class(design.noise.formula.kind).build(typical, declare, design.noise)
    if design.noise.sd is None:
        return noise
    return replace(noise, log_sd=LogSd.build(design.noise, declare, sigma_is_named))
