"""Time every public call and command at three sizes, with peak memory. It needs Linux."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from publishing import figure, hardware, markdown, publish

import plumbfit as pf

FORMULA = "y ~ spline(x) + a * colour + b + (1 | g)"
PLAIN = "y ~ x + a * colour + b"


def table(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(rows)
    levels = max(rows // 100, 10)
    data = pd.DataFrame({"x": rng.gamma(4, size=rows), "g": rng.integers(levels, size=rows)})
    data[["a", "b"]] = rng.normal(size=(rows, 2))
    data["colour"] = rng.choice(["red", "green", "blue"], rows)
    signal = np.log(data.x) + data.a * (data.colour == "red") + rng.normal(size=levels)[data.g]
    return data.assign(y=signal + rng.normal(size=rows))


def cell(seconds: float, kilobytes: int) -> str:
    return f"{figure(seconds)} s, {kilobytes / 1024:,.0f} MB"


def calls(data: pd.DataFrame, folder: Path) -> dict[str, str]:
    cells = {}

    def timed(name, work):
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
        start = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - start
        peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
        cells[name] = cell(seconds, int(peak[1]))
        print(len(data), name, cells[name], file=sys.stderr)
        return result

    model = timed("`Model`", lambda: pf.Model(FORMULA, data))
    for method in ("ml", "reml", "exact"):
        timed(f'`fit("{method}")`', lambda method=method: model.fit(method))
    timed("`fit()`, compiling", model.fit)
    fit = timed("`fit()` again", lambda: model.fit(seed=1))
    timed("`summary`", fit.summary)
    timed("`print`", lambda: repr(fit))
    timed("`effects`", lambda: fit.effects("g"))
    timed("`predict`, every row", lambda: fit.predict(data))
    timed("`draws`, 200 rows", lambda: fit.draws(data[:200]))
    timed("`contrast`, 200 rows", lambda: fit.contrast(data[:200], data[:1]))
    timed("`means`", lambda: fit.means("colour"))
    timed("`differences`, over every row", lambda: fit.differences("colour", over=data))
    timed("`slopes`, over every row", lambda: fit.slopes("x", over=data))
    timed("`test`", lambda: fit.test("spline(x)"))
    timed("`r2`", fit.r2)
    timed("`validate`, ten folds", model.validate)
    timed("`idata`", lambda: fit.idata)
    timed("`verify`", lambda: model.verify(fit.idata))
    timed("`loo`", fit.loo)
    timed("`check`", fit.check)
    other = pf.Model(PLAIN, data).fit("exact")
    timed("`compare`", lambda: pf.compare({"smooth": fit, "plain": other}))
    timed("`update`, a tenth more", lambda: fit.update(data[: len(data) // 10]))
    timed("`save`", lambda: fit.save(folder / "fit.nc"))
    timed("`load`", lambda: pf.load(folder / "fit.nc"))
    timed("`plot`", lambda: fit.plot().savefig(folder / "fit.png"))
    timed("`report`", lambda: fit.report(folder / "fit.html"))
    other.save(folder / "other.nc")
    return cells


def commands(data: pd.DataFrame, folder: Path) -> dict[str, str]:
    data.to_csv(folder / "data.csv", index=False)
    ours, cells = ["-m", "plumbfit"], {}
    # A small process starts each, since a child's peak memory begins at its parent's.
    launcher = (
        "import resource as r, subprocess as s, sys, time; t = time.perf_counter(); "
        "code = s.run(sys.argv[1:], stdout=s.DEVNULL).returncode; "
        "print(time.perf_counter() - t, r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss, code)"
    )
    for name, arguments in {
        "`import plumbfit`": ["-c", "import plumbfit"],
        "`plumbfit --help`": [*ours, "--help"],
        "`plumbfit fit`, compiling": [*ours, "fit", "data.csv", FORMULA],
        "`plumbfit predict`": [*ours, "predict", "fit.nc", "data.csv"],
        "`plumbfit means`": [*ours, "means", "fit.nc", "colour", "--over", "data.csv"],
        "`plumbfit validate`": [*ours, "validate", "data.csv", FORMULA],
        "`plumbfit verify`": [*ours, "verify", "data.csv", FORMULA, "fit.nc"],
        "`plumbfit compare`": [*ours, "compare", "data.csv", "fit.nc", "other.nc"],
    }.items():
        command = [sys.executable, "-c", launcher, sys.executable, *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        seconds, kilobytes, status = done.stdout.split()
        if int(status):
            raise SystemExit(f"{name} ended with status {status}: {done.stderr}")
        cells[name] = cell(float(seconds), int(kilobytes))
        print(len(data), name, cells[name], file=sys.stderr)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[300, 30_000, 300_000])
    sizes, columns = parser.parse_args().rows, []
    os.environ["PLUMBFIT_CACHE_DIR"] = ""  # so that a first fit compiles
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            data = table(rows)
            columns.append(calls(data, Path(folder)) | commands(data, Path(folder)))
    lines = [[name, *(column[name] for column in columns)] for name in columns[0]]
    header = ["Call", *(f"{rows:,} rows" for rows in sizes)]
    text = f"{markdown(header, lines)}\n\n`python benchmarks/calls.py`; {hardware()}."
    publish("calls", text, Path(__file__).parent / "results/calls.md")


if __name__ == "__main__":
    main()
