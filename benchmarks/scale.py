"""Fit and predict a Parquet file far larger than the memory used: python benchmarks/scale.py."""

import json
import os
import shutil
import subprocess
import sys
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

COLUMNS = 20  # the target and 19 predictors
ROW_GROUP = 1_000_000
LIMIT = 10**9  # bytes of peak resident memory
WEIGHTS = [j / 10 - 1 for j in range(COLUMNS)]
PREDICT = """
import sys, plumbfit
tables = plumbfit.load(sys.argv[1]).predict_batches(sys.argv[2])
print(sum(table["mean"].count() for table in tables))
"""


def write(path: Path, rows: int) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    schema = pa.schema(
        {name: pa.float64() for name in ["y", *map("x{}".format, range(1, COLUMNS))]}
    )
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, rows, ROW_GROUP):
            columns = rng.standard_normal((COLUMNS, min(ROW_GROUP, rows - start)))
            columns[0] += WEIGHTS[0] + WEIGHTS[1:] @ columns[1:]
            writer.write_table(pa.table(list(columns), schema=schema))


def measure(*arguments: object) -> tuple[str, float, int]:
    """A Python process's output, its seconds and its peak resident bytes."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as child:
        output = child.stdout.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed:\n{output}")
    unit = 1 if sys.platform == "darwin" else 1024
    return output, time.perf_counter() - start, usage.ru_maxrss * unit


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", type=int, default=50_000_000, help="only the default is published"
    )
    rows = parser.parse_args().rows
    with TemporaryDirectory() as folder:
        if shutil.disk_usage(folder).free < 1.2 * 8 * COLUMNS * rows:
            raise SystemExit(f"{folder} has too little room; set TMPDIR")
        data, saved = Path(folder, "rows.parquet"), Path(folder, "fit.nc")
        # A child's peak memory starts at its parent's, so this process stays small until the end.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write, data, rows).result()
        os.environ["PLUMBFIT_CACHE_DIR"], size = "", data.stat().st_size
        fit = measure("-m", "plumbfit", "fit", data, "y ~ .", "--json", "-o", saved)
        predict = measure("-c", PREDICT, saved, data)

    from publishing import PAGE, hardware, markdown, publish

    result = json.loads(fit[0])
    pairs = zip(result["summary"], WEIGHTS, strict=False)
    worst = max(abs(row["mean"] - true) / row["sd"] for row, true in pairs)
    steps = {"fit by NUTS, verify and save": fit, "load, and predict every row": predict}
    table = markdown(
        ["Whole process", "Seconds", "Peak memory"],
        [[name, f"{time:.0f}", f"{peak / 1e6:.0f} MB"] for name, (_, time, peak) in steps.items()],
    )
    text = (
        f"{rows:,} rows × {COLUMNS} columns, {size / 1e9:.1f} GB of Parquet, by "
        f"`python benchmarks/scale.py` on {hardware()}.\n\n{table}\n\nThe verdict is "
        f"{result['verdict']['status']}, and each weight is within {worst:.1f} posterior sds of "
        "its true value."
    )
    if rows == parser.get_default("rows") and "<!-- scale -->" in PAGE.read_text():
        publish("scale", text)
    else:
        print(text)
    if max(fit[2], predict[2]) >= LIMIT or int(predict[0]) != rows or worst > 5:
        raise SystemExit("past the memory limit, or a wrong answer")


if __name__ == "__main__":
    main()
