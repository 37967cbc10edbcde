"""Write tests/data/pymc_draws.npz: real PyMC draws, from a right program and from a wrong one.

The intended model is y ~ Normal(a + b x, s), with a, b ~ Normal(0, 2) and s ~ HalfNormal(1).
The wrong run passes the variance where PyMC expects the standard deviation. It converges as well
as the right one, so R-hat cannot tell them apart. Run this in the peers' environment.
"""

from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm

PATH = Path(__file__).resolve().parents[2] / "tests" / "data" / "pymc_draws.npz"


def main() -> None:
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 40)
    y = 1 - 0.7 * x + rng.normal(0, 0.5, x.size)
    arrays = {"x": x, "y": y}
    for run in ("right", "wrong"):
        with pm.Model():
            a, b, s = pm.Normal("a", 0, 2), pm.Normal("b", 0, 2), pm.HalfNormal("s", 1)
            pm.Normal("y", a + b * x, s if run == "right" else s**2, observed=y)
            idata = pm.sample(1000, chains=4, nuts_sampler="pymc", random_seed=1, progressbar=False)
        print(run, az.summary(idata), sep="\n")
        arrays |= {f"{run}_{name}": idata.posterior[name].to_numpy().astype("f4") for name in "abs"}
    np.savez_compressed(PATH, **arrays)


if __name__ == "__main__":
    main()
