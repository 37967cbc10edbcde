"""Measure the verifier's error rates.

    python benchmarks/verifier.py [part ...]

The tables go to benchmarks/results/verification.md, and a summary of them to docs/verification.md.
Right and faulty draws come from the dense algebra of tests/inference/known_draws.py.
"""

import argparse
import os
import re
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import numpyro.distributions as dist

import plumbfit as pf
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.sampler import kernel
from plumbfit.inference.verifier.slopes import check_slopes
from plumbfit.inference.verifier.verify import verify

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "inference"))
import known_noise
from known_draws import (
    FIXED_FAULTS,
    FREE_FAULTS,
    KINDS,
    RATE,
    SHAPE,
    autoregressive,
    caught,
    false_alarms,
    matrix_model,
    schools_model,
    schools_verdicts,
    slopes_model,
    stated_caught,
)

PAGE = Path(__file__).resolve().parents[1] / "docs" / "verification.md"
RESULTS = Path(__file__).resolve().parent / "results" / "verification.md"
HEADLINE_FAULTS = (
    "mean off by 0.12 sd in a random direction",
    "all sds 2.5% too small",
    "skewness 0.5 in a random direction",
    "no Jacobian on log α",
    "t(5) in one direction, right variance",
)


def ard_model(rng):
    data = dict(zip("abcde", rng.standard_normal((5, 60)), strict=True))
    data["y"] = data["a"] - 0.3 * data["b"] + rng.standard_normal(60)
    return pf.Model("y ~ ard(a + b + c + d + e)", data)


def grouped_draws(rng, levels, rho):
    """A model of groups of four, and right draws of all but its fixed sds, by dense algebra."""
    g, x = np.arange(4 * levels) // 4, rng.normal(size=4 * levels)
    y = x + rng.normal(size=levels)[g] + rng.normal(size=len(g))
    priors = {"w": dist.Normal(0, 1), "sigma": 1, "sd(Intercept|g)": 1}
    model = pf.Model("y ~ x + (1 | g)", {"g": g, "x": x, "y": y}, priors=priors)
    A = np.column_stack([np.ones(len(g)), x, np.eye(levels)[g]])
    cov = np.linalg.inv(np.eye(levels + 2) + A.T @ A)
    z = autoregressive(rng, rho, (4, round(1000 * (1 + rho) / (1 - rho)), levels + 2))
    draws = cov @ A.T @ y + z @ np.linalg.cholesky(cov).T
    return model, {"w": draws[..., :2], "effects(g)": draws[..., 2:]}


def calibration_model(alpha=(3.0, 3.0)):
    data = {"x": np.linspace(0, 1, 20), "t": np.sin(np.arange(20.0))}
    return pf.Model("t ~ gaussian(x, 4)", data, alpha=dist.Gamma(*alpha), beta=dist.Gamma(5, 0.5))


def alarms(rng, share):
    rows, total = [], Counter()
    plan = [("closed form", M, n) for M, n in ((2, 400), (10, 250), (50, 80), (200, 25), (400, 10))]
    plan += [("quadrature", M, n) for M, n in ((2, 200), (10, 100), (50, 40), (200, 10))]
    plan += [("importance", 2, 120), ("importance", 10, 60), ("importance", 200, 6)]
    for route, M, n in [*plan, ("thinned", 10, 100)]:
        runs = int(np.ceil(n * share))
        counts = [false_alarms(rng, route, M, rho, runs) for rho in KINDS.values()]
        rows.append([route, M, runs, *(f"{c['fail']} ({c['inconclusive']})" for c in counts)])
        total += sum(counts, Counter())
    short = []
    for rho, shape in (0.97, (4, 1000)), (0.999, (4, 1000)), (0.999, (1, 1000)), (0.5, (4, 30)):
        c = false_alarms(rng, "quadrature", 2, rho, int(300 * share), shape)
        short.append([rho, "{} × {:,}".format(*shape), c["fail"], c["inconclusive"], c["pass"]])
    return (
        table(["Oracle", "M", "Runs of each", *KINDS], rows)
        + f"\n\nIn all, {total['fail']} of {total.total():,} runs failed. Right draws that are too "
        "few (M = 2, quadrature):\n\n"
        + table(["Lag-one", "Draws", "Fail", "Inconclusive", "Pass"], short)
    )


def nuts(rng, share):
    plan = {
        f"M = {M}, {'free' if free else 'fixed'} α and β": (n, matrix_model, M, free)
        for free in (False, True)
        for M, n in ((2, 120), (10, 100), (50, 20), (200, 4), (400, 4))
    }
    plan["`y ~ x + (1 + x \\| g)`, importance oracle"] = (30, slopes_model)
    plan["`ard` of five columns, importance oracle"] = (15, ard_model)
    plan["eight schools"] = (50, lambda _: schools_model())
    rows = []
    for name, (n, make, *arguments) in plan.items():
        runs = range(int(np.ceil(n * share)))
        found = [make(rng, *arguments).fit(seed=int(rng.integers(2**31))).verdict for _ in runs]
        for verdict in found:
            if verdict.reasons:
                print(name, *verdict.reasons, sep="\n  ")
        c = Counter(verdict.status for verdict in found)
        rows.append([name, c.total(), c["fail"], c["inconclusive"]])
    rows.append(["all", *np.sum([row[1:] for row in rows], axis=0)])
    return table(["Model", "Runs", "Fail", "Inconclusive"], rows)


def power(rng, share):
    rows = []
    plan = [(fault, "quadrature") for fault in FIXED_FAULTS | FREE_FAULTS]
    for fault, route in [*plan, ("no Jacobian on log α", "importance")]:
        subtle = fault.startswith(("mean", "skew", "all sds"))
        n, m = (int(runs * share) for runs in ((300, 100) if subtle else (100, 20)))
        (a, b), (c, d) = caught(rng, fault, n, 0.0, route), caught(rng, fault, m, 0.5, route)
        name = f"{fault}, importance oracle" if route == "importance" else fault
        rows.append([name, f"{a} of {n}", f"{c} of {m}", f"{b + d} of {n + m}"])
    return table(["Fault", "Independent", "Lag-one 0.5", "R-hat and ESS alone"], rows)


def honesty(rng, share):
    rows, runs = [], int(100 * share)
    plan = [("closed form", 10, kind, ("mean", "sds")) for kind in [*KINDS][:4]]
    plan += [("closed form", M, "independent", ("mean", "sds")) for M in (2, 50)]
    plan += [("thinned", 10, "independent", ("mean", "sds"))]
    plan += [(route, 2, "independent", ("alpha",)) for route in ("quadrature", "importance")]
    for route, M, kind, errors in plan:
        for what in errors:
            size, failed = stated_caught(rng, route, M, KINDS[kind], what, runs)
            stated = f"{what}: {size:.2g}{'%' if what == 'sds' else ' sd'}"
            rows.append([route, M, kind, stated, f"{failed} of {runs}"])
    return table(["Oracle", "M", "Draws", "Stated error", "Caught"], rows)


def funnel(rng, share):
    rows = []
    for name, centred in ("centred", True), ("non-centred", False):
        runs = [schools_verdicts(rng, centred) for _ in range(int(20 * share))]
        counts = map(Counter, zip(*runs, strict=True))
        rows.append([name, len(runs), *(f"{c['fail']} ({c['inconclusive']})" for c in counts)])
    return table(["Form", "Runs", "τ's tests", "The effects' tests", "All tests"], rows)


def effects(rng, share):
    rows = []
    for levels, rho, runs in (8, 0.0, 400), (8, 0.5, 200), (100, 0.0, 200), (1000, 0.0, 20):
        right = shifted = 0
        for _ in range(runs := int(np.ceil(runs * share))):
            model, draws = grouped_draws(rng, levels, rho)
            right += model.verify(draws).status == "fail"
            one = draws["effects(g)"][..., rng.integers(levels)]
            one += 0.5 * one.std()
            shifted += model.verify(draws).status == "fail"
        rows.append([f"{levels:,}", rho, runs, right, shifted])
    return table(["Levels", "Lag-one", "Runs", "Right draws", "One level 0.5 sd off"], rows)


def slopes(rng, share):
    rows = []
    for name, make in ("`y ~ x + (1 + x \\| g)`", slopes_model), ("`ard` of five", ard_model):
        right = shifted = 0
        for _ in range(runs := int(100 * share)):
            model = make(rng)
            oracle = Oracle.of(model.problem.route, 4000)
            theta = model.fit(seed=int(rng.integers(2**31))).posterior.sampled.theta.copy()
            right += any(c.status == "fail" for c in check_slopes(oracle, theta)[0])
            theta[..., 1] *= np.exp(0.3 * np.log(theta[..., 1]).std())
            shifted += any(c.status == "fail" for c in check_slopes(oracle, theta)[0])
        rows.append([name, runs, right, shifted])
    return table(["Model", "Runs", "NUTS's draws", "One log sd 0.3 sd off"], rows)


def noise(rng, share):
    def failed(kind, runs, *fault):
        runs = range(int(np.ceil(runs * share)))
        model = known_noise.model(kind)
        found = Counter(model.verify(known_noise.draws(rng, kind, *fault)).status for _ in runs)
        return f"{found['fail']} of {len(runs)}"

    kinds = [
        [
            f"`{text}`".replace("|", "\\|"),
            failed(kind, 400),
            failed(kind, 60, None, 1),
            failed(kind, 60, None, -1),
        ]
        for kind, (text, *_) in known_noise.NOISES.items()
    ]
    wrong = [
        [fault, failed(kind, 60, f)] for fault, (kind, f) in known_noise.WRONG_LIKELIHOODS.items()
    ]
    sampled = []
    for text in "ar(time | g)", "sd(x)", "student()", "censored(upper=2)":
        found = Counter()
        for _ in range(int(np.ceil(40 * share))):
            g, time = np.divmod(np.arange(60), 10)
            x = rng.normal(size=60)
            data = {"g": g, "time": time, "x": x}
            data["y"] = 1 + x + rng.normal(size=6)[g] + rng.standard_t(5, 60)
            fit = pf.Model("y ~ x + (1 | g)", data, noise=text).fit(seed=int(rng.integers(2**31)))
            found[fit.verdict.status] += 1
        sampled.append(
            [f"`{text}`".replace("|", "\\|"), found.total(), found["fail"], found["inconclusive"]]
        )
    header = ["Noise", "Right draws", "The slope 0.2 sd off", "Its last hyperparameter 0.2 sd off"]
    return "\n\n".join(
        [
            table(header, kinds),
            table(["Fault", "Runs failed"], wrong),
            "Real NUTS on `y ~ x + (1 | g)`, with new data of 60 rows in each run:",
            table(["Noise", "Runs", "Fail", "Inconclusive"], sampled),
        ]
    )


def calibration(rng, share):
    kernel.compiled.cache_clear()
    os.environ["PLUMBFIT_CACHE_DIR"] = ""  # so that the time includes compiling
    rows, model, wrong = [], calibration_model(), calibration_model((3.0, 1.5))
    for name, truth, n in ("the model", model, 1000), ("α's prior at half the rate", wrong, 200):
        before = time.perf_counter(), time.process_time(), kernel.compiled.cache_info().misses
        result = model.calibrate(int(n * share), seed=int(rng.integers(2**31)), against=truth)
        after = time.perf_counter(), time.process_time(), kernel.compiled.cache_info().misses
        outcome = result.status, f"{min(result.p_values.values()):.2g}"
        spent = np.subtract(after, before).round().astype(int)
        rows.append([name, int(n * share), *outcome, *spent])
    header = ["Data from", "Replications", "Status", "Least p", "Wall s", "CPU s", "Compilations"]
    return table(header, rows)


def speed(rng, share):
    x, prior = rng.uniform(0, 1, 1000), dist.Gamma(SHAPE, RATE)
    data = {"x": x, "t": np.sin(6 * x) + rng.normal(0, 0.3, 1000)}
    model = pf.Model("t ~ 0 + gaussian(x, 30)", data, alpha=prior, beta=prior)
    oracle, chains, times = Oracle.of(model.problem.route, 4000), model.fit().posterior.chains, []
    for _ in range(40):
        start = time.process_time()
        verify(oracle, chains)
        times.append(time.process_time() - start)
    return (
        "For 30 Gaussian bumps on 1,000 rows with free α and β, testing 4 × 1,000 draws takes "
        f"{1000 * np.median(times):.0f} ms of CPU time (median of 40; "
        f"the least is {1000 * min(times):.0f} ms)."
    )


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def published(marker):
    """The text that the results page holds between a pair of markers."""
    text = RESULTS.read_text("utf-8")
    return text.partition(f"<!-- {marker} -->")[2].partition(f"<!-- /{marker} -->")[0]


def cells(marker, label):
    """The other cells of the published row that starts with `label`."""
    row = re.search(rf"^\| {re.escape(label)} \| (.*) \|$", published(marker), re.M)
    return row[1].split(" | ")


def summary():
    """The manual's short table. It is read from the results page, so any part may be run alone."""
    alarms = re.search(r"In all, (.+) runs failed", published("alarms"))[1]
    runs, failed, _ = cells("nuts", "all")
    rows = [
        ["none: right draws, made by dense algebra", alarms, ""],
        ["none: real NUTS runs", f"{failed} of {runs}", ""],
    ]
    for fault in HEADLINE_FAULTS:
        *by_verifier, by_diagnostics = cells("power", fault)
        counts = np.array([cell.split(" of ") for cell in by_verifier], int)
        rows.append([fault, "{} of {}".format(*counts.sum(axis=0)), by_diagnostics])
    return table(["Fault in the draws", "Failed by the verifier", "Flagged by R-hat or ESS"], rows)


def main():
    from publishing import hardware, publish

    parts = {
        f.__name__: f
        for f in (alarms, nuts, power, honesty, funnel, effects, slopes, noise, calibration, speed)
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=[*parts], help=", ".join(parts))
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--share", type=float, default=1.0, help="of the runs; under 1, only print")
    options = parser.parse_args()
    for name in options.parts:
        start, rng = time.process_time(), np.random.default_rng([options.seed, *name.encode()])
        text = parts[name](rng, options.share)
        seconds = time.process_time() - start
        if options.share < 1:
            print(text)
        else:
            command = f"python benchmarks/verifier.py {name} --seed {options.seed}"
            if options.share > 1:
                command += f" --share {options.share:g}"
            publish(name, f"{text}\n\n`{command}`; {hardware()}.", RESULTS)
        print(f"({seconds:.0f} s)\n", flush=True)
    if options.share >= 1:
        publish("summary", summary(), PAGE)


if __name__ == "__main__":
    main()
