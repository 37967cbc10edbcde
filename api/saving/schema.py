"""The layout of a saved fit. Files outlive the code, so a key's meaning never changes.

It is not our classes' layout: `storing` and `restoring` translate, and change when a class does.
"""

from __future__ import annotations

from typing import Any

from plumbfit.design import bases, splines
from plumbfit.design.levels import Category
from plumbfit.design.waves import Waves

FORMAT = 3

# Each kind of map in the record, and its keys.
SCHEMA: dict[str, tuple[str, ...]] = {
    name: tuple(keys.split())
    for name, keys in {
        "fit": "recipe design priors sums rows model_notes posterior verdict audit notes unchecked",
        "recipe": "formula priors hyper weights se missing noise",
        "matrix design": "names weights se",
        "formula design": "formula dot constants learnt schema shift weights se missing "
        "bases factors noise typical",
        "schema": "dtypes accepts_stored_values",
        "dtype": "name time_zone categories ordered",
        "noise design": "formula learnt bases moments series clock visits",
        "clock": "step grid usual_gap time_of_day day_of_month weekdays time_zone tolerance",
        "factor": "levels bases",
        "basis": "kind parameters",
        "priors": "weights hyperparameters noise blocks written working factors undetermined",
        "hyperparameter": "name other_name kind family parameters typical limits",
        "noise": "kind sigma others labels log_sd",
        "log sd": "hyperparameters basis written",
        "block": "kind label role columns hyperparameters constants originals",
        "affine map": "origin basis",
        "factor's prior": "name effects basis change sds correlated",
        "sums": "rows root weight log_weight target fingerprint factors ZZ ZX strata pairing",
        "matrix rows": "Phi t weight",
        "posterior": "method seed shape dof priors theta probabilities log_evidence cdfs "
        "effective tuning draws table",
        "table": "eliminated columns theta gram by_level log_det weights nudged drift ends times",
        "ends": "X t weight offset groups U series time",
        "tuning": "effective_parameters converged boundary",
        "draws": "form theta coordinates effects eliminated_effects sampler",
        "verdict": "checks power oracle priors sites",
        "check": "check quantity status finding p_value mcse",
    }.items()
}

# Each kind of basis: its class, and the parameters that it is built from, in their order.
BASES: dict[str, tuple[type, tuple[str, ...]]] = {
    kind: (basis, tuple(parameters.split()))
    for kind, (basis, parameters) in {
        "linear": (bases.Linear, "centred mean origin unit"),
        "powers": (bases.Powers, "centred low high degree"),
        "poly": (bases.Poly, "centred low high coefficients"),
        "gaussian": (bases.Gaussian, "centred centers root"),
        "sigmoid": (bases.Sigmoid, "centred centers root"),
        "fourier": (bases.Fourier, "centred k period fitted_range"),
        "spline": (splines.Spline, "centred low high knots shapes beyond gain before after"),
        "cyclic": (splines.Cyclic, "centred k period fitted_range"),
        "plate": (splines.Surface, "centred low high knots shapes roughness squeeze"),
        "waves": (
            Waves,
            "centred low high kernel frequencies masses margins near spacing at_limit",
        ),
        "category": (Category, "centred labels contrasts suffixes reduced"),
    }.items()
}


def section(name: str, /, **values: Any) -> dict[str, Any]:
    """One of the record's maps, held to its keys in SCHEMA."""
    if set(values) != set(SCHEMA[name]):
        raise ValueError(f"a {name} has the keys {SCHEMA[name]}, not {tuple(values)}")
    return values
