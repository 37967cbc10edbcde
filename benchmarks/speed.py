"""Run plumbfit and its peers side by side, and rewrite the tables in results/speed.md."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from arviz_stats.base import array_stats
from cases import CASES, Case, Tool, load
from publishing import hardware, publish, speed_tables

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results/speed.json"
DETAIL = HERE / "results/speed.md"
REFERENCE = HERE.parents[1] / "shared/reference"
CHAINS, DRAWS = 4, 1000
ABSENT = 3  # A runner's exit status when its tool is not installed.

# Every tool may cache bytecode, and none starts with JAX's disk cache switched on for it.
UNSET = ("PYTHONDONTWRITEBYTECODE", "JAX_COMPILATION_CACHE_DIR")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in UNSET}


def execute(command: list, folder: Path, timeout: float) -> int | None:
    """The exit status, or None if `timeout` seconds pass in which folder/clock is not touched."""
    clock = folder / "clock"
    clock.touch()
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=ENVIRONMENT, start_new_session=True
        )
    try:
        while time.time() - clock.stat().st_mtime < timeout:
            if process.poll() is not None:
                return process.returncode
            time.sleep(0.01)
        return None
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # R's chains are child processes.
            process.wait()


def command_for(tool: Tool, folder: Path, peers: str | None) -> list | None:
    if tool.function.startswith("R:"):
        program, runner = "Rscript", "runner.R"
    else:
        program, runner = sys.executable if tool.label == "plumbfit" else peers, "runner.py"
    return [program, HERE / "peers" / runner, folder] if program and shutil.which(program) else None


def summarise(path: Path, coefficients: int) -> dict:
    """The least bulk ESS of a runner's draws, and each coefficient's moments."""
    draws = np.fromfile(path).reshape(CHAINS, DRAWS, -1)
    w = draws[..., :coefficients]
    varying = draws[..., np.ptp(draws, axis=(0, 1)) > 0]
    axes = {"chain_axis": 0, "draw_axis": 1}
    return {
        "ess": float(array_stats.ess(varying, method="bulk", **axes).min()),
        "mean": w.mean(axis=(0, 1)).tolist(),
        "sd": w.std(axis=(0, 1)).tolist(),
        "mcse": array_stats.mcse(w, method="mean", **axes).tolist(),
        "sd_mcse": array_stats.mcse(w, method="sd", **axes).tolist(),
    }


def time_calls(command: list, job: dict, folder: Path, timeout: float) -> tuple[int | None, list]:
    """Make all the fits in one process, which times each."""
    (folder / "job.json").write_text(json.dumps(job))
    status = execute(command, folder, timeout)
    log = folder / "fits.jsonl"
    fits = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    for number, fit in enumerate(fits):
        if "coefficients" in fit:
            fit |= summarise(folder / f"{number}.bin", fit.pop("coefficients"))
    return status, fits


def time_processes(
    command: list, job: dict, folder: Path, timeout: float
) -> tuple[int | None, list]:
    """Make each fit in a process of its own, timed from outside. The first warms the disk cache."""
    fits, ours = [], job["function"] == "plumbfit_command"
    for fit in job["fits"]:
        (folder / "job.json").write_text(json.dumps(job | {"fits": [fit]}))
        if ours:
            program = Path(sys.executable).with_name("plumbfit")
            command = [program, "fit", fit["data"], job["options"]["formula"], "--json"]
        start = time.perf_counter()
        status = execute(command, folder, timeout)
        record = {"seconds": time.perf_counter() - start}
        if ours and status in (0, 1) and "Traceback" not in (folder / "log").read_text():
            record["verdict"], status = "not pass" if status else "pass", 0
        if status != 0:
            break
        fits.append(record)
    return status, fits


def run_tool(case: Case, tool: Tool, job: dict, files: list, folder: Path, peers: str) -> dict:
    count = 1 + (case.repeats if tool.repeats is None else tool.repeats)
    fits = []
    for number in range(count):
        rehearsal = tool.rehearse and number == 0
        keep = {"ess": not rehearsal, "call": number == count - 1, "process": False}[case.measure]
        data = str(files[number % len(files)])
        fits.append({"data": data, "steps": 2 if rehearsal else DRAWS, "keep": keep})
    timer = time_processes if case.measure == "process" else time_calls
    return run_job(tool, job | {"fits": fits}, folder, peers, timer)


def run_job(tool: Tool, job: dict, folder: Path, peers: str, timer: Callable = time_calls) -> dict:
    """How a tool's fits ended, and their records."""
    result = {"status": "absent", "timeout": tool.timeout, "fits": []}
    if (command := command_for(tool, folder, peers)) is None:
        return result
    job = job | {"function": tool.function, "options": tool.options}
    status, result["fits"] = timer(command, job, folder, tool.timeout)
    result["status"] = {0: "done", None: "timed out", ABSENT: "absent"}.get(status, "failed")
    if result["status"] == "failed":
        print((folder / "log").read_text()[-2000:], file=sys.stderr)
    if (folder / "versions.json").exists():
        result["versions"] = json.loads((folder / "versions.json").read_text())
    return result


def agreement(ours: dict, theirs: dict) -> dict | None:
    """Compare the coefficients on the last data set that both tools fitted."""
    pair = ours["fits"][: len(theirs["fits"])][-1], theirs["fits"][: len(ours["fits"])][-1]
    if "ess" not in pair[0]:  # There is one data set, and only the last fit of it is kept.
        pair = ours["fits"][-1], theirs["fits"][-1]
    if not all("mean" in fit for fit in pair):
        return None
    a, b = ({name: np.asarray(value) for name, value in fit.items()} for fit in pair)
    if a["mean"].shape != b["mean"].shape:
        return {"agree": False}
    gap, ratio = abs(a["mean"] - b["mean"]), b["sd"] / a["sd"]
    error, sd_error = (np.hypot(a.get(name, 0), b.get(name, 0)) for name in ("mcse", "sd_mcse"))
    means_agree = gap <= 0.1 * a["sd"] + 4 * error
    sds_agree = abs(b["sd"] - a["sd"]) <= 0.1 * a["sd"] + 4 * sd_error
    return {
        "agree": bool(means_agree.all() and sds_agree.all()),
        "sds": float((gap / a["sd"]).max()),
        "mcses": float((gap / error).max()) if "ess" in a else None,
        "sd_ratio": [float(ratio.min()), float(ratio.max())],
    }


def write_data(case: Case, reference: Path, folder: Path) -> tuple[list[Path], list[str]]:
    """One file for each fit where a compiled sampler must be shown new data, otherwise one."""
    fresh = case.measure != "call" and callable(case.data)
    suffix = ".csv" if case.measure == "process" else ".bin"
    files = [folder / f"data{seed}{suffix}" for seed in range(1 + case.repeats * fresh)]
    for seed, path in enumerate(files):
        data = load(case, seed, reference)
        if suffix == ".csv":
            data.to_csv(path, index=False)
        else:
            np.ascontiguousarray(data, dtype=float).tofile(path)
    return files, list(data.columns)


def run_case(case: Case, args: argparse.Namespace) -> dict:
    start, tools = time.perf_counter(), {}
    with tempfile.TemporaryDirectory() as scratch:
        files, columns = write_data(case, args.reference, Path(scratch))
        job = {"columns": columns, "groups": case.groups}
        ENVIRONMENT["PLUMBFIT_CACHE_DIR"] = str(Path(scratch, "cache"))  # which starts empty
        for tool in case.tools:
            if args.timeout and tool.label != "plumbfit":
                tool = replace(tool, timeout=args.timeout)
            folder = Path(tempfile.mkdtemp(dir=scratch))
            result = tools[tool.label] = run_tool(case, tool, job, files, folder, args.peers)
            seconds = ", ".join(f"{fit['seconds']:.3g} s" for fit in result["fits"][:4])
            print(f"  {tool.label}: {result['status']} {seconds}", file=sys.stderr)
    ours, *peers = tools.values()
    for peer in peers:
        if ours["fits"] and peer["fits"]:
            peer["agreement"] = agreement(ours, peer)
    for fit in (fit for result in tools.values() for fit in result["fits"]):
        for name in ("mean", "sd", "mcse", "sd_mcse"):
            fit.pop(name, None)
    return {"hardware": hardware(), "seconds": time.perf_counter() - start, "tools": tools}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of the peers' environment")
    parser.add_argument("--only", nargs="*", choices=CASES, default=list(CASES), metavar="CASE",
                        help=f"any of {', '.join(CASES)}; none, to rewrite the tables")  # fmt: skip
    parser.add_argument("--reference", type=Path, default=REFERENCE)
    parser.add_argument("--timeout", type=float, help="seconds for one fit, for every peer")
    args = parser.parse_args()

    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in args.only:
        case = CASES[name]
        if isinstance(case.data, str) and not (args.reference / case.data).exists():
            print(f"{name}: skipped, as --reference has no {case.data}", file=sys.stderr)
            continue
        print(name, file=sys.stderr)
        results[name] = run_case(case, args)
        print(f"  {results[name]['seconds']:.0f} s in all", file=sys.stderr)
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    publish("speed", speed_tables(results), DETAIL)


if __name__ == "__main__":
    main()
