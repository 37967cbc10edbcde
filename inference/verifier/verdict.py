"""The outcome of holding draws to the exact posterior."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from html import escape
from math import isnan, nan
from statistics import NormalDist
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

# Each kind of test's size: its chance of rejecting correct draws. Location has the most, and the
# sum, 0.0012, leaves room for the tests' approximations under a promise of 1 in 200.
SIZES = {
    "location": 4e-4,
    "scale": 1e-4,
    "skewness": 2e-4,
    "other": 2.5e-5,
    "hyper location": 2e-4,
    "hyper other": 1e-4,
    "one draw": 1e-6,
}
MOST_LISTED = 8  # reasons or names, in a printed verdict
NOTED = ("modes", "route")  # checks whose findings are printed even when they pass

# A check's quantity is "w", one hyperparameter's name, or one of these.
EFFECTS = "group effects"
LOCAL = "local scales"  # a horseshoe's
HYPERS = "hyperparameters"

# What to do when a check withholds a pass.
_LONGER = "Run longer chains, with four times the draws or more."
NEXT_STEPS = {
    "R-hat": _LONGER,
    "ESS": _LONGER,
    "effective draws": _LONGER,
    "divergences": (
        "Against divergences, give the sds firmer priors, or drop a group term that the data "
        "hardly inform; in another sampler, raise its target acceptance or use a non-centred form."
    ),
    "modes": (
        "The rows support more than one curve. Look at them, and at which rows each curve leaves "
        "out; a firmer prior on nu, or a term for those rows, may settle it."
    ),
    "precision": "Sample and store the weights in float64, or centre the columns.",
    "coverage": "Use form='whitened', so that the weights are sampled and can be tested.",
}
OVERFLOW_STEP = "Look for infinite or wild draws, and check the scale that they are on."


@dataclass(frozen=True)
class Check:
    """One row of a verdict: what was checked, of which quantity, and what was found."""

    check: str
    quantity: str
    status: str  # "pass", "fail", "inconclusive" or "not tested"
    finding: str
    p_value: float = nan
    mcse: float = nan  # the p-value as a distance in Monte Carlo standard errors


def judged(check: str, quantity: str, p: float, size: float, finding: str) -> Check:
    """The outcome of a test of this size. A p-value that could not be computed is no pass."""
    if isnan(p):
        return Check(check, quantity, "inconclusive", f"the test overflowed ({finding})")
    distance = abs(NormalDist().inv_cdf(min(max(p, 1e-300), 1) / 2))
    if p < size:
        return Check(check, quantity, "fail", finding, p, distance)
    return Check(check, quantity, "pass", f"within Monte Carlo error ({finding})", p, distance)


def too_few(check: str, quantity: str, p: float, finding: str) -> Check:
    """Where Monte Carlo error is unknown, only what is absurd even for a single draw fails."""
    if p < SIZES["one draw"]:
        return judged(check, quantity, p, SIZES["one draw"], finding)
    cause = f"too few effective draws to test {spoken(quantity)}"
    return Check("effective draws", quantity, "inconclusive", cause)


def misplaced(name: str, sds: float) -> str:
    """In words, that a mean is off by so many sds."""
    return f"the mean of {name} is {abs(sds):.2g} sd too {'high' if sds > 0 else 'low'}"


def misscaled(name: str, ratio: float) -> str:
    """In words, that an sd is `ratio` times what it should be."""
    if ratio < 1e-12:
        return f"the sd of {name} is too small: it hardly varies"
    error = f"{abs(ratio - 1):.1%}" if 0.5 < ratio < 2 else f"{max(ratio, 1 / ratio):.3g} times"
    return f"the sd of {name} is {error} too {'large' if ratio > 1 else 'small'}"


def spoken(quantity: str) -> str:
    """A check's quantity as a sentence names it."""
    if quantity in (EFFECTS, HYPERS, LOCAL):
        return f"the {quantity}"
    return "the weights" if quantity == "w" else quantity


def _shortened(items: list[str]) -> list[str]:
    spare = len(items) - MOST_LISTED
    return items if spare <= 1 else [*items[:MOST_LISTED], f"and {spare} more"]


@dataclass(frozen=True, repr=False)
class Verdict:
    """Whether draws match the exact posterior. It does not say that the model suits the data."""

    results: tuple[Check, ...]
    power: str  # how large an error could have been missed
    oracle: str  # how the exact posterior was computed
    priors: str = ""
    sites: str = ""  # which of another sampler's sites gave what

    @property
    def status(self) -> str:
        """One of "pass", "fail" and "inconclusive"."""
        found = {result.status for result in self.results}
        if "fail" in found:
            return "fail"
        return "inconclusive" if "inconclusive" in found else "pass"

    @property
    def checks(self) -> pd.DataFrame:
        """Every check, as a table."""
        import pandas as pd

        return pd.DataFrame([asdict(result) for result in self.results])

    @property
    def reasons(self) -> list[str]:
        """Why the status is not a pass, worst first."""
        found = [r for r in self.results if r.status == self.status != "pass"]
        found.sort(key=lambda r: 0 if isnan(r.mcse) else -r.mcse)
        return [f"{r.check}: {r.finding}" for r in found]

    @property
    def advice(self) -> list[str]:
        """What to do next, if the verdict is inconclusive."""
        found = [r for r in self.results if r.status == self.status == "inconclusive"]
        return list(dict.fromkeys(NEXT_STEPS.get(r.check, OVERFLOW_STEP) for r in found))

    def lines(self) -> list[str]:
        """The verdict as it is printed under a fit."""
        lines = [f"Verdict: {self.status}"]
        lines += [f"  - {reason}" for reason in _shortened(self.reasons)]
        lines += [f"  Next: {step}" for step in self.advice]
        lines += [f"  {note[0].upper()}{note[1:]}." for note in self._notes()]
        if self.power and self.status != "fail":
            lines.append(f"  {self.power}")
        return lines

    def _notes(self) -> list[str]:
        """What was tested, what was not, and how the draws were read."""
        quantities = dict.fromkeys(r.quantity for r in self.results if not isnan(r.p_value))
        if quantities.keys() - {"w", EFFECTS, HYPERS, LOCAL}:  # each hyperparameter is named
            quantities.pop(HYPERS, None)
        notes = []
        if quantities:
            tested = _shortened([spoken(quantity) for quantity in quantities])
            notes.append(f"sampled, and tested against {self.oracle}: {', '.join(tested)}")
        for r in self.results:
            if r.status == "not tested":
                says_so = "not tested" in r.finding
                notes.append(r.finding if says_so else f"{r.check} not tested: {r.finding}")
        notes += [r.finding for r in self.results if r.check in NOTED and r.status == "pass"]
        if self.sites:
            notes.append(f"read from the draws: {self.sites}")
        return notes

    def __repr__(self) -> str:
        lines = self.lines()
        if self.priors:
            lines.append("  Priors assumed:")
            lines += [f"  {line}" for line in self.priors.splitlines()]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        table = self.checks.to_html(index=False, na_rep="", float_format="{:.3g}".format, border=0)
        details = f"<details><summary>All checks</summary>{table}</details>"
        return f"<pre>{escape(repr(self))}</pre>{details}"
