"""The tables that a reader would ask of a fit first, with which its report opens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import pandas as pd

from plumbfit.analysis import explained, means, significance
from plumbfit.analysis.estimable import detect_nesting
from plumbfit.analysis.grids import Population
from plumbfit.analysis.links import match_elementary_link
from plumbfit.analysis.result import Result
from plumbfit.analysis.summaries import formatted
from plumbfit.design.design import Design

MOST_CATEGORIES = 3  # whose differences are given
MOST_LEVELS = 6  # which make 15 pairs
MOST_TESTS = 20

Table = Callable[[], pd.DataFrame]  # it raises a ValueError if the design cannot answer


def highlights(result: Result, prob: float) -> Iterator[tuple[str, Table]]:
    """Each table's title, and the call that gives it as text."""
    interval = f"with {prob:.0%} intervals"
    yield f"R², {interval}", lambda: formatted(explained.r2(result, prob, "model"))
    design = result.design
    if not isinstance(design, Design):
        return
    scale, kind, target = "model", "Differences in", design.target.text
    link = match_elementary_link(design.target)
    if link and link.gives_ratios:
        scale, kind, target = "response", "Ratios of", design.target.columns[0]
    for name, by in _compared(result):
        within = f", at each {by}" if by else ""
        title = f"{kind} {target} between levels of {name}{within}, {interval}"
        yield title, partial(_differences, result, name, by, prob, scale)
    if 1 < len(design.terms.terms) <= MOST_TESTS:
        yield "Whether each term is zero", partial(_tests, result)


def _compared(result: Result) -> list[tuple[str, str | None]]:
    """The first few categories, each with any that it interacts with."""
    categories = Population(result.problem).categories
    few = [name for name, basis in categories.items() if len(basis.labels) <= MOST_LEVELS]
    few.sort(key=lambda name: len(categories[name].labels))
    ancestors = detect_nesting(result).ancestors
    pairs: list[tuple[str, str | None]] = []
    for name in few:
        if all(name != by for _, by in pairs):
            terms = (term for term in result.design.terms.terms if name in term.columns)
            others = (other for term in terms for other in term.columns if other != name)
            partners = (other for other in others if name not in ancestors.get(other, ()))
            pairs.append((name, next((other for other in partners if other in few), None)))
    return pairs[:MOST_CATEGORIES]


def _differences(
    result: Result, name: str, by: str | None, prob: float, scale: str
) -> pd.DataFrame:
    table = means.differences(result, name, means.Options(by=by, prob=prob, scale=scale))
    chance = table.pop("prob_above_zero").map("{:.3f}".format)
    return formatted(table).assign(**{f"P(above {int(scale == 'response')})": chance})


def _tests(result: Result) -> pd.DataFrame:
    """Those of the terms that the rows determine."""
    tests = []
    for term in result.design.terms.terms:
        with suppress(ValueError):
            if term.atoms:
                tests.append(significance.test(result, term.label))
    table = pd.DataFrame(tests).map("{:.3g}".format, na_action="ignore")
    if "p" in table:
        table["p"] = ["< 0.001" if test["p"] < 0.001 else f"{test['p']:.2g}" for test in tests]
    return table
