"""What each command of the command line does. Each returns its exit status.

A command imports only what it needs, when it runs, so that --help is immediate.
"""

from __future__ import annotations

import csv
import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import plumbfit as pf
from plumbfit import console
from plumbfit.warning_scope import ScoreWarning, suppress_warnings

if TYPE_CHECKING:
    import pandas as pd

DONE = 0
NOT_PASSED = 1  # the verdict is fail or inconclusive
DEMO = "co2 ~ poly(year, 2) + fourier(year, 4, period=1)"
DEMO_NOISE = "ar(date, 4)"
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
# NAME=VALUE, split at the last "=" outside brackets: a name may hold by=g, and a prior low=0.
PAIR = re.compile(r"\s*(.*?)\s*=\s*([^=(]*(?:\([^()]*\))?[^=()]*?)\s*")


def fit(args: Namespace) -> int:
    """Fit a model, write the files asked for, and print the fit."""
    if args.rows and not args.output:
        raise ValueError("--rows puts the rows in a saved fit; give -o too")
    _check_outputs([args.output, args.report], args.plot, args.data)
    fitted = _model(args).fit(args.method, **_given(args, "draws", "chains", "seed", "form"))
    if args.output:
        fitted.save(args.output, rows=args.rows)
    if args.report:
        fitted.report(args.report)
    return _show(fitted, args)


def demo(args: Namespace) -> int:
    """Fit the Mauna Loa record, plot it, and print the fit."""
    _check_outputs([], args.plot)
    return _show(pf.Model(DEMO, pf.datasets.mauna_loa(), noise=DEMO_NOISE).fit(), args)


def verify(args: Namespace) -> int:
    """Print the verdict on another sampler's draws."""
    names: dict[str, Any] = _pairs(args.names, "--names", "w=a,b")
    if "w" in names:
        names["w"] = [site.strip() for site in names["w"].split(",")]
    verdict = _model(args).verify(args.draws, names=names)
    print(console.as_json(_verdict_fields(verdict)) if args.json else verdict)
    return _status(verdict)


def compare(args: Namespace) -> int:
    """Print some saved fits' ranking."""
    if len(set(args.fits)) < 2:
        raise ValueError("give the data, then two or more different saved fits")
    fits = {path: _load(path) for path in args.fits}
    with suppress_warnings(ScoreWarning):  # which is among the notes
        table = pf.compare(fits, data=args.data, group=args.group)
    for note in table.attrs["notes"]:
        console.note(note)
    print(console.as_json(_named_rows(table)) if args.json else table.round(2).to_string())
    return DONE


def predict(args: Namespace) -> int:
    """Print a saved fit's predictions, a batch at a time."""
    from plumbfit.progress import stage

    options = _given(args, "prob", "scale", "terms", "groups")
    tables = _load(args.fit).predict_batches(args.data, **options)
    if args.keep:
        tables = _beside(tables, args.data, args.keep)
    show = console.print_json_rows if args.json else console.print_csv
    with stage("predicting"):
        show(tables)
    return DONE


def means(args: Namespace) -> int:
    """Print a saved fit's adjusted means, their differences or their slopes."""
    fitted = _load(args.fit)
    at = {}
    for text in args.at or ():
        name, _, values = text.partition("=")
        if not values or name in at:
            raise ValueError(f"--at takes each column once, as in dose=1,2; got {text!r}")
        at[name] = next(csv.reader([values], skipinitialspace=True))
    options: dict[str, Any] = {"at": at, **_given(args, "by", "over", "groups", "prob", "scale")}
    if args.slopes:
        if len(args.column) != 1:
            raise ValueError("--slopes needs one column to take the slope along")
        table = fitted.slopes(args.column[0], **options)
    else:
        table = (fitted.differences if args.differences else fitted.means)(args.column, **options)
    names = [f"{name}_data" if name in table else name or "name" for name in table.index.names]
    table = table.reset_index(names=names)
    if args.json:
        console.print_json_rows([table])
    else:
        console.print_csv([table])
    return _status(fitted.verdict)


def validate(args: Namespace) -> int:
    """Print a validation's scores as a note, and its predictions; or both as JSON."""
    _check_outputs([], args.plot, args.data)
    options = _given(args, "folds", "group", "forward", "horizon", "method", "seed")
    found = _model(args).validate(**options)
    if args.plot:
        _write_plot(found.plot(), args.plot)
    table = found.predictions.reset_index(names="row")
    if args.json:
        scores = {
            name: getattr(found, name) for name in ("elpd", "se", "rmse", "coverage", "notes")
        }
        print(console.as_json(scores | {"predictions": table.to_dict("records")}))
    else:
        console.note(found)
        console.print_csv([table])
    return NOT_PASSED if found.notes else DONE


# Reading the arguments.


def _model(args: Namespace) -> pf.Model:
    options = _given(args, "hyper", "weights", "se", "missing", "noise")
    options |= {name: _prior(text) for name, text in _given(args, "alpha", "beta").items()}
    named = _pairs(args.prior, "--prior", "'x=Normal(0, 1)'")
    priors = {name: _prior(text) for name, text in named.items()}
    return pf.Model(args.formula, args.data, priors=priors, **options)


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    """Those of these options that were given. The rest keep the defaults that Python has."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _pairs(texts: list[str] | None, option: str, example: str) -> dict[str, str]:
    """The NAME=VALUE arguments of an option that may be repeated."""
    pairs: dict[str, str] = {}
    for text in texts or ():
        found = PAIR.fullmatch(text)
        name, value = found.groups() if found else ("", "")
        if not (name and value) or name in pairs:
            raise ValueError(f"{option} takes each name once, as in {example}; got {text!r}")
        pairs[name] = value
    return pairs


def _prior(text: str) -> float | str:
    """A number, or else the text, which the model reads."""
    try:
        return float(text)
    except ValueError:
        return text


def _load(path: str) -> pf.Fit:
    """A saved fit that has a formula, and so can read a table."""
    from plumbfit.design.design import Design

    fitted = pf.load(path)
    if not isinstance(fitted.model.design, Design):
        raise ValueError(f"{path} was fitted to a matrix, not a table; use pf.load in Python")
    return fitted


def _check_outputs(paths: list[str | None], plot: str | None, data: str | None = None) -> None:
    """Refuse a bad path now, and not after a long fit."""
    if plot is not None and Path(plot).suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"cannot write {plot!r}: a plot's name ends in .png, .svg or .pdf")
    given = [path for path in [*paths, plot] if path is not None]
    if not given:
        return
    from plumbfit.writing import writable

    targets = [writable(path, data) for path in given]
    for path, target in zip(given, targets, strict=True):
        if targets.count(target) > 1:
            raise ValueError(f"{path!r} is given for two outputs; give each its own path")


# Giving the results.


def _show(fitted: pf.Fit, args: Namespace) -> int:
    """Write any plot, print the fit, and return the exit status."""
    if args.plot:
        _write_plot(fitted.plot(), args.plot)
    print(console.as_json(_fit_fields(fitted)) if args.json else fitted)
    return _status(fitted.verdict)


def _write_plot(figure: Any, path: str) -> None:
    from plumbfit.writing import atomic

    with atomic(path) as temporary:
        figure.savefig(temporary, format=Path(path).suffix[1:], dpi=150)
    console.note(f"wrote {path}")


def _status(verdict: pf.Verdict | None) -> int:
    return DONE if verdict is None or verdict.status == "pass" else NOT_PASSED


def _fit_fields(fitted: pf.Fit) -> dict[str, Any]:
    """What --json prints of a fit."""
    return {
        "formula": fitted.model.formula,
        "noise": fitted.model.design.noise and fitted.model.design.noise.formula.text,
        "method": fitted.method,
        "rows": fitted.model.stats.n,
        "summary": _named_rows(fitted.summary()),
        "hyper": fitted.hyper,
        "log_evidence": fitted.log_evidence,
        "log_likelihood": fitted.log_likelihood,
        "tuning": vars(fitted.tuning) if fitted.tuning else None,
        "notes": fitted.notes,
        "verdict": _verdict_fields(fitted.verdict) if fitted.verdict else None,
    }


def _verdict_fields(verdict: pf.Verdict) -> dict[str, Any]:
    """What --json prints of a verdict."""
    return {
        "status": verdict.status,
        "reasons": verdict.reasons,
        "advice": verdict.advice,
        "oracle": verdict.oracle,
        "power": verdict.power,
        "sites": verdict.sites,
        "priors": verdict.priors,
        "checks": [vars(check) for check in verdict.results],
    }


def _named_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """A table's rows, each with its label as "name"."""
    return table.reset_index(names="name").to_dict("records")


def _beside(tables: Iterator[pd.DataFrame], data: str, names: list[str]) -> Iterator[pd.DataFrame]:
    """Each table after the same rows of some of the data's columns, which come in other batches."""
    import pandas as pd

    from plumbfit.tables.source import open_source

    batches = open_source(data, names, labels=names, gaps=True).batches()
    waiting = pd.DataFrame()  # rows that are read, and whose predictions have not yet come
    for table in tables:
        while len(waiting) < len(table):
            batch = pd.DataFrame(next(batches).columns)
            waiting = pd.concat([waiting, batch]) if len(waiting) else batch
        kept = waiting.iloc[: len(table)].set_axis(table.index)
        waiting = waiting.iloc[len(table) :]
        yield kept.rename(columns={name: f"{name}_data" for name in table}).join(table)
