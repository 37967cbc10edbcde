"""Score plumbfit's default smooths and mgcv's on held-out rows, for docs/benchmarks.md."""

import argparse
import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from publishing import figure, markdown, publish

import plumbfit as pf

HERE = Path(__file__).resolve().parent
FOLDS, HORIZON, CUTS = 10, 5, (1976, 1986, 1996)

# Each data set's file, plumbfit's formula, mgcv's, and a k too large to limit mgcv's fit much.
SETS = {
    "mcycle": ("mcycle.csv", "accel ~ spline(times)", "accel ~ s(times, k = {k})", 40),
    "Mauna Loa": (
        "mauna_loa_co2.csv",
        "co2 ~ spline(year) + fourier(year, 3, period=1)",
        "co2 ~ s(year, k = {k}) + season(year, 3)",
        200,
    ),
}


def splits(data: pd.DataFrame) -> dict[str, list[np.ndarray]]:
    """For each line of the table, its splits: arrays that mark rows train, test or unused."""
    fold = np.random.default_rng(0).permutation(len(data)) % FOLDS
    found = {f"{FOLDS} folds": [np.where(fold == k, "test", "train") for k in range(FOLDS)]}
    for cut in CUTS if "year" in data else ():
        before = [data["year"] < cut, data["year"] < cut + HORIZON]
        found[f"{cut} to {cut + HORIZON - 1}"] = [np.select(before, ["train", "test"], "unused")]
    return found


def by_plumbfit(formula: str, data: pd.DataFrame, roles: list, method: str) -> pd.DataFrame:
    predictions = []
    for role in roles:
        fit = pf.Model(formula, data[role == "train"]).fit(method)
        if method == "nuts" and fit.verdict.status != "pass":
            print(f"{formula}: the verdict on one split is {fit.verdict.status}", file=sys.stderr)
        predictions.append(fit.predict(data[role == "test"]))
    return pd.concat(predictions)


def by_mgcv(formula: str, path: Path, roles: list) -> pd.DataFrame | None:
    probe = ["Rscript", "-e", "library(mgcv)"]
    if not shutil.which("Rscript") or subprocess.run(probe, capture_output=True).returncode:
        return None
    with tempfile.TemporaryDirectory() as scratch:
        marks = Path(scratch) / "splits.csv"
        pd.DataFrame(np.transpose(roles)).to_csv(marks, index=False)
        command = ["Rscript", HERE / "peers" / "smooths.R", formula, path, marks]
        return pd.read_csv(io.StringIO(subprocess.check_output(command, text=True)))


def score(predictions: pd.DataFrame, truth: np.ndarray) -> tuple[float, float]:
    """Root mean squared error, and the share of rows inside their 95% interval."""
    mean, lower, upper = predictions[["mean", "lower", "upper"]].to_numpy().T
    return np.sqrt(np.mean((truth - mean) ** 2)), np.mean((lower <= truth) & (truth <= upper))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="nuts", choices=["nuts", "exact"])
    parser.add_argument("--reference", type=Path, default=HERE.parents[1] / "shared/reference")
    args = parser.parse_args()

    lines = []
    for name, (file, formula, template, generous) in SETS.items():
        if not (path := args.reference / "demo" / file).exists():
            parser.error(f"{path} does not exist: give --reference")
        data = pd.read_csv(path)
        target = data[formula.split(" ~")[0]].to_numpy()
        for split, roles in splits(data).items():
            print(f"{name}, {split}", file=sys.stderr)
            truth = np.concatenate([target[role == "test"] for role in roles])
            ours = score(by_plumbfit(formula, data, roles, args.method), truth)
            fits = [by_mgcv(template.format(k=k), path, roles) for k in (-1, generous)]
            theirs = [score(fit, truth) for fit in fits if fit is not None]
            cells = [f"{figure(rmse)}, {covered:.1%}" for rmse, covered in [ours, *theirs]]
            ratio = [f"{ours[0] / min(theirs)[0]:.3f}"] if theirs else ["absent", "absent", ""]
            lines.append([name, split, *cells, *ratio])

    sizes = " and ".join(f"{entry[3]} on {name}" for name, entry in SETS.items())
    header = ["Data", "Held out", "plumbfit", "mgcv, default k", "mgcv, large k", "RMSE ratio"]
    note = (
        "Each cell gives the RMSE and the coverage. The ratio is plumbfit's RMSE over the lower of "
        f"mgcv's two.\nplumbfit's method is `{args.method}`. The large k is {sizes}."
    )
    publish("smooths", f"{markdown(header, lines)}\n\n{note}")


if __name__ == "__main__":
    main()
