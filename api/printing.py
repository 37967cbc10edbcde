"""A fit as it prints, in a terminal and in a notebook."""

from __future__ import annotations

from html import escape

import numpy as np
import pandas as pd

from plumbfit.analysis import summaries
from plumbfit.analysis.links import tails
from plumbfit.analysis.result import Remarks, Result
from plumbfit.design.design import Design
from plumbfit.models.blocks import Ard, local_scales


def as_text(result: Result, remarks: Remarks) -> str:
    """The heading, the table of estimates, and what follows it."""
    table, below = _body(result, remarks)
    rows = table.to_string(max_rows=summaries.PRINTED_ROWS)
    return f"{_heading(result)}\n\n{rows}\n\n{below}"


def as_html(result: Result, remarks: Remarks) -> str:
    """The same as HTML."""
    table, below = _body(result, remarks)
    rows = table.to_html(max_rows=summaries.PRINTED_ROWS, border=0)
    wrapped = f"<pre style='white-space:pre-wrap'>{escape(below)}</pre>"
    return f"<pre>{escape(_heading(result))}</pre>{rows}{wrapped}"


def _heading(result: Result) -> str:
    how = result.method
    if sampled := result.posterior.sampled:
        chains, draws = result.posterior.shape
        how = f"NUTS, {chains} chains of {draws:,} draws, {sampled.form} form"
    return f"{result.problem.title}\n{result.problem.sizes}; {how}"


def _body(result: Result, remarks: Remarks) -> tuple[pd.DataFrame, str]:
    """The table as text, and the lines below it."""
    posterior = result.posterior
    table = summaries.estimates(posterior, tails(0.95)).drop(columns="median")
    weights, hypers = table[: len(posterior.spec.names)], table[len(posterior.spec.names) :]
    lines = []
    hidden = summaries.pruned(posterior)
    if hidden.any():
        lines.append(f"({hidden.sum()} weights that ard pruned are zero)")
    if isinstance(result.design, Design) and result.design.terms.in_splines.any():
        hidden |= result.design.terms.in_splines  # a spline is read from its plot
        lines.append(f"({result.design.terms.in_splines.sum()} smoothing weights are in summary())")
    weights = weights[~hidden]
    if posterior.spec.sigma.kind == "sd":  # a reader would take beta for a slope
        hypers = hypers[hypers.index != posterior.spec.sigma.twin]
    if local := [posterior.spec.hypers[i].name for i in local_scales(posterior.spec.blocks)]:
        lines.append(f"({len(local)} local scales are in summary())")
        hypers = hypers.drop(local)
    held = np.isnan(hypers["sd"])
    blocks = [block for block in posterior.spec.blocks if isinstance(block, Ard)]
    scales = [posterior.spec.hypers[i].name for block in blocks for i in block.hypers]
    of_ard = held & hypers.index.isin(scales)
    if of_ard.any():
        lines.append(f"({of_ard.sum()} scales of ard are in summary())")
        hypers, held = hypers[~of_ard], held[~of_ard]
    lines.append(", ".join(f"{name} = {x:.5g}" for name, x in hypers["mean"][held].items()))
    lines.append(_scores(result))
    if (noise := result.design.noise) and noise.clock:
        lines.append(f"{noise.formula.parts['ar']} {noise.clock}.")
    lines += [f"Note: {note}" for note in remarks.notes]
    if remarks.unchecked:
        lines.append(f"Model check not run: {remarks.unchecked}.")
    if result.verdict:
        lines += result.verdict.lines()
    elif result.audit:
        opening = "Checked" if result.audit.status == "pass" else "Route not checked"
        lines.append(f"{opening}: {result.audit.finding}.")
    table = summaries.printed(posterior, pd.concat([weights, hypers[~held]]))
    table = table.rename(summaries.titles(result.design))
    return summaries.formatted(table), "\n".join(line for line in lines if line)


def _scores(result: Result) -> str:
    tuning = result.posterior.tuning
    scores = {
        "log evidence": result.log_evidence,
        "log likelihood": result.log_likelihood,
        "effective parameters": tuning.effective_parameters if tuning else None,
    }
    return ", ".join(f"{name} {x:.2f}" for name, x in scores.items() if x is not None)
