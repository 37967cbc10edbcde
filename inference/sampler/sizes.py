"""The lengths of a compiled form's arrays. Models that are padded alike share a compilation."""

from __future__ import annotations

from dataclasses import astuple, dataclass, replace

from plumbfit.inference.oracle.grouped import Grouped
from plumbfit.inference.oracle.latent import LatentRoute
from plumbfit.inference.oracle.nested import Nested
from plumbfit.inference.oracle.patterned import Patterned
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.oracle.spectral import Spectral
from plumbfit.models.arguments import NoiseLayout


@dataclass(frozen=True)
class Sizes:
    """Those that can be padded. A length that a route does not have is zero."""

    columns: int = 0  # of c
    units: int = 0  # of e
    pooled: int = 0  # units of a grouped route, where their products are not summed
    unreached: int = 0  # directions of a wide block that no row reaches
    unseen: int = 0  # coordinates
    # Under a noise that needs rows or pooled rows, and on the nested route:
    rows: int = 0
    rank: int = 0  # their orthonormal columns
    patterns: int = 0
    places: int = 0  # in a pattern
    cells: int = 0
    lags: frozenset[int] = frozenset()

    @classmethod
    def of(cls, route: Route) -> Sizes:
        """A route's own."""
        own = cls(columns=route.size, unseen=len(route.unseen))
        if isinstance(route, Spectral):
            units = len(route.units.count)
            rows = 0 if route.spec.has_marginals else len(route.stats.root)
            return replace(own, units=units, unreached=len(route.outer) - units, rows=rows)
        if isinstance(route, Grouped):
            units = len((route.summed or route.pooled).count)
            return replace(own, units=units, pooled=len(route.pooled.count))
        if isinstance(route, Nested):
            tree = route.tree
            units, cells = len(tree.patterns.counts), len(tree.tiers[0].cells.level)
            _, rows, rank = tree.Q.shape
            return replace(own, units=units, cells=cells, rows=rows, rank=rank)
        if not isinstance(route, Patterned):
            return cls()
        sums = route.sums
        own = replace(own, units=sums.cells.levels if sums.cells else 0, rank=len(sums.S))
        if isinstance(route, LatentRoute):
            return replace(own, rows=len(route.held))
        patterns, places = sums.patterns.at.shape
        return replace(
            own,
            rows=len(sums.pattern),
            patterns=patterns,
            places=places,
            cells=len(sums.cells.level) if sums.cells else 0,
            lags=frozenset(NoiseLayout.of(route.spec.noise, sums.patterns.at).lags),
        )

    def __or__(self, other: Sizes) -> Sizes:
        """Room for both."""
        *lengths, _ = map(max, astuple(self), astuple(other))
        return replace(Sizes(*lengths), lags=self.lags | other.lags)

    def rounded(self) -> Sizes:
        """Rounded up by about an eighth, where that is cheap, so that similar models are alike."""
        if self.unreached or self.rank:
            return self
        columns_step = 2 if self.columns <= 4 else 2 ** max(2, self.columns.bit_length() - 4)
        columns = self.columns + -self.columns % columns_step
        units, pooled = _rounded_units(self.units), _rounded_units(self.pooled)
        return replace(self, columns=columns, units=units, pooled=pooled)


def _rounded_units(n: int) -> int:
    step = 2 ** max(3, n.bit_length() - 4)
    return n + -n % step


def spare_in(room: Sizes, route: Route) -> Sizes:
    """How much longer than the route's own each length is, with all the lags."""
    own = Sizes.of(route)
    if own == Sizes():  # the crossed form takes no padding
        return own
    room = (room | own).rounded()
    lengths = (a - b for a, b in zip(astuple(room)[:-1], astuple(own)[:-1], strict=True))
    return replace(Sizes(*lengths), lags=room.lags)
