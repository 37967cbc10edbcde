"""Say beforehand that some work will take very long, or more memory than there is."""

from __future__ import annotations

from plumbfit.resources import get_memory_limit
from plumbfit.warning_scope import emit_warning

LONG_SECONDS = 600
BYTES_IN_CELL = 8
SURELY_FITS = 10**8  # bytes


def warn_if_long(task: str, seconds: float, remedy: str) -> None:
    """`seconds` is a rough figure, good to a factor of about three."""
    if seconds > LONG_SECONDS:
        message = f"{task} may take about {seconds / 60:,.0f} minutes; {remedy}"
        emit_warning(message, stacklevel=2)


def refuse_if_large(task: str, cells: float, remedy: str) -> None:
    """`cells` is the least number of floats that the task must hold at once."""
    needed = BYTES_IN_CELL * cells
    if needed <= SURELY_FITS:
        return
    memory = get_memory_limit()
    if needed > memory:
        raise MemoryError(
            f"{task} would need at least {needed / 1e9:,.1f} GB, and this process may use "
            f"{memory / 1e9:,.1f} GB; {remedy}"
        )
