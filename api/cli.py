"""The command line: its arguments, and its exit status. `commands` does the work."""

from __future__ import annotations

import gc
import os
import sys
import warnings
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Sequence
from typing import Any

import plumbfit as pf
from plumbfit import commands
from plumbfit.console import note

BAD_INPUT = 2
FAULT = 3
INTERRUPTED = 130  # as a shell reports SIGINT
PIPE_CLOSED = 141  # as a shell reports SIGPIPE
GC_THRESHOLD = 200_000  # objects between collections: imports make many, and little garbage
METHODS = ["nuts", "exact", "ml", "reml"]  # as Model has them, which is slow to import
# Python arguments that an error may name, and the options that stand for them here.
OPTION_SPELLINGS = {
    "missing='drop'": "--missing drop",
    "rows=True": "fit --rows",
    "groups=False": "--no-groups",
}
STATUS = """exit status:
  0 done; 1 the verdict is fail or inconclusive; 2 bad input; 3 a fault in plumbfit"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, by default the process's own, and return its exit status."""
    owns_process = argv is None
    if owns_process:
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        gc.set_threshold(GC_THRESHOLD)
        os.environ["JAX_PLATFORMS"] = "cpu"  # so that JAX creates no GPU context
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return PIPE_CLOSED
    except KeyboardInterrupt:
        if owns_process:  # an ordinary exit would wait for the chains to finish their segments
            os._exit(INTERRUPTED)
        return INTERRUPTED
    except (ValueError, OSError, MemoryError) as error:
        message = str(error) or "out of memory"
        for argument, option in OPTION_SPELLINGS.items():
            message = message.replace(argument, option)
        print(f"plumbfit: error: {message}", file=sys.stderr)
        return BAD_INPUT
    except Exception:
        sys.excepthook(*sys.exc_info())
        return FAULT
    finally:
        if owns_process:
            gc.freeze()  # so that the interpreter does not search it all again as it exits


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    """Print a warning as a note."""
    note(message)


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        "plumbfit",
        description=pf.__doc__,
        epilog=STATUS,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"plumbfit {pf.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_fit(subparsers)
    _add_predict(subparsers)
    _add_means(subparsers)
    _add_validate(subparsers)
    _add_verify(subparsers)
    _add_compare(subparsers)
    _add_demo(subparsers)
    return parser


def _command(
    subparsers: Any, name: str, run: Callable[[Namespace], int], about: str, example: str
) -> ArgumentParser:
    """A command's parser, with what all commands have."""
    parser = subparsers.add_parser(
        name,
        help=about,
        description=about,
        epilog=f"example:\n  plumbfit {name} {example}\n\n{STATUS}",
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _add_model(parser: ArgumentParser) -> None:
    """The arguments that state a model."""
    parser.add_argument("data", help="a CSV, TSV, Parquet or Excel file, or a Parquet folder")
    parser.add_argument("formula", help="such as 'y ~ x + spline(z) + (1 | g)'")
    add = parser.add_argument_group("the model").add_argument
    add("--alpha", help="the weights' precision: 2, evidence or 'Gamma(1, 0.1)'")
    add("--beta", help="the noise precision, in the same three ways")
    add("--prior", action="append", metavar="NAME=PRIOR", help="such as 'x=Normal(0, 1)'")
    add("--hyper", choices=["prior", "evidence"], help="how to set other hyperparameters")
    add("--noise", help="such as 'ar(time | id)', 'sd(arm)', 'student()' or 'censored(lower=0)'")
    add("--weights", metavar="COLUMN", help="precision weights")
    add("--se", metavar="COLUMN", help="known sds of the noise")
    add("--missing", choices=["raise", "drop"], help="what to do with incomplete rows")


def _add_fit(subparsers: Any) -> None:
    about = "fit a model; print its summary and verdict"
    example = 'data.csv "y ~ dose + spline(age) + (1 | clinic)" -o fit.nc --report fit.html'
    parser = _command(subparsers, "fit", commands.fit, about, example)
    _add_model(parser)
    add = parser.add_argument
    add("--method", choices=METHODS, default="nuts", help="default: nuts")
    add("--draws", type=int, help="in each chain (default: 1000)")
    add("--chains", type=int, help="default: 4")
    add("--seed", type=int, help="default: 0")
    add("--form", choices=["whitened", "collapsed", "plain"], help="the program that NUTS samples")
    add("-o", "--output", metavar="FIT.nc", help="save the fit")
    add("--rows", action="store_true", help="keep the data's rows in the saved fit")
    add("--report", metavar="FIT.html", help="write a self-contained report")
    add("--plot", metavar="FIT.png", help="write a plot: .png, .svg or .pdf")


def _add_predict(subparsers: Any) -> None:
    about = "print a saved fit's predictions as CSV, row for row"
    example = "fit.nc new.csv --keep id > predictions.csv"
    add = _command(subparsers, "predict", commands.predict, about, example).add_argument
    add("fit", help="a file from fit -o")
    add("data", help="the rows to predict")
    add("--keep", action="append", metavar="COLUMN", help="copy a column to the output")
    add("--prob", type=float, help="of the intervals (default: 0.95)")
    add("--scale", choices=["model", "response"], help="response: invert the target, as log(y)")
    add("--term", action="append", dest="terms", metavar="TERM", help="only this term's part")
    add("--no-groups", action="store_false", dest="groups", help="the population's curve")


def _add_means(subparsers: Any) -> None:
    about = "print a saved fit's adjusted means, their differences or their slopes, as CSV"
    example = "fit.nc arm --by month --at dose=1,2 --differences"
    parser = _command(subparsers, "means", commands.means, about, example)
    add = parser.add_argument
    add("fit", help="a file from fit -o")
    add("column", nargs="*", help="a row for each of its levels; with --slopes, the slope along it")
    add("--by", action="append", metavar="COLUMN", help="repeat the answer at each of its levels")
    add("--at", action="append", metavar="COLUMN=VALUES", help="such as dose=1,2")
    add("--over", metavar="DATA", help="average over this file's rows, with their group effects")
    add("--no-groups", action="store_false", dest="groups", help="leave those group effects out")
    add("--prob", type=float, help="of the intervals (default: 0.95)")
    add("--scale", choices=["model", "response"], help="response: invert the target, as log(y)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--differences", action="store_true", help="between every pair of levels")
    add("--slopes", action="store_true", help="the derivative along the column")


def _add_validate(subparsers: Any) -> None:
    about = "refit a model on each fold, and print the held-out predictions as CSV"
    example = 'sales.csv "y ~ spline(price)" --forward day --horizon 28 --plot test.png'
    parser = _command(subparsers, "validate", commands.validate, about, example)
    _add_model(parser)
    add = parser.add_argument
    add("--folds", type=int, help="default: 10")
    add("--group", metavar="COLUMN", help="keep its levels whole")
    add("--forward", metavar="COLUMN", help="forecast along this column of times")
    add("--horizon", help="how far each fold forecasts; for dates, in days")
    add("--method", choices=METHODS, help="default: the quickest that is Bayesian")
    add("--seed", type=int, help="default: 0")
    add("--plot", metavar="FILE.png", help="write a plot: .png, .svg or .pdf")


def _add_verify(subparsers: Any) -> None:
    about = "hold any sampler's draws to the exact posterior"
    example = 'data.csv "y ~ x" draws.nc --alpha 2 --names w=a,b --names sigma=s'
    parser = _command(subparsers, "verify", commands.verify, about, example)
    _add_model(parser)
    add = parser.add_argument
    add("draws", nargs="+", help="an ArviZ netCDF file, or a CmdStan CSV file for each chain")
    add("--names", action="append", metavar="OURS=YOURS", help="such as w=a,b or sigma=s")


def _add_compare(subparsers: Any) -> None:
    about = "rank saved fits by leave-one-out log density"
    example = "data.csv line.nc curve.nc"
    add = _command(subparsers, "compare", commands.compare, about, example).add_argument
    add("data", help="the rows that were fitted")
    add("fits", nargs="+", help="two or more files from fit -o")
    add("--group", metavar="COLUMN", help="leave out its levels, not rows")


def _add_demo(subparsers: Any) -> None:
    about = "fit the Mauna Loa CO2 record by NUTS, and plot it"
    add = _command(subparsers, "demo", commands.demo, about, "--plot co2.png").add_argument
    add("--plot", default="plumbfit-demo.png", help="default: plumbfit-demo.png")
