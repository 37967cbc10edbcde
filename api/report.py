"""A fit as one HTML page that needs no network and runs no script."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterator, Sequence
from html import escape
from os import PathLike
from typing import Any

import pandas as pd

from plumbfit.analysis import checking, summaries
from plumbfit.analysis.checking import Examination
from plumbfit.analysis.links import tails
from plumbfit.analysis.notes import besides_findings
from plumbfit.analysis.result import Result
from plumbfit.highlights import highlights
from plumbfit.inference.verifier.verdict import Verdict
from plumbfit.models.names import listed
from plumbfit.plots import default_kind, plot
from plumbfit.plots.svg import render_svg
from plumbfit.version import __version__
from plumbfit.writing import atomic

PROB = 0.95  # of every interval
MOST_ROWS = 500  # of a table
OPEN_ROWS = 25  # a longer table starts folded
DIAGNOSTICS = ("R-hat", "ESS", "divergences")  # the verdict's checks that come from ArviZ
METHODS = {
    "exact": "the exact posterior",
    "ml": "maximum likelihood",
    "reml": "restricted maximum likelihood",
}
CAPTIONS = {
    "curve": "The fitted curve",
    "terms": "Adjusted means",
    "importance": "The predictors, by importance",
    "weights": "The weights",
}
HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 64rem;
       margin: 2rem auto; padding: 0 1rem }
h1 { font: 600 1.35rem ui-monospace, monospace; overflow-wrap: anywhere }
h2 { font-size: 1.15rem; border-bottom: 1px solid #ddd; margin-top: 2.2rem }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f6f7f8; padding: .7rem }
img { display: block; max-width: 100%; margin: 1.2rem 0 }
details { overflow-x: auto; margin: .6rem 0 } summary { cursor: pointer; color: #1f6fb2 }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .45rem; text-align: right; border-bottom: 1px solid #eee }
tbody th, .words th, .words td { text-align: left; font-weight: normal }
.box { padding: .5rem .8rem; margin: .5rem 0; border-left: 4px solid #888; background: #f6f7f8 }
.pass { border-color: #1b7837; background: #eef7ee }
.fail { border-color: #b2182b; background: #fcefef }
.inconclusive { border-color: #d95f02; background: #fef5ea }
</style>"""


def write(result: Result, notes: Sequence[str], path: str | PathLike[str]) -> None:
    """Write the page. It replaces any file at `path` only once it is whole."""
    with atomic(path, *result.problem.paths) as temporary:
        temporary.write_text("\n".join(_page(result, notes)), encoding="utf-8")


def _page(result: Result, notes: Sequence[str]) -> Iterator[str]:
    """The page's elements, from top to bottom."""
    examination = None
    unchecked = ""
    try:
        examination = checking.check(result)
    except ValueError as error:
        unchecked = str(error) if result.problem.stats.n else "a prior has no rows"
    findings = []
    if examination:  # whose findings replace any among the fit's notes
        findings = list(examination.findings.values())
        notes = besides_findings(result)

    yield HEAD
    yield f"<title>{escape(result.problem.title)}</title></head><body>"
    yield from _heading(result)
    yield from _alerts(result, findings)
    yield from _figures(result)
    yield from _answers(result)
    yield from (_box(f"Note: {note}") for note in notes)
    yield from _summary(result)
    yield from _group_effects(result)
    yield "<h2>Predictive checks</h2>"
    if examination:
        yield from _predictive_checks(examination)
    else:
        yield _box(f"Not checked: {unchecked}.")
    yield from _priors(result)
    yield from _exact_against_sampled(result)
    if result.posterior.sampled:
        yield from _diagnostics(result)
    yield f"<p><small>plumbfit {__version__}</small></p></body></html>"


def _heading(result: Result) -> Iterator[str]:
    """The formula, the model's size and the method."""
    if result.method == "nuts":
        chains, draws = result.posterior.shape
        method = f"NUTS, {chains} chains of {draws:,} draws"
    else:
        method = METHODS[result.method]
    yield f"<h1>{escape(result.problem.title)}</h1>"
    yield f"<p>{escape(result.problem.sizes)}; {method}.</p>"


def _alerts(result: Result, findings: Sequence[str]) -> Iterator[str]:
    """What would make the answers below untrustworthy: a misfit, or draws that did not pass."""
    for finding in findings:
        yield _box(f"Model check: {finding}.", "inconclusive")
    if result.verdict and result.verdict.status != "pass":
        yield _verdict(result.verdict)


def _verdict(verdict: Verdict) -> str:
    meaning = "It judges the draws against the exact posterior, not the model against the data."
    return _box(f"Verdict: {verdict.status}. {meaning}", verdict.status)


def _figures(result: Result) -> Iterator[str]:
    kind = default_kind(result, {})
    if kind in CAPTIONS:
        yield _figure(result, kind, CAPTIONS[kind])
    if kind == "curve" and len(result.design.terms.terms) > 2:
        yield _figure(result, "terms", CAPTIONS["terms"])


def _answers(result: Result) -> Iterator[str]:
    """R², and the tables that a reader would ask for first."""
    if not result.problem.stats.n:
        return
    for title, ask in highlights(result, PROB):
        try:
            yield _table(ask(), escape(title))
        except ValueError as error:
            yield _box(f"{title} cannot be given: {error}.")


def _priors(result: Result) -> Iterator[str]:
    yield "<h2>Model and priors</h2>"
    if result.posterior.by_likelihood:
        yield "<p>This method uses no priors.</p>"
    else:
        yield _verbatim(result.problem.priors)


def _summary(result: Result) -> Iterator[str]:
    yield "<h2>Weights and hyperparameters</h2>"
    table = summaries.formatted(summaries.summary(result.posterior, tails(PROB)))
    table = table.rename(summaries.titles(result.design))
    weights = len(result.problem.spec.names)
    for rows, title in ((table[:weights], "Weights"), (table[weights:], "Hyperparameters")):
        if len(rows):
            yield _table(rows, f"{title}, with {PROB:.0%} intervals")
    if result.log_evidence is not None:
        spec = result.posterior.spec
        tuned = listed([spec.hypers[i].name for i in spec.tuned], most=5)
        label = f"Log evidence, maximized over {escape(tuned)}" if spec.tuned else "Log evidence"
        yield f"<p>{label}: {result.log_evidence:,.2f}</p>"
    if result.log_likelihood is not None:
        yield f"<p>Log likelihood: {result.log_likelihood:,.2f}</p>"


def _group_effects(result: Result) -> Iterator[str]:
    for factor in result.design.factors:
        yield f"<h2>Group effects: {escape(factor.name)}</h2>"
        yield _figure(result, "effects", f"The effects of {factor.name}", group=factor.name)
        table = summaries.effects(result.design, result.posterior, factor.name, tails(PROB))
        yield _table(summaries.formatted(table[:MOST_ROWS]), "By level", total=len(table))


def _exact_against_sampled(result: Result) -> Iterator[str]:
    yield "<h2>Exact against sampled</h2>"
    if verdict := result.verdict:
        yield _verdict(verdict)
        yield _verbatim("\n".join(verdict.lines()))
        yield _table(verdict.checks.drop(columns="mcse"), "All checks", words=True)
    if not result.posterior.route.is_integrable:
        yield "<p>In this model the marginals have no exact form to draw.</p>"
        return
    if result.posterior.sampled:
        yield _figure(result, "marginals", "Draws against the exact marginals")
        yield _figure(result, "ecdf", "Sampled less exact distribution functions")
    else:
        yield "<p>Nothing was sampled, so there is no verdict and there are no diagnostics.</p>"
    if len(result.posterior.spec.free) > 1:
        yield _figure(result, "hyper", "The hyperparameters' exact posterior")


def _diagnostics(result: Result) -> Iterator[str]:
    yield "<h2>ArviZ's diagnostics</h2>"
    if result.verdict:
        for check in result.verdict.results:
            if check.check in DIAGNOSTICS:
                yield _box(f"{check.check}: {check.finding}", check.status)
    yield _figure(result, "trace", "Each chain's draws")


def _predictive_checks(examination: Examination) -> Iterator[str]:
    for finding in examination.findings.values():
        yield _box(f"{finding[0].upper()}{finding[1:]}.", "inconclusive")
    for gap in examination.gaps:
        yield _box(gap)
    if examination.ran and not examination.findings:
        yield _box("No misfit found, which is no proof of a good model.", "pass")
    caption = "Residuals, LOO-PIT and the posterior predictive check"
    yield _figure(examination.result, "check", caption)


def _verbatim(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def _box(text: str, status: str = "") -> str:
    """A paragraph set off in the colour of a status: pass, fail or inconclusive."""
    return f'<p class="box {escape(status)}">{escape(text)}</p>'


def _table(table: pd.DataFrame, title: str, total: int | None = None, words: bool = False) -> str:
    """A table that folds. It had `total` rows, if it is already cut short.

    A table of `words` is aligned left, has no index, and starts folded.
    """
    if total is None:
        total = len(table)
    count = f"the first {MOST_ROWS} of {total:,}" if total > MOST_ROWS else total
    html = table[:MOST_ROWS].to_html(
        border=0,
        index=not words,
        classes="words" if words else "",
        na_rep="",
        float_format="{:.2g}".format,
    )
    opening = "<details>" if words or total > OPEN_ROWS else "<details open>"
    return f"{opening}<summary>{title} ({count})</summary>{html}</details>"


def _figure(result: Result, kind: str, caption: str, **options: Any) -> str:
    """An SVG whose text the browser sets, so that labels in any script can be read."""
    try:
        figure = plot(result, kind, **options)
    except ValueError as error:
        return _box(f"{caption} cannot be drawn: {error}.")
    data = b64encode(render_svg(figure).encode()).decode()
    return f'<img alt="{escape(caption)}" src="data:image/svg+xml;base64,{data}">'
