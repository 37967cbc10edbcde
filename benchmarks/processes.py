"""Hold gp(...) to dense Gaussian processes, and write that table of docs/benchmarks.md.

python benchmarks/processes.py
"""

from itertools import product

import numpy as np
import pandas as pd
from publishing import markdown, publish
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import plumbfit as pf

SMOOTHNESS = {"matern52": 2.5, "matern32": 1.5, "rbf": np.inf}
SPREADS = {"even": lambda u: u, "skewed": lambda u: u**4, "grid": lambda u: np.round(6 * u) / 6}
# By the number of inputs: every combination of a length, rows, a noise sd and a spread.
CASES = {
    1: list(product((0.02, 0.1, 0.4, 2), (25, 400), (0.03, 0.4), SPREADS)),
    2: list(product((0.15, 0.4, 1), (25, 400), (0.3,), ["even"])),
}


def errors(rng, kernel: str, inputs: int, length: float, rows: int, sigma: float, spread: str):
    """The worst errors in means, sds and the log evidence; None if the fit has a note on size."""
    x, names = SPREADS[spread](rng.random((rows, inputs))), ["a", "b"][:inputs]
    matern = kernels.Matern(length, nu=SMOOTHNESS[kernel])
    y = np.linalg.cholesky(matern(x) + sigma**2 * np.eye(rows)) @ rng.normal(size=rows)
    far = np.geomspace(0.003, 30, 60)[:, None] * np.ones(inputs)
    new = np.vstack([rng.random((60, inputs)), x[:20], 1 + far, -far])
    dense = GaussianProcessRegressor(matern, alpha=sigma**2, optimizer=None).fit(x, y)
    means, sds = dense.predict(new, return_std=True)

    term = f"gp({', '.join(names)}, kernel='{kernel}')"
    priors = {f"sd({term})": 1, f"length({term})": length, "sigma": sigma}
    data = pd.DataFrame(x, columns=names).assign(y=y)
    fit = pf.Model(f"y ~ 0 + {term}", data, priors=priors).fit("exact")
    if any("needs more columns" in note for note in fit.notes):
        return None
    table = fit.predict(pd.DataFrame(new, columns=names))
    return (
        max(abs(table["mean"] - means) / sds),
        max(abs(table["curve_sd"] / sds - 1)),
        abs(fit.log_evidence - dense.log_marginal_likelihood_value_),
    )


def main() -> None:
    rng, lines = np.random.default_rng(2027), []
    for inputs, kernel in product(CASES, SMOOTHNESS):
        found = [errors(rng, kernel, inputs, *case) for case in CASES[inputs]]
        means, sds, evidence = np.max([each for each in found if each], axis=0)
        noted = f"{found.count(None)} of {len(found)}"
        lines.append([kernel, str(inputs), noted, f"{means:.3f}", f"{sds:.1%}", f"{evidence:.3f}"])
    header = ["Kernel", "Inputs", "With a note", "Means, in sds", "Sds", "Log evidence"]
    publish("processes", markdown(header, lines))


if __name__ == "__main__":
    main()
