"""Time one Python tool on one case: `python runner.py FOLDER`, as speed.py calls it.

FOLDER/job.json names a function here, its options and the fits to make. Each fit adds a line to
FOLDER/fits.jsonl and, if it samples, writes (chain, draw, parameter) float64 values to
FOLDER/<number>.bin, coefficients first. runner.R follows the same protocol.

Each function imports its tool, so a first fit pays for imports however lazily a tool makes them.
It returns a function that extracts the results, which is called once the clock has stopped.
"""

import json
import os
import sys
import time
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd

CHAINS = 4
GRID = np.linspace(0.05, 0.95, 19)
FITTED = []  # by the first call of a case that times only what follows the fit
MOST_BYTES = 20 * 2**30  # so that a tool which runs out of memory fails, and the machine does not


def sampled(coefficients, others, **extra):
    """Join (chain, draw, ...) arrays into one record."""
    arrays = [np.asarray(a, dtype=float) for a in (*coefficients, *others)]
    flat = [a.reshape(*a.shape[:2], -1) for a in arrays]
    count = sum(a.shape[2] for a in flat[: len(coefficients)])
    return {"draws": np.concatenate(flat, axis=2), "coefficients": count, **extra}


def estimated(mean, sd):
    return {"mean": np.asarray(mean).tolist(), "sd": np.asarray(sd).tolist()}


def plumbfit_nuts(data, steps, formula, gamma=None, noise=None):
    import plumbfit as pf

    priors = {}
    if gamma:
        import numpyro.distributions as dist

        priors = {"alpha": dist.Gamma(*gamma), "beta": dist.Gamma(*gamma)}
    fit = pf.Model(formula, data, noise=noise, **priors).fit(draws=steps, chains=CHAINS)

    def results():
        start = time.perf_counter()
        posterior = {
            name: values.transpose("chain", "draw", ...).to_numpy()
            for name, values in fit.to_idata(effects=True).posterior.data_vars.items()
        }
        extra = {"idata_seconds": time.perf_counter() - start, "verdict": str(fit.verdict.status)}
        return sampled([posterior.pop("w")], posterior.values(), **extra)

    return results


def plumbfit_ml(data, steps, formula, method="ml", noise=None):
    import plumbfit as pf

    fit = pf.Model(formula, data, noise=noise).fit(method)
    return lambda: estimated(fit.mean, np.sqrt(np.diag(fit.cov)))


def plumbfit_evidence(data, steps):
    import plumbfit as pf

    fit = pf.Model.from_matrix(*data, alpha="evidence", beta="evidence").fit("exact")
    return lambda: estimated(fit.mean, np.sqrt(np.diag(fit.cov)))


def plumbfit_ard(data, steps, formula):
    import plumbfit as pf

    fit = pf.Model(formula, data, hyper="evidence").fit("exact")

    def results():
        hyper, columns = fit.hyper, data.iloc[:, :-1]
        sds = [hyper[f"sd({name})"] for name in columns] / columns.std(ddof=0).to_numpy()
        return ard_evidence(data, sds**2, hyper["sigma"] ** 2)

    return results


def bayesian_ard(data, steps):
    from sklearn.linear_model import ARDRegression

    fit = ARDRegression().fit(data.iloc[:, :-1].to_numpy(), data["y"].to_numpy())
    return lambda: ard_evidence(data, (fit.coef_ != 0) / fit.lambda_, 1 / fit.alpha_)


def ard_evidence(data, variances, noise):
    """The log evidence of the centred rows, by one dense formula for both tools."""
    centred = (data - data.mean()).to_numpy()
    X, y = centred[:, :-1], centred[:, -1]
    cov = X * variances @ X.T + noise * np.eye(len(y))
    deviance = len(y) * np.log(2 * np.pi) + np.linalg.slogdet(cov)[1] + y @ np.linalg.solve(cov, y)
    return {"log_evidence": -deviance / 2}


def plumbfit_smooth(data, steps, formula):
    import plumbfit as pf

    fit = pf.Model(formula, data, hyper="evidence").fit("exact")

    def results():
        curve = fit.predict(pd.DataFrame({"x": GRID}))
        return estimated(curve["mean"], curve["curve_sd"])

    return results


def plumbfit_process(data, steps):
    import plumbfit as pf

    fit = pf.Model("y ~ gp(x)", data).fit(draws=steps, chains=CHAINS)

    def results():
        curve = fit.draws(pd.DataFrame({"x": GRID})).reshape(CHAINS, steps, -1)
        others = [fit.idata.posterior[name] for name in ("sigma", "sd(gp(x))", "length(gp(x))")]
        return sampled([curve], others, verdict=str(fit.verdict.status))

    return results


def bambi_process(data, steps, centred):
    """The same priors, on 30 functions over four times the range, which the lengths here need."""
    import bambi as bmb
    import pymc as pm

    # Bambi 0.21 passes an argument that PyMC 6.5 has dropped.
    pm.gp.HSGP = lambda drop_first, **rest: pm.gp.hsgp_approx.HSGP(**rest)
    term = f"hsgp(x, m=30, c=4, cov='Matern52', centered={centred})"
    kernel = {
        "sigma": bmb.Prior("HalfStudentT", nu=4, sigma=2 * data["y"].std()),
        "ell": bmb.Prior("LogNormal", mu=-np.log(50) / 2, sigma=np.log(50) / 2 / 2.326),
    }
    intercept = bmb.Prior("Normal", mu=data["y"].mean(), sigma=10 * data["y"].std())
    model = bmb.Model(f"y ~ {term}", data, priors={term: kernel, "Intercept": intercept})
    idata = by_nutpie(model, steps)

    def results():
        posterior = idata.posterior.data_vars
        names = [name for name in posterior if name.endswith(("sigma", "_ell"))]
        curve = model.predict(idata, data=pd.DataFrame({"x": GRID}), inplace=False)
        group = curve["predictions"] if "predictions" in curve else curve["posterior"]
        return sampled([group["mu"]], [posterior[name] for name in names])

    return results


def bayesian_process(data, steps):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = kernels.ConstantKernel() * kernels.Matern(0.2, nu=2.5) + kernels.WhiteKernel(0.1)
    fit = GaussianProcessRegressor(kernel).fit(data[["x"]].to_numpy(), data["y"].to_numpy())

    def results():
        mean, sd = fit.predict(GRID[:, None], return_std=True)
        return estimated(mean, np.sqrt(sd**2 - fit.kernel_.k2.noise_level))

    return results


def plumbfit_differences(data, steps, formula):
    import plumbfit as pf

    if not FITTED:
        FITTED.append(pf.Model(formula, data).fit())
    table = FITTED[0].differences("arm", at={"arm": [1, 0]}, over=data)
    return lambda: estimated(table["mean"], table["sd"])


def bayesian_ridge(data, steps, **stopping):
    from sklearn.linear_model import BayesianRidge

    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    fit = BayesianRidge(fit_intercept=False, copy_X=False, **flat, **stopping).fit(*data)
    return lambda: estimated(fit.coef_, np.sqrt(np.diag(fit.sigma_)))


def by_nutpie(model, steps, low_rank=False):
    terms = model.distributional_components["mu"].terms
    if smooths := [name for name in terms if "," in name]:  # nutpie splits a name at its commas
        model.set_alias({name: f"smooth{k}" for k, name in enumerate(smooths)})
    return model.fit(
        draws=steps,
        tune=min(steps, 400),
        chains=CHAINS,
        cores=min(CHAINS, os.cpu_count()),
        inference_method="nutpie",
        nuts={"adaptation": "low_rank"} if low_rank else None,
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
    )


def bambi(
    data, steps, formula, sparse=False, centred=False, low_rank=False, sigma=None, family="gaussian"
):
    import bambi as bmb

    # Its default priors are weak, and flat ones cut the least ESS on InstEval from 275 to 9.
    bmb.config["SPARSE_DOT"] = sparse
    formula = bmb.Formula(formula, sigma) if sigma else formula
    model = bmb.Model(formula, data, family=family, noncentered=not centred)
    idata = by_nutpie(model, steps, low_rank)

    def results():
        posterior = dict(idata.posterior.data_vars)
        names = ["Intercept", *(name for name in data.columns if name in posterior)]
        return sampled([posterior.pop(name) for name in names], posterior.values())

    return results


def bambi_fitted(data, formula):
    import bambi as bmb

    if not FITTED:
        model = bmb.Model(formula, data)
        options = {"chains": CHAINS, "tune": 400, "random_seed": 0, "progressbar": False}
        FITTED.extend([model, model.fit(inference_method="nutpie", **options)])
    return FITTED


def bambi_comparisons(data, steps, formula):
    import resource

    import bambi as bmb

    model, idata = bambi_fitted(data, formula)
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    bmb.interpret.comparisons(model, idata, {"arm": [0, 1]}, average_by="all")
    return dict


def bambi_by_rows(data, steps, formula):
    """The same from Bambi's draws by plain products, in blocks of rows that fit in the cache."""
    model, idata = bambi_fitted(data, formula)
    common = model.distributional_components["mu"].design.common
    w = np.array([idata.posterior[name].to_numpy().ravel() for name in common.terms])
    treated, untreated = (
        common.evaluate_new_data(data.assign(arm=arm)).design_matrix for arm in (1, 0)
    )
    total = np.zeros(w.shape[1])
    for start in range(0, len(data), 50):
        rows = slice(start, start + 50)
        total += (treated[rows] @ w - untreated[rows] @ w).sum(axis=0)
    return lambda: estimated([total.mean() / len(data)], [total.std() / len(data)])


@cache
def numpyro_sampler(model, mass, steps):
    """One MCMC object for all fits, so that NumPyro reuses what it can."""
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS

    numpyro.set_host_device_count(CHAINS)

    def linear(Phi, y):
        w = numpyro.sample("w", dist.Normal(0, 100).expand([Phi.shape[1]]))
        sigma = numpyro.sample("sigma", dist.HalfNormal(y.std()))
        numpyro.sample("y", dist.Normal(Phi @ w, sigma), obs=y)

    def bumps(Phi, y):
        alpha = numpyro.sample("alpha", dist.Gamma(1, 0.1))
        beta = numpyro.sample("beta", dist.Gamma(1, 0.1))
        w = numpyro.sample("w", dist.Normal(0, alpha**-0.5).expand([Phi.shape[1]]))
        numpyro.sample("y", dist.Normal(Phi @ w, beta**-0.5), obs=y)

    def ar(Phi, y):
        w = numpyro.sample("w", dist.Normal(0, 100).expand([Phi.shape[1]]))
        sigma = numpyro.sample("sigma", dist.HalfNormal(y.std()))
        rho = numpyro.sample("rho", dist.Uniform(-1, 1))
        r = y - Phi @ w
        numpyro.sample("first", dist.Normal(0, sigma), obs=r[0])
        numpyro.sample("y", dist.Normal(rho * r[:-1], sigma * jnp.sqrt(1 - rho**2)), obs=r[1:])

    def visits(Phi, y, seen):
        """Subjects only drop out, so one Cholesky factor serves them all."""
        w = numpyro.sample("w", dist.Normal(0, 100).expand([Phi.shape[2]]))
        sigma = numpyro.sample("sigma", dist.HalfNormal(10).expand([4]))
        root = sigma[:, None] * numpyro.sample("root", dist.LKJCholesky(4, 2))
        white = (y - Phi @ w) @ jnp.linalg.inv(root).T
        numpyro.factor("y", jnp.sum(seen * (-(white**2) / 2 - jnp.log(jnp.diag(root)))))

    def horseshoe(X, y, tau0):
        """The same prior, non-centred, as Piironen and Vehtari write it."""
        spread, p = y.std(), X.shape[1]
        level = numpyro.sample("level", dist.Normal(y.mean(), 10 * spread))
        sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(4, 0, spread)))
        tau = numpyro.sample("tau", dist.HalfCauchy(tau0))
        slab = numpyro.sample("slab", dist.InverseGamma(2, 8)) * spread**2
        plain = tau * numpyro.sample("local", dist.HalfCauchy(1).expand([p]))
        z = numpyro.sample("z", dist.Normal().expand([p]))
        slopes = z * plain / jnp.sqrt(1 + plain**2 / slab) / X.std(axis=0)
        w = numpyro.deterministic("w", jnp.append(level - X.mean(axis=0) @ slopes, slopes))
        numpyro.sample("y", dist.Normal(w[0] + X @ slopes, sigma), obs=y)

    return MCMC(
        NUTS(
            {f.__name__: f for f in (linear, bumps, ar, visits, horseshoe)}[model],
            target_accept_prob=0.95 if model == "horseshoe" else 0.8,
            dense_mass=mass == "dense",
        ),
        num_warmup=min(steps, 500),
        num_samples=steps,
        num_chains=CHAINS,
        progress_bar=False,
        jit_model_args=True,
    )


def by_subject(data):
    """The trial's columns, target and a mask of the visits attended, by subject and visit."""
    subject, visit = pd.factorize(data["g"])[0], data["time"].to_numpy(int) - 1
    later, arm = np.eye(4)[visit, 1:], data[["arm"]].to_numpy()
    table = np.zeros((subject.max() + 1, 4, 11))
    ones = np.ones(len(data))
    table[subject, visit] = np.c_[ones, data["x"], arm, later, arm * later, data["y"], ones]
    return table[..., :9], table[..., 9], table[..., 10]


def numpyro(data, steps, model, mass, bumps=None, width=None):
    import jax

    mcmc = numpyro_sampler(model, mass, steps)
    columns = data.drop(columns="y").to_numpy()
    if model == "bumps":
        columns = np.exp(-0.5 * ((columns - np.linspace(0, 1, bumps)) / width) ** 2)
    if model == "ar":
        columns = data["x"]
    y = data["y"].to_numpy()
    arguments = np.c_[np.ones(len(data)), columns], y
    if model == "visits":
        arguments = by_subject(data)
    if model == "horseshoe":
        arguments = columns, y, y.std() / 18 / np.sqrt(len(y))
    mcmc.run(jax.random.key(0), *arguments)
    draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
    return lambda: sampled([draws.pop("w")], draws.values())


PACKAGES = {
    "plumbfit": ["plumbfit", "numpyro", "jax", "numpy"],
    "bayesian": ["scikit-learn"],
    "bambi": ["bambi", "nutpie", "pymc"],
    "numpyro": ["numpyro", "jax"],
}


def read(path, job):
    """A CSV file, or row-major float64 values with the target last."""
    if path.endswith(".csv"):
        return pd.read_csv(path)
    table = np.fromfile(path).reshape(-1, len(job["columns"]))
    if job["function"] in ("plumbfit_evidence", "bayesian_ridge"):
        return table[:, :-1].copy(), table[:, -1].copy()
    return pd.DataFrame(table, columns=job["columns"]).astype(dict.fromkeys(job["groups"], int))


def main(folder):
    job = json.loads((folder / "job.json").read_text())
    try:
        versions = {name: version(name) for name in PACKAGES[job["function"].split("_")[0]]}
    except ImportError:
        sys.exit(3)
    (folder / "versions.json").write_text(json.dumps(versions))
    function, options, path = globals()[job["function"]], job["options"], None
    for number, fit in enumerate(job["fits"]):
        if fit["data"] != path:
            data = read(path := fit["data"], job)
        (folder / "clock").touch()
        start = time.perf_counter()
        results = function(data, fit["steps"], **options)
        record = {"seconds": time.perf_counter() - start}
        (folder / "clock").touch()
        if fit["keep"]:
            record |= results()
        if "draws" in record:
            record.pop("draws").tofile(folder / f"{number}.bin")
        with (folder / "fits.jsonl").open("a") as log:
            print(json.dumps(record), file=log)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
