"""Bayesian linear basis-function regression, with every NUTS run held to the exact posterior."""

from typing import TYPE_CHECKING, Any

from plumbfit.importing import imported
from plumbfit.version import __version__ as __version__

if TYPE_CHECKING:
    from plumbfit import datasets
    from plumbfit.design.learning import basis
    from plumbfit.estimator import Regressor as Regressor
    from plumbfit.fit import Fit, compare
    from plumbfit.inference.verifier.verdict import Verdict
    from plumbfit.model import Model, load

__all__ = ["Fit", "Model", "Verdict", "basis", "compare", "datasets", "load"]

# Each name is imported at its first use, so that importing the package costs nothing.
_HOMES = {
    "Fit": "fit",
    "Model": "model",
    "Regressor": "estimator",
    "Verdict": "inference.verifier.verdict",
    "basis": "design.learning",
    "compare": "fit",
    "load": "model",
}


def __getattr__(name: str) -> Any:
    if name in ("analysis", "datasets", "design", "inference", "models", "tables"):
        return imported(f"plumbfit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'plumbfit' has no attribute {name!r}")
    globals()[name] = getattr(imported(f"plumbfit.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
