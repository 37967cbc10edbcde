"""Render a figure as SVG whose text the browser typesets, so that any script is legible.

Matplotlib offers this only through the process-wide parameter `svg.fonttype`, which cannot be
changed safely while other threads draw.
"""

from __future__ import annotations

from io import StringIO
from typing import Any

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.backends.backend_mixed import MixedModeRenderer
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font

POINTS_PER_INCH = 72
RASTER_DPI = 150
PLACEHOLDER = "W"  # about one em wide, like a CJK character


class _TextRenderer(RendererSVG):
    """An SVG renderer that writes <text> elements instead of glyph outlines."""

    def _draw_text_as_path(self, *args: Any, **kwargs: Any) -> None:
        self._draw_text_as_text(*args, **kwargs)  # type: ignore[attr-defined]

    def get_text_width_height_descent(self, s: str, prop: Any, ismath: Any) -> Any:
        """Measure `s` with PLACEHOLDER for each glyph that only the browser's fonts may have."""
        font = get_font(findfont(prop))
        measurable = "".join(c if font.get_char_index(ord(c)) else PLACEHOLDER for c in s)
        return super().get_text_width_height_descent(measurable, prop, ismath)


class _TextCanvas(FigureCanvasBase):
    """A canvas whose renderer both lays out the figure and draws it."""

    def __init__(self, figure: Figure, stream: StringIO) -> None:
        super().__init__(figure)
        figure.dpi = POINTS_PER_INCH
        width, height = figure.get_size_inches()
        size = width * POINTS_PER_INCH, height * POINTS_PER_INCH
        vector = _TextRenderer(*size, stream, image_dpi=RASTER_DPI, metadata={"Date": None})
        self._renderer = MixedModeRenderer(figure, width, height, RASTER_DPI, vector)

    def get_renderer(self) -> Any:
        """Return the renderer, as Matplotlib's layout engines require."""
        return self._renderer


def render_svg(figure: Figure) -> str:
    """Return the SVG document. This replaces the canvas and the dpi of `figure`."""
    stream = StringIO()
    renderer = _TextCanvas(figure, stream).get_renderer()
    figure.draw(renderer)
    renderer.finalize()
    return stream.getvalue()
