"""Read the published figures. `tests/data/published/SOURCES.md` gives their credits."""

import json
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "data" / "published"


def read_figures(source):
    """One source's figures, as the text that it prints."""
    return json.loads((FOLDER / f"{source}.json").read_text())


def rounding(text):
    """Half a unit in the last place of a printed number."""
    mantissa, _, exponent = text.partition("e")
    decimals = len(mantissa.partition(".")[2])
    return 0.5 * 10.0 ** (int(exponent or 0) - decimals)
