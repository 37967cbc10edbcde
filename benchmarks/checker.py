"""Measure the model check's error rates.

    python benchmarks/checker.py [alarms power]

The tables go to benchmarks/results/verification.md, and the total of alarms to docs/checking.md.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from publishing import hardware, markdown, publish
from scipy import signal

import plumbfit as pf

PAGE = Path(__file__).resolve().parents[1] / "docs" / "checking.md"
RESULTS = Path(__file__).resolve().parent / "results" / "verification.md"
RUNS = {12: 300, 30: 300, 120: 300, 1000: 150, 100_000: 10}  # by the number of rows
POWER_ROWS, POWER_RUNS = (30, 120, 1000), 100


def columns(rng, n):
    """Predictors of every sort, and standard normal noise e."""
    data = pd.DataFrame({name: rng.normal(size=n) for name in ["z", "e", *"ijklmn"]})
    data["x"], data["weight"] = rng.random(n), rng.lognormal(size=n)
    data["arm"], data["sex"] = np.resize(["a", "b", "c"], n), np.resize(["f", "m"], n)
    data["dose"] = np.resize([1.0, 2.0, 4.0], n)
    data["g"], data["pair"] = np.arange(n) // max(int(n**0.5), 3), np.arange(n) // 2
    data["h"] = rng.permutation(n) % 4
    return data


def effect(rng, codes):
    return rng.normal(size=codes.max() + 1)[codes]


# For each correct model: its formula, its options and its target.
CORRECT = {
    "no predictors": ("y ~ 1", {}, lambda r, d: d.e),
    "one factor": ("y ~ arm", {}, lambda r, d: (d.arm == "b") + d.e),
    "two factors": ("y ~ arm * sex", {}, lambda r, d: (d.arm == "b") * (d.sex == "f") + d.e),
    "three doses": ("y ~ dose", {}, lambda r, d: d.dose + d.e),
    "two numbers": ("y ~ x + z", {}, lambda r, d: 3 * d.x + d.z + d.e),
    "sorted by y": ("y ~ x + z", {}, lambda r, d: d.x + d.z + d.e),
    "groups alone": ("y ~ 1 + (1 | g)", {}, lambda r, d: effect(r, d.g) + d.e),
    "pairs": ("y ~ x + (1 | pair)", {}, lambda r, d: d.x + 2 * effect(r, d.pair) + d.e),
    "group slopes": (
        "y ~ z + (z | g)",
        {"hyper": "evidence"},
        lambda r, d: effect(r, d.g) + (1 + effect(r, d.g)) * d.z + d.e,
    ),
    "crossed groups": (
        "y ~ x + (1 | g) + (1 | h)",
        {"hyper": "evidence"},
        lambda r, d: d.x + effect(r, d.g) + effect(r, d.h) + d.e,
    ),
    "a smooth": ("y ~ spline(x)", {}, lambda r, d: np.sin(6 * d.x) + 0.3 * d.e),
    "ridge": ("y ~ ridge(i + j + k + l + m + n)", {}, lambda r, d: (d.i - d.j + d.k) / 3 + d.e),
    "weights": ("y ~ x", {"weights": "weight"}, lambda r, d: d.x + d.e / np.sqrt(d.weight)),
    "known noise": ("y ~ x", {"se": "weight"}, lambda r, d: d.x + d.e * d.weight),
}


def runs_of(d, rho):
    return signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], d.e)


def wild(d, rows, sds):
    return d.e.where(d.index % (len(d) // rows) != 5, sds)


def capped(y):
    return np.minimum(y, np.quantile(y, 0.7))


# For each misfit: the kind that should be found, the formula and the target.
MISFITS = {
    "a parabola 4 sd deep": ("trend", "y ~ x + z", lambda r, d: d.z + 16 * (d.x - 0.5) ** 2 + d.e),
    "a middle dose 2 sd off": ("trend", "y ~ dose", lambda r, d: d.dose + 2 * (d.dose == 2) + d.e),
    "sd grows 7-fold along x": ("variance", "y ~ x + z", lambda r, d: d.z + 7**d.x * d.e),
    "one arm's sd tripled": (
        "variance",
        "y ~ arm",
        lambda r, d: np.where(d.arm == "b", 3, 1) * d.e,
    ),
    "AR(1), 0.6": ("autocorrelation", "y ~ x + z", lambda r, d: d.z + runs_of(d, 0.6)),
    "one row 8 sd out": ("outliers", "y ~ x + z", lambda r, d: d.z + wild(d, 1, 8)),
    "one row 400 sd out": ("outliers", "y ~ x + z", lambda r, d: d.z + wild(d, 1, 400)),
    "three rows 10 sd out": ("outliers", "y ~ x + z", lambda r, d: d.z + wild(d, 3, 10)),
    "one row 12 sd out, in groups": (
        "outliers",
        "y ~ x + (1 | g)",
        lambda r, d: effect(r, d.g) + wild(d, 1, 12),
    ),
    "exponential noise": ("distribution", "y ~ z", lambda r, d: d.z + r.exponential(size=len(d))),
    "t(3) noise": ("distribution", "y ~ z", lambda r, d: d.z + r.standard_t(3, len(d))),
    "top 30% capped": ("cap", "y ~ z", lambda r, d: capped(d.z + d.e)),
}


def findings(rng, n, formula, target, options=None, sort=False):
    data = columns(rng, n)
    data["y"] = target(rng, data)
    model = pf.Model(formula, data.sort_values("y") if sort else data, **options or {})
    return model.fit("exact").check().findings


def alarms(rng, share):
    lines, kinds, raised, total = [], Counter(), 0, 0
    runs = {n: int(np.ceil(count * share)) for n, count in RUNS.items()}
    for name, (formula, options, target) in CORRECT.items():
        cells = []
        for n, count in runs.items():
            found = [
                findings(rng, n, formula, target, options, name == "sorted by y")
                for _ in range(count)
            ]
            kinds.update(kind for one in found for kind in one)
            cells.append(sum(map(bool, found)))
        raised, total = raised + sum(cells), total + sum(runs.values())
        lines.append([name, "`{}`".format(formula.replace("|", "\\|")), *map(str, cells)])
    header = ["Model", "Formula", *(f"{n:,} rows, of {count}" for n, count in runs.items())]
    by_kind = ", ".join(f"{kind} {count}" for kind, count in kinds.most_common())
    summary = f"In all, {raised} of {total:,} fits ({raised / total:.2%}) had a finding: {by_kind}."
    return markdown(header, lines), summary


def power(rng, share):
    lines, runs = [], int(POWER_RUNS * share)
    for name, (kind, formula, target) in MISFITS.items():
        cells = []
        for n in POWER_ROWS:
            found = [findings(rng, n, formula, target) for _ in range(runs)]
            right, other = sum(kind in x for x in found), sum(bool({*x} - {kind}) for x in found)
            cells.append(f"{right} ({other})")
        lines.append([name, f"`{kind}`", *cells])
    header = ["Misfit", "Kind", *(f"{n:,} rows, of {runs}" for n in POWER_ROWS)]
    return markdown(header, lines), ""


def main():
    parts = {"alarms": alarms, "power": power}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=[*parts], help=", ".join(parts))
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--share", type=float, default=1.0, help="of the runs; under 1, only print")
    options = parser.parse_args()
    for name in options.parts:
        rng = np.random.default_rng([options.seed, *name.encode()])
        table, summary = parts[name](rng, options.share)
        if options.share < 1:
            print(table, summary, sep="\n\n")
            continue
        command = f"python benchmarks/checker.py {name} --seed {options.seed}"
        publish(f"check-{name}", f"{table}\n\n`{command}`; {hardware()}.", RESULTS)
        if summary:
            publish(f"check-{name}", summary, PAGE)


if __name__ == "__main__":
    main()
