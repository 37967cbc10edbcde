"""What the plots share. Their figures belong to no pyplot window, so nothing global changes."""

from __future__ import annotations

from collections.abc import Sequence
from io import BytesIO
from math import ceil
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

Names = str | Sequence[str] | None  # what `only` takes

BLUE = "#1f6fb2"
ORANGE = "#d95f02"
INK = "#222222"
GREY = "#888888"
MOST_POINTS = 3000  # in one scatter
MOST_PANELS = 12
MOST_COLOURS = 8  # levels that can be told apart by a colour each
MOST_LISTED = 30  # names in an error
LEAST_WIDTH = 6.5  # inches, so that a title fits
LEAST_HEIGHT = 3.2
TITLE_HEIGHT = 0.5
SEED = 0x706C6F74  # unlike any that simulated the rows, or thinning would select on their values


class Canvas(Figure):
    """A figure that a notebook shows once, as a cell's value."""

    def _repr_png_(self) -> bytes:
        image = BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()

    def show(self, warn: bool = True) -> None:
        """Hand the figure to pyplot, and open its window."""
        from matplotlib import pyplot

        adopt: Any = lambda *_, **__: self  # noqa: E731
        pyplot.figure(FigureClass=adopt)
        pyplot.show()


def panels(
    n: int, across: int = 3, size: tuple[float, float] = (3.3, 2.5)
) -> tuple[Figure, list[Axes]]:
    """A figure of n panels, at most `across` to a row, each of about `size` inches."""
    down = ceil(n / across)
    across = ceil(n / down)
    width = max(size[0] * across, LEAST_WIDTH)
    height = max(size[1] * down + TITLE_HEIGHT, LEAST_HEIGHT)
    figure = Canvas((width, height), layout=ConstrainedLayoutEngine(hspace=0.06))
    axes = [figure.add_subplot(down, across, i + 1) for i in range(n)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=9)
        ax.locator_params(nbins=5)
    return figure, axes


def panel(ax: Axes | None, size: tuple[float, float] = (7.5, 4.2)) -> tuple[Figure, Axes]:
    """The caller's axes, or new ones, with their figure."""
    if not isinstance(ax, Axes | None):
        raise ValueError(f"ax must be one Matplotlib Axes, not {type(ax).__name__}")
    if ax is None:
        _, [ax] = panels(1, size=size)
    return ax.figure.figure, ax  # the whole figure, even if the axes are in a subfigure


def plain(label: Any, most: int = 40) -> str:
    """A user's label as Matplotlib must have it to draw it literally, cut short in the middle."""
    text = "".join(c if c.isprintable() else " " for c in str(label))
    if len(text) > most:
        half = most // 2
        text = f"{text[:half]}…{text[1 - half :]}"
    return text.replace("$", r"\$")


def label_x(ax: Axes, name: str, values: Any, dtype: Any = None) -> None:
    """Name the x axis. Dates get short ticks, in the time zone of the column's `dtype`."""
    ax.set_xlabel(plain(name))
    if np.asarray(values).dtype.kind == "M":
        time_zone = getattr(dtype, "tz", None)
        locator = AutoDateLocator(time_zone, minticks=3, maxticks=7)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator, time_zone))


def thinned(n: int, most: int = MOST_POINTS) -> np.ndarray:
    """Up to `most` of n positions, in order. They are random, since a stride can alias."""
    rng = np.random.default_rng(SEED)
    return np.sort(rng.choice(n, min(n, most), replace=False))


def dots(ax: Axes, x: Any, y: Any, colour: Any = INK, **style: Any) -> None:
    """A scatter whose marks shrink and fade as they crowd."""
    crowding = np.sqrt(len(x) + 1)
    area = np.clip(250 / crowding, 3, 22)
    opacity = min(18 / crowding, 1.0)
    ax.scatter(x, y, area, color=colour, alpha=opacity, linewidths=0, rasterized=True, **style)


def chosen(wanted: str | Sequence[str], known: Sequence[str], what: str) -> list[str]:
    """The known names that were asked for, whatever their spacing. None at all is an error."""
    unspaced = {name.replace(" ", ""): name for name in known}
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    found = []
    for name in names or [""]:
        match = name if name in known else unspaced.get(str(name).replace(" ", ""))
        if match is None:
            there = ", ".join(known[:MOST_LISTED]) or "none"
            if len(known) > MOST_LISTED:
                there += ", ..."
            raise ValueError(f"no {what} is named {name!r}; there are {there}")
        found.append(match)
    return found


def share(shown: int, total: int, what: str) -> str:
    """Words for a title, such as " (12 of 30 terms)", if something is left out."""
    return f" ({shown:,} of {total:,} {what})" if shown < total else ""
