"""Turn benchmark results into tables, and put them in their pages."""

import math
import os
import platform
import re
from pathlib import Path
from statistics import median

from cases import CASES, Case, Row

PAGE = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
ESS_CAP = 4000 * math.log10(4000)  # ArviZ reports no more than this for 4,000 draws.


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    processor = model[1] if model else platform.machine()
    system = f"{platform.system()}, Python {platform.python_version()}"
    return f"{processor}, {os.cpu_count()} cores, {system}"


def markdown(header: list[str], lines: list[list[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *lines])


def publish(marker: str, text: str, page: Path = PAGE) -> None:
    """Print `text`, and put it between the page's two markers."""
    print(text)
    before, opening, rest = page.read_text("utf-8").partition(f"<!-- {marker} -->")
    _, closing, after = rest.partition(f"<!-- /{marker} -->")
    if not closing:
        raise SystemExit(f"{page.name} lacks its pair of '{marker}' markers")
    page.write_text(f"{before}{opening}\n{text}\n{closing}{after}", "utf-8")


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    value = float(f"{value:.3g}")
    return f"{value:,.0f}" if value >= 100 else f"{value:g}"


def timed(row: Row, result: dict) -> list[dict]:
    return result["fits"][:1] if row.first else result["fits"][1:]


def rate(row: Row, result: dict) -> float | None:
    """ESS per second, or fits per second where ESS is not the measure."""
    fits = timed(row, result)
    return median(fit.get("ess", 1) / fit["seconds"] for fit in fits) if fits else None


def ceiling(case: Case, row: Row, result: dict) -> float:
    """The most that a tool which timed out could have scored.

    A first fit that timed out bounds no later one, which would have had less to compile.
    """
    if not row.first and not result["fits"]:
        return math.inf
    return (ESS_CAP if case.measure == "ess" else 1) / result["timeout"]


def score(case: Case, row: Row, result: dict) -> str:
    if (value := rate(row, result)) is not None:
        return f"{figure(value)} ESS/s" if case.measure == "ess" else f"{figure(1 / value)} s"
    if result["status"] == "timed out" and case.measure == "ess":
        most = ceiling(case, row, result)
        return "timed out" + (f" (under {figure(most)} ESS/s)" if most < math.inf else "")
    return result["status"]


def agreement(check: dict | None) -> str:
    if not check:
        return ""
    if "sds" not in check:
        return "**no**: the coefficients differ in number"
    mcses = f" ({check['mcses']:.1f} MCSE)" if check["mcses"] is not None else ""
    low, high = check["sd_ratio"]
    answer = "yes" if check["agree"] else "**no**"
    return f"{answer}: means {check['sds']:.2f} sd{mcses}, sds × {low:.2f} to {high:.2f}"


def headline(case: Case, row: Row, tools: dict) -> list[str]:
    peers = dict(tools)
    ours = peers.pop("plumbfit")
    if not peers:
        return [row.title, score(case, row, ours), "none was run", "", "", ""]
    rates = {label: value for label, peer in peers.items() if (value := rate(row, peer))}
    late = [p for label, p in peers.items() if p["status"] == "timed out" and label not in rates]
    most = max((ceiling(case, row, peer) for peer in late), default=0)
    best = max(rates, key=rates.get, default=None)
    rival = f"{best}, {score(case, row, peers[best])}" if best else "none finished"
    ratio, outcome, own = "", "not measured", rate(row, ours)
    if own and best:
        ratio = f"{figure(own / rates[best])}x"
        outcome = "met" if own / rates[best] >= row.target else "**missed**"
        if most > rates[best]:
            bound = f"over {figure(own / most)}x" if most < math.inf else "unknown"
            ratio += f" ({bound} against those that timed out)"
            if outcome == "met" and own / most < row.target:
                outcome = "met, among those that finished"
    elif own and 0 < most < math.inf:
        ratio = f"over {figure(own / most)}x"
        outcome = "met" if own / most >= row.target else "not shown"
    if any(fit.get("verdict", "pass") != "pass" for fit in timed(row, ours)):
        outcome += "; **a verdict was not pass**"
    if any(not (peer.get("agreement") or {"agree": True})["agree"] for peer in peers.values()):
        outcome += "; **a peer's answer differs**"
    return [row.title, score(case, row, ours), rival, ratio, f"{row.target:g}x", outcome]


def detail(case: Case, row: Row, result: dict) -> list[str]:
    def middle(name: str) -> str:
        values = [fit[name] for fit in timed(row, result) if name in fit]
        return figure(median(values)) if values else ""

    idata = f" (+ {middle('idata_seconds')} for `idata`)" if middle("idata_seconds") else ""
    return [
        score(case, row, result),
        middle("seconds") + idata,
        middle("ess"),
        str(len(timed(row, result))),
        f"{result['timeout']:g}",
        agreement(result.get("agreement")),
    ]


def speed_tables(results: dict) -> str:
    headlines, details, versions = [], [], set()
    for name, case in CASES.items():
        for row in case.rows if name in results else []:
            tools = results[name]["tools"]
            headlines.append(headline(case, row, tools))
            for number, (label, result) in enumerate(tools.items()):
                details.append(["" if number else row.title, label, *detail(case, row, result)])
                versions.update(result.get("versions", {}).items())
    machines = "; ".join(sorted({result["hardware"] for result in results.values()}))
    packages = ", ".join(" ".join(pair) for pair in sorted(versions, key=lambda p: p[0].lower()))
    columns = ["Work", "Tool", "Score", "Seconds", "Least ESS", "Fits", "Timeout, s", "Agrees"]
    return "\n\n".join(
        [
            markdown(["Work", "plumbfit", "Best peer", "Ratio", "Target", "Outcome"], headlines),
            markdown(columns, details),
            f"Hardware: {machines}. Versions: {packages}.",
        ]
    )
