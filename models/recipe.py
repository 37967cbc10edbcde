"""A model's arguments, frozen, so that the model can be built again on other rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from plumbfit.models.reading import Stated, record


@dataclass(frozen=True, eq=False)
class Recipe:
    """All that `Model` is given but the data. It holds no array or object of the user's."""

    formula: str | None = None  # None, for a model of a matrix
    priors: tuple[tuple[str, Stated], ...] = ()  # by name, with alpha and beta among them
    hyper: str = "prior"  # or "evidence", for the hyperparameters without a prior here
    weights: str | None = None
    se: str | None = None
    missing: str = "raise"
    noise: str | None = None

    def __post_init__(self) -> None:
        choose("missing", self.missing, ("raise", "drop"))
        if self.weights is not None and self.se is not None:
            raise ValueError("give weights or se, not both")
        if self.se is not None and self.noise is not None:
            raise ValueError(
                "with se= the noise is known, so it takes no noise=; give the column 1 / se² as "
                "weights=, and priors={'sigma': 1} if it is to stay known"
            )
        if not all(isinstance(name, str | None) for name in (self.weights, self.se)):
            raise ValueError("weights and se name a column of the data")
        if self.hyper not in ("prior", "evidence"):
            raise ValueError(f"hyper must be 'prior' or 'evidence', not {self.hyper!r}")


def named_priors(
    priors: Mapping[str, Any] | None, alpha: Any = None, beta: Any = None
) -> tuple[tuple[str, Stated], ...]:
    """The arguments `priors`, `alpha` and `beta` as a Recipe keeps them."""
    if not isinstance(priors, Mapping | None):
        raise ValueError("priors must map names to priors, as in {'x': dist.Normal(0, 1)}")
    named = [(str(name), record(value)) for name, value in (priors or {}).items()]
    arguments = {"alpha": alpha, "beta": beta}
    named += [(name, record(value)) for name, value in arguments.items() if value is not None]
    return tuple(named)


def choose(name: str, value: Any, options: tuple[Any, ...]) -> None:
    """Refuse an argument that is not one of its options."""
    if not isinstance(value, str | None) or value not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))} here, not {value!r}")


BY_EVIDENCE = Recipe(hyper="evidence")  # the default priors, with every hyperparameter tuned
